"""Which tokens stay of an example that is too long. The middle of the prompt goes first, and the response last."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron.data.indexed import IndexedDataset
from megatron.data.sources import IGNORED_LABEL


class Span(NamedTuple):
    offset: int
    length: int


def kept_prompt_length(prompt: int, response: int, length: int) -> int:
    """How many of a prompt's tokens stay: those that fit beside the response, or a quarter if that is too long."""
    return min(prompt, length - response if response < length else max(1, length // 4))


def kept_spans(start: int, end: int, prompt: int, length: int) -> list[Span]:
    """The response lies from `start` to `end`. What precedes it keeps `prompt` tokens, from both its ends."""
    response = min(end - start, length - prompt)
    if prompt == start:
        return [Span(0, start + response)]
    head = prompt // 2
    tail = prompt - head
    return [Span(0, head), Span(start - tail, tail + response)]


def take_spans(values: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    return np.concatenate([values[span.offset : span.offset + span.length] for span in spans])


def last_response(labels: np.ndarray) -> tuple[int, int]:
    """Where the last run of tokens that count starts and ends."""
    counted = labels != IGNORED_LABEL
    end = int(np.flatnonzero(counted).max(initial=-1)) + 1
    start = int(np.flatnonzero(~counted[:end]).max(initial=-1)) + 1
    return start, end


def truncate_example(labels: np.ndarray, length: int) -> list[Span]:
    start, end = last_response(labels)
    return kept_spans(start, end, kept_prompt_length(start, end - start, length), length)


def mask_partial_response(labels: np.ndarray, spans: Sequence[Span]) -> None:
    """In the labels of what stays. An earlier response whose beginning is gone teaches nothing."""
    if len(spans) > 1:
        after_gap = labels[spans[0].length :]
        after_gap[: int((after_gap == IGNORED_LABEL).argmax())] = IGNORED_LABEL


def truncate_pair(
    sides: Sequence[IndexedDataset], labels: IndexedDataset, document: int, length: int
) -> list[list[Span]]:
    """The spans of each side. Both keep the same prompt, and where they differ. `labels` are the first side's."""
    sizes = [int(side.sizes[document]) for side in sides]
    if max(sizes) <= length:
        return [[Span(0, size)] for size in sizes]
    return truncate_long_pair([side[document] for side in sides], labels[document], length)


def truncate_long_pair(sides: Sequence[np.ndarray], labels: np.ndarray, length: int) -> list[list[Span]]:
    sizes = [len(side) for side in sides]
    shared = common_prefix_length(sides[0], sides[1])
    start = min(shared, int((labels != IGNORED_LABEL).argmax()))
    prompt = kept_prompt_length(start, max(sizes) - start, length)
    if shared - start >= length - prompt:
        # The responses agree as far as they would be kept. What they share cancels in the loss, so it can go as prompt.
        start = shared
        prompt = kept_prompt_length(start, max(sizes) - start, length)
    return [kept_spans(start, size, prompt, length) for size in sizes]


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    """Of the beginning that both have. Each keeps at least one token of its own."""
    length = min(len(first), len(second)) - 1
    return int(np.append(first[:length] != second[:length], True).argmax())
