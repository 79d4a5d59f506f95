"""A blend's own held-out data, its sources' names, and bits per byte."""

import json
import math

import pyarrow.parquet as pq
import pytest
import torch.nn.functional as F

from megatron import api
from megatron.run.cli import main
from tests.support.runs import AUSTEN, metric, train, train_status
from tests.support.text_tools import SAMPLE_TOKENIZER

LISTS = {"data_path": None, "split": None, "text_split": None, "train_iters": 2, "eval_iters": 50}
BOOK = [text[:60] for text in AUSTEN.read_text().split("\n\n") if len(text) > 60][:20]
GREEK = [f"Καλημέρα {number} €" for number in range(10)]


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_each_source_holds_out_its_own_end(tmp_path):
    paths = [write(tmp_path / "book.jsonl", BOOK), write(tmp_path / "greek.jsonl", GREEK)]
    keys = LISTS | {"tokenizer_type": "HFTokenizer", "vocab_file": SAMPLE_TOKENIZER, "pack_impl": "unpacked"}
    keys |= {"train_data_paths": paths, "train_data_names": ["book", "greek"], "train_data_weights": [3, 1]}
    run = train(tmp_path / "run", **keys, blend_split="8,2", seq_length=64, max_position_embeddings=64, eval_interval=1)
    model, tokenizer = api.load(run)
    losses = {}
    for name, texts in {"book": BOOK[16:], "greek": GREEK[8:]}.items():
        nats = tokens = size = 0
        for text in texts:
            ids = [*tokenizer.encode(text), tokenizer.eod_id]
            nats -= F.log_softmax(model(ids[:-1]), -1)[range(len(ids) - 1), ids[1:]].sum().item()
            # The first token is given, and not predicted.
            first = len(tokenizer.backend.id_to_token(ids[0]))
            tokens, size = tokens + len(ids) - 1, size + len(text.encode()) - first
        losses[name] = nats / len(texts), size / len(texts)
        assert metric(run, f"valid/loss/{name}")[2] == pytest.approx(nats / tokens)
        assert metric(run, f"valid/bits_per_byte/{name}")[2] == pytest.approx(nats / size / math.log(2))
    nats, size = (3 * book + greek for book, greek in zip(*losses.values(), strict=True))
    assert metric(run, "valid/bits_per_byte")[2] == pytest.approx(nats / size / math.log(2))
    assert not metric(run, "test/loss")

    assert main(["score", "--model", str(run), "--input", str(paths[1]), "--output", str(tmp_path / "scores")]) == 0
    assert pq.read_table(tmp_path / "scores")["split"].to_pylist() == ["train"] * 8 + ["valid"] * 2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"blend_split": "999,1"}, "gives valid none of the 10 documents"),
        ({"blend_split": "9,1", "valid_data_paths": ["other"]}, "both give valid data"),
        ({"blend_split": "9,1", "train_data_names": ["a", "b"]}, "2 entries for 1"),
    ],
)
def test_mistakes_are_named(tmp_path, capsys, keys, words):
    assert train_status(tmp_path / "run", **LISTS, train_data_paths=[write(tmp_path / "a.jsonl", GREEK)], **keys) == 1
    assert words in capsys.readouterr().err
