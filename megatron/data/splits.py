"""Builds the training, validation and test splits from the config. This is the package's entry point.

The data goes through these steps, in this order only:

1. Locate (`opening.py`): find the dataset behind each path, after downloading or tokenising it if need be.
2. Open (`opening.py`): give each split its sources and their weights.
3. Check (`checks.py`): refuse data that would fail later, or train on the wrong thing.
4. Plan (`order_plan.py`): decide how many samples each source gives, or continue a stored plan.
5. Index (`order.py`): decide the documents of each sample.

`streams.py` then serves the samples, and `loader.py` batches them.
"""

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
from megatron.data.order_plan import OrderPlanner, requested_samples
from megatron.data.position import DataPosition, Pace
from megatron.data.samples import SampleRules
from megatron.data.sources import SplitSources
from megatron.data.streams import HeldOutSet, SampleStream
from megatron.messages import UserError
from megatron.paths import cache_dir
from megatron.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class Splits:
    """A run's samples. `valid` and `test` are fixed sets, or streams under `eval_moving_window`."""

    train: SampleStream
    valid: HeldOutSet | SampleStream | None
    test: HeldOutSet | SampleStream | None
    train_iters: int
    """The run's last step. Under `train_epochs` it depends on the size of the data."""

    @property
    def validation_fingerprint(self) -> str | None:
        """Identifies the validation samples, if they are fixed."""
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
    """Open, check and index a run's data.

    A resumed run passes its stored `position`, and the number of steps that it has done as `start_step`. Its data may
    be replaced only with `allow_change`, or when it `starts_cooldown`. The ranks that share `store` divide the work of
    hashing a large corpus.
    """
    if config.seq_length is None or not (training.train_iters or training.train_epochs):
        raise UserError("Reading training data needs seq_length, and train_iters or train_epochs.")

    known_digests = {}
    samples_consumed = 0
    if position is not None:
        known_digests = position.known_digests
        samples_consumed = position.samples_consumed

    # Locate and open.
    cache = IndexCache(cache_dir(config.data_cache_dir))
    digests = Digests(cache, known_digests, store)
    opened = open_run_sources(config, position, digests, tokenize)

    # Check.
    rules = SampleRules(
        seq_length=config.seq_length,
        vocab_size=min(vocab_rows, tokenizer.vocab_size),
        document_masking=config.document_masking,
        masked_input_id=tokenizer.eod_id if config.eod_mask_loss else None,
        boundary_id=tokenizer.eod_id if config.document_boundaries == "eod" else None,
    )
    _check_sources(opened, rules, tokenizer.eod_id, cache)
    planners = _build_planners(opened, config, training, cache)

    # Plan.
    pace = Pace(start_step, samples_consumed, global_batch)
    plan = _plan_training(planners["train"], training, pace, position, allow_change or starts_cooldown)
    plan = replace(plan, known_digests=digests.seen)
    if not config.allow_data_overlap:
        in_use = {name: opened[name] for name in planners}
        check_held_out(in_use, config)
        if position and position.consumed and not allow_change:
            check_not_trained_before(in_use, position, config)

    # Index.
    train_iters = training.train_iters or _steps_for_epochs(planners["train"], plan, training, pace)
    train = _build_training_stream(planners["train"], plan, rules, training, pace, train_iters)
    num_validations = train_iters // training.eval_interval + 1
    valid = _build_eval_split(planners.get("valid"), rules, training, pace, num_validations)
    test = _build_eval_split(planners.get("test"), rules, training, pace, 1)
    return Splits(train, valid, test, train_iters)


def _check_sources(opened: dict[str, SplitSources], rules: SampleRules, eod_id: int, cache: IndexCache) -> None:
    sources = []
    for split in opened.values():
        sources += split.sources
    rejected_sides = [source.rejected for source in sources if source.rejected]
    check_datasets(sources + rejected_sides, rules.vocab_size, eod_id, cache)
    for source in sources:
        if source.rejected or source.rewards is not None:
            check_preference_source(source, rules.seq_length, cache)


def _build_planners(
    opened: dict[str, SplitSources], config: DataConfig, training: TrainingConfig, cache: IndexCache
) -> dict[str, OrderPlanner]:
    """Check each split that the run reads, and return a planner for each one that has samples."""
    planners = {}
    for name, split in opened.items():
        has_share = not config.data_path or split_shares(config.split)[name] > 0
        if name != "train" and not (training.eval_iters > 0 and has_share):
            continue
        planner = OrderPlanner(split, config, training.seed, cache)
        num_usable = []
        for source, rules in zip(split.sources, planner.rules, strict=True):
            num_usable.append(int(usable_documents(source, rules, cache).sum()))
        check_split(name, split, num_usable, config, planner.rules)
        if all(num_usable):
            planners[name] = planner
    return planners


def _plan_training(
    planner: OrderPlanner, training: TrainingConfig, pace: Pace, stored: DataPosition | None, allow_change: bool
) -> DataPosition:
    """Plan the training order. `pace` is where this start of the run begins, with its batch size."""
    train_iters = training.train_iters or 0
    if stored and stored.mixes:
        weights = planner.split.weights if train_iters else planner.epoch_weights()
        samples_left = (train_iters - pace.steps_done) * pace.global_batch
        plan = planner.resumed(stored, weights, samples_left, allow_change)
    else:
        # A GPT-NeoX checkpoint has only counts of samples and steps. They give the batch size of its order.
        first_batch = pace.start // max(pace.steps_done, 1) or pace.global_batch
        if train_iters:
            plan = planner.for_samples(train_iters * first_batch)
        else:
            plan = planner.for_epochs(_neox_group_size(training, first_batch))
        plan = replace(plan, paces=(Pace(0, 0, first_batch),))

    # Record the pace, unless the last one already gives the same samples for the next step.
    paces = [earlier for earlier in plan.paces if earlier.steps_done < pace.steps_done]
    next_step = pace.steps_done + 1
    if not paces or paces[-1].samples(next_step) != pace.samples(next_step):
        paces.append(pace)
    return replace(plan, samples_consumed=pace.start, settings=planner.settings(), paces=tuple(paces))


def _steps_for_epochs(planner: OrderPlanner, plan: DataPosition, training: TrainingConfig, pace: Pace) -> int:
    """Return the last step under `train_epochs`. Packed text rounds down, and whole documents round up."""
    epochs = training.train_epochs or 0
    if planner.is_packed:
        mix = plan.mixes[-1]
        if not mix.replay:  # only a replaying plan has the length of an epoch as its period
            mix = planner.for_epochs(_neox_group_size(training, pace.global_batch)).mixes[0]
        num_samples = epochs * (mix.period or 0)
        steps_left = (num_samples - pace.start) // pace.global_batch
    else:
        num_samples = epochs * sum(planner.epoch_lengths())
        steps_left = math.ceil((num_samples - pace.start) / pace.global_batch)
    if pace.steps_done + steps_left < 1:
        raise UserError(
            f"train_epochs: {epochs} gives {num_samples:,} samples, and one step needs {pace.global_batch:,}.\n"
            "Add data or epochs, or lower seq_length or the batch size."
        )
    return pace.steps_done + steps_left


def _build_training_stream(
    planner: OrderPlanner,
    plan: DataPosition,
    rules: SampleRules,
    training: TrainingConfig,
    pace: Pace,
    train_iters: int,
) -> SampleStream:
    """Index the training split, and report how often the run goes through each source."""
    end = pace.start + max(train_iters - pace.steps_done, 0) * pace.global_batch
    stream = _build_stream(planner, plan, rules, end)
    samples = _expected_samples(plan, end)
    epochs = [order.epochs_in(count) for count, order in zip(samples, stream.orders, strict=True)]
    report_repeats(stream.source_names, samples, epochs, asked_epochs=training.train_epochs or 0)
    if planner.config.pack_impl == "unpacked" and not pace.steps_done:
        report_unread_ends(stream.source_names, epochs, requested_samples(plan))
    return stream


def _build_eval_split(
    planner: OrderPlanner | None, rules: SampleRules, training: TrainingConfig, pace: Pace, num_evaluations: int
) -> HeldOutSet | SampleStream | None:
    if planner is None:
        return None
    samples_each = training.eval_iters * pace.global_batch
    if not training.eval_moving_window:
        return HeldOutSet(planner.split, planner.rules, rules, samples_each, planner.cache)
    num_samples = num_evaluations * samples_each
    if training.train_iters:
        plan = planner.for_samples(num_samples)
    else:
        plan = planner.for_epochs(_neox_group_size(training, pace.global_batch))
    return _build_stream(planner, plan, rules, num_samples)


def _build_stream(planner: OrderPlanner, plan: DataPosition, rules: SampleRules, end: int) -> SampleStream:
    """Return the stream of a plan, with the indices built that it needs up to position `end`."""
    orders = planner.orders(plan)
    is_replay = plan.mixes[-1].replay  # a replay never leaves the initial order
    for order, count in zip(orders, _expected_samples(plan, end), strict=True):
        order.prepare(0 if is_replay else math.ceil(count))
    return SampleStream(planner.split.sources, orders, plan, rules)


def _expected_samples(plan: DataPosition, end: int) -> list[float]:
    """Return about how many samples each of the config's sources gives before position `end`."""
    mix = plan.mixes[-1]
    samples = []
    for record_id, weight in zip(mix.members, mix.weights, strict=True):
        samples.append(mix.consumed[record_id] + weight * (end - mix.start))
    return samples


def _neox_group_size(training: TrainingConfig, global_batch: int) -> int:
    """Return the number of samples in one forward pass over all ranks, as GPT-NeoX would have it for this config."""
    accumulation = training.gradient_accumulation_steps or 1
    if global_batch % accumulation:
        return global_batch
    return global_batch // accumulation
