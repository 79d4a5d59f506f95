"""`RunConfig`, which holds all sections, and the indexes of their keys and markers.

Config files are flat, so a key's name is unique across sections. A key inside a block has a dotted name, such as
`optimizer.params.lr`.
"""

import types
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from megatron.config.schema.base import Limit, PathKind, Section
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

_Marker = TypeVar("_Marker")


class RunConfig(Section):
    """The whole validated config. `build_config` makes one from flat keys."""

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
        """Return every key with its value, in JSON's types. `build_config` accepts the result."""
        flat: dict[str, Any] = {}
        for section in self.model_dump(mode="json").values():
            flat.update(section)
        flat["fp16"]["enabled"] = self.compute.precision == "fp16"
        return flat


def keys_with(*markers: object) -> frozenset[str]:
    """Return the dotted names of the keys that have any of these markers."""
    return frozenset(key for key, own in _MARKERS.items() if any(marker in own for marker in markers))


def markers_of_type(key: str, marker_type: type[_Marker]) -> list[_Marker]:
    """Return the markers of one class that a dotted key has."""
    return [marker for marker in _MARKERS[key] if isinstance(marker, marker_type)]


def allowed_types(annotation: Any) -> Iterator[Any]:
    """Yield the members of an annotation, with unions and `Annotated` unwrapped."""
    if get_origin(annotation) is Annotated:
        yield from allowed_types(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from allowed_types(member)
    else:
        yield annotation


def nested_section(annotation: Any) -> type[Section] | None:
    """Return the class of the block that a key with this annotation holds, or None if it holds no block."""
    for kind in allowed_types(annotation):
        if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section):
            return kind
    return None


def _walk(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo, list[object]]]:
    """Yield the dotted name, the field and the markers of each key in a section and in its blocks."""
    for name, field in section.model_fields.items():
        yield prefix + name, field, section.markers_of(name)
        block = nested_section(field.annotation)
        if block:
            yield from _walk(block, f"{prefix}{name}.")


SECTIONS: dict[str, Any] = {name: field.annotation for name, field in RunConfig.model_fields.items()}
"""The class of each section, by its name in `RunConfig`."""
DOTTED_KEYS: dict[str, FieldInfo] = {}
"""The field of every key, including those inside blocks."""
SECTION_OF: dict[str, str] = {}
"""The name of the section that each dotted key belongs to."""
_MARKERS: dict[str, list[object]] = {}
for _name, _section in SECTIONS.items():
    for _key, _field, _markers in _walk(_section):
        DOTTED_KEYS[_key] = _field
        SECTION_OF[_key] = _name
        _MARKERS[_key] = _markers

KEYS = {key: field for key, field in DOTTED_KEYS.items() if "." not in key}
"""The field of every top-level key."""
PATH_KEYS = keys_with(*PathKind)
LIMITS = {key: limit.maximum for key in DOTTED_KEYS for limit in markers_of_type(key, Limit)}
