"""A model under training. The loop never needs to know how it is sharded."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.utils import set_z3_leaf_modules
from torch import Tensor

from megatron.checkpoint.format import Progress
from megatron.checkpoint.stored import StoredModel, read_shard
from megatron.config.architecture import expert_layers
from megatron.config.layout import BatchPlan
from megatron.config.schema.objectives import REFERENCE_MODEL
from megatron.config.schema.parallel import OFFLOAD_GROUP, ParallelConfig
from megatron.config.schema.training import OptimizerConfig
from megatron.data.batch import Batch
from megatron.engine import deepspeed_internals
from megatron.engine.muon import MuonAdamW
from megatron.engine.optimizers import build_optimizer
from megatron.engine.partition import Partition
from megatron.engine.schedules import AccumulationSchedule, MeshAsMpu, PipelineSchedule, Stage
from megatron.engine.sharding import deepspeed_config
from megatron.engine.state import ShardedState
from megatron.engine.zero import ZeroOptimizer
from megatron.kernels.device import DTYPES
from megatron.model.block import Block
from megatron.model.language_model import LanguageModel, TensorSource
from megatron.model.load_balancing import LoadBalancer, RouterStats
from megatron.model.mup import mup_scaling
from megatron.objectives.base import LOSS, ObjectiveContext, Sums, Terms, build_objective
from megatron.objectives.reference import Reference

Observer = Callable[[Batch, Terms, Tensor], None]
"""Called on the last stage's first tensor rank, with a micro-batch and what `Objective.evaluate` gives."""


@dataclass(frozen=True)
class StepResult:
    parts: Sums
    """Summed over all ranks, these are the step's means. They stay on the device until someone asks."""
    counted: Tensor
    """The step's counted tokens, or whatever its objective counts. Without any, it has no loss."""
    positions: int
    """Those that this rank's micro-batches put through the model."""
    grad_norm: Tensor | float
    """Before clipping."""
    applied: bool
    """False on all ranks if the gradient was not finite on any."""
    routed: RouterStats | None = None
    """Of a step that was applied, if the model has experts."""

    @property
    def loss_part(self) -> Tensor:
        return self.parts[LOSS]


class Engine:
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
        self.balancer: LoadBalancer | None = None
        if expert_layers(model.config):
            self.balancer = LoadBalancer(model, device, not optimizer.is_noiseless)

        specs = model.shard_specs()
        zero = parallel.zero_optimization
        trainable_size = sum(spec.local_size for spec in specs.values() if spec.trainable)
        config = deepspeed_config(model.compute, parallel, plan, optimizer.gradient_clipping, trainable_size)
        deepspeed_internals.adopt_process_group(device)
        self._materialize(weights, config)
        if model.compute.compile:
            model.compile_blocks()

        offloaded = zero.offload_optimizer.device == "cpu"
        # apex counts steps per group, which ZeRO-3's subgroups would multiply, and it has no CPU kernel.
        apex_fits = device.type == "cuda" and zero.stage < 3 and not offloaded
        # Offload under ZeRO-1 and 2 returns each group's new weights through a staging buffer on the host.
        staged = offloaded and zero.stage < 3
        self.optimizer = build_optimizer(model, optimizer, apex_fits, OFFLOAD_GROUP if staged else None)

        self._lean = zero.is_lean  # Deepy's ZeroOptimizer does the sharding, not DeepSpeed's ZeRO
        self._holds_whole_weights = zero.stage < 3
        # DeepSpeed averages gradients over micro-batches, and its own ZeRO over replicas too.
        self._averaged_replicas = 1 if self._lean else self.mesh.replicas.size
        frozen_models = {}
        if reference:
            frozen_models[REFERENCE_MODEL] = reference.build(model, device, DTYPES[model.compute.precision])
        self._stage = Stage(model, gradient_divisor=plan.accumulation * self._averaged_replicas)
        self.objective = build_objective(ObjectiveContext(optimizer, model, frozen_models, device, self._lean))

        driver = PipelineSchedule if self.mesh.pipe.size > 1 else AccumulationSchedule
        if self._lean:
            lean = ZeroOptimizer(model, self.optimizer, parallel, plan.accumulation, optimizer.gradient_clipping)
            with deepspeed_internals.leaving_weights_alone() if self.mesh.expert.size > 1 else nullcontext():
                self._driver = driver(self._stage, lean, config)
            partitions = lean.partitions
            deepspeed_internals.leave_gradients_alone(self._driver.engine)
        else:
            _hide_frozen_parameters(model)
            self._driver = driver(self._stage, self.optimizer, config)
            partitions = self._adapt_deepspeed_zero(staged)

        self._zero = self._driver.engine.optimizer
        deepspeed_internals.restore_loss_scaler(self._zero, None)
        self.state = ShardedState(self._zero, partitions, model, frozen_models.get(REFERENCE_MODEL))
        if isinstance(self.optimizer, MuonAdamW):
            factors = {name: mup_scaling(model.config, name, spec, muon=True).lr for name, spec in specs.items()}
            self.optimizer.attach(model.trainable_specs(), factors, self.state.partitions, self.mesh.stage, device)

    def train_step(self, batches: Sequence[Batch], learning_rate: float) -> StepResult:
        """One update from this rank's micro-batches. The loss is a mean over all ranks."""
        batches = [self.objective.for_training(batch) for batch in self._prepared(batches)]
        # Every micro-batch's sum is divided by the global count, so the mean does not depend on how a step is split.
        counted = self.mesh.data.all_reduce_(torch.stack([self.objective.count(batch) for batch in batches]).sum())
        inverse_count = counted.reciprocal().where(counted > 0, 0)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]
        loss_scale = deepspeed_internals.loss_scale(self._zero) if self._lean else 1.0  # DeepSpeed applies its own

        sums = self._train(batches, (inverse_count * loss_scale).float())

        applied = not deepspeed_internals.step_was_skipped(self._zero)
        grad_norm = math.inf
        routed = None
        if applied:
            self.optimizer_steps += 1
            grad_norm = self._driver.engine.get_global_grad_norm()
            if self.balancer:
                routed = self.balancer.finish_step()
        parts = {name: total * inverse_count for name, total in sums.items()}
        positions = sum(batch.tokens.numel() for batch in batches)
        return StepResult(parts, counted, positions, grad_norm, applied, routed)

    def eval_step(self, batches: Sequence[Batch], observer: Observer) -> None:
        def on_hidden(hidden: Tensor, batch: Batch) -> None:
            terms, weights = self.objective.evaluate(hidden, batch)
            if self.mesh.tensor.is_first:
                observer(batch, terms, weights)

        self._forward_only(self.model, self._prepared(batches), on_hidden)

    def dry_run_step(self, batches: Sequence[Batch]) -> None:
        """Go through a step and change nothing: its loss is made NaN, so ZeRO drops the update."""
        scaler = self.loss_scaler
        self._train(self._prepared(batches), torch.full((), math.nan, device=self.device))
        if not deepspeed_internals.step_was_skipped(self._zero):
            raise RuntimeError("DeepSpeed applied a gradient that is not finite")
        deepspeed_internals.restore_loss_scaler(self._zero, scaler)

    @property
    def loss_scaler(self) -> dict[str, float] | None:
        return deepspeed_internals.loss_scaler_state(self._zero)

    def continue_from(self, progress: Progress) -> None:
        self.optimizer_steps = progress.optimizer_steps
        self.state.set_optimizer_steps(progress.optimizer_steps)
        deepspeed_internals.restore_loss_scaler(self._zero, progress.loss_scaler)
        if self.balancer and progress.expert_choices:
            self.balancer.continue_from(progress.expert_choices)

    def hold_weights(self, stored: StoredModel) -> None:
        """Evaluate these weights from now on. Training needs those back that the run started this launch with."""
        specs = self.model.shard_specs()
        for name, parameter in self.model.canonical_parameters().items():
            deepspeed_internals.overwrite(parameter, read_shard(stored, name, specs[name]), self.mesh.replicas.rank)

    @contextmanager
    def watching_gradients(self, observer: Callable[[str, Tensor], None]) -> Iterator[None]:
        """Show each element of the clipped gradient once, on the rank that owns it, just before the update."""
        unseen = list(self.state.originals)

        def before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            updated = {flat for group in optimizer.param_groups for flat in group["params"]}
            for part in [part for part in unseen if part.flat in updated and part.flat.grad is not None]:
                assert part.flat.grad is not None
                observer(part.name, part.within(part.flat.grad))
                unseen.remove(part)

        with self.optimizer.register_step_pre_hook(before_update):
            yield

    def _prepared(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        return self.objective.prepare([batch.to(self.device) for batch in batches], self._forward_only)

    def _forward_only(
        self, model: LanguageModel, batches: Sequence[Batch], on_hidden: Callable[[Tensor, Batch], None]
    ) -> None:
        """Run `model` without gradients, and call `on_hidden` with each micro-batch on the last stage."""

        def finish(hidden: Tensor, batch: Batch) -> Tensor:
            on_hidden(hidden, batch)
            return hidden.new_zeros(())

        self._stage.expect(batches, finish, model=model)
        self._driver.evaluate(batches)

    def _train(self, batches: Sequence[Batch], scale: Tensor) -> Sums:
        """The forward and backward passes, and the update. `scale` multiplies each micro-batch's summed loss."""
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        sums = {LOSS: zero}

        def finish(hidden: Tensor, batch: Batch) -> Tensor:
            loss, metrics = self.objective(hidden, batch, scale)
            for name, value in metrics.items():
                sums[name] = sums.get(name, zero) + value
            return loss

        route = None
        if self.balancer:
            # The routers' auxiliary losses get none of the factors that are put on the last stage's result.
            aux_loss_scale = deepspeed_internals.loss_scale(self._zero) * self._averaged_replicas
            self.balancer.start_step([batch.loss_weights for batch in batches], aux_loss_scale)
            route = self.balancer.routing
        self._stage.expect(batches, finish, route)
        with self.model.casting_once() if self._holds_whole_weights else nullcontext():
            self._driver.train(batches)
        return sums

    def _materialize(self, weights: TensorSource, config: dict[str, Any]) -> None:
        """Give the model its weights. ZeRO-3 shards each as it is made, so that no rank holds them all."""
        dtype = DTYPES[self.model.compute.precision]
        sharder = None
        if config.get("zero_optimization", {}).get("stage") == 3:
            sharder = deepspeed_internals.shard_as_created(config, MeshAsMpu(self.mesh), dtype)
            # A block is gathered as a whole, which keeps ZeRO's hooks out of the compiled code.
            set_z3_leaf_modules(self.model, [Block])
            for block in self.model.blocks.values():
                if any(parameter.requires_grad for parameter in block.parameters()):
                    block.register_forward_pre_hook(_require_input_gradient)
        self.model.materialize(weights, self.device, dtype, sharder)
        specs = self.model.shard_specs()
        for name, parameter in self.model.canonical_parameters().items():
            # Unmarked, only tensor rank 0's slice would count in DeepSpeed's gradient norm.
            parameter.tensor_model_parallel = specs[name].dim is not None  # type: ignore[attr-defined]

    def _adapt_deepspeed_zero(self, staged: bool) -> list[Partition]:
        """Fit DeepSpeed's ZeRO to offload and tensor parallelism. Returns the partitions that this rank updates."""
        zero = self._driver.engine.optimizer
        specs = self.model.trainable_specs()
        parameters = {name: value for name, value in self.model.canonical_parameters().items() if name in specs}
        if staged:
            deepspeed_internals.share_staging_buffer(zero)
        if self.mesh.tensor.size > 1:
            deepspeed_internals.check_replicated_gradients(zero)
        for name, spec in specs.items():
            if spec.partial_gradient:
                parameters[name].register_hook(lambda gradient: self.mesh.tensor.all_reduce_(gradient.clone()))
        return deepspeed_internals.partitions_of(zero, parameters, specs, self.mesh.replicas.rank)


def _require_input_gradient(block: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """ZeRO-3 takes the gradient of a block's input for the end of its backward pass. Frozen layers give it none."""
    hidden, *rest = inputs
    if hidden.requires_grad or not torch.is_grad_enabled():
        return inputs
    return (hidden.detach().requires_grad_(), *rest)


def _hide_frozen_parameters(model: LanguageModel) -> None:
    """DeepSpeed's own ZeRO would cast and shard them. As plain attributes, they stay whole and as they are."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(module, name)
                vars(module)[name] = parameter
