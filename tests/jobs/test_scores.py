"""`deepy score` against `transformers`, over batch sizes, ranks and a kill."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from megatron.data.indexed import IndexedDataset
from megatron.infer.likelihood import batches_by_length
from megatron.run.cli import main
from tests.support.jobs import ROOT, free_port, jobs  # noqa: F401
from tests.support.sample_data import write_dataset
from tests.support.scored import (
    CONTEXT,
    assert_matches,
    one_at_a_time,
    paragraphs,
    read_scores,
    save_model,
    score,
    score_arguments,
    write_records,
)

pytest.importorskip("pyarrow")

COUNT = 643  # a prime, and six files


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Paragraphs, among them empty, one-token and over-long ones."""
    folder = tmp_path_factory.mktemp("case")
    oracle = save_model(folder / "model")
    texts = [text[: 20 + number] for number, text in enumerate(paragraphs(COUNT))]
    texts[0] = texts[300] = texts[-1] = ""
    texts[1] = "a"
    tokenizer = Tokenizer.from_file(str(folder / "model" / "tokenizer.json"))
    end = [tokenizer.token_to_id("<|endoftext|>")]
    documents = [tokenizer.encode(text).ids + end if text else [] for text in texts]
    return SimpleNamespace(
        model=folder / "model",
        oracle=oracle,
        texts=texts,
        documents=documents,
        file=write_records(folder / "novel.jsonl", [{"text": text, "number": n} for n, text in enumerate(texts)]),
        expected=one_at_a_time(oracle, [tokens[:CONTEXT] for tokens in documents]),
    )


@pytest.mark.parametrize(("batch_size", "pooling"), [(None, "last"), (None, "mean"), (7, "last"), (500, "mean")])
def test_every_sample_matches_transformers(case, tmp_path, capsys, batch_size, pooling):
    flags = ["--batch-size", batch_size] if batch_size else []
    found = score(case.model, case.file, tmp_path, "--pooling", pooling, *flags)

    assert_matches(found, case.expected, pooling)
    sizes = np.array([len(tokens) for tokens in case.documents])
    cut = (sizes - CONTEXT).clip(0)
    assert 0 < np.count_nonzero(cut) < COUNT / 2
    assert found["cut_tokens"] == cut.tolist()
    assert found["token_count"] == (sizes - cut).tolist()
    assert found["counted_tokens"] == (sizes - cut - 1).clip(0).tolist()
    assert (found["text"], found["number"]) == (case.texts, list(range(COUNT)))
    assert (set(found["source"]), set(found["split"])) == ({"novel.jsonl"}, {"unknown", "unused"})
    said = capsys.readouterr()
    assert f"{np.count_nonzero(cut)} samples by {cut.sum():,} tokens" in said.out
    assert "no loss: 3 samples" in said.out
    assert "recorded as unknown" in said.err


def test_three_ranks(case, tmp_path, jobs):  # noqa: F811
    job = jobs.start(ROOT / "deepy.py", *score_arguments(case.model, case.file, tmp_path / "s", "--num-gpus", 3))
    assert jobs.finish(job) == [0], jobs.output()
    assert_matches(read_scores(tmp_path / "s"), case.expected)


def test_a_killed_job_resumes_on_two_ranks_under_torchrun(case, tmp_path, jobs):  # noqa: F811
    output = tmp_path / "s"
    arguments = [ROOT / "deepy.py", *score_arguments(case.model, case.file, output)]
    job = jobs.start(*arguments, "--batch-size", 1)
    jobs.wait_until(lambda: any(output.glob("part-*")))
    job.kill()
    job.wait()
    done = {path: path.stat().st_ino for path in output.glob("part-*")}
    assert len(done) < 6
    (output / ".part-000005.parquet.0.partial").write_bytes(b"PAR1")

    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    assert jobs.finish(jobs.start(*torchrun, "--master-port", free_port(), *arguments)) == [0], jobs.output()
    assert_matches(read_scores(output), case.expected)
    assert {path: path.stat().st_ino for path in done} == done
    assert not list(output.glob(".*"))


def test_a_folder_resumes_only_with_the_same_model_input_and_options(case, tmp_path, capsys):
    file = write_records(tmp_path / "few.jsonl", [{"text": text} for text in case.texts[:140]])
    output = tmp_path / "s"
    first = score(case.model, file, output)
    (output / "part-000001.parquet").write_bytes(b"cut short")
    assert score(case.model, file, output) == first
    assert "12 samples are left" in capsys.readouterr().err

    other = save_model(tmp_path / "other")
    other.model.norm.weight.data[0] += 1e-3
    other.save_pretrained(tmp_path / "other")
    edited = write_records(
        tmp_path / "edited.jsonl", [{"text": text.replace("the", "she")} for text in case.texts[:140]]
    )
    for arguments, reason in [
        ((tmp_path / "other", file, output), "another model"),
        ((case.model, edited, output), "another input"),
        ((case.model, file, output, "--no-append-eod"), "other tokens"),
        ((case.model, file, output, "--pooling", "mean"), "another pooling (last)"),
        ((case.model, file, output, "--split", "train"), "another split"),
        ((case.model, file, tmp_path), "something other than scores"),
    ]:
        assert main(score_arguments(*arguments)) == 1
        assert reason in capsys.readouterr().err
    assert read_scores(output) == first


def test_a_folder_of_format_1_is_finished_in_that_format(case, tmp_path):
    from pyarrow import parquet

    file = write_records(tmp_path / "few.jsonl", [{"text": text} for text in case.texts[:140]])
    whole = score(case.model, file, output := tmp_path / "s")
    manifest, first = output / "_scores.json", output / "part-000000.parquet"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 1}))
    parquet.write_table(parquet.read_table(first).drop_columns(["response_start", "record_json"]), first)
    (output / "part-000001.parquet").unlink()

    assert score(case.model, file, output)["loss"] == whole["loss"]
    assert parquet.read_schema(output / "part-000001.parquet").names == parquet.read_schema(first).names


def test_a_dataset_is_scored_as_it_is(tmp_path):
    oracle = save_model(tmp_path / "model", "gpt2")
    draw = np.random.default_rng(0)
    documents = [draw.integers(1, 200, size) for size in (5, 0, 1, 2, CONTEXT, CONTEXT + 1, 30)]
    prefix = write_dataset(tmp_path / "data_text_document", documents, np.uint16)

    found = score(tmp_path / "model", prefix, tmp_path / "s", "--split", "5,2")

    assert_matches(found, one_at_a_time(oracle, [tokens[:CONTEXT] for tokens in documents]))
    assert found["cut_tokens"] == [0, 0, 0, 0, 0, 1, 0]
    assert found["split"] == ["train"] * 5 + ["valid"] * 2
    assert found["text"][0] == Tokenizer.from_file(str(tmp_path / "model/tokenizer.json")).decode(documents[0])


def test_responses_count_as_in_the_dataset_that_training_reads(case, tmp_path):
    texts = paragraphs(60)
    pairs = [{"q": prompt, "a": response[:90]} for prompt, response in zip(texts[::2], texts[1::2], strict=True)]
    file = write_records(tmp_path / "pairs.jsonl", pairs)
    flags = ["--prompt-field", "q", "--response-field", "a"]
    preprocess = ["preprocess", "--input", file, "--output-prefix", tmp_path / "d", "--vocab-file", case.model]
    assert main(list(map(str, [*preprocess, *flags, "--max-length", CONTEXT, "--workers", 1]))) == 0
    tokens, labels = (IndexedDataset(tmp_path / f"d_text_{end}") for end in ("document", "label_document"))
    tokens, labels = ([dataset[number] for number in range(len(pairs))] for dataset in (tokens, labels))
    expected = one_at_a_time(case.oracle, tokens, labels)

    raw = score(case.model, file, tmp_path / "raw", *flags)

    assert_matches(raw, expected)
    assert any(raw["cut_tokens"])
    assert raw["counted_tokens"] == [np.count_nonzero(values != -100) for values in labels]
    labelled = score(case.model, tmp_path / "d_text_document", tmp_path / "labelled")
    assert_matches(labelled, expected)
    for found, end in ((raw, ""), (labelled, "<|endoftext|>")):
        responses = [text[start:] for text, start in zip(found["text"], found["response_start"], strict=True)]
        assert [response.removesuffix(end) for response in responses] == [pair["a"] for pair in pairs]
    unlabelled = score(case.model, tmp_path / "d_text_document", tmp_path / "all", "--labels", "none")
    assert_matches(unlabelled, one_at_a_time(case.oracle, tokens))


def test_a_chat_says_where_its_last_response_begins_and_who_speaks(case, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text(
        "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    turns = [
        ("system", "Be brief."),
        ("user", "Who?"),
        ("assistant", "Anne."),
        ("user", "Why?"),
        ("assistant", "Love."),
    ]
    chat = [{"role": role, "content": content} for role, content in turns]
    file = write_records(tmp_path / "chats.jsonl", [{"messages": chat}, {"messages": chat[1:]}])

    found = score(case.model, file, tmp_path / "s", "--messages-field", "messages", "--chat-template", template)

    assert [text[start:] for text, start in zip(found["text"], found["response_start"], strict=True)] == ["Love."] * 2
    assert found["text"][1] == "user: Who?\n\nassistant: Anne.\n\nuser: Why?\n\nLove."


def test_the_inputs_columns_come_along_whatever_they_hold(case, tmp_path, capsys):
    records = [{"text": "One.", "id": "x", "loss": 1, "tags": ["a"], "source": "web"}] * 130
    records.append({"text": "Two.", "id": 7, "loss": 0.5, "late": True})
    file = write_records(tmp_path / "odd.jsonl", records)
    file.write_text(file.read_text() + '{"text": broken\n{"text": "Three."}\n')

    assert main(score_arguments(case.model, file, tmp_path / "s")) == 1
    assert "odd.jsonl, line 132" in capsys.readouterr().err
    assert not (tmp_path / "s").exists()
    found = score(case.model, file, tmp_path / "s", "--skip-bad-records")

    assert "Left out: 1 bad records" in capsys.readouterr().out
    assert found["id"] == [*range(131), 132]
    assert {name: found[name][-3:] for name in ("input_id", "input_loss", "tags", "late", "source", "line")} == {
        "input_id": ['"x"', "7", None],
        "input_loss": [1.0, 0.5, None],
        "tags": ['["a"]', None, None],
        "late": [None, True, None],
        "source": ["web", "odd.jsonl", "odd.jsonl"],
        "line": [130, 131, 133],
    }


def test_errors_say_how_to_fix_them(case, tmp_path, capsys):
    beyond = write_dataset(tmp_path / "beyond", [[1, 2, 1 << 20]])
    shorter = write_dataset(tmp_path / "shorter", [[1, 2]])
    for inputs, flags, words in [
        (beyond, [], "token id 1048576"),
        (shorter, ["--labels", beyond], "one label for each token"),
        (shorter, ["--instructions"], "--instructions is for raw files"),
        (shorter, ["--split", "most"], "shares such as"),
        (shorter, ["--max-length", "1"], "at least 2"),
        ([shorter, case.file], [], "mixes raw files"),
        (case.file, ["--jsonl-keys", "body"], "no field 'body'"),
        (tmp_path / "absent.jsonl", [], "does not exist"),
        (tmp_path / "short", [], "Did you mean"),
        (write_records(tmp_path / "empty.jsonl", [{"text": ""}]), [], "nothing to score"),
        ("-", [], "cannot be a pipe"),
    ]:
        assert main(score_arguments(case.model, inputs, tmp_path / "s", *flags)) == 1
        assert words in capsys.readouterr().err


def test_a_gpu_that_is_full_from_the_start_is_explained(case, tmp_path, capsys, monkeypatch):
    def claim_device(rank):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr("megatron.launch.rendezvous.claim_device", claim_device)
    assert main(score_arguments(case.model, case.file, tmp_path / "s")) == 1
    assert "the GPU is out of memory. Lower --batch-size" in capsys.readouterr().err


@given(st.lists(st.integers(0, 300), max_size=40), st.integers(1, 600), st.none() | st.integers(1, 9))
def test_batches_hold_each_sample_with_tokens_once(lengths, batch_tokens, batch_size):
    batches = list(batches_by_length(np.array(lengths, np.int64), batch_tokens, batch_size))
    assert sorted(position for batch in batches for position in batch) == np.flatnonzero(lengths).tolist()
    for batch in batches:
        assert lengths[batch[0]] == max(lengths[position] for position in batch)
        assert len(batch) <= (batch_size or max(1, batch_tokens // lengths[batch[0]]))


@pytest.mark.extended
def test_a_real_model_matches_transformers(shared, hub_folder, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = hub_folder("HuggingFaceTB/SmolLM2-135M")
    records = list(map(json.loads, (shared / "corpora/gsm8k_test.jsonl").read_text().splitlines()[:7]))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = [(tokenizer.encode(r["question"] + "\n"), [*tokenizer.encode(r["answer"]), 0]) for r in records]
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    expected = one_at_a_time(oracle, [p + r for p, r in pairs], [[-100] * len(p) + r for p, r in pairs])
    file = write_records(tmp_path / "gsm8k.jsonl", records)

    for pooling in ("last", "mean"):
        flags = ["--prompt-field", "question", "--response-field", "answer", "--pooling", pooling]
        assert_matches(score(folder, file, tmp_path / pooling, *flags), expected, pooling)
