"""Tokenises raw text once, for configs whose data paths name it."""

import hashlib
from pathlib import Path

from megatron.data.indexed import IndexedWriter, dataset_exists, token_dtype
from megatron.data.text.readers import read_records
from megatron.tokenizer import Tokenizer


def tokenize_cached(path: str, tokenizer: Tokenizer, *, text_split: str, cache_dir: Path) -> str:
    import fcntl

    key = hashlib.sha256(Path(path).read_bytes() + f"0 {text_split} {tokenizer.fingerprint()}".encode()).hexdigest()
    prefix = str(cache_dir / "text" / key[:32])
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not dataset_exists(prefix):
            with IndexedWriter(prefix, token_dtype(tokenizer.vocab_size)) as writer:
                for record in read_records(path, text_split=text_split):
                    writer.add([*tokenizer.encode(record.fields["text"]), tokenizer.eod_id])
    return prefix
