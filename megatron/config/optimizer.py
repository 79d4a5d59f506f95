"""How weights are updated."""

from typing import Literal

from pydantic import JsonValue

from megatron.config.schema.objectives import PREFERENCES, PreferenceKeys
from megatron.config.section import Count, Fraction, NonNegative, Positive, Section, Step

MUON_BATCH = 2**26  # elements that a rank orthogonalises at a time


class OptimizerParams(Section):
    """The optimizer's own numbers."""

    lr: NonNegative = 1e-3
    """The peak learning rate. When fine-tuning a loaded model,
    [the default is lower](training.md#default-learning-rate)."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The betas of Adam or Lion. Lion's default is `[0.9, 0.99]`."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    momentum: Fraction | None = None
    """The momentum of SGD (default 0) or Muon (default 0.95)."""


class OptimizerChoice(Section):
    """An optimizer and its numbers."""

    type: Literal["adam", "fusedadam", "sgd", "muon", "lion"] = "adam"
    """The optimizer, in any letter case. `Adam` is AdamW. `FusedAdam` is apex's implementation if apex is installed,
    and otherwise `Adam`."""
    params: OptimizerParams = OptimizerParams()
    """The optimizer's hyperparameters."""


class OptimizerConfig(PreferenceKeys):
    """Optimizer"""

    optimizer: OptimizerChoice = OptimizerChoice()
    """The optimizer and its hyperparameters, such as `{type: Adam, params: {lr: 1e-3}}`."""
    weight_decay: NonNegative = 0.1
    """The weight decay. It applies to all parameters except norms and biases."""
    gradient_clipping: NonNegative = 1.0
    """The maximum global gradient norm. 0 disables clipping."""
    train_impl: str = "normal"
    """The training objective. `normal` is next-token cross-entropy. `dpo` (DPO), `kto` (KTO) and `rm` (a reward model)
    train on [preferences](preferences.md). `package.module:Class` is [a custom objective](extending.md)."""
    objective_options: dict[str, JsonValue] = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for a custom objective class."""
    z_loss: NonNegative = 0.0
    """The weight of the z-loss: the squared log-partition function or, for a reward model, the squared scores. Reported
    losses do not include it."""

    @property
    def is_noiseless(self) -> bool:
        """Whether a training pass computes what a pass in evaluation does."""
        return self.disable_dropout and self.train_impl in PREFERENCES


class ScheduleConfig(Section):
    """Learning-rate schedule"""

    lr_decay_style: Literal["constant", "linear", "cosine", "exponential", "wsd"] = "linear"
    """The LR schedule after warmup. `wsd` (warmup-stable-decay) holds the peak learning rate, then decays it linearly
    to `min_lr`."""
    lr_decay_iters: Count | None = None
    """The step at which the learning rate decay ends. By default `train_iters`."""
    lr_decay_fraction: Fraction | None = None
    """`lr_decay_iters` as a fraction of `train_iters`."""
    warmup: Fraction = 0.01
    """The length of the learning rate warmup, as a fraction of `lr_decay_iters`."""
    warmup_iters: Step | None = None
    """The length of the warmup in steps, in place of `warmup`."""
    cooldown_iters: Count | None = None
    """Run a [cooldown](experiments.md#cooldown): continue from the loaded checkpoint for this many steps while the
    learning rate decays to `min_lr`."""
    wsd_decay_fraction: Fraction = 0.2
    """The length of the final decay phase of `wsd`, as a fraction of `lr_decay_iters`."""
    min_lr: NonNegative = 0.0
    """The minimum learning rate after warmup."""
    override_lr_scheduler: bool = False
    """When resuming, use the config's LR schedule even if the learning rate jumps as a result."""
    use_checkpoint_lr_scheduler: bool = False
    """When resuming, use the checkpoint's LR schedule."""
