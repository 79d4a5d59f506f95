"""The sequence-length curriculum: early steps train on the beginnings of their samples.

What is trained on.

The one rule, for configs and flags, by which a tokenizer's files imply its type.
"""

import math
from typing import Annotated, Literal

from pydantic import Field

from megatron.config.schema.base import (
    MAY_CHANGE_ON_RESUME,
    Affects,
    Count,
    DataPath,
    DataPaths,
    HeldOutDataPaths,
    Limit,
    NonNegative,
    PathKind,
    Positive,
    ReadBy,
    Section,
    Step,
)
from megatron.config.schema.objectives import PreferenceDataKeys


class CurriculumSchedule(Section):
    """How the length grows."""

    total_curriculum_step: Count | None = None
    """The step at which the sequence length reaches `max_difficulty`."""
    difficulty_step: Count = 8
    """The sequence length is rounded down to a multiple of this."""
    root_degree: Positive = 2
    """For `fixed_root`: the sequence length grows as this root of the step."""
    difficulty: tuple[Count, ...] = ()
    """For `fixed_discrete`: the sequence length of each stage."""
    max_step: tuple[Count, ...] = ()
    """For `fixed_discrete`: the last step of each stage except the final one."""


class Curriculum(Section):
    """A sequence length that grows with the step."""

    enabled: bool = False
    """Enable the curriculum."""
    curriculum_type: Literal["seqlen"] = "seqlen"
    """The quantity that grows. Only the sequence length is supported."""
    min_difficulty: Count = 64
    """The initial sequence length."""
    max_difficulty: Count | None = None
    """The final sequence length. By default `seq_length`."""
    schedule_type: Literal["fixed_linear", "fixed_root", "fixed_discrete"] = "fixed_linear"
    """How the sequence length grows: linearly, as a root of the step, or in listed stages."""
    schedule_config: CurriculumSchedule = CurriculumSchedule()
    """The parameters of the curriculum's schedule."""

    def length_at(self, step: int, seq_length: int) -> int:
        """Steps count from 1."""
        numbers, largest = self.schedule_config, min(self.max_difficulty or seq_length, seq_length)
        if self.schedule_type == "fixed_discrete":
            return min(numbers.difficulty[sum(step > last for last in numbers.max_step)], seq_length)
        assert numbers.total_curriculum_step is not None
        degree = numbers.root_degree if self.schedule_type == "fixed_root" else 1
        grown = (step / numbers.total_curriculum_step) ** (1 / degree)
        length = math.floor(grown * (largest - self.min_difficulty) + self.min_difficulty)
        return min(max(length - length % numbers.difficulty_step, numbers.difficulty_step), largest)

    def skipped_positions(self, steps: int, seq_length: int) -> int:
        """How many positions of one sample a step the first so many steps have left out."""
        numbers = self.schedule_config
        growing = min(steps, max(numbers.total_curriculum_step or 0, *numbers.max_step, 0))
        settled = (steps - growing) * self.length_at(steps, seq_length)
        return steps * seq_length - settled - sum(self.length_at(step, seq_length) for step in range(1, growing + 1))


TokenizerType = Literal[
    "GPT2BPETokenizer", "HFTokenizer", "HFGPT2Tokenizer", "SPMTokenizer", "CharLevelTokenizer", "TiktokenTokenizer"
]
_Name = Annotated[str, Field(pattern=r"\S")]
SPLITS = ("train", "valid", "test")
DATASET_KINDS = ("data", "label_data", "neg_data", "neg_label_data", "reward_data")
TOKENS_SUFFIX, LABELS_SUFFIX = "_document", "_label_document"


def path_key(split: str | None, kind: str) -> str:
    """The key of a kind of dataset, such as `neg_label_data`: a split's list, or the one that `split` divides."""
    side = "neg_" * kind.startswith("neg_")
    return f"{side}{split}_{kind.removeprefix(side)}_paths" if split else f"{kind}_path"


class TokenizerConfig(Section):
    """Tokenizer"""

    tokenizer_type: TokenizerType = "GPT2BPETokenizer"
    """The kind of tokenizer. With a `vocab_file` and no `merge_file`, the default is `HFTokenizer`. If no tokenizer key
    is set, the loaded model's tokenizer is used."""
    vocab_file: Annotated[str | None, PathKind.LOCAL] = None
    """The vocabulary file. For `HFTokenizer`, it may also be a folder, a hub id or a Deepy run. For
    `TiktokenTokenizer`, it is the name of an encoding."""
    merge_file: Annotated[str | None, PathKind.LOCAL] = None
    """The merges file of `GPT2BPETokenizer`."""
    chat_template: str | None = None
    """The tokenizer's chat template: `default`, a Jinja file, or a model's folder or hub id. Training adds any control
    tokens that the tokenizer lacks."""
    added_tokens: tuple[Annotated[str, Field(pattern=r"\S")], ...] = ()
    """Texts to add to the tokenizer, each as one token. A loaded model gets new embedding rows for them."""


class DataConfig(PreferenceDataKeys):
    """Data"""

    seq_length: Annotated[Count | None, Limit(2**27), MAY_CHANGE_ON_RESUME, ReadBy.INFERENCE, ReadBy.DOCTOR] = None
    """The sequence length: the number of tokens in a training sample."""
    data_path: DataPath = None
    """The dataset: a `.bin/.idx` prefix, or raw text, which is tokenised once and cached. `split` divides it into
    training, validation and test data."""
    split: Annotated[str, MAY_CHANGE_ON_RESUME] = "969, 30, 1"
    """The proportions of the documents in `data_path` that go to training, validation and test."""
    text_split: Annotated[Literal["file", "line", "blank-line"], MAY_CHANGE_ON_RESUME] = "file"
    """What counts as one document when a data path names a plain text file."""
    train_data_paths: DataPaths = None
    """The training datasets to blend, in place of `data_path`."""
    valid_data_paths: HeldOutDataPaths = None
    """The validation datasets."""
    test_data_paths: HeldOutDataPaths = None
    """The test datasets."""
    train_data_weights: Annotated[tuple[NonNegative, ...] | None, MAY_CHANGE_ON_RESUME] = None
    """The sampling weight of each training dataset in the blend. By default they are equal."""
    valid_data_weights: Annotated[tuple[NonNegative, ...] | None, Affects.EVALUATION] = None
    """The sampling weight of each validation dataset."""
    test_data_weights: Annotated[tuple[NonNegative, ...] | None, Affects.EVALUATION] = None
    """The sampling weight of each test dataset."""
    blend_split: Annotated[str | None, MAY_CHANGE_ON_RESUME] = None
    """The proportions of each training dataset's documents that go to training, validation and test, in the same form
    as `split`."""
    train_data_names: Annotated[tuple[_Name, ...] | None, Affects.EVALUATION] = None
    """The name in the metrics of each dataset that `blend_split` divides. By default its path."""
    valid_data_names: Annotated[tuple[_Name, ...] | None, Affects.EVALUATION] = None
    """The name in the metrics of each validation dataset."""
    test_data_names: Annotated[tuple[_Name, ...] | None, Affects.EVALUATION] = None
    """The name in the metrics of each test dataset."""
    weight_by_num_documents: Annotated[bool, MAY_CHANGE_ON_RESUME] = False
    """Derive the sampling weights from the datasets' document counts."""
    weighted_sampler_alpha: Annotated[NonNegative, MAY_CHANGE_ON_RESUME] = 1.0
    """With `weight_by_num_documents`, a dataset that holds a fraction p of the documents gets the weight p^alpha (1 -
    p)."""
    label_data_path: DataPath = None
    """The label dataset of `data_path`, which gives the loss mask: tokens labelled -100 do not count in the loss. By
    default, the one that `deepy preprocess` wrote with the examples. Set it to the value of `data_path` to count every
    token."""
    train_label_data_paths: Annotated[tuple[str | None, ...] | None, PathKind.DATASET] = None
    """The label dataset of each training dataset. A null entry takes the default."""
    valid_label_data_paths: Annotated[tuple[str | None, ...] | None, PathKind.DATASET, Affects.EVALUATION] = None
    """The label dataset of each validation dataset."""
    test_label_data_paths: Annotated[tuple[str | None, ...] | None, PathKind.DATASET, Affects.EVALUATION] = None
    """The label dataset of each test dataset."""
    pack_impl: Annotated[Literal["packed", "pack_until_overflow", "unpacked", "auto"], MAY_CHANGE_ON_RESUME] = "packed"
    """The sequence packing method. `packed` concatenates the documents and cuts the stream into samples.
    `pack_until_overflow` packs whole documents. `unpacked` pads each document. `auto` keeps the examples that `deepy
    preprocess` wrote whole, and cuts plain text. A run that has such examples defaults to `auto`."""
    allow_chopped: Annotated[bool, MAY_CHANGE_ON_RESUME] = True
    """When samples hold whole documents, truncate a document that is too long. With `false`, it is dropped."""
    document_masking: Annotated[bool, ReadBy.DOCTOR] = False
    """Mask attention between the documents in a sample, and restart positions at each document. It is on by default
    when training packs whole examples."""
    document_boundaries: Literal["index", "eod"] = "index"
    """Where `document_masking` finds document boundaries. `index` reads them from the dataset's index. `eod` puts one
    after each end-of-document token, as GPT-NeoX's `reset_attention_mask` does, and the next document's first token
    then counts in the loss."""
    sample_order_version: Literal[1, 2] = 2
    """The version of the rules by which a new run reads its data. 1 selects the rules of the first release. A sweep
    that was started with that release sets 1 itself."""
    allow_data_overlap: Annotated[bool, Affects.NOTHING] = False
    """Allow the validation or test data to include documents that are also trained on."""
    allow_mixed_templates: Annotated[bool, Affects.NOTHING] = False
    """Allow training on examples with different chat templates or EOS tokens. The model keeps the first template."""
    allow_untaught_tokens: Annotated[bool, Affects.NOTHING] = False
    """Allow a token in `added_tokens` even though no dataset was made with it, so that the run cannot learn it."""
    eod_mask_loss: bool = False
    """Mask the loss at positions whose input is the end-of-document token."""
    curriculum_learning: Curriculum = Curriculum()
    """A [sequence length curriculum](training.md#sequence-length-curriculum): early steps train on only the start of
    each sample."""
    num_workers: Annotated[Step, Limit(2**10), Affects.NOTHING] = 2
    """The number of data loader processes per rank."""
    data_cache_dir: Annotated[str | None, PathKind.LOCAL, Affects.NOTHING] = None
    """The cache folder for sample indexes and tokenised text. By default `$DEEPY_CACHE`, or else `~/.cache/deepy`."""

    def source_split(self, split: str) -> str:
        """The split whose paths, weights and names this one reads."""
        return "train" if self.blend_split and not getattr(self, f"{split}_data_paths") else split

    def split_proportions(self, split: str) -> str | None:
        """The shares by which this split's datasets are divided. None where they are used whole."""
        return self.split if self.data_path else self.blend_split if self.source_split(split) == "train" else None


TOKENIZER_FILE_KEYS = ("tokenizer_type", "vocab_file", "merge_file")
"""They name a tokenizer. The section's other keys add to one."""


def tokenizer_config(kind: TokenizerType | None, vocab_file: str | None, merge_file: str | None) -> TokenizerConfig:
    implied: TokenizerType = "GPT2BPETokenizer" if merge_file else "HFTokenizer"
    return TokenizerConfig(tokenizer_type=kind or implied, vocab_file=vocab_file, merge_file=merge_file)
