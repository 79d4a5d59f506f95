"""GPT-NeoX's CharLevelTokenizer: the ids are UTF-8 bytes."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models

from megatron.tokenizer.huggingface import write_pretrained
from megatron.tokenizer.protocol import write_manifest


class ByteTokenizer:
    kind = "bytes"
    vocab_size = 512
    eod_id = 0

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(i) for i in ids if 0 <= i < 256).decode(errors="replace")

    def fingerprint(self) -> str:
        return hashlib.sha256(self.kind.encode()).hexdigest()

    def save(self, folder: Path) -> None:
        write_manifest(folder, self.kind)

    def save_huggingface(self, folder: Path) -> None:
        # Token 0 is spelt NUL, so that making it special changes the ids of no text.
        tokens = [chr(i) if i < 128 else f"<0x{i:02X}>" if i < 256 else f"<unused{i}>" for i in range(self.vocab_size)]
        backend = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], byte_fallback=True))
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        write_pretrained(folder, backend, {"eos_token": tokens[self.eod_id]})
