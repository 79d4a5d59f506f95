"""`deepy preprocess`: text, prompts and responses, or preferences to `.bin/.idx` datasets."""

import argparse
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron.config.schema.data import TOKENS_SUFFIX, TokenizerConfig, tokenizer_config
from megatron.config.schema.objectives import REWARDS_END
from megatron.data.description import DatasetDescription, ExampleLayout, write_description
from megatron.data.indexed import IndexedDataset, token_dtype
from megatron.launch.ranks import detect_rank
from megatron.messages import UserError, notice, say
from megatron.paths import local_name
from megatron.run.arguments import Parser, positive_int
from megatron.run.text_arguments import (
    add_text_arguments,
    add_tokenizer_arguments,
    example_format,
    read_options,
    resolve_cleaner,
)
from megatron.signals import unwind_on_signals
from megatron.text.examples import ExampleEncoder, ExampleFormat
from megatron.text.pipeline import ChunkEncoder, Progress, SharedJob, Written, write_datasets
from megatron.text.preferences import PairEncoder
from megatron.text.preprocess import DocumentEncoder, Encode, LabelledEncoder
from megatron.text.readers import Reader
from megatron.text.rewards import BAD
from megatron.tokenizer.additions import as_huggingface, format_tokens, tokens_added_since
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import build_base_tokenizer, extend_tokenizer

_MOST_DEFAULT_WORKERS = 8
_NOT_IN_THE_TOKENS = ("workers", "num_docs", "log_interval")


def main(argv: list[str], as_gpt_neox: bool = False) -> None:
    """GPT-NeoX's script separates documents only if asked, and then whatever they end with."""
    parser = build_parser()
    parser.set_defaults(as_gpt_neox=as_gpt_neox)
    arguments = parser.parse_args(argv)

    form = example_format(arguments)
    if form is not None and arguments.jsonl_keys:
        raise UserError("--jsonl-keys is for plain documents. Leave it out with fine-tuning data.")
    if form is not None and arguments.append_eod is False:
        raise UserError("--no-append-eod is for plain documents. Leave it out: a response must end, or no model stops.")
    named = tokenizer_config(arguments.tokenizer_type, arguments.vocab_file, arguments.merge_file)
    named = named.model_copy(update={"added_tokens": tuple(arguments.added_tokens)})
    if form is None:
        _write_documents(arguments, named)
    elif form.chosen_field:
        _write_pairs(arguments, named, form)
    else:
        write_examples(arguments, named, {form.messages_field or "text": form})


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy preprocess", description="Tokenise files into .bin/.idx datasets.")
    add_common_arguments(parser)
    parser.add_argument(
        "--jsonl-keys",
        nargs="+",
        metavar="KEY",
        help="the fields or columns to read; each becomes one dataset (default: text)",
    )
    add_tokenizer_arguments(parser)
    add_text_arguments(parser)
    return parser


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="files, folders or globs, separated by commas or spaces; `-` reads standard input, and "
        "`hf:NAME[:CONFIG[:SPLIT]]` a Hugging Face dataset",
    )
    parser.add_argument(
        "--output-prefix",
        required=True,
        metavar="PREFIX",
        help="write `PREFIX_KEY_document.bin` and `.idx`, where KEY is the dataset's field",
    )
    parser.add_argument(
        "--dataset-impl",
        choices=("mmap", "lazy", "cached"),
        default="mmap",
        help="accepted for GPT-NeoX's command lines; the output is always in the mmap format",
    )
    parser.add_argument(
        "--workers",
        type=positive_int,
        metavar="N",
        help=f"the number of worker processes (default: one per core, up to {_MOST_DEFAULT_WORKERS})",
    )
    parser.add_argument(
        "--num-docs",
        type=positive_int,
        metavar="N",
        help="the total number of documents, if known, for the progress line",
    )
    parser.add_argument(
        "--log-interval",
        type=positive_int,
        default=1,
        metavar="N",
        help="the minimum number of documents between progress updates (default: 1)",
    )


def _tokenizer(named: TokenizerConfig, template: str | None = None) -> tuple[Tokenizer, DatasetDescription]:
    """With all that the flags add, and the description of a dataset that it makes."""
    base = build_base_tokenizer(named)
    tokenizer = extend_tokenizer(base, named.model_copy(update={"chat_template": template}))
    added = tokens_added_since(as_huggingface(base), tokenizer) if tokenizer is not base else {}
    if added:
        say(f"Added to the tokenizer: {format_tokens(tokenizer, list(added))}")
    return tokenizer, DatasetDescription.of(named, tokenizer).model_copy(update={"added_tokens": added})


def _write_documents(arguments: argparse.Namespace, named: TokenizerConfig) -> None:
    tokenizer, description = _tokenizer(named)
    keys = list(dict.fromkeys(arguments.jsonl_keys or ["text"]))
    reader = Reader(arguments.input, read_options(arguments, keys, other_fields=False))
    append_eod = not arguments.as_gpt_neox if arguments.append_eod is None else arguments.append_eod
    encoder = DocumentEncoder(tokenizer, keys, append_eod, resolve_cleaner(arguments), always_add=arguments.as_gpt_neox)
    _write(arguments, reader, encoder, tokenizer, partial(_describe_documents, arguments, reader, description))


def _describe_documents(
    arguments: argparse.Namespace, reader: Reader, description: DatasetDescription, written: Written
) -> None:
    for dataset in written.datasets:
        write_description(dataset.prefix, description.model_copy(update={"gpt_neox_script": arguments.as_gpt_neox}))
        say(f"{dataset.prefix}: {dataset.document_count:,} documents, {dataset.token_count:,} tokens")
    _print_left_out(written, "empty documents")
    if reader.whole_text_files and not arguments.text_split:
        subject = "each text file" if len(reader.whole_text_files) > 1 else reader.whole_text_files[0]
        notice(f"{subject} became one document. To divide it, add --text-split line or --text-split blank-line.")
    if arguments.text_split and not reader.text_files:
        notice("--text-split is ignored: it divides only plain text files, and there are none.")
    if arguments.as_gpt_neox and arguments.append_eod is None:
        notice("the documents have no separators, so a model cannot tell where one ends. --append-eod adds them.")


def write_examples(arguments: argparse.Namespace, named: TokenizerConfig, forms: Mapping[str, ExampleFormat]) -> None:
    """Write a token dataset and a label dataset under each key of `forms`, which differ only in their fields."""
    tokenizer, description = _tokenizer(named, arguments.chat_template)
    forms = {key: replace(form, template_source=None) for key, form in forms.items()}  # the tokenizer has it now
    encoders = [ExampleEncoder(tokenizer, form, resolve_cleaner(arguments)) for form in forms.values()]
    _write_labelled(arguments, description, forms, encoders[0], lambda record: [e.encode(record) for e in encoders])


def _write_pairs(arguments: argparse.Namespace, named: TokenizerConfig, form: ExampleFormat) -> None:
    tokenizer, description = _tokenizer(named, arguments.chat_template)
    encoder = PairEncoder(tokenizer, replace(form, template_source=None), resolve_cleaner(arguments))
    forms = dict.fromkeys(("chosen", "rejected"), form)
    _write_labelled(arguments, description, forms, encoder, lambda record: [[side] for side in encoder.encode(record)])


def _write_labelled(
    arguments: argparse.Namespace,
    description: DatasetDescription,
    forms: Mapping[str, ExampleFormat],
    encoder: ExampleEncoder | PairEncoder,
    encode: Encode,
) -> None:
    form, tokenizer = next(iter(forms.values())), encoder.tokenizer
    reader = Reader(arguments.input, read_options(arguments, [name for each in forms.values() for name in each.fields]))
    dtype = token_dtype(tokenizer.vocab_size)
    labelled = LabelledEncoder(list(forms), encode, dtype, form)
    _write(arguments, reader, labelled, tokenizer, partial(_describe_labelled, arguments, description, forms, encoder))


def _describe_labelled(
    arguments: argparse.Namespace,
    description: DatasetDescription,
    forms: Mapping[str, ExampleFormat],
    encoder: ExampleEncoder | PairEncoder,
    written: Written,
) -> None:
    form, tokenizer, templated = next(iter(forms.values())), encoder.tokenizer, encoder.uses_chat_template
    counts, per_key = written.counts, len(written.datasets) // len(forms)
    token_datasets = written.datasets[::per_key]
    of_examples = {"layout": ExampleLayout.of(tokenizer, templated), "needs_labels": form.mask_prompts}
    of_examples["gpt_neox_script"] = form.as_gpt_neox
    for first in range(0, len(written.datasets), per_key):
        tokens, *others = written.datasets[first : first + per_key]
        write_description(tokens.prefix, description.model_copy(update=of_examples))
        if not form.reward_field:  # those of an earlier command belong to the examples that these have replaced
            for ending in (".idx", ".bin"):
                Path(tokens.prefix.removesuffix(TOKENS_SUFFIX) + REWARDS_END + ending).unlink(missing_ok=True)
        longest = IndexedDataset(tokens.prefix).sizes.max()
        say(f"{tokens.prefix}: {tokens.document_count:,} examples, {tokens.token_count:,} tokens, longest {longest:,}")
        for dataset, holds in zip(others, ("labels", "rewards"), strict=False):
            say(f"{dataset.prefix}: their {holds}")
    share = counts["counted"] / sum(dataset.token_count for dataset in token_datasets)
    plain = "the segments as they are" if form.has_segments else "prompt, line break, response, end-of-document token"
    say(f"Layout: {'the chat template' if templated else plain}")
    say(f"Counted in the loss: {counts['counted']:,} tokens ({share:.0%})")
    if form.reward_field:
        say(f"Rewards: {counts['desirable']:,} good (above 0), {counts['undesirable']:,} bad")
    if arguments.max_length:
        say(
            f"Cut to {arguments.max_length:,} tokens: {counts['prompts_cut']:,} prompts by "
            f"{counts['prompt_tokens_cut']:,} tokens, {counts['responses_cut']:,} responses by "
            f"{counts['response_tokens_cut']:,} tokens"
        )
    _print_left_out(written, f"records without a response from {arguments.generation_role!r}")
    if counts[BAD]:
        say(
            f"Left out: {counts[BAD]:,} responses that 'label' or 'kto_tag' marks as bad. "
            "If the field means something else, add --ignore-fields with its name."
        )
    for kind, loss in sorted(written.losses.items()):
        say(f"Changed: {kind} in {loss.records:,} of {counts['records']:,} records, first in {loss.first}")


def _write(
    arguments: argparse.Namespace,
    reader: Reader,
    encoder: ChunkEncoder,
    tokenizer: Tokenizer,
    describe: Callable[[Written], None],
) -> None:
    if arguments.dataset_impl != "mmap":
        notice(f"--dataset-impl {arguments.dataset_impl} is ignored: the same tokens are written in the mmap format.")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    place, prefix = detect_rank(), local_name(arguments.output_prefix)
    divides = len(reader.files) > 1 and all(map(os.path.isfile, reader.files))
    shared = place if place and place.world_size > 1 and divides else None
    workers = arguments.workers or min(
        max(cores // (shared.local_world_size if shared else 1), 1), _MOST_DEFAULT_WORKERS
    )

    def write(reader: Reader, prefix: str) -> Written:
        progress = Progress(reader, None if shared else arguments.num_docs, arguments.log_interval)
        skip_bad = arguments.skip_bad_records
        return write_datasets(
            reader, encoder, prefix, progress, workers=workers, skip_bad=skip_bad, allow_empty=bool(shared)
        )

    with unwind_on_signals():
        if shared is None:
            describe(write(reader, prefix))
            return
        flags = {name: repr(value) for name, value in vars(arguments).items() if name not in _NOT_IN_THE_TOKENS}
        settings = flags, tokenizer.fingerprint(), getattr(tokenizer, "chat_template", None)
        SharedJob(reader, encoder, prefix, settings).run(shared.rank, shared.world_size, write, describe)


def _print_left_out(written: Written, empty: str) -> None:
    for count, what in ((written.counts["empty"], empty), (written.counts["bad"], "bad records")):
        if count:
            say(f"Left out: {count:,} {what}")
