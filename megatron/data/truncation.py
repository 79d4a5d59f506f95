"""Truncation of fine-tuning examples and preference pairs. Training, preprocessing and scoring all use these rules.

The middle of the prompt goes first, and the end of the response last. With 10 prompt tokens, 4 response tokens and room
for 8, the prompt keeps its first 2 tokens and its last 2:

    example   p p p p p p p p p p r r r r
    kept      p p . . . . . . p p r r r r      spans (0, 2) and (8, 6)
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron.data.indexed import IGNORED_LABEL, IndexedDataset


class Span(NamedTuple):
    """A run of tokens within one document."""

    offset: int
    length: int


def truncate_example(labels: np.ndarray, length: int) -> list[Span]:
    """Return the spans that fit an example into `length` tokens. All before its last response counts as prompt."""
    start, end = last_response(labels)
    return kept_spans(start, end, kept_prompt_length(start, end - start, length), length)


def truncate_pair(
    sides: Sequence[IndexedDataset], labels: IndexedDataset, document: int, length: int
) -> list[list[Span]]:
    """Return the spans that fit each side of a stored pair into `length` tokens. `labels` are the first side's."""
    sizes = [int(side.sizes[document]) for side in sides]
    if max(sizes) <= length:
        return [[Span(0, size)] for size in sizes]
    return truncate_long_pair([side[document] for side in sides], labels[document], length)


def truncate_long_pair(sides: Sequence[np.ndarray], labels: np.ndarray, length: int) -> list[list[Span]]:
    """Return each side's spans, for a pair that is too long. Both keep the same prompt, and where they first differ."""
    sizes = [len(side) for side in sides]
    shared = common_prefix_length(sides[0], sides[1])
    start = min(shared, int((labels != IGNORED_LABEL).argmax()))
    prompt = kept_prompt_length(start, max(sizes) - start, length)
    if shared - start >= length - prompt:
        # The responses agree as far as they would be kept. What they share cancels in the loss, so treat it as prompt.
        start = shared
        prompt = kept_prompt_length(start, max(sizes) - start, length)
    return [kept_spans(start, size, prompt, length) for size in sizes]


def kept_prompt_length(prompt: int, response: int, length: int) -> int:
    """Return how many prompt tokens to keep: what fits beside the response, or `length / 4` if that fills it alone."""
    if response < length:
        return min(prompt, length - response)
    return min(prompt, max(1, length // 4))


def kept_spans(start: int, end: int, prompt: int, length: int) -> list[Span]:
    """Return the spans of `prompt` tokens from both ends of the prompt, and of as much of the response as fits.

    The response is tokens `start` to `end - 1`.
    """
    response = min(end - start, length - prompt)
    if prompt == start:
        return [Span(0, start + response)]
    head = prompt // 2
    tail = prompt - head
    return [Span(0, head), Span(start - tail, tail + response)]


def take_spans(values: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    """Concatenate these spans of `values`."""
    return np.concatenate([values[span.offset : span.offset + span.length] for span in spans])


def mask_partial_response(labels: np.ndarray, spans: Sequence[Span]) -> None:
    """Mask, in the truncated `labels`, an earlier response whose start was cut out. Its rest teaches nothing."""
    if len(spans) > 1:
        after_gap = labels[spans[0].length :]
        first_masked = int((after_gap == IGNORED_LABEL).argmax())
        after_gap[:first_masked] = IGNORED_LABEL


def last_response(labels: np.ndarray) -> tuple[int, int]:
    """Return the start and the exclusive end of the last run of labelled tokens."""
    is_labelled = labels != IGNORED_LABEL
    end = int(np.flatnonzero(is_labelled).max(initial=-1)) + 1
    start = int(np.flatnonzero(~is_labelled[:end]).max(initial=-1)) + 1
    return start, end


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the common prefix, leaving each sequence at least one token of its own."""
    length = min(len(first), len(second)) - 1
    return int(np.append(first[:length] != second[:length], True).argmax())
