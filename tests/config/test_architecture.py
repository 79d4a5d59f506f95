"""No model key can change unseen on a resume, or be dropped by an export."""

from types import SimpleNamespace

import pytest
import torch

from megatron.checkpoint.huggingface.portability import usable_fits
from megatron.checkpoint.stored import model_digest
from megatron.config.architecture import architecture_differences, architecture_of
from megatron.config.schema.layers import RopeScaling
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.plan.architecture import check_same_architecture, inheritable_keys

SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 16}
# Between them, they put every key to use.
MODELS = [
    SIZES,
    {**SIZES, "pos_emb": "rotary", "norm": "rmsnorm", "gpt_j_residual": True},
    {**SIZES, "norm": "scalenorm", "attention_config": ["mine:Mixer"], "mlp_config": ["mine:FeedForward"]},
    {**SIZES, "pos_emb": "rpe", "use_qk_layernorm": True, "latent_kv_rank": 4, "attention_config": ["local"]},
    {**SIZES, "pos_emb": "rotary", "sliding_window_width": 4, "lora_rank": 2},
    {**SIZES, "num_layers": 3, "attention_config": ["mamba", "gated_delta_net", "rwkv"]},
    {**SIZES, "reward_head": True},
    {**SIZES, "moe_num_experts": 8, "moe_num_groups": 4, "moe_shared_ffn_hidden_size": 4},
]
YARN = {"rope_type": "yarn", "factor": 2}
OTHER_VALUES = [True, False, 3, 0.5, "relu", "alibi", "layernorm", "small_init", YARN, ["mine:Other"]]
OTHER_VALUES += [[True, False], [2.0], [2], {"block": 3}, {"hidden_size": 8}, "both", "topk", "softmax"]


def variants(section, values, key):
    for value in OTHER_VALUES:
        try:
            yield section.model_validate({**values, key: value})
        except ValueError:
            continue


@pytest.mark.parametrize("key", ModelConfig.model_fields)
def test_each_field_changes_the_architecture_or_is_marked_training_only(key):
    changes = [
        architecture_differences(ModelConfig(**keys), other)
        for keys in MODELS
        for other in variants(ModelConfig, keys, key)
    ]
    assert changes, "OTHER_VALUES has nothing that this key takes"
    assert any(changes) != (key in ModelConfig.training_only_keys())


@pytest.mark.parametrize("key", [key for key in RopeScaling.model_fields if key != "rope_type"])
def test_each_field_of_rope_scaling_changes_the_architecture(key):
    def model(scaling):
        return ModelConfig(**MODELS[1], rope_scaling=scaling)

    methods = [YARN, {**YARN, "rope_type": "llama3"}, {**YARN, "rope_type": "longrope"}]
    assert any(
        architecture_differences(model(keys), model(other))
        for keys in methods
        for other in variants(RopeScaling, keys, key)
    )


def test_two_spellings_of_one_model_have_the_same_architecture():
    short = ModelConfig(**SIZES, activation="swish")
    long = {"num_kv_heads": 4, "head_dim": 8, "ffn_hidden_size": 128, "use_bias_in_attn_output": True}
    inactive = {"rotary_emb_base": 5, "rms_norm_epsilon": 0.1, "gpt_j_tied": True, "hidden_dropout": 0.1}
    assert architecture_of(short) == architecture_of(ModelConfig(**SIZES, **long, **inactive, activation="silu"))


class Extended(ModelConfig):
    logit_cap: float | None = None


def test_a_new_key_is_checked_on_resume_and_on_export(monkeypatch):
    monkeypatch.setattr("megatron.checkpoint.huggingface.config.ModelConfig", Extended)
    plain, capped = (Extended(**SIZES, padded_vocab_size=64, logit_cap=cap) for cap in (None, 30))
    assert inheritable_keys(capped)["logit_cap"] == 30
    assert check_same_architecture(capped, capped, "run", resuming=True) == []
    with pytest.raises(UserError, match=r"logit_cap is 30\.0 there and None here"):
        check_same_architecture(plain, capped, "run", resuming=True)
    assert usable_fits(plain, "run")
    with pytest.raises(UserError, match=r"cannot express `logit_cap: 30\.0`"):
        usable_fits(capped, "run")


@pytest.mark.parametrize(
    ("keys", "digest"),
    [
        ({}, "1692e690818e2c24"),
        ({"pos_emb": "rotary", "rope_scaling": YARN, "activation": "swiglu", "num_kv_heads": 2}, "ec811f8e52d31d71"),
        ({"norm": "rmsnorm", "sliding_window_width": 8, "lora_rank": 2}, "3949485832da1c5f"),
        ({"moe_num_experts": 4}, "d2091cc0f4947486"),
        ({"attention_config": ["mamba", "gated_delta_net"]}, "9a7e2daeb25b1620"),
        ({"attention_config": ["rwkv", "local"]}, "b0ad3a54fff20927"),
    ],
)
def test_a_models_digest_is_that_of_earlier_releases(keys, digest):
    """Checkpoints and precomputed log-probabilities store it. Never update these values."""
    config = ModelConfig(**SIZES, **keys, padded_vocab_size=128)
    assert model_digest(SimpleNamespace(config=config, read=lambda name: torch.ones(1))) == digest
