"""Loading a Hugging Face tokenizer from a tokenizer.json, a model's folder, a hub id, or GPT-2's two files.

tokenizer.json holds the vocabulary and the pipeline. The files beside it name the special tokens and hold the chat
templates. They are read here directly, so transformers is imported only to convert a repository that has no
tokenizer.json. No code from a repository ever runs.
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

_SPECIAL_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_COMMON_EOS_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SLOW_TOKENIZER_FILES = ("vocab.json", SENTENCEPIECE_FILE)

# The defaults of transformers' tokenizer classes. Deepy exports the generic class, which has none, so they are made
# explicit on loading.
_GPT2_DEFAULTS = {"bos_token": END_OF_TEXT, "unk_token": END_OF_TEXT}
_CLASS_DEFAULTS = {
    "GPT2Tokenizer": _GPT2_DEFAULTS,
    "GPTNeoXTokenizer": {**_GPT2_DEFAULTS, "pad_token": "<|padding|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "unk_token": "<unk>", "padding_side": "left"},
    "Qwen2Tokenizer": {"unk_token": END_OF_TEXT, "pad_token": END_OF_TEXT},
}
_CLASS_OF_MODEL_TYPE = {
    "gpt2": "GPT2Tokenizer",
    "gptj": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
}
# These say where the files were or which code ran them, or would make transformers produce other ids than Deepy.
_DROPPED_SETTINGS = {
    "name_or_path",
    "is_local",
    "local_files_only",
    "backend",
    "tokenizer_class",
    "auto_map",
    "init_inputs",
    "fast_tokenizer_files",
    "fix_mistral_regex",
    "split_special_tokens",
}
_TOKEN_GROUP_SETTINGS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")

# Kimi's tokenizer is published as tiktoken ranks and a Python class, with no tokenizer.json.
_KIMI_RANKS_FILE = "tiktoken.model"
_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_KIMI_RESERVED_TOKENS = 256
# The pre-tokenisation pattern of that class. Han characters form their own runs, and are never part of a word.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERNS = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def from_pretrained(name: str) -> HuggingFaceTokenizer:
    """Load the tokenizer in a JSON file, a folder or a hub repository."""
    path = local_path(name)
    if path.is_file():
        return _from_file(name, path)
    could_be_hub_id = HUB_NAME.fullmatch(name) and not name.endswith((".json", ".model", ".txt"))
    if not (path.is_dir() or could_be_hub_id):
        raise UserError(f"The tokenizer {name} does not exist. Relative paths start at {Path.cwd()}.")
    tokenizer = from_repository(Repository(name, on_hub=not path.is_dir()))
    if tokenizer is None:
        raise UserError(f"{name} holds no tokenizer: there is no tokenizer.json, vocab.json or tokenizer.model in it.")
    return tokenizer


def from_repository(repository: Repository) -> HuggingFaceTokenizer | None:
    """Load the tokenizer of a repository, or return None if it has none."""
    path = repository.find("tokenizer.json")
    if path:
        backend = _read_backend(path)
    elif _is_kimi(repository):
        backend = _convert_kimi(repository)
    elif any(map(repository.find, _SLOW_TOKENIZER_FILES)):
        backend = _convert_slow_tokenizer(repository)
    else:
        return None
    return _assemble(repository.name, backend, repository)


def from_gpt2_files(vocab_file: Path, merge_file: Path) -> HuggingFaceTokenizer:
    """Load GPT-NeoX's GPT2BPETokenizer from its vocab.json and merges.txt."""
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
    """Wrap a BPE model in GPT-2's pipeline, which has no normaliser and adds no prefix space."""
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def find_saved_tokenizer(path: Path) -> Path | None:
    """Return the folder that `Tokenizer.save` wrote, if `path` is that folder, a checkpoint or a run."""
    checkpoint = path
    latest = path / "latest"
    if os.path.isfile(latest):
        checkpoint = path / latest.read_text("utf-8-sig", "replace").strip()
    for folder in (path, checkpoint / "tokenizer"):
        if os.path.isfile(folder / MANIFEST):
            return folder
    return None


def filter_settings(settings: dict[str, Any], backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """Return the entries of tokenizer_config.json that apply to `backend`, with tokens as plain strings.

    Tokens that `backend` lacks are removed, because transformers would add them to the vocabulary.
    """

    def known_text(token: Any) -> str | None:
        text = token.get("content") if isinstance(token, dict) else token
        if isinstance(text, str) and backend.token_to_id(text) is not None:
            return text
        return None

    kept: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _DROPPED_SETTINGS or key.endswith("_file"):
            continue
        if key.endswith("_token") and not isinstance(value, bool):  # `add_bos_token` is a switch, not a token
            kept[key] = known_text(value)
        elif key in _TOKEN_GROUP_SETTINGS and isinstance(value, list):
            kept[key] = [text for text in map(known_text, value) if text]
        elif key in _TOKEN_GROUP_SETTINGS and isinstance(value, dict):
            kept[key] = {role: known_text(token) for role, token in value.items() if known_text(token)}
        else:
            kept[key] = value
    return kept


def _from_file(name: str, path: Path) -> HuggingFaceTokenizer:
    """Load a tokenizer that is named by its JSON file, as GPT-NeoX's configs do."""
    backend = _read_backend(path)
    # Neighbouring files count only in a tokenizer's own folder. Elsewhere, a config.json is unrelated.
    repository = None
    if path.name == "tokenizer.json" and any(path.with_name(file).is_file() for file in _SETTINGS_FILES):
        repository = Repository(str(path.parent))
    tokenizer = _assemble(name, backend, repository)
    if tokenizer.backend.token_to_id(END_OF_TEXT) in (None, tokenizer.eod_id):
        return tokenizer

    # As in GPT-NeoX, a tokenizer named by its file ends documents with <|endoftext|> if it has that token. The chat
    # templates beside it were written for the other EOS token, so they are dropped.
    special_tokens = {**tokenizer.special_tokens, "eos_token": END_OF_TEXT}
    return HuggingFaceTokenizer(tokenizer.backend, special_tokens, extras=replace(tokenizer.extras, templates={}))


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(
            f"{path} cannot be read as a tokenizer.json: {error}\n"
            "GPT-2's vocab.json needs GPT2BPETokenizer and a merges file. A .model file needs SPMTokenizer."
        ) from None


def _assemble(name: str, backend: tokenizers.Tokenizer, repository: Repository | None) -> HuggingFaceTokenizer:
    """Combine a backend with the special tokens, chat templates and other settings in its repository."""
    try:
        settings = _read_settings(repository) if repository else {}
        _add_missing_tokens(backend, settings.get("added_tokens_decoder") or {})
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"The tokenizer_config.json of {name} is malformed: {error!r}. Fetch it again.") from None
    settings = filter_settings(settings, backend)

    special_tokens = {}
    for role in _SPECIAL_TOKEN_ROLES:
        if settings.get(role):
            special_tokens[role] = settings.pop(role)
    if "eos_token" not in special_tokens:
        special_tokens["eos_token"] = _guess_eos_token(name, backend)

    templates = settings.pop("chat_template", {})
    default_template = templates.pop("default", None)
    sentencepiece_model = None
    if repository and (path := repository.find(SENTENCEPIECE_FILE)):
        sentencepiece_model = path.read_bytes()
    extras = Extras(settings, templates, sentencepiece_model)
    return HuggingFaceTokenizer(backend, special_tokens, default_template, extras)


def _add_missing_tokens(backend: tokenizers.Tokenizer, tokens_by_id: dict[str, dict[str, Any]]) -> None:
    """Add the tokens that only tokenizer_config.json lists, in the order of their ids."""
    for _, token in sorted((int(token_id), token) for token_id, token in tokens_by_id.items()):
        if backend.token_to_id(token["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**token)])


def _guess_eos_token(name: str, backend: tokenizers.Tokenizer) -> str:
    for token in _COMMON_EOS_TOKENS:
        if backend.token_to_id(token) is not None:
            return token
    raise UserError(
        f"The tokenizer {name} has no token that ends a document, such as {END_OF_TEXT}.\n"
        "Put it in a folder as tokenizer.json, and name one as eos_token in a tokenizer_config.json beside it."
    )


def _read_settings(repository: Repository) -> dict[str, Any]:
    """Merge the settings files into one tokenizer_config.json, in which `chat_template` maps names to templates."""
    settings: dict[str, Any] = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        path = repository.find(file)
        if path is None:
            continue
        for key, value in read_json(path).items():
            if value is not None or key not in settings:  # a null does not override the earlier file
                settings[key] = value

    class_name = settings.get("tokenizer_class")
    if class_name is None:
        config_path = repository.find("config.json")
        if config_path:
            class_name = _CLASS_OF_MODEL_TYPE.get(str(read_json(config_path).get("model_type")))
    defaults = _CLASS_DEFAULTS.get(str(class_name).removesuffix("Fast"), {})
    templates = _read_templates(repository, settings.get("chat_template"))
    return {**defaults, **settings, "chat_template": templates}


def _read_templates(repository: Repository, configured: Any) -> dict[str, str]:
    """Return the chat templates by name. Jinja files override `configured`, the entry in tokenizer_config.json."""
    paths = {path.stem: path for path in repository.find_all("additional_chat_templates/*.jinja")}
    default_path = repository.find("chat_template.jinja")
    if default_path:
        paths["default"] = default_path
    if paths:
        return {name: _read_template(path) for name, path in paths.items()}
    # transformers has stored the entry in three forms.
    if isinstance(configured, list):
        return {entry["name"]: entry["template"] for entry in configured}
    if isinstance(configured, dict):
        return configured
    if configured:
        return {"default": configured}
    return {}


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None


def _convert_slow_tokenizer(repository: Repository) -> tokenizers.Tokenizer:
    """Have transformers build a backend from vocab.json or tokenizer.model."""
    from transformers import AutoTokenizer

    for pattern in ("tokenizer*", "merges.txt", "added_tokens.json", "special_tokens_map.json"):
        repository.find_all(pattern)  # downloads them
    try:
        return AutoTokenizer.from_pretrained(repository.folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:
        raise UserError(
            f"{repository.name} has no tokenizer.json, and transformers cannot make one from its files: {error}\n"
            "Name the files themselves, with GPT2BPETokenizer or SPMTokenizer."
        ) from None


def _is_kimi(repository: Repository) -> bool:
    ranks_path = repository.find(_KIMI_RANKS_FILE)
    settings_path = repository.find("tokenizer_config.json")
    if not (ranks_path and settings_path):
        return False
    return _KIMI_CLASS in str(read_json(settings_path).get("auto_map"))


def _convert_kimi(repository: Repository) -> tokenizers.Tokenizer:
    """Build a backend from Kimi's ranks, without running the class that ships with them."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    settings = read_json(repository.require("tokenizer_config.json"))
    try:
        ranks = _read_tiktoken_ranks(repository.require(_KIMI_RANKS_FILE))
        names = {int(i): token["content"] for i, token in settings.get("added_tokens_decoder", {}).items()}
        reserved_ids = range(len(ranks), len(ranks) + _KIMI_RESERVED_TOKENS)
        special_tokens = [names.get(i, f"<|reserved_token_{i}|>") for i in reserved_ids]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"The tokenizer of {repository.name} is malformed: {error!r}. Fetch it again.") from None
    converter = TikTokenConverter(pattern="|".join(_KIMI_PATTERNS), extra_special_tokens=special_tokens)
    converter.load_tiktoken_bpe = lambda path: ranks  # replaces tiktoken's reader
    return converter.converted()


def _read_tiktoken_ranks(path: Path) -> dict[bytes, int]:
    # tiktoken's own reader caches the file by its path, and would miss a later change to it.
    ranks = {}
    for line in path.read_bytes().splitlines():
        if line.strip():
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
    if not ranks or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"{_KIMI_RANKS_FILE} lacks some ranks")
    return ranks
