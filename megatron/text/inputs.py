"""Expanding the names that a user gives (files, folders, globs, comma-separated lists) into a list of data files.

The list has no duplicates: links to the same file, compressed copies and the cache files of the `datasets` library are
dropped.

A folder or a glob gives only the files of the requested split, so one that holds `train.jsonl` and `test.jsonl` is not
trained on whole. `test` is also an ordinary word, as in `blood_test.txt`, so a name is judged together with the other
names in its folder.
"""

import glob
import json
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron.data.indexed import DESCRIPTION_SUFFIX
from megatron.data.position import FORMAT_VERSION
from megatron.messages import UserError, notice
from megatron.paths import local_name
from megatron.text.streams import (
    COMPRESSION_SUFFIXES,
    FORMAT_OF_EXTENSION,
    HEAD_BYTES,
    compression_suffix,
    content_extension,
    decompress,
    explain_read_errors,
    format_by_name,
    strip_extensions,
)

STANDARD_INPUT = "-"
HUB_PREFIX = "hf:"
SHARD_NUMBER = re.compile(r"[-._]\d{5}-of-\d{5}(-[0-9a-f]+)?")
"""How the `datasets` library numbers shards, as in `train-00000-of-00004.parquet`."""

# The files that accompany the data in a downloaded or saved dataset.
_METADATA_FILE = re.compile(r"(readme|licen[cs]e)(\..*)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
# `datasets` writes a folder's rows again to such a file after `map` or `filter`.
_MAP_CACHE_FILE = re.compile(r"cache-\w+\.arrow")
# The entries that identify the output folder of a run, of `deepy score` and of `deepy map`. The last two hold copies of
# their input.
_OUTPUT_FOLDER_ENTRIES = (
    ("run.json", "metrics.jsonl"),
    ("run.json", "latest"),
    ("_scores.json",),
    ("report.md", "map.png", "site"),
)

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "eval", "evaluation", "heldout", "holdout"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# The folders of a manual or of a program often have these names too.
_AMBIGUOUS_WORDS = ("testing", "eval", "evaluation")
_FILLER_WORDS = ("set", "data", "dataset", "split", "part", "shard")
_CODE_OR_DOCS = re.compile(r"\.(md|rst|html?|py|ipynb|sh|[jt]sx?|[ch]|cc|[ch]pp|go|rs|java|rb|php|lua|ya?ml|toml)")
# The split words of version 1, with any shard number. The first group is empty unless the word is `train`.
_SPLIT_V1 = re.compile(r"(?<![a-z])(?:(train)|test|validation|valid|val|dev|eval)(?![a-z])(-\d{5}-of-\d{5}[^./]*)?")


def find_inputs(names: Sequence[str], split: str = "train", version: int = FORMAT_VERSION) -> list[str]:
    """Expand names into files. Each folder and glob gives its files of `split`, sorted by path.

    A file is listed once, however many names lead to it, unless the very same name is repeated. `version` is a run's
    `Source.version`: a resumed run keeps the rules that it started with.
    """
    names = split_input_names(names)
    if not names:
        raise UserError("No input is named.")
    files_of_name = {name: _expand_name(name, split, version) for name in dict.fromkeys(names)}
    first_name: dict[str, str] = {}  # the first name that leads to each file
    for name, files in files_of_name.items():
        for file in files:
            first_name.setdefault(file, name)
    duplicates = _find_duplicates(list(first_name))
    report_duplicates(duplicates)

    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        notice(f"{repeated[0]} is named more than once, and is read each time.")
    inputs = []
    for name in names:
        for file in files_of_name[name]:
            if first_name[file] == name and file not in duplicates:
                inputs.append(file)
    return inputs


def split_input_names(names: Sequence[str]) -> list[str]:
    """Split comma-separated lists. The name of an existing path is never split or stripped."""
    result = []
    for name in names:
        parts = [name] if os.path.exists(name) else name.split(",")
        for part in filter(str.strip, parts):
            result.append(part if os.path.exists(part) else part.strip())
    return result


def validate_shell_glob(names: Sequence[str], files: list[str]) -> None:
    """Reject names that look like a shell's expansion of `data/*`, if they mix training and held-out files.

    A shell passes the matches in sorted order. That is the only sign of a glob, and the user may have typed them too.
    """
    names = list(names)
    if len(names) < 2 or not all(map(os.path.exists, names)):
        return
    locale_order = sorted(names, key=lambda name: re.sub(r"[\W_]", "", name).lower())  # as most locales sort
    if names not in (sorted(names), locale_order):
        return
    if os.path.commonpath(map(os.path.abspath, names)) == os.path.abspath(names[0]):
        return  # no glob gives a folder together with files in it

    root = os.path.commonpath([os.path.dirname(os.path.abspath(name)) for name in names])
    train_files = set(files_of_split(files, root, "train"))
    for file in files:
        if file not in train_files:
            raise UserError(
                f"{file} is named as held-out data, and would be read together with {min(train_files)}.\n"
                "Leave it out, or put a glob in quotes, which does that. To read all, join their names with commas."
            )


def report_duplicates(duplicates: Mapping[str, str]) -> None:
    """Tell the user which files are skipped. `duplicates` maps each of them to what it repeats."""
    if duplicates:
        shown = "; ".join(f"{file} repeats {original}" for file, original in list(duplicates.items())[:3])
        notice(f"{len(duplicates):,} of the input files are left out: {shown}.")


# Folders and globs


def _expand_name(name: str, split: str, version: int) -> list[str]:
    if name == STANDARD_INPUT or name.startswith(HUB_PREFIX):
        return [name]
    path = local_name(name)
    if os.path.exists(path):
        root = path
        matches = [path]
    else:
        root = os.path.dirname(re.split(r"[*?[]", path)[0])  # the folder before the first wildcard
        matches = [match for match in _glob(path) if not _is_output_folder(match)]
    if not matches:
        raise UserError(f"The input {name} does not exist. Relative paths start at {Path.cwd()}.")

    files = []
    for match in matches:
        if os.path.isdir(match):
            files += _data_files_in(match, split, version)
        else:
            files.append(match)
    files = [file for file in dict.fromkeys(files) if not file.endswith(DESCRIPTION_SUFFIX)]
    if version == 1 or files == [path]:  # a file that is named directly is read, whatever its split
        return files

    split_files = files_of_split(files, root, split)
    others = sorted(set(files) - set(split_files))
    if others and split == "train":
        notice(f"{len(others):,} held-out files of {name} are not read: {', '.join(others[:5])}. To read one, name it.")
    return split_files


def _data_files_in(folder: str, split: str, version: int) -> list[str]:
    """Return the files below a folder whose names look like data, and tell the user about the others."""
    all_files = _list_files(folder, "train" if version == 1 else split)
    files = list(filter(_is_data_file, all_files))
    if not files:
        raise UserError(
            f"The folder {folder} has no file that ends in {', '.join(FORMAT_OF_EXTENSION)}.\n"
            f"To read other files, name them with a glob, such as '{os.path.join(folder, '*')}'."
        )
    others = sorted(set(all_files) - set(files))
    if others:
        notice(f"{len(others)} of the files in {folder} are not taken for data: {', '.join(others[:5])}")
    if version == 1:
        return _drop_held_out_v1(files, folder)
    return files


def _is_data_file(file: str) -> bool:
    has_data_extension = content_extension(file) in FORMAT_OF_EXTENSION or file.lower().endswith(COMPRESSION_SUFFIXES)
    return has_data_extension and not _METADATA_FILE.fullmatch(os.path.basename(file))


def _drop_held_out_v1(files: list[str], folder: str) -> list[str]:
    """Apply the rule of version 1: drop only held-out shards named by `datasets` that have a `train` counterpart."""
    patterns = {}  # each file's name with `*` for its split, so that counterparts are equal
    train_files = set()
    for file in files:
        name = os.path.relpath(file, folder).lower()
        patterns[file] = _SPLIT_V1.sub("*", name)
        if any(train_word for train_word, _ in _SPLIT_V1.findall(name)):
            train_files.add(file)
    train_patterns = {patterns[file] for file in train_files}

    kept = []
    for file in files:
        is_held_out = file not in train_files and patterns[file] in train_patterns
        is_shard = file.endswith(".arrow") or re.search(r"-\d{5}-of-\d{5}", os.path.basename(file))
        if not (is_held_out and is_shard):
            kept.append(file)
    return kept


def _glob(pattern: str) -> list[str]:
    """Return a glob's matches, sorted. `glob`'s own `**` follows a cycle of links until the path is too long."""
    recursive = re.fullmatch(r"(.*?/)??\*\*(?:/(.*))?", pattern, re.DOTALL)
    if recursive is None:
        return sorted(glob.glob(pattern))
    before, after = recursive.groups()
    roots = glob.glob(before) if before else [""]
    if not after:
        return sorted(root or "." for root in roots)
    matches = set()
    for root in roots:
        for folder in _list_folders(root):
            matches.update(_glob(os.path.join(glob.escape(folder), after)))
    return sorted(matches)


def _list_files(root: str, split: str) -> list[str]:
    """Return all files below `root`, sorted. A dataset that `datasets` saved gives only its files for `split`."""
    files: list[str] = []
    saved_datasets: list[Path] = []
    for folder in sorted(_list_folders(root)):
        if any(Path(folder).is_relative_to(dataset) for dataset in saved_datasets):
            continue
        dataset_files = _saved_dataset_files(folder, split)
        if dataset_files:
            files += dataset_files
            saved_datasets.append(Path(folder))
        else:
            files += [path for path in _list_entries(folder) if not os.path.isdir(path)]
    return sorted(files)


def _list_folders(root: str) -> list[str]:
    """Return `root` and the folders below it. Each real folder is visited once, however many links lead to it."""
    # A link to a parent of `root` would lead back here, and bring in all its siblings.
    seen = set(map(str, Path(os.path.realpath(root)).parents))
    queue = deque([root])
    folders = []
    repeated = []
    while queue:
        folder = queue.popleft()
        real_path = os.path.realpath(folder)
        if real_path in seen:
            repeated.append(folder)
            continue
        seen.add(real_path)
        folders.append(folder)
        for path in _list_entries(folder):
            if not os.path.isdir(path) or _is_output_folder(path):
                continue
            # Links are visited last, so that a folder is listed under its own name.
            if os.path.islink(path):
                queue.append(path)
            else:
                queue.appendleft(path)
    if repeated:
        notice(f"links that would repeat a folder are not followed: {', '.join(repeated[:5])}")
    return folders


def _list_entries(folder: str) -> list[str]:
    """Return the paths in a folder, sorted, without hidden ones."""
    try:
        names = sorted(os.listdir(folder or "."))
    except OSError as error:
        if os.path.basename(folder) == "lost+found":
            return []
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}. Allow that, or move it.") from None
    return [os.path.join(folder, name) for name in names if not name.startswith(".")]


def _is_output_folder(folder: str) -> bool:
    """Return whether a Deepy command wrote this folder. Users often keep those next to their data."""
    return any(all(os.path.exists(os.path.join(folder, name)) for name in names) for names in _OUTPUT_FOLDER_ENTRIES)


# Inferring splits from names


def files_of_split(files: Sequence[str], root: str, split: str) -> list[str]:
    """Return the files of a folder or glob that belong to `split`. Only the parts of a path below `root` count."""
    paths = {file: Path(os.path.relpath(file, root or ".")).parts for file in files}
    entries: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in paths.values():
        for depth, entry in enumerate(parts):
            entries[parts[:depth]].add(entry)
    folders = {parent: _Folder(names) for parent, names in entries.items()}

    # In both, the innermost part of a path wins.
    mentioned: dict[str, str] = {}  # the split whose word occurs in the file's path
    held_out: dict[str, str] = {}  # the split for which the file is held out
    for file, parts in paths.items():
        for depth, entry in enumerate(parts):
            folder = folders[parts[:depth]]
            entry_split = folder.names[entry].split
            if entry_split is None:
                continue
            mentioned[file] = entry_split
            if folder.is_held_out(entry, file):
                held_out[file] = entry_split

    not_held_out = [file for file in files if file not in held_out]
    if split == "train":
        # If every file looks like held-out data, the user has asked for exactly that.
        if all(mentioned.get(file) in ("valid", "test") for file in not_held_out):
            return list(files)
        return not_held_out
    split_files = [file for file in files if held_out.get(file) == split]
    if split_files:
        return split_files
    # No file is marked for this split. Next to training data, the other held-out split stands in for it. Without any,
    # the whole folder was named for this split, so only the other split's files are left out.
    if "train" in mentioned.values():
        return list(held_out) or list(files)
    return not_held_out or list(files)


def split_by_name(path: str) -> str | None:
    """Return `train`, `valid` or `test` if the name of a file or of its folder says so, ignoring other files."""
    file = _parse_name(os.path.basename(path))
    if file.split and (file.ends_with_word or SHARD_NUMBER.search(path)):
        return file.split
    folder = _parse_name(os.path.basename(os.path.dirname(path)))
    if folder.other_words:
        return None
    return folder.split


class _Name(NamedTuple):
    """The words in the name of a file or folder."""

    word: str | None
    """The word that names a split, if any."""
    other_words: frozenset[str]
    """The remaining words, without numbers and fillers."""
    starts_with_word: bool
    ends_with_word: bool

    @property
    def split(self) -> str | None:
        return _SPLIT_OF_WORD.get(self.word or "")


def _parse_name(name: str) -> _Name:
    text = SHARD_NUMBER.sub("", strip_extensions(name))
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()  # camelCase
    text = re.sub(r"(held|hold)[-_ ]out", r"\1out", text)
    words = []
    for letters in re.findall(r"[^\W\d_]+", text):
        stem = re.sub(r"(?<=.)(set|data)$", "", letters)  # `testset` means `test`
        if stem not in _FILLER_WORDS:
            words.append(stem)

    split_words = [word for word in words if word in _SPLIT_OF_WORD]
    # A word for training wins, so `train_test_split` and `train+dev` are not held out. Otherwise the last word does.
    train_words = [word for word in split_words if _SPLIT_OF_WORD[word] == "train"]
    word = None
    if train_words:
        word = train_words[0]
    elif split_words:
        word = split_words[-1]
    return _Name(
        word=word,
        other_words=frozenset(words) - set(split_words),
        starts_with_word=words[:1] == [word],
        ends_with_word=words[-1:] == [word],
    )


class _Folder:
    """The names in one folder, which together show whether `test` in one of them means a split."""

    def __init__(self, entries: set[str]) -> None:
        self.names = {entry: _parse_name(entry) for entry in entries}
        train_names = [name for name in self.names.values() if name.split == "train"]
        unmarked = {entry: name for entry, name in self.names.items() if name.split is None}

        # `wiki_test` has a counterpart in `wiki_train`, or in plain `wiki`.
        self._train_words = {name.other_words for name in train_names}
        self._unmarked_words = {name.other_words for name in unmarked.values() if name.other_words}
        self._has_only_splits = all(entry.lower().startswith(("readme", "licen")) for entry in unmarked)
        # Among files that are named by topic, `strength_training` is just another topic.
        self._has_train_split = any(
            self._has_only_splits or name.word != "training" or not name.other_words for name in train_names
        )

    def is_held_out(self, entry: str, file: str) -> bool:
        """Return whether `entry`, the name of `file` or of a folder above it, marks the file as held-out data."""
        name = self.names[entry]
        if name.split in (None, "train"):
            return False
        is_file = entry == os.path.basename(file)
        is_unambiguous = name.word not in _AMBIGUOUS_WORDS
        if format_by_name(file) not in (None, "text"):
            # A file of records is held out on little evidence.
            word_is_enough = is_file or (is_unambiguous and name.word != "dev")
            return self._are_records_held_out(name, entry, word_is_enough)

        # Plain text files have names of all kinds, so they are held out only if they have a counterpart.
        extension = content_extension(file)
        if is_file and _CODE_OR_DOCS.fullmatch(extension):
            return False
        has_train_counterpart = name.other_words in self._train_words
        if extension in (".txt", ".text") and is_unambiguous:
            return has_train_counterpart or (name.ends_with_word and name.other_words in self._unmarked_words)
        return has_train_counterpart and self._has_only_splits

    def _are_records_held_out(self, name: _Name, entry: str, word_is_enough: bool) -> bool:
        # `test-00000-of-00002.parquet`, or `test.jsonl`
        if SHARD_NUMBER.search(entry) or (word_is_enough and not name.other_words):
            return True
        # `wiki_test.jsonl` next to any training file, or next to `wiki.jsonl`
        if name.ends_with_word and (self._has_train_split or name.other_words in self._unmarked_words):
            return True
        # `test_wiki.jsonl` next to any training file
        if name.starts_with_word and self._has_train_split and name.word not in (*_AMBIGUOUS_WORDS, "dev"):
            return True
        # `wiki_test_en.jsonl` next to `wiki_train.jsonl`
        return any(words <= name.other_words or name.other_words <= words for words in self._train_words)


# Datasets written by `datasets.save_to_disk`


def _saved_dataset_files(folder: str, split: str) -> list[str]:
    """Return the files that a saved dataset lists, or nothing for any other folder.

    The folder's other files are not data: the results of `map` are cached there.
    """
    split_names = list(map(str, _read_json_list(folder, "dataset_dict.json", "splits")))
    if split_names:
        folder = os.path.join(folder, _choose_saved_split(folder, split_names, split))
    files = []
    for entry in _read_json_list(folder, "state.json", "_data_files"):
        if isinstance(entry, dict):
            files.append(os.path.join(folder, os.path.basename(str(entry.get("filename")))))
    if not files:
        if split_names:
            raise UserError(f"{folder} has no state.json that lists its data. Save or copy the dataset again.")
        return []

    metadata = ("state.json", "dataset_info.json")
    others = [path for path in _list_entries(folder) if path not in files and os.path.basename(path) not in metadata]
    if others:
        notice(
            f"{len(others)} of the files in {folder} are not listed in its state.json, and are left out: {others[0]}"
        )
    return files


def _choose_saved_split(folder: str, names: list[str], split: str) -> str:
    """Return the subfolder of a saved `DatasetDict` that serves as `split`."""
    if "train" not in names and len(names) > 1:
        raise UserError(
            f"{folder} has the splits {', '.join(names)}, and none is called train.\n"
            f"Name the one to read, as in {os.path.join(folder, names[0])}."
        )
    default = "train" if "train" in names else os.path.basename(names[0])
    if split == "train":
        others = [os.path.join(folder, name) for name in names if name != default]
        if others:
            notice(f"of {folder} only the split train is read. To read another, name it: {', '.join(others[:5])}")
        return default

    held_out = [name for name in names if split_by_name(name) in ("valid", "test")]
    held_out.sort(key=lambda name: split_by_name(name) != split)  # the requested split first
    if held_out:
        return os.path.basename(held_out[0])
    return default


def _read_json_list(folder: str, file: str, key: str) -> list:
    """Return the list under `key` in a JSON file, or an empty one if the file is missing or is another program's."""
    path = Path(folder, file)
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}\nSave or copy the dataset again, or name its files.") from None
    if isinstance(content, dict) and isinstance(content.get(key), list):
        return content[key]
    return []


# Duplicate files


def _find_duplicates(files: list[str]) -> dict[str, str]:
    """Map each link to a listed file, compressed copy and `datasets` cache file to what it repeats."""
    arrow_folders = {os.path.dirname(file) for file in files if file.endswith(".arrow") and not _is_map_cache(file)}
    by_inode: dict[object, str] = {}
    by_stem: dict[str, list[str]] = {}
    duplicates: dict[str, str] = {}
    # The first of equal files is kept, so real files go before links, and uncompressed files before compressed ones.
    candidates = list(filter(os.path.isfile, files))
    candidates.sort(key=lambda file: (os.path.islink(file), len(compression_suffix(file))))
    for file in candidates:
        status = os.stat(file)
        inode = status.st_ino or os.path.realpath(file)  # some network file systems have no inode numbers
        original = by_inode.setdefault((status.st_dev, inode), file)
        if original != file:
            duplicates[file] = original
            continue
        if _is_map_cache(file) and os.path.dirname(file) in arrow_folders:
            duplicates[file] = "the rows beside it"
            continue
        same_stem = by_stem.setdefault(os.path.abspath(strip_extensions(file)), [])
        for other in same_stem:
            if _have_same_content(file, other):
                duplicates[file] = other
                break
        else:
            same_stem.append(file)
    return duplicates


def _is_map_cache(file: str) -> bool:
    return _MAP_CACHE_FILE.fullmatch(os.path.basename(file)) is not None


def _have_same_content(first: str, second: str) -> bool:
    """Return whether two files of one format hold the same bytes once they are decompressed."""
    if content_extension(first) != content_extension(second):
        return False
    with (
        explain_read_errors(f"{first} or {second}"),
        open(first, "rb") as first_file,
        open(second, "rb") as second_file,
    ):
        _, first_stream = decompress(first, first_file)
        _, second_stream = decompress(second, second_file)
        while True:
            block = first_stream.read(HEAD_BYTES)
            if block != second_stream.read(HEAD_BYTES):
                return False
            if not block:
                return True
