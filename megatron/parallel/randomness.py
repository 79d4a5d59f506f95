"""Dropout's random streams. They follow from the seed and the step, so a checkpoint needs no generator state."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron.parallel.mesh import Axis, Mesh


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def seed_step(seed: int, step: int, mesh: Mesh) -> None:
    """Start the stream that tensor ranks share. It differs between replicas and between stages."""
    torch.manual_seed(derive_seed(seed, step, mesh.replicas.rank, mesh.pipe.rank))


@contextmanager
def own_stream(axis: Axis, device: torch.device) -> Iterator[None]:
    """A stream that differs along `axis`. It is seeded from the shared one, so recomputation replays it."""
    seed = derive_seed(int(torch.randint(2**62, ())), axis.rank)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed)
        yield
