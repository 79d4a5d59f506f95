"""Finds and reads the files of a `tokenizers` tokenizer: one file, a model's folder, a hub id, or GPT-2's pair."""

import os
from dataclasses import replace
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from megatron.files import read_json
from megatron.messages import UserError
from megatron.paths import local_path
from megatron.tokenizer.huggingface import SENTENCEPIECE_FILE, Extras, HuggingFaceTokenizer
from megatron.tokenizer.kimi import kimi_backend
from megatron.tokenizer.protocol import END_OF_TEXT, MANIFEST
from megatron.tokenizer.repository import HUB_NAME, Repository
from megatron.tokenizer.settings import applicable, read_settings

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_DESCRIPTIONS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_OLDER_FILES = ("vocab.json", SENTENCEPIECE_FILE)


def from_pretrained(name: str) -> HuggingFaceTokenizer:
    path = local_path(name)
    if path.is_file():
        # Only a tokenizer's own folder says more about it. In any other, a config.json is of no concern.
        described = path.name == "tokenizer.json" and any(path.with_name(file).is_file() for file in _DESCRIPTIONS)
        tokenizer = _assemble(name, _read_backend(path), Repository(str(path.parent)) if described else None)
        if tokenizer.backend.token_to_id(END_OF_TEXT) in (None, tokenizer.eod_id):
            return tokenizer
        # GPT-NeoX's rule for a file. The chat templates beside it were written for the other end token.
        special = {**tokenizer.special_tokens, "eos_token": END_OF_TEXT}
        return HuggingFaceTokenizer(tokenizer.backend, special, extras=replace(tokenizer.extras, templates={}))
    could_be_hub_id = HUB_NAME.fullmatch(name) and not name.endswith((".json", ".model", ".txt"))
    if not (path.is_dir() or could_be_hub_id):
        raise UserError(f"The tokenizer {name} does not exist. Relative paths start at {Path.cwd()}.")
    if found := from_repository(Repository(name, on_hub=not path.is_dir())):
        return found
    raise UserError(f"{name} holds no tokenizer: there is no tokenizer.json, vocab.json or tokenizer.model in it.")


def saved_tokenizer(path: Path) -> Path | None:
    """The folder of a Deepy tokenizer, if `path` is that, a checkpoint, or a run."""
    latest = path / "latest"
    step = path / latest.read_text("utf-8-sig", "replace").strip() if os.path.isfile(latest) else path
    return next((folder for folder in (path, step / "tokenizer") if os.path.isfile(folder / MANIFEST)), None)


def from_repository(files: Repository) -> HuggingFaceTokenizer | None:
    if path := files.find("tokenizer.json"):
        return _assemble(files.name, _read_backend(path), files)
    if backend := kimi_backend(files):
        return _assemble(files.name, backend, files)
    return _assemble(files.name, _convert_older_files(files), files) if any(map(files.find, _OLDER_FILES)) else None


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


def _convert_older_files(files: Repository) -> tokenizers.Tokenizer:
    from transformers import AutoTokenizer

    for pattern in ("tokenizer*", "merges.txt", "added_tokens.json", "special_tokens_map.json"):
        files.find_all(pattern)
    try:
        return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:
        raise UserError(
            f"{files.name} has no tokenizer.json, and transformers cannot make one from its files: {error}\n"
            "Name the files themselves, with GPT2BPETokenizer or SPMTokenizer."
        ) from None


def _assemble(name: str, backend: tokenizers.Tokenizer, files: Repository | None) -> HuggingFaceTokenizer:
    try:
        settings = read_settings(files) if files else {}
        for _, token in sorted((int(i), token) for i, token in (settings.get("added_tokens_decoder") or {}).items()):
            if backend.token_to_id(token["content"]) is None:
                backend.add_tokens([tokenizers.AddedToken(**token)])
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"The tokenizer_config.json of {name} is malformed: {error!r}. Fetch it again.") from None
    settings = applicable(settings, backend)
    special = {role: settings.pop(role) for role in _ROLES if settings.get(role)}
    if "eos_token" not in special:
        usual = [token for token in _USUAL_END_TOKENS if backend.token_to_id(token) is not None]
        if not usual:
            raise UserError(
                f"The tokenizer {name} has no token that ends a document, such as {END_OF_TEXT}.\n"
                "Put it in a folder as tokenizer.json, and name one as eos_token in a tokenizer_config.json beside it."
            )
        special["eos_token"] = usual[0]
    templates = settings.pop("chat_template", {})
    default = templates.pop("default", None)
    pieces = files.find(SENTENCEPIECE_FILE) if files else None
    extras = Extras(settings, templates, pieces.read_bytes() if pieces else None)
    return HuggingFaceTokenizer(backend, special, default, extras)
