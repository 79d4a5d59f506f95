"""The base of every group of settings."""

import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Step = Annotated[int, Field(ge=0)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
# Marks a field of ModelConfig that has no bearing on what the trained weights compute.
TRAINING_ONLY = "training only"

_IMPORT_STRING = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


class Section(BaseModel):
    """Each field is a config key, and its docstring is that key's entry in the key reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


def is_import_string(name: str) -> bool:
    """Return whether `name` has the form `package.module:Class`."""
    return _IMPORT_STRING.fullmatch(name) is not None
