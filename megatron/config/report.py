"""Collects what is wrong with a config, so that the user sees all of it at once."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megatron.config.fates import DISPENSABLE
from megatron.messages import UserError

COMMAND_LINE = "--set"
MOST_PROBLEMS_SHOWN = 20
_brief = reprlib.Repr()
_brief.maxstring = 60
_brief.maxlevel = 3


class Report:
    """Keys are dotted paths, such as `optimizer.params.lr`."""

    def __init__(self, origins: Mapping[str, str] | None = None, extended: Sequence[str] = ()) -> None:
        self.origins = dict(origins or {})
        self._depths = {path: number - len(extended) for number, path in enumerate(extended)}
        self.problems: list[str] = []
        self.written_as: dict[str, str] = {}
        """For a key that the user has set through another, that other one."""
        self._remarks: list[str] = []
        self._ignored: dict[str, list[str]] = {}
        self._unsupported: dict[str, list[str]] = {}

    def origin(self, key: str) -> str | None:
        while key and key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins.get(key)

    def precedence(self, key: str) -> int:
        """1 from `--set`, 0 from a named file, and less from a file that another extends."""
        origin = self.origin(key) or ""
        return 1 if origin == COMMAND_LINE else self._depths.get(origin.rpartition(":")[0], 0)

    def cite(self, key: str) -> str:
        origin = self.origin(key)
        return f"`{key}` ({origin})" if origin else f"`{key}`"

    def refuse(self, key: str, text: str) -> None:
        origin = self.origin(key)
        self.problems.append(f"{origin}: {text}" if origin else text)

    def unsupported(self, key: str, feature: str) -> None:
        self._unsupported.setdefault(feature, []).append(key)

    def ignore(self, key: str, reason: str) -> None:
        self._ignored.setdefault(reason, []).append(self.written_as.get(key, key))

    def remark(self, text: str) -> None:
        self._remarks.append(text)

    @property
    def notices(self) -> list[str]:
        remarks = list(dict.fromkeys(self._remarks))[:MOST_PROBLEMS_SHOWN]
        return [f"ignored ({reason}): {', '.join(keys)}" for reason, keys in self._ignored.items()] + remarks

    def _explain_unsupported(self, feature: str, keys: list[str]) -> str:
        cited = ", ".join(map(self.cite, keys))
        if feature in DISPENSABLE:
            return f"Deepy does not support {feature}. Remove {cited}."
        return f"Deepy does not support {feature}. Without {cited} it would run, but not as this config means."

    def _with_written_keys(self, problem: str) -> str:
        """A problem speaks of Deepy's own keys, which the user's file may not hold."""
        named = set(re.findall(r"`([\w.]+)[`:]", problem))
        for key, written in self.written_as.items():
            if written not in named and named & {key, key.removesuffix(".device")}:
                problem += f" Your `{written}` sets `{key}`."
        return problem

    def raise_problems(self) -> None:
        features = [self._explain_unsupported(feature, keys) for feature, keys in self._unsupported.items()]
        lines = list(dict.fromkeys(map(self._with_written_keys, features + self.problems)))
        if len(lines) == 1:
            raise UserError(lines[0])
        if lines:
            hidden = len(lines) - MOST_PROBLEMS_SHOWN
            shown = lines[:MOST_PROBLEMS_SHOWN] + ([f"and {hidden} more"] if hidden > 0 else [])
            raise UserError("\n  ".join([f"the config has {len(lines)} problems:", *shown]))


def show(value: Any) -> str:
    """A value as the user would type it, cut short if it is long."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return _brief.repr(value)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known word is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean `{by_lower_case[close[0]]}`?" if close else ""
