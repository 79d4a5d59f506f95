"""Preprocessing: raw files to `.bin/.idx` datasets of documents, fine-tuning examples or preference pairs.

`build_document_job`, `build_example_job` and `build_pair_job` each pair a reader with an encoder, and
`PreprocessJob.run` sends them through the pipeline. `tokenize_cached` does the same for a config whose data paths name
raw text, and keeps the result in a cache.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from megatron.config.schema.data import TokenizerConfig
from megatron.config.schema.objectives import REWARDS_SUFFIX
from megatron.data.checks import ALLOW_OVERLAP_HINT
from megatron.data.description import DatasetDescription, ExampleLayout, companion_prefix, write_description
from megatron.data.digests import Digests
from megatron.data.index_cache import IndexCache, digest
from megatron.data.indexed import IGNORED_LABEL, IndexedWriter, dataset_exists, token_dtype
from megatron.data.opening import RawText
from megatron.files import atomic_cache_folder, file_lock
from megatron.launch.ranks import detect_rank
from megatron.messages import UserError, notice, say, tell
from megatron.signals import unwind_on_signals
from megatron.text.examples import Example, ExampleEncoder, ExampleFormat
from megatron.text.inputs import find_inputs, split_input_names
from megatron.text.pipeline import (
    ChunkEncoder,
    DistributedJob,
    EncodedChunk,
    Occurrences,
    Progress,
    WriteResult,
    write_datasets,
)
from megatron.text.preferences import PairEncoder
from megatron.text.readers import Chunk, Reader, ReadOptions, distinct_files
from megatron.text.records import BadRecord, Record
from megatron.text.rewards import count_rewards
from megatron.text.streams import format_by_name
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import (
    as_huggingface,
    build_base_tokenizer,
    extend_tokenizer,
    format_tokens,
    tokens_added_since,
)
from megatron.tokenizer.bulk import BulkEncoder, TooLongError

MAX_DEFAULT_WORKERS = 8

_CACHED_DATASET = "data_text_document"


@dataclass(frozen=True)
class RunOptions:
    """How to run a `PreprocessJob`."""

    num_workers: int | None = None
    """By default one per core, up to `MAX_DEFAULT_WORKERS`."""
    skip_bad_records: bool = False
    expected_documents: int | None = None
    log_interval: int = 1
    """The minimum number of documents between two progress updates."""
    resume_key: Mapping[str, str] = field(default_factory=dict)
    """The caller's settings that affect the tokens. A distributed job reuses finished parts only if these match."""


@dataclass(frozen=True)
class PreprocessJob:
    """An input, and everything needed to encode it and to describe the resulting datasets."""

    reader: Reader
    encoder: ChunkEncoder
    tokenizer: Tokenizer
    description: DatasetDescription
    form: ExampleFormat | None = None
    """None for plain documents."""
    uses_chat_template: bool = False

    def run(self, prefix: str, options: RunOptions) -> WriteResult | None:
        """Write the datasets and their descriptions.

        Under a launcher such as torchrun or Slurm, the ranks divide the files among themselves. One of them returns the
        result, and the others return None.
        """
        rank_info = detect_rank()
        # Ranks divide whole files, which rules out standard input and hub datasets.
        can_divide = len(self.reader.files) > 1 and all(map(os.path.isfile, self.reader.files))
        with unwind_on_signals():
            if rank_info is None or rank_info.world_size <= 1 or not can_divide:
                result = self._write(self.reader, prefix, options)
                self._write_descriptions(result)
                return result

            def write_part(reader: Reader, part_prefix: str) -> WriteResult:
                part_options = replace(options, expected_documents=None)  # that count is of the whole input
                return self._write(reader, part_prefix, part_options, rank_info.local_world_size, allow_empty=True)

            # The fingerprint does not cover the chat template.
            chat_template = getattr(self.tokenizer, "chat_template", None)
            settings = (options.resume_key, self.tokenizer.fingerprint(), chat_template)
            job = DistributedJob(self.reader, self.encoder, prefix, settings)
            return job.run(rank_info.rank, rank_info.world_size, write_part, self._write_descriptions)

    def datasets_by_key(self, result: WriteResult) -> list[list[IndexedWriter]]:
        """Group the datasets by key. Each group has the tokens, followed by any labels and rewards."""
        if self.form is None:
            size = 1  # documents
        elif self.form.reward_field:
            size = 3  # tokens, labels and rewards
        else:
            size = 2  # tokens and labels
        return [result.datasets[start : start + size] for start in range(0, len(result.datasets), size)]

    def _write(
        self, reader: Reader, prefix: str, options: RunOptions, local_world_size: int = 1, allow_empty: bool = False
    ) -> WriteResult:
        return write_datasets(
            reader,
            self.encoder,
            prefix,
            Progress(reader, options.expected_documents, options.log_interval),
            num_workers=options.num_workers or _default_num_workers(local_world_size),
            skip_bad=options.skip_bad_records,
            allow_empty=allow_empty,
        )

    def _write_descriptions(self, result: WriteResult) -> None:
        for tokens, *_ in self.datasets_by_key(result):
            write_description(tokens.prefix, self.description)
            if self.form is not None and not self.form.reward_field:
                # The rewards of an earlier command belong to the examples that have just been replaced.
                rewards_prefix = companion_prefix(tokens.prefix, REWARDS_SUFFIX)
                Path(f"{rewards_prefix}.idx").unlink(missing_ok=True)
                Path(f"{rewards_prefix}.bin").unlink(missing_ok=True)


def build_document_job(
    names: Sequence[str],
    read_options: ReadOptions,
    tokenizer_config: TokenizerConfig,
    *,
    append_eod: bool = True,
    clean: Callable[[str], str] = str,
    as_gpt_neox: bool = False,
) -> PreprocessJob:
    """Build a job that writes one dataset of plain documents for each of `read_options.fields`."""
    tokenizer, description = _build_tokenizer(tokenizer_config)
    reader = Reader(names, replace(read_options, other_fields=False))
    encoder = DocumentEncoder(tokenizer, read_options.fields, append_eod, clean, always_add=as_gpt_neox)
    return PreprocessJob(reader, encoder, tokenizer, description.model_copy(update={"gpt_neox_script": as_gpt_neox}))


def build_example_job(
    names: Sequence[str],
    read_options: ReadOptions,
    tokenizer_config: TokenizerConfig,
    forms: Mapping[str, ExampleFormat],
    clean: Callable[[str], str] = str,
) -> PreprocessJob:
    """Build a job that writes tokens and labels under each key of `forms`, which may differ only in their fields."""
    form = next(iter(forms.values()))
    tokenizer, description = _build_tokenizer(tokenizer_config, form.template_source)
    encoders = []
    fields: list[str] = []
    for key_form in forms.values():
        # The tokenizer already has the template, so the encoder must not load it again.
        encoders.append(ExampleEncoder(tokenizer, replace(key_form, template_source=None), clean))
        fields += key_form.fields
    reader = Reader(names, replace(read_options, fields=tuple(fields)))

    def encode(record: Record) -> list[list[Example]]:
        return [encoder.encode(record) for encoder in encoders]

    labelled = LabelledEncoder(list(forms), encode, token_dtype(tokenizer.vocab_size), form)
    return _labelled_job(reader, labelled, tokenizer, description, encoders[0].uses_chat_template)


def build_pair_job(
    names: Sequence[str],
    read_options: ReadOptions,
    tokenizer_config: TokenizerConfig,
    form: ExampleFormat,
    clean: Callable[[str], str] = str,
) -> PreprocessJob:
    """Build a job that writes tokens and labels under the keys `chosen` and `rejected`."""
    tokenizer, description = _build_tokenizer(tokenizer_config, form.template_source)
    encoder = PairEncoder(tokenizer, replace(form, template_source=None), clean)
    reader = Reader(names, replace(read_options, fields=form.fields))

    def encode(record: Record) -> list[list[Example]]:
        chosen, rejected = encoder.encode(record)
        return [[chosen], [rejected]]

    labelled = LabelledEncoder(
        ["chosen", "rejected"], encode, token_dtype(tokenizer.vocab_size), form, shared_prompt=True
    )
    return _labelled_job(reader, labelled, tokenizer, description, encoder.uses_chat_template)


def _labelled_job(
    reader: Reader,
    encoder: "LabelledEncoder",
    tokenizer: Tokenizer,
    description: DatasetDescription,
    uses_chat_template: bool,
) -> PreprocessJob:
    details = {
        "layout": ExampleLayout.of(tokenizer, uses_chat_template),
        "needs_labels": encoder.form.mask_prompts,
        "gpt_neox_script": encoder.form.as_gpt_neox,
    }
    description = description.model_copy(update=details)
    return PreprocessJob(reader, encoder, tokenizer, description, encoder.form, uses_chat_template)


def _build_tokenizer(config: TokenizerConfig, chat_template: str | None = None) -> tuple[Tokenizer, DatasetDescription]:
    """Return the tokenizer with its template and added tokens, and the description of a dataset made with it."""
    base = build_base_tokenizer(config)
    tokenizer = extend_tokenizer(base, config.model_copy(update={"chat_template": chat_template}))
    added = {}
    if tokenizer is not base:
        added = tokens_added_since(as_huggingface(base), tokenizer)
    if added:
        say(f"Added to the tokenizer: {format_tokens(tokenizer, list(added))}")
    return tokenizer, DatasetDescription.of(config, tokenizer).model_copy(update={"added_tokens": added})


def _default_num_workers(local_world_size: int) -> int:
    """Divide the cores that this process may use among the node's ranks."""
    num_cores = os.cpu_count() or 1
    if sys.platform == "linux":
        num_cores = len(os.sched_getaffinity(0))
    return min(max(num_cores // local_world_size, 1), MAX_DEFAULT_WORKERS)


# Encoders


class DocumentEncoder:
    """Encodes plain documents for pretraining, into one dataset for each key. Empty documents are left out."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        keys: Sequence[str],
        append_eod: bool,
        clean: Callable[[str], str] = str,
        always_add: bool = False,
    ) -> None:
        """With `always_add`, a document gets BOS and EOS even if it has them already, as in GPT-NeoX."""
        self._tokenizer = tokenizer
        self._keys = keys
        self._append_eod = append_eod
        self._clean = clean
        self._always_add = always_add
        self._dtype = token_dtype(tokenizer.vocab_size)
        self.outputs = {f"_{key}_document": self._dtype for key in keys}

    @cached_property
    def _bulk_encoder(self) -> BulkEncoder:
        return BulkEncoder(self._tokenizer, self._always_add)  # built on first use, which is in the worker

    def __call__(self, chunk: Chunk) -> EncodedChunk:
        encoded = EncodedChunk()
        rows: list[tuple[Record, list[str]]] = []  # each record, with its text under each key
        for record in chunk:
            if isinstance(record, BadRecord):
                encoded.bad_records.append(record)
                continue
            try:
                rows.append((record, [self._clean(record.text(key)) for key in self._keys]))
            except BadRecord as error:
                encoded.bad_records.append(error)

        for column in range(len(self._keys)):
            documents = [(record, texts[column]) for record, texts in rows if texts[column]]
            encoded.counts["empty"] += len(rows) - len(documents)
            try:
                tokens, sizes = self._bulk_encoder.encode([text for _, text in documents], self._append_eod)
            except TooLongError as error:
                record, _ = documents[error.position]
                raise UserError(
                    f"{record.location}: {error}\n"
                    "Divide the document. A text file is divided by --text-split line or --text-split blank-line."
                ) from None
            encoded.datasets.append((tokens.astype(self._dtype), sizes))
        return encoded


class LabelledEncoder:
    """Encodes examples into GPT-NeoX's aligned datasets: tokens, labels and any rewards, for each key."""

    def __init__(
        self,
        keys: Sequence[str],
        encode: Callable[[Record], Sequence[list[Example]]],
        dtype: np.dtype,
        form: ExampleFormat,
        shared_prompt: bool = False,
    ) -> None:
        """`encode` returns a record's examples for each of `keys`. `dtype` is that of the tokens.

        With `shared_prompt`, a record's examples all have one prompt, whose truncation is counted once.
        """
        self._shared_prompt = shared_prompt
        self._keys = keys
        self._encode = encode
        self.form = form
        self.outputs: dict[str, np.dtype] = {}
        for key in keys:
            self.outputs[f"_{key}_document"] = dtype
            self.outputs[f"_{key}_label_document"] = np.dtype("<i4")  # signed, for IGNORED_LABEL
            if form.reward_field:
                self.outputs[f"_{key}_reward_document"] = np.dtype("<f4")

    def __call__(self, chunk: Chunk) -> EncodedChunk:
        encoded = EncodedChunk()
        label_filter = self.form.label_filter
        examples_by_key: list[list[Example]] = [[] for _ in self._keys]
        for record in chunk:
            if isinstance(record, BadRecord):
                encoded.bad_records.append(record)
                continue
            try:
                record_examples = self._encode(record)
                label_filter.count(record, encoded.counts)
            except BadRecord as error:
                encoded.bad_records.append(error)
                continue
            if label_filter.is_bad(record):
                continue
            if not all(record_examples):  # drop it under every key, so that the datasets stay aligned
                encoded.counts["empty"] += 1
                continue

            encoded.counts["records"] += 1
            differences: set[str] = set()
            for examples, new_examples in zip(examples_by_key, record_examples, strict=True):
                examples += new_examples
                for example in new_examples:
                    differences |= example.differences
            for description in differences:
                encoded.differences.setdefault(description, Occurrences(record.location)).records += 1

        for examples in examples_by_key:
            self._add_datasets(encoded, examples)
        for examples in examples_by_key[:1] if self._shared_prompt else examples_by_key:
            cuts = [example.prompt_cut for example in examples if example.prompt_cut]
            encoded.counts.update(prompts_cut=len(cuts), prompt_tokens_cut=sum(cuts))
        return encoded

    def _add_datasets(self, encoded: EncodedChunk, examples: list[Example]) -> None:
        """Append the arrays of one key's examples to `encoded`, and count them."""
        empty = np.empty(0, np.int32)  # np.concatenate needs at least one array
        sizes = np.array([len(example.tokens) for example in examples], np.int64)
        tokens = np.concatenate([empty, *(example.tokens for example in examples)])
        labels = np.concatenate([empty, *(example.labels for example in examples)])
        encoded.datasets += [(tokens, sizes), (labels, sizes)]
        if self.form.reward_field:
            rewards = np.array([example.reward for example in examples], np.float32)
            encoded.datasets.append((rewards, np.ones_like(sizes)))  # each reward is a document of one value
            encoded.counts.update(desirable=int((rewards > 0).sum()), undesirable=int((rewards <= 0).sum()))
            if not self.form.as_gpt_neox:
                encoded.counts.update(count_rewards(rewards))

        response_cuts = np.array([example.response_cut for example in examples], np.int64)
        encoded.counts.update(
            counted=int((labels != IGNORED_LABEL).sum()),
            responses_cut=int((response_cuts > 0).sum()),
            response_tokens_cut=int(response_cuts.sum()),
        )


# Raw text in a config's data paths


def tokenize_cached(text: RawText, tokenizer: Tokenizer, *, text_split: str, cache_dir: Path) -> str:
    """Tokenise raw text unless the cache has it, and return the dataset's prefix. Each document ends with EOS.

    The cache key covers the files' contents, the tokenizer and `text.version`. A run keeps the version that it started
    with. Version 1 also reads a folder's `test.jsonl` and copies in other formats, and adds BOS and EOS to a document
    that has them already.
    """
    files = resolve_files(text)
    if not all(map(os.path.isfile, files)):
        raise UserError(
            f"A data path must name files, and {text.path} does not. Make a dataset with `deepy preprocess`."
        )
    digests = Digests(IndexCache(cache_dir)).of_files(files)
    contents = [(format_by_name(file), digests[file]) for file in files]
    folder = cache_dir / "text" / digest(text.version, text_split, tokenizer.fingerprint(), contents)
    prefix = folder / _CACHED_DATASET
    if dataset_exists(prefix):
        return str(prefix)

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(Path(f"{folder}.lock")):
            if not dataset_exists(prefix):  # another process may have built it while this one waited
                _build_cache_entry(text, files, tokenizer, text_split, folder)
    except OSError as error:
        raise UserError(f"The cache {cache_dir} cannot be written: {error}\nSet data_cache_dir to another.") from None
    return str(prefix)


def resolve_files(text: RawText) -> list[str]:
    """Return the files of a raw data path. Training leaves out those that the config also names as held-out data."""
    files = find_inputs([text.path], text.split, text.version)
    if text.version == 1:
        return files
    for other in text.held_out:
        held_out = set(map(os.path.realpath, resolve_files(other)))
        remaining = [file for file in files if os.path.realpath(file) not in held_out]
        key = f"`{other.split}_data_paths`"
        if not remaining and len(files) < len(held_out):
            raise UserError(
                f"{other.path} in {key} takes in all of {text.path}, which is trained on.\n{ALLOW_OVERLAP_HINT}"
            )
        # If the files are exactly the same, that is rejected when they are opened, and only if that split is read.
        if 0 < len(remaining) < len(files):
            num_left_out = len(files) - len(remaining)
            notice(f"training leaves out the {num_left_out:,} files of {text.path} that are in {key}.")
            files = remaining
    return files


def _build_cache_entry(text: RawText, files: list[str], tokenizer: Tokenizer, text_split: str, folder: Path) -> None:
    tell(f"Tokenising {text.path} into {folder}")
    options = ReadOptions(text_split=text_split, other_fields=False)
    if text.version > 1:
        files = distinct_files(files, options, split_input_names([text.path]))
    reader = Reader.of_files(files, options)
    encoder = DocumentEncoder(tokenizer, ["text"], append_eod=True, always_add=text.version == 1)
    try:
        with atomic_cache_folder(folder) as draft:
            write_datasets(reader, encoder, str(draft / "data"), Progress(reader))
    except UserError as error:
        # A config has no flags, so say which command any suggested flag belongs to.
        if " --" not in str(error):
            raise
        raise UserError(
            f"{error}\nThe flags are those of `deepy preprocess`, whose output can be a data path."
        ) from None
    if len(reader.whole_text_files) == 1 and text.split == "train":
        notice(f"{text.path} is one document. To divide it, set text_split to line or blank-line.")
