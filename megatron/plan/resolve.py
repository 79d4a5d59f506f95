"""Resolve a config against what is on disk: where the run starts, and with which model and tokenizer.

A run starts in one of four ways:

| start | when | weights | step, optimizer and data position |
|---|---|---|---|
| resume | `save` has checkpoints | from `save` | from `save` |
| continue | `load` is a checkpoint, without `finetune` | from `load` | from `load` |
| fine-tune | `load` is any other model, or has `finetune` | from `load` | new |
| from scratch | otherwise | new | new |

In this package, "continued" covers the first two. torch is imported only once there is a stored model to open, so that
checking a new run's config is fast.
"""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from megatron.checkpoint.format import Progress
from megatron.checkpoint.huggingface.portability import export_notices
from megatron.checkpoint.origin import Origin
from megatron.config.build import build_config
from megatron.config.custom import allow
from megatron.config.errors import Report
from megatron.config.loading import Settings
from megatron.config.parsing import parse_section
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import RunConfig
from megatron.config.schema.training import CheckpointConfig
from megatron.config.translation import listed_kinds
from megatron.config.validate import moe_training_advice
from megatron.data.digests import Store
from megatron.data.position import DataPosition
from megatron.data.splits import Splits, build_splits
from megatron.messages import UserError
from megatron.paths import cache_dir, is_url, validate_url
from megatron.plan.architecture import (
    check_base_model_is_kept,
    check_same_architecture,
    check_trained_weights,
    check_upcycling,
    inheritable_keys,
    upcycling_defaults,
    without_experts,
    without_new_modules,
)
from megatron.plan.continuation import (
    describe_changes,
    is_iteration_of_load,
    is_restart,
    loads_itself,
    with_earlier_presets,
)
from megatron.plan.defaults import build_training_config
from megatron.plan.save_folder import checkpoint_location, checkpoints_in
from megatron.plan.schedule import resolve_cooldown, resolve_train_iters, starts_cooldown, with_stored_schedule
from megatron.plan.vocabulary import choose_tokenizer, resolve_trainable_tokens, with_new_tokens, with_vocabulary
from megatron.storage.bucket import BucketError, list_folder, storage_path
from megatron.text.preprocess import tokenize_cached
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.compatibility import inherit_metadata

if TYPE_CHECKING:
    from megatron.checkpoint.stored import StoredModel


@dataclass(frozen=True)
class ResolvedRun:
    """A config, with everything on disk that it refers to."""

    config: RunConfig
    """With `padded_vocab_size` filled in, if there is a tokenizer or a stored model."""
    stored: "StoredModel | None"
    """Where the weights come from. None for a new model."""
    own_checkpoints: set[tuple[str, object]]
    """What `checkpoints_in` found in the run's `save` when `stored` was chosen."""
    progress: Progress | None
    """Where training continues from. None if it begins at step 0."""
    tokenizer: Tokenizer | None
    notices: list[str]
    origin: Origin | None = None
    """The Hugging Face model that the weights descend from."""

    @property
    def resuming(self) -> bool:
        return bool(self.own_checkpoints)

    @property
    def samples_consumed(self) -> int:
        return self.progress.samples_consumed if self.progress else 0

    @property
    def is_outdated(self) -> bool:
        """Whether the checkpoints in `save` have changed since the run was resolved."""
        return checkpoints_in(checkpoint_location(self.config.checkpoint)) != self.own_checkpoints


@dataclass(frozen=True)
class _Start:
    """How a run starts. It is decided before the config is built, because `stored` supplies the architecture."""

    stored: "StoredModel | None"
    own_checkpoints: set[tuple[str, object]]
    keeps_progress: bool
    """False if `finetune` discards the step of `stored`."""
    continued: "StoredModel | None"
    """`stored`, if training continues from its step."""
    upcycling: dict[str, Any]
    """The defaults for turning a dense `stored` into an MoE. Empty if the run does not."""

    @property
    def resuming(self) -> bool:
        return bool(self.own_checkpoints)


def resolve_run(settings: Settings, need_tokenizer: bool = True, to_train: bool = True) -> ResolvedRun:
    """Open the model that the run starts from, build the config on it, and choose the tokenizer.

    Unless `need_tokenizer`, a tokenizer that cannot be built is only a notice. Unless `to_train`, the defaults, checks
    and notices that concern only training are skipped.
    """
    notices: list[str] = []
    start = _find_start(settings, to_train, notices)
    settings = _reconcile_settings(settings, start, notices)
    config = _build_run_config(settings, start, to_train, need_tokenizer, notices)

    stored = start.stored
    notices += _check_architecture(config.model, start)
    if start.continued is not None:
        config, stored = _continue_from(start.continued, config, start.resuming, notices)
    progress = None
    if stored is not None and start.keeps_progress:
        progress = stored.progress
    origin = None if stored is None else stored.origin

    try:
        tokenizer = choose_tokenizer(settings, config, stored, start.resuming, notices, to_train)
    except UserError as error:
        if need_tokenizer:
            raise
        if to_train:
            notices += export_notices(config.model, None, origin, config.data.seq_length)
        notices.append(str(error))
        return ResolvedRun(config, stored, start.own_checkpoints, progress, None, notices)

    # Fit the embedding to the tokenizer. A stored model first gains rows for the tokens that are new to it.
    model = config.model
    if stored is not None and to_train:
        stored = with_new_tokens(stored, inherit_metadata(tokenizer, stored.tokenizer()), config.tokenizer, notices)
        if settings.values.get("trainable_token_ids") is None:
            model, stored = resolve_trainable_tokens(
                model,
                stored,
                config.data,
                is_continued=start.continued is not None,
                read_weights=need_tokenizer,  # `deepy check` must not have to fetch them
            )
        model = model.model_copy(update={"padded_vocab_size": stored.config.vocab_rows})
    model = with_vocabulary(model, tokenizer, config.parallel.model_parallel_size, stored)
    if to_train:
        check_trained_weights(model, config.parallel.stages)

    if stored is not None:
        tokenizer = inherit_metadata(tokenizer, stored.tokenizer())
        if origin:
            origin = origin.without_overridden_dropout(model)
        if start.continued is None or start.upcycling:
            stored = _with_new_modules(stored, model, config.training.seed, bool(start.upcycling))
    if to_train:
        notices += export_notices(model, tokenizer, origin, config.data.seq_length)
    config = config.model_copy(update={"model": model})
    return ResolvedRun(config, stored, start.own_checkpoints, progress, tokenizer, notices, origin)


def build_run_splits(
    config: RunConfig, tokenizer: Tokenizer, progress: Progress | None, global_batch: int, store: Store | None = None
) -> Splits:
    """Open the run's data at the position where it left off. Raw text is tokenised into the cache."""
    data = config.data
    model = config.model.with_vocabulary(tokenizer.vocab_size, config.parallel.model_parallel_size)
    return build_splits(
        data,
        resolve_train_iters(config, progress, global_batch),
        global_batch,
        tokenizer,
        model.vocab_rows,
        position=data_position_of(progress) if progress else None,
        start_step=progress.step if progress else 0,
        allow_change=config.checkpoint.allow_data_change,
        starts_cooldown=starts_cooldown(config, progress),
        tokenize=partial(
            tokenize_cached, tokenizer=tokenizer, text_split=data.text_split, cache_dir=cache_dir(data.data_cache_dir)
        ),
        store=store,
    )


def data_position_of(progress: Progress) -> DataPosition:
    """Return a checkpoint's position in the data. One from GPT-NeoX has only a count of samples."""
    if progress.data_position:
        return DataPosition.from_json(progress.data_position)
    return DataPosition(progress.samples_consumed)


# Where the run starts


def _find_start(settings: Settings, to_train: bool, notices: list[str]) -> _Start:
    keys = _parse_checkpoint_keys(settings)
    location = checkpoint_location(keys)
    if location != keys.save:
        notices.append(f"{keys.save} has no checkpoint, so those of {location}, its copy under `s3_path`, are used.")
        keys = keys.model_copy(update={"save": location})
    own_checkpoints = checkpoints_in(keys.save)
    resuming = bool(own_checkpoints)
    keeps_progress = resuming or not keys.finetune

    stored: StoredModel | None
    if resuming:
        stored = _open_own_checkpoint(keys, to_train)
    else:
        stored = _open_load(keys)
    continued = None
    upcycling = {}
    if stored is not None:
        if to_train and keeps_progress and stored.progress:
            continued = stored
        else:
            from megatron.checkpoint.views import merge_adapters

            stored = merge_adapters(stored)  # only a continued run keeps LoRA's adapters apart from the weights
        if to_train and not resuming:
            upcycling = upcycling_defaults(stored.config, settings.values)
    return _Start(stored, own_checkpoints, keeps_progress, continued, upcycling)


def _parse_checkpoint_keys(settings: Settings) -> CheckpointConfig:
    """Parse only the keys that say where the run starts."""
    report = Report(settings.origins)
    values = {
        key: settings.values[key]
        for key in ("save", "s3_path", "load", "iteration", "finetune")
        if settings.values.get(key) is not None
    }
    keys = parse_section(CheckpointConfig, values, report)
    report.raise_problems()
    assert keys is not None
    for url in filter(is_url, (keys.save, keys.s3_path)):
        validate_url(str(url), to_write=True)
    return keys.model_copy(update={"save": keys.save and os.path.expanduser(keys.save)})


def _open_own_checkpoint(keys: CheckpointConfig, to_train: bool) -> "StoredModel":
    from megatron.checkpoint.opening import open_model

    iteration = None if is_iteration_of_load(keys) else keys.iteration
    # A run that has diverged may resume: it would have gone on without the interruption, and it may recover.
    return open_model(str(keys.save), iteration, allow_diverged=to_train)


def _open_load(keys: CheckpointConfig) -> "StoredModel | None":
    """Open `load` for a run that has no checkpoint of its own. Return None if it starts from scratch."""
    if loads_itself(keys) and _holds_model(str(keys.save)):
        raise UserError(
            f"`load` and `save` both name {keys.load}, which holds a model and no run to resume.\n"
            "To train that model, give `save` a folder of its own."
        )
    if keys.load is None or loads_itself(keys):
        if keys.iteration:
            raise UserError(f"`iteration` is {keys.iteration}, but neither `save` nor `load` has a checkpoint.")
        return None
    from megatron.checkpoint.opening import open_model

    return open_model(keys.load, keys.iteration)


def _holds_model(folder: str) -> bool:
    """Return whether the folder itself has weights: a Hugging Face model, an adapter, an average or a single step."""
    names = list_folder(storage_path(folder))
    return any(name.endswith(".safetensors") or name.startswith("pytorch_model") for name in names)


def _continue_from(
    stored: "StoredModel", config: RunConfig, resuming: bool, notices: list[str]
) -> "tuple[RunConfig, StoredModel]":
    """Return the config and the checkpoint that training continues with. `stored` is the one that the config names."""
    if config.schedule.use_checkpoint_lr_scheduler:
        config = with_stored_schedule(config, stored)
    if resuming and stored.progress and stored.progress.step == config.checkpoint.iteration:
        stored = _open_latest_if_restart(config, notices) or stored
    check_base_model_is_kept(config, stored)
    notices += describe_changes(config, stored)
    return config, stored


def _open_latest_if_restart(config: RunConfig, notices: list[str]) -> "StoredModel | None":
    """Return the latest checkpoint, if the rollback that `iteration` asks for has already been made."""
    from megatron.checkpoint.opening import open_model

    save = checkpoint_location(config.checkpoint)
    iteration = config.checkpoint.iteration
    try:
        latest = open_model(str(save), allow_diverged=True)
    except BucketError:
        raise
    except UserError:
        return None  # a damaged checkpoint may be the very reason for the rollback
    if not (latest.progress and latest.progress.step != iteration and is_restart(config, latest)):
        return None
    notices.append(
        f"this run has already gone back to step {iteration} with these settings, so it resumes from step "
        f"{latest.progress.step}. To go back again, change a setting, or write global_step{iteration} into "
        f"{save}/latest."
    )
    return latest


# The config and the model


def _reconcile_settings(settings: Settings, start: _Start, notices: list[str]) -> Settings:
    """Replace the few values in which the stored model overrules the files."""
    if start.continued is not None:
        settings = with_earlier_presets(settings, start.continued)
    stored = start.stored
    if stored is not None and settings.values.get("padded_vocab_size") not in (None, stored.config.vocab_rows):
        notices.append(f"`padded_vocab_size` is ignored: {stored.source} has {stored.config.vocab_rows} rows.")
        settings = replace(settings, values={**settings.values, "padded_vocab_size": None})
    return settings


def _build_run_config(
    settings: Settings, start: _Start, to_train: bool, need_data: bool, notices: list[str]
) -> RunConfig:
    inherited = None
    if start.stored is not None:
        inherited = inheritable_keys(start.stored.config) | start.upcycling
    if to_train:
        config = build_training_config(settings, inherited, start.stored, start.continued, need_data, notices)
        if start.stored is None or start.upcycling:  # any routers are new
            notices += moe_training_advice(config.model)
    else:
        config, config_notices = build_config(settings, inherited)
        notices += config_notices
    _allow_custom_code(config, settings)
    if to_train and config.schedule.cooldown_iters:
        config = resolve_cooldown(config, start.continued, start.resuming, notices)
    return config


def _allow_custom_code(config: RunConfig, settings: Settings) -> None:
    """Allow importing the classes that the user has named. Those that only a checkpoint names need `trust_code`."""
    allow([config.optimizer.train_impl])  # never inherited from a checkpoint
    if config.checkpoint.trust_code:
        allow(config.model.custom_code)
    else:
        for key in ("attention_config", "mlp_config"):
            allow(listed_kinds(settings.values.get(key)))


def _check_architecture(model: ModelConfig, start: _Start) -> list[str]:
    """Check `model` against the stored one, apart from what the run adds to it. Return the notices."""
    stored = start.stored
    if stored is None:
        return []
    base = model
    if start.continued is None:
        base = without_new_modules(base, stored.config)
    if start.upcycling:
        base = without_experts(base)
    notices = check_same_architecture(base, stored.config, stored.source, start.resuming)
    if start.upcycling:
        notices.append(check_upcycling(model, stored.config, stored.source))
    return notices


def _with_new_modules(stored: "StoredModel", model: ModelConfig, seed: int, upcycling: bool) -> "StoredModel":
    """Return a view of `stored` with the experts, adapters and reward head that `model` adds."""
    from megatron.checkpoint.views import Upcycled, WithNewWeights

    if upcycling:
        stored = Upcycled(stored, without_new_modules(model, stored.config), seed)
    if model.has_adapters or model.reward_head != stored.config.reward_head:
        stored = WithNewWeights(stored, model, seed)
    return stored
