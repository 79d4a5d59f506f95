"""`deepy preprocess --messages-field`, under the flags of GPT-NeoX's preprocess_data_with_chat_template.py."""

import argparse

from megatron.config.schema.data import TokenizerConfig
from megatron.messages import UserError
from megatron.run.arguments import Parser
from megatron.run.commands.preprocess import add_common_arguments, write_examples
from megatron.run.text_arguments import (
    add_cleaning_argument,
    add_labelling_arguments,
    add_reader_arguments,
    add_reward_arguments,
    check_reward_flags,
)
from megatron.text.examples import ExampleFormat


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_args(argv)

    if arguments.for_rm and arguments.no_mask:
        raise UserError("--for-rm labels one token, and --no-mask all of them. Give one of the two.")
    check_reward_flags(arguments)
    forms = {
        key: ExampleFormat(
            messages_field=key,
            reward_field=arguments.reward_field,
            binary_reward=arguments.binary_reward,
            for_reward_model=arguments.for_rm,
            generation_role=arguments.generation_role,
            only_last=arguments.only_last,
            mask_prompts=not arguments.no_mask,
            max_length=arguments.max_length,
            template_source=arguments.chat_template,
            parse_control_tokens=True,
            allow_lossy=True,
            as_gpt_neox=True,
        )
        for key in arguments.jsonl_keys
    }
    write_examples(arguments, TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=arguments.tokenizer_path), forms)


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="preprocess_data_with_chat_template.py", description="Tokenise chats into token and label datasets."
    )
    add_common_arguments(parser)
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
