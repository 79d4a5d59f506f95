"""Fused linear cross-entropy: the LM head's matmul and the loss, a chunk of tokens at a time.

The full [tokens, vocab] logits never exist. Each chunk's logits are overwritten with their own gradient, multiplied
into the gradients of the inputs, and freed. Under tensor parallelism each rank holds a shard of the vocabulary, and
ranks exchange two numbers per token: the shard's logsumexp and the label's logit.

`hidden` is [tokens, hidden], `weight` [vocab shard, hidden], and `labels` and `loss_weights` [tokens]. The
log-partition is a token's logsumexp over the whole vocabulary; z-loss penalises its square.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron.config.schema.compute import CPU_CHUNK_BYTES, GPU_CHUNK_LOGITS, MIN_CHUNK_TOKENS, chunk_tokens
from megatron.kernels.linear import gradient_sum
from megatron.kernels.matmul import add_matmul, matmul, padded_matmul, plain_add_matmul, plain_matmul
from megatron.messages import notice

_MAX_CPU_CHUNK_TOKENS = 512  # a CPU's matmuls gain nothing from larger chunks
_CACHED_LOGITS = 2**21  # as many as stay in a CPU's cache

CrossEntropyKernel = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, float], Tensor]
"""Has the signature and the effects of `torch_cross_entropy`."""


def torch_cross_entropy(
    logits: Tensor, columns: Tensor, weights: Tensor | None, log_partition: Tensor | None, z_loss: float
) -> Tensor:
    """Return the log-partition (logsumexp) of each row of [tokens, vocab shard], computing it unless it is given.

    With `weights`, also overwrite `logits` with the gradient of weights * (cross-entropy + z_loss * log-partition^2).
    `columns` are the labels' columns, and lie outside the chunk where another rank holds the label.
    """
    if weights is None:
        return logits.float().logsumexp(1)
    # The gradient is weights * (softmax * (1 + 2 * z_loss * log_partition) - one_hot).
    values = logits.float()  # no copy if the logits are fp32
    if log_partition is None:
        row_max = values.amax(1)
        sum_exp = values.sub_(row_max.unsqueeze(1)).exp_().sum(1)
        log_partition = row_max + sum_exp.log()
        scale = weights / sum_exp
    else:
        values.sub_(log_partition.unsqueeze(1)).exp_()
        scale = weights
    values.mul_((scale * (1 + 2 * z_loss * log_partition)).unsqueeze(1))
    # A label on another rank adds 0 to column 0.
    in_shard = (columns >= 0) & (columns < logits.shape[1])
    values.scatter_add_(1, (columns * in_shard).unsqueeze(1), (-weights * in_shard).unsqueeze(1))
    if values is not logits:
        logits.copy_(values)
    return log_partition


def _cross_entropy_in_pieces(
    logits: Tensor, columns: Tensor, weights: Tensor | None, log_partition: Tensor | None, z_loss: float
) -> Tensor:
    """`torch_cross_entropy` goes over its rows five times, so a CPU gives it only as many as stay in its cache."""
    piece_rows = max(_CACHED_LOGITS // logits.shape[1], 1)
    results = []
    for start in range(0, len(logits), piece_rows):
        rows = slice(start, start + piece_rows)
        piece_weights = None if weights is None else weights[rows]
        piece_partition = None if log_partition is None else log_partition[rows]
        results.append(torch_cross_entropy(logits[rows], columns[rows], piece_weights, piece_partition, z_loss))
    return torch.cat(results)


def choose_kernel(device: torch.device, fused_kernels: bool | None) -> CrossEntropyKernel:
    """Return the kernel for a chunk of logits. If no start-up check has set `fused_kernels`, a GPU tests it here."""
    if fused_kernels or (fused_kernels is None and device.type == "cuda" and _triton_works(device)):
        from megatron.kernels.triton_cross_entropy import triton_cross_entropy

        return triton_cross_entropy
    if device.type == "cpu":
        return _cross_entropy_in_pieces
    return torch_cross_entropy


@cache
def _triton_works(device: torch.device) -> bool:
    """Whether the Triton kernel builds here and matches the reference implementation, with and without gradients."""
    logits = torch.randn(4, 9001, generator=torch.Generator().manual_seed(0)).to(device)
    columns = torch.tensor([0, 9000, 17, -1], device=device)
    weights = torch.tensor([1.0, 1.0, 0.0, 1.0], device=device)
    try:
        for mode in (None, weights):
            ours = logits.clone()
            reference = logits.clone()
            partition = choose_kernel(device, True)(ours, columns, mode, None, 1e-3)
            torch.testing.assert_close(
                (partition, ours), (torch_cross_entropy(reference, columns, mode, None, 1e-3), reference)
            )
    except Exception as error:
        notice(f"the Triton loss kernel does not work here, so torch's operations stand in: {error}")
        return False
    return True


@dataclass(frozen=True)
class LossOptions:
    z_loss: float = 0.0
    cap: float | None = None
    """Soft-capping: a logit z becomes cap * tanh(z / cap)."""
    chunk_tokens: int = MIN_CHUNK_TOKENS
    vocab_start: int = 0
    """The first token id of this rank's vocabulary shard."""
    vocab_group: dist.ProcessGroup | None = None
    """The ranks across which the vocabulary is sharded, if it is."""
    kernel: CrossEntropyKernel = torch_cross_entropy
    fast_products: bool = True
    padded_logits: bool = False
    """`kernel` accepts logits whose rows are padded, as `padded_matmul` makes them."""
    final: bool = False
    """The result is differentiated once, with an upstream gradient of 1, so gradients need no later scaling."""
    shifted_columns: Tensor | None = None
    """The logits to which `shifts`, of [tokens, columns], are added. So a few rows of a frozen head can train, with no
    copy of the head and no gradient of its size."""


def default_chunk_tokens(rows: int, hidden: Tensor) -> int:
    """Return the number of tokens in a chunk, for a head with this many `rows` on the device of `hidden`."""
    if hidden.is_cuda:
        return chunk_tokens(GPU_CHUNK_LOGITS, rows)
    return min(chunk_tokens(CPU_CHUNK_BYTES // hidden.element_size(), rows), _MAX_CPU_CHUNK_TOKENS)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Logit soft-capping."""
    if cap is None:
        return logits
    return (logits / cap).tanh() * cap


def shifted(logits: Tensor, columns: Tensor | None, shifts: Tensor | None) -> Tensor:
    """Add `shifts` to the given columns of `logits`, in place."""
    if columns is None or shifts is None:
        return logits
    return logits.index_add_(-1, columns, shifts.to(logits.dtype))


def plain_head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    loss_weights: Tensor,
    options: LossOptions,
    shifts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Reference implementation. Returns the weighted sum to differentiate, and each token's unweighted loss."""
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
    """Reference implementation of each label's log-probability: [tokens]."""
    return -_plain_losses(_plain_logits(hidden, weight, bias, shifts, options), labels, options)[0]


def _plain_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, shifts: Tensor | None, options: LossOptions
) -> Tensor:
    return capped(shifted(F.linear(hidden, weight, bias), options.shifted_columns, shifts), options.cap).float()


def _plain_losses(logits: Tensor, labels: Tensor, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Each token's cross-entropy and log-partition. The latter may be zeros where no z-loss needs it."""
    if options.vocab_group is None:
        losses = F.cross_entropy(logits, labels, reduction="none")
        log_partition = logits.logsumexp(-1) if options.z_loss else torch.zeros_like(losses)
    else:
        # Vocab-parallel cross-entropy. Other ranks' statistics are constants here: only this rank's entry of the
        # gathered list keeps its autograd history.
        columns = torch.arange(logits.shape[1], device=logits.device) + options.vocab_start
        local_stats = torch.stack([logits.logsumexp(-1), (logits * (columns == labels.unsqueeze(1))).sum(-1)])
        gathered = [torch.empty_like(local_stats) for _ in range(dist.get_world_size(options.vocab_group))]
        dist.all_gather(gathered, local_stats.detach(), group=options.vocab_group)
        gathered[dist.get_rank(options.vocab_group)] = local_stats
        shard_logsumexps, label_logits = torch.stack(gathered, 1)  # each [ranks, tokens]
        log_partition = shard_logsumexps.logsumexp(0)
        losses = log_partition - label_logits.sum(0)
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
    objective, losses, _ = _run_chunks(*inputs, labels, loss_weights, options, differentiate=False)
    return objective, losses


def fused_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    options: LossOptions,
    shifts: Tensor | None = None,
) -> Tensor:
    """As `plain_log_probs`, in chunks."""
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
        ctx.options = replace(options, final=True)  # the upstream gradient will go in as the loss weights
        return -_run_chunks(hidden, weight, bias, shifts, labels, hidden.new_zeros(()), options, differentiate=False)[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, shifts, labels = ctx.saved_tensors
        gradients = _run_chunks(hidden, weight, bias, shifts, labels, -grads[0], ctx.options, differentiate=True)[2]
        return *_cast_gradients(gradients, weight.dtype), None, None


class _FusedHeadLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits exist, which saves recomputing them.

    The backward pass then only multiplies them by the upstream gradient. fp16 is the exception: its gradients underflow
    without loss scaling, so if the scale is still to come, the backward pass runs the chunks again.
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
        ctx.options = options
        ctx.dtype = weight.dtype
        ctx.grads_in_forward = options.final or weight.dtype != torch.float16
        objective, losses, gradients = _run_chunks(
            hidden, weight, bias, shifts, labels, loss_weights, options, differentiate=ctx.grads_in_forward
        )
        if ctx.grads_in_forward:
            ctx.save_for_backward(*gradients)
        else:
            ctx.save_for_backward(hidden, weight, bias, shifts, labels, loss_weights)
        ctx.mark_non_differentiable(losses)
        return objective, losses

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.options.final:
            gradients = ctx.saved_tensors
        elif ctx.grads_in_forward:
            gradients = ctx.saved_tensors
            for gradient in gradients:
                if gradient is not None:
                    gradient.mul_(grads[0])
        else:
            hidden, weight, bias, shifts, labels, loss_weights = ctx.saved_tensors
            gradients = _run_chunks(
                hidden, weight, bias, shifts, labels, loss_weights * grads[0], ctx.options, differentiate=True
            )[2]
        return *_cast_gradients(gradients, ctx.dtype), None, None, None


def _cast_gradients(gradients: Sequence[Tensor | None], dtype: torch.dtype) -> list[Tensor | None]:
    return [None if gradient is None else gradient.to(dtype) for gradient in gradients]


def _run_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shifts: Tensor | None,
    labels: Tensor,
    loss_weights: Tensor,
    options: LossOptions,
    differentiate: bool,
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Return the weighted sum, each token's loss, and with `differentiate` the gradients of the first four arguments.

    The weight's gradient is None if the weight is frozen, or if it went straight into the engine's fp32 sum.
    """
    multiply = matmul if options.fast_products else plain_matmul
    accumulate = add_matmul if options.fast_products else plain_add_matmul
    logits_matmul = padded_matmul if options.padded_logits else multiply
    tokens = len(hidden)
    losses, log_partition = hidden.new_empty(2, tokens, dtype=torch.float32).unbind()

    gradients: list[Tensor | None] = []
    if differentiate:
        grad_hidden = hidden.new_empty(hidden.shape)
        grad_weight = None
        if options.final and options.fast_products:
            grad_weight = gradient_sum(weight)  # only a gradient that needs no later scaling may go there
        returned_grad_weight = None
        if grad_weight is None and weight.requires_grad:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)
            returned_grad_weight = grad_weight
        grad_bias = None
        if bias is not None:
            grad_bias = bias.new_zeros(bias.shape, dtype=torch.float32)
        grad_shifts = None
        if shifts is not None:
            grad_shifts = torch.empty_like(shifts)
        gradients = [grad_hidden, returned_grad_weight, grad_bias, grad_shifts]

    for start in range(0, tokens, options.chunk_tokens):
        rows = slice(start, start + options.chunk_tokens)
        logits = logits_matmul(hidden[rows], weight.T, bias)  # [chunk, vocab shard]
        if shifts is not None:
            shifted(logits, options.shifted_columns, shifts[rows])
        tanh_logits = None
        if options.cap is not None:
            tanh_logits = logits.div_(options.cap).tanh_()
            logits = tanh_logits * options.cap
        weights = loss_weights[rows] if differentiate else None
        losses[rows], log_partition[rows] = _chunk_loss(logits, labels[rows], weights, options)
        if differentiate:
            # From here on, `logits` holds the gradient of the logits.
            if tanh_logits is not None:
                # In the derivative of cap * tanh(z / cap), the two caps cancel.
                torch.ops.aten.tanh_backward.grad_input(logits, tanh_logits, grad_input=logits)
            multiply(logits, weight, out=grad_hidden[rows])
            if grad_weight is not None:
                accumulate(grad_weight, logits.T, hidden[rows])
            if grad_bias is not None:
                grad_bias.add_(logits.sum(0, dtype=torch.float32))
            if grad_shifts is not None:
                grad_shifts[rows] = logits[:, options.shifted_columns]
        del logits, tanh_logits  # before the next chunk's are allocated
    objective = ((losses + options.z_loss * log_partition.square()) * loss_weights).sum()
    return objective, losses, gradients


def _chunk_loss(logits: Tensor, labels: Tensor, weights: Tensor | None, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Return each token's loss and log-partition. Given `weights`, `logits` is overwritten with its own gradient."""
    kernel = options.kernel
    columns = labels - options.vocab_start
    if options.vocab_group is None:
        label_logit = logits.gather(1, columns.unsqueeze(1)).squeeze(1).float()
        log_partition = kernel(logits, columns, weights, None, options.z_loss)
        return log_partition - label_logit, log_partition

    # Vocab-parallel: the gradient needs the global log-partition, so the kernel runs before and after the all-gather.
    # One rank holds each label, and the others contribute 0 for its logit.
    in_shard = (columns >= 0) & (columns < logits.shape[1])
    label_logit = torch.where(in_shard, logits.gather(1, (columns * in_shard).unsqueeze(1)).squeeze(1).float(), 0.0)
    local_stats = torch.stack([kernel(logits, columns, None, None, 0.0), label_logit])  # [2, chunk]
    gathered = [torch.empty_like(local_stats) for _ in range(dist.get_world_size(options.vocab_group))]
    dist.all_gather(gathered, local_stats, group=options.vocab_group)
    shard_logsumexps, label_logits = torch.stack(gathered, 1)  # each [ranks, chunk]
    log_partition = shard_logsumexps.logsumexp(0)
    if weights is not None:
        kernel(logits, columns, weights, log_partition, options.z_loss)
    return log_partition - label_logits.sum(0), log_partition
