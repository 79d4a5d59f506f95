"""Runs an encoder over a reader's chunks on several processes, and writes the results in order."""

from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from megatron.data.indexed import IndexedWriter
from megatron.messages import StatusLine, UserError, notice
from megatron.text.readers import Chunk, Reader, is_heavy
from megatron.text.records import BadRecord
from megatron.text.rewards import BAD, check_counts
from megatron.text.workers import WorkerDiedError, map_in_order

_BAD_RECORDS_SHOWN = 5


@dataclass
class Loss:
    """The records that have one kind of difference from their tokens."""

    first: str
    records: int = 0


@dataclass
class Encoded:
    """What became of one chunk."""

    datasets: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # ids and lengths, for each output
    counts: Counter[str] = field(default_factory=Counter)
    bad: list[BadRecord] = field(default_factory=list)
    losses: dict[str, Loss] = field(default_factory=dict)


class ChunkEncoder(Protocol):
    outputs: dict[str, np.dtype]  # how each dataset's name ends, and its element type

    def __call__(self, chunk: Chunk) -> Encoded: ...


@dataclass(frozen=True)
class Written:
    datasets: list[IndexedWriter]
    counts: Counter[str]
    losses: dict[str, Loss]


class Progress(StatusLine):
    def __init__(self, reader: Reader, expected_documents: int | None = None, interval: int = 1) -> None:
        super().__init__()
        self._reader, self._expected, self._interval = reader, expected_documents, interval
        self._shown_documents = 0

    def update(self, documents: int, tokens: int) -> None:
        if not self.is_due or documents - self._shown_documents < self._interval:
            return
        self._shown_documents = documents
        line = f"{documents:,} documents, {tokens:,} tokens, {tokens / self.seconds:,.0f} tokens/s"
        if share := min(1, documents / self._expected) if self._expected else self._reader.share_read():
            line += f", {share:.0%}, {self.seconds * (1 - share) / share:,.0f} s left"
        self.show(line)


def write_datasets(
    reader: Reader,
    encoder: ChunkEncoder,
    prefix: str,
    progress: Progress,
    *,
    workers: int = 1,
    skip_bad: bool = False,
    allow_empty: bool = False,
) -> Written:
    """Either all of the encoder's datasets appear, or what was there before stays."""
    counts: Counter[str] = Counter()
    losses: dict[str, Loss] = {}
    try:
        with ExitStack() as stack:
            stack.enter_context(closing(progress))
            writers = [stack.enter_context(IndexedWriter(prefix + end, t)) for end, t in encoder.outputs.items()]
            for encoded in stack.enter_context(closing(map_in_order(encoder, reader.chunks(), workers, is_heavy))):
                skip_or_raise(encoded.bad, counts, skip_bad)
                counts.update(encoded.counts)
                for kind, loss in encoded.losses.items():
                    losses.setdefault(kind, Loss(loss.first)).records += loss.records
                for writer, (tokens, sizes) in zip(writers, encoded.datasets, strict=True):
                    writer.add_many(tokens, sizes)
                progress.update(writers[0].document_count, writers[0].token_count)
            for writer in writers:
                if not allow_empty:
                    require_documents(writer, reader, counts)
                writer.finish()
    except OSError as error:
        raise UserError(f"{prefix} cannot be written: {error}\nChoose another place, or make room there.") from None
    except (MemoryError, WorkerDiedError):
        raise UserError(
            "Tokenising stopped, most likely for want of memory, and nothing was written.\n"
            "Use fewer --workers, or divide the longest documents, as with --text-split."
        ) from None
    return Written(writers, counts, losses)


def require_documents(writer: IndexedWriter, reader: Reader, counts: Counter[str]) -> None:
    check_counts(counts)
    if not writer.document_count and counts[BAD]:
        raise UserError(
            "Nothing was written, because 'label' or 'kto_tag' marks every response as bad.\n"
            "For KTO, name the field with --reward-field. To learn them, add --ignore-fields label kto_tag."
        )
    if not writer.document_count:
        raise UserError(
            f"Nothing was written, because {', '.join(reader.files[:3])} gave no document for "
            f"{writer.prefix}: {counts['empty']:,} records are empty and {counts['bad']:,} are bad."
        )


def skip_or_raise(bad: list[BadRecord], counts: Counter[str], skip: bool) -> None:
    for record in bad:
        if not skip:
            raise UserError(f"{record}\nTo leave such records out, add --skip-bad-records.")
        counts["bad"] += 1
        if counts["bad"] <= _BAD_RECORDS_SHOWN:
            notice(f"skipped {record}")
