"""The keys of a mixture of experts."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from megatron.config.section import TRAINING_ONLY, Count, NonNegative, Positive, Section, Step

if TYPE_CHECKING:
    from megatron.config.model import ModelConfig

MOE = "moe"


class ExpertKeys(Section):
    """A part of ModelConfig."""

    moe_num_experts: Count = 1
    """The number of experts. A value above 1 replaces the MLP with a [mixture of experts (MoE)](experts.md)."""
    moe_top_k: Count = 1
    """The number of experts that each token is routed to."""
    moe_expert_interval: Count = 1
    """One layer in this many is an MoE layer."""
    moe_first_layer: Step = 0
    """The index of the first MoE layer, counted from 0."""
    moe_ffn_hidden_size: Count | None = None
    """The hidden size of each expert. By default the MLP's."""
    moe_use_bias: bool = False
    """Use biases in the routed experts."""
    moe_shared_ffn_hidden_size: Step = 0
    """The hidden size of a shared expert, which processes every token. 0 means no shared expert."""
    moe_shared_expert_gate: bool = False
    """Multiply the shared expert's output by a learned sigmoid gate."""
    moe_router_type: Literal["sinkhorn", "topk"] = "sinkhorn"
    """The routing algorithm. `topk` picks the experts with the highest scores. During training, `sinkhorn` first
    balances the scores over each sample."""
    moe_router_score: Literal["softmax", "sigmoid"] | None = None
    """The function that converts router logits to scores. By default `softmax`, except for `sinkhorn` with `moe_top_k:
    1`, which uses `sigmoid`."""
    moe_renormalize: bool = False
    """Normalise the selected experts' scores so that they sum to 1."""
    moe_routed_scale: Positive = 1.0
    """A multiplier on the selected experts' scores, applied after `moe_renormalize`."""
    moe_num_groups: Count = 1
    """Group-limited routing: divide the experts into this many groups. Groups are ranked by the sum of their two
    highest scores."""
    moe_top_groups: Count = 1
    """Each token selects its experts from only this many of the highest-ranked groups."""
    moe_choice_bias: bool = False
    """Auxiliary-loss-free load balancing. Each expert has a bias that is added to its score for selection only. After
    each step, the bias moves to counter the expert's load."""
    moe_bias_update_rate: Annotated[NonNegative, TRAINING_ONLY] = 0.001
    """How much the bias of `moe_choice_bias` changes in one step."""
    moe_loss_coeff: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """The weight of each layer's auxiliary load-balancing loss. That loss is 1 when the load is even. A loaded MoE
    model [keeps its own value](experts.md#fine-tuning-a-pretrained-moe)."""
    moe_z_loss_coeff: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """The weight of each layer's router z-loss, which keeps the router logits small."""
    moe_jitter_eps: Annotated[Annotated[float, Field(ge=0, lt=1)] | None, TRAINING_ONLY] = None
    """Router jitter: during training, multiply the router's input by uniform noise from 1 - eps to 1 + eps."""

    def has_experts(self, layer: int) -> bool:
        """Where `mlp_config` leaves the choice open."""
        since_first = layer - self.moe_first_layer
        return self.moe_num_experts > 1 and since_first >= 0 and since_first % self.moe_expert_interval == 0

    @property
    def router_score(self) -> str:
        single_sinkhorn = self.moe_router_type == "sinkhorn" and self.moe_top_k == 1
        return self.moe_router_score or ("sigmoid" if single_sinkhorn else "softmax")

    @property
    def limits_groups(self) -> bool:
        return self.moe_top_groups < self.moe_num_groups


def expert_layers(model: "ModelConfig") -> list[int]:
    return [number for number, layer in enumerate(model.layers) if layer.feed_forward == MOE]


def expert_width(model: "ModelConfig") -> int:
    return model.moe_ffn_hidden_size or model.mlp_width


def aux_loss_ratio(model: "ModelConfig") -> float:
    """`router_aux_loss_coef` of `transformers` over the `moe_loss_coeff` that is as strong.

    Under an even load, its one loss for all layers is top-k. Deepy's is 1 in each layer, and they are added up.
    """
    return len(expert_layers(model)) / model.moe_top_k


def expert_meaning(model: "ModelConfig") -> tuple[dict[str, Any], dict[str, bool]]:
    """For `ModelConfig.meaning`: the keys to spell out, and whether keys are in use."""
    sparse = len(expert_layers(model))
    if not sparse:
        return {}, dict.fromkeys(ExpertKeys.model_fields, False)
    spelt_out = {
        "moe_ffn_hidden_size": expert_width(model),
        "moe_router_score": model.router_score,
        "moe_num_groups": model.moe_num_groups if model.limits_groups else 1,
    }
    in_use = {
        **dict.fromkeys(("moe_expert_interval", "moe_first_layer"), False),  # in `mlp_config`
        "moe_router_type": False,  # but for the scores, it decides only how the router is trained
        "moe_top_groups": model.limits_groups,
        "moe_shared_expert_gate": model.moe_shared_ffn_hidden_size > 0,
    }
    if sparse == model.num_layers:
        in_use |= dict.fromkeys(("ffn_hidden_size", "use_bias_in_mlp"), False)
    return spelt_out, in_use
