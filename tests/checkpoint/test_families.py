"""Every family, in and out, against `transformers`."""

import copy

import pytest

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from tests.support.hf_models import (
    assert_same_tensors,
    export,
    load_strictly,
    logit_gap,
    random_model,
    some_tokens,
    tensors_in,
)

ORIGINAL = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
TUNED_YARN = {**YARN, "beta_fast": 2.0, "beta_slow": 0.25, "truncate": False, "attention_factor": 1.3}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0, **ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}

CASES = {
    "neox": ("gpt_neox", {"hidden_size": 64}),
    "neox-every-setting": (
        "gpt_neox",
        {
            "use_parallel_residual": False,
            "attention_bias": False,
            "tie_word_embeddings": True,
            "hidden_act": "gelu_fast",
            "layer_norm_eps": 0.01,
            "hidden_dropout": 0.1,
            "attention_dropout": 0.2,
            "rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 1.0},
        },
    ),
    "neox-partial-yarn": (
        "gpt_neox",
        {"hidden_act": "relu", "rope_parameters": {**YARN, "partial_rotary_factor": 0.5}},
    ),
    "neox-linear": ("gpt_neox", {"hidden_act": "mish", "rope_parameters": {**LINEAR, "partial_rotary_factor": 0.5}}),
    "llama": ("llama", {}),
    "llama-every-setting": (
        "llama",
        {
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 10,
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
            "hidden_act": "gelu",
            "rms_norm_eps": 0.01,
            "rope_parameters": {**LLAMA3, "rope_theta": 500.0},
        },
    ),
    "llama-tuned-yarn": ("llama", {"hidden_act": "sigmoid", "rope_parameters": {**TUNED_YARN, "rope_theta": 100.0}}),
    "llama-yarn-mscale": ("llama", {"rope_parameters": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "mistral": ("mistral", {"num_key_value_heads": 1, "sliding_window": 9, "head_dim": 16, "hidden_act": "relu"}),
    "mistral-no-window": ("mistral", {"num_key_value_heads": 2, "sliding_window": None, "hidden_act": "linear"}),
    "qwen2-yarn": ("qwen2", {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen2-window": ("qwen2", {"num_key_value_heads": 4, **WINDOW, "max_window_layers": 0}),
    "qwen2-window-on-no-layer": ("qwen2", {"num_key_value_heads": 2, **WINDOW, "max_window_layers": 2}),
    "gptj": ("gptj", {"rotary_dim": 8}),
    "gptj-every-setting": (
        "gptj",
        {
            "n_embd": 88,
            "n_head": 2,
            "rotary_dim": 30,  # 30 / 44 * 44 is just below 30
            "n_inner": 40,
            "activation_function": "swish",
            "layer_norm_epsilon": 0.01,
            "tie_word_embeddings": True,
        },
    ),
    "gpt2": ("gpt2", {}),
    "gpt2-every-setting": (
        "gpt2",
        {"n_inner": 48, "activation_function": "gelu", "layer_norm_epsilon": 0.01, "tie_word_embeddings": False},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_import_and_export_keep_logits_and_tensors(case, tmp_path):
    model_type, settings = CASES[case]
    original = random_model(model_type, **copy.deepcopy(settings))
    original.save_pretrained(tmp_path / "original")
    stored, tokens = open_model(tmp_path / "original"), some_tokens()
    assert logit_gap(load_model(stored), original, tokens) < 1e-4

    exported = export(tmp_path / "original", tmp_path / "exported")
    reloaded = load_strictly(exported)
    assert type(reloaded) is type(original)
    assert logit_gap(reloaded, original, tokens) < 1e-4
    expected = tensors_in(tmp_path / "original")
    if model_type == "gpt_neox" and original.config.tie_word_embeddings:  # llama.cpp needs a copy
        expected["embed_out.weight"] = expected["gpt_neox.embed_in.weight"]
    assert_same_tensors(tensors_in(exported), expected)
    tied = reloaded.get_output_embeddings().weight is reloaded.get_input_embeddings().weight
    assert tied == original.config.tie_word_embeddings

    # What transformers saves of the export still means the same.
    reloaded.save_pretrained(tmp_path / "saved-again")
    assert logit_gap(load_model(open_model(tmp_path / "saved-again")), original, tokens) < 1e-4
