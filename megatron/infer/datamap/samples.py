"""What a map shows of each sample."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron.infer.scoring.folder import EMBEDDING, ScoreFolder
from megatron.messages import UserError, notice

# All text goes into the browser's memory and its search index, so each sample gets a share of this much.
_CHARACTERS, _FEWEST_CHARACTERS, _MOST_CHARACTERS = 60_000_000, 200, 20_000
_FEWEST_SAMPLES = 5


@dataclass(frozen=True)
class Samples:
    """Those that have a loss. `table` has id, source, split, text, token_count, counted_tokens, cut_tokens and loss."""

    scores: ScoreFolder
    table: pa.Table
    shown: np.ndarray
    """For each row of the scores, whether it is among them."""
    baseline: ScoreFolder | None = None
    baseline_loss: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.table)

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()

    @property
    def change(self) -> np.ndarray | None:
        return None if self.baseline_loss is None else self.column("loss") - self.baseline_loss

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
        for table, shown in self._with_masks(["text"]):
            yield pc.utf8_slice_codeunits(table["text"].filter(shown), 0, characters).to_pylist()

    def _with_masks(self, columns: list[str]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        masks = np.split(self.shown, np.cumsum(self.scores.manifest.part_samples)[:-1])
        return zip(self.scores.tables(columns), masks, strict=True)


def read_samples(scores: ScoreFolder, baseline: ScoreFolder | None = None) -> Samples:
    share = min(max(_CHARACTERS // max(scores.samples, 1), _FEWEST_CHARACTERS), _MOST_CHARACTERS)
    columns = ["id", "source", "split", "text", "token_count", "counted_tokens", "cut_tokens", "loss"]
    table = pa.concat_tables(_shorten(part, share) for part in scores.tables(columns))
    shown = np.isfinite(table["loss"].to_numpy())
    earlier = None
    if baseline is not None:
        earlier = _comparable_losses(scores, baseline, table)
        shown &= np.isfinite(earlier)
    if shown.sum() < _FEWEST_SAMPLES:
        raise UserError(
            f"{scores.path} has {shown.sum()} samples with a loss, and a map needs {_FEWEST_SAMPLES}.\n"
            "To divide a text file into samples, score it with --text-split line or --text-split blank-line."
        )
    if not shown.all():
        notice(f"{np.count_nonzero(~shown):,} samples have no finite loss, and are not on the map.")
    return Samples(scores, table.filter(shown), shown, baseline, None if earlier is None else earlier[shown])


def _shorten(table: pa.Table, characters: int) -> pa.Table:
    text = table["text"].cast(pa.large_string())
    start = pc.utf8_slice_codeunits(text, 0, characters)
    marked = pc.binary_join_element_wise(start, pa.scalar("…", pa.large_string()), pa.scalar("", pa.large_string()))
    short = pc.if_else(pc.greater(pc.utf8_length(text), characters), marked, start)
    return table.set_column(table.column_names.index("text"), "text", short)


def _comparable_losses(scores: ScoreFolder, baseline: ScoreFolder, table: pa.Table) -> np.ndarray:
    ours, theirs = scores.manifest.fingerprints, baseline.manifest.fingerprints
    if ours["input"] != theirs["input"]:
        raise UserError(f"{baseline.path} and {scores.path} score different inputs. Score one input with both models.")
    columns = ["id", "token_count", "counted_tokens"]
    earlier = baseline.read([*columns, "loss"])
    if ours["tokens"] != theirs["tokens"] or not earlier.select(columns).equals(table.select(columns)):
        raise UserError(
            f"{baseline.path} and {scores.path} count different tokens, so their losses cannot be compared.\n"
            "Score both with the same tokenizer, --max-length and flags for the input."
        )
    return earlier["loss"].to_numpy()
