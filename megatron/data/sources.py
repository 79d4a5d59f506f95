"""Opens the datasets of each split, and weighs them."""

from dataclasses import replace

from megatron.config.data import DataConfig
from megatron.config.preference_checks import CHOSEN_END, wanted_data
from megatron.data.blend import normalise, weights_by_documents
from megatron.data.index_cache import IndexCache
from megatron.data.indexed import IndexedDataset, dataset_exists
from megatron.data.locating import Located, Paths, one_per_path, split_ranges
from megatron.data.members import Members, Source
from megatron.data.survey import survey
from megatron.messages import UserError

# Up to this many tokens in all of a run's datasets, every one is checked before training.
SCANNED_TOKENS = 1 << 30


def open_sources(config: DataConfig, located: Located, cache: IndexCache, scan: bool = True) -> dict[str, Members]:
    """By split name. Without `scan`, even small datasets are only sampled."""
    for paths in (paths for split in located.paths.values() for paths in split):
        _check_kind(paths, located.prefixes)
    rewards = {paths.reward_data for split in located.paths.values() for paths in split}
    datasets = {path: IndexedDataset(prefix, path in rewards) for path, prefix in located.prefixes.items()}
    scan_all = scan and sum(dataset.token_count for dataset in datasets.values()) <= SCANNED_TOKENS
    surveys = {path: survey(datasets[path], cache, scan_all=scan_all) for path in datasets if path not in rewards}

    def side(name: str, path: str, labels: str | None) -> Source:
        count, shares = len(datasets[path]), config.shares_for(name)
        documents = split_ranges(count, shares)[name] if shares else range(count)
        label_dataset, label_survey = (datasets[labels], surveys[labels]) if labels else (None, None)
        reference = _reference(located.prefixes[path], config) if config.dataset_impl == "pairwise" else None
        return Source(path, datasets[path], label_dataset, documents, surveys[path], label_survey, reference=reference)

    def source(name: str, paths: Paths) -> Source:
        first = side(name, paths.data, paths.label_data)
        if paths.neg_data:
            return replace(first, rejected=side(name, paths.neg_data, paths.neg_label_data))
        return replace(first, rewards=datasets[paths.reward_data]) if paths.reward_data else first

    return {
        name: _weigh(config, name, [source(name, paths) for paths in split]) for name, split in located.paths.items()
    }


def _check_kind(paths: Paths, prefixes: dict[str, str]) -> None:
    if (other := paths.neg_data or paths.reward_data) and not dataset_exists(prefixes[other]):
        raise UserError(f"There is no dataset {other}.\n{wanted_data(bool(paths.neg_data))}")
    if not dataset_exists(prefixes[paths.data]) and dataset_exists(paths.data + CHOSEN_END):
        raise UserError(f"{paths.data} holds pairs. Give it as `data_path`, with `train_impl: dpo` or `rm`.")


def _reference(prefix: str, config: DataConfig) -> IndexedDataset | None:
    if not config.precompute_model_name:
        return None
    if not dataset_exists(path := f"{prefix}_{config.precompute_model_name}"):
        raise UserError(
            f"There is no dataset {path}, which `precompute_model_name` names.\n"
            "To write it, give this config to `deepy generate` with --set text_gen_type=precompute."
        )
    return IndexedDataset(path, allow_floats=True)


def _weigh(config: DataConfig, name: str, sources: list[Source]) -> Members:
    if config.data_path:
        return Members(sources, [1.0], False)
    split, name = name, config.list_for(name)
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
        return Members(sources, weights_by_documents(counts, config.weighted_sampler_alpha), True)
    weights = one_per_path(config, name, f"{name}_data_weights")
    if weights and not any(weights):
        raise UserError(f"{name}_data_weights are all 0. Give at least one dataset a weight.")
    return Members(sources, normalise(weights or [1.0] * len(sources)), bool(weights))
