"""The terms that a Hugging Face model comes under, which go with whatever is trained from it."""

import re
from typing import Any

import yaml
from pydantic import BaseModel

from megatron.files import decode_text
from megatron.messages import notice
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
