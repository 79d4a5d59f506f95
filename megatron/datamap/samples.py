"""An earlier model's losses. The map's folder keeps them, so that a comparison lasts until it is ended.

What a map shows of each sample.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet
from pydantic import BaseModel

from megatron.files import atomic_file
from megatron.jobs.scoring.folder import EMBEDDING, ScoreFolder, same_tokens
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


def save_baseline(baseline: Baseline | None, folder: Path) -> None:
    if baseline is None:
        (folder / _KEPT).unlink(missing_ok=True)
        return
    with atomic_file(folder / _KEPT) as file:
        parquet.write_table(baseline.table.replace_schema_metadata({"deepy": baseline.origin.model_dump_json()}), file)


def load_saved_baseline(folder: Path, scores: ScoreFolder) -> Baseline | None:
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


# The text that the page shows is all in the browser's memory, so each sample gets a share of this much.
_CHARACTERS, _FEWEST_CHARACTERS, _MOST_CHARACTERS = 60_000_000, 200, 20_000
_FEWEST_SAMPLES = 5
# In nats. 0.01 is 1% of perplexity. Rounding alone moves a loss further than that in 16 bits.
_LEAST_CHANGE = 0.01
_LEAST_CHANGE_IN_16_BITS = 0.05


@dataclass(frozen=True)
class MapSamples:
    """Those that have a loss.

    `table` has id, source, split, token_count, counted_tokens, cut_tokens and loss, the start of each text, and whether
    that is `shortened`. If the samples have responses, it also has the start of each prompt and response.
    """

    scores: ScoreFolder
    table: pa.Table
    shown: np.ndarray
    """For each row of the scores, whether it is among them."""
    baseline: Baseline | None = None

    def __len__(self) -> int:
        return len(self.table)

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()

    @property
    def weights(self) -> np.ndarray:
        """In the mean loss of a group. A pair's loss is not one per token."""
        return (
            np.ones(len(self)) if self.scores.manifest.has_pairs else self.column("counted_tokens").astype(np.float64)
        )

    @cached_property
    def baseline_loss(self) -> np.ndarray | None:
        return None if self.baseline is None else self.baseline.loss[self.shown]

    @property
    def change(self) -> np.ndarray | None:
        return None if self.baseline_loss is None else self.column("loss") - self.baseline_loss

    @property
    def least_change(self) -> float:
        """A smaller change of a loss counts as none."""
        options = [self.scores.manifest.options, self.baseline.origin.options if self.baseline else {}]
        if all(each.get("precision", "float32") == "float32" for each in options):
            return _LEAST_CHANGE
        return _LEAST_CHANGE_IN_16_BITS

    @property
    def outcomes(self) -> np.ndarray | None:
        if (change := self.change) is None:
            return None
        least = self.least_change
        return np.select([change <= -least, change >= least], ["learned", "forgotten"], "unchanged")

    @property
    def disagreements(self) -> np.ndarray:
        """The pairs whose chosen side the model does not prefer."""
        return self.column("margin") <= 0

    def texts(self, characters: int) -> list[str]:
        return pc.utf8_slice_codeunits(self.table["text"], 0, characters).to_pylist()

    def embeddings(self) -> Iterator[np.ndarray]:
        """A file's worth at a time."""
        for table, shown in self._with_masks([EMBEDDING]):
            if shown.any():
                values = table[EMBEDDING].combine_chunks().flatten().to_numpy()
                yield np.nan_to_num(values.reshape(len(table), -1)[shown], posinf=0, neginf=0)

    def full_texts(self, characters: int) -> Iterator[list[str]]:
        """As `texts`, but whatever a sample's share of the page."""
        for table in self.tables(["text"]):
            yield pc.utf8_slice_codeunits(table["text"], 0, characters).to_pylist()

    def tables(self, columns: list[str]) -> Iterator[pa.Table]:
        """Their rows of the scores, a file's worth at a time."""
        return (table.filter(shown) for table, shown in self._with_masks(columns))

    def _with_masks(self, columns: list[str]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        masks = np.split(self.shown, np.cumsum(self.scores.manifest.part_samples)[:-1])
        return zip(self.scores.tables(columns), masks, strict=True)


def read_samples(scores: ScoreFolder, baseline: Baseline | None = None) -> MapSamples:
    share = min(max(_CHARACTERS // max(scores.samples, 1), _FEWEST_CHARACTERS), _MOST_CHARACTERS)
    columns = ["id", "source", "split", "text", "token_count", "counted_tokens", "cut_tokens", "loss"]
    columns += ["response_start"] * _has_responses(scores)
    columns += ["margin", "rejected_response"] * scores.manifest.has_pairs
    table = pa.concat_tables(_shorten(part, share) for part in scores.tables(columns))
    shown = np.isfinite(table["loss"].to_numpy())
    if baseline is not None:
        shown &= np.isfinite(baseline.loss)
    if shown.sum() < _FEWEST_SAMPLES:
        raise UserError(
            f"{scores.path} has {shown.sum()} samples with a loss, and a map needs {_FEWEST_SAMPLES}.\n"
            "To divide a text file into samples, score it with --text-split line or --text-split blank-line."
        )
    if not shown.all():
        notice(f"{np.count_nonzero(~shown):,} samples have no finite loss, and are not on the map.")
    return MapSamples(scores, table.filter(shown), shown, baseline)


def _has_responses(scores: ScoreFolder) -> bool:
    if "response_start" in scores.manifest.own_columns:
        return any(part["response_start"].null_count < len(part) for part in scores.tables(["response_start"]))
    tokens, counted = (column.to_numpy() for column in scores.read(["token_count", "counted_tokens"]).columns)
    if (counted < tokens - 1).any() and not scores.manifest.options.get("eod_mask_loss"):
        notice(f"{scores.path} is of format 1, which does not say where responses begin. To see that, score again.")
    return False


def _shorten(table: pa.Table, characters: int) -> pa.Table:
    """A prompt and a response are cut apart, so that a long prompt does not hide its response."""
    whole = table["text"].to_pylist()
    texts = {"text": [_start(text, characters) for text in whole]}
    if "response_start" in table.column_names:
        pairs = list(zip(whole, table["response_start"].fill_null(0).to_pylist(), strict=True))
        texts["prompt"] = [_start(text[:start].removesuffix("\n\n"), characters) for text, start in pairs]
        texts["response"] = [_start(text[start:], characters) for text, start in pairs]
    if "rejected_response" in table.column_names:
        texts["rejected_response"] = [_start(text, characters) for text in table["rejected_response"].to_pylist()]
    columns = {name: table[name] for name in table.column_names if name != "response_start"}
    columns |= {name: pa.array(values, pa.large_string()) for name, values in texts.items()}
    lengths = [pc.utf8_length(table[name]) for name in ("text", "rejected_response") if name in table.column_names]
    return pa.table(columns | {"shortened": pc.greater(pc.max_element_wise(*lengths), characters)})


def _start(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[:characters] + "…"
