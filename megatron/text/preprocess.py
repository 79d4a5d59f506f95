"""Records to documents for pretraining.

Examples to GPT-NeoX's datasets of tokens, labels and rewards.

Tokenises raw text once, for configs whose data paths name it.
"""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from megatron.data.checks import ALLOW_OVERLAP_HINT
from megatron.data.digests import Digests
from megatron.data.index_cache import IndexCache, digest
from megatron.data.indexed import dataset_exists, token_dtype
from megatron.data.opening import RawText
from megatron.files import atomic_cache_folder, file_lock
from megatron.messages import UserError, notice, tell
from megatron.text.examples import IGNORE_INDEX, Example, ExampleFormat
from megatron.text.inputs import find_inputs, format_by_name, split_input_names
from megatron.text.pipeline import Encoded, Loss, Progress, write_datasets
from megatron.text.readers import Chunk, Reader, ReadOptions, distinct_files
from megatron.text.records import BadRecord, Record
from megatron.text.rewards import count_rewards
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.bulk import BulkEncoder, TooLongError


class DocumentEncoder:
    """Makes one dataset of each key. Empty documents are left out."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        keys: Sequence[str],
        append_eod: bool,
        clean: Callable[[str], str] = str,
        always_add: bool = False,
    ) -> None:
        """`always_add` gives a document start and end tokens even if it has its own, as GPT-NeoX does."""
        self._always_add = always_add
        self._tokenizer, self._keys, self._append_eod, self._clean = tokenizer, keys, append_eod, clean
        self._dtype = token_dtype(tokenizer.vocab_size)
        self.outputs = {f"_{key}_document": self._dtype for key in keys}

    @cached_property
    def _bulk(self) -> BulkEncoder:
        return BulkEncoder(self._tokenizer, self._always_add)  # on first use, so in the worker

    def __call__(self, chunk: Chunk) -> Encoded:
        encoded = Encoded()
        rows: list[tuple[Record, list[str]]] = []
        for record in chunk:
            try:
                if isinstance(record, BadRecord):
                    raise record
                rows.append((record, [self._clean(record.text(key)) for key in self._keys]))
            except BadRecord as bad:
                encoded.bad.append(bad)
        for column in range(len(self._keys)):
            kept = [(record, texts[column]) for record, texts in rows if texts[column]]
            encoded.counts["empty"] += len(rows) - len(kept)
            try:
                tokens, sizes = self._bulk.encode([text for _, text in kept], self._append_eod)
            except TooLongError as error:
                remedy = "Divide the document. A text file is divided by --text-split line or --text-split blank-line."
                raise UserError(str(kept[error.position][0].error(f"{error}\n{remedy}"))) from None
            encoded.datasets.append((tokens.astype(self._dtype), sizes))
        return encoded


Encode = Callable[[Record], Sequence[list[Example]]]


class LabelledEncoder:
    """Makes a token dataset and a label dataset for each key. `encode` gives a record's examples, key by key."""

    def __init__(self, keys: Sequence[str], encode: Encode, token_dtype: np.dtype, form: ExampleFormat) -> None:
        self._keys = keys
        self._encode = encode
        self._form = form
        self.outputs: dict[str, np.dtype] = {}
        for key in keys:
            self.outputs |= {f"_{key}_document": token_dtype, f"_{key}_label_document": np.dtype("<i4")}
            self.outputs |= {f"_{key}_reward_document": np.dtype("<f4")} if form.reward_field else {}

    def __call__(self, chunk: Chunk) -> Encoded:
        encoded = Encoded()
        marks = self._form.label_filter
        by_key: list[list[Example]] = [[] for _ in self._keys]
        for record in chunk:
            try:
                if isinstance(record, BadRecord):
                    raise record
                found = self._encode(record)
                marks.count(record, encoded.counts)
            except BadRecord as bad:
                encoded.bad.append(bad)
                continue
            if marks.is_bad(record):
                continue
            if not all(found):  # the keys' datasets stay aligned
                encoded.counts["empty"] += 1
                continue
            encoded.counts["records"] += 1
            for loss in {loss for examples in found for example in examples for loss in example.differences}:
                encoded.losses.setdefault(loss, Loss(record.location)).records += 1
            for examples, more in zip(by_key, found, strict=True):
                examples += more
        for examples in by_key:
            sizes = np.array([len(example.tokens) for example in examples], np.int64)
            tokens = np.concatenate([np.empty(0, np.int32), *(example.tokens for example in examples)])
            labels = np.concatenate([np.empty(0, np.int32), *(example.labels for example in examples)])
            encoded.datasets += [(tokens, sizes), (labels, sizes)]
            if self._form.reward_field:
                rewards = np.array([example.reward for example in examples], np.float32)
                encoded.datasets.append((rewards, np.ones_like(sizes)))
                encoded.counts.update(desirable=int((rewards > 0).sum()), undesirable=int((rewards <= 0).sum()))
                if not self._form.as_gpt_neox:
                    encoded.counts.update(count_rewards(rewards))
            encoded.counts.update(
                counted=int((labels != IGNORE_INDEX).sum()),
                prompts_cut=sum(example.prompt_cut > 0 for example in examples),
                prompt_tokens_cut=sum(example.prompt_cut for example in examples),
                responses_cut=sum(example.response_cut > 0 for example in examples),
                response_tokens_cut=sum(example.response_cut for example in examples),
            )
        return encoded


_DATASET = "data_text_document"


def tokenize_cached(text: RawText, tokenizer: Tokenizer, *, text_split: str, cache_dir: Path) -> str:
    """The prefix of a dataset of the text's documents, each followed by the end-of-document token.

    A run keeps the `version` that it began with. Version 1 reads a folder's `test.jsonl` and copies in other formats,
    and adds start and end tokens to a document that has its own.
    """
    files = resolve_files(text)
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
        with file_lock(Path(f"{folder}.lock")):
            if not dataset_exists(folder / _DATASET):
                tell(f"Tokenising {text.path} into {folder}")
                if text.version > 1:
                    files = distinct_files(files, options, split_input_names([text.path]))
                reader = Reader.of_files(files, options)
                _build(reader, DocumentEncoder(tokenizer, ["text"], True, always_add=text.version == 1), folder)
                if len(reader.whole_text_files) == 1 and text.split == "train":
                    notice(f"{text.path} is one document. To divide it, set text_split to line or blank-line.")
    except OSError as error:
        raise UserError(f"The cache {cache_dir} cannot be written: {error}\nSet data_cache_dir to another.") from None
    return str(folder / _DATASET)


def resolve_files(text: RawText) -> list[str]:
    """Training leaves out the files that the config also names for validation or the test."""
    files = find_inputs([text.path], text.split, text.version)
    if text.version == 1:
        return files
    for other in text.held_out:
        held_out = set(map(os.path.realpath, resolve_files(other)))
        rest = [file for file in files if os.path.realpath(file) not in held_out]
        key = f"`{other.split}_data_paths`"
        if not rest and len(files) < len(held_out):
            raise UserError(
                f"{other.path} in {key} takes in all of {text.path}, which is trained on.\n{ALLOW_OVERLAP_HINT}"
            )
        if 0 < len(rest) < len(files):  # the very same data is refused once it is opened, if that split is read at all
            notice(f"training leaves out the {len(files) - len(rest):,} files of {text.path} that are in {key}.")
            files = rest
    return files


def _build(reader: Reader, encoder: DocumentEncoder, folder: Path) -> None:
    try:
        with atomic_cache_folder(folder) as draft:
            write_datasets(reader, encoder, str(draft / "data"), Progress(reader))
    except UserError as error:
        if " --" not in str(error):
            raise
        raise UserError(
            f"{error}\nThe flags are those of `deepy preprocess`, whose output can be a data path."
        ) from None
