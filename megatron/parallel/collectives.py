"""Collectives that autograd can pass through. Activations are [batch, sequence, ...]."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.parallel.mesh import Axis, Mesh

# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def enter_tensor_region(hidden: Tensor, mesh: Mesh) -> Tensor:
    """Give every tensor rank the whole input of a column-sharded product."""
    if mesh.sequence_parallel:
        return _GatherSequence.apply(hidden, mesh.tensor)
    return sum_gradient(hidden, mesh.tensor)


def leave_tensor_region(partial: Tensor, mesh: Mesh) -> Tensor:
    """Add up the tensor ranks' partial results of a row-sharded product."""
    if mesh.tensor.size == 1:
        return partial
    return (_ScatterSequence if mesh.sequence_parallel else _Sum).apply(partial, mesh.tensor)


def sum_gradient(tensor: Tensor, axis: Axis) -> Tensor:
    """Mark a tensor that is the same on all ranks of `axis` while each uses it on different inputs."""
    return tensor if axis.size == 1 else _SumGradient.apply(tensor, axis)


def exchange(tensor: Tensor, axis: Axis, split_dim: int, join_dim: int) -> Tensor:
    """All-to-all: trade a share of `split_dim` for all of `join_dim`."""
    return tensor if axis.size == 1 else _Exchange.apply(tensor, axis, split_dim, join_dim)


def _summed(tensor: Tensor, axis: Axis) -> Tensor:
    return axis.sum_(tensor.clone(memory_format=torch.contiguous_format))


def _gathered(tensor: Tensor, axis: Axis) -> Tensor:
    parts = tensor.new_empty(axis.size * tensor.shape[0], *tensor.shape[1:])
    _all_gather(parts, tensor.contiguous(), group=axis.group)
    return parts.unflatten(0, (axis.size, -1)).movedim(0, 1).flatten(1, 2)


def _scattered(tensor: Tensor, axis: Axis) -> Tensor:
    parts = tensor.unflatten(1, (axis.size, -1)).movedim(1, 0).contiguous()
    mine = torch.empty_like(parts[0])
    _reduce_scatter(mine, parts.flatten(0, 1), group=axis.group)
    return mine


def _exchanged(tensor: Tensor, axis: Axis, split_dim: int, join_dim: int) -> Tensor:
    outgoing = torch.stack(tensor.chunk(axis.size, split_dim)).contiguous()
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=axis.group)
    return torch.cat(incoming.unbind(0), join_dim)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _summed(grads[0], ctx.axis), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        return _summed(tensor, axis)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


class _GatherSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return _gathered(tensor, axis)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _scattered(grads[0], ctx.axis), None


class _ScatterSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return _scattered(tensor, axis)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _gathered(grads[0], ctx.axis), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, split_dim: int, join_dim: int) -> Tensor:
        ctx.axis, ctx.split_dim, ctx.join_dim = axis, split_dim, join_dim
        return _exchanged(tensor, axis, split_dim, join_dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchanged(grads[0], ctx.axis, ctx.join_dim, ctx.split_dim), None, None, None
