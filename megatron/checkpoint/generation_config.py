"""A stored model's generation config: its origin's, with what the run changed. Export, generate and eval share it."""

from collections.abc import Mapping
from typing import Any

from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.checkpoint.opening import origin_of
from megatron.checkpoint.origin import Origin, ids_in
from megatron.checkpoint.stored import StoredModel, underneath
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# With the first, transformers may make the generation config anew from config.json.
_LEFT_BEHIND = ("_from_model_config", "transformers_version", "_commit_hash")


def generation_config(stored: StoredModel, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """As the content of generation_config.json."""
    files = underneath(stored)
    untrained = isinstance(files, HuggingFaceModel) and tokenizer and files.origin.eod_id == tokenizer.eod_id
    return generation_of_run(
        origin_of(stored), None if untrained else stored.settings, stored.config.vocab_rows, tokenizer
    )


def generation_of_run(
    origin: Origin | None, settings: Mapping[str, Any] | None, rows: int, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """`settings` are None for a model that Deepy has not changed, which has learned no new end."""
    content: dict[str, Any] = {}
    if tokenizer is not None:
        start = [*tokenizer.encode(""), tokenizer.eod_id][0]
        content = {"bos_token_id": start, "eos_token_id": tokenizer.eod_id, "pad_token_id": tokenizer.eod_id}
    if origin:
        origin = origin.under(tokenizer)
        content |= {key: origin.config[key] for key in TOKEN_IDS if origin.config.get(key) is not None}
        content |= {key: value for key, value in origin.generation.items() if value is not None}
    if settings and settings.get("prompt_line_break") is not None:  # Deepy's own entry, which transformers passes over
        content.pop("prompt_line_break", None)
        content |= {"prompt_line_break": True} if settings["prompt_line_break"] else {}
    if tokenizer is not None:
        ends = list(ids_in(content["eos_token_id"]))
        if settings is not None and (missing := [i for i in _learned_ends(settings, tokenizer) if i not in ends]):
            content["eos_token_id"] = missing + ends
        # Earlier versions banned the padding rows, and with them any token that is added later.
        if content.get("suppress_tokens") == list(range(tokenizer.vocab_size, rows)):
            del content["suppress_tokens"]
    return {key: value for key, value in content.items() if key not in _LEFT_BEHIND}


def _learned_ends(settings: Mapping[str, Any], tokenizer: Tokenizer) -> list[int]:
    """The tokens that ended documents and replies in training."""
    on_labels = any(value for key, value in settings.items() if "label_data_path" in key)
    return list(dict.fromkeys([tokenizer.eod_id, *(end_of_reply(tokenizer) if on_labels else ())]))


def end_of_reply(tokenizer: Tokenizer) -> list[int]:
    """The special token that the chat template puts after a reply. In Gemma and Qwen's base models it is no `eos`."""
    if not isinstance(tokenizer, HuggingFaceTokenizer) or not tokenizer.chat_template:
        return []
    from transformers.utils.chat_template_utils import render_jinja_template

    reply = "The end of the reply"
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
    try:
        [text], _ = render_jinja_template([chat], chat_template=tokenizer.chat_template, **tokenizer.special_tokens)
    except Exception:  # a template can raise anything, and one that refuses this chat shows no end
        return []
    after = tokenizer.backend.encode(text.partition(reply)[2].lstrip(), add_special_tokens=False).ids
    added = tokenizer.backend.get_added_tokens_decoder()
    return [i for i in after[:1] if i in added and added[i].special]
