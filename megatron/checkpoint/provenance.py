"""The runs that a model's weights have been through. Checkpoints and model cards hand the list on.

A stored model's generation config: its origin's, with what the run changed. Export, generate and eval share it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megatron.checkpoint.huggingface.peft_reader import AdaptedModel
from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.checkpoint.manifest import Stage
from megatron.checkpoint.opening import origin_of
from megatron.checkpoint.origin import Origin, flatten_ids, read_card_head
from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import StoredModel, View, unwrap_views
from megatron.config.schema.objectives import objective_spec
from megatron.data.position import DataPosition
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.repository import Repository

CARD_KEY = "deepy_stages"

_STAGES = TypeAdapter(tuple[Stage, ...])


def earlier_stages(stored: StoredModel) -> tuple[Stage, ...]:
    """Those before the run that wrote `stored`, oldest first."""
    if isinstance(stored, DeepyCheckpoint):
        return stored.manifest.history
    if isinstance(stored, HuggingFaceModel | AdaptedModel) and (stages := _stages_in_card(stored.repository)):
        return stages
    return earlier_stages(stored.stored) if isinstance(stored, View) else ()


def _stages_in_card(model: Repository) -> tuple[Stage, ...]:
    try:
        return _STAGES.validate_python(read_card_head(model).get(CARD_KEY, ()))
    except ValidationError:  # anyone may have edited the card
        return ()


def all_stages(stored: StoredModel) -> tuple[Stage, ...]:
    earlier = earlier_stages(stored)
    progress = stored.progress
    length = stored.settings.get("seq_length")
    if not (progress and progress.step and length):
        return earlier
    stage = Stage(
        objective=_objective(stored.settings),
        start=None if earlier else _start(stored),
        steps=progress.step,
        tokens=progress.samples_consumed * length,
        data=_tokens_by_source(progress.data_position, length) if progress.data_position else {},
    )
    return (*earlier, stage)


def stages_before_run(stored: StoredModel | None, goes_on: bool) -> tuple[Stage, ...]:
    """For a run that starts from `stored`. One that `goes_on` counts its steps and data as its own."""
    if stored is None:
        return ()
    return earlier_stages(stored) if goes_on else all_stages(stored)


def public_name(origin: Origin) -> str:
    """Folders go by their names alone, since a card gets published."""
    return f"{origin.name.partition('@')[0]}@{origin.commit}" if origin.commit else Path(origin.name).name


def _start(stored: StoredModel) -> str | None:
    origin = origin_of(stored)
    load = stored.settings.get("load") if stored.settings.get("finetune") else None
    if load and not (origin and Path(origin.name) == Path(load)):
        return Path(load).name  # such as a run whose checkpoints keep no history
    return public_name(origin) if origin else None


def _objective(settings: Mapping[str, Any]) -> str:
    objective = objective_spec(settings.get("train_impl"))
    return objective.label or objective.name


def _tokens_by_source(stored: Mapping[str, Any], length: int) -> dict[str, int]:
    position = DataPosition.from_json(stored)
    totals: dict[str, int] = {}
    for source, samples in zip(position.sources, position.consumed, strict=True):
        name = Path(source.name).name
        totals[name] = totals.get(name, 0) + samples * length
    return totals


TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# With the first, transformers may make the generation config anew from config.json.
_LEFT_BEHIND = ("_from_model_config", "transformers_version", "_commit_hash")


def generation_config(stored: StoredModel, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """As the content of generation_config.json."""
    files = unwrap_views(stored)
    untrained = isinstance(files, HuggingFaceModel) and tokenizer and files.origin.eod_id == tokenizer.eod_id
    return build_generation_config(
        origin_of(stored), None if untrained else stored.settings, stored.config.vocab_rows, tokenizer
    )


def build_generation_config(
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
        ends = list(flatten_ids(content["eos_token_id"]))
        if settings is not None and (missing := [i for i in _learned_ends(settings, tokenizer) if i not in ends]):
            content["eos_token_id"] = missing + ends
        # Earlier versions banned the padding rows, and with them any token that is added later.
        if content.get("suppress_tokens") == list(range(tokenizer.vocab_size, rows)):
            del content["suppress_tokens"]
    return {key: value for key, value in content.items() if key not in _LEFT_BEHIND}


def _learned_ends(settings: Mapping[str, Any], tokenizer: Tokenizer) -> list[int]:
    """The tokens that ended documents and replies in training."""
    on_labels = any(value for key, value in settings.items() if "label_data_path" in key)
    return list(dict.fromkeys([tokenizer.eod_id, *(end_of_reply_ids(tokenizer) if on_labels else ())]))


def end_of_reply_ids(tokenizer: Tokenizer) -> list[int]:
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
