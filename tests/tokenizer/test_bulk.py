"""The bulk encoder against `tokenizers` on one whole text at a time."""

import json
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from megatron.tokenizer import bulk
from megatron.tokenizer.base import HuggingFaceTokenizer
from megatron.tokenizer.bulk import BulkEncoder
from tests.support.text_tools import SAMPLE_TEXT, SAMPLE_TOKENIZER, awkward_text

# Merges across the edges of words, without which a word cut in the wrong place would give the same ids.
ACROSS_WORDS = [(a, b) for a in "ab1'.ĊĠ¡¢£ı" for b in "ab12'ĊĠàð"]


def split_by(pattern):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def variant(added=(), ignore_merges=False, **parts):
    description = json.loads(SAMPLE_TOKENIZER.read_text())
    model = description["model"]
    model["ignore_merges"] = ignore_merges
    for a, b in ACROSS_WORDS:
        if a + b not in model["vocab"]:
            model["vocab"][a + b] = len(model["vocab"])
            model["merges"].append([a, b])
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.add_tokens(list(added))
    for name, part in parts.items():
        setattr(backend, name, part)
    return HuggingFaceTokenizer(backend, {"eos_token": "<|endoftext|>"})


AROUND = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 5), ("</s>", 6)])
DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)])
FAST = {
    "gpt2": {},
    "neox": {"normalizer": normalizers.NFC(), "added": ["    ", "  "]},
    "normalised-tokens": {"normalizer": normalizers.NFC(), "added": ["x>", "é", "K"]},
    "llama3": {"pre_tokenizer": split_by(bulk._LLAMA3_WORDS), "post_processor": AROUND, "ignore_merges": True},
    "qwen2": {"pre_tokenizer": split_by(bulk._QWEN2_WORDS), "normalizer": normalizers.NFC()},
}
SLOW = {
    "digits": {"pre_tokenizer": DIGITS},
    "overlapping-tokens": {"added": ["a<"]},
    "token-across-words": {"added": ["a the"]},
    "single-word": {"added": [AddedToken("ab", single_word=True)]},
    "stripping": {"added": [AddedToken("<x>", rstrip=True), AddedToken("a", lstrip=True)]},
    "nfkc": {"normalizer": normalizers.NFKC(), "post_processor": AROUND},
    "prefix-space": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "no-words": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)},
}


def assert_same(encoder, tokenizer, texts):
    tokens, sizes = encoder.encode(texts, append_eod=True)
    found = [part.tolist() for part in np.split(tokens, np.cumsum(sizes))[:-1]]
    assert found == [[*tokenizer.backend.encode(text).ids, tokenizer.eod_id] for text in texts]


@pytest.mark.parametrize("name", [*FAST, *SLOW])
def test_awkward_text_gives_the_same_ids(name, monkeypatch):
    tokenizer = variant(**(FAST | SLOW)[name])
    encoder = BulkEncoder(tokenizer, always_add=True)
    assert (encoder._gigatoken is not None) == (name in FAST and find_spec("gigatoken") is not None)
    monkeypatch.setattr(bulk, "PIECE_CHARACTERS", 2)

    @settings(max_examples=80 if name in FAST else 25)
    @given(st.lists(awkward_text, max_size=6))
    # On each of these gigatoken by itself differs, under one of the tokenizers.
    @example(["a\u088f1", "a\U00010940a", "e\u0301", "<x>\u0338", "a\u1df6\u0323", "\u212a", "a<|endoftext|>", "bab"])
    @example(["a the b\na.\nb a\n\nb", "<x> a b"])
    def check(texts):
        assert_same(encoder, tokenizer, texts)

    check()


def test_a_long_text_in_pieces_with_restarts_and_without_gigatoken(monkeypatch):
    monkeypatch.setattr(bulk, "PIECE_CHARACTERS", 1000)
    monkeypatch.setattr(bulk, "_CACHED_BYTES", 20_000)
    tokenizer, text = variant(**FAST["llama3"]), SAMPLE_TEXT.read_text()[:100_000]
    assert max(map(len, bulk.split_between_words(text))) < 1200
    assert_same(BulkEncoder(tokenizer), tokenizer, [text])
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    encoder = BulkEncoder(tokenizer)
    assert encoder._gigatoken is None
    assert_same(encoder, tokenizer, [text])


@pytest.mark.extended
@pytest.mark.parametrize("name", FAST)
def test_every_character(name):
    tokenizer = variant(**FAST[name])
    characters = [chr(code) for code in [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]]
    encoder = BulkEncoder(tokenizer)
    for pattern in ("a{0}a1{0}1'{0}'  {0}", "a{0}\u0323\u0301 \u0345{0}{0}"):
        assert_same(encoder, tokenizer, [pattern.format(character) for character in characters])
