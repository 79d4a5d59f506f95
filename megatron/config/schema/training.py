"""The keys of a training run: the optimizer, the LR schedule, the length and batch size, checkpoints and logging."""

import math
import re
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue

from megatron.config.schema.base import (
    MAY_CHANGE_ON_RESUME,
    ActiveWhen,
    Affects,
    Count,
    Fraction,
    Limit,
    NonNegative,
    PathKind,
    Positive,
    ReadBy,
    Section,
    Step,
)
from megatron.config.schema.objectives import ObjectiveKeys, ObjectiveSpec, objective_spec
from megatron.paths import is_url

DecayStyle = Literal["constant", "linear", "cosine", "exponential", "wsd"]

LENGTH_KEYS = ("train_iters", "train_epochs", "train_tokens")
"""Three ways to state a run's length, of which a config may use one."""

MUON_BATCH = 2**26
"""The number of elements that Muon orthogonalises at a time on one rank."""

_ABBREVIATED_COUNT = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,3})?) ?([KMBT])")
_MULTIPLIERS = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def _expand_abbreviation(count: object) -> object:
    """Convert a count such as `1.5B` to an integer. Any other value is left for pydantic to check."""
    if not isinstance(count, str):
        return count
    match = _ABBREVIATED_COUNT.fullmatch(count.upper())
    if not match:
        return count
    return int(Decimal(match[1]) * _MULTIPLIERS[match[2]])


def _with_optimizer(*types: str) -> ActiveWhen:
    return ActiveWhen(lambda keys: keys.optimizer.type in types, lambda keys: f"not used by {keys.optimizer.type}")


_WITH_WSD = ActiveWhen(lambda schedule: schedule.lr_decay_style == "wsd", "only for `lr_decay_style: wsd`")
_WITH_VALIDATION = ActiveWhen(lambda training: training.eval_iters, "`eval_iters` is 0")
_WITH_BUCKET = ActiveWhen(lambda keys: keys.s3_path or is_url(keys.save), "nothing is saved to a bucket")
_WITH_LOAD = ActiveWhen(lambda keys: keys.load, "`load` is not set")
_WITH_CHECKPOINT_FACTOR = ActiveWhen(lambda keys: keys.checkpoint_factor, "`checkpoint_factor` is not set")
_WITH_WANDB = ActiveWhen(lambda logging: logging.use_wandb, "`use_wandb` is off")
_WITH_COMET = ActiveWhen(lambda logging: logging.use_comet, "`use_comet` is off")
_WITH_PROFILER = ActiveWhen(lambda logging: logging.profile, "`profile` is off")


class OptimizerParams(Section):
    """The block `optimizer.params`."""

    lr: Annotated[NonNegative, Affects.LEARNING_RATE] = 1e-3
    """The peak learning rate. When fine-tuning a loaded model,
    [the default is lower](training.md#default-learning-rate)."""
    betas: Annotated[tuple[Fraction, Fraction], _with_optimizer("adam", "fusedadam", "muon", "lion")] = (0.9, 0.999)
    """The betas of Adam or Lion. Lion's default is `[0.9, 0.99]`."""
    eps: Annotated[Positive, _with_optimizer("adam", "fusedadam", "muon")] = 1e-8
    """Adam's epsilon."""
    momentum: Annotated[Fraction | None, _with_optimizer("sgd", "muon")] = None
    """The momentum of SGD (default 0) or Muon (default 0.95)."""


class OptimizerChoice(Section):
    """The block `optimizer`."""

    type: Literal["adam", "fusedadam", "sgd", "muon", "lion"] = "adam"
    """The optimizer, in any letter case. `Adam` is AdamW. `FusedAdam` is apex's implementation if apex is installed,
    and otherwise `Adam`."""
    params: OptimizerParams = OptimizerParams()
    """The optimizer's hyperparameters."""


class OptimizerConfig(ObjectiveKeys):
    """Optimizer"""

    optimizer: Annotated[OptimizerChoice, Affects.UPDATES] = OptimizerChoice()
    """The optimizer and its hyperparameters, such as `{type: Adam, params: {lr: 1e-3}}`."""
    weight_decay: Annotated[NonNegative, Affects.UPDATES] = 0.1
    """The weight decay. It applies to all parameters except norms and biases."""
    gradient_clipping: Annotated[NonNegative, Affects.UPDATES] = 1.0
    """The maximum global gradient norm. 0 disables clipping."""
    train_impl: Annotated[str, ReadBy.PRECOMPUTE] = "normal"
    """The training objective. `normal` is next-token cross-entropy. `dpo` (DPO), `kto` (KTO) and `rm` (a reward model)
    train on [preferences](preferences.md). `package.module:Class` is [a custom objective](extending.md)."""
    objective_options: dict[str, JsonValue] = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for a custom objective class."""
    z_loss: Annotated[NonNegative, Affects.UPDATES] = 0.0
    """The weight of the z-loss: the squared log-partition function or, for a reward model, the squared scores. Reported
    losses do not include it."""

    @property
    def objective(self) -> ObjectiveSpec:
        return objective_spec(self.train_impl)

    @property
    def is_noiseless(self) -> bool:
        """Whether dropout and the other sources of noise are off, so that training computes what evaluation does."""
        return self.disable_dropout and "disable_dropout" in self.objective.keys


class ScheduleConfig(Section):
    """Learning-rate schedule"""

    lr_decay_style: Annotated[DecayStyle, Affects.LEARNING_RATE] = "linear"
    """The LR schedule after warmup. `wsd` (warmup-stable-decay) holds the peak learning rate, then decays it linearly
    to `min_lr`."""
    lr_decay_iters: Annotated[Count | None, Affects.LEARNING_RATE] = None
    """The step at which the learning rate decay ends. By default `train_iters`."""
    lr_decay_fraction: Annotated[Fraction | None, Affects.LEARNING_RATE] = None
    """`lr_decay_iters` as a fraction of `train_iters`."""
    warmup: Annotated[Fraction, Affects.LEARNING_RATE] = 0.01
    """The length of the learning rate warmup, as a fraction of `lr_decay_iters`."""
    warmup_iters: Annotated[Step | None, Affects.LEARNING_RATE] = None
    """The length of the warmup in steps, in place of `warmup`."""
    cooldown_iters: Annotated[Count | None, Affects.LEARNING_RATE] = None
    """Run a [cooldown](experiments.md#cooldown): continue from the loaded checkpoint for this many steps while the
    learning rate decays to `min_lr`."""
    wsd_decay_fraction: Annotated[Fraction, Affects.LEARNING_RATE, _WITH_WSD] = 0.2
    """The length of the final decay phase of `wsd`, as a fraction of `lr_decay_iters`."""
    min_lr: Annotated[NonNegative, Affects.LEARNING_RATE] = 0.0
    """The minimum learning rate after warmup."""
    override_lr_scheduler: Annotated[bool, Affects.NOTHING] = False
    """When resuming, use the config's LR schedule even if the learning rate jumps as a result."""
    use_checkpoint_lr_scheduler: Annotated[bool, Affects.NOTHING] = False
    """When resuming, use the checkpoint's LR schedule."""


class TrainingConfig(Section):
    """Training"""

    train_iters: Annotated[Count | None, Affects.LEARNING_RATE] = None
    """The number of training steps."""
    train_epochs: Annotated[Count | None, Affects.LEARNING_RATE] = None
    """The number of epochs over the training data, in place of `train_iters`."""
    train_tokens: Annotated[Count | None, BeforeValidator(_expand_abbreviation), Affects.LEARNING_RATE] = None
    """The number of tokens to train on, such as `3e9` or `3B`, in place of `train_iters`. It is rounded up to a whole
    step."""
    train_batch_size: Annotated[Count | None, Limit(2**24), Affects.UPDATES, MAY_CHANGE_ON_RESUME, ReadBy.DOCTOR] = None
    """The global batch size: the number of samples per step, over all ranks."""
    train_micro_batch_size_per_gpu: Annotated[
        Count | None, Limit(2**24), Affects.MICRO_BATCH, ReadBy.INFERENCE, ReadBy.DOCTOR
    ] = None
    """The micro-batch size: the number of samples in one forward pass on one rank."""
    gradient_accumulation_steps: Annotated[Count | None, Limit(2**24), Affects.MICRO_BATCH, ReadBy.DOCTOR] = None
    """The number of micro-batches whose gradients are accumulated in each step. By default it follows from the global
    and micro-batch sizes, or else it is 1."""
    seed: Annotated[Step, Affects.UPDATES, MAY_CHANGE_ON_RESUME, ReadBy.INFERENCE, ReadBy.DOCTOR] = 1234
    """The random seed for weight initialisation, sample order and dropout."""
    eval_interval: Annotated[Count, Affects.EVALUATION, Affects.UPDATES] = 1000
    """The number of steps between validations."""
    eval_iters: Annotated[Step, Affects.EVALUATION] = 100
    """The maximum number of batches, of `train_batch_size` samples each, in a validation or the test. 0 disables
    both."""
    eval_moving_window: Annotated[bool, Affects.EVALUATION] = False
    """Validate on the next `eval_iters` batches each time, as GPT-NeoX does, instead of always on the same samples."""
    eval_at_start: Annotated[bool, Affects.EVALUATION, Affects.UPDATES, _WITH_VALIDATION] = False
    """Also validate before the first step."""
    eval_position_buckets: Annotated[Step, Limit(2**16), Affects.EVALUATION, _WITH_VALIDATION] = 0
    """Also report the validation loss by token position, in this many equal ranges."""
    exit_interval: Annotated[Count | None, Affects.NOTHING] = None
    """Save a checkpoint and exit at every step that is a multiple of this."""
    skip_steps: Annotated[tuple[Count | tuple[Count, Count], ...], Affects.UPDATES, MAY_CHANGE_ON_RESUME] = ()
    """Steps whose batches are skipped without an update, as step numbers or `[first, last]` ranges."""
    max_nonfinite_steps: Annotated[Count, Affects.NOTHING] = 10
    """Save and stop after this many consecutive steps with a NaN or infinite gradient."""


class CheckpointConfig(Section):
    """Checkpoints"""

    save: Annotated[str | None, PathKind.OUTPUT, Affects.NOTHING, ReadBy.INFERENCE, ReadBy.DOCTOR] = None
    """The run's checkpoint folder, on disk or [in a bucket](buckets.md). If it holds checkpoints, the run resumes from
    them. By default, each start gets a new folder in `runs/`. With `null`, nothing is saved."""
    s3_path: Annotated[str | None, PathKind.OUTPUT, Affects.NOTHING] = None
    """A folder in a bucket that receives [a copy](buckets.md#mirroring-a-local-run) of each checkpoint."""
    s3_chunk_size: Annotated[int, Field(ge=5 << 20, le=5 << 30), Affects.NOTHING, _WITH_BUCKET] = 100 << 20
    """The part size of a multipart upload, in bytes."""
    load: Annotated[str | None, PathKind.MODEL, Affects.START, ReadBy.INFERENCE, ReadBy.DOCTOR] = None
    """The model to start from when `save` holds no checkpoint: a Deepy or GPT-NeoX folder, or a Hugging Face folder or
    hub id."""
    finetune: Annotated[bool, Affects.START, _WITH_LOAD] = False
    """Load only the weights from `load`, and start at step 0."""
    trust_code: Annotated[bool, Affects.NOTHING, ReadBy.INFERENCE, ReadBy.DOCTOR] = False
    """Import [custom classes](extending.md) that are named only by the checkpoint. This runs their code."""
    iteration: Annotated[Step | None, Affects.NOTHING, ReadBy.INFERENCE, ReadBy.DOCTOR] = None
    """Load this step instead of the latest. No checkpoint is deleted, and restarting the run does not roll it back a
    second time."""
    checkpoint_factor: Annotated[Positive | None, Affects.NOTHING] = None
    """The checkpoint interval: save at every step that is a multiple of this."""
    checkpoint_scale: Annotated[Literal["linear", "log"], Affects.NOTHING, _WITH_CHECKPOINT_FACTOR] = "linear"
    """With `log`, save at the powers of `checkpoint_factor` instead of its multiples."""
    extra_save_iters: Annotated[tuple[Step, ...] | None, Affects.NOTHING] = None
    """Additional steps at which to save. Step 0 saves the initial weights."""
    checkpoint_minutes: Annotated[Positive | None, Affects.NOTHING] = None
    """Also save whenever this many minutes have passed since the last save."""
    autosave: Annotated[bool, Affects.NOTHING] = True
    """If `checkpoint_minutes` is not set, save after one minute, and then at growing intervals of up to 30 minutes. An
    autosave is deleted once a later checkpoint exists."""
    checkpoint_in_background: Annotated[bool, Affects.NOTHING] = True
    """Asynchronous checkpointing: copy the state to host memory, and write it while training continues."""
    keep_last_n_checkpoints: Annotated[Count | None, Affects.NOTHING] = None
    """Keep this many of the latest checkpoints, plus those of `extra_save_iters` and [a few
    others](checkpoints.md#which-checkpoints-are-kept). By default all but autosaves are kept."""
    keep_best_checkpoint: Annotated[str | None, Affects.NOTHING] = None
    """A metric, such as `valid/loss` or `eval/piqa/acc`. The step with the best value is saved, and is never pruned."""
    no_save_optim: Annotated[bool, Affects.NOTHING] = False
    """Save only the weights, without the optimizer state. Autosaves still include that state, and so does the
    checkpoint of a run that stops early."""
    no_load_optim: Annotated[bool, Affects.NOTHING] = False
    """Reset the optimizer state when resuming. The state is not reset again if the run's own checkpoint was already
    trained with this key."""
    allow_data_change: Annotated[bool, Affects.NOTHING] = False
    """Resume even if the datasets, the seed or `seq_length` differ from the checkpoint's. It also allows training a
    loaded model with a tokenizer that is unrelated to its own."""
    allow_config_change: Annotated[bool, Affects.NOTHING] = False
    """Resume even if [other settings](checkpoints.md#changing-a-run) differ from the checkpoint's."""


class LoggingConfig(Section):
    """Logging"""

    shared_markers = (Affects.NOTHING,)

    log_interval: Count = 100
    """The number of steps between logs of the training metrics."""
    log_dir: Annotated[str | None, PathKind.LOCAL] = None
    """The folder for `metrics.jsonl`. By default `save`."""
    tensorboard_dir: Annotated[str | None, PathKind.LOCAL] = None
    """The folder for TensorBoard's event files. By default `tensorboard` in `log_dir`."""
    peak_theoretical_tflops: Annotated[Positive | None, ReadBy.DOCTOR] = None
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
    wandb_project: Annotated[str, _WITH_WANDB] = "neox"
    """The W&B project. The environment variable `WANDB_PROJECT` overrides the default."""
    wandb_team: Annotated[str | None, _WITH_WANDB] = None
    """The W&B entity."""
    wandb_group: Annotated[str | None, _WITH_WANDB] = None
    """The W&B group."""
    wandb_run_name: Annotated[str | None, _WITH_WANDB] = None
    """The W&B run's name."""
    wandb_host: Annotated[str, _WITH_WANDB] = "https://api.wandb.ai"
    """The W&B server."""
    use_comet: bool | None = None
    """Also log to Comet. Needs the `comet` extra."""
    comet_workspace: Annotated[str | None, _WITH_COMET] = None
    """The Comet workspace."""
    comet_project: Annotated[str | None, _WITH_COMET] = None
    """The Comet project."""
    comet_experiment_name: Annotated[str | None, _WITH_COMET] = None
    """The name of the Comet experiment."""
    comet_tags: Annotated[tuple[str, ...] | None, _WITH_COMET] = None
    """The tags of the Comet experiment."""
    comet_others: Annotated[dict[str, JsonValue] | None, _WITH_COMET] = None
    """Additional values to log with the Comet experiment."""
    profile: bool = False
    """Write a torch profiler trace and print the top kernels."""
    profile_step_start: Annotated[Count, _WITH_PROFILER] = 10
    """The first profiled step."""
    profile_step_stop: Annotated[Count, _WITH_PROFILER] = 12
    """The last profiled step."""


def decay_steps(schedule: ScheduleConfig, train_iters: int) -> int:
    """Return the step at which the learning rate decay ends."""
    if schedule.lr_decay_iters:
        return schedule.lr_decay_iters
    fraction = 1 if schedule.lr_decay_fraction is None else schedule.lr_decay_fraction
    return max(int(train_iters * fraction), 1)


def warmup_steps(schedule: ScheduleConfig, train_iters: int) -> float:
    """Return the length of the warmup in steps, which need not be a whole number."""
    if schedule.warmup_iters is not None:
        return schedule.warmup_iters
    return schedule.warmup * decay_steps(schedule, train_iters)


def learning_rate(schedule: ScheduleConfig, peak: float, train_iters: int, steps_done: float) -> float:
    """Return the learning rate of step `steps_done + 1`."""
    decay_end = decay_steps(schedule, train_iters)
    warmup_end = warmup_steps(schedule, train_iters)
    if warmup_end > 0 and steps_done <= warmup_end:
        return peak * min(max(steps_done, 1) / warmup_end, 1)

    min_lr = schedule.min_lr
    if schedule.lr_decay_style == "wsd":
        remaining = max(1 - steps_done / decay_end, 0)
        if schedule.wsd_decay_fraction:
            height = min(remaining / schedule.wsd_decay_fraction, 1)
        else:
            height = float(remaining > 0)
        return min_lr + (peak - min_lr) * height

    progress = 1.0
    if decay_end > warmup_end:
        progress = min((steps_done - warmup_end) / (decay_end - warmup_end), 1)
    rates = {
        "constant": peak,
        "linear": peak * (1 - progress),
        "cosine": min_lr + (peak - min_lr) * (1 + math.cos(math.pi * progress)) / 2,
        "exponential": peak * math.exp(-0.693 * progress),  # 0.693 is ln 2, so this ends at half of the peak
    }
    return max(rates[schedule.lr_decay_style], min_lr)
