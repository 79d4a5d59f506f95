"""What all of `deepy inspect`'s reports share: tables, and tokens shown as text with their loss mask."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from megatron.tokenizer.base import Tokenizer

Report = dict[str, Any]


def describe_spans(tokens: Sequence[int], loss_mask: Sequence[bool], tokenizer: Tokenizer | None) -> list[Report]:
    """Split tokens where the loss mask changes, and decode each span whose ids the tokenizer knows."""
    spans = []
    for in_loss, pairs in groupby(zip(tokens, loss_mask, strict=True), key=lambda pair: pair[1]):
        ids = [token for token, _ in pairs]
        text = None
        if tokenizer and min(ids) >= 0 and max(ids) < tokenizer.vocab_size:
            text = tokenizer.decode(ids)
        spans.append({"counted": in_loss, "tokens": ids, "text": text})
    return spans


def format_spans(spans: list[Report], show_mask: bool = True) -> Iterator[str]:
    """Yield a line for each span: its quoted text, or its ids where it has no text."""
    for span in spans:
        if span["text"] is None:
            text = " ".join(map(str, span["tokens"]))
        else:
            text = _quote(span["text"])
        if show_mask:
            mask = "loss" if span["counted"] else "no loss"
            text = f"{mask:<7} {len(span['tokens']):>5}  {text}"
        yield text


def format_table(rows: Sequence[tuple[str, object]]) -> Iterator[str]:
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        yield f"  {label:<{width}}  {value}"


def _quote(text: str) -> str:
    """Put text on one line, and escape every character that a terminal would obey."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in quoted)
