"""`ModelConfig`: the keys that describe a model, and the values that follow directly from them.

It inherits the keys of muP and of LoRA, which are declared here, and those of each kind of layer from `layers.py`.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from megatron.config.schema.base import (
    EXTENDS_CONTEXT,
    FOLDED,
    TRAINING_ONLY,
    ActiveWhen,
    Affects,
    ArchitectureWhen,
    Count,
    Fraction,
    IgnoredBy,
    Limit,
    NonNegative,
    Positive,
    Section,
    Step,
    is_import_string,
)
from megatron.config.schema.layers import (
    ATTENTION,
    CHANNEL_MIX,
    DELTA_NET,
    MAMBA,
    MIXER_KINDS,
    MLP,
    MOE,
    NO_ATTENTION,
    NO_MLP,
    NONE,
    RECURRENT_MIXERS,
    WITH_ATTENTION,
    WITH_MLP,
    WITH_ROPE,
    ExpertKeys,
    LayerSpec,
    RecurrentKeys,
    RopeScaling,
    SparsityConfig,
    VariantKeys,
    repeating,
)

InitMethod = Literal[
    "normal",
    "scaled_normal",
    "single_residual_scaled_normal",
    "small_init",
    "wang_init",
    "xavier_uniform",
    "xavier_normal",
    "orthogonal",
    "scaled_orthogonal",
]
Activation = Literal[
    "gelu", "relu", "softsign", "swish", "mish", "silu", "geglu", "geglu_tanh", "reglu", "swiglu", "bilinear", "glu"
]
GATED_ACTIVATIONS = ("geglu", "geglu_tanh", "reglu", "swiglu", "bilinear", "glu")

Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
TokenIds = Annotated[tuple[Annotated[int, Field(ge=0)], ...], AfterValidator(lambda ids: tuple(sorted(set(ids))))]

WIDTH_KEYS = ("ffn_hidden_size", "intermediate_size", "expansion_factor")
"""Three ways to state the MLP's width, of which a config may use one."""

TOKEN_ROWS = ".adapter.rows"
"""With `embed` or `head` before it, the name of the parameter that is added to the rows of `trainable_token_ids`."""

_EPSILON_KEYS = {"rmsnorm": "rms_norm_epsilon", "scalenorm": "scalenorm_epsilon"}
_INIT_METHODS_WITH_STD = {"normal", "scaled_normal", "single_residual_scaled_normal"}


def _with_norm(*norms: str) -> ActiveWhen:
    return ActiveWhen(lambda model: model.norm in norms, lambda model: f"`norm` is {model.norm}")


def _with_custom_class(key: str) -> ActiveWhen:
    return ActiveWhen(lambda model: any(map(is_import_string, getattr(model, key))), f"`{key}` names no class")


_WITH_LORA = ActiveWhen(lambda model: model.lora_rank, "`lora_rank` is not set")
_WITH_FROZEN_WEIGHTS = ActiveWhen(lambda model: model.has_frozen_weights, "nothing is frozen")
_WITH_GELU = ActiveWhen(lambda model: model.activation == "gelu", lambda model: f"`activation` is {model.activation}")
_WITH_FEED_FORWARD = ActiveWhen(lambda model: not model.is_feed_forward_free, NO_MLP)
_WITH_PARALLEL_RESIDUAL = ActiveWhen(
    lambda model: model.gpt_j_residual, "needs `gpt_j_residual`", report_inherited=True
)
_WITH_NORMAL_INIT = ActiveWhen(
    lambda model: model.init_methods & _INIT_METHODS_WITH_STD,
    lambda model: f"not used by {' or '.join(sorted(model.init_methods))}",
)

# Recurrent layers take their default sizes from the keys of attention and of the MLP, which keeps those keys active.
_WITH_HEADS = ActiveWhen(lambda model: not model.is_attention_free or DELTA_NET in model.layer_kinds, NO_ATTENTION)
_WITH_MLP_WIDTH = ActiveWhen(lambda model: not model.is_mlp_free or _channel_mix_has_default_width(model), NO_MLP)
_WITH_EXPANSION = ActiveWhen(lambda model: _WITH_MLP_WIDTH.condition(model) or _mamba_has_default_width(model), NO_MLP)

# These narrow the architecture further, and give no notice.
_FOR_ATTENTION = ArchitectureWhen(lambda model: not model.is_attention_free)
_FOR_DENSE_MLP = ArchitectureWhen(lambda model: not (model.is_mlp_free or model.is_all_moe))
_FOR_LM_HEAD = ArchitectureWhen(lambda model: not model.reward_head)


class BaseSize(Section):
    """The size of muP's base model. A size that is left out equals the model's own."""

    hidden_size: Count | None = None
    """The base model's hidden size. Its other widths are assumed to scale in proportion."""
    num_layers: Count | None = None
    """The base model's number of layers."""
    head_dim: Count | None = None
    """The base model's head dimension, if that differs from this model's."""


class MupKeys(Section):
    """The keys of muP and CompleteP."""

    shared_markers: ClassVar[tuple[object, ...]] = (IgnoredBy.INFERENCE,)

    mup_base: Annotated[BaseSize | None, TRAINING_ONLY] = None
    """The size of the base model on which the hyperparameters were tuned. Setting it enables [muP](mup.md), which
    transfers them to this model."""
    use_mup: Annotated[bool | None, TRAINING_ONLY] = None
    """Set to `false` to ignore `mup_base`, for a comparison without muP."""

    @property
    def base_size(self) -> BaseSize:
        """The base size in effect. It is empty when muP is off."""
        if self.mup_base and self.use_mup is not False:
            return self.mup_base
        return BaseSize()


class TuningKeys(Section):
    """The keys that train only a part of a model: LoRA adapters, and frozen weights."""

    shared_markers: ClassVar[tuple[object, ...]] = (IgnoredBy.INFERENCE,)

    lora_rank: Annotated[Count | None, Limit(2**16)] = None
    """Enables [LoRA](lora.md): freeze the model, and train adapters of this rank on the layers' weight matrices."""
    lora_alpha: Annotated[Positive | None, _WITH_LORA] = None
    """LoRA's alpha: an adapter's output is scaled by `lora_alpha / lora_rank`. By default twice the rank."""
    lora_targets: Annotated[Patterns, _WITH_LORA] = ("blocks",)
    """The weight matrices that get an adapter, as [name patterns](lora.md#patterns)."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1), TRAINING_ONLY, Affects.DROPOUT, _WITH_LORA] = 0.0
    """The dropout probability on each adapter's input."""
    freeze: Annotated[Patterns, TRAINING_ONLY, Affects.UPDATES] = ()
    """The weights to freeze, as name patterns."""
    unfreeze: Annotated[Patterns, TRAINING_ONLY, Affects.UPDATES, _WITH_FROZEN_WEIGHTS] = ()
    """The weights to train even though `freeze` or `lora_rank` would freeze them, as name patterns."""
    trainable_token_ids: Annotated[TokenIds | None, _WITH_FROZEN_WEIGHTS] = None
    """The tokens whose rows are trained in an otherwise frozen embedding or LM head. By default, [added tokens, and
    control tokens that the loaded model never trained](lora.md#new-tokens). `[]` trains none."""

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_rank or self.trainable_token_ids)

    @property
    def lora_scale(self) -> float:
        """The multiplier on an adapter's output."""
        if self.lora_alpha and self.lora_rank:
            return self.lora_alpha / self.lora_rank
        return 2.0

    @property
    def has_frozen_weights(self) -> bool:
        return bool(self.lora_rank or self.freeze)

    def freezes(self, name: str) -> bool:
        """Return whether the parameter with this name is frozen."""
        if name.endswith(TOKEN_ROWS):
            # Single rows are trained only where the whole matrix is frozen.
            return not self.freezes(f"{name.removesuffix(TOKEN_ROWS)}.weight")
        if matches_any(name, ["adapter", "score"]):
            # Adapters and a reward head are new, so LoRA trains them.
            return matches_any(name, self.freeze)
        if matches_any(name, self.unfreeze):
            return False
        return bool(self.lora_rank) or matches_any(name, self.freeze)


FULL_TRAINING = {key: field.default for key, field in TuningKeys.model_fields.items()}
"""The values of the `TuningKeys` under which all weights are trained and there are no adapters."""


class ModelConfig(MupKeys, TuningKeys, RecurrentKeys, ExpertKeys, VariantKeys):
    """Model"""

    num_layers: Annotated[Count, Limit(10_000)]
    """The number of transformer layers (blocks)."""
    hidden_size: Annotated[Count, Limit(2**20)]
    """The hidden size: the width of the residual stream."""
    num_attention_heads: Annotated[Count, Limit(2**12), _FOR_ATTENTION]
    """The number of attention (query) heads."""
    num_kv_heads: Annotated[Count | None, Limit(2**12), WITH_ATTENTION] = None
    """The number of key and value heads, for grouped-query attention (GQA). 1 gives multi-query attention. By default,
    one per query head."""
    head_dim: Annotated[Count | None, Limit(2**16), _WITH_HEADS, _FOR_ATTENTION] = None
    """The head dimension. By default `hidden_size / num_attention_heads`."""
    max_position_embeddings: Annotated[Count, ArchitectureWhen(lambda model: model.pos_emb == "learned")]
    """The model's maximum context length, in tokens."""
    attention_config: tuple[str, ...] = ("global",)
    """The token mixer of each layer, as a list that repeats, or in GPT-NeoX's form `[[[kind, ...], repeats], ...]`.
    `global` and `flash` both mean attention. `local` is block-local attention, which `sparsity_config` configures.
    `mamba`, `gated_delta_net` and `rwkv` are [recurrent](recurrent.md). `package.module:Class` is [a custom
    layer](extending.md)."""
    mixer_options: Annotated[dict[str, JsonValue], _with_custom_class("attention_config")] = {}  # noqa: RUF012
    """Keyword arguments for a custom mixer class."""
    mlp_config: tuple[str, ...] = ("auto",)
    """The feed-forward type of each layer, in the same form as `attention_config`: `mlp`, `moe`, RWKV's `channel_mix`,
    `none` or `package.module:Class`. `auto` chooses from the layer's mixer and the MoE keys."""
    mlp_options: Annotated[dict[str, JsonValue], _with_custom_class("mlp_config")] = {}  # noqa: RUF012
    """Keyword arguments for a custom feed-forward class."""
    ffn_hidden_size: Annotated[Count | None, Limit(2**24), _WITH_MLP_WIDTH, _FOR_DENSE_MLP] = None
    """The exact hidden size of the MLP. Hugging Face calls this `intermediate_size`."""
    intermediate_size: Annotated[Count | None, Limit(2**24), _WITH_EXPANSION, FOLDED] = None
    """The hidden size of the MLP by GPT-NeoX's rule, under which a gated MLP gets about a third of this value. Use
    `ffn_hidden_size` to set the size exactly."""
    expansion_factor: Annotated[Positive | None, Limit(2**10), _WITH_EXPANSION, FOLDED] = None
    """`intermediate_size` as a multiple of `hidden_size`. By default 4."""
    mlp_multiple_of: Annotated[Count, Limit(2**20), WITH_MLP, FOLDED] = 1
    """Round the MLP size that follows from `intermediate_size` up to a multiple of this."""
    activation: Annotated[Activation, WITH_MLP] = "gelu"
    """The MLP's activation function. `geglu` (GeGLU), `geglu_tanh`, `reglu`, `swiglu` (SwiGLU), `bilinear` and `glu`
    are gated. `geglu_tanh` uses the tanh approximation of GELU."""
    bias_gelu_fusion: Annotated[bool, _WITH_GELU, WITH_MLP] = False
    """Use the tanh approximation for `gelu`, as this key does in GPT-NeoX."""
    norm: Literal["layernorm", "rmsnorm", "non_parametric_layernorm", "scalenorm"] = "layernorm"
    """The normalisation layer: LayerNorm, RMSNorm, LayerNorm without parameters, or ScaleNorm."""
    layernorm_epsilon: Annotated[Positive, _with_norm("layernorm", "non_parametric_layernorm")] = 1e-5
    """The epsilon of `layernorm` and `non_parametric_layernorm`."""
    rms_norm_epsilon: Annotated[Positive, _with_norm("rmsnorm")] = 1e-8
    """The epsilon of RMSNorm."""
    scalenorm_epsilon: Annotated[Positive, _with_norm("scalenorm")] = 1e-8
    """The epsilon of ScaleNorm."""
    use_qk_layernorm: Annotated[bool, WITH_ATTENTION] = False
    """QK norm: normalise each query and key head before RoPE is applied."""
    pos_emb: Literal["learned", "rotary", "alibi", "sinusoidal", "rpe", "none"] = "learned"
    """The position embedding. `rotary` is RoPE, `alibi` is ALiBi, and `rpe` is T5's learned relative position bias."""
    rotary_pct: Annotated[Fraction, WITH_ROPE, _FOR_ATTENTION] = 1.0
    """The fraction of the head dimension that RoPE is applied to."""
    rotary_emb_base: Annotated[Positive, WITH_ROPE, _FOR_ATTENTION, EXTENDS_CONTEXT] = 10000.0
    """The RoPE base, which Hugging Face calls `rope_theta`."""
    rope_scaling: Annotated[RopeScaling | None, WITH_ROPE, _FOR_ATTENTION, EXTENDS_CONTEXT] = None
    """RoPE scaling for a longer context, such as YaRN: `{rope_type: yarn, factor: 4}`."""
    sliding_window_width: Annotated[Count | None, WITH_ATTENTION, EXTENDS_CONTEXT] = None
    """Sliding window attention: each token attends to this many tokens, including itself."""
    sliding_window_excludes_self: Annotated[bool, FOLDED] = False
    """Let each token attend to itself plus `sliding_window_width` earlier tokens, as in GPT-NeoX. Loading a GPT-NeoX
    checkpoint sets this."""
    gpt_j_residual: Annotated[bool, _WITH_FEED_FORWARD] = False
    """Parallel residual, as in GPT-J: attention and the MLP both read the layer's input."""
    gpt_j_tied: Annotated[bool, _WITH_PARALLEL_RESIDUAL, ArchitectureWhen(_WITH_FEED_FORWARD.condition)] = False
    """With `gpt_j_residual`, attention and the MLP share one norm."""
    no_weight_tying: Annotated[bool, _FOR_LM_HEAD] = False
    """Untie the LM head from the input embedding, so that it has its own weights."""
    use_bias_in_attn_linear: Annotated[bool, WITH_ATTENTION] = True
    """Use biases in the attention projections."""
    use_bias_in_attn_output: Annotated[bool | None, WITH_ATTENTION] = None
    """Use a bias in the attention output projection. By default it follows `use_bias_in_attn_linear`."""
    use_bias_in_mlp: Annotated[bool, WITH_MLP, _FOR_DENSE_MLP] = True
    """Use biases in the MLP."""
    use_bias_in_head: Annotated[bool, _FOR_LM_HEAD] = False
    """Use a bias in the LM head, as GPT-J does."""
    reward_head: bool = False
    """Replace the LM head with a reward head, which outputs one score per token. `train_impl: rm` sets this."""
    reward_pad_token_id: Annotated[Step | None, ArchitectureWhen(lambda model: model.reward_head)] = None
    """The reward is read at the last token that does not have this id, as in `transformers`. Loading a classifier sets
    it. By default, the reward is read at the very last token."""
    make_vocab_size_divisible_by: Annotated[
        Count, Limit(2**20), ArchitectureWhen(lambda model: model.padded_vocab_size is None)
    ] = 128
    """A new model's vocabulary is padded to a multiple of this value times `model_parallel_size`."""
    padded_vocab_size: Annotated[Count | None, Limit(2**24)] = None
    """The number of rows in the embedding. By default the loaded model's, or else the tokenizer's size after
    padding."""
    init_method: Annotated[InitMethod, TRAINING_ONLY, Affects.INITIAL_WEIGHTS] = "normal"
    """The weight initialisation of the embeddings, the LM head and each layer's input projections."""
    output_layer_init_method: Annotated[InitMethod, TRAINING_ONLY, Affects.INITIAL_WEIGHTS] = "scaled_normal"
    """The weight initialisation of each layer's output projections."""
    init_method_std: Annotated[Positive, TRAINING_ONLY, Affects.INITIAL_WEIGHTS, _WITH_NORMAL_INIT] = 0.02
    """The base standard deviation of the `normal` initialisation methods."""
    hidden_dropout: Annotated[NonNegative, TRAINING_ONLY, Affects.DROPOUT] = 0.0
    """The dropout probability on the embedding and on each residual branch."""
    attention_dropout: Annotated[NonNegative, TRAINING_ONLY, Affects.DROPOUT, WITH_ATTENTION] = 0.0
    """The dropout probability on the attention probabilities."""

    def __hash__(self) -> int:
        return hash((self.num_layers, self.hidden_size))  # the option dicts are not hashable

    @classmethod
    def training_only_keys(cls) -> set[str]:
        return {key for key in cls.model_fields if TRAINING_ONLY in cls.markers_of(key)}

    # Layers

    @property
    def layers(self) -> list[LayerSpec]:
        return list(_layer_specs(self))

    def layer(self, index: int) -> LayerSpec:
        """Return the spec of one layer, from the lists that repeat through the model."""
        kind = repeating(self.attention_config, index)
        mixer = MIXER_KINDS.get(kind, kind)
        feed_forward = repeating(self.mlp_config, index)
        if feed_forward == "auto":
            feed_forward = RECURRENT_MIXERS.get(mixer, "auto")
        if feed_forward == "auto":
            feed_forward = MOE if self.has_experts(index) else MLP
        if mixer != ATTENTION:
            return LayerSpec(mixer, feed_forward, window=None)

        spec = LayerSpec(mixer, feed_forward, window=None, rotary="usual" if self.uses_rope(index) else "none")
        if kind == "local":
            sparsity = self.sparsity_config or SparsityConfig()
            return replace(spec, window=sparsity.window, window_step=sparsity.block)
        if self.uses_sliding_window(index):
            spec = replace(spec, window=self.window_width)
            if self.sliding_rotary_emb_base and self.uses_rope(index):
                spec = replace(spec, rotary="sliding")
        return spec

    def uses_sliding_window(self, index: int) -> bool:
        """Return whether `sliding_window_layers` selects a layer, even if `sliding_window_width` is not set."""
        return repeating(self.sliding_window_layers or (True,), index)

    def uses_rope(self, index: int) -> bool:
        return self.pos_emb == "rotary" and repeating(self.rotary_layers or (True,), index)

    @property
    def layer_kinds(self) -> set[str]:
        """The kinds of mixer and of feed-forward that occur in the model."""
        return {kind for layer in self.layers for kind in (layer.mixer, layer.feed_forward)}

    @property
    def recurrent_mixers(self) -> set[str]:
        return self.layer_kinds & RECURRENT_MIXERS.keys()

    @property
    def custom_code(self) -> list[str]:
        """The import strings of the user's classes that building this model would import."""
        return sorted(filter(is_import_string, {*self.attention_config, *self.mlp_config}))

    @property
    def has_attention(self) -> bool:
        return any(layer.mixer == ATTENTION for layer in self.layers)

    @property
    def has_moe_layers(self) -> bool:
        return any(layer.feed_forward == MOE for layer in self.layers)

    @property
    def is_all_moe(self) -> bool:
        return all(layer.feed_forward == MOE for layer in self.layers)

    @property
    def is_attention_free(self) -> bool:
        """Whether all mixers are recurrent. A user's class may read any key, so a model with one does not count."""
        return not self.custom_code and all(layer.mixer in RECURRENT_MIXERS for layer in self.layers)

    @property
    def is_mlp_free(self) -> bool:
        """Whether this is a recurrent model with no MLP, experts or user's class. It may have RWKV's channel mix."""
        if self.custom_code or not self.recurrent_mixers:
            return False
        return all(layer.feed_forward in (NONE, CHANNEL_MIX) for layer in self.layers)

    @property
    def is_feed_forward_free(self) -> bool:
        """Whether this is a recurrent model with no feed-forward of any kind."""
        return self.is_mlp_free and CHANNEL_MIX not in self.layer_kinds

    # Attention

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_attention_heads

    @property
    def qk_head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def v_head_dim(self) -> int:
        if self.latent_kv_rank and self.latent_value_head_dim:
            return self.latent_value_head_dim
        return self.qk_head_dim

    @property
    def attention_output_bias(self) -> bool:
        if self.use_bias_in_attn_output is None:
            return self.use_bias_in_attn_linear
        return self.use_bias_in_attn_output

    @property
    def window_width(self) -> int | None:
        """The number of tokens in the sliding window, including the query's own."""
        if self.sliding_window_width and self.sliding_window_excludes_self:
            return self.sliding_window_width + 1
        return self.sliding_window_width

    @property
    def query_scale(self) -> float:
        """The factor on the queries that turns the kernels' 1 / sqrt(head_dim) into `attention_scale`."""
        if not self.attention_scale:
            return 1.0
        scale = self.attention_scale * math.sqrt(self.qk_head_dim)
        return 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale

    @property
    def alters_scores(self) -> bool:
        """Whether attention adds a bias to its logits or soft-caps them."""
        return self.pos_emb in ("alibi", "rpe") or self.attention_softcap is not None

    # Positions

    @property
    def rotary_dim(self) -> int:
        """The number of channels in each head that RoPE is applied to."""
        if self.pos_emb != "rotary":
            return 0
        return int(self.qk_head_dim * self.rotary_pct)

    @property
    def longrope_threshold(self) -> int | None:
        """The length beyond which LongRoPE uses its long factors for a whole sequence, including the first tokens."""
        scaling = self.rope_scaling
        if scaling is None or scaling.rope_type != "longrope":
            return None
        return scaling.original_max_position_embeddings or self.max_position_embeddings

    @property
    def relative_position_weights(self) -> int:
        """The number of weights in the table of T5's relative position bias, which all layers share."""
        if self.pos_emb == "rpe" and self.has_attention:
            return self.rpe_num_buckets * self.num_attention_heads
        return 0

    # MLP, norms and embeddings

    @property
    def gated(self) -> bool:
        return self.activation in GATED_ACTIVATIONS

    @property
    def mlp_width(self) -> int:
        """The hidden size of the MLP. In a gated MLP, the gate and the up projection each have this size."""
        if self.ffn_hidden_size:
            return self.ffn_hidden_size
        width = self.intermediate_size or int((self.expansion_factor or 4) * self.hidden_size)
        if self.gated:
            # GPT-NeoX's rule: the gate and the up projection share two thirds of the nominal size.
            width = (2 * width // 3) // 2
        return math.ceil(width / self.mlp_multiple_of) * self.mlp_multiple_of

    @property
    def epsilon_key(self) -> str:
        """The key that holds the epsilon of this model's kind of norm."""
        return _EPSILON_KEYS.get(self.norm, "layernorm_epsilon")

    @property
    def norm_epsilon(self) -> float:
        return float(getattr(self, self.epsilon_key))

    @property
    def init_methods(self) -> set[str]:
        return {self.init_method, self.output_layer_init_method}

    @property
    def ties_head(self) -> bool:
        """Whether the LM head shares its weights with the input embedding."""
        return not (self.no_weight_tying or self.reward_head)

    @property
    def vocab_rows(self) -> int:
        """`padded_vocab_size`, for code that runs once the tokenizer or the loaded model has settled it."""
        if self.padded_vocab_size is None:
            raise ValueError("padded_vocab_size is not known yet")
        return self.padded_vocab_size

    # Modified copies

    def with_vocabulary(self, tokenizer_size: int, tensor_parallel_size: int = 1) -> "ModelConfig":
        """Return a copy in which `padded_vocab_size` is set. A value that is already known stays."""
        multiple = self.make_vocab_size_divisible_by * tensor_parallel_size
        rows = self.padded_vocab_size or math.ceil(tokenizer_size / multiple) * multiple
        return self.model_copy(update={"padded_vocab_size": rows})

    def without_adapters(self) -> "ModelConfig":
        """Return a copy with no adapters and no frozen weights."""
        return self.model_copy(update=FULL_TRAINING)

    def one_block_of_each_kind(self) -> "ModelConfig":
        """Return the shallowest model that has each distinct `LayerSpec` of this one."""
        indices = {spec: index for index, spec in enumerate(self.layers)}.values()
        update = {
            "num_layers": len(indices),
            "attention_config": tuple(repeating(self.attention_config, index) for index in indices),
            "mlp_config": tuple(self.layer(index).feed_forward for index in indices),
            "sliding_window_layers": tuple(map(self.uses_sliding_window, indices)),
            "rotary_layers": tuple(map(self.uses_rope, indices)),
        }
        return self.model_copy(update=update)


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a glob pattern matches whole parts of a dotted name. `blocks.1` does not match `blocks.10`."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


@lru_cache(maxsize=8)  # A cache on the instance would be inherited by its modified copies.
def _layer_specs(model: ModelConfig) -> tuple[LayerSpec, ...]:
    return tuple(map(model.layer, range(model.num_layers)))


def _channel_mix_has_default_width(model: ModelConfig) -> bool:
    return CHANNEL_MIX in model.layer_kinds and not model.ffn_dim


def _mamba_has_default_width(model: ModelConfig) -> bool:
    return MAMBA in model.layer_kinds and not model.mamba_inner_size
