"""Count a model's parameters and FLOPs without building it, and divide its layers among pipeline stages.

The arguments `tensor` and `expert` are the tensor-parallel and expert-parallel sizes.
"""

import heapq
import math
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate, pairwise

from megatron.config.architecture import expert_layers
from megatron.config.schema.layers import ATTENTION, CHANNEL_MIX, DELTA_NET, MAMBA, MLP, MOE, NONE, RWKV, LayerSpec
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import ParallelConfig
from megatron.cost.layers import (
    Cost,
    CostFunction,
    MicroBatch,
    attention_cost,
    element_bytes,
    mlp_cost,
    moe_cost,
    norm_parameters,
    routed_parameters,
)
from megatron.cost.recurrent import channel_mix_cost, delta_net_cost, mamba_cost, time_mix_cost

MIXERS: dict[str, CostFunction] = {
    ATTENTION: attention_cost,
    MAMBA: mamba_cost,
    DELTA_NET: delta_net_cost,
    RWKV: time_mix_cost,
}
FEED_FORWARDS: dict[str, CostFunction] = {
    MLP: mlp_cost,
    MOE: moe_cost,
    CHANNEL_MIX: channel_mix_cost,
    NONE: lambda *_: Cost(),
}

Blocks = Mapping[LayerSpec, int]
"""How many blocks there are of each kind."""


def block_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """Return the cost of a block: its two branches, and the norms and dropout around them.

    A user's own class counts as the attention or MLP that it replaces.
    """
    model = batch.model
    mixer = MIXERS.get(spec.mixer, attention_cost)(spec, batch)
    ffn = FEED_FORWARDS.get(spec.feed_forward, mlp_cost)(spec, batch)
    branches = 1 if spec.feed_forward == NONE else 2

    norms = branches
    norm_inputs = branches * batch.residual_bytes
    if model.gpt_j_residual:  # parallel branches read the same residual stream
        norm_inputs = batch.residual_bytes
        if model.gpt_j_tied:
            norms = 1
    norm_outputs = norms * batch.hidden_bytes
    if model.norm_placement == "both":  # post-norm alone stores as much as pre-norm
        norms *= 2
        norm_inputs *= 2

    dropout_masks = 0.0
    if model.hidden_dropout > 0:
        dropout_masks = branches * batch.residual_bytes / element_bytes(batch.compute)  # a byte for each element

    return Cost(
        parameters=mixer.parameters + ffn.parameters + norms * norm_parameters(model, model.hidden_size),
        flops=mixer.flops + ffn.flops,
        stored=mixer.stored + ffn.stored + norm_inputs + norm_outputs + dropout_masks,
        kept=mixer.kept + ffn.kept,
        # The feed-forward's backward pass comes first, and frees what it stored, its input too.
        gradients=max(ffn.gradients, mixer.gradients - ffn.stored - batch.hidden_bytes),
    )


def total_parameters(model: ModelConfig) -> int:
    """Count the parameters of the whole model. A tied head counts once."""
    return stage_parameters(model, Counter(model.layers), first=True, last=True)


def non_embedding_parameters(model: ModelConfig) -> int:
    """Count the parameters of the blocks and the final norm."""
    return block_parameters(model, Counter(model.layers)) + norm_parameters(model, model.hidden_size)


def inactive_parameters(model: ModelConfig) -> int:
    """Count the parameters of the experts that a token is not routed to."""
    one_expert = routed_parameters(model) // model.moe_num_experts
    return len(expert_layers(model)) * (model.moe_num_experts - model.moe_top_k) * one_expert


def expert_parameters(model: ModelConfig, blocks: Blocks, tensor: int = 1, expert: int = 1) -> int:
    """Count the routed experts' part of `block_parameters`."""
    moe_layers = sum(count for spec, count in blocks.items() if spec.feed_forward == MOE)
    return moe_layers * routed_parameters(model, tensor, expert)


def stage_parameters(
    model: ModelConfig, blocks: Blocks, first: bool, last: bool, tensor: int = 1, expert: int = 1
) -> int:
    """Count the parameters on the fullest rank of a pipeline stage, which may be the `first`, the `last` or both.

    A tied head on another stage than the embedding is a second copy.
    """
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
    """Count the parameters of `blocks` on the fullest rank."""
    batch = MicroBatch(model, parallel=ParallelConfig(model_parallel_size=tensor, moe_expert_parallel_size=expert))
    return sum(count * block_cost(spec, batch).parameters for spec, count in blocks.items())


def flops_per_token(model: ModelConfig, seq_length: int) -> float:
    """Return the FLOPs of a token's forward and backward pass. Recomputation is not counted, as is usual for MFU."""
    return _block_flops(model, seq_length) + _head_flops(model)


def stage_layers(model: ModelConfig, stages: int) -> list[range]:
    """Return the layers of each pipeline stage, balanced greedily by matmul FLOPs.

    Every stage gets one layer, and each further layer goes to the stage with the least load. Load is measured in
    average blocks. The last stage starts with the load of the LM head.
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
