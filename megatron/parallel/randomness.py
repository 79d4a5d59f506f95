"""Dropout's random streams. They follow from the seed and the step, so a checkpoint needs no generator state."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.parallel.mesh import Mesh


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit hash of `parts` that is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def seed_step(seed: int, step: int, mesh: Mesh) -> None:
    """Seed the stream that tensor ranks share. It differs between replicas and between stages."""
    torch.manual_seed(derive_seed(seed, step, mesh.replicas.rank, mesh.pipe.rank))


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """On exit, restore what Deepy sets for the whole process: the RNG states, and whether matmuls use TF32."""
    tf32 = torch.backends.cuda.matmul.allow_tf32
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = tf32


@dataclass(frozen=True)
class DropoutSeeds:
    """The seeds of one pass through one block. They are host tensors, so that compiled code takes them as inputs."""

    attention: Tensor
    """For the attention probabilities."""
    attn_out: Tensor
    """For the output of attention, or of another mixer."""
    mlp_out: Tensor
    """For the output of the feed-forward."""

    @classmethod
    def draw(cls, mesh: Mesh) -> "DropoutSeeds":
        """Draw seeds from the step's stream, so that activation recomputation replays them.

        Tensor ranks get the same mask for a replicated activation, and different masks for a sharded one.
        """
        shared = int(torch.randint(2**62, ()))
        head_shard = mesh.tensor.rank
        sequence_shard = mesh.tensor.rank if mesh.sequence_parallel else 0
        return cls(
            attention=torch.tensor([derive_seed(shared, 0, head_shard)]),
            attn_out=torch.tensor([derive_seed(shared, 1, sequence_shard)]),
            mlp_out=torch.tensor([derive_seed(shared, 2, sequence_shard)]),
        )
