"""The first pass of `deepy score`, which reads all input before the model runs.

It finds bad records, counts each part's samples so that every rank knows their ids, and hashes the records and tokens.
The hashes let a resumed job check that its input is unchanged. They also identify the input among the datasets of the
model's training run, which tells the split that each sample was in.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from megatron.config.schema.data import SPLITS
from megatron.data.digests import Digests
from megatron.data.index_cache import IndexCache
from megatron.data.indexed import IGNORED_LABEL, IndexedDataset, dataset_exists
from megatron.data.opening import LocatedData, dataset_prefix, open_sources, split_ranges
from megatron.data.position import DataPosition
from megatron.data.sources import find_source_record
from megatron.jobs.scoring.folder import FieldCounts, count_field, kind_of
from megatron.jobs.scoring.inputs import (
    InputSource,
    Part,
    RunDataset,
    ScoringInput,
    TrainingRun,
    digest_tokens,
    enumerate_parts,
)
from megatron.messages import UserError, notice
from megatron.parallel.mesh import HostGroup
from megatron.paths import cache_dir
from megatron.text.preprocess import tokenize_cached
from megatron.text.records import BadRecord, to_json
from megatron.tokenizer.base import Tokenizer

# Values of the `split` column, beside the three splits.
UNKNOWN = "unknown"
UNUSED = "unused"  # an empty record, which no dataset holds
_MAX_ERRORS_SHOWN = 5


@dataclass
class PartStats:
    """What the scan finds in one part. Ranks exchange it as plain data."""

    number: int
    source: int
    records: int = 0
    """Including the bad ones."""
    bad_records: int = 0
    samples: int = 0
    documents: int = 0
    """The samples that a training dataset made from this input holds."""
    tokens: int = 0
    """After truncation."""
    errors: list[str] = field(default_factory=list)
    """The messages of the first few bad records."""
    differences: dict[str, int] = field(default_factory=dict)
    """For each way in which tokens can differ from their record, the number of such records."""
    token_digest: str = ""
    label_digest: str = ""
    """For pairs, followed by the digest of the rejected sides' tokens."""
    rejected_label_digest: str = ""
    record_digest: str = ""
    fields: FieldCounts = field(default_factory=dict)


class SplitRange(NamedTuple):
    """A range of documents, counted over all inputs, and its split. Where ranges overlap, the first one holds."""

    start: int
    stop: int
    split: str


def scan_inputs(
    sources: Sequence[InputSource], vocab_rows: int, max_length: int, skip_bad: bool, group: HostGroup
) -> list[PartStats]:
    """Scan all parts, divided among the ranks, and return the statistics of all on every rank."""
    own_parts = []
    for number, (source_number, part) in enumerate_parts(sources):
        if number % group.size != group.rank:
            continue
        stats = PartStats(number, source_number)
        samples = scan_part(part, stats, max_length)
        _validate_ids(samples, vocab_rows, sources[source_number].name)
        own_parts.append(asdict(stats))
        if stats.bad_records and not skip_bad:
            break
    parts = [PartStats(**values) for rank_parts in group.gather(own_parts) for values in rank_parts]
    parts.sort(key=lambda part: part.number)

    _report_problems(parts, skip_bad)
    if not any(part.tokens for part in parts):
        names = ", ".join(source.name for source in sources[:3])
        raise UserError(f"There is nothing to score: {names} has no tokens.")
    return parts


def scan_part(part: Part, stats: PartStats, max_length: int) -> list[ScoringInput]:
    """Read a part, fill in `stats`, and return its samples."""
    samples: list[ScoringInput] = []
    record_hash = hashlib.sha256()
    for entry in part:
        stats.records += 1
        if isinstance(entry, BadRecord):
            stats.bad_records += 1
            if len(stats.errors) < _MAX_ERRORS_SHOWN:
                stats.errors.append(str(entry))
            record_hash.update(b"bad\n")
            continue
        samples += entry
        for difference in {difference for sample in entry for difference in sample.differences}:
            stats.differences[difference] = stats.differences.get(difference, 0) + 1
        record = entry[0].record
        if record is not None:
            record_hash.update(f"{to_json(record.fields)}\n".encode())
            for name, value in record.fields.items():
                count_field(stats.fields, name, kind_of(value))

    documents = [sample for sample in samples if sample.is_document]
    stats.samples = len(samples)
    stats.documents = len(documents)
    stats.tokens = sum(min(len(side.tokens), max_length) for sample in samples for side in sample.sides)
    stats.token_digest = digest_tokens(sample.tokens for sample in documents)
    stats.label_digest = _digest_labels(documents)
    rejected = [sample.rejected for sample in documents if sample.rejected]
    if rejected:
        stats.label_digest += digest_tokens(side.tokens for side in rejected)
        stats.rejected_label_digest = _digest_labels(rejected)
    # A `.bin/.idx` dataset has no records but its tokens.
    stats.record_digest = record_hash.hexdigest()[:32] if stats.fields else stats.token_digest
    return samples


def merge_fields(parts: Sequence[PartStats]) -> FieldCounts:
    fields: FieldCounts = {}
    for part in parts:
        for name, (kind, count) in part.fields.items():
            count_field(fields, name, kind, count)
    return fields


def fingerprint(digests: Sequence[str]) -> str:
    """Combine digests, or other strings, into one."""
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]


def split_of(ranges: Sequence[SplitRange], document: int) -> str:
    for start, stop, split in ranges:
        if start <= document < stop:
            return split
    return UNKNOWN


def splits_from_flag(values: Sequence[str], parts: Sequence[PartStats], num_sources: int) -> list[SplitRange]:
    """Parse `--split`: proportions of all the documents, or one split's name for each source or for all."""
    bounds = _source_bounds(parts, num_sources)
    flag = f"--split {' '.join(values)}"
    if not set(values) & set(SPLITS):
        try:
            documents_by_split = split_ranges(bounds[-1], ",".join(value.strip(", ") for value in values))
        except UserError:
            raise UserError(f"{flag}: give shares such as 969,30,1, or train, valid or test for each input.") from None
        return [SplitRange(documents.start, documents.stop, split) for split, documents in documents_by_split.items()]
    if len(values) not in (1, num_sources) or not set(values) <= set(SPLITS):
        raise UserError(f"{flag}: give train, valid or test for each of the {num_sources} inputs.")
    return [SplitRange(bounds[index], bounds[index + 1], values[index % len(values)]) for index in range(num_sources)]


def splits_from_run(
    run: TrainingRun,
    parts: Sequence[PartStats],
    names: Sequence[str],
    files: Sequence[str],
    tokenizer: Tokenizer | None,
) -> list[SplitRange]:
    """Find the run's datasets among the sources `names`, and return the splits that the run gave their documents.

    A dataset is recognised by its tokens, so a raw file finds the dataset that was made from it. `files` are the raw
    files of all sources.
    """
    ranges = []
    bounds = _source_bounds(parts, len(names))
    raw_paths = run.raw_paths_within(files)
    for dataset in run.datasets():
        prefix = dataset_prefix(dataset.path)
        if dataset.path in raw_paths and tokenizer is not None:
            root = cache_dir(run.config.data_cache_dir)
            prefix = tokenize_cached(run.raw_text(dataset), tokenizer, text_split=run.config.text_split, cache_dir=root)
        if prefix is None or not dataset_exists(prefix):
            continue
        tokens = IndexedDataset(prefix)
        if dataset.split:
            documents_by_split = {dataset.split: range(len(tokens))}
        else:
            documents_by_split = split_ranges(len(tokens), _proportions(run, dataset))
        for offset in _find_occurrences(tokens, parts, bounds):
            if "train" in documents_by_split and not _is_unchanged(run, dataset, tokens):
                notice(f"{dataset.path} is not what it was when the model was trained on it.")
                break
            for split, documents in documents_by_split.items():
                ranges.append(SplitRange(offset + documents.start, offset + documents.stop, split))

    unknown = []
    for name, start, stop in zip(names, bounds, bounds[1:], strict=False):
        if start < stop and split_of(ranges, start) == UNKNOWN:
            unknown.append(name)
    if unknown:
        listed = ", ".join(unknown[:3])
        notice(f"the split of {listed} is recorded as {UNKNOWN}: {_explain_unknown_split(run)} --split sets it.")
    return ranges


def _digest_labels(samples: Sequence[ScoringInput]) -> str:
    return digest_tokens(sample.labels for sample in samples if sample.labels is not None)


def _validate_ids(samples: Sequence[ScoringInput], vocab_rows: int, name: str) -> None:
    """Refuse a token or a counted label that the model has no row for."""
    sides = [side for sample in samples for side in sample.sides]
    labels = [side.labels[side.labels != IGNORED_LABEL] for side in sides if side.labels is not None]
    ids = np.concatenate([np.zeros(1, np.int64), *(side.tokens for side in sides), *labels])
    invalid = ids[(ids < 0) | (ids >= vocab_rows)]
    if invalid.size:
        hint = "Use the model's own tokenizer."
        if invalid[0] == IGNORED_LABEL:
            hint = "Name the label dataset with --labels."
        raise UserError(f"{name} holds token id {invalid[0]}, but the model has ids 0 to {vocab_rows - 1}. {hint}")


def _report_problems(parts: Sequence[PartStats], skip_bad: bool) -> None:
    errors = [error for part in parts for error in part.errors]
    if errors and not skip_bad:
        raise UserError(f"{errors[0]}\nTo leave such records out, add --skip-bad-records.")
    for error in errors[:_MAX_ERRORS_SHOWN]:
        notice(f"skipped {error}")
    differences: Counter[str] = Counter()
    for part in parts:
        differences.update(part.differences)
    for difference, count in sorted(differences.items()):
        notice(f"{difference} in {count:,} records. Their losses are of the tokens that training would get.")


def _source_bounds(parts: Sequence[PartStats], num_sources: int) -> list[int]:
    """Return each source's first document, and then the number of all documents."""
    counts = [0] * num_sources
    for part in parts:
        counts[part.source] += part.documents
    return [0, *accumulate(counts)]


def _find_occurrences(dataset: IndexedDataset, parts: Sequence[PartStats], bounds: list[int]) -> Iterator[int]:
    """Yield the first document of each run of whole sources that has exactly the dataset's tokens."""
    part_starts = list(accumulate((part.documents for part in parts), initial=0))

    def matches(part: PartStats, start: int) -> bool:
        documents = (dataset[document] for document in range(start, start + part.documents))
        return part.token_digest == digest_tokens(documents)

    for offset in sorted(set(bounds)):
        stop = offset + len(dataset)
        if stop not in bounds:
            continue
        covered = ((part, start) for part, start in zip(parts, part_starts, strict=False) if offset <= start < stop)
        if all(matches(part, start - offset) for part, start in covered):
            yield offset


def _proportions(run: TrainingRun, dataset: RunDataset) -> str:
    """Return the value of the key `split` that divides the dataset as the run did."""
    if dataset.split:
        return "1"
    return run.config.split_proportions("train") or "1"


def _is_unchanged(run: TrainingRun, dataset: RunDataset, tokens: IndexedDataset) -> bool:
    """Return false if the checkpoint's record of its training data shows that the files have changed since."""
    if not run.position or not run.position.get("sources"):
        return True
    prefixes = {path: dataset_prefix(path) or tokens.prefix for path in dataset.paths if path}
    if not all(map(dataset_exists, prefixes.values())):
        return False
    cache = IndexCache(cache_dir(run.config.data_cache_dir))
    position = DataPosition.from_json(run.position)
    # The dataset is opened alone, since the run's others may be gone.
    updates = {"data_path": dataset.path, "precompute_model_name": None, "split": _proportions(run, dataset)}
    config = run.config.model_copy(update=updates)
    located = LocatedData({"train": [dataset.paths]}, prefixes)
    [source] = open_sources(config, located, Digests(cache, position.known_digests), scan=False)["train"].sources
    return find_source_record(source, position, cache) is not None


def _explain_unknown_split(run: TrainingRun) -> str:
    paths = list(dict.fromkeys(dataset.path for dataset in run.datasets()))
    if not paths:
        return "the model does not say what it was trained on."
    missing = []
    for path in paths:
        prefix = dataset_prefix(path)
        if prefix and not dataset_exists(prefix):
            missing.append(path)
    if missing:
        return f"the run's data {', '.join(missing[:3])} is not to be found from this folder."
    return (
        f"its tokens are not those of the run's data ({', '.join(paths[:3])}). "
        "If that was made of this input, give the flags that `deepy preprocess` had, and --no-append-eod if its "
        "documents have no separators. Otherwise"
    )
