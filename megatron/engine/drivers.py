"""The two ways through a step's micro-batches: one after another, or in DeepSpeed's pipeline schedule."""

import contextlib
import io
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

from megatron.data.batch import Batch
from megatron.engine.stage import Stage
from megatron.parallel.mesh import Mesh


class MeshAsMpu:
    """The Mesh as DeepSpeed's `mpu`. Context ranks hold the same weights, so to ZeRO they are data-parallel ranks."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    def get_model_parallel_group(self) -> dist.ProcessGroup | None:
        return self.mesh.tensor.group

    def get_model_parallel_rank(self) -> int:
        return self.mesh.tensor.rank

    def get_model_parallel_world_size(self) -> int:
        return self.mesh.tensor.size

    def get_data_parallel_group(self) -> dist.ProcessGroup | None:
        return self.mesh.replicas.group

    def get_data_parallel_rank(self) -> int:
        return self.mesh.replicas.rank

    def get_data_parallel_world_size(self) -> int:
        return self.mesh.replicas.size


class FlatDriver:
    """Plain gradient accumulation. The stage has the batches, and DeepSpeed updates only after the last of them."""

    def __init__(self, stage: Stage, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> None:
        mesh = stage.model.mesh
        with _quiet():
            self.engine = deepspeed.initialize(model=stage, optimizer=optimizer, config=config, mpu=MeshAsMpu(mesh))[0]

    def train(self, batches: Sequence[Batch]) -> None:
        self.engine.train()
        for _ in batches:
            self.engine.backward(self.engine())
            self.engine.step()

    def evaluate(self, batches: Sequence[Batch]) -> None:
        self.engine.eval()
        with torch.no_grad():
            for _ in batches:
                self.engine()


class PipelineDriver:
    """Pipeline parallelism, in DeepSpeed's 1F1B schedule."""

    def __init__(self, stage: Stage, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> None:
        mesh = stage.model.mesh
        topology = PipeModelDataParallelTopology(mesh.pipe.size, mesh.tensor.size, mesh.replicas.size)
        with _quiet():
            # One layer per stage, so that a uniform cut gives each rank its own.
            module = PipelineModule([stage] * mesh.pipe.size, topology=topology, partition_method="uniform")
            self.engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
        # The schedule insists on loading inputs and labels, but Stage has its own.
        self._placeholders = repeat((torch.zeros(1), torch.zeros(1)))
        self._shape: torch.Size | None = None

    def train(self, batches: Sequence[Batch]) -> None:
        self._expect(batches[0].tokens.shape)
        self.engine.train_batch(self._placeholders)

    def evaluate(self, batches: Sequence[Batch]) -> None:
        self._expect(batches[0].tokens.shape)
        self.engine.eval_batch(self._placeholders, bcast_loss=False, num_micro_batches=len(batches))

    def _expect(self, shape: torch.Size) -> None:
        """Stages exchange the shape of their activations only once, so a new shape needs a reset."""
        if self._shape not in (None, shape):
            self.engine.reset_activation_shape()
        self._shape = shape


def _quiet() -> contextlib.AbstractContextManager[Any]:
    """DeepSpeed prints layer tables and memory reports as it starts, whatever its log level."""
    return contextlib.redirect_stdout(io.StringIO())
