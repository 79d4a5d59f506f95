"""The two folders that Deepy finds by itself."""

import os
from pathlib import Path


def cache_dir(configured: str | None = None) -> Path:
    """Where indexes and tokenised text go. The folder may not exist yet."""
    return Path(os.path.expanduser(configured or os.environ.get("DEEPY_CACHE") or "~/.cache/deepy"))


def presets_dir() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "presets"
    return installed if installed.is_dir() else package.parent / "configs"


def preset_names() -> list[str]:
    folder = presets_dir()
    return sorted(path.relative_to(folder).as_posix().removesuffix(".yml") for path in folder.rglob("*.yml"))
