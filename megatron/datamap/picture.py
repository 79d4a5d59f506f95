"""The map as a PNG."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from megatron.datamap.clusters import Layout
from megatron.datamap.samples import Samples
from megatron.files import atomic_file

_LABELLED = 8
_PANEL_INCHES = (8, 7)
# Grey in the middle, so that a sample that did not change is still seen on white.
_CHANGE_COLOURS = LinearSegmentedColormap.from_list("change", ["#2166ac", "#d9d9d9", "#b2182b"])


def draw_picture(samples: Samples, layouts: Sequence[Layout], path: Path) -> None:
    """A column for each layout: by loss, and under it by change."""
    loss, change = samples.column("loss"), samples.change
    low, high = np.quantile(loss, [0.05, 0.95])
    rows: list[tuple[str, np.ndarray, dict[str, Any]]]
    rows = [("loss", loss, {"cmap": "viridis", "vmin": low, "vmax": high})]
    if change is not None:
        limit = np.quantile(abs(change), 0.95) or 1.0
        rows.append(("change in loss", change, {"cmap": _CHANGE_COLOURS, "vmin": -limit, "vmax": limit}))
    figure = Figure((_PANEL_INCHES[0] * len(layouts), _PANEL_INCHES[1] * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(layouts), squeeze=False)
    size = np.clip(30_000 / len(samples), 0.5, 24)
    # Shuffled, because drawing the highest losses last would make every crowded place look bad.
    order = np.random.default_rng(0).permutation(len(samples))
    for panels, (title, values, colours) in zip(grid, rows, strict=True):
        for axes, layout in zip(panels, layouts, strict=True):
            dots = axes.scatter(*layout.points[order].T, c=values[order], s=size, linewidths=0, **colours)
            axes.set_title(f"{layout.kind.capitalize()} layout, by {title}")
            axes.set_axis_off()
            _label(axes, layout, values, samples.weights)
        figure.colorbar(dots, ax=panels, label=title, shrink=0.6, extend="both")
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=130)


def _label(axes: Axes, layout: Layout, values: np.ndarray, weights: np.ndarray) -> None:
    """The clusters of largest value, as far as their labels stay clear of each other."""
    room = np.ptp(layout.points, axis=0) * [0.25, 0.035]
    placed: list[tuple[float, float]] = []
    for cluster in sorted(
        layout.clusters, key=lambda c: -abs(np.average(values[c.members], weights=weights[c.members]))
    ):
        if len(placed) == _LABELLED or any((abs(np.subtract(cluster.centre, other)) < room).all() for other in placed):
            continue
        placed.append(cluster.centre)
        # The bundled font has no Chinese or Japanese.
        words = [word for word in cluster.keywords[:3] if max(word) < "\u0590"]
        axes.annotate(
            f"{cluster.name} {', '.join(words)}",
            cluster.centre,
            xytext=(0, 10),
            textcoords="offset points",
            ha="center",
            fontsize=8,
            bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1.5},
        )
