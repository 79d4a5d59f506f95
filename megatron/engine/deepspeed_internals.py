"""Every use of DeepSpeed's private API. requirements/base.txt pins the version that this was written for.

An argument called `zero` is the optimizer of a DeepSpeed engine: one of DeepSpeed's ZeRO optimizers or, in the
functions on loss scaling and overflow, Deepy's `ZeroOptimizer` too.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from torch import Tensor, nn

from megatron.config.schema.compute import ComputeConfig
from megatron.engine.state import FlatBuffer, Partition
from megatron.messages import UserError
from megatron.parallel.layers import ShardSpec

DEEPSPEED_VERSION = "0.20.3"
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def check_version() -> None:
    """Refuse any version of DeepSpeed but the pinned one."""
    if deepspeed.__version__.partition("+")[0] != DEEPSPEED_VERSION:
        raise UserError(
            f"Deepy needs DeepSpeed {DEEPSPEED_VERSION}, and {deepspeed.__version__} is installed. "
            f"Run: pip install deepspeed=={DEEPSPEED_VERSION}"
        )


def patch(owner: Any, name: str, value: Any) -> None:
    """Set an existing attribute. A plain assignment would pass unnoticed after DeepSpeed had renamed it."""
    if not hasattr(owner, name):
        raise AttributeError(f"DeepSpeed's {getattr(owner, '__name__', type(owner).__name__)} has no `{name}`")
    setattr(owner, name, value)


def adopt_process_group(device: torch.device) -> None:
    """Let DeepSpeed use torch's process group, and compile nothing."""
    check_version()
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"deepspeed\.|torch\.distributed\.")
    # First, because looking the table up would otherwise probe for compilers.
    patch(deepspeed.ops, "_probe_compatible_ops", dict)
    patch(deepspeed.ops, "__compatible_ops__", {})
    if device.type == "cpu":
        # torch computes in fp16 on any CPU, but DeepSpeed allows it only on those that are fast at it.
        patch(get_accelerator(), "is_fp16_supported", lambda: True)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)


@contextmanager
def skip_weight_broadcast() -> Iterator[None]:
    """Stop a starting engine from broadcasting data rank 0's weights, which would overwrite the others' experts."""
    broadcast = deepspeed.DeepSpeedEngine._broadcast_model
    patch(deepspeed.DeepSpeedEngine, "_broadcast_model", lambda engine: None)
    try:
        yield
    finally:
        patch(deepspeed.DeepSpeedEngine, "_broadcast_model", broadcast)


def build_weight_sharder(config: dict[str, Any], mpu: Any, dtype: torch.dtype) -> Callable[[nn.Parameter], None]:
    """Return a function that partitions one initialised parameter for ZeRO-3."""
    sharder = deepspeed.zero.Init(
        module=nn.Module(),
        data_parallel_group=mpu.get_data_parallel_group(),
        config_dict_or_path=config,
        dtype=dtype,
        mpu=mpu,
    )
    return lambda parameter: sharder._convert_to_zero_parameters([parameter])


def find_partitions(
    zero: Any, parameters: Mapping[str, nn.Parameter], specs: Mapping[str, ShardSpec], replica_rank: int
) -> list[Partition]:
    """Return the parts of the fp32 master weights that this rank updates."""
    partitions = []
    for name, parameter in parameters.items():
        if hasattr(parameter, "ds_id"):  # ZeRO-3 partitions each parameter evenly
            group, start, size = zero.grad_position[zero.get_param_id(parameter)]
            offset = replica_rank * size
            count = min(size, specs[name].local_size - offset)  # the rest of its partition is padding
            flat = zero.fp32_partitioned_groups_flat[group]
        else:  # ZeRO-1 and 2 partition a whole group, so a rank may hold nothing of a parameter
            mapping = parameter._hp_mapping  # type: ignore[attr-defined]
            if mapping is None:
                continue
            # "lp" is the low-precision parameter, and "hp" its fp32 master.
            offset = mapping.lp_fragment_address.start
            count = mapping.lp_fragment_address.numel
            start = mapping.hp_fragment_address.start
            flat = zero.optimizer.param_groups[mapping.param_group_index]["params"][0]
        if count > 0:
            partitions.append(Partition(name, specs[name], int(offset), int(count), flat, int(start)))
    return partitions


def overwrite_weight(parameter: nn.Parameter, values: Tensor, replica_rank: int) -> None:
    """Copy `values` into the parameter and into this rank's ZeRO-3 partition of it.

    Under ZeRO-3 the parameter itself is empty, except while it is gathered.
    """
    if parameter.numel():
        parameter.detach().copy_(values)
    partition = getattr(parameter, "ds_tensor", None)
    if partition is not None:
        own = values.flatten()[replica_rank * partition.numel() :][: partition.numel()]
        partition.detach()[: own.numel()].copy_(own)


def find_stage3_flat_buffers(zero: Any) -> list[FlatBuffer]:
    """Return the fp32 buffer of each of ZeRO-3's subgroups, with the parameter group that it belongs to."""
    groups = zero.optimizer.param_groups
    buffers = []
    for index, flat in enumerate(zero.fp32_partitioned_groups_flat):
        buffers.append(FlatBuffer(flat, groups[zero.sub_group_to_group_id[index]]))
    return buffers


def share_staging_buffer(zero: Any) -> None:
    """Replace the host buffers through which offload sends each group's new weights back by one for all groups.

    The shared buffer is not pinned, so a copy out of it has finished before the next group writes to it.
    """
    buffers = zero.param_buffer_of_bit16_for_cpu_offload_groups
    shared = torch.empty(max(map(len, buffers)), dtype=buffers[0].dtype)
    buffers[:] = [shared[: len(buffer)] for buffer in buffers]
    if torch.cuda.is_available() and hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()  # torch would keep the pinned ones for reuse


def build_loss_scaler(compute: ComputeConfig) -> Any:
    """Return a loss scaler. Only fp16 needs scaling, which is dynamic unless the config fixes a scale."""
    if compute.precision != "fp16":
        return LossScaler(1.0)
    scaling = compute.fp16
    if scaling.loss_scale:
        return LossScaler(scaling.loss_scale)
    return DynamicLossScaler(
        init_scale=2**scaling.initial_scale_power,
        scale_window=scaling.loss_scale_window,
        min_scale=scaling.min_loss_scale,
        delayed_shift=scaling.hysteresis,
        consecutive_hysteresis=False,
    )


def loss_scale(zero: Any) -> float:
    scaler = getattr(zero, "loss_scaler", None)
    return 1.0 if scaler is None else float(scaler.cur_scale)


def loss_scaler_state(zero: Any) -> dict[str, float] | None:
    """Return the fields of a dynamic loss scaler, or None if the scale is fixed."""
    scaler = getattr(zero, "loss_scaler", None)
    if not getattr(scaler, "dynamic", False):
        return None
    return {name: getattr(scaler, name) for name in _SCALER_FIELDS}


def restore_loss_scaler(zero: Any, state: Mapping[str, float] | None) -> None:
    """Load `state`, if there is one, into a dynamic loss scaler, and stop it from raising at its minimum scale."""
    if loss_scaler_state(zero) is None:
        return
    # The training loop ends a streak of overflows itself, and saves first.
    patch(zero.loss_scaler, "raise_error_at_min_scale", False)
    if not state:
        return
    for name in _SCALER_FIELDS:
        if name in state:
            patch(zero.loss_scaler, name, state[name])


def step_was_skipped(zero: Any) -> bool:
    return bool(zero.overflow)


def check_replicated_gradients(zero: Any) -> None:
    """Make ZeRO check every gradient for inf and NaN.

    It otherwise relies on the norm, which leaves out the copies of a weight that tensor ranks above 0 hold.
    """
    if hasattr(zero, "check_grad_overflow"):
        patch(zero, "check_grad_overflow", True)
    else:
        patch(zero, "_overflow_check_and_loss_scale_update", lambda update_scale: zero.check_overflow())


def disable_gradient_reduction(engine: Any) -> None:
    """Turn off the engine's gradient all-reduce, for an optimizer that reduces gradients itself."""
    patch(engine, "enable_backward_allreduce", False)
    if isinstance(engine, deepspeed.PipelineEngine):
        patch(engine, "pipeline_enable_backward_allreduce", False)
