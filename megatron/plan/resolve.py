"""Works out what a config means, given what is already on disk: where the run starts, and with which model.

The data that a run reads, from where it left off.
"""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from megatron.checkpoint.huggingface.portability import export_notices
from megatron.checkpoint.origin import Origin
from megatron.config.build import RunConfig, build_config
from megatron.config.custom import allow
from megatron.config.errors import Report
from megatron.config.expert_checks import moe_training_advice
from megatron.config.loading import Settings
from megatron.config.parsing import parse_section
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.training import CheckpointConfig
from megatron.config.translation import listed_kinds
from megatron.data.digests import Store
from megatron.data.splits import DataPosition, Splits, build_splits
from megatron.messages import UserError
from megatron.paths import cache_dir, is_url, validate_url
from megatron.plan.architecture import (
    before_tuning,
    check_same_architecture,
    check_same_start,
    check_trained_weights,
    check_upcycling,
    inheritable_keys,
    upcycling_defaults,
    without_experts,
)
from megatron.plan.continuation import describe_changes, is_restart, with_earlier_presets, with_stored_schedule
from megatron.plan.defaults import example_defaults, with_objective_defaults
from megatron.plan.save_folder import checkpoint_location, checkpoints_in, read_identity
from megatron.plan.schedule import floor_default, resolve_cooldown, resolve_train_iters, starts_cooldown
from megatron.plan.vocabulary import choose_tokenizer, grown_for, settle_token_rows, with_vocabulary
from megatron.storage.bucket import BucketError, list_folder, storage_path
from megatron.text.preprocess import tokenize_cached
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.compatibility import inherit_metadata

if TYPE_CHECKING:
    from megatron.checkpoint.format import Progress
    from megatron.checkpoint.stored import StoredModel


@dataclass(frozen=True)
class ResolvedRun:
    config: RunConfig
    """With `padded_vocab_size` filled in, if there is a tokenizer or a stored model."""
    stored: "StoredModel | None"
    """Where the weights come from. None for a new model."""
    seen: set[tuple[str, object]]
    """What the run's own `save` held when that was chosen."""
    progress: "Progress | None"
    """Where training goes on from. None where it begins at step 0."""
    tokenizer: Tokenizer | None
    notices: list[str]
    origin: Origin | None = None
    """The Hugging Face model that the weights go back to."""

    @property
    def resuming(self) -> bool:
        return bool(self.seen)

    @property
    def samples_consumed(self) -> int:
        return self.progress.samples_consumed if self.progress else 0

    @property
    def is_outdated(self) -> bool:
        return checkpoints_in(checkpoint_location(self.config.checkpoint)) != self.seen


def resolve_run(settings: Settings, need_tokenizer: bool = True, to_train: bool = True) -> ResolvedRun:
    """Unless `need_tokenizer`, a tokenizer that cannot be built is a notice.

    Unless `to_train`, nothing is said or done that concerns only training.
    """
    notices: list[str] = []
    keys = _checkpoint_keys(settings)
    if (home := checkpoint_location(keys)) != keys.save:
        notices.append(f"{keys.save} has no checkpoint, so those of {home}, its copy under `s3_path`, are used.")
        keys = keys.model_copy(update={"save": home})
    seen = checkpoints_in(keys.save)
    stored, resuming = _open_start(keys, bool(seen), to_train, notices), bool(seen)
    goes_on = to_train and bool(stored and stored.progress) and (resuming or not keys.finetune)
    if stored is not None and goes_on:
        settings = with_earlier_presets(settings, stored)
    if stored is not None and not goes_on:
        from megatron.checkpoint.views import merge_adapters

        stored = merge_adapters(stored)
    if stored is not None and settings.values.get("padded_vocab_size") not in (None, stored.config.vocab_rows):
        notices.append(f"`padded_vocab_size` is ignored: {stored.source} has {stored.config.vocab_rows} rows.")
        settings = replace(settings, values={**settings.values, "padded_vocab_size": None})
    upcycling = upcycling_defaults(stored.config, settings.values) if stored and to_train and not resuming else {}
    inherited = inheritable_keys(stored.config) | upcycling if stored else None
    config, config_notices = build_config(settings, inherited)
    before = stored if goes_on else None
    if to_train:
        settled = example_defaults(config, settings.values, before, need_data=need_tokenizer)
        settled |= floor_default(config, settings, before)
        if settled:
            config, config_notices = build_config(replace(settings, values=settings.values | settled), inherited)
    notices += config_notices
    if to_train:
        config = with_objective_defaults(config, settings.values, stored, goes_on, notices)
        notices += moe_training_advice(config.model) if stored is None or upcycling else []
    _allow_code(config, settings)
    progress = None
    if config.schedule.cooldown_iters and to_train:
        config = resolve_cooldown(config, stored if goes_on else None, resuming, notices)
    if stored is not None:
        wanted = config.model if goes_on else before_tuning(config.model, stored.config)
        wanted = without_experts(wanted) if upcycling else wanted
        notices += check_same_architecture(wanted, stored.config, stored.source, resuming)
        notices += [check_upcycling(config.model, stored.config, stored.source)] if upcycling else []
        if goes_on:
            config, stored = _going_on(config, stored, resuming, notices)
        progress = stored.progress if resuming or not keys.finetune else None
    origin = _origin_of(stored)
    try:
        tokenizer = choose_tokenizer(settings, config, stored, resuming, notices, to_train)
    except UserError as error:
        if need_tokenizer:
            raise
        notices += [
            *(export_notices(config.model, None, origin, config.data.seq_length) if to_train else ()),
            str(error),
        ]
        return ResolvedRun(config, stored, seen, progress, None, notices)
    model = config.model
    if stored is not None and to_train:
        stored = grown_for(inherit_metadata(tokenizer, stored.tokenizer()), stored, config.tokenizer, notices)
        if settings.values.get("trainable_token_ids") is None:
            # A check must not have to fetch the weights.
            model, stored = settle_token_rows(model, stored, config.data, goes_on, need_tokenizer)
        model = model.model_copy(update={"padded_vocab_size": stored.config.vocab_rows})
    model = with_vocabulary(model, tokenizer, config.parallel.model_parallel_size, stored)
    if to_train:
        check_trained_weights(model, config.parallel.stages)
    if stored is not None:
        tokenizer = inherit_metadata(tokenizer, stored.tokenizer())
        origin = origin.without_overridden_dropout(model) if origin else None
        stored = (
            stored
            if goes_on and not upcycling
            else _with_additions(stored, model, config.training.seed, bool(upcycling))
        )
    if to_train:
        notices += export_notices(model, tokenizer, origin, config.data.seq_length)
    config = config.model_copy(update={"model": model})
    return ResolvedRun(config, stored, seen, progress, tokenizer, notices, origin)


def _origin_of(stored: "StoredModel | None") -> Origin | None:
    if stored is None:
        return None
    from megatron.checkpoint.provenance import origin_of

    return origin_of(stored)


def _with_additions(stored: "StoredModel", model: ModelConfig, seed: int, upcycling: bool) -> "StoredModel":
    """With the experts, adapters and reward head that a new run gives it."""
    from megatron.checkpoint.views import Upcycled, WithNewWeights

    if upcycling:
        stored = Upcycled(stored, before_tuning(model, stored.config), seed)
    is_tuned = model.has_adapters or model.reward_head != stored.config.reward_head
    return WithNewWeights(stored, model, seed) if is_tuned else stored


def _allow_code(config: RunConfig, settings: Settings) -> None:
    """The model's classes may be the loaded checkpoint's. The objective is always the user's own."""
    written = (kind for key in ("attention_config", "mlp_config") for kind in listed_kinds(settings.values.get(key)))
    allow([config.optimizer.train_impl, *(config.model.custom_code if config.checkpoint.trust_code else written)])


def _checkpoint_keys(settings: Settings) -> CheckpointConfig:
    """Read ahead of the rest, because the model that they name supplies the architecture."""
    report = Report(settings.origins)
    keys = {
        key: settings.values[key]
        for key in ("save", "s3_path", "load", "iteration", "finetune")
        if settings.values.get(key) is not None
    }
    section = parse_section(CheckpointConfig, keys, report)
    report.raise_problems()
    assert isinstance(section, CheckpointConfig)
    for url in filter(is_url, (section.save, section.s3_path)):
        validate_url(str(url), to_write=True)
    return section.model_copy(update={"save": section.save and os.path.expanduser(section.save)})


def _open_start(keys: CheckpointConfig, resuming: bool, to_train: bool, notices: list[str]) -> "StoredModel | None":
    save = keys.save or None
    loads_itself = save is not None and keys.load is not None and _same_path(keys.load, save)
    if not resuming and loads_itself and _holds_model(str(save)):
        raise UserError(
            f"`load` and `save` both name {keys.load}, which holds a model and no run to resume.\n"
            "To train that model, give `save` a folder of its own."
        )
    if not resuming and (keys.load is None or loads_itself):
        if keys.iteration:
            raise UserError(f"`iteration` is {keys.iteration}, but neither `save` nor `load` has a checkpoint.")
        return None
    # Imported late, so that checking a new run's config needs no torch.
    from megatron.checkpoint.opening import open_model

    if save is None or not resuming:
        return open_model(str(keys.load), keys.iteration)
    iteration, identity = keys.iteration, read_identity(storage_path(save))
    if iteration is not None and keys.load and not loads_itself and identity and identity.load_iteration == iteration:
        iteration = None  # it is the step of `load` that this run began from
    return open_model(save, iteration, allow_diverged=to_train)  # an unbroken run goes on too, and may recover


def _holds_model(folder: str) -> bool:
    """A Hugging Face model, an adapter, an average or one step."""
    return any(
        name.endswith(".safetensors") or name.startswith("pytorch_model") for name in list_folder(storage_path(folder))
    )


def _same_path(name: str, folder: str) -> bool:
    return os.path.realpath(os.path.expanduser(name)) == os.path.realpath(folder)


def _going_on(
    config: RunConfig, stored: "StoredModel", resuming: bool, notices: list[str]
) -> "tuple[RunConfig, StoredModel]":
    """The config and the checkpoint with which training goes on, where `stored` is the one that the config names."""
    if config.schedule.use_checkpoint_lr_scheduler:
        config = with_stored_schedule(config, stored)
    if resuming and stored.progress and stored.progress.step == config.checkpoint.iteration:
        stored = _latest_if_restart(config, notices) or stored
    check_same_start(config, stored)
    notices += describe_changes(config, stored)
    return config, stored


def _latest_if_restart(config: RunConfig, notices: list[str]) -> "StoredModel | None":
    from megatron.checkpoint.opening import open_model

    save, iteration = checkpoint_location(config.checkpoint), config.checkpoint.iteration
    try:
        latest = open_model(str(save), allow_diverged=True)
    except BucketError:
        raise
    except UserError:
        return None  # a damaged one may be the very reason for going back
    if not (latest.progress and latest.progress.step != iteration and is_restart(config, latest)):
        return None
    notices.append(
        f"this run has already gone back to step {iteration} with these settings, so it resumes from step "
        f"{latest.progress.step}. To go back again, change a setting, or write global_step{iteration} into "
        f"{save}/latest."
    )
    return latest


def build_run_splits(
    config: RunConfig, tokenizer: Tokenizer, progress: "Progress | None", global_batch: int, store: Store | None = None
) -> Splits:
    """Raw text is tokenised into the cache."""
    data = config.data
    return build_splits(
        data,
        resolve_train_iters(config, progress, global_batch),
        global_batch,
        tokenizer,
        config.model.with_vocabulary(tokenizer.vocab_size, config.parallel.model_parallel_size).vocab_rows,
        position=data_position_of(progress) if progress else None,
        start_step=progress.step if progress else 0,
        allow_change=config.checkpoint.allow_data_change,
        starts_cooldown=starts_cooldown(config, progress),
        tokenize=partial(
            tokenize_cached, tokenizer=tokenizer, text_split=data.text_split, cache_dir=cache_dir(data.data_cache_dir)
        ),
        store=store,
    )


def data_position_of(progress: "Progress") -> DataPosition:
    stored = progress.data_position
    return DataPosition.from_json(stored) if stored else DataPosition(progress.samples_consumed)
