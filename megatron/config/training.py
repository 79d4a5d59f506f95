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
    """The number of training steps."""
    train_epochs: Count | None = None
    """The number of epochs over the training data, in place of `train_iters`."""
    train_tokens: Annotated[Count | None, BeforeValidator(_multiplied_out)] = None
    """The number of tokens to train on, such as `3e9` or `3B`, in place of `train_iters`. It is rounded up to a whole
    step."""
    train_batch_size: Count | None = None
    """The global batch size: the number of samples per step, over all ranks."""
    train_micro_batch_size_per_gpu: Count | None = None
    """The micro-batch size: the number of samples in one forward pass on one rank."""
    gradient_accumulation_steps: Count | None = None
    """The number of micro-batches whose gradients are accumulated in each step. By default it follows from the global
    and micro-batch sizes, or else it is 1."""
    seed: Step = 1234
    """The random seed for weight initialisation, sample order and dropout."""
    eval_interval: Count = 1000
    """The number of steps between validations."""
    eval_iters: Step = 100
    """The maximum number of batches, of `train_batch_size` samples each, in a validation or the test. 0 disables
    both."""
    eval_moving_window: bool = False
    """Validate on the next `eval_iters` batches each time, as GPT-NeoX does, instead of always on the same samples."""
    eval_at_start: bool = False
    """Also validate before the first step."""
    eval_position_buckets: Step = 0
    """Also report the validation loss by token position, in this many equal ranges."""
    exit_interval: Count | None = None
    """Save a checkpoint and exit at every step that is a multiple of this."""
    skip_steps: tuple[Count | tuple[Count, Count], ...] = ()
    """Steps whose batches are skipped without an update, as step numbers or `[first, last]` ranges."""
    max_nonfinite_steps: Count = 10
    """Save and stop after this many consecutive steps with a NaN or infinite gradient."""


class CheckpointConfig(Section):
    """Checkpoints"""

    save: str | None = None
    """The run's checkpoint folder, on disk or [in a bucket](buckets.md). If it holds checkpoints, the run resumes from
    them. By default, each start gets a new folder in `runs/`. With `null`, nothing is saved."""
    s3_path: str | None = None
    """A folder in a bucket that receives [a copy](buckets.md#mirroring-a-local-run) of each checkpoint."""
    s3_chunk_size: Annotated[int, Field(ge=5 << 20, le=5 << 30)] = 100 << 20
    """The part size of a multipart upload, in bytes."""
    load: str | None = None
    """The model to start from when `save` holds no checkpoint: a Deepy or GPT-NeoX folder, or a Hugging Face folder or
    hub id."""
    finetune: bool = False
    """Load only the weights from `load`, and start at step 0."""
    trust_code: bool = False
    """Import [custom classes](extending.md) that are named only by the checkpoint. This runs their code."""
    iteration: Step | None = None
    """Load this step instead of the latest. No checkpoint is deleted, and restarting the run does not roll it back a
    second time."""
    checkpoint_factor: Positive | None = None
    """The checkpoint interval: save at every step that is a multiple of this."""
    checkpoint_scale: Literal["linear", "log"] = "linear"
    """With `log`, save at the powers of `checkpoint_factor` instead of its multiples."""
    extra_save_iters: tuple[Step, ...] | None = None
    """Additional steps at which to save. Step 0 saves the initial weights."""
    checkpoint_minutes: Positive | None = None
    """Also save whenever this many minutes have passed since the last save."""
    autosave: bool = True
    """If `checkpoint_minutes` is not set, save after one minute, and then at growing intervals of up to 30 minutes. An
    autosave is deleted once a later checkpoint exists."""
    checkpoint_in_background: bool = True
    """Asynchronous checkpointing: copy the state to host memory, and write it while training continues."""
    keep_last_n_checkpoints: Count | None = None
    """Keep this many of the latest checkpoints, plus those of `extra_save_iters` and [a few
    others](checkpoints.md#which-checkpoints-are-kept). By default all but autosaves are kept."""
    keep_best_checkpoint: str | None = None
    """A metric, such as `valid/loss` or `eval/piqa/acc`. The step with the best value is saved, and is never pruned."""
    no_save_optim: bool = False
    """Save only the weights, without the optimizer state. Autosaves still include that state, and so does the
    checkpoint of a run that stops early."""
    no_load_optim: bool = False
    """Reset the optimizer state when resuming. The state is not reset again if the run's own checkpoint was already
    trained with this key."""
    allow_data_change: bool = False
    """Resume even if the datasets, the seed or `seq_length` differ from the checkpoint's. It also allows training a
    loaded model with a tokenizer that is unrelated to its own."""
    allow_config_change: bool = False
    """Resume even if [other settings](checkpoints.md#changing-a-run) differ from the checkpoint's."""


class LoggingConfig(Section):
    """Logging"""

    log_interval: Count = 100
    """The number of steps between logs of the training metrics."""
    log_dir: str | None = None
    """The folder for `metrics.jsonl`. By default `save`."""
    tensorboard_dir: str | None = None
    """The folder for TensorBoard's event files. By default `tensorboard` in `log_dir`."""
    peak_theoretical_tflops: Positive | None = None
    """The peak TFLOPS of one device, used to compute MFU. It is not needed for GPUs that Deepy knows."""
    log_param_norm: bool = False
    """Also log the norm of the parameters."""
    log_histograms_interval: Count | None = None
    """The number of steps between histograms of the weights and gradients."""
    log_sample_prompts: tuple[str, ...] = ()
    """Prompts whose completions are logged at each validation."""
    log_model_graph: bool = False
    """Log the model's graph to TensorBoard."""
    log_embeddings: bool = False
    """At the end of the run, log the token embeddings for TensorBoard's projector."""
    use_wandb: bool | None = None
    """Also log to Weights & Biases (W&B). Needs the `wandb` extra."""
    wandb_project: str = "neox"
    """The W&B project. The environment variable `WANDB_PROJECT` overrides the default."""
    wandb_team: str | None = None
    """The W&B entity."""
    wandb_group: str | None = None
    """The W&B group."""
    wandb_run_name: str | None = None
    """The W&B run's name."""
    wandb_host: str = "https://api.wandb.ai"
    """The W&B server."""
    use_comet: bool | None = None
    """Also log to Comet. Needs the `comet` extra."""
    comet_workspace: str | None = None
    """The Comet workspace."""
    comet_project: str | None = None
    """The Comet project."""
    comet_experiment_name: str | None = None
    """The name of the Comet experiment."""
    comet_tags: tuple[str, ...] | None = None
    """The tags of the Comet experiment."""
    comet_others: dict[str, JsonValue] | None = None
    """Additional values to log with the Comet experiment."""
    profile: bool = False
    """Write a torch profiler trace and print the top kernels."""
    profile_step_start: Count = 10
    """The first profiled step."""
    profile_step_stop: Count = 12
    """The last profiled step."""
