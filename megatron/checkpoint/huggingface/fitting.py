"""Finds the architecture that computes the same function as a model, and the tensors that it needs for that.

A family fits if its config.json, read back, describes the same model. So nothing can be dropped on the way unseen.
"""

import json
from dataclasses import dataclass
from typing import Any

from megatron.checkpoint.huggingface.config_json import read_config, write_config
from megatron.checkpoint.huggingface.families import FAMILIES, WIDELY_READ
from megatron.checkpoint.huggingface.family import Family
from megatron.config.experts import expert_layers
from megatron.config.model import ModelConfig
from megatron.config.recurrent import RWKV
from megatron.messages import UserError

SCALED_QUERIES = "queries with `attention_scale` folded in"


@dataclass(frozen=True)
class Fit:
    family: Family
    config: ModelConfig
    """The model as the family holds it."""
    additions: list[str]
    """Tensors that the family needs and that leave the function as it is."""
    obstacles: list[str]
    written: bool = True
    """False where the family has no config.json that comes near."""


def usable_fits(
    config: ModelConfig, source: str, wanted: Family | None = None, preferred: Family | None = None
) -> list[Fit]:
    """At least one, and the best first: the `preferred` family, the widely read, and by the fewest additions."""
    if config.custom_code:
        raise UserError(f"{source} has layers of your own ({config.custom_code[0]}), which `transformers` lacks.")
    if any(layer.mixer == RWKV for layer in config.layers):
        raise UserError(f"{source} has `rwkv` layers of version 6, and `transformers` has only version 4.")

    def distance(fit: Fit) -> tuple[int, ...]:
        rank = fit.family is not preferred, fit.family not in WIDELY_READ
        return not fit.written, len(fit.obstacles), SCALED_QUERIES in fit.additions, *rank, len(fit.additions)

    fits = sorted((_fit(family, config) for family in ([wanted] if wanted else FAMILIES.values())), key=distance)
    if not fits[0].obstacles:
        return [fit for fit in fits if not fit.obstacles]
    lines = [f"{fit.family.architecture} cannot express {', '.join(fit.obstacles)}." for fit in fits[:2]]
    if wanted is None:
        lines.insert(0, f"no Hugging Face architecture that Deepy writes computes the same as {source}. The nearest:")
        lines.append("`deepy generate` and `deepy eval` run the model without an export.")
    elif usable := [name for name, family in FAMILIES.items() if not _fit(family, config).obstacles]:
        lines.append(f"Leave out --architecture, or choose {' or '.join(usable)}.")
    raise UserError("\n".join(lines))


def same_function(first: ModelConfig, second: ModelConfig) -> bool:
    return not first.differences(second) and first.max_position_embeddings == second.max_position_embeddings


def _fit(family: Family, config: ModelConfig) -> Fit:
    uneven = config.hidden_size % config.num_attention_heads and not family.uneven_heads
    obstacles = ["a `hidden_size` that `num_attention_heads` does not divide"] if uneven else []
    if "moe_num_experts" in family.keys and not expert_layers(config):
        return Fit(family, config, [], ["a model without experts"], written=False)
    # Without positions to turn, the share means nothing, and might not even be valid for a rotary family.
    written = (
        config if config.pos_emb == "rotary" else config.model_copy(update={"pos_emb": "rotary", "rotary_pct": 1.0})
    )
    try:
        _, fitted = read_config(write_config(family, written), family.architecture)
    except UserError as error:
        cause = " ".join(str(error).replace(f"{family.architecture}: ", "").split()).rstrip(".")
        return Fit(family, config, [], obstacles or [f"this model ({cause})"], written=False)
    additions = []
    for key, (ours, theirs) in config.differences(fitted).items():
        if key == "attention_scale" and not (config.clip_qkv or config.latent_kv_rank):
            additions.append(SCALED_QUERIES)
        elif addition := _addition(key, ours, theirs):
            additions.append(addition)
        else:
            value = getattr(config, key) if key in ("activation", "rotary_pct") else ours
            obstacles.append(f"`{key}: {value if isinstance(value, str) else json.dumps(value)}`")
    return Fit(family, fitted, additions, obstacles)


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
