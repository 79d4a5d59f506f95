"""Translates between config.json and ModelConfig."""

import math
from collections.abc import Mapping
from typing import Any

from megatron.checkpoint.huggingface.families import FAMILIES, GPT_2, GPT_J, QWEN2, Family
from megatron.config import consistency
from megatron.config.errors import validate
from megatron.config.model import ModelConfig
from megatron.config.report import Report, show
from megatron.config.rope import RopeScaling
from megatron.messages import UserError

Content = Mapping[str, Any]

# The first name of each meaning is the one that is written.
_PLAIN_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), ("gelu", False)),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), ("gelu", True)
    ),
    **dict.fromkeys(("silu", "swish"), ("silu", False)),
    "relu": ("relu", False),
    "mish": ("mish", False),
}
_GATED_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), ("swiglu", False)),
    **dict.fromkeys(("gelu", "gelu_python"), ("geglu", False)),
    "relu": ("reglu", False),
    "sigmoid": ("glu", False),
    "linear": ("bilinear", False),
}
_ROPE_ENTRIES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_SCALING_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "attention_factor", "truncate"),
}
_GPT_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# Keys that restate or qualify each other, so that a change to one outdates all.
_SAID_TOGETHER = (
    {"rope_parameters", "rope_scaling", "original_max_position_embeddings", "max_position_embeddings"}
    | {*_ROPE_ENTRIES, *_ROPE_ENTRIES.values()},
    {"sliding_window", "use_sliding_window", "max_window_layers", "layer_types"},
    {"n_positions", "n_ctx", "max_position_embeddings"},
)


class _Unsupported(Exception):
    def __init__(self, key: str, value: Any, detail: str = "") -> None:
        super().__init__(f"Deepy cannot compute a model with `{key}`: {show(value)}. {detail}".strip())


def read_config(content: Content, source: str) -> tuple[Family, ModelConfig]:
    try:
        family = _family(content)
        if family in (GPT_2, GPT_J):
            content = {**content, **{key: content[alias] for alias, key in _GPT_ALIASES.items() if alias in content}}
        config = _validated(_plain_values(family, content), family, source)
        values = {**config.model_dump(), **_positions(family, content, config)}
    except _Unsupported as error:
        raise UserError(f"{source}: {error}") from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"{source}: the rotary or window settings are malformed ({error}).") from None
    return family, _validated(values, family, source, cross_check=True)


def write_config(family: Family, config: ModelConfig) -> dict[str, Any]:
    """As near to `config` as the family comes, in keys that `transformers` 4 and 5 both read."""
    values = config.model_dump()
    values.update(num_kv_heads=config.kv_heads, head_dim=config.head_width, ffn_hidden_size=config.mlp_width)
    values["use_bias_in_attn_linear"] |= config.attention_output_bias
    names = (name for name, meaning in _activations(family).items() if meaning == activation_of(config))
    content = {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        **{key.name: values[ours] for ours, key in family.keys.items()},
        family.activation.name: next(names, family.activation.default),
        family.tied_head.name: not config.no_weight_tying,
    }
    if family.rope_keys and config.pos_emb == "rotary":
        content |= {key: values[_ROPE_ENTRIES[entry]] for entry, key in family.rope_keys.items()}
        content["rope_scaling"] = scaling_of(config)
    if family in (GPT_2, GPT_J):
        content["embd_pdrop"] = config.hidden_dropout
    if family is GPT_2:
        content["n_ctx"] = config.max_position_embeddings  # llama.cpp's converter reads this older name
    if family is GPT_J:
        content["rotary_dim"] = config.rotary_width
    if family is QWEN2:
        content["use_sliding_window"] = config.sliding_window_width is not None
        content |= {"max_window_layers": 0} if content["use_sliding_window"] else {}
    return content


def revise_config(content: Content, family: Family, config: ModelConfig, source: str) -> dict[str, Any]:
    """The config.json of `source` as it is spelt, but for the keys in which `config` differs from it."""
    own_family, own = read_config(content, source)
    before, now = write_config(own_family, own), write_config(family, config)
    # Dropout that is off is a run's default, and not a change.
    changed = {
        key
        for key in before.keys() | now.keys()
        if own_family is not family or (before.get(key) != now.get(key) and (now.get(key) or "drop" not in key))
    }
    stale = changed.union(*(group for group in _SAID_TOGETHER if changed & group))
    return now | {key: value for key, value in content.items() if key not in stale}


def activation_of(config: ModelConfig) -> tuple[str, bool]:
    """The function under one name, and whether it is GELU's tanh form."""
    name = "silu" if config.activation == "swish" else config.activation
    return name, name == "gelu" and config.bias_gelu_fusion


def scaling_of(config: ModelConfig) -> dict[str, Any] | None:
    """The entries of `rope_scaling` that its method uses, less those of YaRN that are at their default."""
    if config.rope_scaling is None:
        return None
    method, values = config.rope_scaling.rope_type, config.rope_scaling.model_dump()
    values["original_max_position_embeddings"] = (
        values["original_max_position_embeddings"] or config.max_position_embeddings
    )
    defaults = {key: field.default for key, field in RopeScaling.model_fields.items()} if method == "yarn" else {}
    return {"rope_type": method} | {
        key: values[key] for key in _SCALING_KEYS[method] if values[key] != defaults.get(key)
    }


def _family(content: Content) -> Family:
    model_type = content.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise _Unsupported("model_type", model_type, f"It reads {', '.join(FAMILIES)}.")
    family = FAMILIES[model_type]
    if content.get("quantization_config"):
        raise _Unsupported("quantization_config", content["quantization_config"], "Use the unquantised model.")
    if isinstance(content.get("auto_map"), dict) and "AutoModelForCausalLM" in content["auto_map"]:
        raise _Unsupported("auto_map", content["auto_map"], "The model brings code of its own.")
    for key, value in {"is_causal": True, "per_layer_config": {}, "pruned_heads": {}, **family.required}.items():
        if content.get(key) not in (None, value):
            raise _Unsupported(key, content[key])
    return family


def _activations(family: Family) -> dict[str, tuple[str, bool]]:
    return _GATED_ACTIVATIONS if family.gated else _PLAIN_ACTIVATIONS


def _plain_values(family: Family, content: Content) -> dict[str, Any]:
    values = {**family.fixed, **{ours: content.get(*key) for ours, key in family.keys.items()}}
    values["attention_dropout"] = values["attention_dropout"] or 0.0
    name = content.get(*family.activation)
    if not isinstance(name, str) or name not in _activations(family):
        raise _Unsupported(family.activation.name, name, f"This family takes {', '.join(_activations(family))}.")
    values["activation"], values["bias_gelu_fusion"] = _activations(family)[name]
    tied = content.get(*family.tied_head)
    if not isinstance(tied, bool):
        raise _Unsupported(family.tied_head.name, tied, "It must be true or false.")
    return {**values, "no_weight_tying": not tied}


def _validated(values: Content, family: Family, source: str, cross_check: bool = False) -> ModelConfig:
    report = Report({ours: f"{source} (`{key.name}`)" for ours, key in family.keys.items()})
    report.origins |= dict.fromkeys(("rope_scaling", "rotary_pct", "rotary_emb_base"), source)
    config = validate(ModelConfig, values, report)
    if config is not None and config.padded_vocab_size is None:
        report.refuse("padded_vocab_size", "the vocabulary's size is missing.")
    if config is not None and cross_check:
        consistency.check_model(config, None, report)
    report.raise_problems()
    assert config is not None
    return config


def _positions(family: Family, content: Content, config: ModelConfig) -> dict[str, Any]:
    if family is GPT_J:
        channels = content.get("rotary_dim", 64)
        share = (config.head_width if channels is None else channels) / config.head_width
        # The model rounds the share's product down, which must not lose a channel.
        return {"rotary_pct": share if (share * config.head_width).is_integer() else math.nextafter(share, 1)}
    if not family.rope_keys:
        return {}
    rope = dict(content.get("rope_scaling") or content.get("rope_parameters") or {})
    values = {"sliding_window_width": _qwen2_window(content, config)} if family is QWEN2 else {}
    for entry, key in family.rope_keys.items():
        if entry in rope or key in content:
            values[_ROPE_ENTRIES[entry]] = rope.pop(entry, content.get(key))
    if (share := rope.pop("partial_rotary_factor", 1.0)) != 1.0:
        raise _Unsupported("partial_rotary_factor", share, f"{family.architecture} turns whole heads.")
    return {**values, "rope_scaling": _scaling(rope, content, config)}


def _scaling(rope: Content, content: Content, config: ModelConfig) -> dict[str, Any] | None:
    method = rope.get("rope_type", rope.get("type", "default"))
    if any(isinstance(value, dict) for value in rope.values()):
        raise _Unsupported("rope_parameters", rope, "All layers must turn alike.")
    if method == "default":
        return None
    if method not in _SCALING_KEYS:
        raise _Unsupported("rope_type", method, f"It has {', '.join(_SCALING_KEYS)}.")
    scaling = {"rope_type": method} | {key: rope[key] for key in _SCALING_KEYS[method] if rope.get(key) is not None}
    if method != "linear":
        key = "original_max_position_embeddings"
        scaling[key] = content.get(key) or rope.get(key) or config.max_position_embeddings
        if method == "yarn":
            scaling.setdefault("factor", config.max_position_embeddings / scaling[key])
    if method == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (1 + 0.1 * rope[key] * math.log(scaling["factor"]) for key in ("mscale", "mscale_all_dim"))
        scaling.setdefault("attention_factor", above / below)
    return scaling


def _qwen2_window(content: Content, config: ModelConfig) -> int | None:
    if not content.get("use_sliding_window") or config.sliding_window_width is None:
        return None
    first = content.get("max_window_layers", 28)
    key = "layer_types" if content.get("layer_types") else "max_window_layers"
    windowed = {kind == "sliding_attention" for kind in content.get("layer_types") or ()}
    windowed = windowed or {first <= 0, first < config.num_layers}
    if len(windowed) > 1:
        raise _Unsupported(key, content.get(key, first), "The sliding window must cover all layers or none.")
    return config.sliding_window_width if windowed.pop() else None
