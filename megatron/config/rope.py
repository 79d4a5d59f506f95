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
    """The method."""
    factor: Positive
    """How many times longer than the original length the context becomes, also if the model is stretched already."""
    original_max_position_embeddings: Count | None = None
    """The length before stretching, for all but `linear`. By default the loaded model's, before any stretch."""
    beta_fast: Positive = 32.0
    """`yarn`: channels that turn more often than this over the original length are left alone."""
    beta_slow: Positive = 1.0
    """`yarn`: channels that turn less often than this are stretched in full."""
    attention_factor: Positive | None = None
    """Multiplies cosine and sine. By default 0.1 ln(factor) + 1 for `yarn`, and for `longrope` the square root of
    1 + ln(factor) / ln(original length)."""
    truncate: bool = True
    """`yarn`: round the two boundary channels outwards."""
    low_freq_factor: Positive = 1.0
    """`llama3`: wavelengths above the original length divided by this are stretched in full."""
    high_freq_factor: Positive = 4.0
    """`llama3`: wavelengths below the original length divided by this are left alone."""
    short_factor: tuple[Positive, ...] | None = None
    """`longrope`: what each pair of channels is stretched by, in a sequence that fits the original length."""
    long_factor: tuple[Positive, ...] | None = None
    """`longrope`: the same for a longer sequence."""

    def in_use(self, max_position_embeddings: int) -> dict[str, Any]:
        """The entries that the method reads and that are not at their default, with the original length filled in."""
        values = {_ORIGINAL: max_position_embeddings} | self.model_dump(mode="json", exclude_defaults=True)
        return {key: values[key] for key in ("rope_type", *KEYS_BY_METHOD[self.rope_type]) if key in values}
