"""The samples of one training step.

Works out what a run read, or will read, at a given step.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from megatron.checkpoint import Progress, StoredModel, open_model
from megatron.checkpoint.folders import saved_steps, step_folder
from megatron.checkpoint.retention import is_ancestor
from megatron.config.build import RunConfig, build_config, check_trainable
from megatron.config.layout import BatchPlan, min_world_size, plan_batch
from megatron.config.loading import Settings
from megatron.data.loader import collate
from megatron.data.members import Source
from megatron.data.order import Excerpt
from megatron.data.preferences import rows_of_sides
from megatron.data.splits import DataPosition, Split
from megatron.launch import planned_world_size
from megatron.messages import UserError, notice
from megatron.plan.resolve import build_run_splits, data_position_of, resolve_run
from megatron.run.inspection.dataset import Report, describe_runs, run_lines, table
from megatron.storage.bucket import storage_path
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import build_tokenizer


def describe_step(
    train: Split, step: int, positions: range, plan: BatchPlan, tokenizer: Tokenizer, limit: int | None
) -> Report:
    """Counts all samples at `positions`, and describes the first `limit` of them."""
    counts: Counter[str] = Counter()
    for position in positions:
        counts.update(train[position].counts)
    batch = collate([train[position] for position in positions[: plan.micro_batch]])
    tensors = {field.name: getattr(batch, field.name) for field in fields(batch)}
    return {
        "step": step,
        "first_sample": positions.start,
        "global_batch": plan.global_batch,
        "micro_batch": plan.micro_batch,
        "accumulation": plan.accumulation,
        "data_parallel": plan.data_parallel,
        "shapes": {name: list(tensor.shape) for name, tensor in tensors.items() if tensor is not None},
        "counts": dict(counts),
        "samples": [_sample(train, position, at, plan, tokenizer) for at, position in enumerate(positions[:limit])],
    }


def _sample(train: Split, position: int, place: int, plan: BatchPlan, tokenizer: Tokenizer) -> Report:
    sample, origin = train[position], train.origin(position)
    source = train.sources[origin.source_id]
    sides = [("", source)]
    if source.rejected is not None:
        sides = [("chosen", source), ("rejected", source.rejected)]
    documents = []
    rows = rows_of_sides(source, origin.row, train.rules.seq_length)
    for (side, own), row, weights in zip(sides, rows, np.atleast_2d(sample.loss_weights), strict=True):
        excerpts = row.excerpts
        documents += [part | {"side": side} if side else part for part in _documents(own, excerpts, weights, tokenizer)]
    micro_step, rank = divmod(place // plan.micro_batch, plan.data_parallel)
    arrays = {
        name: value.tolist() for name, value in sample._asdict().items() if isinstance(value, np.ndarray | np.floating)
    }
    where = {"sample": position, "rank": rank, "micro_step": micro_step, "source": source.name}
    return where | arrays | {"padded": sample.counts["padded"], "documents": documents}


def _documents(source: Source, excerpts: list[Excerpt], weights: np.ndarray, tokenizer: Tokenizer) -> Iterator[Report]:
    # A token counts where it is predicted, which is one position before its own.
    counted, start = np.concatenate([[False], weights > 0]).tolist(), 0
    for excerpt in excerpts:
        runs = describe_runs(source.tokens.read(*excerpt).tolist(), counted[start : start + excerpt.length], tokenizer)
        yield excerpt._asdict() | {"of": int(source.tokens.sizes[excerpt.document]), "runs": runs}
        start += excerpt.length


def step_lines(report: Report) -> Iterator[str]:
    counts, first = report["counts"], report["first_sample"]
    counted = counts["tokens"] - counts["padded"] - counts["masked"]
    yield f"step {report['step']}: samples {first} to {first + report['global_batch'] - 1}"
    layout = "{global_batch} = {micro_batch} per micro-batch x {accumulation} micro-steps x {data_parallel} ranks"
    positions = (
        f"{counts['tokens']:,}: {counted:,} in the loss, {counts['masked']:,} masked, {counts['padded']:,} padding"
    )
    yield from table(
        [
            ("batch", layout.format(**report)),
            ("shapes", ", ".join(f"{name} {shape}" for name, shape in report["shapes"].items())),
            ("positions", positions),
            ("documents", f"{counts['documents']:,} begin here, {counts['cut']:,} tokens cut off"),
        ]
    )
    for sample in report["samples"]:
        yield "\nsample {sample} (rank {rank}, micro-step {micro_step}) from {source}".format(**sample)
        for part in sample["documents"]:
            span = f"tokens {part['offset']} to {part['offset'] + part['length'] - 1} of {part['of']}"
            extent = "whole" if part["length"] == part["of"] else span
            yield f"  {part.get('side', 'document')} {part['document']}, {extent}"
            yield from (f"    {line}" for line in run_lines(part["runs"]))
        if "rewards" in sample:
            yield f"  reward {sample['rewards']:g}"
        if sample["padded"]:
            yield f"  padding, {sample['padded']} positions"
    if hidden := report["global_batch"] - len(report["samples"]):
        yield f"\n{hidden:,} more samples are not shown."


def step_of_run(latest: StoredModel, step: int, world_size: int | None, limit: int | None) -> Report:
    """The config is the one that the run had at that step, as far as its checkpoints tell."""
    if latest.progress is None:
        raise UserError(f"{latest.source} keeps no record of its training. Give --step a run's folder or a config.")
    stored = _first_to_record(latest, step)
    config, _ = build_config(stored.settings)
    tokenizer = stored.tokenizer() or build_tokenizer(config.tokenizer)
    return _step(config, tokenizer, stored.progress, step, world_size or _keys_world_size(config), limit)


def step_of_config(settings: Settings, step: int, world_size: int | None, limit: int | None) -> Report:
    """As `deepy train` would go about it: from `save`, or else from `load`, or else from the beginning."""
    run = resolve_run(settings)
    assert run.tokenizer
    config, progress = run.config, run.progress
    world_size = world_size or planned_world_size(config.launch, min_world_size(config.training, config.parallel))
    if run.stored and progress and progress.data_position and step <= progress.step:
        return step_of_run(run.stored, step, world_size, limit)
    return _step(config, run.tokenizer, progress, step, world_size, limit)


def _step(
    config: RunConfig, tokenizer: Tokenizer, progress: Progress | None, step: int, world_size: int, limit: int | None
) -> Report:
    check_trainable(config)
    training = config.training
    plan = plan_batch(training, config.parallel, world_size, progress.global_batch if progress else None)
    splits = build_run_splits(config, tokenizer, progress, plan.global_batch)
    if step > splits.train_iters:
        raise UserError(f"There is no step {step}: the run ends at step {splits.train_iters}.")
    if any(step == skip if isinstance(skip, int) else skip[0] <= step <= skip[1] for skip in training.skip_steps):
        notice(f"step {step} is in skip_steps, so this batch makes no update.")
    positions = splits.train.plan.step_samples(step)
    if len(positions) != plan.global_batch:
        # The batch size has changed since that step.
        ranks = config.parallel.ranks_per_replica if len(positions) % plan.data_parallel else world_size
        plan = plan_batch(
            training.model_copy(update={"train_batch_size": None}), config.parallel, ranks, len(positions)
        )
    return describe_step(splits.train, step, positions, plan, tokenizer, limit)


def _keys_world_size(config: RunConfig) -> int:
    """Checkpoints do not record their ranks, and the machine that inspects one may have other devices."""
    nodes = max(config.launch.num_nodes, 1)
    return (
        config.launch.num_gpus * nodes if config.launch.num_gpus else min_world_size(config.training, config.parallel)
    )


def _first_to_record(latest: StoredModel, step: int) -> StoredModel:
    """The earliest checkpoint from `step` on that leads to `latest`. A run that was set back leaves others behind."""
    assert latest.progress
    run, history = storage_path(latest.source).parent, data_position_of(latest.progress)
    for number in saved_steps(run):
        if step <= number < latest.progress.step:
            try:
                stored = open_model(str(step_folder(run, number)))
            except UserError:
                continue
            if not (stored.progress and is_ancestor(stored.progress, latest.progress)):
                continue
            if _leads_to(data_position_of(stored.progress), number, history):
                return stored
    return latest


def _leads_to(earlier: DataPosition, steps_done: int, later: DataPosition) -> bool:
    def past(position: DataPosition) -> tuple[list, list]:
        mixes = [mix for mix in position.mixes if mix.start < earlier.samples_consumed]
        return mixes, [pace for pace in position.paces if pace.steps_done < steps_done]

    same_sources = all(a.became(b) for a, b in zip(earlier.sources, later.sources, strict=False))
    return same_sources and past(earlier) == past(later)
