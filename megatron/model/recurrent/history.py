"""How a recurrent branch sees earlier tokens: never beyond a document's start, and in generation through the cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.compute import ComputeConfig
from megatron.kernels.recurrence.rule import Tensors
from megatron.kernels.recurrence.spans import continue_from, recur
from megatron.model.branch import SequenceContext


def depths_of(context: SequenceContext) -> Tensor | None:
    """[batch, seq, 1]: how many tokens precede each in its document. None where each row is one document."""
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
    # [batch, seq, channels] -> [batch, count + seq, channels]
    joined = F.pad(inputs, (0, 0, count, 0)) if earlier is None else torch.cat([earlier, inputs], 1)
    context.cache.states[key] = joined[:, inputs.shape[1] :].clone()
    return joined


def previous_tokens(hidden: Tensor, context: SequenceContext, key: tuple[int, str]) -> Tensor:
    """RWKV's token shift: each token's predecessor, or zeros for the first of a document."""
    joined = F.pad(hidden, (0, 0, 1, 0)) if context.cache is None else after_cached(hidden, 1, context, key)
    depths = depths_of(context)
    if depths is None:
        return joined[:, :-1]
    return joined[:, :-1] * (depths > 0)


class Recurrence:
    """Runs one of `kernels.recurrence.spans.RULES` for a layer: in chunks, or as its token-by-token reference."""

    def __init__(self, rule: str, compute: ComputeConfig, layer: int) -> None:
        self.reference_rule = f"plain {rule}"
        self.rule = self.reference_rule
        if compute.chunked_recurrence:
            self.rule = rule
        self.cache_key = (layer, "state")
        self.span = compute.recurrence_span_tokens

    def __call__(self, sequences: Tensors, weights: Tensors, context: SequenceContext) -> Tensor:
        if context.cache is None:
            return recur(self.rule, sequences, weights, self.span)
        states = context.cache.states
        rule = self.rule
        if sequences[0].shape[1] == 1 or torch.is_grad_enabled():
            rule = self.reference_rule
        outputs, state = continue_from(states.get(self.cache_key), rule, sequences, weights, self.span)
        states[self.cache_key] = state
        return outputs
