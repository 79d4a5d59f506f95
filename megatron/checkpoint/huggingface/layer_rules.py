"""The ways in which config.json states which layers have a window, rotary positions or attention at all."""

from collections.abc import Callable
from typing import Any

from megatron.checkpoint.huggingface.family import Content, Rule, Unsupported
from megatron.config.architecture import delta_sizes
from megatron.config.schema.layers import ATTENTION, DELTA_NET, shortest_pattern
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
