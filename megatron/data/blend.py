"""Which member of a blend each sample comes from."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from megatron.data.numpy_helpers import index_helpers

WINDOW = 1 << 12
STRIDE = 1 << 18


def normalise(weights: Sequence[float]) -> list[float]:
    # Added from the left: Python's `sum` rounds differently from 3.12 on, and the last bit decides ties.
    total = float(np.cumsum(weights, dtype=np.float64)[-1])
    return [weight / total for weight in weights]


def weights_by_documents(document_counts: Sequence[int], alpha: float) -> list[float]:
    if len(document_counts) == 1:
        return [1.0]
    shares = np.array(document_counts) / sum(document_counts)
    boosted = shares**alpha
    return normalise((boosted / boosted.sum() * (1 - shares)).tolist())


class Blend:
    """Each draw goes to the member that is furthest behind its share. Draws are worked out as they are read.

    With a `period`, the pattern starts again after that many draws, so that a far draw is quick to find.
    """

    def __init__(self, weights: Sequence[float], period: int | None = None) -> None:
        self._size = len(weights)
        # A member of weight 0 would win ties.
        self._members = np.flatnonzero(weights)
        self._weights = np.array(weights, np.float64)[self._members]
        self._weights /= self._weights.sum()
        self._period = period
        self._known = {0: np.zeros(len(self._members), np.int64)}
        self._latest = (0, self._known[0])
        self._window = (0, np.empty(0, np.int32), np.empty(0, np.int64))

    def remember(self, draws: int, used: Sequence[int]) -> None:
        """Take what `used(draws)` gave in an earlier process, and save going through those draws again."""
        if self._period is None:
            self._known[draws] = np.array(used, np.int64)[self._members]

    def draw(self, number: int) -> tuple[int, int]:
        """The member, and how many samples it has given before."""
        if len(self._members) == 1:
            return int(self._members[0]), number
        cycles, number = divmod(number, self._period) if self._period else (0, number)
        start, sources, indexes = self._window
        if not start <= number < start + len(sources):
            start = number
            sources, indexes = index_helpers().blend_draws(self._weights, self._used_after(start), start, WINDOW)
            self._window = start, sources, indexes
        source = sources[number - start]
        earlier = cycles * int(self._used_per_period[source]) if cycles else 0
        return int(self._members[source]), earlier + int(indexes[number - start])

    def used(self, draws: int) -> list[int]:
        """Samples taken from each member in the first `draws` draws."""
        cycles, draws = divmod(draws, self._period) if self._period else (0, draws)
        used = np.zeros(self._size, np.int64)
        used[self._members] = self._used_after(draws) + (cycles * self._used_per_period if cycles else 0)
        return used.tolist()

    @cached_property
    def _used_per_period(self) -> np.ndarray:
        return self._used_after(self._period or 0)

    def _used_after(self, draws: int) -> np.ndarray:
        if len(self._members) == 1:
            return np.array([draws])
        earlier = (state for state in (*self._known.items(), self._latest) if state[0] <= draws)
        done, used = max(earlier, key=lambda state: state[0])
        while done < draws:
            count = min(draws - done, STRIDE)
            sources, _ = index_helpers().blend_draws(self._weights, used, done, count)
            done, used = done + count, used + np.bincount(sources, minlength=len(used))
        self._latest = done, used
        return used
