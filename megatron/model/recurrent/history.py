"""How a recurrent branch sees earlier tokens: never beyond a document's start, and in generation through the cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.compute import ComputeConfig
from megatron.kernels.recurrence.rule import Tensors
from megatron.kernels.recurrence.spans import continue_from, recur
from megatron.model.branch import SequenceContext


def depths_of(context: SequenceContext) -> Tensor | None:
    """[batch, tokens, 1]: the earlier tokens in each token's document. None where each row is one document."""
    assert context.starts is not None
    if not context.restarts:
        return None
    seen = context.cache.length if context.cache else 0
    index = torch.arange(seen, seen + context.starts.shape[1], device=context.starts.device)
    return (index - context.starts).unsqueeze(2)


def after_cached(inputs: Tensor, count: int, context: SequenceContext, key: tuple[int, str]) -> Tensor:
    """`inputs` after the `count` tokens before them, which start as zeros. The last `count` are kept for next time."""
    assert context.cache is not None
    earlier = context.cache.states.get(key)
    joined = F.pad(inputs, (0, 0, count, 0)) if earlier is None else torch.cat([earlier, inputs], 1)
    context.cache.states[key] = joined[:, inputs.shape[1] :].clone()
    return joined


def previous_tokens(hidden: Tensor, context: SequenceContext, key: tuple[int, str]) -> Tensor:
    """Each token's predecessor, or zeros for the first of a document."""
    joined = F.pad(hidden, (0, 0, 1, 0)) if context.cache is None else after_cached(hidden, 1, context, key)
    depths = depths_of(context)
    return joined[:, :-1] if depths is None else joined[:, :-1] * (depths > 0)


class Recurrence:
    """Runs one of `kernels.recurrence.spans.RULES` for a layer."""

    def __init__(self, rule: str, compute: ComputeConfig, layer: int) -> None:
        self.plain, self.key, self.span = f"plain {rule}", (layer, "state"), compute.recurrence_span_tokens
        self.rule = rule if compute.chunked_recurrence else self.plain

    def __call__(self, sequences: Tensors, weights: Tensors, context: SequenceContext) -> Tensor:
        if context.cache is None:
            return recur(self.rule, sequences, weights, self.span)
        states = context.cache.states
        rule = self.plain if sequences[0].shape[1] == 1 or torch.is_grad_enabled() else self.rule
        outputs, states[self.key] = continue_from(states.get(self.key), rule, sequences, weights, self.span)
        return outputs
