"""The module that DeepSpeed runs: one micro-batch through this rank's part of the model.

The two ways through a step's micro-batches: one after another, or in DeepSpeed's pipeline schedule.
"""

import contextlib
import io
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import Tensor, nn

from megatron.data.batch import Batch
from megatron.model import LanguageModel
from megatron.model.moe import Routing
from megatron.parallel.mesh import Mesh

Finish = Callable[[Tensor, Batch], Tensor]
"""Called on the last stage with a micro-batch's final hidden states. Gives the number to differentiate."""
Route = Callable[[Tensor], Mapping[int, Routing]]
"""Called in training with a micro-batch's loss weights, if the model has experts."""


class Stage(nn.Module):
    """Every stage reads the batches for itself and takes them in order, so only hidden states cross between stages."""

    def __init__(self, model: LanguageModel, gradient_divisor: int) -> None:
        """DeepSpeed divides gradients by `gradient_divisor`, so the loss is multiplied by it first."""
        super().__init__()
        self.model = model
        self.gradient_divisor = gradient_divisor
        self._queue: deque[Batch] = deque()

    def expect(
        self, batches: Sequence[Batch], finish: Finish, route: Route | None = None, model: LanguageModel | None = None
    ) -> None:
        """Queue the next micro-batches. Another `model`, cut into the same stages, runs in place of the trained one."""
        self._queue = deque(batches)
        self._finish = finish
        self._route = route
        self._hidden_states = (model or self.model).hidden_states

    def forward(self, incoming: Tensor | None = None) -> Tensor:
        batch = self._queue.popleft()
        pipe = self.model.mesh.pipe
        hidden = self._hidden_states(
            batch.tokens,
            batch.positions,
            batch.segment_ids,
            incoming=None if pipe.is_first else incoming,
            routing=self._route(batch.loss_weights) if self._route else None,
        )
        if pipe.is_last:
            return self._finish(hidden, batch) * self.gradient_divisor
        return hidden.contiguous()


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


class AccumulationSchedule:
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


class PipelineSchedule:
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
