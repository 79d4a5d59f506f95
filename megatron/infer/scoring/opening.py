"""From the names that the user gave to inputs, read as the model's run read them."""

import io
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import replace

from megatron.config.preference_checks import CHOSEN_END, REJECTED_END, REWARDS_END
from megatron.data.description import LABELS_END, TOKENS_END
from megatron.data.indexed import IndexedDataset, dataset_exists, find_datasets
from megatron.data.locating import dataset_prefix
from megatron.infer.scoring.membership import TrainingRun
from megatron.infer.scoring.parts import DatasetInput, RawInput, RecordEncoder
from megatron.messages import UserError
from megatron.text.inputs import HUB_PREFIX, STANDARD_INPUT, find_inputs, separate
from megatron.text.readers import Reader, ReadOptions, distinct_files


def names_datasets(names: Sequence[str]) -> bool:
    """Whether the inputs are `.bin/.idx` datasets, as opposed to raw files."""
    kinds = {_is_dataset(name) for name in names}
    if len(kinds) > 1:
        raise UserError("--input mixes raw files with .bin/.idx datasets. Score each kind into a folder of its own.")
    return kinds.pop()


def _is_dataset(name: str) -> bool:
    if name == STANDARD_INPUT or name.startswith(HUB_PREFIX) or ("," in name and not dataset_exists(name)):
        return False
    # A name that is not there at all is taken for a file if it has an extension, for the sake of the message.
    prefix = dataset_prefix(name)
    return prefix is not None and (
        any(map(dataset_exists, find_datasets([prefix]))) or os.path.splitext(name)[1] in ("", ".bin", ".idx")
    )


def open_datasets(names: Sequence[str], labels: Sequence[str] | None, run: TrainingRun) -> list[DatasetInput]:
    inputs = _scored_datasets(names, labels, run)
    for given in inputs:
        given.datasets = with_companions(given, run)
    return inputs


def with_companions(given: DatasetInput, run: TrainingRun | None = None) -> dict[str, str]:
    """Every dataset that has one entry for each of the input's documents, by the kind of its config key.

    Some are not scored, such as rewards, but a filtered dataset cannot be trained on without them.
    """
    found = {"data": given.name}
    beside = {
        "label_data": given.name.removesuffix(TOKENS_END) + LABELS_END,
        "reward_data": given.name.removesuffix(TOKENS_END) + REWARDS_END,
    }
    if given.name.endswith(CHOSEN_END):
        beside["neg_data"] = given.name.removesuffix(CHOSEN_END) + REJECTED_END
        beside["neg_label_data"] = beside["neg_data"].removesuffix(TOKENS_END) + LABELS_END
    if run and (used := run.dataset_at(given.name)):
        named = used.paths._asdict()
        beside |= {kind: dataset_prefix(path) or path for kind, path in named.items() if path and kind != "data"}
    for kind, prefix in beside.items():
        if dataset_exists(prefix) and len(IndexedDataset(prefix, allow_floats=True)) == len(given.tokens):
            found[kind] = prefix
    if given.labels is not None:
        found["label_data"] = given.labels.prefix
    if given.rejected is not None:
        found["neg_data"] = given.rejected.name
        if given.rejected.labels is not None:
            found["neg_label_data"] = given.rejected.labels.prefix
    return found


def _scored_datasets(names: Sequence[str], labels: Sequence[str] | None, run: TrainingRun) -> list[DatasetInput]:
    prefixes = find_datasets(names)
    # A folder or a glob also finds the datasets of labels and rewards.
    companions = {prefix.removesuffix(TOKENS_END) + end for prefix in prefixes for end in (LABELS_END, REWARDS_END)}
    prefixes = [prefix for prefix in prefixes if prefix not in companions]
    if labels is None:
        rejected = {prefix: _find_rejected(prefix, run) for prefix in prefixes}
        prefixes = [prefix for prefix in prefixes if prefix not in {side.name for side in rejected.values() if side}]
        if len({rejected[prefix] is None for prefix in prefixes}) > 1:
            raise UserError("--input mixes pairs with other datasets. Score each kind into a folder of its own.")
        return [DatasetInput(prefix, _find_labels(prefix, run), rejected[prefix]) for prefix in prefixes]
    if list(labels) == ["none"]:
        return [DatasetInput(prefix, None) for prefix in prefixes]
    if len(label_prefixes := find_datasets(labels)) != len(prefixes):
        raise UserError(f"--labels names {len(label_prefixes)} datasets and --input {len(prefixes)}. Give one each.")
    return [DatasetInput(*pair) for pair in zip(prefixes, label_prefixes, strict=True)]


def _find_rejected(prefix: str, run: TrainingRun) -> DatasetInput | None:
    """The other side of the pairs whose chosen side this is."""
    if used := run.dataset_at(prefix):
        paths = used.paths.neg_data, used.paths.neg_label_data
    else:
        stem = prefix.removesuffix(CHOSEN_END) + REJECTED_END
        paths = stem if dataset_exists(stem) else None, stem.removesuffix(TOKENS_END) + LABELS_END
    tokens, labels = (path and dataset_prefix(path) for path in paths)
    return DatasetInput(tokens, labels) if tokens else None


def _find_labels(prefix: str, run: TrainingRun) -> str | None:
    """Those that the run used, or else those that `deepy preprocess` put beside the tokens."""
    if used := run.dataset_at(prefix):
        return used.paths.label_data and dataset_prefix(used.paths.label_data)
    beside = prefix.removesuffix(TOKENS_END) + LABELS_END
    return beside if dataset_exists(beside) else None


def open_raw(names: Sequence[str], options: ReadOptions, encoder: RecordEncoder, run: TrainingRun) -> list[RawInput]:
    """The files are those that `deepy preprocess` reads of all the names together, so none is read by two of them."""
    files = find_inputs(names)
    for file in files:
        if file == STANDARD_INPUT or (os.path.exists(file) and not os.path.isfile(file)):
            raise UserError(f"The input is read twice, so {file} cannot be a pipe. Save it to a file first.")
    if options.text_split is None and run.reads_raw(files):
        options = replace(options, text_split=run.config.text_split)
    unread = Counter(distinct_files(files, options, separate(names)))
    inputs = []
    for name in names:
        with redirect_stderr(io.StringIO()):  # its notes have been given above
            reached = find_inputs([name])
        own = []
        for file in reached:
            if unread[file]:
                unread[file] -= 1
                own.append(file)
        inputs.append(RawInput(name, Reader.of_files(own, options), encoder))
    return inputs
