"""The terms in which a mixer or feed-forward states what it costs one tensor rank."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron.config.compute import ComputeConfig
from megatron.config.layers import LayerSpec
from megatron.config.model import ModelConfig
from megatron.config.parallel import ParallelConfig

FP32 = 4  # bytes


def element_bytes(compute: ComputeConfig) -> int:
    return FP32 if compute.precision == "fp32" else 2


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch on one rank. Counts of weights depend only on the numbers of tensor and expert ranks."""

    model: ModelConfig
    compute: ComputeConfig = ComputeConfig()  # noqa: RUF009 (frozen)
    parallel: ParallelConfig = ParallelConfig()  # noqa: RUF009
    samples: int = 1
    seq_length: int = 1

    @property
    def tokens(self) -> float:
        return self.samples * self.seq_length / self.parallel.context_parallel_size

    @property
    def tensor(self) -> int:
        return self.parallel.model_parallel_size

    @property
    def whole(self) -> float:
        """The bytes of one [tokens, hidden] activation."""
        return self.tokens * self.model.hidden_size * element_bytes(self.compute)

    @property
    def residual(self) -> float:
        """The bytes of the residual stream, which sequence parallelism shards over the tensor ranks."""
        return self.whole / (self.tensor if self.parallel.sequence_parallel else 1)

    def split(self, width: float) -> float:
        """The bytes of this rank's shard of a [tokens, width] activation that the tensor ranks divide."""
        return self.tokens * width / self.tensor * element_bytes(self.compute)


@dataclass(frozen=True)
class Cost:
    parameters: int = 0
    """Of the largest shard."""
    flops: float = 0
    """For one token, forward and backward, on all ranks: 6 for each matmul weight, plus attention or recurrence."""
    stored: float = 0
    """Bytes of activations saved for the backward pass."""
    kept: float = 0
    """Those of them that selective recomputation keeps."""
    gradients: float = 0
    """The most bytes that the backward pass adds."""


CostOf = Callable[[LayerSpec, MicroBatch], Cost]


def norm_parameters(model: ModelConfig, width: int) -> int:
    return {"layernorm": 2 * width, "rmsnorm": width, "scalenorm": 1}.get(model.norm, 0)
