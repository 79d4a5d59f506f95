"""Writes docs/keys.md from the sections and the tables of fates."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from megatron.config import neox_keys
from megatron.config.schema.base import Section
from megatron.config.schema.run import SECTIONS, allowed_types, nested_section

_INTRODUCTION = """\
# Config keys

<!-- Written by `python tools/write_references.py`. Edit the docstrings in megatron/config instead. -->

This page lists every config key, with its values and its default. [Configuration](configuration.md) explains how to
write and merge config files. A dotted name, such as `optimizer.type`, is a key inside a block (a YAML mapping).
Every key of current and earlier GPT-NeoX versions is either in a section below, [an alias](#other-names) of one,
[ignored](#ignored-keys) or [refused](#refused-keys).
"""
_TYPE_NAMES = {int: "integer", float: "number", bool: "true, false", str: "text", tuple: "list", dict: "block"}


def key_reference(introduced: bool = True) -> str:
    """The introduction links to other pages of the manual."""
    lines = [_INTRODUCTION] if introduced else []
    for section in (*SECTIONS.values(), neox_keys.RetiredConfig):
        lines += _table(str(section.__doc__), "", ("key", "values", "default", "meaning"), _field_rows(section, ""))
    lines += _table("Other names", "", ("as written", "meaning"), _alias_rows())
    lines += _table(
        "Ignored keys",
        "These keys do not change the mathematics of a run, so Deepy ignores them. "
        "A notice names any that is not at its default.",
        ("why", "keys"),
        ((reason, _names(keys)) for reason, keys in _joined(neox_keys.IGNORED, neox_keys.RETIRED_IGNORED).items()),
    )
    lines += _table(
        "Refused keys",
        "Deepy lacks these features. A key is accepted only at its default, or a block with `enabled: false`.",
        ("feature", "keys"),
        _refused_rows(),
    )
    return "\n".join(lines)


def markdown_table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _table(title: str, preface: str, header: tuple[str, ...], rows: Iterator[tuple[str, ...]]) -> list[str]:
    return [f"## {title}", "", *([preface, ""] if preface else []), markdown_table(header, rows), ""]


def _joined(today: dict[str, dict[str, Any]], earlier: dict[str, dict[str, Any]]) -> dict[str, list[str]]:
    return {reason: [*today.get(reason, ()), *earlier.get(reason, ())] for reason in today | earlier}


def _names(keys: Any) -> str:
    return ", ".join(f"`{key}`" for key in keys)


def _field_rows(section: type[Section], prefix: str) -> Iterator[tuple[str, ...]]:
    # A section's own keys come before those of its parts.
    for name, field in sorted(section.model_fields.items(), key=lambda item: item[0] not in section.__annotations__):
        meaning, block = " ".join((field.description or "").split()), nested_section(field.annotation)
        if block:
            yield f"`{prefix}{name}`", "block", "", meaning
            yield from _field_rows(block, f"{prefix}{name}.")
        else:
            yield f"`{prefix}{name}`", _values(field.annotation), _default(field), meaning


def _values(annotation: Any) -> str:
    kind = next(allowed_types(annotation))
    return _names(get_args(kind)) if get_origin(kind) is Literal else _TYPE_NAMES[get_origin(kind) or kind]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default is None else f"`{json.dumps(field.default)}`"


def _alias_rows() -> Iterator[tuple[str, ...]]:
    yield from ((f"`{key}`", f"`{alias.target}`") for key, alias in neox_keys.RENAMED.items())
    for key, (target, value) in neox_keys.SWITCHES.items():
        yield f"`{key}: true`", f"`{target}: {value}`"
    for key, words in neox_keys.VALUE_ALIASES.items():
        yield from ((f"`{key}: {word}`", f"`{key}: {meaning}`") for word, meaning in words.items())
    yield from ((f"`{key}`", meaning) for key, meaning in neox_keys.TRANSLATED.items())


def _refused_rows() -> Iterator[tuple[str, ...]]:
    features = _joined(neox_keys.REFUSED, neox_keys.RETIRED_REFUSED)
    for key, words in (neox_keys.REFUSED_VALUES | {"attention_config": neox_keys.REFUSED_LAYER_KINDS}).items():
        for word, feature in words.items():
            features.setdefault(feature, []).append(f"{key}: {word}")
    yield from ((feature, _names(keys)) for feature, keys in features.items())
    yield (
        "DeepSpeed settings that change results",
        f"in `deepspeed_extra_args`, all but {_names(neox_keys.DEEPSPEED_LOGGING_KEYS)}",
    )
