"""The parameter count and the memory estimate, against the model and the engine themselves."""

import json
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from megatron.config.build import build_config
from megatron.cost.layers import MicroBatch
from megatron.cost.model import stage_layers, stage_parameters, total_parameters
from megatron.model.language_model import LanguageModel
from megatron.parallel.mesh import Axis, Mesh
from megatron.plan.memory import Activations
from megatron.run.cli import main
from tests.support.live_tensors import LiveTensors

SMALL = {
    "num_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "padded_vocab_size": 200,
    "pos_emb": "rotary",
    "loss_chunk_tokens": 32,
    "compile": False,
}
GATED = {"activation": "swiglu", "ffn_hidden_size": 320, "num_kv_heads": 2}
RECOMPUTED = GATED | {"checkpoint_activations": True}
VARIANTS = {
    "post norms": {"norm_placement": "both"},
    "wide norms": {
        "norm": "rmsnorm",
        "norm_placement": "after",
        "use_qk_layernorm": True,
        "qk_norm_across_heads": True,
    },
    "gate": GATED | {"attention_output_gate": True},
    "latent": {"latent_kv_rank": 24, "latent_query_rank": 40, "latent_value_head_dim": 12, "rotary_pct": 0.25},
    "direct queries": {"latent_kv_rank": 24, "rotary_pct": 0.25, "use_bias_in_attn_linear": False},
    "rpe": {"pos_emb": "rpe"},
}
SWITCHES = """use_qk_layernorm gpt_j_residual gpt_j_tied no_weight_tying use_bias_in_attn_linear use_bias_in_attn_output
    use_bias_in_mlp use_bias_in_head""".split()  # noqa: SIM905
ARCHITECTURES = st.fixed_dictionaries(
    {
        **{key: st.booleans() for key in SWITCHES},
        "norm": st.sampled_from(["layernorm", "rmsnorm", "scalenorm", "non_parametric_layernorm"]),
        "activation": st.sampled_from(["gelu", "swiglu"]),
        "pos_emb": st.sampled_from(["learned", "rotary"]),
        "num_kv_heads": st.sampled_from([2, 4]),
        "head_dim": st.sampled_from([None, 10]),
        "ffn_hidden_size": st.integers(2, 99),
        "padded_vocab_size": st.integers(2, 99),
    }
)


@settings(max_examples=40)
@given(ARCHITECTURES)
def test_the_formula_counts_what_the_model_declares(keys):
    model = build_config(SMALL | keys)[0].model
    assert total_parameters(model) == sum(spec.local_size for spec in LanguageModel(model).shard_specs().values())
    for stage, layers in enumerate(stage_layers(model, 3)):
        shard = LanguageModel(model, mesh=Mesh(tensor=Axis(2, 1), pipe=Axis(3, stage)))
        held = sum(spec.local_size for spec in shard.shard_specs().values())
        assert stage_parameters(model, Counter(map(model.layer, layers)), stage == 0, stage == 2, tensor=2) == held


@pytest.mark.parametrize("keys", VARIANTS.values(), ids=VARIANTS)
def test_the_formula_counts_the_variants(keys):
    model = build_config(SMALL | keys)[0].model
    for ranks in (1, 2):
        specs = LanguageModel(model, mesh=Mesh(tensor=Axis(ranks, ranks - 1))).shard_specs()
        held = sum(spec.local_size for spec in specs.values())
        assert stage_parameters(model, Counter(model.layers), True, True, ranks) == held


def model_and_estimate(keys):
    config, _ = build_config(SMALL | keys)
    model = LanguageModel(config.model, config.compute).initialize(0)
    batch = MicroBatch(config.model, config.compute, config.parallel, samples=4, seq_length=128)
    return model, Activations(batch, Counter(config.model.layers))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"pos_emb": "learned"},
        {"gpt_j_residual": True, "rotary_pct": 0.25},
        {"gpt_j_residual": True, "gpt_j_tied": True},
        {"attention_backend": "plain"},
        GATED,
        GATED | {"mlp_tile_tokens": 64},
        RECOMPUTED,
        RECOMPUTED | {"checkpoint_num_layers": 3},
        *(VARIANTS[name] for name in ("post norms", "gate", "latent")),
    ],
    ids=str,
)
def test_bytes_saved_for_the_backward_pass(keys, monkeypatch):
    # The estimate is for a GPU, whose fused RMSNorm saves only its input. A CPU's also saves the normalised values.
    monkeypatch.setattr(F, "rms_norm", partial(checkpoint, F.rms_norm, use_reentrant=False))
    model, estimate = model_and_estimate(keys)
    model.final_norm = None  # it counts towards the head
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model.hidden_states(torch.zeros(4, 128, dtype=torch.long))
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    tolerance = 0.1 if "attention_backend" in keys else 0.03
    assert estimate.stored() == pytest.approx(sum(storage.nbytes() for storage in saved.values()), rel=tolerance)


@pytest.mark.parametrize(
    "keys",
    [
        GATED,
        RECOMPUTED,
        RECOMPUTED | {"recompute_granularity": "selective"},
        RECOMPUTED | {"mlp_tile_tokens": 64},
        RECOMPUTED | {"padded_vocab_size": 4000, "loss_chunk_tokens": 512},
        {"padded_vocab_size": 4000, "fused_loss": False},
    ],
    ids=str,
)
def test_the_peak_of_a_forward_and_backward_pass(keys):
    model, estimate = model_and_estimate(keys)
    tokens = torch.zeros(4, 128, dtype=torch.long)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    with LiveTensors(existing=model.parameters()) as live:
        model.loss(model.hidden_states(tokens), tokens, torch.ones(4, 128))[0].backward()
    assert estimate.stored() + max(estimate.working(), estimate.head()) == pytest.approx(live.peak, rel=0.15)


@pytest.mark.parametrize(("ranks", "cases"), [(1, 3), pytest.param(2, 20, marks=pytest.mark.extended)])
def test_the_peak_of_the_engines_step(ranks, cases):
    command = [sys.executable, "-m", "tests.support.memory_probe", str(ranks), str(cases)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert len(records) == cases
    assert [record for record in records if abs(record["ratio"] - 1) > 0.15] == []


@pytest.fixture
def check(capsys):
    def run(*arguments):
        assert main(["check", "--json", *map(str, arguments)]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("preset", "ranks", "gib", "more_ranks"),
    [("llama3/8B", 8, 40, False), ("pythia/6-9B", 1, 48, False), ("long/qwen2-7B-128K", 4, 8, True)],
)
def test_a_proposed_layout_is_valid_fits_and_keeps_the_batch(check, preset, ranks, gib, more_ranks):
    first = check(preset, "--world-size", ranks, "--gpu-memory", gib)
    proposal = first["proposal"]
    assert first["fits"] is False and (proposal["world_size"] > ranks) == more_ranks
    options = [f"--set={key}={json.dumps(value)}" for key, value in proposal["set"].items()]
    second = check(preset, "--world-size", proposal["world_size"], "--gpu-memory", gib, *options)
    assert second["fits"] and second["proposal"] is None
    assert second["memory_gib"] == proposal["memory_gib"]
    assert (second["batch"]["global_batch"], second["notes"]) == (first["batch"]["global_batch"], first["notes"])


def test_nothing_is_proposed_where_nothing_fits(capsys):
    assert main(["check", "pythia/70M", "--gpu-memory", "0.01"]) == 0
    assert "Nor does any layout with this batch size" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("preset", "ranks", "gib"),
    [
        ("gpt-neox/20B", 96, 80),
        ("qwen2/72B", 64, 80),
        ("long/qwen2-1-5B-32K", 1, 40),
        ("long/qwen2-1-5B-128K", 1, 24),
        ("long/qwen2-7B-32K", 1, 80),
        ("long/qwen2-7B-128K", 8, 80),
        ("long/qwen2-72B-32K", 32, 80),
    ],
)
def test_a_preset_fits_the_gpus_that_it_is_laid_out_for(check, preset, ranks, gib):
    assert check(preset, "--world-size", ranks, "--gpu-memory", gib)["fits"]
