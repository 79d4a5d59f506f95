"""Finds and reads config files, with those that they extend.

`--set key=value`.

Lays the user's keys over the architecture of a loaded model.

Joins config files and `--set` options into one flat set of keys.
"""

import copy
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron.config import yaml_text
from megatron.config.errors import COMMAND_LINE, Report, did_you_mean, show
from megatron.config.limits import MAX_BYTES, MAX_DEPTH, MAX_FILES, MAX_KEY_LENGTH, MAX_TOTAL_BYTES
from megatron.config.neox_keys import canonical_key
from megatron.config.schema.layers import RopeScaling
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import KEYS, allowed_types
from megatron.messages import UserError
from megatron.paths import expand_path, preset_names, presets_dir

EXTENDS = "extends"


class _TooMuch(UserError):
    """Nothing more is read after this."""


class ConfigFiles:
    """A file that cannot be read becomes a problem in the report, so that all such files are named at once."""

    def __init__(self, names: Sequence[str], conf_dir: str | None, report: Report) -> None:
        if len(names) > MAX_FILES:
            raise UserError(
                f"{len(names):,} config files are named, and the limit is {MAX_FILES}. Check for a stray *."
            )
        self.texts: dict[str, str] = {}
        self.named: dict[str, yaml_text.Parsed] = {}
        self.extended: dict[str, yaml_text.Parsed] = {}
        """Each wins over those before it."""
        self._size, self._bytes, self._bases = yaml_text.Size(), 0, set[str]()
        for name in names:
            try:
                path = str(_find_config(name, [*([conf_dir] if conf_dir else []), ""]))
                if path in self.named:
                    raise UserError(f"{path} is named twice. Name it once.")
                self.named[path] = self._read(path, ())
            except _TooMuch:
                raise
            except UserError as error:
                report.problems.append(str(error))
        if both := [path for path in self.named if os.path.realpath(path) in self._bases]:
            raise UserError(f"{both[0]} is named, and another named file extends it. Leave it out.")

    def _read(self, path: str, extending: tuple[str, ...]) -> yaml_text.Parsed:
        data = _read_bytes(path)
        self._bytes += len(data)
        if self._bytes > MAX_TOTAL_BYTES:
            raise _TooMuch(f"with {path}, the config files exceed {MAX_TOTAL_BYTES // 2**20} MiB, the limit for all.")
        if len(self.texts) == MAX_FILES or len(extending) > MAX_DEPTH:
            raise _TooMuch(f"`{EXTENDS}` may reach {MAX_FILES} files, {MAX_DEPTH} deep. {path} is beyond that.")
        self.texts[path] = yaml_text.decode(data, path)
        parsed = yaml_text.parse(self.texts[path], path, self._size)
        document = {} if parsed.value is None else parsed.value
        if not isinstance(document, dict):
            raise UserError(f"{path}:1: expected lines of `key: value`, with a space after the colon: {show(document)}")
        bases = document.pop(EXTENDS, None) or []
        for name in bases if isinstance(bases, list) else [bases]:
            self._extend(name, path, parsed.lines.get(EXTENDS, 1), (*extending, os.path.realpath(path)))
        return parsed._replace(value=document)

    def _extend(self, name: object, path: str, line: int, extending: tuple[str, ...]) -> None:
        if not isinstance(name, str):
            raise UserError(
                f"{path}:{line}: `{EXTENDS}` takes a file or a preset, or a list of them, not {show(name)}."
            )
        try:
            base = str(_find_config(name, [os.path.dirname(path)], apart_from=path))
        except UserError as error:
            raise UserError(f"{path}:{line}: `{EXTENDS}`: {error}") from None
        if (real := os.path.realpath(base)) in extending:
            raise UserError(f"{path}:{line}: this extends {base}, which leads back here. Remove one `{EXTENDS}`.")
        if real not in self._bases:
            self._bases.add(real)
            self.extended[base] = self._read(base, extending)


def _find_config(name: str, folders: Sequence[str], apart_from: str = "") -> Path:
    """Look in the folders, and then among the presets. So a file can extend the preset whose name it has."""
    if not any(os.path.lexists(os.path.join(folder, name)) for folder in folders):
        name = expand_path(name)
    candidates = [Path(expand_path(folder), name + end) for folder in folders for end in ("", ".yml", ".yaml")]
    for path in candidates:
        if os.path.exists(path) and not os.path.isdir(path) and path != Path(apart_from):
            return path
    presets = {preset.lower(): preset for preset in preset_names()}
    wanted = name.removeprefix("./").removeprefix("configs/").removesuffix(".yml")
    if wanted.lower() in presets:
        return presets_dir() / f"{presets[wanted.lower()]}.yml"
    if os.path.isdir(candidates[0]):
        raise UserError(f"{candidates[0]} is a folder. Name the config files in it.")
    if re.match(r"[\w.-]+=", name):
        raise UserError(f"there is no config file {name}. To set a key, put --set before each one.")
    hint = did_you_mean(wanted, presets.values()) or " `deepy check --presets` lists the presets."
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
    bare = yaml_text.without_stray_comma(text.strip(), key)
    if bare.lower() in ("null", "~"):
        return key, yaml_text.Parsed(None, {}, [])
    is_yaml = bare.startswith(_QUOTED_OR_LIST) or yaml_text.has_curly_quotes(bare) or bare.lower() in ("true", "false")
    if bare and _takes_text(key) and not is_yaml:
        return key, yaml_text.Parsed(bare, {}, [])  # the shell has marked its end, so #, : and & in it are not YAML's
    # Parsed as a list item, so that dashes in the keys of a block are left alone, as they are in a file.
    parsed = yaml_text.parse("- " + text.replace("\n", "\n  "), f"--set {key}")
    if parsed.value[0] is None:
        raise UserError(f"--set {key}: YAML reads {show(text)} as nothing. Put it in quotes.")
    return key, parsed._replace(value=parsed.value[0])


def _takes_text(key: str) -> bool:
    field = KEYS.get(canonical_key(key))
    return field is not None and any(kind in (str, tuple[str, ...]) for kind in allowed_types(field.annotation))


def format_overrides(changes: Mapping[str, Any]) -> list[str]:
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


WIDTH_KEYS = ("ffn_hidden_size", "intermediate_size", "expansion_factor")
_ORIGINAL = "rope_scaling.original_max_position_embeddings"
_NULL_TURNS_OFF = ("rope_scaling", "sliding_window_width")


def overlay(values: Mapping[str, Any], base: Mapping[str, Any], unset: frozenset[str]) -> dict[str, Any]:
    inherited = {key: value for key, value in base.items() if not (key in unset and key in _NULL_TURNS_OFF)}
    if any(values.get(key) is not None for key in WIDTH_KEYS):
        inherited = {key: value for key, value in inherited.items() if key not in (*WIDTH_KEYS, "mlp_multiple_of")}
    given = {
        key: value
        for key, value in values.items()
        if value is not None or key in _NULL_TURNS_OFF or key not in inherited
    }
    scaling, inherited_scaling = given.get("rope_scaling"), inherited.get("rope_scaling")
    if isinstance(scaling, dict) and isinstance(inherited_scaling, dict) and "rope_type" in inherited_scaling:
        given["rope_scaling"] = {"rope_type": inherited_scaling["rope_type"]} | scaling
    return inherited | given


def extend_context(
    model: ModelConfig, seq_length: int | None, base: Mapping[str, Any], given: bool, report: Report
) -> ModelConfig:
    """Fill in the two lengths that rotary scaling needs, so that `seq_length` and `rope_scaling` are all one sets.

    `given` says whether the scaling is the user's, and not merely that of `base`.
    """
    scaling, base_length = model.rope_scaling, base.get("max_position_embeddings")
    if scaling is None or scaling.factor < 1:  # which is refused later
        return model
    if base_length == model.max_position_embeddings and (seq_length or 0) > model.max_position_embeddings:
        model = model.model_copy(update={"max_position_embeddings": seq_length})
    length, stated = model.max_position_embeddings, scaling.original_max_position_embeddings
    before = RopeScaling.model_validate(base["rope_scaling"]) if base.get("rope_scaling") else None
    if before and base_length:  # it keeps the length that its frequencies were made for
        original = stated or before.original_max_position_embeddings or base_length / before.factor
        if given and not stated:
            _check_second_stretch(scaling, before, original, base_length, length, report)
    else:
        original = stated or base_length or length / scaling.factor
    if length > max(reach := round(original * scaling.factor), base_length or 0):
        report.remark(
            f"`rope_scaling` stretches {original:,.0f} positions to {reach:,}, short of the {length:,} in use. "
            f"A factor of {math.ceil(length / original)} covers them"
        )
    if scaling.rope_type == "linear" or stated:
        return model
    if original < 1 or not float(original).is_integer():
        report.refuse(_ORIGINAL, f"`{_ORIGINAL}` is required, since `max_position_embeddings` / factor is not whole.")
        return model
    scaling = scaling.model_copy(update={"original_max_position_embeddings": int(original)})
    return model.model_copy(update={"rope_scaling": scaling})


def _check_second_stretch(
    scaling: RopeScaling, before: RopeScaling, original: float, base_length: int, length: int, report: Report
) -> None:
    """A factor counts from the original length, as in `transformers`, so that a resumed run is not stretched again."""
    old_reach, reach = max(round(original * before.factor), base_length), round(original * scaling.factor)
    if (scaling.rope_type, scaling.factor) == (before.rope_type, before.factor) and length <= old_reach:
        return
    text = (
        f"the loaded model is already stretched from {original:,.0f} positions to {old_reach:,} ({before.rope_type}). "
        f"`rope_scaling` replaces that, and its factor {scaling.factor:g} counts from the {original:,.0f}, "
        f"which gives {reach:,}."
    )
    if reach >= max(old_reach, length) and scaling.factor > before.factor:
        report.remark(text)
        return
    combined = scaling.factor * old_reach / original
    report.refuse(
        "rope_scaling.factor",
        f"{text} For {scaling.factor:g} times the present length, write `factor: {combined:g}`. "
        f"If you mean it as written, add `original_max_position_embeddings: {original:.0f}` beside it.",
    )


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
