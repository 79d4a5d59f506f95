"""What a file's name says: its format, its compression, and the split that it belongs to.

The files below a folder or a glob, with every folder visited once however links lead to it.

From what the user typed to a list of files, each with documents of its own.
"""

import glob
import json
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron.data.indexed import DESCRIPTION_END
from megatron.data.position import FORMAT_VERSION
from megatron.messages import UserError, notice
from megatron.paths import local_name
from megatron.text.streams import HEAD_BYTES, decompress, explaining_failures

FORMAT_OF_EXTENSION = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
SHARD = re.compile(r"[-._]\d{5}-of-\d{5}(-[0-9a-f]+)?")

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "eval", "evaluation", "heldout", "holdout"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ALSO_TOPICS = ("testing", "eval", "evaluation")  # as the folders of a manual or of a program may be called
_FILLERS = ("set", "data", "dataset", "split", "part", "shard")
_PROGRAM_OR_PAGE = re.compile(r"\.(md|rst|html?|py|ipynb|sh|[jt]sx?|[ch]|cc|[ch]pp|go|rs|java|rb|php|lua|ya?ml|toml)")


def compression_suffix(name: str) -> str:
    return next((suffix for suffix in COMPRESSED if name.lower().endswith(suffix)), "")


def extension(name: str) -> str:
    """That of the content, in lower case."""
    return Path(_uncompressed(name).lower()).suffix


def format_by_name(name: str) -> str | None:
    return FORMAT_OF_EXTENSION.get(extension(name))


def stem(name: str) -> str:
    """Less its compression and format. Any other ending, such as a shard's number, is part of the name."""
    bare = _uncompressed(name)
    return os.path.splitext(bare)[0] if format_by_name(name) else bare


def _uncompressed(name: str) -> str:
    return name[: len(name) - len(compression_suffix(name))]


class _Name(NamedTuple):
    """The name of one file or folder."""

    word: str | None
    """Its word for a split."""
    rest: frozenset[str]
    """Its other words, less numbers and fillers."""
    begins_with_word: bool
    ends_in_word: bool

    @property
    def split(self) -> str | None:
        return _SPLIT_OF_WORD.get(self.word or "")


def _parse(name: str) -> _Name:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", SHARD.sub("", stem(name))).lower()
    spaced = re.sub(r"(held|hold)[-_ ]out", r"\1out", spaced)
    words = [re.sub(r"(?<=.)(set|data)$", "", word) for word in re.findall(r"[^\W\d_]+", spaced)]
    words = [word for word in words if word not in _FILLERS]
    found = [word for word in words if word in _SPLIT_OF_WORD]
    # `train_test_split` and `train+dev` are not held out.
    word = next((word for word in found if _SPLIT_OF_WORD[word] == "train"), found[-1] if found else None)
    return _Name(word, frozenset(words) - set(found), words[:1] == [word], words[-1:] == [word])


def split_by_name(path: str) -> str | None:
    """`train`, `valid` or `test`, as far as a file's name or that of its folder says it without its neighbours."""
    file = _parse(os.path.basename(path))
    if file.split and (file.ends_in_word or SHARD.search(path)):
        return file.split
    folder = _parse(os.path.basename(os.path.dirname(path)))
    return None if folder.rest else folder.split


class _Folder:
    """The names in one folder, which tell whether `test` in one of them means a split or is just a word."""

    def __init__(self, entries: set[str]) -> None:
        self.names = {entry: _parse(entry) for entry in entries}
        self._training = {name.rest for name in self.names.values() if name.split == "train"}
        self._unmarked = {name.rest for name in self.names.values() if name.split is None and name.rest}
        others = (entry for entry, name in self.names.items() if name.split is None)
        self._has_only_splits = all(entry.lower().startswith(("readme", "licen")) for entry in others)
        # Among files that are named by their topics, `strength_training` is one more.
        self._has_training = any(
            self._has_only_splits or name.word != "training" or not name.rest
            for name in self.names.values()
            if name.split == "train"
        )

    def holds_out(self, entry: str, file: str) -> bool:
        """`entry` is the file's own name, or that of a folder above it."""
        name = self.names[entry]
        if name.split in (None, "train"):
            return False
        is_file = entry == os.path.basename(file)
        is_clear = name.word not in _ALSO_TOPICS
        if format_by_name(file) not in (None, "text"):
            return self._holds_out_records(name, entry, is_file or (is_clear and name.word != "dev"))
        # Plain text has names of all kinds, so it needs a counterpart with the same other words.
        if is_file and _PROGRAM_OR_PAGE.fullmatch(extension(file)):
            return False
        if extension(file) in (".txt", ".text") and is_clear:
            return name.rest in self._training or (name.ends_in_word and name.rest in self._unmarked)
        return name.rest in self._training and self._has_only_splits

    def _holds_out_records(self, name: _Name, entry: str, word_suffices: bool) -> bool:
        if SHARD.search(entry) or (word_suffices and not name.rest):
            return True
        if name.ends_in_word and (self._has_training or name.rest in self._unmarked):
            return True
        if name.begins_with_word and self._has_training and name.word not in (*_ALSO_TOPICS, "dev"):
            return True
        return any(rest <= name.rest or name.rest <= rest for rest in self._training)


def files_of_split(files: Sequence[str], root: str, split: str) -> list[str]:
    """Those that a folder or a glob gives this split. Only the names below `root` count."""
    paths = {file: Path(os.path.relpath(file, root or ".")).parts for file in files}
    entries: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in paths.values():
        for depth, entry in enumerate(parts):
            entries[parts[:depth]].add(entry)
    folders = {above: _Folder(names) for above, names in entries.items()}
    named: dict[str, str | None] = {}  # the innermost word for a split
    held_out: dict[str, str | None] = {}
    for file, parts in paths.items():
        steps = [(folders[parts[:depth]], entry) for depth, entry in enumerate(parts)]
        words = [folder.names[entry].split for folder, entry in steps]
        named[file] = next(filter(None, reversed(words)), None)
        if verdicts := [folder.names[entry].split for folder, entry in steps if folder.holds_out(entry, file)]:
            held_out[file] = verdicts[-1]
    if split == "train":
        asks_for_held_out = all(file in held_out or named[file] in ("valid", "test") for file in files)
        return [file for file in files if asks_for_held_out or file not in held_out]
    own = [file for file in files if held_out.get(file) == split]
    if any(named[file] == "train" for file in files):
        return own or list(held_out) or list(files)
    return own or [file for file in files if file not in held_out] or list(files)


# The folders of a run, of scores and of a map, by names that they all have. The last two repeat their input.
_OUTPUTS = (("run.json", "metrics.jsonl"), ("run.json", "latest"), ("_scores.json",), ("report.md", "map.png", "site"))


def files_below(root: str, split: str = "train") -> list[str]:
    """Sorted by path. Of a folder that `datasets` saved, only the files that hold the rows of `split`."""
    files: list[str] = []
    settled: list[Path] = []
    for folder in sorted(_folders_below(root)):
        if any(Path(folder).is_relative_to(above) for above in settled):
            continue
        if (saved := _saved_dataset(folder, split)) is not None:
            files += saved
            settled.append(Path(folder))
        else:
            files += [path for path in _entries(folder) if not os.path.isdir(path)]
    return sorted(files)


def matches(pattern: str) -> list[str]:
    """As `glob`, whose own `**` follows a circle of links until the path is too long."""
    deep = re.fullmatch(r"(.*?/)??\*\*(?:/(.*))?", pattern, re.DOTALL)
    if deep is None:
        return sorted(glob.glob(pattern))
    roots = glob.glob(deep[1]) if deep[1] else [""]
    if not deep[2]:
        return sorted(root or "." for root in roots)
    folders = [folder for root in roots for folder in _folders_below(root)]
    return sorted({path for folder in folders for path in matches(os.path.join(glob.escape(folder), deep[2]))})


def is_output(folder: str) -> bool:
    """Whether another command has written this folder, which may lie among the data."""
    return any(all(os.path.exists(os.path.join(folder, name)) for name in names) for names in _OUTPUTS)


def _entries(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder or ".")) if not name.startswith(".")]
    except OSError as error:
        if os.path.basename(folder) == "lost+found":
            return []
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}. Allow that, or move it.") from None


def _folders_below(root: str) -> list[str]:
    # A link to a folder above would lead back here, and bring in all the neighbours.
    seen = set(map(str, Path(os.path.realpath(root)).parents))
    waiting, found, repeated = deque([root]), [], []
    while waiting:
        folder = waiting.popleft()
        if (real := os.path.realpath(folder)) in seen:
            repeated.append(folder)
            continue
        seen.add(real)
        found.append(folder)
        for path in filter(os.path.isdir, _entries(folder)):  # links wait, so that a folder keeps its own name
            if is_output(path):
                continue
            waiting.append(path) if os.path.islink(path) else waiting.appendleft(path)
    if repeated:
        notice(f"links that would repeat a folder are not followed: {', '.join(repeated[:5])}")
    return found


def _saved_dataset(folder: str, wanted: str) -> list[str] | None:
    """The data files of a folder that `save_to_disk` wrote. The results of `map` are cached beside them."""
    if splits := _listed(folder, "dataset_dict.json", "splits"):
        if "train" not in splits and len(splits) > 1:
            raise UserError(
                f"{folder} has the splits {', '.join(map(str, splits))}, and none is called train.\n"
                f"Name the one to read, as in {os.path.join(folder, str(splits[0]))}."
            )
        chosen = "train" if "train" in splits else os.path.basename(str(splits[0]))
        if wanted != "train":
            held_out = [name for name in map(str, splits) if split_by_name(name) in ("valid", "test")]
            held_out.sort(key=lambda name: split_by_name(name) != wanted)
            chosen = os.path.basename(held_out[0]) if held_out else chosen
        elif others := [os.path.join(folder, str(split)) for split in splits if split != chosen]:
            notice(f"of {folder} only the split train is read. To read another, name it: {', '.join(others[:5])}")
        folder = os.path.join(folder, chosen)
    names = [entry.get("filename") for entry in _listed(folder, "state.json", "_data_files") if isinstance(entry, dict)]
    if splits and not names:
        raise UserError(f"{folder} has no state.json that lists its data. Save or copy the dataset again.")
    files = [os.path.join(folder, os.path.basename(str(name))) for name in names]
    others = [path for path in _entries(folder) if path not in files] if files else []
    if others := [path for path in others if os.path.basename(path) not in ("state.json", "dataset_info.json")]:
        notice(
            f"{len(others)} of the files in {folder} are not listed in its state.json, and are left out: {others[0]}"
        )
    return files or None


def _listed(folder: str, file: str, key: str) -> list:
    """Nothing if the file is absent, or is another program's."""
    path = Path(folder, file)
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}\nSave or copy the dataset again, or name its files.") from None
    return content[key] if isinstance(content, dict) and isinstance(content.get(key), list) else []


STANDARD_INPUT = "-"
HUB_PREFIX = "hf:"

FORMATS = ("text", "json", "csv", "tsv", "parquet", "arrow")
# What lies beside the data in a downloaded or saved dataset.
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_MAP_CACHE = re.compile(r"cache-\w+\.arrow")  # the rows of a `datasets` folder again, after `map` or `filter`
_SPLIT_V1 = re.compile(r"(?<![a-z])(?:(train)|test|validation|valid|val|dev|eval)(?![a-z])(-\d{5}-of-\d{5}[^./]*)?")


def find_inputs(names: Sequence[str], split: str = "train", version: int = FORMAT_VERSION) -> list[str]:
    """Expand comma-separated lists, folders and globs. Each folder and glob gives the files of `split`, sorted.

    A file is read once, by however many ways it is reached. Only a name that is given again is read again.
    `version` is a run's `Source.version`.
    """
    parts = split_input_names(names)
    if not parts:
        raise UserError("No input is named.")
    expanded = {part: _expand(part, split, version) for part in dict.fromkeys(parts)}
    owners = {file: part for part, files in reversed(expanded.items()) for file in files}
    kept = _without_repeats(list(dict.fromkeys(file for files in expanded.values() for file in files)))
    if again := [part for part, times in Counter(parts).items() if times > 1]:
        notice(f"{again[0]} is named more than once, and is read each time.")
    return [file for part in parts for file in expanded[part] if file in kept and owners[file] == part]


def split_input_names(names: Sequence[str]) -> list[str]:
    parts = [part for name in names for part in ([name] if os.path.exists(name) else name.split(","))]
    return [part if os.path.exists(part) else part.strip() for part in parts if part.strip()]


def refuse_splits_from_shell(names: Sequence[str], files: list[str]) -> None:
    """A shell turns `data/*` into names in sorted order, and those may as well have been typed."""
    names = list(names)
    by_letters = sorted(names, key=lambda name: re.sub(r"[\W_]", "", name).lower())  # as most locales sort
    if len(names) < 2 or not all(map(os.path.exists, names)) or names not in (sorted(names), by_letters):
        return
    if os.path.commonpath(map(os.path.abspath, names)) == os.path.abspath(names[0]):
        return  # a folder and files in it, which no glob gives
    root = os.path.commonpath([os.path.dirname(os.path.abspath(name)) for name in names])
    training = set(files_of_split(files, root, "train"))
    if held_out := [file for file in files if file not in training]:
        raise UserError(
            f"{held_out[0]} is named as held-out data, and would be read together with {min(training)}.\n"
            "Leave it out, or put a glob in quotes, which does that. To read all, join their names with commas."
        )


def _expand(name: str, split: str, version: int) -> list[str]:
    if name == STANDARD_INPUT or name.startswith(HUB_PREFIX):
        return [name]
    path = local_name(name)
    found = [path] if os.path.exists(path) else [match for match in matches(path) if not is_output(match)]
    if not found:
        raise UserError(f"The input {name} does not exist. Relative paths start at {Path.cwd()}.")
    files = []
    for match in found:
        files += _files_in(match, split, version) if os.path.isdir(match) else [match]
    files = [file for file in dict.fromkeys(files) if not file.endswith(DESCRIPTION_END)]
    if version == 1 or files == [path]:
        return files
    root = path if os.path.exists(path) else os.path.dirname(re.split(r"[*?[]", path)[0])
    own = files_of_split(files, root, split)
    if (others := sorted(set(files) - set(own))) and split == "train":
        notice(f"{len(others):,} held-out files of {name} are not read: {', '.join(others[:5])}. To read one, name it.")
    return own


def _files_in(folder: str, split: str, version: int) -> list[str]:
    files = files_below(folder, "train" if version == 1 else split)
    data = [f for f in files if extension(f) in FORMAT_OF_EXTENSION or f.lower().endswith(COMPRESSED)]
    data = [f for f in data if not _NOT_DATA.fullmatch(os.path.basename(f))]
    if not data:
        raise UserError(
            f"The folder {folder} has no file that ends in {', '.join(FORMAT_OF_EXTENSION)}.\n"
            f"To read other files, name them with a glob, such as '{os.path.join(folder, '*')}'."
        )
    if others := sorted(set(files) - set(data)):
        notice(f"{len(others)} of the files in {folder} are not taken for data: {', '.join(others[:5])}")
    return _without_held_out_v1(data, folder) if version == 1 else data


def _without_held_out_v1(files: list[str], folder: str) -> list[str]:
    """Version 1 leaves out only the shards that `datasets` names, beside those of `train`."""
    names = {file: os.path.relpath(file, folder).lower() for file in files}
    training = {file for file, name in names.items() if any(word for word, _ in _SPLIT_V1.findall(name))}
    shapes = {_SPLIT_V1.sub("*", names[file]) for file in training}
    held_out = {file for file, name in names.items() if file not in training and _SPLIT_V1.sub("*", name) in shapes}
    shards = {f for f in held_out if f.endswith(".arrow") or re.search(r"-\d{5}-of-\d{5}", os.path.basename(f))}
    return [file for file in files if file not in shards]


def _without_repeats(files: list[str]) -> set[str]:
    """Less links to the same file, compressed copies, and what `datasets` has cached."""
    by_identity: dict[object, str] = {}
    by_stem: dict[str, list[str]] = {}
    with_rows = {os.path.dirname(file) for file in files if file.endswith(".arrow") and not _is_map_cache(file)}
    repeats: dict[str, str] = {}
    for file in sorted(
        filter(os.path.isfile, files), key=lambda file: (os.path.islink(file), len(compression_suffix(file)))
    ):
        status = os.stat(file)  # some network file systems number no file
        first = by_identity.setdefault((status.st_dev, status.st_ino or os.path.realpath(file)), file)
        namesakes = by_stem.setdefault(os.path.abspath(stem(file)), [])
        if first != file:
            repeats[file] = first
        elif _is_map_cache(file) and os.path.dirname(file) in with_rows:
            repeats[file] = "the rows beside it"
        elif twin := next((other for other in namesakes if _same_content(file, other)), None):
            repeats[file] = twin
        else:
            namesakes.append(file)
    if repeats:
        shown = "; ".join(f"{file} repeats {first}" for file, first in list(repeats.items())[:3])
        notice(f"{len(repeats):,} of the input files are left out: {shown}.")
    return set(files) - set(repeats)


def _is_map_cache(file: str) -> bool:
    return _MAP_CACHE.fullmatch(os.path.basename(file)) is not None


def _same_content(first: str, second: str) -> bool:
    if extension(first) != extension(second):
        return False
    with explaining_failures(f"{first} or {second}"), open(first, "rb") as one, open(second, "rb") as other:
        streams = decompress(first, one)[1], decompress(second, other)[1]
        while (block := streams[0].read(HEAD_BYTES)) == streams[1].read(HEAD_BYTES):
            if not block:
                return True
    return False
