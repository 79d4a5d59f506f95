"""`deepy train-tokenizer`: train a byte-level BPE tokenizer on the user's own text."""

import argparse

from megatron.messages import notice, say
from megatron.paths import local_path
from megatron.run.arguments import Parser
from megatron.run.text_arguments import add_reader_arguments, read_options, token_text
from megatron.text.tokenizer_training import train_tokenizer
from megatron.tokenizer.base import END_OF_TEXT


def main(argv: list[str]) -> None:
    args = build_parser().parse_args(argv)

    trained = train_tokenizer(
        args.input,
        read_options(args, args.jsonl_keys),
        args.output,
        args.vocab_size,
        special_tokens=args.special_tokens,
        num_reserved_tokens=args.reserved_tokens,
        skip_bad_records=args.skip_bad_records,
    )
    if trained.vocab_size < args.vocab_size:
        notice(f"the text has too few different words for {args.vocab_size:,} tokens.")
    say(f"{trained.path}: {trained.vocab_size:,} tokens, learnt from {trained.num_characters:,} characters")
    if trained.num_bad_records:
        say(f"Left out: {trained.num_bad_records:,} bad records")
    say(f"Use it with --tokenizer-type HFTokenizer --vocab-file {trained.path}")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy train-tokenizer", description="Train a byte-level BPE tokenizer.")
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="the text to train on: files, folders or globs, as for `deepy preprocess`",
    )
    parser.add_argument(
        "--output",
        required=True,
        type=local_path,
        metavar="PATH",
        help="the .json file to write, or a folder to write tokenizer.json in",
    )
    parser.add_argument(
        "--vocab-size",
        type=int,
        default=32768,
        metavar="N",
        help="the vocabulary size, including special and reserved tokens (default: %(default)s)",
    )
    parser.add_argument(
        "--special-tokens",
        nargs="+",
        default=[],
        type=token_text,
        metavar="TEXT",
        help=f"special tokens to add besides {END_OF_TEXT}",
    )
    parser.add_argument(
        "--reserved-tokens",
        type=int,
        default=0,
        metavar="N",
        help="reserve N ids for tokens that are added later (default: 0)",
    )
    parser.add_argument(
        "--jsonl-keys",
        nargs="+",
        default=["text"],
        metavar="KEY",
        help="the fields or columns to train on (default: text)",
    )
    add_reader_arguments(parser)
    return parser
