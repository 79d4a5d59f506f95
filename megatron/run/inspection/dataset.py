"""Tokens as text, divided where the loss starts or stops counting them.

A `.bin/.idx` dataset.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from megatron.data.checks import check_labels_line_up
from megatron.data.indexed import IndexedDataset
from megatron.data.members import IGNORED_LABEL
from megatron.data.sources import SCANNED_TOKENS
from megatron.data.survey import blocks, last_tokens, windows
from megatron.messages import UserError
from megatron.tokenizer.base import Tokenizer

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


PREVIEW_TOKENS = 100
ENDING_PROBES = 1000
BAR_WIDTH = 40


def describe_dataset(
    dataset: IndexedDataset,
    labels: IndexedDataset | None,
    tokenizer: Tokenizer | None,
    count: int,
    chosen: Sequence[int],
) -> Report:
    """Shows the `chosen` documents whole, or else the beginnings of `count` evenly spread ones."""
    if labels is not None:
        check_labels_line_up(dataset, labels)
    if absent := [number for number in chosen if not 0 <= number < len(dataset)]:
        raise UserError(f"{dataset.prefix} has no document {absent[0]}: it has {len(dataset):,}, numbered from 0.")
    numbers = chosen or np.linspace(0, len(dataset) - 1, min(count, len(dataset))).astype(int).tolist()
    values = _scan(dataset)
    report = {
        "dataset": dataset.prefix,
        "documents": len(dataset),
        "tokens": dataset.token_count,
        "dtype": dataset.dtype.name,
        "empty_documents": int((dataset.sizes == 0).sum()),
        "lengths": _lengths(dataset.sizes),
        "histogram": _histogram(dataset.sizes),
        "values": values,
        "labels": None if labels is None else _scan(labels),
        "ending": _ending(dataset),
        "samples": [_document(dataset, labels, tokenizer, n, None if chosen else PREVIEW_TOKENS) for n in numbers],
    }
    return report | _findings(report, tokenizer)


def _lengths(sizes: np.ndarray) -> Report | None:
    if not len(sizes):
        return None
    points = np.percentile(sizes, [0, 50, 90, 99, 100], method="inverted_cdf").astype(int).tolist()
    return dict(zip(("min", "median", "p90", "p99", "max"), points, strict=True)) | {"mean": float(sizes.mean())}


def _histogram(sizes: np.ndarray) -> list[Report]:
    """Bins that end at powers of two, from the first that is in use to the last."""
    edges = [0, 1, *(2**power + 1 for power in range(32))]
    counts, _ = np.histogram(sizes, edges)
    used = np.flatnonzero(counts)
    bins = range(used[0], used[-1] + 1) if len(used) else ()
    return [{"from": edges[at], "to": edges[at + 1] - 1, "documents": int(counts[at])} for at in bins]


def _scan(dataset: IndexedDataset) -> Report:
    read = ignored = 0
    extremes = []
    for block in blocks(dataset) if dataset.token_count <= SCANNED_TOKENS else windows(dataset):
        kept = block if block.min() >= 0 else block[block != IGNORED_LABEL]
        read, ignored = read + len(block), ignored + len(block) - len(kept)
        extremes += [int(kept.min()), int(kept.max())] if len(kept) else []
    smallest, largest = min(extremes, default=None), max(extremes, default=None)
    return {"read": read, "ignored": ignored, "smallest": smallest, "largest": largest}


def _ending(dataset: IndexedDataset) -> Report | None:
    ids, counts = np.unique(last_tokens(dataset, ENDING_PROBES), return_counts=True)
    return (
        {"id": int(ids[counts.argmax()]), "documents": int(counts.max()), "of": int(counts.sum())} if len(ids) else None
    )


def _document(
    dataset: IndexedDataset, labels: IndexedDataset | None, tokenizer: Tokenizer | None, number: int, limit: int | None
) -> Report:
    size = int(dataset.sizes[number])
    length = min(size, limit or size)
    counted = (dataset if labels is None else labels).read(number, 0, length) != IGNORED_LABEL
    runs = describe_runs(dataset.read(number, 0, length).tolist(), counted.tolist(), tokenizer)
    return {"document": number, "length": size, "shown": length, "runs": runs}


def _findings(report: Report, tokenizer: Tokenizer | None) -> Report:
    """Problems would stop training, and notes would not."""
    values, ending, problems, notes = report["values"], report["ending"], [], []
    if not report["tokens"]:
        problems.append("it holds no tokens")
    if (values["smallest"] or 0) < 0:
        problems.append(f"it holds the negative id {values['smallest']}")
    if tokenizer and (values["largest"] or 0) >= tokenizer.vocab_size:
        problems.append(f"it holds id {values['largest']}, and the tokenizer's ids end at {tokenizer.vocab_size - 1}")
    if values["ignored"]:
        notes.append("it holds -100, so it is a label dataset. To read it, inspect its tokens with --labels")
    elif ending and not report["labels"] and not _separates(ending, tokenizer):
        notes.append("documents do not end in an end-of-document token. Preprocess with --append-eod to add one")
    if not tokenizer:
        notes.append("to see text and check the ids, add the tokenizer flags of `deepy preprocess`, or --model")
    return {"problems": problems, "notes": notes}


def _separates(ending: Report, tokenizer: Tokenizer | None) -> bool:
    return 2 * ending["documents"] >= ending["of"] and (tokenizer is None or ending["id"] == tokenizer.eod_id)


def dataset_lines(report: Report) -> Iterator[str]:
    yield f"dataset {report['dataset']}"
    yield from table(_summary(report))
    if report["histogram"]:
        yield "\nlength in tokens"
        most = max(row["documents"] for row in report["histogram"])
        for row in report["histogram"]:
            bar = "#" * -(-row["documents"] * BAR_WIDTH // most)
            yield f"  {row['from']:>9,} to {row['to']:<9,} {row['documents']:>11,} {bar}".rstrip()
    for sample in report["samples"]:
        part = f", the first {sample['shown']:,} shown" if sample["shown"] < sample["length"] else ""
        yield f"\ndocument {sample['document']}: {sample['length']:,} tokens{part}"
        yield from (f"  {line}" for line in (run_lines if report["labels"] else run_texts)(sample["runs"]))
    yield ""
    yield from (f"note: {text}." for text in report["notes"])
    yield from (f"problem: {text}." for text in report["problems"])
    if not report["problems"]:
        yield "integrity: the index is consistent and fits the token file."


def _summary(report: Report) -> list[tuple[str, object]]:
    values, lengths, ending = report["values"], report["lengths"], report["ending"]
    empty = f" ({report['empty_documents']:,} empty)" if report["empty_documents"] else ""
    rows: list[tuple[str, object]] = [
        ("documents", f"{report['documents']:,}{empty}"),
        ("tokens", f"{report['tokens']:,} ({report['dtype']})"),
    ]
    if lengths:
        rows.append(("length", ", ".join(f"{name} {value:,.0f}" for name, value in lengths.items())))
    if values["largest"] is not None:
        scope = "all tokens" if values["read"] == report["tokens"] else f"a sample of {values['read']:,} tokens"
        rows.append(("ids", f"{values['smallest']} to {values['largest']}, in {scope}"))
    if ending:
        rows.append(
            ("last token", f"{ending['id']} in {ending['documents']:,} of the first {ending['of']:,} documents")
        )
    labels = report["labels"] or (values if values["ignored"] else None)
    if labels and labels["read"]:
        rows.append(("labelled", f"{1 - labels['ignored'] / labels['read']:.1%} of tokens"))
    return rows
