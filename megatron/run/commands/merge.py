"""`deepy merge`: several datasets as one."""

import argparse
import os
import re
from contextlib import ExitStack

from megatron.config.schema.data import TOKENS_SUFFIX
from megatron.config.schema.objectives import REWARDS_END
from megatron.data.checks import check_labels_line_up
from megatron.data.description import LABELS_END, labels_prefix, merge_descriptions, read_description, write_description
from megatron.data.indexed import IndexedDataset, IndexedWriter, dataset_exists, find_datasets
from megatron.messages import UserError, notice, say
from megatron.paths import local_name
from megatron.run.arguments import Parser
from megatron.signals import unwind_on_signals
from megatron.text.splits import files_of_split

_KEY_ENDING = re.compile(r"(_(text|messages|chosen|rejected))?_document$")


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_args(argv)

    output = local_name(arguments.output_prefix)
    prefixes = without_links(_without_held_out(arguments.input))
    companions = {_companion(prefix, ending) for prefix in prefixes for ending in (LABELS_END, REWARDS_END)}
    prefixes = [prefix for prefix in prefixes if prefix not in companions]  # a folder or a glob finds them too
    if len({prefix.endswith(LABELS_END) for prefix in prefixes}) > 1:
        raise UserError("The inputs mix token datasets with other label datasets. Name only the token datasets.")
    _refuse_text_among_examples(prefixes)
    description = merge_descriptions(prefixes, arguments.allow_mixed_templates)
    inputs = {output: prefixes} | _companion_inputs(prefixes, output, bool(description and description.needs_labels))
    read = {os.path.realpath(f"{prefix}.idx") for group in inputs.values() for prefix in group}
    for name in inputs:
        if os.path.realpath(f"{name}.idx") in read:
            raise UserError(f"The output {name} is one of the inputs. Delete it, or choose another --output-prefix.")
    try:
        with unwind_on_signals(), ExitStack() as stack:
            tokens, *others = [_join(group, name, stack) for name, group in inputs.items()]
    except OSError as error:
        raise UserError(f"{output} cannot be written: {error}") from None
    write_description(output, description)
    say(f"{output}: {tokens.document_count:,} documents, {tokens.token_count:,} tokens, from {len(prefixes)} datasets")
    for other in others:
        say(f"{other.prefix}: their {'labels' if other.prefix.endswith(LABELS_END) else 'rewards'}")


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


def _without_held_out(names: list[str]) -> list[str]:
    """As with raw files, a folder or a glob leaves out validation and test data. GPT-NeoX's datasets all stay."""
    from_shell = [name for name in names if name.endswith((".bin", ".idx"))]  # its glob gives files, not prefixes
    held_out = _held_out(find_datasets(from_shell))
    for name in names:
        held_out += _held_out(find_datasets([name]))
    if held_out := [prefix for prefix in held_out if prefix not in names]:
        notice(f"held-out datasets are left out: {', '.join(held_out[:5])}. To merge one, name its prefix.")
    gone = {*held_out, *(_companion(prefix, end) for prefix in held_out for end in (LABELS_END, REWARDS_END))}
    return [prefix for prefix in find_datasets(names) if prefix not in gone]


def _held_out(prefixes: list[str]) -> list[str]:
    own = list(filter(_is_deepys, prefixes)) if len(prefixes) > 1 else []
    if not own:
        return []
    as_files = {prefix: _KEY_ENDING.sub("", prefix) + ".jsonl" for prefix in own}
    root = os.path.commonpath([os.path.dirname(os.path.abspath(prefix)) for prefix in own])
    training = set(files_of_split(list(as_files.values()), root, "train"))
    return [prefix for prefix in own if as_files[prefix] not in training]


def _is_deepys(prefix: str) -> bool:
    description = read_description(prefix)
    return description is not None and not description.gpt_neox_script


def _companion(prefix: str, ending: str) -> str:
    return prefix.removesuffix(TOKENS_SUFFIX) + ending


def _refuse_text_among_examples(prefixes: list[str]) -> None:
    """Training keeps examples whole and cuts text into pieces, and one dataset cannot say which is which."""
    described = {prefix: found for prefix in prefixes if (found := read_description(prefix))}
    examples = [prefix for prefix, found in described.items() if found.holds_examples]
    plain = [prefix for prefix, found in described.items() if found.layout is None]
    if examples and plain:
        raise UserError(
            f"{examples[0]} holds fine-tuning examples and {plain[0]} plain text, which training reads in different "
            "ways. List both in the config's `train_data_paths`, in place of merging them."
        )


def _companion_inputs(prefixes: list[str], output: str, needs_labels: bool) -> dict[str, list[str]]:
    """The labels and the rewards to join beside the output, where every input has them."""
    inputs = {}
    for ending in (LABELS_END, REWARDS_END):
        group = [_companion(prefix, ending) for prefix in prefixes]
        if all(map(dataset_exists, group)):
            inputs[_companion(output, ending)] = group
    if labels_prefix(output) in inputs:
        for prefix in prefixes:
            check_labels_line_up(IndexedDataset(prefix), IndexedDataset(labels_prefix(prefix)))
    elif needs_labels:
        notice(f"some inputs have no labels beside them. Merge the labels, in order, into {labels_prefix(output)}.")
    return inputs


def _join(prefixes: list[str], output: str, stack: ExitStack) -> IndexedWriter:
    """The output appears when the stack closes."""
    are_rewards = prefixes[0].endswith(REWARDS_END)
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


def without_links(prefixes: list[str]) -> list[str]:
    """Less the second names of a dataset. One that is given again under the same name is meant to repeat."""
    first: dict[str, str] = {}
    links = {p: name for p in prefixes if (name := first.setdefault(os.path.realpath(f"{p}.bin"), p)) != p}
    for link, name in links.items():
        notice(f"{link} is left out: it is the same dataset as {name}.")
    return [prefix for prefix in prefixes if prefix not in links]
