"""The interface between the data and the training loop: micro-batches, and the sources that yield them.

The loop, its checkpoints and validation know the data only as a `RunData`. `loader.py` implements its two protocols for
`.bin/.idx` datasets.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """One micro-batch. Tensors are [rows, seq_length] unless said otherwise.

    A sample is one row. Under a preference objective it is two, and all first rows come before all second rows.
    """

    tokens: Tensor
    """int64 input ids."""
    labels: Tensor
    """int64, already shifted. Always a valid id, also where the weight is 0."""
    loss_weights: Tensor
    """float32, 0 or 1."""
    positions: Tensor | None
    """int64, restarting in each segment. None without document masking."""
    segment_ids: Tensor | None
    """int32, ascending from 0 along a row. None without document masking."""
    sample_ids: Tensor
    """int64 [samples]: each sample's position in its split's stream."""
    source_ids: Tensor
    """int64 [samples]: the source in the blend that each sample comes from."""

    # Only preference objectives have the fields below.
    lengths: Tensor | None = None
    """int64 [rows]: the number of tokens before the padding, and at least 1."""
    rewards: Tensor | None = None
    """float32 [samples]."""
    reference_log_probs: Tensor | None = None
    """float64 [rows]: the reference model's log-probabilities, summed over the tokens that count."""

    def to(self, device: torch.device | str, non_blocking: bool = True) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def cut(self, length: int) -> "Batch":
        """Truncate every row to its first `length` tokens."""
        return self._map(lambda tensor: tensor[:, :length].contiguous() if tensor.dim() == 2 else tensor)

    def half(self, number: int) -> "Batch":
        """Return each sample's first row (`number` 0) or its second (1)."""
        num_samples = len(self.sample_ids)
        return self._map(lambda tensor: tensor if len(tensor) == num_samples else tensor.chunk(2)[number])

    def without_padding(self, multiple: int) -> "Batch":
        """Pack the rows end to end, as the segments of one row: [rows, seq_length] -> [1, tokens].

        That row is padded to a multiple of `multiple`. `lengths` still describes the original rows.
        """
        assert self.lengths is not None and self.segment_ids is None
        num_rows, seq_length = self.tokens.shape
        is_real = torch.arange(seq_length, device=self.tokens.device) < self.lengths[:, None]
        rows, positions = is_real.nonzero().unbind(1)  # each [real tokens]
        padding = (0, -len(rows) % multiple)
        return replace(
            self,
            tokens=F.pad(self.tokens[is_real], padding)[None],
            labels=F.pad(self.labels[is_real], padding)[None],
            loss_weights=F.pad(self.loss_weights[is_real], padding)[None],
            positions=F.pad(positions, padding)[None],
            segment_ids=F.pad(rows.int(), padding, value=num_rows)[None],  # the padding is one more segment
        )

    def row_ends(self) -> Tensor:
        """Return [rows]: the index of each row's last token in the flattened batch, packed or not."""
        assert self.lengths is not None
        if self.segment_ids is not None:
            return self.lengths.cumsum(0) - 1
        num_rows, seq_length = self.tokens.shape
        return torch.arange(num_rows, device=self.tokens.device) * seq_length + self.lengths - 1

    def row_sums(self, values: Tensor) -> Tensor:
        """Sum a per-token value over each row, into float64 [rows]. The values must be 0 in the padding."""
        totals = values.flatten().cumsum(0, dtype=torch.float64)[self.row_ends()]
        return totals.diff(prepend=totals.new_zeros(1))

    def _map(self, transform: Callable[[Tensor], Tensor]) -> "Batch":
        changed: dict[str, Any] = {}
        for field in fields(self):
            tensor = getattr(self, field.name)
            if tensor is not None:
                changed[field.name] = transform(tensor)
        return replace(self, **changed)


@dataclass(frozen=True)
class StepData:
    """One rank's share of one optimizer step."""

    batches: list[Batch]
    """The micro-batches, one for each gradient accumulation step."""
    counts: dict[str, float]
    """Totals for the log: `tokens` (all positions), `padded`, `masked` (real, but not in the loss), `cut` (lost to
    truncation) and `documents` (that begin here)."""


class BatchSource(Protocol):
    """One rank's training data: an endless iterator over steps, with a position that can be resumed.

    The ranks of one data-parallel replica must yield the same batches.
    """

    @property
    def seq_length(self) -> int: ...

    def __iter__(self) -> Iterator[StepData]: ...

    def __next__(self) -> StepData:
        """Return the next step's micro-batches. A `UserError` on any rank makes the run save and stop.

        All ranks call this together, once for each step, and only after the previous update. So a source may sample
        from the live weights, and may serve one batch of samples for several steps.
        """

    def position_after(self, samples_consumed: int) -> dict[str, Any]:
        """Return the JSON that a checkpoint stores, from which a new source resumes after that many samples.

        The loop passes its own count, because a run that is told to stop drops the step that it has just fetched.
        The result must have the key `samples_consumed`, and may add keys that `DataPosition` does not use.
        """

    def reread(self, end: int, num_steps: int) -> list[list[Batch]]:
        """Return the micro-batches of the `num_steps` steps that end at sample `end`, without moving the position.

        The divergence check uses them to confirm a suspicion. A source that cannot repeat itself returns [].
        """


class EvalSource(Protocol):
    """One rank's share of a validation or test set."""

    seq_length: int
    num_steps: int
    """The number of global batches in one evaluation."""
    is_fixed: bool
    """Whether every evaluation reads the same samples."""
    source_names: Sequence[str]
    """Indexed by `Batch.source_ids`, like `sample_weights`."""
    sample_weights: Sequence[float]
    """The weight of one sample of each source in the overall metrics."""

    def read(self, window: int) -> Iterator[StepData]:
        """Yield the steps of one evaluation. Unless `is_fixed`, each `window` has other samples."""


@dataclass(frozen=True)
class RunData:
    """Everything that the training loop knows about its data."""

    train: BatchSource
    valid: EvalSource | None
    test: EvalSource | None
    train_iters: int
    """The run's last step. Under `train_epochs` it depends on the size of the data."""
    validation_fingerprint: str | None
    """Identifies the validation samples, if they are fixed. Losses compare only under one fingerprint."""
