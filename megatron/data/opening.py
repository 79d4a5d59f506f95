"""Brings the data that a config names in a bucket into the cache.

Finds the datasets that the config's data keys name, and each split's part of them.

Opens the datasets of each split, and weighs them.

Opens a run's sources so that each one that it has read before is read by the same rules again.
"""

import glob
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from megatron.config.objective_checks import describe_required_data
from megatron.config.schema.data import SPLITS, DataConfig, path_key
from megatron.config.schema.objectives import CHOSEN_END, RECORD_END, cite_objectives
from megatron.data.description import description_names, read_description
from megatron.data.digests import Digests
from megatron.data.indexed import DESCRIPTION_END, IndexedDataset, dataset_exists
from megatron.data.order_plan import find_source_record
from megatron.data.position import FORMAT_VERSION, DataPosition
from megatron.data.sources import Source, SplitSources, scan_datasets
from megatron.data.streams import normalise, weights_by_documents
from megatron.messages import UserError
from megatron.paths import cache_dir, is_url
from megatron.storage.bucket import BucketPath
from megatron.storage.cache import cached_path, fetch_file, fetch_folder, fetch_in_parallel


def local_names(paths: list[str], config: DataConfig) -> dict[str, str]:
    """For each path, one on this machine that means the same."""
    urls, cache = list(filter(is_url, paths)), cache_dir(config.data_cache_dir)
    copies = fetch_in_parallel(lambda url: _fetch(BucketPath(url.rstrip("/")), cache, config), urls)
    return {path: path for path in paths} | dict(zip(urls, copies, strict=True))


def _fetch(remote: BucketPath, cache: Path, config: DataConfig) -> str:
    prefix = re.sub(r"\.(bin|idx)$", "", remote.url)
    if _fetch_dataset(prefix, cache):
        if config.precompute_model_name and BucketPath(f"{prefix}_{config.precompute_model_name}.idx").is_file():
            _fetch_dataset(f"{prefix}_{config.precompute_model_name}", cache)
            fetch_file(BucketPath(f"{prefix}_{config.precompute_model_name}{RECORD_END}"), cache)
        return str(cached_path(BucketPath(prefix), cache))
    if (file := fetch_file(remote, cache)).is_file():
        return str(file)
    if wildcard := re.fullmatch(r"([^*?[]+)/([^/]*[*?[].*)", remote.url):
        if folder := fetch_folder(BucketPath(wildcard[1]), cache, wildcard[2]):
            return f"{glob.escape(str(folder))}/{wildcard[2]}"
    elif any(name.endswith(".idx") for name in remote.names()):
        raise UserError(f"{remote} is a folder of datasets. Name each by its prefix, without .bin or .idx.")
    elif folder := fetch_folder(remote, cache):
        return str(folder)
    remote.require_bucket()
    raise UserError(f"{remote} does not exist: there is no such .bin/.idx pair, file or folder.")


def _fetch_dataset(prefix: str, cache: Path) -> bool:
    # Both are looked at, so that no old copy of either is left to be taken for the data.
    found = [fetch_file(BucketPath(f"{prefix}.{ending}"), cache).is_file() for ending in ("idx", "bin")]
    if all(found):
        for name in description_names(prefix):
            fetch_file(BucketPath(name), cache)
    elif any(found):
        raise UserError(f"{prefix}.{'bin' if found[0] else 'idx'} does not exist. A dataset needs both of its files.")
    return all(found)


class SourcePaths(NamedTuple):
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
class LocatedData:
    paths: dict[str, list[SourcePaths]]
    """By split name. A split without paths is left out."""
    prefixes: dict[str, str]
    """The `.bin/.idx` pair of each path that names one."""
    tokenized: dict[tuple[str, str], str] = field(default_factory=dict)
    """The same for raw text, by split and path: a folder can hold files for each split."""
    first_version: Collection[str] = ()
    """The paths whose `Source.version` is 1."""

    def prefix(self, split: str, path: str) -> str:
        return self.tokenized.get((split, path)) or self.prefixes[path]


def locate_datasets(
    config: DataConfig, tokenize: Tokenize | None = None, first_version: Collection[str] = ()
) -> LocatedData:
    """Without `tokenize`, every path must name a dataset."""
    listed = listed_paths(config)
    named = list(dict.fromkeys(path for split in listed.values() for paths in split for path in paths if path))
    local = local_names(named, config)
    prefixes = {path: dataset_prefix(name) or name for path, name in local.items()}
    if tokenize is None:
        return LocatedData(listed, prefixes, {}, first_version)
    texts = raw_texts(config, local, first_version)
    made = {text: tokenize(text) for text in dict.fromkeys(texts.values())}
    return LocatedData(listed, prefixes, {use: made[text] for use, text in texts.items()}, first_version)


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


def listed_paths(config: DataConfig) -> dict[str, list[SourcePaths]]:
    if config.data_path:
        paths = SourcePaths(*(getattr(config, path_key(None, kind)) for kind in SourcePaths._fields))
        return {name: [paths] for name in SPLITS}
    if not config.train_data_paths:
        raise UserError("The config names no training data. Set data_path, or train_data_paths.")
    listed = {}
    for name in SPLITS:
        own, shares = config.source_split(name), config.split_proportions(name)
        if shares and own != name and not split_shares(shares)[name]:
            continue
        if count := len(getattr(config, f"{own}_data_paths") or ()):
            columns = (one_per_path(config, own, path_key(own, kind)) or [None] * count for kind in SourcePaths._fields)
            listed[name] = list(map(SourcePaths, *columns))
    return listed


def one_per_path(config: DataConfig, name: str, key: str) -> tuple | None:
    values, paths = getattr(config, key), getattr(config, f"{name}_data_paths")
    if values and len(values) != len(paths):
        raise UserError(f"{key} has {len(values)} entries and {name}_data_paths {len(paths)}. Give one each.")
    return values


# Up to this many tokens in all of a run's datasets, every one is checked before training.
SCANNED_TOKENS = 1 << 30


def open_sources(
    config: DataConfig, located: LocatedData, digests: Digests, scan: bool = True
) -> dict[str, SplitSources]:
    """By split name. Without `scan`, even small datasets are only sampled."""
    uses = [(name, paths) for name, split in located.paths.items() for paths in split]
    for name, paths in uses:
        _check_kind(paths, partial(located.prefix, name))
    rewards = {located.prefix(name, paths.reward_data) for name, paths in uses if paths.reward_data}
    prefixes = dict.fromkeys(located.prefix(name, path) for name, paths in uses for path in paths if path)
    datasets = {prefix: IndexedDataset(prefix, prefix in rewards) for prefix in prefixes}
    scan_all = scan and sum(dataset.token_count for dataset in datasets.values()) <= SCANNED_TOKENS
    descriptions = {prefix: read_description(prefix, digests.cache) for prefix in datasets if prefix not in rewards}
    for description in filter(None, descriptions.values()):
        digests.known |= description.known_digests
    surveys = scan_datasets([datasets[prefix] for prefix in descriptions], digests, scan_all=scan_all)

    def side(name: str, path: str, label_path: str | None) -> Source:
        prefix = located.prefix(name, path)
        count = len(datasets[prefix])
        shares = config.split_proportions(name)
        labels = label_path and located.prefix(name, label_path)
        return Source(
            name=path,
            tokens=datasets[prefix],
            labels=datasets[labels] if labels else None,
            documents=split_ranges(count, shares)[name] if shares else range(count),
            token_survey=surveys[prefix],
            label_survey=surveys[labels] if labels else None,
            reference=_reference(prefix, config) if config.dataset_impl == "pairwise" else None,
        )

    def source(name: str, paths: SourcePaths) -> Source:
        found = side(name, paths.data, paths.label_data)
        if paths.neg_data:
            found = replace(found, rejected=side(name, paths.neg_data, paths.neg_label_data))
        if paths.reward_data:
            found = replace(found, rewards=datasets[located.prefix(name, paths.reward_data)])
        if paths.data in located.first_version:
            return replace(found, version=1, as_gpt_neox=True)
        description = descriptions[found.tokens.prefix]
        if description is None or description.content not in ("", found.token_survey.digest):
            return replace(found, as_gpt_neox=(name, paths.data) not in located.tokenized)
        return replace(found, examples=description.holds_examples, as_gpt_neox=description.gpt_neox_script)

    return {
        name: _weigh(config, name, [source(name, paths) for paths in split]).with_repeats_joined()
        for name, split in located.paths.items()
    }


def _check_kind(paths: SourcePaths, prefix_of: Callable[[str], str]) -> None:
    if (other := paths.neg_data or paths.reward_data) and not dataset_exists(prefix_of(other)):
        raise UserError(f"There is no dataset {other}.\n{describe_required_data(bool(paths.neg_data))}")
    if not dataset_exists(prefix_of(paths.data)) and dataset_exists(paths.data + CHOSEN_END):
        pairwise = cite_objectives(lambda spec: spec.is_pairwise)
        raise UserError(f"{paths.data} holds pairs. Give it as `data_path`, with {pairwise}.")


def _reference(prefix: str, config: DataConfig) -> IndexedDataset | None:
    if not config.precompute_model_name:
        return None
    if not dataset_exists(path := f"{prefix}_{config.precompute_model_name}"):
        raise UserError(
            f"There is no dataset {path}, which `precompute_model_name` names.\n"
            "To write it, give this config to `deepy generate` with --set text_gen_type=precompute."
        )
    return IndexedDataset(path, allow_floats=True)


def _weigh(config: DataConfig, name: str, sources: list[Source]) -> SplitSources:
    if config.data_path:
        return SplitSources(sources, [1.0], False)
    split, name = name, config.source_split(name)
    for source in sources:
        if not source.tokens.token_count:
            raise UserError(f"{source.name} holds no tokens. Take it out of {name}_data_paths.")
        if not source.token_count:
            raise UserError(
                f"`blend_split` gives {split} none of the {len(source.tokens):,} documents of {source.name}. "
                "Give it a larger share, or for raw text set text_split."
            )
    if config.weight_by_num_documents:
        counts = [len(source.tokens) for source in sources]
        return SplitSources(sources, weights_by_documents(counts, config.weighted_sampler_alpha), True)
    weights = one_per_path(config, name, f"{name}_data_weights")
    if weights and not any(weights):
        raise UserError(f"{name}_data_weights are all 0. Give at least one dataset a weight.")
    return SplitSources(sources, normalise(weights or [1.0] * len(sources)), bool(weights))


def open_run_sources(
    config: DataConfig, position: DataPosition | None, digests: Digests, tokenize: Tokenize | None
) -> dict[str, SplitSources]:
    """By split name. See `Source.version` for what differs between the rules."""

    def opened(first_version: set[str]) -> dict[str, SplitSources]:
        return open_sources(config, locate_datasets(config, tokenize, first_version), digests)

    paths = {paths.data for split in listed_paths(config).values() for paths in split}
    if position is None:
        return opened(paths if config.sample_order_version == 1 else set())
    if not position.sources:  # a GPT-NeoX checkpoint
        return opened(paths)
    cache = digests.cache
    began_in_first = any(record.version == 1 for record in position.sources)
    members = opened(paths if began_in_first else set())
    records = {source.name: find_source_record(source, position, cache) for source in members["train"].sources}
    old = {name for name, record in records.items() if record and record.version == 1}
    if began_in_first and old != records.keys():  # what is new to the run takes the present rules
        members = opened(old)
        records = {source.name: find_source_record(source, position, cache) for source in members["train"].sources}
    # A dataset may have been moved without its description.
    examples = {name: record.examples for name, record in records.items() if record}
    for name, split in members.items():
        sources = [replace(source, examples=examples.get(source.name, source.examples)) for source in split.sources]
        members[name] = replace(split, sources=sources)
    return members
