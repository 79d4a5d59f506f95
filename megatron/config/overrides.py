"""`--set key=value`."""

import json
from collections.abc import Mapping
from typing import Any

from megatron.config import habits, yaml_text
from megatron.config.keys import takes_text
from megatron.config.limits import MAX_DEPTH, MAX_KEY_LENGTH
from megatron.config.report import COMMAND_LINE, show
from megatron.messages import UserError

_QUOTED_OR_LIST = ('"', "'", "[", "- ")


def parse_override(override: str) -> tuple[str, yaml_text.Parsed]:
    key, equals, text = yaml_text.visible(override).partition("=")
    top, *nested = (part.strip() for part in key.split("."))
    if not equals or not top or not all(nested):
        raise UserError(f"--set {show(override)}: write it as key=value, such as --set optimizer.params.lr=3e-4.")
    if len(nested) >= MAX_DEPTH or len(key) > MAX_KEY_LENGTH:
        raise UserError(f"--set {show(key)}: a key may have {MAX_DEPTH} parts and {MAX_KEY_LENGTH} characters.")
    key = ".".join([top.replace("-", "_"), *nested])
    if not text:  # most often a shell variable that is not set
        raise UserError(f"--set {key}= has no value. Write {key}=null to unset the key, or {key}='\"\"' for no text.")
    bare = habits.without_stray_comma(text.strip(), key)
    if bare.lower() in ("null", "~"):
        return key, yaml_text.Parsed(None, {}, [])
    is_yaml = bare.startswith(_QUOTED_OR_LIST) or habits.has_curly_quotes(bare) or bare.lower() in ("true", "false")
    if bare and takes_text(key) and not is_yaml:
        return key, yaml_text.Parsed(bare, {}, [])  # the shell has marked its end, so #, : and & in it are not YAML's
    # Parsed as a list item, so that dashes in the keys of a block are left alone, as they are in a file.
    parsed = yaml_text.parse("- " + text.replace("\n", "\n  "), f"--set {key}")
    if parsed.value[0] is None:
        raise UserError(f"--set {key}: YAML reads {show(text)} as nothing. Put it in quotes.")
    return key, parsed._replace(value=parsed.value[0])


def spell_overrides(changes: Mapping[str, Any]) -> list[str]:
    """For values that Deepy advises: numbers, switches and plain words."""
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items()]


def apply_override(key: str, value: Any, values: dict[str, Any], origins: dict[str, str]) -> None:
    *parents, last = key.split(".")
    block = values
    for depth, parent in enumerate(parents):
        name = ".".join(parents[: depth + 1])
        if block.get(parent) is None:
            if value is None:
                return
            block[parent], origins[name] = {}, COMMAND_LINE
        if not isinstance(block[parent], dict):
            raise UserError(f"--set {key}: `{name}` is not a block of keys. Set it as a whole.")
        block = block[parent]
    if isinstance(block.get(last), dict):
        for stale in [name for name in origins if name.startswith(f"{key}.")]:
            del origins[stale]
    if value is None:
        block.pop(last, None)
    else:
        block[last], origins[key] = value, COMMAND_LINE
