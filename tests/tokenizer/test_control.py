"""Start and end tokens appear once, and a control token that a text only spells stays text."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.tokenizer.control import ControlTokens, encode_prompt
from megatron.tokenizer.pretrained import from_pretrained
from tests.support.text_tools import chat_tokenizer, documents, llama_tokenizer, preprocess, write_jsonl

MAKERS = {
    "byte-level": chat_tokenizer,
    "llama": llama_tokenizer,
    "legacy": lambda folder: llama_tokenizer(folder, legacy=True),
    "closing": lambda folder: llama_tokenizer(folder, around="<s> $A </s>"),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_documents_and_prompts_get_only_the_tokens_that_they_lack(kind, tmp_path):
    oracle = MAKERS[kind](tmp_path / "t")
    end = oracle.eos_token
    given_texts = ["Rain fell.", "<s>Rain fell.", f"Rain fell.{end}", f"<s>Rain fell.{end}", f"<s>Rain fell.{end}\n"]
    source = write_jsonl(tmp_path / "a.jsonl", given_texts)
    assert preprocess(source, tmp_path / "out", "--vocab-file", tmp_path / "t") == 0
    for text, ids in zip(given_texts, documents(tmp_path / "out_text_document"), strict=True):
        own = oracle.encode(text.strip().removesuffix(end), add_special_tokens=False)
        expected = [oracle.bos_token_id, *(i for i in own if i != oracle.bos_token_id)]
        assert ids == [*expected, oracle.eos_token_id]
        if end not in text:
            assert encode_prompt(from_pretrained(str(tmp_path / "t")), text) == expected


@pytest.mark.parametrize("kind", ["byte-level", "llama", "legacy"])
def test_escaped_tokens_are_text_and_the_others_are_tokens(kind, tmp_path):
    oracle = MAKERS[kind](tmp_path)
    control = ControlTokens(from_pretrained(str(tmp_path)))
    end = oracle.eos_token

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from(["<s>", end, "<", ">", " ", "it", "\n", "s>"]), min_size=1, max_size=8))
    def check(pieces):
        text = "".join(pieces)
        spelt = oracle.encode(text, add_special_tokens=False, split_special_tokens=True)
        encoded = control.encode(control.escape(text) + end)
        assert encoded.ids.tolist() == [*spelt, oracle.eos_token_id]
        assert encoded.offsets[-1].tolist() == [len(text), len(text + end)]
        assert control.encode(text).ids.tolist() == oracle.encode(text, add_special_tokens=False)

    check()


def test_template_tags_are_control_tokens_and_markup_is_not(tmp_path):
    chat_tokenizer(tmp_path, "<|User|>{{ messages }}", special=["<think>"])
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_tokens(["<|User|>", "<gene>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    control = ControlTokens(from_pretrained(str(tmp_path)))
    ids = control.encode("<|User|>" + control.escape("<|User|><gene><think>")).ids.tolist()
    assert [ids.count(backend.token_to_id(token)) for token in ("<|User|>", "<gene>", "<think>")] == [1, 1, 1]
