"""Draws the figures of `deepy plot`, `deepy sweep` and `deepy coord-check`.

matplotlib is optional, so the commands import this module only when they draw.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator, PercentFormatter
from matplotlib.typing import LineStyleType

from megatron.files import atomic_file
from megatron.messages import UserError
from megatron.tracking.metrics_file import Curves

_AXIS_LABELS = {"step": "step", "tokens": "tokens", "time": "seconds of training"}
_AXIS_METRICS = {"tokens": "train/tokens", "time": "train/step_seconds"}
# In inches.
_PANEL_WIDTH = 4.6
_CURVE_PANEL_HEIGHT = 3.3
_STUDY_PANEL_HEIGHT = 3.6
_LEGEND_ROW_HEIGHT = 0.3
_MAX_COLUMNS = 3
_MAX_MARKERS = 40  # a curve with more points is a plain line
_NUM_COLOURS = 10  # in matplotlib's cycle. Further runs repeat them in another line style
# These have no noise, and are never smoothed.
_UNSMOOTHED = ("train/lr", "train/tokens", "train/skipped_steps", "train/loss_scale", "train/seq_length")
_LINE_STYLES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")

Curve = Mapping[float, float]
"""One metric's values, by position on the x axis."""
Runs = Mapping[str, Mapping[str, Curve]]
"""Curves by run and metric."""


@dataclass(frozen=True)
class GridLabels:
    """The text for each panel, line and x position of a sweep's figure."""

    panels: list[str]
    lines: list[str]
    ticks: list[str]
    x_axis: str


def save_figure(drawing: Callable[[], Figure], path: Path) -> None:
    """Call `drawing`, and write its figure in the format that the suffix of `path` names."""
    # Names are the user's text: a dollar sign does not begin a formula.
    with matplotlib.rc_context({"text.parse_math": False}), atomic_file(path) as file:
        drawing().savefig(file, dpi=130, format=path.suffix[1:].lower())


def draw_curves(
    runs: Runs, metrics: Sequence[str], log_y: bool = False, axis: str = "step", smoothing: float = 0
) -> Figure:
    """Draw a panel for each metric, with a colour for each run.

    With `smoothing`, each training curve is drawn faintly, under its moving average.
    """
    columns = min(len(metrics), _MAX_COLUMNS)
    if len(metrics) == 4:  # two full rows
        columns = 2
    rows = math.ceil(len(metrics) / columns)
    legend_rows = math.ceil(len(runs) / columns)
    height = _CURVE_PANEL_HEIGHT * rows + _LEGEND_ROW_HEIGHT * legend_rows
    figure = Figure(figsize=(max(_PANEL_WIDTH * columns, 7), height))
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


def draw_sweep(values: Sequence[float], grid: GridLabels, metric: str, highest: bool) -> Figure:
    """Draw a metric over a sweep's grid. `values` is a flattened [panels, lines, ticks] array."""
    num_panels = len(grid.panels)
    columns = min(num_panels, _MAX_COLUMNS)
    rows = math.ceil(num_panels / _MAX_COLUMNS)
    figure = Figure(figsize=(max(_PANEL_WIDTH * columns, 6), _STUDY_PANEL_HEIGHT * rows), layout="constrained")
    table = np.reshape(values, (num_panels, len(grid.lines), len(grid.ticks))).tolist()

    panels: list[Axes] = []
    for index, title in enumerate(grid.panels):
        panel = figure.add_subplot(rows, columns, index + 1, sharey=panels[0] if panels else None)
        panels.append(panel)
        for label, line_values in zip(grid.lines, table[index], strict=True):
            _draw_sweep_line(panel, line_values, label, highest)
        panel.set(title=title, xlabel=grid.x_axis, ylabel=metric)
        panel.set_xticks(range(len(grid.ticks)), grid.ticks, fontsize=8)
        panel.grid(alpha=0.3)
    if len(grid.lines) > 1:
        panels[0].legend(fontsize=7)
    return figure


def draw_coordinates(changes: Mapping[str, Mapping[str, Mapping[int, float]]]) -> Figure:
    """Draw a coordinate check. `changes` is keyed by parametrisation (panels), activation (lines) and width (x)."""
    figure = Figure(figsize=(_PANEL_WIDTH * len(changes), _STUDY_PANEL_HEIGHT), layout="constrained")
    panels = figure.subplots(1, len(changes), sharey=True, squeeze=False)[0]
    for panel, (title, activations) in zip(panels, changes.items(), strict=True):
        for name, by_width in activations.items():
            panel.loglog(list(by_width), list(by_width.values()), marker="o", markersize=3, label=name)
        panel.set(title=title, xlabel="hidden_size", ylabel="size of the change")
        panel.set_xticks(list(by_width), list(map(str, by_width)))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.grid(alpha=0.3)
    panels[0].legend(fontsize=7)
    return figure


def convert_axis(axis: str, curves: Curves, label: str, start: int = 0) -> dict[str, Curve]:
    """Return the curves with `axis` in place of the step.

    `label` names the run in an error, and `start` is the step at which it began, where its time is 0.
    """
    if axis == "step":
        return {name: dict(curve.items()) for name, curve in curves.items()}
    source = curves.get(_AXIS_METRICS[axis])
    if not source:
        raise UserError(f"{label} has not recorded {_AXIS_METRICS[axis]}, which that axis needs. Use --x step.")
    steps = np.array(sorted(source))
    values = np.array([source[step] for step in sorted(source)])
    first_step = 0
    if axis == "time":
        # Each record has the mean seconds of the steps since the record before.
        values = np.cumsum(values * np.diff(steps, prepend=start))
        first_step = start
    steps = np.append(first_step, steps)
    values = np.append(0, values)
    # Steps between two records are interpolated, and those after the last are extrapolated at the last slope.
    last_slope = (values[-1] - values[-2]) / max(steps[-1] - steps[-2], 1)

    def position(step: int) -> float:
        return float(np.interp(step, steps, values) + last_slope * max(step - steps[-1], 0))

    converted: dict[str, Curve] = {}
    for name, curve in curves.items():
        converted[name] = {position(step): value for step, value in curve.items()}
    return converted


def smooth_curve(curve: Curve, weight: float) -> Curve:
    """Return a bias-corrected exponential moving average. A value that is not finite stays as it is."""
    total = 0.0
    count = 0.0
    result = {}
    for position, value in sorted(curve.items()):
        if math.isfinite(value):
            total = weight * total + value
            count = weight * count + 1
            result[position] = total / count
        else:
            result[position] = value
    return result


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


def _draw_sweep_line(panel: Axes, values: list[float], label: str, highest: bool) -> None:
    """Plot the values, with a star on the best."""
    [line] = panel.plot(values, marker="o", markersize=3, label=label)
    finite = list(filter(math.isfinite, values))
    if finite:
        best = max(finite) if highest else min(finite)
        panel.plot(values.index(best), best, marker="*", markersize=13, color=line.get_color())


def _format_panel(panel: Axes, metric: str, log_y: bool, axis: str) -> None:
    positive = [value for line in panel.lines for value in np.asarray(line.get_ydata()) if 0 < value < math.inf]
    panel.set(title=metric, xlabel=_AXIS_LABELS[axis])
    if axis == "tokens":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.grid(alpha=0.3)
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if log_y and positive:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
        # A narrow range has too few powers of ten, so its minor ticks get labels too.
        panel.yaxis.set_minor_formatter("{x:g}" if max(positive) < 20 * min(positive) else "")
    elif metric.endswith(("_share", "/mfu")):
        panel.yaxis.set_major_formatter(PercentFormatter(1))


def _x_range(runs: Runs, metrics: Sequence[str]) -> tuple[float, float]:
    steps = [step for curves in runs.values() for metric in metrics for step in curves.get(metric, ())]
    margin = max(0.03 * (max(steps) - min(steps)), 0.5)
    return min(steps) - margin, max(steps) + margin


def _colour(index: int) -> str:
    return f"C{index % _NUM_COLOURS}"


def _line_style(index: int) -> LineStyleType:
    return _LINE_STYLES[index // _NUM_COLOURS % len(_LINE_STYLES)]
