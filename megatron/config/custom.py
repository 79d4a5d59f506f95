"""Users' own classes, which a config names as `package.module:Class`."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from megatron.messages import UserError

# Importing runs code, so the way in is shut until the user has named a class, or vouched for a checkpoint that does.
_allowed: set[str] = set()


def allow(names: Iterable[str]) -> None:
    """For the rest of this process, as an import is."""
    _allowed.update(names)


def constructor(
    name: str, arguments: Mapping[str, Any], options: Mapping[str, Any], options_key: str
) -> Callable[[], Any]:
    """An error inside the user's own code keeps its traceback."""
    named = _imported(name)
    try:
        inspect.signature(named).bind(*arguments.values(), **options)
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{key}={value!r}" for key, value in options.items())])
        raise UserError(f"{name}({call}) cannot be called: {error}. Change the class, or `{options_key}`.") from None
    return partial(named, *arguments.values(), **options)


def _imported(name: str) -> Any:
    if name not in _allowed:
        raise UserError(
            f"this model needs the class {name}, and importing that runs its code. If you trust whoever wrote the "
            "checkpoint, set `trust_code: true` (for `deepy score`, add --trust-code)."
        )
    module_name, _, attribute = name.partition(":")
    sys.path.append(folder := os.getcwd())  # last, so that a file there cannot stand in for an installed package
    try:
        module = pkgutil.resolve_name(f"{module_name}:")
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"{name} cannot be imported: there is no module {error.name}. Put it in {folder}, install it, or add its "
            "folder to PYTHONPATH."
        ) from None
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
    try:
        return pkgutil.resolve_name(name)
    except AttributeError:
        if module_name == "__main__":
            raise UserError(
                f"{name} was defined in a script or notebook, which this process is not. Move it to a file of its own."
            ) from None
        place = getattr(module, "__file__", module_name)
        raise UserError(f"{name} cannot be imported: {place} has no {attribute}.") from None
