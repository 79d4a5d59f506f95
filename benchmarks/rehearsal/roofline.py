"""Counts a step's FLOPs and bytes by kind of kernel.

Set `torch._inductor.config.benchmark_kernel` before compiling: each of Inductor's kernels then carries its bytes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from benchmarks.rehearsal.estimate import Estimate

KernelArguments = Mapping[str, Any]

# For each matmul operator, the index of the left operand among its arguments. The right operand follows it.
LEFT_OPERAND_INDEX = {
    **dict.fromkeys(("mm", "bmm", "_grouped_mm"), 0),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_"), 1),
}
# Prefixes of operators that move no data.
NO_TRAFFIC_OPERATORS = (
    "empty",
    "new_empty",
    "_local_scalar",
    "record_stream",
    "_unsafe_view",
    "_reinterpret",
    "set_",
    "_record",
    "is_pinned",
)


class WorkCounter(TorchDispatchMode):
    """Adds up the FLOPs or bytes of dispatched operators. `counting_work` reports Triton launches to it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._work: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # blocks stay compiled, and their calls to cuBLAS and cuDNN are still seen

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.higher_order.graphsafe_run_with_rng_state:  # attention, in a block that is recomputed
            result = op(*args, **kwargs)
            self._add_operator(args[0], args[1:], result)
            return result
        if op.namespace == "deepy" or _is_composite(op):
            # Enter the operator's own kernel with this mode back on, to count what it calls.
            backend = DispatchKey.CUDA if _device_tensors((args, kwargs)) else DispatchKey.CPU
            with self:
                return op.redispatch(DispatchKeySet(backend), *args, **kwargs)
        result = op(*args, **kwargs)
        self._add_operator(op, args, result)
        return result

    def estimate(self) -> Estimate:
        return Estimate({kind: dict(rows) for kind, rows in self._work.items()})

    def add_generated_kernel(self, inductor_meta: Mapping[str, Any]) -> None:
        name = inductor_meta["kernel_name"].replace("triton_", "").replace("fused_", "")
        self._work["pointwise"][name] += inductor_meta.get("kernel_num_gb", 0) * 1e9

    def add_handwritten_kernel(self, name: str, arguments: KernelArguments) -> None:
        kind, moved_bytes = HANDWRITTEN_KERNELS.get(name, ("pointwise", _device_bytes))
        self._work[kind][name] += moved_bytes(arguments)

    def _add_operator(self, op: OpOverload, args: Sequence[Any], result: Any) -> None:
        name = op.__name__.split(".")[0]
        if name in LEFT_OPERAND_INDEX:
            left = LEFT_OPERAND_INDEX[name]
            self._work["matmuls"][name] += _matmul_flops(args[left], args[left + 1])
        elif name.startswith("_scaled_mm"):
            self._work["fp8 matmuls"][name] += _matmul_flops(args[0], args[1])
        elif "scaled_dot_product" in name:
            # A causal matmul covers half of the [length, length] square, so it costs query.numel() * length FLOPs.
            if "backward" in name:
                query = args[1]
                num_matmuls = 4
            else:
                query = args[0]
                num_matmuls = 2
            self._work["attention"][name] += num_matmuls * query.numel() * query.shape[2]
        elif op.namespace == "aten" and not op.is_view and not name.startswith(NO_TRAFFIC_OPERATORS):
            self._work["other"][name] += _operator_bytes(name, args, result)


@contextmanager
def counting_work() -> Iterator[WorkCounter]:
    """Count the work of all operators and Triton kernels that run in this context."""
    counter = WorkCounter()
    run_by_inductor = CachingAutotuner.run
    run_directly = JITFunction.run

    def count_inductor_launch(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
        if kernel.custom_kernel:
            # Hand-written, and traced into a graph. Inductor does not know its bytes.
            arguments = _bind_arguments(kernel.fn, args, kernel.triton_meta["constants"])
            counter.add_handwritten_kernel(kernel.fn.__name__, arguments)
        else:
            counter.add_generated_kernel(kernel.inductor_meta)
        return run_by_inductor(kernel, *args, **kwargs)

    def count_direct_launch(kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
        counter.add_handwritten_kernel(kernel.__name__, _bind_arguments(kernel, args, kwargs))
        return run_directly(kernel, *args, **kwargs)

    with (
        mock.patch.object(CachingAutotuner, "run", count_inductor_launch),
        mock.patch.object(JITFunction, "run", count_direct_launch),
        counter,
    ):
        yield counter


def _is_composite(op: OpOverload) -> bool:
    """Return whether `op` is made of other operators, as `matmul` and `contiguous` are.

    Autograd normally decomposes these, but inside a custom operator they reach the dispatch mode whole.
    """
    if op.namespace != "aten" or op.has_kernel_for_dispatch_key(DispatchKey.CUDA):
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), DispatchKey.CompositeImplicitAutograd)


def _matmul_flops(left: Tensor, right: Tensor) -> int:
    return 2 * left.numel() * right.shape[-1]


def _operator_bytes(name: str, args: Sequence[Any], result: Any) -> int:
    """Return the bytes of device memory that an ATen operator reads and writes."""
    if name in ("gather", "embedding", "index_select"):
        return 2 * _device_bytes(result)
    if name == "index_put_":
        return 3 * _device_bytes(args[2])  # only the indexed rows
    if name in ("zero_", "fill_", "new_zeros", "zeros_like"):
        return _device_bytes(result)
    if name == "_fused_adamw_":
        return 7 * _device_bytes(args[0])  # reads weight, gradient and two moments, and writes all but the gradient
    if name == "copy_":
        args = args[1:]  # the destination is not read
    return _device_bytes(args) + _device_bytes(result)


def _device_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_cuda]


def _device_bytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in _device_tensors(tree))


def _bind_arguments(kernel: JITFunction, args: Sequence[Any], kwargs: KernelArguments) -> KernelArguments:
    """Return a launch's arguments by name, in the order of the kernel's parameters."""
    given = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
    return {parameter.name: given.get(parameter.name, parameter.default) for parameter in kernel.params}


def _logits_bytes(arguments: KernelArguments) -> int:
    """Return the size of the logits, which are a loss kernel's first argument."""
    return next(iter(arguments.values())).nbytes


def _row_bytes(arguments: KernelArguments) -> int:
    writes = int(arguments["WRITE_GRADIENT"])
    if arguments["BLOCK"] >= arguments["width"]:
        reads = 1  # the whole row fits in one block
    else:
        reads = int(arguments["COMPUTE_PARTITION"]) + writes
    return (reads + writes) * _logits_bytes(arguments)


def _resident_row_bytes(arguments: KernelArguments) -> int:
    return 2 * _logits_bytes(arguments)


def _rope_bytes(arguments: KernelArguments) -> int:
    # The last slot of each head is the value, which is not rotated.
    rotated = arguments["tokens"] * arguments["HEADS"] * (arguments["SLOTS"] - 1) * 2 * arguments["PAIRS"]
    return 2 * rotated * arguments["grouped"].element_size() + arguments["cos"].nbytes + arguments["sin"].nbytes


# The kind of each hand-written kernel, and a function for the bytes that it moves.
# Any other hand-written kernel is "pointwise", and moves each of its tensor arguments once.
HANDWRITTEN_KERNELS: dict[str, tuple[str, Callable[[KernelArguments], int]]] = {
    "row_kernel": ("loss", _row_bytes),
    "resident_row_kernel": ("loss", _resident_row_bytes),
    "rope_kernel": ("pointwise", _rope_bytes),
}
