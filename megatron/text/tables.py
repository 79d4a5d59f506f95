"""Parquet, Arrow and Hugging Face datasets."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, BinaryIO

from megatron.messages import UserError, import_extra
from megatron.text.inputs import HUB_PREFIX
from megatron.text.records import Record, fold

_ROWS_AT_ONCE = 256


def read_table(stream: BinaryIO, head: bytes, file: str, kind: str, only: Sequence[str]) -> Iterator[Record]:
    """`only` names the columns to read. If one is absent or none is named, all are read."""
    arrow = import_extra("pyarrow", "data", f"Reading {file}")
    with ExitStack() as stack:
        if not stream.seekable():  # the table of contents is at the end
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            stream = copy
        batches = _parquet_batches(stream, only) if kind == "parquet" else _arrow_batches(stream, head, only)
        rows = (
            row
            for batch in batches
            for first in range(0, len(batch), _ROWS_AT_ONCE)
            for row in batch.slice(first, _ROWS_AT_ONCE).to_pylist()
        )
        try:
            for number, row in enumerate(rows, 1):
                yield Record(row, file, number, "row")
        except (arrow.ArrowException, ValueError) as error:
            raise UserError(f"{file} cannot be read as {kind}: {error}\nFetch or write the file again.") from None


def _parquet_batches(stream: BinaryIO, only: Sequence[str]) -> Iterator[Any]:
    from pyarrow import parquet

    # With no buffer size, a whole column of a row group is read at once.
    table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    yield from table.iter_batches(_ROWS_AT_ONCE, columns=_columns(table.schema_arrow.names, only), use_threads=False)


def _arrow_batches(stream: BinaryIO, head: bytes, only: Sequence[str]) -> Iterator[Any]:
    from pyarrow import ipc

    if head.startswith(b"ARROW1"):
        table = ipc.open_file(stream)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = table = ipc.open_stream(stream)
    yield from (batch.select(_columns(table.schema.names, only)) for batch in batches)


def _columns(names: list[str], only: Sequence[str]) -> list[str]:
    wanted = set(map(fold, only))
    return [name for name in names if fold(name) in wanted] if wanted and wanted <= set(map(fold, names)) else names


def read_hub_dataset(name: str) -> Iterator[Record]:
    """Streams `hf:NAME[:CONFIG[:SPLIT]]`."""
    datasets = import_extra("datasets", "datasets", f"Reading {name}")
    path, config, split = [*name.removeprefix(HUB_PREFIX).split(":", 2), "", ""][:3]
    try:
        rows = datasets.load_dataset(path, config or None, split=split or "train", streaming=True)
        for number, row in enumerate(rows, 1):
            yield Record(row, name, number, "row")
    except Exception as error:  # the library passes on the errors of every layer below it
        raise UserError(f"{name} cannot be read: {error}\nThe form is {HUB_PREFIX}NAME[:CONFIG[:SPLIT]].") from None
