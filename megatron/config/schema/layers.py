"""The ways to stretch rotary positions.

The keys by which one family's attention, norms and logits depart from the plain transformer's.

The keys of a mixture of experts.

The keys of the recurrent mixers, and the sizes that follow from them.

What sets one block apart from another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from megatron.config.schema.base import (
    TRAINING_ONLY,
    Count,
    Limit,
    NonNegative,
    Positive,
    Section,
    Step,
)

_ORIGINAL = "original_max_position_embeddings"
ROPE_KEYS_BY_METHOD = {
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL, "beta_fast", "beta_slow", "attention_factor", "truncate"),
    "longrope": ("factor", _ORIGINAL, "short_factor", "long_factor", "attention_factor"),
}


class RopeScaling(Section):
    """Stretches rotary positions. Names and meanings are those of `transformers`."""

    rope_type: Literal["linear", "yarn", "llama3", "longrope"]
    """The scaling method: linear position interpolation, YaRN, Llama 3's method or LongRoPE."""
    factor: Annotated[Positive, Limit(2**20)]
    """The ratio of the new context length to the original length. For a model that is already scaled, it is still
    relative to the original length."""
    original_max_position_embeddings: Count | None = None
    """The context length before scaling. All methods but `linear` use it. By default, the loaded model's length before
    any scaling."""
    beta_fast: Positive = 32.0
    """For `yarn`: dimensions that complete more rotations than this over the original length are not scaled."""
    beta_slow: Positive = 1.0
    """For `yarn`: dimensions that complete fewer rotations than this over the original length are fully scaled."""
    attention_factor: Positive | None = None
    """A multiplier on RoPE's cosines and sines. By default 0.1 ln(factor) + 1 for `yarn`, and sqrt(1 + ln(factor) /
    ln(original length)) for `longrope`."""
    truncate: bool = True
    """For `yarn`: round the two dimensions that `beta_fast` and `beta_slow` give outwards to whole numbers."""
    low_freq_factor: Positive = 1.0
    """For `llama3`: wavelengths longer than the original length divided by this are fully scaled."""
    high_freq_factor: Positive = 4.0
    """For `llama3`: wavelengths shorter than the original length divided by this are not scaled."""
    short_factor: tuple[Positive, ...] | None = None
    """For `longrope`: the scaling factor of each pair of dimensions, for sequences within the original length."""
    long_factor: tuple[Positive, ...] | None = None
    """For `longrope`: the scaling factor of each pair of dimensions, for sequences beyond the original length."""

    def active_values(self, max_position_embeddings: int) -> dict[str, Any]:
        """The entries that the method reads and that are not at their default, with the original length filled in."""
        values = {_ORIGINAL: max_position_embeddings} | self.model_dump(mode="json", exclude_defaults=True)
        return {key: values[key] for key in ("rope_type", *ROPE_KEYS_BY_METHOD[self.rope_type]) if key in values}


class SparsityConfig(Section):
    """What a `local` layer sees."""

    block: Count = 16
    """The number of tokens in an attention block. Blocks are counted from the start of each document."""
    num_local_blocks: Count = 4
    """Each token attends causally to its own block, and to half this many earlier blocks, as in GPT-NeoX."""

    @property
    def window(self) -> int:
        return (self.num_local_blocks // 2 + 1) * self.block


class VariantKeys(Section):
    """A part of ModelConfig."""

    sliding_window_layers: tuple[bool, ...] | None = None
    """Which layers use sliding window attention, as a list that repeats, such as `[true, false]`. By default all."""
    sliding_rotary_emb_base: Positive | None = None
    """The RoPE base of the sliding window layers, in place of `rotary_emb_base`. If it is set, `rope_scaling` does not
    apply to those layers."""
    rotary_layers: tuple[bool, ...] | None = None
    """Which layers use RoPE, as a list that repeats. By default all."""
    sparsity_config: SparsityConfig | None = None
    """The attention window of the `local` layers in `attention_config`."""
    rpe_num_buckets: Count = 32
    """The number of distance buckets for `pos_emb: rpe`. Each bucket in the first half holds a single distance."""
    rpe_max_distance: Count = 128
    """For `pos_emb: rpe`: this distance and all longer ones fall in the last bucket."""
    qk_norm_across_heads: bool = False
    """With `use_qk_layernorm`, normalise across all of a token's heads instead of per head. The norm then has a weight
    for every dimension of every head."""
    clip_qkv: Positive | None = None
    """Clamp queries, keys and values to plus or minus this value, after any QK norm."""
    attention_scale: Positive | None = None
    """The multiplier on attention logits. By default 1 / sqrt(`head_dim`)."""
    attention_softcap: Positive | None = None
    """Soft-cap the attention logits: a logit s becomes cap x tanh(s / cap)."""
    attention_output_gate: bool = False
    """Gated attention: multiply each head's output by the sigmoid of an extra projection of the layer's input."""
    latent_kv_rank: Count | None = None
    """Enables DeepSeek's multi-head latent attention (MLA), and sets the size of the normalised latent vector that keys
    and values are computed from. All heads share the RoPE part of the key."""
    latent_query_rank: Count | None = None
    """For MLA: also compute the queries from a normalised latent vector, of this size."""
    latent_value_head_dim: Count | None = None
    """For MLA: the head dimension of the values. It defaults to `head_dim`, and cannot exceed it."""
    norm_placement: Literal["before", "after", "both"] = "before"
    """Normalise the input of each residual branch (`before`, pre-norm), its output (`after`), or both."""
    zero_centered_gains: bool = False
    """Zero-centred norm weights: a norm multiplies by 1 + its stored weight, in fp32."""
    scale_embeddings: bool = False
    """Multiply the embeddings by sqrt(`hidden_size`)."""
    logit_softcap: Positive | None = None
    """Soft-cap the output logits: a logit z becomes cap x tanh(z / cap)."""


MOE = "moe"


class ExpertKeys(Section):
    """A part of ModelConfig."""

    moe_num_experts: Annotated[Count, Limit(2**16)] = 1
    """The number of experts. A value above 1 replaces the MLP with a [mixture of experts (MoE)](experts.md)."""
    moe_top_k: Annotated[Count, Limit(2**16)] = 1
    """The number of experts that each token is routed to."""
    moe_expert_interval: Annotated[Count, Limit(10_000)] = 1
    """One layer in this many is an MoE layer."""
    moe_first_layer: Annotated[Step, Limit(10_000)] = 0
    """The index of the first MoE layer, counted from 0."""
    moe_ffn_hidden_size: Annotated[Count | None, Limit(2**24)] = None
    """The hidden size of each expert. By default the MLP's."""
    moe_use_bias: bool = False
    """Use biases in the routed experts."""
    moe_shared_ffn_hidden_size: Annotated[Step, Limit(2**24)] = 0
    """The hidden size of a shared expert, which processes every token. 0 means no shared expert."""
    moe_shared_expert_gate: bool = False
    """Multiply the shared expert's output by a learned sigmoid gate."""
    moe_router_type: Literal["sinkhorn", "topk"] = "sinkhorn"
    """The routing algorithm. `topk` picks the experts with the highest scores. During training, `sinkhorn` first
    balances the scores over each sample."""
    moe_router_score: Literal["softmax", "sigmoid"] | None = None
    """The function that converts router logits to scores. By default `softmax`, except for `sinkhorn` with `moe_top_k:
    1`, which uses `sigmoid`."""
    moe_renormalize: bool = False
    """Normalise the selected experts' scores so that they sum to 1."""
    moe_routed_scale: Positive = 1.0
    """A multiplier on the selected experts' scores, applied after `moe_renormalize`."""
    moe_num_groups: Annotated[Count, Limit(2**16)] = 1
    """Group-limited routing: divide the experts into this many groups. Groups are ranked by the sum of their two
    highest scores."""
    moe_top_groups: Annotated[Count, Limit(2**16)] = 1
    """Each token selects its experts from only this many of the highest-ranked groups."""
    moe_choice_bias: bool = False
    """Auxiliary-loss-free load balancing. Each expert has a bias that is added to its score for selection only. After
    each step, the bias moves to counter the expert's load."""
    moe_bias_update_rate: Annotated[NonNegative, TRAINING_ONLY] = 0.001
    """How much the bias of `moe_choice_bias` changes in one step."""
    moe_loss_coeff: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """The weight of each layer's auxiliary load-balancing loss. That loss is 1 when the load is even. A loaded MoE
    model [keeps its own value](experts.md#fine-tuning-a-pretrained-moe)."""
    moe_z_loss_coeff: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """The weight of each layer's router z-loss, which keeps the router logits small."""
    moe_jitter_eps: Annotated[Annotated[float, Field(ge=0, lt=1)] | None, TRAINING_ONLY] = None
    """Router jitter: during training, multiply the router's input by uniform noise from 1 - eps to 1 + eps."""

    def has_experts(self, layer: int) -> bool:
        """Where `mlp_config` leaves the choice open."""
        since_first = layer - self.moe_first_layer
        return self.moe_num_experts > 1 and since_first >= 0 and since_first % self.moe_expert_interval == 0

    @property
    def router_score(self) -> str:
        single_sinkhorn = self.moe_router_type == "sinkhorn" and self.moe_top_k == 1
        return self.moe_router_score or ("sigmoid" if single_sinkhorn else "softmax")

    @property
    def limits_groups(self) -> bool:
        return self.moe_top_groups < self.moe_num_groups


MAMBA, DELTA_NET, RWKV, CHANNEL_MIX = "mamba", "gated_delta_net", "rwkv", "channel_mix"
RECURRENT_MIXERS = {MAMBA: "none", DELTA_NET: "auto", RWKV: CHANNEL_MIX}
"""Each with the feed-forward that goes with it."""
RWKV_MIXES, RWKV_MIX_RANK, RWKV_DECAY_RANK = 5, 32, 64

_Width = Annotated[int, Field(ge=1, le=2**24)]
_Small = Annotated[int, Field(ge=1, le=2**12)]


class RecurrentKeys(Section):
    """A part of ModelConfig."""

    mamba_inner_size: _Width | None = None
    """Mamba's inner dimension. By default `intermediate_size`, or else `expansion_factor` (2 for Mamba) times
    `hidden_size`."""
    mamba_state_size: _Small = 16
    """Mamba's SSM state size per inner channel."""
    mamba_conv_kernel: _Small = 4
    """The kernel size of Mamba's convolution."""
    mamba_time_step_rank: _Width | None = None
    """The rank of Mamba's time step (dt) projection. By default `hidden_size` / 16, rounded up."""
    mamba_use_bias_in_conv: bool = True
    """Use a bias in Mamba's convolution."""
    mamba_use_bias_in_linears: bool = False
    """Use biases in Mamba's projections."""
    mamba_use_bias_in_x_proj: bool | None = None
    """Use a bias in the projection that produces Mamba's time step, B and C. By default it follows
    `mamba_use_bias_in_linears`."""
    mamba_selective_fp32_params: Annotated[bool, TRAINING_ONLY] = True
    """Has no effect. The selective scan always runs in fp32, and `A_log` and `D` have fp32 master weights, like every
    other parameter."""
    linear_num_key_heads: _Small | None = None
    """The number of query and key heads in Gated DeltaNet. By default `num_attention_heads`."""
    linear_num_value_heads: _Small | None = None
    """The number of value heads in Gated DeltaNet. It must be a multiple of the number of key heads, and defaults to
    that number."""
    linear_key_head_dim: _Small | None = None
    """The head dimension of Gated DeltaNet's queries and keys. By default that of attention."""
    linear_value_head_dim: _Small | None = None
    """The head dimension of Gated DeltaNet's values. By default that of its keys."""
    linear_conv_kernel_dim: _Small = 4
    """The kernel size of Gated DeltaNet's convolution."""
    dim_att: _Width | None = None
    """The total size of all RWKV heads. By default `hidden_size`."""
    head_size: _Small | None = None
    """RWKV's head dimension. By default `dim_att` / `num_attention_heads`."""
    ffn_dim: _Width | None = None
    """The hidden size of RWKV's channel mix. By default `ffn_hidden_size`. If that is not set, it is
    `intermediate_size`, or else `expansion_factor` (3.5 for RWKV) times `hidden_size`, rounded down to a multiple of
    32."""


KEYS_OF = {
    MAMBA: tuple(key for key in RecurrentKeys.model_fields if key.startswith("mamba_")),
    DELTA_NET: tuple(key for key in RecurrentKeys.model_fields if key.startswith("linear_")),
    RWKV: ("dim_att", "head_size"),
    CHANNEL_MIX: ("ffn_dim",),
}
ATTENTION_KEYS = (
    *("num_kv_heads", "use_qk_layernorm", "sliding_window_width"),
    *("use_bias_in_attn_linear", "use_bias_in_attn_output", "attention_output_gate"),
    *("clip_qkv", "attention_scale", "attention_softcap", "latent_kv_rank"),
)
POSITIONS_IN_ATTENTION = ("rotary", "alibi", "rpe")
MLP_KEYS = ("activation", "bias_gelu_fusion", "use_bias_in_mlp", "mlp_multiple_of")


ATTENTION, MLP, NONE = "attention", "mlp", "none"
MIXER_KINDS = {"global": ATTENTION, "local": ATTENTION, **{mixer: mixer for mixer in RECURRENT_MIXERS}}
"""The words of `attention_config`, and the mixer that each stands for."""
FEED_FORWARD_KINDS = ("auto", MLP, "moe", "channel_mix", NONE)
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class LayerSpec:
    """Blocks with equal specs differ only in their weights."""

    mixer: str
    """A mixer of Deepy's, or an import string."""
    feed_forward: str
    window: int | None
    window_step: int = 1
    """The window moves on by this many tokens at a time."""
    rotary: Literal["usual", "sliding", "none"] = "usual"
    """Which table turns its queries and keys, if the model has rotary positions."""


def repeating(pattern: Sequence[_Item], number: int) -> _Item:
    return pattern[number % len(pattern)]


def shortest_pattern(kinds: Sequence[_Item]) -> list[_Item]:
    """What, repeated, gives `kinds`."""
    lengths = (length for length in range(1, len(kinds)) if len(kinds) % length == 0)
    return list(kinds[: next((length for length in lengths if kinds[length:] == kinds[:-length]), len(kinds))])
