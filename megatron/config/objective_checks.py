"""Completes the data keys of a preference run, and refuses what such a run cannot work with."""

from collections.abc import Mapping
from typing import Any

from megatron.config.errors import Report
from megatron.config.schema.data import LABELS_SUFFIX, SPLITS, TOKENS_SUFFIX, DataConfig, path_key
from megatron.config.schema.objectives import PAIRWISE, PREFERENCES
from megatron.config.schema.run import RunConfig

CHOSEN_END, REJECTED_END, REWARDS_END = "_chosen_document", "_rejected_document", "_reward_document"
# Each further dataset: the one that it is named after, that one's ending, and its own.
_COMPANIONS = {
    "label_data": ("data", TOKENS_SUFFIX, LABELS_SUFFIX),
    "neg_data": ("data", CHOSEN_END, REJECTED_END),
    "neg_label_data": ("neg_data", TOKENS_SUFFIX, LABELS_SUFFIX),
    "reward_data": ("data", TOKENS_SUFFIX, REWARDS_END),
}
_USED_BY = {"label_data": PREFERENCES, "neg_data": PAIRWISE, "neg_label_data": PAIRWISE, "reward_data": ("kto",)}
_NO_NOISE = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "lora_dropout": 0.0, "moe_jitter_eps": None}


def preference_data_meant(data: DataConfig, objective: str, given: Mapping[str, Any], report: Report) -> DataConfig:
    """With every dataset named, so that one path to what `deepy preprocess` wrote is enough."""
    values = data.model_dump()
    if objective in PAIRWISE and data.data_path and not (data.neg_data_path or data.data_path.endswith(TOKENS_SUFFIX)):
        values["data_path"] += CHOSEN_END
    for split in (None, *SPLITS):
        for kind, objectives in _USED_BY.items():
            key = path_key(split, kind)
            if objective in objectives:
                _complete(values, split, kind, objective, report)
            elif values[key] and kind != "label_data":
                report.refuse(key, f"`{key}` is only for `train_impl: {'` or `'.join(objectives)}`. Set that too.")
    if data.dataset_impl == "pairwise" and objective not in PAIRWISE:
        report.refuse("dataset_impl", "`dataset_impl: pairwise` needs `train_impl: dpo` or `rm`.")
    if objective not in PREFERENCES:
        return data
    if given.get("pack_impl") not in (None, "unpacked"):
        report.ignore("pack_impl", f"under `train_impl: {objective}`, each example is scored alone")
    pairing = "pairwise" if objective in PAIRWISE else "gpt2"
    return DataConfig.model_validate(
        values | {"dataset_impl": pairing, "pack_impl": "unpacked", "document_masking": False}
    )


def _complete(values: dict[str, Any], split: str | None, kind: str, objective: str, report: Report) -> None:
    model, ending, own_ending = _COMPANIONS[kind]
    key, model_key = path_key(split, kind), path_key(split, model)
    own, paths = (([found] if split is None else found) if found else [] for found in (values[key], values[model_key]))
    if own and len(own) != len(paths):
        report.refuse(
            key, f"`{key}` has {len(own)} entries for {len(paths)} of {report.cite(model_key)}. Give one each."
        )
    elif paths and not own:
        if all(path.endswith(ending) for path in paths):
            named = [path.removesuffix(ending) + own_ending for path in paths]
            values[key] = named if split else named[0]
        else:
            report.refuse(model_key, f"{wanted_data(objective in PAIRWISE)} For files under other names, set `{key}`.")


def wanted_data(pairs: bool) -> str:
    if pairs:
        return "DPO and reward models train on the pairs that `deepy preprocess --chosen-field ...` writes."
    return "KTO trains on the `_text_document` that `deepy preprocess --reward-field ...` writes."


def check_preferences(config: RunConfig, report: Report) -> None:
    optimizer, objective = config.optimizer, config.optimizer.train_impl
    if objective in ("dpo", "kto") and optimizer.z_loss:
        report.refuse("z_loss", f"`z_loss` is no part of {objective}. Remove the key.")
    if config.data.precompute_model_name and objective == "kto":
        report.refuse(
            "precompute_model_name",
            "KTO also asks the reference about responses to other prompts, which cannot be precomputed. Remove "
            "`precompute_model_name`. With `lora_rank`, the reference takes next to no memory.",
        )
    if config.data.precompute_model_name and objective == "dpo" and optimizer.dpo_reference_free:
        report.refuse("dpo_reference_free", "`dpo_reference_free` and `precompute_model_name` exclude each other.")
    if config.data.precompute_model_name and config.model.longrope_threshold:
        text = "under `longrope`, a log-probability depends on the length of the batch that it is computed in."
        report.refuse("precompute_model_name", f"{text} Remove `precompute_model_name`.")
    if objective not in PREFERENCES:
        return
    if objective == "rm" and config.logging.log_sample_prompts:
        report.refuse("log_sample_prompts", "a reward model writes no text. Remove `log_sample_prompts`.")
    if config.training.eval_position_buckets:
        report.ignore("eval_position_buckets", f"under `train_impl: {objective}`, a loss belongs to a whole example")
    if config.data.eod_mask_loss:
        report.refuse(
            "eod_mask_loss", f"`eod_mask_loss` would hide parts of the responses from {objective}. Remove it."
        )


def without_noise(config: RunConfig, notices: list[str]) -> RunConfig:
    """A reward is a small difference between two passes, which noise in either would drown."""
    if not config.optimizer.is_noiseless:
        return config
    turned_off = {key: off for key, off in _NO_NOISE.items() if getattr(config.model, key)}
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
    """Whether the run keeps the starting model beside the one that it trains."""
    objective, without = config.optimizer.train_impl, config.optimizer.dpo_reference_free
    return objective == "kto" or (objective == "dpo" and not (without or config.data.precompute_model_name))
