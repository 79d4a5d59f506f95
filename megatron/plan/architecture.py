"""Check a config's model against the stored model that it loads, and count the weights that it trains.

Stored weights must never run as a different model. A new run may make only these changes to the architecture:

- extend the context, through RoPE scaling or a sliding window;
- add LoRA adapters or a reward head;
- upcycle a dense model into an MoE, whose experts start as copies of its MLPs.

A resumed run may make none. Either may rename users' own classes.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from megatron.config.architecture import architecture_differences, expert_layers, expert_width
from megatron.config.objective_checks import holds_reference
from megatron.config.schema.base import EXTENDS_CONTEXT, is_import_string
from megatron.config.schema.layers import MLP, MOE, ExpertKeys
from megatron.config.schema.model import FULL_TRAINING, ModelConfig
from megatron.config.schema.run import RunConfig, keys_with
from megatron.cost.model import stage_layers
from megatron.messages import UserError

if TYPE_CHECKING:
    from megatron.checkpoint.stored import StoredModel

# The modules outside the blocks, by their names in `LanguageModel`.
_FIRST_STAGE_MODULES = ("embed", "positions", "contexts")
_LAST_STAGE_MODULES = ("final_norm", "head", "score")


def inheritable_keys(stored: ModelConfig) -> dict[str, Any]:
    """Return the keys that a config need not repeat when it loads this model."""
    return stored.model_dump(mode="json", exclude=stored.training_only_keys())


def check_same_architecture(wanted: ModelConfig, stored: ModelConfig, source: str, resuming: bool) -> list[str]:
    """Refuse an architecture that differs from the stored one. Return notices for the differences that are allowed."""
    wanted = wanted.model_copy(update={"padded_vocab_size": wanted.padded_vocab_size or stored.padded_vocab_size})
    notices = []
    context_changes = []
    refused = {}
    for key, (old, new) in architecture_differences(stored, wanted).items():
        change = f"{key} is {old} there and {new} here"
        if key in ("attention_config", "mlp_config") and _without_class_names(old) == _without_class_names(new):
            # The names and shapes of the weights must still fit when they are loaded.
            notices.append(f"the classes in `{key}` are taken for those of {source}: {change}.")
        elif key in keys_with(EXTENDS_CONTEXT) and not resuming:
            context_changes.append(change)
        else:
            refused[key] = change

    if refused:
        if resuming:
            hint = "Restore the keys, or choose a new `save`."
        elif refused.keys() <= {*FULL_TRAINING, "reward_head"}:
            hint = "To start a new run from its weights, set `finetune: true`."
        else:
            hint = "Leave those keys out to take its own."
        differences = "; ".join(refused.values())
        raise UserError(f"the config's architecture differs from that of {source}: {differences}.\n{hint}")
    if context_changes:
        notices.append(f"the context settings differ from those of {source}: {'; '.join(context_changes)}.")
    return notices


def _without_class_names(kinds: Sequence[str]) -> list[str | None]:
    return [None if is_import_string(kind) else kind for kind in kinds]


# Upcycling


def upcycling_defaults(stored: ModelConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys under which copies of an MLP compute what it did. Empty unless `given` adds experts."""
    num_experts = given.get("moe_num_experts") or given.get("num_experts")
    if expert_layers(stored) or num_experts in (None, 1):
        return {}
    return {"moe_renormalize": True, "moe_use_bias": stored.use_bias_in_mlp}


def without_experts(model: ModelConfig) -> ModelConfig:
    """Return the dense model that `model` would be upcycled from."""
    feed_forwards = tuple(MLP if layer.feed_forward == MOE else layer.feed_forward for layer in model.layers)
    defaults = {key: field.default for key, field in ExpertKeys.model_fields.items()}
    return model.model_copy(update={**defaults, "mlp_config": feed_forwards})


def check_upcycling(wanted: ModelConfig, dense: ModelConfig, source: str) -> str:
    """Refuse experts that cannot be copies of the dense model's MLPs. Return a notice that describes the upcycling."""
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


# Adapters and frozen weights


def without_new_modules(model: ModelConfig, stored: ModelConfig) -> ModelConfig:
    """Return `model` without its adapters, and without a reward head that `stored` lacks."""
    return model.without_adapters().model_copy(update={"reward_head": stored.reward_head and model.reward_head})


def check_trained_weights(model: ModelConfig, num_stages: int) -> None:
    """Refuse keys that name weights which do not exist, or that leave a pipeline stage nothing to train."""
    max_id = max(model.trainable_token_ids or [0])
    if max_id >= model.vocab_rows:
        raise UserError(f"`trainable_token_ids` has the id {max_id}, and the model has only {model.vocab_rows} rows.")
    if not model.has_frozen_weights:
        return
    from megatron.model import LanguageModel
    from megatron.model.lora import validate_patterns

    module = LanguageModel(model)
    validate_patterns(module, module.shard_specs(), model)
    if not module.trainable_specs():
        raise UserError("`freeze` leaves no weight to train. Narrow it, or name some in `unfreeze`.")
    for stage in range(num_stages):
        if not count_weights(model, stage, num_stages)["trained"]:
            raise UserError(
                f"all weights of pipeline stage {stage} are frozen, and each stage must train some. "
                "Freeze less, or lower `pipe_parallel_size`."
            )


def check_base_model_is_kept(config: RunConfig, continued: "StoredModel") -> None:
    """Refuse to continue where trained weights would pass for those of LoRA's base model or of the reference model."""
    from megatron.checkpoint.views import has_lost_reference

    newly_frozen = sorted(set(continued.config.unfreeze) - set(config.model.unfreeze))
    if config.model.lora_rank and newly_frozen:
        raise UserError(
            f"{continued.source} has trained {newly_frozen[0]!r} beside its adapters. Keep that in `unfreeze`, or "
            "start a new run from it with `finetune: true`."
        )
    if holds_reference(config) and has_lost_reference(continued):
        raise UserError(
            f"this run needs the reference that {continued.source} was trained against, and it holds none. Use "
            "`precompute_model_name` or `dpo_reference_free`, or start a new run from it with `finetune: true`."
        )


def count_weights(model: ModelConfig, stage: int = 0, num_stages: int = 1) -> Counter[str]:
    """Count a pipeline stage's weights under `trained` and `frozen`. `adapters` is the part that LoRA adds."""
    modules = {f"blocks.{layer}" for layer in stage_layers(model, num_stages)[stage]}
    if stage == 0:
        modules.update(_FIRST_STAGE_MODULES)
    if stage == num_stages - 1:
        modules.update(_LAST_STAGE_MODULES)
        if model.ties_head:
            modules.add("embed")  # the last stage holds its own copy
    total: Counter[str] = Counter()
    for module, counts in _count_weights_by_module(model).items():
        if module in modules:
            total += counts
    return total


def parameter_specs(model: ModelConfig) -> Mapping[str, Any]:
    """Build the model on the meta device, and return each parameter's `ShardSpec` by name. This imports torch."""
    from megatron.model import LanguageModel

    return LanguageModel(model).shard_specs()


@lru_cache(maxsize=8)
def _count_weights_by_module(model: ModelConfig) -> dict[str, Counter[str]]:
    """Count the weights of each block, such as `blocks.3`, and of each other top-level module."""
    by_module: dict[str, Counter[str]] = {}
    for name, spec in parameter_specs(model).items():
        parts = name.split(".")
        if name.startswith("blocks."):
            module = ".".join(parts[:2])
        else:
            module = parts[0]
        counts = by_module.setdefault(module, Counter())
        counts["trained" if spec.trainable else "frozen"] += spec.local_size
        if ".adapter." in name:
            counts["adapters"] += spec.local_size
    return by_module
