"""The coordinate check: how much a few steps change a model's activations, as the model gets wider.

Under muP that stays the same. The steps are those of real runs, with the config's own optimizer and data.
"""

import io
import json
import tempfile
from collections.abc import Sequence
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

_OTHER_WIDTHS = """moe_ffn_hidden_size moe_shared_ffn_hidden_size latent_kv_rank latent_query_rank
    mamba_inner_size mamba_time_step_rank linear_num_key_heads linear_num_value_heads"""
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
_MOST_TOKENS = 256


def widened(model: ModelConfig, width: int) -> dict[str, Any]:
    """The keys of this model at another `hidden_size`, with more or fewer heads of the same width."""
    sizes = {"num_attention_heads": model.num_attention_heads, "num_kv_heads": model.kv_heads}
    sizes |= {key: size for key in _OTHER_WIDTHS.split() if (size := getattr(model, key))}
    for key, size in sizes.items():
        if key.endswith("heads") and size * width % model.hidden_size:
            raise UserError(f"at a width of {width}, `{key}` {size} would not be whole. Choose other --widths.")
    if model.ffn_hidden_size or model.intermediate_size:
        sizes["ffn_hidden_size"] = model.mlp_width
    return {"hidden_size": width} | {key: max(size * width // model.hidden_size, 1) for key, size in sizes.items()}


def measure(
    configs: Sequence[str], overrides: Sequence[str], conf_dir: str | None, keys: dict[str, Any], steps: int
) -> dict[str, float]:
    """For each activation, the root mean square of its change in that many steps of a new run with these keys."""
    with tempfile.TemporaryDirectory() as folder:
        keys = _SHORT_RUN | keys | {"train_iters": steps, "save": folder}
        overrides = [*overrides, *(f"{key}={json.dumps(value)}" for key, value in keys.items())]
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            if job.train(configs, overrides, conf_dir):
                raise KeyboardInterrupt
            run = resolve_run(settings_for("train", configs, overrides, conf_dir))
            assert run.tokenizer and run.progress
            samples = build_run_splits(run.config, run.tokenizer, run.progress, run.progress.global_batch).train
        tokens = torch.as_tensor(samples[0].tokens).long().flatten()[:_MOST_TOKENS]
        before, after = (_activations(folder, step, tokens) for step in (0, steps))
    return {name: (after[name] - before[name]).square().mean().sqrt().item() for name in after}


@torch.no_grad()
def _activations(run: str, step: int, tokens: Tensor) -> dict[str, Tensor]:
    model, found = load_model(open_model(run, step)), dict[str, Tensor]()
    last = model.config.num_layers - 1
    watched = {"embedding": "embed"} | {f"block {number}": f"blocks.{number}" for number in (0, last // 2, last)}
    for name, path in watched.items():
        model.get_submodule(path).register_forward_hook(lambda _, __, output, name=name: found.update({name: output}))
    logits = model(tokens)
    return found | {"logits": logits}
