"""The bytes that one micro-batch takes on one GPU, beside the weights.

Estimates the memory of the fullest rank of a training run on GPUs. docs/planning.md gives the method.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from megatron.config.architecture import expert_layers
from megatron.config.layout import BatchPlan
from megatron.config.schema.compute import GPU_CHUNK_LOGITS, ComputeConfig, chunk_tokens
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import DEEPSPEED_BUCKET, OFFLOAD_GROUP, ParallelConfig
from megatron.config.schema.training import MUON_BATCH, OptimizerConfig
from megatron.cost.layers import FP32, MicroBatch, element_bytes, routed_parameters
from megatron.cost.model import Blocks, block_cost, block_parameters, expert_parameters, stage_layers, stage_parameters
from megatron.plan.architecture import count_weights


class Activations:
    def __init__(self, batch: MicroBatch, blocks: Blocks) -> None:
        self._batch, self._compute, self._count = batch, batch.compute, sum(blocks.values())
        self._costs = [(block_cost(spec, batch), count) for spec, count in blocks.items()]
        self._selective = self._compute.recompute_granularity == "selective"
        self._stretch = 1 if self._selective else self._compute.checkpoint_num_layers
        self._inputs = math.ceil(self._count / self._stretch) * batch.residual_bytes

    def stored(self) -> float:
        """What stays on the device from the forward pass to the backward pass."""
        if not self._compute.checkpoint_activations:
            return sum(cost.stored * count for cost, count in self._costs)
        kept = sum(cost.kept * count for cost, count in self._costs) * self._selective
        return self._inputs - self.on_host() + kept

    def on_host(self) -> float:
        return self._inputs * (self._compute.checkpoint_activations and self._compute.checkpoint_in_cpu)

    def working(self) -> float:
        """The most that the backward pass of a block adds: what is recomputed, and gradients on their way."""
        recomputed = min(self._stretch, self._count) * self._compute.checkpoint_activations
        prefetched = self._batch.residual_bytes * (self.on_host() > 0)
        largest = max(recomputed * cost.stored + cost.gradients for cost, _ in self._costs)
        return largest + prefetched + 2 * self._batch.hidden_bytes

    def head(self, makes_gradient: bool = True) -> float:
        """The final norm, the logits that exist at once, and the head's gradient unless it goes straight to its sum."""
        batch, size = self._batch, element_bytes(self._compute)
        rows, states = (
            math.ceil(batch.model.vocab_rows / batch.tensor_size),
            batch.residual_bytes + 2 * batch.hidden_bytes,
        )
        if batch.model.reward_head:
            return states
        if not self._compute.fused_loss:
            return states + 3 * FP32 * batch.tokens * rows
        chunk = self._compute.loss_chunk_tokens or chunk_tokens(GPU_CHUNK_LOGITS, rows)
        weights = rows * batch.model.hidden_size * makes_gradient
        logits = min(chunk, batch.tokens) * rows * (2 if batch.model.logit_softcap else 1)  # a cap keeps its tanh
        # The gradient is summed in fp32, and rounded once the logits are gone.
        return states + weights * FP32 + size * max(logits, weights * (size < FP32))


GIB = 2**30
USABLE_SHARE = 0.9  # the rest is for CUDA, NCCL and the gaps in the allocator's blocks

CUBLAS_WORKSPACES = 2**26  # bytes: torch keeps one for the forward pass's thread, and one for the backward's

# DeepSpeed's defaults, in elements.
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
    holds_reference: bool = False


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
    # Of stages in the middle with the same blocks, the earliest has the most micro-batches in flight.
    middle = {frozenset(stages[stage].items()): stage for stage in reversed(range(1, len(stages)))}
    distinct = range(len(stages)) if workload.model.has_frozen_weights else {0, len(stages) - 1, *middle.values()}
    return max((estimate_stage(workload, stage) for stage in distinct), key=lambda found: found.device)


@lru_cache(maxsize=64)
def _blocks_per_stage(model: ModelConfig, stages: int) -> list[Blocks]:
    return [Counter(map(model.layer, layers)) for layers in stage_layers(model, stages)]


@dataclass(frozen=True)
class _Gradients:
    """Bytes on the GPU throughout a step; beside that, while a block's are reduced or at the end; and on the host."""

    kept: float
    reducing: float = 0
    at_end: float = 0
    on_host: float = 0


def estimate_stage(workload: Workload, stage: int) -> MemoryEstimate:
    model, parallel, batch = workload.model, workload.parallel, workload.batch
    blocks = _blocks_per_stage(model, parallel.stages)[stage]
    zero, last = parallel.zero_optimization, stage == parallel.stages - 1
    split, replicas = _split(workload), _replicas(workload)
    held, routed = stage_parameters(model, blocks, stage == 0, last, *split), expert_parameters(model, blocks, *split)
    trained, unchanging = _tuning_shares(workload, stage)
    share = trained * (held + routed * (parallel.moe_expert_parallel_size - 1)) / replicas  # fewer ranks share those

    rows = batch.micro_batch * workload.optimizer.objective.rows_per_sample
    sizes = Activations(MicroBatch(model, workload.compute, parallel, rows, workload.seq_length), blocks)
    in_flight = min(parallel.stages - stage, batch.accumulation)
    stored = in_flight * sizes.stored()
    in_place = zero.is_lean and zero.keeps_whole_gradients(replicas)
    head, working = sizes.head(makes_gradient=not in_place) * last, sizes.working()
    activations = stored + max(working, head)

    in_blocks = block_parameters(model, blocks, *split)
    weights, host_weights = _weights(workload, math.ceil(trained * held), share)
    weights += unchanging * held * element_bytes(workload.compute)
    host_weights += unchanging * held * element_bytes(workload.compute) / replicas * workload.saves_in_background
    if workload.compute.fp8 and zero.stage < 3:
        weights += 2 * (in_blocks - routed)  # a step's cast, by rows and by columns
    method = _lean_gradients if zero.is_lean else _stage3_gradients if zero.stage == 3 else _offloaded_gradients
    gradients = method(workload, math.ceil(trained * held), share)
    # The head, a block's backward pass and the end of the step come one after another, so only the largest counts.
    waiting = 0 if in_place else _waiting(workload) * min(trained, 1)
    passing = max(stored + head, stored + waiting + max(working, gradients.reducing), gradients.at_end)
    state = share * _optimizer_bytes(workload, in_blocks / held)
    offloaded = zero.offload_optimizer.device == "cpu"
    host = host_weights + gradients.on_host + state * (offloaded + workload.saves_in_background)
    # In fp32, the lean optimizer's master copy is the weights themselves.
    shared = share * FP32 * (zero.is_lean and workload.compute.precision == "fp32")
    return MemoryEstimate(
        weights=weights,
        gradients=gradients.kept + passing - activations,
        optimizer=0 if offloaded else state - shared,
        activations=activations + CUBLAS_WORKSPACES,
        host=host + in_flight * sizes.on_host(),
    )


def _tuning_shares(workload: Workload, stage: int) -> tuple[float, float]:
    """The weights that are trained, and those that are frozen or the reference's, as shares of the plain model's."""
    if not workload.model.has_frozen_weights:
        return 1, workload.holds_reference
    counts = count_weights(workload.model, stage, workload.parallel.stages)
    plain = counts["trained"] + counts["frozen"] - counts["adapters"]
    return counts["trained"] / plain, 1 if workload.holds_reference else counts["frozen"] / plain


def _split(workload: Workload) -> tuple[int, int]:
    return workload.parallel.model_parallel_size, workload.parallel.moe_expert_parallel_size


def _replicas(workload: Workload) -> int:
    return workload.batch.data_parallel * workload.parallel.context_parallel_size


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


def _block(workload: Workload) -> int:
    """The weights of the largest."""
    model, split = workload.model, _split(workload)
    return max(block_parameters(model, {spec: 1}, *split) for spec in _blocks_per_stage(model, 1)[0])


def _embedding(workload: Workload) -> float:
    return workload.model.vocab_rows * workload.model.hidden_size / workload.parallel.model_parallel_size


def _largest_unit(workload: Workload) -> float:
    """The elements of a block or of the embedding, whose gradients appear at once."""
    return max(_block(workload), _embedding(workload))


def _optimizer_bytes(workload: Workload, share_in_blocks: float) -> float:
    """Per weight: the fp32 master copy and the moments."""
    choice = workload.optimizer.optimizer
    moments = {"sgd": float(bool(choice.params.momentum)), "muon": 2 - share_in_blocks, "lion": 1}.get(choice.type, 2)
    return FP32 * (1 + moments)


def _bucket(workload: Workload, held: int) -> int:
    return min(workload.parallel.zero_optimization.reduce_bucket_size or DEEPSPEED_BUCKET, held)


def _waiting(workload: Workload) -> float:
    """A block's fresh gradients, and a tied head's, which waits for the embedding's."""
    tied = workload.model.ties_head
    return (_block(workload) + _embedding(workload) * tied) * element_bytes(workload.compute)


def _lean_gradients(workload: Workload, held: int, share: float) -> _Gradients:
    parallel, model, replicas = workload.parallel, workload.model, _replicas(workload)
    wire = FP32 if parallel.communication_data_type in (None, "fp32") else 2
    matrix = model.hidden_size * model.mlp_width / parallel.model_parallel_size
    if expert_layers(model):
        matrix = max(matrix, routed_parameters(model, *_split(workload)) / (2 + model.gated))  # a stack of them
    # Muon holds about four copies of a batch of matrices, which all have one shape.
    alike = share * (1 + model.gated) * matrix / _block(workload)
    update = min(MUON_BATCH, alike) * 4 * FP32 * (workload.optimizer.optimizer.type == "muon")
    if parallel.zero_optimization.keeps_whole_gradients(replicas):
        narrowed = held * wire * (wire < FP32 and replicas > 1)
        return _Gradients(held * FP32, at_end=max(narrowed, update))
    # One reduction is always under way, and the next begins before it ends. A bucket holds at least one tensor.
    bucket = min(max(parallel.zero_optimization.bucket_elements(replicas), matrix), held)
    largest = max(bucket, _embedding(workload))
    at_end = largest * element_bytes(workload.compute) + bucket * wire
    return _Gradients(share * FP32 + largest * wire, bucket * wire, max(at_end, update))


def _offloaded_gradients(workload: Workload, held: int, share: float) -> _Gradients:
    """Stages 1 and 2."""
    zero, size, bucket = workload.parallel.zero_optimization, element_bytes(workload.compute), _bucket(workload, held)
    if zero.stage == 2:
        # Half-precision gradients are summed in an fp32 share on the GPU.
        kept = 0 if size == FP32 else share * FP32
        buffers = bucket * size * (1 if zero.overlap_comm is False else 2)
        reducing = max(bucket, _embedding(workload)) * (size + FP32)
        return _Gradients(kept + buffers, bucket * FP32, max(reducing, kept / 2), share * FP32)
    buffers = bucket * FP32 * (2 if zero.overlap_comm else 1)
    return _Gradients(held * FP32 + buffers, 0, share * FP32, share * FP32)


def _stage3_gradients(workload: Workload, held: int, share: float) -> _Gradients:
    zero, size, bucket = workload.parallel.zero_optimization, element_bytes(workload.compute), _bucket(workload, held)
    at_end = max(bucket, _largest_unit(workload)) * (size + FP32)
    if zero.offload_optimizer.device == "cpu":  # the running sum, and the copy that the update reads
        return _Gradients(bucket * FP32, bucket * FP32, at_end, 2 * share * FP32)
    update = min(share, zero.sub_group_size or _SUB_GROUP) * FP32
    return _Gradients((share + bucket) * FP32, bucket * FP32, max(at_end, update))
