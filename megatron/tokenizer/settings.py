"""What the files beside a tokenizer.json say: special tokens, chat templates, and settings that only others use."""

from pathlib import Path
from typing import Any

import tokenizers

from megatron.files import read_json
from megatron.messages import UserError
from megatron.tokenizer.protocol import END_OF_TEXT
from megatron.tokenizer.repository import Repository

_GPT2 = {"bos_token": END_OF_TEXT, "unk_token": END_OF_TEXT}
# What each class of transformers takes where the files are silent. Deepy writes the generic class, which takes nothing.
_CLASS_DEFAULTS = {
    "GPT2Tokenizer": _GPT2,
    "GPTNeoXTokenizer": {**_GPT2, "pad_token": "<|padding|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "unk_token": "<unk>", "padding_side": "left"},
    "Qwen2Tokenizer": {"unk_token": END_OF_TEXT, "pad_token": END_OF_TEXT},
}
_CLASS_OF_MODEL = {
    "gpt2": "GPT2Tokenizer",
    "gptj": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
}
# These say where the files lay or which code ran them, or would make transformers give other ids than Deepy.
_LEFT_BEHIND = {
    *("name_or_path", "is_local", "local_files_only", "backend", "tokenizer_class", "auto_map", "init_inputs"),
    *("fast_tokenizer_files", "fix_mistral_regex", "split_special_tokens"),
}
_TOKEN_GROUPS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")


def read_settings(files: Repository) -> dict[str, Any]:
    """As one tokenizer_config.json, in which `chat_template` maps names to templates."""
    given = [read_json(path) for path in map(files.find, ("special_tokens_map.json", "tokenizer_config.json")) if path]
    settings = {key: None for content in given for key in content}
    settings |= {key: value for content in given for key, value in content.items() if value is not None}
    named = settings.get("tokenizer_class")
    if named is None and (config := files.find("config.json")):
        named = _CLASS_OF_MODEL.get(str(read_json(config).get("model_type")))
    defaults = _CLASS_DEFAULTS.get(str(named).removesuffix("Fast"), {})
    return defaults | settings | {"chat_template": _templates(files, settings.get("chat_template"))}


def applicable(settings: dict[str, Any], backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """Those that suit `backend`, with tokens as plain text. transformers would add a named token that it lacks."""

    def known(token: Any) -> str | None:
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) and backend.token_to_id(text) is not None else None

    kept = {key: value for key, value in settings.items() if key not in _LEFT_BEHIND and not key.endswith("_file")}
    for key, value in kept.items():
        if key.endswith("_token") and not isinstance(value, bool):
            kept[key] = known(value)
        elif key in _TOKEN_GROUPS and isinstance(value, list):
            kept[key] = list(filter(None, map(known, value)))
        elif key in _TOKEN_GROUPS and isinstance(value, dict):
            kept[key] = {role: known(token) for role, token in value.items() if known(token)}
    return kept


def _templates(files: Repository, configured: Any) -> dict[str, str]:
    paths = {path.stem: path for path in files.find_all("additional_chat_templates/*.jinja")}
    if default := files.find("chat_template.jinja"):
        paths["default"] = default
    if paths:
        return {name: _read_template(path) for name, path in paths.items()}
    if isinstance(configured, list):
        return {entry["name"]: entry["template"] for entry in configured}
    return configured if isinstance(configured, dict) else {"default": configured} if configured else {}


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
