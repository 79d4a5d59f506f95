"""What a file's name says: its format, its compression, and the split that it belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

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
