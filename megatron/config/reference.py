"""Generate the key reference, for docs/keys.md and for `deepy check --keys`.

A section's docstring is its heading, and a field's docstring is its description. The tables of aliases, ignored keys
and refused keys come from `neox_keys`.
"""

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
_IGNORED_PREFACE = (
    "These keys do not change the mathematics of a run, so Deepy ignores them. "
    "A notice names any that is not at its default."
)
_REFUSED_PREFACE = (
    "Deepy lacks these features. A key is accepted only at its default, or a block with `enabled: false`."
)

_Row = tuple[str, ...]


def key_reference(introduced: bool = True) -> str:
    """Return the reference as Markdown. The introduction links to other pages of the manual, so it is optional."""
    parts = [_INTRODUCTION] if introduced else []
    for section in (*SECTIONS.values(), neox_keys.RetiredConfig):
        parts.append(_chapter(str(section.__doc__), ("key", "values", "default", "meaning"), _key_rows(section)))
    parts.append(_chapter("Other names", ("as written", "meaning"), _alias_rows()))
    parts.append(_chapter("Ignored keys", ("why", "keys"), _ignored_rows(), _IGNORED_PREFACE))
    parts.append(_chapter("Refused keys", ("feature", "keys"), _refused_rows(), _REFUSED_PREFACE))
    return "\n".join(parts)


def markdown_table(header: _Row, rows: Iterable[_Row]) -> str:
    lines = [_table_line(header), "|---" * len(header) + "|", *map(_table_line, rows)]
    return "\n".join(lines)


def _table_line(row: _Row) -> str:
    cells = " | ".join(cell.replace("|", "&#124;") for cell in row)
    return f"| {cells} |"


def _chapter(title: str, header: _Row, rows: Iterable[_Row], preface: str = "") -> str:
    paragraphs = [f"## {title}", preface, markdown_table(header, rows)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _key_rows(section: type[Section], prefix: str = "") -> Iterator[_Row]:
    # A section's own keys come before those that it inherits.
    for name in sorted(section.model_fields, key=lambda name: name not in section.__annotations__):
        field = section.model_fields[name]
        description = " ".join((field.description or "").split())
        block = nested_section(field.annotation)
        if block:
            yield f"`{prefix}{name}`", "block", "", description
            yield from _key_rows(block, f"{prefix}{name}.")
        else:
            yield f"`{prefix}{name}`", _format_type(field.annotation), _format_default(field), description


def _alias_rows() -> Iterator[_Row]:
    for key, alias in neox_keys.RENAMED.items():
        yield f"`{key}`", f"`{alias.target}`"
    for key, (target, value) in neox_keys.SWITCHES.items():
        yield f"`{key}: true`", f"`{target}: {value}`"
    for key, aliases in neox_keys.VALUE_ALIASES.items():
        for written, canonical in aliases.items():
            yield f"`{key}: {written}`", f"`{key}: {canonical}`"
    for key, description in neox_keys.TRANSLATED.items():
        yield f"`{key}`", description


def _ignored_rows() -> Iterator[_Row]:
    for reason, keys in _merge_tables(neox_keys.IGNORED, neox_keys.RETIRED_IGNORED).items():
        yield reason, _format_names(keys)


def _refused_rows() -> Iterator[_Row]:
    keys_by_feature = _merge_tables(neox_keys.REFUSED, neox_keys.RETIRED_REFUSED)
    refused_values = neox_keys.REFUSED_VALUES | {"attention_config": neox_keys.REFUSED_LAYER_KINDS}
    for key, features in refused_values.items():
        for value, feature in features.items():
            keys_by_feature.setdefault(feature, []).append(f"{key}: {value}")
    for feature, keys in keys_by_feature.items():
        yield feature, _format_names(keys)
    allowed = _format_names(neox_keys.DEEPSPEED_LOGGING_KEYS)
    yield "DeepSpeed settings that change results", f"in `deepspeed_extra_args`, all but {allowed}"


def _merge_tables(*tables: dict[str, dict[str, Any]]) -> dict[str, list[str]]:
    """Return the keys of all tables, grouped by the reason that they are listed under."""
    merged: dict[str, list[str]] = {}
    for table in tables:
        for reason, keys in table.items():
            merged.setdefault(reason, []).extend(keys)
    return merged


def _format_names(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _format_type(annotation: Any) -> str:
    kind = next(allowed_types(annotation))
    if get_origin(kind) is Literal:
        return _format_names(get_args(kind))
    return _TYPE_NAMES[get_origin(kind) or kind]


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default is None:
        return ""
    return f"`{json.dumps(field.default)}`"
