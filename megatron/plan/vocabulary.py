"""Which tokenizer a run trains with, and how many embedding rows that takes."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from megatron.config.build import RunConfig
from megatron.config.loading import Settings
from megatron.config.schema.base import PathKind
from megatron.config.schema.data import TOKENIZER_FILE_KEYS, DataConfig, TokenizerConfig
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import keys_with
from megatron.data.description import (
    DatasetDescription,
    ExampleLayout,
    primary_layout_name,
    read_description,
    require_one_layout,
)
from megatron.data.index_cache import IndexCache
from megatron.data.opening import dataset_prefix
from megatron.messages import UserError
from megatron.paths import cache_dir
from megatron.tokenizer.additions import (
    Token,
    TokenIdConflictError,
    format_tokens,
    missing_tokens,
    new_ids,
    with_tokens_at,
)
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.build import build_base_tokenizer, extend_tokenizer
from megatron.tokenizer.compatibility import (
    find_vocabulary_mismatch,
    fits_embedding,
    inherit_metadata,
    is_extension_of,
    sample_vocabulary,
)

if TYPE_CHECKING:
    from megatron.checkpoint.stored import StoredModel


def choose_tokenizer(
    settings: Settings,
    config: RunConfig,
    stored: "StoredModel | None",
    resuming: bool,
    notices: list[str],
    to_train: bool,
) -> Tokenizer:
    """The config's or else the model's own, with the tokens, template and end token that keys and data add."""
    data = _described_datasets(config.data) if to_train else {}
    own = stored.tokenizer() if stored else None

    def finished(base: Tokenizer) -> Tokenizer:
        tokenizer = _with_tokens_of(data, base)  # first, because their ids are fixed
        tokenizer = extend_tokenizer(tokenizer, config.tokenizer, add_tokens=to_train or stored is None)
        if stored and resuming and to_train and not config.checkpoint.allow_data_change:
            _refuse_new_tokens(own or base, tokenizer, stored.source)
        if not (resuming or config.data.allow_untaught_tokens):
            _refuse_untaught_tokens(config, data, base)
        if not config.data.allow_mixed_templates:
            layouts = {path: one.layout for path, one in data.items() if one.layout}
            require_one_layout(layouts, "set `allow_mixed_templates: true`")
        return _fitted(tokenizer, data, notices, config.tokenizer.chat_template)

    if stored is None or own is None:
        return finished(build_base_tokenizer(config.tokenizer))
    if not any(settings.values.get(key) for key in TOKENIZER_FILE_KEYS):
        return finished(own)
    try:
        named = build_base_tokenizer(config.tokenizer)
    except UserError as error:
        if not resuming:
            raise
        notices.append(f"the checkpoint's tokenizer is used, because the config's cannot be: {error}")
        return finished(own)
    unchanged = resuming and not config.checkpoint.allow_data_change
    if (unchanged or new_ids(named, own)) and is_extension_of(own, named):
        if named.eod_id != own.eod_id and not any(description.layout for description in data.values()):
            notices.append(
                f"the end token of {stored.source} is kept: id {own.eod_id}, not the config's {named.eod_id}."
            )
        return finished(inherit_metadata(own, named))  # the run may have taken its layout and some tokens from its data
    difference = f"the config's tokenizer differs from that of {stored.source}"
    if unchanged and own.fingerprint() != named.fingerprint():
        raise UserError(f"{difference}. Restore it, choose a new `save`, or set `allow_data_change: true`.")
    fitted = finished(named)
    if own.fingerprint() in (named.fingerprint(), fitted.fingerprint()):
        return fitted
    if example := find_vocabulary_mismatch(sample_vocabulary(own), named):
        problem = f"the config's tokenizer is unrelated to that of {stored.source}: {example}"
        if not config.checkpoint.allow_data_change:
            raise UserError(
                f"{problem}, so the model would read nonsense.\nLeave the tokenizer keys out, and preprocess with the "
                "model's own. To teach it a new vocabulary, set `allow_data_change: true`."
            )
        frozen = _frozen_token_matrices(config.model)
        if to_train and frozen and settings.values.get("trainable_token_ids") is None:
            raise UserError(
                f"{problem}, and frozen rows cannot learn a new vocabulary.\n"
                f"Set `unfreeze: {json.dumps([*config.model.unfreeze, *frozen])}`. To train only some rows or none, "
                "list them in `trainable_token_ids`."
            )
    else:
        notices.append(f"{difference}, though their ids agree. The config's is used, and goes into the checkpoints.")
    return fitted


def _refuse_new_tokens(own: Tokenizer, tokenizer: Tokenizer, source: str) -> None:
    if ids := new_ids(own, tokenizer):
        raise UserError(
            f"the config or its data adds the token {tokenizer.decode(ids[:1])!r}, which {source} lacks.\n"
            "Tune that model under a new `save`, with `load` and `finetune: true`, or set `allow_data_change: true`."
        )


def _data_paths(config: DataConfig) -> list[str]:
    """Training data first."""
    dataset_keys = keys_with(PathKind.DATASET)
    keys = [key for key in DataConfig.model_fields if key in dataset_keys]
    given = filter(None, (getattr(config, key) for key in sorted(keys, key=lambda key: "train" not in key)))
    return [path for value in given for path in ([value] if isinstance(value, str) else value) if path]


def _described_datasets(config: DataConfig) -> dict[str, DatasetDescription]:
    """Datasets of labels and rewards have no description."""
    paths = _data_paths(config)
    cache = IndexCache(cache_dir(config.data_cache_dir))
    found = {path: read_description(dataset_prefix(path) or path, cache) for path in paths}
    return {path: description for path, description in found.items() if description}


def _control_tokens(config: DataConfig) -> dict[int, str]:
    """The tokens that lay out the data's examples, by id."""
    layouts = filter(None, (description.layout for description in _described_datasets(config).values()))
    return {i: text for layout in layouts for i, text in layout.control_tokens.items()}


def _with_tokens_of(data: dict[str, DatasetDescription], tokenizer: Tokenizer) -> Tokenizer:
    for path, description in data.items():
        if example := description.difference_from(tokenizer):
            raise _made_with_another(path, description, example)
    for path, description in sorted(data.items(), key=lambda entry: min(entry[1].added_tokens, default=0)):
        if description.added_tokens or (description.layout and description.layout.templates):
            try:
                tokenizer = with_tokens_at(tokenizer, description.added_tokens)
            except TokenIdConflictError as error:
                raise UserError(
                    f"{path} was made with another tokenizer than the run's: {error} in the data, and cannot be in the "
                    "run's.\nPreprocess all its data with the run's tokenizer, and with the same --chat-template and "
                    "--added-tokens."
                ) from None
    return tokenizer


def _refuse_untaught_tokens(config: RunConfig, data: dict[str, DatasetDescription], base: Tokenizer) -> None:
    """Raw text is tokenised with the run's tokenizer. Other data has only the tokens that it was made with."""
    if not data or not all(map(dataset_prefix, set(_data_paths(config.data)) - data.keys())):
        return
    taught = {token.text for description in data.values() for token in description.added_tokens.values()}
    for token in missing_tokens(base, map(Token, config.tokenizer.added_tokens)):
        if token.text not in taught:
            raise UserError(
                f"`added_tokens` has {token.text!r}, and {next(iter(data))} was made without it, so it would never be "
                "learnt.\nGive it to `deepy preprocess --added-tokens`. To add it all the same, set "
                "`allow_untaught_tokens: true`."
            )


def _fitted(
    tokenizer: Tokenizer, data: dict[str, DatasetDescription], notices: list[str], template: str | None
) -> Tokenizer:
    """With the layout of the data's examples, which wins over the config's `template`."""
    layouts = {path: description.layout for path, description in data.items() if description.layout}
    if not layouts:
        return tokenizer
    path = primary_layout_name(layouts)
    layout = layouts[path]
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        if layout.end_id != tokenizer.eod_id:
            raise _made_with_another(path, data[path], "the run's lacks its end token")
        return tokenizer
    for i, token in layout.control_tokens.items():
        if tokenizer.backend.token_to_id(token) != i:
            raise _made_with_another(path, data[path], f"id {i} is {token!r} in the data, and not in the run's")
    if template and layout.templates.get("default", tokenizer.chat_template) != tokenizer.chat_template:
        notices.append(f"`chat_template: {template}` is ignored, because {path} was written with another.")
    return _with_layout(tokenizer, layout, path, notices)


def _with_layout(tokenizer: HuggingFaceTokenizer, layout: ExampleLayout, path: str, notices: list[str]) -> Tokenizer:
    end = tokenizer.backend.id_to_token(layout.end_id) or tokenizer.special_tokens["eos_token"]
    special = {**tokenizer.special_tokens, **layout.special_tokens, "eos_token": end}
    template, extras = tokenizer.chat_template, tokenizer.extras
    if layout.templates:
        named = dict(layout.templates)
        template, extras = named.pop("default", template), replace(extras, templates=named)
    fitted = HuggingFaceTokenizer(tokenizer.backend, special, template, extras)
    taken = ["the chat template"] * (template != tokenizer.chat_template)
    taken += [f"the end token {end}"] * (fitted.eod_id != tokenizer.eod_id)
    if taken:
        notices.append(f"the run's tokenizer takes {' and '.join(taken)} from {path}, and so will an export.")
    return fitted


def _made_with_another(path: str, description: DatasetDescription, example: str) -> UserError:
    return UserError(
        f"{path} was made with another tokenizer than the run's: {example}.\n"
        f"Preprocess it with the run's, or give the config the data's: {description.tokenizer_name}."
    )


def grown_for(tokenizer: Tokenizer, stored: "StoredModel", keys: TokenizerConfig, notices: list[str]) -> "StoredModel":
    """The model with a row for each of the tokenizer's new tokens, or itself if there is none."""
    own = stored.tokenizer() or build_base_tokenizer(keys)
    if not (ids := new_ids(own, tokenizer)):
        return stored
    from megatron.checkpoint.views import WithResizedVocab

    rows = before = stored.config.vocab_rows
    if not fits_embedding(own, before, own):
        return stored  # not even its own tokenizer fits, which is refused later
    ids = sorted({*ids, *range(before, own.vocab_size)})
    if tokenizer.vocab_size > rows:  # the same for any number of tensor ranks
        unsized = stored.config.model_copy(update={"padded_vocab_size": None})
        rows = unsized.with_vocabulary(tokenizer.vocab_size).vocab_rows
    texts = format_tokens(tokenizer, ids)
    growth = f" The embedding grows from {before:,} rows to {rows:,}." * (rows > before)
    notices.append(f"tokens that are new to {stored.source} start at the mean of the others: {texts}.{growth}")
    return WithResizedVocab(stored, tokenizer, ids, rows)


def settle_token_rows(
    model: ModelConfig, stored: "StoredModel", data: DataConfig, goes_on: bool, read_weights: bool
) -> "tuple[ModelConfig, StoredModel]":
    """With the `trainable_token_ids` that a config leaves open: the tokens that `stored` has yet to learn.

    A run that goes on keeps its own, and gains only the tokens that it adds now.
    """
    from megatron.checkpoint.views import WithMoreTokenRows, WithResizedVocab

    if not _frozen_token_matrices(model):
        return model, stored
    added = stored.new_ids if isinstance(stored, WithResizedVocab) else ()
    ids = {*added, *(model.trainable_token_ids or ())}
    if not goes_on:
        before = stored.stored if isinstance(stored, WithResizedVocab) else stored
        ids |= _unlearnt(before, {i: text for i, text in _control_tokens(data).items() if i not in ids}, read_weights)
    if ids == set(model.trainable_token_ids or ()):
        return model, stored
    settled = tuple(sorted(ids))
    model = model.model_copy(update={"trainable_token_ids": settled})
    return model, WithMoreTokenRows(stored, settled) if goes_on else stored


def _frozen_token_matrices(model: ModelConfig) -> list[str]:
    matrices = ["embed"] if model.ties_head or model.reward_head else ["embed", "head"]
    return [name for name in matrices if model.freezes(f"{name}.weight")]


def _unlearnt(stored: "StoredModel", control_tokens: Mapping[int, str], read_weights: bool) -> set[int]:
    """A base model often has a chat's control tokens without having seen them, and may even have the template."""
    from megatron.checkpoint.views import find_untrained_ids

    tokens = {i: text for i, text in control_tokens.items() if i < stored.config.vocab_rows}
    unused = set()
    if isinstance(own := stored.tokenizer(), HuggingFaceTokenizer):
        uses = " ".join([own.chat_template or "", *own.extras.templates.values(), *own.special_tokens.values()])
        unused = {i for i, text in tokens.items() if text not in uses}
    doubtful = sorted(tokens.keys() - unused)
    return unused | find_untrained_ids(stored, doubtful) if doubtful and read_weights else unused


def with_vocabulary(
    model: ModelConfig, tokenizer: Tokenizer, tensor_ranks: int, stored: "StoredModel | None"
) -> ModelConfig:
    model = model.with_vocabulary(tokenizer.vocab_size, tensor_ranks)
    if not fits_embedding(tokenizer, model.vocab_rows, stored.tokenizer() if stored else None):
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, but the model has only {model.vocab_rows} embedding "
            "rows (`padded_vocab_size`). Use the tokenizer that the model was made for."
        )
    return model
