"""Joins config files and `--set` options into one flat set of keys."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron.config import yaml_text
from megatron.config.config_files import ConfigFiles
from megatron.config.overrides import apply_override, parse_override
from megatron.config.report import Report
from megatron.messages import UserError

_MOST_NOTICES = 10


@dataclass(frozen=True)
class Settings:
    values: dict[str, Any]
    """Top-level keys, with underscores, and their values as given."""
    origins: dict[str, str]
    """`file:line` or `--set` for each key, and for nested keys under their dotted paths."""
    files: dict[str, str]
    """The text of each file."""
    unset: frozenset[str] = frozenset()
    """Keys that `--set key=null` took out."""
    notices: tuple[str, ...] = ()
    """What may have been meant otherwise than it is taken. `build_config` passes these on."""
    extended: tuple[str, ...] = ()
    """The files that others extend. Each wins over those before it."""


def read_settings(names: Sequence[str], conf_dir: str | None = None, overrides: Sequence[str] = ()) -> Settings:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    unset: set[str] = set()
    report, joined = Report(), dict[str, str]()
    files = ConfigFiles(names, conf_dir, report)
    notices = [text for parsed in (files.extended | files.named).values() for text in parsed.notices]
    for path, parsed in (files.extended | files.named).items():
        if path in files.named:
            _refuse_repeats(path, parsed, joined, report)
        unset |= _lay_over(values, parsed.value)
        origins |= {key: f"{path}:{line}" for key, line in (dict.fromkeys(parsed.value, 1) | parsed.lines).items()}
    settings = Settings(values, origins, files.texts, frozenset(unset), tuple(notices), (*files.extended,))
    return with_overrides(settings, overrides, report)


def with_overrides(settings: Settings, overrides: Sequence[str], report: Report | None = None) -> Settings:
    """As if each `key=value` had been given to `--set`. The problems that `report` holds are raised with theirs."""
    report = report or Report()
    values = copy.deepcopy(settings.values)
    origins = dict(settings.origins)
    unset = set(settings.unset)
    notices = list(settings.notices)
    for override in overrides:
        try:
            key, parsed = parse_override(override)
            apply_override(key, parsed.value, values, origins)
            notices += parsed.notices
            (unset.add if parsed.value is None else unset.discard)(key)
        except UserError as error:
            report.problems.append(str(error))
    report.raise_problems()
    unset -= values.keys()
    return replace(
        settings, values=values, origins=origins, unset=frozenset(unset), notices=(*notices[:_MOST_NOTICES],)
    )


def _refuse_repeats(path: str, parsed: yaml_text.Parsed, joined: dict[str, str], report: Report) -> None:
    for key in parsed.value:
        origin = f"{path}:{parsed.lines.get(key, 1)}"
        if joined.setdefault(key, origin) != origin:
            remedy = f"Remove one, or override it with --set {key}=VALUE."
            report.problems.append(f"{origin}: `{key}` is already set at {joined[key]}. {remedy}")


def _lay_over(values: dict[str, Any], given: dict[str, Any]) -> set[str]:
    """Blocks are merged key by key. Returns the keys that a null took out."""
    unset = set()
    for key, value in given.items():
        if value is None and values.get(key) is not None:
            del values[key]
            unset.add(key)
        elif isinstance(value, dict) and isinstance(values.get(key), dict):
            values[key] = dict(values[key])  # a YAML alias may share it with another key
            _lay_over(values[key], value)
        else:
            values[key] = value
    return unset
