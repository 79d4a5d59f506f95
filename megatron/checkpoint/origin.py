"""The Hugging Face model that a run started from: its config files, special tokens and licence.

`ModelConfig` keeps only what decides the function that a model computes. `Origin` keeps the rest. It is stored in the
manifest of every checkpoint trained from that model, so that an export can restore it without the original files.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict

from megatron.config.schema.model import ModelConfig
from megatron.files import decode_text
from megatron.messages import notice
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.repository import Repository

CARD = "README.md"
LICENCE_FILE = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY)[\w.-]{0,40}", re.ASCII)

_LICENCE_KEYS = ("license", "license_name", "license_link")
_MAX_TEXT_BYTES = 2**20
_CARD_ERRORS = (yaml.YAMLError, RecursionError, TypeError, ValueError)
# Deepy's dropout keys, and their names in the config.json of any family.
_DROPOUT_KEYS = {
    "hidden_dropout": ("hidden_dropout", "resid_pdrop", "embd_pdrop"),
    "attention_dropout": ("attention_dropout", "attn_pdrop"),
}
# The values of keys with these endings hold token ids.
_TOKEN_ID_SUFFIXES = ("_token_id", "suppress_tokens", "_words_ids", "sequence_bias", "forced_decoder_ids")


class Licence(BaseModel):
    """The terms of a Hugging Face model, which also apply to whatever is trained from it."""

    metadata: dict[str, str | list[str]] = {}
    """The licence keys of the model card's YAML front matter."""
    files: dict[str, str] = {}
    """The text of each licence file, by file name."""


class Origin(BaseModel):
    """The `origin` field of a manifest."""

    model_config = ConfigDict(frozen=True)

    name: str
    """A folder, or a hub id with an optional `@revision`."""
    commit: str | None = None
    """The commit on the hub. None for a folder."""
    config: dict[str, Any]
    """The content of config.json."""
    generation: dict[str, Any]
    """The content of generation_config.json."""
    tokens: dict[str, str]
    """The text of each token id that those two files name. Empty if the model came with no tokenizer."""
    eod_id: int | None
    """The end-of-document token of that tokenizer."""
    licence: Licence = Licence()

    @property
    def repository_name(self) -> str:
        """The hub id without its revision, or the folder."""
        return self.name.partition("@")[0] if self.commit else self.name

    @property
    def public_name(self) -> str:
        """The name for a model card. Cards get published, so a folder's path is left out."""
        if self.commit:
            return f"{self.repository_name}@{self.commit}"
        return Path(self.name).name

    def for_tokenizer(self, tokenizer: Tokenizer | None) -> "Origin":
        """Return a copy without the token ids that stand for different text in `tokenizer`."""
        if tokenizer is None:
            return self
        stale_ids = {int(i) for i, text in self.tokens.items() if tokenizer.decode([int(i)]) != text}
        update = {
            "config": _without_ids(self.config, stale_ids),
            "generation": _without_ids(self.generation, stale_ids),
        }
        return self.model_copy(update=update)

    def without_overridden_dropout(self, model: ModelConfig) -> "Origin":
        """Return a copy without the dropout rates that the run sets explicitly.

        A run does not inherit dropout, so its default of zero does not count as a change to the origin's rates.
        """
        overridden: set[str] = set()
        for key in model.model_fields_set:
            overridden.update(_DROPOUT_KEYS.get(key, ()))
        config = {key: value for key, value in self.config.items() if key not in overridden}
        return self.model_copy(update={"config": config})


def build_origin(
    repository: Repository, config: dict[str, Any], generation: dict[str, Any], tokenizer: Tokenizer | None
) -> Origin:
    """Describe a Hugging Face model, given the content of its config.json and generation_config.json."""
    tokens = {}
    eod_id = None
    if tokenizer:
        ids: set[int] = set()
        for key, value in [*config.items(), *generation.items()]:
            if key.endswith(_TOKEN_ID_SUFFIXES):
                ids.update(flatten_ids(value))
        tokens = {str(i): tokenizer.decode([i]) for i in sorted(ids)}
        eod_id = tokenizer.eod_id
    return Origin(
        name=repository.name,
        commit=repository.commit,
        config=config,
        generation=generation,
        tokens=tokens,
        eod_id=eod_id,
        licence=_read_licence(repository),
    )


def flatten_ids(value: Any) -> Iterator[int]:
    """Yield the token ids in a setting, which may hold one id, a list of ids, or nested lists."""
    if type(value) is int:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from flatten_ids(item)


def read_card_metadata(repository: Repository) -> dict[str, Any]:
    """Return the YAML front matter of the model card. It is empty if the card is missing or malformed."""
    try:
        return _parse_front_matter(repository)
    except _CARD_ERRORS:
        return {}


def _without_ids(content: Mapping[str, Any], stale_ids: set[int]) -> dict[str, Any]:
    """Drop each setting that names a stale id. From a list, drop only the items that name one."""
    kept = {}
    for key, value in content.items():
        if not key.endswith(_TOKEN_ID_SUFFIXES) or stale_ids.isdisjoint(flatten_ids(value)):
            kept[key] = value
        elif isinstance(value, list):
            valid_items = [item for item in value if stale_ids.isdisjoint(flatten_ids(item))]
            if valid_items:
                kept[key] = valid_items
    return kept


def _read_licence(repository: Repository) -> Licence:
    files = _read_licence_files(repository)
    try:
        card = _parse_front_matter(repository)
        return Licence(metadata={key: card[key] for key in _LICENCE_KEYS if card.get(key)}, files=files)
    except _CARD_ERRORS:
        notice(
            f"the front matter of {CARD} in {repository.name} cannot be read, so state its licence in an export's "
            "card by hand."
        )
        return Licence(files=files)


def _read_licence_files(repository: Repository) -> dict[str, str]:
    texts = {}
    for pattern in ("LICEN*", "NOTICE*", "USE_POLICY*"):
        for path in repository.find_all(pattern):
            if not (path.is_file() and LICENCE_FILE.fullmatch(path.name)):
                continue
            if path.stat().st_size > _MAX_TEXT_BYTES or path.suffix.lower() in (".pdf", ".docx"):
                notice(
                    f"{path.name} of {repository.name} is no short text, so an export will lack it. Copy it by hand."
                )
            else:
                texts[path.name] = decode_text(path.read_bytes(), "replace")
    return texts


def _parse_front_matter(repository: Repository) -> dict[str, Any]:
    path = next((path for path in repository.find_all(CARD) if path.is_file()), None)
    if path is None:
        return {}
    with path.open("rb") as file:
        lines = decode_text(file.read(_MAX_TEXT_BYTES), "replace").splitlines()
    match = re.match(r"\s*---\s*\n(.*?)\n---\s*$", "\n".join(lines), re.DOTALL | re.MULTILINE)
    if match is None:
        return {}
    return dict(yaml.safe_load(match[1]) or {})
