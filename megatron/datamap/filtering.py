"""Writes the selected samples back out in the form that they came in: JSON Lines, or `.bin/.idx` datasets.

Held-out samples go to files of their own, so that filtering never moves them into the training data. A dataset is
written with its companions: its labels, its rewards, and the rejected side of its pairs.
"""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from megatron.config.schema.data import SPLITS, TOKENS_SUFFIX
from megatron.config.schema.objectives import CHOSEN_SUFFIX, REJECTED_SUFFIX, REWARDS_SUFFIX
from megatron.data.description import companion_prefix, labels_prefix, merge_descriptions, write_description
from megatron.data.digests import dataset_digest, dataset_files
from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.files import atomic_file
from megatron.jobs.scoring.folder import InputEntry, ScoreFolder, restore_record
from megatron.jobs.scoring.inputs import DatasetSource, enumerate_parts, find_companions
from megatron.jobs.scoring.scan import UNKNOWN, UNUSED, PartStats, fingerprint, scan_part
from megatron.messages import UserError, notice
from megatron.text.inputs import split_by_name

# A dataset's kind is the stem of its config key, such as `label_data`. This maps each kind of labels to their tokens'.
_TOKEN_KINDS = {"label_data": "data", "neg_label_data": "neg_data"}


def check_destination(scores: ScoreFolder, path: Path) -> None:
    """Refuse a destination if any of its files exists, so that nothing is overwritten, least of all the input."""
    is_raw = _is_raw(scores)
    if is_raw and path.suffix != ".jsonl":
        raise UserError(f"--filtered {path}: records are written as JSON Lines, so give a name that ends in .jsonl.")
    _, names = _plan_outputs(scores, path)
    files: list[str] = []
    if is_raw:
        files += names.values()
    else:
        has_pairs = _has_pairs(scores)
        for name in names.values():
            for prefix in _output_prefixes(name, has_pairs).values():
                files += dataset_files(prefix)
    for file in files:
        if os.path.lexists(file):
            raise UserError(
                f"--filtered {path} would write {file}, which exists. Choose another name, or delete it first."
            )


def write_filtered(scores: ScoreFolder, keep: np.ndarray, path: Path) -> str:
    """Write the rows of the scores for which `keep` is true. Returns lines that say what was written."""
    split_ids, names = _plan_outputs(scores, path)
    if _is_raw(scores):
        keep = _keep_whole_records(scores, keep)
        write = _write_records
    else:
        _check_inputs_unchanged(scores)
        write = _write_datasets
    lines = []
    for split_id, name in names.items():
        in_split = split_ids == split_id
        if not (keep & in_split).any():
            continue
        try:
            line = write(scores, keep & in_split, in_split, name)
        except OSError as error:
            raise UserError(f"{name} cannot be written: {error}\nChoose another place, or make room there.") from None
        if len(names) > 1:
            line += f" ({SPLITS[split_id]})"
        lines.append(line)
    return "\n".join(lines)


def _is_raw(scores: ScoreFolder) -> bool:
    """Whether the input was raw records, and not token datasets."""
    return scores.manifest.inputs[0].tokens is None


def _plan_outputs(scores: ScoreFolder, path: Path) -> tuple[np.ndarray, dict[int, str]]:
    """Return each row's split, as an index into `SPLITS`, and the output name for each split that occurs.

    The training split goes to `path`, and so does any split that is the only one.
    """
    table = scores.read(["record", "split", "file"])
    files = table["file"].combine_chunks().dictionary_encode()
    file_ids = files.indices.to_numpy()
    splits = _assign_unused_rows(table["split"].to_numpy(), file_ids)
    # Where the model's run does not tell the split, the name of a file such as test.jsonl does.
    file_splits = np.empty(len(files.dictionary), object)
    for file_id, file in enumerate(files.dictionary.to_pylist()):
        file_splits[file_id] = split_by_name(_strip_dataset_suffix(file))
    splits = np.where(splits == UNKNOWN, file_splits[file_ids], splits)
    split_ids = np.select([splits == "valid", splits == "test"], [1, 2], 0)

    # A record of several samples is written once. It is held out if any of them is.
    records = table["record"].to_numpy()
    record_split_ids = np.zeros(records.max() + 1, np.int64)
    np.maximum.at(record_split_ids, records, split_ids)
    split_ids = record_split_ids[records]

    present = np.unique(split_ids).tolist()
    names = {}
    for split_id in present:
        if len(present) == 1 or SPLITS[split_id] == "train":
            names[split_id] = str(path)
        else:
            names[split_id] = _held_out_name(scores, path, SPLITS[split_id])
    return split_ids, names


def _assign_unused_rows(splits: np.ndarray, file_ids: np.ndarray) -> np.ndarray:
    """Give a row that is in no split the split of the row before it in its file, or else of the row after it."""
    used = np.flatnonzero(splits != UNUSED)
    following = used.searchsorted(np.arange(len(splits)), "right")
    before = used[np.maximum(following - 1, 0)]  # for a row that is in a split, this is the row itself
    after = used[np.minimum(following, len(used) - 1)]
    in_same_file = [file_ids[before] == file_ids, file_ids[after] == file_ids]
    return np.select(in_same_file, [splits[before], splits[after]], UNKNOWN)


def _strip_dataset_suffix(name: str) -> str:
    """Return PREFIX, given the name PREFIX_KEY_document that `deepy preprocess` writes."""
    return re.sub(rf"_(text|messages|conversations?|chosen){TOKENS_SUFFIX}$", "", name).removesuffix(TOKENS_SUFFIX)


def _held_out_name(scores: ScoreFolder, path: Path, split: str) -> str:
    """Insert the split's name before the suffix of `path`."""
    if _is_raw(scores):
        return str(path.with_name(f"{path.stem}_{split}.jsonl"))
    name = str(path)
    for suffix in (CHOSEN_SUFFIX, TOKENS_SUFFIX):
        if name.endswith(suffix):
            return f"{name.removesuffix(suffix)}_{split}{suffix}"
    return f"{name}_{split}"


# Raw records


def _keep_whole_records(scores: ScoreFolder, keep: np.ndarray) -> np.ndarray:
    """Narrow `keep`, so that a record which made several samples stays only if all of them do."""
    records = scores.read(["record"])["record"].to_numpy()
    keep_whole = ~np.isin(records, records[~keep])
    if not keep_whole.any():
        raise UserError("No record meets the conditions with all of its samples, so nothing was written.")
    num_partial = len(np.unique(records[keep & ~keep_whole]))
    if num_partial:
        notice(f"{num_partial:,} records are left out because only some of their samples meet the conditions.")
    optional = [column.field for column in scores.manifest.columns if column.optional]
    if optional and "record_json" not in scores.manifest.own_columns:
        notice(
            f"{scores.path} is of format 1, which cannot tell a null from a missing field, so a null in "
            f"{', '.join(optional[:5])} is left out. To keep nulls, score again."
        )
    return keep_whole


def _write_records(scores: ScoreFolder, keep: np.ndarray, in_split: np.ndarray, name: str) -> str:
    """Write one split's records as JSON Lines. They are restored from the scores, so the input is not needed."""
    starts_record = np.diff(scores.read(["record"])["record"].to_numpy(), prepend=-1) > 0
    to_write = keep & starts_record
    columns = scores.manifest.columns
    column_names = [column.name for column in columns]
    has_json = "record_json" in scores.manifest.own_columns
    if has_json:
        column_names.append("record_json")
    start = 0
    with atomic_file(Path(name)) as file:
        for table in scores.tables(column_names):
            for row in table.filter(to_write[start : start + len(table)]).to_pylist():
                if has_json and row["record_json"]:
                    line = row["record_json"]
                else:
                    line = restore_record(columns, row)
                file.write(f"{line}\n".encode())
            start += len(table)
    return f"{name}: {to_write.sum():,} of {(in_split & starts_record).sum():,} records"


# Token datasets


def _write_datasets(scores: ScoreFolder, keep: np.ndarray, in_split: np.ndarray, name: str) -> str:
    """Write one split's datasets. Documents are copied whole from the input, even if scoring truncated them."""
    entries = scores.manifest.inputs
    inputs = []
    for entry in entries:
        by_kind = _input_prefixes(entry)
        inputs.append({kind: IndexedDataset(prefix, allow_floats=True) for kind, prefix in by_kind.items()})
    prefixes = {}
    for kind, prefix in _output_prefixes(name, _has_pairs(scores)).items():
        if any(kind in datasets for datasets in inputs):
            prefixes[kind] = prefix
    if "reward_data" in prefixes and not all("reward_data" in datasets for datasets in inputs):
        raise UserError(f"Only some inputs of {scores.path} have rewards. Score and filter each kind by itself.")
    description = merge_descriptions([entry.tokens or "" for entry in entries])

    with ExitStack() as stack:
        writers = []
        for kind, prefix in prefixes.items():
            if kind in _TOKEN_KINDS:
                # An input without labels has a loss on every token, so its tokens serve as its labels.
                sources = [datasets.get(kind, datasets[_TOKEN_KINDS[kind]]) for datasets in inputs]
                dtype = np.dtype("<i4")
            else:
                sources = [datasets[kind] for datasets in inputs]
                dtype = np.result_type(*(source.dtype for source in sources))
            writer = stack.enter_context(IndexedWriter(prefix, dtype))
            _copy_documents(sources, keep, writer)
            writers.append(writer)
        for writer in writers:  # finish all before any appears, so that a full disk leaves no partial set
            writer.finish()
    for kind in prefixes.keys() & {"data", "neg_data"}:
        write_description(prefixes[kind], description)

    line = f"{prefixes['data']}: {keep.sum():,} of {in_split.sum():,} documents"
    companions = [os.path.basename(prefix) for kind, prefix in prefixes.items() if kind != "data"]
    if companions:
        line += f", with {', '.join(companions)}"
    return line


def _copy_documents(sources: list[IndexedDataset], keep: np.ndarray, writer: IndexedWriter) -> None:
    """`keep` has an entry for each document of the concatenated sources."""
    start = 0
    for source in sources:
        for document in np.flatnonzero(keep[start : start + len(source)]).tolist():
            writer.add(source[document])
        start += len(source)


def _input_prefixes(entry: InputEntry) -> dict[str, str]:
    """Return an input's datasets by kind. Scores before version 3 name only what was scored, so look for the rest."""
    return entry.datasets or find_companions(_open_input(entry))


def _open_input(entry: InputEntry) -> DatasetSource:
    rejected = _open_input(entry.rejected) if entry.rejected else None
    return DatasetSource(entry.tokens or "", entry.labels, rejected)


def _has_pairs(scores: ScoreFolder) -> bool:
    return all("neg_data" in _input_prefixes(entry) for entry in scores.manifest.inputs)


def _output_prefixes(name: str, has_pairs: bool) -> dict[str, str]:
    """Return, for each kind of dataset, the prefix under which training looks for it."""
    prefixes = {"data": name}
    if has_pairs:
        stem = name.removesuffix(CHOSEN_SUFFIX)
        prefixes = {"data": stem + CHOSEN_SUFFIX, "neg_data": stem + REJECTED_SUFFIX}
    for label_kind, token_kind in _TOKEN_KINDS.items():
        if token_kind in prefixes:
            prefixes[label_kind] = labels_prefix(prefixes[token_kind])
    prefixes["reward_data"] = companion_prefix(prefixes["data"], REWARDS_SUFFIX)
    return prefixes


def _check_inputs_unchanged(scores: ScoreFolder) -> None:
    """Refuse to filter datasets that have changed since they were scored."""
    entries = scores.manifest.inputs
    changed = []
    if all(entry.digests for entry in entries):
        for entry in entries:
            for kind, digest in entry.digests.items():
                if dataset_digest(entry.datasets[kind]) != digest:
                    changed.append(entry.datasets[kind])
    elif _fingerprint_tokens(entries) != scores.manifest.fingerprints["tokens"]:
        changed = [entry.name for entry in entries]  # older scores have one fingerprint for all inputs
    if changed:
        names = ", ".join(map(os.path.basename, changed[:3]))
        raise UserError(f"{names} has changed since it was scored, so nothing was written. Score it again.")


def _fingerprint_tokens(entries: Sequence[InputEntry]) -> str:
    digests = []
    for number, (_, part) in enumerate_parts(list(map(_open_input, entries))):
        stats = PartStats(number, 0)
        scan_part(part, stats, 0)
        digests.append(stats.token_digest + stats.label_digest)
    return fingerprint(digests)
