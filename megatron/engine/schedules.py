"""The order in which a step's micro-batches run: plain gradient accumulation, or a 1F1B pipeline.

`Stage` is the module that a schedule runs, once for each micro-batch. Both schedules are driven by a DeepSpeed engine,
which calls the optimizer after the last backward pass.
"""

import contextlib
import io
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any, Protocol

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

LossFunction = Callable[[Tensor, Batch], Tensor]
"""Called on the last stage with a micro-batch's final hidden states. Returns the scalar to differentiate."""
RoutingFunction = Callable[[Tensor], Mapping[int, Routing]]
"""Called in training with a micro-batch's loss weights, if the model has experts. Returns each MoE layer's routing."""


class Stage(nn.Module):
    """Runs one micro-batch through this rank's part of the model.

    Every stage loads the batches itself and takes them in order, so only hidden states cross between stages.
    """

    def __init__(self, model: LanguageModel, gradient_divisor: int) -> None:
        """DeepSpeed divides gradients by `gradient_divisor`, so the loss is multiplied by it first."""
        super().__init__()
        self.model = model
        self.gradient_divisor = gradient_divisor
        self._queue: deque[Batch] = deque()

    def enqueue(
        self,
        batches: Sequence[Batch],
        loss_fn: LossFunction,
        routing_fn: RoutingFunction | None = None,
        model: LanguageModel | None = None,
    ) -> None:
        """Set the next micro-batches. Another `model`, cut into the same stages, runs in place of the trained one."""
        self._queue = deque(batches)
        self._loss_fn = loss_fn
        self._routing_fn = routing_fn
        self._hidden_states = (model or self.model).hidden_states

    def forward(self, incoming: Tensor | None = None) -> Tensor:
        """Return the next micro-batch's loss on the last stage, and its hidden states on the others."""
        batch = self._queue.popleft()
        pipe = self.model.mesh.pipe
        hidden = self._hidden_states(
            batch.tokens,
            batch.positions,
            batch.segment_ids,
            incoming=None if pipe.is_first else incoming,
            routing=self._routing_fn(batch.loss_weights) if self._routing_fn else None,
        )
        if pipe.is_last:
            return self._loss_fn(hidden, batch) * self.gradient_divisor
        return hidden.contiguous()


class Schedule(Protocol):
    """Runs the micro-batches that have been enqueued in its `Stage`."""

    engine: Any
    """The DeepSpeed engine."""

    def train(self, batches: Sequence[Batch]) -> None:
        """Run the forward and backward passes, and then the update."""

    def evaluate(self, batches: Sequence[Batch]) -> None:
        """Run the forward passes in eval mode, without gradients."""


def build_schedule(stage: Stage, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> Schedule:
    """Start DeepSpeed with `config`, and return the schedule that suits the model's mesh."""
    # DeepSpeed prints layer tables and memory reports as it starts, whatever its log level.
    with contextlib.redirect_stdout(io.StringIO()):
        if stage.model.mesh.pipe.size > 1:
            return PipelineSchedule(stage, optimizer, config)
        return AccumulationSchedule(stage, optimizer, config)


class AccumulationSchedule:
    """Runs the micro-batches one after another. DeepSpeed's `step` updates the weights only after the last."""

    def __init__(self, stage: Stage, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> None:
        mpu = MeshAsMpu(stage.model.mesh)
        self.engine = deepspeed.initialize(model=stage, optimizer=optimizer, config=config, mpu=mpu)[0]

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
        # One layer per stage, so that a uniform cut gives each rank its own.
        module = PipelineModule([stage] * mesh.pipe.size, topology=topology, partition_method="uniform")
        self.engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
        # DeepSpeed insists on loading inputs and labels, but Stage has its own.
        self._placeholders = repeat((torch.zeros(1), torch.zeros(1)))
        self._shape: torch.Size | None = None

    def train(self, batches: Sequence[Batch]) -> None:
        self._set_shape(batches[0].tokens.shape)
        self.engine.train_batch(self._placeholders)

    def evaluate(self, batches: Sequence[Batch]) -> None:
        self._set_shape(batches[0].tokens.shape)
        self.engine.eval_batch(self._placeholders, bcast_loss=False, num_micro_batches=len(batches))

    def _set_shape(self, shape: torch.Size) -> None:
        # Stages exchange the shape of their activations only once, so a new shape needs a reset.
        if self._shape not in (None, shape):
            self.engine.reset_activation_shape()
        self._shape = shape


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
