"""Checkpoints that GPT-NeoX wrote, as they are and as other versions and layouts would have left them."""

import datetime
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.pickles import PickledFiles
from megatron.checkpoint.stored import load_model
from megatron.config.architecture import architecture_differences
from megatron.config.build import build_config
from megatron.messages import UserError
from megatron.plan.architecture import inheritable_keys
from tests.support.hf_models import export, load_strictly, logits_of, word_tokenizer

MODELS = ["gpt2_tied_mp2", "llama", "llama_mp2", "neox_pp2", "pythia_mp2", "pythia_pp0", "pythia_pp1"]


@pytest.fixture
def references(neox_reference):
    return neox_reference / "checkpoints"


@pytest.fixture
def copy_of(references, tmp_path):
    def copy(name, **changes):
        run = tmp_path / name
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(references / name, run, copy_function=shutil.copyfile)
        for folder in (run, run / "global_step30", run / "global_step30" / "configs"):
            folder.chmod(0o755)
        [config] = run.glob("global_step30/configs/*")
        config.write_text(json.dumps(yaml.safe_load(config.read_text()) | changes))
        return run

    return copy


def gap(model, run):
    reference = np.load(run / "reference.npz")
    return np.abs(logits_of(model, torch.tensor(reference["input_ids"]).long()).numpy() - reference["logits"]).max()


def rewrite_layers(run, change):
    for path in run.glob("global_step30/layer_*"):
        torch.save(change(torch.load(path, weights_only=True)), path)


@pytest.mark.parametrize("name", MODELS)
def test_reference_logits_natively_and_through_export(name, references, tmp_path):
    run = references / name
    stored = open_model(run)
    assert gap(load_model(stored), run) < 2e-5
    assert gap(load_strictly(export(run / "global_step30", tmp_path / "out")), run) < 2e-5
    assert (stored.progress.step, stored.progress.samples_consumed, stored.progress.global_batch) == (30, 120, 4)
    assert build_config(stored.settings)[0].model == stored.config
    assert not stored.has("embed.weight", "exp_avg")


def test_gpt_neox_s_own_command_line(references, tmp_path):
    run, script = references / "llama_mp2", Path(__file__).parents[2] / "tools/ckpts/convert_neox_to_hf.py"
    flags = ["--input_dir", run / "global_step30", "--config_file", run / "config.yml", "--output_dir", "out"]
    subprocess.run([sys.executable, script, *flags, "--architecture", "llama"], check=True, cwd=tmp_path)
    assert gap(load_strictly(tmp_path / "out"), run) < 2e-5


@pytest.mark.parametrize("fusion", [True, False])
def test_gelu_fusion_picks_the_variant(fusion, copy_of, tmp_path):
    run, inputs = copy_of("pythia_pp0", bias_gelu_fusion=fusion), torch.linspace(-4, 4, 801)
    expected = F.gelu(inputs.double(), approximate="tanh" if fusion else "none")
    ours = load_model(open_model(run)).blocks["0"].mlp.activation
    theirs = load_strictly(export(run, tmp_path / "out")).gpt_neox.layers[0].mlp.act
    assert max((function(inputs) - expected).abs().max() for function in (ours, theirs)) < 1e-6


def test_key_names_of_earlier_versions(copy_of):
    def old_names(layer):
        layer = {k.replace("linear1", "dense_h_to_4h").replace("linear2", "dense_4h_to_h"): v for k, v in layer.items()}
        return {**layer, "attention.rotary_emb.inv_freq": torch.ones(2)}

    run = copy_of("pythia_mp2")
    rewrite_layers(run, old_names)
    for path in run.glob("global_step30/mp_rank_*"):
        path.unlink()
    assert gap(load_model(open_model(run)), run) < 2e-5

    def three_matrices(layer):
        if "mlp.linear1.weight" in layer:
            layer["mlp.w3.weight"], layer["mlp.w1.weight"] = layer.pop("mlp.linear1.weight").chunk(2)
            layer["mlp.w2.weight"] = layer.pop("mlp.linear2.weight")
        return layer

    run = copy_of("llama", mlp_type="llama", activation="silu", use_bias_in_mlp=True, intermediate_size=None)
    rewrite_layers(run, three_matrices)
    assert gap(load_model(open_model(run)), run) < 2e-5


def test_keys_that_only_training_refuses_do_not_matter(copy_of, capsys):
    run = copy_of("neox_pp2", optimizer={"type": "OneBitAdam"}, s3_path="s3://bucket", my_fork_s_key=1, warmup=0.25)
    [config] = run.glob("global_step30/configs/*")
    config.write_text('{"rotary_pct": 0.5, ' + config.read_text()[1:])  # the later of two equal keys wins
    stored = open_model(run)
    assert gap(load_model(stored), run) < 2e-5
    assert build_config(stored.settings)[0].schedule.warmup == 0.25
    assert "my_fork_s_key" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_qk_layernorm": True}, "use_qk_layernorm"),
        ({"use_mup": True}, "muP"),
        ({"pos_emb": "rpe"}, "has `pos_emb: rpe`"),
        ({"attention_config": [[["global", "bigbird"], 1]]}, "sparse attention"),
        ({"attention_config": [[["mamba"], 2]]}, "has `mamba` layers"),
        ({"moe_num_experts": 4}, "has `moe` layers"),
        ({"num_attention_heads": 4}, "was saved with `num_attention_heads: 2`"),
        ({"no_weight_tying": False}, "also holds 6.final_linear.weight"),
        ({"pos_emb": "learned"}, "lacks 0.position_embeddings.weight"),
        ({"num_kv_heads": 1}, "has 2.attention.query_key_value.weight in 1 shard"),
        ({"activation": "swiglu"}, "has 2.mlp.linear1.weight in 1 shard"),
    ],
)
def test_another_model_is_refused(changes, named, copy_of):
    with pytest.raises(UserError, match=re.escape(named)):
        open_model(copy_of("neox_pp2", **changes))


def test_the_architecture_can_come_from_elsewhere(copy_of, tmp_path, refused):
    run = copy_of("llama")
    shutil.rmtree(run / "global_step30" / "configs")
    assert "--config_file" in refused("export", "--input_dir", run, "--output_dir", tmp_path / "out")
    assert gap(load_strictly(export(run, tmp_path / "out", "--config_file", run / "config.yml")), run) < 2e-5
    assert gap(load_model(open_model(run, fallback=yaml.safe_load((run / "config.yml").read_text()))), run) < 2e-5


def test_the_tokenizer_is_found_from_where_the_run_was_launched(copy_of, tmp_path):
    run = copy_of("llama", save="llama", tokenizer_type="HFTokenizer", vocab_file="words/tokenizer.json")
    assert open_model(run).tokenizer() is None
    word_tokenizer(tmp_path / "words")
    assert open_model(run).tokenizer().encode("w8 w5") == [8, 5]


def test_missing_damaged_and_foreign_files(copy_of):
    run = copy_of("pythia_mp2")
    path = run / "global_step30" / "layer_03-model_01-model_states.pt"
    for damage, named in (
        (lambda: path.write_bytes(path.read_bytes()[:-200]), "cut short"),
        (lambda: torch.save({"made": datetime.date(2020, 1, 1)}, path), "datetime.date"),
        (path.unlink, "is missing"),
    ):
        damage()
        with pytest.raises(UserError, match=f"{path.name}.*{named}"):
            load_model(open_model(run))


def test_optimizer_state_of_the_reference_run(neox_reference):
    """The reference's flat buffers, cut by `param_shapes` and not by the addresses that the reader follows."""
    folder = neox_reference / "trajectory/checkpoints/global_step10"
    stored, files = open_model(folder.parent, 10), PickledFiles()
    state = files.load(folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt")["optimizer_state_dict"]
    shapes = files.load(folder / "mp_rank_00_model_states.pt")["param_shapes"]
    names = {"3.mlp.linear2.weight": "blocks.1.mlp.down.weight", "5.norm.bias": "final_norm.bias"}
    for group, (theirs, ours) in enumerate(names.items()):
        for kind in ("exp_avg", "exp_avg_sq"):
            flat = state["base_optimizer_state"]["state"][group][kind]
            parts = dict(zip(shapes[group], flat.split([s.numel() for s in shapes[group].values()]), strict=True))
            assert torch.equal(stored.read(ours, kind).flatten(), parts[theirs])
    assert stored.progress.optimizer_steps == 10


def test_a_window_shows_one_more_token_than_its_width(copy_of, tmp_path):
    """The oracle is GPT-NeoX's mask, laid over the same weights without a window."""
    plain = load_strictly(export(copy_of("llama"), tmp_path / "plain"))
    run = copy_of("llama", sliding_window_width=4)
    tokens = torch.tensor(np.load(run / "reference.npz")["input_ids"]).long()
    seen = torch.ones(tokens.shape[1], tokens.shape[1]).tril().triu(-4)
    with torch.no_grad():
        expected = plain(tokens, attention_mask=seen.log().expand(len(tokens), 1, -1, -1)).logits
    stored = open_model(run)
    for model in (load_model(stored), load_strictly(export(run, tmp_path / "out"))):
        torch.testing.assert_close(logits_of(model, tokens), expected, atol=2e-5, rtol=0)
    # The run's own config, which still says 4, goes on with the same window.
    going_on = build_config({"sliding_window_width": 4}, inheritable_keys(stored.config))[0].model
    assert not architecture_differences(going_on, stored.config)


def test_a_parallel_residual_without_mlp_biases_has_no_attention(copy_of, tmp_path):
    """The oracle is the sum that GPT-NeoX forms: the input and the MLP."""
    run = copy_of("pythia_mp2")
    oracle = load_strictly(export(run, tmp_path / "whole"))
    for layer in oracle.gpt_neox.layers:
        layer.mlp.dense_h_to_4h.bias = layer.mlp.dense_4h_to_h.bias = None
        layer.attention.register_forward_hook(lambda module, inputs, output: (0 * output[0], *output[1:]))
    run = copy_of("pythia_mp2", use_bias_in_mlp=False)
    rewrite_layers(run, lambda layer: {key: value for key, value in layer.items() if not re.match("mlp.*bias", key)})
    tokens = torch.tensor(np.load(run / "reference.npz")["input_ids"]).long()
    for model in (load_model(open_model(run)), load_strictly(export(run, tmp_path / "out"))):
        torch.testing.assert_close(logits_of(model, tokens), logits_of(oracle, tokens), atol=2e-5, rtol=0)
