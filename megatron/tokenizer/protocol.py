"""What the rest of Deepy asks of a tokenizer, and the small files that every kind writes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

END_OF_TEXT = "<|endoftext|>"
MANIFEST = "deepy_tokenizer.json"
FORMAT_VERSION = 1


class Tokenizer(Protocol):
    vocab_size: int
    eod_id: int

    def encode(self, text: str) -> list[int]:
        """The ids of one document, without the end-of-document id."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, special tokens included. Ids beyond the vocabulary give no text."""

    def fingerprint(self) -> str:
        """A hash of everything that decides the ids."""

    def save(self, folder: Path) -> None:
        """Write all that `load_tokenizer` needs."""

    def save_huggingface(self, folder: Path) -> None:
        """Write files from which `AutoTokenizer` gives the same ids."""


def write_manifest(folder: Path, kind: str) -> None:
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "kind": kind})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
