"""The flags of the commands that read raw text or fine-tuning examples."""

import argparse
from collections.abc import Sequence

from megatron.messages import UserError
from megatron.text import csv_files, inputs, text_files
from megatron.text.examples import ExampleFormat
from megatron.text.readers import ReadOptions


def add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading")
    group.add_argument(
        "--text-split", choices=text_files.SPLITS, help="what makes one document in a text file (default: file)"
    )
    group.add_argument("--encoding", help="of files without a byte-order mark (default: utf-8)")
    group.add_argument("--format", choices=inputs.FORMATS, help="default: by the extension, or else by the content")
    group.add_argument("--quoting", choices=csv_files.QUOTINGS, help="none: quotes in a CSV or TSV are ordinary text")
    group.add_argument("--skip-bad-records", action="store_true", help="count bad records instead of stopping at one")


def read_options(arguments: argparse.Namespace, fields: Sequence[str], other_fields: bool = True) -> ReadOptions:
    given = arguments.text_split, arguments.encoding, arguments.format
    return ReadOptions(*given, tuple(fields), other_fields, arguments.quoting)


def add_example_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fine-tuning data, in which only responses count in the loss")
    shape = group.add_mutually_exclusive_group()
    shape.add_argument("--prompt-field", metavar="NAME", help="the field of the prompt")
    group.add_argument("--response-field", metavar="NAME", help="the field of its response")
    shape.add_argument("--instructions", action="store_true", help="records have instruction, input and output")
    shape.add_argument("--messages-field", metavar="NAME", help="the field of a list of chat messages")
    group.add_argument("--no-chat-template", action="store_true", help="join prompt and response with a line break")
    add_labelling_arguments(group)


def add_labelling_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--chat-template", metavar="NAME", help="a Jinja file, or another model's folder or hub id")
    group.add_argument("--max-length", type=int, metavar="N", help="cut examples to N tokens, prompts first")
    group.add_argument("--only-last", action="store_true", help="count only the last response of a chat")
    group.add_argument("--generation-role", default="assistant", help="whose messages count (default: assistant)")


def example_format(arguments: argparse.Namespace) -> ExampleFormat | None:
    """The format that the flags of `add_example_arguments` describe, or None for plain documents."""
    if bool(arguments.prompt_field) != bool(arguments.response_field):
        raise UserError("--prompt-field and --response-field go together. Give both.")
    if arguments.messages_field and arguments.no_chat_template:
        raise UserError("--messages-field needs the chat template. Leave out --no-chat-template.")
    if arguments.chat_template and arguments.no_chat_template:
        raise UserError("--chat-template and --no-chat-template contradict each other. Give one.")
    chosen = ExampleFormat(
        messages_field=arguments.messages_field,
        prompt_field=arguments.prompt_field,
        response_field=arguments.response_field,
        chat_template=not arguments.no_chat_template,
        generation_role=arguments.generation_role,
        only_last=arguments.only_last,
        max_length=arguments.max_length,
        template_source=arguments.chat_template,
    )
    if arguments.messages_field or arguments.prompt_field or arguments.instructions:
        return chosen
    if chosen != ExampleFormat():
        raise UserError(
            "--max-length, --only-last, --generation-role and the chat template's flags are for fine-tuning data.\n"
            "Add --prompt-field and --response-field, --instructions or --messages-field."
        )
    return None
