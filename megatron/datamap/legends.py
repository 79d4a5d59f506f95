"""The colours of the page's map, for the columns whose meaning the viewer cannot know.

It would cut numbers into a few bands of equal width, which outliers stretch, and give red to the commonest text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from megatron.datamap.clusters import Layout

# Red for the first, and no grey, which stands for all the values past the tenth.
CATEGORY_COLOURS = [
    *("#d62728", "#ff7f0e", "#bcbd22", "#2ca02c", "#17becf"),
    *("#1f77b4", "#9467bd", "#e377c2", "#8c564b", "#00695c"),
]
_GREY = "#b8b8b8"
_LOW_TO_HIGH = ["#313695", "#3f7fbf", "#35b0ab", "#7cc455", "#e3c227", "#f5862b", "#d7191c"]
_BLUES = ["#92c5de", "#4393c3", "#1b4f9c"]  # from zero outwards
_REDS = ["#f4a582", "#d6604d", "#a50f26"]
_NAMED = {
    "outcome": {"learned": _BLUES[-1], "unchanged": _GREY, "forgotten": _REDS[-1]},
    "preference": {"agrees": _BLUES[-1], "disagrees": _REDS[-1]},
}
_LEAST_MARGIN = 0.01


@dataclass(frozen=True)
class Legend:
    labels: Sequence[str]
    colours: Sequence[str]
    bands: np.ndarray
    """Each sample's place among the labels."""

    def items(self) -> list[dict[str, Any]]:
        counts = np.bincount(self.bands, minlength=len(self.labels)).tolist()
        rows = zip(self.labels, self.colours, counts, strict=True)
        return [{"label": label, "color": colour, "count": count} for label, colour, count in rows]


def legends(table: pa.Table, layouts: Sequence[Layout], least_change: float) -> dict[str, Legend]:
    """By the name of a column of `table`."""
    found = {f"{layout.kind}_cluster": _of_clusters(layout) for layout in layouts}
    for name in table.column_names:
        if name in ("loss", "baseline_loss") or name.endswith("_cluster_loss"):
            found[name] = _by_quantiles(table[name].to_numpy())
        elif name == "loss_change":
            found[name] = _around_zero(table[name].to_numpy(), least_change, below=_BLUES, above=_REDS)
        elif name == "margin":
            found[name] = _around_zero(table[name].to_numpy(), _LEAST_MARGIN, below=_REDS, above=_BLUES)
        elif name in _NAMED:
            labels = list(_NAMED[name])
            bands = np.array([labels.index(value) for value in table[name].to_pylist()])
            found[name] = Legend(labels, list(_NAMED[name].values()), bands)
    return found


def _of_clusters(layout: Layout) -> Legend:
    """Those of highest loss get the colours."""
    labels = [cluster.label() for cluster in layout.clusters[: len(CATEGORY_COLOURS)]]
    colours = CATEGORY_COLOURS[: len(labels)]
    bands = layout.ranks().clip(max=len(labels))
    if others := len(layout.clusters) - len(labels):
        return Legend([*labels, f"(other {others})"], [*colours, _GREY], bands)
    return Legend(labels, colours, bands)


def _by_quantiles(values: np.ndarray) -> Legend:
    """Bands with about as many samples each, and fewer bands where samples share a value."""
    values = values.astype(np.float64)
    shares = np.arange(1, len(_LOW_TO_HIGH)) / len(_LOW_TO_HIGH)
    edges = np.unique(np.quantile(values, shares, method="higher"))
    edges = edges[edges > values.min()]
    if not len(edges):
        return Legend([f"{values.min():.3g} or more"], _LOW_TO_HIGH[:1], np.zeros(len(values), np.int64))
    # The fewest decimals that keep the edges apart. They are rounded down, so that no band is left empty.
    for decimals in range(2, 12):
        rounded = np.floor(edges * 10**decimals) / 10**decimals
        if (rounded > np.r_[values.min(), edges[:-1]]).all():
            break
    names = [f"{edge:.{decimals}f}" for edge in rounded]
    labels = [f"below {names[0]}", *(f"{low} to {high}" for low, high in pairwise(names)), f"{names[-1]} or more"]
    colours = [_LOW_TO_HIGH[round(at)] for at in np.linspace(0, len(_LOW_TO_HIGH) - 1, len(labels))]
    return Legend(labels, colours, np.searchsorted(rounded, values, "right"))


def _around_zero(values: np.ndarray, least: float, below: Sequence[str], above: Sequence[str]) -> Legend:
    """Grey within `least` of zero, and on either side the same bands."""
    sizes = abs(values)
    limits = [least]
    if (sizes >= least).any():
        thirds = np.quantile(sizes[sizes >= least], [1 / 3, 2 / 3])
        limits = sorted({least, *(max(float(f"{third:.2g}"), least) for third in thirds)})
    levels = np.searchsorted(np.array(limits, values.dtype), sizes, "right")
    rising = [*(f"+{low:g} to +{high:g}" for low, high in pairwise(limits)), f"+{limits[-1]:g} or more"]
    falling = [*(f"-{high:g} to -{low:g}" for low, high in pairwise(limits)), f"-{limits[-1]:g} or less"]
    labels = [*falling[::-1], f"within {least:g} of 0", *rising]
    colours = [*below[-len(limits) :][::-1], _GREY, *above[-len(limits) :]]
    return Legend(labels, colours, len(limits) + np.sign(values).astype(np.int64) * levels)
