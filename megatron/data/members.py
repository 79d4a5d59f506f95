"""The opened documents that a split draws from."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from megatron.data.index_cache import IndexCache, digest
from megatron.data.indexed import IndexedDataset
from megatron.data.survey import Survey, blocks, file_versions

IGNORED_LABEL = -100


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
    rejected: "Source | None" = None
    """The other side of each pair."""
    rewards: IndexedDataset | None = None
    reference: IndexedDataset | None = None
    """Precomputed log-probabilities."""
    token_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "token_count", int(self.sizes.sum(dtype=np.int64)))

    @property
    def sizes(self) -> np.ndarray:
        return self.tokens.sizes[self.documents.start : self.documents.stop]

    @property
    def fingerprint(self) -> str:
        labels = self.label_survey and self.label_survey.fingerprint
        more = [] if self.rejected is None else [self.rejected.fingerprint]
        more += [] if self.rewards is None else [hashlib.sha256(np.packbits(self.rewards.tokens > 0).data).hexdigest()]
        return digest(self.token_survey.fingerprint, labels, self.documents.start, self.documents.stop, *more)

    def fitting(self, capacity: int, allow_chopped: bool) -> np.ndarray:
        """For each document, whether a sample of whole documents can hold it."""
        fits = (self.sizes > 0) & (allow_chopped | (self.sizes <= capacity))
        return fits if self.rejected is None else fits & self.rejected.fitting(capacity, allow_chopped)

    def labelled(self, capacity: int, cache: IndexCache) -> np.ndarray:
        """As `has_label`, but of a pair, both sides must have one."""
        found = self.has_label(capacity, cache)
        return found if self.rejected is None else found & self.rejected.has_label(capacity, cache)

    def has_label(self, capacity: int, cache: IndexCache) -> np.ndarray:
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
