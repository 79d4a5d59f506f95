"""The keys of the tokenizer and of the training data, with the sequence length curriculum."""

import math
from bisect import bisect_left
from typing import Annotated, Literal

from pydantic import Field

from megatron.config.schema.base import (
    MAY_CHANGE_ON_RESUME,
    ActiveWhen,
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

TokenizerType = Literal[
    "GPT2BPETokenizer", "HFTokenizer", "HFGPT2Tokenizer", "SPMTokenizer", "CharLevelTokenizer", "TiktokenTokenizer"
]
TOKENIZER_FILE_KEYS = ("tokenizer_type", "vocab_file", "merge_file")
"""The keys that select a tokenizer. The other keys of `TokenizerConfig` modify it."""

SPLITS = ("train", "valid", "test")
DATASET_KINDS = ("data", "label_data", "neg_data", "neg_label_data", "reward_data")
"""The datasets that a source may have. `path_key` gives the key of each."""
# The suffixes of the token and label datasets that `deepy preprocess` writes.
TOKENS_SUFFIX = "_document"
LABELS_SUFFIX = "_label_document"

_NonBlank = Annotated[str, Field(pattern=r"\S")]


def _not_used_by_tokenizer(tokenizer: "TokenizerConfig") -> str:
    return f"not used by {tokenizer.tokenizer_type}"


_WITH_VOCAB_FILE = ActiveWhen(
    lambda tokenizer: tokenizer.tokenizer_type != "CharLevelTokenizer", _not_used_by_tokenizer
)
_WITH_MERGES = ActiveWhen(lambda tokenizer: tokenizer.tokenizer_type == "GPT2BPETokenizer", _not_used_by_tokenizer)
_WITHOUT_BLEND = ActiveWhen(
    lambda data: not data.train_data_paths, "datasets in lists are used whole, unless `blend_split` divides them"
)
_WITHOUT_DATA_PATH = ActiveWhen(lambda data: not data.data_path, "`data_path` is one dataset")
_WITH_BLEND_SPLIT = ActiveWhen(lambda data: data.blend_split, "`blend_split` is not set")
_WITH_GIVEN_WEIGHTS = ActiveWhen(
    lambda data: not data.weight_by_num_documents, "`weight_by_num_documents` replaces the weights"
)
_WITH_DERIVED_WEIGHTS = ActiveWhen(lambda data: data.weight_by_num_documents, "`weight_by_num_documents` is off")
_WITH_WHOLE_DOCUMENTS = ActiveWhen(lambda data: data.pack_impl != "packed", "`pack_impl` is packed")
_WITH_DOCUMENT_MASKING = ActiveWhen(lambda data: data.document_masking, "`document_masking` is off")
_WITH_CURRICULUM = ActiveWhen(lambda data: data.curriculum_learning.enabled, "its `enabled` is off")


class TokenizerConfig(Section):
    """Tokenizer"""

    tokenizer_type: TokenizerType = "GPT2BPETokenizer"
    """The kind of tokenizer. With a `vocab_file` and no `merge_file`, the default is `HFTokenizer`. If no tokenizer key
    is set, the loaded model's tokenizer is used."""
    vocab_file: Annotated[str | None, PathKind.LOCAL, _WITH_VOCAB_FILE] = None
    """The vocabulary file. For `HFTokenizer`, it may also be a folder, a hub id or a Deepy run. For
    `TiktokenTokenizer`, it is the name of an encoding."""
    merge_file: Annotated[str | None, PathKind.LOCAL, _WITH_MERGES] = None
    """The merges file of `GPT2BPETokenizer`."""
    chat_template: str | None = None
    """The tokenizer's chat template: `default`, a Jinja file, or a model's folder or hub id. Training adds any control
    tokens that the tokenizer lacks."""
    added_tokens: tuple[_NonBlank, ...] = ()
    """Texts to add to the tokenizer, each as one token. A loaded model gets new embedding rows for them."""


class CurriculumSchedule(Section):
    """The parameters of a curriculum's schedule."""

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
    """A sequence length curriculum, with the keys of DeepSpeed's curriculum learning."""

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
        """Return the sequence length of a step. Steps count from 1."""
        schedule = self.schedule_config
        if self.schedule_type == "fixed_discrete":
            stage = bisect_left(schedule.max_step, step)
            return min(schedule.difficulty[stage], seq_length)

        assert schedule.total_curriculum_step is not None
        final_length = min(self.max_difficulty or seq_length, seq_length)
        degree = schedule.root_degree if self.schedule_type == "fixed_root" else 1
        progress = (step / schedule.total_curriculum_step) ** (1 / degree)
        length = math.floor(progress * (final_length - self.min_difficulty) + self.min_difficulty)
        length -= length % schedule.difficulty_step
        return min(max(length, schedule.difficulty_step), final_length)

    def skipped_positions(self, steps: int, seq_length: int) -> int:
        """Return how many positions the curriculum cuts off one sample per step, summed over the first `steps`."""
        schedule = self.schedule_config
        # The length is constant once the schedule has ended, so only the steps up to there are summed one by one.
        last_growing_step = min(steps, max(schedule.total_curriculum_step or 0, *schedule.max_step, 0))
        trained = sum(self.length_at(step, seq_length) for step in range(1, last_growing_step + 1))
        trained += (steps - last_growing_step) * self.length_at(steps, seq_length)
        return steps * seq_length - trained


class DataConfig(PreferenceDataKeys):
    """Data"""

    seq_length: Annotated[Count | None, Limit(2**27), MAY_CHANGE_ON_RESUME, ReadBy.INFERENCE, ReadBy.DOCTOR] = None
    """The sequence length: the number of tokens in a training sample."""
    data_path: DataPath = None
    """The dataset: a `.bin/.idx` prefix, or raw text, which is tokenised once and cached. `split` divides it into
    training, validation and test data."""
    split: Annotated[str, MAY_CHANGE_ON_RESUME, _WITHOUT_BLEND] = "969, 30, 1"
    """The proportions of the documents in `data_path` that go to training, validation and test."""
    text_split: Annotated[Literal["file", "line", "blank-line"], MAY_CHANGE_ON_RESUME] = "file"
    """What counts as one document when a data path names a plain text file."""
    train_data_paths: DataPaths = None
    """The training datasets to blend, in place of `data_path`."""
    valid_data_paths: HeldOutDataPaths = None
    """The validation datasets."""
    test_data_paths: HeldOutDataPaths = None
    """The test datasets."""
    train_data_weights: Annotated[tuple[NonNegative, ...] | None, MAY_CHANGE_ON_RESUME, _WITH_GIVEN_WEIGHTS] = None
    """The sampling weight of each training dataset in the blend. By default they are equal."""
    valid_data_weights: Annotated[tuple[NonNegative, ...] | None, Affects.EVALUATION, _WITH_GIVEN_WEIGHTS] = None
    """The sampling weight of each validation dataset."""
    test_data_weights: Annotated[tuple[NonNegative, ...] | None, Affects.EVALUATION, _WITH_GIVEN_WEIGHTS] = None
    """The sampling weight of each test dataset."""
    blend_split: Annotated[str | None, MAY_CHANGE_ON_RESUME] = None
    """The proportions of each training dataset's documents that go to training, validation and test, in the same form
    as `split`."""
    train_data_names: Annotated[tuple[_NonBlank, ...] | None, Affects.EVALUATION, _WITH_BLEND_SPLIT] = None
    """The name in the metrics of each dataset that `blend_split` divides. By default its path."""
    valid_data_names: Annotated[tuple[_NonBlank, ...] | None, Affects.EVALUATION] = None
    """The name in the metrics of each validation dataset."""
    test_data_names: Annotated[tuple[_NonBlank, ...] | None, Affects.EVALUATION] = None
    """The name in the metrics of each test dataset."""
    weight_by_num_documents: Annotated[bool, MAY_CHANGE_ON_RESUME, _WITHOUT_DATA_PATH] = False
    """Derive the sampling weights from the datasets' document counts."""
    weighted_sampler_alpha: Annotated[NonNegative, MAY_CHANGE_ON_RESUME, _WITH_DERIVED_WEIGHTS] = 1.0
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
    allow_chopped: Annotated[bool, MAY_CHANGE_ON_RESUME, _WITH_WHOLE_DOCUMENTS] = True
    """When samples hold whole documents, truncate a document that is too long. With `false`, it is dropped."""
    document_masking: Annotated[bool, ReadBy.DOCTOR] = False
    """Mask attention between the documents in a sample, and restart positions at each document. It is on by default
    when training packs whole examples."""
    document_boundaries: Annotated[Literal["index", "eod"], _WITH_DOCUMENT_MASKING] = "index"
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
    curriculum_learning: Annotated[Curriculum, _WITH_CURRICULUM] = Curriculum()
    """A [sequence length curriculum](training.md#sequence-length-curriculum): early steps train on only the start of
    each sample."""
    num_workers: Annotated[Step, Limit(2**10), Affects.NOTHING] = 2
    """The number of data loader processes per rank."""
    data_cache_dir: Annotated[str | None, PathKind.LOCAL, Affects.NOTHING] = None
    """The cache folder for sample indexes and tokenised text. By default `$DEEPY_CACHE`, or else `~/.cache/deepy`."""

    def source_split(self, split: str) -> str:
        """Return the split whose lists of paths, weights and names `split` reads.

        Under `blend_split`, a split without datasets of its own takes a part of the training datasets.
        """
        if self.blend_split and not getattr(self, f"{split}_data_paths"):
            return "train"
        return split

    def split_proportions(self, split: str) -> str | None:
        """Return the proportions by which the datasets of `split` are divided, or None if they are used whole."""
        if self.data_path:
            return self.split
        if self.source_split(split) == "train":
            return self.blend_split
        return None


def path_key(split: str | None, kind: str) -> str:
    """Return the key that holds a split's list of datasets of one kind, such as `neg_train_label_data_paths`.

    With no split, return the key of the single dataset that the key `split` divides, such as `neg_label_data_path`.
    """
    if not split:
        return f"{kind}_path"
    prefix = "neg_" if kind.startswith("neg_") else ""
    return f"{prefix}{split}_{kind.removeprefix(prefix)}_paths"


def tokenizer_config(kind: TokenizerType | None, vocab_file: str | None, merge_file: str | None) -> TokenizerConfig:
    """Return a tokenizer's config. If `kind` is None, the files imply it, by the same rule for configs and flags."""
    if not kind:
        kind = "GPT2BPETokenizer" if merge_file else "HFTokenizer"
    return TokenizerConfig(tokenizer_type=kind, vocab_file=vocab_file, merge_file=merge_file)
