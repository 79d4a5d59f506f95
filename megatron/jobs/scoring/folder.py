"""The format of a folder of scores, for writing and for reading.

The folder holds one Parquet file for each part of the input, and a JSON manifest of what was scored and how. The
manifest is written first, and each file appears whole or not at all, so a job can tell what it has left to do.

A row has Deepy's own columns, the embedding, and a column for each field of the input's records. The fields of
`Manifest`, `InputEntry` and `Column` are stored by name.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from pydantic import BaseModel, ValidationError

from megatron.files import atomic_file
from megatron.messages import UserError
from megatron.text.records import is_valid_unicode, to_json

# Parquet readers skip names that start with an underscore or a dot, so the folder reads as one table.
MANIFEST = "_scores.json"
FORMAT = "deepy-scores"
VERSION = 3
EMBEDDING = "embedding"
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
    "margin": pa.float32(),
    "chosen_reward": pa.float32(),
    "rejected_reward": pa.float32(),
    "raw_margin": pa.float64(),
    "rejected_response": pa.string(),
}
_ADDED_IN_VERSION = {"response_start": 2, "record_json": 2, "raw_margin": 3}
_ARROW_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "number": pa.float64()}
_MAX_EXACT_INTEGER = 1 << 53  # in a float64

Kind = Literal["null", "bool", "int", "float", "number", "text", "json"]
"""A field's type. `number` mixes integers with floats. `json` is text that encodes lists, objects or mixed types."""
FieldCounts = dict[str, tuple[Kind, int]]
"""Each field's kind, and how many records have it."""


class Column(BaseModel):
    """The Parquet column that holds one field of the input's records."""

    field: str
    """Its name in the input."""
    name: str
    kind: Kind
    optional: bool
    """Whether some records lack the field."""

    @property
    def type(self) -> pa.DataType:
        return _ARROW_TYPES.get(self.kind, pa.string())

    def stored(self, fields: Mapping[str, Any]) -> Any:
        """Return the column's value for a record with these fields."""
        value = fields.get(self.field)
        if value is None:
            return None
        if self.kind == "json":
            return to_json(value)
        if self.kind == "number":
            return float(value)
        return value

    def restored(self, value: Any) -> Any:
        """Return the field's value for one of the column's."""
        if value is None:
            return None
        if self.kind == "json":
            return json.loads(value)
        if self.kind == "number" and value.is_integer():
            return int(value)
        return value


class InputEntry(BaseModel):
    """One source of the scored samples."""

    name: str
    tokens: str | None = None
    """The absolute prefix, if the input is a `.bin/.idx` dataset."""
    labels: str | None = None
    rejected: "InputEntry | None" = None
    datasets: dict[str, str] = {}
    """All datasets that belong to the input, scored or not, by the kind of their config key. Empty before version 3."""
    digests: dict[str, str] = {}
    """The digest of each of those."""


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    model: str
    inputs: list[InputEntry]
    fingerprints: dict[str, str]
    """Hashes of the `model` (weights and architecture), the `input` (records), and its `tokens` (ids and labels).

    From version 3 also of the `rejected_labels`, and of the `tokenizer` that decodes a dataset's text.
    """
    options: dict[str, Any]
    """Everything else that decides the rows."""
    columns: list[Column]
    part_samples: list[int]
    """The number of rows in each file."""

    @property
    def has_pairs(self) -> bool:
        return "reference" in self.options

    @property
    def own_columns(self) -> dict[str, pa.DataType]:
        """Deepy's own columns, as far as this folder's version has them."""
        columns = dict(OWN_COLUMNS)
        if self.has_pairs:
            columns |= PAIR_COLUMNS
        return {name: type_ for name, type_ in columns.items() if self.version >= _ADDED_IN_VERSION.get(name, 1)}

    def differences(self, other: "Manifest") -> list[str]:
        """Return the reasons why the rows of `other` cannot join these, as phrases for a message."""
        reasons = []
        if self.fingerprints["model"] != other.fingerprints["model"]:
            reasons.append(f"another model ({self.model})")
        if self.fingerprints["input"] != other.fingerprints["input"] or self.part_samples != other.part_samples:
            names = ", ".join(entry.name for entry in self.inputs[:3])
            reasons.append(f"another input ({names}, as it was then)")
        elif not same_tokens(self.fingerprints, other.fingerprints):
            reasons.append("other tokens or labels for the same input")
        elif self.fingerprints.get("tokenizer") not in (None, other.fingerprints.get("tokenizer")):
            reasons.append("another tokenizer")
        if reasons:
            return reasons
        for key, value in self.options.items():
            if other.options.get(key) != value:
                reasons.append(f"another {key} ({str(value)[:80]})")
        return reasons


class ScoreFolder:
    """Reads the result of a finished `deepy score`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self.samples = sum(self.manifest.part_samples)
        missing = missing_parts(path, self.manifest)
        if missing:
            raise UserError(
                f"{path} is not complete: {len(missing):,} of its {len(self.manifest.part_samples):,} files are "
                f"missing or damaged, such as {part_path(path, missing[0]).name}.\n"
                "Run the same `deepy score` command again, and it will write only those."
            )

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield one file's table at a time, in order of id."""
        for number in range(len(self.manifest.part_samples)):
            path = part_path(self.path, number)
            try:
                table = parquet.ParquetFile(path).read(columns, use_threads=False)
                yield table if columns is None else table.select(columns)
            except (OSError, KeyError, pa.ArrowException) as error:
                raise UserError(f"{path} is damaged: {error}\nDelete it, and run `deepy score` again.") from None

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Return these columns of all files as one table."""
        return pa.concat_tables(self.tables(columns))


def start_or_resume(folder: Path, manifest: Manifest) -> list[int]:
    """Write the manifest to a new folder, or check it against the stored one. Return the parts still to be scored."""
    if not (folder / MANIFEST).exists():
        if folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
            raise UserError(f"{folder} holds something other than scores. Give --output a new or empty folder.")
        _write_manifest(folder, manifest)
        return list(range(len(manifest.part_samples)))

    stored = read_manifest(folder)
    differences = stored.differences(manifest)
    if differences:
        raise UserError(f"{folder} holds scores from {' and '.join(differences)}.\nChoose another --output.")
    for draft in folder.glob(".*.partial"):
        draft.unlink(missing_ok=True)
    if stored.version == VERSION and stored.inputs != manifest.inputs:
        # The same tokens have moved, or have other companions. A filtered dataset is copied from these paths.
        _write_manifest(folder, stored.model_copy(update={"inputs": manifest.inputs}))
    return missing_parts(folder, manifest)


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


def same_tokens(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Return whether two manifests' fingerprints agree on the tokens and labels, as far as both recorded them."""
    return all(first[key] == second[key] for key in ("tokens", "rejected_labels") if key in first and key in second)


def part_path(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06d}.parquet"


def write_part(folder: Path, number: int, table: pa.Table) -> None:
    with atomic_file(part_path(folder, number)) as file:
        parquet.write_table(table, file, compression="zstd", use_dictionary=["source", "split", "file"])


def missing_parts(folder: Path, manifest: Manifest) -> list[int]:
    """Return the parts whose file is absent, unreadable, or has the wrong number of rows."""

    def count_rows(number: int) -> int | None:
        try:
            return parquet.read_metadata(part_path(folder, number)).num_rows
        except (OSError, pa.ArrowException):
            return None

    return [number for number, samples in enumerate(manifest.part_samples) if count_rows(number) != samples]


def kind_of(value: Any) -> Kind:
    """Return the kind of column that holds `value` exactly."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int) and abs(value) <= _MAX_EXACT_INTEGER:
        return "int"
    if isinstance(value, float):
        return "float"
    if isinstance(value, str) and is_valid_unicode(value):
        return "text"
    return "json"


def count_field(fields: FieldCounts, name: str, kind: Kind, count: int = 1) -> None:
    """Add `count` records that have a field of this kind to `fields`."""
    known_kind, known_count = fields.get(name, ("null", 0))
    fields[name] = (_common_kind(known_kind, kind), known_count + count)


def plan_columns(fields: FieldCounts, num_records: int, taken: Iterable[str], shared: Sequence[str]) -> list[Column]:
    """Return a column for each field.

    A field whose name is `taken` becomes `input_<name>`. One in `shared` holds what Deepy's column of that name holds,
    so it is not stored twice, provided that it is text in every record.
    """
    used = {name.casefold() for name in taken}
    columns = []
    for field, (kind, count) in fields.items():
        name = field.encode(errors="replace").decode()
        if not (field in shared and kind == "text" and count == num_records):
            name = unique_name(name, used)
        columns.append(Column(field=field, name=name, kind=kind, optional=count < num_records))
    return columns


def unique_name(name: str, used: set[str]) -> str:
    """Prefix `name` until it is not in `used`, and add it. `used` holds casefolded names, because SQL ignores case."""
    while name.casefold() in used or not name:
        name = f"input_{name}"
    used.add(name.casefold())
    return name


def restore_record(columns: Sequence[Column], row: Mapping[str, Any]) -> str:
    """Return a row's input record as JSON, as far as the columns hold it.

    They cannot tell a null from a missing field or 1.0 from 1, and do not keep the order of the fields. Where that
    changes a record, its row has the original in `record_json`.
    """
    record = {}
    for column in columns:
        value = row[column.name]
        if value is not None or not column.optional:
            record[column.field] = column.restored(value)
    return to_json(record)


@dataclass
class _SplitTotals:
    samples: int = 0
    counted_tokens: int = 0
    loss_sum: float = 0.0


def summarise(scores: ScoreFolder, bad_records: int) -> str:
    """Return what `deepy score` prints when it is done: each split's mean loss, and what was truncated or left out."""
    counts: Counter[str] = Counter()
    splits: dict[str, _SplitTotals] = defaultdict(_SplitTotals)
    for table in scores.tables(["split", "token_count", "counted_tokens", "cut_tokens", "loss"]):
        split, tokens, counted, truncated, loss = (column.to_numpy() for column in table.columns)
        has_loss = counted > 0
        counts.update(
            tokens=int(tokens.sum()),
            truncated=int((truncated > 0).sum()),
            truncated_tokens=int(truncated.sum()),
            without_loss=int((counted == 0).sum()),
            not_finite=int((has_loss & ~np.isfinite(loss)).sum()),
        )
        for name in dict.fromkeys(split[has_loss]):
            rows = (split == name) & has_loss
            splits[name].samples += int(rows.sum())
            splits[name].counted_tokens += int(counted[rows].sum())
            splits[name].loss_sum += float(loss[rows].astype(np.float64) @ counted[rows])

    lines = [f"{scores.path}: {scores.samples:,} samples, {counts['tokens']:,} tokens"]
    for name, totals in splits.items():
        if scores.manifest.has_pairs:
            lines.append(_summarise_pairs(scores, name))
        else:
            mean = totals.loss_sum / totals.counted_tokens
            lines.append(
                f"  {name}: loss {mean:.4f} over {totals.counted_tokens:,} tokens of {totals.samples:,} samples"
            )
    if counts["truncated"]:
        length = scores.manifest.options["max_length"]
        lines.append(
            f"Cut to {length:,} tokens: {counts['truncated']:,} samples by {counts['truncated_tokens']:,} tokens"
        )
    if counts["without_loss"]:
        lines.append(f"No token to count, so no loss: {counts['without_loss']:,} samples")
    if counts["not_finite"]:
        lines.append(f"The loss is not finite: {counts['not_finite']:,} samples")
    if bad_records:
        lines.append(f"Left out: {bad_records:,} bad records")
    return "\n".join(lines)


def _summarise_pairs(scores: ScoreFolder, name: str) -> str:
    split, loss, margin = (column.to_numpy() for column in scores.read(["split", "loss", "margin"]).columns)
    rows = (split == name) & np.isfinite(loss)
    accuracy = (margin[rows] > 0).mean()
    figures = f"loss {loss[rows].mean():.4f}, margin {margin[rows].mean():.4f}, accuracy {accuracy:.1%}"
    return f"  {name}: {figures} over {rows.sum():,} pairs"


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    with atomic_file(folder / MANIFEST) as file:
        file.write(json.dumps(manifest.model_dump(), indent=1).encode())


def _common_kind(first: Kind, second: Kind) -> Kind:
    """Return the kind of column that holds values of both kinds."""
    if first in (second, "null"):
        return second
    if second == "null":
        return first
    if {first, second} <= {"int", "float", "number"}:
        return "number"
    return "json"
