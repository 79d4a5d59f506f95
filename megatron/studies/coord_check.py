"""muP's coordinate check: how much a few steps change a model's activations, as the model gets wider.

Under muP the size of that change does not depend on the width. The steps are those of real runs, with the config's own
optimizer and data.
"""

import io
import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import load_model
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.training import ScheduleConfig
from megatron.messages import UserError
from megatron.plan.resolve import build_run_splits, resolve_run
from megatron.plan.settings import settings_for
from megatron.train import job

MAX_SLOPE = 0.25
"""muP holds if no change grows faster than the width to this power, which doubles over a 16-fold range."""

# Sizes that grow in proportion to `hidden_size`, where the model has them.
_WIDTH_KEYS = (
    "moe_ffn_hidden_size",
    "moe_shared_ffn_hidden_size",
    "latent_kv_rank",
    "latent_query_rank",
    "mamba_inner_size",
    "mamba_time_step_rank",
    "linear_num_key_heads",
    "linear_num_value_heads",
)
# A new run at a constant learning rate, which logs nowhere and saves its first and last weights. None unsets a key.
_SHORT_RUN = {
    **dict.fromkeys(ScheduleConfig.model_fields),
    **dict.fromkeys(("log_dir", "tensorboard_dir", "use_wandb", "use_comet", "load", "iteration", "exit_interval")),
    **dict.fromkeys(("eval_tasks_interval", "keep_best_checkpoint", "checkpoint_factor", "skip_steps")),
    "lr_decay_style": "constant",
    "warmup": 0,
    "eval_iters": 0,
    "extra_save_iters": [0],
    "no_save_optim": True,
}
_MAX_PROBE_TOKENS = 256


def keys_at_width(model: ModelConfig, width: int) -> dict[str, Any]:
    """Return the model's sizes at another `hidden_size`, with more or fewer heads of the same dimension."""
    sizes = {"num_attention_heads": model.num_attention_heads, "num_kv_heads": model.kv_heads}
    for key in _WIDTH_KEYS:
        if getattr(model, key):
            sizes[key] = getattr(model, key)
    if model.ffn_hidden_size or model.intermediate_size:
        sizes["ffn_hidden_size"] = model.mlp_width

    keys = {"hidden_size": width}
    for key, size in sizes.items():
        if key.endswith("heads") and size * width % model.hidden_size:
            raise UserError(f"at a width of {width}, `{key}` {size} would not be whole. Choose other --widths.")
        keys[key] = max(size * width // model.hidden_size, 1)
    return keys


def measure_changes(
    configs: Sequence[str], overrides: Sequence[str], conf_dir: str | None, keys: dict[str, Any], steps: int
) -> dict[str, float]:
    """Train a new run with these keys for some steps, and return the RMS change of each watched activation."""
    with tempfile.TemporaryDirectory() as folder:
        keys = _SHORT_RUN | keys | {"train_iters": steps, "save": folder}
        overrides = [*overrides, *(f"{key}={json.dumps(value)}" for key, value in keys.items())]
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            if job.train(configs, overrides, conf_dir):
                raise KeyboardInterrupt
            run = resolve_run(settings_for("train", configs, overrides, conf_dir))
            assert run.tokenizer and run.progress
            samples = build_run_splits(run.config, run.tokenizer, run.progress, run.progress.global_batch).train
        tokens = torch.as_tensor(samples[0].tokens).long().flatten()[:_MAX_PROBE_TOKENS]
        before = _activations(folder, 0, tokens)
        after = _activations(folder, steps, tokens)
    return {name: (after[name] - before[name]).square().mean().sqrt().item() for name in after}


def steepest_slope(changes: Mapping[str, Mapping[int, float]]) -> float:
    """Return the log-log slope of change against width, for the activation where it is furthest from 0.

    `changes` is keyed by activation and width. A slope runs from the narrowest model to the widest.
    """
    slopes = []
    for by_width in changes.values():
        narrow = min(by_width)
        wide = max(by_width)
        if by_width[narrow] and by_width[wide]:
            slopes.append(math.log(by_width[wide] / by_width[narrow]) / math.log(wide / narrow))
        else:  # a frozen layer does not change at all
            slopes.append(0.0)
    return max(slopes, key=abs)


@torch.no_grad()
def _activations(run: str, step: int, tokens: Tensor) -> dict[str, Tensor]:
    """Return the outputs of the embedding, of the first, middle and last blocks, and of the head."""
    model = load_model(open_model(run, step))
    last = model.config.num_layers - 1
    watched = {"embedding": "embed"}
    for number in (0, last // 2, last):
        watched[f"block {number}"] = f"blocks.{number}"
    outputs: dict[str, Tensor] = {}
    for name, path in watched.items():
        model.get_submodule(path).register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
    outputs["logits"] = model(tokens)
    return outputs
