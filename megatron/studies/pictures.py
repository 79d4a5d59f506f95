"""The pictures of a sweep and of a coordinate check."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from megatron.studies.sweep import Outcome, Values, written

_PANEL = (4.6, 3.6)


def draw_sweep(outcomes: Sequence[Outcome], axes: Sequence[list[Values]], metric: str, highest: bool) -> Figure:
    """The last axis runs across, the one before it gives the lines, and the others the panels."""
    across, lines = axes[-1], axes[-2] if len(axes) > 1 else [{}]
    count = len(outcomes) // len(across) // len(lines)
    columns, rows = min(count, 3), math.ceil(count / 3)
    figure = Figure(figsize=(max(_PANEL[0] * columns, 6), _PANEL[1] * rows), layout="constrained")
    panels: list[Axes] = []
    for number in range(count):
        panels.append(panel := figure.add_subplot(rows, columns, number + 1, sharey=panels[0] if panels else None))
        for index, line in enumerate(lines):
            own = outcomes[(number * len(lines) + index) * len(across) :][: len(across)]
            values = [outcome.final(metric) for outcome in own]
            [drawn] = panel.plot(values, marker="o", markersize=3, label=_label(line))
            if finite := [value for value in values if math.isfinite(value)]:
                best = (max if highest else min)(finite)
                panel.plot(values.index(best), best, marker="*", markersize=13, color=drawn.get_color())
        title = _label({key: own[0].point.values[key] for axis in axes[:-2] for key in axis[0]})
        panel.set(title=title, xlabel=", ".join(across[0]), ylabel=metric)
        panel.set_xticks(range(len(across)), [", ".join(map(written, place.values())) for place in across], fontsize=8)
        panel.grid(alpha=0.3)
    if len(lines) > 1:
        panels[0].legend(fontsize=7)
    return figure


def draw_coordinates(changes: Mapping[str, Mapping[str, Mapping[int, float]]]) -> Figure:
    """A panel for each parametrisation, with a line for each activation, by width."""
    figure = Figure(figsize=(_PANEL[0] * len(changes), _PANEL[1]), layout="constrained")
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


def _label(values: Values) -> str:
    return ", ".join(f"{key}={written(value)}" for key, value in values.items())
