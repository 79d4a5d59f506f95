"""Inferring from file and folder names which files are for training, validation and testing.

A folder that holds `train.jsonl` and `test.jsonl` must not be trained on whole. But `test` is also an ordinary word, as
in `blood_test.txt`, so a name is judged together with the other names in its folder. Files of records are held out
readily. Plain text files have names of all kinds, so they are held out only if they have a counterpart.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron.text.streams import content_extension, format_by_name, strip_extensions

SHARD_NUMBER = re.compile(r"[-._]\d{5}-of-\d{5}(-[0-9a-f]+)?")
"""How the `datasets` library numbers shards, as in `train-00000-of-00004.parquet`."""

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "eval", "evaluation", "heldout", "holdout"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# The folders of a manual or of a program often have these names too.
_AMBIGUOUS_WORDS = ("testing", "eval", "evaluation")
_FILLER_WORDS = ("set", "data", "dataset", "split", "part", "shard")
_CODE_OR_DOCS = re.compile(r"\.(md|rst|html?|py|ipynb|sh|[jt]sx?|[ch]|cc|[ch]pp|go|rs|java|rb|php|lua|ya?ml|toml)")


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
    own = [file for file in files if held_out.get(file) == split]
    if "train" in mentioned.values():
        return own or list(held_out) or list(files)
    return own or not_held_out or list(files)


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
    words = [re.sub(r"(?<=.)(set|data)$", "", word) for word in re.findall(r"[^\W\d_]+", text)]  # testset
    words = [word for word in words if word not in _FILLER_WORDS]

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
            word_is_enough = is_file or (is_unambiguous and name.word != "dev")
            return self._are_records_held_out(name, entry, word_is_enough)

        extension = content_extension(file)
        if is_file and _CODE_OR_DOCS.fullmatch(extension):
            return False
        has_train_counterpart = name.other_words in self._train_words
        if extension in (".txt", ".text") and is_unambiguous:
            return has_train_counterpart or (name.ends_with_word and name.other_words in self._unmarked_words)
        return has_train_counterpart and self._has_only_splits

    def _are_records_held_out(self, name: _Name, entry: str, word_is_enough: bool) -> bool:
        if SHARD_NUMBER.search(entry) or (word_is_enough and not name.other_words):
            return True
        if name.ends_with_word and (self._has_train_split or name.other_words in self._unmarked_words):
            return True
        if name.starts_with_word and self._has_train_split and name.word not in (*_AMBIGUOUS_WORDS, "dev"):
            return True
        return any(words <= name.other_words or name.other_words <= words for words in self._train_words)
