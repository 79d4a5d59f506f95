"""The bytes that one micro-batch takes on one GPU, beside the weights. It follows megatron.model term by term."""

import math
from dataclasses import dataclass

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.config.parallel import ParallelConfig

FP32 = 4
_CHUNK_LOGITS = 2**29  # these two are megatron.kernels' sizes on a GPU
_QUERY_TILE = 512


def element_bytes(compute: ComputeConfig) -> int:
    return FP32 if compute.precision == "fp32" else 2


@dataclass(frozen=True)
class Activations:
    model: ModelConfig
    compute: ComputeConfig
    parallel: ParallelConfig
    micro_batch: int
    seq_length: int

    def stored(self, blocks: int) -> float:
        """What stays on the device from the forward pass to the backward pass."""
        if not self.compute.checkpoint_activations:
            return blocks * self._block
        kept = blocks * self._heads(self.model.num_attention_heads) * self._selective
        return self._stretches(blocks) * self._residual - self.on_host(blocks) + kept

    def on_host(self, blocks: int) -> float:
        offloaded = self.compute.checkpoint_activations and self.compute.checkpoint_in_cpu
        return self._stretches(blocks) * self._residual * offloaded

    def working(self, blocks: int) -> float:
        """The most that the backward pass of a block adds: what is recomputed, and gradients on their way."""
        recomputed = min(self._stretch, blocks)
        prefetched = self._residual * (self.on_host(blocks) > 0)
        # The MLP's backward pass comes first, and frees what it stored, its input too, before attention's starts.
        gradients = max(self._mlp_gradients, self._attention_gradients - self._mlp_stored - self._whole)
        return recomputed * self._block * self.compute.checkpoint_activations + prefetched + gradients + 2 * self._whole

    def head(self, makes_gradient: bool = True) -> float:
        """The final norm, the logits that exist at once, and the head's gradient unless it goes straight to its sum."""
        size, rows = element_bytes(self.compute), math.ceil(self.model.vocab_rows / self.parallel.model_parallel_size)
        states = self._residual + 2 * self._whole
        if not self.compute.fused_loss:
            return states + 3 * FP32 * self._tokens * rows
        chunk = self.compute.loss_chunk_tokens or max(128, 2 ** int(math.log2(_CHUNK_LOGITS / rows)))
        weights = rows * self.model.hidden_size * makes_gradient
        # The gradient is summed in fp32, and rounded once the logits are gone.
        return states + weights * FP32 + size * max(min(chunk, self._tokens) * rows, weights * (size < FP32))

    @property
    def _selective(self) -> bool:
        return self.compute.recompute_granularity == "selective"

    @property
    def _stretch(self) -> int:
        return 1 if self._selective else self.compute.checkpoint_num_layers

    def _stretches(self, blocks: int) -> int:
        return math.ceil(blocks / self._stretch)

    @property
    def _tokens(self) -> float:
        return self.micro_batch * self.seq_length / self.parallel.context_parallel_size

    @property
    def _whole(self) -> float:
        """A hidden state for each of this context rank's tokens."""
        return self._tokens * self.model.hidden_size * element_bytes(self.compute)

    @property
    def _residual(self) -> float:
        return self._whole / (self.parallel.model_parallel_size if self.parallel.sequence_parallel else 1)

    def _heads(self, count: int) -> float:
        """This rank's share of that many heads."""
        width = count * self.model.head_width / self.parallel.model_parallel_size
        return self._tokens * width * element_bytes(self.compute)

    def _mlp_layer(self, tokens: float) -> float:
        return tokens * self.model.mlp_width / self.parallel.model_parallel_size * element_bytes(self.compute)

    @property
    def _block(self) -> float:
        model = self.model
        norm_inputs = (1 if model.gpt_j_residual else 2) * self._residual
        norm_outputs = (1 if model.gpt_j_residual and model.gpt_j_tied else 2) * self._whole
        dropout_masks = 2 * self._residual / element_bytes(self.compute) * (model.hidden_dropout > 0)
        return norm_inputs + norm_outputs + dropout_masks + self._attention_stored + self._mlp_stored

    @property
    def _exchanged_kv_heads(self) -> int:
        """KV heads are repeated until the context ranks can divide them."""
        return math.lcm(self.model.kv_heads, self.parallel.model_parallel_size * self.parallel.context_parallel_size)

    @property
    def _attention_stored(self) -> float:
        model, queries, keys = self.model, self.model.num_attention_heads, self.model.kv_heads
        if self.parallel.context_parallel_size > 1:  # the exchanged q, k and v, and the output on both sides
            heads = 3 * queries + 2 * self._exchanged_kv_heads + (queries + 2 * keys) * model.use_qk_layernorm
        else:  # q, k, v and the output. Their source stays too if it is normalised, or if only q is copied out of it
            copies_only_queries = model.pos_emb != "rotary" and keys < queries
            source = queries + 2 * keys if model.use_qk_layernorm else queries * copies_only_queries
            heads = 2 * queries + 2 * keys + source
        if self.compute.attention_backend != "plain":
            return self._heads(heads)
        per_score = FP32 + 2 * (element_bytes(self.compute) < FP32)
        return self._heads(heads) + self._scores(self.seq_length) * per_score

    def _scores(self, queries: int) -> float:
        heads = self.model.num_attention_heads / self.parallel.model_parallel_size
        return self._tokens * heads * min(queries, self.seq_length)

    @property
    def _attention_gradients(self) -> float:
        """Of the output, q, k and v. Fused kernels also sum q's in fp32, and k's and v's per query head."""
        queries = self.model.num_attention_heads
        fused = self._heads(6 * queries + 2 * self._exchanged_kv_heads)
        if self.compute.attention_backend == "plain":
            return fused + 2 * FP32 * self._scores(self.seq_length)
        if self.compute.attention_backend == "tiled":  # one tile's mask, in fp32 and again in the model's format
            masks = self._scores(_QUERY_TILE) if self.model.pos_emb == "alibi" else self._tokens * _QUERY_TILE
            return fused + masks * (FP32 + element_bytes(self.compute))
        return fused

    @property
    def _mlp_tensors(self) -> int:
        return 2 + self.model.gated

    @property
    def _mlp_stored(self) -> float:
        return 0 if self.compute.mlp_tile_tokens else self._mlp_tensors * self._mlp_layer(self._tokens)

    @property
    def _mlp_gradients(self) -> float:
        gradients = 1 + self.model.gated
        if not self.compute.mlp_tile_tokens:
            return gradients * self._mlp_layer(self._tokens)
        tile = self._mlp_layer(min(self.compute.mlp_tile_tokens, self._tokens))
        return (self._mlp_tensors + gradients) * tile + 2 * self._whole
