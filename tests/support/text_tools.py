"""Helpers for the tests of tokenizers and preprocessing."""

import json
from itertools import groupby
from pathlib import Path

import tokenizers
from hypothesis import strategies as st

from megatron.data.indexed import IndexedDataset
from megatron.run.cli import main
from megatron.tokenizer.base import HuggingFaceTokenizer

ROOT = Path(__file__).resolve().parents[2]
SAMPLE_TEXT = ROOT / "configs/sample/austen.txt"
SAMPLE_TOKENIZER = ROOT / "configs/sample/tokenizer.json"
CHATML = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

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


def chat_tokenizer(folder, template=CHATML, eos="<|end|>", special=()):
    """Saves the sample tokenizer with a template, and returns it as `transformers` reads it."""
    from transformers import AutoTokenizer

    backend = tokenizers.Tokenizer.from_file(str(SAMPLE_TOKENIZER))
    backend.add_special_tokens(["<s>", "<|start|>", "<|end|>", *special])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2048)])
    HuggingFaceTokenizer(backend, {"bos_token": "<s>", "eos_token": eos}, template).save_huggingface(folder)
    return AutoTokenizer.from_pretrained(folder)


def llama_tokenizer(folder, template=None, legacy=False, around="<s> $A"):
    """Like Llama 2's, it puts a space before each text: after each control token too, if `legacy`."""
    from transformers import AutoTokenizer

    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127)), "▁i", "▁it", "▁is", "it"]
    merges = [("▁", "i"), ("▁i", "t"), ("▁i", "s"), ("i", "t")]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>"))
    if legacy:
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    undo = [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.Fuse(), tokenizers.decoders.Strip(" ", 1, 0)]
    backend.decoder = tokenizers.decoders.Sequence(undo)
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = tokenizers.processors.TemplateProcessing(around, special_tokens=[("<s>", 1), ("</s>", 2)])
    HuggingFaceTokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>"}, template).save_huggingface(folder)
    return AutoTokenizer.from_pretrained(folder)


def counted_runs(prefix, decode):
    """For each example, the text of every stretch that counts in the loss."""
    found = []
    for tokens, labels in zip(documents(f"{prefix}_document"), documents(f"{prefix}_label_document"), strict=True):
        assert all(label in (token, -100) for token, label in zip(tokens, labels, strict=True))
        found.append([decode(list(run)) for counts, run in groupby(labels, lambda label: label != -100) if counts])
    return found
