"""Tokenises raw text once, for configs whose data paths name it."""

import os
from contextlib import suppress
from pathlib import Path

from megatron.data.digests import Digests
from megatron.data.index_cache import IndexCache, digest
from megatron.data.indexed import dataset_exists
from megatron.data.locating import RawText
from megatron.data.overlap import TO_ALLOW
from megatron.files import draft_for, locked
from megatron.messages import UserError, notice, tell
from megatron.text.documents import DocumentEncoder
from megatron.text.file_names import format_by_name
from megatron.text.inputs import find_inputs, separate
from megatron.text.pipeline import Progress, write_datasets
from megatron.text.readers import Reader, ReadOptions, distinct_files
from megatron.tokenizer import Tokenizer

_DATASET = "data_text_document"


def tokenize_cached(text: RawText, tokenizer: Tokenizer, *, text_split: str, cache_dir: Path) -> str:
    """The prefix of a dataset of the text's documents, each followed by the end-of-document token.

    A run keeps the `version` that it began with. Version 1 reads a folder's `test.jsonl` and copies in other formats,
    and adds start and end tokens to a document that has its own.
    """
    files = files_of(text)
    if not all(map(os.path.isfile, files)):
        raise UserError(
            f"A data path must name files, and {text.path} does not. Make a dataset with `deepy preprocess`."
        )
    digests = Digests(IndexCache(cache_dir)).of_files(files)
    contents = [(format_by_name(file), digests[file]) for file in files]
    folder = cache_dir / "text" / digest(text.version, text_split, tokenizer.fingerprint(), contents)
    if dataset_exists(folder / _DATASET):
        return str(folder / _DATASET)
    options = ReadOptions(text_split=text_split, other_fields=False)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(Path(f"{folder}.lock")):
            if not dataset_exists(folder / _DATASET):
                tell(f"Tokenising {text.path} into {folder}")
                if text.version > 1:
                    files = distinct_files(files, options, separate([text.path]))
                reader = Reader.of_files(files, options)
                _build(reader, DocumentEncoder(tokenizer, ["text"], True, always_add=text.version == 1), folder)
                if len(reader.whole_text_files) == 1 and text.split == "train":
                    notice(f"{text.path} is one document. To divide it, set text_split to line or blank-line.")
    except OSError as error:
        raise UserError(f"The cache {cache_dir} cannot be written: {error}\nSet data_cache_dir to another.") from None
    return str(folder / _DATASET)


def files_of(text: RawText) -> list[str]:
    """Training leaves out the files that the config also names for validation or the test."""
    files = find_inputs([text.path], text.split, text.version)
    if text.version == 1:
        return files
    for other in text.held_out:
        held_out = set(map(os.path.realpath, files_of(other)))
        rest = [file for file in files if os.path.realpath(file) not in held_out]
        key = f"`{other.split}_data_paths`"
        if not rest and len(files) < len(held_out):
            raise UserError(f"{other.path} in {key} takes in all of {text.path}, which is trained on.\n{TO_ALLOW}")
        if 0 < len(rest) < len(files):  # the very same data is refused once it is opened, if that split is read at all
            notice(f"training leaves out the {len(files) - len(rest):,} files of {text.path} that are in {key}.")
            files = rest
    return files


def _build(reader: Reader, encoder: DocumentEncoder, folder: Path) -> None:
    try:
        with draft_for(folder) as draft:
            write_datasets(reader, encoder, str(draft / "data"), Progress(reader))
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
