"""Names the keys that are set and will do nothing: because of another key, or because of the command.

Builds the root config from flat keys.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from megatron.config import layout, neox_keys, validate
from megatron.config.errors import Report, show
from megatron.config.expert_checks import check_experts, parallel_meant
from megatron.config.loading import Settings, extend_context, overlay
from megatron.config.objective_checks import check_objective, resolve_objective_data
from megatron.config.parsing import KNOWN_KEYS, parse_section, refuse_unknown
from megatron.config.recurrent_checks import check_recurrent, explain_recurrent_keys
from megatron.config.schema.base import (
    Affects,
    FastPath,
    IgnoredBy,
    PathKind,
    ReadBy,
    Section,
    is_import_string,
)
from megatron.config.schema.data import Curriculum, tokenizer_config
from megatron.config.schema.objectives import cite_objectives, inactive_objective_keys
from megatron.config.schema.run import (
    DOTTED_KEYS,
    KEYS,
    PATH_KEYS,
    SECTIONS,
    RunConfig,
    keys_with,
    nested_section,
)
from megatron.config.translation import resolve_retired_data_keys, resolve_retired_model_keys, translate
from megatron.config.validate import check_mup, with_mup_attention
from megatron.config.variant_checks import check_variants, check_variants_in_run
from megatron.messages import UserError
from megatron.paths import is_url, presets_dir, validate_local_name, validate_url


def _keys_of(sections: str) -> set[str]:
    return {key for name in sections.split() for key in SECTIONS[name].model_fields}


_METHODS_WITH_STD = {"normal", "scaled_normal", "single_residual_scaled_normal"}
_READ_FOR_INFERENCE = (
    (_keys_of("model tokenizer") | keys_with(ReadBy.INFERENCE, *FastPath))
    - keys_with(IgnoredBy.INFERENCE, Affects.INITIAL_WEIGHTS, Affects.DROPOUT)
    - {"grouped_products", "chunked_recurrence", "recurrence_span_tokens"}
)
_READ_BY = {
    "train": KEYS.keys() - _keys_of("generation evaluation"),
    "train and score": KEYS.keys() - _keys_of("generation") - keys_with(IgnoredBy.TRAIN),
    "generate": _READ_FOR_INFERENCE | _keys_of("generation"),
    "chat": _READ_FOR_INFERENCE | (_keys_of("generation") - keys_with(IgnoredBy.CHAT)),
    "precompute": _READ_FOR_INFERENCE | _keys_of("data") | keys_with(ReadBy.PRECOMPUTE),
    "eval": _READ_FOR_INFERENCE | (_keys_of("evaluation") - keys_with(IgnoredBy.EVAL)),
    "doctor": _keys_of("model tokenizer optimizer compute parallel launch") | keys_with(ReadBy.DOCTOR),
}


def unused_key_notices(command: str, values: Mapping[str, Any]) -> list[str]:
    """At most one notice. Any other command that reads a config describes what training would do with it."""
    command = command if command in _READ_BY else "train"
    read = _READ_BY["precompute" if command == "generate" and values.get("text_gen_type") == "precompute" else command]
    read = _READ_BY["train and score"] if command == "train" and values.get("eval_tasks_interval") else read
    switches, ignored = neox_keys.SWITCHES, []
    for key, value in values.items():
        target = switches[key][0] if key in switches and value else neox_keys.canonical_key(key)
        if target in DOTTED_KEYS and target.partition(".")[0] not in read and _is_set(target, value):
            ignored.append(key)
    return [f"ignored (not used by `deepy {command}`): {', '.join(ignored)}"] if ignored else []


def name_idle_keys(config: RunConfig, given: Mapping[str, Any], report: Report) -> None:
    flat = config.to_flat()
    for idle, keys, reason in _conditions(config):
        for key in keys.split() if idle else ():
            block, _, name = key.partition(".")
            if block in given and _is_set(key, flat[block][name] if name else flat[block]):
                report.ignore(key, reason)


def _is_set(key: str, value: Any) -> bool:
    return value is not None and value != to_jsonable_python(DOTTED_KEYS[key].default, fallback=str)


def _conditions(config: RunConfig) -> Iterator[tuple[object, str, str]]:
    """Whether keys are idle, the keys, and why."""
    model, data, checkpoint, logging = config.model, config.data, config.checkpoint, config.logging
    norm, kind = f"`norm` is {model.norm}", config.tokenizer.tokenizer_type
    yield "layernorm" not in model.norm, "layernorm_epsilon", norm
    yield model.norm != "rmsnorm", "rms_norm_epsilon", norm
    yield model.norm != "scalenorm", "scalenorm_epsilon", norm
    yield model.activation != "gelu", "bias_gelu_fusion", f"`activation` is {model.activation}"
    for options, kinds in (("mixer_options", "attention_config"), ("mlp_options", "mlp_config")):
        yield not any(map(is_import_string, getattr(model, kinds))), options, f"`{kinds}` names no class"
    yield not data.precompute_model_name, "precompute_model_id", "`precompute_model_name` is not set"
    for key, reason in inactive_objective_keys(config.optimizer.objective):
        yield True, key, reason
    yield not model.lora_rank, "lora_alpha lora_targets lora_dropout", "`lora_rank` is not set"
    yield not model.has_frozen_weights, "unfreeze trainable_token_ids", "nothing is frozen"
    methods = {model.init_method, model.output_layer_init_method}
    yield not methods & _METHODS_WITH_STD, "init_method_std", f"not used by {' or '.join(sorted(methods))}"
    yield kind != "GPT2BPETokenizer", "merge_file", f"not used by {kind}"
    yield kind == "CharLevelTokenizer", "vocab_file", f"not used by {kind}"

    yield data.data_path, "weight_by_num_documents", "`data_path` is one dataset"
    yield not data.weight_by_num_documents, "weighted_sampler_alpha", "`weight_by_num_documents` is off"
    yield not data.blend_split, "train_data_names", "`blend_split` is not set"
    yield data.pack_impl == "packed", "allow_chopped", "`pack_impl` is packed"
    yield not data.document_masking, "document_boundaries", "`document_masking` is off"
    curriculum = data.curriculum_learning
    yield not curriculum.enabled and curriculum != Curriculum(), "curriculum_learning", "its `enabled` is off"
    yield config.schedule.lr_decay_style != "wsd", "wsd_decay_fraction", "only for `lr_decay_style: wsd`"
    yield not config.training.eval_iters, "eval_at_start eval_position_buckets", "`eval_iters` is 0"
    yield not checkpoint.checkpoint_factor, "checkpoint_scale", "`checkpoint_factor` is not set"
    yield not (checkpoint.s3_path or is_url(checkpoint.save)), "s3_chunk_size", "nothing is saved to a bucket"
    yield not checkpoint.load, "finetune", "`load` is not set"
    tracker = "wandb_project wandb_team wandb_group wandb_run_name wandb_host"
    yield not logging.use_wandb, tracker, "`use_wandb` is off"
    comet = "comet_workspace comet_project comet_experiment_name comet_tags comet_others"
    yield not logging.use_comet, comet, "`use_comet` is off"
    yield not logging.profile, "profile_step_start profile_step_stop", "`profile` is off"

    scaling = " ".join(key for key in DOTTED_KEYS if key.startswith("fp16."))
    yield config.compute.precision != "fp16", scaling, "only fp16 needs loss scaling"
    yield not config.compute.fused_loss, "loss_chunk_tokens", "`fused_loss` is off"
    third = " ".join(key for key in DOTTED_KEYS if key.startswith("zero_optimization.stage3_"))
    yield config.parallel.zero_optimization.stage < 3, third, "only for ZeRO stage 3"

    generation = config.generation
    prompts = generation.text_gen_type or ("input-file" if generation.sample_input_file else "unconditional")
    yield prompts != "input-file", "sample_input_file", f"`text_gen_type` is {prompts}"
    yield not generation.apply_chat_template, "system_prompt", "`apply_chat_template` is off"
    yield prompts != "unconditional", "num_samples", f"`text_gen_type` is {prompts}"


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
    values |= {key: _locate(values[key], key, report) for key in KEYS if key in values and key in PATH_KEYS}
    earlier_problems = len(report.problems)
    sections = {name: parse_section(section, values, report) for name, section in SECTIONS.items()}
    old = parse_section(neox_keys.RetiredConfig, values, report)
    if old is None or None in sections.values() or len(report.problems) > earlier_problems:
        report.raise_problems()
    assert old is not None
    config = RunConfig.model_validate(sections)
    model, tokenizer = resolve_retired_model_keys(config.model, old, settings.values, report), config.tokenizer
    if tokenizer.vocab_file and "tokenizer_type" not in values:
        tokenizer = tokenizer_config(None, tokenizer.vocab_file, tokenizer.merge_file)
    objective = config.optimizer.objective
    if objective.has_score_head:
        model = model.model_copy(update={"reward_head": True})
    model = with_mup_attention(model, report)
    meant = {
        "model": extend_context(model, config.data.seq_length, inherited, "rope_scaling" in given, report),
        "data": resolve_objective_data(
            resolve_retired_data_keys(config.data, model, old, report), objective, given, report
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
    reward_objectives = cite_objectives(lambda spec: spec.has_score_head)
    needs = {
        "`seq_length`": data.seq_length,
        "`train_iters` or `train_epochs`": (
            training.train_iters or training.train_epochs or training.train_tokens or config.schedule.cooldown_iters
        ),
        "`train_micro_batch_size_per_gpu` or `train_batch_size`": (
            training.train_micro_batch_size_per_gpu or training.train_batch_size
        ),
        "`data_path` or `train_data_paths`": data.data_path or data.train_data_paths,
        f"{reward_objectives} for a reward model": not config.model.reward_head
        or config.optimizer.objective.has_score_head,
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
        if key not in KEYS and key not in neox_keys.RetiredConfig.model_fields:
            refuse_unknown(key, report)
    for key in sorted(settings.unset - KNOWN_KEYS - settings.origins.keys()):
        block, dot, _ = key.partition(".")
        if not dot or block not in KNOWN_KEYS or (block in KEYS and nested_section(KEYS[block].annotation)):
            refuse_unknown(key, report)


def cross_check(config: RunConfig, report: Report) -> None:
    validate.check_model(config.model, config.data.seq_length, report)
    check_variants(config.model, report)
    check_variants_in_run(config, report)
    validate.check_data(config.data, report)
    validate.check_training(config.training, config.checkpoint, config.logging, report)
    validate.check_optimizer(config.optimizer, config.schedule, report)
    validate.check_generation(config.generation, report)
    validate.check_launch(config.launch, report)
    layout.check_split(config.model, config.parallel, config.data.seq_length, report)
    layout.check_custom_code(config.model, config.parallel, config.compute, report)
    layout.check_curriculum(config, report)
    layout.check_adapters(config, report)
    layout.check_scoring(config, report)
    layout.check_buckets(config.checkpoint, report)
    check_mup(config.model, config.optimizer.optimizer.type, report)
    check_objective(config, report)
    check_experts(config, report)
    check_recurrent(config, report)
    layout.check_zero(config.parallel, config.optimizer, report)
    layout.check_fp8(config.compute, config.model, config.parallel, config.data.seq_length, report)
    layout.check_compute(config.compute, config.model, config.data.document_masking, report)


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
        if is_url(path) and key not in keys_with(PathKind.LOCAL):
            return validate_url(path, to_write=key in keys_with(PathKind.OUTPUT))
        return validate_local_name(path)
    except UserError as error:
        report.refuse(key, f"`{key}`: {error}")
        return path
