"""The settings of one command, from plain values."""

from collections.abc import Sequence
from dataclasses import replace

from megatron.config.loading import Settings, read_settings
from megatron.config.unused import ignored_by


def settings_for(
    command: str, configs: Sequence[str] = (), overrides: Sequence[str] = (), conf_dir: str | None = None
) -> Settings:
    """`configs` are files or presets, and `overrides` are `key=value`. Keys that `command` ignores draw a notice."""
    settings = read_settings(configs, conf_dir, overrides)
    return replace(settings, notices=(*settings.notices, *ignored_by(command, settings.values)))
