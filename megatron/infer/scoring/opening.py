"""From the names that the user gave to inputs, read as the model's run read them."""

import os
from collections.abc import Sequence
from dataclasses import replace

from megatron.config.preference_checks import CHOSEN_END, REJECTED_END
from megatron.data.description import LABELS_END, TOKENS_END
from megatron.data.indexed import dataset_exists, find_datasets
from megatron.data.locating import dataset_prefix
from megatron.infer.scoring.membership import TrainingRun
from megatron.infer.scoring.parts import DatasetInput, RawInput, RecordEncoder
from megatron.messages import UserError, notice
from megatron.text.inputs import HUB_PREFIX, find_inputs
from megatron.text.readers import ReadOptions


def names_datasets(names: Sequence[str]) -> bool:
    """Whether the inputs are `.bin/.idx` datasets, as opposed to raw files."""
    kinds = {_is_dataset(name) for name in names}
    if len(kinds) > 1:
        raise UserError("--input mixes raw files with .bin/.idx datasets. Score each kind into a folder of its own.")
    return kinds.pop()


def _is_dataset(name: str) -> bool:
    if name == "-" or name.startswith(HUB_PREFIX) or ("," in name and not dataset_exists(name)):
        return False
    # A name that is not there at all is taken for a file if it has an extension, for the sake of the message.
    prefix = dataset_prefix(name)
    return prefix is not None and (
        any(map(dataset_exists, find_datasets([prefix]))) or os.path.splitext(name)[1] in ("", ".bin", ".idx")
    )


def open_datasets(names: Sequence[str], labels: Sequence[str] | None, run: TrainingRun) -> list[DatasetInput]:
    prefixes = find_datasets(names)
    # A folder or a glob also finds the label datasets.
    prefixes = [p for p in prefixes if not (p.endswith(LABELS_END) and _tokens_of(p) in prefixes)]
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


def _tokens_of(label_prefix: str) -> str:
    return label_prefix.removesuffix(LABELS_END) + TOKENS_END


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
        found = used.paths.label_data and dataset_prefix(used.paths.label_data)
    else:
        beside = prefix.removesuffix(TOKENS_END) + LABELS_END
        found = beside if dataset_exists(beside) else None
    if found:
        notice(f"only the tokens that {found} labels count in the loss. To count all, add --labels none.")
    return found


def open_raw(names: Sequence[str], options: ReadOptions, encoder: RecordEncoder, run: TrainingRun) -> list[RawInput]:
    if options.text_split is None and run.reads_raw(find_inputs(names)):
        options = replace(options, text_split=run.config.text_split)
    return [RawInput(name, options, encoder) for name in names]
