"""The keys that train only part of a model: adapters, and frozen weights."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from megatron.config.section import TRAINING_ONLY, Count, Positive, Section

Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
TokenIds = Annotated[tuple[Annotated[int, Field(ge=0)], ...], AfterValidator(lambda ids: tuple(sorted(set(ids))))]

TOKEN_ROWS = ".adapter.rows"
"""After `embed` or `head`, it names what is added to the rows of `trainable_token_ids`."""


class TuningKeys(Section):
    """A part of ModelConfig."""

    lora_rank: Count | None = None
    """Enables [LoRA](lora.md): freeze the model, and train adapters of this rank on the layers' weight matrices."""
    lora_alpha: Positive | None = None
    """LoRA's alpha: an adapter's output is scaled by `lora_alpha / lora_rank`. By default twice the rank."""
    lora_targets: Patterns = ("blocks",)
    """The weight matrices that get an adapter, as [name patterns](lora.md#patterns)."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1), TRAINING_ONLY] = 0.0
    """The dropout probability on each adapter's input."""
    freeze: Annotated[Patterns, TRAINING_ONLY] = ()
    """The weights to freeze, as name patterns."""
    unfreeze: Annotated[Patterns, TRAINING_ONLY] = ()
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
    def trains_in_part(self) -> bool:
        return bool(self.lora_rank or self.freeze)

    def freezes(self, name: str) -> bool:
        if name.endswith(TOKEN_ROWS):  # they train where the whole matrix does not
            return not self.freezes(f"{name.removesuffix(TOKEN_ROWS)}.weight")
        # Adapters and a reward model's score are new, so LoRA trains them.
        old = not matches(name, ["adapter", "score"])
        frozen = bool(self.lora_rank and old) or matches(name, self.freeze)
        return frozen and not (old and matches(name, self.unfreeze))


TRAINING_ALL = {key: field.default for key, field in TuningKeys.model_fields.items()}


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern stands for whole parts of a dotted name, so `blocks.1` does not match `blocks.10`."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)
