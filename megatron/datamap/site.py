"""The interactive map: the viewer, and the data that it loads."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from scipy.stats import rankdata

from megatron.datamap.charts import initial_state
from megatron.datamap.clusters import Layout
from megatron.datamap.legends import CATEGORY_COLOURS, legends
from megatron.datamap.samples import Samples
from megatron.datamap.viewer import write_viewer
from megatron.files import atomic_file
from megatron.jobs.scoring.folder import Column, unique_name

# The viewer has one list of labels for all tabs. So layouts lie far apart, and each tab looks at its own.
_BETWEEN_LAYOUTS = 1000.0
_EXTENT = 10.0
_RECORD_FILE_BYTES = 1 << 25  # the browser holds one such file at a time
_PARTS = ("prompt", "response", "rejected_response")
_ID_FIELD = re.compile(r"(.*[_ -])?(id|uid|uuid|idx)", re.IGNORECASE)


def sample_table(samples: Samples, layouts: Sequence[Layout]) -> pa.Table:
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


def write_site(samples: Samples, table: pa.Table, layouts: Sequence[Layout], folder: Path) -> None:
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


def _with_points(table: pa.Table, layouts: Sequence[Layout]) -> tuple[pa.Table, list[dict[str, Any]]]:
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


def _bounds(table: pa.Table, layout: Layout) -> dict[str, float]:
    """page.js fits them into the window."""
    x, y = (table[f"__{layout.kind}_{axis}"].to_numpy() for axis in "xy")
    return {"left": float(x.min()), "right": float(x.max()), "bottom": float(y.min()), "top": float(y.max())}


def _name_fields(samples: Samples, shown_columns: Sequence[str]) -> dict[str, Column]:
    """The input's fields, under names that the map does not use."""
    fields = [column for column in samples.scores.manifest.columns if column.name not in ("text", "source")]
    used = {*_whole_texts(samples), *shown_columns}
    return {unique_name(column.name, used): column for column in fields}


def _own_ids(samples: Samples, fields: Mapping[str, Column]) -> dict[str, pa.Array]:
    """The fields by which users know their records, as text. The page shows and searches them."""
    found = {}
    for name, column in fields.items():
        if _ID_FIELD.fullmatch(column.field):
            values = (value for table in samples.tables([column.name]) for value in table[column.name].to_pylist())
            texts = [None if value is None else str(column.restored(value)) for value in values]
            found[name] = pa.array(texts, pa.string())
    return found


def _whole_texts(samples: Samples) -> list[str]:
    names = ["text"]
    if "response" in samples.table.column_names:
        names.append("response_start")
    if "rejected_response" in samples.table.column_names:
        names.append("rejected_response")
    return names


def _write_records(samples: Samples, fields: Mapping[str, Column], folder: Path) -> dict[str, Any]:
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
