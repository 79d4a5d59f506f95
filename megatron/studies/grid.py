"""The points of a sweep, from its `--grid` options."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from megatron.config import yaml_text
from megatron.config.keys import own_name
from megatron.config.report import show
from megatron.messages import UserError

MOST_POINTS = 1000
_OWN_KEYS = ("save", "log_dir", "tensorboard_dir")
_LONGEST_NAME = 120

Values = dict[str, Any]


@dataclass(frozen=True)
class Point:
    values: Values

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={json.dumps(value)}" for key, value in self.values.items()]

    @property
    def name(self) -> str:
        """Of its folder. It does not depend on the order of the options, or on the other points."""
        plain = ",".join(f"{key}={written(value)}" for key, value in sorted(self.values.items()))
        safe = re.sub(r"[^\w.,=+-]+", "_", plain, flags=re.ASCII)[:_LONGEST_NAME]
        return plain if safe == plain else f"{safe}-{hashlib.sha256(plain.encode()).hexdigest()[:8]}"


def written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def parse_axis(option: str) -> list[Values]:
    """`lr=1e-3,2e-3`, or for keys that change together, `hidden_size,num_attention_heads=[64,2],[128,4]`."""
    names, equals, text = option.partition("=")
    keys = [name.strip().replace("-", "_") for name in names.split(",")]
    values = yaml_text.parse(f"[{text}]", f"--grid {names}").value if equals and all(keys) else None
    if not values or not isinstance(values, list):
        raise UserError(f"--grid {show(option)}: write it as key=value,value, such as --grid lr=1e-3,2e-3.")
    rows = [[value] for value in values] if len(keys) == 1 else values
    if not all(isinstance(row, list) and len(row) == len(keys) for row in rows):
        raise UserError(f"--grid {names}: give lists of {len(keys)} values, as in a,b=[1,2],[3,4].")
    if len({written(row) for row in rows}) < len(rows):
        raise UserError(f"--grid {names} has a value twice. Give each once.")
    return [dict(zip(keys, row, strict=True)) for row in rows]


def points_of(axes: Sequence[list[Values]]) -> list[Point]:
    """The last axis changes fastest."""
    keys = [own_name(key) for axis in axes for key in axis[0]]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"`{twice[0]}` is in the grid twice. Give all its values in one --grid.")
    if taken := [key for key in keys if key in _OWN_KEYS]:
        raise UserError(f"a sweep sets `{taken[0]}` itself, to a folder in --output. Take it out of the grid.")
    if (count := math.prod(map(len, axes))) > MOST_POINTS:
        raise UserError(f"the grid has {count:,} points, and the limit is {MOST_POINTS:,}.")
    return [Point({key: value for part in parts for key, value in part.items()}) for parts in product(*axes)]
