"""Paths as users write them, and the two folders that Deepy finds by itself."""

import os
import re
from pathlib import Path

from megatron.messages import UserError

BUCKET_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
"""The protocols to which a run can save, and the extra that each needs."""


def is_url(name: object) -> bool:
    return isinstance(name, str) and re.match(r"[A-Za-z][\w+.-]+://", name) is not None


def checked_url(url: str, to_write: bool) -> str:
    """Any storage that can list its files can be read. Saving needs writes that are whole or fail."""
    protocol, _, rest = url.partition("://")
    if to_write and protocol not in BUCKET_EXTRAS:
        raise UserError(f"{url} is a URL that Deepy cannot save to. Name a folder, or one in s3:// or gs://.")
    if protocol in ("http", "https", "file", "memory"):
        raise UserError(f"{url} is a URL, but not of a bucket. Name a file or folder, or one in s3:// or gs://.")
    if not rest or rest.startswith("/") or {"", ".", ".."} & set(rest.rstrip("/").split("/")):
        raise UserError(f"{url} is not of the form {protocol}://bucket/folder.")
    return url.rstrip("/")


def local_name(name: str | Path) -> str:
    """With `~` filled in. What would silently become a folder named `s3:` or `~runs` is refused."""
    path = os.path.expanduser(name)
    if is_url(path):
        raise UserError(f"{path} is a URL, and this must be a file or folder on a disk.")
    first = path.partition("/")[0]
    protocol, colon, rest = path.partition(":")
    if colon and protocol.lower() in BUCKET_EXTRAS and not os.path.lexists(first):
        raise UserError(f"{path} would be a local folder. A bucket is written {protocol}://{rest.lstrip('/')}.")
    if first.startswith("~") and not os.path.lexists(first):
        raise UserError(f"{path} begins with {first}, but there is no such user. Your own home is written as ~/.")
    return path


def local_path(name: str | Path) -> Path:
    return Path(local_name(name))


def cache_dir(configured: str | None = None) -> Path:
    """Where indexes and tokenised text go. The folder may not exist yet."""
    named = configured or os.environ.get("DEEPY_CACHE")
    return local_path(named) if named else Path(os.path.expanduser("~/.cache/deepy"))


def presets_dir() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "presets"
    return installed if installed.is_dir() else package.parent / "configs"


def preset_names() -> list[str]:
    folder = presets_dir()
    return sorted(path.relative_to(folder).as_posix().removesuffix(".yml") for path in folder.rglob("*.yml"))
