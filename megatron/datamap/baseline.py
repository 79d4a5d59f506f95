"""An earlier model's losses. The map's folder keeps them, so that a comparison lasts until it is ended."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet
from pydantic import BaseModel

from megatron.files import atomic_file
from megatron.jobs.scoring.folder import ScoreFolder, same_tokens
from megatron.messages import UserError, notice

_KEPT = Path("layouts", "baseline.parquet")
_COMPARED = ["id", "token_count", "counted_tokens"]
_VERSION = 2
_PRECISION_FLAGS = {"float32": "fp32", "float16": "fp16"}
_PAIR_SCALE = ("reference", "beta")  # the options that a pair's loss is measured by


class _Origin(BaseModel):
    version: int = _VERSION
    model: str
    fingerprints: dict[str, str]
    options: dict[str, Any] = {}
    """Those of the scores that the losses are, or would be, from. Version 1 has none."""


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
        manifest = scores.manifest
        if manifest.fingerprints["input"] != self.origin.fingerprints["input"]:
            return "inputs"
        if not same_tokens(manifest.fingerprints, self.origin.fingerprints):
            return "tokens"
        if not self.table.select(_COMPARED).equals(scores.read(_COMPARED)):
            return "tokens"
        # 16 bits alone can move every loss by a nat. Of one model, that is what a comparison is meant to show.
        precision = self.origin.options.get("precision", manifest.options["precision"])
        if precision != manifest.options["precision"] and self.origin.model != manifest.model:
            return "precisions"
        if not manifest.has_pairs:
            return None
        if not self.origin.options:  # only the checkpoints of one run are known to share a reference
            return None if _run_of(self.origin.model) == _run_of(manifest.model) else "references"
        if manifest.options["max_length"] != self.origin.options["max_length"]:  # a rejected side has no count
            return "tokens"
        same = all(manifest.options[key] == self.origin.options.get(key) for key in _PAIR_SCALE)
        return None if same else "references"


def open_baseline(path: Path, scores: ScoreFolder) -> Baseline:
    earlier = ScoreFolder(path)
    manifest = earlier.manifest
    origin = _Origin(model=manifest.model, fingerprints=manifest.fingerprints, options=manifest.options)
    baseline = Baseline(origin, earlier.read([*_COMPARED, "loss"]))
    mismatch = baseline.mismatch(scores)
    if mismatch == "inputs":
        raise UserError(f"{path} and {scores.path} score different inputs. Score one input with both models.")
    if mismatch == "tokens":
        raise UserError(
            f"{path} and {scores.path} count different tokens, so their losses cannot be compared.\n"
            "Score both with the same tokenizer, --max-length and flags for the input."
        )
    if mismatch == "precisions":
        precision = scores.manifest.options["precision"]
        flag = _PRECISION_FLAGS.get(precision, precision)
        raise UserError(
            f"{path} was scored in {manifest.options['precision']} and {scores.path} in {precision}, so rounding "
            "would pass for learning or forgetting.\n"
            f"Score {manifest.model} again into a new folder, with --precision {flag}."
        )
    if {manifest.options.get("reward_model"), scores.manifest.options.get("reward_model")} == {True, False}:
        raise UserError(
            f"Of {path} and {scores.path}, one is from a reward model and one from a language model, so their margins "
            "have no common scale. Give --baseline the scores of a model of the same kind."
        )
    return _on_the_same_scale(baseline, earlier, scores) if mismatch else baseline


def _on_the_same_scale(baseline: Baseline, earlier: ScoreFolder, scores: ScoreFolder) -> Baseline:
    """With the losses that the earlier model's pairs would have under the reference and the beta of `scores`.

    A margin is beta * (the model's raw margin - the reference's), so the reference cancels between two models.
    """
    now = _raw_margins(scores)
    before = _raw_margins(earlier)
    if now is None or before is None:
        old = scores if now is None else earlier
        raise UserError(
            f"{earlier.path} and {scores.path} have different references, and {old.path} is of format "
            f"{old.manifest.version}, from which a reference cannot be taken out.\n"
            f"Score {old.manifest.model} again into a new folder."
        )
    options = scores.manifest.options
    margins = scores.read(["margin"])["margin"].to_numpy() - options["beta"] * (now - before)
    losses = np.where(np.isnan(baseline.loss), np.nan, np.logaddexp(0, -margins)).astype(np.float32)
    rescaled = baseline.origin.options | {key: options[key] for key in _PAIR_SCALE}
    origin = baseline.origin.model_copy(update={"options": rescaled})
    return Baseline(origin, baseline.table.select(_COMPARED).append_column("loss", [losses]))


def _raw_margins(scores: ScoreFolder) -> np.ndarray | None:
    if "raw_margin" in scores.manifest.own_columns:
        return scores.read(["raw_margin"])["raw_margin"].to_numpy()
    if scores.manifest.options["reference"] is None:
        return scores.read(["margin"])["margin"].to_numpy() / scores.manifest.options["beta"]
    return None


def _run_of(model: str) -> str:
    return re.sub(r"/global_step\d+$", "", model)


def keep_baseline(baseline: Baseline | None, folder: Path) -> None:
    if baseline is None:
        (folder / _KEPT).unlink(missing_ok=True)
        return
    with atomic_file(folder / _KEPT) as file:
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
        reason = f"{scores.path} has different {mismatch}."
        if mismatch == "references":
            reason = f"{scores.path} may have another reference. To go on with it, give --baseline again."
        notice(f"the comparison with {baseline.origin.model} ends, because {reason}")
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
