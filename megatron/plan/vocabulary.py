"""Which tokenizer a run trains with, and how many embedding rows that takes."""

from dataclasses import replace
from typing import TYPE_CHECKING

from megatron.config.data import DataConfig, TokenizerConfig
from megatron.config.loading import Settings
from megatron.config.model import ModelConfig
from megatron.config.root import RunConfig
from megatron.data.description import Description, Layout, read_description
from megatron.data.locating import dataset_prefix
from megatron.messages import UserError
from megatron.tokenizer import Tokenizer, build_tokenizer
from megatron.tokenizer.huggingface import HuggingFaceTokenizer, completed
from megatron.tokenizer.kinship import first_difference, sample_vocabulary

if TYPE_CHECKING:
    from megatron.checkpoint import StoredModel


def choose_tokenizer(
    settings: Settings,
    config: RunConfig,
    stored: "StoredModel | None",
    resuming: bool,
    notices: list[str],
    to_train: bool,
) -> Tokenizer:
    """The config's or else the model's own, with the end token and chat template of any fine-tuning data."""
    data = _described_datasets(config.data) if to_train else {}
    own = stored.tokenizer() if stored else None
    if stored is None or own is None:
        return _fitted(build_tokenizer(config.tokenizer), data, notices)
    if not any(settings.values.get(key) for key in TokenizerConfig.model_fields):
        return _fitted(own, data, notices)
    try:
        named = build_tokenizer(config.tokenizer)
    except UserError as error:
        if not resuming:
            raise
        notices.append(f"the checkpoint's tokenizer is used, because the config's cannot be: {error}")
        return _fitted(own, data, notices)
    if resuming and not config.checkpoint.allow_data_change and _differ_at_most_in_layout(named, own):
        if named.eod_id != own.eod_id and not any(description.layout for description in data.values()):
            notices.append(
                f"the end token of {stored.source} is kept: id {own.eod_id}, not the config's {named.eod_id}."
            )
        return _fitted(completed(own, named), data, notices)  # the run may have taken its layout from its data
    fitted = _fitted(named, data, notices)
    if own.fingerprint() in (named.fingerprint(), fitted.fingerprint()):
        return fitted
    difference = f"the config's tokenizer differs from that of {stored.source}"
    if resuming and not config.checkpoint.allow_data_change:
        raise UserError(f"{difference}. Restore it, choose a new `save`, or set `allow_data_change: true`.")
    if example := first_difference(sample_vocabulary(own), named):
        problem = f"the config's tokenizer is unrelated to that of {stored.source}: {example}"
        if not config.checkpoint.allow_data_change:
            raise UserError(
                f"{problem}, so the model would read nonsense.\nLeave the tokenizer keys out, and preprocess with the "
                "model's own. To teach it a new vocabulary, set `allow_data_change: true`."
            )
        notices.append(f"warning: {problem}. The model must learn the new vocabulary from the start.")
    else:
        notices.append(f"{difference}, though their ids agree. The config's is used, and goes into the checkpoints.")
    return fitted


def _differ_at_most_in_layout(first: Tokenizer, second: Tokenizer) -> bool:
    if not (isinstance(first, HuggingFaceTokenizer) and isinstance(second, HuggingFaceTokenizer)):
        return False
    return first.backend.to_str() == second.backend.to_str()


def _described_datasets(config: DataConfig) -> dict[str, Description]:
    """Training data first."""
    lists = (config.train_data_paths, config.valid_data_paths, config.test_data_paths)
    paths = [config.data_path] if config.data_path else [path for paths in lists for path in paths or ()]
    return {path: found for path in paths if (found := read_description(dataset_prefix(path) or path))}


def _fitted(tokenizer: Tokenizer, data: dict[str, Description], notices: list[str]) -> Tokenizer:
    for path, description in data.items():
        if example := first_difference(description.vocabulary, tokenizer):
            raise _made_with_another(path, description, example)
    layouts = {path: description.layout for path, description in data.items() if description.layout}
    if not layouts:
        return tokenizer
    path = next((path for path, layout in layouts.items() if layout.templates), next(iter(layouts)))
    layout = layouts[path]
    if others := [other for other in layouts if layouts[other] != layout]:
        notices.append(
            f"warning: {others[0]} has another chat template or end token than {path}, and the model keeps only one. "
            "Preprocess both with the same tokenizer and template."
        )
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        if layout.templates or layout.end_id != tokenizer.eod_id:
            raise _made_with_another(path, data[path], "the run's lacks its chat template or its end token")
        return tokenizer
    for i, token in layout.control_tokens.items():
        if tokenizer.backend.token_to_id(token) != i:
            raise _made_with_another(path, data[path], f"id {i} is {token!r} in the data, and not in the run's")
    return _with_layout(tokenizer, layout, path, notices)


def _with_layout(tokenizer: HuggingFaceTokenizer, layout: Layout, path: str, notices: list[str]) -> Tokenizer:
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


def _made_with_another(path: str, description: Description, example: str) -> UserError:
    return UserError(
        f"{path} was made with another tokenizer than the run's: {example}.\n"
        f"Preprocess it with the run's, or give the config the data's: {description.tokenizer_name}."
    )


def with_vocabulary(model: ModelConfig, tokenizer: Tokenizer, tensor_ranks: int) -> ModelConfig:
    model = model.with_vocabulary(tokenizer.vocab_size, tensor_ranks)
    if tokenizer.vocab_size > model.vocab_rows:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, but the model has only {model.vocab_rows} embedding "
            "rows (`padded_vocab_size`). Use the tokenizer that the model was made for."
        )
    return model
