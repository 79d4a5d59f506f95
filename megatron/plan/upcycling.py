"""What it means to load a dense model into a config with experts."""

from collections.abc import Mapping
from typing import Any

from megatron.config.experts import MOE, ExpertKeys, expert_layers, expert_width
from megatron.config.layers import MLP
from megatron.config.model import ModelConfig
from megatron.messages import UserError


def upcycling_defaults(stored: ModelConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keys under which copies of the MLP compute what it did. Empty unless `given` adds experts to the model."""
    experts = given.get("moe_num_experts") or given.get("num_experts")
    if expert_layers(stored) or experts in (None, 1):
        return {}
    return {"moe_renormalize": True, "moe_use_bias": stored.use_bias_in_mlp}


def without_experts(model: ModelConfig) -> ModelConfig:
    feed_forwards = tuple(MLP if layer.feed_forward == MOE else layer.feed_forward for layer in model.layers)
    defaults = {key: field.default for key, field in ExpertKeys.model_fields.items()}
    return model.model_copy(update={**defaults, "mlp_config": feed_forwards})


def check_upcycling(wanted: ModelConfig, dense: ModelConfig, source: str) -> str:
    """Refuse experts that cannot be copies of the MLP, or return a notice."""
    if expert_width(wanted) != dense.mlp_width:
        raise UserError(
            f"the experts start as copies of the MLPs of {source}, which are {dense.mlp_width} wide. "
            "Remove `moe_ffn_hidden_size`."
        )
    if dense.use_bias_in_mlp and not wanted.moe_use_bias:
        raise UserError(
            f"the experts start as copies of the MLPs of {source}, which have biases. Set `moe_use_bias: true`."
        )
    text = f"{source} is dense, so each of {wanted.moe_num_experts} experts starts as a copy of its block's MLP."
    if wanted.moe_renormalize and wanted.moe_routed_scale == 1:
        return text
    return f"{text} Their scores do not add up to 1, so the loss starts higher than that model's."
