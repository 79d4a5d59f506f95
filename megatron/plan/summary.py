"""What `deepy check` finds out about a config, as plain data."""

import glob
import os
import re
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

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
from megatron.plan.architecture import count_weights
from megatron.plan.memory import GIB, MemoryEstimate, Workload, estimate_memory
from megatron.plan.resolve import ResolvedRun, resolve_run
from megatron.plan.resuming import check_before_launch
from megatron.plan.save_folder import checkpoint_location, checkpoints_in
from megatron.plan.schedule import resolve_train_iters
from megatron.plan.search import Recheck, propose_layout
from megatron.storage.bucket import BucketError, BucketPath
from megatron.text.inputs import HUB_PREFIX
from megatron.transfers import failing_fast

JSON_FORMAT_VERSION = 1
_USUAL_VOCABULARY = {"SPMTokenizer": 32000}
_GPT2_VOCABULARY = 50257
_MOST_PATHS_NAMED = 3


class Checked(NamedTuple):
    config: RunConfig
    found: dict[str, Any]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return {"format_version": JSON_FORMAT_VERSION, **self.found, "notes": self.notes}


def check(settings: Settings, world_size: int | None = None, gpu_gib: float | None = None) -> Checked:
    """Needs no GPU, and starts and prints nothing."""
    with failing_fast():  # a plan is often made on a machine that cannot reach the run's bucket
        run = resolve_for_planning(settings)
        notes = list(run.notices)
        world_size = world_size or default_world_size(run.config, settings, notes)
        return Checked(run.config, survey(settings, run, world_size, gpu_gib, notes), notes)


def missing_start(settings: Settings, run: ResolvedRun) -> list[str]:
    """Without `load`, a fine-tuning run would start from random weights. `--set load=null` means just that."""
    keys = run.config.checkpoint
    if keys.finetune and not (keys.load or run.resuming or "load" in settings.unset):
        return ["a model in `load` for `finetune`"]
    return []


def resolve_for_planning(settings: Settings) -> ResolvedRun:
    """As training resolves it, but a model that is not on this machine is fetched only if the config needs it."""
    load = settings.values.get("load")
    elsewhere = isinstance(load, str) and not os.path.exists(os.path.expanduser(load))
    if not elsewhere or load == settings.values.get("save") or _depends_on_loaded_model(settings.values):
        return resolve_run(settings, need_tokenizer=False)
    written = build_config(settings)[0]
    if checkpoints_in(checkpoint_location(written.checkpoint)):  # a run that resumes never opens `load`
        return resolve_run(settings, need_tokenizer=False)
    about_load = ("load", "iteration", "finetune", "cooldown_iters")
    values = {key: value for key, value in settings.values.items() if key not in about_load}
    run = resolve_run(replace(settings, values=values), need_tokenizer=False)
    schedule = run.config.schedule.model_copy(update={"cooldown_iters": written.schedule.cooldown_iters})
    config = run.config.model_copy(update={"checkpoint": written.checkpoint, "schedule": schedule})
    note = f"`load`: {load} is not on this machine, so it was not compared with the config"
    return replace(run, config=config, notices=[*run.notices, note])


def _depends_on_loaded_model(values: dict[str, Any]) -> bool:
    scaling = values.get("rope_scaling")
    if isinstance(scaling, dict) and "original_max_position_embeddings" not in scaling:
        return True
    return any(field.is_required() and key not in values for key, field in ModelConfig.model_fields.items())


def survey(
    settings: Settings, run: ResolvedRun, world_size: int, gpu_gib: float | None, notes: list[str]
) -> dict[str, Any]:
    """Adds to `notes` what is not in place for training."""
    config, training = run.config, run.config.training
    if missing := missing_for_training(config) + missing_start(settings, run):
        notes.append(f"training also needs {'; '.join(missing)}")
    _note_missing_data(config.data, notes)
    model = model_with_vocabulary(config, notes)
    batch = _batch_of(run, world_size)
    if batch and not missing:
        check_before_launch(run, batch.global_batch)
    correction = _try_custom_code(config, model)
    found: dict[str, Any] = {
        "config": config.to_flat(),
        "parameters": total_parameters(model) + correction,
        "active_parameters": total_parameters(model) + correction - inactive_parameters(model),
        "non_embedding_parameters": non_embedding_parameters(model) + correction,
        "trained_parameters": count_weights(model)["trained"] if model.has_frozen_weights else None,
        "vocabulary_rows": model.vocab_rows,
        "mlp_width": model.mlp_width,
        "world_size": world_size,
        "batch": asdict(batch) if batch else None,
        "steps": (resolve_train_iters(config, run.progress, batch.global_batch) if batch else training).train_iters,
        **dict.fromkeys(("memory_gib", "fits", "proposal")),
    }
    if batch and config.data.seq_length:
        workload = build_workload(config, model, batch, config.data.seq_length)
        found |= _memory(config, workload, gpu_gib, partial(_recheck, settings))
        if model.custom_code:
            notes.append(
                f"the memory estimate counts {' and '.join(model.custom_code)} as Deepy's own attention or MLP"
            )
    elif gpu_gib:
        raise UserError("--gpu-memory needs `seq_length` and `train_micro_batch_size_per_gpu`. Add them with --set.")
    return found


def _batch_of(run: ResolvedRun, world_size: int) -> BatchPlan | None:
    training, parallel = run.config.training, run.config.parallel
    count_replicas(parallel, world_size)
    kept = run.progress.global_batch if run.progress else None
    sized = kept or training.train_batch_size or training.train_micro_batch_size_per_gpu
    return plan_batch(training, parallel, world_size, kept) if sized else None


def _recheck(settings: Settings, changes: dict[str, Any], world_size: int) -> Workload:
    """What a user gets who adds `changes` to the command line."""
    run = resolve_for_planning(with_overrides(settings, format_overrides(changes)))
    batch = _batch_of(run, world_size)
    assert batch and run.config.data.seq_length
    return build_workload(run.config, model_with_vocabulary(run.config, []), batch, run.config.data.seq_length)


def _try_custom_code(config: RunConfig, model: ModelConfig) -> int:
    """Finds a misspelt class or option. Returns how many more weights the model has than its cost counts."""
    objective = config.optimizer.objective
    if objective.is_custom:
        constructor(objective.name, {}, config.optimizer.objective_options, "objective_options")
    if not model.custom_code:
        return 0
    from megatron.model import LanguageModel

    return sum(
        spec.local_size for spec in LanguageModel(model.without_adapters()).shard_specs().values()
    ) - total_parameters(model)


def model_with_vocabulary(config: RunConfig, notes: list[str]) -> ModelConfig:
    """Where neither a tokenizer nor a key gave its size, assumes the usual one and adds that to `notes`."""
    size = _USUAL_VOCABULARY.get(config.tokenizer.tokenizer_type, _GPT2_VOCABULARY)
    if config.model.padded_vocab_size is None:
        notes.append(f"without the tokenizer, the counts assume {size:,} tokens")
    return config.model.with_vocabulary(size, config.parallel.model_parallel_size)


def default_world_size(config: RunConfig, settings: Settings, notes: list[str]) -> int:
    """The ranks that the config speaks of, or else the fewest that it can run on."""
    launch, fewest = config.launch, min_world_size(config.training, config.parallel)
    if launch.hostfile and os.path.exists(launch.hostfile):
        return plan_hosts(launch, fewest).world_size
    if launch.hostfile:
        notes.append(f"the hostfile {launch.hostfile} is not there")
    if launch.num_gpus:
        return launch.num_gpus * max(launch.num_nodes, 1)
    stated = settings.values.get("global_num_gpus")
    return stated if type(stated) is int and stated > 0 else fewest


def build_workload(config: RunConfig, model: ModelConfig, batch: BatchPlan, seq_length: int) -> Workload:
    background = config.checkpoint.checkpoint_in_background  # a run saves even if it names no `save`
    sections = config.compute, config.parallel, config.optimizer
    return Workload(model, *sections, batch, seq_length, background, holds_reference(config))


def _memory(config: RunConfig, workload: Workload, gpu_gib: float | None, recheck: Recheck) -> dict[str, Any]:
    estimate = estimate_memory(workload)
    found: dict[str, Any] = {"memory_gib": _in_gib(estimate)}
    if gpu_gib:
        found["fits"] = estimate.fits(gpu_gib * GIB)
        if not found["fits"] and (proposal := propose_layout(config, workload, gpu_gib * GIB, recheck)):
            memory = _in_gib(proposal.memory)
            found["proposal"] = {"world_size": proposal.world_size, "set": proposal.changes, "memory_gib": memory}
    return found


def _in_gib(estimate: MemoryEstimate) -> dict[str, float]:
    return {name: size / GIB for name, size in (asdict(estimate) | {"device": estimate.device}).items()}


def _is_there(path: str) -> bool:
    if path.startswith(HUB_PREFIX):
        return True  # for all that is known without a download
    if not is_url(path):
        return dataset_exists(path) or os.path.exists(path) or any(glob.iglob(path))
    folder, wildcard, _ = re.split(r"(/[^/]*[*?[])|$", path, maxsplit=1)
    remote = BucketPath(folder)
    if wildcard:
        return bool(remote.names())
    return replace(remote, url=f"{folder}.idx").is_file() or remote.is_file() or bool(remote.names())


def _note_missing_data(data: DataConfig, notes: list[str]) -> None:
    unreachable: set[str] = set()
    dataset_keys = keys_with(PathKind.DATASET)
    for key, value in data:
        if not value or key not in dataset_keys:
            continue
        absent = []
        for path in [value] if isinstance(value, str) else filter(None, value):
            bucket = BucketPath(path).bucket.url if is_url(path) else ""
            try:
                if bucket not in unreachable and not _is_there(path):
                    absent.append(path)
            except BucketError as error:
                unreachable.add(bucket)
                notes.append(f"the data in {bucket} was not looked for: {error}")
        if absent:
            more = f" and {len(absent) - _MOST_PATHS_NAMED} more" if len(absent) > _MOST_PATHS_NAMED else ""
            notes.append(f"`{key}`: no dataset or file at {', '.join(absent[:_MOST_PATHS_NAMED])}{more}")
