"""The figures of a sweep and of a coordinate check."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from megatron.studies.sweep import GridAxis, Outcome, Values, format_value

_PANEL_WIDTH = 4.6
_PANEL_HEIGHT = 3.6
_MAX_COLUMNS = 3


def draw_sweep(outcomes: Sequence[Outcome], axes: Sequence[GridAxis], metric: str, highest: bool) -> Figure:
    """Draw a metric over the grid. The last axis is x, the one before it gives the lines, and the others the panels."""
    x_axis = axes[-1]
    line_axis = axes[-2] if len(axes) > 1 else [{}]
    num_panels = len(outcomes) // len(x_axis) // len(line_axis)
    columns = min(num_panels, _MAX_COLUMNS)
    rows = math.ceil(num_panels / _MAX_COLUMNS)
    figure = Figure(figsize=(max(_PANEL_WIDTH * columns, 6), _PANEL_HEIGHT * rows), layout="constrained")
    tick_labels = [", ".join(map(format_value, values.values())) for values in x_axis]

    panels: list[Axes] = []
    start = 0  # the outcomes are in the grid's order, so each line's are consecutive
    for number in range(num_panels):
        panel = figure.add_subplot(rows, columns, number + 1, sharey=panels[0] if panels else None)
        panels.append(panel)
        point = outcomes[start].point
        for line in line_axis:
            values = [outcome.final(metric) for outcome in outcomes[start : start + len(x_axis)]]
            _draw_line(panel, values, _label(line), highest)
            start += len(x_axis)
        title = _label({key: point.values[key] for axis in axes[:-2] for key in axis[0]})
        panel.set(title=title, xlabel=", ".join(x_axis[0]), ylabel=metric)
        panel.set_xticks(range(len(x_axis)), tick_labels, fontsize=8)
        panel.grid(alpha=0.3)
    if len(line_axis) > 1:
        panels[0].legend(fontsize=7)
    return figure


def draw_coordinates(changes: Mapping[str, Mapping[str, Mapping[int, float]]]) -> Figure:
    """Draw a panel for each parametrisation, with a line for each activation's change against the width."""
    figure = Figure(figsize=(_PANEL_WIDTH * len(changes), _PANEL_HEIGHT), layout="constrained")
    panels = figure.subplots(1, len(changes), sharey=True, squeeze=False)[0]
    for panel, (title, activations) in zip(panels, changes.items(), strict=True):
        for name, sizes in activations.items():
            panel.loglog(list(sizes), list(sizes.values()), marker="o", markersize=3, label=name)
        panel.set(title=title, xlabel="hidden_size", ylabel="size of the change")
        panel.set_xticks(list(sizes), list(map(str, sizes)))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.grid(alpha=0.3)
    panels[0].legend(fontsize=7)
    return figure


def _draw_line(panel: Axes, values: list[float], label: str, highest: bool) -> None:
    """Plot the values, with a star on the best."""
    [line] = panel.plot(values, marker="o", markersize=3, label=label)
    finite = list(filter(math.isfinite, values))
    if finite:
        best = max(finite) if highest else min(finite)
        panel.plot(values.index(best), best, marker="*", markersize=13, color=line.get_color())


def _label(values: Values) -> str:
    return ", ".join(f"{key}={format_value(value)}" for key, value in values.items())
