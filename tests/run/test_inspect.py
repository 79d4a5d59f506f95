"""`deepy inspect`, through its command line."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from megatron.checkpoint.format import Progress
from megatron.checkpoint.writer import Fragment, RunDescription, save_checkpoint
from megatron.config.build import build_config
from megatron.config.layout import plan_batch
from megatron.data.loader import StepLoader
from megatron.data.splits import build_splits
from megatron.model import LanguageModel
from megatron.parallel.mesh import HostGroup
from megatron.run.cli import main
from megatron.tokenizer.backends import ByteTokenizer
from tests.support.sample_data import write_dataset

BYTES = ["--tokenizer-type", "CharLevelTokenizer"]
CONFIG = {
    "num_layers": 1,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "max_position_embeddings": 24,
    "seq_length": 24,
    "tokenizer_type": "CharLevelTokenizer",
    "train_data_paths": ["a", "b"],
    "train_micro_batch_size_per_gpu": 2,
    "train_batch_size": 4,
    "train_iters": 4,
    "eval_iters": 0,
    "save": "run",
    "checkpoint_factor": 2,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        write_dataset(name, [[*f"{name}{number}? {'yes ' * (number % 4)}".encode(), 0] for number in range(30)])
    write_dataset("a_labels", [[-100] * len(f"a{n}? ") + [*b"yes " * (n % 4), 0] for n in range(30)])
    Path("config.yml").write_text(yaml.safe_dump(CONFIG))


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["inspect", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


def train(changes, steps, position=None, done=0, poison=False):
    """Read batches and save as a run does. Returns each step's tokens, and the position."""
    config, _ = build_config(CONFIG | {"padded_vocab_size": 512} | changes)
    plan, tokenizer = plan_batch(config.training, config.parallel, 1), ByteTokenizer()
    resume = {"position": position, "start_step": done}
    split = build_splits(config.data, config.training, plan.global_batch, tokenizer, 512, **resume).train
    start = position.samples_consumed if position else 0
    loader = StepLoader(split, start, plan, 0, num_workers=0, pin_memory=False)
    read = [torch.cat([batch.tokens for batch in next(loader).batches]).tolist() for _ in range(steps)]
    position = split.position_after(start + steps * plan.global_batch)
    specs = LanguageModel(config.model).shard_specs()
    value = float("nan") if poison else 0.5
    fragments = [Fragment(n, spec, 0, {"weights": torch.full((spec.local_size,), value)}) for n, spec in specs.items()]
    progress = Progress(done + steps, position.samples_consumed, plan.global_batch, 0, data_position=position.to_json())
    save_checkpoint(Path("run"), fragments, progress, RunDescription(config.to_flat(), tokenizer), HostGroup())
    return read, position


def tokens_of(report):
    return [sample["tokens"] for sample in report["samples"]]


def test_a_dataset(inspect):
    sizes = [len(f"a{number}? ") + 4 * (number % 4) + 1 for number in range(30)]
    report = inspect("a.idx", "--json", *BYTES)
    assert (report["documents"], report["tokens"], report["problems"], report["notes"]) == (30, sum(sizes), [], [])
    assert (report["lengths"]["min"], report["lengths"]["max"], report["values"]["largest"]) == (5, 18, ord("y"))
    bins = [(5, 8), (9, 16), (17, 32)]
    assert [list(row.values()) for row in report["histogram"]] == [
        [low, high, sum(low <= size <= high for size in sizes)] for low, high in bins
    ]
    assert [sample["runs"][0]["text"] for sample in report["samples"]] == ["a0? \0", "a14? yes yes \0", "a29? yes \0"]
    shown = inspect("a", "--labels", "a_labels", "--document", 1, *BYTES)
    assert 'no loss     4  "a1? "\n  loss        5  "yes \\u0000"' in shown
    assert "97 48 63 32 0" in inspect("a") and "label dataset" in inspect("a_labels")


def test_a_dataset_with_faults(inspect):
    write_dataset("odd", [[*b"\x1b[2J\xc2\x9b", 65], np.array([], int), [700, 66]])
    shown = inspect("odd", *BYTES, status=1)
    assert "holds id 700" in shown and "--append-eod" in shown and "(1 empty)" in shown
    assert "\x1b" not in shown and "\x9b" not in shown
    Path("a.bin").write_bytes(b"")
    assert "a.bin is truncated" in inspect("a", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "no dataset absent"),
        (["a", "b"], "one dataset or model at a time"),
        (["a", "--document", "30"], "no document 30"),
        (["a", "--set", "seed=1"], "--set does not go with a dataset"),
        (["a", "--step", "1"], "--step does not go with a dataset"),
        (["config.yml", "--step", "5"], "ends at step 4"),
        (["config.yml", "--labels", "a"], "--labels does not go with"),
    ],
)
def test_mistakes(inspect, arguments, message):
    assert message in inspect(*arguments, status=1)


def test_a_dataset_is_inspected_without_torch_and_survives_a_closed_pipe():
    code = "import sys; from megatron.run.cli import main; sys.exit(main(['inspect', 'a']) or 'torch' in sys.modules)"
    root = str(Path(__file__).parents[2])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r}); {code}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_the_batch_of_a_config(inspect):
    masked = ["train_data_paths=[a]", "train_label_data_paths=[a_labels]", "pack_impl=unpacked", "train_batch_size=8"]
    arguments = ["config.yml", "--step", 2, "--world-size", 2, *(f"--set={value}" for value in masked)]
    report = inspect(*arguments, "--json")
    assert report["shapes"]["tokens"] == [2, 24]
    assert [(s["sample"], s["micro_step"], s["rank"]) for s in report["samples"][::2]] == [
        (8, 0, 0),
        (10, 0, 1),
        (12, 1, 0),
        (14, 1, 1),
    ]
    for sample in report["samples"]:
        (part,) = sample["documents"]
        number = part["document"]
        expected = [(False, f"a{number}? "), (True, "yes " * (number % 4) + "\0")]
        assert [(run["counted"], run["text"]) for run in part["runs"]] == expected
        assert sum(sample["loss_weights"]) == len(expected[1][1])
    shown = inspect(*arguments, "--samples", 1)
    assert "step 2: samples 8 to 15" in shown and "padding" in shown and "7 more samples" in shown


def test_every_step_of_a_run_that_was_resumed_with_changes(inspect):
    planned = tokens_of(inspect("config.yml", "--step", 2, "--json"))
    first, position = train({}, 3)
    assert planned == first[1]
    changes = {"train_data_paths": ["a", "c"], "train_batch_size": 6, "train_iters": 9}
    middle, position = train(
        changes | {"train_data_paths": ["a", "b", "c"], "train_data_weights": [1, 2, 3]}, 2, position, 3
    )
    overrides = [f"--set={key}={value}" for key, value in changes.items()]
    planned = tokens_of(inspect("config.yml", *overrides, "--step", 7, "--json"))
    last, _ = train(changes, 2, position, 5)
    assert planned == last[1]
    for step, tokens in enumerate(first + middle + last, 1):
        assert tokens_of(inspect("run", "--step", step, "--json")) == tokens
    assert tokens_of(inspect("config.yml", *overrides, "--step", 1, "--json")) == first[0]


def test_old_steps_without_their_checkpoints_and_past_an_abandoned_branch(inspect):
    first, position = train({}, 1)
    train({}, 2, position, 1)
    changes = {"train_data_weights": [1, 5], "train_batch_size": 2, "train_iters": 9}
    second, _ = train(changes, 4, position, 1)
    Path("run/global_step1").rename("elsewhere")
    for step, tokens in enumerate(first + second, 1):
        assert tokens_of(inspect("run", "--step", step, "--json")) == tokens


def test_a_checkpoint(inspect):
    _, position = train({}, 2)
    report = inspect("run", "--json")
    # Tied embeddings, positions, three norms, and the attention's and the MLP's matrices with their biases.
    assert report["parameters"] == 512 * 8 + 24 * 8 + 3 * 16 + (8 * 24 + 24) + (64 + 8) + (8 * 32 + 32) + (32 * 8 + 8)
    assert report["sources"] == [{"name": name, "weight": 0.5, "samples": 4} for name in "ab"]
    assert {(tensor["mean"], tensor["std"]) for tensor in report["tensors"]} == {(0.5, 0)}
    assert "match their checksums" in inspect("run/global_step2")
    assert '"a0? \\u0000"' in inspect("a", "--model", "run")
    train({}, 1, position, 2, poison=True)
    assert "embed.weight has 4,096 values that are not finite" in inspect("run", status=1)
    weights = Path("run/global_step3/weights-00000.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    assert f"{weights.name} does not match its checksum" in inspect("run", status=1)
