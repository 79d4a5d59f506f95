"""Loss on held-out data: overall, per source and by position."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from megatron.config.batch import BatchPlan
from megatron.config.training import TrainingConfig
from megatron.data.batch import Batch
from megatron.data.held_out import HeldOutSet
from megatron.data.loader import StepData, step_loader
from megatron.data.splits import Split
from megatron.engine.engine import Engine


def held_out_losses(
    engine: Engine,
    split: HeldOutSet | Split,
    name: str,
    number: int,
    plan: BatchPlan,
    config: TrainingConfig,
    fetch: Callable[[Iterator[StepData], str], StepData],
) -> dict[str, float]:
    """Metrics named `<name>/loss...`. All ranks call this together. `number` says where a moving window stands."""
    if isinstance(split, HeldOutSet):
        start, batches, sample_weights = 0, -(-len(split) // plan.global_batch), split.sample_weights
    else:
        start, batches = number * config.eval_iters * plan.global_batch, config.eval_iters
        sample_weights = [1.0] * len(split.source_names)
    mesh, length = engine.mesh, split.rules.seq_length
    scales = torch.tensor(sample_weights, dtype=torch.float64, device=engine.device)
    # Row 0 sums losses, and row 1 counts tokens.
    by_source = torch.zeros(2, len(split.source_names), dtype=torch.float64, device=engine.device)
    by_position = torch.zeros(2, length, dtype=torch.float64, device=engine.device)

    def add(batch: Batch, losses: Tensor) -> None:
        if mesh.tensor.is_first:
            weights = mesh.context.share(batch.loss_weights, 1) * scales[batch.source_ids, None]
            both = torch.stack([losses * weights, weights])
            by_source.index_add_(1, batch.source_ids, both.sum(2))
            # Under document masking, the position that matters is the one within the document.
            positions = torch.arange(length, device=losses.device) if batch.positions is None else batch.positions
            by_position.index_add_(1, mesh.context.share(positions, -1).expand_as(losses).flatten(), both.flatten(1))

    with step_loader(split, start, plan, mesh.data.rank, num_workers=0, pin_memory=False) as loader:
        for done in range(batches):
            engine.eval_step(fetch(loader, f"{name} batch {done + 1}").batches, add)
    mesh.world.sum_(by_source)
    totals = {f"{name}/loss": by_source.sum(1)}
    if len(split.source_names) > 1:
        totals |= {f"{name}/loss/{source}": by_source[:, index] for index, source in enumerate(split.source_names)}
    if buckets := config.eval_position_buckets:
        mesh.world.sum_(by_position)
        for first, end in pairwise(length * bucket // buckets for bucket in range(buckets + 1)):
            totals[f"{name}/loss_by_position/{first}-{end - 1}"] = by_position[:, first:end].sum(1)
    return {metric: (total[0] / total[1]).item() for metric, total in totals.items() if total[1] > 0}
