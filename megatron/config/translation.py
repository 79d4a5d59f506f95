"""Translate GPT-NeoX's and DeepSpeed's keys into Deepy's, following the tables in `neox_keys`.

`translate` runs on the plain values, before they are parsed into sections. It resolves aliases, and removes the keys
that are ignored or refused. Where two keys set the same thing, the one with the higher `Report.precedence` wins, and
a tie is an error.

`resolve_retired_model_keys` and `resolve_retired_data_keys` run after parsing, because the keys of `RetiredConfig`
depend on the parsed model.
"""

import math
import re
from collections.abc import Collection, Iterable
from itertools import chain, islice, repeat
from typing import Any

from megatron.config import neox_keys
from megatron.config.errors import COMMAND_LINE, Report, did_you_mean, show
from megatron.config.neox_keys import RetiredConfig, RetiredExpertKeys
from megatron.config.schema.base import is_import_string
from megatron.config.schema.compute import LossScaling
from megatron.config.schema.data import DATASET_KINDS, SPLITS, DataConfig, path_key
from megatron.config.schema.layers import FEED_FORWARD_KINDS, MIXER_KINDS, NO_EXPERTS, shortest_pattern
from megatron.config.schema.model import WIDTH_KEYS, ModelConfig
from megatron.config.schema.run import LIMITS
from megatron.config.schema.training import LENGTH_KEYS

Values = dict[str, Any]

_MAX_LAYERS = LIMITS["num_layers"]
_LION_BETAS = (0.9, 0.99)

_SINGLE_DATASET_KEYS = tuple(path_key(None, kind) for kind in DATASET_KINDS)
_PER_SPLIT_DATASET_KEYS = (
    *(path_key(split, kind) for split in SPLITS for kind in DATASET_KINDS),
    *(f"{split}_data_{suffix}" for split in SPLITS for suffix in ("weights", "names")),
    "blend_split",
)
# Each row lists alternative ways to say one thing. An alternative is a group of keys, and is in use if its first key
# is set. One that comes from `--set` or an extending file removes the others.
_ALTERNATIVES = (
    tuple((key,) for key in LENGTH_KEYS),
    (("warmup",), ("warmup_iters",)),
    (("lr_decay_iters",), ("lr_decay_fraction",)),
    tuple((key,) for key in WIDTH_KEYS),
    (_SINGLE_DATASET_KEYS, _PER_SPLIT_DATASET_KEYS),
)

# The defaults of the GPT-NeoX versions that had `save_interval`.
_OLD_DEFAULTS = {"hidden_dropout": 0.1, "attention_dropout": 0.1, "weight_decay": 0.01}
_IGNORED_MOE_KEYS = {
    "Deepy drops no token": ("moe_train_capacity_factor", "moe_eval_capacity_factor", "moe_min_capacity"),
    "Deepy has one way to run experts": ("use_tutel", "create_moe_param_group", "enable_expert_tensor_parallelism"),
    "only for `moe_type: deepspeed`": ("moe_use_residual",),
}


def translate(values: Values, unset: frozenset[str], report: Report) -> None:
    """Rewrite `values` in place into Deepy's own keys and spellings.

    `unset` holds the keys that `--set key=null` removed, under any of their names.
    """
    _apply_aliases(values, unset, report)
    _apply_switches(values, report)
    _drop_ignored_and_refused_keys(values, report)
    _translate_choices(values, report)
    _resolve_precision(values, report)
    _read_data_types(values, report)
    _read_layer_lists(values, report)
    _validate_deepspeed_extras(values, report)
    _drop_overridden_alternatives(values, report)
    _normalize_values(values)


def listed_kinds(value: Any) -> list[str]:
    """Flatten `attention_config` or `mlp_config`: a kind, a list of kinds, or GPT-NeoX's `[[kind, ...], repeats]`.

    The result stops one past the limit on layers, so that a huge repeat count takes no memory.
    """
    if value is None:
        return []
    if not isinstance(value, list):
        return [str(value)]
    parts: Iterable[list[str]]
    if len(value) == 2 and value[1] == "all":
        parts = [listed_kinds(value[0])]
    elif len(value) == 2 and isinstance(value[1], int):
        parts = repeat(listed_kinds(value[0]), min(value[1], _MAX_LAYERS + 1))
    else:
        parts = map(listed_kinds, value)
    return list(islice(chain.from_iterable(parts), _MAX_LAYERS + 1))


def resolve_retired_model_keys(
    model: ModelConfig, retired: RetiredConfig, given: Collection[str], report: Report
) -> ModelConfig:
    """Return the model that an earlier GPT-NeoX would have built from the config.

    `given` holds the keys as the user wrote them, because a retired key also tells the age of the file.
    """
    _validate_retired_moe_keys(model, retired, report)
    model = _with_old_expert_interval(model, given, report)
    if "save_interval" in given:
        omitted = ", ".join(f"`{key}: {default}`" for key, default in _OLD_DEFAULTS.items() if key not in given)
        if omitted:
            report.remark(
                f"`save_interval` is from a GPT-NeoX whose defaults were {omitted}. Set those to train as it did"
            )
    if retired.openai_gelu:
        model = model.model_copy(update={"bias_gelu_fusion": True})
    if retired.mlp_type == "llama":
        return _with_llama_mlp(model, retired, report)
    if retired.llama_mlp_multiple_of != RetiredConfig().llama_mlp_multiple_of:
        report.ignore("llama_mlp_multiple_of", "needs `mlp_type: llama`")
    if retired.geglu:
        if model.activation not in ("gelu", "geglu") or model.bias_gelu_fusion:
            report.refuse("geglu", "`geglu` needs the exact GELU, so neither another `activation` nor its tanh form.")
        width = model.ffn_hidden_size or 4 * model.hidden_size
        return model.model_copy(update={"activation": "geglu", "ffn_hidden_size": width})
    retired_keys = sorted(neox_keys.RETIRED_KEYS.intersection(given))
    if model.activation == "geglu" and not model.ffn_hidden_size and retired_keys:
        report.refuse(
            retired_keys[0],
            f"`{retired_keys[0]}` is from a GPT-NeoX that gave `activation: geglu` other widths than today's. "
            "Set `ffn_hidden_size` to the width that you mean.",
        )
    return model


def resolve_retired_data_keys(
    data: DataConfig, model: ModelConfig, retired: RetiredConfig, report: Report
) -> DataConfig:
    """Translate `reset_attention_mask` and `reset_position_ids` into `document_masking`."""
    # Only absolute position embeddings read the position ids. The other kinds depend on distances between tokens,
    # which restarting the ids does not change.
    reads_position_ids = model.pos_emb in ("learned", "sinusoidal")
    if reads_position_ids and retired.reset_attention_mask != retired.reset_position_ids:
        if retired.reset_attention_mask:
            key = "reset_attention_mask"
            other = "reset_position_ids"
        else:
            key = "reset_position_ids"
            other = "reset_attention_mask"
        report.refuse(
            key,
            f"`{key}` alone cannot be honoured: Deepy masks attention and restarts positions only together. "
            f"Add `{other}: true` for both, which is another model.",
        )
    elif retired.reset_attention_mask:
        if "document_masking" in data.model_fields_set and not data.document_masking:
            report.refuse(
                "document_masking", "`document_masking` is off and `reset_attention_mask` on. Make them agree."
            )
        report.written_as["document_masking"] = "reset_attention_mask"
        boundaries = "eod"
        if "document_boundaries" in data.model_fields_set:
            boundaries = data.document_boundaries
        return data.model_copy(update={"document_masking": True, "document_boundaries": boundaries})
    elif retired.reset_position_ids:
        report.ignore("reset_position_ids", f"`pos_emb` is {model.pos_emb}")
    return data


# Aliases and switches


def _apply_aliases(values: Values, unset: frozenset[str], report: Report) -> None:
    """Move each alias's value to its target. An alias at its own default counts only if it overrides the target."""
    # `--set key=null` for a key that no file has must mean the same setting under its other name.
    unset_by_other_name = unset - report.origins.keys()
    for key, alias in neox_keys.RENAMED.items():
        value = _pop(values, key)
        is_active = value != alias.default and alias.target not in unset_by_other_name
        overrides_target = report.origin(key) == COMMAND_LINE or report.outranks(key, alias.target)
        if value is not None and (is_active or overrides_target):
            _assign(values, key, alias.target, value, report)
        elif key in unset_by_other_name and report.origin(alias.target) != COMMAND_LINE:
            _pop(values, alias.target)


def _apply_switches(values: Values, report: Report) -> None:
    for key, (target, target_value) in neox_keys.SWITCHES.items():
        value = _pop(values, key)
        if _parse_bool(value, key, report):
            _assign(values, key, target, target_value, report)
        elif value is not None:
            _switch_off(values, key, target, target_value, report)


def _assign(values: Values, source: str, target: str, value: Any, report: Report) -> None:
    """Set `target` on behalf of the key `source`, unless `target` is set with a higher precedence."""
    current = _get(values, target)
    if current is not None and current != value:
        if report.outranks(target, source):
            return
        if not report.outranks(source, target):
            report.refuse(source, f"`{source}` and {report.cite(target)} set one thing to two values. Remove one.")
            return
    _put(values, target, value)
    report.written_as[target] = source
    report.copy_origin(source, target)


def _switch_off(values: Values, switch: str, target: str, target_value: Any, report: Report) -> None:
    """Let `--set switch=false` also override a file that turns the same thing on through `target`."""
    if report.outranks(switch, target) and _get(values, target) == target_value:
        _pop(values, target)


def _drop_overridden_alternatives(values: Values, report: Report) -> None:
    """In each row of `_ALTERNATIVES`, remove the keys that an alternative with a higher precedence overrides."""
    for groups in _ALTERNATIVES:
        precedences = {group: report.precedence(group[0]) for group in groups if values.get(group[0]) is not None}
        if not precedences:
            continue
        highest = max(precedences.values())
        for group in groups:
            if precedences.get(group) == highest:
                continue
            for key in group:
                if report.precedence(key) < highest:
                    values.pop(key, None)


# Keys and values that Deepy ignores, refuses or spells differently


def _drop_ignored_and_refused_keys(values: Values, report: Report) -> None:
    for table, record in (
        (neox_keys.IGNORED, report.ignore),
        (neox_keys.REFUSED, report.unsupported),
        (neox_keys.RETIRED_IGNORED, report.ignore),
        (neox_keys.RETIRED_REFUSED, report.unsupported),
    ):
        for reason, defaults in table.items():
            for key, default in defaults.items():
                if not neox_keys.is_default(_pop(values, key), default):
                    record(key, reason)


def _translate_choices(values: Values, report: Report) -> None:
    for key, aliases in neox_keys.VALUE_ALIASES.items():
        choice = _get(values, key)
        if isinstance(choice, str):
            _put(values, key, aliases.get(choice.lower(), choice.lower()))
    for key, features in neox_keys.REFUSED_VALUES.items():
        choice = _get(values, key)
        if isinstance(choice, str) and choice.lower() in features:
            report.unsupported(key, features[choice.lower()])
            _pop(values, key)


def _resolve_precision(values: Values, report: Report) -> None:
    """Reduce `precision` and DeepSpeed's `fp16` and `bf16` blocks to one value of `precision`."""
    requests = _pop_precision_requests(values, report)
    if not requests:
        return
    highest = max(map(report.precedence, requests))
    winners = [key for key in requests if report.precedence(key) == highest]
    if len({str(requests[key]) for key in winners}) > 1:
        cited = " and ".join(map(report.cite, winners))
        report.problems.append(f"{cited} ask for different precisions. Keep one.")
    values["precision"] = requests[winners[0]]
    report.copy_origin(winners[0], "precision")
    if values["precision"] == "fp16":
        _put(values, "fp16.enabled", True)


def _pop_precision_requests(values: Values, report: Report) -> dict[str, Any]:
    """Remove the keys that ask for a precision, and return the precision that each asks for."""
    for block, precision in (("fp16", "fp16"), ("bf16", "bfloat16")):
        if isinstance(values.get(block), bool):
            report.refuse(block, f"`{block}` must be a block of keys. Write `precision: {precision}` to turn it on.")
            del values[block]
        elif _get(values, f"{block}.enabled") in (False, 0):
            _switch_off(values, f"{block}.enabled", "precision", precision, report)

    bf16 = _pop_block(values, "bf16", {"bf16", *LossScaling.model_fields}, report)
    for name in sorted(bf16.keys() & LossScaling.model_fields.keys() - {"enabled"}):
        report.ignore(f"bf16.{name}", "bfloat16 needs no loss scaling")

    requests = {}
    requested = values.pop("precision", None)
    if requested not in (None, "none"):
        requests["precision"] = requested
    if _parse_bool(bf16.get("enabled"), "bf16.enabled", report):
        requests["bf16.enabled"] = "bfloat16"
    fp16_type = _pop(values, "fp16.type")  # how DeeperSpeed 1 asked for bfloat16
    if fp16_type not in (None, "fp16", "bfloat16"):
        report.refuse("fp16.type", f"`fp16.type` must be fp16 or bfloat16, not {show(fp16_type)}.")
    elif _parse_bool(_pop(values, "fp16.enabled"), "fp16.enabled", report):
        requests["fp16.enabled"] = fp16_type or "fp16"
    return requests


def _read_data_types(values: Values, report: Report) -> None:
    data_types = _pop_block(values, "data_types", {"grad_accum_dtype"}, report)
    if data_types.get("grad_accum_dtype") not in (None, "fp32"):
        report.ignore("data_types.grad_accum_dtype", neox_keys.FULL_PRECISION)


def _read_layer_lists(values: Values, report: Report) -> None:
    """Replace `attention_config` and `mlp_config` by the shortest list of kinds that repeats through the blocks."""
    for key, known in (("attention_config", MIXER_KINDS), ("mlp_config", FEED_FORWARD_KINDS)):
        kinds = listed_kinds(values.pop(key, None))
        if key == "attention_config" and "flash" in kinds:
            report.ignore(key, neox_keys.KERNELS)
            kinds = ["global" if kind == "flash" else kind for kind in kinds]
        if len(kinds) > _MAX_LAYERS:
            report.refuse(key, f"`{key}` lists more than {_MAX_LAYERS:,} blocks.")
            continue
        unknown = sorted(kind for kind in set(kinds) if kind not in known and not is_import_string(kind))
        for kind in unknown:
            if key == "attention_config" and kind in neox_keys.REFUSED_LAYER_KINDS:
                report.unsupported(key, neox_keys.REFUSED_LAYER_KINDS[kind])
            else:
                report.refuse(
                    key,
                    f"`{key}` names the unknown kind {show(kind)}. "
                    f"Use {', '.join(known)}, or your own class as package.module:Class.",
                )
        if kinds and not unknown:
            values[key] = shortest_pattern(kinds)


def _validate_deepspeed_extras(values: Values, report: Report) -> None:
    extras = values.get("deepspeed_extra_args")
    if not isinstance(extras, dict):
        return
    for name, value in extras.items():
        key = f"deepspeed_extra_args.{name}"
        expected_type = neox_keys.DEEPSPEED_LOGGING_KEYS.get(name)
        if expected_type is None:
            allowed = ", ".join(neox_keys.DEEPSPEED_LOGGING_KEYS)
            report.refuse(key, f"`{key}` could change the result unchecked. The block takes only {allowed}.")
        elif type(value) is not expected_type or (expected_type is int and value < 1):
            expected = {dict: "a block of keys", bool: "true or false", int: "a whole number above 0"}[expected_type]
            report.refuse(key, f"`{key}` must be {expected}, not {show(value)}.")


def _normalize_values(values: Values) -> None:
    """Apply the rules that each concern a single key."""
    if _get(values, "optimizer.type") == "lion" and _get(values, "optimizer.params.betas") is None:
        _put(values, "optimizer.params.betas", list(_LION_BETAS))
    if values.get("rope_scaling") == {"rope_type": "default"}:
        values["rope_scaling"] = None
    if values.get("curriculum_learning") is None:  # null is GPT-NeoX's default
        values.pop("curriculum_learning", None)
    if isinstance(values.get("prompt_end"), str):  # YAML reads \n as a line break only in double quotes
        values["prompt_end"] = re.sub(r"\\n(?![a-z])", "\n", values["prompt_end"])
    if isinstance(values.get("split"), list):
        values["split"] = ",".join(map(str, values["split"]))
    zero = values.get("zero_optimization")
    if isinstance(zero, dict):  # in Hugging Face's DeepSpeed configs, "auto" means the default
        values["zero_optimization"] = {key: value for key, value in zero.items() if value != "auto" or key == "stage"}


# Retired keys


def _validate_retired_moe_keys(model: ModelConfig, retired: RetiredConfig, report: Report) -> None:
    changed = [key for key, field in RetiredExpertKeys.model_fields.items() if getattr(retired, key) != field.default]
    if model.moe_num_experts == 1:
        for key in changed:
            report.ignore(key, NO_EXPERTS)
        return
    for reason, keys in _IGNORED_MOE_KEYS.items():
        for key in keys:
            if key in changed:
                report.ignore(key, reason)
    if retired.moe_type == "deepspeed":
        report.refuse(
            "moe_type",
            "`moe_type: deepspeed` is a mixture that Deepy does not have. For the nearest one, replace it with "
            "`moe_router_type: topk` and `moe_loss_coeff: 0.01`.",
        )
    if retired.moe_token_dropping:
        report.refuse("moe_token_dropping", "`moe_token_dropping` cannot be honoured: Deepy drops no token. Remove it.")
    gated = model.gated or retired.geglu or retired.mlp_type == "llama"
    if retired.moe_glu and not gated:
        report.refuse("moe_glu", "`moe_glu` needs a gated `activation`, such as swiglu, which gates every MLP.")


def _with_old_expert_interval(model: ModelConfig, given: Collection[str], report: Report) -> ModelConfig:
    """Give experts to every second block, as the GPT-NeoX of the retired MoE keys did.

    An interval that is stated, by the user or by a loaded model, is kept.
    """
    retired_keys = sorted({*neox_keys.RETIRED_MOE_RENAMED, *RetiredExpertKeys.model_fields}.intersection(given))
    is_stated = "expert_interval" in given or "moe_expert_interval" in model.model_fields_set
    if not retired_keys or is_stated or model.moe_num_experts == 1 or "auto" not in model.mlp_config:
        return model
    report.remark(
        f"every second block has experts, as in the GPT-NeoX that `{retired_keys[0]}` is from. "
        "`moe_expert_interval: 1` gives them to all"
    )
    return model.model_copy(update={"moe_expert_interval": 2})


def _with_llama_mlp(model: ModelConfig, retired: RetiredConfig, report: Report) -> ModelConfig:
    multiple = retired.llama_mlp_multiple_of
    default_width = math.ceil(8 * model.hidden_size // 3 / multiple) * multiple
    llama = model.model_copy(
        update={
            "activation": neox_keys.GATED_FORMS.get(model.activation, model.activation),
            "use_bias_in_mlp": False,
            "ffn_hidden_size": model.ffn_hidden_size or model.intermediate_size or default_width,
            "intermediate_size": None,
        }
    )
    if not llama.gated or (model.activation == "gelu" and model.bias_gelu_fusion):
        report.refuse(
            "mlp_type",
            "`mlp_type: llama` needs `activation` silu, swish, relu, or gelu without `bias_gelu_fusion`. "
            "Deepy gates no other.",
        )
    return llama


# Access by dotted key


def _get(values: Any, key: str) -> Any:
    for part in key.split("."):
        if not isinstance(values, dict):
            return None
        values = values.get(part)
    return values


def _pop(values: Values, key: str) -> Any:
    parent, _, name = key.rpartition(".")
    block = _get(values, parent) if parent else values
    if isinstance(block, dict):
        return block.pop(name, None)
    return None


def _put(values: Values, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        if not isinstance(values[parent], dict):
            return  # parsing reports the malformed block
        values = values[parent]
    values[name] = value


def _pop_block(values: Values, key: str, known: set[str], report: Report) -> Values:
    """Remove and return a block that the schema lacks, and refuse any key in it that is not `known`."""
    block = values.pop(key, None)
    if not isinstance(block, dict):
        if block is not None:
            report.refuse(key, f"`{key}` must be a block of keys in braces, not {show(block)}.")
        return {}
    for name in sorted(block.keys() - known):
        report.refuse(f"{key}.{name}", f"`{key}.{name}` is not a key.{did_you_mean(name, known)}")
    return block


def _parse_bool(value: Any, key: str, report: Report) -> bool:
    text = str(value).lower()
    if text not in ("true", "1", "false", "0", "none"):
        report.refuse(key, f"`{key}` must be true or false, not {show(value)}.")
    return text in ("true", "1")
