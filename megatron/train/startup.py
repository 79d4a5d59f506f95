"""What a rank does between joining the process group and step 1.

`start_engine` runs the start-up checks, and initialises or loads the model and optimizer. `check_precomputed_reference`
and `dry_run_worst_case` then make a run fail at once if it would fail, or train wrongly, later. `describe_run` says
what will run.
"""

from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import StoredModel, View, read_shard, unwrap_views
from megatron.checkpoint.views import AsReference, has_lost_reference
from megatron.config.layout import BatchPlan
from megatron.config.objective_checks import holds_reference, uses_precomputed_reference
from megatron.config.schema.run import RunConfig
from megatron.data.batch import Batch
from megatron.data.loader import collate
from megatron.data.splits import Splits
from megatron.engine.engine import Engine
from megatron.engine.optimizers import describe_optimizer
from megatron.jobs.precompute import LogProbsRecord, pairs_digest, read_record, reference_id
from megatron.kernels.device import DTYPES
from megatron.kernels.grouped_matmul import grouped_kernel
from megatron.kernels.matmul import describe_matmul_library
from megatron.messages import UserError, notice
from megatron.model import LanguageModel
from megatron.model.init import with_prefetch
from megatron.objectives.base import Reference, Terms
from megatron.objectives.custom import check_custom_objective
from megatron.parallel.mesh import HostGroup, Mesh
from megatron.plan.resolve import ResolvedRun
from megatron.train.custom_checks import check_custom_layers
from megatron.train.fast_paths import verify_fast_paths

# Below this length, and without document masking, step 1 is quick and is itself the worst case.
DRY_RUN_LENGTH = 8192

_UNKNOWN_MODEL = "unknown"  # the `precompute_model_id` of a reference that cannot be identified
_LOG_PROB_TOLERANCE = 0.02  # the error of a token's log-probability that 16-bit rounding explains
_PRECOMPUTE_HINT = "give this config to `deepy generate` with --set text_gen_type=precompute"


def start_engine(
    config: RunConfig, run: ResolvedRun, plan: BatchPlan, mesh: Mesh, ranks: HostGroup, device: torch.device
) -> Engine:
    """Run the start-up checks, build the engine, and initialise or load its state. Every rank must call this."""
    check_custom_layers(config, device)
    # A resumed run is exempt, so that it continues as it began.
    needs_plain_sum = plan.micro_batch < plan.global_batch and not run.resuming
    check_custom_objective(config, device, needs_plain_sum=needs_plain_sum)
    compute, findings = verify_fast_paths(config, plan.micro_batch, mesh, ranks, device)
    for finding in findings:
        if finding.problem:
            notice(f"this run does without {finding.path}, which {finding.problem}. {finding.advice}")

    model = LanguageModel(config.model, compute, mesh)
    if run.stored is None:
        initial_weights = model.initial_weights(config.training.seed)
    else:
        initial_weights = partial(read_shard, run.stored)
    reference = None
    if holds_reference(config):
        reference = Reference(initial_weights, run.stored if run.progress else None)
    if run.stored is None:
        weights = with_prefetch(initial_weights, model.shard_specs())
        return Engine(model, weights, config.optimizer, config.parallel, plan, device, reference)

    # A restart of a run that has dropped its optimizer's state must not drop it again.
    was_dropped = run.resuming and run.stored.settings.get("no_load_optim")
    with_optimizer = run.progress is not None and bool(was_dropped or not config.checkpoint.no_load_optim)
    _verify_checksums(run.stored, ranks, everything=with_optimizer)
    engine = Engine(model, initial_weights, config.optimizer, config.parallel, plan, device, reference)
    if with_optimizer and ranks.any(not engine.state.can_load_optimizer(run.stored))[0]:
        # `check_resume` has refused this unless the config asks for it.
        if run.progress and run.progress.step:
            notice(f"{run.stored.source} has no state for this optimizer, which therefore starts afresh.")
        with_optimizer = False
    engine.state.load(run.stored, with_optimizer)
    if with_optimizer and run.progress is not None:
        engine.restore_progress(run.progress)
    return engine


def check_precomputed_reference(
    config: RunConfig, run: ResolvedRun, splits: Splits, engine: Engine, plan: BatchPlan, ranks: HostGroup
) -> RunConfig:
    """Check that precomputed log-probabilities come from this run's reference model and data.

    Return `config` with `precompute_model_id` filled in, so that checkpoints record it. Every rank must call this,
    before the first step.
    """
    if not uses_precomputed_reference(config):
        return config
    records = _read_records(splits, config.data.seq_length)
    expected_id = config.data.precompute_model_id
    is_new = expected_id is None and run.progress is None
    expected_id = expected_id or _reference_model_id(run, ranks)
    for prefix, record in records.items():
        if record is not None and record.model_id != expected_id:
            raise UserError(
                f"{prefix} holds the log-probabilities of {record.source} as it was then, and this run's reference "
                f"is not known to be that model.\nTo write them from the model in `load`, {_PRECOMPUTE_HINT}. To train "
                f"against them as they are, set `precompute_model_id: {record.model_id}`."
            )
    if is_new and None in records.values():
        beta_key = config.optimizer.objective.beta_key
        beta = getattr(config.optimizer, beta_key) if beta_key else 1.0
        _compare_with_initial_model(engine, splits, plan, beta)
    return config.model_copy(update={"data": config.data.model_copy(update={"precompute_model_id": expected_id})})


def dry_run_worst_case(config: RunConfig, engine: Engine, plan: BatchPlan) -> bool:
    """Try a step in which every sample is one document of full length, so that no later batch needs more memory.

    It changes no weight. Return whether the step was run.
    """
    length = config.data.seq_length or 0
    if length < DRY_RUN_LENGTH and not config.data.document_masking:
        return False
    batch = synthetic_batch(config, torch.zeros(plan.micro_batch, length + 1, dtype=torch.int64))
    engine.dry_run_step([batch] * plan.accumulation)
    engine.eval_step([batch], lambda *_: None)
    return True


def synthetic_batch(config: RunConfig, ids: torch.Tensor) -> Batch:
    """Build a micro-batch from `ids`, [samples, seq + 1], each row of which is one document.

    If the objective reads pairs or examples with rewards, each sample gets a second row: its first, reversed.
    """
    samples = len(ids)
    length = ids.shape[1] - 1
    has_two_rows = config.optimizer.objective.reads_whole_examples
    if has_two_rows:
        ids = torch.cat([ids, ids.flip(1)])  # [2 * samples, seq + 1]
    tokens = ids[:, :-1].contiguous()
    labels = ids[:, 1:].contiguous()
    zeros = torch.zeros(samples, dtype=torch.int64)
    batch = Batch(
        tokens, labels, torch.ones(tokens.shape), positions=None, segment_ids=None, sample_ids=zeros, source_ids=zeros
    )
    if has_two_rows:
        return replace(batch, lengths=torch.full((len(ids),), length), rewards=torch.ones(samples))
    if config.data.document_masking:
        positions = torch.arange(length).repeat(samples, 1)
        return replace(batch, positions=positions, segment_ids=torch.zeros_like(tokens, dtype=torch.int32))
    return batch


def describe_run(config: RunConfig, engine: Engine, plan: BatchPlan) -> list[str]:
    """Return the lines that a run prints before step 1: its model and layout, batch, learning rate and fast paths."""
    mesh = engine.mesh
    device = engine.device
    specs = LanguageModel(config.model).shard_specs().values()  # without a mesh, so each shard is the whole tensor
    size = sum(spec.local_size for spec in specs)
    trained_note = ""
    if config.model.has_frozen_weights:
        trained = sum(spec.local_size for spec in specs if spec.trainable)
        trained_note = f", of which {trained:,} are trained"
    axes = {
        "data": mesh.data,
        "tensor": mesh.tensor,
        "pipeline": mesh.pipe,
        "context": mesh.context,
        "experts": mesh.expert,
    }
    layout = [f"{name} x{axis.size}" for name, axis in axes.items() if axis.size > 1]
    layout.append(f"ZeRO-{config.parallel.zero_optimization.effective_stage}")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return [
        f"model: {size:,} parameters{trained_note}, on {mesh.world.size} x {hardware} ({', '.join(layout)})",
        f"batch: {plan.global_batch} samples of {config.data.seq_length} tokens = micro-batch {plan.micro_batch} x "
        f"accumulation {plan.accumulation} x {plan.data_parallel} data-parallel",
        f"rate: {config.optimizer.optimizer.params.lr:g} at its peak",
        f"path: {describe_path(engine)}",
    ]


def describe_path(engine: Engine) -> str:
    """List the fast paths in use. The engine's settings have only those that passed the start-up check."""
    compute = engine.model.compute
    precision: str = compute.precision
    if compute.fp8:
        precision += " with FP8 matmuls"
    if compute.tf32:
        precision += " with TF32 matmuls"
    parts = [
        precision,
        "compiled blocks" if compute.compile else "eager blocks",
        f"{compute.attention_backend} attention",
        "fused head and loss" if compute.fused_loss else "plain head and loss",
    ]
    if compute.fused_kernels:
        parts.append("Triton kernels")
    if compute.fast_products:
        parts.append(describe_matmul_library(engine.device, DTYPES[compute.precision]))
    else:
        parts.append("plain matmuls")
    if engine.balancer:
        parts.append(_describe_experts(engine))
    parts.append(describe_optimizer(engine.optimizer))
    return ", ".join(filter(None, parts))


def _describe_experts(engine: Engine) -> str:
    model = engine.model
    compute = model.compute
    sizes = [size for spec in model.shard_specs().values() if spec.is_stack for size in spec.local_shape[1:]]
    dtype = DTYPES[compute.precision]
    on_cpu = engine.device.type == "cpu"
    kernel = grouped_kernel(engine.device, dtype, sizes, bool(compute.fused_kernels))
    if not compute.grouped_products or not (kernel or on_cpu):
        return "experts one by one"
    return "grouped experts"


def _verify_checksums(stored: StoredModel, ranks: HostGroup, everything: bool) -> None:
    """Verify a checkpoint's checksums. Each file is checked by one rank, instead of by every rank that reads it."""
    stored = unwrap_views(stored)
    if isinstance(stored, DeepyCheckpoint) and not stored.checks_pieces:
        files = sorted(name for name in stored.manifest.files if everything or name.startswith("weights"))
        stored.verify(files[ranks.rank :: ranks.size])
        ranks.any(False)  # a barrier
        stored.verified.update(files)


def _read_records(splits: Splits, seq_length: int | None) -> dict[str, LogProbsRecord | None]:
    """Return the record of each file of log-probabilities, by its prefix. Refuse files that belong to other data."""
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
                    f"`seq_length` had cut.\nTo write it again, {_PRECOMPUTE_HINT}."
                )
            records[prefix] = record
    return records


def _reference_model_id(run: ResolvedRun, ranks: HostGroup) -> str:
    """Return the id of the model that the run would hold as its reference."""
    if run.stored is None:
        return _UNKNOWN_MODEL
    if run.progress is None:
        return reference_id(View(run.stored, run.stored.config.without_adapters()), ranks)
    if has_lost_reference(run.stored):
        return _UNKNOWN_MODEL
    return reference_id(AsReference(run.stored), ranks)


def _compare_with_initial_model(engine: Engine, splits: Splits, plan: BatchPlan, beta: float) -> None:
    """Check log-probabilities that have no record, such as GPT-NeoX's, by recomputing those of the first step.

    Before step 1 the policy is the reference, so DPO's reward, beta * (log p - log p_ref), must be about 0.
    """
    totals = torch.zeros(2, dtype=torch.float64, device=engine.device)  # the sums of |log p - log p_ref| and of tokens

    def add(batch: Batch, terms: Terms, weights: Tensor) -> None:
        tokens = batch.row_sums(batch.loss_weights).chunk(2)[0][:, None]  # [samples, 1], of the chosen responses
        totals.add_(torch.stack([(terms["chosen_reward"].abs() / beta * weights).sum(), (tokens * weights).sum()]))

    batches = []
    for start in range(0, plan.accumulation * plan.micro_batch, plan.micro_batch):
        batches.append(collate([splits.train[start + row] for row in range(plan.micro_batch)]))
    engine.eval_step(batches, add)
    difference, tokens = engine.mesh.world.all_reduce_(totals).tolist()
    if difference > _LOG_PROB_TOLERANCE * tokens:
        raise UserError(
            f"the log-probabilities of `precompute_model_name` differ from this model's by {difference / tokens:.2g} a "
            f"token, so they are of another model or other data.\nTo write them again, {_PRECOMPUTE_HINT}. To train "
            f"against them as they are, set `precompute_model_id: {_UNKNOWN_MODEL}`."
        )
