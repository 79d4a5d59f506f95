"""The keys that distribute a run over devices: the parallel sizes, ZeRO, and the launcher."""

import math
from typing import Annotated, Any, Literal

from megatron.config.schema.base import (
    ActiveWhen,
    Affects,
    Count,
    Limit,
    PathKind,
    Positive,
    Section,
    Step,
)

DEEPSPEED_BUCKET = 200_000_000
"""The number of gradient elements that DeepSpeed's ZeRO reduces at a time."""
OFFLOAD_GROUP = 2**28
"""The number of weights that an offloaded optimizer updates and copies back to the device at a time."""

_WITH_STAGE_3 = ActiveWhen(lambda parallel: parallel.zero_optimization.stage == 3, "only for ZeRO stage 3")


class Offload(Section):
    """Whether ZeRO keeps the optimizer state, or the weights, in host memory."""

    device: Literal["none", "cpu"] = "none"
    """`cpu` offloads to host memory."""
    pin_memory: bool = True
    """Use pinned host memory. Copies are faster, but each buffer is rounded up to a power of two."""


class ZeroConfig(Section):
    """The block `zero_optimization`, with DeepSpeed's keys. A size that is left out takes DeepSpeed's default."""

    stage: Literal[0, 1, 2, 3] = 0
    """The ZeRO stage. 1 shards the optimizer state, 2 also the gradients, and 3 also the weights. 0 runs as stage 1,
    which gives the same result."""
    offload_optimizer: Offload = Offload()
    """Offload the optimizer state and the update to the CPU. `cpu_offload: true` is an older name for this."""
    offload_param: Offload = Offload()
    """Offload the weights to the CPU, at stage 3."""
    overlap_comm: bool | None = None
    """Overlap gradient reduction with the backward pass."""
    reduce_scatter: bool | None = None
    """Use reduce-scatter, so that each rank receives only its shard of the gradients."""
    contiguous_gradients: bool | None = None
    """Copy the gradients into one contiguous buffer."""
    allgather_partitions: bool | None = None
    """Distribute the updated weights by all-gather."""
    reduce_bucket_size: Count | None = None
    """The maximum number of elements in one gradient reduction."""
    allgather_bucket_size: Count | None = None
    """The maximum number of elements in one all-gather."""
    sub_group_size: Count | None = None
    """For stage 3: the number of elements that are updated at a time."""
    stage3_prefetch_bucket_size: Annotated[Step | None, _WITH_STAGE_3] = None
    """For stage 3: the number of elements to prefetch."""
    stage3_param_persistence_threshold: Annotated[Step | None, _WITH_STAGE_3] = None
    """For stage 3: tensors with fewer elements than this stay whole on every rank."""
    stage3_max_live_parameters: Annotated[Step | None, _WITH_STAGE_3] = None
    """For stage 3: the maximum number of elements that are gathered at once."""
    stage3_max_reuse_distance: Annotated[Step | None, _WITH_STAGE_3] = None
    """For stage 3: keep gathered weights that are needed again within this many elements."""

    @property
    def effective_stage(self) -> int:
        return max(self.stage, 1)

    @property
    def is_native(self) -> bool:
        """Whether Deepy's own ZeRO optimizer runs. DeepSpeed's runs at stage 3 and with offload."""
        return self.stage < 3 and self.offload_optimizer.device == "none"

    def keeps_whole_gradients(self, replicas: int) -> bool:
        """Return whether each rank accumulates the full gradients, and not only its shard."""
        return self.effective_stage == 1 or replicas == 1

    def bucket_elements(self, replicas: int) -> int:
        """Return the bucket size of native ZeRO.

        A bucket must be small enough to overlap with the backward pass, yet give each rank a large message.
        """
        limits = (self.reduce_bucket_size, self.allgather_bucket_size, max(25, replicas) * 10**6)
        return min(limit for limit in limits if limit)


class ParallelConfig(Section):
    """Parallelism"""

    shared_markers = (Affects.NOTHING,)

    model_parallel_size: Annotated[Count, Limit(2**12)] = 1
    """The tensor parallel size: the number of ranks that each weight matrix is sharded across."""
    sequence_parallel: bool = False
    """Sequence parallelism: the tensor parallel ranks also shard the sequence between matmuls."""
    pipe_parallel_size: Annotated[Step, Limit(10_000)] = 0
    """The number of pipeline parallel stages. 0 and 1 both mean no pipeline."""
    context_parallel_size: Annotated[Count, Limit(2**12)] = 1
    """The context parallel size: the number of ranks that each sequence is sharded across. For attention, they exchange
    heads in an all-to-all."""
    moe_expert_parallel_size: Annotated[Count, Limit(2**12)] = 1
    """The expert parallel size: the number of data and context parallel ranks that the [experts](experts.md) are
    sharded across. These ranks exchange tokens."""
    zero_optimization: ZeroConfig = ZeroConfig()
    """The settings of DeepSpeed's ZeRO."""
    communication_data_type: Literal["fp32", "bf16", "fp16"] | None = None
    """The dtype in which gradients are reduced across ranks. `fp32_allreduce: true` means `fp32`."""
    deepspeed_extra_args: dict[str, Any] | None = None
    """Additional top-level blocks for DeepSpeed's config. Only blocks that do not affect the results are allowed, such
    as `comms_logger`."""
    distributed_backend: Literal["nccl", "gloo"] = "nccl"
    """The `torch.distributed` backend. Without a GPU, gloo is used."""
    hang_timeout_minutes: Annotated[Positive, Limit(10**9)] = 30.0
    """If a rank makes no progress for this many minutes, end the job and name that rank."""

    @property
    def stages(self) -> int:
        """The number of pipeline stages, which is 1 without a pipeline."""
        return max(self.pipe_parallel_size, 1)

    @property
    def ranks_per_replica(self) -> int:
        """The number of ranks that hold one data-parallel replica of the model."""
        return self.model_parallel_size * self.stages * self.context_parallel_size

    @property
    def sequence_shards(self) -> int:
        """The number of equal pieces into which context and sequence parallelism cut each sequence."""
        if self.sequence_parallel:
            return self.context_parallel_size * self.model_parallel_size
        return self.context_parallel_size

    @property
    def replicas_per_expert_group(self) -> int:
        """The number of replicas that share one copy of the experts. It must divide the data-parallel size."""
        return self.moe_expert_parallel_size // math.gcd(self.moe_expert_parallel_size, self.context_parallel_size)


class LaunchConfig(Section):
    """Launching"""

    shared_markers = (Affects.NOTHING,)

    num_gpus: Annotated[Count | None, Limit(2**10)] = None
    """The number of ranks per node, also on a CPU. By default, one per GPU. Without a GPU, the default is the fewest
    that the parallel layout needs."""
    num_nodes: Annotated[int, Limit(2**16)] = -1
    """Use only this many nodes of the hostfile. -1 uses all."""
    hostfile: Annotated[str | None, PathKind.LOCAL] = None
    """A hostfile, with one `host slots=N` line per node."""
    include: str | None = None
    """The hosts and slots to use, such as `host1@host2:0,2`."""
    exclude: str | None = None
    """The hosts and slots to leave out."""
    launcher: Literal["pdsh", "openmpi", "mvapich", "slurm"] = "pdsh"
    """The DeepSpeed multi-node launcher that starts the ranks on the hosts."""
    master_addr: str | None = None
    """The address of rank 0."""
    master_port: Count | None = None
    """The port of rank 0. By default a free port on a single node, and 29500 on several nodes."""
    force_multi: bool = False
    """Use the multi-node launcher even for a single host."""
    no_ssh_check: bool = False
    """Do not ask the first host for its address over ssh."""
    comment: str | None = None
    """Slurm's `--comment`."""
    account: str | None = None
    """Slurm's `--account`."""
