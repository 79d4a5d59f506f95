"""Models in the form in which their makers publish them, and the keys that llama.cpp and vLLM read in an export."""

import base64
import copy
import json

import pytest
import tiktoken
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.messages import UserError
from megatron.run.cli import main
from tests.support.family_cases import DEEPSEEK, NEWER_CASES
from tests.support.hf_models import (
    edit_json,
    export,
    load_strictly,
    logit_gap,
    native_checkpoint,
    random_model,
    some_tokens,
    tensors_in,
)
from tests.support.llama_cpp import byte_tokenizer
from tests.support.portable_cases import FAMILY_KEYS, VARIATIONS

KIMI_YARN = {"type": "yarn", "factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
KIMI = {
    **DEEPSEEK,
    "vocab_size": 528,
    "q_lora_rank": 20,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "rms_norm_eps": 1e-6,
    "rope_theta": 50000.0,
    "max_position_embeddings": 512,
    "rope_scaling": {**KIMI_YARN, "original_max_position_embeddings": 16},
}
KIMI_CODE = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
KIMI_PATTERN = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def kimi(folder):
    original = random_model("deepseek_v3", **copy.deepcopy(KIMI))
    original.save_pretrained(folder)
    edit_json(folder / "config.json", model_type="kimi_k2", auto_map=KIMI_CODE, num_nextn_predict_layers=0)
    return original


def test_kimi_k2_comes_with_its_tiktoken_ranks(tmp_path):
    original = kimi(source := tmp_path / "source")
    # Each merge joins what only Kimi's own pattern keeps apart, or keeps together.
    merged = [b"lC", b"a\xe4", b"34", b"23", b" c", b"t'", b"\n\n", "中".encode()[:2], "中".encode()]
    ranks = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *merged])}
    (source / "tiktoken.model").write_text("".join(f"{base64.b64encode(t).decode()} {r}\n" for t, r in ranks.items()))
    special = {"[BOS]": 265, "[EOS]": 266, "<|im_end|>": 268, "[PAD]": 520}
    settings = {
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
        "tokenizer_class": "TikTokenTokenizer",
    }
    settings["added_tokens_decoder"] = {i: {"content": token, "special": True} for token, i in special.items()}
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))

    stored, out = open_model(source), export(source, tmp_path / "out")
    assert logit_gap(load_model(stored), original, some_tokens()) < 1e-4
    assert logit_gap(load_strictly(out), original, some_tokens()) == 0
    text = "A camelCase a中文 12345 can't\n\n  stop<|im_end|>[PAD]"
    oracle = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    expected = oracle.encode(text, allowed_special="all")
    assert stored.tokenizer().encode(text) == AutoTokenizer.from_pretrained(out).encode(text) == expected
    assert stored.tokenizer().eod_id == 266

    (source / "tiktoken.model").write_text("AA== 0\nAQ")
    with pytest.raises(UserError, match="is malformed"):
        open_model(source).tokenizer()


def test_a_check_does_not_blame_a_run_for_kimi_s_own_yarn(tmp_path, capsys):
    kimi(tmp_path)
    assert main(["check", f"--set=load={tmp_path}", "--set=finetune=true", "--set=seq_length=16"]) == 0
    assert "llama.cpp" not in "".join(capsys.readouterr())


def test_kimi_k2_5_gives_its_text_model(tmp_path):
    original = kimi(source := tmp_path / "source")
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors_in(source).items()}
    tensors |= {"vision_tower.patch_embed.proj.weight": torch.ones(2), "mm_projector.pre_norm.bias": torch.ones(2)}
    save_file(tensors, source / "model.safetensors")
    code = {"AutoModelForCausalLM": "modeling_kimi_k25.KimiK25ForConditionalGeneration"}
    whole = {"model_type": "kimi_k25", "text_config": config_in(source), "auto_map": code, "tie_word_embeddings": False}
    (source / "config.json").write_text(json.dumps(whole))
    assert logit_gap(load_strictly(export(source, tmp_path / "out")), original, some_tokens()) == 0


def test_fp8_weights_are_multiplied_by_the_scale_of_their_block(tmp_path):
    kimi(source := tmp_path / "source")
    stored, expected = tensors_in(source), tensors_in(source)
    for name in [name for name in stored if "_proj" in name]:
        stored[name] = (8 * stored[name]).to(torch.float8_e4m3fn)
        rows, columns = stored[name].shape
        scales = stored[f"{name}_scale_inv"] = torch.rand(-(-rows // 16), -(-columns // 32))
        expected[name] = stored[name].float() * torch.kron(scales, torch.ones(16, 32))[:rows, :columns]
    save_file(stored, source / "model.safetensors")
    fp8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [16, 32]}
    edit_json(source / "config.json", quantization_config=fp8)
    out = export(source, tmp_path / "out")
    torch.testing.assert_close(tensors_in(out), expected, atol=0, rtol=0)
    assert "quantization_config" not in config_in(out)

    edit_json(source / "config.json", quantization_config=fp8 | {"weight_block_size": [8, 8]})
    with pytest.raises(UserError, match="does not fit `weight_block_size`"):
        load_model(open_model(source))


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("deepseek_v3", "num_nextn_predict_layers"),
        ("deepseek_v3", "num_mtp_layers"),
        ("qwen3_5_text", "mtp_num_hidden_layers"),
        ("qwen3_5_moe_text", "mtp_num_hidden_layers"),
    ],
)
def test_an_export_declares_no_mtp_layers(case, key, tmp_path):
    random_model(case, **copy.deepcopy(NEWER_CASES[case][1])).save_pretrained(source := tmp_path / "source")
    edit_json(source / "config.json", **{key: 1})
    assert getattr(AutoConfig.from_pretrained(export(source, tmp_path / "out")), key) == 0


def test_a_deepseek_from_scratch_has_the_keys_of_the_published_one(tmp_path):
    native_checkpoint(tmp_path / "run", **FAMILY_KEYS["deepseek_v3"] | VARIATIONS["yarn-of-deepseek"])
    config = config_in(export(tmp_path / "run", tmp_path / "out"))
    assert (config["scoring_func"], config["topk_method"]) == ("sigmoid", "noaux_tc")
    scaling = config["rope_scaling"]
    assert scaling["mscale"] == scaling["mscale_all_dim"] == pytest.approx(1) and "attention_factor" not in scaling


def test_phi_4_keeps_the_class_that_llama_cpp_knows_its_tokenizer_by(tmp_path):
    random_model("phi3", vocab_size=264).save_pretrained(source := byte_tokenizer(tmp_path / "source"))
    edit_json(source / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    settings = json.loads((export(source, tmp_path / "out") / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "GPT2Tokenizer"
