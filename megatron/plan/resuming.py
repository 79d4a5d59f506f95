"""Decide whether a run may continue from its checkpoint with the present config, and explain what to do if not.

The checkpoints in `save` must never pass for those of another run. So a run is refused when:

- it is half done, and a setting has changed that is not in `_CHANGEABLE_KEYS`;
- it is finished, and any setting has changed that its result depends on;
- its learning rate would jump;
- its checkpoint has no optimizer state.

Each error names the keys with which the user can go on regardless.
"""

import io
import math
from contextlib import redirect_stderr
from pathlib import PurePath
from typing import Any

from megatron.checkpoint.format import saved_steps
from megatron.config.loading import Settings, with_overrides
from megatron.config.schema.base import MAY_CHANGE_ON_RESUME, Affects, PathKind
from megatron.config.schema.data import DataConfig, TokenizerConfig
from megatron.config.schema.run import keys_with
from megatron.config.schema.training import LENGTH_KEYS
from megatron.messages import UserError
from megatron.plan.architecture import parameter_specs
from megatron.plan.continuation import (
    EVALUATION_KEYS,
    MICRO_BATCH_KEYS,
    RATE_KEYS,
    START_KEYS,
    Changes,
    changed_settings,
    format_changes,
    is_iteration_of_load,
    load_has_changed,
    loads_itself,
    with_earlier_presets,
    without_keys,
)
from megatron.plan.resolve import ResolvedRun, resolve_run
from megatron.plan.save_folder import evaluation_marker
from megatron.plan.schedule import (
    LRScheduler,
    build_lr_scheduler,
    planned_steps,
    resolve_train_iters,
    starts_cooldown,
    stored_lr_scheduler,
)
from megatron.storage.bucket import storage_path

_DATA_PATH_KEYS = keys_with(PathKind.DATASET)
# A half-done run may change these. Any other change needs `allow_config_change`, or a rollback.
_CHANGEABLE_KEYS = {
    *RATE_KEYS,  # unless the rate jumps
    *EVALUATION_KEYS,
    *MICRO_BATCH_KEYS,
    *keys_with(Affects.ROUNDING),
    # Files may move, so what these keys name is compared by its content, where it is opened.
    *_DATA_PATH_KEYS,
    *TokenizerConfig.model_fields,
    # The position in the data has a check of its own, which covers the files and most of these keys.
    *keys_with(MAY_CHANGE_ON_RESUME),
}


def check_before_launch(run: ResolvedRun, global_batch: int) -> None:
    """Call `check_resume` if the run's length is known without opening its data."""
    if not (run.stored and run.progress):
        return
    last_step = resolve_train_iters(run.config, run.progress, global_batch).train_iters
    same_epochs = run.stored.settings.get("train_epochs") == run.config.training.train_epochs
    if last_step is None and same_epochs and global_batch == run.progress.global_batch:
        # The same epochs of the same data take the same steps.
        changes = without_keys(changed_settings(run.config, run.stored), EVALUATION_KEYS)
        if changes.keys().isdisjoint(DataConfig.model_fields):
            last_step = planned_steps(run.stored)
    if last_step is not None:
        check_resume(run, last_step)


def check_resume(run: ResolvedRun, last_step: int, validation: str | None = None) -> None:
    """Refuse to train from the checkpoint up to `last_step` if that would not continue the checkpoint's own run.

    `validation` is the digest of the validation samples, once they are known.
    """
    if not (run.stored and run.progress):
        return
    step = run.progress.step
    if step >= last_step and not run.resuming:
        raise UserError(
            f"nothing is left to train: {run.stored.source} is at step {step}, and this run ends at step {last_step}.\n"
            "To start at step 0 from its weights, set `finetune: true`."
        )
    changes = changed_settings(run.config, run.stored)
    problems = [_describe_refused_changes(run, changes, last_step, validation)]
    if 0 < step < last_step:
        problems.append(_describe_lr_jump(run, changes, last_step))
        problems.append(_describe_missing_optimizer_state(run, changes))
    if not any(problems):
        return
    if run.resuming:
        problems.append("For a separate run, choose a new `save`.")
    else:
        problems.append("To start at step 0 from the weights of `load`, set `finetune: true`.")
    raise UserError("\n".join(filter(None, problems)))


def is_rollback(run: ResolvedRun) -> bool:
    """Return whether the user has named the step to continue from, with `iteration`."""
    if run.progress is None or run.progress.step != run.config.checkpoint.iteration:
        return False
    return not (run.resuming and is_iteration_of_load(run.config.checkpoint))


def is_unevaluated(run: ResolvedRun) -> bool:
    """Return whether the run was interrupted between saving its checkpoint and evaluating it."""
    save = run.config.checkpoint.save
    return bool(save and run.resuming and run.progress and evaluation_marker(save, run.progress.step).is_file())


# Finished runs


def check_omitted_keys(settings: Settings, run: ResolvedRun) -> None:
    """Refuse to pass a finished run off as the result of settings that lack some of its keys."""
    if run.config.checkpoint.allow_config_change:
        return
    changes = omitted_keys(settings, run)
    if changes:
        raise UserError(
            f"{run.config.checkpoint.save} holds a finished run with other settings: "
            f"{', '.join(format_changes(changes))}.\nFor a separate run, choose a new `save`."
        )


def omitted_keys(settings: Settings, run: ResolvedRun) -> Changes:
    """Return the keys that the run in `save` was given and that `settings` lack.

    `changed_settings` does not see them, because a resumed run inherits their values from its checkpoint. They show
    when the settings are resolved as a new run.
    """
    assert run.stored
    settings = with_earlier_presets(settings, run.stored)
    # The run's lineage, as (step after which a segment of training began, id).
    stretches = run.progress.stretches if run.progress else ()
    # A run that began before `stretches` were recorded had other defaults, which cannot be told from its user's keys.
    is_recorded_from_start = bool(stretches) and stretches[0][0] == 0
    if not (run.resuming and is_recorded_from_start):
        return {}
    new_run = resolve_as_new(settings, run)
    if new_run is None:
        return {}

    # These follow from the layout or the start, or are reported as changes already.
    ignored = {"padded_vocab_size", "precompute_model_id", *START_KEYS, *changed_settings(run.config, run.stored)}
    if run.config.schedule.use_checkpoint_lr_scheduler:
        ignored |= RATE_KEYS
    changes = without_keys(changed_settings(new_run.config, run.stored), ignored)
    stored_batch = run.stored.settings.get("train_batch_size")
    if stored_batch and not run.config.training.train_batch_size:
        changes["train_batch_size"] = (stored_batch, None)
    return changes


def resolve_as_new(settings: Settings, run: ResolvedRun) -> ResolvedRun | None:
    """Return the run that the settings would start in an empty `save`, or None if they could not start one."""
    overrides = ["save=null", "s3_path=null"]
    if loads_itself(run.config.checkpoint):
        overrides.append("load=null")
    try:
        with redirect_stderr(io.StringIO()):
            return resolve_run(with_overrides(settings, overrides))
    except UserError:  # as when `load` is gone
        return None


def describe_finished(run: ResolvedRun, last_step: int) -> str:
    """Return the message for a run that has no step left, with the ways to train it further."""
    assert run.stored and run.progress
    step = run.progress.step
    text = f"nothing is left to train: {run.stored.source} is at step {step} of {last_step}."
    new_run_hint = "To start a new run from its weights, give it as `load` with `finetune: true` and a new `save`"
    if run.config.schedule.cooldown_iters:
        return f"{text} Its cooldown is complete. {new_run_hint}, and no `cooldown_iters`."

    # Try a run ten times as long, to see what its learning rate would do.
    longer_iters = 10 * step
    training = run.config.training.model_copy(update={"train_iters": longer_iters})
    longer = build_lr_scheduler(run.config.model_copy(update={"training": training}), longer_iters, run.stored)
    if longer.at(step + 1) == 0:  # the decay ends at a fixed step
        return f"{text} {new_run_hint}."

    length_key = next(key for key in LENGTH_KEYS if getattr(run.config.training, key))
    action = f"raise `{length_key}`"
    previous = stored_lr_scheduler(run.stored)
    if previous:
        stable_step = _last_step_before_decay(run, previous)
        if stable_step:
            action += f" and set `iteration: {stable_step}`, which is before the decay"
        elif longer.jumps_from(previous, step):
            action += " and set `override_lr_scheduler: true`, which takes the learning rate back up"
    return f"{text} To go on, {action}. {new_run_hint}."


# The reasons to refuse. Each `_describe_*` returns None if its reason does not apply.


def _describe_refused_changes(run: ResolvedRun, changes: Changes, last_step: int, validation: str | None) -> str | None:
    assert run.stored and run.progress
    keys = run.config.checkpoint
    # GPT-NeoX's checkpoints have no position in the data, and no full record of their settings.
    if keys.allow_config_change or not run.resuming or not run.progress.data_position:
        return None
    step = run.progress.step
    is_finished = step >= last_step
    if is_finished:
        refused = _refused_when_finished(run, changes, validation)
    else:
        refused = _refused_when_half_done(run, changes)
    if not refused:
        return None

    text = f"{keys.save} holds a run at step {step} with other settings: {', '.join(refused)}."
    if is_finished:
        return f"{text} No step is left in which they could take effect."
    text += " To go on from that step all the same, set `allow_config_change: true`."
    if keys.load and changes.keys() & START_KEYS:
        text += " `load` is then not read."
    return text


def _refused_when_finished(run: ResolvedRun, changes: Changes, validation: str | None) -> list[str]:
    """Return the differences that the finished run's result does not reflect."""
    assert run.stored and run.progress
    keys = run.config.checkpoint
    will_evaluate = is_unevaluated(run)
    ignored = set(TokenizerConfig.model_fields)
    if not keys.allow_data_change:
        ignored |= {key for key in changes.keys() & _DATA_PATH_KEYS if _has_only_moved(*changes[key])}
    if will_evaluate:
        ignored |= EVALUATION_KEYS
    refused = format_changes(without_keys(changes, ignored))

    if (keys.iteration is None or is_iteration_of_load(keys)) and load_has_changed(keys, run.stored):
        refused.append(f"the model in {keys.load} is not the one that it began from")
    # In an older checkpoint, without `stretches`, the digest may cover only a part of the data.
    if validation and run.progress.stretches and not will_evaluate and validation != run.progress.validation:
        refused.append("the validation data is not the same")
    return refused


def _has_only_moved(old_paths: Any, new_paths: Any) -> bool:
    """Return whether two values of a dataset key have the same file names, whatever their folders."""

    def file_names(paths: Any) -> list[str]:
        if not isinstance(paths, list):
            paths = [paths]
        return [PurePath(path or "").name for path in paths]

    return file_names(old_paths) == file_names(new_paths)


def _refused_when_half_done(run: ResolvedRun, changes: Changes) -> list[str]:
    """Return the differences that would join the halves of two different runs."""
    keys = run.config.checkpoint
    allowed = set(_CHANGEABLE_KEYS)
    if keys.load is None:
        allowed |= START_KEYS  # the config names no other model
    if keys.allow_data_change or starts_cooldown(run.config, run.progress):
        allowed |= DataConfig.model_fields.keys()
    if is_rollback(run):
        # A rollback may try any setting, except those that only step 0 reads.
        allowed |= changes.keys() - keys_with(Affects.START, Affects.INITIAL_WEIGHTS)
    return format_changes(without_keys(changes, allowed))


def _describe_lr_jump(run: ResolvedRun, changes: Changes, last_step: int) -> str | None:
    assert run.stored and run.progress
    step = run.progress.step
    schedule = run.config.schedule
    previous = stored_lr_scheduler(run.stored)
    if previous is None or schedule.override_lr_scheduler:
        return None
    scheduler = build_lr_scheduler(run.config, last_step, run.stored)
    old_lr = previous.at(step)
    new_lr = scheduler.at(step + 1)
    if not scheduler.jumps_from(previous, step) or (new_lr < old_lr and is_rollback(run)):
        return None

    cause = ", ".join(format_changes({key: pair for key, pair in changes.items() if key in RATE_KEYS}))
    if not cause:
        cause = f"the batch size or the data, with which the last step is {last_step} and not {previous.train_iters}"
    lines = [
        f"the learning rate would jump from {old_lr:.3g} at step {step} of {run.stored.source} to {new_lr:.3g}, "
        f"because of {cause}.",
        "To take the jump, set `override_lr_scheduler: true`.",
    ]
    if schedule.cooldown_iters:
        return "\n".join(lines)
    stable_step = _last_step_before_decay(run, previous)
    if stable_step and not scheduler.jumps_from(previous, stable_step):
        lines.append(f"To go back to before the decay, with no jump, set `iteration: {stable_step}`.")
    if previous.at(last_step) > 0:
        lines.append("To keep the checkpoint's schedule, set `use_checkpoint_lr_scheduler: true`.")
    if new_lr < old_lr and previous.at(step + 1) > schedule.min_lr:
        lines.append(f"To fall from here with no jump, set `cooldown_iters: {last_step - step}`.")
    return "\n".join(lines)


def _last_step_before_decay(run: ResolvedRun, previous: LRScheduler) -> int | None:
    """Return the last saved step of a WSD run that is still at the peak rate. A longer run from it loses nothing."""
    assert run.progress
    save = run.config.checkpoint.save
    if not (save and run.resuming and previous.schedule.lr_decay_style == "wsd"):
        return None
    steps = [step for step in saved_steps(storage_path(save)) if 0 < step < run.progress.step]
    return max((step for step in steps if math.isclose(previous.at(step), previous.peak)), default=None)


def _describe_missing_optimizer_state(run: ResolvedRun, changes: Changes) -> str | None:
    """Describe a checkpoint that lacks the optimizer's state, unless the user expects to go on without it.

    Adam's first steps from an empty state are as large as the rate allows, and no warm-up would soften them here.
    """
    from megatron.checkpoint.stored import unwrap_views

    assert run.stored
    keys = run.config.checkpoint
    optimizer = run.config.optimizer.optimizer
    is_intended = keys.no_load_optim or (keys.no_save_optim and run.stored.settings.get("no_save_optim"))
    is_stateless = optimizer.type == "sgd" and not optimizer.params.momentum
    if is_intended or is_stateless or changes.keys() & {"optimizer.type", "optimizer.params.momentum"}:
        return None
    stored = unwrap_views(run.stored)
    for name in parameter_specs(stored.config):
        if stored.has(name, "exp_avg") or stored.has(name, "momentum_buffer"):
            return None
    return (
        f"{stored.source} has no optimizer state that can be read, so training cannot go on as it would have. "
        "To go on with an empty one, set `no_load_optim: true`."
    )
