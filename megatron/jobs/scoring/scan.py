"""A first pass over the input. It finds bad records before the model runs, and tells each rank its samples' ids.

Which split each sample belongs to: by a flag, or by finding the input among the datasets of the model's run.

From the names that the user gave to inputs, read as the model's run read them.
"""

import hashlib
import io
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np

from megatron.config.schema.data import SPLITS, DataConfig
from megatron.config.schema.objectives import CHOSEN_END, REJECTED_END, REWARDS_END
from megatron.data.description import LABELS_END, TOKENS_END
from megatron.data.digests import Digests
from megatron.data.index_cache import IndexCache
from megatron.data.indexed import IndexedDataset, dataset_exists, find_datasets
from megatron.data.opening import (
    LocatedData,
    RawText,
    SourcePaths,
    dataset_prefix,
    listed_paths,
    open_sources,
    raw_texts,
    split_ranges,
)
from megatron.data.order_plan import find_source_record
from megatron.data.position import DataPosition
from megatron.jobs.scoring.folder import Kind, common_kind, kind_of
from megatron.jobs.scoring.inputs import (
    DatasetSource,
    InputSource,
    Part,
    RawSource,
    RecordEncoder,
    ScoringInput,
    digest_tokens,
    enumerate_parts,
)
from megatron.messages import UserError, notice
from megatron.parallel.mesh import HostGroup
from megatron.paths import cache_dir
from megatron.text.examples import IGNORE_INDEX
from megatron.text.inputs import HUB_PREFIX, STANDARD_INPUT, find_inputs, split_input_names
from megatron.text.preprocess import resolve_files, tokenize_cached
from megatron.text.readers import Reader, ReadOptions, distinct_files
from megatron.text.records import BadRecord, to_json
from megatron.tokenizer.base import Tokenizer

_BAD_RECORDS_SHOWN = 5


@dataclass
class PartStats:
    number: int
    input: int
    records: int = 0
    samples: int = 0
    documents: int = 0
    """Samples that a training dataset of this input holds."""
    tokens: int = 0
    """After cutting."""
    bad: int = 0
    complaints: list[str] = field(default_factory=list)
    differences: dict[str, int] = field(default_factory=dict)
    """How many records' tokens differ from them, in each way."""
    token_digest: str = ""
    label_digest: str = ""
    rejected_label_digest: str = ""
    record_digest: str = ""
    fields: dict[str, tuple[Kind, int]] = field(default_factory=dict)
    """Each field's kind, and how many records have it."""


def scan_inputs(
    inputs: Sequence[InputSource], vocab_rows: int, max_length: int, skip_bad: bool, group: HostGroup
) -> list[PartStats]:
    """Ranks take turns at tokenising parts, and each gets the facts of all."""
    mine = []
    for number, (input_number, part) in enumerate_parts(inputs):
        if number % group.size == group.rank:
            facts = PartStats(number, input_number)
            samples = scan_part(part, facts, max_length)
            _check_ids([side for sample in samples for side in sample.sides], vocab_rows, inputs[input_number].name)
            mine.append(asdict(facts))
            if facts.bad and not skip_bad:
                break
    parts = sorted((PartStats(**facts) for share in group.gather(mine) for facts in share), key=lambda p: p.number)
    complaints = [complaint for part in parts for complaint in part.complaints]
    if complaints and not skip_bad:
        raise UserError(f"{complaints[0]}\nTo leave such records out, add --skip-bad-records.")
    for complaint in complaints[:_BAD_RECORDS_SHOWN]:
        notice(f"skipped {complaint}")
    for difference, count in sorted(sum((Counter(part.differences) for part in parts), Counter()).items()):
        notice(f"{difference} in {count:,} records. Their losses are of the tokens that training would get.")
    if not any(part.tokens for part in parts):
        raise UserError(f"There is nothing to score: {', '.join(given.name for given in inputs[:3])} has no tokens.")
    return parts


def scan_part(part: Part, facts: PartStats, max_length: int) -> list[ScoringInput]:
    """Fills in `facts`, and returns the samples."""
    samples: list[ScoringInput] = []
    content = hashlib.sha256()
    for entry in part:
        facts.records += 1
        if isinstance(entry, BadRecord):
            facts.bad += 1
            facts.complaints = [*facts.complaints, str(entry)][:_BAD_RECORDS_SHOWN]
            content.update(b"bad\n")
            continue
        samples += entry
        for difference in {difference for sample in entry for difference in sample.differences}:
            facts.differences[difference] = facts.differences.get(difference, 0) + 1
        if (record := entry[0].record) is not None:
            content.update(f"{to_json(record.fields)}\n".encode())
            for name, value in record.fields.items():
                kind, count = facts.fields.get(name, ("null", 0))
                facts.fields[name] = common_kind(kind, kind_of(value)), count + 1
    documents = [sample for sample in samples if sample.is_document]
    facts.samples, facts.documents = len(samples), len(documents)
    facts.tokens = sum(min(len(side.tokens), max_length) for sample in samples for side in sample.sides)
    facts.token_digest = digest_tokens(sample.tokens for sample in documents)
    facts.label_digest = digest_tokens(sample.labels for sample in documents if sample.labels is not None)
    if rejected := [sample.rejected for sample in documents if sample.rejected]:
        facts.label_digest += digest_tokens(side.tokens for side in rejected)
        facts.rejected_label_digest = digest_tokens(side.labels for side in rejected if side.labels is not None)
    facts.record_digest = content.hexdigest()[:32] if facts.fields else facts.token_digest
    return samples


def all_fields(parts: Sequence[PartStats]) -> dict[str, tuple[Kind, int]]:
    fields: dict[str, tuple[Kind, int]] = {}
    for part in parts:
        for name, (kind, count) in part.fields.items():
            known, total = fields.get(name, ("null", 0))
            fields[name] = common_kind(known, kind), total + count
    return fields


def fingerprint(digests: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]


def _check_ids(samples: Sequence[ScoringInput], vocab_rows: int, name: str) -> None:
    labels = [sample.labels[sample.labels != IGNORE_INDEX] for sample in samples if sample.labels is not None]
    ids = np.concatenate([np.zeros(1, np.int64), *(sample.tokens for sample in samples), *labels])
    if (wrong := ids[(ids < 0) | (ids >= vocab_rows)]).size:
        remedy = (
            "Name the label dataset with --labels." if wrong[0] == IGNORE_INDEX else "Use the model's own tokenizer."
        )
        raise UserError(f"{name} holds token id {wrong[0]}, but the model has ids 0 to {vocab_rows - 1}. {remedy}")


UNKNOWN = "unknown"
UNUSED = "unused"

SplitRange = tuple[int, int, str]
"""A range of documents, counted over all inputs, and its split. Where spans overlap, the first holds."""


@dataclass(frozen=True)
class RunDataset:
    paths: SourcePaths
    split: str | None
    """None if `split` or `blend_split` divides it."""

    @property
    def path(self) -> str:
        return self.paths.data


@dataclass(frozen=True)
class TrainingRun:
    """What a checkpoint says of its data."""

    config: DataConfig
    position: Mapping[str, Any] | None

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], position: Mapping[str, Any] | None) -> "TrainingRun":
        keys = {key: value for key, value in settings.items() if key in DataConfig.model_fields and value is not None}
        return cls(DataConfig.model_validate(keys), position)

    def datasets(self) -> list[RunDataset]:
        listed = listed_paths(self.config) if self.config.data_path or self.config.train_data_paths else {}
        divided = listed.get("train", []) if self.config.split_proportions("train") else []
        whole = {split: sources for split, sources in listed.items() if not self.config.split_proportions(split)}
        return [RunDataset(paths, None) for paths in divided] + [
            RunDataset(paths, split) for split, sources in whole.items() for paths in sources
        ]

    @property
    def shares(self) -> str:
        return self.config.split_proportions("train") or "1"

    def dataset_at(self, prefix: str) -> RunDataset | None:
        places = (
            (os.path.realpath(dataset_prefix(dataset.path) or dataset.path), dataset) for dataset in self.datasets()
        )
        return next((dataset for place, dataset in places if place == os.path.realpath(prefix)), None)

    def reads_raw(self, files: Sequence[str]) -> list[str]:
        """The run's data paths that name raw files, all of them among these."""
        known = set(map(os.path.realpath, files))
        raw = [dataset for dataset in self.datasets() if dataset_prefix(dataset.path) is None]
        with redirect_stderr(io.StringIO()):  # the run has said which files it left out
            return [one.path for one in raw if set(map(os.path.realpath, resolve_files(self.raw_text(one)))) <= known]

    def raw_text(self, dataset: RunDataset) -> RawText:
        records = DataPosition.from_json(self.position).sources if self.position else ()
        first_version = {record.name for record in records if record.version == 1}
        return raw_texts(self.config, {}, first_version)[dataset.split or "train", dataset.path]

    def was_trained_on(self, dataset: RunDataset, tokens: IndexedDataset) -> bool:
        """False if the checkpoint's record of its training data shows that the files have changed since."""
        if not self.position or not self.position.get("sources"):
            return True
        prefixes = {path: dataset_prefix(path) or tokens.prefix for path in dataset.paths if path}
        if not all(map(dataset_exists, prefixes.values())):
            return False
        cache = IndexCache(cache_dir(self.config.data_cache_dir))
        # Alone, since the other datasets may be gone.
        alone = self.config.model_copy(update={"data_path": dataset.path, "precompute_model_name": None})
        alone = alone.model_copy(update={"split": "1" if dataset.split else self.shares})
        position = DataPosition.from_json(self.position)
        located = LocatedData({"train": [dataset.paths]}, prefixes)
        [source] = open_sources(alone, located, Digests(cache, position.known_digests), scan=False)["train"].sources
        return find_source_record(source, position, cache) is not None


def split_of(spans: Sequence[SplitRange], document: int) -> str:
    return next((name for start, stop, name in spans if start <= document < stop), UNKNOWN)


def spans_from_flag(values: Sequence[str], parts: Sequence[PartStats], input_count: int) -> list[SplitRange]:
    bounds = _input_bounds(parts, input_count)
    if not set(values) & set(SPLITS):
        try:
            ranges = split_ranges(bounds[-1], ",".join(value.strip(", ") for value in values))
        except UserError:
            raise UserError(
                f"--split {' '.join(values)}: give shares such as 969,30,1, or train, valid or test for each input."
            ) from None
        return [(documents.start, documents.stop, name) for name, documents in ranges.items()]
    if len(values) not in (1, input_count) or not set(values) <= set(SPLITS):
        raise UserError(f"--split {' '.join(values)}: give train, valid or test for each of the {input_count} inputs.")
    return [(bounds[number], bounds[number + 1], values[number % len(values)]) for number in range(input_count)]


def spans_from_run(
    run: TrainingRun,
    parts: Sequence[PartStats],
    names: Sequence[str],
    files: Sequence[str],
    tokenizer: Tokenizer | None,
) -> list[SplitRange]:
    """Inputs are recognised by their tokens, so a raw file finds the dataset that was made of it."""
    spans: list[SplitRange] = []
    bounds = _input_bounds(parts, len(names))
    raw = run.reads_raw(files)
    for dataset in run.datasets():
        prefix = dataset_prefix(dataset.path)
        if dataset.path in raw and tokenizer is not None:
            root = cache_dir(run.config.data_cache_dir)
            prefix = tokenize_cached(run.raw_text(dataset), tokenizer, text_split=run.config.text_split, cache_dir=root)
        if prefix is None or not dataset_exists(prefix):
            continue
        tokens = IndexedDataset(prefix)
        whole = {dataset.split or "": range(len(tokens))}
        ranges = whole if dataset.split else split_ranges(len(tokens), run.shares)
        for start in _places(tokens, parts, bounds):
            if "train" in ranges and not run.was_trained_on(dataset, tokens):
                notice(f"{dataset.path} is not what it was when the model was trained on it.")
                break
            spans += [(start + documents.start, start + documents.stop, name) for name, documents in ranges.items()]
    unknown = [n for n, at, end in zip(names, bounds, bounds[1:], strict=False) if at < end and _is_unknown(spans, at)]
    if unknown:
        notice(f"the split of {', '.join(unknown[:3])} is recorded as {UNKNOWN}: {_why_unknown(run)} --split sets it.")
    return spans


def _is_unknown(spans: Sequence[SplitRange], document: int) -> bool:
    return split_of(spans, document) == UNKNOWN


def _why_unknown(run: TrainingRun) -> str:
    paths = list(dict.fromkeys(dataset.path for dataset in run.datasets()))
    if not paths:
        return "the model does not say what it was trained on."
    absent = [path for path in paths if (prefix := dataset_prefix(path)) and not dataset_exists(prefix)]
    if absent:
        return f"the run's data {', '.join(absent[:3])} is not to be found from this folder."
    return (
        f"its tokens are not those of the run's data ({', '.join(paths[:3])}). "
        "If that was made of this input, give the flags that `deepy preprocess` had, and --no-append-eod if its "
        "documents have no separators. Otherwise"
    )


def _input_bounds(parts: Sequence[PartStats], input_count: int) -> list[int]:
    counts = [0] * input_count
    for part in parts:
        counts[part.input] += part.documents
    return [0, *accumulate(counts)]


def _places(dataset: IndexedDataset, parts: Sequence[PartStats], bounds: list[int]) -> Iterator[int]:
    """The first document of each run of whole inputs that has exactly the dataset's tokens."""
    starts = list(accumulate((part.documents for part in parts), initial=0))
    for first in sorted(set(bounds) & {bound - len(dataset) for bound in bounds}):
        inside = [(at - first, part) for at, part in zip(starts, parts, strict=False) if 0 <= at - first < len(dataset)]
        if all(
            part.token_digest == digest_tokens(map(dataset.__getitem__, range(at, at + part.documents)))
            for at, part in inside
        ):
            yield first


def names_datasets(names: Sequence[str]) -> bool:
    """Whether the inputs are `.bin/.idx` datasets, as opposed to raw files."""
    kinds = {_is_dataset(name) for name in names}
    if len(kinds) > 1:
        raise UserError("--input mixes raw files with .bin/.idx datasets. Score each kind into a folder of its own.")
    return kinds.pop()


def _is_dataset(name: str) -> bool:
    if name == STANDARD_INPUT or name.startswith(HUB_PREFIX) or ("," in name and not dataset_exists(name)):
        return False
    # A name that is not there at all is taken for a file if it has an extension, for the sake of the message.
    prefix = dataset_prefix(name)
    return prefix is not None and (
        any(map(dataset_exists, find_datasets([prefix]))) or os.path.splitext(name)[1] in ("", ".bin", ".idx")
    )


def open_datasets(names: Sequence[str], labels: Sequence[str] | None, run: TrainingRun) -> list[DatasetSource]:
    inputs = _scored_datasets(names, labels, run)
    for given in inputs:
        given.datasets = find_companions(given, run)
    return inputs


def find_companions(given: DatasetSource, run: TrainingRun | None = None) -> dict[str, str]:
    """Every dataset that has one entry for each of the input's documents, by the kind of its config key.

    Some are not scored, such as rewards, but a filtered dataset cannot be trained on without them.
    """
    found = {"data": given.name}
    beside = {
        "label_data": given.name.removesuffix(TOKENS_END) + LABELS_END,
        "reward_data": given.name.removesuffix(TOKENS_END) + REWARDS_END,
    }
    if given.name.endswith(CHOSEN_END):
        beside["neg_data"] = given.name.removesuffix(CHOSEN_END) + REJECTED_END
        beside["neg_label_data"] = beside["neg_data"].removesuffix(TOKENS_END) + LABELS_END
    if run and (used := run.dataset_at(given.name)):
        named = used.paths._asdict()
        beside |= {kind: dataset_prefix(path) or path for kind, path in named.items() if path and kind != "data"}
    for kind, prefix in beside.items():
        if dataset_exists(prefix) and len(IndexedDataset(prefix, allow_floats=True)) == len(given.tokens):
            found[kind] = prefix
    if given.labels is not None:
        found["label_data"] = given.labels.prefix
    if given.rejected is not None:
        found["neg_data"] = given.rejected.name
        if given.rejected.labels is not None:
            found["neg_label_data"] = given.rejected.labels.prefix
    return found


def _scored_datasets(names: Sequence[str], labels: Sequence[str] | None, run: TrainingRun) -> list[DatasetSource]:
    prefixes = find_datasets(names)
    # A folder or a glob also finds the datasets of labels and rewards.
    companions = {prefix.removesuffix(TOKENS_END) + end for prefix in prefixes for end in (LABELS_END, REWARDS_END)}
    prefixes = [prefix for prefix in prefixes if prefix not in companions]
    if labels is None:
        rejected = {prefix: _find_rejected(prefix, run) for prefix in prefixes}
        prefixes = [prefix for prefix in prefixes if prefix not in {side.name for side in rejected.values() if side}]
        if len({rejected[prefix] is None for prefix in prefixes}) > 1:
            raise UserError("--input mixes pairs with other datasets. Score each kind into a folder of its own.")
        return [DatasetSource(prefix, _find_labels(prefix, run), rejected[prefix]) for prefix in prefixes]
    if list(labels) == ["none"]:
        return [DatasetSource(prefix, None) for prefix in prefixes]
    if len(label_prefixes := find_datasets(labels)) != len(prefixes):
        raise UserError(f"--labels names {len(label_prefixes)} datasets and --input {len(prefixes)}. Give one each.")
    return [DatasetSource(*pair) for pair in zip(prefixes, label_prefixes, strict=True)]


def _find_rejected(prefix: str, run: TrainingRun) -> DatasetSource | None:
    """The other side of the pairs whose chosen side this is."""
    if used := run.dataset_at(prefix):
        paths = used.paths.neg_data, used.paths.neg_label_data
    else:
        stem = prefix.removesuffix(CHOSEN_END) + REJECTED_END
        paths = stem if dataset_exists(stem) else None, stem.removesuffix(TOKENS_END) + LABELS_END
    tokens, labels = (path and dataset_prefix(path) for path in paths)
    return DatasetSource(tokens, labels) if tokens else None


def _find_labels(prefix: str, run: TrainingRun) -> str | None:
    """Those that the run used, or else those that `deepy preprocess` put beside the tokens."""
    if used := run.dataset_at(prefix):
        return used.paths.label_data and dataset_prefix(used.paths.label_data)
    beside = prefix.removesuffix(TOKENS_END) + LABELS_END
    return beside if dataset_exists(beside) else None


def open_raw(names: Sequence[str], options: ReadOptions, encoder: RecordEncoder, run: TrainingRun) -> list[RawSource]:
    """The files are those that `deepy preprocess` reads of all the names together, so none is read by two of them."""
    files = find_inputs(names)
    for file in files:
        if file == STANDARD_INPUT or (os.path.exists(file) and not os.path.isfile(file)):
            raise UserError(f"The input is read twice, so {file} cannot be a pipe. Save it to a file first.")
    if options.text_split is None and run.reads_raw(files):
        options = replace(options, text_split=run.config.text_split)
    unread = Counter(distinct_files(files, options, split_input_names(names)))
    inputs = []
    for name in names:
        with redirect_stderr(io.StringIO()):  # its notes have been given above
            reached = find_inputs([name])
        own = []
        for file in reached:
            if unread[file]:
                unread[file] -= 1
                own.append(file)
        inputs.append(RawSource(name, Reader.of_files(own, options), encoder))
    return inputs
