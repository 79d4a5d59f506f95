"""From what the user typed to a list of files, and from a file to its format and its decoded text."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from megatron.data.text.records import BadRecord, import_extra
from megatron.messages import UserError, notice

STANDARD_INPUT = "-"
HUB_PREFIX = "hf:"
HEAD_BYTES = 1 << 16

FORMATS = ("text", "json", "csv", "tsv", "parquet", "arrow")
_BY_EXTENSION = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
# What lies beside the data in a downloaded or saved dataset.
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# An undecodable byte becomes a character that no valid text has, so that the record around it can be named.
codecs.register_error("deepy-mark", lambda error: ("\udc80", error.end))


def find_inputs(names: Sequence[str]) -> list[str]:
    """Expand comma-separated lists, folders and globs. Each folder and glob is taken in sorted order."""
    parts = [part for name in names for part in ([name] if os.path.exists(name) else name.split(","))]
    found = [file for part in parts if part.strip() for file in _expand(part if os.path.exists(part) else part.strip())]
    if not found:
        raise UserError("No input is named.")
    return found


def _expand(name: str) -> list[str]:
    if name == STANDARD_INPUT or name.startswith(HUB_PREFIX):
        return [name]
    path = os.path.expanduser(name)
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    if not matches:
        raise UserError(f"The input {name} does not exist. Relative paths start at {Path.cwd()}.")
    files = (file for match in matches for file in (_files_in(match) if os.path.isdir(match) else [match]))
    return list(dict.fromkeys(files))


def _files_in(folder: str) -> list[str]:
    files = sorted(f for f in glob.glob(f"{glob.escape(folder)}/**", recursive=True) if not os.path.isdir(f))
    data = [f for f in files if _extension(f) in _BY_EXTENSION or f.lower().endswith(_COMPRESSED)]
    data = [f for f in data if not _NOT_DATA.fullmatch(os.path.basename(f))]
    if not data:
        raise UserError(
            f"The folder {folder} has no file that ends in {', '.join(_BY_EXTENSION)}.\n"
            f"To read other files, name them with a glob, such as '{os.path.join(folder, '*')}'."
        )
    if others := sorted(set(files) - set(data)):
        notice(f"{len(others)} of the files in {folder} are not taken for data: {', '.join(others[:5])}")
    return data


def _extension(name: str) -> str:
    path = Path(name.lower())
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix


def format_by_name(name: str) -> str | None:
    return _BY_EXTENSION.get(_extension(name))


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
    marked = next((codec for mark, codec in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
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
