"""Settings that a mixture of experts cannot work with, and its keys that are idle."""

from megatron.config.architecture import expert_layers, expert_width
from megatron.config.errors import Report
from megatron.config.layout import divisors
from megatron.config.neox_keys import NO_EXPERTS
from megatron.config.schema.layers import ExpertKeys
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.run import RunConfig
from megatron.config.validate import changed

_SIZE = "moe_expert_parallel_size"


def parallel_meant(parallel: ParallelConfig, model: ModelConfig, report: Report) -> ParallelConfig:
    """Older configs of dense models set an expert size, which must not constrain their ranks."""
    if parallel.moe_expert_parallel_size == 1 or expert_layers(model):
        return parallel
    report.ignore(_SIZE, NO_EXPERTS)
    return parallel.model_copy(update={_SIZE: 1})


def check_experts(config: RunConfig, report: Report) -> None:
    model, compute, sparse = config.model, config.compute, len(expert_layers(config.model))
    if not sparse and model.moe_num_experts > 1:
        text = f"`moe_num_experts` is {model.moe_num_experts}, but no block has experts."
        report.refuse("moe_num_experts", f"{text} Lower `moe_first_layer`, or put `moe` or `auto` in `mlp_config`.")
    elif not sparse:
        for key in changed(model, *ExpertKeys.model_fields):
            report.ignore(key, NO_EXPERTS)
    elif model.moe_num_experts == 1:
        report.refuse("mlp_config", "`moe` in `mlp_config` needs experts. Set `moe_num_experts` above 1.")
    else:
        _check_router(model, report)
        _name_idle_keys(model, report)
        check_expert_split(model, config.parallel, report)
        if compute.mlp_tile_tokens and sparse == model.num_layers:
            report.ignore("mlp_tile_tokens", "experts are not run in tiles")


def check_expert_split(model: ModelConfig, parallel: ParallelConfig, report: Report) -> None:
    experts, size, tensor = model.moe_num_experts, parallel.moe_expert_parallel_size, parallel.model_parallel_size
    if size == 1:
        if expert_layers(model) and expert_width(model) < tensor:
            text = f"`model_parallel_size` {tensor} is more than an expert's width."
            report.refuse("model_parallel_size", f"{text} Use at most {expert_width(model)}.")
        return
    if experts % (size * tensor):
        factor = f" x `model_parallel_size` {tensor}" * (tensor > 1)
        sizes = ", ".join(map(str, [1] if experts % tensor else divisors(experts // tensor)))
        text = f"`{_SIZE}` {size}{factor} does not divide `moe_num_experts` {experts}."
        report.refuse(_SIZE, f"{text} Sizes that work: {sizes}.")
    if not parallel.zero_optimization.is_native:
        text = f"`{_SIZE}` {size} does not work with ZeRO stage 3 or offload."
        report.refuse(_SIZE, f"{text} Use stage 1 or 2 without offload, or `{_SIZE}: 1`.")


def _check_router(model: ModelConfig, report: Report) -> None:
    experts, groups, chosen = model.moe_num_experts, model.moe_num_groups, model.moe_top_k
    if chosen > experts:
        report.refuse("moe_top_k", f"`moe_top_k` {chosen} is more than `moe_num_experts`. Use at most {experts}.")
    elif model.moe_top_groups > groups:
        text = f"`moe_top_groups` {model.moe_top_groups} is more than `moe_num_groups`."
        report.refuse("moe_top_groups", f"{text} Use at most {groups}.")
    elif experts % groups or (model.limits_groups and experts < 2 * groups):
        text = f"`moe_num_groups` {groups} does not divide {experts} experts into groups of two or more."
        report.refuse("moe_num_groups", f"{text} Numbers that work: {', '.join(map(str, divisors(experts)[:-1]))}.")
    elif chosen > (within := experts // groups * model.moe_top_groups):
        text = f"`moe_top_k` {chosen} is more than the {within} experts in the best groups."
        report.refuse("moe_top_k", f"{text} Lower it, or raise `moe_top_groups`.")
    if model.moe_router_type == "sinkhorn":
        for key in changed(model, "moe_choice_bias") + ["moe_num_groups"] * model.limits_groups:
            report.refuse(key, f"`{key}` does not work with Sinkhorn routing. Set `moe_router_type: topk`.")


def _name_idle_keys(model: ModelConfig, report: Report) -> None:
    conditions = {
        "`moe_choice_bias` is off": (not model.moe_choice_bias, ["moe_bias_update_rate"]),
        "there is no shared expert": (not model.moe_shared_ffn_hidden_size, ["moe_shared_expert_gate"]),
        "`mlp_config` places the experts": ("auto" not in model.mlp_config, ["moe_expert_interval", "moe_first_layer"]),
    }
    for reason, (idle, keys) in conditions.items():
        for key in changed(model, *keys) if idle else ():
            report.ignore(key, reason)


def moe_training_advice(model: ModelConfig) -> list[str]:
    """Settings under which a new router learns badly. A `topk` router is unbalanced by default, as in GPT-NeoX."""
    if not expert_layers(model):
        return []
    advice = []
    balanced = model.moe_loss_coeff or (model.moe_choice_bias and model.moe_bias_update_rate)
    chosen = "moe_loss_coeff" in model.model_fields_set
    if model.moe_router_type == "topk" and not (balanced or chosen):
        advice.append("nothing balances the experts' load. `moe_loss_coeff: 0.01` would.")
    if model.moe_renormalize and model.moe_top_k == 1:
        advice.append(
            "with `moe_renormalize` and one choice, every score is 1, so the text teaches the router nothing. "
            "Raise `moe_top_k`, or set `moe_renormalize: false`."
        )
    return advice
