"""The head's product and the cross-entropy, a chunk of tokens at a time, so that all logits never exist at once."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron.config.compute import CPU_CHUNK_BYTES, FEWEST_CHUNK_TOKENS, GPU_CHUNK_LOGITS, chunk_tokens
from megatron.kernels.cross_entropy import CrossEntropyKernel, torch_cross_entropy
from megatron.kernels.linear import gradient_sum
from megatron.kernels.products import add_product, plain_add_product, plain_product, product, spaced_product

_MOST_CPU_TOKENS = 512  # its products gain nothing from more


@dataclass(frozen=True)
class LossOptions:
    z_loss: float = 0.0
    cap: float | None = None
    """A logit z becomes cap * tanh(z / cap)."""
    chunk_tokens: int = FEWEST_CHUNK_TOKENS
    vocab_start: int = 0
    """The id of this rank's first row of the head."""
    vocab_group: dist.ProcessGroup | None = None
    """The ranks that hold the other rows, if any do."""
    kernel: CrossEntropyKernel = torch_cross_entropy
    fast_products: bool = True
    spaced_logits: bool = False
    """`kernel` takes logits with gaps between their rows."""
    final: bool = False
    """The result will be differentiated once, with no factor on it, so gradients need not wait to be scaled."""
    shifted_columns: Tensor | None = None
    """The logits to which `shifts`, of [tokens, columns], are added. So a few rows of a frozen head can train, with no
    copy of the head and no gradient of its size."""


def default_chunk_tokens(rows: int, hidden: Tensor) -> int:
    if hidden.is_cuda:
        return chunk_tokens(GPU_CHUNK_LOGITS, rows)
    return min(chunk_tokens(CPU_CHUNK_BYTES // hidden.element_size(), rows), _MOST_CPU_TOKENS)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else (logits / cap).tanh() * cap


def shifted(logits: Tensor, columns: Tensor | None, shifts: Tensor | None) -> Tensor:
    """In place."""
    return logits if columns is None or shifts is None else logits.index_add_(-1, columns, shifts.to(logits.dtype))


def plain_head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    loss_weights: Tensor,
    options: LossOptions,
    shifts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The definition. Returns the weighted sum to differentiate, and each token's unweighted cross-entropy."""
    losses, log_partition = _plain_losses(_plain_logits(hidden, weight, bias, shifts, options), labels, options)
    return ((losses + options.z_loss * log_partition.square()) * loss_weights).sum(), losses.detach()


def plain_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    options: LossOptions,
    shifts: Tensor | None = None,
) -> Tensor:
    return -_plain_losses(_plain_logits(hidden, weight, bias, shifts, options), labels, options)[0]


def _plain_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, shifts: Tensor | None, options: LossOptions
) -> Tensor:
    return capped(shifted(F.linear(hidden, weight, bias), options.shifted_columns, shifts), options.cap).float()


def _plain_losses(logits: Tensor, labels: Tensor, options: LossOptions) -> tuple[Tensor, Tensor]:
    if options.vocab_group is None:
        losses = F.cross_entropy(logits, labels, reduction="none")
        log_partition = logits.logsumexp(-1) if options.z_loss else torch.zeros_like(losses)
    else:
        # The other ranks' parts of the partition and of the label's logit are constants to this one.
        columns = torch.arange(logits.shape[1], device=logits.device) + options.vocab_start
        mine = torch.stack([logits.logsumexp(-1), (logits * (columns == labels.unsqueeze(1))).sum(-1)])
        parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(options.vocab_group))]
        dist.all_gather(parts, mine.detach(), group=options.vocab_group)
        parts[dist.get_rank(options.vocab_group)] = mine
        partial_sums, targets = torch.stack(parts, 1)
        log_partition = partial_sums.logsumexp(0)
        losses = log_partition - targets.sum(0)
    return losses, log_partition


def fused_head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    loss_weights: Tensor,
    options: LossOptions,
    shifts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `plain_head_loss`. With a sharded vocabulary, the gradient of `hidden` is this rank's part of a sum."""
    inputs = (hidden, weight, bias, shifts)
    if torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in inputs):
        return _FusedHeadLoss.apply(*inputs, labels, loss_weights, options)
    objective, losses, _ = _sweep(*inputs, labels, loss_weights, options, differentiate=False)
    return objective, losses


def fused_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    options: LossOptions,
    shifts: Tensor | None = None,
) -> Tensor:
    return _FusedLogProbs.apply(hidden, weight, bias, shifts, labels, options)


class _FusedLogProbs(torch.autograd.Function):
    """Each token's weight in the loss is known only in the backward pass, which therefore computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shifts: Tensor | None,
        labels: Tensor,
        options: LossOptions,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, shifts, labels)
        ctx.options = replace(options, final=True)
        return -_sweep(hidden, weight, bias, shifts, labels, hidden.new_zeros(()), options, differentiate=False)[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, shifts, labels = ctx.saved_tensors
        gradients = _sweep(hidden, weight, bias, shifts, labels, -grads[0], ctx.options, differentiate=True)[2]
        return *(None if gradient is None else gradient.to(weight.dtype) for gradient in gradients), None, None


class _FusedHeadLoss(torch.autograd.Function):
    """Takes the gradients while each chunk's logits are at hand, which saves computing them again.

    fp16's gradients underflow without the loss scale. If that is still to come, it sweeps again in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shifts: Tensor | None,
        labels: Tensor,
        loss_weights: Tensor,
        options: LossOptions,
    ) -> tuple[Tensor, Tensor]:
        ctx.options, ctx.dtype = options, weight.dtype
        ctx.early = options.final or weight.dtype != torch.float16
        objective, losses, gradients = _sweep(hidden, weight, bias, shifts, labels, loss_weights, options, ctx.early)
        ctx.save_for_backward(*(gradients if ctx.early else (hidden, weight, bias, shifts, labels, loss_weights)))
        ctx.mark_non_differentiable(losses)
        return objective, losses

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.options.final:
            scaled = ctx.saved_tensors
        elif not ctx.early:
            hidden, weight, bias, shifts, labels, loss_weights = ctx.saved_tensors
            scaled = _sweep(hidden, weight, bias, shifts, labels, loss_weights * grads[0], ctx.options, True)[2]
        else:
            scaled = [None if gradient is None else gradient.mul_(grads[0]) for gradient in ctx.saved_tensors]
        return *(None if gradient is None else gradient.to(ctx.dtype) for gradient in scaled), None, None, None


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shifts: Tensor | None,
    labels: Tensor,
    loss_weights: Tensor,
    options: LossOptions,
    differentiate: bool,
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    multiply, add = (product, add_product) if options.fast_products else (plain_product, plain_add_product)
    logits_of, tokens = spaced_product if options.spaced_logits else multiply, len(hidden)
    losses, log_partition = hidden.new_empty(2, tokens, dtype=torch.float32).unbind()
    gradients: list[Tensor | None] = []
    if differentiate:
        grad_hidden = hidden.new_empty(hidden.shape)
        total = gradient_sum(weight) if options.final and options.fast_products else None
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if total is None and weight.requires_grad else total
        grad_bias = None if bias is None else bias.new_zeros(bias.shape, dtype=torch.float32)
        grad_shifts = None if shifts is None else torch.empty_like(shifts)
        gradients = [grad_hidden, grad_weight if total is None else None, grad_bias, grad_shifts]
    for start in range(0, tokens, options.chunk_tokens):
        rows = slice(start, start + options.chunk_tokens)
        logits, squashed = logits_of(hidden[rows], weight.T, bias), None
        if shifts is not None:
            shifted(logits, options.shifted_columns, shifts[rows])
        if options.cap is not None:
            squashed = logits.div_(options.cap).tanh_()
            logits = squashed * options.cap
        weights = loss_weights[rows] if differentiate else None
        losses[rows], log_partition[rows] = _chunk_loss(logits, labels[rows], weights, options)
        if differentiate:
            if squashed is not None:
                torch.ops.aten.tanh_backward.grad_input(logits, squashed, grad_input=logits)
            multiply(logits, weight, out=grad_hidden[rows])
            if grad_weight is not None:
                add(grad_weight, logits.T, hidden[rows])
            if grad_bias is not None:
                grad_bias.add_(logits.sum(0, dtype=torch.float32))
            if grad_shifts is not None:
                grad_shifts[rows] = logits[:, options.shifted_columns]
        del logits, squashed
    objective = ((losses + options.z_loss * log_partition.square()) * loss_weights).sum()
    return objective, losses, gradients


def _chunk_loss(logits: Tensor, labels: Tensor, weights: Tensor | None, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Each token's loss and log-partition. Given `weights`, `logits` is left holding its own gradient."""
    kernel, columns = options.kernel, labels - options.vocab_start
    if options.vocab_group is None:
        target = logits.gather(1, columns.unsqueeze(1)).squeeze(1).float()
        log_partition = kernel(logits, columns, weights, None, options.z_loss)
        return log_partition - target, log_partition
    held = (columns >= 0) & (columns < logits.shape[1])
    target = torch.where(held, logits.gather(1, (columns * held).unsqueeze(1)).squeeze(1).float(), 0.0)
    mine = torch.stack([kernel(logits, columns, None, None, 0.0), target])
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(options.vocab_group))]
    dist.all_gather(parts, mine, group=options.vocab_group)
    partial_sums, targets = torch.stack(parts, 1)
    log_partition = partial_sums.logsumexp(0)
    if weights is not None:
        kernel(logits, columns, weights, log_partition, options.z_loss)
    return log_partition - targets.sum(0), log_partition
