"""The page as it opens: a tab for each layout, with its map, table and charts.

The colours of the page's map, for the columns whose meaning the viewer cannot know.

It would cut numbers into a few bands of equal width, which outliers stretch, and give red to the commonest text.

The interactive map: the viewer, and the data that it loads.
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


def initial_state(layouts: Sequence[MapLayout], columns: list[str]) -> dict[str, Any]:
    """page.js adds each map's viewport, which depends on the window."""
    compared = "loss_change" in columns
    texts: list[str] = [name for name in ("prompt", "response", "rejected_response") if name in columns] or ["text"]
    measures = [name for name in ("loss", "margin", "loss_change") if name in columns]
    styles = {"id": {"renderer": "plain"}, "text": {"display": "hidden"}}
    styles |= {name: {"renderer": "plain", "display": "full"} for name in texts}
    shared: dict[str, Any] = {name: _histogram(name) for name in measures}
    shared |= {name: _counts(name) for name in ("preference", "outcome", "source", "split") if name in columns}
    shared["counted_tokens"] = _histogram("counted_tokens")
    charts: dict[str, Any] = {}
    tabs = {}
    for layout in layouts:
        kind, cluster = layout.kind, f"{layout.kind}_cluster"
        axes = {"x": f"__{kind}_x", "y": f"__{kind}_y"}
        own = {
            "map": {
                "type": "embedding",
                "title": "Map",
                "mode": "points",
                "data": axes | {"text": "text", "category": "loss_change" if compared else "loss"},
            },
            "table": {
                "type": "instances",
                "title": "Samples",
                "columns": ["id", *measures, *texts, cluster, "source", "split"],
                "sort": [{"column": "loss", "direction": "descending"}],
            },
            "clusters": _cluster_losses(layout),
            **shared,
        }
        charts |= {f"{kind}-{name}": chart for name, chart in own.items()}
        tabs[kind] = {"type": "list", "name": f"{kind.capitalize()} layout", "chartIds": [f"{kind}-{n}" for n in own]}
    return {
        "version": VIEWER_VERSION,
        "charts": charts,
        "layouts": tabs,
        "layoutOrder": list(tabs),
        "currentLayout": layouts[0].kind,
        "columnStyles": styles,
    }


def _cluster_losses(layout: MapLayout) -> dict[str, Any]:
    """`losses` is for page.js, which draws them in place of the counts."""
    losses = {cluster.label(): cluster.loss for cluster in layout.clusters}
    chart = _counts(f"{layout.kind}_cluster") | {"title": "clusters, by loss (samples)", "categoryWidth": 190}
    return chart | {"order": list(losses), "losses": losses}


def _counts(column: str) -> dict[str, Any]:
    return {"type": "count-plot", "title": column, "data": {"field": column}}


def _histogram(column: str) -> dict[str, Any]:
    """All samples in grey, behind those that are selected."""
    bars = {"mark": "bar", "encoding": {"x": {"field": column}, "y": {"aggregate": "count"}}}
    layers = [bars | {"style": {"fillColor": "$markColorFade"}}, bars | {"filter": "$filter"}]
    return {"title": column, "layers": layers, "selection": {"brush": {"encoding": "x"}}}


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


def legends(table: pa.Table, layouts: Sequence[MapLayout], least_change: float) -> dict[str, Legend]:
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


def _of_clusters(layout: MapLayout) -> Legend:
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


# The viewer has one list of labels for all tabs. So layouts lie far apart, and each tab looks at its own.
_BETWEEN_LAYOUTS = 1000.0
_EXTENT = 10.0
_RECORD_FILE_BYTES = 1 << 25  # the browser holds one such file at a time
_PARTS = ("prompt", "response", "rejected_response")
_ID_FIELD = re.compile(r"(.*[_ -])?(id|uid|uuid|idx)", re.IGNORECASE)


def sample_table(samples: MapSamples, layouts: Sequence[MapLayout]) -> pa.Table:
    """What is known of each sample. The page's table has its columns in this order, so the losses precede the text."""
    columns = {name: samples.table[name] for name in ("id", "loss")}
    columns["loss_percentile"] = (100 * (rankdata(samples.column("loss")) - 0.5) / len(samples)).astype(np.float32)
    if samples.scores.manifest.has_pairs:
        agrees = np.where(samples.disagreements, "disagrees", "agrees")
        columns |= {"margin": samples.table["margin"], "preference": agrees}
    if samples.change is not None:
        columns |= {"baseline_loss": samples.baseline_loss, "loss_change": samples.change, "outcome": samples.outcomes}
    columns["text"] = samples.table["text"]
    for layout in layouts:
        ranks = layout.ranks()
        columns[f"{layout.kind}_cluster"] = pa.array([c.label() for c in layout.clusters], pa.string()).take(ranks)
        columns[f"{layout.kind}_cluster_loss"] = np.array([c.loss for c in layout.clusters], np.float32)[ranks]
    columns |= {
        name: samples.table[name] for name in ("source", "split", "token_count", "counted_tokens", "cut_tokens")
    }
    return pa.table(columns)


def write_site(samples: MapSamples, table: pa.Table, layouts: Sequence[MapLayout], folder: Path) -> None:
    """`table` is the `sample_table`."""
    write_viewer(folder)
    fields = _name_fields(samples, table.column_names)
    records = _write_records(samples, fields, folder / "data")
    colourings = legends(table, layouts, samples.least_change)
    for name, legend in colourings.items():
        table = table.append_column(f"__{name}_band", [legend.bands.astype(np.int32)])
    own_ids = _own_ids(samples, fields)
    for name, values in own_ids.items():
        table = table.add_column(table.column_names.index("source"), name, values)
    for name in (name for name in _PARTS[::-1] if name in samples.table.column_names):
        table = table.add_column(table.column_names.index("text") + 1, name, samples.table[name])
    table, labels = _with_points(table.append_column("__shortened", samples.table["shortened"]), layouts)
    with atomic_file(folder / "data" / "dataset.parquet") as file:
        file.write(content := _as_parquet(table))
    props = {
        "data": {"id": "id", "text": "text"},
        "embeddingViewLabels": labels,
        "chartTheme": {"categoryColors": CATEGORY_COLOURS},
        "initialState": initial_state(layouts, table.column_names),
    }
    metadata = {"props": props, "isStatic": True, "database": {"type": "wasm", "load": True}, "records": records}
    metadata["legends"] = {name: legend.items() for name, legend in colourings.items()}
    metadata["ownIds"] = list(own_ids)
    metadata["bounds"] = {f"{layout.kind}-map": _bounds(table, layout) for layout in layouts}
    metadata["digest"] = _digest(content + json.dumps(metadata).encode())
    with atomic_file(folder / "data" / "metadata.json") as file:
        file.write(json.dumps(metadata).encode())
    for stale in set(folder.glob("data/records-*.parquet")) - {folder / "data" / f["name"] for f in records["files"]}:
        stale.unlink()


def _with_points(table: pa.Table, layouts: Sequence[MapLayout]) -> tuple[pa.Table, list[dict[str, Any]]]:
    """Also returns the clusters' labels. The viewer hides a column whose name starts with two underscores."""
    labels = []
    for number, layout in enumerate(layouts):
        middle = (layout.points.min(0) + layout.points.max(0)) / 2
        scale, offset = _EXTENT / (abs(layout.points - middle).max() or 1), [number * _BETWEEN_LAYOUTS, 0]
        points = ((layout.points - middle) * scale + offset).astype(np.float32)
        for name, values in (("x", points[:, 0]), ("y", points[:, 1])):
            table = table.append_column(f"__{layout.kind}_{name}", [values])
        for rank, cluster in enumerate(layout.clusters):
            x, y = points[cluster.members[0]].tolist()
            labels.append({"x": x, "y": y, "content": cluster.label(), "level": 0, "priority": -rank})
    return table, labels


def _bounds(table: pa.Table, layout: MapLayout) -> dict[str, float]:
    """page.js fits them into the window."""
    x, y = (table[f"__{layout.kind}_{axis}"].to_numpy() for axis in "xy")
    return {"left": float(x.min()), "right": float(x.max()), "bottom": float(y.min()), "top": float(y.max())}


def _name_fields(samples: MapSamples, shown_columns: Sequence[str]) -> dict[str, Column]:
    """The input's fields, under names that the map does not use."""
    fields = [column for column in samples.scores.manifest.columns if column.name not in ("text", "source")]
    used = {*_whole_texts(samples), *shown_columns}
    return {unique_name(column.name, used): column for column in fields}


def _own_ids(samples: MapSamples, fields: Mapping[str, Column]) -> dict[str, pa.Array]:
    """The fields by which users know their records, as text. The page shows and searches them."""
    found = {}
    for name, column in fields.items():
        if _ID_FIELD.fullmatch(column.field):
            values = (value for table in samples.tables([column.name]) for value in table[column.name].to_pylist())
            texts = [None if value is None else str(column.restored(value)) for value in values]
            found[name] = pa.array(texts, pa.string())
    return found


def _whole_texts(samples: MapSamples) -> list[str]:
    names = ["text"]
    if "response" in samples.table.column_names:
        names.append("response_start")
    if "rejected_response" in samples.table.column_names:
        names.append("rejected_response")
    return names


def _write_records(samples: MapSamples, fields: Mapping[str, Column], folder: Path) -> dict[str, Any]:
    """Whole texts and the input's fields, which the page reads only to search and to export. Returns their index."""
    own = ["id", *_whole_texts(samples)]
    files = []
    for table in _gathered(samples.tables([*own, *(column.name for column in fields.values())])):
        content = _as_parquet(table.rename_columns([*own, *fields]))
        # Named by content, so that a tab left open never joins one map's samples to another's records.
        name = f"records-{_digest(content)}.parquet"
        with atomic_file(folder / name) as file:
            file.write(content)
        files.append({"name": name, "first": table["id"][0].as_py(), "last": table["id"][-1].as_py()})
    nested = [name for name, column in fields.items() if column.kind == "json"]
    return {"files": files, "texts": own[1:], "fields": list(fields), "nested": nested}


def _gathered(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    pending: list[pa.Table] = []
    for table in filter(len, tables):
        pending.append(table)
        if sum(table.nbytes for table in pending) >= _RECORD_FILE_BYTES:
            yield pa.concat_tables(pending)
            pending = []
    if pending:
        yield pa.concat_tables(pending)


def _as_parquet(table: pa.Table) -> bytes:
    parquet.write_table(table, sink := pa.BufferOutputStream(), compression="zstd")
    return sink.getvalue().to_pybytes()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
