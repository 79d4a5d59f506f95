"""The keys of the recurrent mixers."""

import pytest

from megatron.config.architecture import architecture_differences, channel_mix_width, mamba_sizes, rwkv_sizes
from megatron.config.build import build_config
from megatron.config.loading import read_settings
from megatron.cost.model import total_parameters
from megatron.messages import UserError
from tests.support.recurrent import MODELS, SIZES, config_of


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("mamba", {"context_parallel_size": 2}, "`context_parallel_size` cannot split mamba"),
        ("delta", {"model_parallel_size": 4}, "the 2 key heads of gated_delta_net. Sizes that work: 1, 2."),
        ("rwkv", {"model_parallel_size": 4, "head_size": 8}, "the 6 heads of rwkv"),
        ("delta", {"linear_num_value_heads": 3}, "`linear_num_value_heads` 3 is not a multiple of the 2 key heads"),
        ("delta", {"linear_key_head_dim": None, "num_attention_heads": 5}, "Set `linear_key_head_dim`"),
        ("rwkv", {"head_size": 7}, "`head_size` 7 does not divide"),
        ("rwkv", {"ffn_dim": None, "expansion_factor": 0.5}, "Set `ffn_dim`"),
        ("hybrid", {"mlp_config": ["channel_mix"]}, "`channel_mix` works only in a block with a recurrent mixer"),
        ("delta", {"fp8": True, "precision": "bfloat16"}, "gated_delta_net has a width of 72"),
    ],
)
def test_what_cannot_work_is_refused(name, keys, message):
    with pytest.raises(UserError, match=message):
        config_of(name, **keys)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mamba", {"linear_conv_kernel_dim": 2, "dim_att": 8, "ffn_dim": 8, "mamba_selective_fp32_params": True}),
        ("mamba", {"activation": "swiglu", "ffn_hidden_size": 8, "gpt_j_residual": True, "pos_emb": "rotary"}),
        ("rwkv", {"mamba_state_size": 2, "num_kv_heads": 2, "use_bias_in_mlp": False, "expansion_factor": 3}),
        ("delta", {"sliding_window_width": 4, "attention_dropout": 0.1, "attention_softcap": 2}),
    ],
)
def test_an_inactive_key_is_named_and_makes_no_other_model(name, keys):
    (plain, no_notices), (config, notices) = (build_config(SIZES | MODELS[name] | more) for more in ({}, keys))
    assert not no_notices and not architecture_differences(plain.model, config.model)
    assert {key for notice in notices for key in notice.rpartition("): ")[2].split(", ")} == keys.keys()


def test_widths_follow_gpt_neox():
    def model(**keys):
        return build_config({**SIZES, "attention_config": ["mamba", "rwkv"], "hidden_size": 200, **keys})[0].model

    assert mamba_sizes(model()) == (400, 16, 4, 13, False) and rwkv_sizes(model()) == (200, 50)
    assert mamba_sizes(model(mamba_use_bias_in_linears=True)).x_proj_bias
    for keys, widths in (
        ({}, (400, 672)),
        ({"expansion_factor": 3}, (600, 576)),
        ({"intermediate_size": 70}, (70, 64)),
    ):
        assert (mamba_sizes(model(**keys)).inner, channel_mix_width(model(**keys))) == widths
    assert architecture_differences(model(expansion_factor=3), model()).keys() == {"mamba_inner_size", "ffn_dim"}
    assert not architecture_differences(model(mamba_inner_size=400, head_size=50), model())


def test_gpt_neox_s_smallest_mamba_has_the_published_size(shared):
    settings = read_settings([str(shared / "neox/configs/mamba/mamba-130M.yml")]).values
    model = build_config(settings | {"pos_emb": "none", "padded_vocab_size": 50280})[0].model
    assert total_parameters(model) == 129_135_360
