"""Tokenises raw text once, for configs whose data paths name it."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from megatron.data.indexed import dataset_exists
from megatron.files import draft_for, locked
from megatron.messages import UserError, notice, tell
from megatron.text.documents import DocumentEncoder
from megatron.text.inputs import format_by_name
from megatron.text.pipeline import Progress, write_datasets
from megatron.text.readers import Reader, ReadOptions
from megatron.tokenizer import Tokenizer

_RULES_VERSION = 2  # raise it when the same file would give other tokens
_DATASET = "data_text_document"


def tokenize_cached(path: str, tokenizer: Tokenizer, *, text_split: str, cache_dir: Path) -> str:
    """The prefix of a dataset of the documents at `path`, each followed by the end-of-document token."""
    reader = Reader([path], ReadOptions(text_split=text_split, other_fields=False))
    if not all(map(os.path.isfile, reader.files)):
        raise UserError(f"A data path must name files, and {path} does not. Make a dataset with `deepy preprocess`.")
    try:
        folder = cache_dir / "text" / _key(reader.files, f"{_RULES_VERSION} {text_split} {tokenizer.fingerprint()}")
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if dataset_exists(folder / _DATASET):
        return str(folder / _DATASET)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(Path(f"{folder}.lock")):
            if not dataset_exists(folder / _DATASET):
                tell(f"Tokenising {path} into {folder}")
                _build(reader, tokenizer, folder)
    except OSError as error:
        raise UserError(f"The cache {cache_dir} cannot be written: {error}\nSet data_cache_dir to another.") from None
    if len(reader.whole_text_files) == 1:
        notice(f"{path} is one document. To divide it, set text_split to line or blank-line.")
    return str(folder / _DATASET)


def _key(files: Sequence[str], rules: str) -> str:
    key = hashlib.sha256(rules.encode())
    for file in files:
        with open(file, "rb") as content:
            key.update(f" {format_by_name(file)} ".encode() + hashlib.file_digest(content, "sha256").digest())
    return key.hexdigest()[:32]


def _build(reader: Reader, tokenizer: Tokenizer, folder: Path) -> None:
    try:
        with draft_for(folder) as draft:
            write_datasets(reader, DocumentEncoder(tokenizer, ["text"], True), str(draft / "data"), Progress(reader))
            _publish(draft, folder)
    except UserError as error:
        if " --" not in str(error):
            raise
        raise UserError(
            f"{error}\nThe flags are those of `deepy preprocess`, whose output can be a data path."
        ) from None


def _publish(draft: Path, folder: Path) -> None:
    """Never replaces a file: on NFS, that breaks the mapping of a node which reads it. The first to finish wins."""
    try:
        draft.rename(folder)  # fails if the folder holds anything, and needs no hard links
    except OSError:
        for name in (f"{_DATASET}.bin", f"{_DATASET}.idx"):  # a cleaner may have deleted one. The bytes are the same.
            if not (folder / name).exists():
                with suppress(FileExistsError):
                    os.link(draft / name, folder / name)
