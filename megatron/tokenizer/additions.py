"""Adds tokens to a tokenizer of any kind. Every id keeps its meaning, but those that were reserved for this."""

import json
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import tokenizers

from megatron.messages import UserError
from megatron.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.tokenizer.pretrained import from_pretrained
from megatron.tokenizer.protocol import Tokenizer
from megatron.tokenizer.settings import applicable

RESERVED = "<|reserved_{}|>"
_RESERVED = re.compile(r"<\|reserved_(special_token_)?\d+\|>")  # Llama 3 has the longer name
_TOKENS_SHOWN = 8


class Token(NamedTuple):
    text: str
    special: bool = False
    """Whether it is for control, and so is left out of a reply's text."""


class PlaceTakenError(Exception):
    """A token cannot have the id that is asked for."""


def as_huggingface(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """The form in which it would be exported, which is the one that can hold added tokens and a template."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    with tempfile.TemporaryDirectory() as folder:
        try:
            tokenizer.save_huggingface(Path(folder))
        except UserError as error:
            reason = str(error).partition(". ")[0]
            raise UserError(f"This tokenizer cannot take a chat template or added tokens: {reason}.") from None
        translated = from_pretrained(folder)
    translated.backend.add_special_tokens(list(translated.special_tokens.values()))  # a template writes them as text
    return translated


def added_tokens(tokenizer: Tokenizer) -> dict[int, Token]:
    """Those that are found whole in a text, before the rest is divided."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return {}
    found = tokenizer.backend.get_added_tokens_decoder()
    return {i: Token(found[i].content, found[i].special) for i in sorted(found)}


def additions(before: Tokenizer, after: Tokenizer) -> dict[int, Token]:
    had = added_tokens(before)
    return {i: token for i, token in added_tokens(after).items() if i not in had or had[i].text != token.text}


def new_ids(before: Tokenizer, after: Tokenizer) -> list[int]:
    """The ids of `after` that a model which was trained with `before` has never seen."""
    reserved = _free_ids(before)
    return [*(i for i in additions(before, after) if i in reserved), *range(before.vocab_size, after.vocab_size)]


def fits_rows(tokenizer: Tokenizer, rows: int, own: Tokenizer | None) -> bool:
    """Whether an embedding of so many rows serves the tokenizer. `own` is the one that came with the embedding.

    That may list control tokens that have no row, as Gemma 3 1B's lists the image token of its larger siblings.
    """
    if tokenizer.vocab_size <= rows:
        return True
    if own is None or tokenizer.eod_id >= rows:
        return False
    spare = {i for i, token in added_tokens(own).items() if token.special}
    return spare.issuperset(range(rows, tokenizer.vocab_size))


def spelt_out(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The first few, for a message."""
    more = len(ids) - _TOKENS_SHOWN
    return " ".join(tokenizer.decode([i]) for i in ids[:_TOKENS_SHOWN]) + f" and {more:,} more" * (more > 0)


def lacking(tokenizer: Tokenizer, tokens: Iterable[Token]) -> list[Token]:
    known = {token.text for token in added_tokens(tokenizer).values()}
    return list({token.text: token for token in tokens if token.text not in known}.values())


def with_tokens(tokenizer: Tokenizer, tokens: Iterable[Token]) -> HuggingFaceTokenizer:
    """Each new token takes the place of a reserved one, or else follows the last id."""
    tokenizer, tokens = as_huggingface(tokenizer), list(tokens)
    wanted, new = {token.text for token in tokens}, lacking(tokenizer, tokens)
    free = [i for i in _free_ids(tokenizer) if tokenizer.backend.id_to_token(i) not in wanted]
    ids = iter([*free, *range(tokenizer.vocab_size, tokenizer.vocab_size + len(new))])
    known = (tokenizer.backend.token_to_id(token.text) for token in new)
    return with_tokens_at(tokenizer, {next(ids) if i is None else i: t for i, t in zip(known, new, strict=True)})


def with_tokens_at(tokenizer: Tokenizer, tokens: Mapping[int, Token]) -> HuggingFaceTokenizer:
    tokenizer = as_huggingface(tokenizer)
    had = added_tokens(tokenizer)
    tokens = {i: tokens[i] for i in sorted(tokens) if i not in had or had[i].text != tokens[i].text}
    if not tokens:
        return tokenizer
    backend = _renamed(tokenizer.backend, {i: tokens[i] for i in _free_ids(tokenizer) if i in tokens})
    backend.add_tokens([tokenizers.AddedToken(t.text, special=t.special, normalized=False) for t in tokens.values()])
    for i, token in tokens.items():
        if backend.token_to_id(token.text) != i:
            raise PlaceTakenError(f"id {i} is {token.text!r}")
    extras = replace(tokenizer.extras, settings=applicable(dict(tokenizer.extras.settings), backend))
    return HuggingFaceTokenizer(backend, tokenizer.special_tokens, tokenizer.chat_template, extras)


def grew_from(tokenizer: Tokenizer, base: Tokenizer) -> bool:
    """Whether the two differ at most in their template and end token, and in tokens that were added to `base`."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return False
    try:
        return with_tokens_at(base, added_tokens(tokenizer)).backend.to_str() == tokenizer.backend.to_str()
    except (PlaceTakenError, UserError):
        return False


def _free_ids(tokenizer: Tokenizer) -> list[int]:
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return []
    used = " ".join([tokenizer.chat_template or "", *tokenizer.special_tokens.values()])
    return [i for i, (text, _) in added_tokens(tokenizer).items() if _RESERVED.fullmatch(text) and text not in used]


def _renamed(backend: tokenizers.Tokenizer, tokens: Mapping[int, Token]) -> tokenizers.Tokenizer:
    """A copy. The library has no call for this."""
    if not tokens:
        return tokenizers.Tokenizer.from_str(backend.to_str())
    description = json.loads(backend.to_str())
    vocabulary = description["model"]["vocab"]
    for entry in description["added_tokens"]:
        if (token := tokens.get(entry["id"])) and backend.token_to_id(token.text) is None:
            if isinstance(vocabulary, dict) and entry["content"] in vocabulary:
                vocabulary[token.text] = vocabulary.pop(entry["content"])
            elif isinstance(vocabulary, list) and entry["id"] < len(vocabulary):
                vocabulary[entry["id"]][0] = token.text
            entry.update(content=token.text, special=token.special, normalized=False)
    return tokenizers.Tokenizer.from_str(json.dumps(description))
