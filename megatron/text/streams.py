"""From a file's bytes to its content and its decoded text."""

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
from typing import Any, BinaryIO, TextIO

from megatron.files import bom_encoding
from megatron.messages import UserError, import_extra
from megatron.text.records import BadRecord

HEAD_BYTES = 1 << 16

# An undecodable byte becomes a character that no valid text has, so that the record around it can be named.
codecs.register_error("deepy-mark", lambda error: ("\udc80", error.end))


@contextmanager
def explaining_failures(name: str) -> Iterator[None]:
    """Around the reading of a file."""
    try:
        yield
    except MemoryError:
        raise UserError(f"{name} has a record that memory cannot hold. Divide it, as with --text-split.") from None
    except Exception as error:
        # Zstandard's error class is in a module that may not be installed.
        damaged = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
        if not isinstance(error, damaged) and type(error).__name__ != "ZstdError":
            raise
        reason = getattr(error, "strerror", None) or f"{error}.\nIf it is damaged or cut short, fetch it again"
        raise UserError(f"{name} cannot be read: {reason}.") from None


def format_by_signature(name: str, head: bytes) -> str | None:
    if head.startswith(b"PAR1") and not head[4:5].isalnum():
        return "parquet"
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if head.startswith(b"PK\x03\x04") or head[257:263] in (b"ustar\0", b"ustar "):
        raise UserError(f"{name} is an archive or an Office file. Unpack it, or save it as CSV or text, and name that.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is only a Git LFS pointer. Fetch its content with `git lfs pull`.")
    return None


class _Replay(io.RawIOBase):
    """A stream whose first bytes were read already. A pipe cannot seek back to them."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto(buffer)  # type: ignore[attr-defined]


def _peek(stream: BinaryIO) -> tuple[bytes, BinaryIO]:
    head = stream.read(HEAD_BYTES)
    if isinstance(stream, io.BufferedReader) and stream.seekable():
        stream.seek(-len(head), os.SEEK_CUR)
        return head, stream
    return head, io.BufferedReader(_Replay(head, stream), HEAD_BYTES)


def decompress(name: str, stream: BinaryIO) -> tuple[bytes, BinaryIO]:
    """The first bytes of the content, and a stream of all of it. The signature decides, whatever the name says."""
    head, stream = _peek(stream)
    inner: Any
    if head.startswith(b"\x1f\x8b"):
        inner = gzip.GzipFile(fileobj=stream)
    elif re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):
        inner = bz2.BZ2File(stream)
    elif head.startswith(b"\xfd7zXZ\0"):
        inner = lzma.LZMAFile(stream)  # noqa: SIM115
    elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        zstd = import_extra("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "data", name)
        inner = zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})
    else:
        return head, stream
    return _peek(inner)


def decode(name: str, head: bytes, stream: BinaryIO, encoding: str | None) -> tuple[str, TextIO]:
    """The start of the text, and a stream of all of it, with every kind of line end turned into LF."""
    marked = bom_encoding(head)
    codec = marked or encoding or "utf-8"
    try:
        start = head.decode(codec, "deepy-mark")
    except LookupError:
        raise UserError(
            f"There is no encoding {codec!r}. Examples: utf-8, utf-16-le, gbk, shift_jis, cp1252."
        ) from None
    if start.count("\0") > len(start) / 400 and not (marked or encoding):
        raise UserError(
            f"{name} is full of zero bytes, so it is not UTF-8 text.\n"
            "If it is UTF-16 without a byte-order mark, give --encoding utf-16-le or --encoding utf-16-be."
        )
    text = io.TextIOWrapper(stream, codec, "deepy-mark", newline=None)
    return start.replace("\r\n", "\n").replace("\r", "\n"), text


def undecodable(file: str, line: int) -> BadRecord:
    return BadRecord(
        f"{file}, line {line}: some bytes are not valid in the encoding, which is UTF-8 unless you name another.\n"
        "Name the file's own with --encoding, such as gbk, shift_jis or cp1252."
    )
