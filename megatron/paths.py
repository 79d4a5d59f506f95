"""Paths as users write them, and the two folders that Deepy finds by itself."""

import glob
import os
import re
from pathlib import Path

from megatron.messages import UserError

BUCKET_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
"""The protocols to which a run can save, and the extra that each needs."""
PATH_ENDINGS = ("_path", "_paths", "_file", "_dir", "hostfile", "save", "load")
"""Of the keys that hold paths."""
AT_LAUNCH = "DEEPY_AT_LAUNCH_"
"""Before a variable's name, on another host: its value where the job was started. A path is the same on every host."""
VARIABLE = re.compile(r"\$(?:([A-Za-z_][A-Za-z0-9_]*)|\{([^{}]*)\}|(\([^()]*\)))")
"""Also `${NAME:-default}` and `$(command)`, which must not become a folder's name in silence either."""


def is_url(name: object) -> bool:
    return isinstance(name, str) and re.match(r"[A-Za-z][\w+.-]+://", name) is not None


def validate_url(url: str, to_write: bool) -> str:
    """Any storage that can list its files can be read. Saving needs writes that are whole or fail."""
    protocol, _, rest = url.partition("://")
    if to_write and protocol not in BUCKET_EXTRAS:
        raise UserError(f"{url} is a URL that Deepy cannot save to. Name a folder, or one in s3:// or gs://.")
    if protocol in ("http", "https", "file", "memory"):
        raise UserError(f"{url} is a URL, but not of a bucket. Name a file or folder, or one in s3:// or gs://.")
    if not rest or rest.startswith("/") or {"", ".", ".."} & set(rest.rstrip("/").split("/")):
        raise UserError(f"{url} is not of the form {protocol}://bucket/folder.")
    return url.rstrip("/")


def expand_variables(name: str) -> str:
    """With the values of `~`, `$NAME` and `${NAME}`. An empty one would turn `$SCRATCH/run` into `/run`."""

    def value_of(match: re.Match[str]) -> str:
        variable = match[1] or match[2] or match[3]
        if value := os.environ.get(AT_LAUNCH + variable) or os.environ.get(variable):
            return value
        if not variable.isidentifier():
            raise UserError(f"{name} has {match[0]}, and only $NAME and ${{NAME}} are filled in. Write one of those.")
        raise UserError(
            f"{name} needs the environment variable {variable}, which is not set. Export it. "
            f"If the name is meant as written, export {variable}='{match[0]}'."
        )

    return os.path.expanduser(VARIABLE.sub(value_of, name))


def expand_path(name: str | Path) -> str:
    """As a shell would pass it on, unless something really has a `$` in its name."""
    literal = os.path.expanduser(name)
    if not VARIABLE.search(literal) or _is_there(literal):
        return literal
    return expand_variables(literal)


def _is_there(literal: str) -> bool:
    """As a file, a dataset's prefix or a glob, or as something new in a folder such as `share$data`."""
    if os.path.lexists(literal) or os.path.lexists(f"{literal}.idx") or any(glob.iglob(literal)):
        return True
    parts = literal.split("/")
    last = max(number for number, part in enumerate(parts) if "$" in part)
    return not VARIABLE.fullmatch(parts[last]) and os.path.isdir("/".join(parts[: last + 1]))


def local_name(name: str | Path) -> str:
    return validate_local_name(expand_path(name))


def validate_local_name(name: str) -> str:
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
    package = Path(__file__).resolve().parent
    installed = package / "presets"
    return installed if installed.is_dir() else package.parent / "configs"


def preset_names() -> list[str]:
    folder = presets_dir()
    return sorted(path.relative_to(folder).as_posix().removesuffix(".yml") for path in folder.rglob("*.yml"))
