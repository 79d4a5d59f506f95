"""The keys of a mixture of experts."""

from typing import TYPE_CHECKING, Any

from megatron.config.section import Section

if TYPE_CHECKING:
    from megatron.config.model import ModelConfig


class ExpertKeys(Section):
    """A part of ModelConfig."""

    def has_experts(self, layer: int) -> bool:
        """Where `mlp_config` leaves the choice open."""
        return False


def expert_meaning(model: "ModelConfig") -> tuple[dict[str, Any], dict[str, bool]]:
    """For `ModelConfig.meaning`: the keys to spell out, and whether keys are in use."""
    return {}, dict.fromkeys(ExpertKeys.model_fields, any(layer.feed_forward == "moe" for layer in model.layers))
