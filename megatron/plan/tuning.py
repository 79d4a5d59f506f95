"""Which of a model's weights a run trains, and what it adds to the model that it starts from."""

from collections import Counter
from functools import lru_cache
from typing import TYPE_CHECKING

from megatron.config.cost import stage_layers
from megatron.config.model import ModelConfig
from megatron.config.objective_checks import holds_reference
from megatron.config.root import RunConfig
from megatron.messages import UserError

if TYPE_CHECKING:
    from megatron.checkpoint import StoredModel

_FIRST_STAGE, _LAST_STAGE = ("embed", "positions", "contexts"), ("final_norm", "head", "score")


def before_tuning(model: ModelConfig, stored: ModelConfig) -> ModelConfig:
    """Without the adapters and the reward head, which a new run may add to any model."""
    return model.without_adapters().model_copy(update={"reward_head": stored.reward_head and model.reward_head})


def check_trained_weights(model: ModelConfig, stages: int) -> None:
    if (last := max(model.trainable_token_ids or [0])) >= model.vocab_rows:
        raise UserError(f"`trainable_token_ids` has the id {last}, and the model has only {model.vocab_rows} rows.")
    if not model.trains_in_part:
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
    from megatron.checkpoint.adapted import has_lost_reference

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
