"""Finds the architecture that computes the same function as a model, and the tensors that it needs for that.

A family fits if its config.json, read back, describes the same model. So nothing can be dropped on the way unseen.
"""

import json
from dataclasses import dataclass
from typing import Any

from megatron.checkpoint.huggingface.config_json import read_config, write_config
from megatron.checkpoint.huggingface.families import FAMILIES, WIDELY_READ
from megatron.checkpoint.huggingface.family import Family
from megatron.checkpoint.huggingface.portability import fixed_attention_scale, misread_settings, overlooked_window
from megatron.checkpoint.origin import Origin
from megatron.config.architecture import architecture_differences, expert_layers
from megatron.config.schema.layers import RWKV
from megatron.config.schema.model import ModelConfig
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

    @property
    def misread(self) -> dict[str, tuple[Any, Any]]:
        return {} if self.obstacles else misread_settings(self.family, self.config)


def usable_fits(
    config: ModelConfig, source: str, wanted: Family | None = None, preferred: Family | None = None
) -> list[Fit]:
    """At least one, and the best first: the `preferred` family, those that llama.cpp reads rightly, the widely read,
    and by the fewest additions."""
    if config.custom_code:
        raise UserError(f"{source} has layers of your own ({config.custom_code[0]}), which `transformers` lacks.")
    if any(layer.mixer == RWKV for layer in config.layers):
        raise UserError(f"{source} has `rwkv` layers of version 6, and `transformers` has only version 4.")

    def distance(fit: Fit) -> tuple[int, ...]:
        rank = fit.family is not preferred, fit.family not in WIDELY_READ
        misleads = fit.family is not preferred and bool(fit.misread)
        scaled = SCALED_QUERIES in fit.additions
        return not fit.written, len(fit.obstacles), misleads, scaled, *rank, len(fit.additions)

    families = [wanted] if wanted else FAMILIES.values()
    fits = sorted((_fit(family, config, family is preferred) for family in families), key=distance)
    if not fits[0].obstacles:
        return [fit for fit in fits if not fit.obstacles]
    lines = [f"{fit.family.architecture} cannot express {', '.join(fit.obstacles)}." for fit in fits[:2]]
    if wanted is None:
        lines.insert(0, f"no Hugging Face architecture that Deepy writes computes the same as {source}. The nearest:")
        lines.append("`deepy generate` and `deepy eval` run the model without an export.")
    elif usable := [name for name, family in FAMILIES.items() if not _fit(family, config).obstacles]:
        lines.append(f"Leave out --architecture, or choose {' or '.join(usable)}.")
    raise UserError("\n".join(lines))


def own_family(origin: Origin | None) -> Family | None:
    return FAMILIES[origin.config["model_type"]] if origin else None


def portable_fits(fits: list[Fit], source: str, origin: Origin | None, seq_length: int | None) -> list[Fit]:
    """At least one: those that llama.cpp reads as rightly as it reads the model that this one was trained from.

    A window counts only if it hid a token from the run, whose samples have `seq_length` tokens.
    """
    inherited = misread_settings(*read_config(origin.config, origin.name)) if origin else {}

    def new_faults(fit: Fit) -> dict[str, tuple[Any, Any]]:
        faults = {key: values for key, values in fit.misread.items() if values != inherited.get(key)}
        if seq_length and (overlooked_window(faults) or 0) >= seq_length:
            del faults["sliding_window_width"]
        return faults

    if portable := [fit for fit in fits if not new_faults(fit)]:
        return portable
    lines = [
        f"llama.cpp would compute another function than {source}, without an error. "
        f"{explain_misreading(fits[0].family, new_faults(fits[0]))}"
    ]
    # An unexpected family may be the only one left, and then the cause is the key that rules out a usual one.
    for usual in (_fit(family, fits[0].config) for family in WIDELY_READ):
        is_near = usual.written and len(usual.obstacles) == 1
        if is_near and misread_settings(usual.family, usual.config).keys() < fits[0].misread.keys():
            lines.append(f"{usual.family.architecture} cannot express {usual.obstacles[0]}.")
    lines.append(
        "To export it for `transformers` alone, add --transformers_only (in Python, `transformers_only=True`)."
    )
    raise UserError("\n".join(lines))


def explain_misreading(family: Family, misread: dict[str, tuple[Any, Any]]) -> str:
    ours = " and ".join(_setting(key, values[0]) for key, values in misread.items())
    theirs = " and ".join(_setting(key, values[1]) for key, values in misread.items())
    return f"It runs a {family.architecture} rightly with {theirs}, and this model has {ours}."


def same_function(first: ModelConfig, second: ModelConfig) -> bool:
    return (
        not architecture_differences(first, second) and first.max_position_embeddings == second.max_position_embeddings
    )


def _setting(key: str, value: Any) -> str:
    return f"`{key}: {value if isinstance(value, str) else json.dumps(value)}`"


def _fit(family: Family, config: ModelConfig, is_own_family: bool = False) -> Fit:
    uneven = config.hidden_size % config.num_attention_heads and not family.uneven_heads
    obstacles = ["a `hidden_size` that `num_attention_heads` does not divide"] if uneven else []
    if "moe_num_experts" in family.keys and not expert_layers(config):
        return Fit(family, config, [], ["a model without experts"], written=False)
    # Without positions to turn, the share means nothing, and might not even be valid for a rotary family.
    written = (
        config if config.pos_emb == "rotary" else config.model_copy(update={"pos_emb": "rotary", "rotary_pct": 1.0})
    )
    if not is_own_family and (scale := fixed_attention_scale(family, config)):
        written = written.model_copy(update={"attention_scale": scale})  # the queries make up the difference
    try:
        _, fitted = read_config(write_config(family, written), family.architecture)
    except UserError as error:
        cause = " ".join(str(error).replace(f"{family.architecture}: ", "").split()).rstrip(".")
        return Fit(family, config, [], obstacles or [f"this model ({cause})"], written=False)
    additions = []
    for key, (ours, theirs) in architecture_differences(config, fitted).items():
        if key == "attention_scale" and not (config.clip_qkv or config.latent_kv_rank):
            additions.append(SCALED_QUERIES)
        elif key == "sliding_window_width" and theirs is None and ours >= config.max_position_embeddings:
            additions.append("no window, since it spans the context")
        elif addition := _addition(key, ours, theirs):
            additions.append(addition)
        else:
            value = getattr(config, key) if key in ("activation", "rotary_pct") else ours
            obstacles.append(_setting(key, value))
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
