"""Log-likelihoods of given tokens: token ids in, log-probabilities out.

- `score_continuations` gives the log-probability of each answer after its context, for evaluation.
- `token_log_probs` gives that of every token, for DPO's precomputed reference.
- `Scorer` gives each sequence's loss and embedding, for `deepy score`.

All run the model on a batch that is padded on the right. Causal attention hides such padding from every real token, so
no mask is needed. `batches_by_length` keeps the padding small.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from megatron.data.indexed import IGNORED_LABEL
from megatron.infer.generation import validate_logits, validate_token_ids
from megatron.messages import UserError
from megatron.model import LanguageModel
from megatron.model.head import reward_positions

Pooling = Literal["last", "mean"]

# Padded tokens in a batch. A CPU is at full speed early, and slows down once activations leave its cache.
BATCH_TOKENS = {"cuda": 32768, "cpu": 1024}
_MAX_PADDING_FRACTION = 0.1
_LOGITS_CHUNK_TOKENS = 1024


class LabelledTokens(Protocol):
    @property
    def tokens(self) -> np.ndarray: ...

    @property
    def labels(self) -> np.ndarray | None:
        """Unshifted: each token's id, or `IGNORED_LABEL` where it does not count. None if every token counts."""


@dataclass(frozen=True)
class Scores:
    """One entry for each sequence."""

    counted: np.ndarray
    """The number of tokens that count in the loss."""
    losses: np.ndarray
    """The mean cross-entropy of those tokens, and NaN where there are none."""
    embeddings: np.ndarray
    """[sequences, hidden]. Zeros for a sequence without tokens."""
    sums: np.ndarray
    """The sum of the counted tokens' log-probabilities, or a reward model's score."""


@torch.no_grad()
def score_continuations(
    model: LanguageModel,
    pairs: Sequence[tuple[list[int], list[int]]],
    batch_size: int,
    on_scored: Callable[[int], object] = lambda count: None,
) -> list[tuple[float, bool]]:
    """Return for each (context, continuation) its log-probability, and whether greedy decoding would give it.

    A context that does not fit loses its start. The softmax includes the vocabulary's padding rows, as in training.
    """
    context_length = model.config.max_position_embeddings
    validate_token_ids(model, (tokens for pair in pairs for tokens in pair))
    # The choices of a question share one forward pass where they differ in their last token only.
    pairs_by_input: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        validate_continuation(continuation, context_length)
        if continuation:
            model_input = (context + continuation)[-context_length - 1 : -1]
            pairs_by_input[tuple(model_input)].append(index)

    inputs = list(pairs_by_input)
    lengths = np.array([len(tokens) for tokens in inputs], np.int64)
    results = [(0.0, True)] * len(pairs)
    for batch in _batches_for(model, lengths, batch_size):
        rows = [inputs[index] for index in batch]
        for row, hidden in zip(rows, model.hidden_states(_pad_right(model, rows)), strict=True):
            for index in pairs_by_input[row]:
                targets = torch.tensor(pairs[index][1], device=hidden.device)
                results[index] = _score_targets(model, hidden[len(row) - len(targets) : len(row)], targets)
            on_scored(len(pairs_by_input[row]))
    return results


def validate_continuation(continuation: Sequence[int], context_length: int) -> None:
    if len(continuation) > context_length:
        raise UserError(
            f"an answer of {len(continuation)} tokens does not fit the model's context of {context_length}."
        )


@torch.inference_mode()
def token_log_probs(model: LanguageModel, documents: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return each document's log-probabilities, from one batch. Entry t is token t + 1's, up to the model's context."""
    rows = [tokens[: model.config.max_position_embeddings + 1] for tokens in documents]
    ids = _pad_right(model, rows, min_width=2)  # the model needs one input and one label
    log_probs = model.log_probs(model.hidden_states(ids[:, :-1]), ids[:, 1:])
    validate_logits(log_probs)
    return [values[: max(len(row) - 1, 0)] for values, row in zip(log_probs.cpu().numpy(), rows, strict=True)]


@dataclass(frozen=True)
class Scorer:
    """Computes a loss and an embedding for each of any number of sequences."""

    model: LanguageModel
    pooling: Pooling = "last"
    batch_size: int | None = None
    """None fills each batch up to `BATCH_TOKENS`."""
    masked_input_id: int | None = None
    """Positions with this input token do not count: the end-of-document id under `eod_mask_loss`."""

    @torch.inference_mode()
    def score(
        self, samples: Sequence[LabelledTokens], on_batch: Callable[[int], None] = lambda num_tokens: None
    ) -> Scores:
        lengths = np.array([len(sample.tokens) for sample in samples], np.int64)
        counted = np.zeros(len(samples), np.int32)
        loss_sums = np.zeros(len(samples))
        embeddings = np.zeros((len(samples), self.model.config.hidden_size), np.float32)
        for batch in _batches_for(self.model, lengths, self.batch_size):
            results = self._score_batch([samples[index] for index in batch])
            counted[batch], loss_sums[batch], embeddings[batch] = (result.cpu().numpy() for result in results)
            on_batch(int(lengths[batch].sum()))
        losses = np.where(counted > 0, loss_sums / counted.clip(1), np.nan).astype(np.float32)
        return Scores(counted, losses, embeddings, -loss_sums)

    def _score_batch(self, samples: Sequence[LabelledTokens]) -> tuple[Tensor, Tensor, Tensor]:
        """Return each sample's number of counted tokens, summed loss and embedding."""
        tokens = _pad_right(self.model, [sample.tokens for sample in samples])  # [batch, seq]
        lengths = torch.tensor([len(sample.tokens) for sample in samples], device=tokens.device)
        labels = [sample.tokens if sample.labels is None else sample.labels for sample in samples]
        targets = _pad_right(self.model, [row[1:] for row in labels], IGNORED_LABEL, min_width=tokens.shape[1])
        if self.masked_input_id is not None:
            targets.masked_fill_(tokens == self.masked_input_id, IGNORED_LABEL)
        is_counted = targets != IGNORED_LABEL

        hidden = self.model.hidden_states(tokens)
        losses = torch.zeros(targets.shape, dtype=torch.float64, device=targets.device)
        if self.model.config.reward_head:
            # The negated score stands in for the loss, so that `Scores.sums` is the score.
            ends = torch.arange(len(lengths), device=lengths.device) * tokens.shape[1] + lengths - 1
            scored = hidden.flatten(0, 1)[reward_positions(self.model.config, tokens, ends, lengths)]
            losses[:, 0] = -self.model.logits(scored)[:, 0]
        elif is_counted.any():
            # The head is the largest matmul of a small model, so it skips prompts and padding.
            counted_targets = targets[is_counted]
            weights = torch.ones_like(counted_targets).float()
            _, token_losses = self.model.loss(hidden[is_counted], counted_targets, weights)
            losses[is_counted] = token_losses.double()
        return is_counted.sum(1), losses.sum(1), self._pool(hidden, lengths)

    def _pool(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        """[batch, seq, hidden] -> [batch, hidden], in fp32."""
        if self.pooling == "last":
            return hidden[torch.arange(len(lengths), device=lengths.device), lengths - 1].float()
        is_padding = torch.arange(hidden.shape[1], device=hidden.device) >= lengths.unsqueeze(1)
        return hidden.float().masked_fill(is_padding.unsqueeze(2), 0).sum(1) / lengths.unsqueeze(1)


def batches_by_length(
    lengths: np.ndarray, batch_tokens: int, batch_size: int | None, longrope_threshold: int | None = None
) -> Iterator[list[int]]:
    """Yield the indices of the sequences that have tokens, in batches of similar length.

    A batch has `batch_size` sequences, or if that is None, at most `batch_tokens` tokens with padding. The longest come
    first, so that a lack of memory shows at once. No sequence is padded beyond `longrope_threshold`, which would change
    its RoPE frequencies.
    """
    longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    batch: list[int] = []
    for index in longest_first.tolist():
        if batch:
            width = lengths[batch[0]]
            if batch_size is not None:
                is_full = len(batch) == batch_size
            else:
                # Once a batch is half full, it rather ends than take a sequence that needs much padding.
                is_short = lengths[index] < (1 - _MAX_PADDING_FRACTION) * width
                is_half_full = len(batch) * width > batch_tokens / 2
                is_full = (is_short and is_half_full) or (len(batch) + 1) * width > batch_tokens
            if is_full or lengths[index] <= (longrope_threshold or 0) < width:
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch


def _batches_for(model: LanguageModel, lengths: np.ndarray, batch_size: int | None) -> Iterator[list[int]]:
    batch_tokens = BATCH_TOKENS.get(next(model.parameters()).device.type, BATCH_TOKENS["cpu"])
    return batches_by_length(lengths, batch_tokens, batch_size, model.config.longrope_threshold)


def _pad_right(
    model: LanguageModel, rows: Sequence[Sequence[int] | np.ndarray], fill: int = 0, min_width: int = 0
) -> Tensor:
    """Stack the rows into [rows, width] on the model's device."""
    padded = np.full((len(rows), max(min_width, *map(len, rows))), fill, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded).to(next(model.parameters()).device)


def _score_targets(model: LanguageModel, hidden: Tensor, targets: Tensor) -> tuple[float, bool]:
    """Return the log-probability of `targets` after `hidden`, [tokens, hidden], and whether each is the argmax."""
    total = 0.0
    is_greedy = True
    chunks = zip(hidden.split(_LOGITS_CHUNK_TOKENS), targets.split(_LOGITS_CHUNK_TOKENS), strict=True)
    for hidden_chunk, target_chunk in chunks:
        logits = model.logits(hidden_chunk[None])[0].float()  # [tokens, vocab]
        validate_logits(logits)
        total += logits.log_softmax(-1).gather(-1, target_chunk[:, None]).double().sum().item()
        is_greedy = is_greedy and torch.equal(logits.argmax(-1), target_chunk)
    return total, is_greedy
