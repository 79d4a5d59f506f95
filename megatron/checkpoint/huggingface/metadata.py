"""The padding token of an exported reward model.

`transformers` reads a reward at the last token that is not padding, and TRL pads with the end token where a tokenizer
names no other. So the padding token is part of the function that a classifier computes.

An export's files other than its weights: the origin's, with what the run changed.

Loads a staged export with `transformers`, as its recipient will, and compares it with the run.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers
import torch.nn.functional as F
from torch import Tensor

from megatron.checkpoint.huggingface.config import read_config, revise_config, write_config
from megatron.checkpoint.huggingface.families.base import Family
from megatron.checkpoint.huggingface.families.dense import PHI3
from megatron.checkpoint.huggingface.files import CONFIG, GENERATION_CONFIG
from megatron.checkpoint.huggingface.portability import Fit, same_function
from megatron.checkpoint.opening import origin_of
from megatron.checkpoint.origin import Origin, flatten_ids
from megatron.checkpoint.provenance import TOKEN_IDS, end_of_reply_ids, generation_config
from megatron.checkpoint.stored import WEIGHTS, StoredModel, View
from megatron.config.errors import show
from megatron.config.schema.model import ModelConfig
from megatron.files import read_json
from megatron.messages import UserError, notice
from megatron.tokenizer.base import (
    SENTENCEPIECE_FILE,
    HuggingFaceTokenizer,
    Tokenizer,
    added_tokens_decoder,
    write_json,
)

_NEW_TOKEN = "<|padding|>"


class _Padded(View):
    """Its embedding has zeros in any rows beyond the stored ones."""

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        tensor = self.stored.read(name, kind)
        new_rows = self.config.vocab_rows - self.stored.config.vocab_rows
        return F.pad(tensor, (0, 0, 0, new_rows)) if name == "embed.weight" and new_rows else tensor


def padding_id(stored: StoredModel, tokenizer: Tokenizer | None, wanted: int | None) -> int | None:
    """A token of the vocabulary with which `transformers` gives the model's own rewards, if there is one."""
    own = stored.config.reward_pad_token_id
    ends = _end_tokens(stored, tokenizer)
    if wanted in (None, own):
        return own if own is not None else _spare_token(tokenizer, ends)
    if wanted in ends:
        raise UserError(
            f"--pad-token-id {wanted} ends a text, and {stored.source} reads its reward at that token. `transformers` "
            "would take it for padding, and read the one before.\nLeave the flag out, and the export gets a safe one."
        )
    if own in ends:
        raise UserError(
            f"{stored.source} reads its reward before the end token {own}, which is its padding. With --pad-token-id "
            f"{wanted}, `transformers` would read it at the end token.\nLeave the flag out to keep the rewards."
        )
    return wanted


def with_padding_token(
    stored: StoredModel, tokenizer: Tokenizer | None, wanted: int | None, may_add: bool
) -> tuple[StoredModel, Tokenizer | None]:
    """The reward model with `reward_pad_token_id` settled. Where no token will do, the tokenizer gets a new one."""
    pad_token_id = padding_id(stored, tokenizer, wanted)
    rows = stored.config.vocab_rows
    if pad_token_id is None and may_add and isinstance(tokenizer, HuggingFaceTokenizer):
        tokenizer = tokenizer.with_padding_token(_NEW_TOKEN)
        pad_token_id = tokenizer.backend.get_vocab()[_NEW_TOKEN]
    if tokenizer and pad_token_id is not None and pad_token_id >= rows:
        rows = math.ceil(tokenizer.vocab_size / 8) * 8
    config = stored.config.model_copy(update={"reward_pad_token_id": pad_token_id, "padded_vocab_size": rows})
    return _Padded(stored, config), tokenizer


def base_keeps_rewards(stored: StoredModel, tokenizer: Tokenizer | None, origin: Origin) -> bool:
    """Whether PEFT reads an adapter's rewards at the run's token. It goes by the config of the base."""
    own = stored.config.reward_pad_token_id
    if own is None:
        return origin.config.get("pad_token_id") not in _end_tokens(stored, tokenizer)
    return read_config(origin.config, origin.name)[1].reward_pad_token_id == own


def _end_tokens(stored: StoredModel, tokenizer: Tokenizer | None) -> set[int]:
    if tokenizer is None:
        return set(flatten_ids(generation_config(stored, None).get("eos_token_id")))
    return {tokenizer.eod_id, *end_of_reply_ids(tokenizer)}


def _spare_token(tokenizer: Tokenizer | None, ends: set[int]) -> int | None:
    """The tokenizer's own padding. It must not start texts either, since `transformers` does not train its row."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return None
    added = tokenizer.backend.get_added_tokens_decoder().values()
    spare = [token.content for token in added if token.special and "pad" in token.content.lower()]
    tokens = [tokenizer.special_tokens.get("pad_token"), *spare]
    start = tokenizer.special_tokens.get("bos_token")
    ids = (tokenizer.backend.token_to_id(token) for token in tokens if token and token != start)
    return next((i for i in ids if i not in ends), None)


# These name code, files and tensors that an export does not have.
_LEFT_BEHIND = re.compile(
    r"_.*|auto_map|custom_pipelines|tokenizer_class|transformers_weights|architectures|quantization_config"
    r"|(.*_)?(mtp|nextn)_.*"
)


@dataclass(frozen=True)
class Description:
    model: ModelConfig
    origin: Origin | None
    token_ids: Mapping[str, Any]
    """Those of config.json."""
    generation: Mapping[str, Any]
    tokenizer_changes: Mapping[str, Any]
    """New values for entries of tokenizer_config.json, where it has them."""
    pad_token_id: int | None

    @classmethod
    def of(cls, stored: StoredModel, tokenizer: Tokenizer | None, pad_token_id: int | None) -> "Description":
        origin, generation = origin_of(stored), generation_config(stored, tokenizer)
        origin = origin.under(tokenizer) if origin else None
        source_ends = flatten_ids(origin.generation.get("eos_token_id") if origin else None)
        ids = {key: generation.get(key) for key in TOKEN_IDS} | {"pad_token_id": None}
        ids |= {key: origin.config[key] for key in TOKEN_IDS if origin and key in origin.config}
        ends = list(flatten_ids(ids["eos_token_id"]))
        known = {*ends, *source_ends}
        if new := [i for i in flatten_ids(generation.get("eos_token_id")) if i not in known]:
            ids["eos_token_id"] = new + ends if len(new + ends) > 1 else new[0]
        if stored.config.reward_head:
            ids["pad_token_id"] = padding_id(stored, tokenizer, pad_token_id)
        if pad_token_id is not None:
            if not 0 <= pad_token_id < (tokenizer.vocab_size if tokenizer else stored.config.vocab_rows):
                raise UserError(f"--pad-token-id {pad_token_id} is not a token of the vocabulary.")
            ids["pad_token_id"] = generation["pad_token_id"] = pad_token_id
        context = stored.config.max_position_embeddings
        before = read_config(origin.config, origin.name)[1].max_position_embeddings if origin else None
        if before is not None and generation.get("max_length") == before:
            generation["max_length"] = context
        changes = {} if before == context else {"model_max_length": context}
        return cls(stored.config, origin, ids, generation, changes, pad_token_id)

    def bare(self) -> "Description":
        """With nothing of the origin but its token ids."""
        generation = {key: value for key, value in self.generation.items() if key in TOKEN_IDS}
        return replace(self, origin=None, generation=generation)

    def write_configs(self, folder: Path, fit: Fit, type_name: str) -> None:
        model = self.model.model_copy(update={"attention_scale": fit.config.attention_scale})
        content = write_config(fit.family, model)
        if self.origin:
            said = {key: value for key, value in self.origin.config.items() if not _LEFT_BEHIND.fullmatch(key)}
            content = revise_config(said, fit.family, model, self.origin.name)
        # Without a version, transformers takes a large Mistral tokenizer for a faulty one, and advises changing it.
        stamp = {"transformers_version": version("transformers")}
        write_json(
            folder / CONFIG, {**content, **self.token_ids, "dtype": type_name, "torch_dtype": type_name, **stamp}
        )
        if not self.model.reward_head:
            write_json(folder / GENERATION_CONFIG, {**self.generation, **stamp})

    def write_tokenizer(self, folder: Path, tokenizer: Tokenizer, family: Family | None = None) -> None:
        tokenizer.save_huggingface(folder)
        settings = read_json(folder / "tokenizer_config.json")
        settings |= {key: value for key, value in self.tokenizer_changes.items() if key in settings}
        settings.pop("processor_class", None)  # an export has no files for images
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if self.pad_token_id is not None:
            settings["pad_token"] = backend.id_to_token(self.pad_token_id)
        elif self.model.reward_head:
            # The tokenizer must pad with what the classifier skips. An ordinary token would become special by that.
            token = backend.get_added_tokens_decoder().get(self.token_ids["pad_token_id"])
            if token or self.token_ids["pad_token_id"] is None:
                settings["pad_token"] = token and token.content
        if (folder / SENTENCEPIECE_FILE).exists():
            # llama.cpp's converter then reads that file, and finds only here the tokens that it lacks.
            settings["added_tokens_decoder"] = added_tokens_decoder(backend)
        elif family is PHI3 and isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            settings["tokenizer_class"] = "GPT2Tokenizer"  # by this name llama.cpp's converter knows Phi-4's BPE
        write_json(folder / "tokenizer_config.json", settings)


# Tokenizers of one vocabulary part over spaces, digits, contractions, accents and unknown characters.
_TEXTS = (
    "It is a truth universally acknowledged, that a single man must be in want of a wife.",
    " Two  spaces,\ta tab and a last space ",
    "Lines end.\nThey're blank,\n\n    or DON'T start at 0!\r\n",
    "In 1813, 1234567 copies cost $3.50 (f(x)=a_b+1).",
    "naïve café, cafe\u0301, Größe, привет, 中文 and 😀",
)
_TOKENS_PER_TEXT = 16
_SAMPLED_TOKENS = 1024
_MOST_TIES = 2


def find_difference(folder: Path, fit: Fit, tokenizer: Tokenizer | None) -> str | None:
    """What `transformers` makes of the folder that the run did not. The weights need not be there yet."""
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if (folder / GENERATION_CONFIG).exists():
            GenerationConfig.from_pretrained(folder)
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if tokenizer else None
        if not same_function(read_config(config.to_dict(), "config.json")[1], fit.config):
            return "transformers reads its config.json as another model"
        if fit.config.reward_head and type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            return "transformers has no sequence classifier of this family"
        return _tokenizer_difference(loaded, tokenizer) if tokenizer else None
    except Exception as error:  # the library's checks raise many kinds
        return f"transformers cannot load it: {' '.join(str(error).split())[:300]}"


def _tokenizer_difference(loaded: Any, tokenizer: Tokenizer) -> str | None:
    def differs(text: str) -> bool:
        return loaded.encode(text, verbose=False) != tokenizer.encode(text)

    own = tokenizer if isinstance(tokenizer, HuggingFaceTokenizer) else None
    added = [token.content for token in own.backend.get_added_tokens_decoder().values()] if own else []
    # An ordinary token that is given a role, as by --pad-token-id, becomes special. That was asked for.
    promoted = set(loaded.all_special_tokens).difference(added) if own else set()
    subject = f"transformers loads its tokenizer as {type(loaded).__name__}, which"
    texts = (*_TEXTS, *_texts_of_vocabulary(tokenizer), *(f"a{token} b {token}" for token in added))
    wrong = [text for text in texts if not any(token in text for token in promoted) and differs(text)]
    # A translated unigram model may break a tie between two cuts of an odd word the other way.
    if wrong and (own or wrong[0] in _TEXTS or len(wrong) > _MOST_TIES):
        return f"{subject} gives other ids than the run's for {show(wrong[0])}"
    ids = tokenizer.encode(_TEXTS[0])
    if loaded.decode(ids, clean_up_tokenization_spaces=False) != tokenizer.decode(ids):
        return f"{subject} turns ids into other text than the run's"
    if loaded.eos_token_id != tokenizer.eod_id or len(loaded) > tokenizer.vocab_size:
        return f"{subject} has other special tokens than the run's"
    # By lines, because transformers makes all line ends alike, as Jinja does.
    if own and own.chat_template and loaded.get_chat_template().splitlines() != own.chat_template.splitlines():
        return f"{subject} has another chat template than the run's"
    for token in sorted(promoted):
        if differs(f"a{token}{token} {token}s"):
            notice(
                f"{show(token)} is a special token in the export only, so text that contains it gets other ids there"
            )
    return None


def _texts_of_vocabulary(tokenizer: Tokenizer) -> list[str]:
    """Text in the tokenizer's own languages, of tokens that text can give."""
    sample = range(0, tokenizer.vocab_size, max(tokenizer.vocab_size // _SAMPLED_TOKENS, 1))
    ids = [i for i in sample if i in tokenizer.encode(tokenizer.decode([i]))]
    return [tokenizer.decode(ids[start : start + _TOKENS_PER_TEXT]) for start in range(0, len(ids), _TOKENS_PER_TEXT)]
