"""The keys of training on preferences: DPO, KTO and reward models."""

from typing import Literal

from megatron.config.schema.base import NonNegative, Positive, Section

DEFAULT_BETA = 0.1
RECORD_END = ".reference.json"
"""After the prefix of precomputed log-probabilities, it names the file that says what they were computed from."""
PAIRWISE = ("dpo", "rm")
PREFERENCES = (*PAIRWISE, "kto")
"""The values of `train_impl` under which a sample is one pair, or one example with a reward."""


class PreferenceKeys(Section):
    """A part of OptimizerConfig."""

    dpo_beta: Positive = DEFAULT_BETA
    """DPO's beta. A higher value keeps the model closer to the reference model."""
    dpo_reference_free: bool = False
    """Reference-free DPO: treat all of the reference model's log-probabilities as 0."""
    kto_beta: Positive = DEFAULT_BETA
    """KTO's beta. A higher value keeps the model closer to the reference model."""
    kto_desirable_weight: NonNegative = 1.0
    """KTO's loss weight for desirable examples, whose reward is above 0."""
    kto_undesirable_weight: NonNegative = 1.0
    """KTO's loss weight for undesirable examples, whose reward is 0 or less."""
    kto_own_baseline: bool = False
    """Estimate KTO's KL baseline from the step's own examples, instead of from prompts paired with other examples'
    responses."""
    disable_dropout: bool = True
    """For `dpo`, `kto` and `rm`: disable the [sources of noise](preferences.md#noise), which are dropout, router
    jitter, Sinkhorn routing and FP8."""


class PreferenceDataKeys(Section):
    """A part of DataConfig. The usual data keys name the chosen responses."""

    dataset_impl: Literal["gpt2", "pairwise"] = "gpt2"
    """Whether a sample is one sequence (`gpt2`) or a preference pair (`pairwise`). It follows from `train_impl`."""
    neg_data_path: str | None = None
    """The rejected responses of the preference pairs in `data_path`. By default, the dataset that `deepy preprocess`
    wrote with it."""
    neg_train_data_paths: tuple[str, ...] | None = None
    """The rejected responses of each training dataset."""
    neg_valid_data_paths: tuple[str, ...] | None = None
    """The rejected responses of each validation dataset."""
    neg_test_data_paths: tuple[str, ...] | None = None
    """The rejected responses of each test dataset."""
    neg_label_data_path: str | None = None
    """The label dataset of `neg_data_path`. By default, the one that was written with it."""
    neg_train_label_data_paths: tuple[str, ...] | None = None
    """The label dataset of each entry of `neg_train_data_paths`."""
    neg_valid_label_data_paths: tuple[str, ...] | None = None
    """The label dataset of each entry of `neg_valid_data_paths`."""
    neg_test_label_data_paths: tuple[str, ...] | None = None
    """The label dataset of each entry of `neg_test_data_paths`."""
    reward_data_path: str | None = None
    """For KTO: the dataset that holds a reward for each example in `data_path`. By default, the one that was written
    with it."""
    train_reward_data_paths: tuple[str, ...] | None = None
    """The reward dataset of each training dataset."""
    valid_reward_data_paths: tuple[str, ...] | None = None
    """The reward dataset of each validation dataset."""
    test_reward_data_paths: tuple[str, ...] | None = None
    """The reward dataset of each test dataset."""
    precompute_model_name: str | None = None
    """For DPO: read the reference model's precomputed log-probabilities from `<dataset>_<this name>`, instead of
    holding that model in memory. `text_gen_type: precompute` writes them."""
    precompute_model_id: str | None = None
    """The id of the model that the precomputed log-probabilities must come from. By default, that of the run's initial
    model."""
