"""Builds the root config from flat keys."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from megatron.config import consistency, feasibility, retired
from megatron.config.errors import Report, show
from megatron.config.expert_checks import check_experts, parallel_meant
from megatron.config.keys import KEYS, SECTIONS, RunConfig, nested_section
from megatron.config.loading import Settings, extend_context, overlay
from megatron.config.mup import check_mup, with_mup_attention
from megatron.config.objective_checks import check_preferences, preference_data_meant
from megatron.config.parsing import KNOWN_KEYS, parse_section, refuse_unknown
from megatron.config.recurrent_checks import check_recurrent, explain_recurrent_keys
from megatron.config.section import Section
from megatron.config.tokenizer_choice import tokenizer_config
from megatron.config.translation import translate
from megatron.config.unused import name_idle_keys
from megatron.config.variant_checks import check_variants, check_variants_in_run
from megatron.messages import UserError
from megatron.paths import PATH_ENDINGS, is_url, presets_dir, validate_local_name, validate_url

_URL_ENDINGS = ("data_path", "data_paths", "s3_path", "save", "load")
_PRESET_PREFIX = "preset:"


def build_config(
    settings: Settings | Mapping[str, Any], base: Mapping[str, Any] | None = None
) -> tuple[RunConfig, list[str]]:
    """Validate the user's keys, laid over `base`. The list holds notices for the caller to print."""
    if not isinstance(settings, Settings):
        settings = Settings({key.replace("-", "_"): value for key, value in settings.items()}, {}, {})
    report = Report(settings.origins, settings.extended)
    given, inherited = _plain(settings.values), _plain(base or {})
    translate(given, settings.unset, report)
    _refuse_unknown_keys(given, settings, report)
    values = overlay(given, inherited, settings.unset)
    values |= {key: _locate(values[key], key, report) for key in KEYS if key in values and key.endswith(PATH_ENDINGS)}
    earlier_problems = len(report.problems)
    sections = {name: parse_section(section, values, report) for name, section in SECTIONS.items()}
    old = parse_section(retired.RetiredConfig, values, report)
    if old is None or None in sections.values() or len(report.problems) > earlier_problems:
        report.raise_problems()
    assert old is not None
    config = RunConfig.model_validate(sections)
    model, tokenizer = retired.resolve_retired_model_keys(config.model, old, settings.values, report), config.tokenizer
    if tokenizer.vocab_file and "tokenizer_type" not in values:
        tokenizer = tokenizer_config(None, tokenizer.vocab_file, tokenizer.merge_file)
    objective = config.optimizer.train_impl
    model = model.model_copy(update={"reward_head": True}) if objective == "rm" else model
    model = with_mup_attention(model, report)
    meant = {
        "model": extend_context(model, config.data.seq_length, inherited, "rope_scaling" in given, report),
        "data": preference_data_meant(
            retired.resolve_retired_data_keys(config.data, model, old, report), objective, given, report
        ),
        "parallel": parallel_meant(config.parallel, model, report),
        "tokenizer": tokenizer,
    }
    config = config.model_copy(update=meant)
    cross_check(config, report)
    name_idle_keys(config, given, report)
    explain_recurrent_keys(config, given, report)
    report.raise_problems()
    return config, [*settings.notices, *report.notices]


def missing_for_training(config: RunConfig) -> list[str]:
    data, training = config.data, config.training
    needs = {
        "`seq_length`": data.seq_length,
        "`train_iters` or `train_epochs`": (
            training.train_iters or training.train_epochs or training.train_tokens or config.schedule.cooldown_iters
        ),
        "`train_micro_batch_size_per_gpu` or `train_batch_size`": (
            training.train_micro_batch_size_per_gpu or training.train_batch_size
        ),
        "`data_path` or `train_data_paths`": data.data_path or data.train_data_paths,
        "`train_impl: rm` for a reward model": not config.model.reward_head or config.optimizer.train_impl == "rm",
    }
    return [keys for keys, value in needs.items() if not value]


def check_trainable(config: RunConfig, also_missing: Sequence[str] = ()) -> None:
    """Refuse a config that describes a model but not how to train it."""
    missing = [*missing_for_training(config), *also_missing]
    report = Report()
    report.problems = [f"training needs {keys}. Add it to a config file." for keys in missing]
    report.raise_problems()


def _refuse_unknown_keys(given: Mapping[str, Any], settings: Settings, report: Report) -> None:
    """Validation names those inside blocks."""
    for key in given:
        if key not in KEYS and key not in retired.RetiredConfig.model_fields:
            refuse_unknown(key, report)
    for key in sorted(settings.unset - KNOWN_KEYS - settings.origins.keys()):
        block, dot, _ = key.partition(".")
        if not dot or block not in KNOWN_KEYS or (block in KEYS and nested_section(KEYS[block].annotation)):
            refuse_unknown(key, report)


def cross_check(config: RunConfig, report: Report) -> None:
    consistency.check_model(config.model, config.data.seq_length, report)
    check_variants(config.model, report)
    check_variants_in_run(config, report)
    consistency.check_data(config.data, report)
    consistency.check_training(config.training, config.checkpoint, config.logging, report)
    consistency.check_optimizer(config.optimizer, config.schedule, report)
    consistency.check_objective(config.optimizer, report)
    consistency.check_generation(config.generation, report)
    consistency.check_launch(config.launch, report)
    feasibility.check_split(config.model, config.parallel, config.data.seq_length, report)
    feasibility.check_custom_code(config.model, config.parallel, config.compute, report)
    feasibility.check_curriculum(config, report)
    feasibility.check_adapters(config, report)
    feasibility.check_scoring(config, report)
    feasibility.check_buckets(config.checkpoint, report)
    check_mup(config.model, config.optimizer.optimizer.type, report)
    check_preferences(config, report)
    check_experts(config, report)
    check_recurrent(config, report)
    feasibility.check_zero(config.parallel, config.optimizer, report)
    feasibility.check_fp8(config.compute, config.model, config.parallel, config.data.seq_length, report)
    feasibility.check_compute(config.compute, config.model, config.data.document_masking, report)


def _plain(value: Any) -> Any:
    """A deep copy in JSON's types, whatever the caller passed."""
    if isinstance(value, Section):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _locate(path: Any, key: str, report: Report) -> Any:
    if isinstance(path, list):
        return [_locate(item, key, report) for item in path]
    if not isinstance(path, str):
        return path
    if re.search(r"[\x00-\x1f]", path):  # from "C:\new\table", say
        text = f"`{key}` holds a tab, a line break or the like: {show(path)}."
        report.refuse(key, f"{text} Write it on one line, and in single quotes if it has backslashes.")
    if path.startswith(_PRESET_PREFIX):
        return str(presets_dir() / path.removeprefix(_PRESET_PREFIX))
    try:
        if is_url(path) and key.endswith(_URL_ENDINGS):
            return validate_url(path, to_write=key in ("save", "s3_path"))
        return validate_local_name(path)
    except UserError as error:
        report.refuse(key, f"`{key}`: {error}")
        return path
