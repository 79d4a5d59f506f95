"""Read the settings of one command, and expand the environment variables in its paths."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megatron.config.build import unused_key_notices
from megatron.config.errors import COMMAND_LINE, Report, show
from megatron.config.loading import Settings, read_settings
from megatron.config.neox_keys import canonical_key
from megatron.config.schema.run import KEYS, PATH_KEYS
from megatron.messages import UserError
from megatron.paths import VARIABLE, expand_path, expand_variables, is_url
from megatron.plan.save_folder import checkpoints_in
from megatron.storage.bucket import BucketPath, BucketPermissionError

# Catches `--set save=run,train_iters=5`. A folder name such as `lr=0.1,seed=2` does not match: it has an earlier `=`.
_SECOND_KEY = re.compile(r"(?:^|/)[^/=]*[,;\s](\w+)=[^/]*$")


def settings_for(
    command: str, configs: Sequence[str] = (), overrides: Sequence[str] = (), conf_dir: str | None = None
) -> Settings:
    """Read `configs` (files or presets) and `overrides` (`key=value`), with a notice for keys that `command` ignores.

    Variables in paths are expanded here and not in `build_config`, which also reads the settings of checkpoints.
    """
    settings = read_settings(configs, conf_dir, overrides)
    report = Report(settings.origins)
    values = dict(settings.values)
    for key, value in settings.values.items():
        if canonical_key(key) in PATH_KEYS:
            values[key] = _expand_paths(value, key, report)
    report.raise_problems()
    notices = (*settings.notices, *report.notices, *unused_key_notices(command, settings.values))
    return replace(settings, values=values, notices=notices)


def _expand_paths(value: Any, key: str, report: Report) -> Any:
    """Expand the variables in a path, or in each of a list."""
    if isinstance(value, list):
        return [_expand_paths(item, key, report) for item in value]
    if not isinstance(value, str) or "\0" in value:
        return value  # validation refuses it

    second_key = _SECOND_KEY.search(value)
    if second_key and second_key[1] in KEYS and report.origin(key) == COMMAND_LINE and not os.path.lexists(value):
        report.refuse(
            key,
            f"`{key}` would be the whole of {show(value)}. To set `{second_key[1]}`, give it a --set of its own. "
            "For a folder of that name, end it with a slash.",
        )
    if not VARIABLE.search(value):
        return value
    try:
        if key in ("save", "s3_path"):
            return _expand_run_folder(value, key, report)
        return expand_path(value)
    except UserError as error:
        report.refuse(key, f"`{key}`: {error}")
        return value


def _expand_run_folder(name: str, key: str, report: Report) -> str:
    """Expand `save` or `s3_path`, unless a run has already saved under the literal name, `$` and all."""
    literal = os.path.expanduser(name)
    if not _holds_run(literal, key):
        return expand_variables(name)
    try:
        expanded = expand_variables(name)
    except UserError:
        return literal
    if expanded != literal:
        if _holds_run(expanded, key):
            raise UserError(f"both {expanded} and the folder really named {literal} hold checkpoints. Move one away.")
        report.remark(f"this run goes on in the folder really named {literal}. To use {expanded}, move it there")
    return literal


def _holds_run(folder: str, key: str) -> bool:
    if not is_url(folder):
        return key == "save" and os.path.isdir(folder) and bool(checkpoints_in(folder))
    remote = BucketPath(folder.rstrip("/"))
    with suppress(BucketPermissionError):  # the credentials may be valid for only one of the two folders
        if not VARIABLE.search(remote.bucket.url):
            return any(key == "s3_path" or name.startswith("global_step") for name in remote.names())
    return False
