"""What a `.bin/.idx` dataset cannot say of itself: the tokenizer and template that made it, and that it has labels.

It lies in `<prefix>.deepy.json`, so that whatever copies `<prefix>*` takes it along. Version 1 was a hidden file.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from megatron.config.schema.data import TOKENIZER_FILE_KEYS, TokenizerConfig
from megatron.data.digests import Digests
from megatron.data.index_cache import IndexCache
from megatron.data.indexed import DESCRIPTION_END, dataset_exists
from megatron.messages import UserError
from megatron.paths import is_url
from megatron.storage.bucket import StoragePath, storage_path
from megatron.tokenizer.additions import Token
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.compatibility import compare_samples, find_vocabulary_mismatch, sample_vocabulary

TOKENS_END, LABELS_END = "_document", "_label_document"
_HASHED_BYTES = 1 << 16  # at each end of the .bin
_RESERVED = re.compile(r"[<\[].{2,}[>\]]")  # related tokenizers name such tokens differently


class ExampleLayout(BaseModel):
    """How fine-tuning examples are written. The tuned model must be prompted, and must stop, in the same way."""

    model_config = ConfigDict(frozen=True)

    end_id: int
    templates: dict[str, str] = {}
    """Chat templates by name. The plain layout has none."""
    special_tokens: dict[str, str] = {}
    """The tokens that a template knows by their role, such as `eos_token`."""
    control_tokens: dict[int, str] = {}
    """The added tokens that the layout uses."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, templated: bool) -> "ExampleLayout":
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return cls(end_id=tokenizer.eod_id)
        templates = {"default": tokenizer.chat_template or "", **tokenizer.extras.templates} if templated else {}
        source = "".join(templates.values())
        roles = {role: t for role, t in tokenizer.special_tokens.items() if role in source or role == "eos_token"}
        added = {i: token.content for i, token in tokenizer.backend.get_added_tokens_decoder().items()}
        control = {i: token for i, token in added.items() if token.strip() and token in source}
        control |= {i: token for token in roles.values() if (i := tokenizer.backend.token_to_id(token)) is not None}
        return cls(end_id=tokenizer.eod_id, templates=templates, special_tokens=roles, control_tokens=control)


class VocabularyDigest(BaseModel):
    """Stands for the meaning of every id below `size`."""

    model_config = ConfigDict(frozen=True)

    kind: str
    """Each library spells its tokens in its own way, so only digests of one kind can be compared."""
    size: int
    digest: str


class DatasetDescription(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Literal[1, 2] = 2
    dataset: str = ""
    """The size and both ends of the `.bin`, which can be checked at once, even in a bucket."""
    content: str = ""
    """The digest of the whole dataset. Version 1 has none."""
    known_digests: dict[str, str] = {}
    """Of its large files, by `file_stamp`. They spare a run from reading a dataset that is as it was written."""
    tokenizer_keys: dict[str, str]
    """How the tokenizer was named, for messages."""
    vocabulary: dict[int, str]
    """A sample, which tokenizers of any kind can be compared with."""
    vocabulary_digest: VocabularyDigest | None = None
    gpt_neox_script: bool = False
    """Whether one of GPT-NeoX's scripts wrote the dataset. Training then reads it as GPT-NeoX does."""
    layout: ExampleLayout | None = None
    """None for plain documents."""
    needs_labels: bool = False
    added_tokens: dict[int, Token] = {}
    """Those that were added to the named tokenizer. A run adds them to its own."""

    @classmethod
    def of(
        cls,
        keys: TokenizerConfig,
        tokenizer: Tokenizer,
        layout: ExampleLayout | None = None,
        needs_labels: bool = False,
    ) -> "DatasetDescription":
        named = {key: value for key in TOKENIZER_FILE_KEYS if (value := getattr(keys, key))}
        return cls(
            tokenizer_keys=named,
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
        """Whether training keeps each document whole, and finds its labels."""
        return self.layout is not None and not self.gpt_neox_script

    def difference_from(self, tokenizer: Tokenizer) -> str | None:
        """In words, if the dataset's ids mean other tokens to this tokenizer."""
        if example := find_vocabulary_mismatch(self.vocabulary, tokenizer):
            return example
        own = self.vocabulary_digest
        return _compare_digests(own, own and _remembered_digest(tokenizer, own.size))


def _digest_vocabulary(tokenizer: Tokenizer, size: int | None = None) -> VocabularyDigest:
    """By default of all but the added tokens, which a description lists by name."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        size = size or tokenizer.backend.get_vocab_size(with_added_tokens=False)
        texts = [tokenizer.backend.id_to_token(i) or "" for i in range(size)]
    else:
        size = size or tokenizer.vocab_size
        texts = [tokenizer.decode([i]) for i in range(size)]
    ordinary = "\0".join("" if _RESERVED.fullmatch(text) else text for text in texts)
    digest = hashlib.sha256(ordinary.encode(errors="backslashreplace")).hexdigest()[:32]
    return VocabularyDigest(kind=type(tokenizer).__name__, size=size, digest=digest)


# A blend has thousands of datasets.
_remembered_digest: Callable[..., VocabularyDigest] = lru_cache(maxsize=2)(_digest_vocabulary)


def _compare_digests(one: VocabularyDigest | None, other: VocabularyDigest | None) -> str | None:
    if one and other and (one.kind, one.size) == (other.kind, other.size) and one.digest != other.digest:
        return f"some of their first {one.size:,} ids stand for different tokens"
    return None


def write_description(prefix: str, description: DatasetDescription | None) -> None:
    """For a finished dataset. None removes an earlier one's."""
    path, hidden = map(Path, description_names(prefix))
    try:
        hidden.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        if description is not None:
            digests = Digests()
            content = digests.of_dataset(prefix)
            identity = {
                "format_version": 2,
                "dataset": _size_and_ends(prefix),
                "content": content,
                "known_digests": digests.met,
            }
            path.write_text(description.model_copy(update=identity).model_dump_json(indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        path.unlink(missing_ok=True)
        raise UserError(f"{path} cannot be written: {error.strerror}. Make room there, and run this again.") from None


def read_description(prefix: str, cache: IndexCache | None = None) -> DatasetDescription | None:
    """None for a dataset that has none, such as GPT-NeoX's, or that another program has since written."""
    if not (is_url(prefix) or dataset_exists(prefix)):
        return None
    names = description_names(prefix)
    if not is_url(prefix):
        names += description_names(os.path.realpath(f"{prefix}.idx").removesuffix(".idx"))
    for path in map(storage_path, dict.fromkeys(names)):
        if (
            path.is_file()
            and storage_path(f"{prefix}.bin").is_file()
            and (found := _read_if_current(path, prefix, cache))
        ):
            return found
    return None


def _read_if_current(path: StoragePath, prefix: str, cache: IndexCache | None) -> DatasetDescription | None:
    try:
        description = DatasetDescription.model_validate_json(path.read_bytes())
        if description.dataset != _size_and_ends(prefix):
            return None
    except (OSError, ValidationError) as error:
        problem = f"cannot be read: {error}" if isinstance(error, OSError) else "is damaged, or from a newer Deepy"
        raise UserError(
            f"{path}, which describes {prefix}, {problem}.\nPreprocess again, or delete it to go without its checks."
        ) from None
    if not description.content or is_url(prefix):  # a bucket's is read again once it is fetched
        return description
    # Both ends of plain text tell its tokenizer, so `deepy check` need not read a corpus. Training compares it all.
    if description.layout is None and not description.added_tokens:
        return description
    content = Digests(cache, description.known_digests).of_dataset(prefix)
    return description if description.content == content else None


def merge_descriptions(prefixes: list[str], mix_templates: bool = True) -> DatasetDescription | None:
    """That of the examples, if any input has some. Inputs that have none are taken to be like the others."""
    described = {prefix: found for prefix in prefixes if (found := read_description(prefix))}
    if not described:
        return None
    layouts = {prefix: found.layout for prefix, found in described.items() if found.layout}
    name = primary_layout_name(layouts) if layouts else next(iter(described))
    joint = described[name]
    added = dict(joint.added_tokens)
    for prefix, description in described.items():
        taken = (i for i, token in description.added_tokens.items() if added.setdefault(i, token).text != token.text)
        example = (
            next((f"id {i} was added for two different tokens" for i in taken), None)
            or compare_samples(joint.vocabulary, description.vocabulary)
            or _compare_digests(joint.vocabulary_digest, description.vocabulary_digest)
        )
        if example:
            raise UserError(
                f"{name} and {prefix} come from different tokenizers: {example}.\nPreprocess both with the same one."
            )
    if not mix_templates:
        require_one_layout(layouts, "add --allow-mixed-templates")
    joined = {
        "needs_labels": any(found.needs_labels for found in described.values()),
        "gpt_neox_script": all(found.gpt_neox_script for found in described.values()),
        "added_tokens": added,
    }
    return joint.model_copy(update=joined)


def primary_layout_name(layouts: Mapping[str, ExampleLayout]) -> str:
    """The dataset whose layout a model keeps: the first with a chat template, or else the first."""
    return next((name for name, layout in layouts.items() if layout.templates), next(iter(layouts)))


def require_one_layout(layouts: Mapping[str, ExampleLayout], to_insist: str) -> None:
    """A model keeps one template and one end token, so it could not be prompted as the other examples were."""
    firsts: dict[bool, str] = {}  # examples without a template may join those that have one
    for name, layout in layouts.items():
        kept = firsts.setdefault(bool(layout.templates), name)
        if (layout.templates, layout.end_id) != (layouts[kept].templates, layouts[kept].end_id):
            what = "end token" if layout.templates == layouts[kept].templates else "chat template"
            raise UserError(
                f"{name} has another {what} than {kept}, and a model keeps only one.\n"
                f"Preprocess both with the same tokenizer and --chat-template. To use both as they are, {to_insist}."
            )


def labels_prefix(prefix: str) -> str:
    """Where the labels of a dataset of examples lie."""
    return prefix.removesuffix(TOKENS_END) + LABELS_END


def description_names(prefix: str) -> list[str]:
    """The file's name, and its name in version 1."""
    folder, name = os.path.split(prefix)
    return [prefix + DESCRIPTION_END, os.path.join(folder, f".{name}{DESCRIPTION_END}")]


def _size_and_ends(prefix: str) -> str:
    with storage_path(f"{prefix}.bin").open("rb", buffering=0) as file:
        head, size = file.read(_HASHED_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(size - _HASHED_BYTES, 0))
        return hashlib.sha256(b"%d " % size + head + file.read()).hexdigest()[:32]
