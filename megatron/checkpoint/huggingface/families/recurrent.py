"""The families with recurrent mixers."""

from dataclasses import replace
from typing import Any

from megatron.checkpoint.huggingface import rows
from megatron.checkpoint.huggingface.families.llama import ATTENTION_BIAS, PROJECTIONS, QWEN3, usual_keys
from megatron.checkpoint.huggingface.family import Content, Family, Join, Key, Rule
from megatron.checkpoint.huggingface.layer_rules import DELTA_LAYERS
from megatron.checkpoint.huggingface.rotary_rules import PARTIAL_ROTARY
from megatron.config.architecture import mamba_sizes
from megatron.config.schema.model import ModelConfig


def _read_mamba_sizes(content: Content, config: ModelConfig) -> dict[str, Any]:
    inner = content.get("intermediate_size") or int(content.get("expand", 2) * config.hidden_size)
    rank = content.get("time_step_rank", "auto")
    return {"mamba_inner_size": inner, "mamba_time_step_rank": mamba_sizes(config).rank if rank == "auto" else rank}


def _write_mamba_sizes(config: ModelConfig) -> dict[str, Any]:
    sizes = mamba_sizes(config)
    expand = max(sizes.inner // config.hidden_size, 1)  # a whole number, over which the width itself wins
    return {"intermediate_size": sizes.inner, "expand": expand, "time_step_rank": sizes.rank}


MAMBA = Family(
    model_type="mamba",
    architecture="MambaForCausalLM",
    keys={
        "padded_vocab_size": Key("vocab_size", 50280),
        "num_layers": Key("num_hidden_layers", 32),
        "hidden_size": Key("hidden_size", 768),
        # transformers has no limit. The published models were trained at this length.
        "max_position_embeddings": Key("max_position_embeddings", 2048),
        "rms_norm_epsilon": Key("layer_norm_epsilon", 1e-5),
        "mamba_state_size": Key("state_size", 16),
        "mamba_conv_kernel": Key("conv_kernel", 4),
        "mamba_use_bias_in_conv": Key("use_conv_bias", True),
        "mamba_use_bias_in_linears": Key("use_bias", False),
    },
    fixed={
        "attention_config": ["mamba"],
        "num_attention_heads": 1,
        "norm": "rmsnorm",
        "pos_emb": "none",
        "mamba_use_bias_in_x_proj": False,
    },
    activation=None,
    tied_head=Key("tie_word_embeddings", True),
    rules=(Rule(_read_mamba_sizes, _write_mamba_sizes),),
    required={"hidden_act": "silu"},
    uneven_heads=True,
    base="backbone.",
    block="layers",
    modules={
        "embed": "embeddings",
        "attention_norm": "norm",
        "mamba.conv": "mixer.conv1d",
        **{f"mamba.{name}": f"mixer.{name}" for name in ("x_proj", "dt_proj", "A_log", "D")},
        "mamba.out": "mixer.out_proj",
        "final_norm": "norm_f",
        "head": "lm_head",
    },
    joins=(Join(("mamba.up", "mamba.gate"), ("mixer.in_proj",), rows.one_after_another),),
)

QWEN3_5 = replace(
    QWEN3,
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    keys={
        **usual_keys(
            vocab_size=248320,
            num_attention_heads=16,
            num_key_value_heads=4,
            head_dim=256,
            intermediate_size=12288,
            max_position_embeddings=32768,
        ),
        **ATTENTION_BIAS,
        "linear_num_key_heads": Key("linear_num_key_heads", 16),
        "linear_num_value_heads": Key("linear_num_value_heads", 32),
        "linear_key_head_dim": Key("linear_key_head_dim", 128),
        "linear_value_head_dim": Key("linear_value_head_dim", 128),
        "linear_conv_kernel_dim": Key("linear_conv_kernel_dim", 4),
    },
    fixed={**QWEN3.fixed, "zero_centered_gains": True, "attention_output_gate": True, "rotary_pct": 0.25},
    rules=(PARTIAL_ROTARY, DELTA_LAYERS),
    respellings={"model.language_model.": "model."},
    unused=lambda content: r"mtp\.|model\.visual\.",  # one predicts further tokens, and the other sees
    required={"hidden_act": "silu", "attn_output_gate": True},  # the activation is the delta net's too
    stated={"mtp_num_hidden_layers": 0},
    modules={
        **QWEN3.modules,
        "gated_delta_net.gate": "linear_attn.in_proj_z",
        "gated_delta_net.strength": "linear_attn.in_proj_b",
        "gated_delta_net.decay": "linear_attn.in_proj_a",
        **{f"gated_delta_net.{name}": f"linear_attn.{name}" for name in ("A_log", "dt_bias", "norm")},
        "gated_delta_net.out": "linear_attn.out_proj",
    },
    joins=(
        Join(("attention.qkv", "attention.gate"), PROJECTIONS, rows.qkv_with_gates),
        Join(("gated_delta_net.qkv",), ("linear_attn.in_proj_qkv",), rows.stacked_delta_qkv),
        Join(("gated_delta_net.conv",), ("linear_attn.conv1d",), rows.stacked_delta_qkv),
    ),
)
