"""Reads `attention_config` and `mlp_config` into the shortest list of kinds that repeats through the blocks.

Rewrites GPT-NeoX's and DeepSpeed's spellings into the sections' own keys, and takes out the keys without one.
"""

import re
from collections.abc import Collection, Iterable
from itertools import chain, islice, repeat
from typing import Any

from megatron.config import neox_keys, retired
from megatron.config.custom import is_import_string
from megatron.config.errors import COMMAND_LINE, Report, did_you_mean, show
from megatron.config.limits import LARGEST
from megatron.config.schema.compute import LossScaling
from megatron.config.schema.data import DATASET_KINDS, SPLITS, path_key
from megatron.config.schema.layers import FEED_FORWARD_KINDS, MIXER_KINDS, shortest_pattern

_MOST = LARGEST["num_layers"]


def read_layer_lists(values: dict[str, Any], report: Report) -> None:
    """Changes `values` in place."""
    for key, known in (("attention_config", MIXER_KINDS), ("mlp_config", FEED_FORWARD_KINDS)):
        kinds = listed_kinds(values.pop(key, None))
        if key == "attention_config" and "flash" in kinds:
            report.ignore(key, neox_keys.KERNELS)
            kinds = ["global" if kind == "flash" else kind for kind in kinds]
        if len(kinds) > _MOST:
            report.refuse(key, f"`{key}` lists more than {_MOST:,} blocks.")
        elif kinds and _are_known(kinds, key, known, report):
            values[key] = shortest_pattern(kinds)


def listed_kinds(value: Any) -> list[str]:
    """Of a kind, a list of kinds, or GPT-NeoX's `[[kind, ...], repeats]`. It stops just past the most blocks."""
    if not isinstance(value, list):
        return [] if value is None else [str(value)]
    if len(value) == 2 and (value[1] == "all" or isinstance(value[1], int)):
        parts: Iterable[list[str]] = repeat(
            listed_kinds(value[0]), 1 if value[1] == "all" else min(value[1], _MOST + 1)
        )
    else:
        parts = map(listed_kinds, value)
    return list(islice(chain.from_iterable(parts), _MOST + 1))


def _are_known(kinds: list[str], key: str, known: Collection[str], report: Report) -> bool:
    unknown = sorted(kind for kind in set(kinds) if kind not in known and not is_import_string(kind))
    for kind in unknown:
        if key == "attention_config" and kind in neox_keys.REFUSED_LAYER_KINDS:
            report.unsupported(key, neox_keys.REFUSED_LAYER_KINDS[kind])
        else:
            text = f"`{key}` names the unknown kind {show(kind)}."
            report.refuse(key, f"{text} Use {', '.join(known)}, or your own class as package.module:Class.")
    return not unknown


Values = dict[str, Any]

# Each tuple holds alternatives. One takes out the others that it overrides, by `--set` or `extends`.
_ALTERNATIVES = (
    (("train_iters",), ("train_epochs",), ("train_tokens",)),
    (("warmup",), ("warmup_iters",)),
    (("lr_decay_iters",), ("lr_decay_fraction",)),
    (("ffn_hidden_size",), ("intermediate_size",), ("expansion_factor",)),
    (
        tuple(path_key(None, kind) for kind in DATASET_KINDS),
        (
            *(path_key(split, kind) for split in SPLITS for kind in DATASET_KINDS),
            *(f"{split}_data_{list_}" for split in SPLITS for list_ in ("weights", "names")),
            "blend_split",
        ),
    ),
)


def translate(values: Values, unset: frozenset[str], report: Report) -> None:
    """Changes `values` in place. `unset` holds the keys that `--set` took out, under any of their names."""
    _rename(values, unset, report)
    _drop_keys_without_a_section(values, report)
    _translate_words(values, report)
    _settle_precision(values, report)
    _read_data_types(values, report)
    read_layer_lists(values, report)
    _check_deepspeed_extras(values, report)
    _drop_overridden_alternatives(values, report)
    if _get(values, "optimizer.type") == "lion" and _get(values, "optimizer.params.betas") is None:
        _put(values, "optimizer.params.betas", [0.9, 0.99])
    if _get(values, "rope_scaling") == {"rope_type": "default"}:
        values["rope_scaling"] = None
    if values.get("curriculum_learning", True) is None:  # GPT-NeoX's default
        del values["curriculum_learning"]
    if isinstance(end := values.get("prompt_end"), str):  # YAML reads \n as a line break only in double quotes
        values["prompt_end"] = re.sub(r"\\n(?![a-z])", "\n", end)
    if isinstance(values.get("split"), list):
        values["split"] = ",".join(map(str, values["split"]))
    if isinstance(zero := values.get("zero_optimization"), dict):  # Hugging Face's word for "the default"
        values["zero_optimization"] = {key: size for key, size in zero.items() if size != "auto" or key == "stage"}


def _get(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values


def _pop(values: Values, key: str) -> Any:
    parent, _, last = key.rpartition(".")
    block = _get(values, parent) if parent else values
    return block.pop(last, None) if isinstance(block, dict) else None


def _put(values: Values, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        if not isinstance(values[parent], dict):
            return  # validation names the malformed block
        values = values[parent]
    values[last] = value


def _is_on(value: Any, key: str, report: Report) -> bool:
    word = str(value).lower()
    if word not in ("true", "1", "false", "0", "none"):
        report.refuse(key, f"`{key}` must be true or false, not {show(value)}.")
    return word in ("true", "1")


def _from_command_line(key: str, report: Report) -> bool:
    return report.origin(key) == COMMAND_LINE


def _assign(values: Values, source: str, target: str, value: Any, report: Report) -> None:
    present = _get(values, target)
    if present is not None and present != value:
        if report.precedence(source) == report.precedence(target):
            report.refuse(source, f"`{source}` and {report.cite(target)} set one thing to two values. Remove one.")
            return
        if report.precedence(target) > report.precedence(source):
            return
    _put(values, target, value)
    report.written_as[target] = source
    if origin := report.origin(source):
        report.origins[target] = origin


def _rename(values: Values, unset: frozenset[str], report: Report) -> None:
    meant_by_another_name = unset - report.origins.keys()  # unset, although no file has them
    for key, alias in (neox_keys.RENAMED | retired.RENAMED).items():
        value = _pop(values, key)
        wanted = value != alias.default and alias.target not in meant_by_another_name
        overrides = _from_command_line(key, report) or report.precedence(key) > report.precedence(alias.target)
        if value is not None and (wanted or overrides):
            _assign(values, key, alias.target, value, report)
        elif key in meant_by_another_name and not _from_command_line(alias.target, report):
            _pop(values, alias.target)
    for key, (target, meaning) in (neox_keys.SWITCHES | retired.SWITCHES).items():
        if _is_on(value := _pop(values, key), key, report):
            _assign(values, key, target, meaning, report)
        elif value is not None:
            _switch_off(values, key, target, meaning, report)


def _switch_off(values: Values, switch: str, target: str, meaning: Any, report: Report) -> None:
    """`--set switch=false` also wins over a file that says the same thing under its other name."""
    if report.precedence(switch) > report.precedence(target) and _get(values, target) == meaning:
        _pop(values, target)


def _drop_keys_without_a_section(values: Values, report: Report) -> None:
    for module in (neox_keys, retired):
        for table, record in ((module.IGNORED, report.ignore), (module.REFUSED, report.unsupported)):
            for reason, keys in table.items():
                for key, default in keys.items():
                    if not neox_keys.is_harmless(_pop(values, key), default):
                        record(key, reason)


def _translate_words(values: Values, report: Report) -> None:
    for key, aliases in neox_keys.VALUE_ALIASES.items():
        if isinstance(word := _get(values, key), str):
            _put(values, key, aliases.get(word.lower(), word.lower()))
    for key, features in neox_keys.REFUSED_VALUES.items():
        if isinstance(word := _get(values, key), str) and word.lower() in features:
            report.unsupported(key, features[word.lower()])
            _pop(values, key)


def _take_block(values: Values, key: str, known: set[str], report: Report) -> Values:
    block = values.pop(key, None)
    if not isinstance(block, dict):
        if block is not None:
            report.refuse(key, f"`{key}` must be a block of keys in braces, not {show(block)}.")
        return {}
    for name in sorted(block.keys() - known):
        report.refuse(f"{key}.{name}", f"`{key}.{name}` is not a key.{did_you_mean(name, known)}")
    return block


def _settle_precision(values: Values, report: Report) -> None:
    for key, precision in (("fp16", "fp16"), ("bf16", "bfloat16")):
        if isinstance(values.get(key), bool):
            report.refuse(key, f"`{key}` must be a block of keys. Write `precision: {precision}` to turn it on.")
            del values[key]
        elif _get(values, f"{key}.enabled") in (False, 0):
            _switch_off(values, f"{key}.enabled", "precision", precision, report)
    bf16 = _take_block(values, "bf16", {"bf16", *LossScaling.model_fields}, report)
    for name in sorted(bf16.keys() & LossScaling.model_fields.keys() - {"enabled"}):
        report.ignore(f"bf16.{name}", "bfloat16 needs no loss scaling")
    requests = {"precision": values["precision"]} if values.get("precision") not in (None, "none") else {}
    if _is_on(bf16.get("enabled"), "bf16.enabled", report):
        requests["bf16.enabled"] = "bfloat16"
    half = _pop(values, "fp16.type")  # how DeeperSpeed 1 asked for bfloat16
    if half not in (None, "fp16", "bfloat16"):
        report.refuse("fp16.type", f"`fp16.type` must be fp16 or bfloat16, not {show(half)}.")
    elif _is_on(_pop(values, "fp16.enabled"), "fp16.enabled", report):
        requests["fp16.enabled"] = half or "fp16"
    highest = max(map(report.precedence, requests), default=0)
    requests = {key: name for key, name in requests.items() if report.precedence(key) == highest}
    if len(set(map(str, requests.values()))) > 1:
        keys = " and ".join(map(report.cite, requests))
        report.problems.append(f"{keys} ask for different precisions. Keep one.")
    values.pop("precision", None)
    for key, precision in list(requests.items())[:1]:
        values["precision"] = precision
        if origin := report.origin(key):
            report.origins["precision"] = origin
    if values.get("precision") == "fp16":
        _put(values, "fp16.enabled", True)


def _read_data_types(values: Values, report: Report) -> None:
    data_types = _take_block(values, "data_types", {"grad_accum_dtype"}, report)
    if data_types.get("grad_accum_dtype") not in (None, "fp32"):
        report.ignore("data_types.grad_accum_dtype", neox_keys.FULL_PRECISION)


def _check_deepspeed_extras(values: Values, report: Report) -> None:
    extras = values.get("deepspeed_extra_args")
    for name, value in extras.items() if isinstance(extras, dict) else ():
        key, kind = f"deepspeed_extra_args.{name}", neox_keys.OBSERVING_DEEPSPEED_KEYS.get(name)
        if kind is None:
            allowed = ", ".join(neox_keys.OBSERVING_DEEPSPEED_KEYS)
            report.refuse(key, f"`{key}` could change the result unchecked. The block takes only {allowed}.")
        elif type(value) is not kind or (kind is int and value < 1):
            wanted = {dict: "a block of keys", bool: "true or false", int: "a whole number above 0"}[kind]
            report.refuse(key, f"`{key}` must be {wanted}, not {show(value)}.")


def _drop_overridden_alternatives(values: Values, report: Report) -> None:
    for alternatives in _ALTERNATIVES:
        given = {keys: report.precedence(keys[0]) for keys in alternatives if values.get(keys[0]) is not None}
        highest = max(given.values(), default=None)
        for key in (key for keys in alternatives if given.get(keys) != highest for key in keys):
            if highest is not None and report.precedence(key) < highest:
                values.pop(key, None)
