"""The `Tokenizer` protocol, and its main implementation, which wraps Hugging Face's `tokenizers` library.

Every kind of tokenizer can be saved in two ways. `save` writes it into a checkpoint, with a manifest that names its
kind. `save_huggingface` writes the files that `AutoTokenizer` loads. The other kinds are in `backends`.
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
SENTENCEPIECE_FILE = "tokenizer.model"

_ADDED_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


class Tokenizer(Protocol):
    """The interface that training, inference and export rely on."""

    vocab_size: int
    eod_id: int
    """The id of the end-of-document (EOS) token."""

    def encode(self, text: str) -> list[int]:
        """Return the ids of one document, without the end-of-document id."""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, including special tokens. Ids outside the vocabulary are skipped."""

    def fingerprint(self) -> str:
        """Return a hash of everything that determines the ids."""

    def save(self, folder: Path) -> None:
        """Write the files that `load_tokenizer` reads."""

    def save_huggingface(self, folder: Path) -> None:
        """Write files from which `AutoTokenizer` produces the same ids."""


@dataclass(frozen=True)
class Extras:
    """The contents of a tokenizer's files that do not affect its ids. They are kept for export."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """Entries of tokenizer_config.json."""
    templates: Mapping[str, str] = field(default_factory=dict)
    """The chat templates other than the default one, by name."""
    sentencepiece_model: bytes | None = None


class HuggingFaceTokenizer:
    """A tokenizer run by the `tokenizers` library. Only this kind can hold added tokens and a chat template."""

    kind = "huggingface"

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        chat_template: str | None = None,
        extras: Extras | None = None,
    ) -> None:
        """`special_tokens` maps roles such as `bos_token` to tokens. Its `eos_token` ends documents."""
        # A file saved for fine-tuning may enable these, which would silently truncate, pad or randomise documents.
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
        """Return a copy that has `token` as its `pad_token`."""
        backend = copy_backend(self.backend)
        backend.add_special_tokens([token])
        special_tokens = {**self.special_tokens, "pad_token": token}
        return HuggingFaceTokenizer(backend, special_tokens, self.chat_template, self.extras)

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
        if "added_tokens_decoder" in settings:
            # transformers gives this entry priority over tokenizer.json, so it must be up to date.
            settings["added_tokens_decoder"] = added_tokens_decoder(self.backend)
        if self.extras.templates:
            templates = {"default": self.chat_template, **self.extras.templates}
            settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
        write_pretrained(folder, self.backend, settings)

        template_path = folder / "chat_template.jinja"
        if self.chat_template and not self.extras.templates:
            template_path.write_bytes(self.chat_template.encode())
        else:
            template_path.unlink(missing_ok=True)
        if self.extras.sentencepiece_model:
            (folder / SENTENCEPIECE_FILE).write_bytes(self.extras.sentencepiece_model)


def copy_backend(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a copy that can be modified without affecting the original."""
    return tokenizers.Tokenizer.from_str(backend.to_str())


def added_tokens_decoder(backend: tokenizers.Tokenizer) -> dict[int, dict[str, Any]]:
    """Return the `added_tokens_decoder` entry of tokenizer_config.json."""
    entries = {}
    for token_id, token in sorted(backend.get_added_tokens_decoder().items()):
        entries[token_id] = {name: getattr(token, name) for name in _ADDED_TOKEN_FIELDS}
    return entries


def write_pretrained(folder: Path, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Write tokenizer.json, and a tokenizer_config.json that holds `settings`."""
    # The generic class runs tokenizer.json unchanged. A model's own class would rebuild parts of it.
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_json(folder / "tokenizer_config.json", {**defaults, **settings})
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")


def write_manifest(folder: Path, kind: str) -> None:
    """Write the file that tells `load_tokenizer` which kind of tokenizer the folder holds."""
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "kind": kind})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
