"""Load config files and `--set` options into one flat set of keys, and record where each key was set.

From the lowest precedence to the highest, a key's value comes from:

1. the model in `load`, if it is a key of the architecture (`overlay`);
2. a file that another file `extends`;
3. a file named on the command line, of which only one may set the key;
4. `--set key=value`.

The values are still untyped here. `megatron.config.build` turns them into a `RunConfig`.
"""

import copy
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron.config import yaml_text
from megatron.config.errors import COMMAND_LINE, Report, did_you_mean, show
from megatron.config.neox_keys import canonical_key
from megatron.config.schema.model import WIDTH_KEYS
from megatron.config.schema.run import KEYS, allowed_types
from megatron.config.yaml_text import MAX_DEPTH, MAX_KEY_LENGTH
from megatron.messages import UserError
from megatron.paths import expand_path, preset_names, presets_dir

# Limits on the files, so that a stray glob or a data file is refused at once. docs/configuration.md lists them.
MAX_FILES = 256
MAX_BYTES = 4 * 2**20  # of one file
MAX_TOTAL_BYTES = 8 * 2**20

EXTENDS = "extends"

_MAX_NOTICES = 10
_QUOTE_OR_LIST_PREFIXES = ('"', "'", "[", "- ")
# For these keys, null turns a loaded model's feature off. For any other, it keeps the model's value.
_NULL_TURNS_OFF = ("rope_scaling", "sliding_window_width")


@dataclass(frozen=True)
class Settings:
    """The user's keys from all files and options, before translation and parsing."""

    values: dict[str, Any]
    """Top-level keys, with underscores, and their values as given."""
    origins: dict[str, str]
    """`file:line` or `--set` for each key, and for nested keys under their dotted paths."""
    files: dict[str, str]
    """The text of each file."""
    unset: frozenset[str] = frozenset()
    """Keys that a null removed, in `--set` or in an extending file."""
    notices: tuple[str, ...] = ()
    """Notes on input that the user may have meant differently. `build_config` passes them on."""
    extended: tuple[str, ...] = ()
    """The files that others extend, from the lowest precedence to the highest."""


def read_settings(names: Sequence[str], conf_dir: str | None = None, overrides: Sequence[str] = ()) -> Settings:
    """Read and merge the named files or presets, and apply the `key=value` overrides."""
    report = Report()
    files = _ConfigFiles(names, conf_dir, report)
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    unset: set[str] = set()
    notices: list[str] = []
    named_origins: dict[str, str] = {}
    for path, parsed in (files.extended | files.named).items():
        if path in files.named:
            _refuse_repeated_keys(path, parsed, named_origins, report)
        unset |= _merge_into(values, parsed.value)
        notices += parsed.notices
        lines = dict.fromkeys(parsed.value, 1) | parsed.lines  # a key merged in by `<<` has no line of its own
        for key, line in lines.items():
            origins[key] = f"{path}:{line}"
    settings = Settings(values, origins, files.texts, frozenset(unset), tuple(notices), tuple(files.extended))
    return with_overrides(settings, overrides, report)


def with_overrides(settings: Settings, overrides: Sequence[str], report: Report | None = None) -> Settings:
    """Return the settings with each `key=value` applied, as by `--set`.

    Problems that `report` already holds are raised together with those of the overrides.
    """
    report = report or Report()
    values = copy.deepcopy(settings.values)
    origins = dict(settings.origins)
    unset = set(settings.unset)
    notices = list(settings.notices)
    for override in overrides:
        try:
            key, parsed = _parse_override(override)
            _apply_override(key, parsed.value, values, origins)
        except UserError as error:
            report.problems.append(str(error))
            continue
        notices += parsed.notices
        if parsed.value is None:
            unset.add(key)
        else:
            unset.discard(key)
    report.raise_problems()
    unset -= values.keys()
    return replace(
        settings, values=values, origins=origins, unset=frozenset(unset), notices=tuple(notices[:_MAX_NOTICES])
    )


def format_overrides(changes: Mapping[str, Any]) -> list[str]:
    """Format values as arguments for `--set`. Text is not quoted, so it must be a plain word."""
    overrides = []
    for key, value in changes.items():
        text = value if isinstance(value, str) else json.dumps(value)
        overrides.append(f"{key}={text}")
    return overrides


def overlay(values: Mapping[str, Any], base: Mapping[str, Any], unset: frozenset[str]) -> dict[str, Any]:
    """Return the user's `values`, completed by `base`, which holds the architecture keys of a loaded model."""
    dropped = set(unset.intersection(_NULL_TURNS_OFF))
    if any(values.get(key) is not None for key in WIDTH_KEYS):
        # The user's width must not conflict with the model's, which may be under another key, nor be rounded by it.
        dropped.update(WIDTH_KEYS, ["mlp_multiple_of"])
    inherited = {key: value for key, value in base.items() if key not in dropped}

    merged = dict(inherited)
    for key, value in values.items():
        if value is not None or key in _NULL_TURNS_OFF or key not in inherited:
            merged[key] = value

    # A `rope_scaling` block replaces the model's, and inherits only its method.
    scaling = values.get("rope_scaling")
    inherited_scaling = inherited.get("rope_scaling")
    if isinstance(scaling, dict) and isinstance(inherited_scaling, dict) and "rope_type" in inherited_scaling:
        merged["rope_scaling"] = {"rope_type": inherited_scaling["rope_type"]} | scaling
    return merged


# Files


class _LimitError(UserError):
    """A limit for all files together is exceeded, so no further file is read."""


class _ConfigFiles:
    """Reads the named files, and those that they extend.

    A file that cannot be read becomes a problem in the report, so that all such files are named at once.
    """

    def __init__(self, names: Sequence[str], conf_dir: str | None, report: Report) -> None:
        if len(names) > MAX_FILES:
            raise UserError(
                f"{len(names):,} config files are named, and the limit is {MAX_FILES}. Check for a stray *."
            )
        self.texts: dict[str, str] = {}
        self.named: dict[str, yaml_text.Parsed] = {}
        self.extended: dict[str, yaml_text.Parsed] = {}  # from the lowest precedence to the highest
        self._extended_real_paths: set[str] = set()
        self._total_size = yaml_text.Size()
        self._total_bytes = 0

        folders = [conf_dir, ""] if conf_dir else [""]
        for name in names:
            try:
                path = str(_find_config(name, folders))
                if path in self.named:
                    raise UserError(f"{path} is named twice. Name it once.")
                self.named[path] = self._read(path, ())
            except _LimitError:
                raise
            except UserError as error:
                report.problems.append(str(error))
        for path in self.named:
            if os.path.realpath(path) in self._extended_real_paths:
                raise UserError(f"{path} is named, and another named file extends it. Leave it out.")

    def _read(self, path: str, chain: tuple[str, ...]) -> yaml_text.Parsed:
        """Parse one file, and read those that it extends. `chain` holds the real paths of the files that led here."""
        data = _read_bytes(path)
        self._total_bytes += len(data)
        if self._total_bytes > MAX_TOTAL_BYTES:
            raise _LimitError(
                f"with {path}, the config files exceed {MAX_TOTAL_BYTES // 2**20} MiB, the limit for all."
            )
        if len(self.texts) == MAX_FILES or len(chain) > MAX_DEPTH:
            raise _LimitError(f"`{EXTENDS}` may reach {MAX_FILES} files, {MAX_DEPTH} deep. {path} is beyond that.")
        self.texts[path] = yaml_text.decode(data, path)
        parsed = yaml_text.parse(self.texts[path], path, self._total_size)
        document = {} if parsed.value is None else parsed.value
        if not isinstance(document, dict):
            raise UserError(f"{path}:1: expected lines of `key: value`, with a space after the colon: {show(document)}")
        bases = document.pop(EXTENDS, None) or []
        if not isinstance(bases, list):
            bases = [bases]
        for name in bases:
            self._read_base(name, path, parsed.lines.get(EXTENDS, 1), (*chain, os.path.realpath(path)))
        return parsed._replace(value=document)

    def _read_base(self, name: object, path: str, line: int, chain: tuple[str, ...]) -> None:
        """Read the file `name`, which `path` extends at `line`, unless another file has already extended it."""
        if not isinstance(name, str):
            raise UserError(
                f"{path}:{line}: `{EXTENDS}` takes a file or a preset, or a list of them, not {show(name)}."
            )
        try:
            base = str(_find_config(name, [os.path.dirname(path)], exclude=path))
        except UserError as error:
            raise UserError(f"{path}:{line}: `{EXTENDS}`: {error}") from None
        real_path = os.path.realpath(base)
        if real_path in chain:
            raise UserError(f"{path}:{line}: this extends {base}, which leads back here. Remove one `{EXTENDS}`.")
        if real_path not in self._extended_real_paths:
            self._extended_real_paths.add(real_path)
            self.extended[base] = self._read(base, chain)


def _find_config(name: str, folders: Sequence[str], exclude: str = "") -> Path:
    """Find a config in `folders`, or else among the presets. `exclude` lets a file extend the preset of its name."""
    if not any(os.path.lexists(os.path.join(folder, name)) for folder in folders):
        name = expand_path(name)
    candidates = [Path(expand_path(folder), name + suffix) for folder in folders for suffix in ("", ".yml", ".yaml")]
    for path in candidates:
        if os.path.exists(path) and not os.path.isdir(path) and path != Path(exclude):
            return path

    presets = {preset.lower(): preset for preset in preset_names()}
    preset = name.removeprefix("./").removeprefix("configs/").removesuffix(".yml")
    if preset.lower() in presets:
        return presets_dir() / f"{presets[preset.lower()]}.yml"

    if os.path.isdir(candidates[0]):
        raise UserError(f"{candidates[0]} is a folder. Name the config files in it.")
    if re.match(r"[\w.-]+=", name):
        raise UserError(f"there is no config file {name}. To set a key, put --set before each one.")
    hint = did_you_mean(preset, presets.values()) or " `deepy check --presets` lists the presets."
    raise UserError(f"there is no config file {candidates[0]}, and no preset of that name.{hint}")


def _read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a config file.")
    return data


def _refuse_repeated_keys(path: str, parsed: yaml_text.Parsed, seen: dict[str, str], report: Report) -> None:
    """Refuse the top-level keys that an earlier named file has set, and add the origins of the others to `seen`."""
    for key in parsed.value:
        origin = f"{path}:{parsed.lines.get(key, 1)}"
        first_origin = seen.setdefault(key, origin)
        if first_origin != origin:
            report.problems.append(
                f"{origin}: `{key}` is already set at {first_origin}. "
                f"Remove one, or override it with --set {key}=VALUE."
            )


def _merge_into(values: dict[str, Any], update: dict[str, Any]) -> set[str]:
    """Merge `update` into `values`, blocks key by key. Return the top-level keys that a null removed."""
    unset = set()
    for key, value in update.items():
        if value is None and values.get(key) is not None:
            del values[key]
            unset.add(key)
        elif isinstance(value, dict) and isinstance(values.get(key), dict):
            values[key] = dict(values[key])  # a YAML alias may share the block with another key
            _merge_into(values[key], value)
        else:
            values[key] = value
    return unset


# `--set key=value`


def _parse_override(override: str) -> tuple[str, yaml_text.Parsed]:
    """Split `key=value` into the dotted key and the parsed value, which is None to unset the key."""
    key, equals, text = yaml_text.strip_invisible(override).partition("=")
    top, *nested = (part.strip() for part in key.split("."))
    if not equals or not top or not all(nested):
        raise UserError(f"--set {show(override)}: write it as key=value, such as --set optimizer.params.lr=3e-4.")
    if len(nested) >= MAX_DEPTH or len(key) > MAX_KEY_LENGTH:
        raise UserError(f"--set {show(key)}: a key may have {MAX_DEPTH} parts and {MAX_KEY_LENGTH} characters.")
    key = ".".join([top.replace("-", "_"), *nested])
    if not text:  # most often a shell variable that is not set
        raise UserError(f"--set {key}= has no value. Write {key}=null to unset the key, or {key}='\"\"' for no text.")

    stripped = yaml_text.strip_trailing_comma(text.strip(), key)
    if stripped.lower() in ("null", "~"):
        return key, yaml_text.Parsed(None, {}, [])
    is_yaml = (
        stripped.startswith(_QUOTE_OR_LIST_PREFIXES)
        or yaml_text.starts_with_curly_quote(stripped)
        or stripped.lower() in ("true", "false")
    )
    if stripped and _takes_text(key) and not is_yaml:
        # The shell has already delimited the text, so #, : and & in it are not YAML syntax.
        return key, yaml_text.Parsed(stripped, {}, [])

    # Parsed as a list item, so that dashes in the keys of a block are left alone, as they are in a file.
    parsed = yaml_text.parse("- " + text.replace("\n", "\n  "), f"--set {key}")
    if parsed.value[0] is None:
        raise UserError(f"--set {key}: YAML reads {show(text)} as nothing. Put it in quotes.")
    return key, parsed._replace(value=parsed.value[0])


def _takes_text(key: str) -> bool:
    field = KEYS.get(canonical_key(key))
    return field is not None and any(kind in (str, tuple[str, ...]) for kind in allowed_types(field.annotation))


def _apply_override(key: str, value: Any, values: dict[str, Any], origins: dict[str, str]) -> None:
    """Set the dotted `key` in `values`, creating blocks on the way. A `value` of None removes the key."""
    *parents, name = key.split(".")
    block = values
    for depth, parent in enumerate(parents):
        parent_key = ".".join(parents[: depth + 1])
        if block.get(parent) is None:
            if value is None:
                return
            block[parent] = {}
            origins[parent_key] = COMMAND_LINE
        if not isinstance(block[parent], dict):
            raise UserError(f"--set {key}: `{parent_key}` is not a block of keys. Set it as a whole.")
        block = block[parent]

    if isinstance(block.get(name), dict):  # the whole block is replaced, so its keys no longer come from a file
        for inner_key in list(origins):
            if inner_key.startswith(f"{key}."):
                del origins[inner_key]
    if value is None:
        block.pop(name, None)
    else:
        block[name] = value
        origins[key] = COMMAND_LINE
