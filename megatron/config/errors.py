"""Collect a config's errors and notices, so that the user sees all of them at once, each with its file and line."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megatron.config.neox_keys import SAFE_TO_REMOVE
from megatron.messages import UserError

COMMAND_LINE = "--set"  # the origin of a key that comes from no file
MAX_PROBLEMS_SHOWN = 20

# Shorter words are one letter away from too many others: top_k and top_p, min and max.
_MIN_TYPO_LENGTH = 4

_short_repr = reprlib.Repr()
_short_repr.maxstring = 60
_short_repr.maxlevel = 3


class Report:
    """The problems and notices found in one config. Keys are dotted paths, such as `optimizer.params.lr`.

    `origins` maps each key to `file:line` or `--set`. `extended` lists the files that others extend, from the lowest
    precedence to the highest.
    """

    def __init__(self, origins: Mapping[str, str] | None = None, extended: Sequence[str] = ()) -> None:
        self.origins = dict(origins or {})
        self.problems: list[str] = []
        self.written_as: dict[str, str] = {}
        """For each key that the user has set through an alias, that alias."""
        self._file_precedence = {path: index - len(extended) for index, path in enumerate(extended)}
        self._remarks: list[str] = []
        self._ignored: dict[str, list[str]] = {}  # keys, by reason
        self._unsupported: dict[str, list[str]] = {}  # keys, by feature

    def origin(self, key: str) -> str | None:
        """Return where the key was set, or else the nearest block around it."""
        while key and key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins.get(key)

    def copy_origin(self, source: str, target: str) -> None:
        """Make messages about `target` point to where `source` was set."""
        origin = self.origin(source)
        if origin:
            self.origins[target] = origin

    def precedence(self, key: str) -> int:
        """Return 1 for a key from `--set`, 0 for one from a named file, and less for one from an extended file."""
        origin = self.origin(key) or ""
        if origin == COMMAND_LINE:
            return 1
        return self._file_precedence.get(origin.rpartition(":")[0], 0)

    def outranks(self, key: str, other: str) -> bool:
        return self.precedence(key) > self.precedence(other)

    def cite(self, key: str) -> str:
        """Return the key and its origin, for use inside a message."""
        origin = self.origin(key)
        return f"`{key}` ({origin})" if origin else f"`{key}`"

    def refuse(self, key: str, text: str) -> None:
        """Record an error, prefixed with the key's origin."""
        origin = self.origin(key)
        self.problems.append(f"{origin}: {text}" if origin else text)

    def unsupported(self, key: str, feature: str) -> None:
        """Record that the key asks for a feature that Deepy lacks. All keys of one feature share an error."""
        self._unsupported.setdefault(feature, []).append(key)

    def ignore(self, key: str, reason: str) -> None:
        """Record that the key has no effect. All keys with one reason share a notice."""
        self._ignored.setdefault(reason, []).append(self.written_as.get(key, key))

    def remark(self, text: str) -> None:
        """Record a notice."""
        self._remarks.append(text)

    @property
    def notices(self) -> list[str]:
        ignored = [f"ignored ({reason}): {', '.join(keys)}" for reason, keys in self._ignored.items()]
        distinct_remarks = list(dict.fromkeys(self._remarks))
        return ignored + distinct_remarks[:MAX_PROBLEMS_SHOWN]

    def raise_problems(self) -> None:
        """Raise one `UserError` for all the errors recorded so far, if there are any."""
        unsupported = [self._describe_unsupported(feature, keys) for feature, keys in self._unsupported.items()]
        lines = list(dict.fromkeys(map(self._with_aliases_named, unsupported + self.problems)))
        if not lines:
            return
        if len(lines) == 1:
            raise UserError(lines[0])
        shown = lines[:MAX_PROBLEMS_SHOWN]
        if len(lines) > MAX_PROBLEMS_SHOWN:
            shown.append(f"and {len(lines) - MAX_PROBLEMS_SHOWN} more")
        raise UserError("\n  ".join([f"the config has {len(lines)} problems:", *shown]))

    def _describe_unsupported(self, feature: str, keys: list[str]) -> str:
        cited = ", ".join(map(self.cite, keys))
        if feature in SAFE_TO_REMOVE:
            return f"Deepy does not support {feature}. Remove {cited}."
        return f"Deepy does not support {feature}. Without {cited} it would run, but not as this config means."

    def _with_aliases_named(self, problem: str) -> str:
        """Add the aliases that the user wrote, since the file may not hold the keys that the problem names."""
        named = set(re.findall(r"`([\w.]+)[`:]", problem))
        for key, alias in self.written_as.items():
            if alias not in named and named & {key, key.removesuffix(".device")}:
                problem += f" Your `{alias}` sets `{key}`."
        return problem


def show(value: Any) -> str:
    """Format a value as the user would type it, truncated if it is long."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return _short_repr.repr(value)


def suggest_closest(word: str, known: Iterable[str]) -> str:
    """Return a "Did you mean" sentence for the most similar known word, or "" if none is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.7)
    if close:
        return f" Did you mean `{by_lower_case[close[0]]}`?"
    return ""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a "Did you mean" sentence if `name` is a typo of exactly one known name, or else "".

    This is stricter than `suggest_closest`, because keys that only look alike, such as `eval_batch_size` and
    `batch_size`, mean different things.
    """
    words = _split_words(name)
    candidates = {other: _split_words(other) for other in known}
    matches = [other for other in candidates if _without_separators(candidates[other]) == _without_separators(words)]
    if not matches:
        matches = [other for other in candidates if _differ_by_one_typo(words, candidates[other])]
    if len(matches) == 1:
        return f" Did you mean `{matches[0]}`?"
    return ""


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _without_separators(words: list[str]) -> tuple[str, list[str]]:
    """Return the joined words, and their numbers, which keep `1-4B` apart from `14B`."""
    return "".join(words), re.findall(r"\d+", " ".join(words))


def _differ_by_one_typo(typed: list[str], known: list[str]) -> bool:
    """Return whether just one word differs: by a letter replaced, added or left out, or by two adjacent swapped."""
    # Imported late, because only an error message needs it.
    from rapidfuzz.distance import OSA

    if len(typed) != len(known):
        return False
    differing = [(one, other) for one, other in zip(typed, known, strict=True) if one != other]
    if len(differing) != 1:
        return False
    one, other = differing[0]
    if max(len(one), len(other)) < _MIN_TYPO_LENGTH or not (one + other).isalpha():
        return False
    return OSA.distance(one, other) == 1
