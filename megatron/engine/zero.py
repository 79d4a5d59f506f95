"""ZeRO stages 1 and 2 on the device, in any precision.

Autograd hooks reduce-scatter each bucket of gradients once it is complete, overlapped with the backward pass. `step`
then unscales and clips them, updates this rank's shard of the fp32 master weights, and all-gathers the new weights.

DeepSpeed's own optimizers do the same work parameter by parameter, and leave a GPU waiting for the host. This one
works on whole buckets, lets matmuls accumulate straight into the fp32 gradients, and waits for the device once a step.
"""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from deepspeed import comm
from torch import Tensor, nn

from megatron.config.schema.parallel import ParallelConfig
from megatron.engine.deepspeed_internals import build_loss_scaler
from megatron.engine.state import Partition
from megatron.kernels.device import DTYPES
from megatron.kernels.linear import attach_gradient_sum
from megatron.messages import UserError
from megatron.model import LanguageModel
from megatron.parallel.layers import ShardSpec
from megatron.parallel.mesh import Axis

# In elements. cuBLAS and Inductor take their fast paths only on aligned tensors.
ALIGNMENT = 64
# A CPU's running sum of squares loses digits over more elements than this.
_NORM_CHUNK = 2**22


class ZeroOptimizer(torch.optim.Optimizer):
    """Shards the state of `optimizer` over the replicas, and reduces the gradients for it.

    DeepSpeed calls it as its optimizer, so it has the `overflow` and `loss_scaler` attributes of DeepSpeed's own.
    The caller scales the loss by `loss_scaler.cur_scale`. Gradients are summed over micro-batches and ranks.
    """

    def __init__(
        self,
        model: LanguageModel,
        optimizer: torch.optim.Optimizer,
        parallel: ParallelConfig,
        accumulation: int,
        max_grad_norm: float,
    ) -> None:
        super().__init__(model.parameters(), {"lr": 0.0})
        self.optimizer = optimizer
        self._model = model
        self._mesh = model.mesh
        self._max_grad_norm = max_grad_norm
        self.loss_scaler = build_loss_scaler(model.compute)
        self.overflow = False
        self._global_grad_norm = 0.0  # DeepSpeed reads it by this name
        self._specs = model.shard_specs()
        zero = parallel.zero_optimization
        replicas = model.mesh.replicas
        self._keeps_whole_gradients = zero.keeps_whole_gradients(replicas.size)
        self._overlap_comm = zero.overlap_comm is not False
        reduce_dtype = DTYPES[parallel.communication_data_type or "fp32"]

        self._buckets: list[Bucket] = []
        for group in optimizer.param_groups:
            buckets = []
            for members in self._split_into_buckets(group["params"], zero.bucket_elements(replicas.size)):
                bucket_replicas = self._specs[next(iter(members))].replicas(model.mesh)  # fewer for experts
                keeps_whole_gradients = zero.keeps_whole_gradients(bucket_replicas.size)
                buckets.append(Bucket(members, bucket_replicas, keeps_whole_gradients, reduce_dtype))
            # The wrapped optimizer sees only the master shards, so its state is sharded too.
            group["params"] = [bucket.master for bucket in buckets]
            self._buckets += buckets
        # All replicas reduce in one order: that in which a backward pass completes the buckets.
        names = list(self._specs)
        self._buckets.sort(key=lambda bucket: names.index(bucket.first_name), reverse=True)
        self.partitions = [part for bucket in self._buckets for part in bucket.partitions(self._specs)]

        # ZeRO-1 reduces a bucket once a step, and ZeRO-2 after every micro-batch.
        self._passes_per_reduction = accumulation if self._keeps_whole_gradients else 1
        self._reductions_per_step = len(self._buckets) * accumulation // self._passes_per_reduction
        self._gradients_seen = dict.fromkeys(self._buckets, 0)  # since each bucket's last reduction
        self._reductions_started = 0  # in this step
        self._accumulate_grad_nodes = []
        for bucket in self._buckets:
            for index, member in enumerate(bucket.members.values()):
                self._accumulate_grad_nodes.append(self._register_gradient_hook(bucket, index, member))

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Finish the reductions, update the weights unless the gradient overflowed, and zero the gradients."""
        if self._reductions_started != self._reductions_per_step:
            incomplete = next(bucket for bucket in self._buckets if not self._is_ready(bucket))
            # The weights of users' own classes come first.
            suspects = ", ".join(sorted(incomplete.members, key=lambda name: ".module." not in name))
            raise UserError(
                f"a weight got no gradient, among {textwrap.shorten(suspects, 200)}. Your own layers "
                "and objective must use every weight in every micro-batch."
            )
        self._reductions_started = 0
        for bucket in self._buckets:
            bucket.finish_reduction()
            self._all_reduce_shared_gradients(bucket)

        # The norm is global, so all ranks agree on an overflow and skip the update together.
        loss_scale = self.loss_scaler.cur_scale
        self._global_grad_norm = self._scaled_grad_norm() / loss_scale
        self.overflow = not math.isfinite(self._global_grad_norm)
        self.loss_scaler.update_scale(self.overflow)
        if not self.overflow:
            self._update(loss_scale)
        torch._foreach_zero_([bucket.grad_buffer for bucket in self._buckets])

    def _split_into_buckets(self, parameters: list[nn.Parameter], limit: int) -> Iterator[dict[str, nn.Parameter]]:
        """Yield each bucket's members: at most `limit` elements, or one parameter.

        A bucket's members are held by the same ranks, so that it is reduced, and counted in the norm, as a whole.
        """
        wanted = set(parameters)
        open_buckets: dict[object, dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in self._model.canonical_parameters().items():
            if parameter not in wanted:
                continue
            spec = self._specs[name]
            sharding = (spec.dim is None, spec.axis, spec.partial_gradient, self._model.is_tied(name))
            members = open_buckets[sharding]
            if members and sum(member.numel() for member in members.values()) + parameter.numel() > limit:
                yield dict(members)
                members.clear()
            members[name] = parameter
        yield from open_buckets.values()

    def _register_gradient_hook(self, bucket: "Bucket", index: int, member: nn.Parameter) -> Any:
        """Hook the parameter's AccumulateGrad node, and return it. The caller must keep the node alive.

        The node runs even where a kernel has accumulated the gradient itself and left `.grad` as None.
        """
        node = torch.autograd.graph.get_gradient_edge(member).node
        node.register_hook(partial(self._on_gradient, bucket, index, member))
        return node

    def _is_ready(self, bucket: "Bucket") -> bool:
        return self._gradients_seen[bucket] >= len(bucket.members) * self._passes_per_reduction

    def _on_gradient(self, bucket: "Bucket", index: int, member: nn.Parameter, *_: Any) -> None:
        """Start the reductions that are ready. A bucket waits for its turn, as collectives must match across ranks."""
        bucket.accumulate_gradient(index, member)
        self._gradients_seen[bucket] += 1
        while True:
            due = self._buckets[self._reductions_started % len(self._buckets)]
            if not self._is_ready(due):
                return
            due.start_reduction()
            if not self._overlap_comm:
                due.finish_reduction()
            elif (not self._keeps_whole_gradients or member.is_cpu) and len(self._buckets) > 1:
                # Under ZeRO-2, or in gloo, each reduction holds a buffer of its own, so only two are in flight.
                previous = self._buckets[(self._reductions_started - 1) % len(self._buckets)]
                previous.finish_reduction()
            self._gradients_seen[due] = 0
            self._reductions_started += 1

    def _all_reduce_shared_gradients(self, bucket: "Bucket") -> None:
        """Sum partial gradients over the tensor ranks, and a tied embedding's over the first and last stage."""
        name = bucket.first_name
        if self._specs[name].partial_gradient:
            self._mesh.tensor.all_reduce_(bucket.gradient)
        if self._model.is_tied(name):
            self._mesh.embedding.all_reduce_(bucket.gradient)

    def _scaled_grad_norm(self) -> float:
        """Return the L2 norm over all ranks, still multiplied by the loss scale. Each element counts once."""
        chunks_by_originality: dict[bool, list[Tensor]] = defaultdict(list)
        for bucket in self._buckets:
            name = bucket.first_name
            is_original = self._model.holds_original(name, self._specs[name])
            chunks_by_originality[is_original] += bucket.gradient.split(_NORM_CHUNK)
        squares = []
        for is_original, chunks in chunks_by_originality.items():
            # Copies are multiplied by 0 rather than left out, so that an inf or NaN in one still shows.
            weight = 1 if is_original else 0
            squares.append(_sum_of_squares(chunks) * weight)
        return math.sqrt(self._mesh.world.all_reduce_(torch.stack(squares).sum()).item())

    def _update(self, loss_scale: float) -> None:
        """Unscale and clip the gradients, step the wrapped optimizer, and all-gather the new weights."""
        clip_coef = 1.0
        if self._max_grad_norm:
            clip_coef = min(self._max_grad_norm / (self._global_grad_norm + 1e-6), 1.0)
        # Unscaling and clipping share one pass over the gradients. An unclipped bf16 step needs neither, and skips it.
        if clip_coef != loss_scale:
            torch._foreach_mul_([bucket.gradient for bucket in self._buckets], clip_coef / loss_scale)
        self.optimizer.step()
        # Launch every all-gather before waiting for any.
        all_gathers = [bucket.all_gather_params() for bucket in self._buckets]
        for work in all_gathers:
            if work is not None:
                work.wait()


class Bucket:
    """The unit of communication: parameters in one flat buffer, of which each replica updates an equal shard.

    `master` is this replica's shard of the weights in fp32. After `finish_reduction`, `master.grad` is its gradient.

    With `keeps_whole_gradients` (ZeRO-1), a step's gradients accumulate here in full and are reduce-scattered once.
    Without it (ZeRO-2), those of each micro-batch are reduce-scattered as they come, and only the shard is kept.
    """

    def __init__(
        self,
        members: Mapping[str, nn.Parameter],
        replicas: Axis,
        keeps_whole_gradients: bool,
        reduce_dtype: torch.dtype,
    ) -> None:
        self.members = dict(members)
        self.first_name = next(iter(members))  # its spec stands for all members, which are sharded alike
        self._replicas = replicas
        self._reduce_dtype = reduce_dtype

        # Padding aligns the start of each parameter, and of each replica's shard.
        self._starts: dict[str, int] = {}
        size = 0
        for name, member in members.items():
            self._starts[name] = size
            size += _align(member.numel())
        shard_size = _align(-(-size // replicas.size))  # rounded up
        self._weights = next(iter(members.values())).new_zeros(shard_size * replicas.size)
        # The parameters become views of the buffer, so that one all-gather updates them all.
        for member, view in zip(members.values(), self._views(self._weights), strict=True):
            member.data = view.copy_(member.data)
        # In fp32 the master is the weights themselves.
        self.master = replicas.shard(self._weights, 0).detach().float()

        # `grad_buffer` accumulates gradients in fp32, and `gradient` is this replica's shard of it.
        self._main_grads: list[Tensor] | None = None  # under ZeRO-1, each member's view of `grad_buffer`
        if keeps_whole_gradients:
            self.grad_buffer = torch.zeros_like(self._weights, dtype=torch.float32)
            self._main_grads = self._views(self.grad_buffer)
            self.gradient = replicas.shard(self.grad_buffer, 0)
            # Gradient accumulation fusion: a matmul's backward pass may add straight to these.
            for member, main_grad in zip(members.values(), self._main_grads, strict=True):
                attach_gradient_sum(member, main_grad)
        else:
            self.grad_buffer = torch.zeros_like(self.master, dtype=torch.float32)
            self.gradient = self.grad_buffer
        self.master.grad = self.gradient
        self._in_flight: tuple[Any, Tensor, Tensor] | None = None  # a reduce-scatter's handle, output and input

    def partitions(self, specs: Mapping[str, ShardSpec]) -> Iterator[Partition]:
        """Yield the ranges in which each member overlaps this replica's shard."""
        shard_start, shard_stop = self._replicas.bounds(len(self._weights))
        for name, start in self._starts.items():
            low = max(start, shard_start)
            high = min(start + specs[name].local_size, shard_stop)
            if low < high:
                yield Partition(
                    name, specs[name], offset=low - start, count=high - low, flat=self.master, start=low - shard_start
                )

    def accumulate_gradient(self, index: int, member: nn.Parameter) -> None:
        """Under ZeRO-1, accumulate and free a gradient that no kernel has added to `grad_buffer` already."""
        if self._main_grads is not None and member.grad is not None:
            self._main_grads[index].add_(member.grad)
            member.grad = None

    def start_reduction(self) -> None:
        """Launch an asynchronous reduce-scatter of the gradients, whose output is a shard of its input."""
        if self._replicas.size == 1:
            return
        self.finish_reduction()
        if self._main_grads is None:
            outgoing = self._flatten_gradients()
        else:
            outgoing = self.grad_buffer.to(self._reduce_dtype)
        incoming = self.gradient  # ZeRO-1 with an fp32 reduction works in `grad_buffer` itself, with no copy
        if outgoing is not self.grad_buffer:
            incoming = self._replicas.shard(outgoing, 0)
        work = comm.reduce_scatter_tensor(incoming, outgoing, group=self._replicas.group, async_op=True)
        self._in_flight = (work, incoming, outgoing)

    def finish_reduction(self) -> None:
        """Wait for the reduce-scatter in flight, if any, and put its result in `gradient`."""
        if self._in_flight is None:
            return
        work, incoming, _ = self._in_flight
        self._in_flight = None
        work.wait()
        if self._main_grads is None:  # ZeRO-2 accumulates after the reduction
            self.gradient.add_(incoming)
        elif incoming is not self.gradient:
            self.gradient.copy_(incoming)

    def all_gather_params(self) -> Any:
        """Launch an asynchronous all-gather of the updated shards. Returns its handle, or None for one replica."""
        shard = self._replicas.shard(self._weights, 0)
        if shard.dtype != self.master.dtype:
            shard.copy_(self.master)
        if self._replicas.size == 1:
            return None
        return comm.all_gather_into_tensor(self._weights, shard, group=self._replicas.group, async_op=True)

    def _flatten_gradients(self) -> Tensor:
        """Move the members' `.grad` into a new buffer that is laid out like the weights."""
        flat = torch.zeros_like(self._weights, dtype=self._reduce_dtype)
        gradients: list[Any] = [member.grad for member in self.members.values()]
        torch._foreach_copy_(self._views(flat), gradients)
        for member in self.members.values():
            member.grad = None
        return flat

    def _views(self, flat: Tensor) -> list[Tensor]:
        """Return each member's part of a buffer that is laid out like the weights, in the member's shape."""
        return [
            flat[start : start + member.numel()].view(member.shape)
            for member, start in zip(self.members.values(), self._starts.values(), strict=True)
        ]


def _align(size: int) -> int:
    """Round `size` up to a multiple of ALIGNMENT."""
    return size + -size % ALIGNMENT


def _sum_of_squares(chunks: list[Tensor]) -> Tensor:
    if chunks[0].is_cpu:  # where a dot product is several times as fast as a norm
        return torch.stack([chunk @ chunk for chunk in chunks]).double().sum()
    return nn.utils.get_total_norm(chunks, foreach=True).double().square()
