"""Gives a tokenizer a chat template: the built-in one, a file's or another model's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from megatron.files import read_json
from megatron.messages import UserError, notice
from megatron.paths import local_path
from megatron.tokenizer import default_template
from megatron.tokenizer.additions import Token, added_tokens, as_huggingface, lacking, with_tokens
from megatron.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.tokenizer.pretrained import from_pretrained, saved_tokenizer
from megatron.tokenizer.protocol import Tokenizer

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
    elif unknown := sorted(token.text for token in lacking(tokenizer, template.tokens) if token.special):
        notice(f"the tokenizer has no token for {', '.join(unknown[:3])} of this template, so each is spelt in pieces.")
    extras = replace(tokenizer.extras, templates=template.others)
    return HuggingFaceTokenizer(tokenizer.backend, tokenizer.special_tokens, template.text, extras)


def _built_in(tokenizer: HuggingFaceTokenizer) -> _Template:
    """A model whose documents all begin with a start token needs that before a conversation too."""
    start = tokenizer.special_tokens.get("bos_token")
    starts = start and tokenizer.encode("a")[:1] == [tokenizer.backend.token_to_id(start)]
    return _Template("{{- bos_token }}\n" * bool(starts) + default_template.TEMPLATE, default_template.TOKENS)


def _read(name: str) -> _Template:
    path = local_path(name)
    folder = saved_tokenizer(path) or path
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
