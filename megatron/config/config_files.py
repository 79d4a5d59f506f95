"""Finds and reads config files, with those that they extend."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from megatron.config import yaml_text
from megatron.config.limits import MAX_BYTES, MAX_DEPTH, MAX_FILES, MAX_TOTAL_BYTES
from megatron.config.paths import expanded, preset_names, presets_dir
from megatron.config.report import Report, show
from megatron.config.spelling import did_you_mean
from megatron.messages import UserError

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
        name = expanded(name)
    candidates = [Path(expanded(folder), name + end) for folder in folders for end in ("", ".yml", ".yaml")]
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
