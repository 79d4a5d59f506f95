"""The forms that a Hugging Face model comes in, and what is wrong with some."""

import datetime
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from megatron.checkpoint.huggingface.config import read_config
from megatron.checkpoint.huggingface.families import FAMILIES
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.infer.generation import generate_tokens
from megatron.messages import UserError
from tests.support.hf_models import (
    assert_same_tensors,
    edit_json,
    export,
    load_strictly,
    logit_gap,
    random_model,
    some_tokens,
    tensors_in,
)


@pytest.fixture(scope="module")
def original():
    return random_model("llama", num_key_value_heads=2)


@pytest.fixture
def folder(original, tmp_path):
    original.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("model_type", FAMILIES)
def test_absent_keys_mean_what_they_do_in_transformers(model_type):
    from transformers import AutoConfig

    spelt_out = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    _, bare = read_config({"model_type": model_type}, "bare")
    _, full = read_config(spelt_out, "full")
    derived = {"num_kv_heads": None, "head_dim": None}
    assert bare.model_copy(update=derived) == full.model_copy(update=derived)
    assert (bare.kv_heads, bare.qk_head_dim) == (full.kv_heads, full.qk_head_dim)


def test_sharded_and_pickled_weights(original, folder, tmp_path):
    original.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    (folder / "model.safetensors").unlink()
    state = {**original.state_dict(), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    for zipped in (True, False):
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        assert logit_gap(load_model(open_model(folder)), original, some_tokens()) < 1e-4
    assert logit_gap(load_model(open_model(tmp_path / "sharded")), original, some_tokens()) < 1e-4

    torch.save({**state, "made": datetime.date(2020, 1, 1)}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"pytorch_model\.bin holds a Python object of type datetime\.date"):
        load_model(open_model(folder))
    shard = sorted((tmp_path / "sharded").glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{shard.name} cannot be read"):
        load_model(open_model(tmp_path / "sharded"))
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks {shard.name}"):
        load_model(open_model(tmp_path / "sharded"))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt_oss"}, "model_type"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": "yarn"}, "malformed"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ({"model_type": "smollm3", "layer_types": ["sliding_attention"] * 2, "sliding_window": 4}, "layer_types"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "malformed"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "olmo3", "rope_parameters": {"sliding_attention": {"type": "linear"}}}, "rope_parameters"),
        ({"model_type": "phi3", "rope_scaling": {"type": "su", "short_factor": [1], "factor": 2}}, "short_factor"),
        ({"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "mine.Other"}}, "auto_map"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "deepseek_v3"}, "num_key_value_heads"),
        ({"model_type": "mamba", "hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 1}, "also hold model.layers.1"),
        ({"attention_bias": True}, "lack model.layers.0.self_attn.k_proj.bias"),
        ({"intermediate_size": 81}, "gate_proj.weight has shape"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_a_model_that_would_compute_otherwise_is_refused(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        load_model(open_model(folder))


@pytest.mark.parametrize(("value", "named"), [(1e5, "--precision bf16"), (float("nan"), "NaN")])
def test_weights_that_the_precision_cannot_hold(folder, tmp_path, refused, value, named):
    rewrite(folder, lambda tensors: tensors["lm_head.weight"][5].fill_(value))
    assert named in refused("export", "--model", folder, "--output_dir", tmp_path / "out", "--precision", "fp16")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_published_models(name, hub_folder, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = hub_folder(name)
    stored, text = open_model(source), "It is a truth universally acknowledged, that a single man in possession of"
    ours, theirs = load_model(stored), AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = stored.tokenizer()
    tokens = torch.tensor([tokenizer.encode(text)])
    with torch.no_grad():
        expected = theirs(tokens).logits
        # Pythia's logits lie near 1,000, where fp32 itself is coarser than 1e-4.
        assert (ours(tokens) - expected).abs().max() < 1e-4 + 1e-5 * expected.abs().max()
    options = {"eod_id": tokenizer.eod_id, "vocab_size": tokenizer.vocab_size, "max_new_tokens": 8}
    greedy = theirs.generate(tokens, do_sample=False, max_new_tokens=8)[:, tokens.shape[1] :]
    assert generate_tokens(ours, tokens.tolist(), **options) == greedy.tolist()
    del ours, theirs

    out = export(source, tmp_path / "out")
    buffers = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")
    assert_same_tensors(
        {key.removeprefix("transformer."): tensor for key, tensor in tensors_in(out).items()},
        {key: tensor for key, tensor in tensors_in(source).items() if not key.endswith(buffers)},
    )
    assert load_strictly(out, "auto").generation_config.eos_token_id == tokenizer.eod_id
    assert open_model(out).config == stored.config.model_copy(
        update={key: getattr(open_model(out).config, key) for key in ("head_dim", "ffn_hidden_size")}
    )
    assert AutoTokenizer.from_pretrained(out).encode(text) == tokens[0].tolist()
    shutil.rmtree(out)
