"""`deepy preprocess`: tokenise text, fine-tuning examples or preference pairs into `.bin/.idx` datasets.

GPT-NeoX's two preprocessing scripts in tools/datasets/ are further entry points of this command, with their own
defaults and flags. The work is done in `megatron.text.preprocess`.
"""

import argparse

from megatron.config.schema.data import TokenizerConfig, tokenizer_config
from megatron.data.indexed import IndexedDataset
from megatron.messages import UserError, notice, say
from megatron.paths import local_name
from megatron.run.arguments import Parser, positive_int
from megatron.run.text_arguments import (
    add_cleaning_argument,
    add_labelling_arguments,
    add_reader_arguments,
    add_reward_arguments,
    add_text_arguments,
    add_tokenizer_arguments,
    example_format,
    read_options,
    resolve_cleaner,
    validate_reward_flags,
)
from megatron.text.examples import ExampleFormat
from megatron.text.pipeline import WriteResult
from megatron.text.preprocess import (
    MAX_DEFAULT_WORKERS,
    PreprocessJob,
    RunOptions,
    build_document_job,
    build_example_job,
    build_pair_job,
)
from megatron.text.rewards import MARKED_BAD

# A distributed job can be resumed with other values of these flags, since they do not affect the tokens.
_RUNTIME_FLAGS = ("workers", "num_docs", "log_interval")


def main(argv: list[str], as_gpt_neox: bool = False) -> None:
    parser = build_parser()
    parser.set_defaults(as_gpt_neox=as_gpt_neox)
    args = parser.parse_args(argv)

    form = example_format(args)
    if form is not None and args.jsonl_keys:
        raise UserError("--jsonl-keys is for plain documents. Leave it out with fine-tuning data.")
    if form is not None and args.append_eod is False:
        raise UserError("--no-append-eod is for plain documents. Leave it out: a response must end, or no model stops.")
    config = tokenizer_config(args.tokenizer_type, args.vocab_file, args.merge_file)
    config = config.model_copy(update={"added_tokens": tuple(args.added_tokens)})
    clean = resolve_cleaner(args)

    if form is None:
        keys = list(dict.fromkeys(args.jsonl_keys or ["text"]))
        append_eod = args.append_eod
        if append_eod is None:
            append_eod = not as_gpt_neox
        job = build_document_job(
            args.input, read_options(args, keys), config, append_eod=append_eod, clean=clean, as_gpt_neox=as_gpt_neox
        )
    elif form.chosen_field:
        job = build_pair_job(args.input, read_options(args), config, form, clean)
    else:
        job = build_example_job(args.input, read_options(args), config, {form.messages_field or "text": form}, clean)
    _run(args, job)


def neox_main(argv: list[str]) -> None:
    """Run as GPT-NeoX's preprocess_data.py, which appends EOS only if asked, and then whatever a document ends with."""
    main(argv, as_gpt_neox=True)


def neox_chat_main(argv: list[str]) -> None:
    """Run as GPT-NeoX's preprocess_data_with_chat_template.py: `--messages-field` with its flags and rules."""
    args = build_chat_parser().parse_args(argv)

    if args.for_rm and args.no_mask:
        raise UserError("--for-rm labels one token, and --no-mask all of them. Give one of the two.")
    validate_reward_flags(args)
    forms = {}
    for key in args.jsonl_keys:
        forms[key] = ExampleFormat(
            messages_field=key,
            reward_field=args.reward_field,
            binary_reward=args.binary_reward,
            for_reward_model=args.for_rm,
            generation_role=args.generation_role,
            only_last=args.only_last,
            mask_prompts=not args.no_mask,
            max_length=args.max_length,
            template_source=args.chat_template,
            parse_control_tokens=True,
            allow_lossy=True,
            as_gpt_neox=True,
        )
    config = TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=args.tokenizer_path)
    _run(args, build_example_job(args.input, read_options(args), config, forms, resolve_cleaner(args)))


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy preprocess", description="Tokenise files into .bin/.idx datasets.")
    _add_common_arguments(parser)
    parser.add_argument(
        "--jsonl-keys",
        nargs="+",
        metavar="KEY",
        help="the fields or columns to read; each becomes one dataset (default: text)",
    )
    add_tokenizer_arguments(parser)
    add_text_arguments(parser)
    return parser


def build_chat_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="preprocess_data_with_chat_template.py", description="Tokenise chats into token and label datasets."
    )
    _add_common_arguments(parser)
    add_reader_arguments(parser)
    add_cleaning_argument(parser)
    group = parser.add_argument_group("chats")
    group.add_argument(
        "--tokenizer-path",
        required=True,
        metavar="PATH",
        help="the folder or hub id of a tokenizer that has a chat template",
    )
    group.add_argument(
        "--jsonl-keys",
        nargs="+",
        default=["conversation"],
        metavar="KEY",
        help="the fields that hold lists of messages (default: conversation)",
    )
    group.add_argument("--no-mask", action="store_true", help="count every token in the loss")
    add_labelling_arguments(group)
    group.add_argument(
        "--for-rm", action="store_true", help="for a reward model: append two EOS tokens, and label only the last"
    )
    add_reward_arguments(parser, "--reward-key")
    return parser


def _add_common_arguments(parser: argparse.ArgumentParser) -> None:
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
        help=f"the number of worker processes (default: one per core, up to {MAX_DEFAULT_WORKERS})",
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


def _run(args: argparse.Namespace, job: PreprocessJob) -> None:
    if args.dataset_impl != "mmap":
        notice(f"--dataset-impl {args.dataset_impl} is ignored: the same tokens are written in the mmap format.")
    options = RunOptions(
        num_workers=args.workers,
        skip_bad_records=args.skip_bad_records,
        expected_documents=args.num_docs,
        log_interval=args.log_interval,
        resume_key={name: repr(value) for name, value in vars(args).items() if name not in _RUNTIME_FLAGS},
    )
    result = job.run(local_name(args.output_prefix), options)
    if result is None:  # another rank merged the parts, and prints the summary
        return
    if job.form is None:
        _print_document_summary(args, job, result)
    else:
        _print_example_summary(job, job.form, result)


def _print_document_summary(args: argparse.Namespace, job: PreprocessJob, result: WriteResult) -> None:
    for dataset in result.datasets:
        say(f"{dataset.prefix}: {dataset.document_count:,} documents, {dataset.token_count:,} tokens")
    _print_skipped(result, "empty documents")

    whole_files = job.reader.whole_text_files
    if whole_files and not args.text_split:
        subject = "each text file" if len(whole_files) > 1 else whole_files[0]
        notice(f"{subject} became one document. To divide it, add --text-split line or --text-split blank-line.")
    if args.text_split and not job.reader.text_files:
        notice("--text-split is ignored: it divides only plain text files, and there are none.")
    if args.as_gpt_neox and args.append_eod is None:
        notice("the documents have no separators, so a model cannot tell where one ends. --append-eod adds them.")


def _print_example_summary(job: PreprocessJob, form: ExampleFormat, result: WriteResult) -> None:
    num_tokens = 0
    for tokens, *others in job.datasets_by_key(result):
        num_tokens += tokens.token_count
        longest = IndexedDataset(tokens.prefix).sizes.max()
        say(f"{tokens.prefix}: {tokens.document_count:,} examples, {tokens.token_count:,} tokens, longest {longest:,}")
        for dataset, contents in zip(others, ("labels", "rewards"), strict=False):
            say(f"{dataset.prefix}: their {contents}")

    if job.uses_chat_template:
        say("Layout: the chat template")
    elif form.has_segments:
        say("Layout: the segments as they are")
    else:
        say("Layout: prompt, line break, response, end-of-document token")

    counts = result.counts
    say(f"Counted in the loss: {counts['counted']:,} tokens ({counts['counted'] / num_tokens:.0%})")
    if form.reward_field:
        say(f"Rewards: {counts['desirable']:,} good (above 0), {counts['undesirable']:,} bad")
    if form.max_length:
        say(
            f"Cut to {form.max_length:,} tokens: {counts['prompts_cut']:,} prompts by "
            f"{counts['prompt_tokens_cut']:,} tokens, {counts['responses_cut']:,} responses by "
            f"{counts['response_tokens_cut']:,} tokens"
        )
    _print_skipped(result, f"records without a response from {form.generation_role!r}")
    if counts[MARKED_BAD]:
        say(
            f"Left out: {counts[MARKED_BAD]:,} responses that 'label' or 'kto_tag' marks as bad. "
            "If the field means something else, add --ignore-fields with its name."
        )
    for description, occurrences in sorted(result.differences.items()):
        share = f"{occurrences.records:,} of {counts['records']:,} records"
        say(f"Changed: {description} in {share}, first in {occurrences.first}")


def _print_skipped(result: WriteResult, empty_records: str) -> None:
    if result.counts["empty"]:
        say(f"Left out: {result.counts['empty']:,} {empty_records}")
    if result.counts["bad"]:
        say(f"Left out: {result.counts['bad']:,} bad records")
