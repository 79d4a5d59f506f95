"""Joins config files and `--set` options into one flat set of keys."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.config import yaml_text
from megatron.config.paths import preset_names, presets_dir
from megatron.config.report import COMMAND_LINE, Report, show, suggestion
from megatron.messages import UserError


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


def read_settings(names: Sequence[str], conf_dir: str | None = None, overrides: Sequence[str] = ()) -> Settings:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    files: dict[str, str] = {}
    report = Report()
    for name in names:
        try:
            path = str(_find_config(name, conf_dir))
            if path in files:
                raise UserError(f"{path} is named twice. Name it once.")
            files[path] = _read_text(path)
            _join_file(path, files[path], values, origins, report)
        except UserError as error:
            report.problems.append(str(error))
    unset = set()
    for override in overrides:
        try:
            key, value = _parse_override(override)
            _apply_override(key, value, values, origins)
            if value is None:
                unset.add(key)
        except UserError as error:
            report.problems.append(str(error))
    report.raise_problems()
    return Settings(values, origins, files, frozenset(unset - values.keys()))


def _find_config(name: str, conf_dir: str | None) -> Path:
    """Look in `conf_dir`, then in the working directory, then among the presets."""
    name = os.path.expanduser(name)
    folders = [*([Path(os.path.expanduser(conf_dir))] if conf_dir else []), Path()]
    candidates = [folder / f"{name}{suffix}" for folder in folders for suffix in ("", ".yml", ".yaml")]
    for path in candidates:
        if os.path.exists(path) and not os.path.isdir(path):
            return path
    presets = {preset.lower(): preset for preset in preset_names()}
    wanted = name.removeprefix("./").removeprefix("configs/").removesuffix(".yml")
    if wanted.lower() in presets:
        return presets_dir() / f"{presets[wanted.lower()]}.yml"
    if os.path.isdir(candidates[0]):
        raise UserError(f"{candidates[0]} is a folder. Name the config files in it.")
    hint = suggestion(wanted, presets.values()) or " `deepy check --presets` lists the presets."
    raise UserError(f"there is no config file {candidates[0]}, and no preset of that name.{hint}")


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(yaml_text.MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > yaml_text.MAX_BYTES:
        raise UserError(f"{path} is larger than {yaml_text.MAX_BYTES // 2**20} MiB, the limit for a config file.")
    return yaml_text.decode(data, path)


def _join_file(path: str, text: str, values: dict[str, Any], origins: dict[str, str], report: Report) -> None:
    document, lines = yaml_text.parse(text, path)
    if document is None:
        return
    if not isinstance(document, dict):
        raise UserError(f"{path}:1: expected lines of `key: value`, with a space after the colon: {show(document)}")
    for key, value in document.items():
        origin = f"{path}:{lines.get(key, 1)}"
        if key in values:
            remedy = f"Remove one, or override it with --set {key}=VALUE."
            report.problems.append(f"{origin}: `{key}` is already set at {origins[key]}. {remedy}")
        else:
            values[key], origins[key] = value, origin
    for key, line in lines.items():
        origins.setdefault(key, f"{path}:{line}")


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    top, *nested = (part.strip() for part in key.split("."))
    if not equals or not top or not all(nested):
        raise UserError(f"--set {show(override)}: write it as key=value, such as --set optimizer.params.lr=3e-4.")
    key = ".".join([top.replace("-", "_"), *nested])
    if not text:  # most often a shell variable that is not set
        raise UserError(f"--set {key}= has no value. Write {key}=null to unset the key, or {key}='\"\"' for no text.")
    # Parsed as a list item, so that dashes in the keys of a block are left alone, as they are in a file.
    items, _ = yaml_text.parse("- " + text.replace("\n", "\n  "), f"--set {key}")
    if items[0] is None and text.strip().lower() not in ("null", "~"):
        raise UserError(f"--set {key}: YAML reads {show(text)} as nothing. Put it in quotes.")
    return key, items[0]


def _apply_override(key: str, value: Any, values: dict[str, Any], origins: dict[str, str]) -> None:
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
    for stale in [name for name in origins if name.startswith(f"{key}.")]:
        del origins[stale]
    if value is None:
        block.pop(last, None)
    else:
        block[last], origins[key] = value, COMMAND_LINE
