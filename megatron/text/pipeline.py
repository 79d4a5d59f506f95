"""The tokenisation pipeline: a reader's chunks go through an encoder in parallel, and are written in order.

There are two levels of parallelism, and neither affects the output. `write_datasets` spreads chunks over forked worker
processes with `map_in_order`, which suits any per-chunk stage. `DistributedJob` spreads files over the ranks of a job.

A worker process is also a safety measure. Compiled code such as `tokenizers` aborts when memory runs out, and the
parent must survive to remove its partial output and explain what happened.
"""

import math
import os
import resource
import shutil
import traceback
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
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
from megatron.text.readers import Chunk, Reader, is_oversized
from megatron.text.records import BadRecord
from megatron.text.rewards import MARKED_BAD, validate_label_counts

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_BAD_RECORDS_SHOWN = 5
_MAX_PARTS = 4096  # with more input files than this, a part of a distributed job holds several
_PARTS_VERSION = 2  # raise it when the same flags would give other tokens


@dataclass
class Occurrences:
    """The records that have one kind of difference from their tokens."""

    first: str
    """The location of the first one."""
    records: int = 0


@dataclass
class EncodedChunk:
    """An encoder's result for one chunk."""

    datasets: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """For each output: the concatenated values, [num_tokens], and the documents' lengths, [num_documents]."""
    counts: Counter[str] = field(default_factory=Counter)
    bad_records: list[BadRecord] = field(default_factory=list)
    differences: dict[str, Occurrences] = field(default_factory=dict)


class ChunkEncoder(Protocol):
    """Turns a chunk of records into documents for one or more datasets. It runs in a worker process."""

    outputs: dict[str, np.dtype]
    """The suffix of each dataset's name, and its dtype."""

    def __call__(self, chunk: Chunk) -> EncodedChunk: ...


@dataclass(frozen=True)
class WriteResult:
    """The finished datasets, in the order of the encoder's outputs, and statistics summed over all chunks."""

    datasets: list[IndexedWriter]
    counts: Counter[str] = field(default_factory=Counter)
    differences: dict[str, Occurrences] = field(default_factory=dict)

    def add_statistics(self, counts: Mapping[str, int], differences: Mapping[str, Occurrences]) -> None:
        self.counts.update(counts)
        for description, occurrences in differences.items():
            self.differences.setdefault(description, Occurrences(occurrences.first)).records += occurrences.records


class Progress(StatusLine):
    """The progress line. The time left is estimated from `expected_documents`, or else from the bytes read."""

    def __init__(self, reader: Reader, expected_documents: int | None = None, interval: int = 1) -> None:
        super().__init__()
        self._reader = reader
        self._expected_documents = expected_documents
        self._interval = interval
        self._shown_documents = 0

    def update(self, num_documents: int, num_tokens: int) -> None:
        if not self.is_due or num_documents - self._shown_documents < self._interval:
            return
        self._shown_documents = num_documents
        line = f"{num_documents:,} documents, {num_tokens:,} tokens, {num_tokens / self.seconds:,.0f} tokens/s"
        fraction: float | None
        if self._expected_documents:
            fraction = min(1, num_documents / self._expected_documents)
        else:
            fraction = self._reader.fraction_read()
        if fraction:
            line += f", {fraction:.0%}, {self.seconds * (1 - fraction) / fraction:,.0f} s left"
        self.show(line)


def write_datasets(
    reader: Reader,
    encoder: ChunkEncoder,
    prefix: str,
    progress: Progress,
    *,
    num_workers: int = 1,
    skip_bad: bool = False,
    allow_empty: bool = False,
) -> WriteResult:
    """Encode all of a reader's records into `.bin/.idx` datasets. If that fails, any earlier datasets stay intact."""
    try:
        with ExitStack() as stack:
            stack.enter_context(closing(progress))
            writers = _open_writers(stack, prefix, encoder)
            result = WriteResult(writers)
            chunks = stack.enter_context(closing(map_in_order(encoder, reader.chunks(), num_workers, is_oversized)))
            for chunk in chunks:
                skip_or_raise(chunk.bad_records, result.counts, skip_bad)
                result.add_statistics(chunk.counts, chunk.differences)
                for writer, (tokens, sizes) in zip(writers, chunk.datasets, strict=True):
                    writer.add_many(tokens, sizes)
                progress.update(writers[0].document_count, writers[0].token_count)
            for writer in writers:
                if not allow_empty:
                    _validate_output(writer, reader, result.counts)
                writer.finish()
    except OSError as error:
        raise UserError(f"{prefix} cannot be written: {error}\nChoose another place, or make room there.") from None
    except (MemoryError, WorkerDiedError):
        raise UserError(
            "Tokenising stopped, most likely for want of memory, and nothing was written.\n"
            "Use fewer --workers, or divide the longest documents, as with --text-split."
        ) from None
    return result


def skip_or_raise(bad_records: Iterable[BadRecord], counts: Counter[str], skip: bool) -> None:
    """Raise for the first bad record or, with `skip`, count them all and print the first few."""
    for record in bad_records:
        if not skip:
            raise UserError(f"{record}\nTo leave such records out, add --skip-bad-records.")
        counts["bad"] += 1
        if counts["bad"] <= _MAX_BAD_RECORDS_SHOWN:
            notice(f"skipped {record}")


def _open_writers(stack: ExitStack, prefix: str, encoder: ChunkEncoder) -> list[IndexedWriter]:
    return [stack.enter_context(IndexedWriter(prefix + suffix, dtype)) for suffix, dtype in encoder.outputs.items()]


def _validate_output(writer: IndexedWriter, reader: Reader, counts: Counter[str]) -> None:
    """Make the checks that need the whole input, before the dataset replaces an earlier one."""
    validate_label_counts(counts)
    if writer.document_count:
        return
    if counts[MARKED_BAD]:
        raise UserError(
            "Nothing was written, because 'label' or 'kto_tag' marks every response as bad.\n"
            "For KTO, name the field with --reward-field. To learn them, add --ignore-fields label kto_tag."
        )
    raise UserError(
        f"Nothing was written, because {', '.join(reader.files[:3])} gave no document for "
        f"{writer.prefix}: {counts['empty']:,} records are empty and {counts['bad']:,} are bad."
    )


# Several ranks


class _PartManifest(BaseModel):
    """The file that marks a part as complete, with its statistics. The field names are a stored format."""

    documents: list[int]
    """The number of documents in each output."""
    counts: dict[str, int]
    losses: dict[str, Occurrences]
    """The part's `WriteResult.differences`."""
    text_files: list[str]
    whole_text_files: list[str]


class DistributedJob:
    """Several ranks preprocess one input, sharing nothing but the output folder and its file locks.

    The files are grouped into parts that do not depend on the number of ranks. Each part becomes a dataset with a
    manifest, so it survives a kill. A rank writes its own parts and then any that are left, and one rank merges them.
    So the job completes even if a rank has died, or was given other files and another output.
    """

    def __init__(self, reader: Reader, encoder: ChunkEncoder, prefix: str, settings: object) -> None:
        """`settings` is everything besides the files that determines the tokens. Other settings' parts are ignored."""
        self._reader = reader
        self._encoder = encoder
        self._prefix = prefix
        part_size = math.ceil(len(reader.files) / _MAX_PARTS)
        self._parts = [reader.files[start : start + part_size] for start in range(0, len(reader.files), part_size)]
        self._key = digest(_PARTS_VERSION, settings, _file_versions(reader.files))
        self._root = Path(os.path.dirname(prefix), f".{os.path.basename(prefix)}.parts")
        self._folder = self._root / self._key
        self._merged_marker = self._root / "joined"

    def run(
        self,
        rank: int,
        world_size: int,
        write: Callable[[Reader, str], WriteResult],
        on_merged: Callable[[WriteResult], None],
    ) -> WriteResult | None:
        """Do this rank's work. Return the result on the rank that merges the parts, and None on the others.

        `write(reader, prefix)` writes one part. `on_merged` runs before the job is marked as complete.
        """
        # Largest first, so that dealing them round-robin gives each rank about the same amount.
        order = sorted(range(len(self._parts)), key=lambda part: -sum(map(os.path.getsize, self._parts[part])))
        own_parts = order[rank::world_size]
        # The second pass takes over what other ranks have not done, and waits on the lock of any part in progress.
        for part in [*own_parts, *reversed(order)]:
            if not self._is_pending(part):
                continue
            with file_lock(self._folder / f"{part}.lock"):
                if self._is_pending(part):  # the lock's last holder may have finished it
                    self._write_part(part, write)

        # Every part is now complete. The first rank to get here merges them.
        with file_lock(self._root / "lock"):
            if self._is_merged():
                say(f"rank {rank}: {self._prefix} is complete")
                return None
            result = self._merge_parts()
            on_merged(result)
            self._mark_merged_and_clean_up()
            return result

    def _is_pending(self, part: int) -> bool:
        # The order matters: manifests are removed only after the job is marked as merged.
        return not self._manifest_path(part).exists() and not self._is_merged()

    def _is_merged(self) -> bool:
        """Return whether the output is this job's, so that a rank that starts late does not redo the removed parts."""
        return self._merged_marker.exists() and self._merged_marker.read_bytes() == self._output_digest()

    def _write_part(self, part: int, write: Callable[[Reader, str], WriteResult]) -> None:
        reader = Reader.of_files(self._parts[part], self._reader.options)
        result = write(reader, self._part_prefix(part))
        manifest = _PartManifest(
            documents=[dataset.document_count for dataset in result.datasets],
            counts=result.counts,
            losses=result.differences,
            text_files=reader.text_files,
            whole_text_files=reader.whole_text_files,
        )
        with atomic_file(self._manifest_path(part)) as file:
            file.write(manifest.model_dump_json().encode())

    def _merge_parts(self) -> WriteResult:
        """Concatenate the parts in the order of their files, and sum their statistics."""
        with ExitStack() as stack:
            writers = _open_writers(stack, self._prefix, self._encoder)
            result = WriteResult(writers)
            for part in range(len(self._parts)):
                manifest = _PartManifest.model_validate_json(self._manifest_path(part).read_bytes())
                result.add_statistics(manifest.counts, manifest.losses)
                self._reader.text_files += manifest.text_files
                self._reader.whole_text_files += manifest.whole_text_files
                for writer, suffix, count in zip(writers, self._encoder.outputs, manifest.documents, strict=True):
                    if count:
                        dataset = IndexedDataset(self._part_prefix(part) + suffix, allow_floats=True)
                        writer.add_many(dataset.tokens, dataset.sizes)
            for writer in writers:
                _validate_output(writer, self._reader, result.counts)
                writer.finish()
        return result

    def _mark_merged_and_clean_up(self) -> None:
        with atomic_file(self._merged_marker) as file:
            file.write(self._output_digest())
        for path in map(Path, self._output_files()):
            remove_abandoned_drafts(path.parent, taken_over=path)  # of a rank that was killed while merging
        for folder in filter(Path.is_dir, self._root.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)

    def _output_digest(self) -> bytes:
        """Identify this job together with the current state of its output files."""
        existing = list(filter(os.path.exists, self._output_files()))
        return digest(self._key, _file_versions(existing)).encode()

    def _output_files(self) -> Iterator[str]:
        for suffix in self._encoder.outputs:
            yield f"{self._prefix}{suffix}.bin"
            yield f"{self._prefix}{suffix}.idx"

    def _part_prefix(self, part: int) -> str:
        return str(self._folder / str(part))

    def _manifest_path(self, part: int) -> Path:
        return self._folder / f"{part}.json"


def _file_versions(files: list[str]) -> list[tuple[str, int, int]]:
    """Return each file's name, size and modification time."""
    versions = []
    for file in files:
        status = os.stat(file)
        versions.append((file, status.st_size, status.st_mtime_ns))
    return versions


# Worker processes


class WorkerDiedError(Exception):
    """A worker exited without sending its result, most likely because it ran out of memory."""


def map_in_order(
    function: Callable[[Item], Result],
    items: Iterator[Item],
    num_workers: int,
    needs_isolation: Callable[[Item], bool] = lambda _: False,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order. Workers inherit `function` by forking, so it is not pickled.

    No more workers start than there are items. With one worker or one item, the work runs in this process until it
    reaches an item that `needs_isolation`.
    """
    first_items = list(islice(items, num_workers))
    num_workers = len(first_items)
    items = chain(iter(first_items), items)
    del first_items  # so that the list is freed once its iterator is exhausted

    if num_workers <= 1:
        for item in items:
            if needs_isolation(item):
                items = chain([item], items)
                break
            yield function(item)
        else:
            return  # no item needed a worker

    # Items are dealt round-robin, and each worker holds at most one. So the oldest busy worker has the next result.
    with _forked_workers(partial(_serve, function), num_workers) as pipes:
        busy: deque[Connection] = deque()
        for item, pipe in zip(items, cycle(pipes)):
            finished = []
            if len(busy) == num_workers:
                finished.append(_receive(busy.popleft()))
            with suppress(ConnectionError):  # `_receive` will report it
                pipe.send(item)
            busy.append(pipe)
            yield from finished  # only now, so that the worker is not idle while the caller handles its result
        yield from map(_receive, busy)


def consume_in_subprocess(function: Callable[[Iterator[Item]], Result], items: Iterator[Item]) -> Result:
    """Return `function(items)`, run in a forked process. The items are produced in this one, and must not be None."""

    def serve(pipe: Connection) -> None:
        pipe.send(_call_catching_errors(function, iter(pipe.recv, None)))

    with _forked_workers(serve, 1) as (pipe,):
        for item in chain(items, [None]):  # None ends the worker's iterator
            try:
                pipe.send(item)
            except ConnectionError:  # `_receive` will report it
                break
        return _receive(pipe)


@contextmanager
def _forked_workers(serve: Callable[[Connection], None], count: int) -> Iterator[list[Connection]]:
    workers = fork_workers(lambda _, pipe: _worker_main(serve, pipe), count, duplex=True)
    try:
        yield [worker.pipe for worker in workers]
    finally:
        end_workers(workers)


def _receive(pipe: Connection) -> Any:
    """Return a worker's next result, or raise the exception that it sent instead."""
    try:
        result = pipe.recv()
    except (EOFError, OSError):
        raise WorkerDiedError from None
    if isinstance(result, Exception):
        raise result
    return result


def _worker_main(serve: Callable[[Connection], None], pipe: Connection) -> None:
    # The parent explains an out-of-memory abort, so it needs no core file and no backtrace.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["RUST_BACKTRACE"] = "0"
    with suppress(EOFError, OSError, MemoryError):
        serve(pipe)


def _serve(function: Callable[[Item], Result], pipe: Connection) -> None:
    """Answer each item with its result, until the parent closes the pipe or ends this worker."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # one thread per worker
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # errors go through the pipe
    while True:
        pipe.send(_call_catching_errors(function, pipe.recv()))


def _call_catching_errors(function: Callable[[Item], Result], item: Item) -> Result | Exception:
    try:
        return function(item)
    except Exception as error:
        error.add_note(traceback.format_exc())  # pickling drops the traceback
        return error
