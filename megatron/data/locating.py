"""Finds the datasets that the config's data keys name, and each split's part of them."""

import glob
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from megatron.config.data import SPLITS, DataConfig, path_key
from megatron.data.blend import normalise
from megatron.data.fetching import local_names
from megatron.data.indexed import DESCRIPTION_END, dataset_exists
from megatron.messages import UserError


class Paths(NamedTuple):
    """One source's datasets as the config gives them, by the kind of their key."""

    data: str
    label_data: str | None
    neg_data: str | None
    neg_label_data: str | None
    reward_data: str | None


@dataclass(frozen=True)
class Located:
    paths: dict[str, list[Paths]]
    """By split name. A split without paths is left out."""
    prefixes: dict[str, str]
    """The `.bin/.idx` pair of each path."""


def locate(config: DataConfig, tokenize: Callable[[str], str] | None = None) -> Located:
    """`tokenize` makes a dataset of raw text, and returns its prefix. Without it, every path must name a dataset."""
    listed = listed_paths(config)
    sources = [paths for split in listed.values() for paths in split]
    may_be_raw = {paths.data for paths in sources if not (paths.neg_data or paths.reward_data)}
    prefixes = {}
    named = list(dict.fromkeys(path for paths in sources for path in paths if path))
    for path, local in local_names(named, config).items():
        prefixes[path] = dataset_prefix(local) or (tokenize(local) if tokenize and path in may_be_raw else local)
    return Located(listed, prefixes)


def split_shares(split: str) -> dict[str, float]:
    """The shares of `train`, `valid` and `test` under a value of the key `split`. They add up to 1."""
    try:
        shares = [float(share) for share in re.split("[,/]", split)]
    except ValueError:
        shares = []
    if not 1 <= len(shares) <= 3 or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise UserError(f'split is {split!r}, but must be up to three shares that are not all 0, such as "969, 30, 1".')
    return dict(zip(SPLITS, normalise([*shares, 0, 0][:3]), strict=True))


def split_ranges(document_count: int, split: str) -> dict[str, range]:
    """The documents of each split."""
    ends = list(accumulate(round(share * document_count) for share in split_shares(split).values()))
    # Training absorbs the rounding error, as far as it has documents.
    bounds = [0, *(max(end - ends[-1] + document_count, 0) for end in ends)]
    return {name: range(bounds[number], bounds[number + 1]) for number, name in enumerate(SPLITS)}


def dataset_prefix(path: str) -> str | None:
    """The prefix of the `.bin/.idx` pair that `path` means, or None if it names raw text."""
    if dataset_exists(path):
        return path
    if path.endswith((".bin", ".idx")):
        return path[: -len(".bin")]
    if path.endswith(DESCRIPTION_END):
        return path.removesuffix(DESCRIPTION_END)
    if Path(path).is_dir():
        return path if any(Path(path).glob("*.idx")) else None
    own_endings = (".bin", ".idx", DESCRIPTION_END)
    is_raw = Path(path).exists() or any(not match.endswith(own_endings) for match in glob.iglob(path))
    return None if is_raw else path


def listed_paths(config: DataConfig) -> dict[str, list[Paths]]:
    if config.data_path:
        paths = Paths(*(getattr(config, path_key(None, kind)) for kind in Paths._fields))
        return {name: [paths] for name in SPLITS}
    if not config.train_data_paths:
        raise UserError("The config names no training data. Set data_path, or train_data_paths.")
    listed = {}
    for name in SPLITS:
        own, shares = config.list_for(name), config.shares_for(name)
        if shares and own != name and not split_shares(shares)[name]:
            continue
        if count := len(getattr(config, f"{own}_data_paths") or ()):
            columns = (one_per_path(config, own, path_key(own, kind)) or [None] * count for kind in Paths._fields)
            listed[name] = list(map(Paths, *columns))
    return listed


def one_per_path(config: DataConfig, name: str, key: str) -> tuple | None:
    values, paths = getattr(config, key), getattr(config, f"{name}_data_paths")
    if values and len(values) != len(paths):
        raise UserError(f"{key} has {len(values)} entries and {name}_data_paths {len(paths)}. Give one each.")
    return values
