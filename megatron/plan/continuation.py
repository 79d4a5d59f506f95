"""What it means for a run that its config differs from the one that its checkpoint was trained with."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from megatron.config.data import DataConfig
from megatron.config.model import ModelConfig
from megatron.config.optimizer import OptimizerConfig, ScheduleConfig
from megatron.config.root import RunConfig

if TYPE_CHECKING:
    from megatron.checkpoint import StoredModel

_SCHEDULE_SWITCHES = ("override_lr_scheduler", "use_checkpoint_lr_scheduler")
SCHEDULE_KEYS = tuple(key for key in ScheduleConfig.model_fields if key not in _SCHEDULE_SWITCHES)
_PACE_KEYS = (*SCHEDULE_KEYS, "train_iters", "train_epochs", "train_tokens")
_UPDATE_KEYS = (
    *OptimizerConfig.model_fields,
    *(key for key in ModelConfig.model_fields if "dropout" in key),
    "mup_base",
    "use_mup",
    "freeze",
    "unfreeze",
    "precompute_model_name",
    "curriculum_learning",
    "document_masking",
    "eod_mask_loss",
    "train_batch_size",
)
# A change to these has a message of its own, or needs none.
_DATA_KEYS = (
    *(key for key in DataConfig.model_fields if key not in ("num_workers", "data_cache_dir")),
    "seed",
    "skip_steps",
)


def describe_changes(config: RunConfig, stored: "StoredModel") -> list[str]:
    """A notice, if training will not go on as it did."""
    keys = _UPDATE_KEYS if config.schedule.override_lr_scheduler else (*_PACE_KEYS, *_UPDATE_KEYS)
    changes = ", ".join(_changes(config, stored, keys))
    return [f"these differ from the checkpoint's, and the config's values are used: {changes}."] if changes else []


def is_restart(config: RunConfig, latest: "StoredModel") -> bool:
    """Whether the run has already gone back to `iteration` with these settings, and made `latest` since.

    A scheduler that requeues a job repeats its command, and that must not undo the job's work.
    """
    # A CPU trains fp16 as fp32.
    precisions = (config.compute.precision, "fp32" if config.compute.precision == "fp16" else None)
    return (
        latest.settings.get("iteration") == config.checkpoint.iteration
        and latest.settings.get("precision") in precisions
        and not (latest.progress and latest.progress.diverged)
        and not all_changes(config, latest)
    )


def all_changes(config: RunConfig, stored: "StoredModel") -> list[str]:
    """Whatever makes the config train otherwise than the checkpoint was trained."""
    return list(_changes(config, stored, (*_PACE_KEYS, *_UPDATE_KEYS, *_DATA_KEYS)))


def with_stored_schedule(config: RunConfig, stored: "StoredModel") -> RunConfig:
    """For `use_checkpoint_lr_scheduler`."""
    before = {key: stored.settings[key] for key in SCHEDULE_KEYS if key in stored.settings}
    if not before.get("lr_decay_iters") and (steps := planned_steps(stored)):
        before["lr_decay_iters"] = max(int(steps * (before.get("lr_decay_fraction") or 1)), 1)
    schedule = config.schedule.model_copy(update={"warmup_iters": None, **before, "cooldown_iters": None})
    config = with_peak(config, stored_peak(stored, config.optimizer.optimizer.params.lr))
    return config.model_copy(update={"schedule": schedule})


def with_peak(config: RunConfig, rate: float) -> RunConfig:
    choice = config.optimizer.optimizer
    choice = choice.model_copy(update={"params": choice.params.model_copy(update={"lr": rate})})
    return config.model_copy(update={"optimizer": config.optimizer.model_copy(update={"optimizer": choice})})


def stored_schedule(stored: "StoredModel") -> ScheduleConfig:
    return ScheduleConfig(**{key: stored.settings[key] for key in SCHEDULE_KEYS if key in stored.settings})


def planned_steps(stored: "StoredModel") -> int | None:
    return (stored.progress and stored.progress.train_iters) or stored.settings.get("train_iters")


def stored_peak(stored: "StoredModel", default: float) -> float:
    return float(dict(stored.settings.get("optimizer") or {}).get("params", {}).get("lr", default))


def _changes(config: RunConfig, stored: "StoredModel", keys: Iterable[str]) -> Iterator[str]:
    now, before = config.to_flat(), dict(stored.settings)
    if stored.progress:
        # The batch holds unless the config states one.
        before["train_batch_size"] = stored.progress.global_batch if now["train_batch_size"] else None
    return _differences({key: before[key] for key in keys if key in before}, now)


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key, old in before.items():
        if isinstance(old, Mapping):
            yield from _differences(old, now[key] or dict.fromkeys(old) if key in now else {})
        elif old != now.get(key, old):
            yield f"{key} {old} -> {now[key]}"
