"""Reads `attention_config` and `mlp_config` into the shortest list of kinds that repeats through the blocks."""

from collections.abc import Collection, Iterable
from itertools import chain, islice, repeat
from typing import Any

from megatron.config import fates
from megatron.config.custom import is_import_string
from megatron.config.layers import FEED_FORWARD_KINDS, MIXER_KINDS, shortest_pattern
from megatron.config.limits import LARGEST
from megatron.config.report import Report, show

_MOST = LARGEST["num_layers"]


def read_layer_lists(values: dict[str, Any], report: Report) -> None:
    """Changes `values` in place."""
    for key, known in (("attention_config", MIXER_KINDS), ("mlp_config", FEED_FORWARD_KINDS)):
        kinds = listed_kinds(values.pop(key, None))
        if key == "attention_config" and "flash" in kinds:
            report.ignore(key, fates.KERNELS)
            kinds = ["global" if kind == "flash" else kind for kind in kinds]
        if len(kinds) > _MOST:
            report.refuse(key, f"`{key}` lists more than {_MOST:,} blocks.")
        elif kinds and _are_known(kinds, key, known, report):
            values[key] = shortest_pattern(kinds)


def listed_kinds(value: Any) -> list[str]:
    """Of a kind, a list of kinds, or GPT-NeoX's `[[kind, ...], repeats]`. It stops just past the most blocks."""
    if not isinstance(value, list):
        return [] if value is None else [str(value)]
    if len(value) == 2 and (value[1] == "all" or isinstance(value[1], int)):
        parts: Iterable[list[str]] = repeat(
            listed_kinds(value[0]), 1 if value[1] == "all" else min(value[1], _MOST + 1)
        )
    else:
        parts = map(listed_kinds, value)
    return list(islice(chain.from_iterable(parts), _MOST + 1))


def _are_known(kinds: list[str], key: str, known: Collection[str], report: Report) -> bool:
    unknown = sorted(kind for kind in set(kinds) if kind not in known and not is_import_string(kind))
    for kind in unknown:
        if key == "attention_config" and kind in fates.REFUSED_LAYER_KINDS:
            report.unsupported(key, fates.REFUSED_LAYER_KINDS[kind])
        else:
            text = f"`{key}` names the unknown kind {show(kind)}."
            report.refuse(key, f"{text} Use {', '.join(known)}, or your own class as package.module:Class.")
    return not unknown
