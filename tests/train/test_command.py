"""What `deepy train` says and records."""

import json
import re
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.data.indexed import IndexedWriter
from megatron.engine.engine import Engine
from tests.support.runs import AUSTEN, deepy, metric, tensors, train, train_status, write_config

SMALL = {"train_batch_size": 2, "train_iters": 3}
MASKED = {"seq_length": 16, "document_masking": True}


def dataset(prefix, highest=200):
    with IndexedWriter(prefix, np.uint16) as writer:
        for _ in range(40):
            writer.add([*range(2, 60), highest, 0])
    return {"data_path": prefix, "text_split": None}


def test_a_bad_key_ends_the_launch_before_any_rank_starts(tmp_path):
    config = write_config(tmp_path / "run", num_gpus=2, gradient_cliping=1.0, return_logits=True)
    (tmp_path / "more.yml").write_text("# comment\nhidden-size: 64\n")
    misspelt, twice = deepy("train.py", config), deepy("train.py", config, tmp_path / "more.yml")
    for result, words in [
        (misspelt, ["gradient_cliping", "gradient_clipping", "return_logits"]),
        (twice, ["more.yml:2"]),
    ]:
        assert result.returncode == 1
        assert all(word in result.stderr for word in words)
        assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


def test_bad_data_gets_a_clear_error_before_training(tmp_path, capsys):
    truncated = dataset(tmp_path / "cut")
    (tmp_path / "cut.bin").write_bytes((tmp_path / "cut.bin").read_bytes()[:-100])
    for keys, words in [
        ({"data_path": tmp_path / "absent"}, "absent"),
        (truncated, "cut.bin"),
        (dataset(tmp_path / "wide", highest=777), "777"),
        ({"load": tmp_path / "nowhere"}, "nowhere"),
        ({"fp8": True, "precision": "bfloat16"}, "multiples of 16, but `head_dim` is 8"),
        ({"fp8": True, "precision": "bfloat16", "head_dim": 16}, "compute capability 8.9"),
    ]:
        assert train_status(tmp_path / "run", **SMALL, **keys) == 1
        output = capsys.readouterr()
        assert words in output.err.partition("error:")[2]
        assert "step" not in output.out


def test_a_gpu_config_runs_on_the_cpu_and_says_what_changed(tmp_path, capsys):
    keys = {"distributed_backend": "nccl", "fp16": {"enabled": True}, "scaled_upper_triang_masked_softmax_fusion": True}
    train(tmp_path / "run", **SMALL, **keys)
    output = capsys.readouterr()
    assert "gloo in place of nccl and fp32 in place of fp16" in output.err
    assert "scaled_upper_triang_masked_softmax_fusion" in output.err
    path = "path: fp32, eager blocks, flash attention, fused head and loss, torch's fused AdamW"
    assert path in re.sub("oneDNN matmuls, ", "", output.out)


def test_the_bf16_block_alone_trains_in_bfloat16(tmp_path, capsys):
    run = train(tmp_path / "run", **SMALL, bf16={"enabled": True})
    assert "path: bfloat16" in capsys.readouterr().out
    assert metric(run, "train/loss")[3] < metric(run, "train/loss")[1]


def test_running_out_of_memory_names_what_would_help(tmp_path, capsys):
    keys = {**SMALL, "checkpoint_activations": True, "document_masking": True}
    with mock.patch.object(Engine, "dry_run_step", side_effect=torch.OutOfMemoryError("CUDA out of memory")):
        assert train_status(tmp_path / "run", **keys) == 1
    output = capsys.readouterr()
    assert "out of GPU memory" in output.err and "--set train_micro_batch_size_per_gpu=1 " in output.err
    assert "mlp_tile_tokens" not in output.err  # one tile would hold the whole micro-batch
    assert "checkpoint_activations" not in output.err
    assert "step 1" not in output.out


def test_everything_that_can_be_recorded_is(tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes(AUSTEN.read_bytes()[:9000])
    (tmp_path / "b.txt").write_text("0123456789\n\n" * 300)
    paths = [str(tmp_path / "a.txt"), str(tmp_path / "b.txt")]
    keys = {"data_path": None, "split": None, "train_data_paths": paths, "valid_data_paths": paths, "eval_iters": 2}
    keys |= {"log_histograms_interval": 3, "log_sample_prompts": ["It is"], "log_model_graph": True}
    keys |= {"log_embeddings": True, "log_param_norm": True, "eval_position_buckets": 4}
    keys |= {"profile": True, "profile_step_start": 2, "profile_step_stop": 2}
    keys |= {"allow_data_overlap": True}
    run = train(tmp_path / "run", **SMALL, **keys)
    output = capsys.readouterr()
    assert "failed" not in output.err
    assert "Self CPU" in output.out
    assert json.loads((run / "profile-from-step-2.json").read_text())["traceEvents"]

    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    sources = [value for name, value in last.items() if name.startswith("valid/loss/")]
    positions = [value for name, value in last.items() if name.startswith("valid/loss_by_position/")]
    assert (len(set(sources)), len(set(positions))) == (2, 4)
    assert [np.mean(sources), np.mean(positions)] == pytest.approx([last["valid/loss"]] * 2)
    weights = tensors(run)
    norm = torch.cat([value.flatten() for value in weights.values()]).norm().item()
    assert metric(run, "train/param_norm")[3] == pytest.approx(norm, rel=1e-5)
    assert metric(run, "train/tokens")[3] == 3 * 2 * 32

    (folder,) = (run / "tensorboard").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    tags = events.Tags()
    assert {"train/loss", "train/mfu", "train/peak_memory_gib", "data/padded_share"} <= set(tags["scalars"])
    assert tags["graph"]
    assert any("samples/0" in tag for tag in tags["tensors"])
    assert (folder / "projector_config.pbtxt").exists()
    embedding = events.Histograms("weights/embed.weight")[0].histogram_value
    assert (embedding.num, embedding.max) == (512 * 32, pytest.approx(weights["embed.weight"].max().item()))
    squares = [events.Histograms(f"gradients/{name}")[0].histogram_value.sum_squares for name in weights]
    assert sum(squares) ** 0.5 == pytest.approx(min(metric(run, "train/grad_norm")[3], 0.5), rel=1e-4)


def test_a_long_run_first_tries_a_step_of_full_length_documents(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.train.startup.DRY_RUN_LENGTH", 32)
    for name, keys, rehearsals in [("short", {"seq_length": 16}, 0), ("long", {}, 1), ("packed", MASKED, 1)]:
        with mock.patch.object(Engine, "dry_run_step", autospec=True, side_effect=Engine.dry_run_step) as rehearse:
            train(tmp_path / name, **SMALL, **keys)
        assert rehearse.call_count == rehearsals
    (batch,) = rehearse.call_args.args[1]
    assert batch.positions.tolist() == [list(range(16))] * 2
    assert batch.segment_ids.unique().numel() == 1
    assert batch.loss_weights.all()


def test_the_data_figures_and_the_loss_by_position_have_the_right_values(tmp_path):
    document = torch.arange(1, 26)
    with IndexedWriter(tmp_path / "ids", np.int32) as ids, IndexedWriter(tmp_path / "labels", np.int32) as labels:
        for _ in range(60):
            ids.add(document.tolist())
            labels.add([-100] * 5 + document[5:].tolist())
    keys = {"data_path": tmp_path / "ids", "label_data_path": tmp_path / "labels", "text_split": None}
    run = train(tmp_path / "run", **SMALL, **keys, pack_impl="unpacked", eval_position_buckets=2)
    # Of 32 positions, 25 hold a token. The first 4 of those predict a masked token, and the last nothing.
    expected = {"padded_share": 7 / 32, "masked_share": 5 / 32, "cut_share": 0, "mean_document_length": 25}
    assert {name: metric(run, f"data/{name}")[3] for name in expected} == expected
    flops = 6 * (2 * 12 * 32 * 32 + 32 * 512) + 6 * 2 * 32 * 32
    assert metric(run, "train/mfu")[3] == pytest.approx(metric(run, "train/tokens_per_second")[3] * flops / 0.1e12)
    losses = F.cross_entropy(load_model(open_model(run))(document[None, :-1])[0], document[1:], reduction="none")
    for name, positions in [("0-15", slice(4, 16)), ("16-31", slice(16, 24))]:
        assert metric(run, f"valid/loss_by_position/{name}")[3] == pytest.approx(losses[positions].mean().item())
