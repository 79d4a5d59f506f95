"""The attention kernels that a run can train with."""

import torch

from megatron.config.layers import ATTENTION
from megatron.config.root import RunConfig
from megatron.engine.engine import DTYPES
from megatron.kernels.attention import choose_backend, usable_backends


def attention_backends(config: RunConfig, device: torch.device) -> list[str]:
    """The kernel that this run asks for, then those to fall back on, down to `plain`."""
    model = config.model
    length = config.data.seq_length or 0
    if not any(layer.mixer == ATTENTION for layer in model.layers):
        return ["plain"]
    has_sliding_window = any(layer.window and layer.window < length for layer in model.layers)
    masked = config.data.document_masking or model.alters_scores or has_sliding_window
    learned_bias = model.pos_emb == "rpe"  # T5's relative position bias
    needs = (device, DTYPES[config.compute.precision], model.qk_head_dim, masked, model.attention_dropout)
    first = choose_backend(config.compute.attention_backend, *needs, learned_bias=learned_bias)
    fallbacks = [name for name in usable_backends(*needs, learned_bias) if name != first]
    if first == "plain":
        return [first]
    return [first, *fallbacks]
