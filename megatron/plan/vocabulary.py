"""Choose a run's tokenizer, and fit the model's embedding to it.

The base tokenizer is the config's, or else the stored model's. The datasets record the tokenizer that made them, and it
takes their added tokens, chat template and end token. If the three disagree on what an id means, the run is refused.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from megatron.config.loading import Settings
from megatron.config.schema.base import PathKind
from megatron.config.schema.data import TOKENIZER_FILE_KEYS, DataConfig, TokenizerConfig
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import RunConfig, keys_with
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
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.build import (
    Token,
    TokenIdConflictError,
    build_base_tokenizer,
    extend_tokenizer,
    format_tokens,
    missing_tokens,
    new_ids,
    with_tokens_at,
)
from megatron.tokenizer.compatibility import (
    find_vocabulary_mismatch,
    fits_embedding,
    inherit_metadata,
    is_extension_of,
    sample_vocabulary,
)

if TYPE_CHECKING:
    from megatron.checkpoint.stored import StoredModel

Descriptions = dict[str, DatasetDescription]
"""The descriptions of the datasets that have one, by path."""


def choose_tokenizer(
    settings: Settings,
    config: RunConfig,
    stored: "StoredModel | None",
    resuming: bool,
    notices: list[str],
    to_train: bool,
) -> Tokenizer:
    """Return the run's tokenizer, with the tokens, chat template and end token that the config and the data add."""
    datasets = _read_descriptions(config.data) if to_train else {}
    stored_tokenizer = stored.tokenizer() if stored else None
    must_not_change = resuming and not config.checkpoint.allow_data_change

    def with_additions(base: Tokenizer) -> Tokenizer:
        tokenizer = _with_tokens_of_data(base, datasets)  # these come first, because their ids are fixed
        tokenizer = extend_tokenizer(tokenizer, config.tokenizer, add_tokens=to_train or stored is None)
        if stored and to_train and must_not_change:
            _refuse_new_tokens(stored_tokenizer or base, tokenizer, stored.source)
        if not (resuming or config.data.allow_untaught_tokens):
            _refuse_tokens_absent_from_data(config, datasets, base)
        if not config.data.allow_mixed_templates:
            require_one_layout(_layouts_of(datasets), "set `allow_mixed_templates: true`")
        return _with_layout_of_data(tokenizer, datasets, config.tokenizer.chat_template, notices)

    if stored is None or stored_tokenizer is None:
        return with_additions(build_base_tokenizer(config.tokenizer))
    if not any(settings.values.get(key) for key in TOKENIZER_FILE_KEYS):
        return with_additions(stored_tokenizer)

    # Both the config and the model have a tokenizer.
    try:
        configured = build_base_tokenizer(config.tokenizer)
    except UserError as error:
        if not resuming:
            raise
        notices.append(f"the checkpoint's tokenizer is used, because the config's cannot be: {error}")
        return with_additions(stored_tokenizer)

    if (must_not_change or new_ids(configured, stored_tokenizer)) and is_extension_of(stored_tokenizer, configured):
        # The model's is the config's, plus whatever layout and tokens an earlier run took from its data.
        if configured.eod_id != stored_tokenizer.eod_id and not _layouts_of(datasets):
            notices.append(
                f"the end token of {stored.source} is kept: id {stored_tokenizer.eod_id}, "
                f"not the config's {configured.eod_id}."
            )
        return with_additions(inherit_metadata(stored_tokenizer, configured))

    difference = f"the config's tokenizer differs from that of {stored.source}"
    if must_not_change and stored_tokenizer.fingerprint() != configured.fingerprint():
        raise UserError(f"{difference}. Restore it, choose a new `save`, or set `allow_data_change: true`.")
    tokenizer = with_additions(configured)
    if stored_tokenizer.fingerprint() not in (configured.fingerprint(), tokenizer.fingerprint()):
        mismatch = find_vocabulary_mismatch(sample_vocabulary(stored_tokenizer), configured)
        if mismatch:
            problem = f"the config's tokenizer is unrelated to that of {stored.source}: {mismatch}"
            _check_new_vocabulary(settings, config, problem, to_train)
        else:
            notices.append(
                f"{difference}, though their ids agree. The config's is used, and goes into the checkpoints."
            )
    return tokenizer


def with_vocabulary(
    model: ModelConfig, tokenizer: Tokenizer, tensor_ranks: int, stored: "StoredModel | None"
) -> ModelConfig:
    """Return the model with `padded_vocab_size` filled in. Refuse a tokenizer that has more tokens than that."""
    model = model.with_vocabulary(tokenizer.vocab_size, tensor_ranks)
    if not fits_embedding(tokenizer, model.vocab_rows, stored.tokenizer() if stored else None):
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, but the model has only {model.vocab_rows} embedding "
            "rows (`padded_vocab_size`). Use the tokenizer that the model was made for."
        )
    return model


def with_new_tokens(
    stored: "StoredModel", tokenizer: Tokenizer, keys: TokenizerConfig, notices: list[str]
) -> "StoredModel":
    """Return a view of `stored` with an embedding row for each token that is new to it, or itself if none is."""
    old_tokenizer = stored.tokenizer() or build_base_tokenizer(keys)
    ids = new_ids(old_tokenizer, tokenizer)
    if not ids:
        return stored
    from megatron.checkpoint.views import WithResizedVocab

    old_rows = stored.config.vocab_rows
    if not fits_embedding(old_tokenizer, old_rows, old_tokenizer):
        return stored  # not even its own tokenizer fits, which `with_vocabulary` refuses
    ids = sorted({*ids, *range(old_rows, old_tokenizer.vocab_size)})
    text = f"tokens that are new to {stored.source} start at the mean of the others: {format_tokens(tokenizer, ids)}."

    rows = old_rows
    if tokenizer.vocab_size > old_rows:
        # The padding ignores the tensor-parallel size, so that every layout gets the same model.
        unsized = stored.config.model_copy(update={"padded_vocab_size": None})
        rows = unsized.with_vocabulary(tokenizer.vocab_size).vocab_rows
        text += f" The embedding grows from {old_rows:,} rows to {rows:,}."
    notices.append(text)
    return WithResizedVocab(stored, tokenizer, ids, rows)


def resolve_trainable_tokens(
    model: ModelConfig, stored: "StoredModel", data: DataConfig, is_continued: bool, read_weights: bool
) -> "tuple[ModelConfig, StoredModel]":
    """Default `trainable_token_ids` to the tokens that `stored` has yet to learn, if its embedding or head is frozen.

    A continued run keeps its own ids, and gains only the tokens that it adds now.
    """
    from megatron.checkpoint.views import WithMoreTokenRows, WithResizedVocab

    if not _frozen_token_matrices(model):
        return model, stored
    old_ids = set(model.trainable_token_ids or ())
    ids = set(old_ids)
    unresized = stored
    if isinstance(stored, WithResizedVocab):
        ids.update(stored.new_ids)
        unresized = stored.stored
    if not is_continued:
        candidates = {token_id: text for token_id, text in _control_tokens(data).items() if token_id not in ids}
        ids |= _find_untrained_tokens(unresized, candidates, read_weights)
    if ids == old_ids:
        return model, stored

    trainable_ids = tuple(sorted(ids))
    if is_continued:
        stored = WithMoreTokenRows(stored, trainable_ids)
    return model.model_copy(update={"trainable_token_ids": trainable_ids}), stored


# Against the stored model


def _refuse_new_tokens(old: Tokenizer, new: Tokenizer, source: str) -> None:
    ids = new_ids(old, new)
    if ids:
        raise UserError(
            f"the config or its data adds the token {new.decode(ids[:1])!r}, which {source} lacks.\n"
            "Tune that model under a new `save`, with `load` and `finetune: true`, or set `allow_data_change: true`."
        )


def _check_new_vocabulary(settings: Settings, config: RunConfig, problem: str, to_train: bool) -> None:
    """Refuse a tokenizer that is unrelated to the model's, unless the user asks for it and the model can learn it."""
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


def _frozen_token_matrices(model: ModelConfig) -> list[str]:
    """Return which of the embedding and the LM head are frozen."""
    if model.ties_head or model.reward_head:
        matrices = ["embed"]
    else:
        matrices = ["embed", "head"]
    return [name for name in matrices if model.freezes(f"{name}.weight")]


def _find_untrained_tokens(stored: "StoredModel", control_tokens: Mapping[int, str], read_weights: bool) -> set[int]:
    """Return the ids of the control tokens that the model has not been trained on.

    A base model often has a chat's control tokens without having seen them, and may even have the chat template. A
    token that its tokenizer never emits is untrained. For the others, only the weights can tell.
    """
    from megatron.checkpoint.views import find_untrained_ids

    tokens = {token_id: text for token_id, text in control_tokens.items() if token_id < stored.config.vocab_rows}
    untrained = set()
    tokenizer = stored.tokenizer()
    if isinstance(tokenizer, HuggingFaceTokenizer):
        templates = [tokenizer.chat_template or "", *tokenizer.extras.templates.values()]
        emitted = " ".join([*templates, *tokenizer.special_tokens.values()])
        untrained = {token_id for token_id, text in tokens.items() if text not in emitted}
    undecided = sorted(tokens.keys() - untrained)
    if undecided and read_weights:
        untrained |= find_untrained_ids(stored, undecided)
    return untrained


# Against the data


def _dataset_paths(data: DataConfig) -> list[str]:
    """Return the paths of all datasets, with the training data first."""
    dataset_keys = keys_with(PathKind.DATASET)
    keys = [key for key in DataConfig.model_fields if key in dataset_keys]
    paths: list[str | None] = []
    for key in sorted(keys, key=lambda key: "train" not in key):
        value = getattr(data, key)
        if isinstance(value, str):
            paths.append(value)
        else:
            paths.extend(value or ())
    return list(filter(None, paths))


def _read_descriptions(data: DataConfig) -> Descriptions:
    """Read the datasets' descriptions. Datasets of labels and rewards have none."""
    cache = IndexCache(cache_dir(data.data_cache_dir))
    descriptions = {}
    for path in _dataset_paths(data):
        description = read_description(dataset_prefix(path) or path, cache)
        if description:
            descriptions[path] = description
    return descriptions


def _layouts_of(datasets: Descriptions) -> dict[str, ExampleLayout]:
    return {path: description.layout for path, description in datasets.items() if description.layout}


def _control_tokens(data: DataConfig) -> dict[int, str]:
    """Return the tokens that delimit the data's examples and turns, by id."""
    tokens: dict[int, str] = {}
    for layout in _layouts_of(_read_descriptions(data)).values():
        tokens.update(layout.control_tokens)
    return tokens


def _with_tokens_of_data(tokenizer: Tokenizer, datasets: Descriptions) -> Tokenizer:
    """Add the tokens that preprocessing added, at the same ids. Refuse data that was made with another tokenizer."""
    for path, description in datasets.items():
        difference = description.difference_from(tokenizer)
        if difference:
            raise _other_tokenizer_error(path, description, difference)
    for path in sorted(datasets, key=lambda path: min(datasets[path].added_tokens, default=0)):
        description = datasets[path]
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


def _refuse_tokens_absent_from_data(config: RunConfig, datasets: Descriptions, base: Tokenizer) -> None:
    """Refuse `added_tokens` that no dataset was made with, since the model could never learn them."""
    if not datasets:
        return
    if not all(map(dataset_prefix, set(_dataset_paths(config.data)) - datasets.keys())):
        return  # raw text is tokenised with the run's tokenizer, so it may hold any token
    in_data = {token.text for description in datasets.values() for token in description.added_tokens.values()}
    for token in missing_tokens(base, map(Token, config.tokenizer.added_tokens)):
        if token.text not in in_data:
            raise UserError(
                f"`added_tokens` has {token.text!r}, and {next(iter(datasets))} was made without it, so it would never "
                "be learnt.\nGive it to `deepy preprocess --added-tokens`. To add it all the same, set "
                "`allow_untaught_tokens: true`."
            )


def _with_layout_of_data(
    tokenizer: Tokenizer, datasets: Descriptions, configured_template: str | None, notices: list[str]
) -> Tokenizer:
    """Give the tokenizer the chat template and special tokens of the data's examples, which override the config's."""
    layouts = _layouts_of(datasets)
    if not layouts:
        return tokenizer
    path = primary_layout_name(layouts)
    layout = layouts[path]
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        if layout.end_id != tokenizer.eod_id:
            raise _other_tokenizer_error(path, datasets[path], "the run's lacks its end token")
        return tokenizer
    for token_id, token in layout.control_tokens.items():
        if tokenizer.backend.token_to_id(token) != token_id:
            difference = f"id {token_id} is {token!r} in the data, and not in the run's"
            raise _other_tokenizer_error(path, datasets[path], difference)

    chat_template = tokenizer.chat_template
    extras = tokenizer.extras
    if layout.templates:
        named_templates = dict(layout.templates)
        chat_template = named_templates.pop("default", chat_template)
        extras = replace(extras, templates=named_templates)
    end_token = tokenizer.backend.id_to_token(layout.end_id) or tokenizer.special_tokens["eos_token"]
    special_tokens = {**tokenizer.special_tokens, **layout.special_tokens, "eos_token": end_token}
    updated = HuggingFaceTokenizer(tokenizer.backend, special_tokens, chat_template, extras)

    taken = []
    if chat_template != tokenizer.chat_template:
        taken.append("the chat template")
        if configured_template:
            notices.append(
                f"`chat_template: {configured_template}` is ignored, because {path} was written with another."
            )
    if updated.eod_id != tokenizer.eod_id:
        taken.append(f"the end token {end_token}")
    if taken:
        notices.append(f"the run's tokenizer takes {' and '.join(taken)} from {path}, and so will an export.")
    return updated


def _other_tokenizer_error(path: str, description: DatasetDescription, difference: str) -> UserError:
    return UserError(
        f"{path} was made with another tokenizer than the run's: {difference}.\n"
        f"Preprocess it with the run's, or give the config the data's: {description.tokenizer_name}."
    )
