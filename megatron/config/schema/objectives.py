"""The training objectives: one `ObjectiveSpec` for each value of `train_impl`, and the keys that only they read.

Validation, planning, data loading, checkpoints and scoring all ask the spec what an objective needs, and never compare
`train_impl` with a name. The losses are in `megatron/objectives/`, which needs torch, so a spec names its class by an
import string. To add an objective, write its class there and add a row to `_ROWS`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from megatron.config.schema.base import (
    ActiveWhen,
    DataPath,
    DataPaths,
    HeldOutDataPaths,
    NonNegative,
    Positive,
    Section,
)

DEFAULT_OBJECTIVE = "normal"
DEFAULT_BETA = 0.1

# Values for `ObjectiveSpec.datasets`. Each kind of dataset has its own path keys, such as `neg_data_path`.
PAIRS = ("label_data", "neg_data", "neg_label_data")
"""A sample is a chosen and a rejected response to one prompt."""
REWARDED_EXAMPLES = ("label_data", "reward_data")
"""A sample is one response with a reward."""

REFERENCE_MODEL = "reference"
"""A value for `ObjectiveSpec.frozen_models`: the model that the run started from."""

# Suffixes of the datasets that `deepy preprocess` writes for these objectives.
CHOSEN_SUFFIX = "_chosen_document"
REJECTED_SUFFIX = "_rejected_document"
REWARDS_SUFFIX = "_reward_document"
RECORD_SUFFIX = ".reference.json"
"""The suffix of the file that records which model and data a dataset of precomputed log-probabilities came from."""


@dataclass(frozen=True, kw_only=True)
class ObjectiveSpec:
    """What the rest of Deepy needs to know about an objective. The defaults describe a loss on plain text."""

    name: str
    """The value of `train_impl`."""
    class_path: str
    """The subclass of `Objective` that computes the loss, as `module:Class`."""
    label: str | None = None
    """What a model's training history and model card call the objective. By default its name."""

    datasets: tuple[str, ...] = ()
    """The datasets that must accompany each dataset of tokens: none, `PAIRS` or `REWARDED_EXAMPLES`."""
    frozen_models: tuple[str, ...] = ()
    """The frozen models that the loss runs. So far only `REFERENCE_MODEL` is loaded, saved and counted in memory."""
    loss_per_token: bool = True
    """False if the loss belongs to a whole sample. There is then no loss by position, and no MFU."""
    has_score_head: bool = False
    """Whether the LM head is replaced by a head that outputs one score, as in a reward model."""

    keys: tuple[str, ...] = ()
    """The config keys that it reads and other objectives do not. Under those, a notice says that they are ignored."""
    refused_keys: Mapping[str, str] = field(default_factory=dict)
    """Config keys that it cannot honour, each with the error message."""
    beta_key: str | None = None
    """The key whose value scales a log-probability ratio into a reward. `deepy score` uses the same scale."""
    supports_z_loss: bool = False
    """Whether the class applies `z_loss`. Otherwise that key is refused."""
    finetune_lr: float = 2e-5
    """Adam's default peak learning rate for full fine-tuning of a loaded model. docs/training.md lists these."""
    runs_in_neox: bool = False
    """Whether GPT-NeoX can train it. A GPT-NeoX config on a GPT-NeoX checkpoint then keeps GPT-NeoX's defaults."""

    @property
    def is_custom(self) -> bool:
        """Whether `train_impl` names a user's class instead of a row of the table."""
        return self.name not in OBJECTIVES

    @property
    def reads_whole_examples(self) -> bool:
        """Whether each row is one example with its own labels, which must not be packed, masked or shortened."""
        return bool(self.datasets)

    @property
    def is_pairwise(self) -> bool:
        return "neg_data" in self.datasets

    @property
    def rows_per_sample(self) -> int:
        """The number of rows of each sample that go through the forward and backward pass."""
        return 2 if self.is_pairwise else 1

    def uses_reference(self, settings: Mapping[str, Any]) -> bool:
        """Return whether the loss compares with a reference model, held or precomputed, under these flat keys."""
        is_reference_free = "dpo_reference_free" in self.keys and settings.get("dpo_reference_free")
        return REFERENCE_MODEL in self.frozen_models and not is_reference_free


_ROWS = (
    ObjectiveSpec(
        name=DEFAULT_OBJECTIVE,
        class_path="megatron.objectives.cross_entropy:CrossEntropy",
        label="next token",
        supports_z_loss=True,
        runs_in_neox=True,
    ),
    ObjectiveSpec(
        name="dpo",
        class_path="megatron.objectives.preference:DPO",
        datasets=PAIRS,
        frozen_models=(REFERENCE_MODEL,),
        loss_per_token=False,
        keys=("dpo_beta", "dpo_reference_free", "precompute_model_name", "disable_dropout"),
        beta_key="dpo_beta",
        finetune_lr=1e-6,
    ),
    ObjectiveSpec(
        name="rm",
        class_path="megatron.objectives.preference:RewardModel",
        datasets=PAIRS,
        loss_per_token=False,
        has_score_head=True,
        keys=("disable_dropout",),
        refused_keys={"log_sample_prompts": "a reward model writes no text. Remove `log_sample_prompts`."},
        supports_z_loss=True,
        finetune_lr=1e-5,
        runs_in_neox=True,
    ),
    ObjectiveSpec(
        name="kto",
        class_path="megatron.objectives.preference:KTO",
        datasets=REWARDED_EXAMPLES,
        frozen_models=(REFERENCE_MODEL,),
        loss_per_token=False,
        keys=("kto_beta", "kto_desirable_weight", "kto_undesirable_weight", "kto_own_baseline", "disable_dropout"),
        refused_keys={
            "precompute_model_name": (
                "KTO also asks the reference about responses to other prompts, which cannot be precomputed. Remove "
                "`precompute_model_name`. With `lora_rank`, the reference takes next to no memory."
            )
        },
        beta_key="kto_beta",
        finetune_lr=1e-6,
    ),
)
OBJECTIVES = {spec.name: spec for spec in _ROWS}

_CUSTOM = ObjectiveSpec(name="", class_path="megatron.objectives.custom:CustomObjective", keys=("objective_options",))

# Why a key is ignored, where a list of the objectives that read it would not say so.
_INACTIVE_REASONS = {
    "objective_options": "`train_impl` names no class",
    "disable_dropout": "only for training on preferences",
}


def objective_spec(train_impl: object) -> ObjectiveSpec:
    """Return the spec for a value of `train_impl`, from a config or from a checkpoint's settings.

    None stands for the default. A name that is not in the table is taken for a user's class.
    """
    name = DEFAULT_OBJECTIVE if train_impl is None else str(train_impl)
    if name in OBJECTIVES:
        return OBJECTIVES[name]
    return replace(_CUSTOM, name=name)


def cite_objectives(condition: Callable[[ObjectiveSpec], bool]) -> str:
    """Name the objectives that meet a condition, for a message: "`train_impl: dpo` or `rm`"."""
    return _cite([spec for spec in OBJECTIVES.values() if condition(spec)])


def _cite(specs: list[ObjectiveSpec]) -> str:
    names = "` or `".join(spec.name for spec in specs)
    return f"`train_impl: {names}`"


def inactive_objective_keys(objective: ObjectiveSpec) -> Iterator[tuple[str, str]]:
    """Yield each key that only other objectives read, with the reason to give for ignoring it."""
    readers: dict[str, list[ObjectiveSpec]] = {}
    for spec in (_CUSTOM, *OBJECTIVES.values()):
        for key in spec.keys:
            readers.setdefault(key, []).append(spec)
    for key, specs in readers.items():
        if key in objective.keys:
            continue
        if key in _INACTIVE_REASONS:
            yield key, _INACTIVE_REASONS[key]
        else:
            yield key, f"only for {_cite(specs)}"


class ObjectiveKeys(Section):
    """The objectives' own keys, which OptimizerConfig inherits. Each must be in the `keys` of the rows that read it."""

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
    """The data keys for pairs and rewards, which DataConfig inherits. The usual keys name the chosen responses."""

    dataset_impl: Literal["gpt2", "pairwise"] = "gpt2"
    """Whether a sample is one sequence (`gpt2`) or a preference pair (`pairwise`). It follows from `train_impl`."""
    neg_data_path: DataPath = None
    """The rejected responses of the preference pairs in `data_path`. By default, the dataset that `deepy preprocess`
    wrote with it."""
    neg_train_data_paths: DataPaths = None
    """The rejected responses of each training dataset."""
    neg_valid_data_paths: HeldOutDataPaths = None
    """The rejected responses of each validation dataset."""
    neg_test_data_paths: HeldOutDataPaths = None
    """The rejected responses of each test dataset."""
    neg_label_data_path: DataPath = None
    """The label dataset of `neg_data_path`. By default, the one that was written with it."""
    neg_train_label_data_paths: DataPaths = None
    """The label dataset of each entry of `neg_train_data_paths`."""
    neg_valid_label_data_paths: HeldOutDataPaths = None
    """The label dataset of each entry of `neg_valid_data_paths`."""
    neg_test_label_data_paths: HeldOutDataPaths = None
    """The label dataset of each entry of `neg_test_data_paths`."""
    reward_data_path: DataPath = None
    """For KTO: the dataset that holds a reward for each example in `data_path`. By default, the one that was written
    with it."""
    train_reward_data_paths: DataPaths = None
    """The reward dataset of each training dataset."""
    valid_reward_data_paths: HeldOutDataPaths = None
    """The reward dataset of each validation dataset."""
    test_reward_data_paths: HeldOutDataPaths = None
    """The reward dataset of each test dataset."""
    precompute_model_name: str | None = None
    """For DPO: read the reference model's precomputed log-probabilities from `<dataset>_<this name>`, instead of
    holding that model in memory. `text_gen_type: precompute` writes them."""
    precompute_model_id: Annotated[
        str | None, ActiveWhen(lambda data: data.precompute_model_name, "`precompute_model_name` is not set")
    ] = None
    """The id of the model that the precomputed log-probabilities must come from. By default, that of the run's initial
    model."""
