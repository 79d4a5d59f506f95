"""The static outputs of a map: a Markdown report and a PNG.

Both show the clusters by loss and, against a baseline, by how the loss has changed.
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

_MAX_TABLE_ROWS = 30
_NUM_DESCRIBED_CLUSTERS = 5
_NUM_EXTREMES = 5  # the length of a list of the largest changes, or of the lowest margins
_EXAMPLE_CHARACTERS = 320
_MIN_SPLIT_SAMPLES = 3  # a cluster needs this many of both `train` and `valid` to be checked for overfitting
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~!$#:@]")

_MAX_LABELS = 8
# Labels keep to the scripts that Unicode puts before Hebrew. The bundled font has no Chinese or Japanese.
_FIRST_UNDRAWN_CHARACTER = "\u0590"
_PANEL_WIDTH_INCHES = 8
_PANEL_HEIGHT_INCHES = 7
# Grey in the middle, so that a sample that did not change is still seen on white.
_CHANGE_COLOURS = LinearSegmentedColormap.from_list("change", ["#2166ac", "#d9d9d9", "#b2182b"])


class Report:
    """Builds `report.md`. Each section is a generator of Markdown blocks."""

    def __init__(self, samples: MapSamples) -> None:
        self.samples = samples
        self.loss = samples.column("loss")
        self.change = samples.change
        self.counted_tokens = samples.column("counted_tokens")
        self.weights = samples.weights
        self.source = samples.column("source")
        self.split = samples.column("split")

    def markdown(self, layouts: Sequence[MapLayout]) -> str:
        blocks = ["# Data map", self._introduction()]
        if self.samples.scores.manifest.has_pairs:
            blocks += self._disagreements(layouts)
        for layout in layouts:
            blocks += self._clusters_by_loss(layout)
            if self.change is not None:
                blocks += self._clusters_by_change(layout, self.change)
                blocks += self._overfitted_clusters(layout, self.change)
        if self.change is not None:
            blocks += self._changed_samples(self.change)
        blocks += self._loss_by("Split", self.split)
        blocks += self._loss_by("Source", self.source)
        return "\n\n".join(blocks) + "\n"

    def _introduction(self) -> str:
        scores = self.samples.scores
        baseline = self.samples.baseline
        inputs = ", ".join(entry.name for entry in scores.manifest.inputs[:3])
        unit = "pairs" if scores.manifest.has_pairs else "counted tokens"
        lines = [
            f"{len(self.samples):,} samples of {_escape(inputs)}, scored by {_escape(scores.manifest.model)}.",
            f"A group's loss is the mean over its {unit}. Over all it is {self._mean(self.loss):.3f}.",
        ]
        if baseline is not None:
            model = _escape(baseline.origin.model)
            lines.append(f"A change is the loss less that under {model}, ± its standard error.")
            lines.append(f"A change of less than {self.samples.min_change} counts as none.")
        num_hidden = scores.samples - len(self.samples)
        if num_hidden:
            lines.append(f"{num_hidden:,} more samples have no finite loss.")
        return "\n".join(lines)

    def _disagreements(self, layouts: Sequence[MapLayout]) -> Iterator[str]:
        margins = self.samples.column("margin")
        disagrees = self.samples.disagreements
        yield "## Where the model disagrees with the labels"
        yield f"It does not prefer the chosen response in {disagrees.sum():,} of {len(disagrees):,} pairs."
        clusters = []
        for layout in layouts:
            clusters += layout.clusters
        clusters.sort(key=lambda cluster: -disagrees[cluster.members].mean())
        rows = []
        for cluster in clusters[:_MAX_TABLE_ROWS]:
            share = disagrees[cluster.members].mean()
            margin = margins[cluster.members].mean()
            rows.append((cluster.label(6), f"{share:.0%}", f"{margin:+.3f}", f"{len(cluster.members):,}"))
        yield _table(("Cluster", "Disagrees", "Margin", "Pairs"), rows)
        yield "The pairs with the lowest margins:"
        yield self._examples(np.argsort(margins)[:_NUM_EXTREMES])

    def _clusters_by_loss(self, layout: MapLayout) -> Iterator[str]:
        yield f"## Clusters by loss: {layout.kind} layout"
        summary = f"{len(layout.clusters)} clusters of {_escape(layout.description)}."
        if len(layout.clusters) > _MAX_TABLE_ROWS:
            summary += f" These are the first {_MAX_TABLE_ROWS}."
        yield summary
        rows = []
        for cluster in layout.clusters[:_MAX_TABLE_ROWS]:
            row = (
                cluster.name,
                f"{cluster.loss:.3f}",
                f"{len(cluster.members):,}",
                f"{np.median(self.counted_tokens[cluster.members]):,.0f}",
                self._main_source(cluster),
                ", ".join(cluster.keywords),
            )
            rows.append(row)
        yield _table(("Cluster", "Loss", "Samples", "Median counted tokens", "Main source", "Keywords"), rows)
        for cluster in layout.clusters[:_NUM_DESCRIBED_CLUSTERS]:
            worst = cluster.members[self.loss[cluster.members].argmax()]
            yield f"### {cluster.label()}"
            yield "The most central samples, and the one with the highest loss:"
            yield self._examples(dict.fromkeys([*cluster.members[:2], worst]))

    def _clusters_by_change(self, layout: MapLayout, change: np.ndarray) -> Iterator[str]:
        by_change = sorted(layout.clusters, key=lambda cluster: self._mean(change, cluster.members))
        threshold = self.samples.min_change
        learned = [cluster for cluster in by_change if self._mean(change, cluster.members) <= -threshold]
        forgotten = [cluster for cluster in reversed(by_change) if self._mean(change, cluster.members) >= threshold]
        for title, verb, clusters in (("Learned", "fell", learned), ("Forgotten", "rose", forgotten)):
            yield f"## {title}: {layout.kind} layout"
            yield f"The loss {verb} in {len(clusters)} of {len(layout.clusters)} clusters."
            rows = []
            for cluster in clusters[:_NUM_EXTREMES]:
                rows.append((cluster.label(6), self._format_change(cluster.members), f"{len(cluster.members):,}"))
            if rows:
                yield _table(("Cluster", "Change", "Samples"), rows)

    def _overfitted_clusters(self, layout: MapLayout, change: np.ndarray) -> Iterator[str]:
        yield f"## Training loss fell while validation loss rose: {layout.kind} layout"
        threshold = self.samples.min_change
        num_checked = 0
        overfitted = []
        for cluster in layout.clusters:
            train = cluster.members[self.split[cluster.members] == "train"]
            valid = cluster.members[self.split[cluster.members] == "valid"]
            if min(len(train), len(valid)) < _MIN_SPLIT_SAMPLES:
                continue
            num_checked += 1
            if self._mean(change, train) <= -threshold and self._mean(change, valid) >= threshold:
                overfitted.append((cluster, train, valid))
        if not num_checked:
            yield (
                f"This cannot be judged: no cluster has {_MIN_SPLIT_SAMPLES} samples each of `train` and `valid`. "
                "Score both splits into one folder."
            )
            return

        checked = f"{num_checked} clusters that have {_MIN_SPLIT_SAMPLES} samples of each split"
        yield f"In {len(overfitted)} of the {checked}."
        overfitted.sort(key=lambda entry: -self._mean(change, entry[2]))  # by the rise in validation loss
        rows = []
        for cluster, train, valid in overfitted[:_MAX_TABLE_ROWS]:
            row = [cluster.label(6)]
            for members in (train, valid):
                row += [self._format_change(members), f"{len(members):,}"]
            rows.append(row)
        if rows:
            yield _table(("Cluster", "Training change", "Samples", "Validation change", "Samples"), rows)

    def _changed_samples(self, change: np.ndarray) -> Iterator[str]:
        for verb, amounts in (("fell", -change), ("rose", change)):
            largest = np.argsort(-amounts)[:_NUM_EXTREMES]
            largest = largest[amounts[largest] >= self.samples.min_change]
            if len(largest):
                yield f"## Samples whose loss {verb} most"
                yield self._examples(largest)

    def _loss_by(self, title: str, values: np.ndarray) -> Iterator[str]:
        """Group the samples by their value in a column, the largest group first."""
        yield f"## Loss by {title.lower()}"
        header = [title, "Loss", "Samples"]
        if self.change is not None:
            header.append("Change")
        names, group_ids, counts = np.unique(values, return_inverse=True, return_counts=True)
        rows = []
        for group_id in np.argsort(-counts, kind="stable")[:_MAX_TABLE_ROWS]:
            members = np.flatnonzero(group_ids == group_id)
            row = [_escape(names[group_id]), f"{self._mean(self.loss, members):.3f}", f"{counts[group_id]:,}"]
            if self.change is not None:
                row.append(self._format_change(members))
            rows.append(row)
        yield _table(header, rows)

    def _mean(self, values: np.ndarray, members: np.ndarray | slice = slice(None)) -> float:
        return float(np.average(values[members], weights=self.weights[members]))

    def _format_change(self, members: np.ndarray) -> str:
        """Format a group's weighted mean change of loss, with its standard error."""
        assert self.change is not None
        mean = self._mean(self.change, members)
        count = len(members)
        if count == 1:
            return f"{mean:+.3f}"
        deviations = (self.change[members] - mean) * self.weights[members] / self.weights[members].sum()
        standard_error = np.sqrt(deviations @ deviations * count / (count - 1))
        return f"{mean:+.3f} ± {standard_error:.3f}"

    def _main_source(self, cluster: Cluster) -> str:
        names, counts = np.unique(self.source[cluster.members], return_counts=True)
        return f"{_escape(names[counts.argmax()])} ({counts.max() / counts.sum():.0%})"

    def _examples(self, indices: Iterable[int]) -> str:
        """Format samples as an indented code block, so that Markdown shows their text as it is."""
        lines = []
        for index in map(int, indices):
            row = self.samples.table.slice(index, 1).to_pylist()[0]
            half = _EXAMPLE_CHARACTERS // 2
            if "response" in row:
                text = f"{_excerpt(row['prompt'], half)} [response] {_excerpt(row['response'], half)}"
            else:
                text = _excerpt(row["text"], _EXAMPLE_CHARACTERS)
            if "rejected_response" in row:
                text += f" [rejected] {_excerpt(row['rejected_response'], half)}"
            facts = f"id {row['id']}, loss {self.loss[index]:.2f}"
            if self.change is not None:
                facts += f", change {self.change[index]:+.2f}"
            lines.append(f"    {facts}: {text}")
        return "\n".join(lines)


def draw_picture(samples: MapSamples, layouts: Sequence[MapLayout], path: Path) -> None:
    """Save a PNG with a column for each layout. The first row is coloured by loss, and a second by its change."""
    loss = samples.column("loss")
    change = samples.change
    low, high = np.quantile(loss, [0.05, 0.95])
    rows: list[tuple[str, np.ndarray, dict[str, Any]]]  # a title, the values, and their colour scale
    rows = [("loss", loss, {"cmap": "viridis", "vmin": low, "vmax": high})]
    if change is not None:
        limit = np.quantile(abs(change), 0.95) or 1.0
        rows.append(("change in loss", change, {"cmap": _CHANGE_COLOURS, "vmin": -limit, "vmax": limit}))

    figure = Figure((_PANEL_WIDTH_INCHES * len(layouts), _PANEL_HEIGHT_INCHES * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(layouts), squeeze=False)
    dot_size = np.clip(30_000 / len(samples), 0.5, 24)
    # Shuffled, because drawing the highest losses last would make every crowded place look bad.
    order = np.random.default_rng(0).permutation(len(samples))
    for panels, (title, values, scale) in zip(grid, rows, strict=True):
        for axes, layout in zip(panels, layouts, strict=True):
            dots = axes.scatter(*layout.points[order].T, c=values[order], s=dot_size, linewidths=0, **scale)
            axes.set_title(f"{layout.kind.capitalize()} layout, by {title}")
            axes.set_axis_off()
            _label_clusters(axes, layout, values, samples.weights)
        figure.colorbar(dots, ax=panels, label=title, shrink=0.6, extend="both")
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=130)


def _label_clusters(axes: Axes, layout: MapLayout, values: np.ndarray, weights: np.ndarray) -> None:
    """Label the clusters with the largest absolute mean, skipping any label that would overlap an earlier one."""

    def magnitude(cluster: Cluster) -> float:
        return abs(np.average(values[cluster.members], weights=weights[cluster.members]))

    label_size = np.ptp(layout.points, axis=0) * [0.25, 0.035]  # width and height, in the map's units
    placed: list[tuple[float, float]] = []
    for cluster in sorted(layout.clusters, key=magnitude, reverse=True):
        if len(placed) == _MAX_LABELS:
            break
        if any((abs(np.subtract(cluster.centre, other)) < label_size).all() for other in placed):
            continue
        placed.append(cluster.centre)
        words = [word for word in cluster.keywords[:3] if max(word) < _FIRST_UNDRAWN_CHARACTER]
        axes.annotate(
            f"{cluster.name} {', '.join(words)}",
            cluster.centre,
            xytext=(0, 10),
            textcoords="offset points",
            ha="center",
            fontsize=8,
            bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1.5},
        )


def _one_line(text: str) -> str:
    """Replace control characters and runs of white space by single spaces."""
    printable = "".join(" " if unicodedata.category(character) == "Cc" else character for character in text)
    return " ".join(printable.split())


def _excerpt(text: str, num_characters: int) -> str:
    """Return the text on one line, without its middle if it is too long."""
    text = _one_line(text)
    if len(text) <= num_characters:
        return text
    half = num_characters // 2
    return f"{text[:half]} […] {text[-half:]}"


def _escape(text: str) -> str:
    """Shorten a name from the user, and escape whatever Markdown would interpret in it."""
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", _one_line(text)[:200])


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, separator, *rows))
