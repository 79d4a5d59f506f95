"""The samples of one training step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from megatron.config.batch import BatchPlan
from megatron.data.loader import collate
from megatron.data.members import Source
from megatron.data.order import Excerpt
from megatron.data.preferences import rows_of_sides
from megatron.data.splits import Split
from megatron.run.inspection.excerpts import Report, describe_runs, run_lines, table
from megatron.tokenizer import Tokenizer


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
