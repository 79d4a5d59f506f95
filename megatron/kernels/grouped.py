"""Products between tokens and the stacked matrices of the experts that they chose.

A row is one choice of one token, and rows are sorted by expert. `spread` takes tokens to rows and `collect` takes rows
back, so each is the other's backward pass. Neither stores the copy of a token that a row stands for.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.linear import gradient_sum
from megatron.kernels.products import plain_add_product

GROUPED_ALIGNMENT = 8  # elements of bfloat16, in both of a matrix's sizes


class Routes(NamedTuple):
    sources: Tensor
    """[rows]: each row's token."""
    places: Tensor
    """[tokens, choices]: each token's rows."""
    ends: Tensor
    """int32 [experts]: where each expert's rows end."""


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Routes, Tensor]:
    """From [tokens, choices]. Also gives each row's place in the flattened `choices`."""
    chosen, order = choices.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    ends = torch.searchsorted(chosen, torch.arange(experts, device=order.device), right=True, out_int32=True)
    return Routes(order // choices.shape[1], places.view_as(choices), ends), order


def spread(tokens: Tensor, routes: Routes, first: Tensor, second: Tensor | None = None) -> tuple[Tensor, ...]:
    """For each stack [experts, width, hidden], every row's token times its expert's matrix: [rows, width]."""
    second_total = None if second is None else gradient_sum(second)
    return _Spread.apply(tokens, *routes, first, second, gradient_sum(first), second_total)


def collect(rows: Tensor, routes: Routes, stack: Tensor) -> Tensor:
    """Every row times its expert's matrix of [experts, hidden, width], summed by token: [tokens, hidden]."""
    return _Collect.apply(rows, *routes, stack, gradient_sum(stack))


def runs_as_one_kernel(device: torch.device, dtype: torch.dtype, sizes: Sequence[int]) -> bool:
    """Elsewhere the experts take turns, for which the host must wait for their numbers of rows."""
    aligned = all(size % GROUPED_ALIGNMENT == 0 for size in sizes)
    return device.type == "cuda" and dtype == torch.bfloat16 and aligned and _has_kernel(device)


def _has_kernel(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        sources: Tensor,
        places: Tensor,
        ends: Tensor,
        first: Tensor,
        second: Tensor | None,
        first_total: Tensor | None,
        second_total: Tensor | None,
    ) -> tuple[Tensor, ...]:
        stacks = [first] if second is None else [first, second]
        ctx.save_for_backward(tokens, sources, places, ends, *stacks)
        ctx.totals = [first_total, second_total][: len(stacks)]
        return tuple(_to_rows(tokens, stacks, sources, ends, False))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tokens, sources, places, ends, *stacks = ctx.saved_tensors
        of_tokens = _to_tokens(list(grads), stacks, sources, places, ends, False)
        of_stacks: list[Tensor | None] = [None, None]
        for index, (grad, stack, total) in enumerate(zip(grads, stacks, ctx.totals, strict=True)):
            if ctx.needs_input_grad[4 + index]:
                of_stacks[index] = _stack_gradient(stack, total, grad, tokens, sources, ends, False)
        return of_tokens, None, None, None, *of_stacks, None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sources: Tensor, places: Tensor, ends: Tensor, stack: Tensor, total: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(rows, sources, ends, stack)
        ctx.total = total
        return _to_tokens([rows], [stack], sources, places, ends, True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows, sources, ends, stack), grad, of_stack = ctx.saved_tensors, grads[0].contiguous(), None
        if ctx.needs_input_grad[4]:
            of_stack = _stack_gradient(stack, ctx.total, rows, grad, sources, ends, True)
        return _to_rows(grad, [stack], sources, ends, True)[0], None, None, None, of_stack, None


def _stack_gradient(
    stack: Tensor, total: Tensor | None, rows: Tensor, tokens: Tensor, sources: Tensor, ends: Tensor, down: bool
) -> Tensor | None:
    """None where it has been added to the engine's sum."""
    if total is not None:
        _add_gradient(total, rows, tokens, sources, ends, down)
        return None
    return _new_gradient(stack, rows, tokens, sources, ends, down)


# With `down`, a stack is [experts, hidden, width]. Without, it is [experts, width, hidden].


@torch.library.custom_op("deepy::to_rows", mutates_args=())
def _to_rows(tokens: Tensor, stacks: list[Tensor], sources: Tensor, ends: Tensor, down: bool) -> list[Tensor]:
    stacks = [stack if down else stack.mT for stack in stacks]
    if _is_one_kernel(stacks[0], sources):
        copies = tokens.index_select(0, sources)
        return [torch._grouped_mm(copies, stack, ends) for stack in stacks]
    results = [tokens.new_empty(len(sources), stack.shape[2]) for stack in stacks]
    for expert, span in _spans(ends):
        copies = tokens.index_select(0, sources[span])
        for stack, result in zip(stacks, results, strict=True):
            torch.mm(copies, stack[expert], out=result[span])
    return results


@_to_rows.register_fake
def _(tokens: Tensor, stacks: list[Tensor], sources: Tensor, ends: Tensor, down: bool) -> list[Tensor]:
    return [tokens.new_empty(len(sources), stack.shape[2 if down else 1]) for stack in stacks]


@torch.library.custom_op("deepy::to_tokens", mutates_args=())
def _to_tokens(
    rows: list[Tensor], stacks: list[Tensor], sources: Tensor, places: Tensor, ends: Tensor, down: bool
) -> Tensor:
    (first, first_stack), *more = zip(rows, (stack.mT if down else stack for stack in stacks), strict=True)
    if _is_one_kernel(first_stack, sources):
        results = torch._grouped_mm(first.contiguous(), first_stack, ends)
        for part, stack in more:
            results += torch._grouped_mm(part.contiguous(), stack, ends)
        return F.embedding_bag(places, results, mode="sum")  # in a fixed order, as `index_add_` is not on a GPU
    sums = first.new_zeros(len(places), first_stack.shape[2], dtype=torch.promote_types(first.dtype, torch.float32))
    for expert, span in _spans(ends):
        results = first[span] @ first_stack[expert]
        for part, stack in more:
            results.addmm_(part[span], stack[expert])
        sums.index_add_(0, sources[span], results.to(sums.dtype))  # no token chooses an expert twice
    return sums.to(first.dtype)


@_to_tokens.register_fake
def _(rows: list[Tensor], stacks: list[Tensor], sources: Tensor, places: Tensor, ends: Tensor, down: bool) -> Tensor:
    return rows[0].new_empty(len(places), stacks[0].shape[1 if down else 2])


@torch.library.custom_op("deepy::add_stack_gradient", mutates_args=["total"])
def _add_gradient(total: Tensor, rows: Tensor, tokens: Tensor, sources: Tensor, ends: Tensor, down: bool) -> None:
    if runs_as_one_kernel(rows.device, rows.dtype, total.shape[1:]) and len(rows):
        total += _grouped_gradient(rows, tokens, sources, ends, down)
        return
    add = Tensor.addmm_ if total.dtype == rows.dtype else plain_add_product
    for expert, span in _spans(ends):
        copies = tokens.index_select(0, sources[span])
        add(total[expert], *((copies.T, rows[span]) if down else (rows[span].T, copies)))


@torch.library.custom_op("deepy::new_stack_gradient", mutates_args=())
def _new_gradient(stack: Tensor, rows: Tensor, tokens: Tensor, sources: Tensor, ends: Tensor, down: bool) -> Tensor:
    if _is_one_kernel(stack, sources):
        return _grouped_gradient(rows, tokens, sources, ends, down)
    gradient = torch.zeros_like(stack)
    _add_gradient(gradient, rows, tokens, sources, ends, down)
    return gradient


_new_gradient.register_fake(lambda stack, *_: torch.empty_like(stack))


def _grouped_gradient(rows: Tensor, tokens: Tensor, sources: Tensor, ends: Tensor, down: bool) -> Tensor:
    rows, copies = rows.contiguous(), tokens.index_select(0, sources)
    return torch._grouped_mm(copies.T, rows, ends) if down else torch._grouped_mm(rows.T, copies, ends)


def _is_one_kernel(stack: Tensor, sources: Tensor) -> bool:
    return runs_as_one_kernel(stack.device, stack.dtype, stack.shape[1:]) and len(sources) > 0


def _spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows. On a CPU, one expert's copies of its tokens then stay in the cache."""
    bounds = enumerate(pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, stop)) for expert, (start, stop) in bounds if start < stop)
