"""The `Rule`s that several families share: RoPE, sliding windows, and which layers have each of them.

`transformers` 4 states RoPE in top-level keys (`rope_theta`, `rope_scaling`), and version 5 in `rope_parameters`.
The rules read both, and write what both versions read.

The kinds of layer are listed in `layer_types`. Without that list, each family has a default pattern of its own, which
its table passes in as a `LayerPredicate`.
"""

import math
from collections.abc import Callable
from typing import Any

from megatron.checkpoint.huggingface.families.base import ConfigJson, Rule, UnsupportedError
from megatron.config.architecture import delta_sizes
from megatron.config.schema.layers import ATTENTION, DELTA_NET, ROPE_KEYS_BY_METHOD, shortest_pattern
from megatron.config.schema.model import ModelConfig

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_LINEAR = "linear_attention"
_ORIGINAL_LENGTH = "original_max_position_embeddings"

LayerPredicate = Callable[[ConfigJson, int], bool]
"""Takes config.json and a layer's index."""


# RoPE


def rope_rule(base_key: str = "rope_theta", fraction_key: str | None = None) -> Rule:
    """Return the rule for a family whose layers all have the same RoPE.

    The two keys are named as in `transformers` 4. A family without `fraction_key` rotates every channel of a head.
    """

    def read(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
        rope = _rope_parameters(content)
        if any(isinstance(value, dict) for value in rope.values()):
            raise UnsupportedError("rope_parameters", rope, "In this family all layers must have the same RoPE.")
        values = {"rotary_emb_base": rope.get("rope_theta", content.get(base_key, config.rotary_emb_base))}
        if fraction_key:
            values["rotary_pct"] = rope.get("partial_rotary_factor", content.get(fraction_key, config.rotary_pct))
        else:
            _require_full_rope(rope)
        values["rope_scaling"] = _read_scaling(rope, content.get(_ORIGINAL_LENGTH), config)
        return values

    def write(config: ModelConfig) -> dict[str, Any]:
        if config.pos_emb != "rotary":
            return {}
        content: dict[str, Any] = {base_key: config.rotary_emb_base}
        if fraction_key:
            content[fraction_key] = config.rotary_pct
        scaling = _write_scaling(config)
        content["rope_scaling"] = scaling
        if scaling and scaling["rope_type"] == "llama3" and scaling[_ORIGINAL_LENGTH] != 8192:
            # Some of llama.cpp's converters look only at the top level, and otherwise assume 8192.
            content[_ORIGINAL_LENGTH] = scaling[_ORIGINAL_LENGTH]
        return content

    return Rule(read, write)


ROPE = rope_rule()
PARTIAL_ROPE = rope_rule(fraction_key="partial_rotary_factor")


def rope_by_layer_type_rule(default_sliding_base: float, sliding_base_key: str | None = None) -> Rule:
    """Return the rule for a family whose sliding-window layers have their own RoPE base, and no scaling.

    It must come after the family's `sliding_window_rule`.
    """

    def read(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
        by_type = content.get("rope_parameters") or {}
        if by_type.keys() - {_FULL, _SLIDING}:
            raise UnsupportedError("rope_parameters", by_type, f"This family takes one for {_FULL} and {_SLIDING}.")
        full = dict(by_type.get(_FULL) or {})
        sliding = dict(by_type.get(_SLIDING) or {})
        full |= content.get("rope_scaling") or {}
        if _rope_type(sliding) != "default":
            raise UnsupportedError(
                "rope_parameters", sliding, "Only the layers without a window can have RoPE scaling."
            )
        if full.get("truncate") is False:
            raise UnsupportedError("truncate", False, "In this family, `transformers` itself overlooks it.")
        _require_full_rope(full)
        _require_full_rope(sliding)
        sliding_base = sliding.get("rope_theta", content.get(sliding_base_key or "", default_sliding_base))
        return {
            "rotary_emb_base": full.get("rope_theta", content.get("rope_theta", config.rotary_emb_base)),
            "sliding_rotary_emb_base": sliding_base if config.sliding_window_width else None,
            "rope_scaling": _read_scaling(full, None, config),
        }

    def write(config: ModelConfig) -> dict[str, Any]:
        sliding_base = config.sliding_rotary_emb_base or config.rotary_emb_base
        scaling = _write_scaling(config)
        content: dict[str, Any] = {"rope_theta": config.rotary_emb_base, "rope_scaling": scaling}
        if sliding_base_key:
            content[sliding_base_key] = sliding_base
        else:
            unscaled = {"rope_type": "default"}
            content["rope_parameters"] = {
                _FULL: {**(scaling or unscaled), "rope_theta": config.rotary_emb_base},
                _SLIDING: {**unscaled, "rope_theta": sliding_base},
            }
        return content

    return Rule(read, write)


def _read_gpt_j_rope(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
    rotary_dim = content.get("rotary_dim", 64)
    if rotary_dim is None:
        rotary_dim = config.qk_head_dim
    return {"rotary_pct": _rotary_fraction(rotary_dim, config.qk_head_dim)}


GPT_J_ROPE = Rule(_read_gpt_j_rope, lambda config: {"rotary_dim": config.rotary_dim})


def _read_phi3_rope(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
    rope = _rope_parameters(content)
    rope_type = _rope_type(rope)
    if rope_type in ("su", "yarn"):  # Phi-3's earlier names for LongRoPE
        rope["rope_type"] = "longrope"
    elif rope_type not in ("default", "longrope"):
        raise UnsupportedError("rope_type", rope_type, "This family has only longrope.")
    return PARTIAL_ROPE.read({_ORIGINAL_LENGTH: 4096, **content, "rope_scaling": rope}, config)


def _write_phi3_rope(config: ModelConfig) -> dict[str, Any]:
    content = PARTIAL_ROPE.write(config)
    if not config.longrope_threshold:
        return content | {"rope_scaling": None}
    # transformers 4 accepts `type` and LongRoPE's two lists of factors, and nothing else.
    scaling = content["rope_scaling"]
    scaling["type"] = scaling.pop("rope_type")
    content[_ORIGINAL_LENGTH] = scaling.pop(_ORIGINAL_LENGTH)
    if scaling["factor"] == config.max_position_embeddings / content[_ORIGINAL_LENGTH]:
        del scaling["factor"]
    return content


PHI3_ROPE = Rule(_read_phi3_rope, _write_phi3_rope)


def _read_mla_rope(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
    if not config.latent_kv_rank:
        raise UnsupportedError("kv_lora_rank", None)
    rope = _rope_parameters(content)
    rotary_dim = content.get("qk_rope_head_dim", 64)
    head_dim = content.get("qk_nope_head_dim", 128) + rotary_dim
    values = ROPE.read(content, config)
    if values["rope_scaling"] and rope.get("mscale_all_dim"):
        mscale = yarn_mscale(values["rope_scaling"]["factor"], rope["mscale_all_dim"])
        values["attention_scale"] = mscale**2 / math.sqrt(head_dim)
    values["head_dim"] = head_dim
    values["rotary_pct"] = _rotary_fraction(rotary_dim, head_dim)
    return values


def _write_mla_rope(config: ModelConfig) -> dict[str, Any]:
    content = ROPE.write(config)
    scaling = content.get("rope_scaling")
    if scaling and scaling["factor"] > 1 and config.query_scale != 1:
        # Solves yarn_mscale(factor, mscale_all_dim) ** 2 == query_scale.
        scaling["mscale_all_dim"] = (math.sqrt(config.query_scale) - 1) / (0.1 * math.log(scaling["factor"]))
        if scaling.get("attention_factor") == 1:
            # This is how DeepSeek states the same thing. With `attention_factor: 1`, vLLM ignores `mscale_all_dim`.
            del scaling["attention_factor"]
            scaling["mscale"] = scaling["mscale_all_dim"]
    content["qk_rope_head_dim"] = config.rotary_dim
    content["qk_nope_head_dim"] = config.qk_head_dim - config.rotary_dim
    return content


MLA_ROPE = Rule(_read_mla_rope, _write_mla_rope)
"""Also covers MLA's head dimension and softmax scale, which config.json states through its RoPE keys."""


def yarn_mscale(factor: float, weight: float = 1.0) -> float:
    """Return YaRN's attention temperature for a context that is extended by `factor`."""
    return 1 + 0.1 * weight * math.log(factor)


def _rope_parameters(content: ConfigJson) -> dict[str, Any]:
    return dict(content.get("rope_scaling") or content.get("rope_parameters") or {})


def _rope_type(rope: ConfigJson) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _require_full_rope(rope: ConfigJson) -> None:
    fraction = rope.get("partial_rotary_factor", 1.0)
    if fraction != 1.0:
        raise UnsupportedError("partial_rotary_factor", fraction, "This family applies RoPE to whole heads.")


def _rotary_fraction(rotary_dim: int, head_dim: int) -> float:
    """Return `rotary_pct`. The model rounds `rotary_pct * head_dim` down, so an inexact quotient is rounded up."""
    fraction = rotary_dim / head_dim
    if (fraction * head_dim).is_integer():
        return fraction
    return math.nextafter(fraction, 1)


def _read_scaling(rope: ConfigJson, original_length: int | None, config: ModelConfig) -> dict[str, Any] | None:
    """Return Deepy's `rope_scaling`, with the defaults of `transformers` filled in."""
    rope_type = _rope_type(rope)
    if rope_type == "default":
        return None
    if rope_type not in ROPE_KEYS_BY_METHOD:
        raise UnsupportedError("rope_type", rope_type, f"It has {', '.join(ROPE_KEYS_BY_METHOD)}.")
    for key in ("short_mscale", "long_mscale"):
        if rope.get(key):
            raise UnsupportedError(key, rope[key])

    scaling = {"rope_type": rope_type}
    for key in ROPE_KEYS_BY_METHOD[rope_type]:
        if rope.get(key) is not None:
            scaling[key] = rope[key]
    if rope_type != "linear":
        scaling[_ORIGINAL_LENGTH] = original_length or rope.get(_ORIGINAL_LENGTH) or config.max_position_embeddings
    if rope_type in ("yarn", "longrope"):
        scaling.setdefault("factor", config.max_position_embeddings / scaling[_ORIGINAL_LENGTH])
    if rope_type == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
        factor = scaling["factor"]
        attention_factor = yarn_mscale(factor, rope["mscale"]) / yarn_mscale(factor, rope["mscale_all_dim"])
        scaling.setdefault("attention_factor", attention_factor)
    return scaling


def _write_scaling(config: ModelConfig) -> dict[str, Any] | None:
    scaling = config.rope_scaling
    if scaling is None:
        return None
    content = scaling.active_values(config.max_position_embeddings)
    if scaling.rope_type == "llama3":
        # transformers has no default for these two.
        content |= scaling.model_dump(include={"low_freq_factor", "high_freq_factor"})
    return content


# Kinds of layer


def sliding_window_rule(
    is_sliding_by_default: LayerPredicate, default_width: int | None = 4096, has_switch: bool = False
) -> Rule:
    """Return the rule for a family that chooses sliding-window attention layer by layer.

    A family that `has_switch` applies its window only if `use_sliding_window` is set.
    """

    def active_width(content: ConfigJson) -> int | None:
        if has_switch and not content.get("use_sliding_window"):
            return None
        return content.get("sliding_window", default_width)

    def default_layers(content: ConfigJson, config: ModelConfig) -> list[bool]:
        if not active_width(content):
            return [False] * config.num_layers
        return [is_sliding_by_default(content, layer) for layer in range(config.num_layers)]

    def read(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
        is_sliding = _layers_of_type(_SLIDING, content, config) or default_layers(content, config)
        if not any(is_sliding):
            return {}
        width = active_width(content)
        if not width:
            raise UnsupportedError("layer_types", content["layer_types"], "It names a window, and the model has none.")
        return {"sliding_window_width": width, "sliding_window_layers": _layer_pattern(is_sliding)}

    def write(config: ModelConfig) -> dict[str, Any]:
        is_sliding = [layer.window is not None for layer in config.layers]
        content: dict[str, Any]
        if has_switch:
            content = {"sliding_window": config.sliding_window_width, "use_sliding_window": any(is_sliding)}
            if any(is_sliding):
                content["max_window_layers"] = is_sliding.index(True)
        else:
            # Without a switch, transformers builds the window's mask even if no layer uses it.
            content = {"sliding_window": config.sliding_window_width or config.max_position_embeddings}
        # SmolLM3's default depends on which layers have RoPE.
        if is_sliding != default_layers(content | _write_rope_layers(config), config):
            content["layer_types"] = [_SLIDING if sliding else _FULL for sliding in is_sliding]
        return content

    return Rule(read, write)


def all_but_every(period: int, period_key: str = "") -> LayerPredicate:
    """Return a predicate that is false for every `period`-th layer. config.json's `period_key` overrides that."""
    return lambda content, layer: bool((layer + 1) % content.get(period_key, period))


def layer_has_rope(content: ConfigJson, layer: int) -> bool:
    """Return whether a layer of SmolLM3 uses RoPE. The others have no position encoding (NoPE)."""
    flags = content.get("no_rope_layers")  # despite the name, 1 means that the layer has RoPE
    if flags:
        return bool(flags[layer])
    return all_but_every(4, "no_rope_layer_interval")(content, layer)


def _read_rope_layers(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
    return {"rotary_layers": _layer_pattern([layer_has_rope(content, layer) for layer in range(config.num_layers)])}


def _write_rope_layers(config: ModelConfig) -> dict[str, Any]:
    return {"no_rope_layers": [int(config.uses_rope(layer)) for layer in range(config.num_layers)]}


ROPE_LAYERS = Rule(_read_rope_layers, _write_rope_layers)


def _read_switched_window(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
    if not content.get("use_sliding_window"):
        return {"sliding_window_width": None}
    return {"sliding_window_width": content.get("sliding_window", 4096)}


def _write_switched_window(config: ModelConfig) -> dict[str, Any]:
    return {"sliding_window": config.sliding_window_width, "use_sliding_window": bool(config.sliding_window_width)}


SWITCHED_WINDOW = Rule(_read_switched_window, _write_switched_window)
"""A window in every layer if `use_sliding_window` is set, and otherwise in none."""


def _read_delta_layers(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
    is_linear = _layers_of_type(_LINEAR, content, config)
    if not is_linear:
        is_linear_by_default = all_but_every(4, "full_attention_interval")
        is_linear = [is_linear_by_default(content, layer) for layer in range(config.num_layers)]
    return {"attention_config": shortest_pattern([DELTA_NET if linear else "global" for linear in is_linear])}


def _write_delta_layers(config: ModelConfig) -> dict[str, Any]:
    layer_types = [_FULL if layer.mixer == ATTENTION else _LINEAR for layer in config.layers]
    # llama.cpp reads the interval, and not the list.
    interval = [*layer_types, _FULL].index(_FULL) + 1
    # These must be numbers even if no layer uses them.
    size_keys = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    sizes = dict(zip(size_keys, delta_sizes(config), strict=False))
    return {"layer_types": layer_types, "full_attention_interval": interval, **sizes}


DELTA_LAYERS = Rule(_read_delta_layers, _write_delta_layers)
"""A hybrid of Gated DeltaNet and full attention layers, as in Qwen3.5."""


def _layers_of_type(layer_type: str, content: ConfigJson, config: ModelConfig) -> list[bool]:
    """Return whether each layer has `layer_type`, or an empty list if config.json has no `layer_types`."""
    listed = content.get("layer_types") or []
    if listed and (len(listed) != config.num_layers or set(listed) - {layer_type, _FULL}):
        detail = f"It takes {layer_type} or {_FULL} for each of {config.num_layers} layers."
        raise UnsupportedError("layer_types", listed, detail)
    return [entry == layer_type for entry in listed]


def _layer_pattern(flags: list[bool]) -> list[bool] | None:
    """Return the flags as Deepy's keys take them: a repeating pattern, or None for all layers."""
    return None if all(flags) else shortest_pattern(flags)
