"""The keys of the recurrent mixers, and the sizes that follow from them."""

import math
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import Field

from megatron.config.section import TRAINING_ONLY, Section

if TYPE_CHECKING:
    from megatron.config.model import ModelConfig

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


class MambaSizes(NamedTuple):
    inner: int
    state: int
    kernel: int
    rank: int
    x_proj_bias: bool


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_width: int
    v_head_dim: int
    kernel: int

    @property
    def values(self) -> int:
        return self.value_heads * self.v_head_dim

    @property
    def channels(self) -> int:
        """Of queries, keys and values together."""
        return 2 * self.key_heads * self.key_width + self.values


class RwkvSizes(NamedTuple):
    inner: int
    qk_head_dim: int

    @property
    def heads(self) -> int:
        return self.inner // self.qk_head_dim


def mamba_sizes(model: "ModelConfig") -> MambaSizes:
    inner = model.mamba_inner_size or model.intermediate_size or int((model.expansion_factor or 2) * model.hidden_size)
    rank = model.mamba_time_step_rank or math.ceil(model.hidden_size / 16)
    bias = model.mamba_use_bias_in_linears if model.mamba_use_bias_in_x_proj is None else model.mamba_use_bias_in_x_proj
    return MambaSizes(inner, model.mamba_state_size, model.mamba_conv_kernel, rank, bias)


def delta_sizes(model: "ModelConfig") -> DeltaSizes:
    heads, width = (
        model.linear_num_key_heads or model.num_attention_heads,
        model.linear_key_head_dim or model.qk_head_dim,
    )
    value_heads, v_head_dim = model.linear_num_value_heads or heads, model.linear_value_head_dim or width
    return DeltaSizes(heads, value_heads, width, v_head_dim, model.linear_conv_kernel_dim)


def rwkv_sizes(model: "ModelConfig") -> RwkvSizes:
    inner = model.dim_att or model.hidden_size
    return RwkvSizes(inner, model.head_size or max(inner // model.num_attention_heads, 1))


def channel_mix_width(model: "ModelConfig") -> int:
    nominal = model.intermediate_size or int((model.expansion_factor or 3.5) * model.hidden_size)
    return model.ffn_dim or model.ffn_hidden_size or nominal // 32 * 32


def kinds_in(model: "ModelConfig") -> set[str]:
    """Its mixers and feed-forwards."""
    return {kind for layer in model.layers for kind in (layer.mixer, layer.feed_forward)}


def lacks_attention(model: "ModelConfig") -> bool:
    return not model.custom_code and all(layer.mixer in RECURRENT_MIXERS for layer in model.layers)


def lacks_mlp(model: "ModelConfig") -> bool:
    """Said only of a model with a recurrent mixer."""
    kinds = {layer.feed_forward for layer in model.layers}
    return not model.custom_code and kinds <= {"none", CHANNEL_MIX} and bool(kinds_in(model) & RECURRENT_MIXERS.keys())


def lacks_feed_forward(model: "ModelConfig") -> bool:
    return lacks_mlp(model) and CHANNEL_MIX not in kinds_in(model)


def recurrent_meaning(model: "ModelConfig") -> tuple[dict[str, Any], dict[str, bool]]:
    """For `ModelConfig.meaning`: the keys to spell out, and whether keys are in use."""
    mamba, delta, rwkv, kinds = mamba_sizes(model), delta_sizes(model), rwkv_sizes(model), kinds_in(model)
    spelt_out: dict[str, Any] = {
        "mamba_inner_size": mamba.inner,
        "mamba_time_step_rank": mamba.rank,
        "mamba_use_bias_in_x_proj": mamba.x_proj_bias,
        "linear_num_key_heads": delta.key_heads,
        "linear_num_value_heads": delta.value_heads,
        "linear_key_head_dim": delta.key_width,
        "linear_value_head_dim": delta.v_head_dim,
        "dim_att": rwkv.inner,
        "head_size": rwkv.qk_head_dim,
        "ffn_dim": channel_mix_width(model),
    }
    idle = [key for kind, keys in KEYS_OF.items() if kind not in kinds for key in keys]
    if lacks_attention(model):
        idle += ["num_attention_heads", "head_dim", "rotary_pct", "rotary_emb_base", "rope_scaling", *ATTENTION_KEYS]
        if model.pos_emb in POSITIONS_IN_ATTENTION:
            spelt_out["pos_emb"] = "none"
    if lacks_mlp(model):
        idle += ["ffn_hidden_size", *MLP_KEYS]
    if lacks_feed_forward(model):
        idle += ["gpt_j_residual", "gpt_j_tied"]
    return spelt_out, dict.fromkeys(idle, False)
