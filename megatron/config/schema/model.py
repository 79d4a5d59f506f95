"""The keys of muP and CompleteP, and the models that they cannot scale.

The keys that train only part of a model: adapters, and frozen weights.

The architecture.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from megatron.config.schema.base import (
    TRAINING_ONLY,
    Affects,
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
    MIXER_KINDS,
    MLP,
    NONE,
    RECURRENT_MIXERS,
    ExpertKeys,
    LayerSpec,
    RecurrentKeys,
    RopeScaling,
    SparsityConfig,
    VariantKeys,
    repeating,
)


class BaseSize(Section):
    """A size that is left out is taken to be the model's own."""

    hidden_size: Count | None = None
    """The base model's hidden size. Its other widths are assumed to scale in proportion."""
    num_layers: Count | None = None
    """The base model's number of layers."""
    head_dim: Count | None = None
    """The base model's head dimension, if that differs from this model's."""


class MupKeys(Section):
    """A part of ModelConfig."""

    shared_markers = (IgnoredBy.INFERENCE,)

    mup_base: Annotated[BaseSize | None, TRAINING_ONLY] = None
    """The size of the base model on which the hyperparameters were tuned. Setting it enables [muP](mup.md), which
    transfers them to this model."""
    use_mup: Annotated[bool | None, TRAINING_ONLY] = None
    """Set to `false` to ignore `mup_base`, for a comparison without muP."""

    @property
    def base_size(self) -> BaseSize:
        return self.mup_base if self.mup_base and self.use_mup is not False else BaseSize()


Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
TokenIds = Annotated[tuple[Annotated[int, Field(ge=0)], ...], AfterValidator(lambda ids: tuple(sorted(set(ids))))]

TOKEN_ROWS = ".adapter.rows"
"""After `embed` or `head`, it names what is added to the rows of `trainable_token_ids`."""


class TuningKeys(Section):
    """A part of ModelConfig."""

    shared_markers = (IgnoredBy.INFERENCE,)

    lora_rank: Annotated[Count | None, Limit(2**16)] = None
    """Enables [LoRA](lora.md): freeze the model, and train adapters of this rank on the layers' weight matrices."""
    lora_alpha: Positive | None = None
    """LoRA's alpha: an adapter's output is scaled by `lora_alpha / lora_rank`. By default twice the rank."""
    lora_targets: Patterns = ("blocks",)
    """The weight matrices that get an adapter, as [name patterns](lora.md#patterns)."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1), TRAINING_ONLY, Affects.DROPOUT] = 0.0
    """The dropout probability on each adapter's input."""
    freeze: Annotated[Patterns, TRAINING_ONLY, Affects.UPDATES] = ()
    """The weights to freeze, as name patterns."""
    unfreeze: Annotated[Patterns, TRAINING_ONLY, Affects.UPDATES] = ()
    """The weights to train even though `freeze` or `lora_rank` would freeze them, as name patterns."""
    trainable_token_ids: TokenIds | None = None
    """The tokens whose rows are trained in an otherwise frozen embedding or LM head. By default, [added tokens, and
    control tokens that the loaded model never trained](lora.md#new-tokens). `[]` trains none."""

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_rank or self.trainable_token_ids)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 2.0

    @property
    def has_frozen_weights(self) -> bool:
        return bool(self.lora_rank or self.freeze)

    def freezes(self, name: str) -> bool:
        if name.endswith(TOKEN_ROWS):  # they train where the whole matrix does not
            return not self.freezes(f"{name.removesuffix(TOKEN_ROWS)}.weight")
        # Adapters and a reward model's score are new, so LoRA trains them.
        old = not matches_any(name, ["adapter", "score"])
        frozen = bool(self.lora_rank and old) or matches_any(name, self.freeze)
        return frozen and not (old and matches_any(name, self.unfreeze))


FULL_TRAINING = {key: field.default for key, field in TuningKeys.model_fields.items()}


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """A pattern stands for whole parts of a dotted name, so `blocks.1` does not match `blocks.10`."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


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

_EPSILON_KEYS = {"rmsnorm": "rms_norm_epsilon", "scalenorm": "scalenorm_epsilon"}


class ModelConfig(MupKeys, TuningKeys, RecurrentKeys, ExpertKeys, VariantKeys):
    """Model"""

    num_layers: Annotated[Count, Limit(10_000)]
    """The number of transformer layers (blocks)."""
    hidden_size: Annotated[Count, Limit(2**20)]
    """The hidden size: the width of the residual stream."""
    num_attention_heads: Annotated[Count, Limit(2**12)]
    """The number of attention (query) heads."""
    num_kv_heads: Annotated[Count | None, Limit(2**12)] = None
    """The number of key and value heads, for grouped-query attention (GQA). 1 gives multi-query attention. By default,
    one per query head."""
    head_dim: Annotated[Count | None, Limit(2**16)] = None
    """The head dimension. By default `hidden_size / num_attention_heads`."""
    max_position_embeddings: Count
    """The model's maximum context length, in tokens."""
    attention_config: tuple[str, ...] = ("global",)
    """The token mixer of each layer, as a list that repeats, or in GPT-NeoX's form `[[[kind, ...], repeats], ...]`.
    `global` and `flash` both mean attention. `local` is block-local attention, which `sparsity_config` configures.
    `mamba`, `gated_delta_net` and `rwkv` are [recurrent](recurrent.md). `package.module:Class` is [a custom
    layer](extending.md)."""
    mixer_options: dict[str, JsonValue] = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for a custom mixer class."""
    mlp_config: tuple[str, ...] = ("auto",)
    """The feed-forward type of each layer, in the same form as `attention_config`: `mlp`, `moe`, RWKV's `channel_mix`,
    `none` or `package.module:Class`. `auto` chooses from the layer's mixer and the MoE keys."""
    mlp_options: dict[str, JsonValue] = {}  # noqa: RUF012
    """Keyword arguments for a custom feed-forward class."""
    ffn_hidden_size: Annotated[Count | None, Limit(2**24)] = None
    """The exact hidden size of the MLP. Hugging Face calls this `intermediate_size`."""
    intermediate_size: Annotated[Count | None, Limit(2**24)] = None
    """The hidden size of the MLP by GPT-NeoX's rule, under which a gated MLP gets about a third of this value. Use
    `ffn_hidden_size` to set the size exactly."""
    expansion_factor: Annotated[Positive | None, Limit(2**10)] = None
    """`intermediate_size` as a multiple of `hidden_size`. By default 4."""
    mlp_multiple_of: Annotated[Count, Limit(2**20)] = 1
    """Round the MLP size that follows from `intermediate_size` up to a multiple of this."""
    activation: Activation = "gelu"
    """The MLP's activation function. `geglu` (GeGLU), `geglu_tanh`, `reglu`, `swiglu` (SwiGLU), `bilinear` and `glu`
    are gated. `geglu_tanh` uses the tanh approximation of GELU."""
    bias_gelu_fusion: bool = False
    """Use the tanh approximation for `gelu`, as this key does in GPT-NeoX."""
    norm: Literal["layernorm", "rmsnorm", "non_parametric_layernorm", "scalenorm"] = "layernorm"
    """The normalisation layer: LayerNorm, RMSNorm, LayerNorm without parameters, or ScaleNorm."""
    layernorm_epsilon: Positive = 1e-5
    """The epsilon of `layernorm` and `non_parametric_layernorm`."""
    rms_norm_epsilon: Positive = 1e-8
    """The epsilon of RMSNorm."""
    scalenorm_epsilon: Positive = 1e-8
    """The epsilon of ScaleNorm."""
    use_qk_layernorm: bool = False
    """QK norm: normalise each query and key head before RoPE is applied."""
    pos_emb: Literal["learned", "rotary", "alibi", "sinusoidal", "rpe", "none"] = "learned"
    """The position embedding. `rotary` is RoPE, `alibi` is ALiBi, and `rpe` is T5's learned relative position bias."""
    rotary_pct: Fraction = 1.0
    """The fraction of the head dimension that RoPE is applied to."""
    rotary_emb_base: Positive = 10000.0
    """The RoPE base, which Hugging Face calls `rope_theta`."""
    rope_scaling: RopeScaling | None = None
    """RoPE scaling for a longer context, such as YaRN: `{rope_type: yarn, factor: 4}`."""
    sliding_window_width: Count | None = None
    """Sliding window attention: each token attends to this many tokens, including itself."""
    sliding_window_excludes_self: bool = False
    """Let each token attend to itself plus `sliding_window_width` earlier tokens, as in GPT-NeoX. Loading a GPT-NeoX
    checkpoint sets this."""
    gpt_j_residual: bool = False
    """Parallel residual, as in GPT-J: attention and the MLP both read the layer's input."""
    gpt_j_tied: bool = False
    """With `gpt_j_residual`, attention and the MLP share one norm."""
    no_weight_tying: bool = False
    """Untie the LM head from the input embedding, so that it has its own weights."""
    use_bias_in_attn_linear: bool = True
    """Use biases in the attention projections."""
    use_bias_in_attn_output: bool | None = None
    """Use a bias in the attention output projection. By default it follows `use_bias_in_attn_linear`."""
    use_bias_in_mlp: bool = True
    """Use biases in the MLP."""
    use_bias_in_head: bool = False
    """Use a bias in the LM head, as GPT-J does."""
    reward_head: bool = False
    """Replace the LM head with a reward head, which outputs one score per token. `train_impl: rm` sets this."""
    reward_pad_token_id: Step | None = None
    """The reward is read at the last token that does not have this id, as in `transformers`. Loading a classifier sets
    it. By default, the reward is read at the very last token."""
    make_vocab_size_divisible_by: Annotated[Count, Limit(2**20)] = 128
    """A new model's vocabulary is padded to a multiple of this value times `model_parallel_size`."""
    padded_vocab_size: Annotated[Count | None, Limit(2**24)] = None
    """The number of rows in the embedding. By default the loaded model's, or else the tokenizer's size after
    padding."""
    init_method: Annotated[InitMethod, TRAINING_ONLY, Affects.INITIAL_WEIGHTS] = "normal"
    """The weight initialisation of the embeddings, the LM head and each layer's input projections."""
    output_layer_init_method: Annotated[InitMethod, TRAINING_ONLY, Affects.INITIAL_WEIGHTS] = "scaled_normal"
    """The weight initialisation of each layer's output projections."""
    init_method_std: Annotated[Positive, TRAINING_ONLY, Affects.INITIAL_WEIGHTS] = 0.02
    """The base standard deviation of the `normal` initialisation methods."""
    hidden_dropout: Annotated[NonNegative, TRAINING_ONLY, Affects.DROPOUT] = 0.0
    """The dropout probability on the embedding and on each residual branch."""
    attention_dropout: Annotated[NonNegative, TRAINING_ONLY, Affects.DROPOUT] = 0.0
    """The dropout probability on the attention probabilities."""

    def __hash__(self) -> int:
        return hash((self.num_layers, self.hidden_size))  # the options are not hashable

    def layer(self, number: int) -> LayerSpec:
        kind, feed_forward = repeating(self.attention_config, number), repeating(self.mlp_config, number)
        mixer = MIXER_KINDS.get(kind, kind)
        if feed_forward == "auto":
            feed_forward = RECURRENT_MIXERS.get(mixer, "auto")
        if feed_forward == "auto":
            feed_forward = "moe" if self.has_experts(number) else MLP
        if mixer != ATTENTION:
            return LayerSpec(mixer, feed_forward, None)
        spec = LayerSpec(mixer, feed_forward, None, rotary="usual" if self.uses_rope(number) else "none")
        if kind == "local":
            sparsity = self.sparsity_config or SparsityConfig()
            return replace(spec, window=sparsity.window, window_step=sparsity.block)
        if not self.uses_sliding_window(number):
            return spec
        own_base = self.sliding_rotary_emb_base and self.uses_rope(number)
        return replace(spec, window=self.window_width, rotary="sliding" if own_base else spec.rotary)

    def uses_sliding_window(self, number: int) -> bool:
        return repeating(self.sliding_window_layers or (True,), number)

    def uses_rope(self, number: int) -> bool:
        return self.pos_emb == "rotary" and repeating(self.rotary_layers or (True,), number)

    @property
    def window_width(self) -> int | None:
        """The tokens that a token attends to, itself included."""
        if self.sliding_window_width and self.sliding_window_excludes_self:
            return self.sliding_window_width + 1
        return self.sliding_window_width

    @property
    def layers(self) -> list[LayerSpec]:
        return list(_layers_of(self))

    @property
    def layer_kinds(self) -> set[str]:
        """The kinds of mixer and of feed-forward that occur in the model."""
        return {kind for layer in self.layers for kind in (layer.mixer, layer.feed_forward)}

    @property
    def has_attention(self) -> bool:
        return any(layer.mixer == ATTENTION for layer in self.layers)

    @property
    def recurrent_mixers(self) -> set[str]:
        return self.layer_kinds & RECURRENT_MIXERS.keys()

    # A user's own class may read any key, so the next three are false for a model that has one.

    @property
    def is_attention_free(self) -> bool:
        """Whether all mixers are recurrent."""
        return not self.custom_code and all(layer.mixer in RECURRENT_MIXERS for layer in self.layers)

    @property
    def is_mlp_free(self) -> bool:
        """Whether this is a recurrent model with no MLP and no experts. It may have RWKV's channel mix."""
        if self.custom_code or not self.recurrent_mixers:
            return False
        return all(layer.feed_forward in (NONE, CHANNEL_MIX) for layer in self.layers)

    @property
    def is_feed_forward_free(self) -> bool:
        """Whether this is a recurrent model with no feed-forward of any kind."""
        return self.is_mlp_free and CHANNEL_MIX not in self.layer_kinds

    def one_block_of_each_kind(self) -> "ModelConfig":
        numbers = {spec: number for number, spec in enumerate(self.layers)}.values()
        lists = {
            "attention_config": tuple(repeating(self.attention_config, number) for number in numbers),
            "mlp_config": tuple(self.layer(number).feed_forward for number in numbers),
            "sliding_window_layers": tuple(map(self.uses_sliding_window, numbers)),
            "rotary_layers": tuple(map(self.uses_rope, numbers)),
        }
        return self.model_copy(update={"num_layers": len(numbers), **lists})

    def without_adapters(self) -> "ModelConfig":
        """And with nothing frozen."""
        return self.model_copy(update=FULL_TRAINING)

    @property
    def ties_head(self) -> bool:
        return not (self.no_weight_tying or self.reward_head)

    @property
    def custom_code(self) -> list[str]:
        """The import strings that building this model would follow."""
        return sorted(filter(is_import_string, {*self.attention_config, *self.mlp_config}))

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_attention_heads

    @property
    def qk_head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_dim(self) -> int:
        return int(self.qk_head_dim * self.rotary_pct) if self.pos_emb == "rotary" else 0

    @property
    def v_head_dim(self) -> int:
        return (self.latent_kv_rank and self.latent_value_head_dim) or self.qk_head_dim

    @property
    def query_scale(self) -> float:
        """What turns the kernels' own scale of the scores into `attention_scale`."""
        gain = self.attention_scale * math.sqrt(self.qk_head_dim) if self.attention_scale else 1.0
        return 1.0 if math.isclose(gain, 1, rel_tol=1e-6) else gain

    @property
    def alters_scores(self) -> bool:
        """Whether attention does more to its scores than scale and mask them."""
        return self.pos_emb in ("alibi", "rpe") or self.attention_softcap is not None

    @property
    def relative_position_weights(self) -> int:
        used = self.pos_emb == "rpe" and any(layer.mixer == ATTENTION for layer in self.layers)
        return self.rpe_num_buckets * self.num_attention_heads * used

    @property
    def longrope_threshold(self) -> int | None:
        """The length beyond which all of a sequence is turned at other frequencies, its first tokens too."""
        scaling = self.rope_scaling
        if scaling is None or scaling.rope_type != "longrope":
            return None
        return scaling.original_max_position_embeddings or self.max_position_embeddings

    @property
    def gated(self) -> bool:
        return self.activation in GATED_ACTIVATIONS

    @property
    def mlp_width(self) -> int:
        if self.ffn_hidden_size:
            return self.ffn_hidden_size
        nominal = self.intermediate_size or int((self.expansion_factor or 4) * self.hidden_size)
        width = (2 * nominal // 3) // 2 if self.gated else nominal
        return math.ceil(width / self.mlp_multiple_of) * self.mlp_multiple_of

    @property
    def norm_epsilon(self) -> float:
        return float(getattr(self, self.epsilon_key))

    @property
    def epsilon_key(self) -> str:
        return _EPSILON_KEYS.get(self.norm, "layernorm_epsilon")

    @property
    def attention_output_bias(self) -> bool:
        return self.use_bias_in_attn_linear if self.use_bias_in_attn_output is None else self.use_bias_in_attn_output

    @property
    def vocab_rows(self) -> int:
        if self.padded_vocab_size is None:
            raise ValueError("padded_vocab_size is not known yet")
        return self.padded_vocab_size

    @classmethod
    def training_only_keys(cls) -> set[str]:
        return {key for key, field in cls.model_fields.items() if TRAINING_ONLY in field.metadata}

    def with_vocabulary(self, tokenizer_size: int, tensor_parallel_size: int = 1) -> "ModelConfig":
        """Fill in `padded_vocab_size` unless it is known already."""
        multiple = self.make_vocab_size_divisible_by * tensor_parallel_size
        rows = self.padded_vocab_size or math.ceil(tokenizer_size / multiple) * multiple
        return self.model_copy(update={"padded_vocab_size": rows})


@lru_cache(maxsize=8)  # not on the instance, whose copies would inherit it
def _layers_of(model: ModelConfig) -> tuple[LayerSpec, ...]:
    return tuple(map(model.layer, range(model.num_layers)))
