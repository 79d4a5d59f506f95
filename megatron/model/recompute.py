"""Activation checkpointing and offloading: keeping less on the device for the backward pass.

Full recomputation stores only the inputs. Selective recomputation also stores the attention kernel's output. The
checkpoint is either inside each block (`recomputes_inside_blocks`) or around groups of blocks (`run_layers`). In the
second case, `HostOffload` can move what is stored to host memory.

A tiled MLP (`run_in_tiles`) goes further, and works on a tile of tokens at a time in both passes. Its wide activations
then never exist for all tokens.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig

Layer = Callable[[Tensor], Tensor]
# torch warns of in-place operations under any compiled policy. A block's are on copies of its own, which is safe.
logging.getLogger("torch._higher_order_ops.wrap").addFilter(lambda record: "context_fn" not in str(record.msg))


def run_layers(layers: Sequence[Layer], hidden: Tensor, config: ModelConfig, compute: ComputeConfig) -> Tensor:
    """Run the blocks, and checkpoint them in groups unless each does so itself."""
    if not (compute.checkpoint_activations and torch.is_grad_enabled()) or recomputes_inside_blocks(config, compute):
        return _chain(layers, hidden)
    offload = HostOffload()
    selective = compute.recompute_granularity == "selective"
    group_size = 1 if selective else compute.checkpoint_num_layers
    for start in range(0, len(layers), group_size):
        with offload.hooks() if compute.checkpoint_in_cpu else nullcontext():
            hidden = run_checkpointed(partial(_chain, layers[start : start + group_size]), selective, hidden)
    offload.finish()
    return hidden


def recomputes_inside_blocks(config: ModelConfig, compute: ComputeConfig) -> bool:
    """Return whether each block checkpoints itself, as opposed to `run_layers` doing it from outside.

    Inside, a compiler sees the recomputation, and leaves out what no gradient needs, such as the last matmul.
    """
    if not compute.checkpoint_activations or compute.checkpoint_in_cpu:
        return False
    if compute.recompute_granularity == "selective":
        return True
    outside = compute.checkpoint_num_layers > 1 or compute.mlp_tile_tokens
    # The attention kernels draw their dropout from the device's generator, which only the outer form replays.
    return not (outside or config.attention_dropout)


def run_checkpointed(function: Callable[..., Tensor], keep_attention: bool, *arguments: object) -> Tensor:
    """Call `function`, and store only its arguments for the backward pass, and attention's output if asked to."""
    if keep_attention:
        return checkpoint(function, *arguments, use_reentrant=False, context_fn=_selective_contexts)
    if torch.compiler.is_compiling():
        # Without a policy, the compiler overlooks the operations inside an autograd.Function, and stores their results.
        return checkpoint(function, *arguments, use_reentrant=False, context_fn=_full_contexts)
    return checkpoint(function, *arguments, use_reentrant=False)


def checkpoint_elementwise(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Checkpoint elementwise work that is cheaper to recompute than to store. A compiler finds that out by itself."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def run_in_tiles(function: Layer, parameters: Sequence[Tensor], inputs: Tensor, tile_tokens: int) -> Tensor:
    """Apply a per-token `function` to `tile_tokens` tokens at a time, and store only `inputs` for the backward pass.

    `function` must keep the width of its input, and `parameters` are those that it uses.
    """
    rows = inputs.flatten(0, 1)  # [batch, seq, hidden] -> [tokens, hidden]
    # The input is saved first and the result filled in afterwards. Recomputing a block stops at the last thing
    # that was saved, and so before this loop.
    outputs = _Tiled.apply(function, tile_tokens, rows, *parameters)
    # These hooks discard whatever the function saves for a backward pass.
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: torch.empty(0)):
        for tile, result in zip(rows.split(tile_tokens), outputs.detach().split(tile_tokens), strict=True):
            result.copy_(function(_leaf(tile)).detach())
    return outputs.unflatten(0, inputs.shape[:2])


class _Tiled(torch.autograd.Function):
    """Recomputes each tile in the backward pass, and differentiates it at once. `run_in_tiles` fills the output."""

    @staticmethod
    def forward(ctx: Any, function: Layer, tile_tokens: int, rows: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.function = function
        ctx.tile_tokens = tile_tokens
        ctx.parameters = parameters
        return torch.empty_like(rows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        grad_rows = torch.empty_like(rows)
        totals: list[Tensor | None] = [None] * len(ctx.parameters)
        size = ctx.tile_tokens
        tiles = zip(rows.split(size), grads[0].split(size), grad_rows.split(size), strict=True)
        for tile, grad_output, grad_input in tiles:
            with torch.enable_grad():
                leaf = _leaf(tile)
                grad_tile, *grad_parameters = torch.autograd.grad(
                    ctx.function(leaf), [leaf, *ctx.parameters], grad_output, allow_unused=True
                )
            grad_input.copy_(grad_tile)
            for index, grad in enumerate(grad_parameters):
                total = totals[index]
                totals[index] = grad if total is None else total.add_(grad)
        return None, None, grad_rows, *totals


def _leaf(tile: Tensor) -> Tensor:
    """Detach a tile. Both passes give the function such an input, so that one compiled graph serves them."""
    return tile.detach().requires_grad_(torch.is_grad_enabled())


def _chain(layers: Sequence[Layer], hidden: Tensor) -> Tensor:
    for layer in layers:
        hidden = layer(hidden)
    return hidden


def _save_attention(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    if hasattr(operator, "name"):
        name = operator.name()
        if "scaled_dot_product" in name or name in ("flex_attention", "deepy::tiled_attention"):
            return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


def _save_nothing(*args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.PREFER_RECOMPUTE


_selective_contexts = partial(create_selective_checkpoint_contexts, _save_attention)
_full_contexts = partial(create_selective_checkpoint_contexts, _save_nothing)


@dataclass
class _Offloaded:
    host: Tensor
    device: torch.device
    previous: "_Offloaded | None"
    """The tensor saved before this one, which the backward pass will want next."""
    fetched: Tensor | None = None
    """The copy back on the device, once it has been started."""
    fetch_done: torch.cuda.Event | None = None
    """The end of that copy."""


class HostOffload:
    """Keeps the tensors that one forward pass saves in pinned host memory.

    Copies run on a side stream, so that they overlap with the computation. The backward pass needs the tensors in
    reverse order, so unpacking one prefetches the next.
    """

    def __init__(self) -> None:
        self._last: _Offloaded | None = None
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def finish(self) -> None:
        """Make the compute stream wait for the copy in flight, and then release that tensor's device memory."""
        if self._in_flight is not None:
            torch.cuda.current_stream().wait_event(self._in_flight[1])
            self._in_flight = None

    def _pack(self, tensor: Tensor) -> _Offloaded | Tensor:
        if tensor.numel() == 0:
            return tensor
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        if tensor.is_cuda:
            self.finish()
            stream = _copy_stream(tensor.device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                host.copy_(tensor.detach(), non_blocking=True)
            self._in_flight = tensor, stream.record_event()
        else:
            host.copy_(tensor.detach())
        self._last = _Offloaded(host, tensor.device, self._last)
        return self._last


def _unpack(offloaded: _Offloaded | Tensor) -> Tensor:
    if isinstance(offloaded, Tensor):
        return offloaded
    tensor = _fetch(offloaded)
    if offloaded.fetch_done is not None:
        torch.cuda.current_stream().wait_event(offloaded.fetch_done)
    if offloaded.previous is not None:
        _fetch(offloaded.previous)
    offloaded.fetched = None
    return tensor


def _fetch(offloaded: _Offloaded) -> Tensor:
    """Start the copy back to the device, unless it has been started."""
    if offloaded.fetched is None:
        offloaded.fetched = torch.empty_like(offloaded.host, device=offloaded.device)
        if offloaded.device.type == "cuda":
            stream = _copy_stream(offloaded.device)
            # The new tensor's memory may still be in use by kernels that are queued.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                offloaded.fetched.copy_(offloaded.host, non_blocking=True)
            offloaded.fetch_done = stream.record_event()
        else:
            offloaded.fetched.copy_(offloaded.host)
    return offloaded.fetched


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
