"""What the rest of Deepy asks of a tokenizer, and the small files that every kind writes.

A tokenizer that the `tokenizers` library runs.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import tokenizers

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


SENTENCEPIECE_FILE = "tokenizer.model"
_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


@dataclass(frozen=True)
class Extras:
    """What a tokenizer's files hold that has no bearing on Deepy's ids, and is kept for an export."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """Entries of tokenizer_config.json."""
    templates: Mapping[str, str] = field(default_factory=dict)
    """The chat templates other than the default one, by name."""
    sentencepiece_model: bytes | None = None


class HuggingFaceTokenizer:
    kind = "huggingface"

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        chat_template: str | None = None,
        extras: Extras | None = None,
    ) -> None:
        """`special_tokens` maps roles such as `bos_token` to tokens. Its `eos_token` ends documents."""
        # A file saved for fine-tuning may carry these, and they would cut, pad or randomise documents in silence.
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        self.backend = backend
        self.special_tokens = dict(special_tokens)
        self.chat_template = chat_template
        self.extras = extras or Extras()
        vocabulary: dict[str, int] = backend.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        self.eod_id = vocabulary[special_tokens["eos_token"]]

    def with_padding_token(self, token: str) -> "HuggingFaceTokenizer":
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens([token])
        return HuggingFaceTokenizer(
            backend, {**self.special_tokens, "pad_token": token}, self.chat_template, self.extras
        )

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([int(i) for i in ids if 0 <= i < self.vocab_size], skip_special_tokens=False)

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.eod_id} {self.backend.to_str()}".encode()).hexdigest()

    def save(self, folder: Path) -> None:
        self.save_huggingface(folder)
        write_manifest(folder, self.kind)

    def save_huggingface(self, folder: Path) -> None:
        settings = {**self.extras.settings, **self.special_tokens}
        if "added_tokens_decoder" in settings:  # transformers would take its word over that of tokenizer.json
            settings["added_tokens_decoder"] = added_tokens_decoder(self.backend)
        if self.extras.templates:
            templates = {"default": self.chat_template, **self.extras.templates}
            settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
        write_pretrained(folder, self.backend, settings)
        template = folder / "chat_template.jinja"
        if self.chat_template and not self.extras.templates:
            template.write_bytes(self.chat_template.encode())
        else:
            template.unlink(missing_ok=True)
        if self.extras.sentencepiece_model:
            (folder / SENTENCEPIECE_FILE).write_bytes(self.extras.sentencepiece_model)


def added_tokens_decoder(backend: tokenizers.Tokenizer) -> dict[int, dict[str, Any]]:
    """As `added_tokens_decoder` of tokenizer_config.json."""
    added = sorted(backend.get_added_tokens_decoder().items())
    return {i: {name: getattr(token, name) for name in _TOKEN_FIELDS} for i, token in added}


def inherit_metadata(tokenizer: Tokenizer, own: Tokenizer | None) -> Tokenizer:
    """A model's `own` tokenizer may be named again by a bare file. What only the model's files say then still holds."""
    if not (isinstance(tokenizer, HuggingFaceTokenizer) and isinstance(own, HuggingFaceTokenizer)):
        return tokenizer
    if tokenizer is own or tokenizer.fingerprint() != own.fingerprint():
        return tokenizer
    extras = Extras(
        {**own.extras.settings, **tokenizer.extras.settings},
        tokenizer.extras.templates if tokenizer.chat_template else own.extras.templates,
        tokenizer.extras.sentencepiece_model or own.extras.sentencepiece_model,
    )
    special = own.special_tokens | tokenizer.special_tokens
    return HuggingFaceTokenizer(tokenizer.backend, special, tokenizer.chat_template or own.chat_template, extras)


def write_pretrained(folder: Path, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    # The generic class runs tokenizer.json as it is. A model's own class would rebuild parts of it.
    generic = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_json(folder / "tokenizer_config.json", {**generic, **settings})
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
