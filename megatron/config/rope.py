"""The ways to stretch rotary positions."""

from typing import Any, Literal

from megatron.config.section import Count, Positive, Section

_ORIGINAL = "original_max_position_embeddings"
KEYS_BY_METHOD = {
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL, "beta_fast", "beta_slow", "attention_factor", "truncate"),
    "longrope": ("factor", _ORIGINAL, "short_factor", "long_factor", "attention_factor"),
}


class RopeScaling(Section):
    """Stretches rotary positions. Names and meanings are those of `transformers`."""

    rope_type: Literal["linear", "yarn", "llama3", "longrope"]
    """The scaling method: linear position interpolation, YaRN, Llama 3's method or LongRoPE."""
    factor: Positive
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

    def in_use(self, max_position_embeddings: int) -> dict[str, Any]:
        """The entries that the method reads and that are not at their default, with the original length filled in."""
        values = {_ORIGINAL: max_position_embeddings} | self.model_dump(mode="json", exclude_defaults=True)
        return {key: values[key] for key in ("rope_type", *KEYS_BY_METHOD[self.rope_type]) if key in values}
