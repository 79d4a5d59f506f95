"""The keys by which one family's attention, norms and logits depart from the plain transformer's."""

from typing import Literal

from megatron.config.section import Count, Positive, Section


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
