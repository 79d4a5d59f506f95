"""What each kind of mixer and feed-forward costs one tensor rank. It follows megatron.model term by term."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from megatron.config.compute import QUERY_TILE, ComputeConfig
from megatron.config.layers import ATTENTION, MLP, LayerSpec
from megatron.config.model import ModelConfig
from megatron.config.parallel import ParallelConfig

FP32 = 4


def element_bytes(compute: ComputeConfig) -> int:
    return FP32 if compute.precision == "fp32" else 2


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch on one rank. Counts of weights depend only on the number of tensor ranks."""

    model: ModelConfig
    compute: ComputeConfig = ComputeConfig()  # noqa: RUF009 (frozen)
    parallel: ParallelConfig = ParallelConfig()  # noqa: RUF009
    samples: int = 1
    seq_length: int = 1

    @property
    def tokens(self) -> float:
        return self.samples * self.seq_length / self.parallel.context_parallel_size

    @property
    def tensor(self) -> int:
        return self.parallel.model_parallel_size

    @property
    def whole(self) -> float:
        """The bytes of a hidden state for each token."""
        return self.tokens * self.model.hidden_size * element_bytes(self.compute)

    @property
    def residual(self) -> float:
        return self.whole / (self.tensor if self.parallel.sequence_parallel else 1)

    def split(self, width: float) -> float:
        """The bytes of that many channels for each token, of which each tensor rank has a share."""
        return self.tokens * width / self.tensor * element_bytes(self.compute)


@dataclass(frozen=True)
class Cost:
    parameters: int = 0
    """Of the largest shard."""
    flops: float = 0
    """For one token, forward and backward, on all ranks: 6 for each weight in a product, and the mixing."""
    stored: float = 0
    """Bytes that wait for the backward pass."""
    kept: float = 0
    """Those of them that selective recomputation keeps."""
    gradients: float = 0
    """The most bytes that the backward pass adds."""


def block_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """A user's own class counts as the attention or MLP that it stands in for."""
    model = batch.model
    mixer, feed_forward = MIXERS.get(spec.mixer, _attention), FEED_FORWARDS.get(spec.feed_forward, _mlp)
    mixing, feeding = mixer(spec, batch), feed_forward(spec, batch)
    norms = 1 if model.gpt_j_residual and model.gpt_j_tied else 2
    norm_inputs = (1 if model.gpt_j_residual else 2) * batch.residual
    dropout_masks = 2 * batch.residual / element_bytes(batch.compute) * (model.hidden_dropout > 0)
    return Cost(
        parameters=mixing.parameters + feeding.parameters + norms * norm_parameters(model, model.hidden_size),
        flops=mixing.flops + feeding.flops,
        stored=mixing.stored + feeding.stored + norm_inputs + norms * batch.whole + dropout_masks,
        kept=mixing.kept + feeding.kept,
        # The feed-forward's backward pass comes first, and frees what it stored, its input too.
        gradients=max(feeding.gradients, mixing.gradients - feeding.stored - batch.whole),
    )


def norm_parameters(model: ModelConfig, width: int) -> int:
    return {"layernorm": 2 * width, "rmsnorm": width, "scalenorm": 1}.get(model.norm, 0)


def _attention(spec: LayerSpec, batch: MicroBatch) -> Cost:
    model, hidden, length = batch.model, batch.model.hidden_size, batch.seq_length
    queries, keys = model.num_attention_heads * model.head_width, model.kv_heads * model.head_width
    parameters = (queries + 2 * keys) // batch.tensor * (hidden + model.use_bias_in_attn_linear)
    parameters += hidden * (queries // batch.tensor + model.attention_output_bias)
    parameters += 2 * model.use_qk_layernorm * norm_parameters(model, model.head_width)
    # A window cuts the corner off the causal triangle. Without one, a token sees half of the sequence on average.
    window = min(spec.window or length, length)
    mean_keys = window - window**2 / (2 * length) if length else 0
    # KV heads are repeated until the context ranks can divide them.
    exchanged = math.lcm(model.kv_heads, batch.tensor * batch.parallel.context_parallel_size) * model.head_width
    if batch.parallel.context_parallel_size > 1:  # the exchanged q, k and v, and the output on both sides
        stored = 3 * queries + 2 * exchanged + (queries + 2 * keys) * model.use_qk_layernorm
    else:  # q, k, v and the output. Their source stays too if it is normalised, or if only q is copied out of it
        copies_only_queries = model.pos_emb != "rotary" and keys < queries
        source = queries + 2 * keys if model.use_qk_layernorm else queries * copies_only_queries
        stored = 2 * queries + 2 * keys + source
    stored_scores, passing_scores = _score_bytes(batch)
    return Cost(
        parameters=parameters,
        flops=12 * hidden * (queries + keys) + 12 * queries * mean_keys,
        stored=batch.split(stored) + stored_scores,
        kept=batch.split(queries),
        # Of the output, q, k and v. Fused kernels also sum q's in fp32, and k's and v's per query head.
        gradients=batch.split(6 * queries + 2 * exchanged) + passing_scores,
    )


def _score_bytes(batch: MicroBatch) -> tuple[float, float]:
    """What attention's kernel stores, and what its backward pass adds."""
    backend, size = batch.compute.attention_backend, element_bytes(batch.compute)
    rows = batch.tokens * batch.model.num_attention_heads / batch.tensor
    if backend == "plain":
        return rows * batch.seq_length * (FP32 + 2 * (size < FP32)), rows * batch.seq_length * 2 * FP32
    if backend == "tiled":  # one tile's mask, in fp32 and again in the model's format
        by_head = batch.model.pos_emb == "alibi"
        return 0, (rows * min(QUERY_TILE, batch.seq_length) if by_head else batch.tokens * QUERY_TILE) * (FP32 + size)
    return 0, 0


def _mlp(spec: LayerSpec, batch: MicroBatch) -> Cost:
    model, hidden, inputs = batch.model, batch.model.hidden_size, 1 + batch.model.gated
    width, bias = math.ceil(model.mlp_width / batch.tensor), model.use_bias_in_mlp
    layer = batch.split(model.mlp_width)
    stored, gradients = (inputs + 1) * layer, inputs * layer
    if tile := batch.compute.mlp_tile_tokens:
        stored, gradients = 0, (stored + gradients) * min(tile / batch.tokens, 1) + 2 * batch.whole
    return Cost(
        parameters=inputs * width * (hidden + bias) + hidden * (width + bias),
        flops=6 * (inputs + 1) * hidden * model.mlp_width,
        stored=stored,
        gradients=gradients,
    )


MIXERS: dict[str, Callable[[LayerSpec, MicroBatch], Cost]] = {ATTENTION: _attention}
FEED_FORWARDS: dict[str, Callable[[LayerSpec, MicroBatch], Cost]] = {MLP: _mlp}
