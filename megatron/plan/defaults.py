"""Resolve the keys whose default depends on the data, the objective or the loaded model.

- Fine-tuning examples are packed whole, masked from each other, and paired with their labels.
- A loaded model is fine-tuned at a low learning rate, and keeps its MoE auxiliary losses.
- `min_lr` follows a peak rate that is overridden to below it.

All of these go through `_choose_defaults`, and checkpoints store the result.
"""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from megatron.config.architecture import expert_layers
from megatron.config.build import build_config
from megatron.config.errors import Report
from megatron.config.loading import Settings
from megatron.config.objective_checks import uses_precomputed_reference, without_noise
from megatron.config.schema.base import Section
from megatron.config.schema.compute import CAUSAL_ONLY_BACKENDS
from megatron.config.schema.data import SPLITS, DataConfig, path_key
from megatron.config.schema.objectives import REJECTED_SUFFIX, REWARDS_SUFFIX
from megatron.config.schema.run import RunConfig
from megatron.data.description import companion_prefix, labels_prefix, read_description
from megatron.data.index_cache import IndexCache
from megatron.data.opening import dataset_prefix
from megatron.data.position import DataPosition
from megatron.messages import UserError
from megatron.paths import cache_dir
from megatron.plan.schedule import stored_peak_lr, stored_schedule, with_peak_lr
from megatron.storage.bucket import storage_path

if TYPE_CHECKING:
    from megatron.checkpoint.stored import StoredModel

Values = dict[str, Any]
_SectionT = TypeVar("_SectionT", bound=Section)

_SPLITS_AND_SINGLE = (None, *SPLITS)  # None stands for `data_path`
_TRAINING_SPLITS = (None, "train")

# Factors on the objective's `finetune_lr`. docs/training.md lists them.
_LORA_LR_FACTOR = 10
# Lion moves every weight by the whole rate, and SGD by the rate times a clipped gradient. Muon is scaled to match Adam.
_OPTIMIZER_LR_FACTORS = {"lion": 0.2, "sgd": 50}
# The presets decay to about this fraction of their peak.
_MIN_LR_FRACTION = 0.1

_UPCYCLED_AUX_LOSS_COEFF = 0.01
_LOAD_BALANCING_KEYS = ("moe_loss_coeff", "moe_z_loss_coeff", "moe_bias_update_rate")
_REQUIRED_BY_NEOX = ("num_layers", "hidden_size", "num_attention_heads")


def build_training_config(
    settings: Settings,
    inherited: Mapping[str, Any] | None,
    stored: "StoredModel | None",
    continued: "StoredModel | None",
    need_data: bool,
    notices: list[str],
) -> RunConfig:
    """Build the config of a training run, with this module's defaults.

    `stored` is the model that the run loads, and `inherited` holds its architecture keys. `continued` is the same
    model if training continues from its step, and otherwise None. Unless `need_data`, data that cannot be read counts
    as plain text. Choosing the tokenizer then reports why.
    """
    config, config_notices = build_config(settings, inherited)
    defaults = _data_defaults(config, settings.values, continued, need_data)
    defaults |= _min_lr_default(config, settings, continued)
    if defaults:
        # Finding these took a parsed config. Build it again, so that they are validated like the user's own keys.
        config, config_notices = build_config(replace(settings, values=settings.values | defaults), inherited)
    notices += config_notices
    if stored is not None:
        config = _with_loaded_model_defaults(config, settings.values, stored, continued)
    return without_noise(config, notices)


def _choose_defaults(
    written: Mapping[str, Any],
    continued: "StoredModel | None",
    for_new_run: Callable[[], Values],
    for_continued_run: Callable[["StoredModel"], Values],
) -> Values:
    """Return values for the keys that the user has not `written`: the checkpoint's, or else a new run's defaults.

    A run thus keeps what it began with, even if its data has moved or a later release has other defaults.
    """
    if continued is None:
        defaults = for_new_run()
    else:
        defaults = for_continued_run(continued)
    return {key: value for key, value in defaults.items() if written.get(key) is None}


# Fine-tuning examples


def _data_defaults(
    config: RunConfig, written: Mapping[str, Any], continued: "StoredModel | None", need_data: bool
) -> Values:
    """Return the data keys to add to the user's, given which datasets hold examples rather than plain text."""
    if continued is not None and not (continued.progress and continued.progress.data_position):
        return {}  # a GPT-NeoX checkpoint continues with the data order of its config
    data = config.data.model_dump()
    try:
        examples = _find_example_datasets(config.data)
    except UserError:
        if need_data:
            raise
        examples = set()
    new_examples = examples
    if continued is not None:
        new_examples = examples - _already_in_run(examples, data, continued)
    if written.get("train_impl") is None:
        _refuse_preference_data(data, new_examples)

    defaults = _choose_defaults(
        written,
        continued,
        for_new_run=partial(_new_packing_keys, config, written, examples),
        for_continued_run=partial(_stored_packing_keys, config, examples, new_examples),
    )
    changed = {key: value for key, value in defaults.items() if value != data[key]}
    stored_settings = continued.settings if continued is not None else {}
    return changed | _label_keys(data, stored_settings, new_examples)


def _new_packing_keys(config: RunConfig, written: Mapping[str, Any], examples: set[str]) -> Values:
    if config.optimizer.objective.reads_whole_examples:  # each row is one example, so nothing is packed
        return {}
    keys: Values = {"pack_impl": "auto" if examples else "packed"}
    if examples & _data_paths(config.data.model_dump(), _TRAINING_SPLITS):
        if written.get("document_masking") is None:  # only then may the choice of masks be refused
            if written.get("pack_impl"):
                pack_impl = config.data.pack_impl
            else:
                pack_impl = keys["pack_impl"]
            keys["document_masking"] = config.data.document_masking or _should_mask_examples(config, pack_impl)
        keys["document_boundaries"] = "index"  # a chat can hold many end tokens, or none
    return keys


def _stored_packing_keys(
    config: RunConfig, examples: set[str], new_examples: set[str], continued: "StoredModel"
) -> Values:
    stored = continued.settings
    # A run that began before this key existed could mix templates without it.
    began_mixed = len(examples) > 1 and not new_examples
    keys: Values = {"allow_mixed_templates": stored.get("allow_mixed_templates", began_mixed)}
    if config.optimizer.objective.reads_whole_examples:
        return keys
    keys["pack_impl"] = stored.get("pack_impl", "packed")
    if new_examples and keys["pack_impl"] == "packed":
        keys["pack_impl"] = "auto"
    keys["document_masking"] = config.data.document_masking or stored.get("document_masking", False)
    keys["document_boundaries"] = stored.get("document_boundaries", "index")
    return keys


def _should_mask_examples(config: RunConfig, pack_impl: str) -> bool:
    """Return whether to turn `document_masking` on. Without it, `auto` gives each example a row of its own."""
    backend = config.compute.attention_backend
    if pack_impl == "pack_until_overflow":
        if backend in CAUSAL_ONLY_BACKENDS:
            raise UserError(
                f"`attention_backend: {backend}` cannot keep the examples of `pack_impl: {pack_impl}` from seeing each "
                "other.\nRemove either key. To let them, set `document_masking: false`."
            )
        return True
    custom_mixers = set(config.model.custom_code) & set(config.model.attention_config)  # these may ignore the mask
    return pack_impl == "auto" and backend not in CAUSAL_ONLY_BACKENDS and not custom_mixers


def _label_keys(data: Mapping[str, Any], stored_settings: Mapping[str, Any], new_examples: set[str]) -> Values:
    """Return each `*label_data_path*` key in which a dataset's labels were left out, with those filled in."""
    stored_labels: dict[str, str] = {}
    for split in _SPLITS_AND_SINGLE:
        for path, labels in _with_labels(stored_settings, split, strict=False):
            if labels:
                stored_labels[path] = labels
    labelled_names = set(map(os.path.basename, stored_labels))  # these survive a move of the files

    def find_labels(path: str) -> str | None:
        if path in stored_labels:
            return stored_labels[path]
        prefix = labels_prefix(dataset_prefix(path) or path)
        needs_labels = path in new_examples or os.path.basename(path) in labelled_names
        if needs_labels and storage_path(f"{prefix}.idx").is_file():
            return prefix
        return None

    keys: Values = {}
    for split in _SPLITS_AND_SINGLE:
        pairs = _with_labels(data, split)
        completed = [labels or find_labels(path) for path, labels in pairs]
        if completed != [labels for _, labels in pairs]:
            keys[path_key(split, "label_data")] = completed if split else completed[0]
    return keys


def _refuse_preference_data(data: Mapping[str, Any], new_examples: set[str]) -> None:
    """Refuse preference data under the default objective, which would learn its bad responses too."""
    override_hint = "To learn every response all the same, set `train_impl: normal`."
    for split in _TRAINING_SPLITS:
        for path, labels in _with_labels(data, split):
            if labels or path not in new_examples:
                continue
            prefix = dataset_prefix(path) or path
            if prefix.endswith(REJECTED_SUFFIX):
                raise UserError(
                    f"{path} holds the rejected responses of pairs, and the run would learn to give them.\n"
                    f"Name the chosen side, with `train_impl: dpo` to train on the pairs. {override_hint}"
                )
            if storage_path(f"{companion_prefix(prefix, REWARDS_SUFFIX)}.idx").is_file():
                raise UserError(
                    f"{path} has rewards beside it, and the run would learn its bad responses like its good ones.\n"
                    f"To train on the rewards, set `train_impl: kto`. {override_hint}"
                )


def _find_example_datasets(data: DataConfig) -> set[str]:
    cache = IndexCache(cache_dir(data.data_cache_dir))
    examples = set()
    for path in _data_paths(data.model_dump()):
        description = read_description(dataset_prefix(path) or path, cache)
        if description and description.holds_examples:
            examples.add(path)
    return examples


def _already_in_run(examples: set[str], data: Mapping[str, Any], continued: "StoredModel") -> set[str]:
    """Return the `examples` that the run has been reading, and goes on reading by its stored keys."""
    assert continued.progress and continued.progress.data_position
    stored_paths = _data_paths(continued.settings)
    sources = DataPosition.from_json(continued.progress.data_position).sources
    if all(source.version > 1 for source in sources):
        return examples & stored_paths  # examples that have moved get the same keys from today's defaults
    # Version 1 had other defaults, so moved examples must be recognised. Their file names stay the same.
    moved_names = set(map(os.path.basename, stored_paths - _data_paths(data)))
    return {path for path in examples if path in stored_paths or os.path.basename(path) in moved_names}


def _data_paths(values: Mapping[str, Any], splits: Iterable[str | None] = _SPLITS_AND_SINGLE) -> set[str]:
    return {path for split in splits for path in _paths_of(values, split, "data")}


def _with_labels(values: Mapping[str, Any], split: str | None, strict: bool = True) -> list[tuple[str, str | None]]:
    """Return each of a split's datasets, with the labels that `values` names for it."""
    paths = _paths_of(values, split, "data")
    labels = _paths_of(values, split, "label_data") or [None] * len(paths)
    return list(zip(paths, labels, strict=strict))


def _paths_of(values: Mapping[str, Any], split: str | None, kind: str) -> list[Any]:
    value = values.get(path_key(split, kind))
    if isinstance(value, str):
        return [value]
    return list(value or ())


# The learning rate, dropout and MoE losses


def _min_lr_default(config: RunConfig, settings: Settings, continued: "StoredModel | None") -> Values:
    """Return a lower `min_lr`, if `--set` or an extending file has put the peak rate below it."""
    params = config.optimizer.optimizer.params
    min_lr = config.schedule.min_lr
    lr_key = "optimizer.params.lr"
    if "lr" in settings.values:
        lr_key = "lr"
    lr_is_overridden = Report(settings.origins, settings.extended).outranks(lr_key, "min_lr")
    if min_lr <= params.lr or "lr" not in params.model_fields_set or not lr_is_overridden:
        return {}
    has_stored_peak = continued is not None and stored_peak_lr(continued, math.nan) == params.lr
    if not (has_stored_peak or config.schedule.cooldown_iters):
        continued = None  # a checkpoint's `min_lr` would belong to another peak too
    return _choose_defaults(
        {},  # the `min_lr` in the files was written for another peak
        continued,
        for_new_run=lambda: {"min_lr": _round_lr(params.lr * _MIN_LR_FRACTION)},
        for_continued_run=lambda checkpoint: {"min_lr": min(min_lr, stored_schedule(checkpoint).min_lr)},
    )


def _with_loaded_model_defaults(
    config: RunConfig, written: Mapping[str, Any], stored: "StoredModel", continued: "StoredModel | None"
) -> RunConfig:
    # The rate can be written under two keys, so ask the parsed config whether it was.
    params = config.optimizer.optimizer.params
    written_lr = params.lr if "lr" in params.model_fields_set else None
    defaults = _choose_defaults(
        {**written, "lr": written_lr},
        continued,
        for_new_run=partial(_finetuning_keys, config, written, stored),
        for_continued_run=partial(_stored_training_keys, config),
    )
    if "lr" in defaults:
        config = with_peak_lr(config, defaults.pop("lr"))
    sections = {name: _with_values(getattr(config, name), defaults) for name in ("model", "optimizer", "data")}
    return config.model_copy(update=sections)


def _finetuning_keys(config: RunConfig, written: Mapping[str, Any], stored: "StoredModel") -> Values:
    objective = config.optimizer.objective
    if _is_neox_run(config, written, stored):
        # GPT-NeoX's own defaults apply. It keeps dropout even under an objective for which Deepy turns it off.
        return {"lr": config.optimizer.optimizer.params.lr, "disable_dropout": "disable_dropout" not in objective.keys}
    lr = objective.finetune_lr * _OPTIMIZER_LR_FACTORS.get(config.optimizer.optimizer.type, 1)
    if config.model.lora_rank:
        lr *= _LORA_LR_FACTOR
    return {"lr": max(_round_lr(lr), config.schedule.min_lr), **_load_balancing_keys(config, stored)}


def _is_neox_run(config: RunConfig, written: Mapping[str, Any], stored: "StoredModel") -> bool:
    """Return whether GPT-NeoX itself could run this config on this checkpoint."""
    from megatron.checkpoint.neox.reader import NeoXCheckpoint

    return (
        isinstance(stored, NeoXCheckpoint)
        and all(key in written for key in _REQUIRED_BY_NEOX)
        and config.optimizer.objective.runs_in_neox
        and not config.model.lora_rank
        and expert_layers(config.model) == expert_layers(stored.config)
    )


def _load_balancing_keys(config: RunConfig, stored: "StoredModel") -> Values:
    """Return the auxiliary losses for an MoE that starts from `stored`."""
    model = config.model
    objective = config.optimizer.objective
    if not expert_layers(model):
        return {}
    keys: Values = {}
    if not expert_layers(stored.config):  # upcycling
        if model.moe_router_type == "topk" and not model.moe_choice_bias:
            keys["moe_loss_coeff"] = _UPCYCLED_AUX_LOSS_COEFF
        return keys
    # A loaded MoE keeps its auxiliary losses, as in TRL, where only the reward trainer has none.
    if not objective.has_score_head:
        keys["moe_loss_coeff"] = stored.config.moe_loss_coeff
        keys["moe_z_loss_coeff"] = stored.config.moe_z_loss_coeff
    if not objective.loss_per_token and model.moe_choice_bias:
        # The router's bias moves at its own rate, and would change the rewards far faster than the weights do.
        keys["moe_bias_update_rate"] = 0.0
    return keys


def _stored_training_keys(config: RunConfig, continued: "StoredModel") -> Values:
    assert continued.progress is not None
    stored = continued.settings
    keys = {key: stored[key] for key in _LOAD_BALANCING_KEYS if key in stored}
    keys["lr"] = stored_peak_lr(continued, config.optimizer.optimizer.params.lr)
    objective = config.optimizer.objective
    if stored.get("train_impl") != objective.name:
        return keys
    if "disable_dropout" in objective.keys:
        # A checkpoint from before this key existed was trained with dropout.
        keys["disable_dropout"] = stored.get("disable_dropout", False)
    if uses_precomputed_reference(config):
        keys["precompute_model_id"] = stored.get("precompute_model_id")
    stored_batch = continued.progress.global_batch
    if "kto_own_baseline" in objective.keys and config.training.train_batch_size in (None, stored_batch):
        # Before this key existed, a batch of 1 always used its own baseline.
        keys["kto_own_baseline"] = stored.get("kto_own_baseline", stored_batch == 1)
    return keys


def _round_lr(lr: float) -> float:
    """Round to three digits, so that a user who later writes the same number makes no change."""
    return float(f"{lr:.3g}")


def _with_values(section: _SectionT, values: Mapping[str, Any]) -> _SectionT:
    """Return the section with those of `values` that it has fields for."""
    fields = type(section).model_fields
    return section.model_copy(update={key: value for key, value in values.items() if key in fields})
