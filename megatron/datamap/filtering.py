"""Writes chosen samples back out in the form that they came in."""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from megatron.config.preference_checks import CHOSEN_END, REJECTED_END
from megatron.data.description import LABELS_END, TOKENS_END, joint_description, write_description
from megatron.data.indexed import IndexedWriter, dataset_exists
from megatron.files import replacing
from megatron.infer.scoring.census import PartFacts, describe_part, fingerprint
from megatron.infer.scoring.columns import restore_record
from megatron.infer.scoring.folder import InputEntry, ScoreFolder
from megatron.infer.scoring.parts import DatasetInput, numbered_parts
from megatron.messages import UserError, notice


def check_destination(scores: ScoreFolder, path: Path) -> None:
    """Nothing is overwritten, least of all the input."""
    raw = scores.manifest.inputs[0].tokens is None
    if raw and path.suffix != ".jsonl":
        raise UserError(f"--filtered {path}: records are written as JSON Lines, so give a name that ends in .jsonl.")
    datasets = [name for prefix in _prefixes(scores, path) for name in (prefix, _label_prefix(prefix))]
    if path.exists() if raw else any(map(dataset_exists, datasets)):
        raise UserError(f"--filtered {path} exists. Choose another name, or delete it first.")


def write_filtered(scores: ScoreFolder, keep: np.ndarray, path: Path) -> str:
    """`keep` has an entry for each row of the scores. Returns a line that says what was written."""
    if scores.manifest.inputs[0].tokens is None:
        return _write_records(scores, keep, path)
    try:
        return _write_datasets(scores, keep, path)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error}\nChoose another place, or make room there.") from None


def _write_records(scores: ScoreFolder, keep: np.ndarray, path: Path) -> str:
    """A record that made several samples stays only if all of them do."""
    records = scores.read(["record"])["record"].to_numpy()
    wanted = ~np.isin(records, records[~keep]) & (np.diff(records, prepend=-1) > 0)
    columns, start = scores.manifest.columns, 0
    exact = "record_json" in scores.manifest.own_columns
    with replacing(path) as file:
        for table in scores.tables([column.name for column in columns] + ["record_json"] * exact):
            for row in table.filter(wanted[start : start + len(table)]).to_pylist():
                file.write(f"{(exact and row['record_json']) or restore_record(columns, row)}\n".encode())
            start += len(table)
    if split := len(np.intersect1d(records[keep], records[~keep])):
        notice(f"{split:,} records are left out because only some of their samples meet the conditions.")
    if not exact and (optional := [column.field for column in columns if column.optional]):
        notice(
            f"{scores.path} is of format 1, which cannot tell a null from a missing field, so a null in "
            f"{', '.join(optional[:5])} is left out. To keep nulls, score again."
        )
    return f"{path}: {wanted.sum():,} of {len(np.unique(records)):,} records"


def _prefixes(scores: ScoreFolder, path: Path) -> list[str]:
    stem = str(path).removesuffix(CHOSEN_END)
    return [stem + CHOSEN_END, stem + REJECTED_END] if scores.manifest.has_pairs else [str(path)]


def _label_prefix(prefix: str) -> str:
    return prefix.removesuffix(TOKENS_END) + LABELS_END


def _write_datasets(scores: ScoreFolder, keep: np.ndarray, path: Path) -> str:
    """Documents are copied whole from the input, whatever was cut off them for scoring."""
    inputs = list(map(_opened, scores.manifest.inputs))
    labelled = any(given.labels is not None for given in inputs)
    description = joint_description([entry.tokens or "" for entry in scores.manifest.inputs])
    dtype = np.result_type(*(side.tokens.dtype for given in inputs for side in (given, given.rejected) if side))
    prefixes, digests, start = _prefixes(scores, path), [], 0
    with ExitStack() as stack:
        tokens = [stack.enter_context(IndexedWriter(prefix, dtype)) for prefix in prefixes]
        labels = [stack.enter_context(IndexedWriter(_label_prefix(prefix), "<i4")) for prefix in prefixes if labelled]
        for number, (_, part) in numbered_parts(inputs):
            samples = describe_part(part, facts := PartFacts(number, 0), 0)
            digests.append(facts.token_digest + facts.label_digest)
            for position in np.flatnonzero(keep[start : start + len(samples)]):
                for at, side in enumerate(samples[position].sides):
                    tokens[at].add(side.tokens)
                    if labelled:
                        labels[at].add(side.tokens if side.labels is None else side.labels)
            start += len(samples)
        if fingerprint(digests) != scores.manifest.fingerprints["tokens"]:
            names = ", ".join(os.path.basename(given.name) for given in inputs[:3])
            raise UserError(f"{names} has changed since it was scored, so nothing was written. Score it again.")
    for prefix in prefixes:
        write_description(prefix, description)
    beside = f", and their labels in {_label_prefix(prefixes[0])}" if labelled else ""
    return f"{prefixes[0]}: {keep.sum():,} of {len(keep):,} documents{beside}"


def _opened(entry: InputEntry) -> DatasetInput:
    return DatasetInput(entry.tokens or "", entry.labels, _opened(entry.rejected) if entry.rejected else None)
