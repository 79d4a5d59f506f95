"""Noise that follows from a seed alone, so that it is the same eager, compiled and recomputed."""

from collections.abc import Sequence

import torch
from torch import Tensor


def jitter(values: Tensor, spread: float, seed: Tensor) -> Tensor:
    """Multiplicative jitter: each of the fp32 values times a uniform draw from [1 - spread, 1 + spread]."""
    return values * _factors(seed, values.shape, spread, values.device)


@torch.library.custom_op("deepy::jitter_factors", mutates_args=())
def _factors(seed: Tensor, shape: Sequence[int], spread: float, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(int(seed))
    return torch.empty(shape, device=device).uniform_(1 - spread, 1 + spread, generator=generator)


_factors.register_fake(lambda seed, shape, spread, device: torch.empty(shape, device=device))
