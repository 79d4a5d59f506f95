"""Activation checkpointing: storing less for the backward pass, and recomputing it there.

Full recomputation stores only the inputs. Selective recomputation also stores the attention kernel's output. The
checkpoint is either inside each block (`recomputes_inside_blocks`) or around groups of blocks (`run_layers`).
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.kernels.offload import HostOffload

Layer = Callable[[Tensor], Tensor]
# torch warns of in-place operations under any compiled policy. A block's are on copies of its own, which is safe.
logging.getLogger("torch._higher_order_ops.wrap").addFilter(lambda record: "context_fn" not in str(record.msg))


def recomputes_inside_blocks(config: ModelConfig, compute: ComputeConfig) -> bool:
    """There a compiler sees the recomputation, and leaves out what no gradient needs, such as the last matmul."""
    if not compute.checkpoint_activations or compute.checkpoint_in_cpu:
        return False
    if compute.recompute_granularity == "selective":
        return True
    outside = compute.checkpoint_num_layers > 1 or compute.mlp_tile_tokens
    # The attention kernels draw their dropout from the device's generator, which only the outer form replays.
    return not (outside or config.attention_dropout)


def recomputed(function: Callable[..., Tensor], keep_attention: bool, *arguments: object) -> Tensor:
    """`function`'s result, for whose backward pass only the arguments are stored, and perhaps attention's result."""
    if keep_attention:
        return checkpoint(function, *arguments, use_reentrant=False, context_fn=_keeping_attention)
    if torch.compiler.is_compiling():
        # Without a policy, the compiler overlooks the operations inside an autograd.Function, and stores their results.
        return checkpoint(function, *arguments, use_reentrant=False, context_fn=_keeping_nothing)
    return checkpoint(function, *arguments, use_reentrant=False)


def run_layers(layers: Sequence[Layer], hidden: Tensor, config: ModelConfig, compute: ComputeConfig) -> Tensor:
    """Runs the blocks, and checkpoints them in groups unless each does so itself."""
    if not (compute.checkpoint_activations and torch.is_grad_enabled()) or recomputes_inside_blocks(config, compute):
        return _chain(layers, hidden)
    offload = HostOffload()
    selective = compute.recompute_granularity == "selective"
    group_size = 1 if selective else compute.checkpoint_num_layers
    for start in range(0, len(layers), group_size):
        with offload.hooks() if compute.checkpoint_in_cpu else nullcontext():
            hidden = recomputed(partial(_chain, layers[start : start + group_size]), selective, hidden)
    offload.finish()
    return hidden


def _chain(layers: Sequence[Layer], hidden: Tensor) -> Tensor:
    for layer in layers:
        hidden = layer(hidden)
    return hidden


def _attention_only(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    if hasattr(operator, "name"):
        name = operator.name()
        if "scaled_dot_product" in name or name in ("flex_attention", "deepy::tiled_attention"):
            return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


def _nothing(*args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.PREFER_RECOMPUTE


_keeping_attention = partial(create_selective_checkpoint_contexts, _attention_only)
_keeping_nothing = partial(create_selective_checkpoint_contexts, _nothing)
