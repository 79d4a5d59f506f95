"""The base class of the config's sections, and the markers that describe a key.

A key is a pydantic field of a `Section`. Its docstring is its entry in the key reference, and everything else that
Deepy must know about it stands on the field, as `Annotated` markers:

    save: Annotated[str | None, PathKind.OUTPUT, Affects.NOTHING] = None

A key without markers gets the safe treatment: it is always active, and it must stay the same on a resume. A marker must
be on the outermost `Annotated`, so write `Annotated[Count | None, marker]` and not `Annotated[Count, marker] | None`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

_IMPORT_STRING = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")

Count = Annotated[int, Field(ge=1)]
Step = Annotated[int, Field(ge=0)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """An immutable group of config keys, or a block inside one.

    The docstring of a top-level section is its heading in the key reference.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    shared_markers: ClassVar[tuple[object, ...]] = ()
    """Markers for all keys of the class that sets this. They do not extend to the keys that a subclass adds."""

    @classmethod
    def markers_of(cls, key: str) -> list[object]:
        """Return the markers of one of the section's keys, the shared ones first."""
        markers: list[object] = []
        for base in cls.__mro__:
            if issubclass(base, Section) and key in base.model_fields:
                markers += vars(base).get("shared_markers", ())
        return markers + cls.model_fields[key].metadata

    def changed_keys(self, *keys: str) -> list[str]:
        """Return those of `keys` that are not at their default."""
        fields = type(self).model_fields
        return [key for key in keys if getattr(self, key) != fields[key].default]


@dataclass(frozen=True)
class ActiveWhen:
    """Marks a key that has an effect only under a condition.

    If the key is set while the condition is false, the user gets a notice. A model's inactive keys are also left out of
    its architecture. A key may have several of these markers, and the first that fails gives the reason.
    """

    condition: Callable[[Any], object]
    """Takes the key's top-level section, such as the `ModelConfig`, and returns whether the key is active."""
    reason: str | Callable[[Any], str]
    """Why the key is ignored otherwise. A function takes the same section."""
    section: str | None = None
    """The name of the section to pass to both, if that is not the key's own."""
    report_inherited: bool = False
    """Also give the notice when the value is not the user's, but that of a loaded model."""

    def explain(self, section: Section) -> str:
        return self.reason if isinstance(self.reason, str) else self.reason(section)


@dataclass(frozen=True)
class ArchitectureWhen:
    """Marks a key of `ModelConfig` that decides what the model computes only under a condition. There is no notice."""

    condition: Callable[[Any], object]


TRAINING_ONLY = "training only"
"""Marks a key of `ModelConfig` that does not change what the trained weights compute."""
FOLDED = "folded"
"""Marks a key of `ModelConfig` whose whole effect shows in another key's resolved value, as `expansion_factor` does in
`ffn_hidden_size`. Architectures are compared by that other key."""

EXTENDS_CONTEXT = "extends context"
"""Marks a key of the architecture that a new run may change in a loaded model, to extend its context."""


class Affects(Enum):
    """Which part of a run a key influences. Resumes and sweeps decide from this which changes matter."""

    NOTHING = auto()
    """No result depends on it. This covers layouts and kernels, which all compute the same step, and also logging,
    where and when the run saves and stops, and what one launch of the run is allowed to do."""
    START = auto()
    """The checkpoint that the run starts from."""
    INITIAL_WEIGHTS = auto()
    """The weight initialisation, which only step 0 reads."""
    DROPOUT = auto()
    """The dropout masks, which only training draws."""
    LEARNING_RATE = auto()
    """The learning rate of each step. It may change on a resume, unless the rate would jump."""
    MICRO_BATCH = auto()
    """How the global batch is divided into forward passes."""
    UPDATES = auto()
    """Which weights the run arrives at, or when they are evaluated, but not the loss of given weights."""
    ROUNDING = auto()
    """Only the number formats."""
    EVALUATION = auto()
    """Only validation, the test and the evaluation tasks."""


MAY_CHANGE_ON_RESUME = "may change on resume"
"""Marks a key that affects training, and that a half-finished run may change without `allow_config_change`.

Dataset paths need no such marker, nor do keys that affect the learning rate, micro-batch, rounding or evaluation.
"""


class PathKind(Enum):
    """Marks a key that holds a path or a list of paths. `~`, `$NAME` and `preset:` are expanded in all of them."""

    LOCAL = auto()
    """It must be on a disk."""
    DATASET = auto()
    """A dataset, on a disk or in any storage that can be read."""
    MODEL = auto()
    """A model to load, on a disk or in any storage that can be read."""
    OUTPUT = auto()
    """A folder for checkpoints, on a disk or in a bucket that Deepy can write to."""


class ReadBy(Enum):
    """Marks a key that a command reads although it ignores the rest of the key's section."""

    INFERENCE = auto()
    """`generate`, `chat` and `eval`."""
    PRECOMPUTE = auto()
    """`generate` with `text_gen_type: precompute`."""
    DOCTOR = auto()


class IgnoredBy(Enum):
    """Marks a key that a command ignores although it reads the rest of the key's section."""

    INFERENCE = auto()
    TRAIN = auto()
    CHAT = auto()
    EVAL = auto()


class FastPath(Enum):
    """Marks a key that selects a kernel or another fast path, and says whether inference honours it."""

    TRAINING = auto()
    """Inference ignores it, and says so when it loads the model."""
    TRAINING_AND_INFERENCE = auto()


@dataclass(frozen=True)
class Limit:
    """The largest value that a user may give a key, so that a typo costs neither minutes nor all the memory.

    Unlike `Field(le=...)`, it bounds only what is read from a file or the command line, and not a size that Deepy
    derives. docs/configuration.md lists the limits.
    """

    maximum: int


DataPath = Annotated[str | None, PathKind.DATASET]
DataPaths = Annotated[tuple[str, ...] | None, PathKind.DATASET]
HeldOutDataPaths = Annotated[DataPaths, Affects.EVALUATION]


def is_import_string(name: str) -> bool:
    """Return whether `name` has the form `package.module:Class`."""
    return _IMPORT_STRING.fullmatch(name) is not None
