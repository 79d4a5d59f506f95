"""Collects what is wrong with a config, so that the user sees all of it at once.

Finds the name that a slip of the fingers came from.

Names that merely look alike, such as `eval_batch_size` and `batch_size`, mean different things, so they do not count.
"""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from megatron.config.neox_keys import DISPENSABLE
from megatron.messages import UserError

COMMAND_LINE = "--set"
MAX_PROBLEMS_SHOWN = 20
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
        remarks = list(dict.fromkeys(self._remarks))[:MAX_PROBLEMS_SHOWN]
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
            hidden = len(lines) - MAX_PROBLEMS_SHOWN
            shown = lines[:MAX_PROBLEMS_SHOWN] + ([f"and {hidden} more"] if hidden > 0 else [])
            raise UserError("\n  ".join([f"the config has {len(lines)} problems:", *shown]))


def show(value: Any) -> str:
    """A value as the user would type it, cut short if it is long."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return _brief.repr(value)


def suggest_closest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known word is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean `{by_lower_case[close[0]]}`?" if close else ""


_SHORTEST_MISTYPED_WORD = 4  # shorter ones are one letter away from too many others: top_k and top_p, min and max


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing unless exactly one known name fits."""
    typed, names = _words(name), set(known)
    fitting = [other for other in names if _letters(_words(other)) == _letters(typed)]
    fitting = fitting or [other for other in names if _differ_by_a_slip(typed, _words(other))]
    return f" Did you mean `{fitting[0]}`?" if len(fitting) == 1 else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _letters(words: list[str]) -> tuple[str, list[str]]:
    """What is left without separators, except that they still keep numbers apart."""
    return "".join(words), re.findall(r"\d+", " ".join(words))


def _differ_by_a_slip(typed: list[str], known: list[str]) -> bool:
    differing = [pair for pair in zip(typed, known, strict=False) if pair[0] != pair[1]]
    if len(typed) != len(known) or len(differing) != 1:
        return False
    one, other = differing[0]
    if max(len(one), len(other)) < _SHORTEST_MISTYPED_WORD or not (one + other).isalpha():
        return False
    at = next(index for index, pair in enumerate(zip_longest(one, other)) if pair[0] != pair[1])
    one, other = one[at:], other[at:]
    # A letter is replaced, added or left out, or two are swapped.
    return one[1:] in (other[1:], other) or one == other[1:] or one == other[1::-1] + other[2:]
