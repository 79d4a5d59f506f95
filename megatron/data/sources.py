"""Turns the config's data keys into ranges of documents."""

import glob
import math
import re
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import numpy as np

from megatron.config.data import DataConfig
from megatron.data.blend import normalise, weights_by_documents
from megatron.data.index_cache import IndexCache, digest
from megatron.data.indexed import IndexedDataset, dataset_exists
from megatron.data.survey import Survey, blocks, file_versions, survey
from megatron.messages import UserError
from megatron.text.cache import tokenize_cached
from megatron.tokenizer import Tokenizer

SPLIT_NAMES = ("train", "valid", "test")
IGNORED_LABEL = -100
# Up to this many tokens in all of a run's datasets, every one is checked before training.
SCANNED_TOKENS = 1 << 30


def split_ranges(document_count: int, split: str) -> dict[str, range]:
    """The documents of `train`, `valid` and `test` under a value of the key `split`."""
    try:
        shares = [float(share) for share in re.split("[,/]", split)]
    except ValueError:
        shares = []
    if not 1 <= len(shares) <= 3 or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise UserError(f'split is {split!r}, but must be up to three shares that are not all 0, such as "969, 30, 1".')
    ends = list(accumulate(round(share * document_count) for share in normalise([*shares, 0, 0][:3])))
    # Training absorbs the rounding error, as far as it has documents.
    bounds = [0, *(max(end - ends[-1] + document_count, 0) for end in ends)]
    return {name: range(bounds[number], bounds[number + 1]) for number, name in enumerate(SPLIT_NAMES)}


def dataset_prefix(path: str) -> str | None:
    """The prefix of the `.bin/.idx` pair that `path` means, or None if it names raw text."""
    if dataset_exists(path):
        return path
    if path.endswith((".bin", ".idx")):
        return path[: -len(".bin")]
    if Path(path).is_dir():
        return path if any(Path(path).glob("*.idx")) else None
    is_raw = Path(path).exists() or any(not match.endswith((".bin", ".idx")) for match in glob.iglob(path))
    return None if is_raw else path


@dataclass(frozen=True)
class Source:
    """Some documents of one dataset."""

    name: str
    """The path as the config gives it."""
    tokens: IndexedDataset
    labels: IndexedDataset | None
    documents: range
    token_survey: Survey
    label_survey: Survey | None
    token_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "token_count", int(self.sizes.sum(dtype=np.int64)))

    @property
    def sizes(self) -> np.ndarray:
        return self.tokens.sizes[self.documents.start : self.documents.stop]

    @property
    def fingerprint(self) -> str:
        labels = self.label_survey and self.label_survey.fingerprint
        return digest(self.token_survey.fingerprint, labels, self.documents.start, self.documents.stop)

    def fitting(self, capacity: int, allow_chopped: bool) -> np.ndarray:
        """For each document, whether a sample of whole documents can hold it."""
        return (self.sizes > 0) & (allow_chopped | (self.sizes <= capacity))

    def labelled(self, capacity: int, cache: IndexCache) -> np.ndarray:
        """For each document, whether any of its first `capacity` tokens has a label."""
        labels = self.labels
        if labels is None:
            return np.ones(len(self.documents), bool)
        inputs = ("first label", file_versions(labels))
        (first,) = cache.get(inputs, lambda: (_first_labels(labels),), worth_keeping=labels.token_count >= 1 << 22)
        return first[self.documents.start : self.documents.stop] < np.minimum(self.sizes, capacity)


@dataclass(frozen=True)
class Members:
    """The sources of one split."""

    sources: list[Source]
    weights: list[float]
    """They add up to 1."""
    weights_chosen: bool
    """Whether the config says anything about them."""


def open_sources(config: DataConfig, tokenizer: Tokenizer, cache_root: Path, cache: IndexCache) -> dict[str, Members]:
    """By split name. A split that the config gives no paths for is left out."""
    listed = _listed_paths(config)
    paths = dict.fromkeys(path for pairs in listed.values() for pair in pairs for path in pair if path)
    token_paths = {tokens for pairs in listed.values() for tokens, _ in pairs}
    datasets = {}
    for path in paths:
        prefix = dataset_prefix(path)
        if prefix is None and path in token_paths:
            prefix = tokenize_cached(path, tokenizer, text_split=config.text_split, cache_dir=cache_root)
        datasets[path] = IndexedDataset(prefix or path)
    scan_all = sum(dataset.token_count for dataset in datasets.values()) <= SCANNED_TOKENS
    surveys = {path: survey(dataset, cache, scan_all=scan_all) for path, dataset in datasets.items()}

    def source(name: str, path: str, labels: str | None) -> Source:
        count = len(datasets[path])
        documents = split_ranges(count, config.split)[name] if config.data_path else range(count)
        label_dataset, label_survey = (datasets[labels], surveys[labels]) if labels else (None, None)
        return Source(path, datasets[path], label_dataset, documents, surveys[path], label_survey)

    return {name: _weigh(config, name, [source(name, *pair) for pair in pairs]) for name, pairs in listed.items()}


def _listed_paths(config: DataConfig) -> dict[str, list[tuple[str, str | None]]]:
    if config.data_path:
        return {name: [(config.data_path, config.label_data_path)] for name in SPLIT_NAMES}
    if not config.train_data_paths:
        raise UserError("The config names no training data. Set data_path, or train_data_paths.")
    listed = {}
    for name in SPLIT_NAMES:
        if paths := getattr(config, f"{name}_data_paths"):
            labels = _one_per_path(config, name, "label_data_paths") or [None] * len(paths)
            listed[name] = list(zip(paths, labels, strict=True))
    return listed


def _one_per_path(config: DataConfig, name: str, suffix: str) -> tuple | None:
    values, paths = getattr(config, f"{name}_{suffix}"), getattr(config, f"{name}_data_paths")
    if values and len(values) != len(paths):
        raise UserError(f"{name}_{suffix} has {len(values)} entries and {name}_data_paths {len(paths)}. Give one each.")
    return values


def _weigh(config: DataConfig, name: str, sources: list[Source]) -> Members:
    if config.data_path:
        return Members(sources, [1.0], False)
    for source in sources:
        if not source.token_count:
            raise UserError(f"{source.name} holds no tokens. Take it out of {name}_data_paths.")
    if config.weight_by_num_documents:
        counts = [len(source.documents) for source in sources]
        return Members(sources, weights_by_documents(counts, config.weighted_sampler_alpha), True)
    weights = _one_per_path(config, name, "data_weights")
    if weights and not any(weights):
        raise UserError(f"{name}_data_weights are all 0. Give at least one dataset a weight.")
    return Members(sources, normalise(weights or [1.0] * len(sources)), bool(weights))


def _first_labels(labels: IndexedDataset) -> np.ndarray:
    """For each document, the distance from its start to the next token with a label."""
    starts = np.cumsum(labels.sizes, dtype=np.int64) - labels.sizes
    distances = np.full(len(labels), np.iinfo(np.int64).max)
    done = offset = 0
    for block in blocks(labels):
        labelled = offset + np.flatnonzero(block != IGNORED_LABEL)
        if len(labelled):
            stop = int(starts.searchsorted(labelled[-1], "right"))
            distances[done:stop] = labelled[labelled.searchsorted(starts[done:stop])] - starts[done:stop]
            done = stop
        offset += len(block)
    return distances
