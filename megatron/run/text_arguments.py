"""The flags shared by the commands that read raw text or fine-tuning examples, and the settings that they describe."""

import argparse
from collections.abc import Callable, Sequence
from typing import get_args

from megatron.config.schema.data import TokenizerType
from megatron.messages import UserError, import_extra
from megatron.text.examples import ExampleFormat
from megatron.text.formats import QUOTINGS, TEXT_SPLITS
from megatron.text.readers import ReadOptions
from megatron.text.records import fold_case, is_valid_unicode
from megatron.text.streams import FORMATS


def add_text_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add every flag that affects a record's tokens, except the tokenizer's files and --jsonl-keys.

    Return the group of the flags for preference pairs, so that a command can add its own to it.
    """
    add_reader_arguments(parser)
    add_cleaning_argument(parser)
    parser.add_argument(
        "--append-eod",
        action=argparse.BooleanOptionalAction,
        help="end each plain document with the end-of-document (EOS) token (default: yes, except in GPT-NeoX's script)",
    )
    parser.add_argument(
        "--added-tokens",
        nargs="+",
        default=[],
        type=token_text,
        metavar="TEXT",
        help="add each text to the tokenizer as one new token",
    )
    _add_example_arguments(parser)
    pairs = _add_pair_arguments(parser)
    add_reward_arguments(parser)
    return pairs


def add_tokenizer_arguments(parser: argparse.ArgumentParser, title: str = "tokenizer") -> None:
    """Add the flags that name a tokenizer's kind and files."""
    group = parser.add_argument_group(title)
    group.add_argument(
        "--tokenizer-type",
        choices=get_args(TokenizerType),
        help="the kind of tokenizer (default: GPT2BPETokenizer with --merge-file, and otherwise HFTokenizer)",
    )
    group.add_argument(
        "--vocab-file",
        metavar="FILE",
        help="the vocabulary file; for HFTokenizer, a tokenizer.json, a model's folder or hub id, or a run",
    )
    group.add_argument("--merge-file", metavar="FILE", help="the merges file of GPT2BPETokenizer")


def add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `read_options` reads, and --skip-bad-records."""
    group = parser.add_argument_group("reading input files")
    group.add_argument(
        "--text-split",
        choices=TEXT_SPLITS,
        help="what counts as one document in a plain text file (default: file)",
    )
    group.add_argument("--encoding", help="the text encoding of files that have no byte-order mark (default: utf-8)")
    group.add_argument(
        "--format",
        choices=FORMATS,
        help="the format of the input files (default: detected from the extension, or else the content)",
    )
    group.add_argument(
        "--quoting",
        choices=QUOTINGS,
        help="whether quotes in a CSV or TSV file enclose cells (csv) or are ordinary text (none) (default: detected)",
    )
    group.add_argument(
        "--skip-bad-records", action="store_true", help="skip and count bad records instead of stopping at the first"
    )


def add_cleaning_argument(parser: argparse.ArgumentParser) -> None:
    """Add the flag that `resolve_cleaner` reads."""
    parser.add_argument(
        "--ftfy", action="store_true", help="repair garbled text with ftfy before tokenising; needs the `data` extra"
    )


def add_labelling_arguments(group: argparse._ArgumentGroup) -> None:
    """Add the fine-tuning flags that GPT-NeoX's chat script has too."""
    group.add_argument(
        "--chat-template",
        metavar="NAME",
        help="the chat template to use: `default`, a Jinja file, or a model's folder or hub id",
    )
    group.add_argument(
        "--max-length", type=int, metavar="N", help="truncate each example to N tokens, cutting the prompt first"
    )
    group.add_argument("--only-last", action="store_true", help="count only the last response of each chat in the loss")
    group.add_argument(
        "--generation-role",
        default="assistant",
        metavar="ROLE",
        help="the role whose messages count in the loss (default: assistant)",
    )


def add_reward_arguments(parser: argparse.ArgumentParser, flag: str = "--reward-field") -> None:
    """Add the flags for KTO. GPT-NeoX's chat script has its own name for `flag`."""
    group = parser.add_argument_group("rewards, for KTO")
    group.add_argument(
        flag, dest="reward_field", metavar="NAME", help="the field that holds the reward: true, false or a number"
    )
    group.add_argument(
        "--binary-reward",
        action="store_true",
        help="store +1 for any reward above 0, even a low rating, and -1 otherwise",
    )


def _add_example_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fine-tuning (SFT) data, where only responses count in the loss")
    shape = group.add_mutually_exclusive_group()
    shape.add_argument("--prompt-field", metavar="NAME", help="the field that holds the prompt")
    group.add_argument("--response-field", metavar="NAME", help="the field that holds the response")
    shape.add_argument(
        "--instructions",
        action="store_true",
        help="read Alpaca-style records, with instruction, input and output fields",
    )
    shape.add_argument("--messages-field", metavar="NAME", help="the field that holds a list of chat messages")
    group.add_argument(
        "--no-chat-template",
        action="store_true",
        help="join prompt and response with a line break instead of applying the chat template",
    )
    add_labelling_arguments(group)
    group.add_argument(
        "--ignore-fields",
        nargs="+",
        default=[],
        metavar="NAME",
        help="do not read these fields, such as `input` or `label`",
    )
    group.add_argument(
        "--filter-by-label",
        action="store_true",
        help="drop responses whose label is false, 0 or -1, even if the labels look like classes",
    )
    group.add_argument(
        "--parse-control-tokens",
        action="store_true",
        help="encode text that spells a control token as that token, not as plain text",
    )
    group.add_argument(
        "--allow-lossy",
        action="store_true",
        help="accept records even if the chat template or the tokenizer loses part of them",
    )


def _add_pair_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("preference pairs (without --prompt-field, the prompt is their common prefix)")
    group.add_argument("--chosen-field", metavar="NAME", help="the field that holds the preferred response")
    group.add_argument(
        "--rejected-field",
        metavar="NAME",
        help="the field that holds the rejected response; repeat the chosen field if that holds ranked answers",
    )
    return group


def token_text(text: str) -> str:
    """Parse the value of a flag that names a new token."""
    if not text.strip() or not is_valid_unicode(text):
        raise argparse.ArgumentTypeError(f"{text!a} cannot be a token: give UTF-8 text that is not blank")
    return text


def read_options(args: argparse.Namespace, fields: Sequence[str] = ()) -> ReadOptions:
    """Return the reader's options. `fields` are the fields that the command will read."""
    return ReadOptions(
        text_split=args.text_split,
        encoding=args.encoding,
        format=args.format,
        fields=tuple(fields),
        quoting=args.quoting,
    )


def resolve_cleaner(args: argparse.Namespace) -> Callable[[str], str]:
    """Return the function to apply to each text before it is tokenised."""
    if args.ftfy:
        return import_extra("ftfy", "data", "--ftfy").fix_text
    return str


def example_format(args: argparse.Namespace) -> ExampleFormat | None:
    """Return the fine-tuning format that the flags of `add_text_arguments` describe, or None for plain documents."""
    messages_field = args.messages_field
    prompt_field = args.prompt_field
    if args.chosen_field or args.rejected_field:
        _validate_pair_flags(args)
        # With pairs, --instructions and --messages-field are other ways to name the prompt's field.
        if args.instructions:
            prompt_field = "instruction"
        elif not prompt_field:
            prompt_field = messages_field
        messages_field = None
    elif bool(args.prompt_field) != bool(args.response_field):
        raise UserError("--prompt-field and --response-field go together. Give both.")
    if args.chat_template and args.no_chat_template:
        raise UserError("--chat-template and --no-chat-template contradict each other. Give one.")
    validate_reward_flags(args)

    form = ExampleFormat(
        messages_field=messages_field,
        prompt_field=prompt_field,
        response_field=args.response_field,
        chosen_field=args.chosen_field,
        rejected_field=args.rejected_field,
        reward_field=args.reward_field,
        binary_reward=args.binary_reward,
        chat_template=not args.no_chat_template,
        generation_role=args.generation_role,
        only_last=args.only_last,
        max_length=args.max_length,
        template_source=args.chat_template,
        ignored_fields=tuple(args.ignore_fields),
        parse_control_tokens=args.parse_control_tokens,
        allow_lossy=args.allow_lossy,
        filter_by_label=args.filter_by_label,
    )
    if not (args.messages_field or args.prompt_field or args.instructions or args.chosen_field):
        if form != ExampleFormat():
            raise UserError(
                "--max-length, --only-last, --generation-role, --reward-field, --ignore-fields, "
                "--parse-control-tokens, --filter-by-label, --allow-lossy and the chat template's flags are for "
                "fine-tuning data.\nAdd --prompt-field and --response-field, --instructions or --messages-field."
            )
        return None

    if args.messages_field and args.no_chat_template and not form.has_segments:
        raise UserError("--messages-field needs the chat template. Leave out --no-chat-template.")
    if form.has_segments and (form.template_source or form.only_last):
        raise UserError("Segments bring their own layout and labels. Leave out --chat-template and --only-last.")
    conflicts = set(map(fold_case, form.fields)) & set(map(fold_case, form.ignored_fields))
    if conflicts:
        raise UserError(f"--ignore-fields names {min(conflicts)}, which the other flags need. Take it out of the list.")
    return form


def validate_reward_flags(args: argparse.Namespace) -> None:
    if args.binary_reward and not args.reward_field:
        raise UserError("--binary-reward needs the field of the reward. Name it, or leave the flag out.")


def _validate_pair_flags(args: argparse.Namespace) -> None:
    if not (args.chosen_field and args.rejected_field):
        raise UserError("--chosen-field and --rejected-field go together. Give both.")
    for name in ("response_field", "reward_field", "only_last", "filter_by_label"):
        if getattr(args, name):
            raise UserError(f"--{name.replace('_', '-')} is not for preference pairs. Leave it out.")
