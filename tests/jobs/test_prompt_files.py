"""`deepy generate` on files of records, against `transformers`, and the files that it must leave alone."""

import csv
import gzip
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron import api
from megatron.infer.generation import generate_tokens
from megatron.run.cli import main
from tests.support.mapped import read_lines
from tests.support.runs import train
from tests.support.scored import score
from tests.support.text_tools import documents, preprocess, write_jsonl
from tests.support.tuning import FROM_THE_MODEL, save_chat_model

NEW_TOKENS = 5
ROWS = [
    {"id": 7, "question": "It is a truth", "answer": "SECRET"},
    {"id": 8, "question": 'Who,\n"she"?', "answer": "x"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer puts `<s>` before every text."""
    return save_chat_model(tmp_path_factory.mktemp("prompts") / "model", tie_word_embeddings=False)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def continuation(model):
    """What `transformers` writes after a text, or after messages."""
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)

    def run(prompt):
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt)
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        new = theirs.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(ids) :]
        return tokenizer.decode(new, skip_special_tokens=True)

    return run


def arguments(model, *flags):
    return ["generate", "--model", str(model), f"--set=maximum_tokens={NEW_TOKENS}", *map(str, flags)]


def write_table(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".parquet":
        pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    else:
        write_jsonl(path, rows)
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path


@pytest.mark.parametrize("name", ["p.jsonl", "p.json", "p.jsonl.gz", "p.csv", "p.parquet", "prompts"])
def test_only_the_prompt_of_a_record_reaches_the_model(model, continuation, tmp_path, name):
    rows = [row | {"id": str(row["id"])} for row in ROWS] if name == "p.csv" else ROWS
    file = write_table(tmp_path / name, rows)

    assert main(arguments(model, "--input", file, "--prompt-field", "question", "--output", "out.jsonl")) == 0
    assert main(arguments(model, f"--set=sample_input_file={file}")) == 0

    expected = [row | {"text": continuation(row["question"])} for row in rows]
    assert read_lines(tmp_path / "out.jsonl") == read_lines(tmp_path / "samples.txt") == expected


def test_a_chat_loses_its_last_answer_and_keeps_all_else(model, continuation, tmp_path):
    turns = [
        ("system", "Be brief."),
        ("user", "Who?"),
        ("assistant", "Anne."),
        ("user", "Why?"),
        ("assistant", "Love."),
    ]
    chat = [{"role": role, "content": content} for role, content in turns]
    sharegpt = [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Anne."}]
    rows = [{"messages": chat, "text": "mine"}, {"messages": chat[:2]}, {"messages": sharegpt, "system": "Be brief."}]

    assert main(arguments(model, "--input", write_jsonl(tmp_path / "c.jsonl", rows), "--output", "out.jsonl")) == 0

    found = read_lines(tmp_path / "out.jsonl")
    assert [line["text"] for line in found] == [continuation(chat[:4]), continuation(chat[:2]), continuation(chat[:2])]
    assert found[0]["input_text"] == "mine" and found[0]["messages"] == chat


def test_an_instruction_keeps_its_input(model, continuation, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Name her.", "input": "Miss Bennet", "output": "Jane"}])

    assert main(arguments(model, "--input", file, "--set=apply_chat_template=true")) == 0

    asked = [{"role": "user", "content": "Name her.\n\nMiss Bennet"}]
    assert read_lines(tmp_path / "samples.txt")[0]["text"] == continuation(asked)


def test_a_prompt_with_its_own_start_token_gets_no_second(model, continuation):
    assert api.generate(model, ["<s>Rain", "Rain"], maximum_tokens=NEW_TOKENS) == [continuation("Rain")] * 2
    assert continuation("<s>Rain") != continuation("Rain")


def test_a_scored_text_or_prompt_gets_no_second_start_token(model, tmp_path):
    pytest.importorskip("pyarrow")
    file = write_jsonl(tmp_path / "t.jsonl", [{"text": text, "answer": "No."} for text in ("<s>Rain", "Rain")])
    plain_pairs = ["--prompt-field", "text", "--response-field", "answer", "--no-chat-template"]

    for name, flags in {"documents": [], "examples": plain_pairs}.items():
        found = score(model, file, tmp_path / name, *flags)
        assert found["token_count"][0] == found["token_count"][1] and found["loss"][0] == pytest.approx(
            found["loss"][1]
        )


def test_the_advice_on_a_file_works(model, tmp_path, refused):
    for name, rows, advice in [
        ("odd.jsonl", [{"ask": "Who?", "gold": "Anne"}], ["--prompt-field", "ask"]),
        ("json.txt", ROWS, ["--format", "json"]),
        ("gap.jsonl", [{"prompt": None}, {"prompt": "Who?"}], ["--skip-bad-records"]),
    ]:
        flags = ["--input", write_jsonl(tmp_path / name, rows), "--output", f"{name}.out"]
        assert advice[0] in refused(*arguments(model, *flags))
        assert main(arguments(model, *flags, *advice)) == 0
        assert read_lines(tmp_path / f"{name}.out")[-1].items() > rows[-1].items()
    assert main(arguments(model, "--input", "odd.jsonl", "--format", "text")) == 0
    assert read_lines(tmp_path / "samples.txt")[0]["context"] == '{"ask": "Who?", "gold": "Anne"}'


def test_no_file_is_lost_to_the_samples(model, tmp_path, refused):
    mine, samples = tmp_path / "samples.txt", ["--set=temperature=1"]
    mine.write_text("my notes\n")

    assert main(arguments(model, *samples)) == 0
    assert len(read_lines(tmp_path / "samples-1.txt")) == 1
    for flags in (["--set=sample_output_file=samples.txt"], ["--output", mine]):
        assert "--overwrite" in refused(*arguments(model, *flags))
    assert "also the file of prompts" in refused(*arguments(model, "--input", mine, "--output", mine, "--overwrite"))
    assert main(arguments(model, "--input", mine)) == 0
    assert mine.read_text() == "my notes\n"

    assert main(arguments(model, *samples, "--output", mine, "--overwrite")) == 0
    first = read_lines(mine)
    assert main(arguments(model, *samples, "--set=seed=5")) == 0
    assert read_lines(tmp_path / "samples-3.txt") == first and read_lines(mine)[0]["text"] != first[0]["text"]


@pytest.fixture
def prompted(monkeypatch):
    """The tokens of each prompt that a model has been given."""
    found = []

    def recording(model, prompts, **options):
        found.extend(prompts)
        return generate_tokens(model, prompts, **options)

    for module in ("infer.generation", "jobs.generate"):
        monkeypatch.setattr(f"megatron.{module}.generate_tokens", recording)
    return found


def tune(model, folder, answer, *flags, **keys):
    """Returns the run, and the tokens before the response of its first example."""
    source = write_jsonl(folder / "tuning.jsonl", [{"question": "It is a truth", "answer": answer}] * 6)
    fields = ["--prompt-field", "question", "--response-field", "answer"]
    assert preprocess(source, folder / "data", "--vocab-file", model, *fields, *flags) == 0
    keys |= {"load": model, "data_path": folder / "data_text_document", "train_iters": 1, "extra_save_iters": None}
    run = train(folder / "run", **FROM_THE_MODEL | keys)
    prompt_length = documents(folder / "data_text_label_document")[0].count(-100)
    return run, documents(folder / "data_text_document")[0][:prompt_length]


def test_a_model_tuned_without_a_template_is_prompted_as_it_was_trained(model, tmp_path, prompted):
    logged = {"log_sample_prompts": ["It is a truth", "<s>It is a truth"], "eval_interval": 1, "split": "5,1"}
    run, trained = tune(model, tmp_path, "universally", "--no-chat-template", **logged)
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert trained == tokenizer.encode("It is a truth\n")
    assert prompted[:2] == [trained, trained]
    prompted.clear()

    api.generate(run, ["It is a truth", "It is a truth\n"], maximum_tokens=1)
    assert (
        main(arguments(api.export(run, tmp_path / "export"), "--input", write_table(tmp_path / "q.csv", ROWS[:1]))) == 0
    )
    assert main(arguments(run, "--prompt", "It is a truth", "--set", "prompt_line_break=false")) == 0

    assert prompted == [trained, trained, trained, tokenizer.encode("It is a truth")]
    AutoModelForCausalLM.from_pretrained(tmp_path / "export").generate(torch.tensor([trained]), max_new_tokens=1)


@pytest.mark.parametrize(("answer", "flags"), [(" universally", ["--no-chat-template"]), ("universally", [])])
def test_a_model_that_was_tuned_without_that_line_break_gets_none(model, tmp_path, prompted, answer, flags):
    run, _ = tune(model, tmp_path, answer, *flags)

    api.generate(run, "It is a truth", maximum_tokens=1)

    assert prompted == [AutoTokenizer.from_pretrained(model).encode("It is a truth")]


def test_each_instance_of_an_instruction_is_a_prompt(model, continuation, tmp_path):
    instances = [{"input": "It is", "output": "SECRET"}, {"input": "", "output": "SECRET"}]
    file = write_jsonl(tmp_path / "tasks.jsonl", [{"instruction": "Go on.", "instances": instances}])

    assert main(arguments(model, "--input", file, "--output", "out.jsonl")) == 0

    found = [(line["input"], line["text"]) for line in read_lines(tmp_path / "out.jsonl")]
    assert found == [("It is", continuation("Go on.\n\nIt is")), ("", continuation("Go on."))]


def test_the_first_line_of_a_csv_without_a_header_is_not_lost(model, tmp_path, refused):
    (tmp_path / "prompts.csv").write_text("It is a truth\nWho is she\n")
    command = arguments(model, "--input", "prompts.csv", "--output", "out.jsonl")

    assert "--format text" in refused(*command)
    assert main([*command, "--format", "text"]) == 0
    assert [line["context"] for line in read_lines(tmp_path / "out.jsonl")] == ["It is a truth", "Who is she"]
