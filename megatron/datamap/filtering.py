"""Writes chosen samples back out in the form that they came in, and keeps held-out ones apart."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from megatron.config.schema.objectives import CHOSEN_END, REJECTED_END, REWARDS_END
from megatron.data.description import TOKENS_END, labels_prefix, merge_descriptions, write_description
from megatron.data.digests import dataset_digest
from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.files import atomic_file
from megatron.jobs.scoring.folder import InputEntry, ScoreFolder, restore_record
from megatron.jobs.scoring.inputs import DatasetSource, enumerate_parts, find_companions
from megatron.jobs.scoring.scan import UNKNOWN, UNUSED, PartStats, fingerprint, scan_part
from megatron.messages import UserError, notice
from megatron.text.splits import split_by_name

_SPLITS = ("train", "valid", "test")
_TOKENS_OF_LABELS = {"label_data": "data", "neg_label_data": "neg_data"}


def check_destination(scores: ScoreFolder, path: Path) -> None:
    """Nothing is overwritten, least of all the input."""
    if _is_raw(scores):
        if path.suffix != ".jsonl":
            raise UserError(
                f"--filtered {path}: records are written as JSON Lines, so give a name that ends in .jsonl."
            )
        names = list(_destinations(scores, path)[1].values())
    else:
        has_pairs = _has_pairs(scores)
        stems = _destinations(scores, path)[1].values()
        prefixes = [prefix for stem in stems for prefix in _prefixes(stem, has_pairs).values()]
        names = [prefix + end for prefix in prefixes for end in (".bin", ".idx")]
    if taken := next(filter(os.path.lexists, names), None):
        raise UserError(
            f"--filtered {path} would write {taken}, which exists. Choose another name, or delete it first."
        )


def write_filtered(scores: ScoreFolder, keep: np.ndarray, path: Path) -> str:
    """`keep` has an entry for each row of the scores. Returns lines that say what was written."""
    splits, names = _destinations(scores, path)
    if _is_raw(scores):
        keep = _whole_records(scores, keep)
        write = _write_records
    else:
        _check_unchanged(scores)
        write = _write_datasets
    lines = []
    for split, name in names.items():
        rows = splits == split
        if not (keep & rows).any():
            continue
        try:
            line = write(scores, keep & rows, rows, name)
        except OSError as error:
            raise UserError(f"{name} cannot be written: {error}\nChoose another place, or make room there.") from None
        lines.append(line if len(names) == 1 else f"{line} ({_SPLITS[split]})")
    return "\n".join(lines)


def _is_raw(scores: ScoreFolder) -> bool:
    return scores.manifest.inputs[0].tokens is None


def _destinations(scores: ScoreFolder, path: Path) -> tuple[np.ndarray, dict[int, str]]:
    """Each row's split, as its place in `_SPLITS`, and where each split goes. A lone one goes to `path`."""
    table = scores.read(["record", "split", "file"])
    records = table["record"].to_numpy()
    known = table["split"].to_numpy()
    files = table["file"].combine_chunks().dictionary_encode()
    file_numbers = files.indices.to_numpy()
    known = _with_unused_placed(known, file_numbers)
    # Where the model does not tell the split, the name of a file such as test.jsonl does.
    named = np.array([split_by_name(_without_key(file)) for file in files.dictionary.to_pylist()], object)
    known = np.where(known == UNKNOWN, named[file_numbers], known)
    splits = np.select([known == "valid", known == "test"], [1, 2], 0)
    # A record of several samples is written once. It is held out if any of them is.
    of_record = np.zeros(records.max() + 1, np.int64)
    np.maximum.at(of_record, records, splits)
    splits = of_record[records]
    present = np.unique(splits).tolist()
    if len(present) == 1:
        return splits, {present[0]: str(path)}
    return splits, {split: _held_out_name(scores, path, _SPLITS[split]) if split else str(path) for split in present}


def _with_unused_placed(splits: np.ndarray, files: np.ndarray) -> np.ndarray:
    """A record that no split holds goes with the sample before it in its file, or else with the one after it."""
    used = np.flatnonzero(splits != UNUSED)
    following = used.searchsorted(np.arange(len(splits)), "right")
    before = used[np.maximum(following - 1, 0)]
    after = used[np.minimum(following, len(used) - 1)]
    return np.select([files[before] == files, files[after] == files], [splits[before], splits[after]], UNKNOWN)


def _without_key(name: str) -> str:
    """`deepy preprocess` writes PREFIX_KEY_document."""
    return re.sub(rf"_(text|messages|conversations?|chosen){TOKENS_END}$", "", name).removesuffix(TOKENS_END)


def _held_out_name(scores: ScoreFolder, path: Path, split: str) -> str:
    if _is_raw(scores):
        return str(path.with_name(f"{path.stem}_{split}.jsonl"))
    name = str(path)
    end = next((end for end in (CHOSEN_END, TOKENS_END) if name.endswith(end)), "")
    return f"{name.removesuffix(end)}_{split}{end}"


def _whole_records(scores: ScoreFolder, keep: np.ndarray) -> np.ndarray:
    """A record that made several samples stays only if all of them do."""
    records = scores.read(["record"])["record"].to_numpy()
    whole = ~np.isin(records, records[~keep])
    if not whole.any():
        raise UserError("No record meets the conditions with all of its samples, so nothing was written.")
    if partly := len(np.unique(records[keep & ~whole])):
        notice(f"{partly:,} records are left out because only some of their samples meet the conditions.")
    optional = [column.field for column in scores.manifest.columns if column.optional]
    if optional and "record_json" not in scores.manifest.own_columns:
        notice(
            f"{scores.path} is of format 1, which cannot tell a null from a missing field, so a null in "
            f"{', '.join(optional[:5])} is left out. To keep nulls, score again."
        )
    return whole


def _write_records(scores: ScoreFolder, keep: np.ndarray, among: np.ndarray, name: str) -> str:
    first_of_record = np.diff(scores.read(["record"])["record"].to_numpy(), prepend=-1) > 0
    wanted = keep & first_of_record
    columns = scores.manifest.columns
    names = [column.name for column in columns]
    exact = "record_json" in scores.manifest.own_columns
    start = 0
    with atomic_file(Path(name)) as file:
        for table in scores.tables([*names, "record_json"] if exact else names):
            for row in table.filter(wanted[start : start + len(table)]).to_pylist():
                file.write(f"{(exact and row['record_json']) or restore_record(columns, row)}\n".encode())
            start += len(table)
    return f"{name}: {wanted.sum():,} of {(among & first_of_record).sum():,} records"


def _datasets(entry: InputEntry) -> dict[str, str]:
    """Scores before version 3 name only what was scored."""
    return entry.datasets or find_companions(_opened(entry))


def _opened(entry: InputEntry) -> DatasetSource:
    return DatasetSource(entry.tokens or "", entry.labels, _opened(entry.rejected) if entry.rejected else None)


def _has_pairs(scores: ScoreFolder) -> bool:
    return all("neg_data" in _datasets(entry) for entry in scores.manifest.inputs)


def _prefixes(name: str, has_pairs: bool) -> dict[str, str]:
    """For each kind of dataset, the name under which training looks for it."""
    prefixes = {"data": name}
    if has_pairs:
        stem = name.removesuffix(CHOSEN_END)
        prefixes = {"data": stem + CHOSEN_END, "neg_data": stem + REJECTED_END}
    for labels, tokens in _TOKENS_OF_LABELS.items():
        if tokens in prefixes:
            prefixes[labels] = labels_prefix(prefixes[tokens])
    prefixes["reward_data"] = prefixes["data"].removesuffix(TOKENS_END) + REWARDS_END
    return prefixes


def _check_unchanged(scores: ScoreFolder) -> None:
    entries = scores.manifest.inputs
    if all(entry.digests for entry in entries):
        pairs = [(entry.datasets[kind], digest) for entry in entries for kind, digest in entry.digests.items()]
        changed = [prefix for prefix, digest in pairs if dataset_digest(prefix) != digest]
    elif _fingerprint_tokens(entries) != scores.manifest.fingerprints["tokens"]:
        changed = [entry.name for entry in entries]
    else:
        changed = []
    if changed:
        names = ", ".join(map(os.path.basename, changed[:3]))
        raise UserError(f"{names} has changed since it was scored, so nothing was written. Score it again.")


def _fingerprint_tokens(entries: Sequence[InputEntry]) -> str:
    digests = []
    for number, (_, part) in enumerate_parts(list(map(_opened, entries))):
        scan_part(part, facts := PartStats(number, 0), 0)
        digests.append(facts.token_digest + facts.label_digest)
    return fingerprint(digests)


def _write_datasets(scores: ScoreFolder, keep: np.ndarray, among: np.ndarray, name: str) -> str:
    """Documents are copied whole from the input, whatever was cut off them for scoring."""
    entries = scores.manifest.inputs
    inputs = [
        {kind: IndexedDataset(prefix, allow_floats=True) for kind, prefix in _datasets(entry).items()}
        for entry in entries
    ]
    prefixes = _prefixes(name, _has_pairs(scores))
    prefixes = {kind: prefix for kind, prefix in prefixes.items() if any(kind in given for given in inputs)}
    if "reward_data" in prefixes and not all("reward_data" in given for given in inputs):
        raise UserError(f"Only some inputs of {scores.path} have rewards. Score and filter each kind by itself.")
    description = merge_descriptions([entry.tokens or "" for entry in entries])
    with ExitStack() as stack:
        writers = []
        for kind, prefix in prefixes.items():
            # Where an input has no labels, all its tokens count.
            sources = [given[kind if kind in given else _TOKENS_OF_LABELS[kind]] for given in inputs]
            dtype = "<i4" if kind in _TOKENS_OF_LABELS else np.result_type(*(source.dtype for source in sources))
            writers.append(stack.enter_context(IndexedWriter(prefix, dtype)))
            start = 0
            for source in sources:
                for document in np.flatnonzero(keep[start : start + len(source)]).tolist():
                    writers[-1].add(source[document])
                start += len(source)
        for writer in writers:
            writer.finish()
    for kind in prefixes.keys() & {"data", "neg_data"}:
        write_description(prefixes[kind], description)
    line = f"{prefixes['data']}: {keep.sum():,} of {among.sum():,} documents"
    if companions := [os.path.basename(prefix) for kind, prefix in prefixes.items() if kind != "data"]:
        line += f", with {', '.join(companions)}"
    return line
