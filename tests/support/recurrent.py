"""Small recurrent models, with sizes that are not the defaults."""

import torch

from megatron.config.build import build_config
from megatron.model import LanguageModel

ROWS = 50
SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 128}
MAMBA = {"mamba_inner_size": 48, "mamba_state_size": 5, "mamba_conv_kernel": 3, "mamba_use_bias_in_linears": True}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 6}
RWKV = {"dim_att": 48, "head_size": 12, "ffn_dim": 45}
MODELS = {
    "mamba": {"attention_config": ["mamba"], "pos_emb": "none", **MAMBA},
    "delta": {"attention_config": ["gated_delta_net"], "pos_emb": "none", **DELTA},
    "rwkv": {"attention_config": ["rwkv"], "pos_emb": "none", **RWKV},
    "hybrid": {
        "attention_config": ["mamba", "gated_delta_net", "global", "rwkv"],
        "num_layers": 4,
        "pos_emb": "rotary",
        **MAMBA,
        **DELTA,
        **RWKV,
    },
}


def config_of(name, **keys):
    return build_config({**SIZES, "padded_vocab_size": ROWS, **MODELS[name], **keys})[0]


def perturbed_model(name, dtype=torch.float32, **keys):
    """Every weight is moved from where it starts, so that none is idle."""
    config, generator = config_of(name, **keys), torch.Generator().manual_seed(0)
    model = LanguageModel(config.model, config.compute)
    start = model.initial_weights(0)
    return model.materialize(
        lambda name, spec: start(name, spec) + 0.15 * torch.randn(spec.shape, generator=generator), dtype=dtype
    )


def some_tokens(length):
    return torch.randint(ROWS, (2, length), generator=torch.Generator().manual_seed(1))


def assert_near(found, expected, share=1e-4, floor=0.0):
    """Each tensor is within a share of its own size."""
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (ours.double() - theirs).norm() <= share * theirs.double().norm() + floor, number
