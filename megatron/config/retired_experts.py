"""The keys of the mixture of experts that GPT-NeoX had until May 2025."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Literal

from megatron.config.errors import Report
from megatron.config.neox_keys import Alias
from megatron.config.schema.base import NonNegative, Section
from megatron.config.schema.layers import ExpertKeys

if TYPE_CHECKING:
    from megatron.config.schema.model import ModelConfig

RENAMED = {"num_experts": Alias("moe_num_experts", 1), "expert_interval": Alias("moe_expert_interval")}
NO_EXPERTS = "only for a model with experts"
_IDLE = {
    "Deepy drops no token": ("moe_train_capacity_factor", "moe_eval_capacity_factor", "moe_min_capacity"),
    "Deepy has one way to run experts": ("use_tutel", "create_moe_param_group", "enable_expert_tensor_parallelism"),
    "only for `moe_type: deepspeed`": ("moe_use_residual",),
}


class RetiredExpertKeys(Section):
    """A part of RetiredConfig."""

    moe_type: Literal["megablocks", "deepspeed"] = "megablocks"
    """In an MoE model, `deepspeed` is refused."""
    moe_glu: bool = False
    """Use gated experts. It needs a gated `activation`, which gates the experts even without this key."""
    moe_token_dropping: bool = False
    """In an MoE model, `true` is refused."""
    moe_train_capacity_factor: NonNegative = 1.0
    """Ignored, because no token is dropped."""
    moe_eval_capacity_factor: NonNegative = 1.0
    """Ignored, because no token is dropped."""
    moe_min_capacity: NonNegative = 4
    """Ignored, because no token is dropped."""
    moe_use_residual: bool = True
    """Ignored. It belongs to `moe_type: deepspeed`."""
    use_tutel: bool = False
    """Ignored."""
    create_moe_param_group: bool = True
    """Ignored."""
    enable_expert_tensor_parallelism: bool = False
    """Ignored. The experts are always sharded across the tensor parallel ranks."""


def check_retired_experts(model: ExpertKeys, gated: bool, old: RetiredExpertKeys, report: Report) -> None:
    changed = [key for key, field in RetiredExpertKeys.model_fields.items() if getattr(old, key) != field.default]
    if model.moe_num_experts == 1:
        for key in changed:
            report.ignore(key, NO_EXPERTS)
        return
    for reason, keys in _IDLE.items():
        for key in filter(changed.__contains__, keys):
            report.ignore(key, reason)
    if old.moe_type == "deepspeed":
        text = "`moe_type: deepspeed` is a mixture that Deepy does not have. For the nearest one, replace it with"
        report.refuse("moe_type", f"{text} `moe_router_type: topk` and `moe_loss_coeff: 0.01`.")
    if old.moe_token_dropping:
        report.refuse("moe_token_dropping", "`moe_token_dropping` cannot be honoured: Deepy drops no token. Remove it.")
    if old.moe_glu and not gated:
        report.refuse("moe_glu", "`moe_glu` needs a gated `activation`, such as swiglu, which gates every MLP.")


def with_dated_interval(model: "ModelConfig", given: Collection[str], report: Report) -> "ModelConfig":
    """The GPT-NeoX that had these keys gave every second block experts. A loaded model's own interval holds."""
    dated = sorted({*RENAMED, *RetiredExpertKeys.model_fields}.intersection(given))
    is_stated = "expert_interval" in given or "moe_expert_interval" in model.model_fields_set
    if not dated or is_stated or model.moe_num_experts == 1 or "auto" not in model.mlp_config:
        return model
    report.remark(
        f"every second block has experts, as in the GPT-NeoX that `{dated[0]}` is from. `moe_expert_interval: 1` "
        "gives them to all"
    )
    return model.model_copy(update={"moe_expert_interval": 2})
