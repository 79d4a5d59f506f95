"""The input's own fields as Parquet columns, and back.

A folder of scores: Parquet files that each appear whole or not at all, and a description of what they score.

What `deepy score` says when it is done.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from pydantic import BaseModel, ValidationError

from megatron.files import atomic_file
from megatron.messages import UserError
from megatron.text.records import is_valid_unicode, to_json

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
    return "text" if isinstance(value, str) and is_valid_unicode(value) else "json"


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
            name = unique_name(name, used)
        columns.append(Column(field=field, name=name, kind=kind, optional=count < records))
    return columns


def unique_name(name: str, used: set[str]) -> str:
    """Adds it to `used`, which holds casefolded names because SQL ignores case."""
    while name.casefold() in used or not name:
        name = f"input_{name}"
    used.add(name.casefold())
    return name


# Parquet readers pass over names that start with an underscore or a dot, so the folder reads as one table.
MANIFEST = "_scores.json"
FORMAT = "deepy-scores"
VERSION = 3
OWN_COLUMNS = {
    "id": pa.int64(),
    "source": pa.string(),
    "split": pa.string(),
    "text": pa.string(),
    "token_count": pa.int32(),
    "counted_tokens": pa.int32(),
    "cut_tokens": pa.int64(),
    "loss": pa.float32(),
    "record": pa.int64(),
    "file": pa.string(),
    "line": pa.int64(),
    "response_start": pa.int64(),
    "record_json": pa.string(),
}
PAIR_COLUMNS = {
    **dict.fromkeys(("margin", "chosen_reward", "rejected_reward"), pa.float32()),
    "raw_margin": pa.float64(),
    "rejected_response": pa.string(),
}
_SINCE_VERSION = {"response_start": 2, "record_json": 2, "raw_margin": 3}
EMBEDDING = "embedding"


class InputEntry(BaseModel):
    name: str
    tokens: str | None = None
    """The absolute prefix, if the input is a `.bin/.idx` dataset."""
    labels: str | None = None
    rejected: "InputEntry | None" = None
    datasets: dict[str, str] = {}
    """All that belong to the input, scored or not, by the kind of their config key. Empty before version 3."""
    digests: dict[str, str] = {}
    """Of each of those."""


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    model: str
    inputs: list[InputEntry]
    fingerprints: dict[str, str]
    """Of `model` (weights and architecture), `input` (records), and `tokens` (ids and labels).

    From version 3 also of `rejected_labels`, and of the `tokenizer` that decodes a dataset's text.
    """
    options: dict[str, Any]
    """All else that decides the rows."""
    columns: list[Column]
    part_samples: list[int]
    """The rows of each file."""

    @property
    def has_pairs(self) -> bool:
        return "reference" in self.options

    @property
    def own_columns(self) -> dict[str, pa.DataType]:
        own = OWN_COLUMNS | PAIR_COLUMNS if self.has_pairs else OWN_COLUMNS
        return {name: kind for name, kind in own.items() if self.version >= _SINCE_VERSION.get(name, 1)}

    def differences(self, other: "Manifest") -> list[str]:
        """Why the rows of `other` cannot join these."""
        found = []
        if self.fingerprints["model"] != other.fingerprints["model"]:
            found.append(f"another model ({self.model})")
        if (self.fingerprints["input"], self.part_samples) != (other.fingerprints["input"], other.part_samples):
            found.append(f"another input ({', '.join(entry.name for entry in self.inputs[:3])}, as it was then)")
        elif not same_tokens(self.fingerprints, other.fingerprints):
            found.append("other tokens or labels for the same input")
        elif self.fingerprints.get("tokenizer") not in (None, other.fingerprints.get("tokenizer")):
            found.append("another tokenizer")
        changed = [key for key, value in self.options.items() if other.options.get(key) != value]
        return found or [f"another {key} ({str(self.options[key])[:80]})" for key in changed]


def same_tokens(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Of two sets of fingerprints, as far as both were recorded."""
    return all(first[key] == second[key] for key in ("tokens", "rejected_labels") if key in first and key in second)


def part_path(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06d}.parquet"


def write_part(folder: Path, number: int, table: pa.Table) -> None:
    with atomic_file(part_path(folder, number)) as file:
        parquet.write_table(table, file, compression="zstd", use_dictionary=["source", "split", "file"])


def start_or_resume(folder: Path, manifest: Manifest) -> list[int]:
    """Returns the parts that are still to be scored."""
    if (folder / MANIFEST).exists():
        stored = read_manifest(folder)
        if differences := stored.differences(manifest):
            raise UserError(f"{folder} holds scores from {' and '.join(differences)}.\nChoose another --output.")
        for draft in folder.glob(".*.partial"):
            draft.unlink(missing_ok=True)
        if stored.version == VERSION and stored.inputs != manifest.inputs:
            # The same tokens have moved, or have other companions. A filtered dataset is copied from these.
            _write_manifest(folder, stored.model_copy(update={"inputs": manifest.inputs}))
        return missing_parts(folder, manifest)
    if folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
        raise UserError(f"{folder} holds something other than scores. Give --output a new or empty folder.")
    _write_manifest(folder, manifest)
    return list(range(len(manifest.part_samples)))


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    with atomic_file(folder / MANIFEST) as file:
        file.write(json.dumps(manifest.model_dump(), indent=1).encode())


def missing_parts(folder: Path, manifest: Manifest) -> list[int]:
    def rows(number: int) -> int | None:
        try:
            return parquet.read_metadata(part_path(folder, number)).num_rows
        except (OSError, pa.ArrowException):
            return None

    return [number for number, samples in enumerate(manifest.part_samples) if rows(number) != samples]


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(f"{folder} is not a folder of scores: it has no {MANIFEST}. Make one with `deepy score`.")
    try:
        content = json.loads(path.read_bytes())
        if content["format"] == FORMAT and content["version"] > VERSION:
            raise UserError(f"{folder} has score format {content['version']}, and this Deepy reads {VERSION}. Upgrade.")
        manifest = Manifest.model_validate(content)
        if manifest.format == FORMAT and manifest.fingerprints.keys() >= {"model", "input", "tokens"}:
            return manifest
    except (OSError, ValueError, TypeError, KeyError, ValidationError):
        pass
    raise UserError(f"{path} is damaged. Restore it, or run `deepy score` again into another folder.")


class ScoreFolder:
    """The result of a finished `deepy score`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self.samples = sum(self.manifest.part_samples)
        if missing := missing_parts(path, self.manifest):
            raise UserError(
                f"{path} is not complete: {len(missing):,} of its {len(self.manifest.part_samples):,} files are "
                f"missing or damaged, such as {part_path(path, missing[0]).name}.\n"
                "Run the same `deepy score` command again, and it will write only those."
            )

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """One file at a time, in order of id."""
        for number in range(len(self.manifest.part_samples)):
            path = part_path(self.path, number)
            try:
                table = parquet.ParquetFile(path).read(columns, use_threads=False)
                yield table if columns is None else table.select(columns)
            except (OSError, KeyError, pa.ArrowException) as error:
                raise UserError(f"{path} is damaged: {error}\nDelete it, and run `deepy score` again.") from None

    def read(self, columns: Sequence[str]) -> pa.Table:
        return pa.concat_tables(self.tables(columns))


def summarise(scores: ScoreFolder, bad_records: int) -> str:
    counts: Counter[str] = Counter()
    splits: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for table in scores.tables(["split", "token_count", "counted_tokens", "cut_tokens", "loss"]):
        split, tokens, counted, cut, loss = (column.to_numpy() for column in table.columns)
        counts.update(
            tokens=int(tokens.sum()),
            cut=int((cut > 0).sum()),
            cut_tokens=int(cut.sum()),
            uncounted=int((counted == 0).sum()),
            not_finite=int(((counted > 0) & ~np.isfinite(loss)).sum()),
        )
        for name in dict.fromkeys(split[counted > 0]):
            rows = (split == name) & (counted > 0)
            splits[name] += rows.sum(), counted[rows].sum(), loss[rows].astype(np.float64) @ counted[rows]
    lines = [f"{scores.path}: {scores.samples:,} samples, {counts['tokens']:,} tokens"]
    for name, (samples, counted, total) in splits.items():
        over = f"  {name}: loss {total / counted:.4f} over {counted:,.0f} tokens of {samples:,.0f} samples"
        lines.append(_describe_pairs(scores, name) if scores.manifest.has_pairs else over)
    length = scores.manifest.options["max_length"]
    remarks = [
        (counts["cut"], f"Cut to {length:,} tokens: {counts['cut']:,} samples by {counts['cut_tokens']:,} tokens"),
        (counts["uncounted"], f"No token to count, so no loss: {counts['uncounted']:,} samples"),
        (counts["not_finite"], f"The loss is not finite: {counts['not_finite']:,} samples"),
        (bad_records, f"Left out: {bad_records:,} bad records"),
    ]
    return "\n".join([*lines, *(remark for count, remark in remarks if count)])


def _describe_pairs(scores: ScoreFolder, split: str) -> str:
    splits, loss, margin = (column.to_numpy() for column in scores.read(["split", "loss", "margin"]).columns)
    rows = (splits == split) & np.isfinite(loss)
    figures = (
        f"loss {loss[rows].mean():.4f}, margin {margin[rows].mean():.4f}, accuracy {(margin[rows] > 0).mean():.1%}"
    )
    return f"  {split}: {figures} over {rows.sum():,} pairs"
