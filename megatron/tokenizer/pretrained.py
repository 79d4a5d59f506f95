"""What the files beside a tokenizer.json say: special tokens, chat templates, and settings that only others use.

Kimi's tokenizer, which is published as tiktoken's ranks and Python code, with no tokenizer.json.

Finds and reads the files of a `tokenizers` tokenizer: one file, a model's folder, a hub id, or GPT-2's pair.
"""

import base64
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from megatron.files import read_json
from megatron.messages import UserError
from megatron.paths import local_path
from megatron.tokenizer.base import END_OF_TEXT, MANIFEST, SENTENCEPIECE_FILE, Extras, HuggingFaceTokenizer
from megatron.tokenizer.repository import HUB_NAME, Repository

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


_RANKS = "tiktoken.model"
_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED_TOKENS = 256
# How that class splits text before BPE. Han characters form runs of their own, and stay out of words.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def kimi_backend(files: Repository) -> tokenizers.Tokenizer | None:
    """None if the files are not Kimi's. None of their code runs."""
    ranks_file = files.find(_RANKS)
    settings_file = files.find("tokenizer_config.json")
    if not (ranks_file and settings_file):
        return None
    settings = read_json(settings_file)
    if _CLASS not in str(settings.get("auto_map")):
        return None
    from transformers.convert_slow_tokenizer import TikTokenConverter

    try:
        ranks = _read_ranks(ranks_file)
        names = {int(i): token["content"] for i, token in settings.get("added_tokens_decoder", {}).items()}
        reserved = range(len(ranks), len(ranks) + _RESERVED_TOKENS)
        special = [names.get(i, f"<|reserved_token_{i}|>") for i in reserved]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"The tokenizer of {files.name} is malformed: {error!r}. Fetch it again.") from None
    converter = TikTokenConverter(pattern="|".join(_PIECES), extra_special_tokens=special)
    converter.load_tiktoken_bpe = lambda path: ranks
    return converter.converted()


def _read_ranks(path: Path) -> dict[bytes, int]:
    """tiktoken's own reader keeps a copy by the file's path, which outlives a change to the file."""
    pairs = (line.split() for line in path.read_bytes().splitlines() if line.strip())
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    if not ranks or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"{_RANKS} lacks some ranks")
    return ranks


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


def find_saved_tokenizer(path: Path) -> Path | None:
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
        backend = build_byte_level_backend(models.BPE.from_file(str(vocab_file), str(merge_file)))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{merge_file} cannot be read as the merges of {vocab_file}: {error}") from None
    backend.add_special_tokens([END_OF_TEXT])
    return HuggingFaceTokenizer(backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})


def build_byte_level_backend(model: models.BPE) -> tokenizers.Tokenizer:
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
