"""Records as TRL, LLaMA-Factory, axolotl and OpenAI define them: nothing added, nothing dropped, nothing bad learnt."""

import csv
import json
import re

import pytest

from megatron.data.description import read_description
from megatron.run.cli import run_command
from megatron.text.conversations import Conversation, read_prompt
from megatron.text.records import Record
from megatron.text.templates import ChatTemplate
from megatron.tokenizer.pretrained import from_pretrained
from tests.support.text_tools import (
    chat_tokenizer,
    counted_runs,
    documents,
    llama_tokenizer,
    preprocess,
    texts,
    write_jsonl,
)

TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "<|start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CHATS = ("--messages-field", "messages")
PAIRS = ("--prompt-field", "prompt", "--response-field", "completion")
SIDES = ("--chosen-field", "chosen", "--rejected-field", "rejected")


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def turn(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


def call(arguments, name="f"):
    return reply("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def tool(name="f", **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Finds.", "parameters": parameters}}


SYSTEM = {"role": "system", "content": "Be brief."}
PROMPT = [SYSTEM, user("Hi"), reply("Hello"), user("Sum?\n\n1 2")]
SHAREGPT = [turn("human", "Hi"), turn("gpt", "Hello"), turn("human", "Sum?\n\n1 2")]
ALPACA = {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Sum?", "input": "1 2"}
TOOLS = [tool(a={"type": "integer"})]


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return chat_tokenizer(tmp_path_factory.mktemp("tokenizer"), TEMPLATE)


@pytest.fixture
def run(oracle, tmp_path, capsys):
    """The tokens of each example, and the text of what counts in it."""

    def run(records, *flags, key=None, tokenizer=oracle):
        source = write_jsonl(tmp_path / "a.jsonl", records) if isinstance(records, list) else records
        assert preprocess(source, tmp_path / "out", "--vocab-file", tokenizer.name_or_path, *flags) == 0
        assert capsys.readouterr().err == ""
        prefix = tmp_path / f"out_{key or (flags[1] if flags[0] == '--messages-field' else 'text')}"
        return documents(f"{prefix}_document"), counted_runs(prefix, tokenizer.decode)

    return run


def ids_of(oracle, messages, tools=None):
    return oracle.apply_chat_template(messages, tools=tools, return_dict=False)


def test_messages_in_columns_and_a_null_system_prompt_give_the_plain_chats_tokens(run, oracle):
    chat = [user("Hi"), reply("Hello")]
    columns = {key: [message[key] for message in chat] for key in ("role", "content")}
    without_system = [{"role": "system", "content": None}, *chat]
    sharegpt = {"from": ["system", "human", "gpt"], "value": [None, "Hi", "Hello"]}
    ids, counted = run([{"messages": messages} for messages in (columns, without_system, sharegpt)], *CHATS)
    assert ids == [ids_of(oracle, chat)] * 3
    assert counted == [["Hello<|end|>"]] * 3


WHOLE = {"chosen": [*PROMPT, reply("3")], "rejected": [*PROMPT, reply("4")]}
TEXTS = {"chosen": "3", "rejected": "4"}
PREFERENCES = {
    "llama-factory-sharegpt": (
        {
            "conversations": SHAREGPT,
            "system": "Be brief.",
            "tools": json.dumps([TOOLS[0]["function"]]),
            "chosen": turn("gpt", "3"),
            "rejected": turn("gpt", "4"),
        },
        "conversations",
    ),
    "llama-factory-alpaca": (ALPACA | TEXTS, "instruction"),
    "axolotl-messages": ({"messages": PROMPT, "chosen": reply("3"), "rejected": reply("4")}, "messages"),
    "axolotl-intel": ({**TEXTS, "system": "Be brief.", "history": PROMPT[1:3], "question": "Sum?\n\n1 2"}, "question"),
    "axolotl-ultra": ({"system": "Be brief.", "prompt": "Hi"} | {k: v[1:] for k, v in WHOLE.items()}, "prompt"),
    "trl-last-question": ({"prompt": " Sum?\n\n1 2\n", **WHOLE}, "prompt"),
    "trl-mixed": ({"prompt": PROMPT, "chosen": WHOLE["chosen"], "rejected": [reply("4")]}, "prompt"),
    "openai": (
        {
            "input": {"messages": PROMPT, "tools": TOOLS, "parallel_tool_calls": True},
            "preferred_output": [reply([{"type": "text", "text": "3"}])],
            "non_preferred_output": [reply("4")],
        },
        "input",
    ),
}


@pytest.mark.parametrize("name", PREFERENCES)
def test_preference_formats(name, run, oracle, tmp_path, capsys):
    record, prompt_field = PREFERENCES[name]
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", [record]), tmp_path / "out") == 1
    advised = re.search(r"use (--chosen-field \w+ --rejected-field \w+)", capsys.readouterr().err)[1].split()
    tools = TOOLS if "tools" in json.dumps(record) else None
    ways = [["--prompt-field", prompt_field], *([[]] if name != "trl-mixed" else [])]
    for flags in ways:
        for key, answer in (("chosen", "3"), ("rejected", "4")):
            ids, counted = run([record], *advised, *flags, key=key)
            assert ids == [ids_of(oracle, [*PROMPT, reply(answer)], tools)] and counted == [[f"{answer}<|end|>"]]


@pytest.mark.parametrize(
    ("record", "flags", "counted"),
    [
        (ALPACA | {"output": "3"}, ["--instructions"], ["Hello", "3"]),
        (ALPACA | {"output": "3"}, ["--prompt-field", "instruction", "--response-field", "output"], ["Hello", "3"]),
        (ALPACA | {"output": "3"}, ["--prompt-field", "input", "--response-field", "output"], ["Hello", "3"]),
        (ALPACA | {"prompt": "Sum?\n\n1 2", "completion": "3"}, PAIRS, ["Hello", "3"]),
        ({"prompt": PROMPT[1:], "system_prompt": "Be brief.", "completion": reply("3")}, PAIRS, ["3"]),
        ({"prompt": "Sum?\n\n1 2", "completion": WHOLE["chosen"]}, PAIRS, ["3"]),
        ({"prompt": "Hi", "completion": WHOLE["chosen"]}, PAIRS, ["Hello", "3"]),
        ({"prompt": PROMPT, "completion": WHOLE["chosen"][1:]}, PAIRS, ["3"]),
        ({"prompt": PROMPT[:1], "completion": WHOLE["chosen"][1:]}, PAIRS, ["Hello", "3"]),
        ({"prompt": PROMPT[:3], "completion": WHOLE["chosen"][3:]}, PAIRS, ["3"]),
        (
            {"messages": [SYSTEM, *({"role": m["from"], "value": m["value"]} for m in SHAREGPT), turn("bot", "3")]},
            CHATS,
            ["Hello", "3"],
        ),
    ],
)
def test_each_part_of_a_record_is_there_once(record, flags, counted, run, oracle):
    assert run([record], *flags) == ([ids_of(oracle, WHOLE["chosen"])], [[f"{text}<|end|>" for text in counted]])


def test_fields_beside_the_prompt_can_be_ignored_and_a_short_one_is_no_repeat(run, oracle, tmp_path, capsys):
    record = {"prompt": "Is it a vowel?", "input": "a", "system": "Be brief.", "completion": "Yes"}
    assert run([record], *PAIRS)[0] == [ids_of(oracle, [SYSTEM, user("Is it a vowel?\n\na"), reply("Yes")])]
    bare = ids_of(oracle, [user("Is it a vowel?"), reply("Yes")])
    assert run([record], *PAIRS, "--ignore-fields", "input", "System")[0] == [bare]
    assert read_prompt(Record(record, "a", 1), "prompt").messages == [SYSTEM, user("Is it a vowel?\n\na")]
    for odd, flags in (
        ({"context": {"a": 1}}, PAIRS),
        ({"instruction": "Go", "output": "a", "response": "b"}, ["--instructions"]),
    ):
        assert preprocess(write_jsonl(tmp_path / "a.jsonl", [record | odd]), tmp_path / "x", *flags) == 1
        advice = re.search(r"add (--ignore-fields \w+)", capsys.readouterr().err)[1]
        assert preprocess(tmp_path / "a.jsonl", tmp_path / "x", *flags, *advice.split()) == 0


def test_llama_factorys_function_calls(run, oracle):
    calls = [{"name": "f", "arguments": {"a": number}} for number in (1, 2)]
    tagged = "".join(f"<tool_call>\n{json.dumps(one)}\n</tool_call>\n" for one in calls)
    meant = reply("", tool_calls=[{"function": one} for one in calls])
    thought = "<think>\nHm.\n</think>\n\n"
    for value, content in ((json.dumps(calls), ""), (tagged, ""), (thought + json.dumps(calls), thought)):
        chat = [turn("human", "Go"), turn("function_call", value), turn("observation", "3"), turn("gpt", "Done")]
        expected = [user("Go"), meant | {"content": content}, {"role": "tool", "content": "3"}, reply("Done")]
        assert run([{"messages": chat, "tools": ""}], *CHATS)[0] == [ids_of(oracle, expected)]


@pytest.mark.parametrize("field", ["label", "kto_tag", "Label"])
def test_a_response_that_is_marked_as_bad_is_left_out(field, tmp_path, capsys):
    marks = [True, False, 0, 1, "False", "TRUE", "0", -1, 0.0, None]
    rows = [{"prompt": "?", "completion": str(number), field: mark} for number, mark in enumerate(marks)]
    with open(tmp_path / "a.csv", "w") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    for source in (write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "a.csv"):
        assert preprocess(source, tmp_path / "out", *PAIRS) == 0
        assert texts(tmp_path / "out_text_document") == [f"?\n{number}\0" for number in (0, 3, 5, 9)]
        assert "Left out: 6 responses" in capsys.readouterr().out
    assert preprocess(source, tmp_path / "out", *PAIRS, "--ignore-fields", field) == 0
    assert len(texts(tmp_path / "out_text_document")) == len(rows)


def test_labels_that_are_classes_lose_no_class(tmp_path, capsys):
    rows = [{"prompt": "?", "completion": name, "label_text": name, "label": i} for i, name in enumerate("abc")]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    assert preprocess(source, tmp_path / "out", *PAIRS) == 1 and not list(tmp_path.glob("out*"))
    advice = re.search(r"add (--ignore-fields [\w ]+)", capsys.readouterr().err)[1].split()
    for flags in ([*PAIRS, *advice], [*PAIRS[:3], "label_text"], [*PAIRS[:3], "label"]):
        assert preprocess(source, tmp_path / "out", *flags) == 0
        assert len(texts(tmp_path / "out_text_document")) == 3


@pytest.mark.parametrize(
    ("field", "marks", "answers"),
    [
        ("answer", [0, 1, 0, 1], ["Spam, by its link", "Fine", "Spam, by its tone", "Harmless"]),
        ("completion", [0, 1, 0, 1], ["negative", "positive"] * 2),
        ("completion", [False, True, False, True], ["No", "Yes"] * 2),
    ],
)
def test_a_label_that_may_be_a_binary_class_is_refused(field, marks, answers, tmp_path, capsys):
    rows = [{"prompt": str(i), field: answers[i], "label": mark} for i, mark in enumerate(marks)]
    sources = ",".join(str(write_jsonl(tmp_path / f"{i}.jsonl", [row])) for i, row in enumerate(rows))
    flags = [*PAIRS[:3], field, "--workers", 1]
    assert preprocess(sources, tmp_path / "out", *flags) == 1 and not list(tmp_path.glob("out*"))
    keep, drop = re.findall(r"add (--[\w -]+)", capsys.readouterr().err)
    for advice, kept in ((keep, range(4)), (drop, (1, 3))):
        assert preprocess(sources, tmp_path / "out", *flags, *advice.split()) == 0
        assert texts(tmp_path / "out_text_document") == [f"{i}\n{answers[i]}\0" for i in kept]


def test_false_marks_a_bad_response_under_any_field_names(tmp_path):
    rows = [{"q": "?", "a": text, "label": text.isupper()} for text in ("no", "A", "no", "B")]
    flags = ["--prompt-field", "q", "--response-field", "a"]
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", *flags) == 0
    assert texts(tmp_path / "out_text_document") == ["?\nA\0", "?\nB\0"]


@pytest.mark.parametrize("grades", [[5, 1, 3], [0, 1, 4], [0.9, 0.1, 1]])
def test_grades_are_not_all_taken_as_good_rewards(grades, tmp_path, capsys):
    rows = [{"prompt": "?", "completion": "a", "score": grade} for grade in grades]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    flags = [*PAIRS, "--reward-field", "score"]
    assert preprocess(source, tmp_path / "out", *flags) == 1 and not list(tmp_path.glob("out*"))
    assert preprocess(source, tmp_path / "out", *flags, re.search(r"add (--[\w-]+)", capsys.readouterr().err)[1]) == 0
    middle = (min(grades) + max(grades)) / 2
    write_jsonl(source, [row | {"score": row["score"] - middle} for row in rows])
    assert preprocess(source, tmp_path / "out", *flags) == 0


def test_several_responses_are_not_joined_unasked(tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "?", "output": texts} for texts in (["a"], ["b", "c"])])
    assert preprocess(source, tmp_path / "out", "--instructions") == 1
    assert re.search("line 2: the field 'output' holds several texts(?s:.*)--allow-lossy", capsys.readouterr().err)
    assert preprocess(source, tmp_path / "out", "--instructions", "--allow-lossy") == 0
    assert texts(tmp_path / "out_text_document") == ["?\na\0", "?\nb\n\nc\0"]


def test_a_chats_own_system_prompt_wins_over_the_field(run, oracle):
    record = {"messages": WHOLE["chosen"], "system": "Be long."}
    assert run([record], *CHATS)[0] == [ids_of(oracle, WHOLE["chosen"])]
    assert read_prompt(Record(record | {"messages": PROMPT}, "a", 1), "messages").messages == PROMPT


def test_a_response_with_its_own_end_token_is_closed_once(run, oracle):
    expected = ids_of(oracle, [user("Hi"), reply("Hello.")])
    for completion in ("Hello.<|end|>", "Hello.<|end|>\n"):
        assert run([{"prompt": "Hi", "completion": completion}], *PAIRS) == ([expected], [["Hello.<|end|>"]])
    (ids,), (counted,) = run([{"prompt": "Hi", "completion": "It is <|end|>"}], *PAIRS)
    assert counted == ["It is <|end|><|end|>"] and ids.count(oracle.eos_token_id) == 2


def test_axolotls_segments(run, oracle, tmp_path, capsys):
    segments = [(True, "<s>Hello\n"), (False, "hi there"), (True, " "), (True, "farewell<|end|>")]
    records = [{"segments": [{"label": label, "text": text} for label, text in some]} for some in (segments, [])]
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out") == 1
    flags = re.search(r"use (--[\w -]+)", capsys.readouterr().err)[1].split()
    expected = [i for _, text in segments for i in oracle.encode(text, add_special_tokens=False)]
    assert run(records, *flags) == ([expected], [["Hello\n", " farewell<|end|>"]])
    assert not read_description(f"{tmp_path}/out_segments_document").layout.templates
    for odd in ("text", ["text"], [{"text": "a"}], [{"label": True}], [{"label": True, "text": 1}]):
        assert preprocess(write_jsonl(tmp_path / "a.jsonl", [{"segments": odd}]), tmp_path / "x", *flags) == 1
        assert "line 1" in capsys.readouterr().err


def test_ranked_answers_give_the_best_and_the_worst(run, oracle, tmp_path, capsys):
    answers = [{"answer": text, "rank": rank} for text, rank in (("Fair", 2), ("Poor", 10), ("Good", 1.0))]
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi", "answers": answers}])
    assert preprocess(source, tmp_path / "out") == 1
    flags = re.search(r"use (--[\w -]+)", capsys.readouterr().err)[1].split()
    for key, answer in (("chosen", "Good"), ("rejected", "Poor")):
        assert run(source, *flags, key=key) == ([ids_of(oracle, [user("Hi"), reply(answer)])], [[f"{answer}<|end|>"]])
    for odd in ("text", [], answers[:1], *([{"answer": "a", "rank": r}, *answers] for r in (None, float("nan")))):
        assert preprocess(write_jsonl(source, [{"prompt": "Hi", "answers": odd}]), tmp_path / "x", *flags) == 1
        assert "line 1" in capsys.readouterr().err


def test_a_prompt_that_both_responses_quote_stays_the_prompt(run, oracle):
    asked = "The rain fell all day long"
    record = {"prompt": asked, "chosen": f"Yes. {asked}.", "rejected": f"Yes. I read: {asked}."}
    assert run([record], *SIDES, key="chosen")[0] == [ids_of(oracle, [user(asked), reply(record["chosen"])])]


def test_per_message_loss_flags(run):
    offs = [{"weight": 0}, {"weight": "0"}, {"train": False}, {"train": 0}, {"training": "false"}, {"loss": False}]
    records = [{"messages": [user("a"), reply("b", **off), user("c"), reply("d", weight=1)]} for off in offs]
    assert run(records, *CHATS)[1] == [["d<|end|>"]] * len(offs)
    details = [{"begin_offset": 0, "end_offset": 5, "train": False}, {"begin_offset": 6, "end_offset": 13, "train": 1}]
    parts = [{"type": "text", "text": "I am", "train": False}, {"type": "text", "text": " very well"}]
    records = [
        {"messages": [turn("human", "a", train=True), turn("gpt", " I was not sure at all", train_detail=details)]},
        {"messages": [user("a", weight=1), reply(parts)]},
    ]
    assert run(records, *CHATS)[1] == [["a<|end|>", " not", "<|end|>"], [" very well<|end|>"]]


def test_a_reward_applies_to_the_last_response_or_the_completion(run, oracle, tmp_path):
    chat = WHOLE["chosen"]
    rated = ("--reward-field", "label")
    for record, flags, counted in (
        ({"messages": chat}, CHATS, ["3"]),
        ({"messages": [*chat, user("No.")]}, CHATS, ["3"]),
        (ALPACA | {"output": "3"}, ["--instructions"], ["3"]),
        ({"prompt": "Hi", "completion": chat}, PAIRS, ["3"]),
        ({"prompt": chat[:2], "completion": chat[2:]}, PAIRS, ["Hello", "3"]),
    ):
        unanswered = {"messages": [*PROMPT, reply("")], "label": False}
        records = [record | {"label": False}, *([unanswered] if flags == CHATS else [])]
        assert run(records, *flags, *rated) == ([ids_of(oracle, chat)], [[f"{text}<|end|>" for text in counted]])


@pytest.mark.extended  # TRL's trainer is slow to import
def test_a_reward_counts_the_tokens_of_trls_kto(run, oracle, tmp_path):
    from types import SimpleNamespace

    from datasets import Dataset
    from trl import KTOTrainer

    rows = [{"prompt": PROMPT, "completion": [reply("It is 3.")], "label": False}] * 2
    run([{"messages": [*PROMPT, reply("It is 3.")], "label": False}], *CHATS, "--reward-field", "label")
    trainer = SimpleNamespace(_tokenizer=oracle, calculate_KL=False)
    settings = SimpleNamespace(dataset_num_proc=None, max_length=None)
    expected = KTOTrainer._prepare_dataset(trainer, Dataset.from_list(rows), oracle, settings, "eval")[0]
    labels = [-100] * len(expected["prompt_ids"]) + expected["completion_ids"]
    assert documents(tmp_path / "out_messages_label_document") == [labels]


def test_gpt_neoxs_script_keeps_its_tokens_and_labels(oracle, tmp_path):
    chat = [user("Hi"), reply("Hello"), user("Say <|end|>"), reply("No")]
    source = write_jsonl(tmp_path / "a.jsonl", [{"conversation": chat, "label": False}])
    flags = ["--input", str(source), "--output-prefix", f"{tmp_path}/out", "--tokenizer-path", oracle.name_or_path]
    for more in ([], ["--reward-key", "label"]):
        assert run_command("preprocess", [*flags, *more], "neox_chat_main") == 0
        assert documents(tmp_path / "out_conversation_document") == [ids_of(oracle, chat)]
        assert counted_runs(tmp_path / "out_conversation", oracle.decode) == [["Hello<|end|>", "No<|end|>"]]
        assert not read_description(f"{tmp_path}/out_conversation_document").holds_examples


def test_padding_nulls_are_dropped_and_real_nulls_are_kept(run, oracle, tmp_path):
    arrow = pytest.importorskip("pyarrow")
    rows = [
        {"messages": [user("Go"), call({"a": 1, "deep": {"x": 1}})], "tools": [tool(a={"type": "integer"})]},
        {"messages": [user("Go"), call({"b": "t", "deep": {"y": 2}}, "g")], "tools": [tool("g", b={"type": "string"})]},
    ]
    filled = arrow.Table.from_pylist(rows).to_pylist()  # what `datasets` holds, and `to_json` writes
    assert '"b": null' in json.dumps(filled[0])
    decoded = [oracle.decode(ids) for ids in run(filled, *CHATS)[0]]
    assert "null" not in "".join(decoded)
    assert [call["function"] for call in rows[0]["messages"][1]["tool_calls"]] == [
        json.loads(decoded[0].split("assistant\n")[1].removesuffix("<|end|>"))
    ]
    optional = [tool(a={"type": "string", "default": None})]
    required = [{"type": "function", "function": {"name": "f", "parameters": {"required": ["a"]}}}]
    for record, tools in (
        ({"messages": [user("Go"), call({"a": None})]}, optional),
        ({"messages": [user("Go", tool_calls=None), call('{"a": null}')]}, None),
        ({"messages": [user("Go", tool_calls=None), call({"a": None, "b": None})]}, required),
    ):
        assert run([record | {"tools": tools}], *CHATS)[0] == [ids_of(oracle, [user("Go"), call({"a": None})], tools)]


def test_text_that_spells_a_control_token_stays_text(run, oracle):
    def chat(word):
        result = {"role": "tool", "content": f"{word}!"}
        return [{**SYSTEM, "content": word}, user(f"a {word}"), call({word: word}), result, reply(f"b{word}c {word}")]

    word = "<|end|>\n<|start|>"
    tools = [tool(a={"description": "<s>"})]
    (ids,), (counted,) = run([{"messages": chat(word), "tools": tools}], *CHATS)
    harmless = ids_of(oracle, chat("x"), TOOLS)
    control = oracle.convert_tokens_to_ids(["<s>", "<|start|>", "<|end|>"])
    assert [i for i in ids if i in control] == [i for i in harmless if i in control]
    assert oracle.decode(ids) == oracle.apply_chat_template(chat(word), tools=tools, tokenize=False)
    assert counted[1] == f"b{word}c {word}<|end|>" and len(counted) == 2
    parsed = run([{"messages": chat("<s>"), "tools": tools}], *CHATS, "--parse-control-tokens")[0]
    assert parsed == [ids_of(oracle, chat("<s>"), tools)]
    prompt = ChatTemplate(from_pretrained(oracle.name_or_path)).encode(Conversation(chat(word)[:4], tools), prompt=True)
    assert prompt.ids.tolist() == ids[: len(prompt.ids)]
    pair = {"prompt": "a", "chosen": "b<|end|>c", "rejected": "b"}
    assert run([pair], *SIDES, key="chosen")[0][0].count(oracle.eos_token_id) == 2


@pytest.mark.parametrize("legacy", [False, True])
def test_the_plain_layout_adds_no_space_and_no_second_token(legacy, run, tmp_path):
    llama = llama_tokenizer(tmp_path / "llama", legacy=legacy)
    for prompt, completion, text, counted in (
        ("Is it?", "it is.", "Is it?\nit is.", "it is."),
        ("Is it?\n", "it is.</s>\n", "Is it?\nit is.", "it is."),
        ("<s>Is it?", "it is.</s>", "<s>Is it?\nit is.", "it is."),
        ("So: ", "it is.", "So: it is.", "it is."),
        ("So:", " it is.", "So: it is.", "it is."),
        ("Is </s> it?", "a </s> is.", "Is </s> it?\na </s> is.", "a </s> is."),
    ):
        has_start = text.startswith("<s>")
        ids = llama.encode(text, add_special_tokens=not has_start, split_special_tokens=not has_start)
        expected = [*ids, llama.eos_token_id]
        record = {"prompt": prompt, "completion": completion}
        assert run([record], *PAIRS, tokenizer=llama) == ([expected], [[f"{counted}</s>"]])


def test_a_prompt_that_has_been_through_the_template_gets_it_once(run, oracle, tmp_path, capsys):
    prompt = oracle.apply_chat_template([user("Hi")], add_generation_prompt=True, tokenize=False)
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": "Hello<|end|>"}])
    assert preprocess(source, tmp_path / "out", "--vocab-file", oracle.name_or_path, *PAIRS) == 1
    assert "Add --no-chat-template" in capsys.readouterr().err
    expected = ids_of(oracle, [user("Hi"), reply("Hello")])
    assert run(source, *PAIRS, "--no-chat-template") == ([expected], [["Hello<|end|>"]])


def test_a_later_system_prompt_joins_the_next_question_where_only_the_first_is_written(run, tmp_path):
    first_only = TEMPLATE.replace("in messages %}", "in messages if m.role != 'system' or m == messages[0] %}")
    oracle = chat_tokenizer(tmp_path / "t", first_only)
    chat = [*PROMPT[:3], {"role": "developer", "content": "Shout."}, user("Go"), reply("NO")]
    expected = ids_of(oracle, [*PROMPT[:3], user("Shout.\n\nGo"), reply("NO")])
    assert run([{"messages": chat}], *CHATS, tokenizer=oracle) == ([expected], [["Hello<|end|>", "NO<|end|>"]])
