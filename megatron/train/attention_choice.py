"""The attention kernels that a run can train with."""

import math

import torch

from megatron.config.root import RunConfig
from megatron.engine.engine import DTYPES
from megatron.kernels.attention import choose_backend, usable_backends


def attention_backends(config: RunConfig, device: torch.device) -> list[str]:
    """The kernel that this run asks for, then those to fall back on, down to `plain`."""
    model, window = config.model, config.model.sliding_window_width or math.inf
    masked = config.data.document_masking or model.pos_emb == "alibi" or window < (config.data.seq_length or 0)
    needs = device, DTYPES[config.compute.precision], model.head_width, masked, model.attention_dropout
    first = choose_backend(config.compute.attention_backend, *needs)
    return [first] if first == "plain" else [first, *(name for name in usable_backends(*needs) if name != first)]
