"""Which split each sample belongs to: by a flag, or by finding the input among the datasets of the model's run."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from megatron.config.data import SPLITS, DataConfig
from megatron.config.paths import cache_dir
from megatron.data.digests import Digests
from megatron.data.index_cache import IndexCache
from megatron.data.indexed import IndexedDataset, dataset_exists
from megatron.data.locating import Located, Paths, RawText, dataset_prefix, listed_paths, raw_texts, split_ranges
from megatron.data.order_plan import record_of
from megatron.data.position import DataPosition
from megatron.data.sources import open_sources
from megatron.infer.scoring.census import PartFacts
from megatron.infer.scoring.parts import digest_tokens
from megatron.messages import UserError, notice
from megatron.text.cache import files_of, tokenize_cached
from megatron.tokenizer import Tokenizer

UNKNOWN = "unknown"
UNUSED = "unused"

Span = tuple[int, int, str]
"""A range of documents, counted over all inputs, and its split. Where spans overlap, the first holds."""


@dataclass(frozen=True)
class RunDataset:
    paths: Paths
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
        divided = listed.get("train", []) if self.config.shares_for("train") else []
        whole = {split: sources for split, sources in listed.items() if not self.config.shares_for(split)}
        return [RunDataset(paths, None) for paths in divided] + [
            RunDataset(paths, split) for split, sources in whole.items() for paths in sources
        ]

    @property
    def shares(self) -> str:
        return self.config.shares_for("train") or "1"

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
            return [one.path for one in raw if set(map(os.path.realpath, files_of(self.raw_text(one)))) <= known]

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
        located = Located({"train": [dataset.paths]}, prefixes)
        [source] = open_sources(alone, located, Digests(cache, position.known_digests), scan=False)["train"].sources
        return record_of(source, position, cache) is not None


def split_of(spans: Sequence[Span], document: int) -> str:
    return next((name for start, stop, name in spans if start <= document < stop), UNKNOWN)


def spans_from_flag(values: Sequence[str], parts: Sequence[PartFacts], input_count: int) -> list[Span]:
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
    parts: Sequence[PartFacts],
    names: Sequence[str],
    files: Sequence[str],
    tokenizer: Tokenizer | None,
) -> list[Span]:
    """Inputs are recognised by their tokens, so a raw file finds the dataset that was made of it."""
    spans: list[Span] = []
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


def _is_unknown(spans: Sequence[Span], document: int) -> bool:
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


def _input_bounds(parts: Sequence[PartFacts], input_count: int) -> list[int]:
    counts = [0] * input_count
    for part in parts:
        counts[part.input] += part.documents
    return [0, *accumulate(counts)]


def _places(dataset: IndexedDataset, parts: Sequence[PartFacts], bounds: list[int]) -> Iterator[int]:
    """The first document of each run of whole inputs that has exactly the dataset's tokens."""
    starts = list(accumulate((part.documents for part in parts), initial=0))
    for first in sorted(set(bounds) & {bound - len(dataset) for bound in bounds}):
        inside = [(at - first, part) for at, part in zip(starts, parts, strict=False) if 0 <= at - first < len(dataset)]
        if all(
            part.token_digest == digest_tokens(map(dataset.__getitem__, range(at, at + part.documents)))
            for at, part in inside
        ):
            yield first
