"""Estimate the peak GPU and host memory of a training run, on the rank that needs the most.

The estimate follows what the engine allocates for weights, gradients, optimizer state and activations. Its sizes come
from `megatron.cost`, so it needs no GPU. docs/planning.md gives the formulas and their measured accuracy.

Two counts of elements recur. `local` is what a rank holds after tensor, pipeline and expert parallelism. `shard` is the
part of that which ZeRO assigns to one data-parallel or context-parallel rank.
"""

import math
from collections import Counter
from collections.abc import Iterable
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

GIB = 2**30
USABLE_SHARE = 0.9  # of a GPU's memory; the rest is for CUDA, NCCL and fragmentation
CUBLAS_WORKSPACES = 2**26  # bytes: torch keeps one for the forward pass's thread, and one for the backward's

# DeepSpeed's defaults, in elements.
_SUB_GROUP_SIZE = 1_000_000_000
_MAX_LIVE_PARAMETERS = 1_000_000_000


@dataclass(frozen=True)
class Workload:
    """Everything that a run's memory depends on."""

    model: ModelConfig
    compute: ComputeConfig
    parallel: ParallelConfig
    optimizer: OptimizerConfig
    batch: BatchPlan
    seq_length: int
    saves_in_background: bool
    holds_reference: bool = False
    """Whether a frozen reference model stays in memory, as in DPO."""

    @property
    def zero_ranks(self) -> int:
        """The number of ranks that ZeRO shards over."""
        return self.batch.data_parallel * self.parallel.context_parallel_size

    @property
    def tensor_and_expert_sizes(self) -> tuple[int, int]:
        return self.parallel.model_parallel_size, self.parallel.moe_expert_parallel_size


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
    """Return the estimate for the pipeline stage that needs the most GPU memory."""
    blocks_by_stage = _blocks_by_stage(workload.model, workload.parallel.stages)
    num_stages = len(blocks_by_stage)
    candidates: Iterable[int] = range(num_stages)
    if not workload.model.has_frozen_weights:
        # Among middle stages with the same blocks, the earliest has the most micro-batches in flight.
        earliest = {frozenset(blocks_by_stage[stage].items()): stage for stage in reversed(range(1, num_stages))}
        candidates = {0, num_stages - 1, *earliest.values()}
    return max((estimate_stage(workload, stage) for stage in candidates), key=lambda estimate: estimate.device)


def estimate_stage(workload: Workload, stage: int) -> MemoryEstimate:
    """Return the estimate for one rank of a pipeline stage."""
    parallel = workload.parallel
    zero = parallel.zero_optimization
    counts = _count_parameters(workload, stage)
    weights, host_weights = _weight_bytes(workload, counts)
    gradients = _gradient_bytes(workload, counts)
    optimizer, host_optimizer = _optimizer_bytes(workload, counts)

    rows = workload.batch.micro_batch * workload.optimizer.objective.rows_per_sample
    micro_batch = MicroBatch(workload.model, workload.compute, parallel, rows, workload.seq_length)
    activations = Activations(micro_batch, _blocks_by_stage(workload.model, parallel.stages)[stage])
    # Under the 1F1B schedule, stage s of n has up to n - s micro-batches between their forward and backward passes.
    in_flight = min(parallel.stages - stage, workload.batch.accumulation)
    stored = in_flight * activations.stored()
    working = activations.working()

    accumulates_in_place = zero.is_native and zero.keeps_whole_gradients(workload.zero_ranks)
    head = 0.0
    if stage == parallel.stages - 1:
        head = activations.head(allocates_gradient=not accumulates_in_place)
    unreduced = 0.0
    if not accumulates_in_place:
        unreduced = _unreduced_gradient_bytes(workload) * min(counts.trained_fraction, 1)

    # The LM head, a block's backward pass and the end of the step come one after another, so only the largest counts.
    peak = max(stored + head, stored + unreduced + max(working, gradients.reducing), gradients.at_end)
    peak_activations = stored + max(working, head)
    return MemoryEstimate(
        weights=weights,
        gradients=gradients.persistent + peak - peak_activations,
        optimizer=optimizer,
        activations=peak_activations + CUBLAS_WORKSPACES,
        host=host_weights + gradients.on_host + host_optimizer + in_flight * activations.on_host(),
    )


class Activations:
    """The bytes of activations that one micro-batch takes in `blocks`, on one rank."""

    def __init__(self, batch: MicroBatch, blocks: Blocks) -> None:
        self._batch = batch
        self._compute = batch.compute
        self._num_blocks = sum(blocks.values())
        self._costs = [(block_cost(spec, batch), count) for spec, count in blocks.items()]
        # Activation checkpointing saves the input of each segment of blocks, and recomputes the rest.
        self._selective = self._compute.recompute_granularity == "selective"
        if self._selective:
            self._segment_blocks = 1
        else:
            self._segment_blocks = self._compute.checkpoint_num_layers
        self._segment_inputs = math.ceil(self._num_blocks / self._segment_blocks) * batch.residual_bytes

    def stored(self) -> float:
        """Return what stays on the GPU from the forward pass to the backward pass."""
        if not self._compute.checkpoint_activations:
            return sum(cost.stored * count for cost, count in self._costs)
        stored = self._segment_inputs - self.on_host()
        if self._selective:
            stored += sum(cost.kept * count for cost, count in self._costs)
        return stored

    def on_host(self) -> float:
        """Return what `checkpoint_in_cpu` offloads."""
        if self._compute.checkpoint_activations and self._compute.checkpoint_in_cpu:
            return self._segment_inputs
        return 0.0

    def working(self) -> float:
        """Return the peak that a block's backward pass adds: recomputed activations, and their gradients."""
        recomputed_blocks = 0
        if self._compute.checkpoint_activations:
            recomputed_blocks = min(self._segment_blocks, self._num_blocks)
        peak = max(recomputed_blocks * cost.stored + cost.gradients for cost, _ in self._costs)
        if self.on_host() > 0:
            peak += self._batch.residual_bytes  # the next input, prefetched from the host
        return peak + 2 * self._batch.hidden_bytes

    def head(self, allocates_gradient: bool = True) -> float:
        """Return the peak of the final norm, the LM head and the loss.

        `allocates_gradient` is false where the head's weight gradient is added straight to the engine's fp32 sum.
        """
        batch = self._batch
        hidden_states = batch.residual_bytes + 2 * batch.hidden_bytes
        if batch.model.reward_head:
            return hidden_states
        vocab_shard = math.ceil(batch.model.vocab_rows / batch.tensor_size)
        if not self._compute.fused_loss:
            return hidden_states + 3 * FP32 * batch.tokens * vocab_shard

        # The fused loss holds the logits of one chunk of tokens at a time: [chunk, vocab / tp].
        chunk = self._compute.loss_chunk_tokens or chunk_tokens(GPU_CHUNK_LOGITS, vocab_shard)
        logits = min(chunk, batch.tokens) * vocab_shard
        if batch.model.logit_softcap:
            logits *= 2  # the soft cap saves its tanh
        # The weight gradient is summed in fp32, and rounded to 16 bits once the logits are freed.
        element = element_bytes(self._compute)
        gradient = 0
        if allocates_gradient:
            gradient = vocab_shard * batch.model.hidden_size
        rounded_gradient = gradient if element < FP32 else 0
        return hidden_states + gradient * FP32 + element * max(logits, rounded_gradient)


# Parameter counts


@dataclass(frozen=True)
class _ParameterCounts:
    """The parameters of one rank of a pipeline stage. The first three are those of the model without adapters."""

    local: int
    in_blocks: int
    in_routed_experts: int
    trained_fraction: float
    """The trained parameters, adapters included, as a fraction of `local`."""
    frozen_fraction: float
    """The same for those that are frozen or belong to the reference model."""
    shard: float
    """This rank's ZeRO shard of the trained parameters."""

    @property
    def trained(self) -> int:
        return math.ceil(self.trained_fraction * self.local)


def _count_parameters(workload: Workload, stage: int) -> _ParameterCounts:
    model = workload.model
    num_stages = workload.parallel.stages
    tensor, expert = workload.tensor_and_expert_sizes
    blocks = _blocks_by_stage(model, num_stages)[stage]
    local = stage_parameters(model, blocks, stage == 0, stage == num_stages - 1, tensor, expert)
    routed = expert_parameters(model, blocks, tensor, expert)

    trained_fraction = 1.0
    frozen_fraction = 0.0
    if model.has_frozen_weights:
        weights = count_weights(model, stage, num_stages)
        without_adapters = weights["trained"] + weights["frozen"] - weights["adapters"]
        trained_fraction = weights["trained"] / without_adapters
        frozen_fraction = weights["frozen"] / without_adapters
    if workload.holds_reference:
        frozen_fraction = 1.0

    # Expert parallelism leaves `expert` times fewer replicas of the routed experts to shard over.
    shard = trained_fraction * (local + routed * (expert - 1)) / workload.zero_ranks
    return _ParameterCounts(
        local=local,
        in_blocks=block_parameters(model, blocks, tensor, expert),
        in_routed_experts=routed,
        trained_fraction=trained_fraction,
        frozen_fraction=frozen_fraction,
        shard=shard,
    )


@lru_cache(maxsize=64)
def _blocks_by_stage(model: ModelConfig, num_stages: int) -> list[Blocks]:
    return [Counter(map(model.layer, layers)) for layers in stage_layers(model, num_stages)]


def _largest_block_elements(workload: Workload) -> int:
    specs = _blocks_by_stage(workload.model, 1)[0]
    return max(block_parameters(workload.model, {spec: 1}, *workload.tensor_and_expert_sizes) for spec in specs)


def _embedding_elements(workload: Workload) -> float:
    return workload.model.vocab_rows * workload.model.hidden_size / workload.parallel.model_parallel_size


def _largest_module_elements(workload: Workload) -> float:
    """Return the size of the largest block or of the embedding. A module's gradients all appear at once."""
    return max(_largest_block_elements(workload), _embedding_elements(workload))


# Weights and optimizer state


def _weight_bytes(workload: Workload, counts: _ParameterCounts) -> tuple[float, float]:
    """Return the bytes of weights on the GPU and on the host."""
    on_gpu, on_host = _trained_weight_bytes(workload, counts.trained, counts.shard)
    frozen = counts.frozen_fraction * counts.local * element_bytes(workload.compute)
    on_gpu += frozen
    if workload.saves_in_background:
        on_host += frozen / workload.zero_ranks
    if workload.compute.fp8 and workload.parallel.zero_optimization.stage < 3:
        # FP8 keeps two casts of each weight for a step, one by rows and one by columns.
        on_gpu += 2 * (counts.in_blocks - counts.in_routed_experts)
    return on_gpu, on_host


def _trained_weight_bytes(workload: Workload, local: int, shard: float) -> tuple[float, float]:
    zero = workload.parallel.zero_optimization
    element = element_bytes(workload.compute)
    if zero.stage < 3:
        if zero.offload_optimizer.device != "cpu":
            return local * element, 0
        # Offload copies the updated shard back through a host buffer, one parameter group at a time.
        group: float = local
        if workload.optimizer.optimizer.type != "muon":
            group = min(local, max(OFFLOAD_GROUP, _largest_module_elements(workload)))
        return local * element, shard * group / local * element

    max_live = zero.stage3_max_live_parameters
    if max_live is None:
        max_live = _MAX_LIVE_PARAMETERS
    gathered = min(local, max(max_live, _largest_module_elements(workload)))
    if zero.offload_param.device == "cpu":
        return gathered * element, shard * element
    if shard >= local:  # the shard is everything, so nothing is gathered
        return shard * element, 0
    return (shard + gathered) * element, 0


def _optimizer_bytes(workload: Workload, counts: _ParameterCounts) -> tuple[float, float]:
    """Return the bytes of fp32 master weights and moments, on the GPU and on the host."""
    zero = workload.parallel.zero_optimization
    optimizer = workload.optimizer.optimizer
    moments = 2.0
    if optimizer.type == "sgd":
        moments = 1 if optimizer.params.momentum else 0
    elif optimizer.type == "lion":
        moments = 1
    elif optimizer.type == "muon":  # one moment in the blocks, and Adam's two elsewhere
        moments = 2 - counts.in_blocks / counts.local
    state = counts.shard * (FP32 * (1 + moments))

    snapshot = state if workload.saves_in_background else 0
    if zero.offload_optimizer.device == "cpu":
        return 0, state + snapshot
    if zero.is_native and workload.compute.precision == "fp32":  # the weights are their own master copy
        return state - counts.shard * FP32, snapshot
    return state, snapshot


# Gradients


@dataclass(frozen=True)
class _GradientBytes:
    persistent: float
    """On the GPU throughout a step."""
    reducing: float = 0
    """Added while a block's gradients are reduced."""
    at_end: float = 0
    """Added at the end of the step, when the activations are gone."""
    on_host: float = 0


def _gradient_bytes(workload: Workload, counts: _ParameterCounts) -> _GradientBytes:
    zero = workload.parallel.zero_optimization
    if zero.is_native:
        return _native_zero_gradients(workload, counts.trained, counts.shard)
    if zero.stage == 3:
        return _zero3_gradients(workload, counts.trained, counts.shard)
    return _offloaded_gradients(workload, counts.trained, counts.shard)


def _unreduced_gradient_bytes(workload: Workload) -> float:
    """Return the bytes of a block's new gradients, and of a tied head's, which waits for the embedding's."""
    elements: float = _largest_block_elements(workload)
    if workload.model.ties_head:
        elements += _embedding_elements(workload)
    return elements * element_bytes(workload.compute)


def _native_zero_gradients(workload: Workload, local: int, shard: float) -> _GradientBytes:
    """Count for Deepy's own ZeRO-1 and ZeRO-2."""
    model = workload.model
    parallel = workload.parallel
    zero = parallel.zero_optimization
    reduce_element = FP32  # bytes, in the dtype that gradients are reduced in
    if parallel.communication_data_type not in (None, "fp32"):
        reduce_element = 2
    up_projections = 2 if model.gated else 1

    largest_matrix = model.hidden_size * model.mlp_width / parallel.model_parallel_size
    if expert_layers(model):  # one projection of all local experts is a single stacked tensor
        stacked = routed_parameters(model, *workload.tensor_and_expert_sizes) / (up_projections + 1)
        largest_matrix = max(largest_matrix, stacked)

    update = 0.0
    if workload.optimizer.optimizer.type == "muon":
        # Muon holds about four copies of a batch of matrices, which all have one shape.
        same_shape = shard * up_projections * largest_matrix / _largest_block_elements(workload)
        update = min(MUON_BATCH, same_shape) * 4 * FP32

    if zero.keeps_whole_gradients(workload.zero_ranks):
        cast_for_reduction = 0
        if reduce_element < FP32 and workload.zero_ranks > 1:
            cast_for_reduction = local * reduce_element
        return _GradientBytes(persistent=local * FP32, at_end=max(cast_for_reduction, update))

    # One reduction is always in flight, and the next begins before it ends. A bucket holds at least one tensor.
    bucket = min(max(zero.bucket_elements(workload.zero_ranks), largest_matrix), local)
    largest_bucket = max(bucket, _embedding_elements(workload))
    last_reduction = largest_bucket * element_bytes(workload.compute) + bucket * reduce_element
    return _GradientBytes(
        persistent=shard * FP32 + largest_bucket * reduce_element,
        reducing=bucket * reduce_element,
        at_end=max(last_reduction, update),
    )


def _offloaded_gradients(workload: Workload, local: int, shard: float) -> _GradientBytes:
    """Count for DeepSpeed's ZeRO-1 and ZeRO-2 with the optimizer offloaded."""
    zero = workload.parallel.zero_optimization
    element = element_bytes(workload.compute)
    bucket = min(zero.reduce_bucket_size or DEEPSPEED_BUCKET, local)
    if zero.stage != 2:
        num_buffers = 2 if zero.overlap_comm else 1
        return _GradientBytes(
            persistent=local * FP32 + bucket * FP32 * num_buffers, at_end=shard * FP32, on_host=shard * FP32
        )

    # 16-bit gradients are accumulated in an fp32 shard on the GPU.
    accumulator = 0 if element == FP32 else shard * FP32
    num_buffers = 1 if zero.overlap_comm is False else 2
    last_reduction = max(bucket, _embedding_elements(workload)) * (element + FP32)
    return _GradientBytes(
        persistent=accumulator + bucket * element * num_buffers,
        reducing=bucket * FP32,
        at_end=max(last_reduction, accumulator / 2),
        on_host=shard * FP32,
    )


def _zero3_gradients(workload: Workload, local: int, shard: float) -> _GradientBytes:
    """Count for DeepSpeed's ZeRO-3."""
    zero = workload.parallel.zero_optimization
    bucket = min(zero.reduce_bucket_size or DEEPSPEED_BUCKET, local)
    last_reduction = max(bucket, _largest_module_elements(workload)) * (element_bytes(workload.compute) + FP32)
    if zero.offload_optimizer.device == "cpu":
        # The host holds the running sum, and the copy that the update reads.
        return _GradientBytes(
            persistent=bucket * FP32, reducing=bucket * FP32, at_end=last_reduction, on_host=2 * shard * FP32
        )
    update = min(shard, zero.sub_group_size or _SUB_GROUP_SIZE) * FP32
    return _GradientBytes(
        persistent=(shard + bucket) * FP32, reducing=bucket * FP32, at_end=max(last_reduction, update)
    )
