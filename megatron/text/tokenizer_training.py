"""Training a byte-level BPE tokenizer, like GPT-2's, on the user's own text.

The vocabulary holds `<|endoftext|>`, all 256 bytes, the learnt merges, any other special tokens, and last the reserved
tokens, which added tokens can later replace without growing a model's embedding.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from megatron.files import atomic_file
from megatron.messages import UserError
from megatron.signals import unwind_on_signals
from megatron.text.pipeline import WorkerDiedError, consume_in_subprocess, skip_or_raise
from megatron.text.readers import Reader, ReadOptions
from megatron.text.records import BadRecord
from megatron.tokenizer.base import END_OF_TEXT
from megatron.tokenizer.build import RESERVED_TOKEN
from megatron.tokenizer.bulk import split_between_words
from megatron.tokenizer.pretrained import build_byte_level_backend

_MIN_VOCAB_SIZE = 257  # every byte, and <|endoftext|>
_MAX_VOCAB_SIZE = 1 << 24
_MAX_RESERVED_TOKENS = 1 << 16
# The trainer's time is quadratic in a word's length, so a longer run of characters is split into pieces.
_MAX_WORD_LENGTH = 1024
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_MAX_WORD_LENGTH},}}|(?<!\s)\s{{{_MAX_WORD_LENGTH},}}")


@dataclass(frozen=True)
class TrainedTokenizer:
    path: Path
    vocab_size: int
    """Smaller than requested if the text has too few different words."""
    num_characters: int
    num_bad_records: int


def train_tokenizer(
    names: Sequence[str],
    read_options: ReadOptions,
    output: Path,
    vocab_size: int,
    *,
    special_tokens: Sequence[str] = (),
    num_reserved_tokens: int = 0,
    skip_bad_records: bool = False,
) -> TrainedTokenizer:
    """Train on `read_options.fields` of the named inputs. `output` is a .json file, or a folder for tokenizer.json."""
    if not _MIN_VOCAB_SIZE <= vocab_size <= _MAX_VOCAB_SIZE:
        raise UserError(
            f"--vocab-size must be from {_MIN_VOCAB_SIZE} (every byte, and {END_OF_TEXT}) to {_MAX_VOCAB_SIZE:,}."
        )
    final_tokens = _resolve_final_tokens(special_tokens, num_reserved_tokens, room=vocab_size - _MIN_VOCAB_SIZE)
    reader = Reader(names, replace(read_options, other_fields=False))
    path = _resolve_output_path(output, reader.files)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(final_tokens),
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stderr.isatty(),
    )

    def train(batches: Iterator[list[str]]) -> str:
        backend = build_byte_level_backend(models.BPE())
        backend.train_from_iterator(chain.from_iterable(batches), trainer)
        return backend.to_str()  # as JSON, for the pipe back to the parent

    counts: Counter[str] = Counter()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with unwind_on_signals():
            batches = _read_batches(reader, special_tokens, counts, skip_bad_records)
            backend = tokenizers.Tokenizer.from_str(consume_in_subprocess(train, batches))
        backend.add_special_tokens(final_tokens)
        if not counts["characters"]:
            raise UserError(f"There is no text in {', '.join(reader.files[:3])}.")
        with atomic_file(path) as file:
            file.write(backend.to_str().encode() + b"\n")
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error}") from None
    except (MemoryError, WorkerDiedError):
        raise UserError(
            "Training stopped, most likely for want of memory, and nothing was written.\n"
            "Memory grows with the number of different words. Train on a sample of the text."
        ) from None
    return TrainedTokenizer(path, backend.get_vocab_size(), counts["characters"], counts["bad"])


def _resolve_final_tokens(special_tokens: Sequence[str], num_reserved: int, room: int) -> list[str]:
    """Return the tokens that take the last ids: the user's special tokens, and then the reserved ones."""
    if not 0 <= num_reserved <= _MAX_RESERVED_TOKENS:
        raise UserError(f"--reserved-tokens must be from 0 to {_MAX_RESERVED_TOKENS:,}.")
    named = [token for token in dict.fromkeys(special_tokens) if token != END_OF_TEXT]
    for token in named:
        if token in pre_tokenizers.ByteLevel.alphabet():
            raise UserError(f"{token!r} stands for a byte, so it cannot be special. Give a text such as <|sep|>.")
    reserved = (token for token in map(RESERVED_TOKEN.format, count()) if token not in named)
    tokens = [*named, *islice(reserved, num_reserved)]
    if len(tokens) > room:
        raise UserError(f"--vocab-size has room for {room:,} special and reserved tokens, not {len(tokens):,}.")
    return tokens


def _resolve_output_path(output: Path, input_files: Sequence[str]) -> Path:
    """Return the file to write. It must not be an input, nor a model's tokenizer that the user has not named."""
    path = output if output.suffix.lower() == ".json" else output / "tokenizer.json"
    if path.resolve() in [Path(file).resolve() for file in input_files]:
        raise UserError(f"{path} is one of the inputs. Choose another --output.")
    is_in_model_folder = (path.parent / "config.json").exists() or (path.parent / "tokenizer_config.json").exists()
    if is_in_model_folder and path != output and path.exists():
        raise UserError(f"{path} belongs to a model. Choose another --output, or name that file to replace it.")
    return path


def _read_batches(
    reader: Reader, special_tokens: Sequence[str], counts: Counter[str], skip_bad_records: bool
) -> Iterator[list[str]]:
    """Yield the training texts of each chunk, and count characters and bad records in `counts`."""
    # Special tokens are cut out of the text, or their letters would be learnt as words.
    longest_first = sorted({END_OF_TEXT, *special_tokens}, key=len, reverse=True)
    separator = re.compile("|".join(map(re.escape, longest_first)))
    for chunk in reader.chunks():
        batch: list[str] = []
        for record in chunk:
            try:
                if isinstance(record, BadRecord):
                    raise record
                texts = list(map(record.text, reader.options.fields))
            except BadRecord as error:
                skip_or_raise([error], counts, skip_bad_records)
                continue
            for text in texts:
                counts["characters"] += len(text)
                for document in separator.split(text):
                    for piece in split_between_words(document):
                        batch += _split_long_runs(piece)
        yield batch


def _split_long_runs(text: str) -> Iterator[str]:
    """Cut the text inside each word or run of whitespace that is longer than `_MAX_WORD_LENGTH`."""
    start = 0
    for run in _LONG_RUN.finditer(text):
        for end in range(run.start() + _MAX_WORD_LENGTH, run.end(), _MAX_WORD_LENGTH):
            yield text[start:end]
            start = end
    yield text[start:]
