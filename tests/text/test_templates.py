"""Real chat templates crossed with the record formats: the right tokens and labels, or a message."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.text_tools import (
    CHATML,
    SAMPLE_TOKENIZER,
    chat_tokenizer,
    counted_runs,
    documents,
    llama_tokenizer,
    preprocess,
    texts,
    write_jsonl,
)

# File in `trl`, end-of-document token, and the token that closes a turn.
TEMPLATES = {
    "llama3": ("<|eot_id|>", "<|eot_id|>"),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "qwen2_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "mistral": ("</s>", "</s>"),
    "mistral_medium_3_5": ("</s>", "</s>"),
    "gemma": ("<eos>", "<end_of_turn>"),
    "gemma3": ("<eos>", "<end_of_turn>"),
    "deepseek_r1_distill": ("<\uff5cend▁of▁sentence\uff5c>",) * 2,
    "smollm2": ("<|im_end|>", "<|im_end|>"),
}
# Like Mistral v0.3's, it keeps the system prompt for a last message of the user, and puts the tools before that user.
MOVES_THINGS = (
    "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% if tools and m == asked[-1] %}[TOOLS]{{ tools | tojson }}{% endif %}"
    "[ASK]{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/ASK]"
    "{% elif m.tool_calls %}[CALL]{{ m.tool_calls[0].function | tojson }}<|end|>"
    "{% elif m.role == 'assistant' %} {{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]{% endif %}{% endfor %}"
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments, content=""):
    call = {"id": "abcde0001", "type": "function", "function": {"name": "forecast", "arguments": arguments}}
    return said("assistant", content, tool_calls=[call])


ARGUMENTS = {"city": '北京 "centre"', "days": 37}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "forecast", "description": "Tells the weather.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM = said("system", "Be brief.")
# "a" and "user" also occur in every template's own text.
TALK = [said("user", "a"), said("assistant", "user"), said("user", "Say it.\n\nin 中文"), said("assistant", "是 😀")]
TOOL_USE = [
    said("user", "Weather?"),
    calling(ARGUMENTS),
    said("tool", "sunny", tool_call_id="abcde0001"),
    said("assistant", "Fine."),
    said("user", "Thanks."),
    said("assistant", "Welcome."),
]
SHAREGPT_TOOL_USE = [
    {"from": "human", "value": "Weather?"},
    {"from": "function_call", "value": json.dumps({"name": "forecast", "arguments": ARGUMENTS})},
    {"from": "observation", "value": "sunny"},
    {"from": "gpt", "value": "Fine."},
    {"from": "human", "value": "Thanks."},
    {"from": "gpt", "value": "Welcome."},
]
SHAREGPT_TALK = [{"from": "human" if m["role"] == "user" else "gpt", "value": m["content"]} for m in TALK]
OPENAI_TOOL_USE = [TOOL_USE[0], calling(json.dumps(ARGUMENTS), None), *TOOL_USE[2:5], {**TOOL_USE[5], "weight": 0}]
ALPACA = {"instruction": "Say it.", "input": "in 中文", "output": "是 😀", "history": [["a", "user"]]}
CHATS = ["--messages-field", "messages"]
PAIRS = ["--prompt-field", "prompt", "--response-field", "completion"]
CALL = ("forecast", json.dumps(ARGUMENTS, ensure_ascii=False))

# The record, its flags, the conversation that it means, and what each counted stretch holds.
FORMATS = {
    "alpaca": (ALPACA, ["--instructions"], TALK, [("user",), ("是 😀",)]),
    "alpaca-system": ({**ALPACA, "system": "Be brief."}, ["--instructions"], [SYSTEM, *TALK], [("user",), ("是 😀",)]),
    "sharegpt": ({"messages": SHAREGPT_TALK}, CHATS, TALK, [("user",), ("是 😀",)]),
    "sharegpt-tools": (
        {"messages": SHAREGPT_TOOL_USE, "tools": json.dumps([FUNCTION]), "system": "Be brief."},
        CHATS,
        [SYSTEM, *TOOL_USE],
        [CALL, ("Fine.",), ("Welcome.",)],
    ),
    "openai-tools": ({"messages": OPENAI_TOOL_USE, "tools": TOOLS}, CHATS, TOOL_USE, [CALL, ("Fine.",)]),
    "trl": ({"prompt": TALK[:3], "completion": TALK[3:]}, PAIRS, TALK, [("是 😀",)]),
    "trl-tools": (
        {"prompt": TOOL_USE[:1], "completion": TOOL_USE[1:], "tools": TOOLS},
        PAIRS,
        TOOL_USE,
        [CALL, ("Fine.",), ("Welcome.",)],
    ),
}
REFUSED = {
    ("llama3", "tools"): "drops a tool call of message",
    ("smollm2", "tools"): "drops a tool call of message",
    ("deepseek_r1_distill", "tools"): "drops a tool call of message",
    ("mistral", "tools"): "refuses this conversation",
    ("gemma", "tools"): "refuses this conversation",
    ("gemma3", "tools"): "refuses this conversation",
}


@pytest.fixture(scope="module")
def shipped():
    if (spec := find_spec("trl")) is None:
        pytest.skip("needs trl, which ships the templates of real models")
    return Path(spec.origin).parent / "chat_templates"


@pytest.fixture(scope="module")
def real(shipped, tmp_path_factory):
    """The sample tokenizer with a model's template and control tokens."""
    made = {}

    def tokenizer(name):
        if name not in made:
            template, folder = (shipped / f"{name}.jinja").read_text("utf-8"), tmp_path_factory.mktemp(name)
            end = TEMPLATES.get(name, ["</s>"])[0]
            special = sorted({end, *re.findall(r"<[|\uff5c][^<>\s'\"]+>|<\w+_of_turn>|\[/?[A-Z_]+\]", template)})
            made[name] = chat_tokenizer(folder, template, end, special)
        return made[name]

    return tokenizer


def run(tmp_path, oracle, records, *flags):
    """The exit status, and the prefix of the datasets."""
    source = write_jsonl(tmp_path / "a.jsonl", records)
    status = preprocess(source, tmp_path / "out", "--vocab-file", oracle.name_or_path, *flags)
    return status, tmp_path / ("out_messages" if "--messages-field" in flags else "out_text")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_real_templates_and_formats(template, form, real, tmp_path, capsys):
    record, flags, meant, counted = FORMATS[form]
    oracle, (end, closing) = real(template), TEMPLATES[template]
    status, prefix = run(tmp_path, oracle, [record], *flags)
    messages = capsys.readouterr().err
    if refusal := REFUSED.get((template, form.split("-")[-1])):
        assert status == 1 and not list(tmp_path.glob("out*"))
        assert "a.jsonl, line 1" in messages and refusal in messages and "--chat-template" in messages
        return
    assert (status, messages) == (0, "")
    if (template, form) == ("gemma", "alpaca-system"):  # it refuses the role, so the prompt goes where Gemma 3 puts it
        meant = [said("user", "Be brief.\n\na"), *TALK[1:]]
    ids = oracle.apply_chat_template(meant, tools=TOOLS if "tools" in record else None)["input_ids"]
    assert documents(f"{prefix}_document") == [ids + [oracle.eos_token_id] * (end != closing)]
    (runs,) = counted_runs(prefix, oracle.decode)
    assert len(runs) == len(counted)
    for text, parts in zip(runs, counted, strict=True):
        text = text.removeprefix("<think>\n\n</think>\n\n").removesuffix(f"\n{end}" if end != closing else "")
        if parts != CALL:
            assert text.lstrip(" ") == parts[0] + closing
            continue
        assert all(text.count(part) == 1 for part in parts) and text.endswith(closing) and "sunny" not in text
        assert text.startswith(("<tool_call>", '{"name"', "[TOOL_CALLS]"))


@pytest.mark.parametrize("template", ["llama3", "llama3_1", "qwen2_5", "mistral", "smollm2", "gemma", "deepseekv3_v4"])
def test_labels_equal_those_of_trls_marked_templates(template, real, shipped, tmp_path):
    oracle = real(template)
    # Long enough that late turns are found with only their neighbours.
    messages = (TOOL_USE if template in ("llama3_1", "qwen2_5") else TALK) * 6
    marked = (shipped / f"{template}_training.jinja").read_text("utf-8")
    expected = oracle.apply_chat_template(messages, chat_template=marked, return_assistant_tokens_mask=True)
    status, prefix = run(tmp_path, oracle, [{"messages": messages}], *CHATS)
    ids, line_break = expected["input_ids"], oracle.encode("\n", add_special_tokens=False)[0]
    assert status == 0 and documents(f"{prefix}_document")[0][: len(ids)] == ids
    labels = zip(ids, documents(f"{prefix}_label_document")[0], expected["assistant_masks"], strict=False)
    # TRL also counts the line break after a turn's closing token, which a model never gets to write.
    assert {token for token, label, mask in labels if (label != -100) != mask} <= {line_break}


def test_dropped_reasoning_is_refused_and_another_template_keeps_it(real, shipped, tmp_path, capsys):
    oracle = real("deepseek_r1_distill")
    reasoned = {"messages": [TALK[0], said("assistant", "<think>\nLet me see.\n</think>\n\nYes.")]}
    records = [{"messages": TALK}, reasoned, reasoned]
    assert run(tmp_path, oracle, records, *CHATS)[0] == 1 and not list(tmp_path.glob("out*"))
    assert re.search(r"line 2: the chat template drops reasoning.\n.*--chat-template", capsys.readouterr().err)
    assert run(tmp_path, oracle, records, *CHATS, "--allow-lossy")[0] == 0
    assert re.search(r"drops reasoning in 2 of 3 records, first in .*a.jsonl, line 2", capsys.readouterr().out)
    status, prefix = run(tmp_path, oracle, records, *CHATS, "--chat-template", shipped / "deepseekv3_v4.jinja")
    assert status == 0 and not capsys.readouterr().err
    assert counted_runs(prefix, oracle.decode)[1] == [reasoned["messages"][1]["content"] + oracle.eos_token]


@pytest.mark.parametrize(("template", "key"), [("qwen3", "reasoning_content"), ("gptoss", "thinking")])
def test_every_reasoning_is_learnt_where_a_template_keeps_only_the_last(template, key, real, tmp_path, capsys):
    oracle = real(template)

    def reasoned(name):
        return [{**message, name: f"thought {turn}"} if turn % 2 else message for turn, message in enumerate(TALK)]

    _, prefix = run(tmp_path, oracle, [{"messages": reasoned("reasoning")}], *CHATS)
    found = zip(documents(f"{prefix}_document"), counted_runs(prefix, oracle.decode), (1, 3), strict=True)
    for ids, (counted,), turn in found:
        expected = oracle.apply_chat_template(reasoned(key)[: turn + 1])["input_ids"]
        assert ids[: len(expected)] == expected and f"thought {turn}" in counted and TALK[turn]["content"] in counted
    assert not capsys.readouterr().err


def test_reasoning_goes_between_its_tags_where_a_template_has_no_field_for_it(real, tmp_path):
    oracle = real("olmo3_think")
    _, prefix = run(tmp_path, oracle, [{"messages": [TALK[0], said("assistant", "Yes.", thinking="Hm.")]}], *CHATS)
    inline = [TALK[0], said("assistant", "<think>\nHm.\n</think>\n\nYes.")]
    assert documents(f"{prefix}_document") == [oracle.apply_chat_template(inline)["input_ids"]]


def test_where_a_template_closes_no_turn_the_next_ones_first_token_counts(real, tmp_path):
    oracle = real("glm4moe")
    _, prefix = run(tmp_path, oracle, [{"messages": TOOL_USE, "tools": TOOLS}], *CHATS)
    ((call, middle, last),) = counted_runs(prefix, oracle.decode)
    assert call.endswith("</tool_call><|observation|>") and middle.endswith("Fine.<|user|>")
    assert last.endswith(f"Welcome.{oracle.eos_token}")


def test_a_template_that_takes_arguments_only_as_text(real, tmp_path):
    oracle = real("deepseekv3_v4")
    _, prefix = run(tmp_path, oracle, [{"messages": TOOL_USE}, {"messages": OPENAI_TOOL_USE}], *CHATS)
    assert [f"```json\n{CALL[1]}\n```" in runs[0] for runs in counted_runs(prefix, oracle.decode)] == [True, True]


def test_a_template_that_moves_the_tools_and_has_no_place_for_the_system_prompt(tmp_path, capsys):
    oracle = chat_tokenizer(tmp_path / "tokenizer", MOVES_THINGS, special=["[ASK]", "[/ASK]", "[/RESULT]"])
    twice = [TALK[0], TALK[1], TALK[0], TALK[3]]
    records = [{"messages": [SYSTEM, *TOOL_USE], "tools": TOOLS}, {"messages": twice, "tools": TOOLS}]
    status, prefix = run(tmp_path, oracle, records, *CHATS)
    call = f'[CALL]{{"name": "forecast", "arguments": {CALL[1]}}}<|end|>'
    expected = [[call, " Fine.<|end|>", " Welcome.<|end|>"], [" user<|end|>", " 是 😀<|end|>"]]
    assert status == 0 and counted_runs(prefix, oracle.decode) == expected
    assert oracle.decode(documents(f"{prefix}_document")[0]).startswith("[ASK]Be brief.\n\nWeather?[/ASK]")
    output = capsys.readouterr()
    assert "repeats the tools' definitions in 1 of 2" in output.out and not output.err


def altered(content):
    return CHATML.replace("{{ m.content }}", content)


@pytest.mark.parametrize(
    ("template", "record", "status", "message"),
    [
        (altered("{{ m.content * 2 }}"), {}, 1, "repeats the text of message 1"),
        (altered("{{ m.content if m.role != 'user' }}"), {}, 1, "drops the text of message 1"),
        (altered("{{ m.content | replace('it', '') }}"), {}, 1, "rewrites the text"),
        (
            altered("{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"),
            {"messages": TOOL_USE},
            1,
            "lack 'city' from the arguments of a tool call of message 2",
        ),
        (CHATML, {"tools": TOOLS}, 1, "drops the tools' definitions"),
        (CHATML, {"messages": [*TALK, said("function-call", "f()")]}, 1, "Rename 'function-call'"),
        (CHATML, {"tools": "a hammer"}, 1, "--ignore-fields tools"),
        (CHATML, {"images": ["a.png"]}, 1, "--ignore-fields images"),
        (CHATML, {"messages": [said("user", [{"type": "image_url", "image_url": {}}]), TALK[1]]}, 1, "is not text"),
        (CHATML, {"messages": [TALK[0], said("assistant", "a", train_detail="all")]}, 1, "train_detail must be"),
        (CHATML, {"messages": [said("user", "a", name="Emma"), TALK[1]]}, 0, "drops a speaker's name in 1 of 1"),
        (CHATML, {"messages": [TALK[0], said("assistant", "a", weight=0.5)]}, 1, "the weight 0.5"),
        (CHATML, {"messages": [TALK[0], calling('{"city": ')]}, 1, "arguments of forecast are not a JSON object"),
        (CHATML, {"messages": [TALK[0], {"from": "function_call", "value": "f()"}]}, 1, "must give each tool call as"),
        ("{% for m in messages %}", {}, 1, "not valid Jinja: line 1"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "{" not in value else "",
)
def test_lost_content_is_reported(template, record, status, message, tmp_path, capsys):
    oracle = chat_tokenizer(tmp_path / "tokenizer", template)
    assert run(tmp_path, oracle, [{"messages": TALK, **record}], *CHATS)[0] == status
    output = capsys.readouterr()
    assert message in (output.err if status else output.out)
    for advice in re.findall(r"add (--allow-lossy|--ignore-fields \w+)", output.err):
        assert run(tmp_path, oracle, [{"messages": TALK, **record}], *CHATS, *advice.split())[0] == 0


@pytest.mark.parametrize("layout", [[], ["--no-chat-template"]])
def test_a_tokenizer_that_loses_characters_is_reported(layout, tmp_path, capsys):
    oracle = chat_tokenizer(tmp_path / "tokenizer")
    file = tmp_path / "tokenizer/tokenizer.json"
    file.write_text(json.dumps({**json.loads(file.read_bytes()), "normalizer": {"type": "Lowercase"}}))
    records = [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "B"}]
    assert run(tmp_path, oracle, records, *PAIRS, *layout)[0] == 0
    assert "the tokenizer normalises some characters in 1 of 2 records" in capsys.readouterr().out
    narrow = llama_tokenizer(tmp_path / "narrow", CHATML)
    assert run(tmp_path, narrow, [{"prompt": "a", "completion": "是"}], *PAIRS, *layout)[0] == 1
    assert "line 1: the tokenizer has no token for some characters" in capsys.readouterr().err


def test_other_spellings_of_one_conversation(real, tmp_path, capsys):
    arrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    oracle = real("qwen2_5")
    older = said("assistant", None, function_call={"name": "forecast", "arguments": json.dumps(ARGUMENTS)})
    developer = said("developer", [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}])
    records = [
        {"messages": [SYSTEM, *TOOL_USE], "tools": TOOLS, "system": "Be brief."},
        {
            "messages": [developer, TOOL_USE[0], older, said("function", "sunny"), *TOOL_USE[3:]],
            "functions": [FUNCTION],
        },
        {"Messages": json.dumps([SYSTEM, *OPENAI_TOOL_USE]), "Tools": json.dumps(TOOLS)},
    ]
    _, prefix = run(tmp_path, oracle, records, *CHATS)
    ids = oracle.apply_chat_template([SYSTEM, *TOOL_USE], tools=TOOLS)["input_ids"]
    assert documents(f"{prefix}_document") == [ids] * 3
    # Parquet gives the first call the second one's argument, as a null.
    rows = [{"messages": [SYSTEM, *TOOL_USE], "tools": TOOLS}, {"messages": [TALK[0], calling({"hour": 1})]}]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert preprocess(tmp_path / "a.parquet", tmp_path / "out", "--vocab-file", oracle.name_or_path, *CHATS) == 0
    assert documents(f"{prefix}_document")[0] == ids and not capsys.readouterr().err


def test_trls_template_variables_and_a_response_that_repeats_its_prompt(tmp_path):
    oracle = chat_tokenizer(tmp_path / "tokenizer", "{{ date }}" + CHATML)
    record = {"prompt": "a", "completion": TALK[:2], "chat_template_kwargs": {"date": "Monday"}}
    _, prefix = run(tmp_path, oracle, [record], *PAIRS)
    assert documents(f"{prefix}_document") == [oracle.apply_chat_template(TALK[:2], date="Monday")["input_ids"]]


def test_the_plain_layout_holds_a_system_prompt_and_reports_the_rest(tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", [{**ALPACA, "history": [], "system": "Be brief."}])
    assert preprocess(source, tmp_path / "out", "--instructions") == 0
    assert texts(tmp_path / "out_text_document") == ["Be brief.\n\nSay it.\n\nin 中文\n是 😀\0"]
    assert preprocess(source, tmp_path / "out", "--prompt-field", "instruction", "--response-field", "output") == 0
    assert texts(tmp_path / "out_text_document") == ["Be brief.\n\nSay it.\n\nin 中文\n是 😀\0"]
    assert preprocess(write_jsonl(source, [ALPACA]), tmp_path / "out", "--instructions") == 1
    assert "several turns or a tool call needs a chat template" in capsys.readouterr().err
    assert preprocess(write_jsonl(source, [{"prompt": {"a": 1}, "completion": "b"}]), tmp_path / "out", *PAIRS) == 1
    assert "--prompt-field" not in capsys.readouterr().err


def test_the_ways_to_name_a_template(tmp_path, capsys):
    lender, base = chat_tokenizer(tmp_path / "instruct"), chat_tokenizer(tmp_path / "base", None)
    (tmp_path / "saved.txt").write_text(CHATML.replace("{{ '\n' }}", "{{ '\\n' }}"), "utf-8-sig", newline="\r\n")
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": CHATML}))
    for name in ("instruct", "saved.txt", "config.json"):
        status, prefix = run(tmp_path, base, [{"messages": TALK}], *CHATS, "--chat-template", tmp_path / name)
        assert status == 0 and documents(f"{prefix}_document") == [lender.apply_chat_template(TALK)["input_ids"]]
    for flags, status, message in (
        ([tmp_path / "base"], 1, "holds no chat template"),
        ([tmp_path / "absent.jinja"], 1, "absent.jinja cannot be read"),
        ([tmp_path / "instruct", "--tokenizer-type", "CharLevelTokenizer"], 0, "tokenizer: <|start|> <|end|>"),
        ([tmp_path / "config.json", "--vocab-file", SAMPLE_TOKENIZER], 0, "Added to the tokenizer: <|start|> <|end|>"),
    ):
        assert run(tmp_path, base, [{"messages": TALK}], *CHATS, "--chat-template", *flags)[0] == status
        assert message in "".join(capsys.readouterr())
