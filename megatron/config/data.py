"""What is trained on."""

from typing import Annotated, Literal

from pydantic import Field

from megatron.config.curriculum import Curriculum
from megatron.config.preferences import PreferenceDataKeys
from megatron.config.section import Count, NonNegative, Section, Step

TokenizerType = Literal[
    "GPT2BPETokenizer", "HFTokenizer", "HFGPT2Tokenizer", "SPMTokenizer", "CharLevelTokenizer", "TiktokenTokenizer"
]
_Name = Annotated[str, Field(pattern=r"\S")]
SPLITS = ("train", "valid", "test")
DATASET_KINDS = ("data", "label_data", "neg_data", "neg_label_data", "reward_data")
TOKENS_END, LABELS_END = "_document", "_label_document"


def path_key(split: str | None, kind: str) -> str:
    """The key of a kind of dataset, such as `neg_label_data`: a split's list, or the one that `split` divides."""
    side = "neg_" * kind.startswith("neg_")
    return f"{side}{split}_{kind.removeprefix(side)}_paths" if split else f"{kind}_path"


class TokenizerConfig(Section):
    """Tokenizer"""

    tokenizer_type: TokenizerType = "GPT2BPETokenizer"
    """The kind of tokenizer. With `vocab_file` and no `merge_file`, the default is `HFTokenizer`. With no tokenizer
    keys at all, a loaded model's own is used."""
    vocab_file: str | None = None
    """The vocabulary file. For `HFTokenizer` also a folder, a hub id or a Deepy run; for `TiktokenTokenizer` an
    encoding's name."""
    merge_file: str | None = None
    """The merges file of `GPT2BPETokenizer`."""
    chat_template: str | None = None
    """A chat template for the tokenizer: `default`, a Jinja file, or a model's folder or hub id. Training adds the
    control tokens that are lacking."""
    added_tokens: tuple[Annotated[str, Field(pattern=r"\S")], ...] = ()
    """Texts that each become one token. A loaded model gets new rows for them."""


class DataConfig(PreferenceDataKeys):
    """Data"""

    seq_length: Count | None = None
    """Tokens per training sample."""
    data_path: str | None = None
    """A `.bin/.idx` prefix, or raw text that is tokenised once into the cache. `split` divides it."""
    split: str = "969, 30, 1"
    """Shares of `data_path`'s documents for training, validation and test."""
    text_split: Literal["file", "line", "blank-line"] = "file"
    """What makes one document when a data path names a plain text file."""
    train_data_paths: tuple[str, ...] | None = None
    """Training datasets, blended. In place of `data_path`."""
    valid_data_paths: tuple[str, ...] | None = None
    """Validation datasets."""
    test_data_paths: tuple[str, ...] | None = None
    """Test datasets."""
    train_data_weights: tuple[NonNegative, ...] | None = None
    """Share of samples from each training dataset. By default equal."""
    valid_data_weights: tuple[NonNegative, ...] | None = None
    """The same for validation."""
    test_data_weights: tuple[NonNegative, ...] | None = None
    """The same for test."""
    blend_split: str | None = None
    """Shares of each training dataset's documents for training, validation and test, written as `split` is."""
    train_data_names: tuple[_Name, ...] | None = None
    """What metrics call each dataset that `blend_split` divides. By default its path."""
    valid_data_names: tuple[_Name, ...] | None = None
    """The same for each validation dataset."""
    test_data_names: tuple[_Name, ...] | None = None
    """The same for test."""
    weight_by_num_documents: bool = False
    """Derive the weights from the datasets' document counts."""
    weighted_sampler_alpha: NonNegative = 1.0
    """With p a dataset's share of documents, its weight is p^alpha (1 - p)."""
    label_data_path: str | None = None
    """The label dataset of `data_path`. Tokens labelled -100 do not count. By default the one that `deepy preprocess`
    wrote with its examples. Give `data_path` again to count all."""
    train_label_data_paths: tuple[str | None, ...] | None = None
    """The label dataset of each training dataset, or null for the default."""
    valid_label_data_paths: tuple[str | None, ...] | None = None
    """The same for validation."""
    test_label_data_paths: tuple[str | None, ...] | None = None
    """The same for test."""
    pack_impl: Literal["packed", "pack_until_overflow", "unpacked", "auto"] = "packed"
    """Cut one stream of documents into samples, pack whole documents, or pad each document. `auto` keeps the examples
    that `deepy preprocess` wrote whole and cuts plain text. It is the default of a run that has such examples."""
    allow_chopped: bool = True
    """When samples hold whole documents: cut one that is too long (true) or leave it out (false)."""
    document_masking: bool = False
    """No attention across documents in a sample, and positions restart in each. On by default where training packs
    whole examples."""
    document_boundaries: Literal["index", "eod"] = "index"
    """Where `document_masking` finds them. `eod` is GPT-NeoX's `reset_attention_mask`: after each end-of-document
    token, and the next document's first token counts in the loss."""
    sample_order_version: Literal[1, 2] = 2
    """With 1, a new run reads its data by the rules of the first release. A sweep that it began sets this itself."""
    allow_data_overlap: bool = False
    """Let validation or the test read documents that are trained on."""
    allow_mixed_templates: bool = False
    """Train on examples of different chat templates or end tokens. The model keeps the first template."""
    allow_untaught_tokens: bool = False
    """Add a token of `added_tokens` although no dataset was made with it, so that the run cannot learn it."""
    eod_mask_loss: bool = False
    """Positions whose input token is the end-of-document token do not count in the loss."""
    curriculum_learning: Curriculum = Curriculum()
    """Train the early steps on [the beginnings of their samples](training.md#a-growing-sequence-length)."""
    num_workers: Step = 2
    """Loader processes per rank."""
    data_cache_dir: str | None = None
    """Where indexes and tokenised text are cached. By default `$DEEPY_CACHE`, or else `~/.cache/deepy`."""

    def list_for(self, split: str) -> str:
        """The split whose paths, weights and names this one reads."""
        return "train" if self.blend_split and not getattr(self, f"{split}_data_paths") else split

    def shares_for(self, split: str) -> str | None:
        """The shares by which this split's datasets are divided. None where they are used whole."""
        return self.split if self.data_path else self.blend_split if self.list_for(split) == "train" else None
