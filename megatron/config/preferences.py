"""The keys of training on preferences: DPO, KTO and reward models."""

from typing import Literal

from megatron.config.section import NonNegative, Positive, Section

DEFAULT_BETA = 0.1
RECORD_END = ".reference.json"
"""After the prefix of precomputed log-probabilities, it names the file that says what they were computed from."""
PAIRWISE = ("dpo", "rm")
PREFERENCES = (*PAIRWISE, "kto")
"""The values of `train_impl` under which a sample is one pair, or one example with a reward."""


class PreferenceKeys(Section):
    """A part of OptimizerConfig."""

    dpo_beta: Positive = DEFAULT_BETA
    """How strongly DPO holds the model to its reference."""
    dpo_reference_free: bool = False
    """Take all of the reference's log-probabilities as 0."""
    kto_beta: Positive = DEFAULT_BETA
    """How strongly KTO holds the model to its reference."""
    kto_desirable_weight: NonNegative = 1.0
    """KTO's weight of an example whose reward is above 0."""
    kto_undesirable_weight: NonNegative = 1.0
    """KTO's weight of the others."""
    kto_own_baseline: bool = False
    """Take KTO's baseline from the step's own examples, in place of prompts with other examples' responses."""
    disable_dropout: bool = True
    """`dpo`, `kto` and `rm` train without [noise](preferences.md#noise): dropout, router jitter, Sinkhorn and FP8."""


class PreferenceDataKeys(Section):
    """A part of DataConfig. The usual data keys name the chosen responses."""

    dataset_impl: Literal["gpt2", "pairwise"] = "gpt2"
    """Whether a sample is a pair. It follows from `train_impl`."""
    neg_data_path: str | None = None
    """The rejected side of `data_path`'s pairs. By default the one that `deepy preprocess` wrote with it."""
    neg_train_data_paths: tuple[str, ...] | None = None
    """The same for each training dataset."""
    neg_valid_data_paths: tuple[str, ...] | None = None
    """The same for validation."""
    neg_test_data_paths: tuple[str, ...] | None = None
    """The same for test."""
    neg_label_data_path: str | None = None
    """The labels of `neg_data_path`. By default those that were written with it."""
    neg_train_label_data_paths: tuple[str, ...] | None = None
    """The same for each training dataset."""
    neg_valid_label_data_paths: tuple[str, ...] | None = None
    """The same for validation."""
    neg_test_label_data_paths: tuple[str, ...] | None = None
    """The same for test."""
    reward_data_path: str | None = None
    """For KTO, a reward for each of `data_path`'s examples. By default those that were written with it."""
    train_reward_data_paths: tuple[str, ...] | None = None
    """The same for each training dataset."""
    valid_reward_data_paths: tuple[str, ...] | None = None
    """The same for validation."""
    test_reward_data_paths: tuple[str, ...] | None = None
    """The same for test."""
    precompute_model_name: str | None = None
    """DPO reads the reference's log-probabilities from `<dataset>_<this name>`, and holds no reference in memory.
    `text_gen_type: precompute` writes them."""
    precompute_model_id: str | None = None
    """The id of the model that those files must come from. By default that of the model which the run starts as."""
