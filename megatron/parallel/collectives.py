"""Collectives that autograd can pass through. Activations are [batch, sequence, ...]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron.parallel.mesh import Axis, Mesh

# torch 2.13 renamed both.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_Operation = Callable[[Tensor, Axis], Tensor]


def enter_tensor_region(hidden: Tensor, mesh: Mesh) -> Tensor:
    """Give every tensor rank the whole input of a column-sharded product."""
    if mesh.sequence_parallel:
        return _communicate(hidden, mesh.tensor, _gathered, _scattered)
    return _communicate(hidden, mesh.tensor, _unchanged, _summed)


def leave_tensor_region(partial_sum: Tensor, mesh: Mesh) -> Tensor:
    """Add up the tensor ranks' partial results of a row-sharded product."""
    if mesh.sequence_parallel:
        return _communicate(partial_sum, mesh.tensor, _scattered, _gathered)
    return _communicate(partial_sum, mesh.tensor, _summed, _unchanged)


def join_shares(share: Tensor, axis: Axis, dim: int, length: int) -> Tensor:
    """All of `dim` on every rank, for a computation that all of them then repeat."""
    if axis.size == 1:
        return share
    start, stop = axis.bounds(length)
    padded = F.pad(share.movedim(dim, -1), (start, length - stop))
    return _communicate(padded, axis, _summed, _unchanged).movedim(-1, dim)


def all_to_all(tensor: Tensor, axis: Axis, split_dim: int, join_dim: int) -> Tensor:
    """All-to-all: trade a share of `split_dim` for all of `join_dim`."""
    return _communicate(
        tensor, axis, partial(_exchanged, split_dim, join_dim), partial(_exchanged, join_dim, split_dim)
    )


def all_to_all_rows(rows: Tensor, axis: Axis, sent: list[int], received: list[int]) -> Tensor:
    """An uneven all-to-all. The lists hold the number of rows for each rank, and from each."""
    return _communicate(rows, axis, partial(_rows_exchanged, sent, received), partial(_rows_exchanged, received, sent))


def _communicate(tensor: Tensor, axis: Axis, forward: _Operation, backward: _Operation) -> Tensor:
    return tensor if axis.size == 1 else _Collective.apply(tensor, axis, forward, backward)


def _unchanged(tensor: Tensor, axis: Axis) -> Tensor:
    return tensor.view_as(tensor)


def _summed(tensor: Tensor, axis: Axis) -> Tensor:
    return axis.all_reduce_(tensor.clone(memory_format=torch.contiguous_format))


def _gathered(tensor: Tensor, axis: Axis) -> Tensor:
    parts = tensor.new_empty(axis.size * tensor.shape[0], *tensor.shape[1:])
    all_gather(parts, tensor.contiguous(), group=axis.group)
    return parts.unflatten(0, (axis.size, -1)).movedim(0, 1).flatten(1, 2)


def _scattered(tensor: Tensor, axis: Axis) -> Tensor:
    parts = tensor.unflatten(1, (axis.size, -1)).movedim(1, 0).contiguous()
    mine = parts.new_empty(parts.shape[1:])
    reduce_scatter(mine, parts.flatten(0, 1), group=axis.group)
    return mine


def _exchanged(split_dim: int, join_dim: int, tensor: Tensor, axis: Axis) -> Tensor:
    outgoing = torch.stack(tensor.chunk(axis.size, split_dim)).contiguous()
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=axis.group)
    return torch.cat(incoming.unbind(0), join_dim)


def _rows_exchanged(sent: list[int], received: list[int], rows: Tensor, axis: Axis) -> Tensor:
    incoming = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(incoming, rows.contiguous(), received, sent, group=axis.group)
    return incoming


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, forward: _Operation, backward: _Operation) -> Tensor:
        ctx.axis, ctx.reverse = axis, backward
        result = forward(tensor, axis)
        # Compiled by torch 2.11, a result that was written in place gets a zero gradient. Inductor drops the copy.
        return result.clone() if torch.compiler.is_compiling() else result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.reverse(grads[0], ctx.axis), None, None, None
