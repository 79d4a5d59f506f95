"""Opening a file's content: detecting its format and compression, decompressing it, and decoding it to text.

All of it works on a stream that cannot seek, such as standard input.
"""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from megatron.files import bom_encoding
from megatron.messages import UserError, import_extra
from megatron.text.records import BadRecord

FORMATS = ("text", "json", "csv", "tsv", "parquet", "arrow")
FORMAT_OF_EXTENSION = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
HEAD_BYTES = 1 << 16
"""How much of a file is examined to detect its format."""

UNDECODABLE = "\udc80"
"""Replaces undecodable bytes. No valid text has a lone surrogate, so the reader can report the record that holds it."""
_DECODE_ERRORS = "deepy-mark"
codecs.register_error(_DECODE_ERRORS, lambda error: (UNDECODABLE, error.end))


def format_by_name(name: str) -> str | None:
    """Return the format that a file's extension indicates, looking past any compression suffix."""
    return FORMAT_OF_EXTENSION.get(content_extension(name))


def format_by_signature(name: str, head: bytes) -> str | None:
    """Return the binary format that a file's magic bytes indicate. Reject archives and Git LFS pointers."""
    if head.startswith(b"PAR1") and not head[4:5].isalnum():  # a text may start with a word such as PAR12
        return "parquet"
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):  # Arrow's file format, and its streaming format
        return "arrow"
    if head.startswith(b"PK\x03\x04") or head[257:263] in (b"ustar\0", b"ustar "):  # zip, tar
        raise UserError(f"{name} is an archive or an Office file. Unpack it, or save it as CSV or text, and name that.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is only a Git LFS pointer. Fetch its content with `git lfs pull`.")
    return None


def compression_suffix(name: str) -> str:
    """Return a suffix such as `.gz`, or an empty string."""
    for suffix in COMPRESSION_SUFFIXES:
        if name.lower().endswith(suffix):
            return suffix
    return ""


def content_extension(name: str) -> str:
    """Return the lower-case extension before any compression suffix: `.jsonl` for `a.JSONL.gz`."""
    return Path(_strip_compression_suffix(name).lower()).suffix


def strip_extensions(name: str) -> str:
    """Remove the compression suffix and a known format's extension. Other endings, such as a shard number, stay."""
    stripped = _strip_compression_suffix(name)
    if format_by_name(name):
        return os.path.splitext(stripped)[0]
    return stripped


def decompress(name: str, stream: BinaryIO) -> tuple[bytes, BinaryIO]:
    """Return the first bytes of the content, and a stream of all of it. Magic bytes decide, not the file's name."""
    head, stream = _peek(stream)
    decompressed: Any
    if head.startswith(b"\x1f\x8b"):
        decompressed = gzip.GzipFile(fileobj=stream)
    elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):  # with the next magic number, since a text may start with BZh
        decompressed = bz2.BZ2File(stream)
    elif head.startswith(b"\xfd7zXZ\0"):
        decompressed = lzma.LZMAFile(stream)  # noqa: SIM115
    elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):  # a Zstandard frame, or a skippable frame
        zstd = import_extra("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "data", name)
        # Files compressed with `zstd --long=31` need a larger window than the default limit.
        decompressed = zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})
    else:
        return head, stream
    return _peek(decompressed)


def decode(name: str, head: bytes, stream: BinaryIO, encoding: str | None) -> tuple[str, TextIO]:
    """Return the start of the text, and a stream of all of it. Every line ending becomes LF.

    A byte-order mark overrides `encoding`, which defaults to UTF-8.
    """
    declared = bom_encoding(head) or encoding
    codec = declared or "utf-8"
    try:
        start = head.decode(codec, _DECODE_ERRORS)
    except LookupError:
        raise UserError(
            f"There is no encoding {codec!r}. Examples: utf-8, utf-16-le, gbk, shift_jis, cp1252."
        ) from None
    # UTF-16 has a zero byte in every ASCII character. UTF-8 text has at most a stray one.
    if not declared and start.count("\0") > len(start) / 400:
        raise UserError(
            f"{name} is full of zero bytes, so it is not UTF-8 text.\n"
            "If it is UTF-16 without a byte-order mark, give --encoding utf-16-le or --encoding utf-16-be."
        )
    text = io.TextIOWrapper(stream, codec, _DECODE_ERRORS, newline=None)
    return start.replace("\r\n", "\n").replace("\r", "\n"), text


def decoding_error(file: str, line: int) -> BadRecord:
    return BadRecord(
        f"{file}, line {line}: some bytes are not valid in the encoding, which is UTF-8 unless you name another.\n"
        "Name the file's own with --encoding, such as gbk, shift_jis or cp1252."
    )


@contextmanager
def explain_read_errors(name: str) -> Iterator[None]:
    """Turn the errors of reading and decompressing a file into a UserError that names it."""
    try:
        yield
    except MemoryError:
        raise UserError(f"{name} has a record that memory cannot hold. Divide it, as with --text-split.") from None
    except Exception as error:
        read_errors = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
        # Zstandard's error class is in a module that may not be installed.
        if not isinstance(error, read_errors) and type(error).__name__ != "ZstdError":
            raise
        reason = getattr(error, "strerror", None) or f"{error}.\nIf it is damaged or cut short, fetch it again"
        raise UserError(f"{name} cannot be read: {reason}.") from None


def _strip_compression_suffix(name: str) -> str:
    return name[: len(name) - len(compression_suffix(name))]


def _peek(stream: BinaryIO) -> tuple[bytes, BinaryIO]:
    """Return the first bytes of a stream, and a stream that still includes them."""
    head = stream.read(HEAD_BYTES)
    if isinstance(stream, io.BufferedReader) and stream.seekable():
        stream.seek(-len(head), os.SEEK_CUR)
        return head, stream
    return head, io.BufferedReader(_ReplayStream(head, stream), HEAD_BYTES)


class _ReplayStream(io.RawIOBase):
    """Yields bytes that were already read, and then the rest of a stream that cannot seek back to them."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto(buffer)  # type: ignore[attr-defined]
