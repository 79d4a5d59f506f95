"""Makes a map's layouts, and keeps them so that a cluster's name means the same in the next command."""

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

import numpy as np

from megatron.datamap.clusters import Layout, rank_clusters
from megatron.datamap.geometry import default_cluster_count, find_clusters, project, reduce_dimensions
from megatron.datamap.samples import Samples
from megatron.datamap.sentences import DEFAULT_MODEL, embed_sentences
from megatron.files import atomic_file
from megatron.messages import UserError, tell

_RULES_VERSION = 1  # raise it when kept layouts must be made again
_POOLED = {"last": "at the last token", "mean": "averaged over the tokens"}


def _is_map_or_empty(folder: Path) -> bool:
    """A map's first file is a layout. A folder of the user's may have `layouts/` too, as a web site's has."""
    if any((folder / "layouts" / f"{kind}.npz").is_file() for kind in ("model", "sentence")):
        return True
    entries = [*folder.glob("*"), *folder.glob("layouts/*")]
    return all(entry.name.startswith(".") or entry == folder / "layouts" for entry in entries)


class MapFolder:
    def __init__(self, path: Path, samples: Samples) -> None:
        self._kept, self._samples = path / "layouts", samples
        if path.is_file() or not _is_map_or_empty(path):
            raise UserError(f"{path} holds something other than a map. Give --output a new or empty folder.")
        manifest = samples.scores.manifest
        shown = hashlib.sha256(samples.shown.tobytes()).hexdigest()
        self._key = json.dumps([_RULES_VERSION, manifest.fingerprints, manifest.options, shown])

    def layouts(self, choice: str | None, sentence_model: str | None, clusters: int | None) -> list[Layout]:
        if sentence_model and choice == "model":
            raise UserError("--sentence-model is for --layout sentence or both. Leave out one of the two flags.")
        if clusters is not None and clusters > len(self._samples):
            raise UserError(f"--clusters {clusters} is more than the {len(self._samples):,} samples. Give fewer.")
        kept = {kind: self._read(kind) for kind in ("model", "sentence")}
        if choice is None and kept["sentence"]:
            choice = "both" if kept["model"] else "sentence"
        choice = choice or ("both" if sentence_model else "model")
        pooling = self._samples.scores.manifest.options["pooling"]
        layouts = []
        if choice != "sentence":
            description = f"the scored model's last layer, {_POOLED[pooling]}"
            layouts.append(self._layout("model", description, self._samples.embeddings, kept["model"], clusters))
        if choice != "model":
            name = sentence_model or str(kept["sentence"].get("description", DEFAULT_MODEL))
            embed = cache(partial(embed_sentences, self._samples, name))
            layouts.append(self._layout("sentence", name, embed, kept["sentence"], clusters))
        return layouts

    def _layout(
        self,
        kind: str,
        description: str,
        embed: Callable[[], Iterable[np.ndarray]],
        kept: dict[str, np.ndarray],
        clusters: int | None,
    ) -> Layout:
        if str(kept.get("description")) != description:
            vectors = reduce_dimensions(embed, len(self._samples))
            tell(f"Laying out {len(vectors):,} samples by {description}")
            kept = {"points": project(vectors), "count": np.array(0)}
        count = clusters or int(kept["count"]) or default_cluster_count(len(self._samples))
        if count != kept["count"]:
            kept |= {"count": np.array(count), "numbers": find_clusters(kept["points"], count)}
            kept |= {"key": np.array(self._key), "description": np.array(description)}
            with atomic_file(self._kept / f"{kind}.npz") as file:
                np.savez(file, allow_pickle=False, **kept)
        ranked = rank_clusters(kind, self._samples, kept["points"], kept["numbers"])
        return Layout(kind, description, kept["points"], ranked)

    def _read(self, kind: str) -> dict[str, np.ndarray]:
        try:
            with np.load(self._kept / f"{kind}.npz", allow_pickle=False) as kept:
                return dict(kept) if str(kept["key"]) == self._key else {}
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return {}
