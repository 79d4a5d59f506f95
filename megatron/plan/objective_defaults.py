"""Settles the keys whose default depends on the objective and on the model that a run starts from.

Each takes the user's value, else the checkpoint's if the run goes on, else the default. Checkpoints hold the result.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from megatron.config.experts import expert_layers
from megatron.config.objective_checks import without_noise
from megatron.config.root import RunConfig
from megatron.config.schema.objectives import PREFERENCES
from megatron.config.section import Section
from megatron.plan.continuation import stored_peak, with_peak

if TYPE_CHECKING:
    from megatron.checkpoint import StoredModel

# Adam's peak rate for tuning all weights. docs/training.md has the same table.
_SUPERVISED_RATE = 2e-5
_PREFERENCE_RATES = {"dpo": 1e-6, "kto": 1e-6, "rm": 1e-5}
_LORA_FACTOR = 10
# Lion moves every weight by the whole rate, and SGD by the rate times a clipped gradient. Muon is scaled to match Adam.
_OPTIMIZER_FACTORS = {"lion": 0.2, "sgd": 50}
_UPCYCLED_LOSS_COEFF = 0.01
_BALANCE_KEYS = ("moe_loss_coeff", "moe_z_loss_coeff", "moe_bias_update_rate")
_REQUIRED_BY_NEOX = ("num_layers", "hidden_size", "num_attention_heads")

_Section = TypeVar("_Section", bound=Section)


def with_objective_defaults(
    config: RunConfig, written: Mapping[str, Any], stored: "StoredModel | None", goes_on: bool, notices: list[str]
) -> RunConfig:
    """`written` holds the user's own keys, and `stored` is the model that the run starts or goes on from."""
    if stored is not None:
        if goes_on:
            rate = stored_peak(stored, config.optimizer.optimizer.params.lr)
            defaults = _as_it_began(config, stored)
        elif _is_neox_run(config, written, stored):
            rate = config.optimizer.optimizer.params.lr
            defaults = {"disable_dropout": config.optimizer.train_impl != "rm"}
        else:
            rate = max(tuning_rate(config), config.schedule.min_lr)
            defaults = _balance_defaults(config, stored)
        if "lr" not in config.optimizer.optimizer.params.model_fields_set:
            config = with_peak(config, rate)
        unwritten = {key: value for key, value in defaults.items() if written.get(key) is None}
        sections = {name: _with_own_keys(getattr(config, name), unwritten) for name in ("model", "optimizer", "data")}
        config = config.model_copy(update=sections)
    return without_noise(config, notices)


def tuning_rate(config: RunConfig) -> float:
    rate = _PREFERENCE_RATES.get(config.optimizer.train_impl, _SUPERVISED_RATE)
    rate *= _OPTIMIZER_FACTORS.get(config.optimizer.optimizer.type, 1)
    if config.model.lora_rank:
        rate *= _LORA_FACTOR
    return float(f"{rate:.3g}")  # so that writing the same number later is no change


def _is_neox_run(config: RunConfig, written: Mapping[str, Any], stored: "StoredModel") -> bool:
    """Whether GPT-NeoX could run this config on this checkpoint. Its DPO and KTO do not run."""
    from megatron.checkpoint.neox.reader import NeoXCheckpoint

    return (
        isinstance(stored, NeoXCheckpoint)
        and all(key in written for key in _REQUIRED_BY_NEOX)
        and config.optimizer.train_impl in ("normal", "rm")
        and not config.model.lora_rank
        and expert_layers(config.model) == expert_layers(stored.config)
    )


def _as_it_began(config: RunConfig, stored: "StoredModel") -> dict[str, Any]:
    """A checkpoint without `disable_dropout` was trained with noise, and at a batch of 1 with KTO's own baseline."""
    assert stored.progress is not None
    before = stored.settings
    defaults = {key: before[key] for key in _BALANCE_KEYS if key in before}
    objective = config.optimizer.train_impl
    if before.get("train_impl") != objective:
        return defaults
    if objective in PREFERENCES:
        defaults["disable_dropout"] = before.get("disable_dropout", False)
    if objective == "dpo" and config.data.precompute_model_name:
        defaults["precompute_model_id"] = before.get("precompute_model_id")
    if objective == "kto" and config.training.train_batch_size in (None, stored.progress.global_batch):
        defaults["kto_own_baseline"] = before.get("kto_own_baseline", stored.progress.global_batch == 1)
    return defaults


def _balance_defaults(config: RunConfig, stored: "StoredModel") -> dict[str, Any]:
    """A loaded mixture keeps its routers' losses, as in TRL, whose reward trainer alone has none."""
    model, objective = config.model, config.optimizer.train_impl
    if not expert_layers(model):
        return {}
    if not expert_layers(stored.config):
        needs_loss = model.moe_router_type == "topk" and not model.moe_choice_bias
        return {"moe_loss_coeff": _UPCYCLED_LOSS_COEFF} if needs_loss else {}
    defaults: dict[str, Any] = {}
    if objective != "rm":
        defaults["moe_loss_coeff"] = stored.config.moe_loss_coeff
        defaults["moe_z_loss_coeff"] = stored.config.moe_z_loss_coeff
    if objective in PREFERENCES and model.moe_choice_bias:
        # The bias moves at its own rate, and would change the rewards far faster than the weights do.
        defaults["moe_bias_update_rate"] = 0.0
    return defaults


def _with_own_keys(section: _Section, values: Mapping[str, Any]) -> _Section:
    return section.model_copy(update={key: value for key, value in values.items() if key in type(section).model_fields})
