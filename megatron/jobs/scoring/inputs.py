"""The inputs of `deepy score`: raw files and `.bin/.idx` datasets, read as the model's training run read them.

Either kind of source yields *parts*, which are runs of consecutive records. Their boundaries depend only on the input,
so any number of ranks divides it in the same way, and each part becomes one Parquet file. A record gives one or more
`ScoringInput`s.
"""

import hashlib
import io
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from megatron.config.schema.data import LABELS_SUFFIX, DataConfig
from megatron.config.schema.objectives import CHOSEN_SUFFIX, REJECTED_SUFFIX, REWARDS_SUFFIX
from megatron.data.description import companion_prefix, read_description
from megatron.data.indexed import IGNORED_LABEL, IndexedDataset, dataset_exists, find_datasets
from megatron.data.opening import RawText, SourcePaths, dataset_prefix, listed_paths, raw_texts
from megatron.data.position import DataPosition
from megatron.data.truncation import Span, take_spans, truncate_long_pair
from megatron.messages import UserError
from megatron.text.examples import Example, ExampleEncoder, truncate_example
from megatron.text.inputs import HUB_PREFIX, STANDARD_INPUT, find_inputs, split_input_names
from megatron.text.preferences import PairEncoder
from megatron.text.preprocess import resolve_files
from megatron.text.readers import Reader, ReadOptions, distinct_files
from megatron.text.records import BadRecord, Record
from megatron.text.rewards import LabelFilter
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.bulk import MAX_UNCUT_BYTES, BulkEncoder, TooLongError

# These decide which samples share a file, so they are part of the score format.
_MIN_PART_RECORDS = 128
_MAX_PART_RECORDS = 8192
_PART_GROWTH_DIVISOR = 64
_MAX_PART_CHARACTERS = 1 << 24
_MAX_PART_TOKENS = 1 << 22


@dataclass(frozen=True)
class ScoringInput:
    """One sample, which becomes one row of the scores: a document, a fine-tuning example or a preference pair."""

    tokens: np.ndarray
    labels: np.ndarray | None = None
    """Unshifted: each token's id, or `IGNORED_LABEL`. None if every token counts."""
    text: str | None = None
    """None if only the tokens are known."""
    truncated_tokens: int = 0
    record: Record | None = None
    """None for a document of a `.bin/.idx` dataset."""
    response_start: int | None = None
    """The character of `text` at which the last response begins. None for a plain document."""
    differences: frozenset[str] = frozenset()
    """How the tokens differ from the record, in words."""
    rejected: "ScoringInput | None" = None
    """The rejected side, if this is the chosen side of a pair."""

    @property
    def sides(self) -> "list[ScoringInput]":
        if self.rejected is None:
            return [self]
        return [self, self.rejected]

    @property
    def is_document(self) -> bool:
        """Whether a dataset made from the same input holds it. `deepy preprocess` leaves out empty records."""
        return self.record is None or len(self.tokens) > 0

    def truncate(self, length: int, truncate_pair_prompt: bool) -> "ScoringInput":
        """Return the sample with at most `length` tokens on each side, truncated as in training.

        A document loses its end, and an example loses its prompt first. A pair is treated as an example with
        `truncate_pair_prompt`, and otherwise as two documents.
        """
        if all(len(side.tokens) <= length for side in self.sides):
            return self
        if self.rejected is not None:
            spans = [[Span(0, length)], [Span(0, length)]]
            if truncate_pair_prompt and self.labels is not None:
                spans = truncate_long_pair([self.tokens, self.rejected.tokens], self.labels, length)
            return replace(self._take_spans(spans[0]), rejected=self.rejected._take_spans(spans[1]))
        if self.labels is not None and (self.labels != IGNORED_LABEL).any():
            example = truncate_example(Example(self.tokens, self.labels, "", ""), length)
            return self._with_tokens(example.tokens, example.labels)
        return self._take_spans([Span(0, length)])

    def with_decoded_text(self, tokenizer: Tokenizer) -> "ScoringInput":
        """Fill in `text` and `response_start`. The last response is the last run of tokens that count."""
        text = tokenizer.decode(self.tokens.tolist())
        response_start = None
        if self.labels is not None:
            is_counted = (self.labels != IGNORED_LABEL).astype(np.int8)
            run_starts = np.flatnonzero(np.diff(is_counted, prepend=0) > 0)
            if run_starts.size and run_starts[-1] > 0:
                # The prompt may end within a character, so alone it need not decode to a prefix of the text.
                prompt = tokenizer.decode(self.tokens[: run_starts[-1]].tolist())
                response_start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        rejected = self.rejected and self.rejected.with_decoded_text(tokenizer)
        return replace(self, text=text, response_start=response_start, rejected=rejected)

    def _take_spans(self, spans: Sequence[Span]) -> "ScoringInput":
        labels = None if self.labels is None else take_spans(self.labels, spans)
        return self._with_tokens(take_spans(self.tokens, spans), labels)

    def _with_tokens(self, tokens: np.ndarray, labels: np.ndarray | None) -> "ScoringInput":
        truncated_tokens = self.truncated_tokens + len(self.tokens) - len(tokens)
        return replace(self, tokens=tokens, labels=labels, truncated_tokens=truncated_tokens)


Part = Iterable[Sequence[ScoringInput] | BadRecord]
"""For each record its samples, of which there is at least one. Nothing is tokenised until the part is iterated."""


class InputSource(Protocol):
    """One name that was given to `--input`."""

    name: str

    @property
    def holds_examples(self) -> bool:
        """Whether its samples have prompts and responses, as opposed to being plain documents."""

    def parts(self) -> Iterator[Part]: ...


class DatasetSource:
    """A `.bin/.idx` dataset, perhaps with its labels and the rejected side of its pairs."""

    def __init__(self, prefix: str, label_prefix: str | None, rejected: "DatasetSource | None" = None) -> None:
        self.name = prefix
        self.tokens = IndexedDataset(prefix)
        self.labels = IndexedDataset(label_prefix) if label_prefix else None
        self.rejected = rejected
        self.datasets: dict[str, str] = {}
        """All datasets that belong to the input, scored or not. See `find_companions`."""
        if self.labels is not None and not np.array_equal(self.tokens.sizes, self.labels.sizes):
            raise UserError(
                f"{label_prefix} does not hold one label for each token of {prefix}.\n"
                "Give --labels the label dataset that `deepy preprocess` wrote with it."
            )
        if rejected is not None and len(rejected.tokens) != len(self.tokens):
            raise UserError(
                f"{prefix} and {rejected.name} are the sides of pairs, but differ in their numbers of documents."
            )

    @cached_property
    def holds_examples(self) -> bool:
        description = read_description(self.name)
        return description is not None and description.holds_examples

    def parts(self) -> Iterator[Part]:
        start = 0
        while start < len(self.tokens):
            # A part ends early, with the document that reaches the limit on its tokens.
            token_totals = np.cumsum(self.tokens.sizes[start : start + _part_size(start)], dtype=np.int64)
            stop = start + min(int(token_totals.searchsorted(_MAX_PART_TOKENS)) + 1, len(token_totals))
            yield ([self._read(document)] for document in range(start, stop))
            start = stop

    def _read(self, document: int) -> ScoringInput:
        labels = None if self.labels is None else self.labels[document]
        rejected = None if self.rejected is None else self.rejected._read(document)
        return ScoringInput(self.tokens[document], labels, rejected=rejected)


@dataclass
class RecordEncoder:
    """Gives a record the tokens and labels that `deepy preprocess` gives it."""

    tokenizer: Tokenizer
    examples: ExampleEncoder | PairEncoder | None = None
    """None for plain documents."""
    text_field: str = "text"
    append_eod: bool = True
    clean: Callable[[str], str] = str
    label_filter: LabelFilter | None = None
    label_counts: Counter[str] = field(default_factory=Counter)
    """Over all records so far. They tell whether the records' labels are classes."""

    @cached_property
    def _bulk(self) -> BulkEncoder:
        return BulkEncoder(self.tokenizer)

    def __call__(self, record: Record | BadRecord) -> list[ScoringInput] | BadRecord:
        """Return the record's samples. An empty record gets one without tokens, so that it still has a row."""
        if isinstance(record, BadRecord):
            return record
        try:
            if self.examples is None:
                samples = self._encode_document(record)
            else:
                samples = self._encode_examples(self.examples, record)
            if self.label_filter is not None:
                self.label_filter.count(record, self.label_counts)
        except BadRecord as bad:
            return bad
        return samples or [ScoringInput(np.empty(0, np.int32), text="", record=record)]

    def _encode_document(self, record: Record) -> list[ScoringInput]:
        text = self.clean(record.text(self.text_field))
        if not text:
            return []
        try:
            tokens, _ = self._bulk.encode([text], self.append_eod)
        except TooLongError:
            raise record.error(
                f"this tokenizer cannot take more than {MAX_UNCUT_BYTES:,} bytes of UTF-8 in one piece.\n"
                "Divide the document. A text file is divided by --text-split line or --text-split blank-line."
            ) from None
        return [ScoringInput(tokens, text=text, record=record)]

    @staticmethod
    def _encode_examples(encoder: ExampleEncoder | PairEncoder, record: Record) -> list[ScoringInput]:
        samples = []
        for example in encoder.encode(record):
            prompt = f"{example.prompt}\n\n"
            sample = ScoringInput(
                tokens=example.tokens,
                labels=example.labels,
                text=prompt + example.response,
                truncated_tokens=example.prompt_cut + example.response_cut,
                record=record,
                response_start=len(prompt),
                differences=example.differences,
            )
            samples.append(sample)
        if isinstance(encoder, PairEncoder):
            return [replace(samples[0], rejected=samples[1])]
        return samples


@dataclass
class RawSource:
    """The raw files that one name stands for."""

    name: str
    reader: Reader
    encoder: RecordEncoder

    @property
    def holds_examples(self) -> bool:
        return self.encoder.examples is not None

    def parts(self) -> Iterator[Part]:
        records: list[Record | BadRecord] = []
        start = 0
        characters = 0
        for chunk in self.reader.chunks():
            for record in chunk:
                records.append(record)
                if isinstance(record, Record):
                    characters += _count_characters(record.fields)
                if len(records) >= _part_size(start) or characters >= _MAX_PART_CHARACTERS:
                    yield map(self.encoder, records)
                    start += len(records)
                    records = []
                    characters = 0
        if records:
            yield map(self.encoder, records)


@dataclass(frozen=True)
class RunDataset:
    """One of the datasets that a run's config names."""

    paths: SourcePaths
    split: str | None
    """The split that all of it belongs to, or None if the key `split` or `blend_split` divides it."""

    @property
    def path(self) -> str:
        return self.paths.data


@dataclass(frozen=True)
class TrainingRun:
    """What a checkpoint records of the data that it was trained on."""

    config: DataConfig
    position: Mapping[str, Any] | None
    """A `DataPosition`, as JSON."""

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], position: Mapping[str, Any] | None) -> "TrainingRun":
        keys = {key: value for key, value in settings.items() if key in DataConfig.model_fields and value is not None}
        return cls(DataConfig.model_validate(keys), position)

    def datasets(self) -> list[RunDataset]:
        if not (self.config.data_path or self.config.train_data_paths):
            return []
        listed = listed_paths(self.config)
        datasets = []
        if self.config.split_proportions("train"):
            datasets += [RunDataset(paths, None) for paths in listed.get("train", [])]
        for split, sources in listed.items():
            if not self.config.split_proportions(split):
                datasets += [RunDataset(paths, split) for paths in sources]
        return datasets

    def find_dataset(self, prefix: str) -> RunDataset | None:
        """Return the run's dataset whose tokens are at `prefix`, if there is one."""
        for dataset in self.datasets():
            if os.path.realpath(dataset_prefix(dataset.path) or dataset.path) == os.path.realpath(prefix):
                return dataset
        return None

    def raw_paths_within(self, files: Sequence[str]) -> list[str]:
        """Return the run's data paths that stand for raw files, all of which are among `files`."""
        known = set(map(os.path.realpath, files))
        raw_datasets = [dataset for dataset in self.datasets() if dataset_prefix(dataset.path) is None]
        paths = []
        with redirect_stderr(io.StringIO()):  # the run has reported which files it left out
            for dataset in raw_datasets:
                if known.issuperset(map(os.path.realpath, resolve_files(self.raw_text(dataset)))):
                    paths.append(dataset.path)
        return paths

    def raw_text(self, dataset: RunDataset) -> RawText:
        """Return how the run tokenised a raw dataset, by the rules of the version that the run began with."""
        records = DataPosition.from_json(self.position).sources if self.position else ()
        first_version = {record.name for record in records if record.version == 1}
        return raw_texts(self.config, {}, first_version)[dataset.split or "train", dataset.path]


def are_datasets(names: Sequence[str]) -> bool:
    """Return whether the inputs are `.bin/.idx` datasets, as opposed to raw files."""
    kinds = {_is_dataset(name) for name in names}
    if len(kinds) > 1:
        raise UserError("--input mixes raw files with .bin/.idx datasets. Score each kind into a folder of its own.")
    return kinds.pop()


def open_datasets(names: Sequence[str], labels: Sequence[str] | None, run: TrainingRun) -> list[DatasetSource]:
    """Open the datasets, each with the label dataset that `labels` names, or else with the one that belongs to it."""
    prefixes = find_datasets(names)
    # A folder or a glob also finds the datasets of labels and rewards.
    companions = {companion_prefix(prefix, suffix) for prefix in prefixes for suffix in (LABELS_SUFFIX, REWARDS_SUFFIX)}
    prefixes = [prefix for prefix in prefixes if prefix not in companions]
    if labels is None:
        sources = _open_with_own_labels(prefixes, run)
    elif list(labels) == ["none"]:
        sources = [DatasetSource(prefix, None) for prefix in prefixes]
    else:
        label_prefixes = find_datasets(labels)
        if len(label_prefixes) != len(prefixes):
            raise UserError(
                f"--labels names {len(label_prefixes)} datasets and --input {len(prefixes)}. Give one each."
            )
        sources = [DatasetSource(*pair) for pair in zip(prefixes, label_prefixes, strict=True)]
    for source in sources:
        source.datasets = find_companions(source, run)
    return sources


def open_raw(names: Sequence[str], options: ReadOptions, encoder: RecordEncoder, run: TrainingRun) -> list[RawSource]:
    """Open the files that `deepy preprocess` reads for all the names together, so that no two names share a file."""
    files = find_inputs(names)
    for file in files:
        if file == STANDARD_INPUT or (os.path.exists(file) and not os.path.isfile(file)):
            raise UserError(f"The input is read twice, so {file} cannot be a pipe. Save it to a file first.")
    if options.text_split is None and run.raw_paths_within(files):
        options = replace(options, text_split=run.config.text_split)
    unassigned = Counter(distinct_files(files, options, split_input_names(names)))
    sources = []
    for name in names:
        with redirect_stderr(io.StringIO()):  # the call above has printed the same notices
            matched = find_inputs([name])
        own_files = []
        for file in matched:
            if unassigned[file]:
                unassigned[file] -= 1
                own_files.append(file)
        sources.append(RawSource(name, Reader.of_files(own_files, options), encoder))
    return sources


def find_companions(source: DatasetSource, run: TrainingRun | None = None) -> dict[str, str]:
    """Return every dataset that has one entry for each of the source's documents, by the kind of its config key.

    Some are not scored, such as rewards, but a filtered dataset cannot be trained on without them.
    """
    candidates = {
        "label_data": companion_prefix(source.name, LABELS_SUFFIX),
        "reward_data": companion_prefix(source.name, REWARDS_SUFFIX),
    }
    if source.name.endswith(CHOSEN_SUFFIX):
        candidates["neg_data"] = source.name.removesuffix(CHOSEN_SUFFIX) + REJECTED_SUFFIX
        candidates["neg_label_data"] = companion_prefix(candidates["neg_data"], LABELS_SUFFIX)
    run_dataset = run.find_dataset(source.name) if run else None
    if run_dataset:
        for kind, path in run_dataset.paths._asdict().items():
            if path and kind != "data":
                candidates[kind] = dataset_prefix(path) or path

    found = {"data": source.name}
    for kind, prefix in candidates.items():
        if dataset_exists(prefix) and len(IndexedDataset(prefix, allow_floats=True)) == len(source.tokens):
            found[kind] = prefix
    if source.labels is not None:
        found["label_data"] = source.labels.prefix
    if source.rejected is not None:
        found["neg_data"] = source.rejected.name
        if source.rejected.labels is not None:
            found["neg_label_data"] = source.rejected.labels.prefix
    return found


def enumerate_parts(sources: Sequence[InputSource]) -> Iterator[tuple[int, tuple[int, Part]]]:
    """Yield (part number, (source number, part)) over all sources."""
    return enumerate((number, part) for number, source in enumerate(sources) for part in source.parts())


def digest_tokens(documents: Iterable[np.ndarray]) -> str:
    """Return a hash of the documents' ids and boundaries, whatever their dtype."""
    digest = hashlib.sha256()
    for tokens in documents:
        digest.update(len(tokens).to_bytes(8, "little") + tokens.astype("<i4").tobytes())
    return digest.hexdigest()[:32]


def _part_size(start: int) -> int:
    """Return the most records in the part that begins at record `start`.

    Parts grow along the input, so that a small input is divided evenly among ranks and a large one makes few files.
    """
    return min(max(start // _PART_GROWTH_DIVISOR, _MIN_PART_RECORDS), _MAX_PART_RECORDS)


def _count_characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_count_characters, value.values()))
    if isinstance(value, list):
        return sum(map(_count_characters, value))
    if isinstance(value, str | bytes):
        return len(value)
    return 1


def _is_dataset(name: str) -> bool:
    if name == STANDARD_INPUT or name.startswith(HUB_PREFIX) or ("," in name and not dataset_exists(name)):
        return False
    prefix = dataset_prefix(name)
    if prefix is None:
        return False
    # A name that does not exist is taken for a raw file if it has an extension, which gives the better error.
    return any(map(dataset_exists, find_datasets([prefix]))) or os.path.splitext(name)[1] in ("", ".bin", ".idx")


def _open_with_own_labels(prefixes: Sequence[str], run: TrainingRun) -> list[DatasetSource]:
    rejected = {prefix: _find_rejected(prefix, run) for prefix in prefixes}
    rejected_prefixes = {side.name for side in rejected.values() if side}
    prefixes = [prefix for prefix in prefixes if prefix not in rejected_prefixes]
    if len({rejected[prefix] is None for prefix in prefixes}) > 1:
        raise UserError("--input mixes pairs with other datasets. Score each kind into a folder of its own.")
    return [DatasetSource(prefix, _find_labels(prefix, run), rejected[prefix]) for prefix in prefixes]


def _find_rejected(prefix: str, run: TrainingRun) -> DatasetSource | None:
    """Open the rejected side of the pairs whose chosen side is at `prefix`, if it is that."""
    run_dataset = run.find_dataset(prefix)
    if run_dataset:
        tokens_path = run_dataset.paths.neg_data
        labels_path = run_dataset.paths.neg_label_data
    else:
        tokens_path = prefix.removesuffix(CHOSEN_SUFFIX) + REJECTED_SUFFIX
        labels_path = companion_prefix(tokens_path, LABELS_SUFFIX)
        if not dataset_exists(tokens_path):
            return None
    tokens_prefix = tokens_path and dataset_prefix(tokens_path)
    if not tokens_prefix:
        return None
    return DatasetSource(tokens_prefix, labels_path and dataset_prefix(labels_path))


def _find_labels(prefix: str, run: TrainingRun) -> str | None:
    """Return the labels that the run used, or else those that `deepy preprocess` wrote beside the tokens."""
    run_dataset = run.find_dataset(prefix)
    if run_dataset:
        return run_dataset.paths.label_data and dataset_prefix(run_dataset.paths.label_data)
    label_prefix = companion_prefix(prefix, LABELS_SUFFIX)
    return label_prefix if dataset_exists(label_prefix) else None
