"""How weights, gradients and optimizer state are sharded over the data-parallel ranks.

`Sharding` is all that the engine knows of ZeRO. It materialises the weights, reduces the gradients, scales the loss,
updates the weights, and gives the state that a checkpoint stores. `build_sharding` chooses the implementation:

- `NativeSharding` runs stages 1 and 2 on the device, with Deepy's own `ZeroOptimizer`.
- `DeepSpeedSharding` runs stage 3 and CPU offload, with DeepSpeed's optimizers.

Under both, a DeepSpeed engine runs the micro-batches and calls the optimizer after the last. See `schedules.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from deepspeed.utils import set_z3_leaf_modules
from torch import Tensor, nn

from megatron.config.layout import BatchPlan
from megatron.config.schema.parallel import DEEPSPEED_BUCKET, OFFLOAD_GROUP, ParallelConfig, ZeroConfig
from megatron.config.schema.training import OptimizerConfig
from megatron.engine import deepspeed_internals
from megatron.engine.muon import MuonAdamW
from megatron.engine.optimizers import build_optimizer
from megatron.engine.schedules import MeshAsMpu, Schedule, Stage, build_schedule
from megatron.engine.state import FlatBuffer, Partition, ShardedState
from megatron.engine.zero import ZeroOptimizer
from megatron.kernels.device import DTYPES
from megatron.model.block import Block
from megatron.model.init import mup_scaling
from megatron.model.language_model import LanguageModel, TensorSource
from megatron.parallel.layers import ShardSpec


def build_sharding(model: LanguageModel, parallel: ParallelConfig) -> "Sharding":
    """Choose the implementation that `parallel` asks for. This allocates nothing, and needs no process group."""
    if parallel.zero_optimization.is_native:
        return NativeSharding(model, parallel)
    return DeepSpeedSharding(model, parallel)


class Sharding(ABC):
    """The data-parallel side of training one model. Call `materialize` and then `start`, on every rank."""

    loss_is_final: bool
    """Whether the objective's result is differentiated as it is, with no further factor."""
    optimizer: torch.optim.Optimizer
    """The optimizer that ZeRO wraps. Its parameters are this rank's flat fp32 master weights. Set by `start`."""
    state: ShardedState
    """This rank's part of a checkpoint. Set by `start`."""

    def __init__(self, model: LanguageModel, parallel: ParallelConfig) -> None:
        self._model = model
        self._mesh = model.mesh
        self._parallel = parallel
        self._zero = parallel.zero_optimization

    # Setting up.

    def materialize(self, weights: TensorSource, device: torch.device, plan: BatchPlan, max_grad_norm: float) -> None:
        """Fill the model, which has no storage yet, from `weights`."""
        self._device = device
        self._plan = plan
        self._max_grad_norm = max_grad_norm
        self._deepspeed_config = self._build_deepspeed_config()
        deepspeed_internals.adopt_process_group(device)

        dtype = DTYPES[self._model.compute.precision]
        self._model.materialize(weights, device, dtype, self._prepare_weight_sharding(dtype))
        specs = self._model.shard_specs()
        for name, parameter in self._model.canonical_parameters().items():
            # Unmarked, only tensor rank 0's slice would count in DeepSpeed's gradient norm.
            parameter.tensor_model_parallel = specs[name].dim is not None  # type: ignore[attr-defined]

    def start(self, stage: Stage, config: OptimizerConfig, reference: LanguageModel | None) -> Schedule:
        """Build the optimizer, shard its state, and return the schedule that runs `stage` and the update.

        The weights of a `reference` model become part of `state`.
        """
        self.optimizer = self._build_optimizer(config)
        schedule = self._wrap(stage)
        self._deepspeed_engine = schedule.engine
        self._zero_optimizer = schedule.engine.optimizer
        partitions = self._find_partitions()
        self.restore_loss_scaler(None)  # with no state, this only stops the scaler from raising at its minimum
        self.state = ShardedState(self.optimizer, self._find_flat_buffers(), partitions, self._model, reference)

        if isinstance(self.optimizer, MuonAdamW):
            lr_factors = {}
            for name, spec in self._model.shard_specs().items():
                lr_factors[name] = mup_scaling(self._model.config, name, spec, muon=True).lr
            self.optimizer.attach(self._model.trainable_specs(), lr_factors, partitions, self._mesh.stage, self._device)
        return schedule

    # The forward and backward passes. These work before `materialize`, because the fast-path check calls them too.

    @abstractmethod
    def fuses_gradient_accumulation(self, spec: ShardSpec) -> bool:
        """Return whether a matmul may add this parameter's gradient straight to an fp32 buffer."""

    def cache_weight_casts(self) -> AbstractContextManager[None]:
        """Return a context in which a step's micro-batches share one FP8 cast of the weights, if they can."""
        return self._model.casting_once()

    @property
    @abstractmethod
    def averaged_replicas(self) -> int:
        """The number by which the reduction divides the gradients. It is 1 if they are summed."""

    # Loss scaling.

    @property
    def loss_scale(self) -> float:
        """The factor on this step's gradients, which the update removes. It is 1 except in fp16."""
        return deepspeed_internals.loss_scale(self._zero_optimizer)

    @property
    @abstractmethod
    def loss_multiplier(self) -> float:
        """The part of `loss_scale` that the caller must put on the loss itself."""

    def loss_scaler_state(self) -> dict[str, float] | None:
        """Return what a checkpoint stores of the loss scaler, or None unless scaling is dynamic."""
        return deepspeed_internals.loss_scaler_state(self._zero_optimizer)

    def restore_loss_scaler(self, state: Mapping[str, float] | None) -> None:
        deepspeed_internals.restore_loss_scaler(self._zero_optimizer, state)

    # The update.

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last update was dropped, because the gradient was not finite on some rank."""
        return deepspeed_internals.step_was_skipped(self._zero_optimizer)

    @property
    def grad_norm(self) -> Tensor | float:
        """The global gradient norm of the last update, before clipping."""
        return self._deepspeed_engine.get_global_grad_norm()

    @abstractmethod
    def overwrite_weight(self, parameter: nn.Parameter, values: Tensor) -> None:
        """Set a parameter as the forward pass sees it, from this rank's whole slice of `values`."""

    # What an implementation adds to `materialize` and `start`.

    def _build_deepspeed_config(self) -> dict[str, Any]:
        """Return the config for the schedule. DeepSpeed ignores misspelt top-level keys, so Deepy writes them."""
        return {
            **(self._parallel.deepspeed_extra_args or {}),
            "train_micro_batch_size_per_gpu": self._plan.micro_batch,
            "gradient_accumulation_steps": self._plan.accumulation,
            # The throughput timer would wait for the device around every micro-step.
            "timers": {"throughput": {"enabled": False}},
            # Stages send exactly what they computed, which under sequence parallelism is a shard already.
            "pipeline": {"pipe_partitioned": False, "grad_partitioned": False, "use_reentrant": False},
            "gradient_clipping": 0.0,
        }

    def _prepare_weight_sharding(self, dtype: torch.dtype) -> Callable[[nn.Parameter], None] | None:
        """Return the function that shards each parameter as it is made, or None if parameters stay whole."""
        return None

    @abstractmethod
    def _build_optimizer(self, config: OptimizerConfig) -> torch.optim.Optimizer: ...

    @abstractmethod
    def _wrap(self, stage: Stage) -> Schedule:
        """Wrap `optimizer` in ZeRO, and build a schedule that calls it."""

    @abstractmethod
    def _find_partitions(self) -> list[Partition]:
        """Return the parts of the master weights that this rank updates."""

    @abstractmethod
    def _find_flat_buffers(self) -> list[FlatBuffer]:
        """Return the buffers in which those partitions lie."""


class NativeSharding(Sharding):
    """ZeRO-1 and 2 on the device. DeepSpeed only runs the schedule, and is told of neither ZeRO nor the precision."""

    loss_is_final = True

    def fuses_gradient_accumulation(self, spec: ShardSpec) -> bool:
        return self._zero.keeps_whole_gradients(spec.replicas(self._mesh).size)

    @property
    def averaged_replicas(self) -> int:
        return 1

    @property
    def loss_multiplier(self) -> float:
        return self.loss_scale

    def overwrite_weight(self, parameter: nn.Parameter, values: Tensor) -> None:
        parameter.detach().copy_(values)

    def _build_optimizer(self, config: OptimizerConfig) -> torch.optim.Optimizer:
        return build_optimizer(self._model, config, allow_apex=self._device.type == "cuda")  # apex has no CPU kernel

    def _wrap(self, stage: Stage) -> Schedule:
        zero = ZeroOptimizer(self._model, self.optimizer, self._parallel, self._plan.accumulation, self._max_grad_norm)
        has_sharded_experts = self._mesh.expert.size > 1
        with deepspeed_internals.skip_weight_broadcast() if has_sharded_experts else nullcontext():
            schedule = build_schedule(stage, zero, self._deepspeed_config)
        deepspeed_internals.disable_gradient_reduction(schedule.engine)
        return schedule

    def _find_partitions(self) -> list[Partition]:
        return self._zero_optimizer.partitions

    def _find_flat_buffers(self) -> list[FlatBuffer]:
        return FlatBuffer.all_of(self.optimizer)


class DeepSpeedSharding(Sharding):
    """DeepSpeed's own ZeRO, for stage 3 and for an optimizer that is offloaded to the CPU."""

    loss_is_final = False

    def fuses_gradient_accumulation(self, spec: ShardSpec) -> bool:
        return False

    def cache_weight_casts(self) -> AbstractContextManager[None]:
        if self._zero.stage == 3:  # a weight is whole only while its block runs
            return nullcontext()
        return super().cache_weight_casts()

    @property
    def averaged_replicas(self) -> int:
        return self._mesh.replicas.size

    @property
    def loss_multiplier(self) -> float:
        return 1.0  # DeepSpeed scales the loss itself

    def overwrite_weight(self, parameter: nn.Parameter, values: Tensor) -> None:
        deepspeed_internals.overwrite_weight(parameter, values, self._mesh.replicas.rank)

    @property
    def _uses_staging_buffer(self) -> bool:
        """Whether each group's new weights return through a buffer on the host, as under offload at stages 1 and 2."""
        return self._zero.offload_optimizer.device == "cpu" and self._zero.stage < 3

    def _build_deepspeed_config(self) -> dict[str, Any]:
        compute = self._model.compute
        config = super()._build_deepspeed_config()
        if compute.precision == "bfloat16":
            config["bf16"] = {"enabled": True, "immediate_grad_update": True}
        elif compute.precision == "fp16":
            config["fp16"] = {**compute.fp16.model_dump(), "enabled": True}
        if compute.precision != "fp32":
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        num_parameters = sum(spec.local_size for spec in self._model.trainable_specs().values())
        return config | {
            "gradient_clipping": self._max_grad_norm,
            "zero_optimization": _deepspeed_zero_config(self._zero, num_parameters),
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "communication_data_type": self._parallel.communication_data_type or "fp32",
        }

    def _prepare_weight_sharding(self, dtype: torch.dtype) -> Callable[[nn.Parameter], None] | None:
        if self._zero.stage < 3:
            return None
        # Each parameter is sharded as it is made, so that no rank ever holds them all.
        sharder = deepspeed_internals.build_weight_sharder(self._deepspeed_config, MeshAsMpu(self._mesh), dtype)
        # A block is gathered as a whole, which keeps ZeRO's hooks out of the compiled code.
        set_z3_leaf_modules(self._model, [Block])
        for block in self._model.blocks.values():
            if any(parameter.requires_grad for parameter in block.parameters()):
                block.register_forward_pre_hook(_require_input_gradient)
        return sharder

    def _build_optimizer(self, config: OptimizerConfig) -> torch.optim.Optimizer:
        max_group_size = OFFLOAD_GROUP if self._uses_staging_buffer else None
        # apex counts steps per group, which ZeRO-3's subgroups would multiply, and it has no CPU kernel for offload.
        return build_optimizer(self._model, config, allow_apex=False, max_group_size=max_group_size)

    def _wrap(self, stage: Stage) -> Schedule:
        _hide_frozen_parameters(self._model)
        schedule = build_schedule(stage, self.optimizer, self._deepspeed_config)
        if self._uses_staging_buffer:
            deepspeed_internals.share_staging_buffer(schedule.engine.optimizer)
        if self._mesh.tensor.size > 1:
            deepspeed_internals.check_replicated_gradients(schedule.engine.optimizer)
        parameters = self._model.canonical_parameters()
        for name, spec in self._model.trainable_specs().items():
            if spec.partial_gradient:
                parameters[name].register_hook(self._sum_over_tensor_ranks)
        return schedule

    def _sum_over_tensor_ranks(self, gradient: Tensor) -> Tensor:
        return self._mesh.tensor.all_reduce_(gradient.clone())

    def _find_partitions(self) -> list[Partition]:
        specs = self._model.trainable_specs()
        parameters = {name: value for name, value in self._model.canonical_parameters().items() if name in specs}
        return deepspeed_internals.find_partitions(self._zero_optimizer, parameters, specs, self._mesh.replicas.rank)

    def _find_flat_buffers(self) -> list[FlatBuffer]:
        if self._zero.stage == 3:
            return deepspeed_internals.find_stage3_flat_buffers(self._zero_optimizer)
        return FlatBuffer.all_of(self.optimizer)


def _deepspeed_zero_config(zero: ZeroConfig, num_parameters: int) -> dict[str, Any]:
    """Return DeepSpeed's `zero_optimization` block for a rank that trains `num_parameters` weights."""
    config = zero.model_dump(exclude_none=True, exclude={"offload_optimizer", "offload_param"})
    config["stage"] = zero.effective_stage
    if zero.offload_optimizer.device != "none":
        config["offload_optimizer"] = zero.offload_optimizer.model_dump()
    if zero.offload_param.device != "none":
        config["offload_param"] = zero.offload_param.model_dump()
    # Buckets are allocated whole, so one larger than the model is wasted memory.
    for name in ("reduce_bucket_size", "allgather_bucket_size"):
        size = min(config.get(name, DEEPSPEED_BUCKET), num_parameters)
        config[name] = size + size % 2  # rounded up to an even number
    if zero.effective_stage == 2:
        config.setdefault("overlap_comm", True)
    if zero.effective_stage == 3:
        # It would replace F.linear for the whole process, with code that the compiler cannot trace.
        config["memory_efficient_linear"] = False
    return config


def _require_input_gradient(block: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Make a block's input require a gradient, which it does not if all earlier layers are frozen.

    ZeRO-3 takes the arrival of that gradient as the end of the block's backward pass.
    """
    hidden, *rest = inputs
    if hidden.requires_grad or not torch.is_grad_enabled():
        return inputs
    return (hidden.detach().requires_grad_(), *rest)


def _hide_frozen_parameters(model: LanguageModel) -> None:
    """Turn frozen parameters into plain attributes, so that DeepSpeed's ZeRO neither casts nor shards them."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(module, name)
                vars(module)[name] = parameter
