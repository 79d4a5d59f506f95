"""Work out what `deepy check` reports, as plain data: a run's size, batch, length and memory, and a layout that fits.

A config is resolved as training would resolve it, except that whatever is missing on this machine, such as the data
or the tokenizer, becomes a note. The cluster may well have it.
"""

import glob
import os
import re
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from megatron.config.build import build_config, missing_for_training
from megatron.config.custom import constructor
from megatron.config.layout import BatchPlan, count_replicas, min_world_size, plan_batch
from megatron.config.loading import Settings, format_overrides, with_overrides
from megatron.config.objective_checks import holds_reference
from megatron.config.schema.base import PathKind
from megatron.config.schema.data import DataConfig
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import RunConfig, keys_with
from megatron.cost.model import inactive_parameters, non_embedding_parameters, total_parameters
from megatron.data.indexed import dataset_exists
from megatron.launch.hosts import plan_hosts
from megatron.messages import UserError
from megatron.paths import is_url
from megatron.plan.architecture import count_weights, parameter_specs
from megatron.plan.memory import GIB, MemoryEstimate, Workload, estimate_memory
from megatron.plan.resolve import ResolvedRun, resolve_run
from megatron.plan.resuming import check_before_launch
from megatron.plan.save_folder import checkpoint_location, checkpoints_in
from megatron.plan.schedule import resolve_train_iters
from megatron.plan.search import propose_layout
from megatron.storage.bucket import BucketError, BucketPath
from megatron.text.inputs import HUB_PREFIX
from megatron.transfers import failing_fast

JSON_FORMAT_VERSION = 1

# The vocabulary sizes to assume without a tokenizer: by `tokenizer_type`, or else GPT-2's.
_USUAL_VOCAB_SIZES = {"SPMTokenizer": 32000}
_GPT2_VOCAB_SIZE = 50257
_MAX_PATHS_NAMED = 3
_KEYS_ABOUT_LOAD = ("load", "iteration", "finetune", "cooldown_iters")


@dataclass(frozen=True)
class CheckResult:
    config: RunConfig
    summary: dict[str, Any]
    """The fields of `deepy check --json`, which docs/configuration.md describes."""
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return {"format_version": JSON_FORMAT_VERSION, **self.summary, "notes": self.notes}


def check(settings: Settings, world_size: int | None = None, gpu_gib: float | None = None) -> CheckResult:
    """Validate the settings and summarise the run. With `gpu_gib`, also find whether it fits GPUs of that size."""
    with failing_fast():  # a run is often planned on a machine that cannot reach its bucket
        run = resolve_for_planning(settings)
        notes = list(run.notices)
        world_size = world_size or _default_world_size(run.config, settings, notes)
        summary = _summarize(settings, run, world_size, gpu_gib, notes)
    return CheckResult(run.config, summary, notes)


def resolve_for_planning(settings: Settings) -> ResolvedRun:
    """Resolve a run as training does, but fetch a `load` that is not on this machine only if the config needs it."""
    load = settings.values.get("load")
    is_remote = isinstance(load, str) and not os.path.exists(os.path.expanduser(load))
    if not is_remote or load == settings.values.get("save") or _needs_loaded_architecture(settings.values):
        return resolve_run(settings, need_tokenizer=False)
    as_written, _ = build_config(settings)
    if checkpoints_in(checkpoint_location(as_written.checkpoint)):  # a run that resumes never opens `load`
        return resolve_run(settings, need_tokenizer=False)

    # Resolve it as a new model, and then put the keys about `load` back.
    values = {key: value for key, value in settings.values.items() if key not in _KEYS_ABOUT_LOAD}
    run = resolve_run(replace(settings, values=values), need_tokenizer=False)
    schedule = run.config.schedule.model_copy(update={"cooldown_iters": as_written.schedule.cooldown_iters})
    config = run.config.model_copy(update={"checkpoint": as_written.checkpoint, "schedule": schedule})
    note = f"`load`: {load} is not on this machine, so it was not compared with the config"
    return replace(run, config=config, notices=[*run.notices, note])


def missing_start(settings: Settings, run: ResolvedRun) -> list[str]:
    """Return what `finetune` lacks: without `load` it would start from random weights. `--set load=null` allows it."""
    keys = run.config.checkpoint
    if keys.finetune and not (keys.load or run.resuming or "load" in settings.unset):
        return ["a model in `load` for `finetune`"]
    return []


def model_with_vocabulary(config: RunConfig, notes: list[str]) -> ModelConfig:
    """Return the model with a vocabulary size. If it has none, assume the usual one, and add a note."""
    size = _USUAL_VOCAB_SIZES.get(config.tokenizer.tokenizer_type, _GPT2_VOCAB_SIZE)
    if config.model.padded_vocab_size is None:
        notes.append(f"without the tokenizer, the counts assume {size:,} tokens")
    return config.model.with_vocabulary(size, config.parallel.model_parallel_size)


def build_workload(config: RunConfig, model: ModelConfig, batch: BatchPlan, seq_length: int) -> Workload:
    """Collect the inputs of the memory estimate. `model` is the config's, with its vocabulary size filled in."""
    return Workload(
        model=model,
        compute=config.compute,
        parallel=config.parallel,
        optimizer=config.optimizer,
        batch=batch,
        seq_length=seq_length,
        saves_in_background=config.checkpoint.checkpoint_in_background,  # a run saves even if it names no `save`
        holds_reference=holds_reference(config),
    )


def _needs_loaded_architecture(values: dict[str, Any]) -> bool:
    scaling = values.get("rope_scaling")
    if isinstance(scaling, dict) and "original_max_position_embeddings" not in scaling:
        return True
    return any(field.is_required() and key not in values for key, field in ModelConfig.model_fields.items())


def _default_world_size(config: RunConfig, settings: Settings, notes: list[str]) -> int:
    """Return the number of ranks that the config states, or else the fewest that it can run on."""
    launch = config.launch
    minimum = min_world_size(config.training, config.parallel)
    if launch.hostfile:
        if os.path.exists(launch.hostfile):
            return plan_hosts(launch, minimum).world_size
        notes.append(f"the hostfile {launch.hostfile} is not there")
    if launch.num_gpus:
        return launch.num_gpus * max(launch.num_nodes, 1)
    stated = settings.values.get("global_num_gpus")
    if type(stated) is int and stated > 0:
        return stated
    return minimum


def _summarize(
    settings: Settings, run: ResolvedRun, world_size: int, gpu_gib: float | None, notes: list[str]
) -> dict[str, Any]:
    """Return `CheckResult.summary`, and add to `notes` whatever training would still need."""
    config = run.config
    missing = missing_for_training(config) + missing_start(settings, run)
    if missing:
        notes.append(f"training also needs {'; '.join(missing)}")
    _note_missing_data(config.data, notes)
    model = model_with_vocabulary(config, notes)
    batch = _plan_batch_if_sized(run, world_size)
    if batch and not missing:
        check_before_launch(run, batch.global_batch)
    _validate_custom_objective(config)

    extra_parameters = _extra_custom_parameters(model)
    parameters = total_parameters(model) + extra_parameters
    summary: dict[str, Any] = {
        "config": config.to_flat(),
        "parameters": parameters,
        "active_parameters": parameters - inactive_parameters(model),
        "non_embedding_parameters": non_embedding_parameters(model) + extra_parameters,
        "trained_parameters": count_weights(model)["trained"] if model.has_frozen_weights else None,
        "vocabulary_rows": model.vocab_rows,
        "mlp_width": model.mlp_width,
        "world_size": world_size,
        "batch": None,
        "steps": config.training.train_iters,
        "memory_gib": None,
        "fits": None,
        "proposal": None,
    }
    if batch:
        summary["batch"] = asdict(batch)
        summary["steps"] = resolve_train_iters(config, run.progress, batch.global_batch).train_iters
    if batch and config.data.seq_length:
        workload = build_workload(config, model, batch, config.data.seq_length)
        summary |= _summarize_memory(settings, config, workload, gpu_gib)
        if model.custom_code:
            classes = " and ".join(model.custom_code)
            notes.append(f"the memory estimate counts {classes} as Deepy's own attention or MLP")
    elif gpu_gib:
        raise UserError("--gpu-memory needs `seq_length` and `train_micro_batch_size_per_gpu`. Add them with --set.")
    return summary


def _plan_batch_if_sized(run: ResolvedRun, world_size: int) -> BatchPlan | None:
    """Return the batch plan, or None if neither the config nor the checkpoint gives a batch size."""
    training = run.config.training
    count_replicas(run.config.parallel, world_size)  # refuses a world size that does not fit the layout
    stored_batch = run.progress.global_batch if run.progress else None
    if not (stored_batch or training.train_batch_size or training.train_micro_batch_size_per_gpu):
        return None
    return plan_batch(training, run.config.parallel, world_size, stored_batch)


def _validate_custom_objective(config: RunConfig) -> None:
    """Import the user's objective and bind its options, so that a misspelling shows before launch."""
    objective = config.optimizer.objective
    if objective.is_custom:
        constructor(objective.name, {}, config.optimizer.objective_options, "objective_options")


def _extra_custom_parameters(model: ModelConfig) -> int:
    """Build a model that has users' own layers, and return how many more parameters it has than `cost` counts."""
    if not model.custom_code:
        return 0
    specs = parameter_specs(model.without_adapters())
    return sum(spec.local_size for spec in specs.values()) - total_parameters(model)


def _summarize_memory(
    settings: Settings, config: RunConfig, workload: Workload, gpu_gib: float | None
) -> dict[str, Any]:
    estimate = estimate_memory(workload)
    summary: dict[str, Any] = {"memory_gib": _in_gib(estimate)}
    if not gpu_gib:
        return summary
    summary["fits"] = estimate.fits(gpu_gib * GIB)
    if summary["fits"]:
        return summary
    proposal = propose_layout(config, workload, gpu_gib * GIB, partial(_recheck, settings))
    if proposal:
        summary["proposal"] = {
            "world_size": proposal.world_size,
            "set": proposal.changes,
            "memory_gib": _in_gib(proposal.memory),
        }
    return summary


def _recheck(settings: Settings, changes: dict[str, Any], world_size: int) -> Workload:
    """Return the workload that a user gets by adding `changes` to the command line."""
    run = resolve_for_planning(with_overrides(settings, format_overrides(changes)))
    batch = _plan_batch_if_sized(run, world_size)
    assert batch and run.config.data.seq_length
    return build_workload(run.config, model_with_vocabulary(run.config, []), batch, run.config.data.seq_length)


def _in_gib(estimate: MemoryEstimate) -> dict[str, float]:
    sizes = asdict(estimate) | {"device": estimate.device}
    return {name: size / GIB for name, size in sizes.items()}


def _note_missing_data(data: DataConfig, notes: list[str]) -> None:
    dataset_keys = keys_with(PathKind.DATASET)
    unreachable_buckets: set[str] = set()
    for key, value in data:
        if not value or key not in dataset_keys:
            continue
        if isinstance(value, str):
            paths = [value]
        else:
            paths = list(filter(None, value))
        missing = []
        for path in paths:
            bucket = BucketPath(path).bucket.url if is_url(path) else ""
            try:
                if bucket not in unreachable_buckets and not _data_exists(path):
                    missing.append(path)
            except BucketError as error:
                unreachable_buckets.add(bucket)
                notes.append(f"the data in {bucket} was not looked for: {error}")
        if missing:
            note = f"`{key}`: no dataset or file at {', '.join(missing[:_MAX_PATHS_NAMED])}"
            if len(missing) > _MAX_PATHS_NAMED:
                note += f" and {len(missing) - _MAX_PATHS_NAMED} more"
            notes.append(note)


def _data_exists(path: str) -> bool:
    """Return whether `path` names a dataset, a file, a folder or a glob with a match."""
    if path.startswith(HUB_PREFIX):
        return True  # only a download could tell
    if not is_url(path):
        return dataset_exists(path) or os.path.exists(path) or any(glob.iglob(path))
    # For a glob in a bucket, look only at the folder before the first wildcard.
    prefix, wildcard, _ = re.split(r"(/[^/]*[*?[])|$", path, maxsplit=1)
    remote = BucketPath(prefix)
    if wildcard:
        return bool(remote.names())
    return replace(remote, url=f"{prefix}.idx").is_file() or remote.is_file() or bool(remote.names())
