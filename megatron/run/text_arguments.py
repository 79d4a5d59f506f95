"""The flags of the commands that read raw text or fine-tuning examples."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from megatron.config.schema.data import TokenizerType
from megatron.messages import UserError, import_extra
from megatron.text import formats, inputs
from megatron.text.examples import ExampleFormat
from megatron.text.readers import ReadOptions
from megatron.text.records import fold_case, is_valid_unicode


def add_text_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Every flag that decides a record's tokens, but for the tokenizer's files and --jsonl-keys.

    Returns the group of the pairs' flags.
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
    add_example_arguments(parser)
    pairs = add_pair_arguments(parser)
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


def add_cleaning_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ftfy", action="store_true", help="repair garbled text with ftfy before tokenising; needs the `data` extra"
    )


def resolve_cleaner(arguments: argparse.Namespace) -> Callable[[str], str]:
    return import_extra("ftfy", "data", "--ftfy").fix_text if arguments.ftfy else str


def add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading input files")
    group.add_argument(
        "--text-split",
        choices=formats.TEXT_SPLITS,
        help="what counts as one document in a plain text file (default: file)",
    )
    group.add_argument("--encoding", help="the text encoding of files that have no byte-order mark (default: utf-8)")
    group.add_argument(
        "--format",
        choices=inputs.FORMATS,
        help="the format of the input files (default: detected from the extension, or else the content)",
    )
    group.add_argument(
        "--quoting",
        choices=formats.QUOTINGS,
        help="whether quotes in a CSV or TSV file enclose cells (csv) or are ordinary text (none) (default: detected)",
    )
    group.add_argument(
        "--skip-bad-records", action="store_true", help="skip and count bad records instead of stopping at the first"
    )


def read_options(arguments: argparse.Namespace, fields: Sequence[str], other_fields: bool = True) -> ReadOptions:
    given = arguments.text_split, arguments.encoding, arguments.format
    return ReadOptions(*given, tuple(fields), other_fields, arguments.quoting)


def token_text(text: str) -> str:
    if not text.strip() or not is_valid_unicode(text):
        raise argparse.ArgumentTypeError(f"{text!a} cannot be a token: give UTF-8 text that is not blank")
    return text


def add_example_arguments(parser: argparse.ArgumentParser) -> None:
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


def add_pair_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """They go with those of `add_example_arguments`."""
    group = parser.add_argument_group("preference pairs (without --prompt-field, the prompt is their common prefix)")
    group.add_argument("--chosen-field", metavar="NAME", help="the field that holds the preferred response")
    group.add_argument(
        "--rejected-field",
        metavar="NAME",
        help="the field that holds the rejected response; repeat the chosen field if that holds ranked answers",
    )
    return group


def add_reward_arguments(parser: argparse.ArgumentParser, flag: str = "--reward-field") -> None:
    group = parser.add_argument_group("rewards, for KTO")
    group.add_argument(
        flag, dest="reward_field", metavar="NAME", help="the field that holds the reward: true, false or a number"
    )
    group.add_argument(
        "--binary-reward",
        action="store_true",
        help="store +1 for any reward above 0, even a low rating, and -1 otherwise",
    )


def add_labelling_arguments(group: argparse._ArgumentGroup) -> None:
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


def example_format(arguments: argparse.Namespace) -> ExampleFormat | None:
    """The format that the flags of `add_example_arguments` describe, or None for plain documents."""
    given = vars(arguments)  # not every command has the flags of pairs and rewards
    messages_field = arguments.messages_field
    prompt_field = arguments.prompt_field
    has_examples = messages_field or prompt_field or arguments.instructions or given.get("chosen_field")
    if given.get("chosen_field") or given.get("rejected_field"):
        _check_pair_flags(given)
        # Each of the three flags then names the prompt.
        prompt_field = "instruction" if arguments.instructions else prompt_field or messages_field
        messages_field = None
    elif bool(arguments.prompt_field) != bool(arguments.response_field):
        raise UserError("--prompt-field and --response-field go together. Give both.")
    if arguments.chat_template and arguments.no_chat_template:
        raise UserError("--chat-template and --no-chat-template contradict each other. Give one.")
    check_reward_flags(arguments)
    form = ExampleFormat(
        messages_field=messages_field,
        prompt_field=prompt_field,
        response_field=arguments.response_field,
        chosen_field=given.get("chosen_field"),
        rejected_field=given.get("rejected_field"),
        reward_field=given.get("reward_field"),
        binary_reward=given.get("binary_reward", False),
        chat_template=not arguments.no_chat_template,
        generation_role=arguments.generation_role,
        only_last=arguments.only_last,
        max_length=arguments.max_length,
        template_source=arguments.chat_template,
        ignored_fields=tuple(arguments.ignore_fields),
        parse_control_tokens=arguments.parse_control_tokens,
        allow_lossy=arguments.allow_lossy,
        filter_by_label=arguments.filter_by_label,
    )
    if arguments.messages_field and arguments.no_chat_template and not form.has_segments:
        raise UserError("--messages-field needs the chat template. Leave out --no-chat-template.")
    if form.has_segments and (form.template_source or form.only_last):
        raise UserError("Segments bring their own layout and labels. Leave out --chat-template and --only-last.")
    if has_examples:
        if needed := set(map(fold_case, form.fields)) & set(map(fold_case, form.ignored_fields)):
            raise UserError(
                f"--ignore-fields names {min(needed)}, which the other flags need. Take it out of the list."
            )
        return form
    if form != ExampleFormat():
        raise UserError(
            "--max-length, --only-last, --generation-role, --reward-field, --ignore-fields, --parse-control-tokens, "
            "--filter-by-label, --allow-lossy and the chat template's flags are for fine-tuning data.\n"
            "Add --prompt-field and --response-field, --instructions or --messages-field."
        )
    return None


def check_reward_flags(arguments: argparse.Namespace) -> None:
    if vars(arguments).get("binary_reward") and not arguments.reward_field:
        raise UserError("--binary-reward needs the field of the reward. Name it, or leave the flag out.")


def _check_pair_flags(given: Mapping[str, Any]) -> None:
    if not (given["chosen_field"] and given["rejected_field"]):
        raise UserError("--chosen-field and --rejected-field go together. Give both.")
    for name in ("response_field", "reward_field", "only_last", "filter_by_label"):
        if given.get(name):
            raise UserError(f"--{name.replace('_', '-')} is not for preference pairs. Leave it out.")
