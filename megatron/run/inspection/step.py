"""The report on one training step: the exact samples that a run read, or will read, and on which rank.

The sample order is a function of the config and the checkpoint's data position, so it is rebuilt, and not logged.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from megatron.checkpoint.format import Progress, saved_steps, step_folder
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.retention import is_ancestor
from megatron.checkpoint.stored import StoredModel
from megatron.config.build import RunConfig, build_config, check_trainable
from megatron.config.layout import BatchPlan, min_world_size, plan_batch
from megatron.config.loading import Settings
from megatron.data.loader import collate
from megatron.data.order import Excerpt
from megatron.data.position import DataPosition
from megatron.data.samples import preference_rows
from megatron.data.sources import Source
from megatron.data.streams import SampleStream
from megatron.launch.hosts import planned_world_size
from megatron.messages import UserError, notice
from megatron.plan.resolve import build_run_splits, data_position_of, resolve_run
from megatron.run.inspection.report import Report, describe_spans, format_spans, format_table
from megatron.storage.bucket import storage_path
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import build_tokenizer


def describe_step_of_run(latest: StoredModel, step: int, world_size: int | None, max_samples: int | None) -> Report:
    """Describe a step under the config that the run had then, as far as its checkpoints tell."""
    if latest.progress is None:
        raise UserError(f"{latest.source} keeps no record of its training. Give --step a run's folder or a config.")
    stored = _first_checkpoint_after(latest, step)
    config, _ = build_config(stored.settings)
    tokenizer = stored.tokenizer() or build_tokenizer(config.tokenizer)
    world_size = world_size or _configured_world_size(config)
    return _describe_step(config, tokenizer, stored.progress, step, world_size, max_samples)


def describe_step_of_config(settings: Settings, step: int, world_size: int | None, max_samples: int | None) -> Report:
    """Describe a step as `deepy train` would reach it: from `save`, or else from `load`, or else from scratch."""
    run = resolve_run(settings)
    assert run.tokenizer
    config = run.config
    progress = run.progress
    world_size = world_size or planned_world_size(config.launch, min_world_size(config.training, config.parallel))
    if run.stored and progress and progress.data_position and step <= progress.step:
        return describe_step_of_run(run.stored, step, world_size, max_samples)
    return _describe_step(config, run.tokenizer, progress, step, world_size, max_samples)


def format_step(report: Report) -> Iterator[str]:
    first = report["first_sample"]
    yield f"step {report['step']}: samples {first} to {first + report['global_batch'] - 1}"
    layout = "{global_batch} = {micro_batch} per micro-batch x {accumulation} micro-steps x {data_parallel} ranks"
    counts = report["counts"]
    in_loss = counts["tokens"] - counts["padded"] - counts["masked"]
    positions = (
        f"{counts['tokens']:,}: {in_loss:,} in the loss, {counts['masked']:,} masked, {counts['padded']:,} padding"
    )
    yield from format_table(
        [
            ("batch", layout.format(**report)),
            ("shapes", ", ".join(f"{name} {shape}" for name, shape in report["shapes"].items())),
            ("positions", positions),
            ("documents", f"{counts['documents']:,} begin here, {counts['cut']:,} tokens cut off"),
        ]
    )
    for sample in report["samples"]:
        yield from _format_sample(sample)
    num_hidden = report["global_batch"] - len(report["samples"])
    if num_hidden:
        yield f"\n{num_hidden:,} more samples are not shown."


def _format_sample(sample: Report) -> Iterator[str]:
    yield "\nsample {sample} (rank {rank}, micro-step {micro_step}) from {source}".format(**sample)
    for part in sample["documents"]:
        extent = "whole"
        if part["length"] != part["of"]:
            extent = f"tokens {part['offset']} to {part['offset'] + part['length'] - 1} of {part['of']}"
        yield f"  {part.get('side', 'document')} {part['document']}, {extent}"
        for line in format_spans(part["runs"]):
            yield f"    {line}"
    if "rewards" in sample:
        yield f"  reward {sample['rewards']:g}"
    if sample["padded"]:
        yield f"  padding, {sample['padded']} positions"


def _describe_step(
    config: RunConfig,
    tokenizer: Tokenizer,
    progress: Progress | None,
    step: int,
    world_size: int,
    max_samples: int | None,
) -> Report:
    """Rebuild the run's sample order, find the step's samples and batch layout in it, and describe them."""
    check_trainable(config)
    training = config.training
    plan = plan_batch(training, config.parallel, world_size, progress.global_batch if progress else None)
    splits = build_run_splits(config, tokenizer, progress, plan.global_batch)
    if step > splits.train_iters:
        raise UserError(f"There is no step {step}: the run ends at step {splits.train_iters}.")
    if _is_skipped(config, step):
        notice(f"step {step} is in skip_steps, so this batch makes no update.")
    positions = splits.train.plan.step_samples(step)
    if len(positions) != plan.global_batch:  # the batch size has changed since that step
        if len(positions) % plan.data_parallel:
            world_size = config.parallel.ranks_per_replica
        without_batch_size = training.model_copy(update={"train_batch_size": None})
        plan = plan_batch(without_batch_size, config.parallel, world_size, len(positions))
    return {"step": step} | _describe_batch(splits.train, positions, plan, tokenizer, max_samples)


def _describe_batch(
    train: SampleStream, positions: range, plan: BatchPlan, tokenizer: Tokenizer, max_samples: int | None
) -> Report:
    """Count the tokens of all samples at `positions`, and describe the first `max_samples` of them."""
    counts: Counter[str] = Counter()
    for position in positions:
        counts.update(train[position].counts)
    batch = collate([train[position] for position in positions[: plan.micro_batch]])
    shapes = {}
    for field in fields(batch):
        tensor = getattr(batch, field.name)
        if tensor is not None:
            shapes[field.name] = list(tensor.shape)
    samples = []
    for index, position in enumerate(positions[:max_samples]):
        samples.append(_describe_sample(train, position, index, plan, tokenizer))
    return {
        "first_sample": positions.start,
        "global_batch": plan.global_batch,
        "micro_batch": plan.micro_batch,
        "accumulation": plan.accumulation,
        "data_parallel": plan.data_parallel,
        "shapes": shapes,
        "counts": dict(counts),
        "samples": samples,
    }


def _is_skipped(config: RunConfig, step: int) -> bool:
    for entry in config.training.skip_steps:
        first, last = (entry, entry) if isinstance(entry, int) else entry
        if first <= step <= last:
            return True
    return False


def _describe_sample(train: SampleStream, position: int, index: int, plan: BatchPlan, tokenizer: Tokenizer) -> Report:
    """Describe the sample at `position` in the run's order, which is number `index` within its step."""
    sample = train[position]
    origin = train.origin(position)
    source = train.sources[origin.source_id]
    sides = [("", source)]
    if source.rejected is not None:
        sides = [("chosen", source), ("rejected", source.rejected)]
    rows = preference_rows(source, origin.row, train.rules.seq_length)
    documents = []
    for (side, side_source), row, weights in zip(sides, rows, np.atleast_2d(sample.loss_weights), strict=True):
        for document in _describe_excerpts(side_source, row.excerpts, weights, tokenizer):
            if side:
                document["side"] = side
            documents.append(document)

    # A step's micro-batches go to the data ranks in turn.
    micro_step, rank = divmod(index // plan.micro_batch, plan.data_parallel)
    report = {"sample": position, "rank": rank, "micro_step": micro_step, "source": source.name}
    for name, value in sample._asdict().items():
        if isinstance(value, np.ndarray | np.floating):
            report[name] = value.tolist()
    return report | {"padded": sample.counts["padded"], "documents": documents}


def _describe_excerpts(
    source: Source, excerpts: list[Excerpt], loss_weights: np.ndarray, tokenizer: Tokenizer
) -> Iterator[Report]:
    # A token's loss weight stands where it is predicted, which is one position before its own.
    loss_mask = np.concatenate([[False], loss_weights > 0]).tolist()
    start = 0
    for excerpt in excerpts:
        end = start + excerpt.length
        spans = describe_spans(source.tokens.read(*excerpt).tolist(), loss_mask[start:end], tokenizer)
        yield excerpt._asdict() | {"of": int(source.tokens.sizes[excerpt.document]), "runs": spans}
        start = end


def _configured_world_size(config: RunConfig) -> int:
    """Return the world size that the keys imply. Checkpoints record none, and this machine may have other devices."""
    if config.launch.num_gpus:
        return config.launch.num_gpus * max(config.launch.num_nodes, 1)
    return min_world_size(config.training, config.parallel)


def _first_checkpoint_after(latest: StoredModel, step: int) -> StoredModel:
    """Return the earliest ancestor of `latest` from `step` on. A run that was rolled back has other checkpoints too."""
    assert latest.progress
    run = storage_path(latest.source).parent
    latest_position = data_position_of(latest.progress)
    for number in saved_steps(run):
        if not step <= number < latest.progress.step:
            continue
        try:
            stored = open_model(str(step_folder(run, number)))
        except UserError:
            continue
        if not (stored.progress and is_ancestor(stored.progress, latest.progress)):
            continue
        if _shares_history(data_position_of(stored.progress), number, latest_position):
            return stored
    return latest


def _shares_history(earlier: DataPosition, steps_done: int, later: DataPosition) -> bool:
    """Return whether both positions have the same datasets, blends and batch sizes up to `earlier`."""

    def history(position: DataPosition) -> tuple[list, list]:
        mixes = [mix for mix in position.mixes if mix.start < earlier.samples_consumed]
        paces = [pace for pace in position.paces if pace.steps_done < steps_done]
        return mixes, paces

    same_sources = all(old.is_same_source(new) for old, new in zip(earlier.sources, later.sources, strict=False))
    return same_sources and history(earlier) == history(later)
