"""Applies an objective's spec to the whole config: fills in its dataset paths, and refuses what it cannot work with."""

from collections.abc import Mapping, Sequence
from typing import Any

from megatron.config.errors import Report, show
from megatron.config.schema.base import is_import_string
from megatron.config.schema.data import LABELS_SUFFIX, SPLITS, TOKENS_SUFFIX, DataConfig, path_key
from megatron.config.schema.objectives import (
    CHOSEN_SUFFIX,
    OBJECTIVES,
    REJECTED_SUFFIX,
    REWARDS_SUFFIX,
    ObjectiveSpec,
    cite_objectives,
)
from megatron.config.schema.run import RunConfig

# How a companion dataset's default path is derived: from which other dataset, by replacing which suffix with which.
# `neg_data` comes before `neg_label_data`, which is derived from it.
_COMPANIONS = {
    "label_data": ("data", TOKENS_SUFFIX, LABELS_SUFFIX),
    "neg_data": ("data", CHOSEN_SUFFIX, REJECTED_SUFFIX),
    "neg_label_data": ("neg_data", TOKENS_SUFFIX, LABELS_SUFFIX),
    "reward_data": ("data", TOKENS_SUFFIX, REWARDS_SUFFIX),
}
# The model keys that add noise to a training pass, each with the value that turns it off.
_NOISE_OFF = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "lora_dropout": 0.0, "moe_jitter_eps": None}


def resolve_objective_data(
    data: DataConfig, objective: ObjectiveSpec, given: Mapping[str, Any], report: Report
) -> DataConfig:
    """Return `data` with a path for every dataset that the objective reads.

    The user need only give one path to the output of `deepy preprocess`. `given` holds the keys that the user wrote.
    """
    values = data.model_dump()
    is_output_prefix = data.data_path and not data.data_path.endswith(TOKENS_SUFFIX)
    if objective.is_pairwise and is_output_prefix and not data.neg_data_path:
        values["data_path"] += CHOSEN_SUFFIX

    for split in (None, *SPLITS):
        for kind in _COMPANIONS:
            key = path_key(split, kind)
            if kind in objective.datasets:
                _fill_in_paths(values, split, kind, objective, report)
            elif values[key] and kind != "label_data":  # any objective may have labels
                report.refuse(key, f"`{key}` is only for {_cite_readers_of(kind)}. Set that too.")
    if data.dataset_impl == "pairwise" and not objective.is_pairwise:
        report.refuse("dataset_impl", f"`dataset_impl: pairwise` needs {_cite_readers_of('neg_data')}.")
    if not objective.reads_whole_examples:
        return data

    if given.get("pack_impl") not in (None, "unpacked"):
        report.ignore("pack_impl", f"under `train_impl: {objective.name}`, each example is scored alone")
    values["dataset_impl"] = "pairwise" if objective.is_pairwise else "gpt2"
    values["pack_impl"] = "unpacked"
    values["document_masking"] = False
    return DataConfig.model_validate(values)


def check_objective(config: RunConfig, report: Report) -> None:
    """Refuse an unknown `train_impl`, and the keys that conflict with the objective."""
    optimizer = config.optimizer
    objective = optimizer.objective
    if objective.is_custom and not is_import_string(objective.name):
        choices = f"{', '.join(OBJECTIVES)}, or your own class as package.module:Class"
        report.refuse("train_impl", f"`train_impl` must be {choices}, not {show(objective.name)}.")
    elif optimizer.z_loss and not objective.supports_z_loss:
        report.refuse("z_loss", f"`z_loss` is no part of {objective.name}. Remove the key.")

    if objective.refused_keys:
        settings = config.to_flat()
        for key, message in objective.refused_keys.items():
            if settings[key]:
                report.refuse(key, message)

    if uses_precomputed_reference(config) and not objective.uses_reference(dict(optimizer)):
        report.refuse("dpo_reference_free", "`dpo_reference_free` and `precompute_model_name` exclude each other.")
    if config.data.precompute_model_name and config.model.longrope_threshold:
        reason = "under `longrope`, a log-probability depends on the length of the batch that it is computed in."
        report.refuse("precompute_model_name", f"{reason} Remove `precompute_model_name`.")

    if config.training.eval_position_buckets and not objective.loss_per_token:
        reason = f"under `train_impl: {objective.name}`, a loss belongs to a whole example"
        report.ignore("eval_position_buckets", reason)
    if config.data.eod_mask_loss and objective.reads_whole_examples:
        message = f"`eod_mask_loss` would hide parts of the responses from {objective.name}. Remove it."
        report.refuse("eod_mask_loss", message)


def without_noise(config: RunConfig, notices: list[str]) -> RunConfig:
    """Turn off dropout, router jitter and FP8 if `disable_dropout` applies, and add a notice that names them.

    A reward is a small difference between two forward passes, and noise in either would swamp it.
    """
    if not config.optimizer.is_noiseless:
        return config
    turned_off = {key: off for key, off in _NOISE_OFF.items() if getattr(config.model, key)}
    ignored = list(turned_off)
    if config.compute.fp8:
        ignored.append("fp8")
    if ignored:
        reason = f"`train_impl: {config.optimizer.train_impl}` trains without noise, unless `disable_dropout` is false"
        notices.append(f"ignored ({reason}): {', '.join(ignored)}")
    model = config.model.model_copy(update=turned_off)
    compute = config.compute.model_copy(update={"fp8": False})
    return config.model_copy(update={"model": model, "compute": compute})


def holds_reference(config: RunConfig) -> bool:
    """Return whether the run keeps a reference model in memory, beside the model that it trains."""
    optimizer = config.optimizer
    return optimizer.objective.uses_reference(dict(optimizer)) and not uses_precomputed_reference(config)


def uses_precomputed_reference(config: RunConfig) -> bool:
    """Return whether the reference model's log-probabilities are read from files."""
    return bool(config.data.precompute_model_name) and "precompute_model_name" in config.optimizer.objective.keys


def describe_required_data(is_pairwise: bool) -> str:
    """Return a sentence that tells the user how to write pairs, or else examples with rewards."""
    if is_pairwise:
        return "DPO and reward models train on the pairs that `deepy preprocess --chosen-field ...` writes."
    return "KTO trains on the `_text_document` that `deepy preprocess --reward-field ...` writes."


def _fill_in_paths(
    values: dict[str, Any], split: str | None, kind: str, objective: ObjectiveSpec, report: Report
) -> None:
    """Derive one split's paths of a companion dataset in `values`, or check those that the user gave."""
    base_kind, base_suffix, suffix = _COMPANIONS[kind]
    key = path_key(split, kind)
    base_key = path_key(split, base_kind)
    paths = _as_list(values[key])
    base_paths = _as_list(values[base_key])
    if paths:
        if len(paths) != len(base_paths):
            counts = f"has {len(paths)} entries for {len(base_paths)} of {report.cite(base_key)}"
            report.refuse(key, f"`{key}` {counts}. Give one each.")
    elif not all(path.endswith(base_suffix) for path in base_paths):
        advice = describe_required_data(objective.is_pairwise)
        report.refuse(base_key, f"{advice} For files under other names, set `{key}`.")
    elif base_paths:
        derived = [path.removesuffix(base_suffix) + suffix for path in base_paths]
        values[key] = derived if split else derived[0]


def _as_list(paths: str | Sequence[str] | None) -> list[str]:
    if not paths:
        return []
    if isinstance(paths, str):
        return [paths]
    return list(paths)


def _cite_readers_of(kind: str) -> str:
    return cite_objectives(lambda spec: kind in spec.datasets)
