"""A tiny training config, and ways to run it and read what it left."""

import json
import math
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from megatron.checkpoint.opening import open_model
from megatron.model import LanguageModel
from megatron.run.cli import main

ROOT = Path(__file__).resolve().parents[2]
AUSTEN = ROOT / "configs" / "sample" / "austen.txt"

TINY = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "seq_length": 32,
    "max_position_embeddings": 32,
    "pos_emb": "rotary",
    "tokenizer_type": "CharLevelTokenizer",
    "data_path": str(AUSTEN),
    "text_split": "blank-line",
    "split": "90,5,5",
    "num_workers": 0,
    "optimizer": {"type": "Adam", "params": {"lr": 0.003, "betas": [0.9, 0.95]}},
    "lr_decay_style": "cosine",
    "warmup": 0.2,
    "gradient_clipping": 0.5,
    "train_iters": 6,
    "train_batch_size": 12,
    "train_micro_batch_size_per_gpu": 2,
    "log_interval": 1,
    "eval_iters": 1,
    "peak_theoretical_tflops": 0.1,
}


def write_config(folder, **keys):
    """Write TINY with `keys` over it (None takes a key out). The run saves to `folder`. Returns the file."""
    folder = Path(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in {**TINY, "save": folder, **keys}.items() if value is not None}
    path = folder.with_name(f"{folder.name}.yml")
    path.write_text(json.dumps(config, default=str))
    return path


def train(folder, **keys):
    """Train in this process, or through the launcher if `num_gpus` asks for more ranks."""
    assert train_status(folder, **keys) == 0
    return Path(folder)


def train_status(folder, **keys):
    try:
        return main(["train", str(write_config(folder, **keys))])
    finally:
        release_process_groups()


def release_process_groups():
    """Each job makes groups of its own, whose threads would pile up in a process that runs many."""
    if dist.is_initialized():
        for group in list(dist.distributed_c10d._world.pg_map):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)


@contextmanager
def poisoning(steps):
    """Makes one element of this rank's gradient NaN at these steps."""
    from megatron.train.loop import Trainer

    train_step = Trainer._train_step

    def poison(gradient):
        gradient = gradient.clone()
        gradient.view(-1)[0] = math.nan
        return gradient

    def poisoned_step(trainer, data):
        if trainer.step not in steps:
            return train_step(trainer, data)
        with next(trainer.engine.model.blocks.parameters()).register_hook(poison):
            return train_step(trainer, data)

    with mock.patch.object(Trainer, "_train_step", poisoned_step):
        yield


def deepy(*arguments, **options):
    """Run a command as a user does."""
    command = [sys.executable, str(ROOT / "deepy.py"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def metric(folder, name):
    """Step to value. Of several records for a step, the last counts."""
    records = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record[name] for record in records if name in record}


def tensors(folder, kind="weights", iteration=None):
    stored = open_model(folder, iteration)
    return {name: stored.read(name, kind) for name in LanguageModel(stored.config).shard_specs()}


def assert_same_run(folder, reference, tolerance=0.0):
    """Equal losses, gradient norms and final weights."""
    for name in ("train/loss", "train/grad_norm", "valid/loss", "test/loss"):
        torch.testing.assert_close(
            metric(folder, name),
            metric(reference, name),
            atol=tolerance,
            rtol=0,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    torch.testing.assert_close(tensors(folder), tensors(reference), atol=tolerance, rtol=0)
