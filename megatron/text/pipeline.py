"""A function over a stream of items, on forked processes, in order and in bounded memory.

Runs an encoder over a reader's chunks on several processes, and writes the results in order.

Several ranks preprocess one input. They share nothing but the output's folder, and its locks.

The files are cut into parts that do not depend on the number of ranks. A part is a dataset with a receipt, so it
outlives a kill. A rank does its own share, and then whatever is left. So the job ends although a rank has died, or
was given other files and another output.
"""

import math
import os
import resource
import shutil
import traceback
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from pydantic import BaseModel

from megatron.data.forking import end_workers, fork_workers
from megatron.data.index_cache import digest
from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.files import atomic_file, file_lock, remove_abandoned_drafts
from megatron.messages import UserError, notice, say
from megatron.progress import StatusLine
from megatron.text.readers import Chunk, Reader, is_heavy
from megatron.text.records import BadRecord
from megatron.text.rewards import BAD, validate_label_counts

Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerDiedError(Exception):
    pass


def map_in_order(
    work: Callable[[Item], Result],
    items: Iterator[Item],
    workers: int,
    is_risky: Callable[[Item], bool] = lambda _: False,
) -> Generator[Result, None, None]:
    """No more processes start than there are items, and none for one item. They inherit `work` by forking.

    A risky item always goes to another process. Compiled code aborts when memory runs out, and this one must clean up.
    """
    first = list(islice(items, workers))
    workers, items = len(first), chain(iter(first), items)
    del first
    if workers <= 1:
        for item in items:
            if is_risky(item):
                items = chain([item], items)
                break
            yield work(item)
        else:
            return
    with _forked(partial(_serve, work), workers) as pipes:
        busy: deque[Connection] = deque()
        for item, pipe in zip(items, cycle(pipes)):
            finished = [_receive(busy.popleft())] if len(busy) == workers else []
            with suppress(ConnectionError):  # receiving will report it
                pipe.send(item)
            busy.append(pipe)
            yield from finished
        yield from map(_receive, busy)


def consume_apart(work: Callable[[Iterator[Item]], Result], items: Iterator[Item]) -> Result:
    """`work(items)` in another process, for the same reason. The items are made in this one."""
    with _forked(lambda pipe: pipe.send(_attempt(work, iter(pipe.recv, None))), 1) as (pipe,):
        for item in chain(items, [None]):
            try:
                pipe.send(item)
            except ConnectionError:  # receiving will report it
                break
        return _receive(pipe)


@contextmanager
def _forked(serve: Callable[[Connection], None], count: int) -> Iterator[list[Connection]]:
    workers = fork_workers(lambda _, pipe: _start(serve, pipe), count, duplex=True)
    try:
        yield [worker.pipe for worker in workers]
    finally:
        end_workers(workers)


def _receive(pipe: Connection) -> Any:
    try:
        result = pipe.recv()
    except (EOFError, OSError):
        raise WorkerDiedError from None
    if isinstance(result, Exception):
        raise result
    return result


def _start(serve: Callable[[Connection], None], pipe: Connection) -> None:
    # An abort for want of memory is explained by the parent, and needs no core file and no backtrace.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["RUST_BACKTRACE"] = "0"
    with suppress(EOFError, OSError, MemoryError):
        serve(pipe)


def _serve(work: Callable[[Item], Result], pipe: Connection) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # errors go through the pipe
    while True:
        pipe.send(_attempt(work, pipe.recv()))


def _attempt(work: Callable[[Item], Result], item: Item) -> Result | Exception:
    try:
        return work(item)
    except Exception as error:
        error.add_note(traceback.format_exc())
        return error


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
    validate_label_counts(counts)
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


_MOST_PARTS = 4096
_VERSION = 2  # raise it when the same flags would give other tokens


class _Receipt(BaseModel):
    documents: list[int]
    """Of each output."""
    counts: dict[str, int]
    losses: dict[str, Loss]
    text_files: list[str]
    whole_text_files: list[str]


class SharedJob:
    def __init__(self, reader: Reader, encoder: ChunkEncoder, prefix: str, settings: object) -> None:
        """`settings` is all that decides the tokens, beside the files."""
        self._reader, self._outputs, self._prefix = reader, encoder.outputs, prefix
        size = math.ceil(len(reader.files) / _MOST_PARTS)
        self._parts = [reader.files[start : start + size] for start in range(0, len(reader.files), size)]
        self._key = digest(_VERSION, settings, _versions(reader.files))
        self._home = Path(os.path.dirname(prefix), f".{os.path.basename(prefix)}.parts")
        self._folder = self._home / self._key

    def run(
        self, rank: int, ranks: int, write: Callable[[Reader, str], Written], describe: Callable[[Written], None]
    ) -> None:
        """`describe` is called on the rank that joins the parts."""
        # Largest first, so that dealing them out in turn is about even.
        order = sorted(range(len(self._parts)), key=lambda number: -sum(map(os.path.getsize, self._parts[number])))
        for number in [*order[rank::ranks], *reversed(order)]:
            if self._is_wanted(number):
                with file_lock(self._folder / f"{number}.lock"):
                    if self._is_wanted(number):
                        self._write_part(number, write)
        with file_lock(self._home / "lock"):
            if self._is_joined():
                say(f"rank {rank}: {self._prefix} is complete")
            else:
                describe(self._join())
                self._finish()

    def _is_wanted(self, number: int) -> bool:
        # In this order: the receipts are removed only after the whole is marked.
        return not self._receipt(number).exists() and not self._is_joined()

    def _receipt(self, number: int) -> Path:
        return self._folder / f"{number}.json"

    def _write_part(self, number: int, write: Callable[[Reader, str], Written]) -> None:
        written = write(reader := self._reader.of(self._parts[number]), str(self._folder / str(number)))
        receipt = _Receipt(
            documents=[dataset.document_count for dataset in written.datasets],
            counts=written.counts,
            losses=written.losses,
            text_files=reader.text_files,
            whole_text_files=reader.whole_text_files,
        )
        with atomic_file(self._receipt(number)) as file:
            file.write(receipt.model_dump_json().encode())

    def _join(self) -> Written:
        counts, losses = Counter[str](), dict[str, Loss]()
        with ExitStack() as stack:
            writers = [stack.enter_context(IndexedWriter(self._prefix + end, t)) for end, t in self._outputs.items()]
            for number in range(len(self._parts)):
                receipt = _Receipt.model_validate_json(self._receipt(number).read_bytes())
                counts.update(receipt.counts)
                for kind, loss in receipt.losses.items():
                    losses.setdefault(kind, Loss(loss.first)).records += loss.records
                self._reader.text_files += receipt.text_files
                self._reader.whole_text_files += receipt.whole_text_files
                for writer, end, count in zip(writers, self._outputs, receipt.documents, strict=True):
                    if count:
                        part = IndexedDataset(f"{self._folder / str(number)}{end}", allow_floats=True)
                        writer.add_many(part.tokens, part.sizes)
            for writer in writers:
                require_documents(writer, self._reader, counts)
                writer.finish()
        return Written(writers, counts, losses)

    def _finish(self) -> None:
        with atomic_file(self._home / "joined") as file:
            file.write(self._result().encode())
        for path in (Path(f"{self._prefix}{end}.{kind}") for end in self._outputs for kind in ("bin", "idx")):
            remove_abandoned_drafts(path.parent, taken_over=path)  # of a rank that was killed while joining
        for folder in filter(Path.is_dir, self._home.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)

    def _result(self) -> str:
        files = [f"{self._prefix}{end}.{kind}" for end in self._outputs for kind in ("bin", "idx")]
        return digest(self._key, _versions([name for name in files if os.path.exists(name)]))

    def _is_joined(self) -> bool:
        """A rank that starts late must not do again what has been joined and removed."""
        return (mark := self._home / "joined").exists() and mark.read_bytes() == self._result().encode()


def _versions(files: list[str]) -> list[tuple[str, int, int]]:
    return [(name, (status := os.stat(name)).st_size, status.st_mtime_ns) for name in files]
