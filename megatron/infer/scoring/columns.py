"""The input's own fields as Parquet columns, and back."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel

from megatron.text.records import is_unicode, to_json

Kind = Literal["null", "bool", "int", "float", "number", "text", "json"]
"""`number` mixes whole numbers with others. `json` is text that encodes lists, objects or values of mixed types."""

_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "number": pa.float64()}
_EXACT_IN_A_FLOAT = 1 << 53


class Column(BaseModel):
    field: str
    """Its name in the input."""
    name: str
    kind: Kind
    optional: bool
    """Some records lack the field."""

    @property
    def type(self) -> pa.DataType:
        return _TYPES.get(self.kind, pa.string())

    def stored(self, fields: Mapping[str, Any]) -> Any:
        value = fields.get(self.field)
        if value is None or self.kind not in ("json", "number"):
            return value
        return to_json(value) if self.kind == "json" else float(value)

    def restored(self, value: Any) -> Any:
        if value is not None and self.kind == "json":
            return json.loads(value)
        return int(value) if value is not None and self.kind == "number" and value.is_integer() else value


def restore_record(columns: Sequence[Column], row: Mapping[str, Any]) -> str:
    """As JSON. Columns cannot tell a null from a missing field or 1.0 from 1, and do not keep the fields' order."""
    present = [column for column in columns if row[column.name] is not None or not column.optional]
    return to_json({column.field: column.restored(row[column.name]) for column in present})


def kind_of(value: Any) -> Kind:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if abs(value) <= _EXACT_IN_A_FLOAT else "json"
    if isinstance(value, float):
        return "float"
    return "text" if isinstance(value, str) and is_unicode(value) else "json"


def common_kind(first: Kind, second: Kind) -> Kind:
    if first == second or "null" in (first, second):
        return second if first == "null" else first
    return "number" if {first, second} <= {"int", "float", "number"} else "json"


def plan_columns(
    fields: Mapping[str, tuple[Kind, int]], records: int, taken: Iterable[str], shared: Sequence[str]
) -> list[Column]:
    """A column for each field, given its kind and how many records have it.

    A field with a name in `taken` becomes `input_<name>`. Those in `shared` say what the column of that name says.
    """
    used = {name.casefold() for name in taken}
    columns = []
    for field, (kind, count) in fields.items():
        name = field.encode(errors="replace").decode()
        if not (field in shared and kind == "text" and count == records):
            name = free_name(name, used)
        columns.append(Column(field=field, name=name, kind=kind, optional=count < records))
    return columns


def free_name(name: str, used: set[str]) -> str:
    """Adds it to `used`, which holds casefolded names because SQL ignores case."""
    while name.casefold() in used or not name:
        name = f"input_{name}"
    used.add(name.casefold())
    return name
