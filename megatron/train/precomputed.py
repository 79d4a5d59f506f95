"""Checks that a DPO run's precomputed log-probabilities come from its reference model and its data."""

from itertools import chain

import torch
from torch import Tensor

from megatron.checkpoint.adapted import AsReference, has_lost_reference
from megatron.checkpoint.stored import View
from megatron.config.batch import BatchPlan
from megatron.config.root import RunConfig
from megatron.data.batch import Batch
from megatron.data.loader import collate
from megatron.data.splits import Splits
from megatron.engine.engine import Engine
from megatron.engine.objectives import Terms
from megatron.jobs.precompute import LogProbsRecord, pairs_digest, read_record, reference_id
from megatron.messages import UserError
from megatron.parallel.host_group import HostGroup
from megatron.plan.resolve import ResolvedRun

_UNKNOWN = "unknown"
_ROUNDING = 0.02  # of a token's log-probability, in 16 bits
_WRITE_AGAIN = "give this config to `deepy generate` with --set text_gen_type=precompute"


def with_checked_reference(
    config: RunConfig, run: ResolvedRun, splits: Splits, engine: Engine, plan: BatchPlan, ranks: HostGroup
) -> RunConfig:
    """With `precompute_model_id` filled in, for the checkpoints. Every rank must call this, before the first step."""
    if config.optimizer.train_impl != "dpo" or not config.data.precompute_model_name:
        return config
    records = _records(splits, config.data.seq_length)
    wanted = config.data.precompute_model_id
    is_new = wanted is None and run.progress is None
    wanted = wanted or _own_reference(run, ranks)
    for prefix, record in records.items():
        if record is not None and record.model_id != wanted:
            raise UserError(
                f"{prefix} holds the log-probabilities of {record.source} as it was then, and this run's reference "
                f"is not known to be that model.\nTo write them from the model in `load`, {_WRITE_AGAIN}. To train "
                f"against them as they are, set `precompute_model_id: {record.model_id}`."
            )
    if is_new and None in records.values():
        _check_by_trying(engine, splits, plan, config.optimizer.dpo_beta)
    return config.model_copy(update={"data": config.data.model_copy(update={"precompute_model_id": wanted})})


def _records(splits: Splits, seq_length: int | None) -> dict[str, LogProbsRecord | None]:
    """The record of each file of log-probabilities, by its prefix. Files that belong to other data are refused."""
    records: dict[str, LogProbsRecord | None] = {}
    splits_in_use = [split for split in (splits.train, splits.valid, splits.test) if split is not None]
    for source in chain.from_iterable(split.sources for split in splits_in_use):
        assert source.rejected is not None and source.reference is not None and source.rejected.reference is not None
        if source.reference.prefix in records:
            continue
        pairs = pairs_digest(source.tokens, source.rejected.tokens, seq_length)
        for prefix in (source.reference.prefix, source.rejected.reference.prefix):
            record = read_record(prefix)
            if record is not None and record.pairs != pairs:
                raise UserError(
                    f"{prefix} was computed on other pairs than those of {source.name}, or on pairs that another "
                    f"`seq_length` had cut.\nTo write it again, {_WRITE_AGAIN}."
                )
            records[prefix] = record
    return records


def _own_reference(run: ResolvedRun, ranks: HostGroup) -> str:
    """The id of the model that the run would hold as its reference."""
    if run.stored is None:
        return _UNKNOWN
    if run.progress is None:
        return reference_id(View(run.stored, run.stored.config.without_adapters()), ranks)
    if has_lost_reference(run.stored):
        return _UNKNOWN
    return reference_id(AsReference(run.stored), ranks)


def _check_by_trying(engine: Engine, splits: Splits, plan: BatchPlan, beta: float) -> None:
    """For files without a record, such as GPT-NeoX's.

    Before step 1 the policy is the reference, so DPO's reward, beta * (log p - log p_ref), must be about 0.
    """
    totals = torch.zeros(2, dtype=torch.float64, device=engine.device)  # the sums of |log p - log p_ref| and of tokens

    def add(batch: Batch, terms: Terms, weights: Tensor) -> None:
        tokens = batch.row_sums(batch.loss_weights).chunk(2)[0][:, None]  # [samples, 1], of the chosen responses
        totals.add_(torch.stack([(terms["chosen_reward"].abs() / beta * weights).sum(), (tokens * weights).sum()]))

    starts = range(0, plan.accumulation * plan.micro_batch, plan.micro_batch)
    batches = [collate([splits.train[start + row] for row in range(plan.micro_batch)]) for start in starts]
    engine.eval_step(batches, add)
    difference, tokens = engine.mesh.world.all_reduce_(totals).tolist()
    if difference > _ROUNDING * tokens:
        raise UserError(
            f"the log-probabilities of `precompute_model_name` differ from this model's by {difference / tokens:.2g} a "
            f"token, so they are of another model or other data.\nTo write them again, {_WRITE_AGAIN}. To train "
            f"against them as they are, set `precompute_model_id: {_UNKNOWN}`."
        )
