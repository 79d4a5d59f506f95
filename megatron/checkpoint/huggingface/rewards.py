"""The padding token of an exported reward model.

`transformers` reads a reward at the last token that is not padding, and TRL pads with the end token where a tokenizer
names no other. So the padding token is part of the function that a classifier computes.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from megatron.checkpoint.generation_config import end_of_reply, generation_config
from megatron.checkpoint.huggingface.config_json import read_config
from megatron.checkpoint.origin import Origin, ids_in
from megatron.checkpoint.stored import WEIGHTS, StoredModel, View
from megatron.messages import UserError
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer

_NEW_TOKEN = "<|padding|>"


class _Padded(View):
    """Its embedding has zeros in any rows beyond the stored ones."""

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        tensor = self.stored.read(name, kind)
        new_rows = self.config.vocab_rows - self.stored.config.vocab_rows
        return F.pad(tensor, (0, 0, 0, new_rows)) if name == "embed.weight" and new_rows else tensor


def padding_id(stored: StoredModel, tokenizer: Tokenizer | None, wanted: int | None) -> int | None:
    """A token of the vocabulary with which `transformers` gives the model's own rewards, if there is one."""
    own = stored.config.reward_pad_token_id
    ends = _end_tokens(stored, tokenizer)
    if wanted in (None, own):
        return own if own is not None else _spare_token(tokenizer, ends)
    if wanted in ends:
        raise UserError(
            f"--pad-token-id {wanted} ends a text, and {stored.source} reads its reward at that token. `transformers` "
            "would take it for padding, and read the one before.\nLeave the flag out, and the export gets a safe one."
        )
    if own in ends:
        raise UserError(
            f"{stored.source} reads its reward before the end token {own}, which is its padding. With --pad-token-id "
            f"{wanted}, `transformers` would read it at the end token.\nLeave the flag out to keep the rewards."
        )
    return wanted


def with_padding_token(
    stored: StoredModel, tokenizer: Tokenizer | None, wanted: int | None, may_add: bool
) -> tuple[StoredModel, Tokenizer | None]:
    """The reward model with `reward_pad_token_id` settled. Where no token will do, the tokenizer gets a new one."""
    pad_token_id = padding_id(stored, tokenizer, wanted)
    rows = stored.config.vocab_rows
    if pad_token_id is None and may_add and isinstance(tokenizer, HuggingFaceTokenizer):
        tokenizer = tokenizer.with_padding_token(_NEW_TOKEN)
        pad_token_id = tokenizer.backend.get_vocab()[_NEW_TOKEN]
    if tokenizer and pad_token_id is not None and pad_token_id >= rows:
        rows = math.ceil(tokenizer.vocab_size / 8) * 8
    config = stored.config.model_copy(update={"reward_pad_token_id": pad_token_id, "padded_vocab_size": rows})
    return _Padded(stored, config), tokenizer


def base_keeps_rewards(stored: StoredModel, tokenizer: Tokenizer | None, origin: Origin) -> bool:
    """Whether PEFT reads an adapter's rewards at the run's token. It goes by the config of the base."""
    own = stored.config.reward_pad_token_id
    if own is None:
        return origin.config.get("pad_token_id") not in _end_tokens(stored, tokenizer)
    return read_config(origin.config, origin.name)[1].reward_pad_token_id == own


def _end_tokens(stored: StoredModel, tokenizer: Tokenizer | None) -> set[int]:
    if tokenizer is None:
        return set(ids_in(generation_config(stored, None).get("eos_token_id")))
    return {tokenizer.eod_id, *end_of_reply(tokenizer)}


def _spare_token(tokenizer: Tokenizer | None, ends: set[int]) -> int | None:
    """The tokenizer's own padding. It must not start texts either, since `transformers` does not train its row."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return None
    added = tokenizer.backend.get_added_tokens_decoder().values()
    spare = [token.content for token in added if token.special and "pad" in token.content.lower()]
    tokens = [tokenizer.special_tokens.get("pad_token"), *spare]
    start = tokenizer.special_tokens.get("bos_token")
    ids = (tokenizer.backend.token_to_id(token) for token in tokens if token and token != start)
    return next((i for i in ids if i not in ends), None)
