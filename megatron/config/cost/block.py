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
