"""Turns flat values into a section, and pydantic's complaints into sentences."""

import types
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import ValidationError

from megatron.config import fates
from megatron.config.report import Report, show, suggestion
from megatron.config.section import Section

SectionT = TypeVar("SectionT", bound=Section)

_NULL_IN_GPT_NEOX = ("optimizer", "fp16", "zero_optimization")
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text (put it in quotes)",
    "tuple": "a list in square brackets",
    "dict": "a block of keys in braces",
    "model": "a block of keys in braces",
}
_LARGEST_NUMBER = 2**63 - 1


def validate(section: type[SectionT], values: Mapping[str, Any], report: Report) -> SectionT | None:
    """Build the section from those of `values` that it has fields for. None if the report says why not."""
    own = {key: value for key, value in values.items() if key in section.model_fields}
    try:
        return section.model_validate(_conform_block(own, section, "", report))
    except ValidationError as error:
        explained: set[str] = set()
        for detail in error.errors():
            key, text = _explain(detail)
            if key not in explained:  # a union complains once per member
                explained.add(key)
                report.refuse(key, text)
        return None


def refuse_unknown(key: str, known: Mapping[str, Any], report: Report) -> None:
    block, _, name = key.rpartition(".")
    siblings = [other.rpartition(".")[2] for other in fates.other_keys() if other.rpartition(".")[0] == block]
    hint = f" {fates.FOREIGN[key]}" if key in fates.FOREIGN else suggestion(name, [*known, *siblings])
    report.refuse(key, f"`{key[:80]}` is not a key of Deepy or GPT-NeoX.{hint or ' Remove it.'}")


def alternatives(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation allows."""
    if get_origin(annotation) is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from alternatives(member)
    else:
        yield annotation


def nested_section(annotation: Any) -> type[Section] | None:
    for kind in alternatives(annotation):
        if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section):
            return kind
    return None


def _conform_block(block: Mapping[str, Any], section: type[Section], path: str, report: Report) -> dict[str, Any]:
    conformed = {}
    for name, value in block.items():
        if name not in section.model_fields:
            refuse_unknown(f"{path}{name}", section.model_fields, report)
        elif value is not None or path + name not in _NULL_IN_GPT_NEOX:
            conformed[name] = _conform(value, section.model_fields[name].annotation, path + name, report)
    return conformed


def _conform(value: Any, annotation: Any, key: str, report: Report) -> Any:
    """Accept the spellings that have one meaning, and stop pydantic from taking true for 1."""
    kinds = list(alternatives(annotation))
    if isinstance(value, dict) and (section := nested_section(annotation)):
        return _conform_block(value, section, f"{key}.", report)
    for choice in (choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)):
        if value is not None and str(choice).lower() == str(value).strip().lower():
            return choice
    if value == "None" and type(None) in kinds:
        return None
    if isinstance(value, bool):
        return value if bool in kinds or str in kinds else show(value)
    if isinstance(value, int) and str in kinds:
        return str(value)
    if isinstance(value, int | float | str) and (int in kinds or float in kinds):
        _check_number(value, key, report)
    if value == "" and str in kinds and type(None) in kinds:
        return None
    for item in (get_args(kind)[0] for kind in kinds if get_origin(kind) is tuple):
        if isinstance(value, list | tuple):
            return [_conform(entry, item, f"{key}.{index}", report) for index, entry in enumerate(value)]
        if isinstance(value, str) and item is str:
            return [value]
    return value


def _check_number(value: float | str, key: str, report: Report) -> None:
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        if "_" in str(value):  # pydantic would take the typo 1e_8 for 1e8; it refuses other text itself
            report.refuse(key, f"`{key}` must be a number, not {show(value)}.")
        return
    if abs(number) > _LARGEST_NUMBER:
        report.refuse(key, f"`{key}` is too large: {show(value)}.")


def _explain(detail: Mapping[str, Any]) -> tuple[str, str]:
    names, position = [], ""
    for part in detail["loc"]:
        if isinstance(part, int):
            position = f"item {part + 1} of "
            break
        names.append(part)
    key, kind, value = ".".join(names), detail["type"], detail["input"]
    if kind == "missing":
        return key, f"{position}`{key}` is required."
    if value is None:
        return key, f"{position}`{key}` has no value. Give it one, or remove it."
    expected = _EXPECTED.get(kind.partition("_")[0])
    demand = f"must be {expected}" if expected else detail["msg"].replace("Input should", "must")
    return key, f"{position}`{key}` {demand.replace('Tuple should', 'must')}, not {show(value)}."
