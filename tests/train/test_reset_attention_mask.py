"""GPT-NeoX's `reset_attention_mask` masks at end-of-document tokens, and keeps every token in the loss."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import GPT2LMHeadModel

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.writer import RunDescription
from megatron.run.cli import main
from tests.support.runs import assert_same_run, metric, train
from tests.support.sample_data import write_dataset

EOD = 0
LENGTH = 16
RESET = {"reset_attention_mask": True, "reset_position_ids": True}


@pytest.fixture
def keys(tmp_path):
    # Each document has one end token, and not at its end, so the index and the tokens disagree.
    data = write_dataset(tmp_path / "data", [[5, 9, EOD, 7, 3]] * 40)
    shape = {"seq_length": LENGTH, "max_position_embeddings": LENGTH, "num_layers": 1, "pos_emb": "learned"}
    return {**shape, "data_path": data, "split": "1", "train_batch_size": 2, "train_iters": 2, "init_method_std": 0.3}


def test_the_loss_is_that_of_gpt_neoxs_masks(tmp_path, keys, capsys):
    run = train(tmp_path / "run", **keys, **RESET, extra_save_iters=[0])
    assert main(["export", "--model", str(run / "global_step0"), "--output_dir", str(tmp_path / "hf")]) == 0
    model = GPT2LMHeadModel.from_pretrained(tmp_path / "hf").eval()
    capsys.readouterr()
    assert main(["inspect", str(run), "--step", "1", "--json"]) == 0
    losses = []
    for sample in json.loads(capsys.readouterr().out)["samples"]:
        tokens = torch.tensor(sample["tokens"])
        ends = np.flatnonzero(tokens == EOD) + 1
        pieces = [piece for piece in tokens.tensor_split(ends.tolist()) if len(piece)]
        logits = torch.cat([model(piece[None]).logits[0] for piece in pieces])
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(sample["labels"])).item())
    assert metric(run, "train/loss")[1] == pytest.approx(np.mean(losses), abs=1e-4)


def test_a_run_that_began_without_document_boundaries_goes_on_as_it_began(tmp_path, keys):
    unbroken = train(tmp_path / "unbroken", **keys, document_masking=True)

    def without_the_key(settings, *rest):
        return RunDescription({key: value for key, value in settings.items() if key != "document_boundaries"}, *rest)

    with mock.patch("megatron.train.worker.RunDescription", without_the_key):
        run = train(tmp_path / "run", **keys, document_masking=True, exit_interval=1)
    assert "document_boundaries" not in open_model(run).settings
    assert_same_run(train(run, **keys, **RESET), unbroken)
