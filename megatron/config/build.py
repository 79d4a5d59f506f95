"""Build a validated `RunConfig` from flat keys, and report the keys that will have no effect.

`build_config` translates GPT-NeoX's spellings, lays the user's keys over those of a loaded model, parses each section,
resolves the values that depend on other keys, and validates the whole. Problems collect in a `Report`, and are raised
together.

A key can be without effect for two reasons. It is inactive if another key's value disables it, which `ActiveWhen` on
its field declares. It is unused if the command does not read it.
"""

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from megatron.config import neox_keys
from megatron.config.architecture import has_unused_positions
from megatron.config.errors import Report, show
from megatron.config.loading import Settings, overlay
from megatron.config.objective_checks import resolve_objective_data
from megatron.config.parsing import KNOWN_KEYS, parse_section, refuse_unknown
from megatron.config.schema.base import ActiveWhen, Affects, FastPath, IgnoredBy, PathKind, ReadBy, Section
from megatron.config.schema.data import tokenizer_config
from megatron.config.schema.layers import MAMBA, NO_ATTENTION, NO_EXPERTS, RWKV, RopeScaling
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.objectives import cite_objectives, inactive_objective_keys
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.run import (
    DOTTED_KEYS,
    KEYS,
    SECTION_OF,
    SECTIONS,
    RunConfig,
    keys_with,
    markers_of_type,
    nested_section,
)
from megatron.config.translation import resolve_retired_data_keys, resolve_retired_model_keys, translate
from megatron.config.validate import validate_config
from megatron.messages import UserError
from megatron.paths import is_url, presets_dir, validate_local_name, validate_url

_PRESET_PREFIX = "preset:"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


def build_config(
    settings: Settings | Mapping[str, Any], base: Mapping[str, Any] | None = None
) -> tuple[RunConfig, list[str]]:
    """Return the validated config, and notices for the caller to print. Raise `UserError` with all problems at once.

    `base` holds the keys of a loaded model, which the user's keys override.
    """
    if not isinstance(settings, Settings):
        settings = Settings({key.replace("-", "_"): value for key, value in settings.items()}, {}, {})
    report = Report(settings.origins, settings.extended)
    given = _to_json_types(settings.values)
    inherited = _to_json_types(base or {})
    translate(given, settings.unset, report)
    _refuse_unknown_keys(given, settings, report)

    values = overlay(given, inherited, settings.unset)
    for key in KEYS:
        for kind in markers_of_type(key, PathKind):
            if key in values:
                values[key] = _resolve_path(values[key], key, kind, report)
    config, retired = _parse_sections(values, report)

    objective = config.optimizer.objective
    model = resolve_retired_model_keys(config.model, retired, settings.values, report)
    if objective.has_score_head:
        model = model.model_copy(update={"reward_head": True})
    model = _resolve_mup_attention_scale(model, report)
    model = _resolve_rope_lengths(model, config.data.seq_length, inherited, "rope_scaling" in given, report)
    data = resolve_retired_data_keys(config.data, model, retired, report)
    data = resolve_objective_data(data, objective, given, report)
    parallel = _resolve_expert_parallel_size(config.parallel, model, report)
    tokenizer = config.tokenizer
    if tokenizer.vocab_file and "tokenizer_type" not in values:
        tokenizer = tokenizer_config(None, tokenizer.vocab_file, tokenizer.merge_file)
    config = config.model_copy(update={"model": model, "data": data, "parallel": parallel, "tokenizer": tokenizer})

    validate_config(config, report)
    _report_inactive_keys(config, given, report)
    _report_recurrent_keys(config.model, given, report)
    report.raise_problems()
    return config, [*settings.notices, *report.notices]


def missing_for_training(config: RunConfig) -> list[str]:
    """Return a phrase for each setting that training needs and the config lacks."""
    data = config.data
    training = config.training
    missing = []
    if not data.seq_length:
        missing.append("`seq_length`")
    if not (training.train_iters or training.train_epochs or training.train_tokens or config.schedule.cooldown_iters):
        missing.append("`train_iters` or `train_epochs`")
    if not (training.train_micro_batch_size_per_gpu or training.train_batch_size):
        missing.append("`train_micro_batch_size_per_gpu` or `train_batch_size`")
    if not (data.data_path or data.train_data_paths):
        missing.append("`data_path` or `train_data_paths`")
    if config.model.reward_head and not config.optimizer.objective.has_score_head:
        missing.append(f"{cite_objectives(lambda spec: spec.has_score_head)} for a reward model")
    return missing


def check_trainable(config: RunConfig, also_missing: Sequence[str] = ()) -> None:
    """Raise `UserError` if the config describes a model but not how to train it."""
    report = Report()
    for keys in [*missing_for_training(config), *also_missing]:
        report.problems.append(f"training needs {keys}. Add it to a config file.")
    report.raise_problems()


def unused_key_notices(command: str, values: Mapping[str, Any]) -> list[str]:
    """Return a notice that names the keys in `values` which `deepy <command>` does not read, if there are any.

    `values` holds the keys as the user wrote them, and the notice uses those names.
    """
    if command not in ("generate", "chat", "eval", "doctor"):
        command = "train"  # the other commands that read a config describe what training would do with it
    read_keys = _keys_read_by(command, values)
    unused = []
    for written_key, value in values.items():
        if written_key in neox_keys.SWITCHES and value:
            key = neox_keys.SWITCHES[written_key][0]
        else:
            key = neox_keys.canonical_key(written_key)
        if key in DOTTED_KEYS and key.partition(".")[0] not in read_keys and _differs_from_default(key, value):
            unused.append(written_key)
    if not unused:
        return []
    return [f"ignored (not used by `deepy {command}`): {', '.join(unused)}"]


# Parsing


def _to_json_types(value: Any) -> Any:
    """Return a deep copy in JSON's types. A caller in Python may pass sections, tuples and paths."""
    if isinstance(value, Section):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return {str(key): _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _refuse_unknown_keys(given: Mapping[str, Any], settings: Settings, report: Report) -> None:
    """Refuse unknown top-level keys, and unknown keys in `--set key=null`. `parse_section` checks inside blocks."""
    for key in given:
        if key not in KEYS and key not in neox_keys.RetiredConfig.model_fields:
            refuse_unknown(key, report)
    for key in sorted(settings.unset - KNOWN_KEYS - settings.origins.keys()):
        block, dot, _ = key.partition(".")
        has_fixed_keys = block in KEYS and nested_section(KEYS[block].annotation)
        is_in_free_form_block = dot and block in KNOWN_KEYS and not has_fixed_keys  # such as `mixer_options.size`
        if not is_in_free_form_block:
            refuse_unknown(key, report)


def _resolve_path(path: Any, key: str, kind: PathKind, report: Report) -> Any:
    """Expand `preset:` and `~` in a path or a list of paths, and refuse a URL that the key cannot take."""
    if isinstance(path, list):
        return [_resolve_path(item, key, kind, report) for item in path]
    if not isinstance(path, str):
        return path
    if _CONTROL_CHARACTER.search(path):  # for example, from "C:\new\table" in double quotes
        problem = f"`{key}` holds a tab, a line break or the like: {show(path)}."
        report.refuse(key, f"{problem} Write it on one line, and in single quotes if it has backslashes.")
    if path.startswith(_PRESET_PREFIX):
        return str(presets_dir() / path.removeprefix(_PRESET_PREFIX))
    try:
        if is_url(path) and kind is not PathKind.LOCAL:
            return validate_url(path, to_write=kind is PathKind.OUTPUT)
        return validate_local_name(path)
    except UserError as error:
        report.refuse(key, f"`{key}`: {error}")
        return path


def _parse_sections(values: Mapping[str, Any], report: Report) -> tuple[RunConfig, neox_keys.RetiredConfig]:
    """Parse all sections. An invalid value ends the build here, because the later checks rely on valid sections."""
    num_earlier_problems = len(report.problems)
    sections = {name: parse_section(section, values, report) for name, section in SECTIONS.items()}
    retired = parse_section(neox_keys.RetiredConfig, values, report)
    if retired is None or None in sections.values() or len(report.problems) > num_earlier_problems:
        report.raise_problems()
    assert retired is not None
    return RunConfig.model_validate(sections), retired


# Values that depend on other keys


def _resolve_mup_attention_scale(model: ModelConfig, report: Report) -> ModelConfig:
    """Scale attention logits by 1 / head_dim, as muP requires, with the usual 1 / sqrt(head_dim) at the base size."""
    base_head_dim = model.base_size.head_dim
    if base_head_dim is None or base_head_dim == model.qk_head_dim or model.qk_head_dim == 0:
        return model
    scale = math.sqrt(base_head_dim) / model.qk_head_dim
    if model.attention_scale is None:
        return model.model_copy(update={"attention_scale": scale})
    if not math.isclose(scale, model.attention_scale):
        report.ignore("mup_base.head_dim", "`attention_scale` is set")
    return model


def _resolve_rope_lengths(
    model: ModelConfig, seq_length: int | None, base: Mapping[str, Any], given: bool, report: Report
) -> ModelConfig:
    """Fill in the two lengths that RoPE scaling needs, so that a user sets only `seq_length` and `rope_scaling`.

    They are `max_position_embeddings` and `rope_scaling.original_max_position_embeddings`. `base` holds the keys of the
    loaded model. `given` says whether `rope_scaling` is the user's, and not inherited from `base`.
    """
    scaling = model.rope_scaling
    if scaling is None or scaling.factor < 1:  # validation refuses such a factor
        return model
    base_length = base.get("max_position_embeddings")
    if base_length == model.max_position_embeddings and (seq_length or 0) > model.max_position_embeddings:
        model = model.model_copy(update={"max_position_embeddings": seq_length})
    length = model.max_position_embeddings
    stated = scaling.original_max_position_embeddings

    base_scaling = None
    if base.get("rope_scaling"):
        base_scaling = RopeScaling.model_validate(base["rope_scaling"])
    if base_scaling and base_length:
        # A model that is already scaled keeps the length that its frequencies were made for.
        original = stated or base_scaling.original_max_position_embeddings or base_length / base_scaling.factor
        if given and not stated:
            _check_rescaling(scaling, base_scaling, original, base_length, length, report)
    else:
        original = stated or base_length or length / scaling.factor

    scaled_length = round(original * scaling.factor)
    if length > max(scaled_length, base_length or 0):
        report.remark(
            f"`rope_scaling` stretches {original:,.0f} positions to {scaled_length:,}, short of the {length:,} in use. "
            f"A factor of {math.ceil(length / original)} covers them"
        )
    if scaling.rope_type == "linear" or stated:
        return model
    if original < 1 or not float(original).is_integer():
        key = "rope_scaling.original_max_position_embeddings"
        report.refuse(key, f"`{key}` is required, since `max_position_embeddings` / factor is not whole.")
        return model
    scaling = scaling.model_copy(update={"original_max_position_embeddings": int(original)})
    return model.model_copy(update={"rope_scaling": scaling})


def _check_rescaling(
    scaling: RopeScaling, base_scaling: RopeScaling, original: float, base_length: int, length: int, report: Report
) -> None:
    """Note or refuse a new `rope_scaling` for a model that is already scaled.

    A factor counts from the original length, as in `transformers`, so that a resumed run is not scaled twice. The user
    may expect it to count from the model's present length instead.
    """
    old_length = max(round(original * base_scaling.factor), base_length)
    new_length = round(original * scaling.factor)
    is_unchanged = scaling.rope_type == base_scaling.rope_type and scaling.factor == base_scaling.factor
    if is_unchanged and length <= old_length:
        return
    text = (
        f"the loaded model is already stretched from {original:,.0f} positions to {old_length:,} "
        f"({base_scaling.rope_type}). `rope_scaling` replaces that, and its factor {scaling.factor:g} counts from the "
        f"{original:,.0f}, which gives {new_length:,}."
    )
    if new_length >= max(old_length, length) and scaling.factor > base_scaling.factor:
        report.remark(text)
        return
    combined_factor = scaling.factor * old_length / original
    report.refuse(
        "rope_scaling.factor",
        f"{text} For {scaling.factor:g} times the present length, write `factor: {combined_factor:g}`. "
        f"If you mean it as written, add `original_max_position_embeddings: {original:.0f}` beside it.",
    )


def _resolve_expert_parallel_size(parallel: ParallelConfig, model: ModelConfig, report: Report) -> ParallelConfig:
    """Reset the expert parallel size of a dense model. Older configs set one, and it must not constrain their ranks."""
    if parallel.moe_expert_parallel_size == 1 or model.has_moe_layers:
        return parallel
    report.ignore("moe_expert_parallel_size", NO_EXPERTS)
    return parallel.model_copy(update={"moe_expert_parallel_size": 1})


# Keys without effect


def _report_inactive_keys(config: RunConfig, given: Collection[str], report: Report) -> None:
    """Add a notice for each key that is set, and that its `ActiveWhen` markers or the objective make inactive."""
    flat = config.to_flat()
    objective_reasons = dict(inactive_objective_keys(config.optimizer.objective))
    for key in DOTTED_KEYS:
        if not _differs_from_default(key, _look_up(flat, key)):
            continue
        is_given = key.partition(".")[0] in given
        if is_given and key in objective_reasons:
            report.ignore(key, objective_reasons[key])
        for marker in markers_of_type(key, ActiveWhen):
            section = getattr(config, marker.section or SECTION_OF[key])
            if (is_given or marker.report_inherited) and not marker.condition(section):
                report.ignore(key, marker.explain(section))
                break


def _report_recurrent_keys(model: ModelConfig, given: Collection[str], report: Report) -> None:
    """Point out where a recurrent model differs from what the user may expect. Inherited keys get no notice."""
    if "mamba_selective_fp32_params" in given and MAMBA in model.layer_kinds:
        reason = "the scan always runs in fp32, on weights in the model's precision"
        report.ignore("mamba_selective_fp32_params", reason)
    if "pos_emb" in given and has_unused_positions(model):
        report.ignore("pos_emb", NO_ATTENTION)

    if "attention_config" not in given:
        return
    if model.is_attention_free and model.pos_emb == "learned" and "pos_emb" not in given:
        report.remark("this model adds learned positions, as in GPT-NeoX. Recurrent mixers need none: `pos_emb: none`")
    changed = model.changed_keys("norm", "gpt_j_residual")
    if changed and RWKV in model.layer_kinds:
        keys = " and ".join(f"`{key}`" for key in changed)
        report.remark(f"RWKV blocks follow {keys}, which GPT-NeoX's ignore. The defaults give the paper's")


def _keys_read_by(command: str, values: Mapping[str, Any]) -> set[str]:
    """Return the top-level keys that a command reads: whole sections, adjusted by the markers on single keys."""
    if command == "doctor":
        sections = ("model", "tokenizer", "optimizer", "compute", "parallel", "launch")
        return _keys_in(*sections) | keys_with(ReadBy.DOCTOR)
    if command == "train":
        keys = KEYS.keys() - _keys_in("generation") - keys_with(IgnoredBy.TRAIN)
        if not values.get("eval_tasks_interval"):
            keys -= _keys_in("evaluation")
        return keys

    # Fast paths for training count as read, because inference reports them itself when it loads the model.
    keys = _keys_in("model", "tokenizer") | keys_with(ReadBy.INFERENCE, *FastPath)
    keys -= keys_with(IgnoredBy.INFERENCE, Affects.INITIAL_WEIGHTS, Affects.DROPOUT)
    if command == "eval":
        return keys | (_keys_in("evaluation") - keys_with(IgnoredBy.EVAL))
    if command == "chat":
        return keys | (_keys_in("generation") - keys_with(IgnoredBy.CHAT))
    if values.get("text_gen_type") == "precompute":
        return keys | _keys_in("data") | keys_with(ReadBy.PRECOMPUTE)
    return keys | _keys_in("generation")


def _keys_in(*sections: str) -> set[str]:
    return {key for key in KEYS if SECTION_OF[key] in sections}


def _look_up(flat: Mapping[str, Any], dotted_key: str) -> Any:
    """Return a dotted key's value, or None if its block is null."""
    value: Any = flat
    for name in dotted_key.split("."):
        if value is None:
            return None
        value = value[name]
    return value


def _differs_from_default(key: str, value: Any) -> bool:
    # A required key's default is a sentinel, which only the fallback can convert.
    return value is not None and value != to_jsonable_python(DOTTED_KEYS[key].default, fallback=str)
