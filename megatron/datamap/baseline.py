"""An earlier model's losses. The map's folder keeps them, so that a comparison lasts until it is ended."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet
from pydantic import BaseModel

from megatron.files import replacing
from megatron.infer.scoring.folder import ScoreFolder
from megatron.messages import UserError, notice

_KEPT = Path("layouts", "baseline.parquet")
_COMPARED = ["id", "token_count", "counted_tokens"]
_VERSION = 1


class _Origin(BaseModel):
    version: int = _VERSION
    model: str
    fingerprints: dict[str, str]


@dataclass(frozen=True)
class Baseline:
    origin: _Origin
    table: pa.Table
    """Each sample's id, token_count, counted_tokens and loss."""

    @property
    def loss(self) -> np.ndarray:
        return self.table["loss"].to_numpy()

    def mismatch(self, scores: ScoreFolder) -> str | None:
        """What differs, if the losses cannot be compared."""
        ours, theirs = scores.manifest.fingerprints, self.origin.fingerprints
        if ours["input"] != theirs["input"]:
            return "inputs"
        same = ours["tokens"] == theirs["tokens"] and self.table.select(_COMPARED).equals(scores.read(_COMPARED))
        return None if same else "tokens"


def open_baseline(path: Path, scores: ScoreFolder) -> Baseline:
    earlier = ScoreFolder(path)
    origin = _Origin(model=earlier.manifest.model, fingerprints=earlier.manifest.fingerprints)
    baseline = Baseline(origin, earlier.read([*_COMPARED, "loss"]))
    if (mismatch := baseline.mismatch(scores)) == "inputs":
        raise UserError(f"{path} and {scores.path} score different inputs. Score one input with both models.")
    if mismatch:
        raise UserError(
            f"{path} and {scores.path} count different tokens, so their losses cannot be compared.\n"
            "Score both with the same tokenizer, --max-length and flags for the input."
        )
    return baseline


def keep_baseline(baseline: Baseline | None, folder: Path) -> None:
    if baseline is None:
        (folder / _KEPT).unlink(missing_ok=True)
        return
    with replacing(folder / _KEPT) as file:
        parquet.write_table(baseline.table.replace_schema_metadata({"deepy": baseline.origin.model_dump_json()}), file)


def kept_baseline(folder: Path, scores: ScoreFolder) -> Baseline | None:
    """That of the map in `folder`, if it has one that suits these scores."""
    try:
        baseline = _read(folder / _KEPT) if (folder / _KEPT).exists() else _read_from_site(folder, scores)
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        raise UserError(
            f"The comparison that {folder} keeps cannot be read. Give --baseline again, or --no-baseline."
        ) from None
    if baseline is None:
        return None
    if mismatch := baseline.mismatch(scores):
        notice(f"the comparison with {baseline.origin.model} ends, because {scores.path} has different {mismatch}.")
        return None
    notice(f"the map is still compared with {baseline.origin.model}. To end that, add --no-baseline.")
    return baseline


def _read(path: Path) -> Baseline:
    table = parquet.ParquetFile(path).read()
    origin = _Origin.model_validate_json(table.schema.metadata[b"deepy"])
    if origin.version > _VERSION:
        raise UserError(f"{path} has format {origin.version}, and this Deepy reads {_VERSION}. Upgrade.")
    return Baseline(origin, table.select([*_COMPARED, "loss"]))


def _read_from_site(folder: Path, scores: ScoreFolder) -> Baseline | None:
    """The first maps have the losses only in their page's table, and what those belong to in a layout's key."""
    site, layouts = folder / "site" / "data" / "dataset.parquet", sorted(folder.glob("layouts/*.npz"))
    if not (site.exists() and layouts and "baseline_loss" in parquet.read_schema(site).names):
        return None
    with np.load(layouts[0], allow_pickle=False) as layout:
        origin = _Origin(model="the earlier baseline", fingerprints=json.loads(str(layout["key"]))[1])
    shown, table = parquet.ParquetFile(site).read([*_COMPARED, "baseline_loss"]), scores.read(_COMPARED)
    rows = pc.index_in(table["id"], shown["id"])
    if not table.filter(rows.is_valid()).equals(shown.select(_COMPARED)):
        return Baseline(origin, shown)  # `mismatch` says why
    return Baseline(origin, table.append_column("loss", shown["baseline_loss"].take(rows)))
