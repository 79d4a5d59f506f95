"""Faults to plant in the fast paths. Each is a context manager."""

from unittest import mock

import torch

from megatron.kernels import cross_entropy, linear
from megatron.model import LanguageModel, attention, recurrent


class WrongGradient(torch.autograd.Function):
    """Leaves the values right, as the worst faults do."""

    @staticmethod
    def forward(ctx, values, factor):
        ctx.factor = factor
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def wrong_weight_gradient():
    add_matmul = linear.add_matmul
    return mock.patch.object(linear, "add_matmul", lambda total, left, right: add_matmul(total, 0.8 * left, right))


def failing_matmuls():
    return mock.patch.object(linear, "matmul", side_effect=RuntimeError("no kernel image is available\nand more"))


def wrong_key_gradient(*backends, factor=0.7):
    attend = attention.attend

    def wrong(query, key, value, plan, *rest):
        return attend(query, WrongGradient.apply(key, factor) if plan.backend in backends else key, value, plan, *rest)

    return mock.patch.object(attention, "attend", wrong)


def wrong_recurrence_gradient(which):
    recur = recurrent.recur

    def wrong(rule, sequences, *rest):
        parts = list(sequences)
        if not rule.startswith("plain"):
            parts[which] = WrongGradient.apply(parts[which], 0.7)
        return recur(rule, parts, *rest)

    return mock.patch.object(recurrent, "recur", wrong)


def wrong_loss_gradient():
    chunk_loss = cross_entropy._chunk_loss

    def wrong(logits, labels, weights, options):
        return chunk_loss(logits, labels, None if weights is None else weights.roll(1), options)

    return mock.patch.object(cross_entropy, "_chunk_loss", wrong)


def compiling_with(backend):
    return mock.patch.object(LanguageModel.compile_blocks, "__defaults__", (backend,))


def zero_gradients_when_compiled():
    """What torch 2.11 did to compiled tensor parallelism."""
    return compiling_with(lambda graph, _: lambda *inputs: [WrongGradient.apply(out, 0.0) for out in graph(*inputs)])


def failing_compiler():
    def backend(graph, inputs):
        raise OSError("Python.h: No such file or directory")

    return compiling_with(backend)
