"""Loads the samples of a map from a folder of scores, with their losses under a baseline model if there is one.

The map's folder stores the baseline's losses, so later commands keep comparing until `--no-baseline` ends that.
"""

import json
import re
from collections.abc import Iterable, Iterator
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

# The page holds all the text that it shows in the browser's memory. Each sample gets an equal share, within limits.
_PAGE_CHARACTERS = 60_000_000
_MIN_SAMPLE_CHARACTERS = 200
_MAX_SAMPLE_CHARACTERS = 20_000
_MIN_SAMPLES = 5
# The smallest change of loss that counts, in nats. 0.01 is 1% of perplexity. In 16 bits, rounding alone exceeds that.
_MIN_CHANGE = 0.01
_MIN_CHANGE_IN_16_BITS = 0.05

_BASELINE_FILE = Path("layouts", "baseline.parquet")
_BASELINE_VERSION = 2
_KEY_COLUMNS = ["id", "token_count", "counted_tokens"]  # two sets of scores compare only if these are equal
_PAIR_LOSS_OPTIONS = ("reference", "beta")  # the scoring options that a pair's loss depends on
_PRECISION_FLAGS = {"float32": "fp32", "float16": "fp16"}


class _BaselineOrigin(BaseModel):
    """Where a baseline's losses come from. It is stored as JSON in the metadata of the baseline's Parquet file."""

    version: int = _BASELINE_VERSION
    model: str
    fingerprints: dict[str, str]
    options: dict[str, Any] = {}
    """The scoring options that give these losses. Version 1 has none."""


@dataclass(frozen=True)
class Baseline:
    """An earlier model's losses on the same input."""

    origin: _BaselineOrigin
    table: pa.Table
    """Each sample's id, token_count, counted_tokens and loss."""

    @property
    def loss(self) -> np.ndarray:
        return self.table["loss"].to_numpy()

    def mismatch(self, scores: ScoreFolder) -> str | None:
        """Return what keeps the losses from being compared: "inputs", "tokens", "precisions", "references" or None."""
        manifest = scores.manifest
        origin = self.origin
        if manifest.fingerprints["input"] != origin.fingerprints["input"]:
            return "inputs"
        if not same_tokens(manifest.fingerprints, origin.fingerprints):
            return "tokens"
        if not self.table.select(_KEY_COLUMNS).equals(scores.read(_KEY_COLUMNS)):
            return "tokens"
        # Scoring in 16 bits can move every loss by a nat. So precisions may differ only if the model is the same, where
        # the point of comparing is to see that effect.
        precision = origin.options.get("precision", manifest.options["precision"])
        if precision != manifest.options["precision"] and origin.model != manifest.model:
            return "precisions"
        if not manifest.has_pairs:
            return None

        if not origin.options:
            # Without options, only the checkpoints of one run are known to share a reference.
            same_reference = _run_folder(origin.model) == _run_folder(manifest.model)
        elif manifest.options["max_length"] != origin.options["max_length"]:
            return "tokens"  # the key columns cannot show this, since they count only the chosen side
        else:
            same_reference = all(manifest.options[key] == origin.options.get(key) for key in _PAIR_LOSS_OPTIONS)
        return None if same_reference else "references"


@dataclass(frozen=True)
class MapSamples:
    """The samples on a map, which are those with a finite loss. Arrays are [samples] unless said otherwise."""

    scores: ScoreFolder
    table: pa.Table
    """The columns id, source, split, token_count, counted_tokens, cut_tokens and loss, the start of each `text`, and
    whether that is `shortened`. Fine-tuning examples also have the start of each `prompt` and `response`."""
    shown: np.ndarray
    """bool [rows of the scores]: whether each row is on the map."""
    baseline: Baseline | None = None

    def __len__(self) -> int:
        return len(self.table)

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()

    @property
    def weights(self) -> np.ndarray:
        """Each sample's weight in the mean loss of a group: its counted tokens, or 1 for a pair."""
        if self.scores.manifest.has_pairs:
            return np.ones(len(self))
        return self.column("counted_tokens").astype(np.float64)

    @cached_property
    def baseline_loss(self) -> np.ndarray | None:
        if self.baseline is None:
            return None
        return self.baseline.loss[self.shown]

    @property
    def change(self) -> np.ndarray | None:
        """The loss minus the baseline's."""
        if self.baseline_loss is None:
            return None
        return self.column("loss") - self.baseline_loss

    @property
    def min_change(self) -> float:
        """The smallest change of loss that counts as one."""
        all_options = [self.scores.manifest.options]
        if self.baseline:
            all_options.append(self.baseline.origin.options)
        if all(options.get("precision", "float32") == "float32" for options in all_options):
            return _MIN_CHANGE
        return _MIN_CHANGE_IN_16_BITS

    @property
    def outcomes(self) -> np.ndarray | None:
        """Whether each sample was "learned" or "forgotten" since the baseline, or is "unchanged"."""
        change = self.change
        if change is None:
            return None
        return np.select([change <= -self.min_change, change >= self.min_change], ["learned", "forgotten"], "unchanged")

    @property
    def disagreements(self) -> np.ndarray:
        """For each pair, whether the model fails to prefer its chosen side."""
        return self.column("margin") <= 0

    def texts(self, num_characters: int) -> list[str]:
        """Return the start of each text, as far as `table` holds it."""
        return pc.utf8_slice_codeunits(self.table["text"], 0, num_characters).to_pylist()

    def full_texts(self, num_characters: int) -> Iterator[list[str]]:
        """Yield the start of each text, read from the scores a file at a time."""
        for table in self.tables(["text"]):
            yield pc.utf8_slice_codeunits(table["text"], 0, num_characters).to_pylist()

    def embeddings(self) -> Iterator[np.ndarray]:
        """Yield the scored model's embeddings a file at a time, as [samples in the file, hidden]."""
        for table, shown in self._tables_with_masks([EMBEDDING]):
            if shown.any():
                values = table[EMBEDDING].combine_chunks().flatten().to_numpy()
                yield np.nan_to_num(values.reshape(len(table), -1)[shown], posinf=0, neginf=0)

    def tables(self, columns: list[str]) -> Iterator[pa.Table]:
        """Yield these samples' rows of the scores, a file at a time."""
        return (table.filter(shown) for table, shown in self._tables_with_masks(columns))

    def _tables_with_masks(self, columns: list[str]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        masks = np.split(self.shown, np.cumsum(self.scores.manifest.part_samples)[:-1])
        return zip(self.scores.tables(columns), masks, strict=True)


def read_samples(scores: ScoreFolder, baseline: Baseline | None = None) -> MapSamples:
    """Load the samples whose loss is finite, under the baseline too. Texts are shortened to fit the page."""
    num_characters = _PAGE_CHARACTERS // max(scores.samples, 1)
    num_characters = min(max(num_characters, _MIN_SAMPLE_CHARACTERS), _MAX_SAMPLE_CHARACTERS)
    columns = ["id", "source", "split", "text", "token_count", "counted_tokens", "cut_tokens", "loss"]
    if _has_responses(scores):
        columns.append("response_start")
    if scores.manifest.has_pairs:
        columns += ["margin", "rejected_response"]
    table = pa.concat_tables(_shorten_texts(part, num_characters) for part in scores.tables(columns))

    shown = np.isfinite(table["loss"].to_numpy())
    if baseline is not None:
        shown &= np.isfinite(baseline.loss)
    if shown.sum() < _MIN_SAMPLES:
        raise UserError(
            f"{scores.path} has {shown.sum()} samples with a loss, and a map needs {_MIN_SAMPLES}.\n"
            "To divide a text file into samples, score it with --text-split line or --text-split blank-line."
        )
    if not shown.all():
        notice(f"{np.count_nonzero(~shown):,} samples have no finite loss, and are not on the map.")
    return MapSamples(scores, table.filter(shown), shown, baseline)


def open_baseline(path: Path, scores: ScoreFolder) -> Baseline:
    """Load the scores at `path` as the baseline for `scores`, or explain why their losses cannot be compared."""
    earlier = ScoreFolder(path)
    manifest = earlier.manifest
    origin = _BaselineOrigin(model=manifest.model, fingerprints=manifest.fingerprints, options=manifest.options)
    baseline = Baseline(origin, earlier.read([*_KEY_COLUMNS, "loss"]))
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
    if mismatch == "references":
        return _rescale_pair_losses(baseline, earlier, scores)
    return baseline


def save_baseline(baseline: Baseline | None, folder: Path) -> None:
    """Store a baseline in a map's folder. None removes the stored one."""
    path = folder / _BASELINE_FILE
    if baseline is None:
        path.unlink(missing_ok=True)
        return
    with atomic_file(path) as file:
        parquet.write_table(baseline.table.replace_schema_metadata({"deepy": baseline.origin.model_dump_json()}), file)


def load_saved_baseline(folder: Path, scores: ScoreFolder) -> Baseline | None:
    """Load the baseline that a map's folder stores, if it has one that can be compared with these scores."""
    try:
        if (folder / _BASELINE_FILE).exists():
            baseline: Baseline | None = _read_baseline_file(folder / _BASELINE_FILE)
        else:
            baseline = _read_baseline_from_site(folder, scores)
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        raise UserError(
            f"The comparison that {folder} keeps cannot be read. Give --baseline again, or --no-baseline."
        ) from None
    if baseline is None:
        return None
    mismatch = baseline.mismatch(scores)
    if mismatch:
        reason = f"{scores.path} has different {mismatch}."
        if mismatch == "references":
            reason = f"{scores.path} may have another reference. To go on with it, give --baseline again."
        notice(f"the comparison with {baseline.origin.model} ends, because {reason}")
        return None
    notice(f"the map is still compared with {baseline.origin.model}. To end that, add --no-baseline.")
    return baseline


def _has_responses(scores: ScoreFolder) -> bool:
    if "response_start" in scores.manifest.own_columns:
        return any(part["response_start"].null_count < len(part) for part in scores.tables(["response_start"]))
    table = scores.read(["token_count", "counted_tokens"])
    has_masked_tokens = (table["counted_tokens"].to_numpy() < table["token_count"].to_numpy() - 1).any()
    if has_masked_tokens and not scores.manifest.options.get("eod_mask_loss"):
        notice(f"{scores.path} is of format 1, which does not say where responses begin. To see that, score again.")
    return False


def _shorten_texts(table: pa.Table, num_characters: int) -> pa.Table:
    """Shorten a table's texts. A prompt and its response are shortened separately, so that both stay in view."""

    def shorten(values: Iterable[str]) -> pa.Array:
        shortened = []
        for text in values:
            if len(text) > num_characters:
                text = text[:num_characters] + "…"
            shortened.append(text)
        return pa.array(shortened, pa.large_string())

    texts = table["text"].to_pylist()
    lengths = pc.utf8_length(table["text"])
    columns = {name: table[name] for name in table.column_names if name != "response_start"}
    columns["text"] = shorten(texts)
    if "response_start" in table.column_names:
        examples = list(zip(texts, table["response_start"].fill_null(0).to_pylist(), strict=True))
        columns["prompt"] = shorten(text[:start].removesuffix("\n\n") for text, start in examples)
        columns["response"] = shorten(text[start:] for text, start in examples)
    if "rejected_response" in table.column_names:
        columns["rejected_response"] = shorten(table["rejected_response"].to_pylist())
        lengths = pc.max_element_wise(lengths, pc.utf8_length(table["rejected_response"]))
    columns["shortened"] = pc.greater(lengths, num_characters)
    return pa.table(columns)


def _rescale_pair_losses(baseline: Baseline, earlier: ScoreFolder, scores: ScoreFolder) -> Baseline:
    """Recompute the baseline's DPO losses under the reference model and the beta of `scores`.

    A margin is beta * (the model's raw margin - the reference's). So under one reference, two models' margins differ by
    beta times the difference of their raw margins, and the reference itself need not be known.
    """
    raw_now = _raw_margins(scores)
    raw_before = _raw_margins(earlier)
    if raw_now is None or raw_before is None:
        old = scores if raw_now is None else earlier
        raise UserError(
            f"{earlier.path} and {scores.path} have different references, and {old.path} is of format "
            f"{old.manifest.version}, from which a reference cannot be taken out.\n"
            f"Score {old.manifest.model} again into a new folder."
        )
    options = scores.manifest.options
    margins = scores.read(["margin"])["margin"].to_numpy() - options["beta"] * (raw_now - raw_before)
    losses = np.logaddexp(0, -margins)  # -log(sigmoid(margin))
    losses = np.where(np.isnan(baseline.loss), np.nan, losses).astype(np.float32)
    rescaled_options = baseline.origin.options | {key: options[key] for key in _PAIR_LOSS_OPTIONS}
    origin = baseline.origin.model_copy(update={"options": rescaled_options})
    return Baseline(origin, baseline.table.select(_KEY_COLUMNS).append_column("loss", [losses]))


def _raw_margins(scores: ScoreFolder) -> np.ndarray | None:
    """Return each pair's margin without beta or a reference, or None if scores of an old format do not tell."""
    if "raw_margin" in scores.manifest.own_columns:
        return scores.read(["raw_margin"])["raw_margin"].to_numpy()
    if scores.manifest.options["reference"] is None:
        return scores.read(["margin"])["margin"].to_numpy() / scores.manifest.options["beta"]
    return None


def _run_folder(model: str) -> str:
    return re.sub(r"/global_step\d+$", "", model)


def _read_baseline_file(path: Path) -> Baseline:
    table = parquet.ParquetFile(path).read()
    origin = _BaselineOrigin.model_validate_json(table.schema.metadata[b"deepy"])
    if origin.version > _BASELINE_VERSION:
        raise UserError(f"{path} has format {origin.version}, and this Deepy reads {_BASELINE_VERSION}. Upgrade.")
    return Baseline(origin, table.select([*_KEY_COLUMNS, "loss"]))


def _read_baseline_from_site(folder: Path, scores: ScoreFolder) -> Baseline | None:
    """Recover the baseline of a map in the oldest format, which has no file for it.

    The losses are in the page's table, and the fingerprints of their input are in a layout's cache key.
    """
    site_file = folder / "site" / "data" / "dataset.parquet"
    layout_files = sorted(folder.glob("layouts/*.npz"))
    if not (site_file.exists() and layout_files and "baseline_loss" in parquet.read_schema(site_file).names):
        return None
    with np.load(layout_files[0], allow_pickle=False) as layout:
        origin = _BaselineOrigin(model="the earlier baseline", fingerprints=json.loads(str(layout["key"]))[1])
    site_table = parquet.ParquetFile(site_file).read([*_KEY_COLUMNS, "baseline_loss"])
    table = scores.read(_KEY_COLUMNS)
    site_rows = pc.index_in(table["id"], site_table["id"])  # null for a sample that was not on the map
    if not table.filter(site_rows.is_valid()).equals(site_table.select(_KEY_COLUMNS)):
        return Baseline(origin, site_table)  # `mismatch` says why
    return Baseline(origin, table.append_column("loss", site_table["baseline_loss"].take(site_rows)))
