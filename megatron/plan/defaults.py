"""Settles the keys whose default depends on the data: fine-tuning examples train whole, masked and with their labels.

Each takes the user's value, else the checkpoint's if the run goes on, else the default. Checkpoints hold the result.

Settles the keys whose default depends on the objective and on the model that a run starts from.

Each takes the user's value, else the checkpoint's if the run goes on, else the default. Checkpoints hold the result.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from megatron.config.architecture import expert_layers
from megatron.config.objective_checks import uses_precomputed_reference, without_noise
from megatron.config.schema.base import Section
from megatron.config.schema.compute import CAUSAL_ONLY_BACKENDS
from megatron.config.schema.data import SPLITS, TOKENS_SUFFIX, path_key
from megatron.config.schema.objectives import REJECTED_END, REWARDS_END
from megatron.config.schema.run import RunConfig
from megatron.data.description import labels_prefix, read_description
from megatron.data.index_cache import IndexCache
from megatron.data.opening import dataset_prefix
from megatron.data.position import DataPosition
from megatron.messages import UserError
from megatron.paths import cache_dir
from megatron.plan.continuation import stored_peak, with_peak
from megatron.storage.bucket import storage_path

if TYPE_CHECKING:
    from megatron.checkpoint.stored import StoredModel


_LISTS = (None, *SPLITS)  # None is `data_path`


def example_defaults(
    config: RunConfig, written: Mapping[str, Any], before: "StoredModel | None", need_data: bool
) -> dict[str, Any]:
    """The keys to add to those that the user has `written`. `before` is the checkpoint that the run goes on from.

    Unless `need_data`, data that cannot be read is taken for plain text. Choosing the tokenizer then says why.
    """
    if before is not None and not (before.progress and before.progress.data_position):
        return {}  # GPT-NeoX's checkpoint goes on with its config's order
    now = config.data.model_dump()
    earlier = before.settings if before is not None else {}
    try:
        examples = _examples(config)
    except UserError:
        if need_data:
            raise
        examples = set()
    new_examples = examples if before is None else examples - _read_before(examples, now, before)
    if written.get("train_impl") is None:
        _refuse_bad_responses(now, new_examples)

    keys: dict[str, Any] = {}
    if before is not None:
        # A run that began before the key existed was not asked for it.
        keys["allow_mixed_templates"] = earlier.get("allow_mixed_templates", len(examples) > 1 and not new_examples)
    if not config.optimizer.objective.reads_whole_examples:  # those have one example a row, and name their labels
        keys["pack_impl"] = written.get("pack_impl") or earlier.get("pack_impl", "packed")
        if new_examples and keys["pack_impl"] == "packed" and written.get("pack_impl") is None:
            keys["pack_impl"] = "auto"
        trains_on_examples = any(path in examples for split in (None, "train") for path in _listed(now, split, "data"))
        if before is not None:
            keys["document_masking"] = config.data.document_masking or earlier.get("document_masking", False)
        elif trains_on_examples and written.get("document_masking") is None:
            keys["document_masking"] = config.data.document_masking or _masks_examples(config, keys["pack_impl"])
        if before is not None:
            keys["document_boundaries"] = earlier.get("document_boundaries", "index")
        elif trains_on_examples:
            keys["document_boundaries"] = "index"  # a chat can hold many end tokens, or none
    keys = {key: value for key, value in keys.items() if written.get(key) is None and value != now[key]}
    return keys | _labels(now, earlier, new_examples)


def _refuse_bad_responses(now: Mapping[str, Any], new_examples: set[str]) -> None:
    """The default objective would learn the responses that preference data warns against."""
    to_insist = "To learn every response all the same, set `train_impl: normal`."
    for split in (None, "train"):
        paths = _listed(now, split, "data")
        named_labels = _listed(now, split, "label_data") or [None] * len(paths)
        for path, labels in zip(paths, named_labels, strict=True):
            if labels or path not in new_examples:
                continue
            prefix = dataset_prefix(path) or path
            if prefix.endswith(REJECTED_END):
                raise UserError(
                    f"{path} holds the rejected responses of pairs, and the run would learn to give them.\n"
                    f"Name the chosen side, with `train_impl: dpo` to train on the pairs. {to_insist}"
                )
            if storage_path(f"{prefix.removesuffix(TOKENS_SUFFIX)}{REWARDS_END}.idx").is_file():
                raise UserError(
                    f"{path} has rewards beside it, and the run would learn its bad responses like its good ones.\n"
                    f"To train on the rewards, set `train_impl: kto`. {to_insist}"
                )


def _listed(values: Mapping[str, Any], split: str | None, kind: str) -> list[Any]:
    value = values.get(path_key(split, kind))
    return [value] if isinstance(value, str) else list(value or ())


def _data_paths(values: Mapping[str, Any]) -> set[str]:
    return {path for split in _LISTS for path in _listed(values, split, "data")}


def _read_before(examples: set[str], now: Mapping[str, Any], before: "StoredModel") -> set[str]:
    """Those that the run goes on reading by its stored keys."""
    earlier = _data_paths(before.settings)
    assert before.progress and before.progress.data_position
    records = DataPosition.from_json(before.progress.data_position).sources
    if all(record.version > 1 for record in records):
        return examples & earlier  # the defaults give moved examples the keys that they had
    # Version 1 had other defaults. A file's name stays when it is moved.
    moved = set(map(os.path.basename, earlier - _data_paths(now)))
    return {path for path in examples if path in earlier or os.path.basename(path) in moved}


def _examples(config: RunConfig) -> set[str]:
    cache = IndexCache(cache_dir(config.data.data_cache_dir))
    paths = _data_paths(config.data.model_dump())
    descriptions = {path: read_description(dataset_prefix(path) or path, cache) for path in paths}
    return {path for path, description in descriptions.items() if description and description.holds_examples}


def _masks_examples(config: RunConfig, pack_impl: str) -> bool:
    """Without masks, `auto` gives each example a row of its own."""
    backend = config.compute.attention_backend
    if pack_impl == "pack_until_overflow" and backend in CAUSAL_ONLY_BACKENDS:
        raise UserError(
            f"`attention_backend: {backend}` cannot keep the examples of `pack_impl: {pack_impl}` from seeing each "
            "other.\nRemove either key. To let them, set `document_masking: false`."
        )
    if pack_impl == "auto":
        own_mixers = set(config.model.custom_code) & set(config.model.attention_config)
        return backend not in CAUSAL_ONLY_BACKENDS and not own_mixers  # a user's mixer may ignore `starts`
    return pack_impl == "pack_until_overflow"


def _labels(now: Mapping[str, Any], earlier: Mapping[str, Any], new_examples: set[str]) -> dict[str, Any]:
    """The label keys that leave some dataset's labels unnamed, with those filled in."""
    had: dict[str, str] = {}
    for split in _LISTS:
        pairs = zip(_listed(earlier, split, "data"), _listed(earlier, split, "label_data"), strict=False)
        had |= {path: labels for path, labels in pairs if labels}
    had_labels = set(map(os.path.basename, had))

    def labels_of(path: str) -> str | None:
        if path in had:
            return had[path]
        beside = labels_prefix(dataset_prefix(path) or path)
        is_wanted = path in new_examples or os.path.basename(path) in had_labels
        return beside if is_wanted and storage_path(f"{beside}.idx").is_file() else None

    keys: dict[str, Any] = {}
    for split in _LISTS:
        paths = _listed(now, split, "data")
        named = _listed(now, split, "label_data") or [None] * len(paths)
        labels = [own or labels_of(path) for path, own in zip(paths, named, strict=True)]
        if labels != named:
            keys[path_key(split, "label_data")] = labels if split else labels[0]
    return keys


# Factors on the objective's `finetune_lr`. docs/training.md lists them.
_LORA_FACTOR = 10
# Lion moves every weight by the whole rate, and SGD by the rate times a clipped gradient. Muon is scaled to match Adam.
_OPTIMIZER_FACTORS = {"lion": 0.2, "sgd": 50}
_UPCYCLED_LOSS_COEFF = 0.01
_BALANCE_KEYS = ("moe_loss_coeff", "moe_z_loss_coeff", "moe_bias_update_rate")
_REQUIRED_BY_NEOX = ("num_layers", "hidden_size", "num_attention_heads")

_Section = TypeVar("_Section", bound=Section)


def with_objective_defaults(
    config: RunConfig, written: Mapping[str, Any], stored: "StoredModel | None", goes_on: bool, notices: list[str]
) -> RunConfig:
    """`written` holds the user's own keys, and `stored` is the model that the run starts or goes on from."""
    if stored is not None:
        if goes_on:
            rate = stored_peak(stored, config.optimizer.optimizer.params.lr)
            defaults = _as_it_began(config, stored)
        elif _is_neox_run(config, written, stored):
            rate = config.optimizer.optimizer.params.lr
            defaults = {
                "disable_dropout": "disable_dropout" not in config.optimizer.objective.keys
            }  # GPT-NeoX keeps dropout
        else:
            rate = max(tuning_rate(config), config.schedule.min_lr)
            defaults = _balance_defaults(config, stored)
        if "lr" not in config.optimizer.optimizer.params.model_fields_set:
            config = with_peak(config, rate)
        unwritten = {key: value for key, value in defaults.items() if written.get(key) is None}
        sections = {name: _with_own_keys(getattr(config, name), unwritten) for name in ("model", "optimizer", "data")}
        config = config.model_copy(update=sections)
    return without_noise(config, notices)


def tuning_rate(config: RunConfig) -> float:
    rate = config.optimizer.objective.finetune_lr
    rate *= _OPTIMIZER_FACTORS.get(config.optimizer.optimizer.type, 1)
    if config.model.lora_rank:
        rate *= _LORA_FACTOR
    return float(f"{rate:.3g}")  # so that writing the same number later is no change


def _is_neox_run(config: RunConfig, written: Mapping[str, Any], stored: "StoredModel") -> bool:
    """Whether GPT-NeoX could run this config on this checkpoint. Its DPO and KTO do not run."""
    from megatron.checkpoint.neox.reader import NeoXCheckpoint

    return (
        isinstance(stored, NeoXCheckpoint)
        and all(key in written for key in _REQUIRED_BY_NEOX)
        and config.optimizer.objective.runs_in_neox
        and not config.model.lora_rank
        and expert_layers(config.model) == expert_layers(stored.config)
    )


def _as_it_began(config: RunConfig, stored: "StoredModel") -> dict[str, Any]:
    """A checkpoint without `disable_dropout` was trained with noise, and at a batch of 1 with KTO's own baseline."""
    assert stored.progress is not None
    before = stored.settings
    defaults = {key: before[key] for key in _BALANCE_KEYS if key in before}
    objective = config.optimizer.objective
    if before.get("train_impl") != objective.name:
        return defaults
    if "disable_dropout" in objective.keys:
        defaults["disable_dropout"] = before.get("disable_dropout", False)
    if uses_precomputed_reference(config):
        defaults["precompute_model_id"] = before.get("precompute_model_id")
    if "kto_own_baseline" in objective.keys and config.training.train_batch_size in (
        None,
        stored.progress.global_batch,
    ):
        defaults["kto_own_baseline"] = before.get("kto_own_baseline", stored.progress.global_batch == 1)
    return defaults


def _balance_defaults(config: RunConfig, stored: "StoredModel") -> dict[str, Any]:
    """A loaded mixture keeps its routers' losses, as in TRL, whose reward trainer alone has none."""
    model, objective = config.model, config.optimizer.objective
    if not expert_layers(model):
        return {}
    if not expert_layers(stored.config):
        needs_loss = model.moe_router_type == "topk" and not model.moe_choice_bias
        return {"moe_loss_coeff": _UPCYCLED_LOSS_COEFF} if needs_loss else {}
    defaults: dict[str, Any] = {}
    if not objective.has_score_head:
        defaults["moe_loss_coeff"] = stored.config.moe_loss_coeff
        defaults["moe_z_loss_coeff"] = stored.config.moe_z_loss_coeff
    if not objective.loss_per_token and model.moe_choice_bias:
        # The bias moves at its own rate, and would change the rewards far faster than the weights do.
        defaults["moe_bias_update_rate"] = 0.0
    return defaults


def _with_own_keys(section: _Section, values: Mapping[str, Any]) -> _Section:
    return section.model_copy(update={key: value for key, value in values.items() if key in type(section).model_fields})
