"""The page as it opens: a tab for each layout, with its map, table and charts."""

from collections.abc import Sequence
from typing import Any

from megatron.datamap.clusters import Layout
from megatron.datamap.viewer import VIEWER_VERSION


def initial_state(layouts: Sequence[Layout], columns: list[str]) -> dict[str, Any]:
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


def _cluster_losses(layout: Layout) -> dict[str, Any]:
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
