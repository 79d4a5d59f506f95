"""The two ways through a step's micro-batches: one after another, or in DeepSpeed's pipeline schedule."""

import contextlib
import io
from itertools import repeat
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn

from megatron.engine.objective import Objective
from megatron.engine.zero_internals import LeanGradients
from megatron.parallel.mesh import Mesh

OVERLAP_BUCKET = 25_000_000


class MeshAsMpu:
    """The Mesh in DeepSpeed's words. Context ranks hold the same weights, so to ZeRO they are data ranks."""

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
    """`gradient_divisor` is what DeepSpeed divides the summed gradients by, which the loss must make up for."""

    def __init__(self, objective: Objective, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> None:
        mesh = objective.model.mesh
        with _quiet():
            self.engine = deepspeed.initialize(
                model=objective, optimizer=optimizer, config=config, mpu=MeshAsMpu(mesh)
            )[0]
        self.lean = None
        if LeanGradients.applies(self.engine.optimizer) and config["communication_data_type"] == "fp32":
            bucket = min(OVERLAP_BUCKET, config["zero_optimization"]["reduce_bucket_size"])
            self.lean = LeanGradients(self.engine, mesh.replicas, mesh.tensor, bucket)
        self.gradient_divisor = config["gradient_accumulation_steps"] * (1 if self.lean else mesh.replicas.size)

    def train(self, micro_batches: int) -> None:
        self.engine.train()
        for number in range(1, micro_batches + 1):
            if self.lean:
                self.lean.last_pass = number == micro_batches
            # Not scale_wrt_gas=False: under bfloat16, DeepSpeed divides the gradient all the same.
            self.engine.backward(self.engine())
            if self.lean and self.lean.last_pass:
                self.lean.finish()
            self.engine.step()

    def evaluate(self, micro_batches: int) -> None:
        self.engine.eval()
        with torch.no_grad():
            for _ in range(micro_batches):
                self.engine()


class PipelineDriver:
    def __init__(self, objective: Objective, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> None:
        mesh = objective.model.mesh
        topology = PipeModelDataParallelTopology(mesh.pipe.size, mesh.tensor.size, mesh.replicas.size)
        # With gradients on, its broadcast of the tied weight would leave a node in the autograd graph.
        with _quiet(), torch.no_grad():
            module = PipelineModule(_layers(objective), topology=topology, partition_method="uniform")
        with _quiet():
            self.engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
        self.gradient_divisor = mesh.replicas.size * config["gradient_accumulation_steps"]
        # The schedule insists on loading inputs and labels, but Objective has its own.
        self._placeholders = repeat((torch.zeros(1), torch.zeros(1)))

    def train(self, micro_batches: int) -> None:
        self.engine.train_batch(self._placeholders)

    def evaluate(self, micro_batches: int) -> None:
        self.engine.eval_batch(self._placeholders, bcast_loss=False, num_micro_batches=micro_batches)


class _TiedWeight(nn.Module):
    """Passes its input on. It only shows DeepSpeed which weight two stages share."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.weight = objective.model.canonical_parameters()["embed.weight"]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs


def _layers(objective: Objective) -> list[Any]:
    """Two layers per stage, so that a uniform cut gives each rank its own: the tie, if it has one, and the model."""
    model, layers = objective.model, []
    for stage in range(model.mesh.pipe.size):
        tied = not model.config.no_weight_tying and stage in (0, model.mesh.pipe.size - 1)
        layers += [TiedLayerSpec("embed", _TiedWeight, objective) if tied else nn.Identity(), objective]
    return layers


def _quiet() -> contextlib.AbstractContextManager[Any]:
    """DeepSpeed prints layer tables and memory reports as it starts, whatever its log level."""
    return contextlib.redirect_stdout(io.StringIO())
