"""Loss on held-out data: overall, per source, per byte and by position."""

import math
from collections.abc import Callable, Iterator, Sequence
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
"""Takes the next step's micro-batches from a loader. The string tells the watchdog what they are for."""


class Validation:
    def __init__(self, engine: Engine, config: RunConfig, plan: BatchPlan, tokenizer: Tokenizer) -> None:
        self._engine = engine
        self._config = config
        self._plan = plan
        self._tokenizer = tokenizer
        self._cached_bytes: dict[str, Tensor] = {}
        """Each source's weighted byte count, for the splits that read the same samples each time."""

    def measure(self, split: HeldOutSet | Split, name: str, window: int, fetch: Fetch) -> dict[str, float]:
        """Metrics named `<name>/loss...`. All ranks call this together.

        A `HeldOutSet` is read whole. Of a `Split`, the `window`-th group of `eval_iters` batches is read.
        Each metric is a weighted sum over a count, and both are all-reduced before the division.
        """
        engine = self._engine
        mesh = engine.mesh
        plan = self._plan
        training = self._config.training
        length = split.rules.seq_length
        if isinstance(split, HeldOutSet):
            start = 0
            num_batches = -(-len(split) // plan.global_batch)  # rounded up
            sample_weights = split.sample_weights
        else:
            start = window * training.eval_iters * plan.global_batch
            num_batches = training.eval_iters
            sample_weights = [1.0] * len(split.source_names)
        source_weights = torch.tensor(sample_weights, dtype=torch.float64, device=engine.device)  # [sources]
        metrics = engine.objective.metrics

        # [metrics + 1, sources]: a row for each metric's sum, with the loss first, and last their count.
        by_source = torch.zeros(len(metrics) + 1, len(split.source_names), dtype=torch.float64, device=engine.device)
        # [2, seq]: the loss's sum and its count.
        by_position = torch.zeros(2, length, dtype=torch.float64, device=engine.device)
        byte_counts = torch.zeros_like(source_weights)
        has_bits_per_byte = self._config.optimizer.train_impl == "normal"
        # Every context rank holds the whole batch, so only the first counts its bytes.
        counts_bytes = has_bits_per_byte and name not in self._cached_bytes and mesh.context.is_first

        def add(batch: Batch, terms: Terms, weights: Tensor) -> None:
            # Terms and weights are [batch, seq / cp], or [batch, 1] where a loss belongs to a whole sample.
            weights = weights * source_weights[batch.source_ids, None]
            sums = torch.stack([*(terms[metric] * weights for metric in metrics), weights])
            by_source.index_add_(1, batch.source_ids, sums.sum(2))  # adds [metrics + 1, batch]
            if counts_bytes:
                row_bytes = self._label_bytes(batch).to(source_weights)
                byte_counts.index_add_(0, batch.source_ids, row_bytes * source_weights[batch.source_ids])
            if training.eval_position_buckets and batch.lengths is None:
                # Under document masking, the position that matters is the one within the document.
                positions = batch.positions
                if positions is None:
                    positions = torch.arange(length, device=weights.device)
                positions = mesh.context.shard(positions, -1).expand_as(weights).flatten()  # [batch * seq / cp]
                by_position.index_add_(1, positions, sums.flatten(1))

        with step_loader(split, start, plan, mesh.data.rank, num_workers=0, pin_memory=False) as loader:
            for index in range(num_batches):
                engine.eval_step(fetch(loader, f"{name} batch {index + 1}").batches, add)
        mesh.world.all_reduce_(by_source)

        # Each total is [2]: a numerator and a denominator.
        totals = {f"{name}/{metric}": by_source[[row, -1]].sum(1) for row, metric in enumerate(metrics)}
        per_source = {"loss": by_source[[0, -1]]}  # each [2, sources]
        if has_bits_per_byte:
            if name in self._cached_bytes:
                byte_counts = self._cached_bytes[name]
            else:
                byte_counts = mesh.world.all_reduce_(byte_counts)
            if isinstance(split, HeldOutSet):
                self._cached_bytes[name] = byte_counts
            per_source["bits_per_byte"] = torch.stack([by_source[0] / math.log(2), byte_counts])  # nats to bits
        source_names = self._reported_sources(split, name)
        for metric, ratio in per_source.items():
            totals[f"{name}/{metric}"] = ratio.sum(1)
            for column, source in enumerate(source_names):
                totals[f"{name}/{metric}/{source}"] = ratio[:, column]

        buckets = training.eval_position_buckets
        if buckets:
            mesh.world.all_reduce_(by_position)
            edges = [length * bucket // buckets for bucket in range(buckets + 1)]
            for first, end in pairwise(edges):
                totals[f"{name}/loss_by_position/{first}-{end - 1}"] = by_position[:, first:end].sum(1)
        return {metric: (total[0] / total[1]).item() for metric, total in totals.items() if total[1] > 0}

    def _reported_sources(self, split: HeldOutSet | Split, name: str) -> Sequence[str]:
        """The names of the sources that get metrics of their own. A lone source gets them only if the user named it."""
        data = self._config.data
        given_names = getattr(data, f"{data.list_for(name)}_data_names")
        if given_names:
            return given_names
        if len(split.source_names) > 1:
            return split.source_names
        return ()

    def _label_bytes(self, batch: Batch) -> Tensor:
        """[batch]: the UTF-8 bytes that each row's counted labels stand for. The end-of-document token has none."""
        labels = batch.labels.cpu()
        counted = (batch.loss_weights.cpu() != 0) & (labels != self._tokenizer.eod_id)
        texts = (self._tokenizer.decode(row[mask].tolist()) for row, mask in zip(labels, counted, strict=True))
        # A sample's edge can cut a character. Each piece is decoded as U+FFFD, and counts as one byte.
        return torch.tensor([len(text.replace("\ufffd", "?").encode()) for text in texts])
