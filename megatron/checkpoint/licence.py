"""The terms that a Hugging Face model comes under, which go with whatever is trained from it."""

import re

import yaml
from pydantic import BaseModel

from megatron.files import decode_text
from megatron.messages import notice
from megatron.tokenizer.repository import Repository

CARD = "README.md"
LICENCE_FILE = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY)[\w.-]{0,40}", re.ASCII)
_CARD_KEYS = ("license", "license_name", "license_link")
_LARGEST_FILE = 2**20


class Licence(BaseModel):
    metadata: dict[str, str | list[str]] = {}
    """As the head of the model's card has it."""
    files: dict[str, str] = {}
    """The text of each, by its name."""


def read_licence(model: Repository) -> Licence:
    found = (path for start in ("LICEN", "NOTICE", "USE_POLICY", CARD) for path in model.find_all(f"{start}*"))
    texts = {}
    for path in (path for path in found if path.is_file() and (path.name == CARD or LICENCE_FILE.fullmatch(path.name))):
        if path.stat().st_size > _LARGEST_FILE or path.suffix.lower() in (".pdf", ".docx"):
            notice(f"{path.name} of {model.name} is no short text, so an export will lack it. Copy it by hand.")
        else:
            texts[path.name] = decode_text(path.read_bytes(), "replace")
    return Licence(metadata=_stated_in(texts.pop(CARD, ""), model.name), files=texts)


def _stated_in(card: str, source: str) -> dict[str, str | list[str]]:
    head = re.match(r"\s*---\s*\n(.*?)\n---\s*$", card, re.DOTALL | re.MULTILINE)
    try:
        stated = yaml.safe_load(head[1]) if head else None
        return Licence(metadata={key: stated[key] for key in _CARD_KEYS if stated and stated.get(key)}).metadata
    except (yaml.YAMLError, RecursionError, AttributeError, ValueError):
        notice(f"the head of {CARD} in {source} cannot be read, so an export's card will name no licence.")
        return {}
