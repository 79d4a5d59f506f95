"""Import the user's own classes, which a config names as `package.module:Class`.

Importing a module runs its code, and a checkpoint can name any module. So a class is imported only after `allow`, which
is called for the classes in the user's own config, and for a checkpoint's under `trust_code`.
"""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from megatron.messages import UserError

_allowed: set[str] = set()


def allow(names: Iterable[str]) -> None:
    """Allow these classes to be imported, for the rest of this process."""
    _allowed.update(names)


def constructor(
    name: str, arguments: Mapping[str, Any], options: Mapping[str, Any], options_key: str
) -> Callable[[], Any]:
    """Import the class `name`, check that it takes these arguments, and return a function that instantiates it.

    `arguments` are passed by position, and their names serve only the error message. `options` are passed by keyword,
    and come from the config key `options_key`. An error inside the user's own code keeps its traceback.
    """
    user_class = _import_class(name)
    try:
        inspect.signature(user_class).bind(*arguments.values(), **options)
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{key}={value!r}" for key, value in options.items())])
        raise UserError(f"{name}({call}) cannot be called: {error}. Change the class, or `{options_key}`.") from None
    return partial(user_class, *arguments.values(), **options)


def _import_class(name: str) -> Any:
    if name not in _allowed:
        raise UserError(
            f"this model needs the class {name}, and importing that runs its code. If you trust whoever wrote the "
            "checkpoint, set `trust_code: true` (for `deepy score`, add --trust-code)."
        )
    module_name, _, attribute = name.partition(":")
    # The working directory goes last, so that a file there cannot shadow an installed package.
    folder = os.getcwd()
    sys.path.append(folder)
    try:
        module = pkgutil.resolve_name(f"{module_name}:")
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the user's module exists, and one of its own imports is missing
        raise UserError(
            f"{name} cannot be imported: there is no module {error.name}. Put it in {folder}, install it, or add its "
            "folder to PYTHONPATH."
        ) from None
    finally:
        # Remove the last occurrence. The folder may have been on the path before, and the module may have added more.
        last = max(index for index, entry in enumerate(sys.path) if entry == folder)
        del sys.path[last]

    try:
        return pkgutil.resolve_name(name)
    except AttributeError:
        if module_name == "__main__":
            raise UserError(
                f"{name} was defined in a script or notebook, which this process is not. Move it to a file of its own."
            ) from None
        location = getattr(module, "__file__", module_name)
        raise UserError(f"{name} cannot be imported: {location} has no {attribute}.") from None
