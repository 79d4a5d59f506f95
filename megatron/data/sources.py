"""Opens the datasets of each split, and weighs them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from megatron.config.objective_checks import describe_required_data
from megatron.config.schema.data import DataConfig
from megatron.config.schema.objectives import CHOSEN_END, cite_objectives
from megatron.data.blend import normalise, weights_by_documents
from megatron.data.description import read_description
from megatron.data.digests import Digests
from megatron.data.indexed import IndexedDataset, dataset_exists
from megatron.data.locating import Located, Paths, one_per_path, split_ranges
from megatron.data.members import Members, Source
from megatron.data.survey import survey_all
from megatron.messages import UserError

# Up to this many tokens in all of a run's datasets, every one is checked before training.
SCANNED_TOKENS = 1 << 30


def open_sources(config: DataConfig, located: Located, digests: Digests, scan: bool = True) -> dict[str, Members]:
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
    surveys = survey_all([datasets[prefix] for prefix in descriptions], digests, scan_all=scan_all)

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

    def source(name: str, paths: Paths) -> Source:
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


def _check_kind(paths: Paths, prefix_of: Callable[[str], str]) -> None:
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


def _weigh(config: DataConfig, name: str, sources: list[Source]) -> Members:
    if config.data_path:
        return Members(sources, [1.0], False)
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
        return Members(sources, weights_by_documents(counts, config.weighted_sampler_alpha), True)
    weights = one_per_path(config, name, f"{name}_data_weights")
    if weights and not any(weights):
        raise UserError(f"{name}_data_weights are all 0. Give at least one dataset a weight.")
    return Members(sources, normalise(weights or [1.0] * len(sources)), bool(weights))
