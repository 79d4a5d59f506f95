"""The recurrent mixers inside a model. tests/checkpoint compares whole models with `transformers`."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from megatron.config.schema.training import OptimizerConfig
from megatron.cost.layers import MicroBatch
from megatron.cost.model import flops_per_token, stage_parameters, total_parameters
from megatron.engine.optimizers import build_optimizer
from megatron.infer.generation import SamplingParams, generate_tokens
from megatron.model import KVCache, LanguageModel
from megatron.parallel.mesh import Axis, Mesh
from megatron.plan.memory import Activations
from tests.support.live_tensors import LiveTensors
from tests.support.recurrent import MODELS, ROWS, assert_near, config_of, perturbed_model, some_tokens

MIXERS = ["mamba", "delta", "rwkv"]


def with_gradients(model, hidden):
    incoming = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(2))
    return hidden.detach(), *torch.autograd.grad(hidden, list(model.parameters()), incoming.to(hidden.dtype))


def finch(weights, row, layers, width):
    """RWKV-6 as its paper defines it, on one token at a time."""

    def norm(x, name):
        return F.layer_norm(x, x.shape, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def time_mix(w, x, before, state):
        change = before - x
        codes = torch.tanh(w["blend_down"] @ (x + change * w["first_blend"])).view(5, -1)
        xw, xk, xv, xr, xg = (x + change * (w["blend"][i] + codes[i] @ w["blend_up"][i]) for i in range(5))
        decay = torch.exp(-torch.exp(w["decay"] + w["decay_up"] @ torch.tanh(w["decay_down"] @ xw)))
        r, k, v = w["receptance.weight"] @ xr, w["key.weight"] @ xk, w["value.weight"] @ xv
        pair = k.view(-1, width, 1) * v.view(-1, 1, width)
        read = r.view(-1, 1, width) @ (state + w["bonus"].view(-1, width, 1) * pair)
        normed = F.group_norm(read.view(1, -1), len(pair), w["norm_gain"], w["norm_bias"], 6.4e-4)[0]
        return w["out.weight"] @ (normed * F.silu(w["gate.weight"] @ xg)), decay.view(-1, width, 1) * state + pair

    def channel_mix(w, x, before):
        xk, xr = (x + (before - x) * blend for blend in w["blend"])
        return torch.sigmoid(w["receptance.weight"] @ xr) * (w["value.weight"] @ F.relu(w["key.weight"] @ xk) ** 2)

    def under(prefix):
        return {name.removeprefix(prefix): value for name, value in weights.items()}

    memory, outputs = [(0, 0, 0)] * layers, []
    for token in row:
        x = weights["embed.weight"][token]
        for layer, (time_before, channel_before, state) in enumerate(memory):
            for_time = norm(x, f"blocks.{layer}.attention_norm")
            mixed, state = time_mix(under(f"blocks.{layer}.attention."), for_time, time_before, state)
            for_channel = norm(x + mixed, f"blocks.{layer}.mlp_norm")
            x = x + mixed + channel_mix(under(f"blocks.{layer}.mlp."), for_channel, channel_before)
            memory[layer] = for_time, for_channel, state
        outputs.append(norm(x, "final_norm"))
    return torch.stack(outputs)


def test_rwkv_is_its_definition_token_by_token():
    model, tokens = perturbed_model("rwkv", recurrence_span_tokens=64), some_tokens(75)
    weights = {name: weight.double() for name, weight in model.canonical_parameters().items()}
    expected = torch.stack([finch(weights, row, layers=2, width=12) for row in tokens])
    assert_near(with_gradients(model, model.hidden_states(tokens)), with_gradients(model, expected))


@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.parametrize("name", MIXERS)
def test_packed_documents_are_computed_as_if_each_were_alone(name, chunked):
    model, tokens = perturbed_model(name, chunked_recurrence=chunked, recurrence_span_tokens=64), some_tokens(80)
    lengths = [[1, 2, 29, 32, 16], [70, 10]]  # borders inside a chunk, between chunks and between spans
    segments = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in lengths])
    alone = [
        torch.cat([model.hidden_states(document[None])[0] for document in row.split(sizes)])
        for row, sizes in zip(tokens, lengths, strict=True)
    ]
    packed = model.hidden_states(tokens, segment_ids=segments)
    assert_near(with_gradients(model, packed), with_gradients(model, torch.stack(alone)))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_cache_of_constant_size_continues_padded_rows(name):
    model, tokens = perturbed_model(name, recurrence_span_tokens=32), some_tokens(90)
    for padding in (0, 37):
        cache, pieces, sizes = KVCache(2, 90), [], set()
        cache.start_batch([0, padding])
        for piece in tokens.split([1, 2, 45, 1, 1, 39, 1], 1):
            pieces.append(model.hidden_states(piece, cache=cache))
            sizes.add(sum(state.untyped_storage().nbytes() for state in cache.states.values()))
        cached = torch.cat(pieces, 1)
        expected = model.hidden_states(tokens[:1])[0], model.hidden_states(tokens[1:, padding:])[0]
        torch.testing.assert_close((cached[0], cached[1, padding:]), expected, atol=1e-4, rtol=0)
        assert len(sizes) == 1
    prompts = [tokens[0, :40].tolist(), [7]]
    options = {"max_new_tokens": 6, "eod_id": 3, "sampling": SamplingParams(banned_ids=(3,)), "vocab_size": ROWS}
    one_by_one = [generate_tokens(model, [prompt], recompute=True, **options)[0] for prompt in prompts]
    assert generate_tokens(model, prompts, **options) == one_by_one


@pytest.mark.parametrize("name", MIXERS)
def test_bfloat16_stays_near_fp32(name):
    half, whole, tokens = perturbed_model(name, torch.bfloat16), perturbed_model(name), some_tokens(100)
    whole.load_state_dict(half.state_dict())
    found, expected = (with_gradients(model, model.hidden_states(tokens)) for model in (half, whole))
    assert_near(found[:1], expected[:1], share=0.04)
    # All together, since RWKV's norm magnifies any rounding in the gradient of a first token's bonus.
    assert_near(*([torch.cat([part.flatten() for part in parts[1:]])] for parts in (found, expected)), share=0.1)


@pytest.mark.compiled
def test_each_kind_of_block_is_one_graph_that_never_waits_for_the_device():
    from torch._dynamo.backends.common import aot_autograd

    graphs, tokens, segments = [], some_tokens(70), (torch.arange(70) > 40).int().repeat(2, 1)

    def keep(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    torch.compiler.reset()
    model = perturbed_model("hybrid", attention_config=["mamba", "gated_delta_net", "mamba", "rwkv"])
    expected = with_gradients(model, model.hidden_states(tokens, segment_ids=segments))
    model.compile_blocks(aot_autograd(fw_compiler=keep))
    assert_near(with_gradients(model, model.hidden_states(tokens, segment_ids=segments)), expected)
    assert len(graphs) == 6  # forward and backward
    assert all(graph.count("deepy.recurrence") == 1 for graph in graphs)
    assert not any(word in graph for graph in graphs for word in ("_local_scalar_dense", "nonzero"))


def test_the_initial_weights_are_the_papers():
    weights = LanguageModel(config_of("hybrid").model).initialize(0).canonical_parameters()
    mamba, delta, _, rwkv = (
        {name.removeprefix(f"blocks.{layer}.attention."): value.detach() for name, value in weights.items()}
        for layer in range(4)
    )
    torch.testing.assert_close(mamba["A_log"].exp(), torch.arange(1.0, 6).repeat(48, 1))
    assert mamba["D"].eq(1).all() and 0.6 < mamba["dt_proj.weight"].abs().max() <= 2**-0.5
    steps = F.softplus(torch.cat([mamba["dt_proj.bias"], delta["dt_bias"]]))
    assert 0.001 <= steps.min() < 0.002 and 0.05 < steps.max() <= 0.1
    assert delta["A_log"].exp().max() <= 16 and len(delta["A_log"].unique()) == 4
    assert rwkv["decay"][[0, -1]].tolist() == [-6, -1]
    assert rwkv["bonus"][[0, -1]].tolist() == pytest.approx([1, -0.1])
    assert rwkv["blend"][:, 16].tolist() == pytest.approx([0.1591, 0.1591, -0.1409, 0.0830, 0.0830], abs=1e-4)
    assert not rwkv["blend_down"].any() and 0 < rwkv["blend_up"].abs().max() <= 0.01


def test_only_large_matrices_take_muon_and_no_time_constant_decays():
    model = perturbed_model("hybrid")
    names = {weight: name.split(".", 2)[-1] for name, weight in model.canonical_parameters().items()}
    config = OptimizerConfig.model_validate({"optimizer": {"type": "muon"}, "weight_decay": 0.1})
    groups = build_optimizer(model, config, allow_apex=False).param_groups
    adam, decayed = (
        {names[weight].removesuffix(".weight") for group in groups if wanted(group) for weight in group["params"]}
        for wanted in (lambda group: group["weight_decay"] and not group["muon"], lambda group: group["weight_decay"])
    )
    small = {f"attention.{name}" for name in ("conv", "x_proj", "dt_proj", "strength", "decay")}
    assert adam == {"weight", *small}  # and the embedding
    large = {f"attention.{name}" for name in ("up", "gate", "out", "qkv", "key", "value", "receptance")}
    assert decayed - adam == large | {f"mlp.{name}" for name in ("up", "down", "key", "value", "receptance")}


@pytest.mark.parametrize(
    "keys", [{}, {"mamba_use_bias_in_conv": False, "mamba_use_bias_in_x_proj": False, "gpt_j_residual": True}], ids=str
)
def test_the_formulas_count_what_the_model_declares(keys):
    model = config_of("hybrid", **keys).model
    for tensor in (1, 2):
        specs = LanguageModel(model, mesh=Mesh(tensor=Axis(tensor, tensor - 1))).shard_specs()
        held = sum(spec.local_size for spec in specs.values())
        assert stage_parameters(model, Counter(model.layers), True, True, tensor) == held
    assert flops_per_token(model, 0) == pytest.approx(6 * total_parameters(model), rel=0.05)


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("name", MIXERS)
def test_the_memory_estimate(name, recomputed, monkeypatch):
    for key in ("scan_scratch_elements", "delta_scratch_elements", "wkv_scratch_elements"):  # unseen by LiveTensors
        monkeypatch.setattr(f"megatron.cost.recurrent.{key}", lambda *sizes: 1e-3)
    keys = {"recurrence_span_tokens": 32, "loss_chunk_tokens": 32, "checkpoint_activations": recomputed}
    model, tokens = perturbed_model(name, **keys), some_tokens(256)
    estimate = Activations(
        MicroBatch(model.config, model.compute, samples=2, seq_length=256), Counter(model.config.layers)
    )
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    with LiveTensors(existing=model.parameters()) as live:
        hidden = model.hidden_states(tokens)
        stored = live.now - 2 * hidden.nbytes  # both sides of the final norm count towards the head
        model.loss(hidden, tokens, torch.ones(tokens.shape))[0].backward()
    assert estimate.stored() == pytest.approx(stored, rel=0.05)
    assert estimate.stored() + max(estimate.working(), estimate.head()) == pytest.approx(live.peak, rel=0.15)
