"""Building the tokenizer that a config describes, and loading the one that a checkpoint holds.

A config names a base tokenizer of any kind, and may add tokens and a chat template to it, which makes it a
`HuggingFaceTokenizer`. Existing tokens keep their ids, so a trained embedding stays valid. A new token replaces an
unused reserved token if there is one, and otherwise gets the next id after the vocabulary.
"""

import json
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import tokenizers

from megatron.config.schema.data import TokenizerConfig
from megatron.files import read_json
from megatron.messages import UserError, notice
from megatron.paths import local_name, local_path
from megatron.tokenizer.backends import ByteTokenizer, SentencePieceTokenizer, TiktokenTokenizer
from megatron.tokenizer.base import FORMAT_VERSION, MANIFEST, HuggingFaceTokenizer, Tokenizer, copy_backend
from megatron.tokenizer.pretrained import filter_settings, find_saved_tokenizer, from_gpt2_files, from_pretrained

RESERVED_TOKEN = "<|reserved_{}|>"

_RESERVED_PATTERN = re.compile(r"<\|reserved_(special_token_)?\d+\|>")  # Llama 3 uses the longer name
# Matches `<|im_start|>`, DeepSeek's spelling with full-width bars, and Gemma's `<start_of_turn>`.
_CONTROL_TAG = re.compile(r"<[|\uff5c][^<>\s'\"{}]+[|\uff5c]>|<\w+_of_turn>")
_MAX_TOKENS_SHOWN = 8

# The built-in chat template uses ChatML's turns, and the tags for tool calls and reasoning that inference servers
# parse. A turn is rendered the same whatever follows it, so every reply can be trained on and a conversation's KV cache
# stays valid.
_BUILT_IN_NAME = "default"
_BUILT_IN_SPECIAL_TOKENS = ("<|im_start|>", "<|im_end|>")
_BUILT_IN_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_BUILT_IN_TEMPLATE = r"""{%- if tools %}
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


class Token(NamedTuple):
    """An added token: one that is matched whole in a text, before the rest is split."""

    text: str
    special: bool = False
    """Whether it is a control token, which is left out of a reply's text."""


class TokenIdConflictError(Exception):
    """A token cannot be given the requested id."""


@dataclass(frozen=True)
class _TemplateSource:
    """A chat template, with what a tokenizer needs in order to use it."""

    text: str
    tokens: Sequence[Token]
    """The added tokens that the template writes."""
    other_templates: Mapping[str, str] = field(default_factory=dict)


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """Build the config's tokenizer, with its chat template and added tokens."""
    return extend_tokenizer(build_base_tokenizer(config), config)


def build_base_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """Build the tokenizer as its files define it, ignoring the config's `chat_template` and `added_tokens`."""
    kind = config.tokenizer_type
    if kind == "CharLevelTokenizer":
        return ByteTokenizer()
    if kind == "HFGPT2Tokenizer":
        return from_pretrained(config.vocab_file or "openai-community/gpt2").with_padding_token("<|padding|>")
    if not config.vocab_file:
        raise UserError(
            f"{kind} needs vocab_file (--vocab-file), and none is given.\n"
            "To use a model's own tokenizer, choose HFTokenizer and give its folder or hub id as the vocabulary file."
        )
    if kind == "HFTokenizer":
        saved_folder = find_saved_tokenizer(local_path(config.vocab_file))
        if saved_folder:
            return load_tokenizer(saved_folder)
        return from_pretrained(config.vocab_file)
    if kind == "SPMTokenizer":
        return SentencePieceTokenizer(local_path(config.vocab_file))
    if kind == "TiktokenTokenizer":
        return TiktokenTokenizer.from_name(local_name(config.vocab_file))
    if not config.merge_file:
        raise UserError(
            "GPT2BPETokenizer needs merge_file (--merge-file), and none is given.\n"
            f"If {config.vocab_file} is a tokenizer.json, a model's folder or a hub id, choose HFTokenizer instead."
        )
    return from_gpt2_files(local_path(config.vocab_file), local_path(config.merge_file))


def extend_tokenizer(tokenizer: Tokenizer, config: TokenizerConfig, add_tokens: bool = True) -> Tokenizer:
    """Apply the config's `chat_template` and `added_tokens`.

    Pass `add_tokens=False` for a model that will not be trained, and so cannot learn new tokens.
    """
    if config.chat_template:
        tokenizer = with_template(tokenizer, config.chat_template, add_tokens)
    tokens = missing_tokens(tokenizer, map(Token, config.added_tokens))
    if not tokens:
        return tokenizer
    if not add_tokens:
        notice(f"`added_tokens` is ignored: only training can add {tokens[0].text!r} to a model.")
        return tokenizer
    return with_tokens(tokenizer, tokens)


def load_tokenizer(folder: Path) -> Tokenizer:
    """Load the tokenizer that `Tokenizer.save` wrote to `folder`."""
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format_version") == FORMAT_VERSION:
        match manifest.get("kind"):
            case ByteTokenizer.kind:
                return ByteTokenizer()
            case HuggingFaceTokenizer.kind:
                return from_pretrained(str(folder))
            case SentencePieceTokenizer.kind:
                return SentencePieceTokenizer.load(folder)
            case TiktokenTokenizer.kind:
                return TiktokenTokenizer.load(folder)
    raise UserError(f"{folder / MANIFEST} describes a tokenizer that this version cannot read. Upgrade Deepy.")


# Added tokens


def with_tokens(tokenizer: Tokenizer, tokens: Iterable[Token]) -> HuggingFaceTokenizer:
    """Return the tokenizer with `tokens` added. A token that is already in the base vocabulary keeps its id."""
    tokenizer = as_huggingface(tokenizer)
    tokens = list(tokens)
    texts = {token.text for token in tokens}
    # A reserved token that is asked for under its own name must not be replaced.
    reserved_ids = [i for i in _unused_reserved_ids(tokenizer) if tokenizer.backend.id_to_token(i) not in texts]
    free_ids = chain(reserved_ids, count(tokenizer.vocab_size))

    tokens_by_id = {}
    for token in missing_tokens(tokenizer, tokens):
        token_id = tokenizer.backend.token_to_id(token.text)
        if token_id is None:
            token_id = next(free_ids)
        tokens_by_id[token_id] = token
    return with_tokens_at(tokenizer, tokens_by_id)


def with_tokens_at(tokenizer: Tokenizer, tokens: Mapping[int, Token]) -> HuggingFaceTokenizer:
    """Return the tokenizer with each token added at the given id. Raise TokenIdConflictError if one cannot be."""
    tokenizer = as_huggingface(tokenizer)
    new_tokens = _changed_tokens(added_tokens(tokenizer), tokens)
    if not new_tokens:
        return tokenizer

    replacements = {i: new_tokens[i] for i in _unused_reserved_ids(tokenizer) if i in new_tokens}
    backend = _copy_with_renamed_tokens(tokenizer.backend, replacements)
    backend.add_tokens(
        [tokenizers.AddedToken(token.text, special=token.special, normalized=False) for token in new_tokens.values()]
    )
    # The library chooses the ids itself, so they can only be checked afterwards.
    for token_id, token in new_tokens.items():
        if backend.token_to_id(token.text) != token_id:
            raise TokenIdConflictError(f"id {token_id} is {token.text!r}")
    extras = replace(tokenizer.extras, settings=filter_settings(dict(tokenizer.extras.settings), backend))
    return HuggingFaceTokenizer(backend, tokenizer.special_tokens, tokenizer.chat_template, extras)


def as_huggingface(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """Return the tokenizer in its exported form, which can hold added tokens and a chat template."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    with tempfile.TemporaryDirectory() as folder:
        try:
            tokenizer.save_huggingface(Path(folder))
        except UserError as error:
            reason = str(error).partition(". ")[0]  # the rest is advice for an export
            raise UserError(f"This tokenizer cannot take a chat template or added tokens: {reason}.") from None
        converted = from_pretrained(folder)
    # A chat template writes BOS and EOS as text, so the backend must recognise them.
    converted.backend.add_special_tokens(list(converted.special_tokens.values()))
    return converted


def added_tokens(tokenizer: Tokenizer) -> dict[int, Token]:
    """Return the tokenizer's added tokens, in the order of their ids."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return {}
    tokens = tokenizer.backend.get_added_tokens_decoder()
    return {i: Token(tokens[i].content, tokens[i].special) for i in sorted(tokens)}


def missing_tokens(tokenizer: Tokenizer, tokens: Iterable[Token]) -> list[Token]:
    """Return those of `tokens` that are not among the tokenizer's added tokens, without duplicates."""
    known = {token.text for token in added_tokens(tokenizer).values()}
    missing = {token.text: token for token in tokens if token.text not in known}
    return list(missing.values())


def tokens_added_since(before: Tokenizer, after: Tokenizer) -> dict[int, Token]:
    """Return the added tokens of `after` that `before` lacks, or has under another text."""
    return _changed_tokens(added_tokens(before), added_tokens(after))


def new_ids(before: Tokenizer, after: Tokenizer) -> list[int]:
    """Return the ids of `after` that a model trained with `before` has never seen."""
    reserved_ids = _unused_reserved_ids(before)
    reused_ids = [i for i in tokens_added_since(before, after) if i in reserved_ids]
    return [*reused_ids, *range(before.vocab_size, after.vocab_size)]


def format_tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Return the text of the first few tokens, for a message."""
    shown = " ".join(tokenizer.decode([i]) for i in ids[:_MAX_TOKENS_SHOWN])
    if len(ids) > _MAX_TOKENS_SHOWN:
        shown += f" and {len(ids) - _MAX_TOKENS_SHOWN:,} more"
    return shown


def _changed_tokens(old: Mapping[int, Token], new: Mapping[int, Token]) -> dict[int, Token]:
    changed = {}
    for token_id, token in sorted(new.items()):
        if token_id not in old or old[token_id].text != token.text:
            changed[token_id] = token
    return changed


def _unused_reserved_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the reserved tokens that neither the chat template nor a special token's role uses."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return []
    used = " ".join([tokenizer.chat_template or "", *tokenizer.special_tokens.values()])
    ids = []
    for token_id, token in added_tokens(tokenizer).items():
        if _RESERVED_PATTERN.fullmatch(token.text) and token.text not in used:
            ids.append(token_id)
    return ids


def _copy_with_renamed_tokens(backend: tokenizers.Tokenizer, tokens: Mapping[int, Token]) -> tokenizers.Tokenizer:
    """Return a copy in which the given ids have new texts. The library cannot rename tokens, so this edits its JSON."""
    if not tokens:
        return copy_backend(backend)
    spec = json.loads(backend.to_str())
    vocabulary = spec["model"]["vocab"]  # {text: id}, or for Unigram a list of [text, score]
    for entry in spec["added_tokens"]:
        token = tokens.get(entry["id"])
        if token is None or backend.token_to_id(token.text) is not None:
            continue
        if isinstance(vocabulary, dict) and entry["content"] in vocabulary:
            vocabulary[token.text] = vocabulary.pop(entry["content"])
        elif isinstance(vocabulary, list) and entry["id"] < len(vocabulary):
            vocabulary[entry["id"]][0] = token.text
        entry.update(content=token.text, special=token.special, normalized=False)
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


# Chat templates


def with_template(tokenizer: Tokenizer, name: str, add_tokens: bool = True) -> HuggingFaceTokenizer:
    """Return the tokenizer with another chat template, and with the tokens that the template writes.

    `name` is `default`, a Jinja file, a JSON file with a `chat_template`, or a model's folder or hub id. Only training
    can teach a model new tokens, so other callers pass `add_tokens=False`. Missing control tokens are then encoded as
    ordinary text.
    """
    tokenizer = as_huggingface(tokenizer)
    template = _built_in_template(tokenizer) if name == _BUILT_IN_NAME else _load_template(name)
    if add_tokens:
        tokenizer = with_tokens(tokenizer, template.tokens)
    else:
        missing = sorted(token.text for token in missing_tokens(tokenizer, template.tokens) if token.special)
        if missing:
            shown = ", ".join(missing[:3])
            notice(f"the tokenizer has no token for {shown} of this template, so each is spelt in pieces.")
    extras = replace(tokenizer.extras, templates=template.other_templates)
    return HuggingFaceTokenizer(tokenizer.backend, tokenizer.special_tokens, template.text, extras)


def _built_in_template(tokenizer: HuggingFaceTokenizer) -> _TemplateSource:
    text = _BUILT_IN_TEMPLATE
    # A model whose documents all begin with BOS needs it before a conversation too.
    bos_token = tokenizer.special_tokens.get("bos_token")
    if bos_token and tokenizer.encode("a")[:1] == [tokenizer.backend.token_to_id(bos_token)]:
        text = "{{- bos_token }}\n" + text
    special_tokens = [Token(token, special=True) for token in _BUILT_IN_SPECIAL_TOKENS]
    return _TemplateSource(text, [*special_tokens, *map(Token, _BUILT_IN_TAGS)])


def _load_template(name: str) -> _TemplateSource:
    """Read a template from a file, or take it from another model's tokenizer."""
    path = local_path(name)
    folder = find_saved_tokenizer(path) or path
    if (folder / "chat_template.jinja").is_file() and not (folder / "tokenizer.json").is_file():
        path = folder / "chat_template.jinja"

    source_tokenizer = None
    try:
        if path.is_file() and path.suffix.lower() == ".json":
            text = read_json(path).get("chat_template")
        elif path.is_file() or path.suffix.lower() in (".jinja", ".j2"):
            text = path.read_text(encoding="utf-8-sig")
        else:
            source_tokenizer = from_pretrained(name if folder == path else str(folder))
            text = source_tokenizer.chat_template
    except (OSError, UnicodeError, UserError) as error:
        raise UserError(
            f"The chat template {name} cannot be read: {error}\nThe built-in one is `{_BUILT_IN_NAME}`."
        ) from None
    if not isinstance(text, str) or "messages" not in text:
        raise UserError(
            f"{name} holds no chat template.\nGive `{_BUILT_IN_NAME}` for the built-in one, a Jinja file that writes "
            "`messages`, or the folder or hub id of an instruction-tuned model."
        )

    if source_tokenizer is None:
        # A bare template comes with no list of tokens, so its control tokens are recognised by their form.
        return _TemplateSource(text, [Token(tag, special=True) for tag in _CONTROL_TAG.findall(text)])
    other_templates = source_tokenizer.extras.templates
    all_text = "".join([text, *other_templates.values()])
    used_tokens = []
    for token in added_tokens(source_tokenizer).values():
        # Some tokenizers have runs of whitespace as added tokens, which any template would seem to use.
        if token.text.strip() and token.text in all_text:
            used_tokens.append(token)
    return _TemplateSource(text, used_tokens, other_templates)
