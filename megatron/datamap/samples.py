"""What a map shows of each sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron.datamap.baseline import Baseline
from megatron.jobs.scoring.folder import EMBEDDING, ScoreFolder
from megatron.messages import UserError, notice

# The text that the page shows is all in the browser's memory, so each sample gets a share of this much.
_CHARACTERS, _FEWEST_CHARACTERS, _MOST_CHARACTERS = 60_000_000, 200, 20_000
_FEWEST_SAMPLES = 5
# In nats. 0.01 is 1% of perplexity. Rounding alone moves a loss further than that in 16 bits.
_LEAST_CHANGE = 0.01
_LEAST_CHANGE_IN_16_BITS = 0.05


@dataclass(frozen=True)
class Samples:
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


def read_samples(scores: ScoreFolder, baseline: Baseline | None = None) -> Samples:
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
    return Samples(scores, table.filter(shown), shown, baseline)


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
