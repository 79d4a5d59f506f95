"""Differentiable collectives, each a forward operation paired with its backward one.

A tensor region is the stretch from a column-parallel matmul to the row-parallel one that follows it. Entering and
leaving it are Megatron-LM's operators f and g. Activations are [batch, seq, ...]. Under sequence parallelism they are
[batch, seq / tp, ...] outside a tensor region.
"""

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
    """Give every tensor rank the whole input of a column-parallel matmul."""
    if mesh.sequence_parallel:
        return _communicate(hidden, mesh.tensor, _all_gather_sequence, _reduce_scatter_sequence)
    return _communicate(hidden, mesh.tensor, _identity, _all_reduce)


def leave_tensor_region(partial_sum: Tensor, mesh: Mesh) -> Tensor:
    """Sum the tensor ranks' partial results of a row-parallel matmul."""
    if mesh.sequence_parallel:
        return _communicate(partial_sum, mesh.tensor, _reduce_scatter_sequence, _all_gather_sequence)
    return _communicate(partial_sum, mesh.tensor, _all_reduce, _identity)


def all_gather_uneven(shard: Tensor, axis: Axis, dim: int, length: int) -> Tensor:
    """All-gather `dim`, for a computation that every rank then repeats.

    Shards may be uneven, so each is zero-padded to `length` and the ranks all-reduce.
    """
    if axis.size == 1:
        return shard
    start, stop = axis.bounds(length)
    padded = F.pad(shard.movedim(dim, -1), (start, length - stop))
    return _communicate(padded, axis, _all_reduce, _identity).movedim(-1, dim)


def all_to_all(tensor: Tensor, axis: Axis, split_dim: int, concat_dim: int) -> Tensor:
    """Shard `split_dim` and gather `concat_dim`, as Ulysses does with heads and sequence."""
    forward = partial(_all_to_all, split_dim, concat_dim)
    backward = partial(_all_to_all, concat_dim, split_dim)
    return _communicate(tensor, axis, forward, backward)


def all_to_all_rows(rows: Tensor, axis: Axis, sent: list[int], received: list[int]) -> Tensor:
    """Exchange uneven numbers of rows: `sent[i]` go to rank i, and `received[i]` come from it."""
    forward = partial(_all_to_all_rows, sent, received)
    backward = partial(_all_to_all_rows, received, sent)
    return _communicate(rows, axis, forward, backward)


def _communicate(tensor: Tensor, axis: Axis, forward: _Operation, backward: _Operation) -> Tensor:
    if axis.size == 1:
        return tensor
    return _Collective.apply(tensor, axis, forward, backward)


def _identity(tensor: Tensor, axis: Axis) -> Tensor:
    return tensor.view_as(tensor)


def _all_reduce(tensor: Tensor, axis: Axis) -> Tensor:
    return axis.all_reduce_(tensor.clone(memory_format=torch.contiguous_format))


def _all_gather_sequence(tensor: Tensor, axis: Axis) -> Tensor:
    parts = tensor.new_empty(axis.size * tensor.shape[0], *tensor.shape[1:])
    all_gather(parts, tensor.contiguous(), group=axis.group)
    # [tp * batch, seq / tp, ...] -> [batch, tp, seq / tp, ...] -> [batch, seq, ...]
    return parts.unflatten(0, (axis.size, -1)).movedim(0, 1).flatten(1, 2)


def _reduce_scatter_sequence(tensor: Tensor, axis: Axis) -> Tensor:
    # [batch, seq, ...] -> [tp, batch, seq / tp, ...], because the collective splits the first dimension.
    parts = tensor.unflatten(1, (axis.size, -1)).movedim(1, 0).contiguous()
    shard = parts.new_empty(parts.shape[1:])  # [batch, seq / tp, ...]
    reduce_scatter(shard, parts.flatten(0, 1), group=axis.group)
    return shard


def _all_to_all(split_dim: int, concat_dim: int, tensor: Tensor, axis: Axis) -> Tensor:
    outgoing = torch.stack(tensor.chunk(axis.size, split_dim)).contiguous()
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=axis.group)
    return torch.cat(incoming.unbind(0), concat_dim)


def _all_to_all_rows(sent: list[int], received: list[int], rows: Tensor, axis: Axis) -> Tensor:
    incoming = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(incoming, rows.contiguous(), received, sent, group=axis.group)
    return incoming


class _Collective(torch.autograd.Function):
    """Applies one operation in the forward pass, and another to the gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, forward: _Operation, backward: _Operation) -> Tensor:
        ctx.axis = axis
        ctx.reverse = backward
        result = forward(tensor, axis)
        if torch.compiler.is_compiling():
            # Under torch 2.11, a result that was written in place gets a zero gradient. Inductor drops the copy.
            return result.clone()
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.reverse(grads[0], ctx.axis), None, None, None
