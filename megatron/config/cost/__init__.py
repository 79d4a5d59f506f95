"""A model's weights and work, counted without building it, and their division among pipeline stages."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate, pairwise

from megatron.config.cost.block import block_cost
from megatron.config.cost.experts import routed_parameters
from megatron.config.cost.terms import MicroBatch, norm_parameters
from megatron.config.experts import MOE, expert_layers
from megatron.config.layers import LayerSpec
from megatron.config.model import ModelConfig
from megatron.config.parallel import ParallelConfig

Blocks = Mapping[LayerSpec, int]
"""How many blocks there are of each kind."""


def total_parameters(model: ModelConfig) -> int:
    return stage_parameters(model, Counter(model.layers), first=True, last=True)


def non_embedding_parameters(model: ModelConfig) -> int:
    return block_parameters(model, Counter(model.layers)) + norm_parameters(model, model.hidden_size)


def unchosen_parameters(model: ModelConfig) -> int:
    """Those of the experts that one token does not go to."""
    one_expert = routed_parameters(model) // model.moe_num_experts
    return len(expert_layers(model)) * (model.moe_num_experts - model.moe_top_k) * one_expert


def expert_parameters(model: ModelConfig, blocks: Blocks, tensor: int = 1, expert: int = 1) -> int:
    """The routed experts' part of `block_parameters`."""
    mixtures = sum(count for spec, count in blocks.items() if spec.feed_forward == MOE)
    return mixtures * routed_parameters(model, tensor, expert)


def stage_parameters(
    model: ModelConfig, blocks: Blocks, first: bool, last: bool, tensor: int = 1, expert: int = 1
) -> int:
    """What the fullest rank of a pipeline stage holds. A tied head on a stage of its own is a second copy."""
    rows = math.ceil(model.vocab_rows / tensor)
    count = block_parameters(model, blocks, tensor, expert)
    if first:
        positions = model.max_position_embeddings if model.pos_emb == "learned" else 0
        count += (rows + positions) * model.hidden_size + model.relative_position_weights // tensor
    if last:
        head = rows * (model.hidden_size * (model.no_weight_tying or not first) + model.use_bias_in_head)
        count += norm_parameters(model, model.hidden_size) + (model.hidden_size if model.reward_head else head)
    return count


def block_parameters(model: ModelConfig, blocks: Blocks, tensor: int = 1, expert: int = 1) -> int:
    batch = MicroBatch(model, parallel=ParallelConfig(model_parallel_size=tensor, moe_expert_parallel_size=expert))
    return sum(count * block_cost(spec, batch).parameters for spec, count in blocks.items())


def flops_per_token(model: ModelConfig, seq_length: int) -> float:
    """Forward and backward. Recomputation is not counted."""
    return _block_flops(model, seq_length) + _head_flops(model)


def stage_layers(model: ModelConfig, stages: int) -> list[range]:
    """Balance matrix-product work. The last stage also runs the head, which counts as its worth in mean blocks."""
    head = _head_flops(model) * model.num_layers / _block_flops(model, seq_length=0) if model.num_layers else 0
    counts = [min(model.num_layers, 1)] * stages
    # Ties go to later stages, which keep fewer micro-batches in flight.
    loads = sorted((counts[stage] + head * (stage == stages - 1), -stage) for stage in range(stages))
    for _ in range(model.num_layers - stages):
        stage = -loads[0][1]
        counts[stage] += 1
        heapq.heapreplace(loads, (counts[stage] + head * (stage == stages - 1), -stage))
    return [range(*bounds) for bounds in pairwise(accumulate(counts, initial=0))]


def _block_flops(model: ModelConfig, seq_length: int) -> float:
    batch = MicroBatch(model, seq_length=seq_length)
    return sum(count * block_cost(spec, batch).flops for spec, count in Counter(model.layers).items())


def _head_flops(model: ModelConfig) -> int:
    return 6 * model.hidden_size * (1 if model.reward_head else model.vocab_rows)
