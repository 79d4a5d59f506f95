"""Grouped matmuls for MoE: each token times the weights of the experts that it was routed to.

A row is one (token, chosen expert) pair, so there are tokens * top_k rows. They are sorted by expert, which makes each
expert's rows one contiguous span. A stack is all experts' weights in one tensor.

- `dispatch` is dispatch fused with the up projection: [tokens, hidden] -> [rows, width].
- `combine` is the down projection fused with combine: [rows, width] -> [tokens, hidden].

Each is the other's backward pass. Neither saves the permuted [rows, hidden] copy of the tokens: it is gathered again
when needed. Each operator has two implementations: a grouped GPU kernel, and a loop over experts.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.linear import gradient_sum
from megatron.kernels.matmul import add_ragged_matmul, ragged_matmul, ragged_tiles

GroupedMatmul = Callable[[Tensor, Tensor, Tensor], Tensor]
_ALIGNMENT = 8  # torch's kernel needs both of a matrix's sizes to be multiples of this


class Routes(NamedTuple):
    """The permutation between tokens and rows."""

    sources: Tensor
    """[rows]: each row's token."""
    places: Tensor
    """[tokens, top_k]: each token's rows."""
    ends: Tensor
    """int32 [experts]: where each expert's rows end."""


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Routes, Tensor]:
    """Return the routes for expert ids of [tokens, top_k], and each row's index in the flattened `choices`."""
    chosen, order = choices.flatten().sort(stable=True)
    # The inverse permutation of `order`.
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    ends = torch.searchsorted(chosen, torch.arange(experts, device=order.device), right=True, out_int32=True)
    return Routes(order // choices.shape[1], places.view_as(choices), ends), order


def dispatch(tokens: Tensor, routes: Routes, triton: bool, first: Tensor, second: Tensor | None = None) -> list[Tensor]:
    """Multiply each row's token by its expert's matrix: one [rows, width] for each stack [experts, width, hidden]."""
    second_total = None
    if second is not None:
        second_total = gradient_sum(second)
    return list(_Dispatch.apply(first, second, gradient_sum(first), second_total, tokens, *routes, triton))


def combine(rows: Tensor, routes: Routes, triton: bool, stack: Tensor) -> Tensor:
    """Multiply each row by its expert's matrix in [experts, hidden, width], and sum by token: [tokens, hidden]."""
    return _Combine.apply(stack, gradient_sum(stack), rows, *routes, triton)


def grouped_kernel(
    device: torch.device, dtype: torch.dtype, sizes: Sequence[int], triton: bool
) -> GroupedMatmul | None:
    """Return the kernel for all experts at once. None means a loop over experts, which synchronises with a GPU."""
    if device.type != "cuda":
        return None
    aligned = all(size % _ALIGNMENT == 0 for size in sizes)
    if dtype == torch.bfloat16 and aligned and torch.cuda.get_device_capability(device)[0] in (9, 10):
        return torch._grouped_mm
    if triton:  # imported late, since a machine may lack it
        from megatron.kernels.triton_grouped import grouped_mm

        return grouped_mm
    return None


class _Dispatch(torch.autograd.Function):
    """Takes one stack, or two for a gated MLP. A `total` is the engine's fp32 gradient sum for its stack."""

    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor | None,
        first_total: Tensor | None,
        second_total: Tensor | None,
        tokens: Tensor,
        sources: Tensor,
        places: Tensor,
        ends: Tensor,
        triton: bool,
    ) -> tuple[Tensor, ...]:
        stacks = [first]
        if second is not None:
            stacks.append(second)
        ctx.save_for_backward(tokens, sources, places, ends, *stacks)
        ctx.totals = (first_total, second_total)
        ctx.triton = triton
        return tuple(_to_rows(tokens, stacks, sources, ends, False, triton))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tokens, sources, places, ends, *stacks = ctx.saved_tensors
        grad_tokens = _to_tokens(list(grads), stacks, sources, places, ends, False, ctx.triton)
        grad_stacks: list[Tensor | None] = [None, None]
        for index, stack in enumerate(stacks):
            if ctx.needs_input_grad[index]:
                grad_stacks[index] = _stack_gradient(
                    stack, ctx.totals[index], grads[index], tokens, sources, ends, False, ctx.triton
                )
        return *grad_stacks, None, None, grad_tokens, None, None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stack: Tensor,
        total: Tensor | None,
        rows: Tensor,
        sources: Tensor,
        places: Tensor,
        ends: Tensor,
        triton: bool,
    ) -> Tensor:
        ctx.save_for_backward(stack, rows, sources, ends)
        ctx.total = total
        ctx.triton = triton
        return _to_tokens([rows], [stack], sources, places, ends, True, triton)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        stack, rows, sources, ends = ctx.saved_tensors
        grad = grads[0].contiguous()
        grad_stack = None
        if ctx.needs_input_grad[0]:
            grad_stack = _stack_gradient(stack, ctx.total, rows, grad, sources, ends, True, ctx.triton)
        grad_rows = _to_rows(grad, [stack], sources, ends, True, ctx.triton)[0]
        return grad_stack, None, grad_rows, None, None, None, None


def _stack_gradient(stack: Tensor, total: Tensor | None, *arguments: Any) -> Tensor | None:
    """A stack's gradient, or None if it was added to the engine's fp32 sum, `total`."""
    if total is None:
        return _new_gradient(stack, *arguments)
    _add_gradient(total, *arguments)
    return None


# In the operators below, `down` says that a stack is the down projection's, [experts, hidden, width].
# Otherwise it is an up projection's, [experts, width, hidden].


@torch.library.custom_op("deepy::to_rows", mutates_args=())
def _to_rows(
    tokens: Tensor, stacks: list[Tensor], sources: Tensor, ends: Tensor, down: bool, triton: bool
) -> list[Tensor]:
    """Gather and multiply: [tokens, hidden] -> one [rows, width] for each stack."""
    if not down:
        stacks = [stack.mT for stack in stacks]  # [experts, hidden, width]
    kernel = _kernel_for(tokens, stacks[0], triton)
    if kernel is not None:
        permuted = tokens.index_select(0, sources)
        return [kernel(permuted, stack, ends) for stack in stacks]
    results = [tokens.new_empty(len(sources), stack.shape[2]) for stack in stacks]
    for expert, span in _spans(results[0], ends):
        permuted = tokens.index_select(0, sources[span])
        for stack, result in zip(stacks, results, strict=True):
            result[span] = ragged_matmul(permuted, stack[expert])
    return results


@_to_rows.register_fake
def _(tokens: Tensor, stacks: list[Tensor], sources: Tensor, ends: Tensor, down: bool, triton: bool) -> list[Tensor]:
    return [tokens.new_empty(len(sources), stack.shape[2 if down else 1]) for stack in stacks]


@torch.library.custom_op("deepy::to_tokens", mutates_args=())
def _to_tokens(
    rows: list[Tensor], stacks: list[Tensor], sources: Tensor, places: Tensor, ends: Tensor, down: bool, triton: bool
) -> Tensor:
    """Multiply, then sum over the stacks and over each token's rows: [rows, width] -> [tokens, hidden]."""
    if down:
        stacks = [stack.mT for stack in stacks]  # [experts, width, hidden]
    (first, first_stack), *more = zip(rows, stacks, strict=True)
    kernel = _kernel_for(first, first_stack, triton)
    if kernel is not None:
        results = kernel(first.contiguous(), first_stack, ends)
        for part, stack in more:
            results += kernel(part.contiguous(), stack, ends)
        # Sums each token's rows in a fixed order. `index_add_` is not deterministic on a GPU.
        return F.embedding_bag(places, results, mode="sum")
    sums = first.new_zeros(len(places), first_stack.shape[2], dtype=torch.promote_types(first.dtype, torch.float32))
    for expert, span in _spans(first, ends):
        results = ragged_matmul(first[span], first_stack[expert])
        for part, stack in more:
            results += ragged_matmul(part[span], stack[expert])
        sums.index_add_(0, sources[span], results.to(sums.dtype))  # no token chooses an expert twice
    return sums.to(first.dtype)


@_to_tokens.register_fake
def _(
    rows: list[Tensor], stacks: list[Tensor], sources: Tensor, places: Tensor, ends: Tensor, down: bool, triton: bool
) -> Tensor:
    return rows[0].new_empty(len(places), stacks[0].shape[1 if down else 2])


@torch.library.custom_op("deepy::add_stack_gradient", mutates_args=["total"])
def _add_gradient(
    total: Tensor, rows: Tensor, tokens: Tensor, sources: Tensor, ends: Tensor, down: bool, triton: bool
) -> None:
    """Add a stack's gradient to `total`. Of `rows` and `tokens`, one is the input and one the output's gradient."""
    if _kernel_for(rows, total, triton):
        total += _new_gradient(total, rows, tokens, sources, ends, down, triton)
        return
    for expert, span in _spans(rows, ends):
        permuted = tokens.index_select(0, sources[span])
        if down:
            add_ragged_matmul(total[expert], permuted, rows[span])
        else:
            add_ragged_matmul(total[expert], rows[span], permuted)


@torch.library.custom_op("deepy::new_stack_gradient", mutates_args=())
def _new_gradient(
    stack: Tensor, rows: Tensor, tokens: Tensor, sources: Tensor, ends: Tensor, down: bool, triton: bool
) -> Tensor:
    """As `_add_gradient`, into a new tensor. `stack` gives only the shape."""
    kernel = _kernel_for(rows, stack, triton)
    if kernel is not None:
        rows = rows.contiguous()
        permuted = tokens.index_select(0, sources)
        return kernel(permuted.T, rows, ends) if down else kernel(rows.T, permuted, ends)
    gradient = rows.new_zeros(stack.shape)
    _add_gradient(gradient, rows, tokens, sources, ends, down, triton)
    return gradient


_new_gradient.register_fake(lambda stack, rows, *_: rows.new_empty(stack.shape))


def _kernel_for(inputs: Tensor, stack: Tensor, triton: bool) -> GroupedMatmul | None:
    if len(inputs) == 0:
        return None
    return grouped_kernel(inputs.device, inputs.dtype, stack.shape[1:], triton)


def _spans(rows: Tensor, ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield each expert with a span of its rows. Gathered one span at a time, tokens stay in a CPU's cache."""
    for expert, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        if start < stop:
            for span in ragged_tiles(rows, start, stop):
                yield expert, span
