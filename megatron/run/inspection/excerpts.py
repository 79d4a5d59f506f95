"""Tokens as text, divided where the loss starts or stops counting them."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from megatron.tokenizer import Tokenizer

Report = dict[str, Any]


def describe_runs(tokens: Sequence[int], counted: Sequence[bool], tokenizer: Tokenizer | None) -> list[Report]:
    runs = []
    for counts, pairs in groupby(zip(tokens, counted, strict=True), key=lambda pair: pair[1]):
        ids = [token for token, _ in pairs]
        decodable = tokenizer and 0 <= min(ids) <= max(ids) < tokenizer.vocab_size
        runs.append(
            {"counted": counts, "tokens": ids, "text": tokenizer.decode(ids) if tokenizer and decodable else None}
        )
    return runs


def run_texts(runs: list[Report]) -> list[str]:
    return [" ".join(map(str, run["tokens"])) if run["text"] is None else quote(run["text"]) for run in runs]


def run_lines(runs: list[Report]) -> Iterator[str]:
    for run, text in zip(runs, run_texts(runs), strict=True):
        yield f"{'loss' if run['counted'] else 'no loss':<7} {len(run['tokens']):>5}  {text}"


def quote(text: str) -> str:
    """On one line, and with nothing left in it that a terminal would obey."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in quoted)


def table(rows: Sequence[tuple[str, object]]) -> Iterator[str]:
    width = max(len(label) for label, _ in rows)
    return (f"  {label:<{width}}  {value}" for label, value in rows)
