"""The opened documents that a split draws from."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from megatron.data.index_cache import IndexCache, digest
from megatron.data.indexed import IndexedDataset
from megatron.data.position import FORMAT_VERSION
from megatron.data.survey import Survey, blocks, fingerprint_v1

IGNORED_LABEL = -100
ANY_LENGTH = 2**31 - 1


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
    examples: bool = False
    """Whether each document is an example that Deepy wrote. One that is too long loses its prompt's middle."""
    as_gpt_neox: bool = False
    """Whether the dataset may be GPT-NeoX's, and so must give GPT-NeoX's samples."""
    version: int = FORMAT_VERSION
    """That of the data position with which the run began to read it. Version 1 takes no document for an example, reads
    all datasets as GPT-NeoX's, and has its own rules for raw text."""
    token_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "token_count", int(self.sizes.sum(dtype=np.int64)))

    @property
    def sizes(self) -> np.ndarray:
        return self.tokens.sizes[self.documents.start : self.documents.stop]

    @cached_property
    def fingerprint(self) -> str:
        """Stands for all of its content."""
        labels = self.label_survey and self.label_survey.digest
        rejected = None if self.rejected is None else self.rejected.fingerprint
        return self._fingerprint(self.token_survey.digest, labels, rejected)

    def fingerprint_v1(self, cache: IndexCache) -> str:
        labels = None if self.labels is None else fingerprint_v1(self.labels, cache)
        rejected = None if self.rejected is None else self.rejected.fingerprint_v1(cache)
        return self._fingerprint(fingerprint_v1(self.tokens, cache), labels, rejected)

    def _fingerprint(self, tokens: str, labels: str | None, rejected: str | None) -> str:
        more = [] if rejected is None else [rejected]
        more += [] if self.rewards is None else [hashlib.sha256(np.packbits(self.rewards.tokens > 0).data).hexdigest()]
        return digest(tokens, labels, self.documents.start, self.documents.stop, *more)

    def fitting(self, capacity: int, allow_chopped: bool) -> np.ndarray:
        """For each document, whether a sample of whole documents can hold it."""
        fits = (self.sizes > 0) & (allow_chopped | (self.sizes <= capacity))
        return fits if self.rejected is None else fits & self.rejected.fitting(capacity, allow_chopped)

    def labelled(self, capacity: int, cache: IndexCache) -> np.ndarray:
        """As `has_label`, but of a pair, both sides must have one. An example's response is never cut off."""
        capacity = ANY_LENGTH if self.examples else capacity
        found = self.has_label(capacity, cache)
        return found if self.rejected is None else found & self.rejected.has_label(capacity, cache)

    def has_label(self, capacity: int, cache: IndexCache) -> np.ndarray:
        """For each document, whether any of its first `capacity` tokens has a label."""
        labels = self.labels
        if labels is None or self.label_survey is None:
            return np.ones(len(self.documents), bool)
        inputs = ("first label", self.label_survey.digest)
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
    copies: tuple[int, ...] = ()
    """For each source, how many entries of the config's list it stands for. See `with_repeats_joined`."""

    @property
    def drawn(self) -> list[Source]:
        return [source for source, weight in zip(self.sources, self.weights, strict=True) if weight]

    def with_repeats_joined(self) -> "Members":
        """A dataset that is listed twice would give each sample twice in a row. Its first entry takes both weights."""
        weights = [0.0] * len(self.sources)
        copies = [0] * len(self.sources)
        firsts: dict[str, int] = {}
        for number, source in enumerate(self.sources):
            first = number
            if not source.as_gpt_neox:
                first = firsts.setdefault(source.fingerprint, number)
            if self.weights[number]:
                weights[first] += self.weights[number]
                copies[first] += 1
        return replace(self, weights=weights, copies=tuple(copies))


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
