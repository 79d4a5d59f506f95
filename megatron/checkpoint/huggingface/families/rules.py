"""The ways in which config.json states which layers have a window, rotary positions or attention at all.

The ways in which config.json states rotary positions.
"""

import math
from collections.abc import Callable
from typing import Any

from megatron.checkpoint.huggingface.families.base import Content, Rule, Unsupported
from megatron.config.architecture import delta_sizes
from megatron.config.schema.layers import ATTENTION, DELTA_NET, ROPE_KEYS_BY_METHOD, shortest_pattern
from megatron.config.schema.model import ModelConfig

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_Choice = Callable[[Content, int], object]
"""Says of a layer's number what `transformers` takes where config.json has no list."""


def windows(slides: _Choice, usual_width: int | None = 4096, switched: bool = False) -> Rule:
    """`switched` families have a window only under `use_sliding_window`."""

    def by_default(content: Content, config: ModelConfig) -> list[bool]:
        on = content.get("sliding_window", usual_width) and (not switched or content.get("use_sliding_window"))
        return [bool(on and slides(content, number)) for number in range(config.num_layers)]

    def read(content: Content, config: ModelConfig) -> dict[str, Any]:
        sliding = _layers_of_type(_SLIDING, content, config) or by_default(content, config)
        if not any(sliding):
            return {}
        width = content.get("sliding_window", usual_width)
        if not width or (switched and not content.get("use_sliding_window")):
            raise Unsupported("layer_types", content["layer_types"], "It names a window, and the model has none.")
        return {"sliding_window_width": width, "sliding_window_layers": _pattern(sliding)}

    def write(config: ModelConfig) -> dict[str, Any]:
        sliding = [layer.window is not None for layer in config.layers]
        # Where there is no switch, transformers builds the window's mask even if no layer takes it.
        content: dict[str, Any] = {"sliding_window": config.sliding_window_width or config.max_position_embeddings}
        if switched:
            content = {"sliding_window": config.sliding_window_width, "use_sliding_window": any(sliding)}
            content |= {"max_window_layers": sliding.index(True)} if any(sliding) else {}
        if sliding != by_default(content | _write_rotary_layers(config), config):
            content["layer_types"] = [_SLIDING if has else _FULL for has in sliding]
        return content

    return Rule(read, write)


def all_but_every(period: int, key: str = "") -> _Choice:
    return lambda content, number: (number + 1) % content.get(key, period)


def has_rotary(content: Content, number: int) -> bool:
    listed = content.get("no_rope_layers")  # in spite of the name, 1 means rotary
    return bool(listed[number] if listed else all_but_every(4, "no_rope_layer_interval")(content, number))


def _read_rotary_layers(content: Content, config: ModelConfig) -> dict[str, Any]:
    return {"rotary_layers": _pattern([has_rotary(content, number) for number in range(config.num_layers)])}


def _write_rotary_layers(config: ModelConfig) -> dict[str, Any]:
    return {"no_rope_layers": [int(config.uses_rope(number)) for number in range(config.num_layers)]}


def _read_switched_window(content: Content, config: ModelConfig) -> dict[str, Any]:
    return {"sliding_window_width": content.get("sliding_window", 4096) if content.get("use_sliding_window") else None}


def _write_switched_window(config: ModelConfig) -> dict[str, Any]:
    return {"sliding_window": config.sliding_window_width, "use_sliding_window": bool(config.sliding_window_width)}


def _read_delta_layers(content: Content, config: ModelConfig) -> dict[str, Any]:
    by_default = all_but_every(4, "full_attention_interval")
    linear = _layers_of_type(_LINEAR, content, config) or [
        bool(by_default(content, n)) for n in range(config.num_layers)
    ]
    return {"attention_config": shortest_pattern([DELTA_NET if recurs else "global" for recurs in linear])}


def _write_delta_layers(config: ModelConfig) -> dict[str, Any]:
    keys = "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"
    sizes = dict(zip(keys, delta_sizes(config), strict=False))  # numbers even where no layer uses them
    kinds = [_FULL if layer.mixer == ATTENTION else _LINEAR for layer in config.layers]
    # llama.cpp goes by the interval, and not by the list.
    interval = [*kinds, _FULL].index(_FULL) + 1
    return {"layer_types": kinds, "full_attention_interval": interval, **sizes}


def _layers_of_type(kind: str, content: Content, config: ModelConfig) -> list[bool]:
    """Empty where config.json has no list."""
    kinds = content.get("layer_types") or []
    if kinds and (len(kinds) != config.num_layers or set(kinds) - {kind, _FULL}):
        raise Unsupported("layer_types", kinds, f"It takes {kind} or {_FULL} for each of {config.num_layers} layers.")
    return [listed == kind for listed in kinds]


def _pattern(flags: list[bool]) -> list[bool] | None:
    return None if all(flags) else shortest_pattern(flags)


ROTARY_LAYERS = Rule(_read_rotary_layers, _write_rotary_layers)
SWITCHED_WINDOW = Rule(_read_switched_window, _write_switched_window)
DELTA_LAYERS = Rule(_read_delta_layers, _write_delta_layers)


_ORIGINAL = "original_max_position_embeddings"
_LAYER_TYPES = ("full_attention", "sliding_attention")


def rotary(base_key: str = "rope_theta", share_key: str | None = None) -> Rule:
    """One table for all layers. The keys are those of `transformers` 4; a family without `share_key` turns it all."""

    def read(content: Content, config: ModelConfig) -> dict[str, Any]:
        rope = _parameters(content)
        if any(isinstance(value, dict) for value in rope.values()):
            raise Unsupported("rope_parameters", rope, "In this family all layers must turn alike.")
        values = {"rotary_emb_base": rope.get("rope_theta", content.get(base_key, config.rotary_emb_base))}
        if share_key:
            values["rotary_pct"] = rope.get("partial_rotary_factor", content.get(share_key, config.rotary_pct))
        else:
            _require_whole_heads(rope)
        return values | {"rope_scaling": _scaling(rope, content.get(_ORIGINAL), config)}

    def write(config: ModelConfig) -> dict[str, Any]:
        if config.pos_emb != "rotary":
            return {}
        share = {share_key: config.rotary_pct} if share_key else {}
        scaling = _written_scaling(config)
        content = {base_key: config.rotary_emb_base, **share, "rope_scaling": scaling}
        if scaling and scaling["rope_type"] == "llama3" and scaling[_ORIGINAL] != 8192:
            content[_ORIGINAL] = scaling[_ORIGINAL]  # some converters of llama.cpp look only here, or take 8192
        return content

    return Rule(read, write)


def rotary_by_layer_type(sliding_base: float, sliding_key: str | None = None) -> Rule:
    """Layers with a window have a base of their own, and no scaling. It must follow the rule for windows."""

    def read(content: Content, config: ModelConfig) -> dict[str, Any]:
        tables = content.get("rope_parameters") or {}
        if tables.keys() - _LAYER_TYPES:
            raise Unsupported("rope_parameters", tables, f"This family takes one for {' and '.join(_LAYER_TYPES)}.")
        full, sliding = (dict(tables.get(kind) or {}) for kind in _LAYER_TYPES)
        full |= content.get("rope_scaling") or {}
        if _method(sliding) != "default":
            raise Unsupported("rope_parameters", sliding, "Only the layers without a window can be stretched.")
        if full.get("truncate") is False:
            raise Unsupported("truncate", False, "In this family, `transformers` itself overlooks it.")
        _require_whole_heads(full)
        _require_whole_heads(sliding)
        base = sliding.get("rope_theta", content.get(sliding_key or "", sliding_base))
        return {
            "rotary_emb_base": full.get("rope_theta", content.get("rope_theta", config.rotary_emb_base)),
            "sliding_rotary_emb_base": base if config.sliding_window_width else None,
            "rope_scaling": _scaling(full, None, config),
        }

    def write(config: ModelConfig) -> dict[str, Any]:
        base, scaling = config.sliding_rotary_emb_base or config.rotary_emb_base, _written_scaling(config)
        content: dict[str, Any] = {"rope_theta": config.rotary_emb_base, "rope_scaling": scaling}
        if sliding_key:
            return content | {sliding_key: base}
        usual = {"rope_type": "default"}
        tables = {**(scaling or usual), "rope_theta": config.rotary_emb_base}, {**usual, "rope_theta": base}
        return content | {"rope_parameters": dict(zip(_LAYER_TYPES, tables, strict=True))}

    return Rule(read, write)


def share_of(channels: int, width: int) -> float:
    """`rotary_pct`. The model rounds the share's product down, which must not lose a channel."""
    share = channels / width
    return share if (share * width).is_integer() else math.nextafter(share, 1)


def _read_gpt_j(content: Content, config: ModelConfig) -> dict[str, Any]:
    channels = content.get("rotary_dim", 64)
    return {"rotary_pct": share_of(config.qk_head_dim if channels is None else channels, config.qk_head_dim)}


def _read_phi3(content: Content, config: ModelConfig) -> dict[str, Any]:
    rope = _parameters(content)
    if (method := _method(rope)) in ("su", "yarn"):  # earlier names
        rope["rope_type"] = "longrope"
    elif method not in ("default", "longrope"):
        raise Unsupported("rope_type", method, "This family has only longrope.")
    return PARTIAL_ROTARY.read({_ORIGINAL: 4096, **content, "rope_scaling": rope}, config)


def _write_phi3(config: ModelConfig) -> dict[str, Any]:
    content = PARTIAL_ROTARY.write(config)
    if not config.longrope_threshold:
        return content | {"rope_scaling": None}
    # transformers 4 takes the method and the two lists, and nothing else.
    scaling = content["rope_scaling"]
    scaling["type"], content[_ORIGINAL] = scaling.pop("rope_type"), scaling.pop(_ORIGINAL)
    if scaling["factor"] == config.max_position_embeddings / content[_ORIGINAL]:
        del scaling["factor"]
    return content


def _read_latent(content: Content, config: ModelConfig) -> dict[str, Any]:
    if not config.latent_kv_rank:
        raise Unsupported("kv_lora_rank", None)
    turned, rope = content.get("qk_rope_head_dim", 64), _parameters(content)
    width, values = content.get("qk_nope_head_dim", 128) + turned, ROTARY.read(content, config)
    if values["rope_scaling"] and rope.get("mscale_all_dim"):
        gain = _yarn_gain(values["rope_scaling"]["factor"], rope["mscale_all_dim"])
        values["attention_scale"] = gain**2 / math.sqrt(width)
    return values | {"head_dim": width, "rotary_pct": share_of(turned, width)}


def _write_latent(config: ModelConfig) -> dict[str, Any]:
    content = ROTARY.write(config)
    if (scaling := content.get("rope_scaling")) and scaling["factor"] > 1 and config.query_scale != 1:
        scaling["mscale_all_dim"] = (math.sqrt(config.query_scale) - 1) / (0.1 * math.log(scaling["factor"]))
        if scaling.get("attention_factor") == 1:
            # DeepSeek's own spelling of the same. At `attention_factor: 1`, vLLM leaves out `mscale_all_dim`.
            del scaling["attention_factor"]
            scaling["mscale"] = scaling["mscale_all_dim"]
    widths = {"qk_rope_head_dim": config.rotary_dim, "qk_nope_head_dim": config.qk_head_dim - config.rotary_dim}
    return content | widths


def _parameters(content: Content) -> dict[str, Any]:
    return dict(content.get("rope_scaling") or content.get("rope_parameters") or {})


def _method(rope: Content) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _require_whole_heads(rope: Content) -> None:
    if (share := rope.get("partial_rotary_factor", 1.0)) != 1.0:
        raise Unsupported("partial_rotary_factor", share, "This family turns whole heads.")


def _scaling(rope: Content, original: int | None, config: ModelConfig) -> dict[str, Any] | None:
    if (method := _method(rope)) == "default":
        return None
    if method not in ROPE_KEYS_BY_METHOD:
        raise Unsupported("rope_type", method, f"It has {', '.join(ROPE_KEYS_BY_METHOD)}.")
    for key in ("short_mscale", "long_mscale"):
        if rope.get(key):
            raise Unsupported(key, rope[key])
    scaling = {"rope_type": method} | {
        key: rope[key] for key in ROPE_KEYS_BY_METHOD[method] if rope.get(key) is not None
    }
    if method != "linear":
        scaling[_ORIGINAL] = original or rope.get(_ORIGINAL) or config.max_position_embeddings
    if method in ("yarn", "longrope"):
        scaling.setdefault("factor", config.max_position_embeddings / scaling[_ORIGINAL])
    if method == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (_yarn_gain(scaling["factor"], rope[key]) for key in ("mscale", "mscale_all_dim"))
        scaling.setdefault("attention_factor", above / below)
    return scaling


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(factor)


def _written_scaling(config: ModelConfig) -> dict[str, Any] | None:
    if (scaling := config.rope_scaling) is None:
        return None
    bounds = {"low_freq_factor", "high_freq_factor"} if scaling.rope_type == "llama3" else set()  # have no default
    return scaling.active_values(config.max_position_embeddings) | scaling.model_dump(include=bounds)


ROTARY = rotary()
PARTIAL_ROTARY = rotary(share_key="partial_rotary_factor")
GPT_J_ROTARY = Rule(_read_gpt_j, lambda config: {"rotary_dim": config.rotary_dim})
PHI3_ROTARY = Rule(_read_phi3, _write_phi3)
LATENT_ROTARY = Rule(_read_latent, _write_latent)
"""With the widths and the scale of latent attention, which config.json states along with it."""
