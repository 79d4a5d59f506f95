"""Draws the curves of runs, one panel per metric and one colour per run."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from matplotlib.typing import LineStyleType

from megatron.files import atomic_file
from megatron.tracking.metrics_file import AXIS_LABELS, Curve, smooth_curve

Curves = Mapping[str, Curve]

_COLUMNS = 3
_MAX_MARKERS = 40
# These have no noise, and are never smoothed.
_UNSMOOTHED = ("train/lr", "train/tokens", "train/skipped_steps", "train/loss_scale", "train/seq_length")
_LINE_STYLES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")


def save_figure(drawing: Callable[[], Figure], path: Path) -> None:
    """Call `drawing`, and write its figure in the format that the suffix of `path` names."""
    # Names are the user's text: a dollar sign does not begin a formula.
    with matplotlib.rc_context({"text.parse_math": False}), atomic_file(path) as file:
        drawing().savefig(file, dpi=130, format=path.suffix[1:].lower())


def draw(
    runs: Mapping[str, Curves], metrics: Sequence[str], log_y: bool = False, axis: str = "step", smoothing: float = 0
) -> Figure:
    """Draw each metric of all runs. With `smoothing`, a moving average lies over each faint raw training curve."""
    columns = min(len(metrics), _COLUMNS)
    if len(metrics) == 4:
        columns = 2
    rows = math.ceil(len(metrics) / columns)
    legend_rows = math.ceil(len(runs) / columns)
    figure = Figure(figsize=(max(4.6 * columns, 7), 3.3 * rows + 0.3 * legend_rows))  # in inches
    figure.set_layout_engine("constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(metrics))]
    for panel, metric in zip(panels, metrics, strict=True):
        for index, curves in enumerate(runs.values()):
            curve = curves.get(metric, {})
            if smoothing and metric.startswith("train/") and metric not in _UNSMOOTHED:
                panel.plot(*zip(*sorted(curve.items()), strict=True), color=_colour(index), lw=0.8, alpha=0.25)
                curve = smooth_curve(curve, smoothing)
            _draw_curve(panel, curve, index)
        _format_panel(panel, metric, log_y, axis)
    for panel in panels[1:]:
        panel.sharex(panels[0])
    panels[0].set_xlim(_x_range(runs, metrics))
    handles = [Line2D([], [], color=_colour(index), linestyle=_line_style(index)) for index in range(len(runs))]
    figure.legend(handles, list(runs), loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _draw_curve(panel: Axes, curve: Curve, index: int) -> None:
    steps = sorted(curve)
    marker = "o" if len(steps) <= _MAX_MARKERS else ""
    values = [curve[step] for step in steps]
    panel.plot(steps, values, color=_colour(index), linestyle=_line_style(index), lw=1.2, marker=marker, markersize=3)
    # A gap in a long curve is too narrow to see, so values that were not finite get a cross at the top.
    not_finite = [step for step in steps if not math.isfinite(curve[step])]
    if not_finite:
        heights = [0.97] * len(not_finite)
        panel.scatter(not_finite, heights, marker="x", c=_colour(index), transform=panel.get_xaxis_transform())


def _format_panel(panel: Axes, metric: str, log_y: bool, axis: str) -> None:
    positive = [value for line in panel.lines for value in np.asarray(line.get_ydata()) if 0 < value < math.inf]
    panel.set(title=metric, xlabel=AXIS_LABELS[axis])
    if axis == "tokens":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.grid(alpha=0.3)
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if log_y and positive:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter("{x:g}" if max(positive) < 20 * min(positive) else "")
    elif metric.endswith(("_share", "/mfu")):
        panel.yaxis.set_major_formatter(PercentFormatter(1))


def _x_range(runs: Mapping[str, Curves], metrics: Sequence[str]) -> tuple[float, float]:
    steps = [step for curves in runs.values() for metric in metrics for step in curves.get(metric, ())]
    margin = max(0.03 * (max(steps) - min(steps)), 0.5)
    return min(steps) - margin, max(steps) + margin


def _colour(index: int) -> str:
    return f"C{index % 10}"


def _line_style(index: int) -> LineStyleType:
    return _LINE_STYLES[index // 10 % len(_LINE_STYLES)]
