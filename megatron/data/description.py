"""What a `.bin/.idx` dataset cannot say of itself: the tokenizer and template that made it, and that it has labels.

The file is hidden, so that no glob or folder that names datasets or raw text takes it for one of them.
"""

import hashlib
import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from megatron.config.data import TokenizerConfig
from megatron.config.paths import is_url
from megatron.config.tokenizer_choice import FILE_KEYS
from megatron.data.indexed import dataset_exists
from megatron.messages import UserError, notice
from megatron.storage.place import place
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.additions import Token
from megatron.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.tokenizer.kinship import compare_samples, sample_vocabulary

TOKENS_END, LABELS_END = "_document", "_label_document"
_HASHED_BYTES = 1 << 16  # at each end of the .bin


class Layout(BaseModel):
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
    def of(cls, tokenizer: Tokenizer, templated: bool) -> "Layout":
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return cls(end_id=tokenizer.eod_id)
        templates = {"default": tokenizer.chat_template or "", **tokenizer.extras.templates} if templated else {}
        source = "".join(templates.values())
        roles = {role: t for role, t in tokenizer.special_tokens.items() if role in source or role == "eos_token"}
        added = {i: token.content for i, token in tokenizer.backend.get_added_tokens_decoder().items()}
        control = {i: token for i, token in added.items() if token.strip() and token in source}
        control |= {i: token for token in roles.values() if (i := tokenizer.backend.token_to_id(token)) is not None}
        return cls(end_id=tokenizer.eod_id, templates=templates, special_tokens=roles, control_tokens=control)


class Description(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    dataset: str = ""
    """Tells the dataset from one that another program has since written under its name."""
    tokenizer_keys: dict[str, str]
    """How the tokenizer was named, for messages."""
    vocabulary: dict[int, str]
    """A sample."""
    layout: Layout | None = None
    """None for plain documents."""
    needs_labels: bool = False
    added_tokens: dict[int, Token] = {}
    """Those that were added to the named tokenizer. A run adds them to its own."""

    @classmethod
    def of(
        cls, keys: TokenizerConfig, tokenizer: Tokenizer, layout: Layout | None = None, needs_labels: bool = False
    ) -> "Description":
        named = {key: value for key in FILE_KEYS if (value := getattr(keys, key))}
        return cls(
            tokenizer_keys=named, vocabulary=sample_vocabulary(tokenizer), layout=layout, needs_labels=needs_labels
        )

    @property
    def tokenizer_name(self) -> str:
        return ", ".join(f"`{key}: {value}`" for key, value in self.tokenizer_keys.items())


def write_description(prefix: str, description: Description | None) -> None:
    """For a finished dataset. None removes an earlier one's."""
    path = Path(description_name(prefix))
    try:
        path.unlink(missing_ok=True)
        if description is not None:
            bound = description.model_copy(update={"dataset": _identity(prefix)})
            path.write_text(bound.model_dump_json(indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        path.unlink(missing_ok=True)
        raise UserError(f"{path} cannot be written: {error.strerror}. Make room there, and run this again.") from None


def read_description(prefix: str) -> Description | None:
    """None for a dataset that has none, such as GPT-NeoX's."""
    if not (is_url(prefix) or dataset_exists(prefix)):
        return None
    path = place(description_name(prefix if is_url(prefix) else os.path.realpath(f"{prefix}.idx")[:-4]))
    if not (path.is_file() and place(f"{prefix}.bin").is_file()):
        return None
    try:
        description = Description.model_validate_json(path.read_bytes())
        return description if description.dataset == _identity(prefix) else None
    except (OSError, ValidationError) as error:
        problem = f"cannot be read: {error}" if isinstance(error, OSError) else "is damaged, or from a newer Deepy"
        raise UserError(
            f"{path}, which describes {prefix}, {problem}.\nPreprocess again, or delete it to go without its checks."
        ) from None


def joint_description(prefixes: list[str]) -> Description | None:
    """That of the examples, if any input has some. Inputs that have none are taken to be like the others."""
    described = {prefix: found for prefix in prefixes if (found := read_description(prefix))}
    if not described:
        return None
    name = max(described, key=lambda prefix: described[prefix].layout is not None)
    joint, added = described[name], dict(described[name].added_tokens)
    for prefix, description in described.items():
        taken = (i for i, token in description.added_tokens.items() if added.setdefault(i, token).text != token.text)
        clash = next((f"id {i} was added for two different tokens" for i in taken), None)
        if example := clash or compare_samples(joint.vocabulary, description.vocabulary):
            raise UserError(
                f"{name} and {prefix} come from different tokenizers: {example}.\nPreprocess both with the same one."
            )
        if description.layout not in (None, joint.layout):
            notice(f"warning: {prefix} has another chat template or end token than {name}. A model keeps only one.")
    needs_labels = all(found.needs_labels for found in described.values())
    return joint.model_copy(update={"needs_labels": needs_labels, "added_tokens": added})


def description_name(prefix: str) -> str:
    folder, name = os.path.split(prefix)
    return os.path.join(folder, f".{name}.deepy.json")


def _identity(prefix: str) -> str:
    with place(f"{prefix}.bin").open("rb", buffering=0) as file:
        head, size = file.read(_HASHED_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(size - _HASHED_BYTES, 0))
        return hashlib.sha256(b"%d " % size + head + file.read()).hexdigest()[:32]
