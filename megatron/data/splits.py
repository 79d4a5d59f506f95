"""From the config to the training, validation and test streams: locate, open, check, plan, index."""

import math
from dataclasses import dataclass, replace

from megatron.config.schema.data import DataConfig
from megatron.config.schema.training import TrainingConfig
from megatron.data.checks import (
    check_datasets,
    check_held_out,
    check_not_trained_before,
    check_preference_source,
    check_split,
    report_repeats,
    report_unread_ends,
)
from megatron.data.digests import Digests, Store
from megatron.data.index_cache import IndexCache
from megatron.data.opening import Tokenize, open_run_sources, split_shares
from megatron.data.order import usable_documents
from megatron.data.order_plan import OrderPlanner
from megatron.data.position import DataPosition, Pace
from megatron.data.samples import SampleRules
from megatron.data.streams import HeldOutSet, SampleStream
from megatron.messages import UserError
from megatron.paths import cache_dir
from megatron.tokenizer.base import Tokenizer

__all__ = ["DataPosition", "SampleStream", "Splits", "build_splits"]


@dataclass(frozen=True)
class Splits:
    train: SampleStream
    valid: HeldOutSet | SampleStream | None
    test: HeldOutSet | SampleStream | None
    train_iters: int

    @property
    def validation_fingerprint(self) -> str | None:
        return self.valid.fingerprint if isinstance(self.valid, HeldOutSet) else None


def build_splits(
    config: DataConfig,
    training: TrainingConfig,
    global_batch: int,
    tokenizer: Tokenizer,
    vocab_rows: int,
    *,
    position: DataPosition | None = None,
    start_step: int = 0,
    allow_change: bool = False,
    starts_cooldown: bool = False,
    tokenize: Tokenize | None = None,
    store: Store | None = None,
) -> Splits:
    """A resumed run gives its stored `position` and the steps that it has done. A cooldown may take other data.

    The ranks that share `store` divide the reading of a large corpus for its digest.
    """
    if config.seq_length is None or not (training.train_iters or training.train_epochs):
        raise UserError("Reading training data needs seq_length, and train_iters or train_epochs.")
    cache = IndexCache(cache_dir(config.data_cache_dir))
    digests = Digests(cache, position.known_digests if position else None, store)
    members = open_run_sources(config, position, digests, tokenize)
    vocab_size = min(vocab_rows, tokenizer.vocab_size)
    sources = [source for split in members.values() for source in split.sources]
    rejected = [source.rejected for source in sources if source.rejected]
    check_datasets(sources + rejected, vocab_size, tokenizer.eod_id, cache)
    for source in sources:
        if source.rejected or source.rewards is not None:
            check_preference_source(source, config.seq_length, cache)
    masked_input_id = tokenizer.eod_id if config.eod_mask_loss else None
    boundary_id = tokenizer.eod_id if config.document_boundaries == "eod" else None
    rules = SampleRules(config.seq_length, vocab_size, config.document_masking, masked_input_id, boundary_id)
    planners = {}
    for name in (name for name in members if _is_wanted(name, config, training)):
        planner = OrderPlanner(members[name], config, training.seed, cache)
        each = zip(planner.members.sources, planner.rules, strict=True)
        usable = [int(usable_documents(source, own, cache).sum()) for source, own in each]
        check_split(name, planner.members, usable, config, planner.rules)
        if all(usable):
            planners[name] = planner
    now = Pace(start_step, position.samples_consumed if position else 0, global_batch)
    plan = _training_plan(planners["train"], training, now, position, allow_change or starts_cooldown)
    plan = replace(plan, known_digests=digests.met)
    if not config.allow_data_overlap:
        read = {name: members[name] for name in planners}
        check_held_out(read, config)
        if position and position.consumed and not allow_change:
            check_not_trained_before(read, position, config)
    train, train_iters = _training_split(planners["train"], plan, rules, training, now)

    def held_out(name: str, passes: int) -> HeldOutSet | SampleStream | None:
        if name not in planners:
            return None
        if not training.eval_moving_window:
            return HeldOutSet(members[name], planners[name].rules, rules, training.eval_iters * global_batch, cache)
        planner, samples = planners[name], passes * training.eval_iters * global_batch
        plan = planner.for_samples(samples) if training.train_iters else planner.for_epochs(_group(training, now))
        return _prepared(planner, plan, rules, samples)[0]

    return Splits(train, held_out("valid", train_iters // training.eval_interval + 1), held_out("test", 1), train_iters)


def _is_wanted(name: str, config: DataConfig, training: TrainingConfig) -> bool:
    has_share = not config.data_path or split_shares(config.split)[name] > 0
    return name == "train" or (training.eval_iters > 0 and has_share)


def _training_plan(
    planner: OrderPlanner, training: TrainingConfig, now: Pace, stored: DataPosition | None, allow_change: bool
) -> DataPosition:
    if stored and stored.mixes:
        weights = planner.members.weights if training.train_iters else planner.epoch_weights()
        left = ((training.train_iters or 0) - now.steps_done) * now.global_batch
        plan = planner.resumed(stored, weights, left, allow_change)
    else:
        # A bare count of samples tells the batch size that the order was built for.
        first = Pace(0, 0, now.start // max(now.steps_done, 1) or now.global_batch)
        planned = (training.train_iters or 0) * first.global_batch
        plan = planner.for_samples(planned) if planned else planner.for_epochs(_group(training, first))
        plan = replace(plan, paces=(first,))
    paces = tuple(pace for pace in plan.paces if pace.steps_done < now.steps_done)
    if not paces or paces[-1].samples(now.steps_done + 1) != now.samples(now.steps_done + 1):
        paces += (now,)
    return replace(plan, samples_consumed=now.start, settings=planner.settings(), paces=paces)


def _training_split(
    planner: OrderPlanner, plan: DataPosition, rules: SampleRules, training: TrainingConfig, now: Pace
) -> tuple[SampleStream, int]:
    train_iters = training.train_iters or _steps_for_epochs(planner, plan, training, now)
    end = now.start + max(train_iters - now.steps_done, 0) * now.global_batch
    split, samples = _prepared(planner, plan, rules, end)
    epochs = [order.epochs_in(count) for count, order in zip(samples, split.orders, strict=True)]
    report_repeats(split.source_names, samples, epochs, asked_epochs=training.train_epochs or 0)
    if planner.config.pack_impl == "unpacked" and not now.steps_done:
        requested = [plan.sources[member].requested for member in plan.mixes[-1].members]
        report_unread_ends(split.source_names, epochs, requested)
    return split, train_iters


def _prepared(
    planner: OrderPlanner, plan: DataPosition, rules: SampleRules, end: int
) -> tuple[SampleStream, list[float]]:
    """The split with its indexes built, and about how many samples each source gives before position `end`."""
    mix, orders = plan.mixes[-1], planner.orders(plan)
    shares = zip(mix.members, mix.weights, strict=True)
    samples = [mix.consumed[member] + weight * (end - mix.start) for member, weight in shares]
    for order, count in zip(orders, samples, strict=True):
        order.prepare(0 if mix.replay else math.ceil(count))
    return SampleStream(planner.members.sources, orders, plan, rules), samples


def _group(training: TrainingConfig, now: Pace) -> int:
    """The samples of one forward pass over all ranks, as GPT-NeoX would have it for this config."""
    steps = training.gradient_accumulation_steps or 1
    return now.global_batch if now.global_batch % steps else now.global_batch // steps


def _steps_for_epochs(planner: OrderPlanner, plan: DataPosition, training: TrainingConfig, now: Pace) -> int:
    epochs, mix = training.train_epochs or 0, plan.mixes[-1]
    if planner.is_packed:
        length = (mix.period if mix.replay else planner.for_epochs(_group(training, now)).mixes[0].period) or 0
        steps = (length * epochs - now.start) // now.global_batch
    else:
        length = sum(planner.epoch_lengths())
        steps = math.ceil((length * epochs - now.start) / now.global_batch)
    if now.steps_done + steps < 1:
        raise UserError(
            f"train_epochs: {epochs} gives {length * epochs:,} samples, and one step needs {now.global_batch:,}.\n"
            "Add data or epochs, or lower seq_length or the batch size."
        )
    return now.steps_done + steps
