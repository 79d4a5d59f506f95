"""The keys of a mixture of experts, and what is counted and planned from them."""

import json
from collections import Counter

import pytest
import torch

from megatron.config.architecture import expert_layers
from megatron.config.build import build_config
from megatron.config.layout import count_replicas, min_world_size, plan_batch
from megatron.config.validate import moe_training_advice
from megatron.cost.layers import MicroBatch
from megatron.cost.model import flops_per_token, stage_parameters
from megatron.messages import UserError
from megatron.model import LanguageModel
from megatron.model.load_balancing import LoadBalancer
from megatron.parallel.mesh import Axis, Mesh
from megatron.plan.memory import Activations
from megatron.run.cli import main
from tests.support.layouts import MODELS
from tests.support.live_tensors import LiveTensors

DENSE = {
    "num_layers": 6,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "padded_vocab_size": 200,
    "pos_emb": "rotary",
}
TOP_K = {"moe_router_type": "topk"}


def build(**keys):
    return build_config(DENSE | {"moe_num_experts": 8} | keys)


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"moe_expert_interval": 4}, [0, 4]),
        ({"moe_expert_interval": 2, "moe_first_layer": 1}, [1, 3, 5]),
        ({"mlp_config": ["mlp", "moe", "mlp"]}, [1, 4]),
        ({"moe_num_experts": None, "num_experts": 4, "expert_interval": 3}, [0, 3]),
    ],
)
def test_which_blocks_have_experts(keys, layers):
    config, notices = build(**keys)
    assert (expert_layers(config.model), notices) == (layers, [])


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"moe_top_k": 9}, "at most 8"),
        ({"moe_first_layer": 6}, "no block has experts"),
        ({"moe_num_experts": 1, "mlp_config": ["moe"]}, "needs experts"),
        ({**TOP_K, "moe_num_groups": 3}, "Numbers that work: 1, 2, 4"),
        ({**TOP_K, "moe_num_groups": 4, "moe_top_k": 3}, "the 2 experts in the best groups"),
        ({**TOP_K, "moe_top_groups": 2}, "more than `moe_num_groups`"),
        ({"moe_choice_bias": True}, "moe_router_type: topk"),
        ({"moe_expert_parallel_size": 3}, "Sizes that work: 1, 2, 4, 8"),
        ({"moe_expert_parallel_size": 4, "model_parallel_size": 4}, r"Sizes that work: 1, 2\."),
        ({"moe_expert_parallel_size": 2, "zero_optimization": {"stage": 3}}, "stage 1 or 2 without offload"),
        ({"moe_expert_parallel_size": 2, "zero_optimization": {"stage": 2, "cpu_offload": True}}, "without offload"),
        ({"moe_jitter_eps": 1}, "moe_jitter_eps"),
        ({"moe_type": "deepspeed"}, "`moe_type: deepspeed`"),
        ({"moe_token_dropping": True}, "drops no token"),
        ({"moe_glu": True}, "gated `activation`"),
    ],
)
def test_refusals(keys, pattern):
    with pytest.raises(UserError, match=pattern):
        build(**keys)


def test_inactive_keys_are_named_and_a_dense_model_has_no_expert_ranks():
    config, notices = build(moe_num_experts=1, moe_top_k=2, moe_expert_parallel_size=2, moe_type="deepspeed")
    assert notices == ["ignored (only for a model with experts): moe_type, moe_expert_parallel_size, moe_top_k"]
    assert config.parallel.moe_expert_parallel_size == 1
    notices = " ".join(build(moe_min_capacity=2, expert_interval=1, moe_shared_expert_gate=True, mlp_tile_tokens=8)[1])
    for text in ("moe_min_capacity", "moe_shared_expert_gate", "mlp_tile_tokens"):
        assert text in notices
    assert moe_training_advice(build()[0].model) == []
    assert moe_training_advice(build(**TOP_K, moe_loss_coeff=0)[0].model) == []
    assert len(moe_training_advice(build(**TOP_K, moe_renormalize=True)[0].model)) == 2


def test_a_config_with_retired_keys_has_that_gpt_neoxs_interval():
    assert build(moe_min_capacity=2)[0].model.moe_expert_interval == 2
    for keys in ({}, {"moe_min_capacity": 2, "expert_interval": 1}, {"moe_min_capacity": 2, "moe_expert_interval": 1}):
        assert build(**keys)[0].model.moe_expert_interval == 1


def test_expert_ranks_are_data_and_context_ranks():
    config, _ = build(moe_expert_parallel_size=4, context_parallel_size=2, pipe_parallel_size=3, train_batch_size=6)
    assert min_world_size(config.training, config.parallel) == 12
    with pytest.raises(UserError, match="multiple of 12"):
        count_replicas(config.parallel, 18)
    with pytest.raises(UserError, match="Run on 12 ranks"):
        plan_batch(config.training, config.parallel, 24)


@pytest.mark.parametrize("name", ["qwenmoe", "deepseek", "sinkhorn"])
@pytest.mark.parametrize(("tensor", "expert"), [(1, 1), (2, 1), (1, 4), (2, 2)])
def test_the_formula_counts_what_a_rank_holds(name, tensor, expert):
    model = build(**MODELS[name])[0].model
    shard = LanguageModel(model, mesh=Mesh(tensor=Axis(tensor, tensor - 1), expert=Axis(expert)))
    held = sum(spec.local_size for spec in shard.shard_specs().values())
    assert stage_parameters(model, Counter(model.layers), True, True, tensor, expert) == held


def test_only_the_chosen_experts_count_as_work():
    sparse = build(moe_top_k=2, moe_ffn_hidden_size=32, moe_shared_ffn_hidden_size=16)[0].model
    dense = build(moe_num_experts=1, ffn_hidden_size=2 * 32 + 16)[0].model
    assert flops_per_token(sparse, 128) == flops_per_token(dense, 128) + 6 * 6 * 8 * 64  # the routers


@pytest.mark.parametrize("recomputed", [False, True])
def test_the_estimate_of_a_passs_peak(recomputed):
    keys = {**MODELS["qwenmoe"], "moe_ffn_hidden_size": 96, "checkpoint_activations": recomputed, "num_layers": 3}
    config, _ = build(**keys, loss_chunk_tokens=32)
    model = LanguageModel(config.model, config.compute).initialize(0)
    estimate = Activations(
        MicroBatch(config.model, config.compute, samples=4, seq_length=128), Counter(model.config.layers)
    )
    tokens, weights, balancer = (
        torch.randint(200, (4, 128)),
        torch.ones(4, 128),
        LoadBalancer(model, torch.device("cpu")),
    )
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))

    def peak():
        balancer.start_step([weights], factor=1.0)
        with LiveTensors(existing=model.parameters()) as live:
            model.loss(model.hidden_states(tokens, routing=balancer.routing(weights)), tokens, weights)[0].backward()
        return live.peak

    estimated = estimate.stored() + max(estimate.working(), estimate.head())
    assert estimated == pytest.approx(peak(), rel=0.05)


def test_check_counts_active_weights_and_proposes_expert_ranks(capsys):
    def check(*arguments):
        assert main(["check", "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    found = check("qwen2/57B-A14B", "--world-size=32", "--gpu-memory=80")
    assert found["fits"] and round(found["active_parameters"] / 1e9) == 14
    unsplit = "olmoe/1B-7B", "--world-size=8", "--gpu-memory=30", "--set=moe_expert_parallel_size=1"
    changes = check(*unsplit)["proposal"]["set"]
    assert changes["moe_expert_parallel_size"] > 1
    assert check(*unsplit[:3], *(f"--set={key}={json.dumps(value)}" for key, value in changes.items()))["fits"]
