"""The keys by which one family's attention, norms and logits depart from the plain transformer's."""

from typing import TYPE_CHECKING, Any, Literal

from megatron.config.layers import ATTENTION, repeating, shortest_pattern
from megatron.config.section import Count, Positive, Section

if TYPE_CHECKING:
    from megatron.config.model import ModelConfig


class SparsityConfig(Section):
    """What a `local` layer sees."""

    block: Count = 16
    """Tokens in a block. Blocks count from the start of a document."""
    num_local_blocks: Count = 4
    """A token sees its own block up to itself, and half this many blocks before it, as in GPT-NeoX."""

    @property
    def window(self) -> int:
        return (self.num_local_blocks // 2 + 1) * self.block


class VariantKeys(Section):
    """A part of ModelConfig."""

    sliding_window_layers: tuple[bool, ...] | None = None
    """Which blocks have `sliding_window_width`, as a list that repeats, such as `[true, false]`. By default all."""
    sliding_rotary_emb_base: Positive | None = None
    """Those blocks turn with this base instead of `rotary_emb_base`, and without `rope_scaling`."""
    rotary_layers: tuple[bool, ...] | None = None
    """Which blocks have rotary positions, as a list that repeats. By default all."""
    sparsity_config: SparsityConfig | None = None
    """The window of the `local` blocks of `attention_config`."""
    rpe_num_buckets: Count = 32
    """`pos_emb: rpe` learns a score for this many ranges of distance. The first half are single distances."""
    rpe_max_distance: Count = 128
    """The distance from which on all share the last of those ranges."""
    qk_norm_across_heads: bool = False
    """With `use_qk_layernorm`, normalise all heads of a token together, with a gain for each channel of each."""
    clip_qkv: Positive | None = None
    """Keep queries, keys and values within plus or minus this, after any norm."""
    attention_scale: Positive | None = None
    """Multiplies attention's scores. By default one over the square root of `head_dim`."""
    attention_softcap: Positive | None = None
    """A score s becomes cap x tanh(s / cap)."""
    attention_output_gate: bool = False
    """Multiply each head's result by the sigmoid of a further projection of the block's input."""
    latent_kv_rank: Count | None = None
    """Turns on DeepSeek's latent attention: keys and values come from a normalised vector of this width, and all
    heads share the rotary part of their key."""
    latent_query_rank: Count | None = None
    """In latent attention, queries too come from a normalised vector, of this width."""
    latent_value_head_dim: Count | None = None
    """In latent attention, the width of a head's value. By default `head_dim`, which it may not exceed."""
    norm_placement: Literal["before", "after", "both"] = "before"
    """Whether a block normalises each branch's input, its result, or both."""
    zero_centered_gains: bool = False
    """A norm's gain is 1 + its stored weight, and is applied in fp32."""
    scale_embeddings: bool = False
    """Multiply the embeddings by the square root of `hidden_size`."""
    logit_softcap: Positive | None = None
    """A logit z becomes cap x tanh(z / cap)."""


def variant_meaning(model: "ModelConfig") -> tuple[dict[str, Any], dict[str, bool]]:
    """For `ModelConfig.meaning`: the keys to spell out, and whether keys are in use."""
    rotary, latent = model.pos_emb == "rotary", model.latent_kv_rank is not None
    attending = [number for number, layer in enumerate(model.layers) if layer.mixer == ATTENTION]
    windowed = [number for number in attending if repeating(model.attention_config, number) == "global"]
    sliding = [model.slides(number) for number in windowed]
    own_base = model.sliding_rotary_emb_base if rotary and any(sliding) else None
    if own_base == model.rotary_emb_base and not model.rope_scaling:
        own_base = None
    spelt_out = {
        "sliding_window_width": model.sliding_window_width if any(sliding) else None,
        "sliding_window_layers": shortest_pattern(sliding),
        "sliding_rotary_emb_base": own_base,
        "rotary_layers": shortest_pattern([model.turns(number) for number in attending]),
        "sparsity_config": (model.sparsity_config or SparsityConfig()).model_dump(),
        # Other formats give the scale as a formula, whose last digits must not make another model of it.
        "attention_scale": None if model.query_gain == 1 else float(f"{model.attention_scale:.6g}"),
        "latent_value_head_dim": model.value_width,
    }
    in_use = {
        "sliding_window_layers": bool(spelt_out["sliding_window_width"] or own_base),
        **dict.fromkeys(("sliding_rotary_emb_base", "rotary_layers"), rotary),
        "sparsity_config": "local" in model.attention_config,
        **dict.fromkeys(("rpe_num_buckets", "rpe_max_distance"), model.pos_emb == "rpe"),
        "qk_norm_across_heads": model.use_qk_layernorm,
        **dict.fromkeys(("latent_query_rank", "latent_value_head_dim"), latent),
    }
    return spelt_out, in_use
