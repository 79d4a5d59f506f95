"""Finds the architecture that computes the same function as a model, and the tensors that it needs for that.

A family fits if its config.json, read back, describes the same model. So nothing can be dropped on the way unseen.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.config_json import activation_of, read_config, scaling_of, write_config
from megatron.checkpoint.huggingface.families import FAMILIES, LLAMA, Family
from megatron.checkpoint.layouts import declared_tensors, group_qkv, split_qkv
from megatron.checkpoint.stored import StoredModel, read_shard
from megatron.config.model import ModelConfig
from megatron.messages import UserError
from megatron.parallel.shard import ShardSpec


@dataclass(frozen=True)
class Fit:
    family: Family
    config: ModelConfig
    """The model as the family holds it."""
    additions: list[str]
    """Tensors that the family needs and that leave the function as it is."""
    obstacles: list[str]


def choose_fit(config: ModelConfig, source: str, wanted: Family | None = None) -> Fit:
    fits = [_fit(family, config) for family in ([wanted] if wanted else FAMILIES.values())]
    fits.sort(key=lambda fit: (len(fit.obstacles), len(fit.additions)))
    if not fits[0].obstacles:
        return fits[0]
    lines = [f"{fit.family.architecture} cannot express {', '.join(fit.obstacles)}." for fit in fits[:2]]
    if wanted is None:
        lines.insert(0, f"no Hugging Face architecture that Deepy writes computes the same as {source}. The nearest:")
        lines.append("`deepy generate` and `deepy eval` run the model without an export.")
    elif usable := [name for name, family in FAMILIES.items() if not _fit(family, config).obstacles]:
        lines.append(f"Leave out --architecture, or choose {' or '.join(usable)}.")
    raise UserError("\n".join(lines))


class FittedWeights:
    """The tensors of `fit.config`, made from those of the stored model."""

    def __init__(self, stored: StoredModel, fit: Fit) -> None:
        self.stored, self.config = stored, fit.config
        self.own = declared_tensors(stored.config)

    def read(self, name: str, spec: ShardSpec) -> Tensor:
        if name not in self.own:
            name = name.replace(".mlp_norm.", ".attention_norm.")
        if name not in self.own:
            return torch.full(spec.shape, float(spec.role == "gain"))
        tensor = read_shard(self.stored, name, self.own[name])
        source = self.stored.config
        if ".attention.qkv." not in name or self.config.kv_heads == source.kv_heads:
            return tensor
        query, *shared = split_qkv(tensor, source)
        copies = self.config.kv_heads // source.kv_heads
        key, value = (
            part.unflatten(0, (source.kv_heads, -1)).repeat_interleave(copies, 0).flatten(0, 1) for part in shared
        )
        return group_qkv(query, key, value, self.config.kv_heads)


def _fit(family: Family, config: ModelConfig) -> Fit:
    uneven = config.hidden_size % config.num_attention_heads
    if uneven and (family is LLAMA or "head_dim" not in family.keys):
        return Fit(family, config, [], ["a `hidden_size` that `num_attention_heads` does not divide"])
    # Without positions to turn, the share means nothing, and might not even be valid for a rotary family.
    written = (
        config if config.pos_emb == "rotary" else config.model_copy(update={"pos_emb": "rotary", "rotary_pct": 1.0})
    )
    try:
        _, fitted = read_config(write_config(family, written), family.architecture)
    except UserError:  # whole heads of an odd width cannot be turned
        return Fit(family, config, [], [f"`pos_emb: {config.pos_emb}`", f"`head_dim: {config.head_width}`"])
    ours, theirs = _traits(config), _traits(fitted)
    additions, obstacles = [], []
    for key in (key for key in ours if key in theirs and ours[key] != theirs[key]):
        if addition := _addition(key, ours[key], theirs[key]):
            additions.append(addition)
        else:
            value = getattr(config, key) if key in ("activation", "rotary_pct") else ours[key]
            obstacles.append(f"`{key}: {value if isinstance(value, str) else json.dumps(value)}`")
    return Fit(family, fitted, additions, obstacles)


def _traits(config: ModelConfig) -> dict[str, Any]:
    """All that decides the function, by config key. Sizes that every family stores are left out."""
    traits: dict[str, Any] = {
        "norm": config.norm,
        "activation": activation_of(config),
        "pos_emb": config.pos_emb,
        "gpt_j_residual": config.gpt_j_residual,
        "num_kv_heads": config.kv_heads,
        "head_dim": config.head_width,
        "sliding_window_width": config.sliding_window_width,
        "use_qk_layernorm": config.use_qk_layernorm,
        "use_bias_in_attn_linear": config.use_bias_in_attn_linear,
        "use_bias_in_attn_output": config.attention_output_bias,
        "use_bias_in_mlp": config.use_bias_in_mlp,
        "use_bias_in_head": config.use_bias_in_head,
    }
    if config.gpt_j_residual:
        traits["gpt_j_tied"] = config.gpt_j_tied
    if config.pos_emb == "rotary":
        traits |= {
            "rotary_pct": config.rotary_width / config.head_width,
            "rotary_emb_base": config.rotary_emb_base,
            "rope_scaling": scaling_of(config),
        }
    return traits


def _addition(key: str, ours: Any, theirs: Any) -> str | None:
    if key.startswith("use_bias_") and theirs:
        return "biases of zero"
    if key == "num_kv_heads":
        return "a copy of its key and value head for each query head"
    if key == "gpt_j_tied" and ours:
        return "a copy of each block's norm"
    if (ours, theirs) == ("non_parametric_layernorm", "layernorm"):
        return "norm gains of one"
    return "a position table of zeros" if (ours, theirs) == ("none", "learned") else None
