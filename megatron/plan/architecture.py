"""Keeps stored weights from being run as a different model.

What it means to load a dense model into a config with experts.

Which of a model's weights a run trains, and what it adds to the model that it starts from.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from megatron.config.architecture import architecture_differences, expert_layers, expert_width
from megatron.config.build import RunConfig
from megatron.config.objective_checks import holds_reference
from megatron.config.schema.base import is_import_string
from megatron.config.schema.layers import MLP, MOE, ExpertKeys
from megatron.config.schema.model import FULL_TRAINING, ModelConfig
from megatron.cost.model import stage_layers
from megatron.messages import UserError

if TYPE_CHECKING:
    from megatron.checkpoint.stored import StoredModel


# Changing these on purpose is how a model's context is extended.
_CONTEXT_KEYS = ("rope_scaling", "rotary_emb_base", "sliding_window_width", "sliding_rotary_emb_base")


def inheritable_keys(stored: ModelConfig) -> dict[str, Any]:
    """The keys that a config need not repeat when it loads this model."""
    return stored.model_dump(mode="json", exclude=stored.training_only_keys())


def check_same_architecture(wanted: ModelConfig, stored: ModelConfig, source: str, resuming: bool) -> list[str]:
    """Refuse a difference, or return a notice for one that a new run may make."""
    wanted = wanted.model_copy(update={"padded_vocab_size": wanted.padded_vocab_size or stored.padded_vocab_size})
    changes = {
        key: f"{key} is {old} there and {new} here"
        for key, (old, new) in architecture_differences(stored, wanted).items()
    }
    renamed = _renamed_classes(stored, wanted)
    allowed = {*renamed, *(() if resuming else _CONTEXT_KEYS)}
    if refused := [key for key in changes if key not in allowed]:
        remedy = "Restore the keys, or choose a new `save`." if resuming else "Leave those keys out to take its own."
        if not resuming and {*refused} <= {*FULL_TRAINING, "reward_head"}:
            remedy = "To start a new run from its weights, set `finetune: true`."
        differences = "; ".join(changes[key] for key in refused)
        raise UserError(f"the config's architecture differs from that of {source}: {differences}.\n{remedy}")
    notices = [f"the classes in `{key}` are taken for those of {source}: {changes.pop(key)}." for key in renamed]
    return notices + [f"the context settings differ from those of {source}: {'; '.join(changes.values())}."] * bool(
        changes
    )


def _renamed_classes(stored: ModelConfig, wanted: ModelConfig) -> list[str]:
    """The keys that differ only in the names of users' own classes. The weights' names and shapes must still fit."""

    def anonymous(kinds: Sequence[str]) -> list[str | None]:
        return [None if is_import_string(kind) else kind for kind in kinds]

    lists = {
        key: pair
        for key, pair in architecture_differences(stored, wanted).items()
        if key in ("attention_config", "mlp_config")
    }
    return [key for key, (old, new) in lists.items() if anonymous(old) == anonymous(new)]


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


_FIRST_STAGE, _LAST_STAGE = ("embed", "positions", "contexts"), ("final_norm", "head", "score")


def before_tuning(model: ModelConfig, stored: ModelConfig) -> ModelConfig:
    """Without the adapters and the reward head, which a new run may add to any model."""
    return model.without_adapters().model_copy(update={"reward_head": stored.reward_head and model.reward_head})


def check_trained_weights(model: ModelConfig, stages: int) -> None:
    if (last := max(model.trainable_token_ids or [0])) >= model.vocab_rows:
        raise UserError(f"`trainable_token_ids` has the id {last}, and the model has only {model.vocab_rows} rows.")
    if not model.has_frozen_weights:
        return
    from megatron.model import LanguageModel
    from megatron.model.lora import validate_patterns

    validate_patterns(whole := LanguageModel(model), whole.shard_specs(), model)
    if not whole.trainable_specs():
        raise UserError("`freeze` leaves no weight to train. Narrow it, or name some in `unfreeze`.")
    for stage in range(stages):
        if not count_weights(model, stage, stages)["trained"]:
            raise UserError(
                f"all weights of pipeline stage {stage} are frozen, and each stage must train some. "
                "Freeze less, or lower `pipe_parallel_size`."
            )


def check_same_start(config: RunConfig, continued: "StoredModel") -> None:
    """Weights that have been trained must not come to pass for those of the model that the run started as."""
    from megatron.checkpoint.views import has_lost_reference

    if config.model.lora_rank and (dropped := sorted({*continued.config.unfreeze} - {*config.model.unfreeze})):
        raise UserError(
            f"{continued.source} has trained {dropped[0]!r} beside its adapters. Keep that in `unfreeze`, or start a "
            "new run from it with `finetune: true`."
        )
    if holds_reference(config) and has_lost_reference(continued):
        raise UserError(
            f"this run needs the reference that {continued.source} was trained against, and it holds none. Use "
            "`precompute_model_name` or `dpo_reference_free`, or start a new run from it with `finetune: true`."
        )


def count_weights(model: ModelConfig, stage: int = 0, stages: int = 1) -> Counter[str]:
    """Those of a pipeline stage that are `trained` or `frozen`, and among the trained the `adapters`."""
    parts: list[str] = [f"blocks.{layer}" for layer in stage_layers(model, stages)[stage]]
    parts += _FIRST_STAGE * (stage == 0) + (_LAST_STAGE + ("embed",) * model.ties_head) * (stage == stages - 1)
    return sum((counts for part, counts in _weights_by_part(model).items() if part in parts), Counter())


@lru_cache(maxsize=8)
def _weights_by_part(model: ModelConfig) -> dict[str, Counter[str]]:
    from megatron.model import LanguageModel

    parts: dict[str, Counter[str]] = {}
    for name, spec in LanguageModel(model).shard_specs().items():
        counts = parts.setdefault(".".join(name.split(".")[: 1 + name.startswith("blocks.")]), Counter())
        counts["trained" if spec.trainable else "frozen"] += spec.local_size
        counts["adapters"] += spec.local_size * (".adapter." in name)
    return parts
