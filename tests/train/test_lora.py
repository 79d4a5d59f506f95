"""Adapters and frozen weights, against PEFT."""

import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from megatron import api
from megatron.checkpoint.opening import open_model
from megatron.data.indexed import IndexedDataset
from tests.support.hf_models import export, load_strictly, logit_gap, random_model, some_tokens
from tests.support.runs import assert_same_run, metric, tensors, train, write_config
from tests.support.tuning import (
    assert_same_gradients,
    descend,
    documents_of_steps,
    save_chat_model,
    write_preference_data,
)

LORA = {"lora_rank": 3, "lora_alpha": 5}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return write_preference_data(folder, save_chat_model(folder / "base", num_key_value_heads=2))["normal"]


def with_adapter(base, folder):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder, is_trainable=True)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", "blocks"), ("llama", ["query", "value", "blocks.1.mlp"]), ("gpt_neox", "blocks"), ("gpt2", "blocks")],
    ids=str,
)
def test_losses_and_gradients_equal_pefts(family, targets, keys, tmp_path):
    base = keys["load"] if family == "llama" else save_chat_model(tmp_path / "base", family, hidden_size=32)
    run = train(tmp_path / "run", **keys | LORA | {"load": base, "lora_targets": targets})
    theirs = with_adapter(base, export(run, tmp_path / "0", "--adapter", "--iteration", 0)).eval()
    datasets = [IndexedDataset(keys[key]) for key in ("data_path", "label_data_path")]
    for step, documents in enumerate(documents_of_steps(run), 1):
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(dataset[n].astype(int)) for n in documents], True, padding)
            for dataset, padding in zip(datasets, (0, -100), strict=True)
        )
        loss = theirs(ids, labels=labels).loss
        assert metric(run, "train/loss")[step] == pytest.approx(loss.item(), abs=1e-5)
        descend(theirs, loss)
        adapter = export(run, tmp_path / str(step), "--adapter", "--iteration", step)
        assert_same_gradients(with_adapter(base, adapter), theirs)
    assert logit_gap(theirs, load_strictly(base), some_tokens()) > 0.01
    for ours in (load_strictly(export(run, tmp_path / "merged")), api.load(run)[0], api.load(adapter)[0]):
        assert logit_gap(ours, theirs, some_tokens()) < 1e-4


def test_an_adapter_of_pefts_loads(tmp_path):
    random_model("qwen2", num_key_value_heads=2).save_pretrained(tmp_path / "base")
    settings = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"up_proj": 3}, "modules_to_save": ["norm"]}
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, use_rslora=True, **settings)
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config).eval()
    for parameter in (parameter for parameter in theirs.parameters() if parameter.requires_grad):
        parameter.data.mul_(0.5)
    theirs.save_pretrained(tmp_path / "adapter")
    assert logit_gap(load_strictly(export(tmp_path / "adapter", tmp_path / "hf")), theirs, some_tokens()) < 1e-4


def test_frozen_weights_have_no_state_and_a_run_resumes(keys, tmp_path, refused):
    keys = (
        keys | LORA | {"optimizer": {"type": "Adam"}, "lora_dropout": 0.2, "unfreeze": "final_norm", "train_iters": 3}
    )
    keys |= {"checkpoint_activations": True, "freeze": "blocks.0.mlp"}
    whole = train(tmp_path / "whole", **keys)
    train(tmp_path / "run", **keys, exit_interval=2)
    assert_same_run(train(tmp_path / "run", **keys), whole)
    assert_same_run(train(tmp_path / "stored", **keys | {"checkpoint_activations": False}), whole, 1e-6)
    stored, start = open_model(whole), tensors(whole, iteration=0)
    for name, value in tensors(whole).items():
        trained = (".adapter." in name and "blocks.0.mlp" not in name) or name == "final_norm.weight"
        assert stored.has(name, "exp_avg") == trained != torch.equal(value, start[name]), name
    theirs = with_adapter(keys["load"], export(whole, tmp_path / "adapter", "--adapter")).eval()
    assert logit_gap(theirs, api.load(whole)[0], some_tokens()) < 1e-4
    assert "Keep that in `unfreeze`" in refused("train", f"{whole}.yml", "--set=unfreeze=null", "--set=train_iters=4")
    later = train(tmp_path / "later", **keys | {"load": whole, "lora_rank": 1, "train_iters": 1})
    assert logit_gap(api.load(later, iteration=0)[0], api.load(whole)[0], some_tokens()) == 0


@pytest.mark.parametrize("more", [{"cooldown_iters": 1}, {"train_iters": 3, "precision": "bfloat16"}], ids=str)
def test_a_continued_runs_adapter_belongs_on_the_first_base(more, keys, tmp_path):
    first = train(tmp_path / "first", **keys | LORA)
    later = train(tmp_path / "later", **keys | LORA | {"load": first, "finetune": False} | more)
    shutil.rmtree(first)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(export(later, tmp_path / "adapter", "--adapter"))
    assert theirs.peft_config["default"].base_model_name_or_path == str(keys["load"])
    if "precision" not in more:
        assert logit_gap(theirs, api.load(later)[0], some_tokens()) < 1e-4


def test_mistakes_are_refused_before_training(keys, tmp_path, refused):
    config = write_config(tmp_path / "run", **keys)
    assert "'q_proj' matches no matrix" in refused("train", config, "--set=lora_rank=2", "--set=lora_targets=q_proj")
    assert "'blocks.2' matches no weight" in refused("check", config, "--set=freeze=blocks.2")
    assert "leaves no weight to train" in refused("check", config, "--set=freeze='*'")
    assert "stage 0 are frozen" in refused(
        "check", config, "--set=freeze=[embed, blocks.0]", "--set=pipe_parallel_size=2"
    )
    run = train(tmp_path / "run", **keys)
    assert "has no adapters" in refused("export", "--model", run, "--output_dir", tmp_path / "hf", "--adapter")
    branch = f"--set=load={run}", f"--set=save={tmp_path}/new", "--set=finetune=false", "--set=lora_rank=2"
    assert "set `finetune: true`" in refused("train", config, *branch)


def test_the_memory_estimate_knows_what_is_frozen():
    whole, adapted, frozen, held = (
        api.check("llama3/8B", world_size=1, zero_optimization={"stage": 1}, model_parallel_size=1, **keys)
        for keys in ({}, {"lora_rank": 8}, {"freeze": "blocks"}, {"train_impl": "dpo"})
    )
    assert adapted["trained_parameters"] == 20_971_520  # as PEFT counts them
    for found in (adapted, frozen):
        assert found["memory_gib"]["optimizer"] == pytest.approx(12 * found["trained_parameters"] / 2**30)
        assert found["memory_gib"]["weights"] == pytest.approx(whole["memory_gib"]["weights"], rel=0.01)
    assert held["memory_gib"]["weights"] == pytest.approx(2 * whole["memory_gib"]["weights"])
