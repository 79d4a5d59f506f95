"""The interactive map: embedding-atlas's viewer, with the samples and a tab for each layout."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet
from scipy.stats import rankdata

from megatron.data.text.records import import_extra
from megatron.infer.datamap.clusters import Layout
from megatron.infer.datamap.samples import Samples
from megatron.infer.scoring.folder import replacing
from megatron.messages import UserError

VIEWER_VERSION = "0.22.0"
# The viewer has one list of labels for all tabs. So layouts lie far apart, and each tab looks at its own.
_BETWEEN_LAYOUTS = 1000.0
_EXTENT = 10.0


def viewer_files() -> Path:
    viewer = import_extra("embedding_atlas", "map", "deepy map")
    if viewer.__version__ != VIEWER_VERSION:
        raise UserError(
            f"deepy map needs embedding-atlas {VIEWER_VERSION}, and {viewer.__version__} is installed.\n"
            'In the clone, run: pip install ".[map]"'
        )
    return Path(viewer.__path__[0], "static")


def sample_table(samples: Samples, layouts: Sequence[Layout]) -> pa.Table:
    """What is shown of each sample."""
    columns = {name: samples.table[name] for name in ("id", "text", "loss")}
    # The viewer bins colours by equal widths, which a few outliers would stretch.
    columns["loss_percentile"] = (100 * (rankdata(samples.column("loss")) - 0.5) / len(samples)).astype(np.float32)
    if samples.change is not None:
        columns |= {"baseline_loss": samples.baseline_loss, "loss_change": samples.change}
        columns["outcome"] = np.select([samples.change < 0, samples.change > 0], ["learned", "forgotten"], "unchanged")
    columns |= {f"{layout.kind}_cluster": pa.array(layout.labels(), pa.string()) for layout in layouts}
    columns |= {name: samples.table[name] for name in samples.table.column_names if name not in columns}
    return pa.table(columns)


def write_site(table: pa.Table, layouts: Sequence[Layout], folder: Path) -> None:
    for name in ("text", "source"):  # the viewer would make a link, an image or a sound of these
        inert = pc.replace_substring_regex(table[name], r"^(https?://|data:)", r" \1")
        table = table.set_column(table.column_names.index(name), name, inert)
    labels = []
    for number, layout in enumerate(layouts):
        middle = (layout.points.min(0) + layout.points.max(0)) / 2
        scale, offset = _EXTENT / (abs(layout.points - middle).max() or 1), [number * _BETWEEN_LAYOUTS, 0]
        points = ((layout.points - middle) * scale + offset).astype(np.float32)
        table = table.append_column(f"__{layout.kind}_x", [points[:, 0]])
        table = table.append_column(f"__{layout.kind}_y", [points[:, 1]])
        for rank, cluster in enumerate(layout.clusters):
            x, y = points[cluster.members[0]].tolist()
            labels.append({"x": x, "y": y, "content": cluster.label(), "level": 0, "priority": -rank})
    try:
        shutil.copytree(viewer_files(), folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    except OSError as error:
        raise UserError(
            f"{folder} cannot be written: {str(error)[:200]}\nChoose another place, or make room."
        ) from None
    with replacing(folder / "data" / "dataset.parquet") as file:
        parquet.write_table(table, file, compression="zstd")
    props = {
        "data": {"id": "id", "text": "text"},
        "embeddingViewLabels": labels,
        "initialState": _initial_state(layouts, table.column_names),
    }
    metadata = {"props": props, "isStatic": True, "database": {"type": "wasm", "load": True}}
    with replacing(folder / "data" / "metadata.json") as file:
        file.write(json.dumps(metadata).encode())


def _initial_state(layouts: Sequence[Layout], columns: list[str]) -> dict[str, Any]:
    compared = "loss_change" in columns
    shared: dict[str, Any] = {name: _histogram(name) for name in ("loss", "loss_change") if name in columns}
    shared |= {name: _counts(name) for name in ("outcome", "source", "split") if name in columns}
    shared["counted_tokens"] = _histogram("counted_tokens")
    charts: dict[str, Any] = {}
    states, tabs = {}, {}
    for number, layout in enumerate(layouts):
        kind, cluster = layout.kind, f"{layout.kind}_cluster"
        axes = {"x": f"__{kind}_x", "y": f"__{kind}_y"}
        own = {
            "map": {
                "type": "embedding",
                "title": "Map",
                "mode": "points",
                "data": axes | {"text": "text", "category": "loss_change" if compared else "loss_percentile"},
            },
            "table": {
                "type": "instances",
                "title": "Samples",
                "columns": ["id", "loss", *["loss_change"] * compared, "text", cluster, "source", "split"],
                "sort": [{"column": "loss", "direction": "descending"}],
            },
            "clusters": _counts(cluster)
            | {
                "title": "clusters, by loss",
                "limit": 8,
                "order": [c.label() for c in layout.clusters],
                "categoryWidth": 220,
            },
            **shared,
        }
        charts |= {f"{kind}-{name}": chart for name, chart in own.items()}
        states[f"{kind}-map"] = {"viewport": {"x": number * _BETWEEN_LAYOUTS, "y": 0, "scale": 0.55 / _EXTENT}}
        tabs[kind] = {"type": "list", "name": f"{kind.capitalize()} layout", "chartIds": [f"{kind}-{n}" for n in own]}
    return {
        "version": VIEWER_VERSION,
        "charts": charts,
        "chartStates": states,
        "layouts": tabs,
        "layoutOrder": list(tabs),
        "currentLayout": layouts[0].kind,
    }


def _counts(column: str) -> dict[str, Any]:
    return {"type": "count-plot", "title": column, "data": {"field": column}}


def _histogram(column: str) -> dict[str, Any]:
    """All samples in grey, behind those that are selected."""
    bars = {"mark": "bar", "encoding": {"x": {"field": column}, "y": {"aggregate": "count"}}}
    layers = [bars | {"style": {"fillColor": "$markColorFade"}}, bars | {"filter": "$filter"}]
    return {"title": column, "layers": layers, "selection": {"brush": {"encoding": "x"}}}
