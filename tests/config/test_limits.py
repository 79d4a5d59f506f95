"""Input of any size ends in a result or a short refusal. These tests would run for hours without the limits."""

import json
import re
from pathlib import Path

import pytest

from megatron.config import yaml_text
from megatron.config.build import build_config
from megatron.config.loading import read_settings
from megatron.config.schema.run import DOTTED_KEYS, LIMITS
from megatron.messages import UserError
from megatron.run.cli import main

TINY = "num_layers: 2\nhidden_size: 64\nnum_attention_heads: 4\nmax_position_embeddings: 128\n"


@pytest.fixture
def check(tmp_path, capsys):
    def run(text, *arguments):
        (tmp_path / "a.yml").write_bytes((TINY + text).encode())
        status = main(["check", "--json", str(tmp_path / "a.yml"), *arguments])
        out, err = capsys.readouterr()
        assert len(err) < 5000
        return err if status else json.loads(out)

    return run


def test_many_unknown_keys_are_counted(check):
    message = check("".join(f"key_{number}: 1\n" for number in range(20_000)))
    assert "20000 problems" in message and "a.yml:5: `key_0`" in message


@pytest.mark.parametrize("filler", ["\r", "\t", '"\\', "\u3000"])
def test_long_runs_of_one_character_are_read(check, filler):
    assert check(f"#{filler * 200_000}\nseed: 7\n")["config"]["seed"] == 7


def test_a_billion_layers_are_refused(check):
    assert "`num_layers` is too large: 1000000000. The limit is 10,000." in check("", "--set", "num_layers=1000000000")


def test_each_limit_is_enforced_and_in_the_docs():
    page = (Path(__file__).resolve().parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
    for key, limit in LIMITS.items():
        assert key in DOTTED_KEYS and re.search(rf"`{key}`.*\| {limit:,} \|", page), key
        with pytest.raises(UserError, match=f"`{key}` is too large"):
            build_config(read_settings(["tiny"], None, [f"{key}={limit + 1}"]))


def test_the_largest_sizes_are_planned(check):
    sizes = ["num_layers=10000", "pipe_parallel_size=9999", "seq_length=8", "train_batch_size=16777213"]
    found = check("", *(f"--set={size}" for size in sizes), "--gpu-memory", "1")
    assert (found["world_size"], found["fits"], found["proposal"]) == (9999, False, None)


@pytest.mark.parametrize(
    ("text", "arguments", "part"),
    [
        (f"comment: &a {'x' * 50_000}\nlog_sample_prompts: [{'*a, ' * 1000}]", [], "33,554,432 characters"),
        (f"? {'k' * 300}\n: 1", [], "256 characters"),
        ("", ["--set", ".".join("a" * 2000) + "=1"], "16 parts"),
        ("", [f"{number}.yml" for number in range(256)], "limit is 256"),
        ("num_gpus: 1024\nnum_nodes: 2048", [], "limit is 1,048,576"),
        ("checkpoint_scale: log\ncheckpoint_factor: 1.0000000001", [], "least is 1.001"),
    ],
    ids=range(6),
)
def test_past_a_limit(check, text, arguments, part):
    assert part in check(text, *arguments)


def test_the_limits_hold_for_all_files_together(tmp_path, monkeypatch):
    paths = [str(tmp_path / f"{number}.yml") for number in range(3)]
    for number, path in enumerate(paths):
        Path(path).write_text(f"key_{number}: [1, 2, 3]")
    monkeypatch.setattr(yaml_text, "MAX_VALUES", 12)
    assert len(read_settings(paths[:2]).values) == 2
    with pytest.raises(UserError, match=r"2\.yml:1: .* 12 values"):
        read_settings(paths)
    for path in paths:
        Path(path).write_bytes(b"#" * 3 * 2**20)
    with pytest.raises(UserError, match="8 MiB"):
        read_settings(paths)
