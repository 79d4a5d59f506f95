"""Dropout and router jitter, drawn from a given seed, so that they are the same eager, compiled and recomputed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


def dropout(values: Tensor, probability: float, seed: Tensor) -> Tensor:
    """Inverted dropout, with the mask drawn from `seed`."""
    return values * _keep_mask(seed, values.shape, probability, values.device) / (1 - probability)


@contextmanager
def seeded(seed: Tensor, device: torch.device) -> Iterator[None]:
    """Seed the device's default generator, for kernels that draw from it, and restore its state afterwards."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        generator.manual_seed(int(seed))
        yield


@torch.library.custom_op("deepy::kept", mutates_args=())
def _keep_mask(seed: Tensor, shape: Sequence[int], probability: float, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(int(seed))
    return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - probability, generator=generator)


@_keep_mask.register_fake
def _(seed: Tensor, shape: Sequence[int], probability: float, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.bool, device=device)


def jitter(values: Tensor, spread: float, seed: Tensor) -> Tensor:
    """Multiplicative jitter: each of the fp32 values times a uniform draw from [1 - spread, 1 + spread]."""
    return values * _jitter_factors(seed, values.shape, spread, values.device)


@torch.library.custom_op("deepy::jitter_factors", mutates_args=())
def _jitter_factors(seed: Tensor, shape: Sequence[int], spread: float, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(int(seed))
    return torch.empty(shape, device=device).uniform_(1 - spread, 1 + spread, generator=generator)


_jitter_factors.register_fake(lambda seed, shape, spread, device: torch.empty(shape, device=device))
