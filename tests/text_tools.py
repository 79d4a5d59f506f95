"""Helpers for the tests of tokenizers and preprocessing."""

import json
from pathlib import Path

from hypothesis import strategies as st

from megatron.data.indexed import IndexedDataset
from megatron.run.cli import main

ROOT = Path(__file__).resolve().parents[1]
SAMPLE_TEXT = ROOT / "configs/sample/austen.txt"
SAMPLE_TOKENIZER = ROOT / "configs/sample/tokenizer.json"

# Spaces of every kind, combining marks, characters that normalising changes or that are new in Unicode, added tokens.
_AWKWARD = [
    *"ab AZ'.,/_\n\r\t\0\x1c\x85\xa0\u2003\u2028\u3000\u200d\ufeff",
    *"é中ſİ\u212a\u037e\u0301\u0323\u0338\u1100\u1161\u0897\u1df6\u088f\U00010940\U00011935\U00011930😀²٣",
    *["  ", "    ", "\n\n", "'s", "'LL", " the", "ing", "1", "2345", "<|endoftext|>", "<|", "<x>", "</s>", "<0x00>"],
]
awkward_text = st.lists(st.sampled_from(_AWKWARD) | st.characters(codec="utf-8"), max_size=14).map("".join)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def preprocess(source, prefix, *flags):
    """`deepy preprocess` in this process. Unless the flags name a tokenizer, tokens are bytes."""
    tokenizer = [] if "--vocab-file" in flags else ["--tokenizer-type", "CharLevelTokenizer"]
    return main(["preprocess", "--input", str(source), "--output-prefix", str(prefix), *tokenizer, *map(str, flags)])


def documents(prefix):
    dataset = IndexedDataset(prefix)
    return [dataset[i].tolist() for i in range(len(dataset))]


def texts(prefix):
    """The documents of a dataset whose tokens are bytes."""
    return [bytes(document).decode() for document in documents(prefix)]
