"""ZeRO stages 1 and 2 on the device, in any precision: the way from a backward pass to updated weights.

DeepSpeed's own optimizers do the same work parameter by parameter, and leave a GPU waiting for the host. This one
works on whole buckets, lets products add to the fp32 sums, and waits for the device once a step.
"""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config.parallel import ParallelConfig
from megatron.engine.buckets import Bucket
from megatron.engine.zero_internals import new_loss_scaler
from megatron.messages import UserError
from megatron.model import LanguageModel

WIRE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A CPU's running sum of squares loses digits over more elements than this.
_NORM_CHUNK = 2**22


class ZeroOptimizer(torch.optim.Optimizer):
    """Wraps `optimizer` as DeepSpeed's do, and has their `overflow` and `loss_scaler`.

    The loss must be scaled by `loss_scaler.cur_scale`. Gradients are summed over micro-batches and ranks.
    """

    def __init__(
        self,
        model: LanguageModel,
        optimizer: torch.optim.Optimizer,
        parallel: ParallelConfig,
        accumulation: int,
        clipping: float,
    ) -> None:
        super().__init__(model.parameters(), {"lr": 0.0})
        self.optimizer, self._model, self._mesh, self._clipping = optimizer, model, model.mesh, clipping
        self.loss_scaler, self.overflow, self._global_grad_norm = new_loss_scaler(model.compute), False, 0.0
        self._specs = model.shard_specs()
        zero, replicas = parallel.zero_optimization, model.mesh.replicas
        self._keeps_whole = zero.keeps_whole_gradients(replicas.size)
        self._overlaps = zero.overlap_comm is not False
        wire = WIRE_DTYPES[parallel.communication_data_type or "fp32"]
        self._buckets = []
        for group in optimizer.param_groups:
            runs = self._cut(group["params"], zero.bucket_elements(replicas.size))
            buckets = []
            for members in runs:
                holders = self._specs[next(iter(members))].replicas(model.mesh)
                buckets.append(Bucket(members, holders, zero.keeps_whole_gradients(holders.size), wire))
            group["params"] = [bucket.master for bucket in buckets]
            self._buckets += buckets
        # All replicas reduce in one order: that in which a backward pass completes the buckets.
        names = list(self._specs)
        self._buckets.sort(key=lambda bucket: names.index(next(iter(bucket.members))), reverse=True)
        self.partitions = [part for bucket in self._buckets for part in bucket.partitions(self._specs)]
        self._passes_per_reduction = accumulation if self._keeps_whole else 1
        self._reductions_per_step = len(self._buckets) * accumulation // self._passes_per_reduction
        self._arrived, self._started = dict.fromkeys(self._buckets, 0), 0
        self._nodes = [
            self._watch(bucket, *pair) for bucket in self._buckets for pair in enumerate(bucket.members.values())
        ]

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self._started != self._reductions_per_step:
            idle = next(
                bucket
                for bucket in self._buckets
                if self._arrived[bucket] < len(bucket.members) * self._passes_per_reduction
            )
            suspects = ", ".join(sorted(idle.members, key=lambda name: ".module." not in name))  # users' own first
            raise UserError(
                f"a weight got no gradient, among {textwrap.shorten(suspects, 200)}. Your own layers "
                "and objective must use every weight in every micro-batch."
            )
        self._started = 0
        for bucket in self._buckets:
            bucket.finish_reduction()
            self._add_other_holders(bucket)
        scale = self.loss_scaler.cur_scale
        self._global_grad_norm = self._norm() / scale
        self.overflow = not math.isfinite(self._global_grad_norm)
        self.loss_scaler.update_scale(self.overflow)
        if not self.overflow:
            self._update(scale)
        torch._foreach_zero_([bucket.sums for bucket in self._buckets])

    def _cut(self, parameters: list[nn.Parameter], limit: int) -> Iterator[dict[str, nn.Parameter]]:
        """A bucket's members are held by the same ranks, so that it is summed and counted as a whole."""
        wanted = set(parameters)
        runs: dict[object, dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in self._model.canonical_parameters().items():
            if parameter in wanted:
                spec = self._specs[name]
                run = runs[spec.dim is None, spec.axis, spec.partial_gradient, self._model.is_tied(name)]
                if run and sum(member.numel() for member in run.values()) + parameter.numel() > limit:
                    yield dict(run)
                    run.clear()
                run[name] = parameter
        yield from runs.values()

    def _watch(self, bucket: Bucket, index: int, member: nn.Parameter) -> Any:
        """The graph's node for a parameter runs even where a kernel has left it no gradient. It must be kept alive."""
        node = torch.autograd.graph.get_gradient_edge(member).node
        node.register_hook(partial(self._on_gradient, bucket, index, member))
        return node

    def _on_gradient(self, bucket: Bucket, index: int, member: nn.Parameter, *_: Any) -> None:
        bucket.take_gradient(index, member)
        self._arrived[bucket] += 1
        while True:
            due = self._buckets[self._started % len(self._buckets)]
            if self._arrived[due] < len(due.members) * self._passes_per_reduction:
                return
            due.start_reduction()
            if not self._overlaps:
                due.finish_reduction()
            elif (not self._keeps_whole or member.is_cpu) and len(self._buckets) > 1:
                # Each reduction holds a buffer of its own here, or in gloo, so only two are under way.
                self._buckets[(self._started - 1) % len(self._buckets)].finish_reduction()
            self._arrived[due], self._started = 0, self._started + 1

    def _add_other_holders(self, bucket: Bucket) -> None:
        name = next(iter(bucket.members))
        if self._specs[name].partial_gradient:
            self._mesh.tensor.all_reduce_(bucket.gradient)
        if self._model.is_tied(name):
            self._mesh.ends.all_reduce_(bucket.gradient)

    def _norm(self) -> float:
        """Each element counts once. Its copies count as zero, which still shows one that is not finite."""
        pieces: dict[bool, list[Tensor]] = defaultdict(list)
        for bucket in self._buckets:
            name = next(iter(bucket.members))
            pieces[self._model.holds_original(name, self._specs[name])] += bucket.gradient.split(_NORM_CHUNK)
        squares = [_sum_of_squares(part) * counts for counts, part in pieces.items()]
        return math.sqrt(self._mesh.world.all_reduce_(torch.stack(squares).sum()).item())

    def _update(self, scale: float) -> None:
        clipped = min(self._clipping / (self._global_grad_norm + 1e-6), 1.0) if self._clipping else 1.0
        if clipped != scale:
            torch._foreach_mul_([bucket.gradient for bucket in self._buckets], clipped / scale)
        self.optimizer.step()
        for work in [bucket.all_gather_params() for bucket in self._buckets]:
            if work is not None:
                work.wait()


def _sum_of_squares(pieces: list[Tensor]) -> Tensor:
    if pieces[0].is_cpu:  # where a product is several times as fast as a norm
        return torch.stack([piece @ piece for piece in pieces]).double().sum()
    return nn.utils.get_total_norm(pieces, foreach=True).double().square()
