"""The log-probability of continuations, given their contexts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from megatron.infer.generation import validate_logits, validate_token_ids
from megatron.messages import UserError
from megatron.model import LanguageModel

_LOGIT_ROWS = 1024


@torch.no_grad()
def score_continuations(
    model: LanguageModel,
    pairs: Sequence[tuple[list[int], list[int]]],
    batch_size: int,
    on_scored: Callable[[int], object] = lambda count: None,
) -> list[tuple[float, bool]]:
    """For each (context, continuation): the log-probability, and whether greedy decoding would give it.

    A context that does not fit loses its start. The softmax takes in the padding rows, as it does in training.
    """
    limit, device = model.config.max_position_embeddings, next(model.parameters()).device
    validate_token_ids(model, (text for pair in pairs for text in pair))
    # The choices of a question share one forward pass where they differ in their last token only.
    sharing: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, (context, continuation) in enumerate(pairs):
        validate_continuation(continuation, limit)
        if continuation:
            sharing[tuple((context + continuation)[-limit - 1 : -1])].append(number)
    results = [(0.0, True)] * len(pairs)
    # Longest first, so that there is little padding, and a lack of memory shows at once.
    for batch in _batches(sorted(sharing, key=len, reverse=True), batch_size, model.config.longrope_threshold):
        tokens = torch.tensor([[*row, *[0] * (len(batch[0]) - len(row))] for row in batch], device=device)
        for row, hidden in zip(batch, model.hidden_states(tokens), strict=True):
            for number in sharing[row]:
                targets = torch.tensor(pairs[number][1], device=device)
                results[number] = _score(model, hidden[len(row) - len(targets) : len(row)], targets)
            on_scored(len(sharing[row]))
    return results


def validate_continuation(continuation: Sequence[int], limit: int) -> None:
    if len(continuation) > limit:
        raise UserError(f"an answer of {len(continuation)} tokens does not fit the model's context of {limit}.")


def _batches(rows: list[tuple[int, ...]], size: int, switch: int | None) -> Iterator[list[tuple[int, ...]]]:
    """Padding must not carry a row beyond `switch`, where its positions would turn otherwise."""
    for _, group in groupby(rows, lambda row: len(row) > (switch or 0)):
        alike = list(group)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _score(model: LanguageModel, hidden: Tensor, targets: Tensor) -> tuple[float, bool]:
    total, greedy = 0.0, True
    for states, wanted in zip(hidden.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True):
        logits = model.logits(states[None])[0].float()
        validate_logits(logits)
        total += logits.log_softmax(-1).gather(-1, wanted[:, None]).double().sum().item()
        greedy = greedy and torch.equal(logits.argmax(-1), wanted)
    return total, greedy
