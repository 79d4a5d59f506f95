"""What a block costs: its two branches, and the norms and dropout around them."""

from megatron.config.cost import experts, recurrent
from megatron.config.cost.dense import attention_cost, mlp_cost
from megatron.config.cost.terms import Cost, CostOf, MicroBatch, element_bytes, norm_parameters
from megatron.config.layers import ATTENTION, MLP, NONE, LayerSpec

MIXERS: dict[str, CostOf] = {ATTENTION: attention_cost, **recurrent.MIXERS}
FEED_FORWARDS: dict[str, CostOf] = {
    MLP: mlp_cost,
    NONE: lambda *_: Cost(),
    **experts.FEED_FORWARDS,
    **recurrent.FEED_FORWARDS,
}


def block_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """A user's own class counts as the attention or MLP that it stands in for."""
    model = batch.model
    mixer, feed_forward = MIXERS.get(spec.mixer, attention_cost), FEED_FORWARDS.get(spec.feed_forward, mlp_cost)
    mixing, feeding = mixer(spec, batch), feed_forward(spec, batch)
    branches = 1 if spec.feed_forward == NONE else 2
    norms = 1 if model.gpt_j_residual and model.gpt_j_tied else branches
    norm_inputs = (1 if model.gpt_j_residual else branches) * batch.residual
    normed = norms * batch.whole
    if model.norm_placement == "both":  # after a branch alone, a norm stores as much as it would before it
        norms, norm_inputs = 2 * norms, 2 * norm_inputs
    dropout_masks = branches * batch.residual / element_bytes(batch.compute) * (model.hidden_dropout > 0)
    return Cost(
        parameters=mixing.parameters + feeding.parameters + norms * norm_parameters(model, model.hidden_size),
        flops=mixing.flops + feeding.flops,
        stored=mixing.stored + feeding.stored + norm_inputs + normed + dropout_masks,
        kept=mixing.kept + feeding.kept,
        # The feed-forward's backward pass comes first, and frees what it stored, its input too.
        gradients=max(feeding.gradients, mixing.gradients - feeding.stored - batch.whole),
    )
