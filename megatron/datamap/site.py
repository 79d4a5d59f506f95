"""The interactive map: the viewer, and the data that it loads."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from scipy.stats import rankdata

from megatron.datamap.charts import BETWEEN_LAYOUTS, EXTENT, initial_state
from megatron.datamap.clusters import Layout
from megatron.datamap.samples import Samples
from megatron.datamap.viewer import write_viewer
from megatron.files import replacing
from megatron.infer.scoring.columns import free_name

_RECORD_FILE_BYTES = 1 << 25  # the browser holds one such file at a time
_PARTS = ("prompt", "response", "rejected_response")
# Red for the first, and no grey, which stands for all the values past the tenth.
_COLOURS = [
    "#d62728",
    "#ff7f0e",
    "#bcbd22",
    "#2ca02c",
    "#17becf",
    "#1f77b4",
    "#9467bd",
    "#e377c2",
    "#8c564b",
    "#00695c",
]


def sample_table(samples: Samples, layouts: Sequence[Layout]) -> pa.Table:
    """What is known of each sample. The page's table has its columns in this order, so the losses precede the text."""
    columns = {name: samples.table[name] for name in ("id", "loss")}
    # The viewer bins colours by equal widths, which a few outliers would stretch.
    columns["loss_percentile"] = (100 * (rankdata(samples.column("loss")) - 0.5) / len(samples)).astype(np.float32)
    if samples.scores.manifest.has_pairs:
        agrees = np.where(samples.column("margin") > 0, "agrees", "disagrees")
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
    records = _write_records(samples, table.column_names, folder / "data")
    for name in (name for name in _PARTS[::-1] if name in samples.table.column_names):
        table = table.add_column(table.column_names.index("text") + 1, name, samples.table[name])
    table, labels = _with_points(table.append_column("__shortened", samples.table["shortened"]), layouts)
    with replacing(folder / "data" / "dataset.parquet") as file:
        file.write(content := _as_parquet(table))
    props = {
        "data": {"id": "id", "text": "text"},
        "embeddingViewLabels": labels,
        "chartTheme": {"categoryColors": _COLOURS},
        "initialState": initial_state(layouts, table.column_names),
    }
    metadata = {"props": props, "isStatic": True, "database": {"type": "wasm", "load": True}, "records": records}
    metadata["digest"] = _digest(content + json.dumps(metadata).encode())
    with replacing(folder / "data" / "metadata.json") as file:
        file.write(json.dumps(metadata).encode())
    for stale in set(folder.glob("data/records-*.parquet")) - {folder / "data" / f["name"] for f in records["files"]}:
        stale.unlink()


def _with_points(table: pa.Table, layouts: Sequence[Layout]) -> tuple[pa.Table, list[dict[str, Any]]]:
    """Also returns the clusters' labels. The viewer hides a column whose name starts with two underscores."""
    labels = []
    for number, layout in enumerate(layouts):
        middle = (layout.points.min(0) + layout.points.max(0)) / 2
        scale, offset = EXTENT / (abs(layout.points - middle).max() or 1), [number * BETWEEN_LAYOUTS, 0]
        points = ((layout.points - middle) * scale + offset).astype(np.float32)
        for name, values in (("x", points[:, 0]), ("y", points[:, 1]), ("cluster_rank", layout.ranks())):
            table = table.append_column(f"__{layout.kind}_{name}", [values])
        for rank, cluster in enumerate(layout.clusters):
            x, y = points[cluster.members[0]].tolist()
            labels.append({"x": x, "y": y, "content": cluster.label(), "level": 0, "priority": -rank})
    return table, labels


def _write_records(samples: Samples, shown_columns: Sequence[str], folder: Path) -> dict[str, Any]:
    """Whole texts and the input's fields, which the page reads only to search and to export. Returns their index."""
    own = ["id", "text", *["response_start"] * ("response" in samples.table.column_names)]
    fields = [column for column in samples.scores.manifest.columns if column.name not in ("text", "source")]
    used = {*own, *shown_columns}
    names = [free_name(column.name, used) for column in fields]
    files = []
    for table in _gathered(samples.tables([*own, *(column.name for column in fields)])):
        content = _as_parquet(table.rename_columns([*own, *names]))
        # Named by content, so that a tab left open never joins one map's samples to another's records.
        name = f"records-{_digest(content)}.parquet"
        with replacing(folder / name) as file:
            file.write(content)
        files.append({"name": name, "first": table["id"][0].as_py(), "last": table["id"][-1].as_py()})
    nested = [name for name, column in zip(names, fields, strict=True) if column.kind == "json"]
    return {"files": files, "fields": names, "nested": nested}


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
