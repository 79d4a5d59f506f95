"""Deepy's own checkpoints on their way out."""

import errno
import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.checkpoint.huggingface.files import plan_shards
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.infer.generation import SamplingParams, generate_tokens
from tests.support.hf_models import (
    SIZES,
    assert_same_tensors,
    export,
    load_strictly,
    logit_gap,
    native_checkpoint,
    random_model,
    some_tokens,
    tensors_in,
    word_tokenizer,
)
from tests.support.runs import train

PYTHIA = {"pos_emb": "rotary", "rotary_pct": 0.5, "gpt_j_residual": True, "no_weight_tying": True}
NO_BIASES = {"use_bias_in_attn_linear": False, "use_bias_in_mlp": False}
LLAMA = {"pos_emb": "rotary", "norm": "rmsnorm", "activation": "swiglu", **NO_BIASES}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4}}

SAME_TENSORS = {
    "rotary-quarter": ("gpt_neox", {**PYTHIA, "hidden_size": 64, "rotary_pct": 0.25}),
    "rotary-half-yarn": ("gpt_neox", {**PYTHIA, **YARN}),
    "rotary-whole-tied": ("gpt_neox", {"pos_emb": "rotary"}),
    "grouped-queries": ("llama", {**LLAMA, "num_attention_heads": 8, "num_kv_heads": 2, "no_weight_tying": True}),
    "window": ("mistral", {**LLAMA, "sliding_window_width": 5}),
    "qkv-bias": ("qwen2", {**LLAMA, **YARN, "use_bias_in_attn_linear": True, "use_bias_in_attn_output": False}),
    "head-bias": ("gptj", {**PYTHIA, "gpt_j_tied": True, "use_bias_in_attn_linear": False, "use_bias_in_head": True}),
    "defaults": ("gpt2", {}),
    "head-norms": ("qwen3", {**LLAMA, "use_qk_layernorm": True}),
    "partial-rotary": ("phi3", {**LLAMA, "rotary_pct": 0.5}),
}
WITH_ADDITIONS = {
    "biases of zero": ("gpt_neox", {**PYTHIA, "use_bias_in_attn_linear": False, "use_bias_in_attn_output": True}),
    "a copy of each block's norm": ("gpt_neox", {**PYTHIA, "gpt_j_tied": True}),
    "a copy of its key and value head": ("gpt_neox", {**PYTHIA, "num_kv_heads": 2}),
    "norm weights of one": ("gpt_neox", {**PYTHIA, "norm": "non_parametric_layernorm", "use_bias_in_mlp": False}),
    "a position table of zeros": ("gpt2", {"pos_emb": "none", **NO_BIASES}),
}
INEXPRESSIBLE = {
    "pos_emb": {"pos_emb": "alibi"},
    "use_qk_layernorm": {**PYTHIA, "use_qk_layernorm": True},
    "attention_config": {**LLAMA, "attention_config": ["local"]},
    "logit_softcap": {**LLAMA, "logit_softcap": 3},
    "clip_qkv": {**LLAMA, "clip_qkv": 3},
    "activation": {**PYTHIA, "activation": "softsign"},
    "norm": {**PYTHIA, "norm": "scalenorm"},
    "rotary_pct": {**LLAMA, "rotary_pct": 0.5, "use_bias_in_mlp": True},
    "gpt_j_residual": {**LLAMA, "gpt_j_residual": True},
    "sliding_window_width": {**PYTHIA, "sliding_window_width": 5},
    "head_dim": {**PYTHIA, "head_dim": 8},
    "use_bias_in_head": {"use_bias_in_head": True},
    "rope_scaling": {**SAME_TENSORS["head-bias"][1], **YARN},
    "rotary_emb_base": {**SAME_TENSORS["head-bias"][1], "rotary_emb_base": 500},
}


@pytest.mark.parametrize("case", [*SAME_TENSORS, *WITH_ADDITIONS])
def test_export_picks_the_family_and_keeps_the_logits(case, tmp_path, capsys):
    model_type, keys = (SAME_TENSORS | WITH_ADDITIONS)[case]
    ours = native_checkpoint(tmp_path / "run", **keys)
    flags = ["--transformers_only"] if case == "window" else []
    theirs = load_strictly(export(tmp_path / "run", tmp_path / "out", *flags))
    assert theirs.config.model_type == model_type
    assert logit_gap(ours, theirs, some_tokens()) < 1e-4
    if case in WITH_ADDITIONS:
        assert case in capsys.readouterr().out
    else:
        back = load_model(open_model(tmp_path / "out"))
        assert_same_tensors(back.canonical_parameters(), ours.canonical_parameters())


@pytest.mark.parametrize("key", INEXPRESSIBLE)
def test_what_no_family_expresses_is_refused_by_name(key, tmp_path, refused):
    native_checkpoint(tmp_path / "run", **INEXPRESSIBLE[key])
    assert f"`{key}: " in refused("export", "--input_dir", tmp_path / "run", "--output_dir", tmp_path / "out")
    assert os.listdir(tmp_path) == ["run"]


def test_rwkv_is_refused_by_name(tmp_path, refused):
    native_checkpoint(tmp_path / "run", attention_config=["rwkv"], pos_emb="none")
    assert "`rwkv` layers" in refused("export", "--input_dir", tmp_path / "run", "--output_dir", tmp_path / "out")


def test_architecture_flag_is_obeyed_or_refused(tmp_path, refused):
    ours = native_checkpoint(tmp_path / "run", **LLAMA)
    theirs = load_strictly(export(tmp_path / "run", tmp_path / "out", "--architecture", "mistral"))
    assert (theirs.config.model_type, theirs.config.sliding_window) == ("mistral", None)
    assert logit_gap(ours, theirs, some_tokens()) < 1e-4
    message = refused("export", "--model", tmp_path / "run", "--output_dir", tmp_path / "no", "--architecture", "neox")
    assert "`norm: rmsnorm`" in message and "choose llama" in message


def test_precision_step_and_shards(tmp_path):
    first = native_checkpoint(tmp_path / "run", precision="bfloat16", **PYTHIA)
    native_checkpoint(tmp_path / "run", step=2, precision="bfloat16", **PYTHIA)
    whole = tensors_in(export(tmp_path / "run", tmp_path / "whole", "--iteration", 1, "--precision", "fp32"))
    assert torch.equal(whole["embed_out.weight"], first.head.weight)
    for flags, dtype in (([], torch.bfloat16), (["--precision", "fp16"], torch.float16)):
        out = export(tmp_path / "run" / "global_step1", tmp_path / "out", "--max_shard_size", "20KB", *flags)
        assert len(list(out.glob("*.safetensors"))) > 5
        assert_same_tensors(tensors_in(out), {name: tensor.to(dtype) for name, tensor in whole.items()})
        assert load_strictly(out, "auto").dtype == dtype


@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(1, 300))
def test_shards_hold_each_tensor_once_and_keep_to_the_limit(sizes, limit):
    shapes = {f"t{number}": (size,) for number, size in enumerate(sizes)}
    shards = plan_shards(shapes, dict.fromkeys(shapes, torch.float32), limit).values()
    assert [name for shard in shards for name in shard] == list(shapes)
    assert all(len(shard) == 1 or 0 < 4 * sum(size for (size,) in shard.values()) <= limit for shard in shards)


def test_padding_rows_are_kept_for_tokens_that_are_added_later(tmp_path, capsys):
    from transformers import AutoTokenizer

    words = word_tokenizer(tmp_path / "words", 1001)
    (words / "chat_template.jinja").write_text("{% for m in messages %}w7 {{ m.content }}{% endfor %}")
    ours = native_checkpoint(tmp_path / "run", words, padded_vocab_size=1152, **LLAMA)
    out = export(tmp_path / "run", tmp_path / "out", "--pad-token-id", 2, "--vocab-is-hf-tokenizer")
    theirs, tokenizer = load_strictly(out), AutoTokenizer.from_pretrained(out)
    assert logit_gap(ours, theirs, some_tokens(rows=1001)) < 1e-4
    assert theirs.config.eos_token_id == theirs.generation_config.eos_token_id == tokenizer.eos_token_id == 3
    assert theirs.config.pad_token_id == tokenizer.pad_token_id == 2
    assert "'w2' is a special token in the export only" in capsys.readouterr().err
    assert tokenizer.apply_chat_template([{"role": "user", "content": "w9"}], tokenize=False) == "w7 w9"

    prompts = torch.full((16, 1), 5)
    torch.manual_seed(0)
    options = {"max_new_tokens": 20, "temperature": 5.0}
    assert theirs.generation_config.suppress_tokens is None
    assert theirs.generate(prompts, do_sample=True, top_k=0, **options).max() > 1000
    hot = SamplingParams(options.pop("temperature"))
    sampled = generate_tokens(ours, prompts.tolist(), eod_id=3, vocab_size=1001, sampling=hot, **options)
    assert max(map(max, sampled)) < 1001


def test_padding_rows_survive_import_and_another_tensor_split(tmp_path):
    original = random_model("llama", vocab_size=1152, num_attention_heads=8, num_key_value_heads=2)
    original.save_pretrained(word_tokenizer(tmp_path / "original", 1001))
    (tmp_path / "text.txt").write_text(" ".join(f"w{number}" for number in range(4, 1001)))
    inherited = dict.fromkeys([*SIZES, "pos_emb", "tokenizer_type"])
    data = {
        "data_path": tmp_path / "text.txt",
        "split": "1",
        "eval_iters": 0,
        "train_iters": 2,
        "extra_save_iters": [0],
    }
    run = train(tmp_path / "run", load=tmp_path / "original", model_parallel_size=2, num_gpus=2, **inherited, **data)
    assert_same_tensors(
        tensors_in(export(run, tmp_path / "start", "--iteration", 0)), tensors_in(tmp_path / "original")
    )
    trained, tokens = load_strictly(export(run, tmp_path / "end")), some_tokens(rows=1001)
    assert logit_gap(load_model(open_model(run)), trained, tokens) < 1e-4 < logit_gap(original, trained, tokens)
    assert (trained.config.vocab_size, trained.generation_config.suppress_tokens) == (1152, None)


def test_an_export_replaces_only_an_earlier_export(tmp_path, refused):
    native_checkpoint(tmp_path / "run", word_tokenizer(tmp_path / "words"))
    out = export(tmp_path / "run", tmp_path / "out", "--max_shard_size", "50KB")
    (out / "README.md").write_text("mine")
    export(tmp_path / "run", out, "--no_save_tokenizer")
    assert sorted(os.listdir(out)) == ["README.md", "config.json", "generation_config.json", "model.safetensors"]
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == 3

    load_strictly(out).save_pretrained(tmp_path / "tuned")
    before = {path: path.read_bytes() for path in (tmp_path / "tuned").iterdir()}
    assert "config.json" in refused("export", "--model", tmp_path / "run", "--output_dir", tmp_path / "tuned")
    assert {path: path.read_bytes() for path in (tmp_path / "tuned").iterdir()} == before
    more = ["--tokenizer", word_tokenizer(tmp_path / "more", 200)]
    assert "200 tokens" in refused("export", "--model", tmp_path / "run", "--output_dir", out, *more)
    assert "being read" in refused("export", "--model", out, "--output_dir", out)
    assert "is a file" in refused("export", "--model", out, "--output_dir", out / "README.md")


def test_a_full_disk_leaves_things_as_they_were(tmp_path, refused, monkeypatch):
    native_checkpoint(tmp_path / "run")
    before = {path: path.read_bytes() for path in export(tmp_path / "run", tmp_path / "old").iterdir()}

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for name in ("old", "new"):
        flags = ["--model", tmp_path / "run", "--output_dir", tmp_path / name, "--precision", "bf16"]
        assert "No space left" in refused("export", *flags)
    assert sorted(os.listdir(tmp_path)) == ["old", "run"]
    assert {path: path.read_bytes() for path in (tmp_path / "old").iterdir()} == before
