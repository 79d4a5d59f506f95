"""Finds the datasets that the config's data keys name, and each split's part of them."""

import glob
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from megatron.config.schema.data import SPLITS, DataConfig, path_key
from megatron.data.blend import normalise
from megatron.data.fetching import local_names
from megatron.data.indexed import DESCRIPTION_END, dataset_exists
from megatron.data.position import FORMAT_VERSION
from megatron.messages import UserError


class Paths(NamedTuple):
    """One source's datasets as the config gives them, by the kind of their key."""

    data: str
    label_data: str | None
    neg_data: str | None
    neg_label_data: str | None
    reward_data: str | None


class RawText(NamedTuple):
    """A data path that names raw text, and what decides which of its files are read."""

    path: str
    split: str = "train"
    held_out: tuple["RawText", ...] = ()
    """The config's raw text for validation and test. Training leaves out its files."""
    version: int = FORMAT_VERSION
    """`Source.version`."""


Tokenize = Callable[[RawText], str]
"""Makes a dataset of raw text, and returns its prefix."""


@dataclass(frozen=True)
class Located:
    paths: dict[str, list[Paths]]
    """By split name. A split without paths is left out."""
    prefixes: dict[str, str]
    """The `.bin/.idx` pair of each path that names one."""
    tokenized: dict[tuple[str, str], str] = field(default_factory=dict)
    """The same for raw text, by split and path: a folder can hold files for each split."""
    first_version: Collection[str] = ()
    """The paths whose `Source.version` is 1."""

    def prefix(self, split: str, path: str) -> str:
        return self.tokenized.get((split, path)) or self.prefixes[path]


def locate(config: DataConfig, tokenize: Tokenize | None = None, first_version: Collection[str] = ()) -> Located:
    """Without `tokenize`, every path must name a dataset."""
    listed = listed_paths(config)
    named = list(dict.fromkeys(path for split in listed.values() for paths in split for path in paths if path))
    local = local_names(named, config)
    prefixes = {path: dataset_prefix(name) or name for path, name in local.items()}
    if tokenize is None:
        return Located(listed, prefixes, {}, first_version)
    texts = raw_texts(config, local, first_version)
    made = {text: tokenize(text) for text in dict.fromkeys(texts.values())}
    return Located(listed, prefixes, {use: made[text] for use, text in texts.items()}, first_version)


def raw_texts(
    config: DataConfig, local: dict[str, str], first_version: Collection[str] = ()
) -> dict[tuple[str, str], RawText]:
    """By split and path. `local` has the copies of what lies in buckets."""
    texts = {}
    for split, sources in listed_paths(config).items():
        own = "train" if config.data_path else config.source_split(split)
        for paths in sources:
            name = local.get(paths.data, paths.data)
            if not (paths.neg_data or paths.reward_data or dataset_prefix(name)):
                version = 1 if paths.data in first_version else FORMAT_VERSION
                texts[split, paths.data] = RawText(name, own, version=version)
    if config.allow_data_overlap:
        return texts
    held_out = tuple(text for text in texts.values() if text.split != "train")
    return {use: text._replace(held_out=held_out) if text.split == "train" else text for use, text in texts.items()}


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
        own, shares = config.source_split(name), config.split_proportions(name)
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
