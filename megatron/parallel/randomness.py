"""Dropout's random streams. They follow from the seed and the step, so a checkpoint needs no generator state."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.parallel.mesh import Mesh


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def seed_step(seed: int, step: int, mesh: Mesh) -> None:
    """Start the stream that tensor ranks share. It differs between replicas and between stages."""
    torch.manual_seed(derive_seed(seed, step, mesh.replicas.rank, mesh.pipe.rank))


@contextmanager
def keeping_torch_state() -> Iterator[None]:
    """Puts back what Deepy sets for the whole process: the generators, and whether products use TF32."""
    tf32 = torch.backends.cuda.matmul.allow_tf32
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = tf32


@dataclass(frozen=True)
class DropoutSeeds:
    """For one pass through one block. They are tensors on the host, so that compiled code takes them as inputs."""

    attention: Tensor
    mixed: Tensor
    fed: Tensor

    @classmethod
    def draw(cls, mesh: Mesh) -> "DropoutSeeds":
        """Tensor ranks drop alike where they hold the same values, and differently where they hold their own.

        The seeds come from the shared stream, so recomputation replays them.
        """
        shared = int(torch.randint(2**62, ()))
        tokens = mesh.tensor.rank if mesh.sequence_parallel else 0
        owners = (mesh.tensor.rank, tokens, tokens)
        return cls(*(torch.tensor([derive_seed(shared, use, owner)]) for use, owner in enumerate(owners)))
