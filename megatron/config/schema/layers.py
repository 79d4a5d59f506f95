"""The kinds of layer, and the keys of each: attention and its variants, MoE, and the recurrent mixers.

A layer, or block, is a token mixer followed by a feed-forward. The `*Keys` classes are parts of `ModelConfig`, which
inherits their fields, so their conditions take the whole `ModelConfig`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from megatron.config.schema.base import (
    EXTENDS_CONTEXT,
    FOLDED,
    TRAINING_ONLY,
    ActiveWhen,
    ArchitectureWhen,
    Count,
    Limit,
    NonNegative,
    Positive,
    Section,
    Step,
)

# Mixers
ATTENTION = "attention"
MAMBA = "mamba"
DELTA_NET = "gated_delta_net"
RWKV = "rwkv"

# Feed-forwards
MLP = "mlp"
MOE = "moe"
CHANNEL_MIX = "channel_mix"
NONE = "none"

RECURRENT_MIXERS = {MAMBA: NONE, DELTA_NET: "auto", RWKV: CHANNEL_MIX}
"""Each recurrent mixer, with the feed-forward that `mlp_config: auto` pairs it with."""
MIXER_KINDS = {"global": ATTENTION, "local": ATTENTION, **{mixer: mixer for mixer in RECURRENT_MIXERS}}
"""The values of `attention_config`, each with the mixer that it selects."""
FEED_FORWARD_KINDS = ("auto", MLP, MOE, CHANNEL_MIX, NONE)
"""The values of `mlp_config`."""

# RWKV-6's fixed sizes: the number of inputs that token shift mixes, and the ranks of its low-rank projections.
RWKV_MIXES = 5
RWKV_MIX_RANK = 32
RWKV_DECAY_RANK = 64

_ORIGINAL_LENGTH = "original_max_position_embeddings"
ROPE_KEYS_BY_METHOD = {
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL_LENGTH, "beta_fast", "beta_slow", "attention_factor", "truncate"),
    "longrope": ("factor", _ORIGINAL_LENGTH, "short_factor", "long_factor", "attention_factor"),
}
"""The keys of `rope_scaling` that each method reads."""

NO_ATTENTION = "no block has attention"
NO_MLP = "no block has an MLP"
NO_EXPERTS = "only for a model with experts"

_Item = TypeVar("_Item")
_Width = Annotated[int, Field(ge=1, le=2**24)]
_Small = Annotated[int, Field(ge=1, le=2**12)]


def _with_positions(method: str) -> ActiveWhen:
    return ActiveWhen(
        lambda model: model.pos_emb == method, lambda model: f"`pos_emb` is {model.pos_emb}", report_inherited=True
    )


def _with_layer(kind: str) -> ActiveWhen:
    return ActiveWhen(lambda model: kind in model.layer_kinds, f"no block has {kind}")


# Conditions for the keys below. The public ones also serve `model.py` and `compute.py`.
WITH_ATTENTION = ActiveWhen(lambda model: not model.is_attention_free, NO_ATTENTION, section="model")
WITH_MLP = ActiveWhen(lambda model: not model.is_mlp_free, NO_MLP, section="model")
WITH_ROPE = _with_positions("rotary")
_WITH_SLIDING_WINDOW = ActiveWhen(
    lambda model: model.sliding_window_width or model.sliding_rotary_emb_base,
    "`sliding_window_width` is not set",
    report_inherited=True,
)
_WITH_LOCAL_ATTENTION = ActiveWhen(
    lambda model: "local" in model.attention_config, "`attention_config` has no `local` block", report_inherited=True
)
_WITH_QK_NORM = ActiveWhen(lambda model: model.use_qk_layernorm, "`use_qk_layernorm` is off", report_inherited=True)
_WITH_MLA = ActiveWhen(lambda model: model.latent_kv_rank, "`latent_kv_rank` is not set", report_inherited=True)
_WITH_EXPERTS = ActiveWhen(lambda model: model.has_moe_layers, NO_EXPERTS, report_inherited=True)
_WITH_AUTO_PLACEMENT = ActiveWhen(
    lambda model: "auto" in model.mlp_config, "`mlp_config` places the experts", report_inherited=True
)
_WITH_SHARED_EXPERT = ActiveWhen(
    lambda model: model.moe_shared_ffn_hidden_size, "there is no shared expert", report_inherited=True
)
_WITH_CHOICE_BIAS = ActiveWhen(lambda model: model.moe_choice_bias, "`moe_choice_bias` is off", report_inherited=True)


@dataclass(frozen=True)
class LayerSpec:
    """What one layer is. Layers with equal specs differ only in their weights."""

    mixer: str
    """One of Deepy's mixers, or the import string of a user's class."""
    feed_forward: str
    window: int | None
    """The number of tokens that a token attends to, including itself. None means all earlier tokens."""
    window_step: int = 1
    """The window advances by this many tokens at a time."""
    rotary: Literal["usual", "sliding", "none"] = "usual"
    """Which RoPE table the layer uses, if the model has RoPE. `sliding` is that of `sliding_rotary_emb_base`."""


class RopeScaling(Section):
    """RoPE scaling, for a longer context. The keys have the names and meanings that they have in `transformers`."""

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
        """Return the keys that the method reads and that are not at their default, and the original length."""
        values = {_ORIGINAL_LENGTH: max_position_embeddings} | self.model_dump(mode="json", exclude_defaults=True)
        keys = ("rope_type", *ROPE_KEYS_BY_METHOD[self.rope_type])
        return {key: values[key] for key in keys if key in values}


class SparsityConfig(Section):
    """The window of block-local attention, for the `local` layers."""

    block: Count = 16
    """The number of tokens in an attention block. Blocks are counted from the start of each document."""
    num_local_blocks: Count = 4
    """Each token attends causally to its own block, and to half this many earlier blocks, as in GPT-NeoX."""

    @property
    def window(self) -> int:
        return (self.num_local_blocks // 2 + 1) * self.block


class VariantKeys(Section):
    """The ways in which a model family's attention, norms and logits differ from the plain transformer's."""

    sliding_window_layers: Annotated[tuple[bool, ...] | None, _WITH_SLIDING_WINDOW] = None
    """Which layers use sliding window attention, as a list that repeats, such as `[true, false]`. By default all."""
    sliding_rotary_emb_base: Annotated[Positive | None, WITH_ROPE, EXTENDS_CONTEXT] = None
    """The RoPE base of the sliding window layers, in place of `rotary_emb_base`. If it is set, `rope_scaling` does not
    apply to those layers."""
    rotary_layers: Annotated[tuple[bool, ...] | None, WITH_ROPE] = None
    """Which layers use RoPE, as a list that repeats. By default all."""
    sparsity_config: Annotated[SparsityConfig | None, _WITH_LOCAL_ATTENTION] = None
    """The attention window of the `local` layers in `attention_config`."""
    rpe_num_buckets: Annotated[Count, _with_positions("rpe")] = 32
    """The number of distance buckets for `pos_emb: rpe`. Each bucket in the first half holds a single distance."""
    rpe_max_distance: Annotated[Count, _with_positions("rpe")] = 128
    """For `pos_emb: rpe`: this distance and all longer ones fall in the last bucket."""
    qk_norm_across_heads: Annotated[bool, _WITH_QK_NORM] = False
    """With `use_qk_layernorm`, normalise across all of a token's heads instead of per head. The norm then has a weight
    for every dimension of every head."""
    clip_qkv: Annotated[Positive | None, WITH_ATTENTION] = None
    """Clamp queries, keys and values to plus or minus this value, after any QK norm."""
    attention_scale: Annotated[Positive | None, WITH_ATTENTION] = None
    """The multiplier on attention logits. By default 1 / sqrt(`head_dim`)."""
    attention_softcap: Annotated[Positive | None, WITH_ATTENTION] = None
    """Soft-cap the attention logits: a logit s becomes cap x tanh(s / cap)."""
    attention_output_gate: Annotated[bool, WITH_ATTENTION] = False
    """Gated attention: multiply each head's output by the sigmoid of an extra projection of the layer's input."""
    latent_kv_rank: Annotated[Count | None, WITH_ATTENTION] = None
    """Enables DeepSeek's multi-head latent attention (MLA), and sets the size of the normalised latent vector that keys
    and values are computed from. All heads share the RoPE part of the key."""
    latent_query_rank: Annotated[Count | None, _WITH_MLA] = None
    """For MLA: also compute the queries from a normalised latent vector, of this size."""
    latent_value_head_dim: Annotated[Count | None, _WITH_MLA] = None
    """For MLA: the head dimension of the values. It defaults to `head_dim`, and cannot exceed it."""
    norm_placement: Literal["before", "after", "both"] = "before"
    """Normalise the input of each residual branch (`before`, pre-norm), its output (`after`), or both."""
    zero_centered_gains: bool = False
    """Zero-centred norm weights: a norm multiplies by 1 + its stored weight, in fp32."""
    scale_embeddings: bool = False
    """Multiply the embeddings by sqrt(`hidden_size`)."""
    logit_softcap: Positive | None = None
    """Soft-cap the output logits: a logit z becomes cap x tanh(z / cap)."""


class ExpertKeys(Section):
    """The keys of a mixture of experts (MoE)."""

    shared_markers: ClassVar[tuple[object, ...]] = (_WITH_EXPERTS,)

    moe_num_experts: Annotated[Count, Limit(2**16)] = 1
    """The number of experts. A value above 1 replaces the MLP with a [mixture of experts (MoE)](experts.md)."""
    moe_top_k: Annotated[Count, Limit(2**16)] = 1
    """The number of experts that each token is routed to."""
    moe_expert_interval: Annotated[Count, Limit(10_000), _WITH_AUTO_PLACEMENT, FOLDED] = 1
    """One layer in this many is an MoE layer."""
    moe_first_layer: Annotated[Step, Limit(10_000), _WITH_AUTO_PLACEMENT, FOLDED] = 0
    """The index of the first MoE layer, counted from 0."""
    moe_ffn_hidden_size: Annotated[Count | None, Limit(2**24)] = None
    """The hidden size of each expert. By default the MLP's."""
    moe_use_bias: bool = False
    """Use biases in the routed experts."""
    moe_shared_ffn_hidden_size: Annotated[Step, Limit(2**24)] = 0
    """The hidden size of a shared expert, which processes every token. 0 means no shared expert."""
    moe_shared_expert_gate: Annotated[bool, _WITH_SHARED_EXPERT] = False
    """Multiply the shared expert's output by a learned sigmoid gate."""
    # Apart from the default of `moe_router_score`, this decides only how the router is trained.
    moe_router_type: Annotated[Literal["sinkhorn", "topk"], FOLDED] = "sinkhorn"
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
    moe_top_groups: Annotated[Count, Limit(2**16), ArchitectureWhen(lambda model: model.limits_groups)] = 1
    """Each token selects its experts from only this many of the highest-ranked groups."""
    moe_choice_bias: bool = False
    """Auxiliary-loss-free load balancing. Each expert has a bias that is added to its score for selection only. After
    each step, the bias moves to counter the expert's load."""
    moe_bias_update_rate: Annotated[NonNegative, TRAINING_ONLY, _WITH_CHOICE_BIAS] = 0.001
    """How much the bias of `moe_choice_bias` changes in one step."""
    moe_loss_coeff: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """The weight of each layer's auxiliary load-balancing loss. That loss is 1 when the load is even. A loaded MoE
    model [keeps its own value](experts.md#fine-tuning-a-pretrained-moe)."""
    moe_z_loss_coeff: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """The weight of each layer's router z-loss, which keeps the router logits small."""
    moe_jitter_eps: Annotated[Annotated[float, Field(ge=0, lt=1)] | None, TRAINING_ONLY] = None
    """Router jitter: during training, multiply the router's input by uniform noise from 1 - eps to 1 + eps."""

    def has_experts(self, index: int) -> bool:
        """Return whether layer `index` is an MoE layer under `mlp_config: auto`."""
        offset = index - self.moe_first_layer
        return self.moe_num_experts > 1 and offset >= 0 and offset % self.moe_expert_interval == 0

    @property
    def router_score(self) -> str:
        """`moe_router_score`, with its default resolved."""
        if self.moe_router_score:
            return self.moe_router_score
        if self.moe_router_type == "sinkhorn" and self.moe_top_k == 1:
            return "sigmoid"
        return "softmax"

    @property
    def limits_groups(self) -> bool:
        """Whether routing is group-limited."""
        return self.moe_top_groups < self.moe_num_groups


class RecurrentKeys(Section):
    """The keys of Mamba, Gated DeltaNet and RWKV."""

    mamba_inner_size: Annotated[_Width | None, _with_layer(MAMBA)] = None
    """Mamba's inner dimension. By default `intermediate_size`, or else `expansion_factor` (2 for Mamba) times
    `hidden_size`."""
    mamba_state_size: Annotated[_Small, _with_layer(MAMBA)] = 16
    """Mamba's SSM state size per inner channel."""
    mamba_conv_kernel: Annotated[_Small, _with_layer(MAMBA)] = 4
    """The kernel size of Mamba's convolution."""
    mamba_time_step_rank: Annotated[_Width | None, _with_layer(MAMBA)] = None
    """The rank of Mamba's time step (dt) projection. By default `hidden_size` / 16, rounded up."""
    mamba_use_bias_in_conv: Annotated[bool, _with_layer(MAMBA)] = True
    """Use a bias in Mamba's convolution."""
    mamba_use_bias_in_linears: Annotated[bool, _with_layer(MAMBA)] = False
    """Use biases in Mamba's projections."""
    mamba_use_bias_in_x_proj: Annotated[bool | None, _with_layer(MAMBA)] = None
    """Use a bias in the projection that produces Mamba's time step, B and C. By default it follows
    `mamba_use_bias_in_linears`."""
    mamba_selective_fp32_params: Annotated[bool, TRAINING_ONLY, _with_layer(MAMBA)] = True
    """Has no effect. The selective scan always runs in fp32, and `A_log` and `D` have fp32 master weights, like every
    other parameter."""
    linear_num_key_heads: Annotated[_Small | None, _with_layer(DELTA_NET)] = None
    """The number of query and key heads in Gated DeltaNet. By default `num_attention_heads`."""
    linear_num_value_heads: Annotated[_Small | None, _with_layer(DELTA_NET)] = None
    """The number of value heads in Gated DeltaNet. It must be a multiple of the number of key heads, and defaults to
    that number."""
    linear_key_head_dim: Annotated[_Small | None, _with_layer(DELTA_NET)] = None
    """The head dimension of Gated DeltaNet's queries and keys. By default that of attention."""
    linear_value_head_dim: Annotated[_Small | None, _with_layer(DELTA_NET)] = None
    """The head dimension of Gated DeltaNet's values. By default that of its keys."""
    linear_conv_kernel_dim: Annotated[_Small, _with_layer(DELTA_NET)] = 4
    """The kernel size of Gated DeltaNet's convolution."""
    dim_att: Annotated[_Width | None, _with_layer(RWKV)] = None
    """The total size of all RWKV heads. By default `hidden_size`."""
    head_size: Annotated[_Small | None, _with_layer(RWKV)] = None
    """RWKV's head dimension. By default `dim_att` / `num_attention_heads`."""
    ffn_dim: Annotated[_Width | None, _with_layer(CHANNEL_MIX)] = None
    """The hidden size of RWKV's channel mix. By default `ffn_hidden_size`. If that is not set, it is
    `intermediate_size`, or else `expansion_factor` (3.5 for RWKV) times `hidden_size`, rounded down to a multiple of
    32."""


def repeating(pattern: Sequence[_Item], index: int) -> _Item:
    """Return the item for layer `index` from a list that repeats through the layers."""
    return pattern[index % len(pattern)]


def shortest_pattern(items: Sequence[_Item]) -> list[_Item]:
    """Return the shortest list that gives `items` when it is repeated a whole number of times."""
    for period in range(1, len(items)):
        if len(items) % period == 0 and items[period:] == items[:-period]:
            return list(items[:period])
    return list(items)
