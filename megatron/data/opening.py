"""Finds and opens the datasets that a config names.

`locate_datasets` maps each data path to a local `.bin/.idx` prefix. It downloads what lies in a bucket, and has raw
text tokenised by a function that the caller supplies. `open_sources` then opens those datasets, gives each split its
range of their documents, and weighs them. `open_run_sources` does both for a run that may be resuming.
"""

import glob
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron.config.objective_checks import describe_required_data
from megatron.config.schema.data import SPLITS, DataConfig, path_key
from megatron.config.schema.objectives import CHOSEN_SUFFIX, RECORD_SUFFIX, cite_objectives
from megatron.data.description import description_names, read_description
from megatron.data.digests import Digests
from megatron.data.index_cache import IndexCache
from megatron.data.indexed import DESCRIPTION_SUFFIX, IndexedDataset, dataset_exists
from megatron.data.position import FORMAT_VERSION, DataPosition, SourceRecord
from megatron.data.sources import Source, SplitSources, find_source_record, normalise, scan_datasets
from megatron.messages import UserError
from megatron.paths import cache_dir, is_url
from megatron.storage.bucket import BucketPath
from megatron.storage.cache import cached_path, fetch_file, fetch_folder, fetch_in_parallel

# If all of a run's datasets together have at most this many tokens, every token is checked before training.
SCANNED_TOKENS = 1 << 30

# Splits a URL into the folder before its first wildcard, and the pattern below that folder.
_GLOB_URL = re.compile(r"([^*?[]+)/([^/]*[*?[].*)")


class SourcePaths(NamedTuple):
    """One source's paths, as the config gives them. The fields are named after the config's keys."""

    data: str
    label_data: str | None
    neg_data: str | None
    neg_label_data: str | None
    reward_data: str | None


class RawText(NamedTuple):
    """A data path that names raw text, with what decides which of its files are read."""

    path: str
    split: str = "train"
    held_out: tuple["RawText", ...] = ()
    """The config's raw text for validation and test. Training leaves out those files."""
    version: int = FORMAT_VERSION
    """`Source.version`."""


Tokenize = Callable[[RawText], str]
"""Tokenises raw text into a dataset, and returns its prefix."""


@dataclass(frozen=True)
class LocatedData:
    """The config's data paths, and the local dataset behind each."""

    paths: dict[str, list[SourcePaths]]
    """By split name. A split without paths is left out."""
    prefixes: dict[str, str]
    """The prefix of each path that names a dataset."""
    tokenized: dict[tuple[str, str], str] = field(default_factory=dict)
    """The prefix for each path of raw text, by split and path, because a folder can hold files for each split."""
    v1_paths: Collection[str] = ()
    """The paths whose `Source.version` is 1."""

    def prefix(self, split: str, path: str) -> str:
        return self.tokenized.get((split, path)) or self.prefixes[path]


def open_run_sources(
    config: DataConfig, position: DataPosition | None, digests: Digests, tokenize: Tokenize | None
) -> dict[str, SplitSources]:
    """Open a run's sources, by split name. Each one that the run has read before keeps its `Source.version`."""

    def open_with(v1_paths: set[str]) -> dict[str, SplitSources]:
        return open_sources(config, locate_datasets(config, tokenize, v1_paths), digests)

    all_paths = {paths.data for _, paths in _all_sources(listed_paths(config))}
    if position is None:
        if config.sample_order_version == 1:
            return open_with(all_paths)
        return open_with(set())
    if not position.sources:  # a GPT-NeoX checkpoint
        return open_with(all_paths)

    # Records are found by content, and for raw text the content depends on the version. So a run that has a record of
    # version 1 first opens everything under that version, and then opens the sources that it did not match again.
    has_v1_records = any(record.version == 1 for record in position.sources)
    splits = open_with(all_paths if has_v1_records else set())
    records = _find_records(splits["train"], position, digests.cache)
    v1_paths = {name for name, record in records.items() if record and record.version == 1}
    if has_v1_records and v1_paths != records.keys():  # a source that is new to the run takes the present rules
        splits = open_with(v1_paths)
        records = _find_records(splits["train"], position, digests.cache)

    # The record says whether a source holds examples, since its dataset may have been moved without its description.
    for name, split in splits.items():
        sources = []
        for source in split.sources:
            record = records.get(source.name)
            if record is not None:
                source = replace(source, examples=record.examples)
            sources.append(source)
        splits[name] = replace(split, sources=sources)
    return splits


def locate_datasets(
    config: DataConfig, tokenize: Tokenize | None = None, v1_paths: Collection[str] = ()
) -> LocatedData:
    """Find the local dataset behind each of the config's paths. Without `tokenize`, every path must name a dataset."""
    listed = listed_paths(config)
    all_paths: list[str] = []
    for _, paths in _all_sources(listed):
        all_paths += filter(None, paths)
    local = local_names(list(dict.fromkeys(all_paths)), config)
    prefixes = {path: dataset_prefix(name) or name for path, name in local.items()}
    if tokenize is None:
        return LocatedData(listed, prefixes, {}, v1_paths)
    texts = raw_texts(config, local, v1_paths)
    text_prefixes = {}
    tokenized = {}
    for key, text in texts.items():
        if text not in text_prefixes:  # several splits can share one text
            text_prefixes[text] = tokenize(text)
        tokenized[key] = text_prefixes[text]
    return LocatedData(listed, prefixes, tokenized, v1_paths)


def open_sources(
    config: DataConfig, located: LocatedData, digests: Digests, scan: bool = True
) -> dict[str, SplitSources]:
    """Open the located datasets as weighted sources, by split. Without `scan`, even small ones are only sampled."""
    prefixes = []
    reward_prefixes = set()
    for split, paths in _all_sources(located.paths):
        _check_preference_paths(located, split, paths)
        prefixes += [located.prefix(split, path) for path in paths if path]
        if paths.reward_data:
            reward_prefixes.add(located.prefix(split, paths.reward_data))

    # Each dataset is opened and scanned once, however many splits read it.
    datasets = {}
    for prefix in dict.fromkeys(prefixes):
        datasets[prefix] = IndexedDataset(prefix, allow_floats=prefix in reward_prefixes)
    descriptions = {}
    for prefix in datasets:
        if prefix not in reward_prefixes:
            descriptions[prefix] = read_description(prefix, digests.cache)
    for description in filter(None, descriptions.values()):
        digests.known |= description.known_digests  # so that a file is not read if it is as preprocessing left it
    scan_all = scan and sum(dataset.token_count for dataset in datasets.values()) <= SCANNED_TOKENS
    scans = scan_datasets([datasets[prefix] for prefix in descriptions], digests, scan_all=scan_all)

    def open_side(split: str, path: str, label_path: str | None) -> Source:
        prefix = located.prefix(split, path)
        documents = range(len(datasets[prefix]))
        shares = config.split_proportions(split)
        if shares:
            documents = split_ranges(len(documents), shares)[split]
        labels = None
        label_scan = None
        if label_path:
            labels = datasets[located.prefix(split, label_path)]
            label_scan = scans[labels.prefix]
        reference = _open_reference(prefix, config)
        return Source(path, datasets[prefix], labels, documents, scans[prefix], label_scan, reference=reference)

    def open_source(split: str, paths: SourcePaths) -> Source:
        source = open_side(split, paths.data, paths.label_data)
        if paths.neg_data:
            source = replace(source, rejected=open_side(split, paths.neg_data, paths.neg_label_data))
        if paths.reward_data:
            source = replace(source, rewards=datasets[located.prefix(split, paths.reward_data)])
        if paths.data in located.v1_paths:
            return replace(source, version=1, as_gpt_neox=True)
        description = descriptions[source.tokens.prefix]
        if description is None or description.content not in ("", source.token_scan.digest):
            # Without a valid description, the dataset may be GPT-NeoX's, unless it was just made from raw text.
            return replace(source, as_gpt_neox=(split, paths.data) not in located.tokenized)
        return replace(source, examples=description.holds_examples, as_gpt_neox=description.gpt_neox_script)

    splits = {}
    for split, split_paths in located.paths.items():
        sources = [open_source(split, paths) for paths in split_paths]
        splits[split] = _weigh_sources(config, split, sources).with_duplicates_merged()
    return splits


def listed_paths(config: DataConfig) -> dict[str, list[SourcePaths]]:
    """Return the paths of each split's sources, from `data_path` or from the lists such as `train_data_paths`."""
    if config.data_path:
        paths = SourcePaths(*(getattr(config, path_key(None, kind)) for kind in SourcePaths._fields))
        return {split: [paths] for split in SPLITS}
    if not config.train_data_paths:
        raise UserError("The config names no training data. Set data_path, or train_data_paths.")
    listed = {}
    for split in SPLITS:
        # Under `blend_split`, a held-out split reads the training lists, if it has a share of them.
        list_name = config.source_split(split)
        shares = config.split_proportions(split)
        if shares and list_name != split and not split_shares(shares)[split]:
            continue
        num_sources = len(getattr(config, f"{list_name}_data_paths") or ())
        if not num_sources:
            continue
        columns = []
        for kind in SourcePaths._fields:
            columns.append(_per_path_values(config, list_name, path_key(list_name, kind)) or [None] * num_sources)
        listed[split] = list(map(SourcePaths, *columns))
    return listed


def raw_texts(
    config: DataConfig, local: dict[str, str], v1_paths: Collection[str] = ()
) -> dict[tuple[str, str], RawText]:
    """Return the config's raw text, by split and path. `local` maps paths in buckets to their local copies."""
    texts = {}
    for split, paths in _all_sources(listed_paths(config)):
        name = local.get(paths.data, paths.data)
        if paths.neg_data or paths.reward_data or dataset_prefix(name):
            continue
        list_name = "train" if config.data_path else config.source_split(split)
        version = 1 if paths.data in v1_paths else FORMAT_VERSION
        texts[split, paths.data] = RawText(name, list_name, version=version)
    if not config.allow_data_overlap:
        held_out = tuple(text for text in texts.values() if text.split != "train")
        for key, text in texts.items():
            if text.split == "train":
                texts[key] = text._replace(held_out=held_out)
    return texts


def dataset_prefix(path: str) -> str | None:
    """Return the prefix of the dataset that `path` refers to, or None if it names raw text.

    A path that matches nothing counts as a prefix, so that opening it gives the error.
    """
    if dataset_exists(path):
        return path
    if path.endswith((".bin", ".idx")):
        return path[: -len(".bin")]
    if path.endswith(DESCRIPTION_SUFFIX):
        return path.removesuffix(DESCRIPTION_SUFFIX)
    if Path(path).is_dir():
        is_raw = not any(Path(path).glob("*.idx"))
    else:
        dataset_suffixes = (".bin", ".idx", DESCRIPTION_SUFFIX)
        is_raw = Path(path).exists() or any(not match.endswith(dataset_suffixes) for match in glob.iglob(path))
    return None if is_raw else path


def split_shares(split: str) -> dict[str, float]:
    """Parse a value of the key `split`, such as "969, 30, 1", into each split's share. The shares add up to 1."""
    try:
        shares = [float(share) for share in re.split("[,/]", split)]
    except ValueError:
        shares = []
    if not 1 <= len(shares) <= 3 or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise UserError(f'split is {split!r}, but must be up to three shares that are not all 0, such as "969, 30, 1".')
    return dict(zip(SPLITS, normalise([*shares, 0, 0][:3]), strict=True))


def split_ranges(num_documents: int, split: str) -> dict[str, range]:
    """Divide a dataset's documents into consecutive ranges for training, validation and test."""
    ends = list(accumulate(round(share * num_documents) for share in split_shares(split).values()))
    # Training absorbs the rounding error, as far as it has documents.
    excess = ends[-1] - num_documents
    ranges = {}
    start = 0
    for name, end in zip(SPLITS, ends, strict=True):
        stop = max(end - excess, 0)
        ranges[name] = range(start, stop)
        start = stop
    return ranges


def local_names(paths: list[str], config: DataConfig) -> dict[str, str]:
    """Map each path to a local one, downloading whatever lies in a bucket into the cache."""
    urls = list(filter(is_url, paths))
    cache = cache_dir(config.data_cache_dir)
    copies = fetch_in_parallel(lambda url: _download(BucketPath(url.rstrip("/")), cache, config), urls)
    local = {path: path for path in paths}
    local.update(zip(urls, copies, strict=True))
    return local


def _download(remote: BucketPath, cache: Path, config: DataConfig) -> str:
    """Download the dataset, file, glob or folder that a URL names, and return its local name."""
    prefix = re.sub(r"\.(bin|idx)$", "", remote.url)
    if _download_dataset(prefix, cache):
        reference = f"{prefix}_{config.precompute_model_name}"
        if config.precompute_model_name and BucketPath(f"{reference}.idx").is_file():
            _download_dataset(reference, cache)
            fetch_file(BucketPath(reference + RECORD_SUFFIX), cache)
        return str(cached_path(BucketPath(prefix), cache))

    file = fetch_file(remote, cache)
    if file.is_file():
        return str(file)

    glob_match = _GLOB_URL.fullmatch(remote.url)
    if glob_match:
        root, pattern = glob_match.groups()
        folder = fetch_folder(BucketPath(root), cache, pattern)
        if folder:
            return f"{glob.escape(str(folder))}/{pattern}"
    else:
        if any(name.endswith(".idx") for name in remote.names()):
            raise UserError(f"{remote} is a folder of datasets. Name each by its prefix, without .bin or .idx.")
        folder = fetch_folder(remote, cache)
        if folder:
            return str(folder)
    remote.require_bucket()
    raise UserError(f"{remote} does not exist: there is no such .bin/.idx pair, file or folder.")


def _download_dataset(prefix: str, cache: Path) -> bool:
    """Download a dataset with its description. Returns whether it exists."""
    # Both files are always fetched, so that no stale copy of either is left in the cache to be taken for the data.
    has_index = fetch_file(BucketPath(f"{prefix}.idx"), cache).is_file()
    has_tokens = fetch_file(BucketPath(f"{prefix}.bin"), cache).is_file()
    if has_index != has_tokens:
        missing = "bin" if has_index else "idx"
        raise UserError(f"{prefix}.{missing} does not exist. A dataset needs both of its files.")
    if has_index:
        for name in description_names(prefix):
            fetch_file(BucketPath(name), cache)
    return has_index


def _all_sources(listed: dict[str, list[SourcePaths]]) -> Iterator[tuple[str, SourcePaths]]:
    for split, split_paths in listed.items():
        for paths in split_paths:
            yield split, paths


def _per_path_values(config: DataConfig, list_name: str, key: str) -> tuple | None:
    """Return the value of a list key that must have one entry for each of `<list_name>_data_paths`."""
    values = getattr(config, key)
    paths = getattr(config, f"{list_name}_data_paths")
    if values and len(values) != len(paths):
        raise UserError(f"{key} has {len(values)} entries and {list_name}_data_paths {len(paths)}. Give one each.")
    return values


def _find_records(split: SplitSources, position: DataPosition, cache: IndexCache) -> dict[str, SourceRecord | None]:
    return {source.name: find_source_record(source, position, cache) for source in split.sources}


def _check_preference_paths(located: LocatedData, split: str, paths: SourcePaths) -> None:
    """Explain a mismatch between the objective and the kind of data, before it shows as a missing file."""
    companion = paths.neg_data or paths.reward_data
    if companion and not dataset_exists(located.prefix(split, companion)):
        raise UserError(f"There is no dataset {companion}.\n{describe_required_data(bool(paths.neg_data))}")
    if not dataset_exists(located.prefix(split, paths.data)) and dataset_exists(paths.data + CHOSEN_SUFFIX):
        pairwise = cite_objectives(lambda spec: spec.is_pairwise)
        raise UserError(f"{paths.data} holds pairs. Give it as `data_path`, with {pairwise}.")


def _open_reference(prefix: str, config: DataConfig) -> IndexedDataset | None:
    """Open the precomputed reference log-probabilities of one side of the pairs, if the config names any."""
    if config.dataset_impl != "pairwise" or not config.precompute_model_name:
        return None
    path = f"{prefix}_{config.precompute_model_name}"
    if not dataset_exists(path):
        raise UserError(
            f"There is no dataset {path}, which `precompute_model_name` names.\n"
            "To write it, give this config to `deepy generate` with --set text_gen_type=precompute."
        )
    return IndexedDataset(path, allow_floats=True)


def _weigh_sources(config: DataConfig, split: str, sources: list[Source]) -> SplitSources:
    if config.data_path:
        return SplitSources(sources, [1.0], weights_given=False)
    list_name = config.source_split(split)
    for source in sources:
        if not source.tokens.token_count:
            raise UserError(f"{source.name} holds no tokens. Take it out of {list_name}_data_paths.")
        if not source.token_count:
            raise UserError(
                f"`blend_split` gives {split} none of the {len(source.tokens):,} documents of {source.name}. "
                "Give it a larger share, or for raw text set text_split."
            )
    if config.weight_by_num_documents:
        counts = [len(source.tokens) for source in sources]
        return SplitSources(sources, _weights_by_documents(counts, config.weighted_sampler_alpha), weights_given=True)
    weights = _per_path_values(config, list_name, f"{list_name}_data_weights")
    if weights and not any(weights):
        raise UserError(f"{list_name}_data_weights are all 0. Give at least one dataset a weight.")
    return SplitSources(sources, normalise(weights or [1.0] * len(sources)), weights_given=bool(weights))


def _weights_by_documents(document_counts: Sequence[int], alpha: float) -> list[float]:
    """GPT-NeoX's `weight_by_num_documents`: a source with share p of the documents weighs p**alpha * (1 - p)."""
    if len(document_counts) == 1:
        return [1.0]
    shares = np.array(document_counts) / sum(document_counts)
    boosted = shares**alpha
    return normalise((boosted / boosted.sum() * (1 - shares)).tolist())
