"""Settles the keys whose default depends on the data: fine-tuning examples train whole, masked and with their labels.

Each takes the user's value, else the checkpoint's if the run goes on, else the default. Checkpoints hold the result.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from megatron.config.data import SPLITS, TOKENS_END, path_key
from megatron.config.feasibility import CAUSAL_ONLY_BACKENDS
from megatron.config.objective_checks import REJECTED_END, REWARDS_END
from megatron.config.paths import cache_dir
from megatron.config.root import RunConfig
from megatron.config.schema.objectives import PREFERENCES
from megatron.data.description import labels_prefix, read_description
from megatron.data.index_cache import IndexCache
from megatron.data.locating import dataset_prefix
from megatron.data.position import DataPosition
from megatron.messages import UserError
from megatron.storage.place import place

if TYPE_CHECKING:
    from megatron.checkpoint import StoredModel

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
    if config.optimizer.train_impl not in PREFERENCES:  # those have one example a row, and name their labels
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
            if place(f"{prefix.removesuffix(TOKENS_END)}{REWARDS_END}.idx").is_file():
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
        return beside if is_wanted and place(f"{beside}.idx").is_file() else None

    keys: dict[str, Any] = {}
    for split in _LISTS:
        paths = _listed(now, split, "data")
        named = _listed(now, split, "label_data") or [None] * len(paths)
        labels = [own or labels_of(path) for path, own in zip(paths, named, strict=True)]
        if labels != named:
            keys[path_key(split, "label_data")] = labels if split else labels[0]
    return keys
