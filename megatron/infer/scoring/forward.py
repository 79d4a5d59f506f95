"""Runs the model over samples in batches of like length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from megatron.infer.scoring.parts import Sample
from megatron.model import LanguageModel
from megatron.model.score import scored_positions
from megatron.text.examples import IGNORED

Pooling = Literal["last", "mean"]

# Padded tokens in a batch. A CPU is at full speed early, and slows down once activations leave its cache.
BATCH_TOKENS = {"cuda": 32768, "cpu": 1024}
_TOLERATED_PADDING = 0.1


@dataclass(frozen=True)
class Scores:
    counted: np.ndarray
    losses: np.ndarray
    """The mean over counted tokens, and NaN where there are none."""
    embeddings: np.ndarray
    """Zeros for a sample without tokens."""
    sums: np.ndarray
    """Of the counted tokens' log-probabilities. A reward model's score."""


def batches_by_length(
    lengths: np.ndarray, batch_tokens: int, batch_size: int | None, switch: int | None = None
) -> Iterator[list[int]]:
    """Positions of the samples that have tokens. The longest come first, so a lack of memory shows at once.

    No sample is padded beyond the length `switch`, where its rotary positions would turn otherwise.
    """
    batch: list[int] = []
    for position in np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)].tolist():
        if batch:
            width = lengths[batch[0]]
            if batch_size is not None:
                full = len(batch) == batch_size
            else:
                wasteful = (
                    lengths[position] < (1 - _TOLERATED_PADDING) * width and len(batch) * width > batch_tokens / 2
                )
                full = wasteful or (len(batch) + 1) * width > batch_tokens
            if full or lengths[position] <= (switch or 0) < width:
                yield batch
                batch = []
        batch.append(position)
    if batch:
        yield batch


@dataclass(frozen=True)
class Scorer:
    model: LanguageModel
    pooling: Pooling = "last"
    batch_size: int | None = None
    masked_input_id: int | None = None
    """Positions with this input token do not count: the end-of-document id under `eod_mask_loss`."""

    @torch.inference_mode()
    def score(self, samples: Sequence[Sample], on_batch: Callable[[int], None] = lambda tokens: None) -> Scores:
        device = next(self.model.parameters()).device
        lengths = np.array([len(sample.tokens) for sample in samples], np.int64)
        counted, sums = np.zeros(len(samples), np.int32), np.zeros(len(samples))
        embeddings = np.zeros((len(samples), self.model.config.hidden_size), np.float32)
        batch_tokens = BATCH_TOKENS.get(device.type, BATCH_TOKENS["cpu"])
        for batch in batches_by_length(lengths, batch_tokens, self.batch_size, self.model.config.rotary_switch):
            tokens, targets = self._pad([samples[position] for position in batch])
            counted[batch] = (targets != IGNORED).sum(1)
            on_device = (torch.from_numpy(array).to(device) for array in (tokens, targets, lengths[batch]))
            sums[batch], embeddings[batch] = (result.cpu().numpy() for result in self._run(*on_device))
            on_batch(int(lengths[batch].sum()))
        means = np.where(counted > 0, sums / counted.clip(1), np.nan).astype(np.float32)
        return Scores(counted, means, embeddings, -sums)

    def _pad(self, samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
        """Padding goes on the right, where causal attention hides it from every real token without a mask."""
        tokens = np.zeros((len(samples), len(samples[0].tokens)), np.int64)
        targets = np.full_like(tokens, IGNORED)
        for row, sample in enumerate(samples):
            tokens[row, : len(sample.tokens)] = sample.tokens
            targets[row, : len(sample.tokens) - 1] = (sample.tokens if sample.labels is None else sample.labels)[1:]
        if self.masked_input_id is not None:
            targets[tokens == self.masked_input_id] = IGNORED
        return tokens, targets

    def _run(self, tokens: Tensor, targets: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.model.hidden_states(tokens)
        counts = targets != IGNORED
        losses = torch.zeros(targets.shape, dtype=torch.float64, device=targets.device)
        last = hidden[torch.arange(len(lengths), device=lengths.device), lengths - 1]
        if self.model.config.reward_head:
            ends = torch.arange(len(lengths), device=lengths.device) * tokens.shape[1] + lengths - 1
            scored = hidden.flatten(0, 1)[scored_positions(self.model.config, tokens, ends, lengths)]
            losses[:, 0] = -self.model.logits(scored)[:, 0]
        elif counts.any():  # the head, the largest product of a small model, is spared prompts and padding
            labels = targets[counts]
            losses[counts] = self.model.loss(hidden[counts], labels, torch.ones_like(labels).float())[1].double()
        if self.pooling == "last":
            return losses.sum(1), last.float()
        real = torch.arange(tokens.shape[1], device=tokens.device) < lengths.unsqueeze(1)
        return losses.sum(1), hidden.float().masked_fill(~real.unsqueeze(2), 0).sum(1) / lengths.unsqueeze(1)
