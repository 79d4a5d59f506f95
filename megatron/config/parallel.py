"""How a run is spread over devices and started on them."""

import math
from typing import Any, Literal

from megatron.config.section import Count, Positive, Section, Step

DEEPSPEED_BUCKET = 200_000_000  # elements that DeepSpeed's own ZeRO reduces at a time
OFFLOAD_GROUP = 2**28  # weights that an offloaded optimizer updates and sends back at a time


class Offload(Section):
    """Where ZeRO keeps a kind of state."""

    device: Literal["none", "cpu"] = "none"
    """`cpu` keeps it in host memory."""
    pin_memory: bool = True
    """Pin that memory. Copies are then faster, but each buffer is rounded up to a power of two."""


class ZeroConfig(Section):
    """DeepSpeed's ZeRO. Sizes left out take DeepSpeed's defaults."""

    stage: Literal[0, 1, 2, 3] = 0
    """1 shards optimizer state, 2 also gradients, 3 also weights. 0 runs as 1, which gives the same result."""
    offload_optimizer: Offload = Offload()
    """Optimizer state and the update on the host. `cpu_offload: true` is the older spelling."""
    offload_param: Offload = Offload()
    """Weights on the host, at stage 3."""
    overlap_comm: bool | None = None
    """Reduce gradients while the backward pass goes on."""
    reduce_scatter: bool | None = None
    """Send each rank only its share of the gradients."""
    contiguous_gradients: bool | None = None
    """Gather gradients into one buffer."""
    allgather_partitions: bool | None = None
    """Spread updated weights by all-gather."""
    reduce_bucket_size: Count | None = None
    """The most elements per gradient reduction."""
    allgather_bucket_size: Count | None = None
    """The most elements per all-gather."""
    sub_group_size: Count | None = None
    """Stage 3: elements updated at a time."""
    stage3_prefetch_bucket_size: Step | None = None
    """Stage 3: elements fetched ahead."""
    stage3_param_persistence_threshold: Step | None = None
    """Stage 3: smaller tensors stay whole on every rank."""
    stage3_max_live_parameters: Step | None = None
    """Stage 3: most elements gathered at once."""
    stage3_max_reuse_distance: Step | None = None
    """Stage 3: keep weights that are needed again within this many elements."""

    @property
    def effective_stage(self) -> int:
        return max(self.stage, 1)

    @property
    def is_lean(self) -> bool:
        """Whether Deepy's own optimizer does the sharding. DeepSpeed's do it at stage 3 and under offload."""
        return self.stage < 3 and self.offload_optimizer.device == "none"

    def keeps_whole_gradients(self, replicas: int) -> bool:
        return self.effective_stage == 1 or replicas == 1

    def bucket_elements(self, replicas: int) -> int:
        """For the lean optimizer: small enough to overlap with the backward pass, yet a large message for each rank."""
        limits = self.reduce_bucket_size, self.allgather_bucket_size, max(25, replicas) * 10**6
        return min(limit for limit in limits if limit)


class ParallelConfig(Section):
    """Parallelism"""

    model_parallel_size: Count = 1
    """Ranks that share each matrix (tensor parallelism)."""
    sequence_parallel: bool = False
    """Tensor ranks also split the sequence between matrix products."""
    pipe_parallel_size: Step = 0
    """Pipeline stages. 0 and 1 both mean no pipeline."""
    context_parallel_size: Count = 1
    """Ranks that share each sequence, exchanging heads for attention."""
    moe_expert_parallel_size: Count = 1
    """Data and context ranks that divide the [experts](experts.md) among them, and exchange tokens."""
    zero_optimization: ZeroConfig = ZeroConfig()
    """DeepSpeed's ZeRO."""
    communication_data_type: Literal["fp32", "bf16", "fp16"] | None = None
    """The format in which gradients are reduced. `fp32_allreduce: true` means `fp32`."""
    deepspeed_extra_args: dict[str, Any] | None = None
    """More top-level blocks for DeepSpeed, of those that only observe, such as `comms_logger`."""
    distributed_backend: Literal["nccl", "gloo"] = "nccl"
    """The collective library. Without a GPU it is gloo."""
    hang_timeout_minutes: Positive = 30.0
    """End the job, naming the rank, when one makes no progress for this long."""

    @property
    def stages(self) -> int:
        return max(self.pipe_parallel_size, 1)

    @property
    def ranks_per_replica(self) -> int:
        return self.model_parallel_size * self.stages * self.context_parallel_size

    @property
    def replicas_per_expert_group(self) -> int:
        """The number of data-parallel ranks must be a multiple of this."""
        return self.moe_expert_parallel_size // math.gcd(self.moe_expert_parallel_size, self.context_parallel_size)


class LaunchConfig(Section):
    """Launching"""

    num_gpus: Count | None = None
    """Ranks per node, on CPU too. By default every GPU, or without one as few as the layout needs."""
    num_nodes: int = -1
    """Use only this many nodes of the hostfile. -1 uses all."""
    hostfile: str | None = None
    """A file of `host slots=N` lines."""
    include: str | None = None
    """Hosts and slots to use, as `host1@host2:0,2`."""
    exclude: str | None = None
    """Hosts and slots to leave out."""
    launcher: Literal["pdsh", "openmpi", "mvapich", "slurm"] = "pdsh"
    """DeepSpeed's runner for reaching the hosts."""
    master_addr: str | None = None
    """The first rank's address."""
    master_port: Count | None = None
    """Its port. By default a free one on one node, and 29500 on several."""
    force_multi: bool = False
    """Use the runner even for one host."""
    no_ssh_check: bool = False
    """Do not ask the first host for its address over ssh."""
    comment: str | None = None
    """Slurm's `--comment`."""
    account: str | None = None
    """Slurm's `--account`."""
