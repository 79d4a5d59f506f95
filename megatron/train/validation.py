"""Loss on held-out data: overall, per source, per byte and by position."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from megatron.config.batch import BatchPlan
from megatron.config.root import RunConfig
from megatron.data.batch import Batch
from megatron.data.held_out import HeldOutSet
from megatron.data.loader import StepData, step_loader
from megatron.data.splits import Split
from megatron.engine.engine import Engine
from megatron.engine.objectives import Terms
from megatron.tokenizer import Tokenizer

Fetch = Callable[[Iterator[StepData], str], StepData]


class Validation:
    def __init__(self, engine: Engine, config: RunConfig, plan: BatchPlan, tokenizer: Tokenizer) -> None:
        self._engine, self._config, self._plan, self._tokenizer = engine, config, plan, tokenizer
        self._bytes: dict[str, Tensor] = {}
        """By source, for the splits that read the same samples each time."""

    def measure(self, split: HeldOutSet | Split, name: str, number: int, fetch: Fetch) -> dict[str, float]:
        """Metrics named `<name>/loss...`. All ranks call this together. `number` says where a moving window stands."""
        engine, plan, config = self._engine, self._plan, self._config.training
        if isinstance(split, HeldOutSet):
            start, batches, sample_weights = 0, -(-len(split) // plan.global_batch), split.sample_weights
        else:
            start, batches = number * config.eval_iters * plan.global_batch, config.eval_iters
            sample_weights = [1.0] * len(split.source_names)
        mesh, length = engine.mesh, split.rules.seq_length
        scales = torch.tensor(sample_weights, dtype=torch.float64, device=engine.device)
        metrics = engine.objective.metrics
        # A row for each metric's sum, and last their count.
        by_source = torch.zeros(len(metrics) + 1, len(split.source_names), dtype=torch.float64, device=engine.device)
        by_position = torch.zeros(2, length, dtype=torch.float64, device=engine.device)
        in_bytes = self._config.optimizer.train_impl == "normal"
        counts_bytes, sizes = in_bytes and name not in self._bytes and mesh.context.is_first, torch.zeros_like(scales)

        def add(batch: Batch, terms: Terms, weights: Tensor) -> None:
            weights = weights * scales[batch.source_ids, None]
            sums = torch.stack([*(terms[metric] * weights for metric in metrics), weights])
            by_source.index_add_(1, batch.source_ids, sums.sum(2))
            if counts_bytes:
                sizes.index_add_(0, batch.source_ids, self._text_sizes(batch).to(scales) * scales[batch.source_ids])
            if config.eval_position_buckets and batch.lengths is None:
                # Under document masking, the position that matters is the one within the document.
                positions = torch.arange(length, device=weights.device) if batch.positions is None else batch.positions
                by_position.index_add_(
                    1, mesh.context.shard(positions, -1).expand_as(weights).flatten(), sums.flatten(1)
                )

        with step_loader(split, start, plan, mesh.data.rank, num_workers=0, pin_memory=False) as loader:
            for done in range(batches):
                engine.eval_step(fetch(loader, f"{name} batch {done + 1}").batches, add)
        mesh.world.all_reduce_(by_source)
        totals = {f"{name}/{metric}": by_source[[row, -1]].sum(1) for row, metric in enumerate(metrics)}
        pairs = {"loss": by_source[[0, -1]]}
        if in_bytes:
            sizes = self._bytes[name] if name in self._bytes else mesh.world.all_reduce_(sizes)
            if isinstance(split, HeldOutSet):
                self._bytes[name] = sizes
            pairs["bits_per_byte"] = torch.stack([by_source[0] / math.log(2), sizes])
        names = getattr(self._config.data, f"{self._config.data.list_for(name)}_data_names")
        sources = names or (split.source_names if len(split.source_names) > 1 else ())
        for metric, pair in pairs.items():
            totals[f"{name}/{metric}"] = pair.sum(1)
            totals |= {f"{name}/{metric}/{source}": pair[:, i] for i, source in enumerate(sources)}
        if buckets := config.eval_position_buckets:
            mesh.world.all_reduce_(by_position)
            for first, end in pairwise(length * bucket // buckets for bucket in range(buckets + 1)):
                totals[f"{name}/loss_by_position/{first}-{end - 1}"] = by_position[:, first:end].sum(1)
        return {metric: (total[0] / total[1]).item() for metric, total in totals.items() if total[1] > 0}

    def _text_sizes(self, batch: Batch) -> Tensor:
        """The UTF-8 bytes that each row's counted labels stand for. The end of a document has none."""
        labels = batch.labels.cpu()
        counted = (batch.loss_weights.cpu() != 0) & (labels != self._tokenizer.eod_id)
        texts = (self._tokenizer.decode(row[wanted].tolist()) for row, wanted in zip(labels, counted, strict=True))
        # A sample's edge can cut a character, each piece of which is decoded as the replacement sign.
        return torch.tensor([len(text.replace("\ufffd", "?").encode()) for text in texts])
