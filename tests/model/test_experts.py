"""The mixture of experts, against `transformers` and against its definition."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock, load_balancing_loss_func

from megatron.config.build import build_config
from megatron.kernels import grouped_matmul
from megatron.kernels.linear import attach_gradient_sum, gradient_sum
from megatron.model import LanguageModel
from megatron.model.branch import SequenceContext
from megatron.model.load_balancing import LoadBalancer
from megatron.model.moe import RoutedContext, sinkhorn_offsets

CPU = torch.device("cpu")
BASE = {
    "num_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "padded_vocab_size": 50,
    "moe_num_experts": 8,
    "moe_top_k": 3,
    "moe_ffn_hidden_size": 24,
    "moe_router_type": "topk",
    "activation": "swiglu",
}
QWEN = {"moe_shared_ffn_hidden_size": 10, "moe_shared_expert_gate": True}
DEEPSEEK = {
    "moe_router_score": "sigmoid",
    "moe_renormalize": True,
    "moe_routed_scale": 2.5,
    "moe_num_groups": 4,
    "moe_top_groups": 2,
    "moe_choice_bias": True,
    "moe_shared_ffn_hidden_size": 48,
}


def build(**keys):
    config, _ = build_config(BASE | keys)
    torch.manual_seed(0)
    return LanguageModel(config.model, config.compute).materialize(lambda _, spec: 0.3 * torch.randn(spec.shape))


def routed(model, loss_weights, choices=None):
    balancer = LoadBalancer(model, CPU)
    if choices is not None:
        balancer.continue_from(choices)
    balancer.start_step([loss_weights], factor=1.0)
    return balancer, RoutedContext(routing=balancer.routing(loss_weights)[0])


def their_block(keys):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 24, "num_experts_per_tok": 3}
    if keys is QWEN:
        return Qwen2MoeSparseMoeBlock(
            transformers.Qwen2MoeConfig(**sizes, num_experts=8, shared_expert_intermediate_size=10)
        )
    return DeepseekV3MoE(
        transformers.DeepseekV3Config(**sizes, n_routed_experts=8, n_group=4, topk_group=2, n_shared_experts=2)
    )


def under_their_names(ours, shared):
    names = {"gate.weight": "router.weight", "gate.e_score_correction_bias": "router.bias"}
    names |= {"experts.down_proj": "experts.down.weight", "shared_expert_gate.weight": "shared_gate.weight"}
    names |= {f"{shared}.{part}_proj.weight": f"shared.{part}.weight" for part in ("gate", "up", "down")}
    joined = torch.cat([ours["experts.gate.weight"], ours["experts.up.weight"]], 1)
    return {"experts.gate_up_proj": joined} | {name: ours[own] for name, own in names.items() if own in ours}


@pytest.mark.parametrize(("grouped_products", "length"), [(True, 9), (True, 32), (False, 9)])
@pytest.mark.parametrize(("keys", "shared"), [(QWEN, "shared_expert"), (DEEPSEEK, "shared_experts")])
def test_a_layer_and_its_gradients_match_transformers(keys, shared, grouped_products, length):
    ours, theirs = build(**keys, grouped_products=grouped_products).blocks["0"].mlp, their_block(keys)
    theirs.load_state_dict(under_their_names(ours.state_dict(), shared))
    inputs, incoming = torch.randn(2, length, 16, requires_grad=True), torch.randn(2, length, 16)
    results = []
    for output in (ours(inputs, SequenceContext()), theirs(inputs)):
        output.backward(incoming)
        results.append((output, inputs.grad))
        inputs.grad = None
    torch.testing.assert_close(*results)
    gradients = {name: value.grad for name, value in ours.named_parameters() if value.requires_grad}
    expected = {name: value.grad for name, value in theirs.named_parameters()}
    torch.testing.assert_close(under_their_names(gradients, shared), expected, atol=1e-4, rtol=1e-5)


def neox_sinkhorn(logits):
    cost, (tokens, experts) = logits.exp(), logits.shape
    columns = 1 / (experts * cost.sum(0))
    for _ in range(3):
        rows = (1 / tokens) / (cost @ columns)
        columns = (1 / experts) / (cost.T @ rows)
    return rows[:, None] * cost * columns


@pytest.mark.parametrize("chosen", [1, 2])
def test_gpt_neoxs_mixture_matches_its_definition_sample_by_sample(chosen):
    model = build(moe_router_type="sinkhorn", moe_top_k=chosen, activation="gelu", moe_use_bias=True)
    layer, inputs, lengths = model.blocks["0"].mlp, torch.randn(3, 30, 16) + 0.5, (30, 17, 0)
    up, down = layer.experts.up, layer.experts.down

    def defined(tokens, training):
        logits = tokens @ layer.router.weight.T
        scores = logits.sigmoid() if chosen == 1 else logits.softmax(-1)
        picks = (neox_sinkhorn(logits) if training else logits).topk(chosen).indices
        return torch.stack(
            [
                sum(row[e] * (down.weight[e] @ F.gelu(up.weight[e] @ token + up.bias[e]) + down.bias[e]) for e in pick)
                for token, row, pick in zip(tokens, scores, picks, strict=True)
            ]
        )

    trained = layer(inputs, routed(model, (torch.arange(30) < torch.tensor(lengths)[:, None]).float())[1])
    assert trained.isfinite().all()
    for sample, length in enumerate(lengths[:2]):
        torch.testing.assert_close(trained[sample, :length], defined(inputs[sample, :length], True))
    torch.testing.assert_close(layer(inputs, SequenceContext())[0], defined(inputs[0], False))
    assert not torch.allclose(trained[0], defined(inputs[0], False))
    assert sinkhorn_offsets(300 * torch.randn(1, 30, 8), torch.ones(1, 30)).isfinite().all()


def test_the_routers_losses_match_transformers_and_count_prompts_but_not_padding():
    model = build(moe_loss_coeff=0.7, moe_z_loss_coeff=0.2)
    layer, inputs = model.blocks["0"].mlp, torch.randn(2, 9, 16)
    loss_weights = torch.tensor([[0, 0, 1, 1, 1, 0, 0, 0, 0], [0, 1, 1, 0, 1, 1, 1, 1, 1]]).float()
    real = torch.tensor([[1] * 5 + [0] * 4, [1] * 9])
    choices = None
    for _ in range(2):  # the second step weighs by the first one's load, which is its own too
        layer.zero_grad()
        balancer, context = routed(model, loss_weights, choices)
        layer(inputs, context).backward(torch.zeros(2, 9, 16))
        measured, choices = balancer.finish_step(), balancer.last_choices
    logits = inputs.flatten(0, 1) @ layer.router.weight.T
    balance = load_balancing_loss_func((logits,), 8, 3, real) / 3
    z_loss = logits[real.flatten() > 0].logsumexp(-1).square().mean()
    (expected,) = torch.autograd.grad(0.7 * balance + 0.2 * z_loss, layer.router.weight)
    torch.testing.assert_close(layer.router.weight.grad, expected)
    assert choices == [logits[real.flatten() > 0].topk(3).indices.flatten().bincount(minlength=8).tolist()]
    assert measured.z_loss.item() / 14 == pytest.approx(z_loss.item())


@pytest.mark.parametrize(
    "keys",
    [{}, {"recompute_granularity": "selective"}, {"checkpoint_num_layers": 2}, {"checkpoint_in_cpu": True}],
    ids=str,
)
def test_recomputation_replays_the_jitter_and_counts_once(keys):
    def step(**more):
        model = build(num_layers=2, moe_z_loss_coeff=0.1, moe_choice_bias=True, **{"moe_jitter_eps": 0.5, **more})
        tokens, weights, balancer = torch.randint(50, (2, 9)), torch.ones(2, 9), LoadBalancer(model, CPU)
        balancer.start_step([weights], factor=1.0)
        model.loss(model.hidden_states(tokens, routing=balancer.routing(weights)), tokens, weights)[0].backward()
        before = model.blocks["1"].mlp.router.bias.clone()
        choices = balancer.finish_step().choices
        torch.testing.assert_close(
            model.blocks["1"].mlp.router.bias - before, 0.001 * (54 / 8 - choices[1]).sign().float()
        )
        return choices, [value.grad for value in model.parameters() if value.requires_grad]

    plain = step()
    assert plain[0].sum(1).tolist() == [54, 54]
    torch.testing.assert_close(step(checkpoint_activations=True, **keys), plain, atol=0, rtol=0)
    assert not torch.equal(step(moe_jitter_eps=None)[0], plain[0])


@pytest.mark.parametrize("with_sums", [True, False])
@pytest.mark.parametrize("as_on_a_gpu", [True, False])
def test_grouped_matmuls_match_the_loop_with_idle_experts_and_with_no_token(monkeypatch, as_on_a_gpu, with_sums):
    monkeypatch.setattr(grouped_matmul, "grouped_kernel", lambda *_: torch._grouped_mm if as_on_a_gpu else None)
    for count in (70, 7, 0):
        results = []
        for grouped_products in (True, False):
            experts = build(grouped_products=grouped_products, moe_use_bias=True).blocks["0"].mlp.experts
            for parameter in experts.parameters() if with_sums else ():
                attach_gradient_sum(parameter, torch.ones_like(parameter))
            tokens, scores = torch.randn(count, 16, requires_grad=True), torch.rand(count, 2, requires_grad=True)
            choices = torch.tensor([1, 2, 5, 6])[torch.rand(count, 4).topk(2).indices]
            output = experts(tokens, choices, scores)
            output.backward(torch.randn(count, 16))
            parts = [(value.grad, gradient_sum(value)) for value in experts.parameters()]
            results.append([output, tokens.grad, scores.grad, *(sum(x for x in two if x is not None) for two in parts)])
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("method", ["orthogonal", "xavier_uniform"])
def test_each_expert_starts_as_a_matrix_of_its_own(method):
    config = build(init_method=method, ffn_hidden_size=24, num_layers=2, moe_first_layer=1).config
    weights = LanguageModel(config).initialize(0).canonical_parameters()
    stack, dense = weights["blocks.1.mlp.experts.up.weight"], weights["blocks.0.mlp.up.weight"]
    assert not torch.equal(stack[0], stack[1])
    torch.testing.assert_close(stack.norm(dim=(1, 2)), dense.norm().expand(8), rtol=0.1, atol=0)
