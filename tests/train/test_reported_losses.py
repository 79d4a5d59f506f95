"""Reported losses are those of the weights and the data, as `transformers` computes them."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from megatron.run.cli import main
from tests.support.runs import AUSTEN, metric, train
from tests.support.sample_data import write_dataset

FROZEN = {"optimizer": {"type": "Adam", "params": {"lr": 0}}, "finetune": True, "data_path": None, "split": None}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model that has learned enough for its losses to differ from sample to sample, and its export."""
    folder = tmp_path_factory.mktemp("base")
    run = train(folder / "run", train_iters=30, train_batch_size=2, eval_iters=0)
    assert main(["export", "--input_dir", str(run), "--output_dir", str(folder / "hf")]) == 0
    return run, AutoModelForCausalLM.from_pretrained(folder / "hf", dtype=torch.float32)


def documents(count, seed):
    generator, text = np.random.default_rng(seed), np.frombuffer(AUSTEN.read_bytes()[:50_000], np.uint8)
    starts = generator.integers(0, len(text) - 40, count)
    return [np.append(text[start : start + generator.integers(3, 30)], 0).astype(np.int32) for start in starts]


def totals(model, rows, labels=None):
    """The summed loss and the number of counted tokens."""
    loss = counted = 0
    for row, targets in zip(rows, labels or rows, strict=True):
        ids, targets = torch.tensor(row).long(), torch.tensor(targets[1:]).long()
        with torch.no_grad():
            loss += F.cross_entropy(model(ids[None, :-1]).logits[0], targets, reduction="sum").item()
        counted += int((targets != -100).sum())
    return np.array([loss, counted])


def held_out_records(run):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [
        (record["step"], record[name]) for record in records for name in ("valid/loss", "test/loss") if name in record
    ]


@pytest.mark.parametrize("pack_impl", ["packed", "pack_until_overflow", "unpacked"])
def test_a_small_set_is_read_once_at_every_validation(base, tmp_path, pack_impl):
    rows = documents(61, seed=0)
    paths = [write_dataset(tmp_path / "data", rows)]
    keys = {f"{split}_data_paths": paths for split in ("train", "valid", "test")} | {"pack_impl": pack_impl}
    keys |= {"document_masking": pack_impl == "pack_until_overflow", "eval_iters": 50, "eval_interval": 2}
    run = train(tmp_path / "run", **FROZEN, **keys, load=base[0], train_iters=4, eval_at_start=True)
    if pack_impl == "packed":
        stream = np.concatenate(rows)
        rows = [stream[start : start + 33] for start in range(0, len(stream) - 1, 32)]
    loss, counted = totals(base[1], rows)
    assert held_out_records(run) == [(step, pytest.approx(loss / counted, abs=1e-5)) for step in (0, 2, 4, 4)]


def test_a_part_of_a_large_set_is_the_same_part_in_every_run(base, tmp_path):
    keys = {**FROZEN, "load": base[0], "data_path": AUSTEN, "split": "90,10", "eval_interval": 1}
    first = metric(train(tmp_path / "first", **keys, train_iters=2), "valid/loss")
    other = {"seed": 5, "train_iters": 3, "train_micro_batch_size_per_gpu": 3}
    second = metric(train(tmp_path / "second", **keys, **other), "valid/loss")
    assert [*first.values(), *second.values()] == pytest.approx([first[1]] * 5, abs=1e-6)
    moving = metric(train(tmp_path / "moving", **keys, train_iters=2, eval_moving_window=True), "valid/loss")
    assert moving[1] != pytest.approx(moving[2], abs=1e-3)


def test_a_resumed_run_says_when_it_validates_on_other_samples(tmp_path, capsys):
    for step, (keys, changed) in enumerate([({}, False), ({"train_iters": 9}, False), ({"eval_iters": 2}, True)], 1):
        train(tmp_path / "run", **keys, train_batch_size=2, exit_interval=step)
        assert ("validation reads other samples" in capsys.readouterr().err) == changed


def test_a_source_that_runs_out_keeps_its_weight(base, tmp_path):
    small, large = documents(3, seed=1), documents(20, seed=2)
    paths = [write_dataset(tmp_path / "small", small), write_dataset(tmp_path / "large", large)]
    keys = {"train_data_paths": paths, "valid_data_paths": paths, "valid_data_weights": [3, 1], "eval_iters": 9}
    run = train(tmp_path / "run", **FROZEN, **keys, load=base[0], train_iters=1, pack_impl="unpacked")
    sums = [totals(base[1], rows) for rows in (small, large)]
    for path, (loss, counted) in zip(paths, sums, strict=True):
        assert metric(run, f"valid/loss/{path}")[1] == pytest.approx(loss / counted, abs=1e-5)
    loss, counted = 3 * sums[0] / len(small) + sums[1] / len(large)
    assert metric(run, "valid/loss")[1] == pytest.approx(loss / counted, abs=1e-5)


def test_a_step_with_no_counted_token_is_left_out_of_the_training_loss(base, tmp_path):
    row = np.frombuffer(AUSTEN.read_bytes()[:128], np.uint8).astype(np.int32)
    labels = np.where(np.arange(128) < 100, -100, row)
    keys = {"data_path": write_dataset(tmp_path / "ids", [row] * 9), "split": "1", "load": base[0]}
    keys |= {"label_data_path": write_dataset(tmp_path / "labels", [labels] * 9), "train_iters": 12}
    keys = {**FROZEN, **keys, "train_batch_size": 1, "train_micro_batch_size_per_gpu": 1}
    loss, counted = totals(base[1], [row[96:]], [labels[96:]])
    each = metric(train(tmp_path / "each", **keys), "train/loss")
    assert 0 < len(each) < 6
    assert list(each.values()) == pytest.approx([loss / counted] * len(each), abs=1e-5)
    together = metric(train(tmp_path / "together", **keys, log_interval=12), "train/loss")
    assert together == {12: pytest.approx(loss / counted, abs=1e-5)}
