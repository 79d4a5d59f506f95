"""Adds tokens to a tokenizer of any kind. Every id keeps its meaning, but those that were reserved for this.

The built-in chat template.

Turns are ChatML's, and calls and reasoning have the tags that inference servers parse. A turn is written the same
whatever follows it, so every reply can be learnt, and a conversation's cache stays valid.

Gives a tokenizer a chat template: the built-in one, a file's or another model's.
"""

import json
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import tokenizers

from megatron.files import read_json
from megatron.messages import UserError, notice
from megatron.paths import local_path
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.pretrained import applicable, find_saved_tokenizer, from_pretrained

RESERVED = "<|reserved_{}|>"
_RESERVED = re.compile(r"<\|reserved_(special_token_)?\d+\|>")  # Llama 3 has the longer name
_TOKENS_SHOWN = 8


class Token(NamedTuple):
    text: str
    special: bool = False
    """Whether it is for control, and so is left out of a reply's text."""


class TokenIdConflictError(Exception):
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


def tokens_added_since(before: Tokenizer, after: Tokenizer) -> dict[int, Token]:
    had = added_tokens(before)
    return {i: token for i, token in added_tokens(after).items() if i not in had or had[i].text != token.text}


def new_ids(before: Tokenizer, after: Tokenizer) -> list[int]:
    """The ids of `after` that a model which was trained with `before` has never seen."""
    reserved = _free_ids(before)
    return [
        *(i for i in tokens_added_since(before, after) if i in reserved),
        *range(before.vocab_size, after.vocab_size),
    ]


def fits_embedding(tokenizer: Tokenizer, rows: int, own: Tokenizer | None) -> bool:
    """Whether an embedding of so many rows serves the tokenizer. `own` is the one that came with the embedding.

    That may list control tokens that have no row, as Gemma 3 1B's lists the image token of its larger siblings.
    """
    if tokenizer.vocab_size <= rows:
        return True
    if own is None or tokenizer.eod_id >= rows:
        return False
    spare = {i for i, token in added_tokens(own).items() if token.special}
    return spare.issuperset(range(rows, tokenizer.vocab_size))


def format_tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The first few, for a message."""
    more = len(ids) - _TOKENS_SHOWN
    return " ".join(tokenizer.decode([i]) for i in ids[:_TOKENS_SHOWN]) + f" and {more:,} more" * (more > 0)


def missing_tokens(tokenizer: Tokenizer, tokens: Iterable[Token]) -> list[Token]:
    known = {token.text for token in added_tokens(tokenizer).values()}
    return list({token.text: token for token in tokens if token.text not in known}.values())


def with_tokens(tokenizer: Tokenizer, tokens: Iterable[Token]) -> HuggingFaceTokenizer:
    """Each new token takes the place of a reserved one, or else follows the last id."""
    tokenizer, tokens = as_huggingface(tokenizer), list(tokens)
    wanted, new = {token.text for token in tokens}, missing_tokens(tokenizer, tokens)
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
            raise TokenIdConflictError(f"id {i} is {token.text!r}")
    extras = replace(tokenizer.extras, settings=applicable(dict(tokenizer.extras.settings), backend))
    return HuggingFaceTokenizer(backend, tokenizer.special_tokens, tokenizer.chat_template, extras)


def is_extension_of(tokenizer: Tokenizer, base: Tokenizer) -> bool:
    """Whether the two differ at most in their template and end token, and in tokens that were added to `base`."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return False
    try:
        return with_tokens_at(base, added_tokens(tokenizer)).backend.to_str() == tokenizer.backend.to_str()
    except (TokenIdConflictError, UserError):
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


TOKENS = (
    *(Token(text, special=True) for text in ("<|im_start|>", "<|im_end|>")),
    *map(Token, ("<think>", "</think>", "<tool_call>", "</tool_call>")),
)

TEMPLATE = r"""{%- if tools %}
    {{- '<|im_start|>tools' }}
    {%- for tool in tools %}
        {{- '\n' ~ (tool.function or tool) | tojson }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ ('system' if message.role == 'developer' else message.role) }}
    {%- if message.name and message.role != 'assistant' %}
        {{- ' ' ~ message.name }}
    {%- endif %}
    {{- '\n' }}
    {%- set thought = message.reasoning_content or message.thinking or message.reasoning %}
    {%- if thought %}
        {{- '<think>\n' ~ thought ~ '\n</think>\n\n' }}
    {%- endif %}
    {%- if message.content is string %}
        {{- message.content }}
    {%- elif message.content %}
        {{- message.content | map(attribute='text') | join }}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": ' ~ function.name | tojson ~ ', "arguments": ' }}
        {{- function.arguments if function.arguments is string else (function.arguments or {}) | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
"""


BUILT_IN = "default"
_CONTROL_TAG = re.compile(r"<[|\uff5c][^<>\s'\"{}]+[|\uff5c]>|<\w+_of_turn>")


@dataclass(frozen=True)
class _Template:
    text: str
    tokens: Sequence[Token]
    others: Mapping[str, str] = field(default_factory=dict)


def with_template(tokenizer: Tokenizer, name: str, add_tokens: bool = True) -> HuggingFaceTokenizer:
    """`name` is `default`, a Jinja file, a JSON file with a `chat_template`, or a model's folder or hub id.

    Without `add_tokens`, which only training can teach a model, control tokens that are lacking are spelt in pieces.
    """
    tokenizer = as_huggingface(tokenizer)
    template = _built_in(tokenizer) if name == BUILT_IN else _read(name)
    if add_tokens:
        tokenizer = with_tokens(tokenizer, template.tokens)
    elif unknown := sorted(token.text for token in missing_tokens(tokenizer, template.tokens) if token.special):
        notice(f"the tokenizer has no token for {', '.join(unknown[:3])} of this template, so each is spelt in pieces.")
    extras = replace(tokenizer.extras, templates=template.others)
    return HuggingFaceTokenizer(tokenizer.backend, tokenizer.special_tokens, template.text, extras)


def _built_in(tokenizer: HuggingFaceTokenizer) -> _Template:
    """A model whose documents all begin with a start token needs that before a conversation too."""
    start = tokenizer.special_tokens.get("bos_token")
    starts = start and tokenizer.encode("a")[:1] == [tokenizer.backend.token_to_id(start)]
    return _Template("{{- bos_token }}\n" * bool(starts) + TEMPLATE, TOKENS)


def _read(name: str) -> _Template:
    path = local_path(name)
    folder = find_saved_tokenizer(path) or path
    if (folder / "chat_template.jinja").is_file() and not (folder / "tokenizer.json").is_file():
        path = folder / "chat_template.jinja"
    lender = None
    try:
        if path.is_file() and path.suffix.lower() == ".json":
            text = read_json(path).get("chat_template")
        elif path.is_file() or path.suffix.lower() in (".jinja", ".j2"):
            text = path.read_text(encoding="utf-8-sig")
        else:
            lender = from_pretrained(name if folder == path else str(folder))
            text = lender.chat_template
    except (OSError, UnicodeError, UserError) as error:
        raise UserError(
            f"The chat template {name} cannot be read: {error}\nThe built-in one is `{BUILT_IN}`."
        ) from None
    if not isinstance(text, str) or "messages" not in text:
        raise UserError(
            f"{name} holds no chat template.\nGive `{BUILT_IN}` for the built-in one, a Jinja file that writes "
            "`messages`, or the folder or hub id of an instruction-tuned model."
        )
    if lender is None:
        return _Template(text, [Token(tag, special=True) for tag in _CONTROL_TAG.findall(text)])
    source = "".join([text, *lender.extras.templates.values()])
    used = [token for token in added_tokens(lender).values() if token.text.strip() and token.text in source]
    return _Template(text, used, lender.extras.templates)
