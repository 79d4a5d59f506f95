"""The bytes that one micro-batch takes on one GPU, beside the weights."""

import math

from megatron.config.compute import GPU_CHUNK_LOGITS, chunk_tokens
from megatron.config.cost import Blocks
from megatron.config.cost.block import block_cost
from megatron.config.cost.terms import FP32, MicroBatch, element_bytes


class Activations:
    def __init__(self, batch: MicroBatch, blocks: Blocks) -> None:
        self._batch, self._compute, self._count = batch, batch.compute, sum(blocks.values())
        self._costs = [(block_cost(spec, batch), count) for spec, count in blocks.items()]
        self._selective = self._compute.recompute_granularity == "selective"
        self._stretch = 1 if self._selective else self._compute.checkpoint_num_layers
        self._inputs = math.ceil(self._count / self._stretch) * batch.residual

    def stored(self) -> float:
        """What stays on the device from the forward pass to the backward pass."""
        if not self._compute.checkpoint_activations:
            return sum(cost.stored * count for cost, count in self._costs)
        kept = sum(cost.kept * count for cost, count in self._costs) * self._selective
        return self._inputs - self.on_host() + kept

    def on_host(self) -> float:
        return self._inputs * (self._compute.checkpoint_activations and self._compute.checkpoint_in_cpu)

    def working(self) -> float:
        """The most that the backward pass of a block adds: what is recomputed, and gradients on their way."""
        recomputed = min(self._stretch, self._count) * self._compute.checkpoint_activations
        prefetched = self._batch.residual * (self.on_host() > 0)
        largest = max(recomputed * cost.stored + cost.gradients for cost, _ in self._costs)
        return largest + prefetched + 2 * self._batch.whole

    def head(self, makes_gradient: bool = True) -> float:
        """The final norm, the logits that exist at once, and the head's gradient unless it goes straight to its sum."""
        batch, size = self._batch, element_bytes(self._compute)
        rows, states = math.ceil(batch.model.vocab_rows / batch.tensor), batch.residual + 2 * batch.whole
        if batch.model.reward_head:
            return states
        if not self._compute.fused_loss:
            return states + 3 * FP32 * batch.tokens * rows
        chunk = self._compute.loss_chunk_tokens or chunk_tokens(GPU_CHUNK_LOGITS, rows)
        weights = rows * batch.model.hidden_size * makes_gradient
        logits = min(chunk, batch.tokens) * rows * (2 if batch.model.logit_softcap else 1)  # a cap keeps its tanh
        # The gradient is summed in fp32, and rounded once the logits are gone.
        return states + weights * FP32 + size * max(logits, weights * (size < FP32))
