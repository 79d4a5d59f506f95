"""Every use of DeepSpeed's private API. requirements/base.txt pins the minor version that this was written for."""

import logging
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime import bf16_optimizer
from torch import Tensor, nn

from megatron.engine.partition import Partition
from megatron.parallel.mesh import Axis
from megatron.parallel.shard import ShardSpec

_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_NORM_CHUNK = 2**25


def adopt_process_group(device: torch.device) -> None:
    """Let DeepSpeed use torch's process group, and compile nothing."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"deepspeed\.|torch\.distributed\.")
    # Set before its first use, this also spares the probe for compilers.
    deepspeed.ops.__compatible_ops__ = {}
    # Each of these reports runs a full garbage collection, whatever the log level.
    bf16_optimizer.see_memory_usage = lambda *_, **__: None
    if device.type == "cpu":
        # torch computes in fp16 on any CPU, but DeepSpeed allows it only on those that are fast at it.
        get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)


def shard_as_created(config: dict[str, Any], mpu: Any, dtype: torch.dtype) -> Callable[[nn.Parameter], None]:
    """ZeRO-3's partitioning, for one finished parameter at a time."""
    sharder = deepspeed.zero.Init(
        module=nn.Module(),
        data_parallel_group=mpu.get_data_parallel_group(),
        config_dict_or_path=config,
        dtype=dtype,
        mpu=mpu,
    )
    return lambda parameter: sharder._convert_to_zero_parameters([parameter])


def partitions_of(
    zero: Any, parameters: Mapping[str, nn.Parameter], specs: Mapping[str, ShardSpec], replica_rank: int
) -> list[Partition]:
    """The parts of the fp32 master weights that this rank updates."""
    found = []
    for name, parameter in parameters.items():
        if hasattr(parameter, "ds_id"):
            group, start, size = zero.grad_position[zero.get_param_id(parameter)]
            offset = replica_rank * size
            count = min(size, specs[name].local_size - offset)  # the rest of its partition is padding
            flat = zero.fp32_partitioned_groups_flat[group]
        elif (mapping := parameter._hp_mapping) is not None:  # type: ignore[attr-defined]
            offset, count = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
            start = mapping.hp_fragment_address.start
            flat = zero.optimizer.param_groups[mapping.param_group_index]["params"][0]
        else:
            continue
        if count > 0:
            found.append(Partition(name, specs[name], int(offset), int(count), flat, int(start)))
    return found


def flat_buffers(zero: Any) -> list[tuple[Tensor, dict[str, Any]]]:
    """Each fp32 buffer that the inner optimizer updates, with its parameter group."""
    groups = zero.optimizer.param_groups
    if hasattr(zero, "sub_group_to_group_id"):
        flats = enumerate(zero.fp32_partitioned_groups_flat)
        return [(flat, groups[zero.sub_group_to_group_id[number]]) for number, flat in flats]
    return [(flat, group) for group in groups for flat in group["params"]]


def share_staging_buffer(zero: Any) -> None:
    """Offload sends each group's new weights back through a host buffer of its own. One can serve them in turn.

    It is not pinned, so a copy has left it by the time that the next group's is written.
    """
    buffers = zero.param_buffer_of_bit16_for_cpu_offload_groups
    shared = torch.empty(max(map(len, buffers)), dtype=buffers[0].dtype)
    buffers[:] = [shared[: len(buffer)] for buffer in buffers]
    if torch.cuda.is_available() and hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()  # torch would keep the pinned ones for reuse


def loss_scaler_state(zero: Any) -> dict[str, float] | None:
    """None unless the scale adapts."""
    scaler = getattr(zero, "loss_scaler", None)
    return {name: getattr(scaler, name) for name in _SCALER_FIELDS} if getattr(scaler, "dynamic", False) else None


def restore_loss_scaler(zero: Any, state: Mapping[str, float] | None) -> None:
    if loss_scaler_state(zero) is None:
        return
    # The training loop ends a streak of overflows itself, and saves first.
    zero.loss_scaler.raise_error_at_min_scale = False
    for name in set(state or ()) & set(_SCALER_FIELDS):
        setattr(zero.loss_scaler, name, (state or {})[name])


def step_was_skipped(zero: Any) -> bool:
    return bool(zero.overflow)


def check_replicated_gradients(zero: Any) -> None:
    """The norm reveals a bad step, but it leaves out the copies of a weight that tensor ranks above 0 hold."""
    if isinstance(zero, bf16_optimizer.BF16_Optimizer):
        copies = [gradient for parameter, gradient in _bf16_gradients(zero) if not parameter.tensor_model_parallel]
        usual = zero.get_grads_for_norm

        def with_copies(for_clipping: bool = False) -> Any:
            if for_clipping:
                return usual(True)
            return [*usual()[0], 0 * nn.utils.get_total_norm(copies)], {}

        zero.get_grads_for_norm = with_copies if copies else usual
    elif hasattr(zero, "check_grad_overflow"):
        zero.check_grad_overflow = True
    else:
        zero._overflow_check_and_loss_scale_update = lambda update_scale: zero.check_overflow()


def _bf16_gradients(zero: Any) -> list[tuple[Any, Tensor]]:
    groups = zip(zero.bf16_groups, zero.fp32_groups_gradients, strict=True)
    return [pair for group in groups for pair in zip(*group, strict=True)]


class LeanGradients:
    """Shortens BF16_Optimizer's way from a bf16 gradient to the update, with the same result.

    A gradient is added to the fp32 buffer in one pass. In a step's last backward pass, each finished stretch of that
    buffer is summed over the replicas in place, while the backward pass goes on. Norm and clipping run on whole
    buffers instead of parameter by parameter.
    """

    @staticmethod
    def applies(zero: Any) -> bool:
        return isinstance(zero, bf16_optimizer.BF16_Optimizer)

    def __init__(self, engine: Any, replicas: Axis, tensor: Axis, bucket_size: int) -> None:
        self.last_pass = False
        self._replicas = replicas
        self._reductions: list[Any] = []
        self._buckets: list[Tensor] = []
        self._members: list[int] = []
        zero = engine.optimizer
        engine.enable_backward_allreduce = False
        for hook in zero._grad_acc_hooks:
            hook.remove()
        for group, flat in zip(zero.bf16_groups, zero.fp32_groups_gradients_flat, strict=True):
            self._watch(group, flat, bucket_size)
        self._waiting = list(self._members)
        # Tensor rank 0 counts the replicated parameters for all.
        counted = [part for flat in zero.fp32_groups_gradients_flat for part in flat.split(_NORM_CHUNK)]
        if not tensor.is_first:
            counted = [gradient for parameter, gradient in _bf16_gradients(zero) if parameter.tensor_model_parallel]
        own = zero.fp32_groups_gradient_flat_partition
        zero.get_grads_for_norm = lambda for_clipping=False: own if for_clipping else (counted, {})

    def finish(self) -> None:
        """Call after the last backward pass of a step."""
        if self._replicas.size > 1 and any(self._waiting):
            raise RuntimeError("a parameter got no gradient, so the replicas' gradients were not all summed")
        for reduction in self._reductions:
            reduction.wait()
        self._reductions, self._waiting = [], list(self._members)

    def _watch(self, parameters: list[nn.Parameter], flat: Tensor, bucket_size: int) -> None:
        bucket_start = end = members = 0
        for parameter in parameters:
            total = flat[end : end + parameter.numel()].view_as(parameter)
            parameter.register_post_accumulate_grad_hook(partial(self._accumulate, total, len(self._buckets)))
            end, members = end + parameter.numel(), members + 1
            if end - bucket_start >= bucket_size or parameter is parameters[-1]:
                self._buckets.append(flat[bucket_start:end])
                self._members.append(members)
                bucket_start, members = end, 0

    def _accumulate(self, total: Tensor, bucket: int, parameter: Tensor) -> None:
        assert parameter.grad is not None
        total.add_(parameter.grad)
        parameter.grad = None
        if self.last_pass and self._replicas.size > 1:
            self._waiting[bucket] -= 1
            if self._waiting[bucket] == 0:
                reduction = dist.all_reduce(self._buckets[bucket], group=self._replicas.group, async_op=True)
                self._reductions.append(reduction)
