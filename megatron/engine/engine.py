"""A model under training, and the steps that the training loop takes with it.

`Engine` joins three parts, so that the loop never needs to know the parallel layout:

- the objective says what a micro-batch's loss is;
- the schedule runs the micro-batches, one after another or in a pipeline;
- the sharding reduces the gradients, updates the weights and holds the state for checkpoints.

A step's loss is a sum over all micro-batches and ranks, divided by the step's whole count of tokens or samples. So it
does not depend on how the step is split.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.format import Progress
from megatron.checkpoint.stored import StoredModel, read_shard
from megatron.config.architecture import expert_layers
from megatron.config.layout import BatchPlan
from megatron.config.schema.objectives import REFERENCE_MODEL
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.training import OptimizerConfig
from megatron.data.batch import Batch
from megatron.engine.schedules import Stage
from megatron.engine.sharding import build_sharding
from megatron.infer.stages import OnRanks, inference_compute_config
from megatron.kernels.device import DTYPES
from megatron.model.language_model import LanguageModel, TensorSource
from megatron.model.load_balancing import LoadBalancer, RouterStats
from megatron.objectives.base import LOSS, ObjectiveContext, Reference, Sums, Terms, build_objective
from megatron.parallel.mesh import Axis

Observer = Callable[[Batch, Terms, Tensor], None]
"""Called on the last stage's first tensor rank, with a micro-batch and what `Objective.evaluate` returns for it."""


@dataclass(frozen=True)
class StepResult:
    """What one training step measured on this rank. Tensors stay on the device, so that no step waits for them."""

    parts: Sums
    """This rank's part of each metric. Summed over all ranks, these are the step's means."""
    count: Tensor
    """The loss's denominator over all ranks, such as the unmasked tokens. If it is 0, the step has no loss."""
    positions: int
    """The number of positions that this rank's micro-batches put through the model."""
    grad_norm: Tensor | float
    """The global gradient norm, before clipping."""
    applied: bool
    """Whether the weights were updated. False on all ranks if the gradient was not finite on any."""
    router_stats: RouterStats | None = None
    """The MoE routers' statistics, if the model has experts and the step was applied."""

    @property
    def loss_part(self) -> Tensor:
        return self.parts[LOSS]


class Engine:
    """Trains and evaluates this rank's part of a model. All ranks make the same calls."""

    def __init__(
        self,
        model: LanguageModel,
        weights: TensorSource,
        optimizer: OptimizerConfig,
        parallel: ParallelConfig,
        plan: BatchPlan,
        device: torch.device,
        reference: Reference | None = None,
    ) -> None:
        """`model` has no storage yet. It is filled from `weights` before ZeRO takes its master copy."""
        self.model = model
        self.mesh = model.mesh
        self.device = device
        self.optimizer_steps = 0
        self._dtype = DTYPES[model.compute.precision]
        self.balancer: LoadBalancer | None = None
        if expert_layers(model.config):
            self.balancer = LoadBalancer(model, device, not optimizer.is_noiseless)

        sharding = build_sharding(model, parallel)
        sharding.materialize(weights, device, plan, optimizer.gradient_clipping)
        if model.compute.compile:
            model.compile_blocks()

        frozen_models = {}
        if reference:
            frozen_models[REFERENCE_MODEL] = reference.build(model, device, self._dtype)
        context = ObjectiveContext(optimizer, model, frozen_models, device, sharding.loss_is_final)
        self.objective = build_objective(context)

        # The schedule averages gradients over micro-batches, and the sharding may average them over replicas.
        self._stage = Stage(model, gradient_divisor=plan.accumulation * sharding.averaged_replicas)
        self._schedule = sharding.start(self._stage, optimizer, frozen_models.get(REFERENCE_MODEL))
        self._sharding = sharding
        self.optimizer = sharding.optimizer
        self.state = sharding.state

    def train_step(self, batches: Sequence[Batch], learning_rate: float) -> StepResult:
        """Make one update from this rank's micro-batches."""
        batches = [self.objective.for_training(batch) for batch in self._prepare(batches)]
        # The count is reduced first, so that each micro-batch's loss can be scaled before its backward pass.
        local_count = torch.stack([self.objective.count(batch) for batch in batches]).sum()
        count = self.mesh.data.all_reduce_(local_count)
        inverse_count = count.reciprocal().where(count > 0, 0)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]

        sums = self._run_step(batches, (inverse_count * self._sharding.loss_multiplier).float())

        applied = not self._sharding.step_was_skipped
        grad_norm: Tensor | float = math.inf
        router_stats = None
        if applied:
            self.optimizer_steps += 1
            grad_norm = self._sharding.grad_norm
            if self.balancer:
                router_stats = self.balancer.finish_step()
        parts = {name: total * inverse_count for name, total in sums.items()}
        positions = sum(batch.tokens.numel() for batch in batches)
        return StepResult(parts, count, positions, grad_norm, applied, router_stats)

    def eval_step(self, batches: Sequence[Batch], observer: Observer) -> None:
        """Evaluate the micro-batches without gradients, and pass each one's results to `observer`."""

        def on_hidden(hidden: Tensor, batch: Batch) -> None:
            terms, weights = self.objective.evaluate(hidden, batch)
            if self.mesh.tensor.is_first:
                observer(batch, terms, weights)

        self._forward_only(self.model, self._prepare(batches), on_hidden)

    def dry_run_step(self, batches: Sequence[Batch]) -> None:
        """Run a whole step and change nothing. Its loss is made NaN, so that ZeRO drops the update."""
        scaler = self.loss_scaler
        self._run_step(self._prepare(batches), torch.full((), math.nan, device=self.device))
        if not self._sharding.step_was_skipped:
            raise RuntimeError("DeepSpeed applied a gradient that is not finite")
        self._sharding.restore_loss_scaler(scaler)

    def inference_model(self, before_pass: Callable[[], None] = lambda: None) -> LanguageModel:
        """Return the whole model for generation and scoring, on the live weights and for inputs of any length.

        All ranks must make the same calls of it, and all get the results. `before_pass` runs before each forward pass.
        The weights must be whole on their ranks, so this does not work at ZeRO stage 3.
        """
        return OnRanks(self._inference_stage, self._dtype, before_pass)

    @property
    def loss_scaler(self) -> dict[str, float] | None:
        """The state of fp16's dynamic loss scaler, or None if there is none."""
        return self._sharding.loss_scaler_state()

    def restore_progress(self, progress: Progress) -> None:
        """Restore the step count, the loss scaler and the load balancer's history from a checkpoint."""
        self.optimizer_steps = progress.optimizer_steps
        self.state.set_optimizer_steps(progress.optimizer_steps)
        self._sharding.restore_loss_scaler(progress.loss_scaler)
        if self.balancer and progress.expert_choices:
            self.balancer.continue_from(progress.expert_choices)

    def load_eval_weights(self, stored: StoredModel) -> None:
        """Evaluate with these weights from now on. Before training, load again those that this launch started with."""
        specs = self.model.shard_specs()
        for name, parameter in self.model.canonical_parameters().items():
            self._sharding.overwrite_weight(parameter, read_shard(stored, name, specs[name]))

    @contextmanager
    def observe_gradients(self, observer: Callable[[str, Tensor], None]) -> Iterator[None]:
        """Call `observer` with a parameter's name and this rank's part of its clipped gradient, just before the update.

        Over all ranks, it sees each element once.
        """
        unseen = list(self.state.originals)

        def before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            # DeepSpeed's ZeRO steps the optimizer several times, with one group or subgroup each.
            updated = {flat for group in optimizer.param_groups for flat in group["params"]}
            for part in list(unseen):
                if part.flat in updated and part.flat.grad is not None:
                    observer(part.name, part.view_in(part.flat.grad))
                    unseen.remove(part)

        with self.optimizer.register_step_pre_hook(before_update):
            yield

    @cached_property
    def _inference_stage(self) -> LanguageModel:
        """This rank's stage on the same weights, without context and sequence parallelism, which fix the length."""
        mesh = replace(self.mesh, context=Axis(), sequence_parallel=False)
        stage = LanguageModel(self.model.config, inference_compute_config(self.model.compute), mesh)
        shared = self.model.canonical_parameters()
        return stage.materialize(lambda name, _: shared[name], self.device, shared=shared).eval()

    def _prepare(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Move the micro-batches to the device, and let the objective run passes of its own, such as a reference's."""
        return self.objective.prepare([batch.to(self.device) for batch in batches], self._forward_only)

    def _forward_only(
        self, model: LanguageModel, batches: Sequence[Batch], on_hidden: Callable[[Tensor, Batch], None]
    ) -> None:
        """Run `model` without gradients, and call `on_hidden` with each micro-batch on the last stage."""

        def loss_fn(hidden: Tensor, batch: Batch) -> Tensor:
            on_hidden(hidden, batch)
            return hidden.new_zeros(())

        self._stage.enqueue(batches, loss_fn, model=model)
        self._schedule.evaluate(batches)

    def _run_step(self, batches: Sequence[Batch], scale: Tensor) -> Sums:
        """Run the forward and backward passes and the update, and return this rank's unscaled sums of the metrics.

        `scale` multiplies each micro-batch's summed loss.
        """
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        sums = {LOSS: zero}

        def loss_fn(hidden: Tensor, batch: Batch) -> Tensor:
            loss, metrics = self.objective(hidden, batch, scale)
            for name, value in metrics.items():
                sums[name] = sums.get(name, zero) + value
            return loss

        routing_fn = None
        if self.balancer:
            # The routers' auxiliary losses get none of the factors that are put on the last stage's result.
            aux_loss_scale = self._sharding.loss_scale * self._sharding.averaged_replicas
            self.balancer.start_step([batch.loss_weights for batch in batches], aux_loss_scale)
            routing_fn = self.balancer.routing
        self._stage.enqueue(batches, loss_fn, routing_fn)
        with self._sharding.cache_weight_casts():
            self._schedule.train(batches)
        return sums
