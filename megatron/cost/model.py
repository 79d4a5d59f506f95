"""What a block costs: its two branches, and the norms and dropout around them.

A model's parameters and FLOPs, counted without building it, and the split of its layers into pipeline stages.

`tensor` and `expert` are the tensor-parallel and expert-parallel sizes.
"""

import heapq
import math
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate, pairwise

from megatron.config.architecture import expert_layers
from megatron.config.schema.layers import ATTENTION, MLP, MOE, NONE, LayerSpec
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import ParallelConfig
from megatron.cost import layers, recurrent
from megatron.cost.layers import (
    Cost,
    CostFunction,
    MicroBatch,
    attention_cost,
    element_bytes,
    mlp_cost,
    norm_parameters,
    routed_parameters,
)

MIXERS: dict[str, CostFunction] = {ATTENTION: attention_cost, **recurrent.MIXERS}
FEED_FORWARDS: dict[str, CostFunction] = {
    MLP: mlp_cost,
    NONE: lambda *_: Cost(),
    **layers.MOE_FEED_FORWARDS,
    **recurrent.FEED_FORWARDS,
}


def block_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """A user's own class counts as the attention or MLP that it stands in for."""
    model = batch.model
    mixer = MIXERS.get(spec.mixer, attention_cost)(spec, batch)
    ffn = FEED_FORWARDS.get(spec.feed_forward, mlp_cost)(spec, batch)
    branches = 1 if spec.feed_forward == NONE else 2

    norms = branches
    norm_inputs = branches * batch.residual
    if model.gpt_j_residual:  # parallel branches read the same residual stream
        norm_inputs = batch.residual
        if model.gpt_j_tied:
            norms = 1
    norm_outputs = norms * batch.whole
    if model.norm_placement == "both":  # post-norm alone stores as much as pre-norm
        norms *= 2
        norm_inputs *= 2

    dropout_masks = 0.0
    if model.hidden_dropout > 0:
        dropout_masks = branches * batch.residual / element_bytes(batch.compute)  # a byte for each element

    return Cost(
        parameters=mixer.parameters + ffn.parameters + norms * norm_parameters(model, model.hidden_size),
        flops=mixer.flops + ffn.flops,
        stored=mixer.stored + ffn.stored + norm_inputs + norm_outputs + dropout_masks,
        kept=mixer.kept + ffn.kept,
        # The feed-forward's backward pass comes first, and frees what it stored, its input too.
        gradients=max(ffn.gradients, mixer.gradients - ffn.stored - batch.whole),
    )


Blocks = Mapping[LayerSpec, int]
"""How many blocks there are of each kind."""


def total_parameters(model: ModelConfig) -> int:
    return stage_parameters(model, Counter(model.layers), first=True, last=True)


def non_embedding_parameters(model: ModelConfig) -> int:
    return block_parameters(model, Counter(model.layers)) + norm_parameters(model, model.hidden_size)


def inactive_parameters(model: ModelConfig) -> int:
    """The inactive parameters of an MoE: those of the experts that a token is not routed to."""
    one_expert = routed_parameters(model) // model.moe_num_experts
    return len(expert_layers(model)) * (model.moe_num_experts - model.moe_top_k) * one_expert


def expert_parameters(model: ModelConfig, blocks: Blocks, tensor: int = 1, expert: int = 1) -> int:
    """The routed experts' part of `block_parameters`."""
    moe_layers = sum(count for spec, count in blocks.items() if spec.feed_forward == MOE)
    return moe_layers * routed_parameters(model, tensor, expert)


def stage_parameters(
    model: ModelConfig, blocks: Blocks, first: bool, last: bool, tensor: int = 1, expert: int = 1
) -> int:
    """What the fullest rank of a pipeline stage holds. A tied head on a stage of its own is a second copy."""
    vocab_shard = math.ceil(model.vocab_rows / tensor)
    count = block_parameters(model, blocks, tensor, expert)
    if first:
        count += vocab_shard * model.hidden_size
        if model.pos_emb == "learned":
            count += model.max_position_embeddings * model.hidden_size
        count += model.relative_position_weights // tensor
    if last:
        count += norm_parameters(model, model.hidden_size)
        if model.reward_head:
            count += model.hidden_size
        else:
            if model.no_weight_tying or not first:
                count += vocab_shard * model.hidden_size
            if model.use_bias_in_head:
                count += vocab_shard
    return count


def block_parameters(model: ModelConfig, blocks: Blocks, tensor: int = 1, expert: int = 1) -> int:
    batch = MicroBatch(model, parallel=ParallelConfig(model_parallel_size=tensor, moe_expert_parallel_size=expert))
    return sum(count * block_cost(spec, batch).parameters for spec, count in blocks.items())


def flops_per_token(model: ModelConfig, seq_length: int) -> float:
    """Forward and backward. Recomputation is not counted."""
    return _block_flops(model, seq_length) + _head_flops(model)


def stage_layers(model: ModelConfig, stages: int) -> list[range]:
    """Each stage's layers, balanced by matmul FLOPs: every further layer goes to the stage with the least work.

    The last stage also runs the head, which counts as its worth in average blocks.
    """
    extra_load = [0.0] * stages
    if model.num_layers:
        extra_load[-1] = _head_flops(model) * model.num_layers / _block_flops(model, seq_length=0)
    counts = [min(model.num_layers, 1)] * stages
    # A min-heap of (load, -stage). Ties go to later stages, which keep fewer micro-batches in flight.
    loads = sorted((counts[stage] + extra_load[stage], -stage) for stage in range(stages))
    for _ in range(model.num_layers - stages):
        stage = -loads[0][1]
        counts[stage] += 1
        heapq.heapreplace(loads, (counts[stage] + extra_load[stage], -stage))
    return [range(*bounds) for bounds in pairwise(accumulate(counts, initial=0))]


def _block_flops(model: ModelConfig, seq_length: int) -> float:
    batch = MicroBatch(model, seq_length=seq_length)
    return sum(count * block_cost(spec, batch).flops for spec, count in Counter(model.layers).items())


def _head_flops(model: ModelConfig) -> int:
    outputs = 1 if model.reward_head else model.vocab_rows
    return 6 * model.hidden_size * outputs
