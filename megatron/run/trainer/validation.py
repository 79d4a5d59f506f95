"""Loss on held-out data: overall, per source and by position."""

from collections.abc import Callable
from itertools import islice, pairwise

import torch
from torch import Tensor

from megatron.config.batch import BatchPlan
from megatron.data.batch import Batch
from megatron.data.loader import step_loader
from megatron.data.splits import Split
from megatron.engine.engine import Engine


def held_out_losses(
    engine: Engine,
    split: Split,
    name: str,
    plan: BatchPlan,
    steps: range,
    position_buckets: int,
    on_step: Callable[[str], None],
) -> dict[str, float]:
    """Metrics named `<name>/loss...` over the split's batches `steps`. All ranks call this together."""
    mesh, length = engine.mesh, split.rules.seq_length
    # Row 0 sums losses, and row 1 counts tokens.
    by_source = torch.zeros(2, len(split.source_names), dtype=torch.float64, device=engine.device)
    by_position = torch.zeros(2, length, dtype=torch.float64, device=engine.device)

    def add(batch: Batch, losses: Tensor) -> None:
        if mesh.tensor.is_first:
            weights = mesh.context.share(batch.loss_weights, 1).double()
            both = torch.stack([losses * weights, weights])
            by_source.index_add_(1, batch.source_ids, both.sum(2))
            # Under document masking, the position that matters is the one within the document.
            positions = torch.arange(length, device=losses.device) if batch.positions is None else batch.positions
            by_position.index_add_(1, mesh.context.share(positions, -1).expand_as(losses).flatten(), both.flatten(1))

    start = steps.start * plan.global_batch
    with step_loader(split, start, plan, mesh.data.rank, num_workers=0, pin_memory=False) as loader:
        for number, data in enumerate(islice(loader, len(steps)), 1):
            on_step(f"{name} batch {number}")
            engine.eval_step(data.batches, add)
    mesh.world.sum_(by_source)
    totals = {f"{name}/loss": by_source.sum(1)}
    if len(split.source_names) > 1:
        totals |= {f"{name}/loss/{source}": by_source[:, index] for index, source in enumerate(split.source_names)}
    if position_buckets:
        mesh.world.sum_(by_position)
        edges = [length * bucket // position_buckets for bucket in range(position_buckets + 1)]
        for first, end in pairwise(edges):
            totals[f"{name}/loss_by_position/{first}-{end - 1}"] = by_position[:, first:end].sum(1)
    return {metric: (total[0] / total[1]).item() for metric, total in totals.items() if total[1] > 0}
