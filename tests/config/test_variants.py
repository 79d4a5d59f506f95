"""The keys of attention's variants: what they are refused with, and when they are inactive."""

import pytest

from megatron.config.architecture import architecture_of
from megatron.config.build import build_config
from megatron.config.schema.layers import LayerSpec
from megatron.messages import UserError

TINY = {"num_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 128}
ROTARY = {"pos_emb": "rotary"}
LATENT = {**ROTARY, "rotary_pct": 0.5, "latent_kv_rank": 24}


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"norm_placement": "both", "gpt_j_residual": True}, "gpt_j_residual: false"),
        ({"zero_centered_gains": True}, "needs `norm: rmsnorm`"),
        ({"use_qk_layernorm": True, "qk_norm_across_heads": True}, "needs `norm: rmsnorm`"),
        ({"sliding_window_layers": []}, "is empty"),
        ({"pos_emb": "rpe", "pipe_parallel_size": 2}, "rpe.*Set it to 1"),
        ({"pos_emb": "rpe", "rpe_max_distance": 16}, "rpe_max_distance"),
        ({"pos_emb": "rpe", "attention_backend": "flex"}, "Use auto or tiled"),
        ({"pos_emb": "sinusoidal", "hidden_size": 63, "head_dim": 8}, "even `hidden_size`"),
        ({"attention_softcap": 50, "attention_backend": "flash"}, "cannot honour `attention_softcap`"),
        ({"attention_config": ["local"], "attention_backend": "cudnn"}, "cannot honour `local`"),
        ({**LATENT, "num_kv_heads": 2}, "Remove `num_kv_heads`"),
        ({**LATENT, "clip_qkv": 2}, "`clip_qkv` does not work"),
        ({**LATENT, "rotary_pct": 1}, "`rotary_pct` below 1"),
        ({**LATENT, "latent_value_head_dim": 17}, "must not exceed"),
        ({**LATENT, "fp8": True, "precision": "bfloat16"}, "`latent_kv_rank` is 24"),
        ({**ROTARY, "rope_scaling": {"rope_type": "longrope", "factor": 2, "short_factor": [1] * 8}}, "long_factor"),
    ],
)
def test_refusals(keys, pattern):
    with pytest.raises(UserError, match=pattern):
        build_config(TINY | keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"sliding_window_layers": [True, False]},
        {"rotary_layers": [True, False]},
        {"sliding_rotary_emb_base": 5},
        {"rpe_num_buckets": 8},
        {"sparsity_config": {"block": 8}},
        {"qk_norm_across_heads": True},
        {"latent_query_rank": 8},
    ],
    ids=str,
)
def test_an_inactive_key_is_named_and_leaves_the_model_as_it_is(keys):
    config, [notice] = build_config(TINY | keys)
    assert notice.startswith("ignored") and notice.endswith(next(iter(keys)))
    assert architecture_of(config.model) == architecture_of(build_config(TINY)[0].model)


def test_gpt_neox_s_sparse_config_gives_every_other_block_a_local_window():
    keys = {"attention_config": [[["local", "global"], "all"]], "sparsity_config": {"num_sliding_window_blocks": 32}}
    config, notices = build_config(TINY | ROTARY | keys)
    assert config.model.layers == [LayerSpec("attention", "mlp", 17 * 16, 16), LayerSpec("attention", "mlp", None)] * 2
    assert notices == []


def test_the_start_up_check_gets_a_block_of_each_kind():
    keys = {"sliding_window_width": 8, "sliding_window_layers": [True, True, False], "sliding_rotary_emb_base": 50}
    model = build_config(TINY | ROTARY | keys | {"num_layers": 12, "rotary_layers": [True, True, True, False]})[0].model
    layers = model.one_block_of_each_kind().layers
    assert len(layers) == 4 and set(layers) == set(model.layers)
