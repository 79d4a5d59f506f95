"""The settings of one command, from plain values."""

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

# As in `--set save=run,train_iters=5`. A folder such as `lr=0.1,seed=2` has an earlier `=`.
_SECOND_KEY = re.compile(r"(?:^|/)[^/=]*[,;\s](\w+)=[^/]*$")


def settings_for(
    command: str, configs: Sequence[str] = (), overrides: Sequence[str] = (), conf_dir: str | None = None
) -> Settings:
    """`configs` are files or presets, and `overrides` are `key=value`. Keys that `command` ignores draw a notice.

    Variables in paths are filled in here, and not in `build_config`, which also reads the settings of checkpoints.
    """
    settings = read_settings(configs, conf_dir, overrides)
    report = Report(settings.origins)
    paths = {
        key: _path_meant(value, key, report)
        for key, value in settings.values.items()
        if canonical_key(key) in PATH_KEYS
    }
    report.raise_problems()
    notices = (*settings.notices, *report.notices, *unused_key_notices(command, settings.values))
    return replace(settings, values=settings.values | paths, notices=notices)


def _path_meant(written: Any, key: str, report: Report) -> Any:
    if isinstance(written, list):
        return [_path_meant(item, key, report) for item in written]
    if not isinstance(written, str) or "\0" in written:
        return written  # validation refuses it
    second = _SECOND_KEY.search(written)
    if second and second[1] in KEYS and report.origin(key) == COMMAND_LINE and not os.path.lexists(written):
        text = f"`{key}` would be the whole of {show(written)}. To set `{second[1]}`, give it a --set of its own."
        report.refuse(key, f"{text} For a folder of that name, end it with a slash.")
    if not VARIABLE.search(written):
        return written
    try:
        return _run_folder_meant(written, key, report) if key in ("save", "s3_path") else expand_path(written)
    except UserError as error:
        report.refuse(key, f"`{key}`: {error}")
        return written


def _run_folder_meant(written: str, key: str, report: Report) -> str:
    """A run that has saved under the name as written, `$` and all, goes on there."""
    literal = os.path.expanduser(written)
    if not _holds_run(literal, key):
        return expand_variables(written)
    try:
        meant = expand_variables(written)
    except UserError:
        return literal
    if meant != literal and _holds_run(meant, key):
        raise UserError(f"both {meant} and the folder really named {literal} hold checkpoints. Move one away.")
    if meant != literal:
        report.remark(f"this run goes on in the folder really named {literal}. To use {meant}, move it there")
    return literal


def _holds_run(folder: str, key: str) -> bool:
    if not is_url(folder):
        return key == "save" and os.path.isdir(folder) and bool(checkpoints_in(folder))
    remote = BucketPath(folder.rstrip("/"))
    with suppress(BucketPermissionError):  # the credentials may be for the other folder alone
        if not VARIABLE.search(remote.bucket.url):
            return any(key == "s3_path" or name.startswith("global_step") for name in remote.names())
    return False
