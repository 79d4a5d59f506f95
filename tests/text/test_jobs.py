"""Preprocessing and tokenizer training run from Python, without the commands."""

import pytest

from megatron.config.schema.data import TokenizerConfig
from megatron.data.description import read_description
from megatron.text.examples import ExampleFormat
from megatron.text.preprocess import RunOptions, build_document_job, build_example_job, build_pair_job
from megatron.text.readers import ReadOptions
from megatron.text.tokenizer_training import train_tokenizer
from megatron.tokenizer.pretrained import from_pretrained
from tests.support.text_tools import texts, write_jsonl

BYTES = TokenizerConfig(tokenizer_type="CharLevelTokenizer")


@pytest.fixture
def inputs(tmp_path):
    rows = [{"q": "Hi", "good": "Hello", "bad": "Go", "score": 1}, {"q": "No good field"}]
    return [str(write_jsonl(tmp_path / "a.jsonl", rows))]


def run(job, tmp_path):
    """Return the result, and the names of the datasets of each key."""
    result = job.run(str(tmp_path / "out"), RunOptions(skip_bad_records=True))
    groups = job.datasets_by_key(result)
    assert all(read_description(group[0].prefix) for group in groups)
    return result, [[dataset.prefix.removeprefix(f"{tmp_path}/out_") for dataset in group] for group in groups]


def test_documents(inputs, tmp_path):
    result, names = run(build_document_job(inputs, ReadOptions(fields=("q", "good")), BYTES), tmp_path)
    assert names == [["q_document"], ["good_document"]]
    assert texts(tmp_path / "out_good_document") == ["Hello\0"]
    assert result.counts["bad"] == 1


def test_examples_with_rewards(inputs, tmp_path):
    form = ExampleFormat(prompt_field="q", response_field="good", reward_field="score")
    _, names = run(build_example_job(inputs, ReadOptions(), BYTES, {"text": form}), tmp_path)
    assert names == [["text_document", "text_label_document", "text_reward_document"]]
    assert texts(tmp_path / "out_text_document") == ["Hi\nHello\0"]


def test_pairs(inputs, tmp_path):
    form = ExampleFormat(prompt_field="q", chosen_field="good", rejected_field="bad")
    _, names = run(build_pair_job(inputs, ReadOptions(), BYTES, form), tmp_path)
    assert names == [["chosen_document", "chosen_label_document"], ["rejected_document", "rejected_label_document"]]
    assert texts(tmp_path / "out_rejected_document") == ["Hi\nGo\0"]


def test_training_a_tokenizer(inputs, tmp_path):
    trained = train_tokenizer(inputs, ReadOptions(fields=("q",)), tmp_path / "new", 260, special_tokens=["<|sep|>"])
    assert trained.path == tmp_path / "new" / "tokenizer.json"
    assert (trained.vocab_size, trained.num_characters, trained.num_bad_records) == (260, 15, 0)
    assert from_pretrained(str(trained.path)).encode("<|sep|>") == [259]
