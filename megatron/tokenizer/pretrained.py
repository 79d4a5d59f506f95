"""Finds and reads the files of a `tokenizers` tokenizer: one file, a model's folder, a hub id, or GPT-2's pair."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from megatron.messages import UserError
from megatron.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.tokenizer.protocol import END_OF_TEXT, read_json

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_HUB_FILES = ["tokenizer*", "special_tokens_map.json", "chat_template.jinja", "vocab.json", "merges.txt", "config.json"]


def from_pretrained(name: str) -> HuggingFaceTokenizer:
    path = Path(name).expanduser()
    if path.is_file():
        settings = _settings(path.parent) if path.name == "tokenizer.json" else {}
        tokenizer = _assemble(name, _read_backend(path), settings)
        if tokenizer.backend.token_to_id(END_OF_TEXT) in (None, tokenizer.eod_id):
            return tokenizer
        # GPT-NeoX's rule for a file. The chat template beside it was written for the other end token.
        return HuggingFaceTokenizer(tokenizer.backend, {**tokenizer.special_tokens, "eos_token": END_OF_TEXT})
    folder = path if path.is_dir() else _download(name)
    if (folder / "tokenizer.json").is_file():
        return _assemble(name, _read_backend(folder / "tokenizer.json"), _settings(folder))
    return _assemble(name, _convert_older_files(name, folder), _settings(folder))


def from_gpt2_files(vocab_file: Path, merge_file: Path) -> HuggingFaceTokenizer:
    vocabulary = read_json(vocab_file)
    if isinstance(vocabulary.get("model"), dict):
        raise UserError(f"{vocab_file} is a tokenizer.json, not GPT-2's vocab.json. Choose HFTokenizer for it.")
    if END_OF_TEXT not in vocabulary:
        raise UserError(f"{vocab_file} has no {END_OF_TEXT} token, which GPT2BPETokenizer needs to end documents.")
    try:
        backend = byte_level(models.BPE.from_file(str(vocab_file), str(merge_file)))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{merge_file} cannot be read as the merges of {vocab_file}: {error}") from None
    backend.add_special_tokens([END_OF_TEXT])
    return HuggingFaceTokenizer(backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})


def byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    """GPT-2's pipeline around a model: no normalisation and no prefix space."""
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(
            f"{path} cannot be read as a tokenizer.json: {error}\n"
            "GPT-2's vocab.json needs GPT2BPETokenizer and a merges file. A .model file needs SPMTokenizer."
        ) from None


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith((".json", ".model", ".txt")):
        raise UserError(f"The tokenizer {name} does not exist. Relative paths start at {Path.cwd()}.")
    from huggingface_hub import snapshot_download, utils

    class Silent(utils.tqdm):  # the files are small, and usually cached
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": True})

    try:
        return Path(snapshot_download(name, allow_patterns=_HUB_FILES, ignore_patterns=["*/*"], tqdm_class=Silent))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"The tokenizer {name} is no file or folder here, and the Hugging Face hub did not give it: {reason}\n"
            "Check the name. For a gated model run `hf auth login`; without a network, give a local folder."
        ) from None


def _convert_older_files(name: str, folder: Path) -> tokenizers.Tokenizer:
    if not any((folder / file).is_file() for file in ("vocab.json", "tokenizer.model")):
        raise UserError(f"{name} holds no tokenizer: there is no tokenizer.json, vocab.json or tokenizer.model in it.")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:
        raise UserError(
            f"{name} has no tokenizer.json, and transformers cannot make one from its files: {error}\n"
            "Name the files themselves, with GPT2BPETokenizer or SPMTokenizer."
        ) from None


def _settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            settings |= {key: value for key, value in read_json(folder / name).items() if value is not None}
    if (folder / "chat_template.jinja").is_file():
        settings["chat_template"] = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    return settings


def _assemble(name: str, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> HuggingFaceTokenizer:
    for _, token in sorted((int(i), token) for i, token in settings.get("added_tokens_decoder", {}).items()):
        if backend.token_to_id(token["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**token)])
    named = {role: settings[role] for role in _ROLES if role in settings}
    named = {role: token["content"] if isinstance(token, dict) else token for role, token in named.items()}
    special = {role: token for role, token in named.items() if backend.token_to_id(token) is not None}
    if "eos_token" not in special:
        usual = [token for token in _USUAL_END_TOKENS if backend.token_to_id(token) is not None]
        if not usual:
            raise UserError(
                f"The tokenizer {name} has no token that ends a document, such as {END_OF_TEXT}.\n"
                "Put it in a folder as tokenizer.json, and name one as eos_token in a tokenizer_config.json beside it."
            )
        special["eos_token"] = usual[0]
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return HuggingFaceTokenizer(backend, special, template)
