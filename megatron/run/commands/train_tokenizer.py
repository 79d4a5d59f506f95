"""`deepy train-tokenizer`: a byte-level BPE tokenizer from the user's own text."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain, count, islice, pairwise
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from megatron.files import atomic_file
from megatron.messages import UserError, notice, say
from megatron.paths import local_path
from megatron.run.arguments import Parser
from megatron.run.text_arguments import add_reader_arguments, read_options, token_text
from megatron.signals import unwind_on_signals
from megatron.text.pipeline import WorkerDiedError, consume_apart, skip_or_raise
from megatron.text.readers import Reader
from megatron.text.records import BadRecord
from megatron.tokenizer.additions import RESERVED_TOKEN
from megatron.tokenizer.base import END_OF_TEXT
from megatron.tokenizer.bulk import split_between_words
from megatron.tokenizer.pretrained import build_byte_level_backend

_LARGEST_VOCABULARY = 1 << 24
_MOST_RESERVED = 1 << 16
# The trainer takes time by the square of a word's length, so a longer run than this is learnt in pieces.
_LONGEST_WORD = 1024
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_LONGEST_WORD},}}|(?<!\s)\s{{{_LONGEST_WORD},}}")


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_args(argv)

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if not len(alphabet) < arguments.vocab_size <= _LARGEST_VOCABULARY:
        raise UserError(f"--vocab-size must be from 257 (every byte, and {END_OF_TEXT}) to {_LARGEST_VOCABULARY:,}.")
    special = _special_tokens(arguments, arguments.vocab_size - len(alphabet) - 1)
    output = arguments.output if arguments.output.suffix.lower() == ".json" else arguments.output / "tokenizer.json"
    reader = Reader(arguments.input, read_options(arguments, arguments.jsonl_keys, other_fields=False))
    if output.resolve() in [Path(file).resolve() for file in reader.files]:
        raise UserError(f"{output} is one of the inputs. Choose another --output.")
    in_a_model = any((output.parent / name).exists() for name in ("config.json", "tokenizer_config.json"))
    if in_a_model and output != arguments.output and output.exists():
        raise UserError(f"{output} belongs to a model. Choose another --output, or name that file to replace it.")
    trainer = trainers.BpeTrainer(
        vocab_size=arguments.vocab_size - len(special),
        special_tokens=[END_OF_TEXT],
        initial_alphabet=alphabet,
        show_progress=sys.stderr.isatty(),
    )

    def train(batches: Iterator[list[str]]) -> str:
        tokenizer = build_byte_level_backend(models.BPE())
        tokenizer.train_from_iterator(chain.from_iterable(batches), trainer)
        return tokenizer.to_str()

    counts: Counter[str] = Counter()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with unwind_on_signals():
            tokenizer = Tokenizer.from_str(consume_apart(train, _batches(reader, arguments, counts)))
        tokenizer.add_special_tokens(special)
        if not counts["characters"]:
            raise UserError(f"There is no text in {', '.join(reader.files[:3])}.")
        with atomic_file(output) as file:
            file.write(tokenizer.to_str().encode() + b"\n")
    except OSError as error:
        raise UserError(f"{output} cannot be written: {error}") from None
    except (MemoryError, WorkerDiedError):
        raise UserError(
            "Training stopped, most likely for want of memory, and nothing was written.\n"
            "Memory grows with the number of different words. Train on a sample of the text."
        ) from None
    if tokenizer.get_vocab_size() < arguments.vocab_size:
        notice(f"the text has too few different words for {arguments.vocab_size:,} tokens.")
    say(f"{output}: {tokenizer.get_vocab_size():,} tokens, learnt from {counts['characters']:,} characters")
    if counts["bad"]:
        say(f"Left out: {counts['bad']:,} bad records")
    say(f"Use it with --tokenizer-type HFTokenizer --vocab-file {output}")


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


def _special_tokens(arguments: argparse.Namespace, room: int) -> list[str]:
    """They take the last ids, and the reserved ones the very last."""
    named = [token for token in dict.fromkeys(arguments.special_tokens) if token != END_OF_TEXT]
    if not 0 <= arguments.reserved_tokens <= _MOST_RESERVED:
        raise UserError(f"--reserved-tokens must be from 0 to {_MOST_RESERVED:,}.")
    if short := [token for token in named if token in pre_tokenizers.ByteLevel.alphabet()]:
        raise UserError(f"{short[0]!r} stands for a byte, so it cannot be special. Give a text such as <|sep|>.")
    reserved = (token for token in map(RESERVED_TOKEN.format, count()) if token not in named)
    special = [*named, *islice(reserved, arguments.reserved_tokens)]
    if len(special) > room:
        raise UserError(f"--vocab-size has room for {room:,} special and reserved tokens, not {len(special):,}.")
    return special


def _batches(reader: Reader, arguments: argparse.Namespace, counts: Counter[str]) -> Iterator[list[str]]:
    special = sorted({END_OF_TEXT, *arguments.special_tokens}, key=len, reverse=True)
    separator = re.compile("|".join(map(re.escape, special)))
    for chunk in reader.chunks():
        batch: list[str] = []
        for record in chunk:
            try:
                if isinstance(record, BadRecord):
                    raise record
                texts = [record.text(key) for key in arguments.jsonl_keys]
            except BadRecord as bad:
                skip_or_raise([bad], counts, arguments.skip_bad_records)
                continue
            for text in texts:
                counts["characters"] += len(text)
                for document in separator.split(text):  # their letters would otherwise be learnt as words
                    for piece in split_between_words(document):
                        batch += _cut_long_runs(piece)
        yield batch


def _cut_long_runs(text: str) -> list[str]:
    cuts = [cut for run in _LONG_RUN.finditer(text) for cut in range(*run.span(), _LONGEST_WORD)[1:]]
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
