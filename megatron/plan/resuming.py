"""Which changes a run may go on with, so that the checkpoints in `save` never pass for another run's."""

import io
import math
from contextlib import redirect_stderr
from pathlib import PurePath
from typing import Any

from megatron.checkpoint.format import saved_steps
from megatron.config.build import RunConfig
from megatron.config.loading import Settings, with_overrides
from megatron.config.schema.base import MAY_CHANGE_ON_RESUME, Affects, PathKind
from megatron.config.schema.data import DataConfig, TokenizerConfig
from megatron.config.schema.run import keys_with
from megatron.config.schema.training import CheckpointConfig
from megatron.messages import UserError
from megatron.plan.continuation import (
    EVALUATION_KEYS,
    LENGTH_KEYS,
    MICRO_BATCH_KEYS,
    RATE_KEYS,
    START_KEYS,
    Changes,
    changed_settings,
    format_changes,
    load_has_moved_on,
    loads_itself,
    planned_steps,
    with_earlier_presets,
    without_keys,
)
from megatron.plan.resolve import ResolvedRun, resolve_run
from megatron.plan.save_folder import evaluation_marker, read_identity
from megatron.plan.schedule import (
    LRScheduler,
    build_lr_scheduler,
    resolve_train_iters,
    starts_cooldown,
    stored_lr_scheduler,
)
from megatron.storage.bucket import storage_path

_DATA_PATH_KEYS = keys_with(PathKind.DATASET)
# Files may move, so what these keys name is compared by its content, where it is opened.
_FILE_KEYS = {*_DATA_PATH_KEYS, *TokenizerConfig.model_fields}
# A half-done run may change these. Any other change needs `allow_config_change`, or going back.
_FREE_KEYS = {
    *RATE_KEYS,  # unless the rate jumps
    *EVALUATION_KEYS,
    *MICRO_BATCH_KEYS,
    *keys_with(Affects.ROUNDING),
    # The position in the data has a check of its own, which covers the files and most of the marked keys.
    *_FILE_KEYS,
    *keys_with(MAY_CHANGE_ON_RESUME),
}


def check_before_launch(run: ResolvedRun, global_batch: int) -> None:
    """`check_resume`, where the run's length is known without its data."""
    if not (run.stored and run.progress):
        return
    last_step = resolve_train_iters(run.config, run.progress, global_batch).train_iters
    same_epochs = run.stored.settings.get("train_epochs") == run.config.training.train_epochs
    if last_step is None and same_epochs and global_batch == run.progress.global_batch:
        changes = without_keys(changed_settings(run.config, run.stored), EVALUATION_KEYS)
        if changes.keys().isdisjoint(DataConfig.model_fields):
            last_step = planned_steps(run.stored)
    if last_step is not None:
        check_resume(run, last_step)


def check_resume(run: ResolvedRun, last_step: int, validation: str | None = None) -> None:
    """Refuse to go on from a checkpoint, up to `last_step`, as a run that is not the checkpoint's own.

    `validation` stands for the validation samples, once they are known.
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
    problems = [_other_settings(run, changes, last_step, validation), _jump(run, changes, last_step)]
    if 0 < step < last_step:
        problems.append(_lost_optimizer_state(run, changes))
    if not any(problems):
        return
    if run.resuming:
        problems.append("For a separate run, choose a new `save`.")
    else:
        problems.append("To start at step 0 from the weights of `load`, set `finetune: true`.")
    raise UserError("\n".join(filter(None, problems)))


def resolve_as_new(settings: Settings, run: ResolvedRun) -> ResolvedRun | None:
    """The run that these settings would start in an empty `save`. None if they could not, as when `load` is gone."""
    overrides = ["save=null", "s3_path=null"]
    if loads_itself(run.config.checkpoint):
        overrides.append("load=null")
    try:
        with redirect_stderr(io.StringIO()):
            return resolve_run(with_overrides(settings, overrides))
    except UserError:
        return None


def omitted_keys(settings: Settings, run: ResolvedRun) -> Changes:
    """Keys that the run in `save` was given and these settings lack. Going on hides them: it takes the checkpoint's."""
    assert run.stored
    settings = with_earlier_presets(settings, run.stored)
    stretches = run.progress.stretches if run.progress else ()
    # A run that began without stretches had other defaults, which cannot be told from what its user wrote.
    if not (run.resuming and stretches and stretches[0][0] == 0 and (new := resolve_as_new(settings, run))):
        return {}
    # These follow from the layout, the start or the checkpoint's schedule.
    ignored = {"padded_vocab_size", "precompute_model_id", *START_KEYS, *changed_settings(run.config, run.stored)}
    if run.config.schedule.use_checkpoint_lr_scheduler:
        ignored |= RATE_KEYS
    changes = without_keys(changed_settings(new.config, run.stored), ignored)
    if (batch := run.stored.settings.get("train_batch_size")) and not run.config.training.train_batch_size:
        changes["train_batch_size"] = (batch, None)
    return changes


def check_omitted_keys(settings: Settings, run: ResolvedRun) -> None:
    """For a finished run."""
    if not run.config.checkpoint.allow_config_change and (changes := omitted_keys(settings, run)):
        raise UserError(
            f"{run.config.checkpoint.save} holds a finished run with other settings: "
            f"{', '.join(format_changes(changes))}.\n"
            "For a separate run, choose a new `save`."
        )


def is_unevaluated(run: ResolvedRun) -> bool:
    save = run.config.checkpoint.save
    return bool(save and run.resuming and run.progress and evaluation_marker(save, run.progress.step).is_file())


def is_rollback(run: ResolvedRun) -> bool:
    """Whether the user has named the step to go on from."""
    if run.progress is None or run.progress.step != run.config.checkpoint.iteration:
        return False
    return not (run.resuming and _is_iteration_of_load(run.config.checkpoint))


def _is_iteration_of_load(keys: CheckpointConfig) -> bool:
    """Whether `iteration` picks the step of `load` that the run began from, and none of its own."""
    identity = read_identity(storage_path(keys.save)) if keys.save else None
    return bool(keys.load and not loads_itself(keys) and identity and identity.load_iteration == keys.iteration)


def describe_finished(run: ResolvedRun, last_step: int) -> str:
    assert run.stored and run.progress
    step = run.progress.step
    text = f"nothing is left to train: {run.stored.source} is at step {step} of {last_step}."
    anew = "To start a new run from its weights, give it as `load` with `finetune: true` and a new `save`"
    if run.config.schedule.cooldown_iters:
        return f"{text} Its cooldown is complete. {anew}, and no `cooldown_iters`."
    longer = f"raise `{_length_key(run.config)}`"
    before = stored_lr_scheduler(run.stored)
    training = run.config.training.model_copy(update={"train_iters": 10 * step})
    extended = run.config.model_copy(update={"training": training})
    rates = build_lr_scheduler(extended, 10 * step, run.stored)
    if rates.at(step + 1) == 0:  # its decay ends at a fixed step
        return f"{text} {anew}."
    if before and (earlier := _step_before_decay(run, before)):
        longer += f" and set `iteration: {earlier}`, which is before the decay"
    elif before and rates.jumps_from(before, step):
        longer += " and set `override_lr_scheduler: true`, which takes the learning rate back up"
    return f"{text} To go on, {longer}. {anew}."


def _length_key(config: RunConfig) -> str:
    return next(key for key in LENGTH_KEYS if getattr(config.training, key))


def _other_settings(run: ResolvedRun, changes: Changes, last_step: int, validation: str | None) -> str | None:
    assert run.stored and run.progress
    keys = run.config.checkpoint
    # GPT-NeoX's checkpoints have no position in the data, and no full record of their settings.
    if keys.allow_config_change or not run.resuming or not run.progress.data_position:
        return None
    step = run.progress.step
    is_finished = step >= last_step
    if is_finished:
        refused = format_changes(_changes_of_result(run, changes))
        if (keys.iteration is None or _is_iteration_of_load(keys)) and load_has_moved_on(keys, run.stored):
            refused.append(f"the model in {keys.load} is not the one that it began from")
        # The digest in a checkpoint without stretches may have been taken of a part of the data.
        is_comparable = validation and run.progress.stretches and not is_unevaluated(run)
        if is_comparable and validation != run.progress.validation:
            refused.append("the validation data is not the same")
    else:
        refused = format_changes(_changes_of_course(run, changes))
    if not refused:
        return None
    text = f"{keys.save} holds a run at step {step} with other settings: {', '.join(refused)}."
    if is_finished:
        return f"{text} No step is left in which they could take effect."
    text += " To go on from that step all the same, set `allow_config_change: true`."
    if keys.load and changes.keys() & START_KEYS:
        text += " `load` is then not read."
    return text


def _changes_of_result(run: ResolvedRun, changes: Changes) -> Changes:
    """Those that a finished run does not answer for."""
    ignored = set(TokenizerConfig.model_fields)
    if not run.config.checkpoint.allow_data_change:
        ignored |= {key for key in changes.keys() & _DATA_PATH_KEYS if _has_only_moved(*changes[key])}
    if is_unevaluated(run):
        ignored |= EVALUATION_KEYS
    return without_keys(changes, ignored)


def _has_only_moved(old: Any, new: Any) -> bool:
    def file_names(paths: Any) -> list[str]:
        return [PurePath(path or "").name for path in (paths if isinstance(paths, list) else [paths])]

    return file_names(old) == file_names(new)


def _changes_of_course(run: ResolvedRun, changes: Changes) -> Changes:
    """Those that would make one run out of the halves of two."""
    keys = run.config.checkpoint
    free = set(_FREE_KEYS)
    if keys.load is None:
        free |= START_KEYS  # it names no other model
    if keys.allow_data_change or starts_cooldown(run.config, run.progress):
        free |= DataConfig.model_fields.keys()
    if is_rollback(run):
        # Any setting may be tried from there, but for those that only step 0 reads.
        free |= changes.keys() - keys_with(Affects.START, Affects.INITIAL_WEIGHTS)
    return without_keys(changes, free)


def _lost_optimizer_state(run: ResolvedRun, changes: Changes) -> str | None:
    """Adam's first steps from an empty state are as large as the rate allows, and here no warm-up softens them."""
    from megatron.checkpoint.stored import unwrap_views
    from megatron.model import LanguageModel

    assert run.stored
    keys = run.config.checkpoint
    choice = run.config.optimizer.optimizer
    is_meant = keys.no_load_optim or (keys.no_save_optim and run.stored.settings.get("no_save_optim"))
    has_none = choice.type == "sgd" and not choice.params.momentum
    if is_meant or has_none or changes.keys() & {"optimizer.type", "optimizer.params.momentum"}:
        return None
    stored = unwrap_views(run.stored)
    names = LanguageModel(stored.config).shard_specs()
    if any(stored.has(name, kind) for name in names for kind in ("exp_avg", "momentum_buffer")):
        return None
    return (
        f"{stored.source} has no optimizer state that can be read, so training cannot go on as it would have. "
        "To go on with an empty one, set `no_load_optim: true`."
    )


def _step_before_decay(run: ResolvedRun, before: LRScheduler) -> int | None:
    """The last checkpoint of a `wsd` run that was still at the peak rate, from which a longer run loses nothing."""
    assert run.progress
    save = run.config.checkpoint.save
    if not (save and run.resuming and before.schedule.lr_decay_style == "wsd"):
        return None
    steps = [step for step in saved_steps(storage_path(save)) if 0 < step < run.progress.step]
    return max((step for step in steps if math.isclose(before.at(step), before.peak)), default=None)


def _jump(run: ResolvedRun, changes: Changes, last_step: int) -> str | None:
    assert run.stored and run.progress
    step = run.progress.step
    before = stored_lr_scheduler(run.stored)
    if before is None or run.config.schedule.override_lr_scheduler or not 0 < step < last_step:
        return None
    rates = build_lr_scheduler(run.config, last_step, run.stored)
    falls = rates.at(step + 1) < before.at(step)
    if not rates.jumps_from(before, step) or (falls and is_rollback(run)):
        return None
    causes = format_changes({key: pair for key, pair in changes.items() if key in RATE_KEYS})
    if not causes:
        causes = [f"the batch size or the data, with which the last step is {last_step} and not {before.train_iters}"]
    lines = [
        f"the learning rate would jump from {before.at(step):.3g} at step {step} of {run.stored.source} to "
        f"{rates.at(step + 1):.3g}, because of {', '.join(causes)}.",
        "To take the jump, set `override_lr_scheduler: true`.",
    ]
    if run.config.schedule.cooldown_iters:
        return "\n".join(lines)
    earlier = _step_before_decay(run, before)
    if earlier and not rates.jumps_from(before, earlier):
        lines.append(f"To go back to before the decay, with no jump, set `iteration: {earlier}`.")
    if before.at(last_step) > 0:
        lines.append("To keep the checkpoint's schedule, set `use_checkpoint_lr_scheduler: true`.")
    if falls and before.at(step + 1) > run.config.schedule.min_lr:
        lines.append(f"To fall from here with no jump, set `cooldown_iters: {last_step - step}`.")
    return "\n".join(lines)
