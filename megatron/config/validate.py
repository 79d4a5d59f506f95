"""Checks that a config's keys agree with each other. Pydantic has already checked each key by itself.

No check raises. Each adds its findings to a `Report`, so that the user sees all problems at once. `validate_config`
runs them all: those of this module, and those of the model, the objective and the layout, which have their own modules.
"""

import math
import re
from collections.abc import Sequence

from megatron.config.errors import Report, show
from megatron.config.layout import check_layout
from megatron.config.objective_checks import check_objective
from megatron.config.schema.data import SPLITS, DataConfig
from megatron.config.schema.inference import GenerationConfig
from megatron.config.schema.parallel import LaunchConfig
from megatron.config.schema.run import RunConfig
from megatron.config.schema.training import LENGTH_KEYS, OptimizerParams, ScheduleConfig
from megatron.config.validate_model import (
    check_exclusive,
    check_experts,
    check_model,
    check_mup,
    check_recurrent_layers,
)
from megatron.config.yaml_text import comma_advice, cuts_a_number
from megatron.paths import is_url

# With `checkpoint_scale: log`, each step multiplies up from 1 to find out whether it saves. A lower factor is too slow.
_MIN_LOG_FACTOR = 1.001
_PROPORTION_SEPARATOR = re.compile("[,/]")


def validate_config(config: RunConfig, report: Report) -> None:
    """Add to `report` every conflict between the config's keys."""
    check_model(config.model, config.data.seq_length, report)
    _check_data(config.data, report)
    _check_training(config, report)
    _check_checkpoints(config, report)
    _check_logging(config, report)
    _check_optimizer(config.optimizer.optimizer.params, config.schedule, report)
    _check_generation(config.generation, report)
    _check_launch(config.launch, report)
    if config.data.curriculum_learning.enabled:
        _check_curriculum(config, report)
    _check_evaluation(config, report)
    check_mup(config.model, config.optimizer.optimizer.type, report)
    check_objective(config, report)
    check_experts(config.model, report)
    check_recurrent_layers(config.model, report)
    check_layout(config, report)


def _check_data(data: DataConfig, report: Report) -> None:
    for split in SPLITS:
        _check_dataset_lists(data, split, report)
    if data.label_data_path and not data.data_path:
        report.refuse("label_data_path", "`label_data_path` needs `data_path`. Lists take `train_label_data_paths`.")
    if not _is_valid_split(data.split):
        report.refuse("split", f'`split` must be up to three shares, such as "969,30,1", not {show(data.split)}.')
    elif cuts_a_number(data.split):
        # This is only a notice, because people also pad proportions with zeros, as in 90,05,05.
        report.remark(f"`split`: {comma_advice(data.split)}")
    if data.blend_split is not None:
        _check_blend_split(data, data.blend_split, report)


def _check_dataset_lists(data: DataConfig, split: str, report: Report) -> None:
    """Check one split's list of datasets against its lists of weights, labels and names."""
    paths_key = f"{split}_data_paths"
    weights_key = f"{split}_data_weights"
    names_key = f"{split}_data_names"
    paths = getattr(data, paths_key) or ()
    if paths and data.data_path:
        advice = "Keep one." if split == "train" else "Give the training data as `train_data_paths`, which is a list."
        report.refuse(paths_key, f"`{paths_key}` and {report.cite('data_path')} exclude each other. {advice}")

    for key in (weights_key, f"{split}_label_data_paths", names_key):
        entries = getattr(data, key)
        if entries and len(entries) != len(paths):
            report.refuse(key, f"`{key}` has {len(entries)} entries for {len(paths)} `{paths_key}`. Give one each.")
    names = getattr(data, names_key)
    if names and len(set(names)) < len(names):
        report.refuse(names_key, f"`{names_key}` has a name twice. Give each dataset its own.")
    weights = getattr(data, weights_key)
    if weights and not any(weights):
        report.refuse(weights_key, f"`{weights_key}` are all 0. Give one dataset a weight above 0.")


def _check_blend_split(data: DataConfig, proportions: str, report: Report) -> None:
    key = "blend_split"
    if data.data_path:
        report.refuse(key, f"`{key}` divides `train_data_paths`. For `data_path`, use `split`.")
        return
    if not _is_valid_split(proportions):
        report.refuse(key, f'`{key}` must be up to three shares, such as "98,1,1", not {show(proportions)}.')
        return
    held_out = _PROPORTION_SEPARATOR.split(proportions)[1:]
    for split, proportion in zip(("valid", "test"), held_out, strict=False):
        paths_key = f"{split}_data_paths"
        if float(proportion) and getattr(data, paths_key):
            report.refuse(key, f"`{key}` and {report.cite(paths_key)} both give {split} data. Make that share 0.")


def _is_valid_split(text: str) -> bool:
    try:
        proportions = [float(part) for part in _PROPORTION_SEPARATOR.split(text)]
    except ValueError:
        return False
    return len(proportions) <= 3 and min(proportions) >= 0 and 0 < sum(proportions) < math.inf


def _check_curriculum(config: RunConfig, report: Report) -> None:
    key = "curriculum_learning"
    curriculum = config.data.curriculum_learning
    schedule = curriculum.schedule_config
    length_limits = (curriculum.max_difficulty, config.data.seq_length)
    if curriculum.schedule_type == "fixed_discrete":
        is_sorted = list(schedule.max_step) == sorted(schedule.max_step)
        if len(schedule.difficulty) != len(schedule.max_step) + 1 or not is_sorted:
            report.refuse(key, f"`{key}` needs one more `difficulty` than `max_step`, and the steps in rising order.")
    elif schedule.total_curriculum_step is None:
        report.refuse(key, f"`{key}` needs `schedule_config.total_curriculum_step`.")
    elif any(limit and curriculum.min_difficulty > limit for limit in length_limits):
        report.refuse(key, f"`{key}.min_difficulty` must be at most `max_difficulty` and `seq_length`.")
    if config.optimizer.objective.reads_whole_examples:
        report.refuse(key, f"`{key}` would cut off the responses that `train_impl` compares. Remove it.")


def _check_training(config: RunConfig, report: Report) -> None:
    training = config.training
    check_exclusive(training, LENGTH_KEYS, report)
    if training.seed >= 2**32:
        report.refuse("seed", f"`seed` must be below 2^32, not {training.seed}.")

    first_skipped_steps = []
    for steps in training.skip_steps:
        if isinstance(steps, int):
            first_skipped_steps.append(steps)
            continue
        first, last = steps
        first_skipped_steps.append(first)
        if first > last:
            report.refuse("skip_steps", f"`skip_steps` has the range {list(steps)}. Write it as [first, last].")
    _report_steps_after_end("skip_steps", first_skipped_steps, training.train_iters, report)


def _check_checkpoints(config: RunConfig, report: Report) -> None:
    checkpoint = config.checkpoint
    _report_steps_after_end("extra_save_iters", checkpoint.extra_save_iters or (), config.training.train_iters, report)

    key = "checkpoint_factor"
    factor = checkpoint.checkpoint_factor
    if factor and checkpoint.checkpoint_scale == "log" and factor < _MIN_LOG_FACTOR:
        problem = f"`{key}` must be above 1 with `checkpoint_scale: log`, not {factor}."
        report.refuse(key, f"{problem} The least is {_MIN_LOG_FACTOR}.")
    if factor and checkpoint.checkpoint_scale == "linear" and not float(factor).is_integer():
        report.refuse(key, f"`{key}` must be a whole number of steps, not {factor:g}.")

    if checkpoint.s3_path and not is_url(checkpoint.s3_path):
        report.refuse("s3_path", "`s3_path` must be a URL, such as s3://bucket/folder.")
    elif checkpoint.s3_path and is_url(checkpoint.save):
        report.refuse("s3_path", "`s3_path` copies a local `save`, and this one is in a bucket. Remove `s3_path`.")


def _report_steps_after_end(key: str, steps: Sequence[int], train_iters: int | None, report: Report) -> None:
    if not train_iters:
        return
    late_steps = [step for step in steps if step > train_iters]
    if late_steps:
        report.remark(f"`{key}` has step {min(late_steps)}, and the run ends at step {train_iters}")


def _check_logging(config: RunConfig, report: Report) -> None:
    logging = config.logging
    if logging.profile and logging.profile_step_start > logging.profile_step_stop:
        report.refuse("profile_step_start", "`profile_step_start` must not come after `profile_step_stop`.")


def _check_optimizer(params: OptimizerParams, schedule: ScheduleConfig, report: Report) -> None:
    check_exclusive(schedule, ("lr_decay_iters", "lr_decay_fraction"), report)
    check_exclusive(schedule, ("warmup", "warmup_iters"), report)
    check_exclusive(schedule, ("cooldown_iters", "use_checkpoint_lr_scheduler"), report)
    check_exclusive(schedule, ("override_lr_scheduler", "use_checkpoint_lr_scheduler"), report)
    if max(params.betas) >= 1:
        report.refuse("optimizer.params.betas", f"`optimizer.params.betas` must be below 1, not {list(params.betas)}.")
    if schedule.warmup == 1:
        report.remark("`warmup` is a share of the steps, so 1 makes the whole run a warm-up. 1% is 0.01")
    if schedule.min_lr > params.lr:
        report.remark(f"`min_lr` {schedule.min_lr:g} is above the peak rate {params.lr:g}, so the rate ends up there")


def _check_evaluation(config: RunConfig, report: Report) -> None:
    """Check evaluation during training, and that the metric of `keep_best_checkpoint` will be measured."""
    key = "eval_tasks_interval"
    interval = config.evaluation.eval_tasks_interval
    if interval and not config.evaluation.task_names:
        report.refuse(key, f"`{key}` needs `eval_tasks`.")
    if interval and config.model.reward_head:
        report.refuse(key, f"a reward model writes no text, so it has no scores. Remove `{key}`.")

    key = "keep_best_checkpoint"
    metric = config.checkpoint.keep_best_checkpoint
    if not metric:
        return
    never_measured = f"`{key}` names {metric}, which is never measured."
    if not metric.startswith(("valid/", "eval/")):
        report.refuse(key, f"`{key}` must name a metric that begins with valid/ or eval/, such as valid/loss.")
    elif metric.startswith("eval/") and not interval:
        report.refuse(key, f"{never_measured} Set `eval_tasks` and `eval_tasks_interval`.")
    elif metric.startswith("valid/") and not config.training.eval_iters:
        report.refuse(key, f"{never_measured} Set `eval_iters` above 0.")


def _check_generation(generation: GenerationConfig, report: Report) -> None:
    if "\\n" in generation.prompt_end:
        report.remark("`prompt_end` holds a backslash and an n. YAML reads them as a line break only in double quotes")


def _check_launch(launch: LaunchConfig, report: Report) -> None:
    check_exclusive(launch, ("include", "exclude"), report)
    if launch.num_nodes < 1 and launch.num_nodes != -1:
        report.refuse("num_nodes", f"`num_nodes` must be at least 1, or -1 for all, not {launch.num_nodes}.")
    if launch.master_port and launch.master_port > 65535:
        report.refuse("master_port", f"`master_port` must be at most 65535, not {launch.master_port}.")
