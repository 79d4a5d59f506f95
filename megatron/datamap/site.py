"""Writes the interactive map as a static web site: the viewer, and the data that it loads.

    data/dataset.parquet     one row for each sample, with shortened texts. The browser holds all of it
    data/records-*.parquet   whole texts and the input's own fields, which are read only to search and to export
    data/metadata.json       the viewer's charts and labels, and the legends and file index for `page.js`

The viewer hides a column whose name starts with two underscores.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from scipy.stats import rankdata

from megatron.datamap.layouts import MapLayout
from megatron.datamap.samples import MapSamples
from megatron.datamap.viewers import VIEWER_VERSION, write_viewer
from megatron.files import atomic_file
from megatron.jobs.scoring.folder import Column, unique_name

# The viewer has one list of labels for all tabs. So the layouts are placed far apart, and each tab looks at its own.
_LAYOUT_SPACING = 1000.0
_LAYOUT_RADIUS = 10.0
_RECORD_FILE_BYTES = 1 << 25  # the browser holds one such file at a time
_TEXT_PARTS = ("prompt", "response", "rejected_response")
_ID_FIELD = re.compile(r"(.*[_ -])?(id|uid|uuid|idx)", re.IGNORECASE)

# Red comes first. There is no grey, which stands for all the values past the tenth.
_CATEGORY_COLOURS = [
    *("#d62728", "#ff7f0e", "#bcbd22", "#2ca02c", "#17becf"),
    *("#1f77b4", "#9467bd", "#e377c2", "#8c564b", "#00695c"),
]
_GREY = "#b8b8b8"
_LOW_TO_HIGH = ["#313695", "#3f7fbf", "#35b0ab", "#7cc455", "#e3c227", "#f5862b", "#d7191c"]
_BLUES = ["#92c5de", "#4393c3", "#1b4f9c"]  # from zero outwards, like the reds
_REDS = ["#f4a582", "#d6604d", "#a50f26"]
_VALUE_COLOURS = {
    "outcome": {"learned": _BLUES[-1], "unchanged": _GREY, "forgotten": _REDS[-1]},
    "preference": {"agrees": _BLUES[-1], "disagrees": _REDS[-1]},
}
_MIN_MARGIN = 0.01  # a pair with a smaller margin is grey


@dataclass(frozen=True)
class Legend:
    """How one column colours the map."""

    labels: Sequence[str]
    colours: Sequence[str]
    bands: np.ndarray
    """[samples]: each sample's index into `labels`."""

    def to_json(self) -> list[dict[str, Any]]:
        counts = np.bincount(self.bands, minlength=len(self.labels)).tolist()
        entries = []
        for label, colour, count in zip(self.labels, self.colours, counts, strict=True):
            entries.append({"label": label, "color": colour, "count": count})
        return entries


def sample_table(samples: MapSamples, layouts: Sequence[MapLayout]) -> pa.Table:
    """Return a row for each sample. The page shows the columns in this order, so the losses precede the text."""
    columns = {"id": samples.table["id"], "loss": samples.table["loss"]}
    columns["loss_percentile"] = (100 * (rankdata(samples.column("loss")) - 0.5) / len(samples)).astype(np.float32)
    if samples.scores.manifest.has_pairs:
        columns["margin"] = samples.table["margin"]
        columns["preference"] = np.where(samples.disagreements, "disagrees", "agrees")
    if samples.change is not None:
        columns["baseline_loss"] = samples.baseline_loss
        columns["loss_change"] = samples.change
        columns["outcome"] = samples.outcomes
    columns["text"] = samples.table["text"]
    for layout in layouts:
        ranks = layout.ranks()
        labels = pa.array([cluster.label() for cluster in layout.clusters], pa.string())
        losses = np.array([cluster.loss for cluster in layout.clusters], np.float32)
        columns[f"{layout.kind}_cluster"] = labels.take(ranks)
        columns[f"{layout.kind}_cluster_loss"] = losses[ranks]
    for name in ("source", "split", "token_count", "counted_tokens", "cut_tokens"):
        columns[name] = samples.table[name]
    return pa.table(columns)


def write_site(samples: MapSamples, table: pa.Table, layouts: Sequence[MapLayout], folder: Path) -> None:
    """Write the site into `folder`. `table` is the result of `sample_table`."""
    write_viewer(folder)
    data_folder = folder / "data"
    fields = _input_fields(samples, table.column_names)
    records = _write_records(samples, fields, data_folder)

    # Add the columns that only the page needs.
    legends = _build_legends(table, layouts, samples.min_change)
    for name, legend in legends.items():
        table = table.append_column(f"__{name}_band", [legend.bands.astype(np.int32)])
    id_columns = _id_columns(samples, fields)
    for name, values in id_columns.items():
        table = table.add_column(table.column_names.index("source"), name, values)
    for name in reversed(_TEXT_PARTS):
        if name in samples.table.column_names:
            table = table.add_column(table.column_names.index("text") + 1, name, samples.table[name])
    table = table.append_column("__shortened", samples.table["shortened"])
    table, labels = _add_points(table, layouts)
    content = _to_parquet(table)
    with atomic_file(data_folder / "dataset.parquet") as file:
        file.write(content)

    metadata = {
        "props": {
            "data": {"id": "id", "text": "text"},
            "embeddingViewLabels": labels,
            "chartTheme": {"categoryColors": _CATEGORY_COLOURS},
            "initialState": _initial_state(layouts, table.column_names),
        },
        "isStatic": True,
        "database": {"type": "wasm", "load": True},
        # The rest is for page.js.
        "records": records,
        "legends": {name: legend.to_json() for name, legend in legends.items()},
        "ownIds": list(id_columns),
        "bounds": {f"{layout.kind}-map": _bounds(table, layout) for layout in layouts},
    }
    metadata["digest"] = _short_hash(content + json.dumps(metadata).encode())
    with atomic_file(data_folder / "metadata.json") as file:
        file.write(json.dumps(metadata).encode())

    # Delete an earlier map's records only now that the metadata no longer names them.
    current_files = {data_folder / entry["name"] for entry in records["files"]}
    for stale in set(data_folder.glob("records-*.parquet")) - current_files:
        stale.unlink()


# Data files


def _add_points(table: pa.Table, layouts: Sequence[MapLayout]) -> tuple[pa.Table, list[dict[str, Any]]]:
    """Add each layout's coordinates to the table. Returns it, and the labels that the viewer draws on the clusters."""
    labels = []
    for number, layout in enumerate(layouts):
        middle = (layout.points.min(0) + layout.points.max(0)) / 2
        scale = _LAYOUT_RADIUS / (abs(layout.points - middle).max() or 1)
        offset = [number * _LAYOUT_SPACING, 0]
        points = ((layout.points - middle) * scale + offset).astype(np.float32)
        table = table.append_column(f"__{layout.kind}_x", [points[:, 0]])
        table = table.append_column(f"__{layout.kind}_y", [points[:, 1]])
        for rank, cluster in enumerate(layout.clusters):
            x, y = points[cluster.members[0]].tolist()
            labels.append({"x": x, "y": y, "content": cluster.label(), "level": 0, "priority": -rank})
    return table, labels


def _bounds(table: pa.Table, layout: MapLayout) -> dict[str, float]:
    """Return a layout's bounding box, which page.js fits into the window."""
    x = table[f"__{layout.kind}_x"].to_numpy()
    y = table[f"__{layout.kind}_y"].to_numpy()
    return {"left": float(x.min()), "right": float(x.max()), "bottom": float(y.min()), "top": float(y.max())}


def _input_fields(samples: MapSamples, map_columns: Sequence[str]) -> dict[str, Column]:
    """Return the fields of the input's records, under names that the map's own columns do not use."""
    taken = {*_text_columns(samples), *map_columns}
    fields = {}
    for column in samples.scores.manifest.columns:
        if column.name not in ("text", "source"):
            fields[unique_name(column.name, taken)] = column
    return fields


def _id_columns(samples: MapSamples, fields: Mapping[str, Column]) -> dict[str, pa.Array]:
    """Return, as text, the fields by which users know their records. The page shows and searches them."""
    id_columns = {}
    for name, column in fields.items():
        if not _ID_FIELD.fullmatch(column.field):
            continue
        texts = []
        for table in samples.tables([column.name]):
            for value in table[column.name].to_pylist():
                texts.append(None if value is None else str(column.restored(value)))
        id_columns[name] = pa.array(texts, pa.string())
    return id_columns


def _text_columns(samples: MapSamples) -> list[str]:
    """Return the columns of the scores from which the page can rebuild whole texts."""
    names = ["text"]
    if "response" in samples.table.column_names:
        names.append("response_start")
    if "rejected_response" in samples.table.column_names:
        names.append("rejected_response")
    return names


def _write_records(samples: MapSamples, fields: Mapping[str, Column], folder: Path) -> dict[str, Any]:
    """Write the `records-*.parquet` files, and return their index."""
    text_columns = _text_columns(samples)
    field_columns = [column.name for column in fields.values()]
    files = []
    for table in _join_small_tables(samples.tables(["id", *text_columns, *field_columns])):
        content = _to_parquet(table.rename_columns(["id", *text_columns, *fields]))
        # Named by content, so that a tab left open never joins one map's samples to another's records.
        name = f"records-{_short_hash(content)}.parquet"
        with atomic_file(folder / name) as file:
            file.write(content)
        files.append({"name": name, "first": table["id"][0].as_py(), "last": table["id"][-1].as_py()})
    nested = [name for name, column in fields.items() if column.kind == "json"]
    return {"files": files, "texts": text_columns, "fields": list(fields), "nested": nested}


def _join_small_tables(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    pending: list[pa.Table] = []
    for table in filter(len, tables):
        pending.append(table)
        if sum(table.nbytes for table in pending) >= _RECORD_FILE_BYTES:
            yield pa.concat_tables(pending)
            pending = []
    if pending:
        yield pa.concat_tables(pending)


def _to_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    parquet.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


# Charts


def _initial_state(layouts: Sequence[MapLayout], columns: list[str]) -> dict[str, Any]:
    """Return the page as it opens: a tab for each layout, with its map, table and charts.

    page.js adds each map's viewport, which depends on the window.
    """
    texts: list[str] = [name for name in _TEXT_PARTS if name in columns] or ["text"]
    measures: list[str] = [name for name in ("loss", "margin", "loss_change") if name in columns]
    colour_by = "loss_change" if "loss_change" in columns else "loss"
    styles = {"id": {"renderer": "plain"}, "text": {"display": "hidden"}}
    for name in texts:
        styles[name] = {"renderer": "plain", "display": "full"}

    common_charts = {name: _histogram(name) for name in measures}
    for name in ("preference", "outcome", "source", "split"):
        if name in columns:
            common_charts[name] = _count_plot(name)
    common_charts["counted_tokens"] = _histogram("counted_tokens")

    charts = {}
    tabs = {}
    for layout in layouts:
        kind = layout.kind
        tab_charts = {
            "map": {
                "type": "embedding",
                "title": "Map",
                "mode": "points",
                "data": {"x": f"__{kind}_x", "y": f"__{kind}_y", "text": "text", "category": colour_by},
            },
            "table": {
                "type": "instances",
                "title": "Samples",
                "columns": ["id", *measures, *texts, f"{kind}_cluster", "source", "split"],
                "sort": [{"column": "loss", "direction": "descending"}],
            },
            "clusters": _cluster_loss_plot(layout),
            **common_charts,
        }
        by_id = {f"{kind}-{name}": chart for name, chart in tab_charts.items()}
        charts.update(by_id)
        tabs[kind] = {"type": "list", "name": f"{kind.capitalize()} layout", "chartIds": list(by_id)}
    return {
        "version": VIEWER_VERSION,
        "charts": charts,
        "layouts": tabs,
        "layoutOrder": list(tabs),
        "currentLayout": layouts[0].kind,
        "columnStyles": styles,
    }


def _cluster_loss_plot(layout: MapLayout) -> dict[str, Any]:
    """Return a count plot of the clusters. page.js draws its `losses` in place of the counts."""
    losses = {cluster.label(): cluster.loss for cluster in layout.clusters}
    return {
        **_count_plot(f"{layout.kind}_cluster"),
        "title": "clusters, by loss (samples)",
        "categoryWidth": 190,
        "order": list(losses),
        "losses": losses,
    }


def _count_plot(column: str) -> dict[str, Any]:
    return {"type": "count-plot", "title": column, "data": {"field": column}}


def _histogram(column: str) -> dict[str, Any]:
    """Return a histogram of the selected samples, in front of one of all samples in grey."""
    bars = {"mark": "bar", "encoding": {"x": {"field": column}, "y": {"aggregate": "count"}}}
    layers = [bars | {"style": {"fillColor": "$markColorFade"}}, bars | {"filter": "$filter"}]
    return {"title": column, "layers": layers, "selection": {"brush": {"encoding": "x"}}}


# Legends


def _build_legends(table: pa.Table, layouts: Sequence[MapLayout], min_change: float) -> dict[str, Legend]:
    """Return the legends of the columns that the viewer would colour badly, by column.

    It would cut numbers into a few bands of equal width, which outliers stretch, and give red to the commonest text.
    """
    legends = {f"{layout.kind}_cluster": _cluster_legend(layout) for layout in layouts}
    for name in table.column_names:
        if name in ("loss", "baseline_loss") or name.endswith("_cluster_loss"):
            legends[name] = _quantile_legend(table[name].to_numpy())
        elif name == "loss_change":
            legends[name] = _diverging_legend(table[name].to_numpy(), min_change, below=_BLUES, above=_REDS)
        elif name == "margin":
            legends[name] = _diverging_legend(table[name].to_numpy(), _MIN_MARGIN, below=_REDS, above=_BLUES)
        elif name in _VALUE_COLOURS:
            labels = list(_VALUE_COLOURS[name])
            bands = np.array([labels.index(value) for value in table[name].to_pylist()])
            legends[name] = Legend(labels, list(_VALUE_COLOURS[name].values()), bands)
    return legends


def _cluster_legend(layout: MapLayout) -> Legend:
    """Colour the clusters of highest loss, and leave the rest grey."""
    labels = [cluster.label() for cluster in layout.clusters[: len(_CATEGORY_COLOURS)]]
    colours = _CATEGORY_COLOURS[: len(labels)]
    bands = layout.ranks().clip(max=len(labels))
    num_others = len(layout.clusters) - len(labels)
    if num_others:
        labels.append(f"(other {num_others})")
        colours.append(_GREY)
    return Legend(labels, colours, bands)


def _quantile_legend(values: np.ndarray) -> Legend:
    """Make bands of about equal numbers of samples. There are fewer bands where many samples share a value."""
    values = values.astype(np.float64)
    quantiles = np.arange(1, len(_LOW_TO_HIGH)) / len(_LOW_TO_HIGH)
    edges = np.unique(np.quantile(values, quantiles, method="higher"))
    edges = edges[edges > values.min()]
    if not len(edges):
        return Legend([f"{values.min():.3g} or more"], _LOW_TO_HIGH[:1], np.zeros(len(values), np.int64))
    # Use the fewest decimals that keep the edges apart. They are rounded down, so that no band is left empty.
    for decimals in range(2, 12):
        rounded = np.floor(edges * 10**decimals) / 10**decimals
        if (rounded > np.r_[values.min(), edges[:-1]]).all():
            break
    names = [f"{edge:.{decimals}f}" for edge in rounded]
    labels = [f"below {names[0]}"]
    for low, high in pairwise(names):
        labels.append(f"{low} to {high}")
    labels.append(f"{names[-1]} or more")
    colours = [_LOW_TO_HIGH[round(index)] for index in np.linspace(0, len(_LOW_TO_HIGH) - 1, len(labels))]
    return Legend(labels, colours, np.searchsorted(rounded, values, "right"))


def _diverging_legend(values: np.ndarray, threshold: float, below: Sequence[str], above: Sequence[str]) -> Legend:
    """Make a grey band within `threshold` of zero, and up to three mirrored bands on either side."""
    magnitudes = abs(values)
    edges = {threshold}
    if (magnitudes >= threshold).any():
        for tertile in np.quantile(magnitudes[magnitudes >= threshold], [1 / 3, 2 / 3]):
            edges.add(max(float(f"{tertile:.2g}"), threshold))
    limits = sorted(edges)

    labels = [f"within {threshold:g} of 0"]
    for low, high in pairwise(limits):
        labels = [f"-{high:g} to -{low:g}", *labels, f"+{low:g} to +{high:g}"]
    labels = [f"-{limits[-1]:g} or less", *labels, f"+{limits[-1]:g} or more"]
    colours = [*reversed(below[-len(limits) :]), _GREY, *above[-len(limits) :]]
    levels = np.searchsorted(np.array(limits, values.dtype), magnitudes, "right")  # 0 in the grey band
    return Legend(labels, colours, len(limits) + np.sign(values).astype(np.int64) * levels)
