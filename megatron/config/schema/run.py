"""All sections together, and the keys that they hold."""

import types
from collections.abc import Iterator
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from megatron.config.schema.base import Section
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.data import DataConfig, TokenizerConfig
from megatron.config.schema.inference import EvaluationConfig, GenerationConfig
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import LaunchConfig, ParallelConfig
from megatron.config.schema.training import (
    CheckpointConfig,
    LoggingConfig,
    OptimizerConfig,
    ScheduleConfig,
    TrainingConfig,
)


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


def allowed_types(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation allows."""
    if get_origin(annotation) is Annotated:
        yield from allowed_types(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from allowed_types(member)
    else:
        yield annotation


def nested_section(annotation: Any) -> type[Section] | None:
    for kind in allowed_types(annotation):
        if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section):
            return kind
    return None


def _with_nested(fields: dict[str, FieldInfo]) -> Iterator[tuple[str, FieldInfo]]:
    for key, field in fields.items():
        yield key, field
        if block := nested_section(field.annotation):
            yield from ((f"{key}.{name}", inner) for name, inner in _with_nested(block.model_fields))


SECTIONS: dict[str, Any] = {name: field.annotation for name, field in RunConfig.model_fields.items()}
KEYS = {key: field for section in SECTIONS.values() for key, field in section.model_fields.items()}
DOTTED_KEYS = dict(_with_nested(KEYS))
