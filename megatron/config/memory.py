"""Estimates the memory of the fullest rank of a training run on GPUs. docs/planning.md gives the method."""

from dataclasses import dataclass
from functools import lru_cache

from megatron.config.activations import FP32, Activations, element_bytes
from megatron.config.batch import BatchPlan
from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.config.optimizer import OptimizerConfig
from megatron.config.parallel import ParallelConfig
from megatron.config.parameters import block_parameters, stage_parameters
from megatron.config.stages import stage_layers

GIB = 2**30
USABLE_SHARE = 0.9  # the rest is for CUDA, NCCL and the gaps in the allocator's blocks

OFFLOAD_GROUP = 2**28  # weights that an offloaded optimizer updates and sends back at a time
MUON_BATCH = 2**26  # elements that a rank orthogonalises at a time

# In elements. The first is megatron.engine's default, and the others are DeepSpeed's.
_REDUCE_BUCKET = 200_000_000
_PIPELINE_BUCKET = 500_000_000
_SUB_GROUP = 1_000_000_000
_MAX_LIVE_PARAMETERS = 1_000_000_000


@dataclass(frozen=True)
class Workload:
    model: ModelConfig
    compute: ComputeConfig
    parallel: ParallelConfig
    optimizer: OptimizerConfig
    batch: BatchPlan
    seq_length: int
    saves_in_background: bool


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes per rank. All but `host` are on the GPU."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    host: float

    @property
    def device(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations

    def fits(self, gpu_bytes: float) -> bool:
        return self.device <= USABLE_SHARE * gpu_bytes


def estimate_memory(workload: Workload) -> MemoryEstimate:
    stages = _blocks_per_stage(workload.model, workload.parallel.stages)
    # Of stages in the middle with equally many blocks, the earliest has the most micro-batches in flight.
    distinct = {0, len(stages) - 1, *(stages.index(blocks, 1) for blocks in set(stages[1:]))}
    return max((estimate_stage(workload, stage) for stage in distinct), key=lambda found: found.device)


@lru_cache(maxsize=64)
def _blocks_per_stage(model: ModelConfig, stages: int) -> list[int]:
    return [len(layers) for layers in stage_layers(model, stages)]


@dataclass(frozen=True)
class _Gradients:
    """Bytes on the GPU throughout a step, beside that in the backward pass or in the update, and on the host."""

    kept: float
    in_backward: float = 0
    in_update: float = 0
    on_host: float = 0


def estimate_stage(workload: Workload, stage: int) -> MemoryEstimate:
    model, parallel, batch = workload.model, workload.parallel, workload.batch
    blocks = _blocks_per_stage(model, parallel.stages)[stage]
    zero, last = parallel.zero_optimization, stage == parallel.stages - 1
    held = stage_parameters(model, blocks, stage == 0, last, parallel.model_parallel_size)
    share = held / (batch.data_parallel * parallel.context_parallel_size)

    sizes = Activations(model, workload.compute, parallel, batch.micro_batch, workload.seq_length)
    in_flight = min(parallel.stages - stage, batch.accumulation)
    activations = in_flight * sizes.stored(blocks) + max(sizes.working(blocks), sizes.head() * last)

    weights, host_weights = _weights(workload, held, share)
    gradients = (_stage3_gradients if zero.stage == 3 else _stage1_and_2_gradients)(workload, held, share)
    state = share * _optimizer_bytes(workload, blocks * block_parameters(model, parallel.model_parallel_size) / held)
    offloaded = zero.offload_optimizer.device == "cpu"
    host = host_weights + gradients.on_host + state * (offloaded + workload.saves_in_background)
    return MemoryEstimate(
        weights=weights,
        # The update runs when the activations are gone, so it counts only by what it exceeds them.
        gradients=gradients.kept + max(gradients.in_backward, gradients.in_update - activations),
        optimizer=0 if offloaded else state,
        activations=activations,
        host=host + in_flight * sizes.on_host(blocks),
    )


def _weights(workload: Workload, held: int, share: float) -> tuple[float, float]:
    """Bytes on the GPU and on the host."""
    zero, size = workload.parallel.zero_optimization, element_bytes(workload.compute)
    if zero.stage < 3:  # offload copies the updated share back through a buffer, a group at a time
        muon = workload.optimizer.optimizer.type == "muon"
        group = held if muon else min(held, max(OFFLOAD_GROUP, _largest_unit(workload)))
        return held * size, share * group / held * size * (zero.offload_optimizer.device == "cpu")
    limit = _MAX_LIVE_PARAMETERS if zero.stage3_max_live_parameters is None else zero.stage3_max_live_parameters
    gathered = min(held, max(limit, _largest_unit(workload)))
    if zero.offload_param.device == "cpu":
        return gathered * size, share * size
    return (share + gathered * (share < held)) * size, 0


def _largest_unit(workload: Workload) -> float:
    """The elements of a block or of the embedding, whose gradients appear at once."""
    model, tensor = workload.model, workload.parallel.model_parallel_size
    return max(block_parameters(model, tensor), model.vocab_rows * model.hidden_size / tensor)


def _optimizer_bytes(workload: Workload, share_in_blocks: float) -> float:
    """Per weight: the fp32 master copy and the moments."""
    choice = workload.optimizer.optimizer
    moments = {"sgd": float(bool(choice.params.momentum)), "muon": 2 - share_in_blocks}.get(choice.type, 2)
    return FP32 * (1 + moments)


def _bucket(workload: Workload, held: int) -> int:
    return min(workload.parallel.zero_optimization.reduce_bucket_size or _REDUCE_BUCKET, held)


def _stage1_and_2_gradients(workload: Workload, held: int, share: float) -> _Gradients:
    zero, precision = workload.parallel.zero_optimization, workload.compute.precision
    size, bucket, pipelined = element_bytes(workload.compute), _bucket(workload, held), workload.parallel.stages > 1
    offloaded = zero.offload_optimizer.device == "cpu"
    on_host = share * FP32 * offloaded
    if zero.stage == 2:
        # Under offload too, half-precision gradients are summed in an fp32 share on the GPU.
        kept = 0 if offloaded and size == FP32 else share * FP32
        buffers = bucket * (size * (1 if zero.overlap_comm is False else 2) + size + FP32)
        return _Gradients(kept, buffers, kept * (1 if size == FP32 else 0.5), on_host)
    if precision == "bfloat16" and not offloaded:
        return _Gradients(held * FP32, in_update=min(held, _PIPELINE_BUCKET) * FP32 * pipelined)
    whole = size if precision == "fp16" and pipelined else FP32
    buffers = bucket * whole * (2 if zero.overlap_comm and not pipelined else 1)
    return _Gradients(held * whole, buffers, buffers + share * FP32, on_host)


def _stage3_gradients(workload: Workload, held: int, share: float) -> _Gradients:
    zero, size, bucket = workload.parallel.zero_optimization, element_bytes(workload.compute), _bucket(workload, held)
    reducing = max(bucket, _largest_unit(workload)) * (size + FP32)
    if zero.offload_optimizer.device == "cpu":  # the running sum, and the copy that the update reads
        return _Gradients(bucket * FP32, reducing, on_host=2 * share * FP32)
    return _Gradients((share + bucket) * FP32, reducing, min(share, zero.sub_group_size or _SUB_GROUP) * FP32)
