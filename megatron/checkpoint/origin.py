"""What a Hugging Face model's files say beyond the function it computes. Every checkpoint made from it keeps this."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from megatron.checkpoint.licence import Licence, read_licence
from megatron.config.schema.model import ModelConfig
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.repository import Repository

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
    tokens = {str(i): tokenizer.decode([i]) for i in sorted(set(ids_in(list(named))))} if tokenizer else {}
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


def ids_in(value: Any) -> Iterator[int]:
    """A setting may hold one id, a list of them, or lists of lists."""
    if type(value) is int:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from ids_in(item)


def _without(content: Mapping[str, Any], stale: set[int]) -> dict[str, Any]:
    kept = {}
    for key, value in content.items():
        if not key.endswith(_ID_KEYS) or stale.isdisjoint(ids_in(value)):
            kept[key] = value
        elif isinstance(value, list) and (rest := [item for item in value if stale.isdisjoint(ids_in(item))]):
            kept[key] = rest
    return kept
