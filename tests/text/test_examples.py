"""Fine-tuning data: tokens against `transformers`, and labels on the responses alone."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megatron.run.cli import run_command
from megatron.text.examples import Example, truncate_example
from tests.support.text_tools import (
    CHATML,
    SAMPLE_TOKENIZER,
    chat_tokenizer,
    counted_runs,
    documents,
    preprocess,
    texts,
    write_jsonl,
)

# Writes the last turn differently from earlier ones, as templates that drop old reasoning do.
UNSTABLE = CHATML.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}(last) {% endif %}{{ m.content }}"
)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes."},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "And in 中文?"},
    {"role": "assistant", "content": "是 😀"},
]


def from_bytes(ids):
    return bytes(ids).decode()


def test_pairs(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Q;A\nWhy?;Because.\nEmpty?;\nSum: ;42\n")
    assert preprocess(tmp_path / "a.csv", tmp_path / "out", "--prompt-field", "q", "--response-field", "a") == 0
    assert texts(tmp_path / "out_text_document") == ["Why?\nBecause.\0", "Sum: 42\0"]
    assert counted_runs(tmp_path / "out_text", from_bytes) == [["Because.\0"], ["42\0"]]
    summary = capsys.readouterr().out
    assert "Counted in the loss: 12 tokens" in summary and "1 records without a response" in summary


def test_instruction_records_and_truncation(tmp_path, capsys):
    rows = [
        {"instruction": "Add.", "input": "1 2", "output": 3},
        {"instruction": "Greet.", "context": "", "response": "Hi"},
        {"instruction": "Echo.", "instances": [{"input": "a", "output": "a"}, {"input": "b", "output": "b"}]},
        {"instruction": "Start " + "x" * 50 + " end", "output": "kept"},
        {"instruction": "Go on and on.", "output": "y" * 30},
    ]
    assert (
        preprocess(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", "--instructions", "--max-length", 16) == 0
    )
    assert texts(tmp_path / "out_text_document") == [
        "Add.\n\n1 2\n3\0",
        "Greet.\nHi\0",
        "Echo.\n\na\na\0",
        "Echo.\n\nb\nb\0",
        "Startx end\nkept\0",
        "Go.\n" + "y" * 12,
    ]
    assert counted_runs(tmp_path / "out_text", from_bytes)[-2:] == [["kept\0"], ["y" * 12]]
    assert "2 prompts by 60 tokens, 1 responses by 19 tokens" in capsys.readouterr().out


@given(st.lists(st.booleans(), max_size=20), st.integers(1, 20), st.integers(0, 3), st.integers(2, 30))
def test_truncation_keeps_the_response(earlier, response, trailing, length):
    counted = np.array([*earlier, False, *[True] * response, *[False] * trailing])
    tokens = np.arange(len(counted))
    cut = truncate_example(Example(tokens, np.where(counted, tokens, -100), "", ""), length)
    first = len(earlier) + 1
    kept = [token for token in cut.labels.tolist() if token >= first]
    assert len(cut.tokens) == len(cut.labels) <= length
    assert kept == list(range(first, first + response - cut.response_cut)) and kept
    assert (cut.response_cut == 0) == (response < length)
    assert first - 1 in cut.tokens and (cut.tokens < first).sum() == first - cut.prompt_cut
    assert all(label == -100 or counted[label] for label in cut.labels)


def test_chats_through_the_gpt_neox_entry_point(tmp_path):
    oracle = chat_tokenizer(tmp_path / "tokenizer")
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    sharegpt = [{"from": names[message["role"]], "value": message["content"]} for message in CHAT]
    source = write_jsonl(tmp_path / "a.jsonl", [{"conversation": CHAT}, {"conversation": sharegpt}])
    flags = ["--input", str(source), "--output-prefix", f"{tmp_path}/out", "--tokenizer-path", f"{tmp_path}/tokenizer"]
    ids = oracle.apply_chat_template(CHAT)["input_ids"]
    for more, expected in (
        ([], ["yes<|end|>", "是 😀<|end|>"]),
        (["--only-last"], ["是 😀<|end|>"]),
        (["--generation-role", "user"], ["Say yes.<|end|>", "And in 中文?<|end|>"]),
        (["--no-mask"], [oracle.decode(ids)]),
    ):
        assert run_command("preprocess", [*flags, *more], "neox_chat_main") == 0
        assert documents(tmp_path / "out_conversation_document") == [ids, ids]
        assert counted_runs(tmp_path / "out_conversation", oracle.decode) == [expected, expected]


def test_a_template_that_rewrites_turns_and_has_another_end_token(tmp_path):
    oracle = chat_tokenizer(tmp_path / "tokenizer", UNSTABLE, eos="<|endoftext|>")
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}])
    assert (
        preprocess(source, tmp_path / "o", "--vocab-file", tmp_path / "tokenizer", "--messages-field", "messages") == 0
    )
    assert documents(tmp_path / "o_messages_document") == [[*oracle.apply_chat_template(CHAT)["input_ids"], 0]]
    expected = ["yes<|end|>", "(last) 是 😀<|end|>\n<|endoftext|>"]
    assert counted_runs(tmp_path / "o_messages", oracle.decode) == [expected]
    flags = ["--vocab-file", tmp_path / "tokenizer", "--messages-field", "messages", "--max-length", 20]
    assert preprocess(source, tmp_path / "cut", *flags) == 0
    assert counted_runs(tmp_path / "cut_messages", oracle.decode) == [expected[1:]]


def test_a_plain_pair_has_one_start_token(tmp_path):
    oracle = chat_tokenizer(tmp_path / "tokenizer")
    source = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Say yes.", "output": "yes"}])
    flags = ["--vocab-file", tmp_path / "tokenizer", "--instructions", "--no-chat-template"]
    assert preprocess(source, tmp_path / "out", *flags) == 0
    assert oracle.decode(documents(tmp_path / "out_text_document")[0]) == "<s>Say yes.\nyes<|end|>"


@pytest.mark.parametrize(
    ("messages", "flags", "message"),
    [
        (
            [{"role": "robot", "content": "a"}, CHAT[2]],
            [],
            "line 1: the chat template refuses this conversation: no robots",
        ),
        ([{"role": "user"}], [], "line 1: message 1"),
        ("hello", [], "line 1: the field 'messages' must be a list"),
        (CHAT[:2], [], "gave no document"),
        (CHAT, ["--vocab-file", SAMPLE_TOKENIZER], "this tokenizer has none"),
        (CHAT, ["--response-field", "a"], "go together"),
    ],
)
def test_mistakes_give_clear_errors(messages, flags, message, tmp_path, capsys):
    chat_tokenizer(tmp_path / "tokenizer")
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    flags = ["--vocab-file", tmp_path / "tokenizer", "--messages-field", "messages", *flags]
    assert preprocess(source, tmp_path / "out", *flags) == 1
    assert message in capsys.readouterr().err


def test_gsm8k_with_a_real_template(shared, hub_folder, tmp_path):
    folder = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    rows = [json.loads(line) for line in (shared / "corpora/gsm8k_test.jsonl").read_text().splitlines()[:40]]
    flags = ["--vocab-file", folder, "--prompt-field", "question", "--response-field", "answer"]
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", *flags) == 0
    oracle = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in rows]
    assert documents(tmp_path / "out_text_document") == oracle.apply_chat_template(chats)["input_ids"]
    assert counted_runs(tmp_path / "out_text", oracle.decode) == [[row["answer"] + "<|im_end|>"] for row in rows]
