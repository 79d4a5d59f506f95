"""`deepy merge`: concatenate `.bin/.idx` datasets, together with their labels and rewards."""

import argparse
import os
import re
from contextlib import ExitStack

from megatron.config.schema.data import LABELS_SUFFIX
from megatron.config.schema.objectives import REWARDS_SUFFIX
from megatron.data.checks import check_labels_line_up
from megatron.data.description import (
    companion_prefix,
    labels_prefix,
    merge_descriptions,
    read_descriptions,
    write_description,
)
from megatron.data.indexed import IndexedDataset, IndexedWriter, dataset_exists, find_datasets, without_links
from megatron.messages import UserError, notice, say
from megatron.paths import local_name
from megatron.run.arguments import Parser
from megatron.signals import unwind_on_signals
from megatron.text.inputs import files_of_split

# What `deepy preprocess` appends to an output prefix.
_DATASET_SUFFIX = re.compile(r"(_(text|messages|chosen|rejected))?_document$")
_COMPANION_SUFFIXES = (LABELS_SUFFIX, REWARDS_SUFFIX)


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_args(argv)
    output = local_name(arguments.output_prefix)
    prefixes = _resolve_inputs(arguments.input)
    _refuse_text_among_examples(prefixes)
    description = merge_descriptions(prefixes, arguments.allow_mixed_templates)
    needs_labels = description is not None and description.needs_labels
    inputs = {output: prefixes} | _companion_inputs(prefixes, output, needs_labels)  # by output prefix
    _refuse_output_among_inputs(inputs)

    try:
        with unwind_on_signals(), ExitStack() as stack:
            tokens, *companions = [_concatenate(group, name, stack) for name, group in inputs.items()]
    except OSError as error:
        raise UserError(f"{output} cannot be written: {error}") from None
    write_description(output, description)

    say(f"{output}: {tokens.document_count:,} documents, {tokens.token_count:,} tokens, from {len(prefixes)} datasets")
    for companion in companions:
        kind = "labels" if companion.prefix.endswith(LABELS_SUFFIX) else "rewards"
        say(f"{companion.prefix}: their {kind}")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy merge", description="Concatenate .bin/.idx datasets, in order.")
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="the datasets to merge: .bin/.idx prefixes, globs or folders",
    )
    parser.add_argument("--output-prefix", required=True, metavar="PREFIX", help="write `PREFIX.bin` and `PREFIX.idx`")
    parser.add_argument(
        "--allow-mixed-templates",
        action="store_true",
        help="merge examples even if they were made with different chat templates",
    )
    return parser


def _resolve_inputs(names: list[str]) -> list[str]:
    """Return the prefixes to merge, without the labels and rewards that a folder or a glob finds beside them."""
    prefixes = without_links(_without_held_out(names))
    companions = _all_companions(prefixes)
    prefixes = [prefix for prefix in prefixes if prefix not in companions]
    if len({prefix.endswith(LABELS_SUFFIX) for prefix in prefixes}) > 1:
        raise UserError("The inputs mix token datasets with other label datasets. Name only the token datasets.")
    return prefixes


def _without_held_out(names: list[str]) -> list[str]:
    """Find the datasets. As with raw files, a folder or a glob leaves out validation and test data."""
    # A glob that the shell has expanded arrives as files, not prefixes. They are treated as one group.
    from_shell = [name for name in names if name.endswith((".bin", ".idx"))]
    held_out = _find_held_out(find_datasets(from_shell))
    for name in names:
        held_out += _find_held_out(find_datasets([name]))
    held_out = [prefix for prefix in held_out if prefix not in names]
    if held_out:
        notice(f"held-out datasets are left out: {', '.join(held_out[:5])}. To merge one, name its prefix.")
    excluded = {*held_out, *_all_companions(held_out)}
    return [prefix for prefix in find_datasets(names) if prefix not in excluded]


def _find_held_out(prefixes: list[str]) -> list[str]:
    """Return the datasets of a group whose names mark them as held out. GPT-NeoX's datasets never are."""
    if len(prefixes) <= 1:
        return []
    descriptions = read_descriptions(prefixes)
    own = []
    for prefix in prefixes:
        if prefix in descriptions and not descriptions[prefix].gpt_neox_script:
            own.append(prefix)
    if not own:
        return []
    # Apply the rule for raw files, to the names that they would have.
    file_names = {prefix: _DATASET_SUFFIX.sub("", prefix) + ".jsonl" for prefix in own}
    root = os.path.commonpath([os.path.dirname(os.path.abspath(prefix)) for prefix in own])
    training = set(files_of_split(list(file_names.values()), root, "train"))
    return [prefix for prefix in own if file_names[prefix] not in training]


def _all_companions(prefixes: list[str]) -> set[str]:
    companions = set()
    for prefix in prefixes:
        for suffix in _COMPANION_SUFFIXES:
            companions.add(companion_prefix(prefix, suffix))
    return companions


def _companion_inputs(prefixes: list[str], output: str, needs_labels: bool) -> dict[str, list[str]]:
    """Return the labels and the rewards to merge beside the output, by output prefix, if every input has them."""
    inputs = {}
    for suffix in _COMPANION_SUFFIXES:
        group = [companion_prefix(prefix, suffix) for prefix in prefixes]
        if all(map(dataset_exists, group)):
            inputs[companion_prefix(output, suffix)] = group
    if labels_prefix(output) in inputs:
        for prefix in prefixes:
            check_labels_line_up(IndexedDataset(prefix), IndexedDataset(labels_prefix(prefix)))
    elif needs_labels:
        notice(f"some inputs have no labels beside them. Merge the labels, in order, into {labels_prefix(output)}.")
    return inputs


def _refuse_text_among_examples(prefixes: list[str]) -> None:
    """Training keeps examples whole and cuts text into pieces, and one dataset cannot say which is which."""
    descriptions = read_descriptions(prefixes)
    examples = []
    plain = []
    for prefix, description in descriptions.items():
        if description.holds_examples:
            examples.append(prefix)
        elif description.layout is None:
            plain.append(prefix)
    if examples and plain:
        raise UserError(
            f"{examples[0]} holds fine-tuning examples and {plain[0]} plain text, which training reads in different "
            "ways. List both in the config's `train_data_paths`, in place of merging them."
        )


def _refuse_output_among_inputs(inputs: dict[str, list[str]]) -> None:
    input_files = set()
    for group in inputs.values():
        for prefix in group:
            input_files.add(os.path.realpath(f"{prefix}.idx"))
    for output in inputs:
        if os.path.realpath(f"{output}.idx") in input_files:
            raise UserError(f"The output {output} is one of the inputs. Delete it, or choose another --output-prefix.")


def _concatenate(prefixes: list[str], output: str, stack: ExitStack) -> IndexedWriter:
    """Write the datasets end to end. The output appears when `stack` closes."""
    are_rewards = prefixes[0].endswith(REWARDS_SUFFIX)
    dtype = IndexedDataset(prefixes[0], allow_floats=are_rewards).dtype
    writer = stack.enter_context(IndexedWriter(output, dtype))
    for prefix in prefixes:
        dataset = IndexedDataset(prefix, allow_floats=are_rewards)
        if dataset.dtype != dtype:
            raise UserError(
                f"{prefix} holds {dataset.dtype} and {prefixes[0]} holds {dtype}, so they come from "
                "different tokenizers. Preprocess both with the same one."
            )
        writer.add_many(dataset.tokens, dataset.sizes)
    writer.finish()
    return writer
