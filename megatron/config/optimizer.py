"""How weights are updated."""

from typing import Literal

from pydantic import JsonValue

from megatron.config.preferences import PREFERENCES, PreferenceKeys
from megatron.config.section import Count, Fraction, NonNegative, Positive, Section, Step

MUON_BATCH = 2**26  # elements that a rank orthogonalises at a time


class OptimizerParams(Section):
    """The optimizer's own numbers."""

    lr: NonNegative = 1e-3
    """The peak learning rate. For tuning a loaded model, [the default is lower](training.md#the-default-rate)."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """Adam's decay rates, or Lion's, whose default is `[0.9, 0.99]`."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    momentum: Fraction | None = None
    """Momentum of SGD (default 0) and Muon (default 0.95)."""


class OptimizerChoice(Section):
    """An optimizer and its numbers."""

    type: Literal["adam", "fusedadam", "sgd", "muon", "lion"] = "adam"
    """In any letter case. `Adam` is AdamW. `FusedAdam` is apex's where that is installed, and otherwise `Adam`."""
    params: OptimizerParams = OptimizerParams()
    """The optimizer's own numbers."""


class OptimizerConfig(PreferenceKeys):
    """Optimizer"""

    optimizer: OptimizerChoice = OptimizerChoice()
    """The optimizer, as `{type: Adam, params: {lr: 1e-3}}`."""
    weight_decay: NonNegative = 0.1
    """Decay of everything but norms and biases."""
    gradient_clipping: NonNegative = 1.0
    """The largest global gradient norm. 0 turns clipping off."""
    train_impl: str = "normal"
    """What training minimises: `normal` is the next token's cross-entropy. `dpo`, `kto` and `rm` train on
    [preferences](preferences.md). `package.module:Class` is [an objective of your own](extending.md)."""
    objective_options: dict[str, JsonValue] = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for your own objective."""
    z_loss: NonNegative = 0.0
    """Weight of the squared log-partition, or of a reward model's squared scores. Reported losses leave it out."""

    @property
    def is_noiseless(self) -> bool:
        """Whether a training pass computes what a pass in evaluation does."""
        return self.disable_dropout and self.train_impl in PREFERENCES


class ScheduleConfig(Section):
    """Learning-rate schedule"""

    lr_decay_style: Literal["constant", "linear", "cosine", "exponential", "wsd"] = "linear"
    """The shape after warm-up. `wsd` holds the peak, then falls in a line to `min_lr`."""
    lr_decay_iters: Count | None = None
    """The step at which decay ends. By default `train_iters`."""
    lr_decay_fraction: Fraction | None = None
    """The same as a share of `train_iters`."""
    warmup: Fraction = 0.01
    """Warm-up as a share of the decay steps."""
    warmup_iters: Step | None = None
    """Warm-up in steps, in place of `warmup`."""
    cooldown_iters: Count | None = None
    """Go on from the loaded checkpoint for this many steps, while its rate falls to `min_lr`: a
    [cooldown](experiments.md#a-cooldown)."""
    wsd_decay_fraction: Fraction = 0.2
    """The closing share of the decay steps over which `wsd` falls."""
    min_lr: NonNegative = 0.0
    """The floor after warm-up."""
    override_lr_scheduler: bool = False
    """On resume, use the config's schedule even where the rate then jumps."""
    use_checkpoint_lr_scheduler: bool = False
    """On resume, use the checkpoint's schedule."""
