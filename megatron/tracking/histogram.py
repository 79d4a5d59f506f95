"""A histogram that ranks can add up, since none of them holds a whole tensor."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Histogram:
    edges: Sequence[float]
    """Ascending, and one more than there are counts."""
    counts: Sequence[float]
    min: float
    max: float
    sum: float
    sum_squares: float
    n: int
