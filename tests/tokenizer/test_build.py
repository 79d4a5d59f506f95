"""Added tokens and the built-in chat template, on every kind of tokenizer."""

import json

import pytest
from transformers import AutoTokenizer

from megatron.config.schema.data import TokenizerConfig
from megatron.data.description import read_description
from megatron.run.cli import main
from megatron.tokenizer.build import build_tokenizer, extend_tokenizer, load_tokenizer, new_ids
from megatron.tokenizer.compatibility import is_extension_of
from tests.support.text_tools import SAMPLE_TOKENIZER, counted_runs, documents, preprocess, write_jsonl
from tests.text.test_templates import FORMATS, SYSTEM, TOOL_USE, TOOLS, said
from tests.tokenizer.test_kinds import KINDS, PROSE

KEYS = TokenizerConfig(chat_template="default", added_tokens=("<act>", "Darcy's"))
NEW = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<act>", "Darcy's"]
DEFAULT = ("--vocab-file", SAMPLE_TOKENIZER, "--chat-template", "default")


@pytest.mark.parametrize("kind", ["bytes", "folder", "spm-bpe", "tiktoken"])
def test_any_kind_takes_tokens_and_a_template(kind, tmp_path):
    base, _ = KINDS[kind][0](tmp_path)
    extend_tokenizer(base, KEYS).save(tmp_path / "saved")
    tokenizer, exported = load_tokenizer(tmp_path / "saved"), AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert new_ids(base, tokenizer) == exported.convert_tokens_to_ids(NEW) == [*range(base.vocab_size, len(exported))]
    assert tokenizer.encode(PROSE[:900]) == base.encode(PROSE[:900]) and tokenizer.eod_id == base.eod_id
    assert is_extension_of(tokenizer, base) and not is_extension_of(base, tokenizer)
    assert extend_tokenizer(tokenizer, KEYS).fingerprint() == tokenizer.fingerprint()
    ids = exported.apply_chat_template([said("user", "a<act>")], add_generation_prompt=True, return_dict=False)
    assert ids[: len(base.encode("")) + 1] == [*base.encode(""), base.vocab_size]  # after any start token
    assert exported.decode(ids, skip_special_tokens=True).replace(" ", "") == "user\na<act>\nassistant\n"


def test_the_built_in_template_loses_nothing(tmp_path, capsys):
    tokenizer = extend_tokenizer(
        build_tokenizer(TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=str(SAMPLE_TOKENIZER))), KEYS
    )
    thought = [SYSTEM, said("user", "Why?", name="Ann"), said("assistant", "So.", reasoning_content="Hm.")]
    chat = {"messages": [*thought, *TOOL_USE[:4]], "tools": TOOLS}
    for record, flags, *_ in [*FORMATS.values(), (chat, ["--messages-field", "messages"])]:
        assert preprocess(write_jsonl(tmp_path / "a.jsonl", [record]), tmp_path / "out", *DEFAULT, *flags) == 0
        assert capsys.readouterr().err == ""
    call = json.dumps(TOOL_USE[1]["tool_calls"][0]["function"], ensure_ascii=False)
    replies = ["<think>\nHm.\n</think>\n\nSo.<|im_end|>", f"<tool_call>\n{call}\n</tool_call><|im_end|>"]
    assert counted_runs(tmp_path / "out_messages", tokenizer.decode) == [[*replies, "Fine.<|im_end|>\n<|endoftext|>"]]
    assert tokenizer.decode(documents(tmp_path / "out_messages_document")[0]).startswith(
        f"<|im_start|>tools\n{json.dumps(TOOLS[0]['function'])}<|im_end|>\n"
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user Ann\nWhy?<|im_end|>\n<|im_start|>assistant\n<think>"
    )


def test_reserved_tokens_make_room_for_later_ones(tmp_path, capsys):
    (tmp_path / "a.txt").write_text(PROSE.replace("\n\n", "<|sep|>"))
    flags = ["train-tokenizer", "--input", f"{tmp_path}/a.txt", "--output", f"{tmp_path}/t", "--vocab-size", "400"]
    assert main([*flags, "--special-tokens", "<|sep|>", "<|endoftext|>", "--reserved-tokens", "7"]) == 0
    base = build_tokenizer(TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=f"{tmp_path}/t"))
    assert base.vocab_size == 400 and base.encode("<|endoftext|><|sep|><|reserved_6|>") == [0, 392, 399]
    assert "<|" not in base.backend.get_vocab()
    extend_tokenizer(base, KEYS).save(tmp_path / "saved")
    tokenizer = load_tokenizer(tmp_path / "saved")
    assert new_ids(base, tokenizer) == tokenizer.encode("".join(NEW)) == [*range(393, 401)]
    assert is_extension_of(tokenizer, base) and len(AutoTokenizer.from_pretrained(tmp_path / "saved")) == 401
    for more, message in (
        (["--reserved-tokens", "144"], "room for 143"),
        (["--reserved-tokens", "-1"], "must be from 0"),
        (["--special-tokens", "a"], "stands for a byte"),
    ):
        assert main([*flags, *more]) == 1 and message in capsys.readouterr().err


def test_a_merge_keeps_added_tokens_and_refuses_two_for_one_id(tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", ["a<x><y>"])
    for name, flags in {"plain": [], "x": ["--added-tokens", "<x>"], "y": ["--added-tokens", "<y>"]}.items():
        assert preprocess(source, tmp_path / name, *flags) == 0
    assert documents(tmp_path / "x_text_document") == [[97, 512, *b"<y>", 0]]
    plain, x, y = (f"{tmp_path}/{name}_text_document" for name in ("plain", "x", "y"))
    assert main(["merge", "--input", plain, x, "--output-prefix", f"{tmp_path}/all"]) == 0
    assert read_description(f"{tmp_path}/all").added_tokens == {512: ("<x>", False)}
    assert main(["merge", "--input", x, y, "--output-prefix", f"{tmp_path}/all"]) == 1
    assert "id 512 was added for two different tokens" in capsys.readouterr().err
