"""All sections together, built from flat keys."""

import os
from collections.abc import Mapping
from typing import Any

from megatron.config import consistency, fates, feasibility
from megatron.config.compute import ComputeConfig
from megatron.config.data import DataConfig, TokenizerConfig
from megatron.config.inference import EvaluationConfig, GenerationConfig
from megatron.config.inheritance import extend_context, overlay
from megatron.config.loading import Settings
from megatron.config.model import ModelConfig
from megatron.config.optimizer import OptimizerConfig, ScheduleConfig
from megatron.config.parallel import LaunchConfig, ParallelConfig
from megatron.config.paths import presets_dir
from megatron.config.report import Report
from megatron.config.section import Section
from megatron.config.training import CheckpointConfig, LoggingConfig, TrainingConfig
from megatron.config.translation import translate
from megatron.config.validation import refuse_unknown, validate

_PATH_ENDINGS = ("_path", "_paths", "_file", "_dir", "hostfile", "save", "load")
_PRESET_PREFIX = "preset:"


class RunConfig(Section):
    model: ModelConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    training: TrainingConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    compute: ComputeConfig
    parallel: ParallelConfig
    launch: LaunchConfig
    generation: GenerationConfig
    evaluation: EvaluationConfig

    def to_flat(self) -> dict[str, Any]:
        """Every key spelt out, fit for JSON and for `build_config`."""
        flat = {key: value for section in self.model_dump(mode="json").values() for key, value in section.items()}
        flat["fp16"]["enabled"] = self.compute.precision == "fp16"
        return flat


SECTIONS: dict[str, Any] = {name: field.annotation for name, field in RunConfig.model_fields.items()}
KEYS = {key: field for section in SECTIONS.values() for key, field in section.model_fields.items()}


def build_config(
    settings: Settings | Mapping[str, Any], base: Mapping[str, Any] | None = None
) -> tuple[RunConfig, list[str]]:
    """Validate the user's keys, laid over `base`. The list holds notices for the caller to print."""
    if not isinstance(settings, Settings):
        settings = Settings({key.replace("-", "_"): value for key, value in settings.items()}, {}, {})
    report = Report(settings.origins)
    values, inherited = _plain(settings.values), _plain(base or {})
    translate(values, report)
    for key in values:
        if key not in KEYS:
            refuse_unknown(key, KEYS, report)
    for key in sorted(settings.unset - fates.other_keys()):
        if "." not in key and key not in KEYS and key not in settings.origins:
            refuse_unknown(key, KEYS, report)
    values = overlay(values, inherited, settings.unset)
    values = {key: _locate(value) if key.endswith(_PATH_ENDINGS) else value for key, value in values.items()}
    earlier_problems = len(report.problems)
    sections = {name: validate(section, values, report) for name, section in SECTIONS.items()}
    if None in sections.values() or len(report.problems) > earlier_problems:
        report.raise_problems()
    config = RunConfig.model_validate(sections)
    config = config.model_copy(
        update={"model": extend_context(config.model, config.data.seq_length, inherited, report)}
    )
    _cross_check(config, report)
    report.raise_problems()
    return config, report.notices


def missing_for_training(config: RunConfig) -> list[str]:
    data, training = config.data, config.training
    needs = {
        "`seq_length`": data.seq_length,
        "`train_iters` or `train_epochs`": training.train_iters or training.train_epochs,
        "`train_micro_batch_size_per_gpu` or `train_batch_size`": (
            training.train_micro_batch_size_per_gpu or training.train_batch_size
        ),
        "`data_path` or `train_data_paths`": data.data_path or data.train_data_paths,
    }
    return [keys for keys, value in needs.items() if not value]


def check_trainable(config: RunConfig) -> None:
    """Refuse a config that describes a model but not how to train it."""
    report = Report()
    report.problems = [f"training needs {keys}. Add it to a config file." for keys in missing_for_training(config)]
    report.raise_problems()


def _cross_check(config: RunConfig, report: Report) -> None:
    consistency.check_model(config.model, config.data.seq_length, report)
    consistency.check_data(config.data, report)
    consistency.check_training(config.training, config.checkpoint, config.logging, report)
    consistency.check_optimizer(config.optimizer, config.schedule, report)
    consistency.check_launch(config.launch, report)
    feasibility.check_split(config.model, config.parallel, config.data.seq_length, report)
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


def _locate(path: Any) -> Any:
    if isinstance(path, list):
        return [_locate(item) for item in path]
    if not isinstance(path, str):
        return path
    if path.startswith(_PRESET_PREFIX):
        return str(presets_dir() / path.removeprefix(_PRESET_PREFIX))
    return os.path.expanduser(path)
