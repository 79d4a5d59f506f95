"""A dataset's description: the metadata that the `.bin/.idx` format has no room for.

It records the tokenizer and the chat template that made the dataset, and whether the dataset has labels. It is stored
in `<prefix>.deepy.json`, so that copying `<prefix>*` takes it along. Version 1 was a hidden file. A description also
holds hashes of its dataset, and is ignored once another program has rewritten that.

The fields of the pydantic models below are the keys of that JSON.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from megatron.config.schema.data import LABELS_SUFFIX, TOKENIZER_FILE_KEYS, TOKENS_SUFFIX, TokenizerConfig
from megatron.data.digests import Digests
from megatron.data.index_cache import IndexCache
from megatron.data.indexed import DESCRIPTION_SUFFIX, dataset_exists
from megatron.messages import UserError
from megatron.paths import is_url
from megatron.storage.bucket import StoragePath, storage_path
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.build import Token
from megatron.tokenizer.compatibility import compare_samples, find_vocabulary_mismatch, sample_vocabulary

_QUICK_HASH_BYTES = 1 << 16  # at each end of the .bin
# Tokens such as <|reserved_1|> or [PAD], which related tokenizers name differently.
_RESERVED_TOKEN = re.compile(r"[<\[].{2,}[>\]]")


class ExampleLayout(BaseModel):
    """How fine-tuning examples were rendered. The tuned model must be prompted, and must stop, in the same way."""

    model_config = ConfigDict(frozen=True)

    end_id: int
    templates: dict[str, str] = {}
    """Chat templates by name. The plain layout has none."""
    special_tokens: dict[str, str] = {}
    """The tokens that a template refers to by role, such as `eos_token`."""
    control_tokens: dict[int, str] = {}
    """The added tokens that the layout uses."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, templated: bool) -> "ExampleLayout":
        """Return the layout of the examples that `tokenizer` renders, with its chat template or without."""
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return cls(end_id=tokenizer.eod_id)
        templates = {}
        if templated:
            templates = {"default": tokenizer.chat_template or "", **tokenizer.extras.templates}
        template_text = "".join(templates.values())

        special_tokens = {}
        for role, token in tokenizer.special_tokens.items():
            if role in template_text or role == "eos_token":
                special_tokens[role] = token
        control_tokens = {}
        for token_id, added in tokenizer.backend.get_added_tokens_decoder().items():
            if added.content.strip() and added.content in template_text:
                control_tokens[token_id] = added.content
        for token in special_tokens.values():
            special_id = tokenizer.backend.token_to_id(token)
            if special_id is not None:
                control_tokens[special_id] = token
        return cls(
            end_id=tokenizer.eod_id, templates=templates, special_tokens=special_tokens, control_tokens=control_tokens
        )


class VocabularyDigest(BaseModel):
    """A hash of the text of every token id below `size`."""

    model_config = ConfigDict(frozen=True)

    kind: str
    """The tokenizer's class. Each library spells tokens in its own way, so only digests of one kind can be compared."""
    size: int
    digest: str


class DatasetDescription(BaseModel):
    """The content of `<prefix>.deepy.json`."""

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1, 2] = 2
    dataset: str = ""
    """A hash of the size and both ends of the `.bin`, which is quick to check, even in a bucket."""
    content: str = ""
    """The digest of the whole dataset. Version 1 has none."""
    known_digests: dict[str, str] = {}
    """The digests of its large files, by `file_stamp`. With them, a run need not read an untouched dataset."""
    tokenizer_keys: dict[str, str]
    """The config keys that named the tokenizer, for messages."""
    vocabulary: dict[int, str]
    """A sample of the vocabulary, with which a tokenizer of any kind can be compared."""
    vocabulary_digest: VocabularyDigest | None = None
    gpt_neox_script: bool = False
    """Whether one of GPT-NeoX's scripts wrote the dataset. Training then reads it as GPT-NeoX does."""
    layout: ExampleLayout | None = None
    """None for plain documents."""
    needs_labels: bool = False
    added_tokens: dict[int, Token] = {}
    """The tokens that preprocessing added to the named tokenizer. A run adds them to its own."""

    @classmethod
    def of(
        cls,
        keys: TokenizerConfig,
        tokenizer: Tokenizer,
        layout: ExampleLayout | None = None,
        needs_labels: bool = False,
    ) -> "DatasetDescription":
        """Describe a dataset that `tokenizer` makes. `write_description` fills in the dataset's hashes."""
        return cls(
            tokenizer_keys={key: getattr(keys, key) for key in TOKENIZER_FILE_KEYS if getattr(keys, key)},
            vocabulary=sample_vocabulary(tokenizer),
            vocabulary_digest=_digest_vocabulary(tokenizer),
            layout=layout,
            needs_labels=needs_labels,
        )

    @property
    def tokenizer_name(self) -> str:
        return ", ".join(f"`{key}: {value}`" for key, value in self.tokenizer_keys.items())

    @property
    def holds_examples(self) -> bool:
        """Whether the documents are fine-tuning examples, which training keeps whole and reads with their labels."""
        return self.layout is not None and not self.gpt_neox_script

    def difference_from(self, tokenizer: Tokenizer) -> str | None:
        """Describe how the dataset's ids mean other tokens to `tokenizer`. Returns None if they mean the same."""
        difference = find_vocabulary_mismatch(self.vocabulary, tokenizer)
        if difference:
            return difference
        if self.vocabulary_digest is None:
            return None
        return _compare_digests(self.vocabulary_digest, _cached_digest(tokenizer, self.vocabulary_digest.size))


def write_description(prefix: str, description: DatasetDescription | None) -> None:
    """Write the description of a finished dataset, with its hashes. None only removes an earlier description."""
    path, hidden_path = map(Path, description_names(prefix))
    try:
        hidden_path.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        if description is None:
            return
        digests = Digests()
        content = digests.of_dataset(prefix)
        hashes = {
            "format_version": 2,
            "dataset": _quick_hash(prefix),
            "content": content,
            "known_digests": digests.seen,
        }
        path.write_text(description.model_copy(update=hashes).model_dump_json(indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        path.unlink(missing_ok=True)
        raise UserError(f"{path} cannot be written: {error.strerror}. Make room there, and run this again.") from None


def read_description(prefix: str, cache: IndexCache | None = None) -> DatasetDescription | None:
    """Load a dataset's description. Returns None if it has none, like GPT-NeoX's, or has been rewritten since."""
    names = description_names(prefix)
    if not is_url(prefix):
        if not dataset_exists(prefix):
            return None
        # If the dataset's files are links, the description may lie beside their targets.
        names += description_names(os.path.realpath(f"{prefix}.idx").removesuffix(".idx"))
    for path in map(storage_path, dict.fromkeys(names)):
        if path.is_file() and storage_path(f"{prefix}.bin").is_file():
            description = _read_if_current(path, prefix, cache)
            if description is not None:
                return description
    return None


def merge_descriptions(prefixes: list[str], mix_templates: bool = True) -> DatasetDescription | None:
    """Return the description for a concatenation of datasets, and refuse those from different tokenizers.

    If any input holds examples, so does the result. Inputs without a description are assumed to be like the others.
    """
    descriptions = read_descriptions(prefixes)
    if not descriptions:
        return None
    layouts = {prefix: description.layout for prefix, description in descriptions.items() if description.layout}
    primary_name = primary_layout_name(layouts) if layouts else next(iter(descriptions))
    primary = descriptions[primary_name]

    added_tokens = dict(primary.added_tokens)
    for prefix, description in descriptions.items():
        difference = (
            _merge_added_tokens(added_tokens, description.added_tokens)
            or compare_samples(primary.vocabulary, description.vocabulary)
            or _compare_digests(primary.vocabulary_digest, description.vocabulary_digest)
        )
        if difference:
            raise UserError(
                f"{primary_name} and {prefix} come from different tokenizers: {difference}.\n"
                "Preprocess both with the same one."
            )
    if not mix_templates:
        require_one_layout(layouts, "add --allow-mixed-templates")
    merged = {
        "needs_labels": any(description.needs_labels for description in descriptions.values()),
        "gpt_neox_script": all(description.gpt_neox_script for description in descriptions.values()),
        "added_tokens": added_tokens,
    }
    return primary.model_copy(update=merged)


def read_descriptions(prefixes: list[str]) -> dict[str, DatasetDescription]:
    """Load the descriptions of those datasets that have one, by prefix."""
    descriptions = {}
    for prefix in prefixes:
        description = read_description(prefix)
        if description is not None:
            descriptions[prefix] = description
    return descriptions


def primary_layout_name(layouts: Mapping[str, ExampleLayout]) -> str:
    """Return the dataset whose layout a model keeps: the first with a chat template, or else the first."""
    for name, layout in layouts.items():
        if layout.templates:
            return name
    return next(iter(layouts))


def require_one_layout(layouts: Mapping[str, ExampleLayout], override_hint: str) -> None:
    """Refuse datasets with different chat templates or end tokens, since a model keeps only one of each.

    Examples without a template may join those that have one.
    """
    first_names: dict[bool, str] = {}  # by whether the layout has a template
    for name, layout in layouts.items():
        first_name = first_names.setdefault(bool(layout.templates), name)
        if layout.templates != layouts[first_name].templates:
            what = "chat template"
        elif layout.end_id != layouts[first_name].end_id:
            what = "end token"
        else:
            continue
        raise UserError(
            f"{name} has another {what} than {first_name}, and a model keeps only one.\n"
            f"Preprocess both with the same tokenizer and --chat-template. To use both as they are, {override_hint}."
        )


def labels_prefix(prefix: str) -> str:
    """Return the prefix of the label dataset that belongs to a token dataset."""
    return companion_prefix(prefix, LABELS_SUFFIX)


def companion_prefix(prefix: str, suffix: str) -> str:
    """Return the prefix of a token dataset's labels or rewards, whichever `suffix` names."""
    return prefix.removesuffix(TOKENS_SUFFIX) + suffix


def description_names(prefix: str) -> list[str]:
    """Return the path of a dataset's description, and the hidden path that version 1 used."""
    folder, name = os.path.split(prefix)
    return [prefix + DESCRIPTION_SUFFIX, os.path.join(folder, f".{name}{DESCRIPTION_SUFFIX}")]


def _read_if_current(path: StoragePath, prefix: str, cache: IndexCache | None) -> DatasetDescription | None:
    try:
        description = DatasetDescription.model_validate_json(path.read_bytes())
        if description.dataset != _quick_hash(prefix):
            return None
    except (OSError, ValidationError) as error:
        problem = "is damaged, or from a newer Deepy"
        if isinstance(error, OSError):
            problem = f"cannot be read: {error}"
        raise UserError(
            f"{path}, which describes {prefix}, {problem}.\nPreprocess again, or delete it to go without its checks."
        ) from None
    if not description.content or is_url(prefix):  # one in a bucket is checked again once it is downloaded
        return description
    # For plain text, both ends are enough to tell the tokenizer, so `deepy check` need not read a whole corpus.
    # Training compares the full digest when it opens the dataset.
    if description.layout is None and not description.added_tokens:
        return description
    if Digests(cache, description.known_digests).of_dataset(prefix) != description.content:
        return None
    return description


def _quick_hash(prefix: str) -> str:
    """Hash the size and both ends of a dataset's `.bin`."""
    with storage_path(f"{prefix}.bin").open("rb", buffering=0) as file:
        head = file.read(_QUICK_HASH_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _QUICK_HASH_BYTES, 0))
        return hashlib.sha256(b"%d " % size + head + file.read()).hexdigest()[:32]


def _merge_added_tokens(merged: dict[int, Token], added: Mapping[int, Token]) -> str | None:
    """Add tokens to `merged`. Describes the first id that it already has for another token, if there is one."""
    for token_id, token in added.items():
        if merged.setdefault(token_id, token).text != token.text:
            return f"id {token_id} was added for two different tokens"
    return None


def _digest_vocabulary(tokenizer: Tokenizer, size: int | None = None) -> VocabularyDigest:
    """Hash the first `size` tokens. The default is all but the added tokens, which a description lists by name."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        size = size or tokenizer.backend.get_vocab_size(with_added_tokens=False)
        texts = [tokenizer.backend.id_to_token(token_id) or "" for token_id in range(size)]
    else:
        size = size or tokenizer.vocab_size
        texts = [tokenizer.decode([token_id]) for token_id in range(size)]
    ordinary = "\0".join("" if _RESERVED_TOKEN.fullmatch(text) else text for text in texts)
    digest = hashlib.sha256(ordinary.encode(errors="backslashreplace")).hexdigest()[:32]
    return VocabularyDigest(kind=type(tokenizer).__name__, size=size, digest=digest)


# A run compares its tokenizer with each of its datasets, and a blend can have thousands.
_cached_digest: Callable[..., VocabularyDigest] = lru_cache(maxsize=2)(_digest_vocabulary)


def _compare_digests(one: VocabularyDigest | None, other: VocabularyDigest | None) -> str | None:
    """Describe the difference between two vocabularies, if their digests are comparable and differ."""
    if one is None or other is None or one.kind != other.kind or one.size != other.size:
        return None
    if one.digest == other.digest:
        return None
    return f"some of their first {one.size:,} ids stand for different tokens"
