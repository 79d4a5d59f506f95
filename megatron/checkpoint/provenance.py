"""What a model inherits from the models and runs before it: its training history and generation config.

The history is a list of `Stage`s, one for each run. Checkpoints carry it in their manifest, and exports in their model
card, so it survives any chain of training, exporting and fine-tuning.

The generation config is the origin's, updated for what training changed. Export, generation and evaluation all use it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron.checkpoint.format import Progress, Stage
from megatron.checkpoint.origin import Origin, flatten_ids
from megatron.checkpoint.stored import StoredModel, unwrap_views
from megatron.config.schema.objectives import objective_spec
from megatron.data.position import DataPosition
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer

SPECIAL_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")

# With `_from_model_config`, transformers may rebuild the generation config from config.json.
_DROPPED_GENERATION_KEYS = ("_from_model_config", "transformers_version", "_commit_hash")


def training_stages(stored: StoredModel) -> tuple[Stage, ...]:
    """Return every run that the weights have been through, oldest first, including the one that wrote `stored`."""
    earlier = stored.history
    progress = stored.progress
    seq_length = stored.settings.get("seq_length")
    if not (progress and progress.step and seq_length):
        return earlier
    stage = Stage(
        objective=_objective_name(stored.settings),
        start=None if earlier else _starting_model(stored),
        steps=progress.step,
        tokens=progress.samples_consumed * seq_length,
        data=_tokens_by_dataset(progress, seq_length),
    )
    return (*earlier, stage)


def stages_before_run(stored: StoredModel | None, resumes: bool) -> tuple[Stage, ...]:
    """Return the history for a run that starts from `stored`. A run that `resumes` it continues its last stage."""
    if stored is None:
        return ()
    if resumes:
        return stored.history
    return training_stages(stored)


def generation_config(stored: StoredModel, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Return the content of generation_config.json for a stored model that is used with `tokenizer`."""
    settings: Mapping[str, Any] | None = stored.settings
    origin = stored.origin
    is_origin_itself = not unwrap_views(stored).settings  # only a Hugging Face model has no settings
    if is_origin_itself and origin and tokenizer and origin.eod_id == tokenizer.eod_id:
        settings = None
    return build_generation_config(origin, settings, stored.config.vocab_rows, tokenizer)


def build_generation_config(
    origin: Origin | None, settings: Mapping[str, Any] | None, vocab_rows: int, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """Return the content of generation_config.json for a run with these `settings`.

    `settings` is None for a model that Deepy has not changed, and that has therefore learned no new stop token.
    """
    content: dict[str, Any] = {}
    if tokenizer is not None:
        prefix = tokenizer.encode("")
        content["bos_token_id"] = prefix[0] if prefix else tokenizer.eod_id
        content["eos_token_id"] = tokenizer.eod_id
        content["pad_token_id"] = tokenizer.eod_id
    if origin:
        origin = origin.for_tokenizer(tokenizer)
        content |= {key: origin.config[key] for key in SPECIAL_TOKEN_KEYS if origin.config.get(key) is not None}
        content |= {key: value for key, value in origin.generation.items() if value is not None}

    # This entry is Deepy's own, and transformers ignores it.
    if settings and settings.get("prompt_line_break") is not None:
        content.pop("prompt_line_break", None)
        if settings["prompt_line_break"]:
            content["prompt_line_break"] = True

    if tokenizer is not None:
        if settings is not None:
            stop_ids = list(flatten_ids(content["eos_token_id"]))
            missing = [i for i in _trained_stop_ids(settings, tokenizer) if i not in stop_ids]
            if missing:
                content["eos_token_id"] = missing + stop_ids
        # Earlier releases suppressed the padding rows, which would also suppress any token that is added later.
        if content.get("suppress_tokens") == list(range(tokenizer.vocab_size, vocab_rows)):
            del content["suppress_tokens"]

    for key in _DROPPED_GENERATION_KEYS:
        content.pop(key, None)
    return content


def end_of_reply_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the special token that the chat template puts after a reply, as a list of at most one id.

    In Gemma and in Qwen's base models, this token is not the EOS token.
    """
    if not isinstance(tokenizer, HuggingFaceTokenizer) or not tokenizer.chat_template:
        return []
    from transformers.utils.chat_template_utils import render_jinja_template

    reply = "The end of the reply"
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
    try:
        [text], _ = render_jinja_template([chat], chat_template=tokenizer.chat_template, **tokenizer.special_tokens)
    except Exception:  # a template can raise anything, and one that refuses this chat reveals no token
        return []
    after_reply = text.partition(reply)[2].lstrip()
    ids = tokenizer.backend.encode(after_reply, add_special_tokens=False).ids
    added = tokenizer.backend.get_added_tokens_decoder()
    if ids and ids[0] in added and added[ids[0]].special:
        return [ids[0]]
    return []


def _trained_stop_ids(settings: Mapping[str, Any], tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that ended documents and replies in training."""
    ids = [tokenizer.eod_id]
    has_labels = any(value for key, value in settings.items() if "label_data_path" in key)
    if has_labels:
        ids += end_of_reply_ids(tokenizer)
    return list(dict.fromkeys(ids))


def _starting_model(stored: StoredModel) -> str | None:
    """Return the publishable name of the model that the run started from, or None for random weights."""
    origin = stored.origin
    load = stored.settings.get("load")
    if load and stored.settings.get("finetune"):
        is_origin = origin is not None and Path(origin.name) == Path(load)
        if not is_origin:
            return Path(load).name  # such as a run whose checkpoints keep no history
    return origin.public_name if origin else None


def _objective_name(settings: Mapping[str, Any]) -> str:
    objective = objective_spec(settings.get("train_impl"))
    return objective.label or objective.name


def _tokens_by_dataset(progress: Progress, seq_length: int) -> dict[str, int]:
    if not progress.data_position:
        return {}
    position = DataPosition.from_json(progress.data_position)
    totals: dict[str, int] = {}
    for source, num_samples in zip(position.sources, position.consumed, strict=True):
        name = Path(source.name).name
        totals[name] = totals.get(name, 0) + num_samples * seq_length
    return totals
