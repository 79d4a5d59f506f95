"""Preference pairs against TRL's DPOTrainer, and rewards."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from megatron.data.description import read_description
from megatron.data.indexed import IndexedDataset
from megatron.run.cli import run_command
from tests.support.text_tools import CHATML, chat_tokenizer, counted_runs, documents, preprocess, texts, write_jsonl

SIDES = ("--chosen-field", "chosen", "--rejected-field", "rejected")
EXPLICIT = ("--prompt-field", "prompt", *SIDES)


def chat(*contents, first="user"):
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]


def reply(*contents):
    return chat(*contents, first="assistant")


PAIRS = [
    {"prompt": chat("The sky?"), "chosen": reply("It is blue."), "rejected": reply("It is green.")},
    {"prompt": chat("Hi", "Hello", "中文?"), "chosen": reply("是 😀"), "rejected": reply("\nNo")},
    {
        "prompt": [{"role": "system", "content": "Be brief."}, *chat("Go")],
        "chosen": reply("Where?", "Home", "Gone"),
        "rejected": reply("Gone"),
    },
]


def from_bytes(ids):
    return bytes(ids).decode()


def rewards(prefix):
    dataset = IndexedDataset(prefix, allow_floats=True)
    assert dataset.dtype == np.float32
    return [dataset[i].tolist() for i in range(len(dataset))]


def assert_as_trl(prefix, rows, tokenizer):
    from datasets import Dataset
    from trl import DPOTrainer

    trainer, settings = SimpleNamespace(_tokenizer=tokenizer), SimpleNamespace(dataset_num_proc=None, max_length=None)
    expected = DPOTrainer._prepare_dataset(trainer, Dataset.from_list(rows), tokenizer, settings, "train")
    for side in ("chosen", "rejected"):
        assert documents(f"{prefix}_{side}_document") == [row["prompt_ids"] + row[f"{side}_ids"] for row in expected]
        labels = [[-100] * len(row["prompt_ids"]) + row[f"{side}_ids"] for row in expected]
        assert documents(f"{prefix}_{side}_label_document") == labels


def test_messages_give_the_templates_tokens(tmp_path):
    oracle = chat_tokenizer(tmp_path / "t")
    implicit = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in PAIRS]
    for rows, flags in (PAIRS, EXPLICIT), (implicit, SIDES):
        source = write_jsonl(tmp_path / "a.jsonl", rows)
        assert preprocess(source, tmp_path / "out", "--vocab-file", tmp_path / "t", *flags) == 0
        for side in ("chosen", "rejected"):
            expected = [oracle.apply_chat_template(row[side], return_dict=False) for row in implicit]
            assert documents(tmp_path / f"out_{side}_document") == expected
            description = read_description(str(tmp_path / f"out_{side}_document"))
            assert description.needs_labels and description.layout.templates
        responses = counted_runs(tmp_path / "out_rejected", oracle.decode)
        assert responses == [["It is green.<|end|>\n"], ["\nNo<|end|>\n"], ["Gone<|end|>\n"]]


@pytest.mark.extended  # TRL's trainer is slow to import
@pytest.mark.parametrize("template", ["chatml", "qwen3", "gptoss", "gemma3"])
def test_messages_give_trls_tokens(tmp_path, template):
    import trl

    file = Path(trl.__file__).with_name("chat_templates") / f"{template}.jinja"
    tags = "<|im_start|> <|im_end|> <|channel|> <|message|> <|return|> <start_of_turn> <end_of_turn>"
    oracle = chat_tokenizer(tmp_path / "t", CHATML if template == "chatml" else file.read_text(), special=tags.split())
    implicit = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in PAIRS]
    repeated = [row | {"prompt": row["chosen"][0]["content"]} for row in implicit[:2]]
    for rows, flags, for_trl in (
        (PAIRS, EXPLICIT, PAIRS),
        (implicit, SIDES, implicit),
        (repeated, EXPLICIT, implicit[:2]),
    ):
        source = write_jsonl(tmp_path / "a.jsonl", rows)
        assert preprocess(source, tmp_path / "out", "--vocab-file", tmp_path / "t", *flags) == 0
        assert_as_trl(tmp_path / "out", for_trl, oracle)


@pytest.mark.extended
def test_texts_give_trls_tokens(tmp_path):
    oracle = chat_tokenizer(tmp_path / "t")
    explicit = [{"prompt": "The sky is", "chosen": " blue.", "rejected": " green.<|end|>"}]
    implicit = [{"chosen": "Human: Hi\n\nAssistant: Good day", "rejected": "Human: Hi\n\nAssistant: Go away"}]
    for rows, flags in (explicit, EXPLICIT), (implicit, SIDES):
        source = write_jsonl(tmp_path / "a.jsonl", rows)
        assert preprocess(source, tmp_path / "out", "--vocab-file", tmp_path / "t", "--no-chat-template", *flags) == 0
        assert_as_trl(tmp_path / "out", rows, oracle)
    source = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "The sky?", "chosen": "It is blue.", "rejected": "It is green."}]
    )
    assert preprocess(source, tmp_path / "out", "--vocab-file", tmp_path / "t", *EXPLICIT) == 0
    assert_as_trl(tmp_path / "out", PAIRS[:1], oracle)


def test_pairs_stay_aligned_through_filtering_and_truncation(tmp_path, capsys):
    rows = [
        {"prompt": "Start " + "x" * 30 + " end", "chosen": "y", "rejected": "no no"},
        {"prompt": "a", "chosen": " ", "rejected": "no"},
        {"prompt": "b", "chosen": "yes", "rejected": None},
        {"prompt": "Go on and on", "chosen": "y" * 30, "rejected": "n"},
        {"prompt": "c", "chosen": "y" * 30, "rejected": "y" * 31},
        {"prompt": "d", "chosen": "1", "rejected": 2},
    ]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    assert preprocess(source, tmp_path / "out", *EXPLICIT, "--max-length", 16, "--skip-bad-records") == 0
    assert texts(tmp_path / "out_chosen_document") == ["Start end\ny\0", "Gon\n" + "y" * 12, "d\n1\0"]
    assert texts(tmp_path / "out_rejected_document") == ["Start end\nno no\0", "Gon\nn\0", "d\n2\0"]
    assert counted_runs(tmp_path / "out_rejected", from_bytes) == [["no no\0"], ["n\0"], ["2\0"]]
    output = capsys.readouterr()
    assert f"2 prompts by {(41 - 10) + (13 - 4)} tokens" in output.out
    assert "Left out: 3 bad records" in output.out and "line 5: 'chosen' and 'rejected' differ only in" in output.err


def test_mistakes(tmp_path, capsys):
    chat_tokenizer(tmp_path / "t")
    templated = ("--vocab-file", tmp_path / "t")
    good = {"prompt": "Why?", "chosen": "Because", "rejected": "Beats me"}
    for row, flags, message in (
        (good | {"rejected": ""}, EXPLICIT, "line 1: the response in 'rejected' is empty"),
        (good | {"rejected": []}, EXPLICIT, "line 1: the response in 'rejected' is empty"),
        (good | {"rejected": "Because"}, EXPLICIT, "are the same"),
        (good | {"prompt": " "}, EXPLICIT, "the prompt in 'prompt' is empty"),
        (good, (), "use --chosen-field chosen --rejected-field rejected"),
        (good, SIDES[:2], "go together"),
        (good, (*EXPLICIT, "--reward-field", "r"), "--reward-field is not for preference pairs"),
        ({"chosen": "yes", "rejected": "no"}, SIDES, "have no prompt"),
        ({"chosen": "Q: a A: ", "rejected": "Q: a A: b"}, SIDES, "the response in 'chosen' is empty"),
        ({"chosen": "Q: a", "rejected": "Q: b"}, (*SIDES, *templated), "add --no-chat-template"),
        ({"chosen": chat("a", "b"), "rejected": chat("a")}, (*SIDES, *templated), "in 'rejected' is empty"),
        ({"chosen": chat("a", "b"), "rejected": chat("c", "d")}, (*SIDES, *templated), "with the same message"),
        ({"chosen": chat(*"abcd"), "rejected": chat(*"abef")}, (*SIDES, *templated), "a message from 'user'"),
    ):
        assert preprocess(write_jsonl(tmp_path / "a.jsonl", [row]), tmp_path / "out", *flags) == 1
        assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))
    with open(tmp_path / "a.csv", "w") as file:  # as pandas writes lists
        csv.writer(file).writerows([PAIRS[0], PAIRS[0].values()])
    assert preprocess(tmp_path / "a.csv", tmp_path / "out", *EXPLICIT) == 1
    assert "Python's notation" in capsys.readouterr().err


def test_rewards(tmp_path, capsys):
    flags = ("--prompt-field", "q", "--response-field", "a", "--reward-field", "label")
    marks = [("a", True), ("b", False), ("", True), ("c", 0.25), ("d", "FALSE"), ("e", "-2"), ("f", 0)]
    source = write_jsonl(tmp_path / "a.jsonl", [{"q": "?", "a": text, "label": mark} for text, mark in marks])
    assert preprocess(source, tmp_path / "out", *flags) == 0
    assert rewards(tmp_path / "out_text_reward_document") == [[1], [-1], [0.25], [-1], [-2], [0]]
    assert texts(tmp_path / "out_text_document") == [f"?\n{text}\0" for text in "abcdef"]
    output = capsys.readouterr()
    assert "Rewards: 2 good (above 0), 4 bad" in output.out and not output.err
    assert preprocess(source, tmp_path / "out", *flags, "--binary-reward") == 0
    assert rewards(tmp_path / "out_text_reward_document") == [[1], [-1], [1], [-1], [-1], [-1]]
    for mark in (None, "good", "0,5", "nan", 1e39, 10**400, [1]):
        source.write_text(json.dumps({"q": "?", "a": "a", "label": mark}))
        assert preprocess(source, tmp_path / "out", *flags) == 1
        assert "line 1: the field 'label' holds" in capsys.readouterr().err


def test_gpt_neoxs_flags(tmp_path):
    oracle = chat_tokenizer(tmp_path / "t")
    rows = [{"good": chat("a", "b"), "bad": chat("a", text), "score": 0.5} for text in ("", "c")]
    flags = ["--input", write_jsonl(tmp_path / "a.jsonl", rows), "--output-prefix", tmp_path / "out"]
    flags = [*map(str, flags), "--tokenizer-path", str(tmp_path / "t"), "--jsonl-keys", "good", "bad"]
    assert run_command("preprocess", [*flags, "--for-rm"], "neox_chat_main") == 0
    for key in ("good", "bad"):
        ids, end = oracle.apply_chat_template(rows[1][key], return_dict=False), oracle.eos_token_id
        assert documents(tmp_path / f"out_{key}_document") == [[*ids, end, end]]
        assert documents(tmp_path / f"out_{key}_label_document") == [[-100] * (len(ids) + 1) + [end]]
    for more, reward in ([], 0.5), (["--binary-reward"], 1):
        assert run_command("preprocess", [*flags, "--reward-key", "score", *more], "neox_chat_main") == 0
        assert rewards(tmp_path / "out_bad_reward_document") == [[reward]]
