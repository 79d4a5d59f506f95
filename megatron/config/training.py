"""How long a run lasts, what it saves and what it reports."""

import re
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue

from megatron.config.section import Count, Positive, Section, Step


def _multiplied_out(count: object) -> object:
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,3})?) ?([KMBT])", count.upper()) if isinstance(count, str) else None
    return int(Decimal(match[1]) * 1000 ** (1 + "KMBT".index(match[2]))) if match else count


class TrainingConfig(Section):
    """Training"""

    train_iters: Count | None = None
    """Steps to train for."""
    train_epochs: Count | None = None
    """Passes over the training data, in place of `train_iters`."""
    train_tokens: Annotated[Count | None, BeforeValidator(_multiplied_out)] = None
    """Tokens to train on, in place of `train_iters`, such as `3e9` or `3B`. It is rounded up to a whole step."""
    train_batch_size: Count | None = None
    """Samples per step, over all ranks."""
    train_micro_batch_size_per_gpu: Count | None = None
    """Samples per forward pass on one rank."""
    gradient_accumulation_steps: Count | None = None
    """Forward passes per step. By default whatever the two batch sizes need, or else 1."""
    seed: Step = 1234
    """Seeds the weights, the sample order and dropout."""
    eval_interval: Count = 1000
    """Steps between validations."""
    eval_iters: Step = 100
    """The most batches of `train_batch_size` samples in a validation, and in the test. 0 turns both off."""
    eval_moving_window: bool = False
    """Validate on the next `eval_iters` batches each time, as GPT-NeoX does, instead of on the same samples."""
    eval_at_start: bool = False
    """Also validate before the first step."""
    eval_position_buckets: Step = 0
    """Also report validation loss in this many equal ranges of position."""
    exit_interval: Count | None = None
    """Save and exit at every multiple of this step."""
    skip_steps: tuple[Count | tuple[Count, Count], ...] = ()
    """Steps whose batches are passed over with no update: numbers, or `[first, last]` ranges."""
    max_nonfinite_steps: Count = 10
    """Save and stop after this many steps in a row whose gradient is not finite."""


class CheckpointConfig(Section):
    """Checkpoints"""

    save: str | None = None
    """The run's folder, on a disk or [in a bucket](buckets.md). A run resumes from the checkpoints there. By default
    each start gets a new folder in `runs/`. With `null`, nothing is saved."""
    s3_path: str | None = None
    """A folder in a bucket that gets [a copy](buckets.md#a-copy-of-a-local-run) of each checkpoint."""
    s3_chunk_size: Annotated[int, Field(ge=5 << 20, le=5 << 30)] = 100 << 20
    """The bytes in each part of an upload."""
    load: str | None = None
    """The model to start from while `save` is empty: a Deepy or GPT-NeoX folder, a Hugging Face folder or hub id."""
    finetune: bool = False
    """Take only the weights from `load`, and start at step 0."""
    trust_code: bool = False
    """Import [the classes](extending.md) that only the checkpoint names. This runs their code."""
    iteration: Step | None = None
    """Load this step in place of the latest. Nothing is deleted, and a restart does not go back again."""
    checkpoint_factor: Positive | None = None
    """Save at multiples of this step."""
    checkpoint_scale: Literal["linear", "log"] = "linear"
    """`log` saves at the powers of `checkpoint_factor` instead."""
    extra_save_iters: tuple[Step, ...] | None = None
    """More steps to save at. 0 saves the initial weights."""
    checkpoint_minutes: Positive | None = None
    """Also save when this much time has passed since the last save."""
    autosave: bool = True
    """Without `checkpoint_minutes`, save after a minute, and then at growing intervals of up to 30 minutes. Such a
    checkpoint is deleted once there is a later one."""
    checkpoint_in_background: bool = True
    """Copy the state to host memory and write it while training goes on."""
    keep_last_n_checkpoints: Count | None = None
    """Delete older checkpoints than these, except those of `extra_save_iters`. By default all are kept."""
    keep_best_checkpoint: str | None = None
    """A metric, such as `valid/loss` or `eval/piqa/acc`. The step with its best value is saved, and never pruned."""
    no_save_optim: bool = False
    """Save weights only, but for a default timed checkpoint and that of a run which stops before its end."""
    no_load_optim: bool = False
    """Resume with a fresh optimizer state, unless the run's own checkpoint was already trained with this key."""
    allow_data_change: bool = False
    """Resume even though the datasets, the seed or `seq_length` differ from the checkpoint's, or train a loaded
    model with a tokenizer that is unrelated to its own."""
    allow_config_change: bool = False
    """Resume even though [other settings](checkpoints.md#changing-a-run) differ from the checkpoint's."""


class LoggingConfig(Section):
    """Logging"""

    log_interval: Count = 100
    """Steps between training records."""
    log_dir: str | None = None
    """Folder of `metrics.jsonl`. By default `save`."""
    tensorboard_dir: str | None = None
    """Folder of TensorBoard's files. By default `tensorboard` in `log_dir`."""
    peak_theoretical_tflops: Positive | None = None
    """One device's peak, for MFU. Known GPUs need none."""
    log_param_norm: bool = False
    """Also record the norm of the weights."""
    log_histograms_interval: Count | None = None
    """Steps between histograms of weights and gradients."""
    log_sample_prompts: tuple[str, ...] = ()
    """Prompts whose continuations are recorded at each validation."""
    log_model_graph: bool = False
    """Record the model's graph in TensorBoard."""
    log_embeddings: bool = False
    """Record the token embeddings for TensorBoard's projector at the end."""
    use_wandb: bool | None = None
    """Also report to Weights & Biases. Needs the `wandb` extra."""
    wandb_project: str = "neox"
    """The W&B project. `WANDB_PROJECT` wins over the default."""
    wandb_team: str | None = None
    """The W&B entity."""
    wandb_group: str | None = None
    """The W&B group."""
    wandb_run_name: str | None = None
    """The W&B run's name."""
    wandb_host: str = "https://api.wandb.ai"
    """The W&B server."""
    use_comet: bool | None = None
    """Also report to Comet. Needs the `comet` extra."""
    comet_workspace: str | None = None
    """The Comet workspace."""
    comet_project: str | None = None
    """The Comet project."""
    comet_experiment_name: str | None = None
    """The experiment's name."""
    comet_tags: tuple[str, ...] | None = None
    """Its tags."""
    comet_others: dict[str, JsonValue] | None = None
    """More values to record with it."""
    profile: bool = False
    """Write a torch profiler trace and print the top kernels."""
    profile_step_start: Count = 10
    """The first profiled step."""
    profile_step_stop: Count = 12
    """The last profiled step."""
