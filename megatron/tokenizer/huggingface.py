"""A tokenizer that the `tokenizers` library runs."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from megatron.tokenizer.protocol import write_json, write_manifest


class HuggingFaceTokenizer:
    kind = "huggingface"

    def __init__(
        self, backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str], chat_template: str | None = None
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
        vocabulary: dict[str, int] = backend.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        self.eod_id = vocabulary[special_tokens["eos_token"]]

    def with_padding_token(self, token: str) -> "HuggingFaceTokenizer":
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens([token])
        return HuggingFaceTokenizer(backend, {**self.special_tokens, "pad_token": token}, self.chat_template)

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
        write_pretrained(folder, self.backend, self.special_tokens)
        template = folder / "chat_template.jinja"
        if self.chat_template:
            template.write_bytes(self.chat_template.encode())
        else:
            template.unlink(missing_ok=True)


def write_pretrained(folder: Path, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    # The generic class runs tokenizer.json as it is. A model's own class would rebuild parts of it.
    generic = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_json(folder / "tokenizer_config.json", {**generic, **settings})
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
