"""Expand and validate paths and URLs as users write them, and locate the cache and the presets."""

import glob
import os
import re
from pathlib import Path

from megatron.messages import UserError

BUCKET_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
"""The protocols to which a run can save, and the pip extra that each needs."""
AT_LAUNCH = "DEEPY_AT_LAUNCH_"
"""The prefix under which the launcher passes its own variables to other hosts, so that paths expand alike on all."""
VARIABLE = re.compile(r"\$(?:([A-Za-z_][A-Za-z0-9_]*)|\{([^{}]*)\}|(\([^()]*\)))")
"""Matches `$NAME` and `${NAME}`. It also matches `${NAME:-default}` and `$(command)`, so that they can be refused."""


def is_url(name: object) -> bool:
    return isinstance(name, str) and re.match(r"[A-Za-z][\w+.-]+://", name) is not None


def validate_url(url: str, to_write: bool) -> str:
    """Return a bucket's URL without its trailing slash, or raise `UserError`.

    Any storage that can list its files can be read. Saving also needs atomic writes.
    """
    protocol, _, rest = url.partition("://")
    if to_write and protocol not in BUCKET_EXTRAS:
        raise UserError(f"{url} is a URL that Deepy cannot save to. Name a folder, or one in s3:// or gs://.")
    if protocol in ("http", "https", "file", "memory"):
        raise UserError(f"{url} is a URL, but not of a bucket. Name a file or folder, or one in s3:// or gs://.")
    if not rest or rest.startswith("/") or {"", ".", ".."} & set(rest.rstrip("/").split("/")):
        raise UserError(f"{url} is not of the form {protocol}://bucket/folder.")
    return url.rstrip("/")


def expand_variables(name: str) -> str:
    """Expand `~`, `$NAME` and `${NAME}`.

    A variable that is unset or empty is an error, because it would turn `$SCRATCH/run` into `/run`.
    """

    def value_of(match: re.Match[str]) -> str:
        variable = match[1] or match[2] or match[3]
        value = os.environ.get(AT_LAUNCH + variable) or os.environ.get(variable)
        if value:
            return value
        if not variable.isidentifier():
            raise UserError(f"{name} has {match[0]}, and only $NAME and ${{NAME}} are filled in. Write one of those.")
        raise UserError(
            f"{name} needs the environment variable {variable}, which is not set. Export it. "
            f"If the name is meant as written, export {variable}='{match[0]}'."
        )

    return os.path.expanduser(VARIABLE.sub(value_of, name))


def expand_path(name: str | Path) -> str:
    """Expand `~` and variables as a shell would, unless a file or folder really has the `$` in its name."""
    literal = os.path.expanduser(name)
    if not VARIABLE.search(literal) or _exists_literally(literal):
        return literal
    return expand_variables(literal)


def local_name(name: str | Path) -> str:
    """Expand and validate the name of a file or folder that must be on a disk."""
    return validate_local_name(expand_path(name))


def validate_local_name(name: str) -> str:
    """Return the name with `~` expanded. Refuse one that would silently become a folder such as `s3:` or `~runs`."""
    path = os.path.expanduser(name)
    if is_url(path):
        raise UserError(f"{path} is a URL, and this must be a file or folder on a disk.")
    first_part = path.partition("/")[0]
    protocol, colon, rest = path.partition(":")
    if colon and protocol.lower() in BUCKET_EXTRAS and not os.path.lexists(first_part):
        raise UserError(f"{path} would be a local folder. A bucket is written {protocol}://{rest.lstrip('/')}.")
    if first_part.startswith("~") and not os.path.lexists(first_part):
        raise UserError(f"{path} begins with {first_part}, but there is no such user. Your own home is written as ~/.")
    return path


def local_path(name: str | Path) -> Path:
    """Return `local_name(name)` as a `Path`."""
    return Path(local_name(name))


def cache_dir(configured: str | None = None) -> Path:
    """Return the folder for sample indexes and tokenised text. It may not exist yet."""
    named = configured or os.environ.get("DEEPY_CACHE")
    if named:
        return local_path(named)
    return Path(os.path.expanduser("~/.cache/deepy"))


def presets_dir() -> Path:
    """Return the folder of the shipped presets: inside the installed package, or `configs/` in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "presets"
    if installed.is_dir():
        return installed
    return package.parent / "configs"


def preset_names() -> list[str]:
    """Return the names of the shipped presets, such as `pythia/70M`."""
    folder = presets_dir()
    return sorted(path.relative_to(folder).as_posix().removesuffix(".yml") for path in folder.rglob("*.yml"))


def _exists_literally(path: str) -> bool:
    """Return whether a path with a `$` names a file, a dataset or a glob, or lies in a folder such as `share$data`."""
    if os.path.lexists(path) or os.path.lexists(f"{path}.idx") or any(glob.iglob(path)):
        return True
    parts = path.split("/")
    last = max(index for index, part in enumerate(parts) if "$" in part)
    return not VARIABLE.fullmatch(parts[last]) and os.path.isdir("/".join(parts[: last + 1]))
