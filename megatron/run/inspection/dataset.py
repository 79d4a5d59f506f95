"""The report on a `.bin/.idx` dataset: its sizes, its range of ids, a few documents, and what would stop training."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from megatron.data.checks import check_labels_line_up
from megatron.data.indexed import IGNORED_LABEL, IndexedDataset
from megatron.data.opening import SCANNED_TOKENS
from megatron.data.sources import iter_blocks, iter_windows, last_tokens
from megatron.messages import UserError
from megatron.run.inspection.report import Report, describe_spans, format_spans, format_table
from megatron.tokenizer.base import Tokenizer

_PREVIEW_TOKENS = 100
_ENDING_DOCUMENTS = 1000  # how many documents' last tokens are read
_BAR_WIDTH = 40


def describe_dataset(
    dataset: IndexedDataset,
    labels: IndexedDataset | None,
    tokenizer: Tokenizer | None,
    num_previews: int,
    chosen: Sequence[int],
) -> Report:
    """Describe a dataset, with the `chosen` documents in full, or else the start of evenly spaced ones."""
    if labels is not None:
        check_labels_line_up(dataset, labels)
    for number in chosen:
        if not 0 <= number < len(dataset):
            raise UserError(f"{dataset.prefix} has no document {number}: it has {len(dataset):,}, numbered from 0.")
    if chosen:
        shown = chosen
        max_tokens = None
    else:
        shown = np.linspace(0, len(dataset) - 1, min(num_previews, len(dataset))).astype(int).tolist()
        max_tokens = _PREVIEW_TOKENS
    report = {
        "dataset": dataset.prefix,
        "documents": len(dataset),
        "tokens": dataset.token_count,
        "dtype": dataset.dtype.name,
        "empty_documents": int((dataset.sizes == 0).sum()),
        "lengths": _length_statistics(dataset.sizes),
        "histogram": _length_histogram(dataset.sizes),
        "values": _scan_ids(dataset),
        "labels": None if labels is None else _scan_ids(labels),
        "ending": _commonest_last_token(dataset),
        "samples": [_describe_document(dataset, labels, tokenizer, number, max_tokens) for number in shown],
    }
    return report | {"problems": _find_problems(report, tokenizer), "notes": _find_notes(report, tokenizer)}


def format_dataset(report: Report) -> Iterator[str]:
    yield f"dataset {report['dataset']}"
    yield from format_table(_summary_rows(report))
    if report["histogram"]:
        yield "\nlength in tokens"
        tallest = max(row["documents"] for row in report["histogram"])
        for row in report["histogram"]:
            bar = "#" * math.ceil(row["documents"] * _BAR_WIDTH / tallest)
            yield f"  {row['from']:>9,} to {row['to']:<9,} {row['documents']:>11,} {bar}".rstrip()
    for sample in report["samples"]:
        heading = f"\ndocument {sample['document']}: {sample['length']:,} tokens"
        if sample["shown"] < sample["length"]:
            heading += f", the first {sample['shown']:,} shown"
        yield heading
        for line in format_spans(sample["runs"], show_mask=bool(report["labels"])):
            yield f"  {line}"
    yield ""
    for text in report["notes"]:
        yield f"note: {text}."
    for text in report["problems"]:
        yield f"problem: {text}."
    if not report["problems"]:
        yield "integrity: the index is consistent and fits the token file."


def _length_statistics(sizes: np.ndarray) -> Report | None:
    if not len(sizes):
        return None
    percentiles = np.percentile(sizes, [0, 50, 90, 99, 100], method="inverted_cdf").astype(int).tolist()
    return dict(zip(("min", "median", "p90", "p99", "max"), percentiles, strict=True)) | {"mean": float(sizes.mean())}


def _length_histogram(sizes: np.ndarray) -> list[Report]:
    """Count documents in bins that end at powers of two, from the first bin in use to the last."""
    edges = [0, 1, *(2**power + 1 for power in range(32))]
    counts, _ = np.histogram(sizes, edges)
    used = np.flatnonzero(counts)
    if not len(used):
        return []
    bins = range(used[0], used[-1] + 1)
    return [{"from": edges[index], "to": edges[index + 1] - 1, "documents": int(counts[index])} for index in bins]


def _scan_ids(dataset: IndexedDataset) -> Report:
    """Find the smallest and largest id, and count ignored labels. A large dataset is only sampled."""
    chunks = iter_blocks(dataset) if dataset.token_count <= SCANNED_TOKENS else iter_windows(dataset)
    num_read = 0
    num_ignored = 0
    extremes = []
    for chunk in chunks:
        ids = chunk
        if chunk.min() < 0:
            ids = chunk[chunk != IGNORED_LABEL]
        num_read += len(chunk)
        num_ignored += len(chunk) - len(ids)
        if len(ids):
            extremes += [int(ids.min()), int(ids.max())]
    return {
        "read": num_read,
        "ignored": num_ignored,
        "smallest": min(extremes, default=None),
        "largest": max(extremes, default=None),
    }


def _commonest_last_token(dataset: IndexedDataset) -> Report | None:
    ids, counts = np.unique(last_tokens(dataset, _ENDING_DOCUMENTS), return_counts=True)
    if not len(ids):
        return None
    return {"id": int(ids[counts.argmax()]), "documents": int(counts.max()), "of": int(counts.sum())}


def _describe_document(
    dataset: IndexedDataset,
    labels: IndexedDataset | None,
    tokenizer: Tokenizer | None,
    number: int,
    max_tokens: int | None,
) -> Report:
    size = int(dataset.sizes[number])
    length = min(size, max_tokens or size)
    tokens = dataset.read(number, 0, length)
    targets = tokens if labels is None else labels.read(number, 0, length)
    spans = describe_spans(tokens.tolist(), (targets != IGNORED_LABEL).tolist(), tokenizer)
    return {"document": number, "length": size, "shown": length, "runs": spans}


def _find_problems(report: Report, tokenizer: Tokenizer | None) -> list[str]:
    """Return what would stop training."""
    values = report["values"]
    problems = []
    if not report["tokens"]:
        problems.append("it holds no tokens")
    if (values["smallest"] or 0) < 0:
        problems.append(f"it holds the negative id {values['smallest']}")
    if tokenizer and (values["largest"] or 0) >= tokenizer.vocab_size:
        problems.append(f"it holds id {values['largest']}, and the tokenizer's ids end at {tokenizer.vocab_size - 1}")
    return problems


def _find_notes(report: Report, tokenizer: Tokenizer | None) -> list[str]:
    """Return what is worth knowing, but would not stop training."""
    ending = report["ending"]
    notes = []
    if report["values"]["ignored"]:
        notes.append("it holds -100, so it is a label dataset. To read it, inspect its tokens with --labels")
    elif ending and not report["labels"] and not _ends_with_eod(ending, tokenizer):
        notes.append("documents do not end in an end-of-document token. Preprocess with --append-eod to add one")
    if not tokenizer:
        notes.append("to see text and check the ids, add the tokenizer flags of `deepy preprocess`, or --model")
    return notes


def _ends_with_eod(ending: Report, tokenizer: Tokenizer | None) -> bool:
    """Return whether at least half of the documents end in one token, which is the tokenizer's EOD if that is known."""
    if tokenizer is not None and ending["id"] != tokenizer.eod_id:
        return False
    return 2 * ending["documents"] >= ending["of"]


def _summary_rows(report: Report) -> list[tuple[str, object]]:
    documents = f"{report['documents']:,}"
    if report["empty_documents"]:
        documents += f" ({report['empty_documents']:,} empty)"
    rows: list[tuple[str, object]] = [("documents", documents), ("tokens", f"{report['tokens']:,} ({report['dtype']})")]
    if report["lengths"]:
        rows.append(("length", ", ".join(f"{name} {value:,.0f}" for name, value in report["lengths"].items())))

    values = report["values"]
    if values["largest"] is not None:
        scope = "all tokens" if values["read"] == report["tokens"] else f"a sample of {values['read']:,} tokens"
        rows.append(("ids", f"{values['smallest']} to {values['largest']}, in {scope}"))
    ending = report["ending"]
    if ending:
        text = f"{ending['id']} in {ending['documents']:,} of the first {ending['of']:,} documents"
        rows.append(("last token", text))

    labels = report["labels"]
    if not labels and values["ignored"]:  # the dataset itself is a label dataset
        labels = values
    if labels and labels["read"]:
        rows.append(("labelled", f"{1 - labels['ignored'] / labels['read']:.1%} of tokens"))
    return rows
