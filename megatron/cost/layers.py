"""What attention, the MLP and an MoE layer cost one rank: parameters, FLOPs and activation memory.

Each `*_cost` function follows its module in `megatron.model` term by term, and the tests compare the two. A matmul
counts 6 FLOPs per weight and token: 2 in the forward pass and 4 in the backward pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from megatron.config.architecture import expert_width
from megatron.config.schema.compute import QUERY_TILE, ComputeConfig
from megatron.config.schema.layers import LayerSpec
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import ParallelConfig

FP32 = 4  # bytes
_INT64 = 8


def element_bytes(compute: ComputeConfig) -> int:
    """Return the bytes of one element of a weight or an activation."""
    return FP32 if compute.precision == "fp32" else 2


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch on one rank, with the sizes in bytes that the cost functions build on.

    Parameter counts depend only on `model` and on the tensor-parallel and expert-parallel sizes.
    """

    model: ModelConfig
    compute: ComputeConfig = ComputeConfig()  # noqa: RUF009 (frozen)
    parallel: ParallelConfig = ParallelConfig()  # noqa: RUF009
    samples: int = 1
    seq_length: int = 1

    @property
    def tokens(self) -> float:
        """The tokens on this rank. Context parallelism divides the sequence."""
        return self.samples * self.seq_length / self.parallel.context_parallel_size

    @property
    def tensor_size(self) -> int:
        return self.parallel.model_parallel_size

    @property
    def hidden_bytes(self) -> float:
        """The bytes of one [tokens, hidden] activation."""
        return self.tokens * self.model.hidden_size * element_bytes(self.compute)

    @property
    def residual_bytes(self) -> float:
        """The bytes of the residual stream, which sequence parallelism shards over the tensor ranks."""
        return self.hidden_bytes / (self.tensor_size if self.parallel.sequence_parallel else 1)

    def sharded_bytes(self, width: float) -> float:
        """Return the bytes of this rank's shard of a [tokens, width] activation that the tensor ranks divide."""
        return self.tokens * width / self.tensor_size * element_bytes(self.compute)


@dataclass(frozen=True)
class Cost:
    """What a mixer, a feed-forward or a whole block costs."""

    parameters: int = 0
    """On the rank that holds the most."""
    flops: float = 0
    """For one token, forward and backward, on all ranks: 6 for each matmul weight, plus attention or recurrence."""
    stored: float = 0
    """Bytes of activations saved for the backward pass."""
    kept: float = 0
    """The part of `stored` that selective recomputation keeps."""
    gradients: float = 0
    """The peak bytes that the backward pass adds."""


CostFunction = Callable[[LayerSpec, MicroBatch], Cost]


def norm_parameters(model: ModelConfig, width: int) -> int:
    """Return the parameters of one norm over `width` channels."""
    return {"layernorm": 2 * width, "rmsnorm": width, "scalenorm": 1}.get(model.norm, 0)


def attention_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """Return the cost of MHA, GQA or MLA, projections included."""
    model = batch.model
    context_size = batch.parallel.context_parallel_size
    q_width = model.num_attention_heads * model.qk_head_dim
    kv_width = model.kv_heads * model.qk_head_dim
    if model.latent_kv_rank:
        projections = _mla_projections(batch)
    else:
        projections = _projections(spec, batch)

    # QK^T, and the attention probabilities times V.
    mean_keys = _mean_keys(spec, batch.seq_length)
    kernel_flops = 6 * model.num_attention_heads * (model.qk_head_dim + model.v_head_dim) * mean_keys

    # KV heads are repeated until the context ranks can divide them.
    repeated_kv_width = math.lcm(model.kv_heads, batch.tensor_size * context_size) * model.qk_head_dim
    stored_width = 2 * q_width + 2 * kv_width  # q, k, v and the output
    if context_size > 1:
        # Under Ulysses the output is held on both sides of the all-to-all.
        stored_width = 3 * q_width + 2 * repeated_kv_width
    stored_scores, backward_scores = _score_bytes(batch)

    return Cost(
        parameters=projections.parameters,
        flops=projections.flops + kernel_flops,
        stored=projections.stored + batch.sharded_bytes(stored_width) + stored_scores,
        kept=batch.sharded_bytes(q_width),
        # Of the output, q, k and v. Fused kernels also sum q's in fp32, and k's and v's per query head.
        gradients=batch.sharded_bytes(6 * q_width + 2 * repeated_kv_width) + backward_scores,
    )


def _mean_keys(spec: LayerSpec, seq_length: int) -> float:
    """Return how many keys a query attends to on average: half of the sequence, under a plain causal mask."""
    if not seq_length:
        return 0
    window: float = seq_length
    if spec.window:
        window = min(spec.window - (spec.window_step - 1) / 2, seq_length)
    # A sliding window cuts the corner off the causal triangle.
    return window - window**2 / (2 * seq_length)


def _projections(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """Return the cost of MHA or GQA outside the attention kernel: the projections, the output gate and QK norm."""
    model = batch.model
    hidden = model.hidden_size
    q_width = model.num_attention_heads * model.qk_head_dim
    kv_width = model.kv_heads * model.qk_head_dim
    qkv_width = q_width + 2 * kv_width
    gate_width = q_width if model.attention_output_gate else 0

    local_outputs = (qkv_width + gate_width) // batch.tensor_size
    parameters = local_outputs * hidden + hidden * (q_width // batch.tensor_size)
    if model.use_bias_in_attn_linear:
        parameters += local_outputs
    if model.attention_output_bias:
        parameters += hidden
    if model.use_qk_layernorm and model.qk_norm_across_heads:
        parameters += (q_width + kv_width) // batch.tensor_size
    elif model.use_qk_layernorm:
        parameters += 2 * norm_parameters(model, model.qk_head_dim)

    stored_width = 0
    if model.use_qk_layernorm:
        stored_width += qkv_width  # QK norm saves its input for the backward pass
    if model.clip_qkv is not None:
        stored_width += qkv_width  # so does the clamp
    # The QKV projection's output also stays if only q is copied out of it.
    copies_only_queries = spec.rotary == "none" and kv_width < q_width and batch.parallel.context_parallel_size == 1
    if stored_width == 0 and copies_only_queries:
        stored_width = q_width

    return Cost(
        parameters=parameters,
        flops=6 * hidden * (qkv_width + gate_width + q_width),
        stored=batch.sharded_bytes(stored_width + 2 * gate_width),
    )


def _mla_projections(batch: MicroBatch) -> Cost:
    """Return the cost of multi-head latent attention (MLA) outside the attention kernel."""
    model = batch.model
    hidden = model.hidden_size
    heads = model.num_attention_heads
    kv_rank = model.latent_kv_rank or 0
    query_rank = model.latent_query_rank or 0
    v_width = heads * model.v_head_dim
    k_nope_width = heads * (model.qk_head_dim - model.rotary_dim)  # the keys' channels without RoPE

    # The down-projections give both latents and the shared RoPE key. Each tensor rank computes all of them.
    down_width = query_rank + kv_rank + model.rotary_dim
    # The up-projections and the output projection are sharded by head.
    q_up = (query_rank or hidden) * heads * model.qk_head_dim
    kv_up = kv_rank * (k_nope_width + v_width)
    sharded_weights = q_up + kv_up + v_width * hidden

    parameters = down_width * hidden + sharded_weights // batch.tensor_size
    parameters += query_rank + kv_rank  # the latents' norm weights
    if model.use_bias_in_attn_linear:
        parameters += down_width
    if model.attention_output_bias:
        parameters += hidden

    stored = 2 * down_width * batch.hidden_bytes / hidden
    if model.v_head_dim < model.qk_head_dim:
        stored += batch.sharded_bytes(v_width)
    return Cost(parameters=parameters, flops=6 * (down_width * hidden + sharded_weights), stored=stored)


def _score_bytes(batch: MicroBatch) -> tuple[float, float]:
    """Return the bytes of scores and masks: what the attention kernel stores, and what its backward pass adds."""
    model = batch.model
    backend = batch.compute.attention_backend
    element = element_bytes(batch.compute)
    query_rows = batch.tokens * model.num_attention_heads / batch.tensor_size
    softcapped = model.attention_softcap is not None

    if backend == "plain":  # materialises [batch, heads, seq, seq]
        scores = query_rows * batch.seq_length
        bytes_per_score = FP32
        if element < FP32:
            bytes_per_score += 2  # the attention probabilities again, in 16 bits
        if softcapped:
            bytes_per_score += FP32
        return scores * bytes_per_score, scores * 2 * FP32

    tile_scores = query_rows * min(QUERY_TILE, batch.seq_length)
    if model.pos_emb == "rpe" or (backend == "tiled" and softcapped):
        # One tile's scores, attention probabilities, and the gradients of both.
        copies = 5 if softcapped else 4
        return 0, tile_scores * copies * FP32
    if backend == "tiled":
        # One tile's mask, in fp32 and again in the model's dtype. ALiBi's differs between heads.
        if model.pos_emb == "alibi":
            mask = tile_scores
        else:
            mask = batch.tokens * QUERY_TILE
        return 0, mask * (FP32 + element)
    return 0, 0


def mlp_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """Return the cost of a plain or gated MLP."""
    model = batch.model
    hidden = model.hidden_size
    up_projections = _up_projections(model)
    local_width = math.ceil(model.mlp_width / batch.tensor_size)

    parameters = (up_projections + 1) * local_width * hidden
    if model.use_bias_in_mlp:
        parameters += up_projections * local_width + hidden

    intermediate = batch.sharded_bytes(model.mlp_width)
    stored = (up_projections + 1) * intermediate  # the activation's inputs and its output
    gradients = up_projections * intermediate
    tile_tokens = batch.compute.mlp_tile_tokens
    if tile_tokens:
        # A tiled MLP stores nothing. Its backward pass recomputes one tile at a time.
        gradients = (stored + gradients) * min(tile_tokens / batch.tokens, 1) + 2 * batch.hidden_bytes
        stored = 0

    return Cost(
        parameters=parameters,
        flops=6 * (up_projections + 1) * hidden * model.mlp_width,
        stored=stored,
        gradients=gradients,
    )


def routed_parameters(model: ModelConfig, tensor: int = 1, expert: int = 1) -> int:
    """Return the parameters of one layer's routed experts, on one of `tensor` x `expert` ranks."""
    up_projections = _up_projections(model)
    width = expert_width(model)
    local_experts = model.moe_num_experts
    if expert == 1:  # each tensor rank holds a slice of every expert
        width = math.ceil(width / tensor)
    else:  # expert parallelism: each rank holds whole experts
        local_experts //= tensor * expert

    per_expert = (up_projections + 1) * width * model.hidden_size
    if model.moe_use_bias:
        per_expert += up_projections * width + model.hidden_size
    return local_experts * per_expert


def moe_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """Return the cost of an MoE layer, assuming that its experts have an even load."""
    model = batch.model
    hidden = model.hidden_size
    up_projections = _up_projections(model)
    num_experts = model.moe_num_experts
    top_k = model.moe_top_k
    expert_parallel_size = batch.parallel.moe_expert_parallel_size
    shared = _shared_expert_cost(spec, batch)

    gate_outputs = num_experts  # the router's logits
    if model.moe_shared_expert_gate and model.moe_shared_ffn_hidden_size > 0:
        gate_outputs += 1
    routed = routed_parameters(model, batch.tensor_size, expert_parallel_size)
    parameters = routed + gate_outputs * hidden + shared.parameters
    if model.moe_choice_bias:
        parameters += num_experts

    intermediate = batch.sharded_bytes(top_k * expert_width(model))
    stored = (up_projections + 1) * intermediate
    dispatched = top_k * batch.hidden_bytes  # a copy of each token for each of its experts
    if expert_parallel_size > 1:
        dispatched /= batch.tensor_size
        stored += dispatched
    if element_bytes(batch.compute) < FP32 or model.moe_jitter_eps:
        stored += batch.tokens * hidden * FP32  # the router's own fp32 input
    # The router's scores for all experts, and indices and weights for the chosen ones.
    stored += batch.tokens * (2 * num_experts * FP32 + top_k * (4 * _INT64 + 2 * FP32))

    # One projection's weight gradient, before it is accumulated.
    weight_gradient = routed / (up_projections + 1) * element_bytes(batch.compute)
    gradients = up_projections * intermediate + dispatched + max(dispatched, weight_gradient)

    return Cost(
        parameters=parameters,
        flops=6 * hidden * (top_k * (up_projections + 1) * expert_width(model) + gate_outputs) + shared.flops,
        stored=stored + shared.stored,
        gradients=max(gradients, shared.gradients),
    )


def _shared_expert_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    if not batch.model.moe_shared_ffn_hidden_size:
        return Cost()
    untiled = batch.compute.model_copy(update={"mlp_tile_tokens": None})
    cost = mlp_cost(spec, replace(batch, model=shared_expert(batch.model), compute=untiled))
    if batch.model.moe_shared_expert_gate:  # the gate saves the output that it multiplies
        return replace(cost, stored=cost.stored + batch.hidden_bytes)
    return cost


def shared_expert(model: ModelConfig) -> ModelConfig:
    """Return a config whose MLP has the shape of this model's shared expert."""
    return model.model_copy(update={"ffn_hidden_size": model.moe_shared_ffn_hidden_size, "use_bias_in_mlp": False})


def _up_projections(model: ModelConfig) -> int:
    """A gated MLP has a gate projection beside its up-projection."""
    return 2 if model.gated else 1
