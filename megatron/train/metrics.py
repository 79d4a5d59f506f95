"""The training metrics that are logged every `log_interval` steps.

`TrainingMeter` covers the loss, throughput, MFU, memory and data statistics, and `ExpertLoadMeter` the MoE routers. The
loop calls `add` after each step, which keeps its sums on the device, and `take` when it logs, which reads and resets
them. Logging therefore adds no host synchronisation to a step.
"""

import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from megatron.config.architecture import expert_layers
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import RunConfig
from megatron.cost.model import flops_per_token
from megatron.data.batch import StepData
from megatron.engine.engine import StepResult
from megatron.kernels.device import peak_flops
from megatron.kernels.matmul import matmul
from megatron.model.load_balancing import RouterStats
from megatron.objectives.base import LOSS, Sums
from megatron.parallel.mesh import HostGroup, Mesh
from megatron.tracking.alerts import IDLE_LOAD

# The counters of `StepData.counts`, and `computed`: the positions that went through the model.
_COUNTS = ("tokens", "padded", "masked", "cut", "documents", "computed")


class TrainingMeter:
    """Accumulates step results, token counts and timings between two log records."""

    _applied: int
    _grad_norm: torch.Tensor | float

    def __init__(
        self, mesh: Mesh, ranks: HostGroup, device: torch.device, flops_per_token: float, peak_flops: float | None
    ) -> None:
        self._mesh = mesh
        self._ranks = ranks
        self._device = device
        self._peak_tokens_per_second = None  # the throughput at an MFU of 100%
        if peak_flops:
            self._peak_tokens_per_second = peak_flops * mesh.world.size / flops_per_token
        self._reset()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Exclude the time spent in this context, such as validating and saving, from the throughput."""
        start = self._now()
        try:
            yield
        finally:
            self._started += self._now() - start

    def time_batches(self, loader: Iterator[StepData]) -> Iterator[StepData]:
        """Yield the loader's steps, and measure the wait for each."""
        while True:
            start = time.perf_counter()
            data = next(loader)
            self._data_wait += time.perf_counter() - start
            yield data

    def add(self, result: StepResult, counts: Mapping[str, float]) -> None:
        """Add one step. A step whose update was skipped counts towards the throughput, but not the loss."""
        self._counts.update(counts, computed=result.positions, steps=1)
        if result.applied:
            self._applied += 1
            self._steps_with_loss += result.count > 0  # as a tensor, since an `if` would wait for the device
            for name, part in result.parts.items():
                self._parts[name] = self._parts.get(name, 0) + part
            self._grad_norm = result.grad_norm

    def take(self) -> dict[str, float]:
        """Return the metrics since the last call, and reset. This is a collective."""
        # Ranks that share a replica see the same tokens, so these are summed over the data-parallel ranks only.
        counts = torch.tensor([self._counts[name] for name in _COUNTS], dtype=torch.float64, device=self._device)
        tokens, padded, masked, cut, documents, computed = self._mesh.data.all_reduce_(counts).tolist()
        # Each rank holds a part of the loss and of the objective's other metrics.
        sums: Counter[str] = Counter({LOSS: 0})
        for parts in self._ranks.gather({name: part.item() for name, part in self._parts.items()}):
            sums.update(parts)
        steps = self._steps_with_loss.item()
        seconds = self._now() - self._started
        worst = torch.tensor([self._data_wait / seconds, _peak_memory(self._device) / 2**30], device=self._device)
        data_wait, memory = self._mesh.world.all_reduce_max_(worst).tolist()

        values = {}
        if tokens:
            for name, total in sums.items():
                values[name] = total / steps if steps else math.nan
            values |= {
                "train/grad_norm": float(self._grad_norm),
                "train/tokens_per_second": computed / seconds,
                "train/step_seconds": seconds / self._counts["steps"],
                "train/peak_memory_gib": memory,
                "train/data_wait_share": data_wait,
                "data/padded_share": padded / tokens,
                "data/masked_share": masked / tokens,
                "data/cut_share": 0.0,
            }
            if cut:
                values["data/cut_share"] = cut / (tokens - padded + cut)
            if self._applied and not steps:
                # All labels were masked, so there is no loss. NaN is kept for steps whose gradient was not finite.
                values = {name: value for name, value in values.items() if name not in sums}
            if self._peak_tokens_per_second:
                values["train/mfu"] = computed / seconds / self._peak_tokens_per_second
            if documents:
                values["data/mean_document_length"] = (tokens - padded) / documents
        self._reset()
        return values

    def _reset(self) -> None:
        self._counts: Counter[str] = Counter()
        self._parts: Sums = {}
        self._steps_with_loss = torch.zeros((), dtype=torch.float64, device=self._device)
        self._grad_norm = math.inf
        self._applied = 0
        self._data_wait = 0.0
        self._started = time.perf_counter()

    def _now(self) -> float:
        """Return the time once the device has finished its queued work."""
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def build_meter(config: RunConfig, mesh: Mesh, ranks: HostGroup, device: torch.device) -> TrainingMeter:
    """Build the meter for a run, with the FLOPs per token and the device's peak FLOPs that MFU needs."""
    precision = "tf32" if config.compute.tf32 else config.compute.precision
    peak = peak_flops(device, precision, config.logging.peak_theoretical_tflops, matmul)
    if config.model.has_frozen_weights or not config.optimizer.objective.loss_per_token:
        peak = None  # no MFU, because a token here does not cost the FLOPs of one in pretraining
    return TrainingMeter(mesh, ranks, device, flops_per_token(config.model, config.data.seq_length or 0), peak)


class ExpertLoadMeter:
    """Accumulates the MoE routers' statistics. An expert's load is 1 when it gets an even share of the tokens."""

    def __init__(self, model: ModelConfig) -> None:
        self._layers = expert_layers(model)
        self._top_k = model.moe_top_k
        self._choices: Tensor | None = None  # [layers, experts]: the tokens routed to each expert
        self._losses: Tensor | float = 0.0  # [2]: the load-balancing loss and the router z-loss, summed over tokens
        self._loads: list[list[float]] = []

    def add(self, step: RouterStats) -> None:
        tokens = step.choices[0].sum() / self._top_k
        num_experts = step.choices.shape[1]
        load = step.choices * (num_experts / self._top_k) / tokens.clamp(min=1)  # [layers, experts]
        # Switch Transformer's auxiliary loss: load times router probability, summed over the experts.
        balance_loss = (load * step.probabilities).sum(1).mean()
        self._losses += torch.stack([balance_loss, step.z_loss.mean()])
        if self._choices is None:
            self._choices = step.choices
        else:
            self._choices = self._choices + step.choices

    def take(self) -> dict[str, float]:
        """Return the metrics since the last call, and reset."""
        choices = self._choices
        losses = self._losses
        self._choices = None
        self._losses = 0.0
        if choices is None or not choices.any():
            return {}
        tokens = choices[0].sum() / self._top_k
        balance_loss, z_loss = (losses / tokens).tolist()
        loads = (choices / choices.mean(1, keepdim=True)).cpu()  # [layers, experts]
        self._loads = loads.tolist()
        return {
            "experts/balance_loss": balance_loss,
            "experts/z_loss": z_loss,
            "experts/max_load": loads.max().item(),
            "experts/min_load": loads.min().item(),
            "experts/idle_share": (loads < IDLE_LOAD).double().mean(1).max().item(),
        }

    def per_expert_loads(self) -> dict[str, float]:
        """Return each expert's load at the last `take`. A large model has thousands, too many for every record."""
        values = {}
        for layer, loads in zip(self._layers, self._loads, strict=False):
            for expert, load in enumerate(loads):
                values[f"expert_load/{layer}/{expert}"] = load
        return values


def _peak_memory(device: torch.device) -> int:
    """Return this process's peak memory in bytes: allocated on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":  # macOS counts bytes, and Linux KiB
        return max_rss
    return max_rss * 1024
