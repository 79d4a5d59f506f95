"""Several ranks preprocess one input. They share nothing but the output's folder, and its locks.

The files are cut into parts that do not depend on the number of ranks. A part is a dataset with a receipt, so it
outlives a kill. A rank does its own share, and then whatever is left. So the job ends although a rank has died, or
was given other files and another output.
"""

import math
import os
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from pydantic import BaseModel

from megatron.data.index_cache import digest
from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.files import locked, remove_abandoned_drafts, replacing
from megatron.messages import say
from megatron.text.pipeline import ChunkEncoder, Loss, Written, require_documents
from megatron.text.readers import Reader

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
                with locked(self._folder / f"{number}.lock"):
                    if self._is_wanted(number):
                        self._write_part(number, write)
        with locked(self._home / "lock"):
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
        with replacing(self._receipt(number)) as file:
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
        with replacing(self._home / "joined") as file:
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
