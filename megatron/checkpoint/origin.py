"""The terms that a Hugging Face model comes under, which go with whatever is trained from it.

What a Hugging Face model's files say beyond the function it computes. Every checkpoint made from it keeps this.
"""

import re
from collections.abc import Iterator, Mapping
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
_CARD_KEYS = ("license", "license_name", "license_link")
_LARGEST_FILE = 2**20
_UNREADABLE = (yaml.YAMLError, RecursionError, TypeError, ValueError)


class Licence(BaseModel):
    metadata: dict[str, str | list[str]] = {}
    """As the head of the model's card has it."""
    files: dict[str, str] = {}
    """The text of each, by its name."""


def read_licence(model: Repository) -> Licence:
    found = (path for start in ("LICEN", "NOTICE", "USE_POLICY") for path in model.find_all(f"{start}*"))
    texts = {}
    for path in (path for path in found if path.is_file() and LICENCE_FILE.fullmatch(path.name)):
        if path.stat().st_size > _LARGEST_FILE or path.suffix.lower() in (".pdf", ".docx"):
            notice(f"{path.name} of {model.name} is no short text, so an export will lack it. Copy it by hand.")
        else:
            texts[path.name] = decode_text(path.read_bytes(), "replace")
    try:
        head = _card_head(model)
        return Licence(metadata={key: head[key] for key in _CARD_KEYS if head.get(key)}, files=texts)
    except _UNREADABLE:
        notice(f"the head of {CARD} in {model.name} cannot be read, so state its licence in an export's card by hand.")
        return Licence(files=texts)


def read_card_head(model: Repository) -> dict[str, Any]:
    """The metadata of the model's card. Empty where there is none that can be read."""
    try:
        return _card_head(model)
    except _UNREADABLE:
        return {}


def _card_head(model: Repository) -> dict[str, Any]:
    path = next((path for path in model.find_all(CARD) if path.is_file()), None)
    if path is None:
        return {}
    with path.open("rb") as file:
        card = "\n".join(decode_text(file.read(_LARGEST_FILE), "replace").splitlines())
    head = re.match(r"\s*---\s*\n(.*?)\n---\s*$", card, re.DOTALL | re.MULTILINE)
    return dict(yaml.safe_load(head[1]) or {}) if head else {}


_DROPOUT_KEYS = {
    "hidden_dropout": ("hidden_dropout", "resid_pdrop", "embd_pdrop"),
    "attention_dropout": ("attention_dropout", "attn_pdrop"),
}
_ID_KEYS = ("_token_id", "suppress_tokens", "_words_ids", "sequence_bias", "forced_decoder_ids")


class Origin(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    commit: str | None = None
    """On the hub, if that is where it came from."""
    config: dict[str, Any]
    """The content of config.json."""
    generation: dict[str, Any]
    """The content of generation_config.json."""
    tokens: dict[str, str]
    """The text of each id that those two name. Empty if the model came with no tokenizer."""
    eod_id: int | None
    """The end token of that tokenizer."""
    licence: Licence = Licence()

    def under(self, tokenizer: Tokenizer | None) -> "Origin":
        """Without the ids that mean something else to this tokenizer."""
        if tokenizer is None:
            return self
        stale = {int(i) for i, text in self.tokens.items() if tokenizer.decode([int(i)]) != text}
        update = {"config": _without(self.config, stale), "generation": _without(self.generation, stale)}
        return self.model_copy(update=update)

    def trained_as(self, model: ModelConfig) -> "Origin":
        """Without the dropout rates that a run sets. A run does not inherit those, so its zeros are no change."""
        chosen = {theirs for ours in model.model_fields_set for theirs in _DROPOUT_KEYS.get(ours, ())}
        config = {key: value for key, value in self.config.items() if key not in chosen}
        return self.model_copy(update={"config": config})


def describe_origin(
    files: Repository, config: dict[str, Any], generation: dict[str, Any], tokenizer: Tokenizer | None
) -> Origin:
    named = (value for content in (config, generation) for key, value in content.items() if key.endswith(_ID_KEYS))
    tokens = {str(i): tokenizer.decode([i]) for i in sorted(set(flatten_ids(list(named))))} if tokenizer else {}
    eod_id = tokenizer.eod_id if tokenizer else None
    return Origin(
        name=files.name,
        commit=files.commit,
        config=config,
        generation=generation,
        tokens=tokens,
        eod_id=eod_id,
        licence=read_licence(files),
    )


def flatten_ids(value: Any) -> Iterator[int]:
    """A setting may hold one id, a list of them, or lists of lists."""
    if type(value) is int:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from flatten_ids(item)


def _without(content: Mapping[str, Any], stale: set[int]) -> dict[str, Any]:
    kept = {}
    for key, value in content.items():
        if not key.endswith(_ID_KEYS) or stale.isdisjoint(flatten_ids(value)):
            kept[key] = value
        elif isinstance(value, list) and (rest := [item for item in value if stale.isdisjoint(flatten_ids(item))]):
            kept[key] = rest
    return kept
