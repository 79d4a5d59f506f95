"""A short report in Markdown: clusters by loss and, against a baseline, what changed.

The map as a PNG.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from megatron.datamap.layouts import Cluster, MapLayout
from megatron.datamap.samples import MapSamples
from megatron.files import atomic_file

_RANKED, _DESCRIBED, _CHANGED = 30, 5, 5
_EXAMPLE_CHARACTERS = 320
_FEWEST_OF_A_SPLIT = 3
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~!$#:@]")


class Report:
    def __init__(self, samples: MapSamples) -> None:
        self.samples = samples
        self.loss, self.change = samples.column("loss"), samples.change
        self.counted, self.weights = samples.column("counted_tokens"), samples.weights
        self.source, self.split = samples.column("source"), samples.column("split")

    def markdown(self, layouts: Sequence[MapLayout]) -> str:
        blocks = ["# Data map", self._introduction()]
        if self.samples.scores.manifest.has_pairs:
            blocks += self._disagreements(layouts)
        for layout in layouts:
            blocks += self._ranking(layout)
            if self.change is not None:
                blocks += self._comparison(layout, self.change)
        if self.change is not None:
            blocks += self._changed_samples(self.change)
        for title, values in (("Split", self.split), ("Source", self.source)):
            blocks += [f"## Loss by {title.lower()}", self._by_value(title, values)]
        return "\n\n".join(blocks) + "\n"

    def _introduction(self) -> str:
        scores, baseline = self.samples.scores, self.samples.baseline
        inputs = ", ".join(entry.name for entry in scores.manifest.inputs[:3])
        unit = "pairs" if scores.manifest.has_pairs else "counted tokens"
        lines = [
            f"{len(self.samples):,} samples of {_text(inputs)}, scored by {_text(scores.manifest.model)}.",
            f"A group's loss is the mean over its {unit}. Over all it is {self._mean(self.loss):.3f}.",
        ]
        if baseline is not None:
            lines.append(f"A change is the loss less that under {_text(baseline.origin.model)}, ± its standard error.")
            lines.append(f"A change of less than {self.samples.least_change} counts as none.")
        if hidden := scores.samples - len(self.samples):
            lines.append(f"{hidden:,} more samples have no finite loss.")
        return "\n".join(lines)

    def _disagreements(self, layouts: Sequence[MapLayout]) -> Iterator[str]:
        margin = self.samples.column("margin")
        wrong = self.samples.disagreements
        yield "## Where the model disagrees with the labels"
        yield f"It does not prefer the chosen response in {wrong.sum():,} of {len(wrong):,} pairs."
        clusters = sorted((c for layout in layouts for c in layout.clusters), key=lambda c: -wrong[c.members].mean())
        rows = [
            (c.label(6), f"{wrong[c.members].mean():.0%}", f"{margin[c.members].mean():+.3f}", f"{len(c.members):,}")
            for c in clusters[:_RANKED]
        ]
        yield _table(("Cluster", "Disagrees", "Margin", "Pairs"), rows)
        yield "The pairs with the lowest margins:"
        yield self._examples(np.argsort(margin)[:_CHANGED])

    def _ranking(self, layout: MapLayout) -> Iterator[str]:
        yield f"## Clusters by loss: {layout.kind} layout"
        shown = f" These are the first {_RANKED}." if len(layout.clusters) > _RANKED else ""
        yield f"{len(layout.clusters)} clusters of {_text(layout.description)}.{shown}"
        rows = [
            (
                cluster.name,
                f"{cluster.loss:.3f}",
                f"{len(cluster.members):,}",
                f"{np.median(self.counted[cluster.members]):,.0f}",
                self._main_source(cluster),
                ", ".join(cluster.keywords),
            )
            for cluster in layout.clusters[:_RANKED]
        ]
        yield _table(("Cluster", "Loss", "Samples", "Median counted tokens", "Main source", "Keywords"), rows)
        for cluster in layout.clusters[:_DESCRIBED]:
            worst = cluster.members[self.loss[cluster.members].argmax()]
            yield f"### {cluster.label()}"
            yield "The most central samples, and the one with the highest loss:"
            yield self._examples(dict.fromkeys([*cluster.members[:2], worst]))

    def _comparison(self, layout: MapLayout, change: np.ndarray) -> Iterator[str]:
        by_change = sorted(layout.clusters, key=lambda cluster: self._mean(change, cluster.members))
        least = self.samples.least_change
        learned = [cluster for cluster in by_change if self._mean(change, cluster.members) <= -least]
        forgotten = [cluster for cluster in by_change[::-1] if self._mean(change, cluster.members) >= least]
        for title, verb, clusters in (("Learned", "fell", learned), ("Forgotten", "rose", forgotten)):
            yield f"## {title}: {layout.kind} layout"
            yield f"The loss {verb} in {len(clusters)} of {len(layout.clusters)} clusters."
            rows = [(c.label(6), self._change(c.members), f"{len(c.members):,}") for c in clusters[:_CHANGED]]
            if rows:
                yield _table(("Cluster", "Change", "Samples"), rows)
        yield f"## Training loss fell while validation loss rose: {layout.kind} layout"
        yield from self._overfitted(layout, change)

    def _overfitted(self, layout: MapLayout, change: np.ndarray) -> Iterator[str]:
        judged = []
        for cluster in layout.clusters:
            train, valid = (cluster.members[self.split[cluster.members] == name] for name in ("train", "valid"))
            if min(len(train), len(valid)) >= _FEWEST_OF_A_SPLIT:
                judged.append((cluster, train, valid))
        if not judged:
            yield (
                f"This cannot be judged: no cluster has {_FEWEST_OF_A_SPLIT} samples each of `train` and `valid`. "
                "Score both splits into one folder."
            )
            return
        least = self.samples.least_change
        found = [
            (cluster, train, valid)
            for cluster, train, valid in judged
            if self._mean(change, train) <= -least and self._mean(change, valid) >= least
        ]
        found.sort(key=lambda entry: -self._mean(change, entry[2]))
        yield f"In {len(found)} of the {len(judged)} clusters that have {_FEWEST_OF_A_SPLIT} samples of each split."
        rows = [
            (c.label(6), self._change(t), f"{len(t):,}", self._change(v), f"{len(v):,}") for c, t, v in found[:_RANKED]
        ]
        if rows:
            yield _table(("Cluster", "Training change", "Samples", "Validation change", "Samples"), rows)

    def _changed_samples(self, change: np.ndarray) -> Iterator[str]:
        least = self.samples.least_change
        for verb, gain in (("fell", -change), ("rose", change)):
            if most := [position for position in np.argsort(-gain)[:_CHANGED] if gain[position] >= least]:
                yield f"## Samples whose loss {verb} most"
                yield self._examples(most)

    def _by_value(self, title: str, values: np.ndarray) -> str:
        names, numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
        rows = []
        for number in np.argsort(-counts, kind="stable")[:_RANKED]:
            members = np.flatnonzero(numbers == number)
            changes = [] if self.change is None else [self._change(members)]
            rows.append(
                (_text(names[number]), f"{self._mean(self.loss, members):.3f}", f"{counts[number]:,}", *changes)
            )
        return _table((title, "Loss", "Samples", *["Change"] * (self.change is not None)), rows)

    def _mean(self, values: np.ndarray, members: np.ndarray | slice = slice(None)) -> float:
        return float(np.average(values[members], weights=self.weights[members]))

    def _change(self, members: np.ndarray) -> str:
        assert self.change is not None
        mean, count = self._mean(self.change, members), len(members)
        if count == 1:
            return f"{mean:+.3f}"
        deviations = (self.change[members] - mean) * self.weights[members] / self.weights[members].sum()
        return f"{mean:+.3f} ± {np.sqrt(deviations @ deviations * count / (count - 1)):.3f}"

    def _main_source(self, cluster: Cluster) -> str:
        names, counts = np.unique(self.source[cluster.members], return_counts=True)
        return f"{_text(names[counts.argmax()])} ({counts.max() / counts.sum():.0%})"

    def _examples(self, positions: Iterable[int]) -> str:
        """Indented, so that Markdown shows the text as it is."""
        lines = []
        for position in map(int, positions):
            row = self.samples.table.slice(position, 1).to_pylist()[0]
            parts = [row["prompt"], row["response"]] if "response" in row else [row["text"]]
            text = " [response] ".join(_excerpt(part, _EXAMPLE_CHARACTERS // len(parts)) for part in parts)
            if "rejected_response" in row:
                text += f" [rejected] {_excerpt(row['rejected_response'], _EXAMPLE_CHARACTERS // 2)}"
            change = "" if self.change is None else f", change {self.change[position]:+.2f}"
            facts = f"id {row['id']}, loss {self.loss[position]:.2f}{change}"
            lines.append(f"    {facts}: {text}")
        return "\n".join(lines)


def _one_line(text: str) -> str:
    return " ".join("".join(" " if unicodedata.category(c) == "Cc" else c for c in text).split())


def _excerpt(text: str, characters: int) -> str:
    text, half = _one_line(text), characters // 2
    return f"{text[:half]} […] {text[-half:]}" if len(text) > characters else text


def _text(text: str) -> str:
    """The user's words, safe from Markdown."""
    return _MARKUP.sub(r"\\\g<0>", _one_line(text)[:200])


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


_LABELLED = 8
_PANEL_INCHES = (8, 7)
# Grey in the middle, so that a sample that did not change is still seen on white.
_CHANGE_COLOURS = LinearSegmentedColormap.from_list("change", ["#2166ac", "#d9d9d9", "#b2182b"])


def draw_picture(samples: MapSamples, layouts: Sequence[MapLayout], path: Path) -> None:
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


def _label(axes: Axes, layout: MapLayout, values: np.ndarray, weights: np.ndarray) -> None:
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
