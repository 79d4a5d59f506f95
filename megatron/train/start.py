"""Brings the engine to the state that the run starts from, and says what will run."""

from dataclasses import replace
from functools import partial

import torch

from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import StoredModel, read_shard, underneath
from megatron.config.batch import BatchPlan
from megatron.config.preference_checks import holds_reference
from megatron.config.preferences import PREFERENCES
from megatron.config.root import RunConfig
from megatron.data.batch import Batch
from megatron.engine.engine import DTYPES, Engine
from megatron.engine.optimizers import describe_optimizer
from megatron.engine.reference import Reference
from megatron.kernels.grouped_matmul import grouped_kernel
from megatron.kernels.matmul import describe_matmul_library
from megatron.messages import notice
from megatron.model import LanguageModel
from megatron.model.init import with_prefetch
from megatron.parallel.host_group import HostGroup
from megatron.parallel.mesh import Mesh
from megatron.plan.resolve import ResolvedRun
from megatron.train.custom_checks import check_custom_layers
from megatron.train.fast_paths import verify_fast_paths
from megatron.train.objective_checks import check_custom_objective

# Below this length, and without document masking, step 1 is quick and is itself the worst case.
DRY_RUN_LENGTH = 8192


def start_engine(
    config: RunConfig, run: ResolvedRun, plan: BatchPlan, mesh: Mesh, ranks: HostGroup, device: torch.device
) -> Engine:
    """Run the start-up checks, build the engine, and initialise or load its state. Every rank must call this."""
    check_custom_layers(config, device)
    # A resumed run is exempt, so that it goes on as it began.
    needs_plain_sum = plan.micro_batch < plan.global_batch and not run.resuming
    check_custom_objective(config, device, needs_plain_sum=needs_plain_sum)
    compute, findings = verify_fast_paths(config, plan.micro_batch, mesh, ranks, device)
    for finding in findings:
        if finding.problem:
            notice(f"this run does without {finding.path}, which {finding.problem}. {finding.remedy}")

    model = LanguageModel(config.model, compute, mesh)
    if run.stored is None:
        initial_weights = model.initial_weights(config.training.seed)
    else:
        initial_weights = partial(read_shard, run.stored)
    reference = None  # the frozen reference model of a preference objective
    if holds_reference(config):
        reference = Reference(initial_weights, run.stored if run.progress else None)
    if run.stored is None:
        weights = with_prefetch(initial_weights, model.shard_specs())
        return Engine(model, weights, config.optimizer, config.parallel, plan, device, reference)

    # A restart of a run that has dropped its optimizer's state must not drop it again.
    was_dropped = run.resuming and run.stored.settings.get("no_load_optim")
    with_optimizer = run.progress is not None and bool(was_dropped or not config.checkpoint.no_load_optim)
    _verify_together(run.stored, ranks, everything=with_optimizer)
    engine = Engine(model, initial_weights, config.optimizer, config.parallel, plan, device, reference)
    if with_optimizer and ranks.any(not engine.state.can_load_optimizer(run.stored))[0]:
        # `check_resume` has refused this unless the config asks for it.
        if run.progress and run.progress.step:
            notice(f"{run.stored.source} has no state for this optimizer, which therefore starts afresh.")
        with_optimizer = False
    engine.state.load(run.stored, with_optimizer)
    if with_optimizer and run.progress is not None:
        engine.continue_from(run.progress)
    return engine


def dry_run_worst_case(config: RunConfig, engine: Engine, plan: BatchPlan) -> bool:
    """Try a step in which every sample is one document of full length, so that no later batch needs more memory.

    It changes no weight. Returns whether the step was run.
    """
    length = config.data.seq_length or 0
    if length < DRY_RUN_LENGTH and not config.data.document_masking:
        return False
    batch = made_up_batch(config, torch.zeros(plan.micro_batch, length + 1, dtype=torch.int64))
    engine.dry_run_step([batch] * plan.accumulation)
    engine.eval_step([batch], lambda *_: None)
    return True


def made_up_batch(config: RunConfig, ids: torch.Tensor) -> Batch:
    """A synthetic micro-batch from `ids`, [samples, seq + 1], each row of which is one document.

    Under a preference objective, a sample's second row is its first reversed.
    """
    samples = len(ids)
    length = ids.shape[1] - 1
    is_preference = config.optimizer.train_impl in PREFERENCES
    if is_preference:
        ids = torch.cat([ids, ids.flip(1)])  # [2 * samples, seq + 1]
    tokens = ids[:, :-1].contiguous()
    labels = ids[:, 1:].contiguous()
    zeros = torch.zeros(samples, dtype=torch.int64)
    batch = Batch(
        tokens, labels, torch.ones(tokens.shape), positions=None, segment_ids=None, sample_ids=zeros, source_ids=zeros
    )
    if is_preference:
        return replace(batch, lengths=torch.full((len(ids),), length), rewards=torch.ones(samples))
    if config.data.document_masking:
        return replace(batch, positions=torch.arange(length).repeat(samples, 1), segment_ids=0 * tokens.int())
    return batch


def describe_run(config: RunConfig, engine: Engine, plan: BatchPlan) -> list[str]:
    """The lines that a run prints before step 1."""
    mesh = engine.mesh
    device = engine.device
    specs = LanguageModel(config.model).shard_specs().values()  # without a mesh, so each shard is the whole tensor
    size = sum(spec.local_size for spec in specs)
    part = ""
    if config.model.trains_in_part:
        trained = sum(spec.local_size for spec in specs if spec.trainable)
        part = f", of which {trained:,} are trained"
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
        f"model: {size:,} parameters{part}, on {mesh.world.size} x {hardware} ({', '.join(layout)})",
        f"batch: {plan.global_batch} samples of {config.data.seq_length} tokens = micro-batch {plan.micro_batch} x "
        f"accumulation {plan.accumulation} x {plan.data_parallel} data-parallel",
        f"rate: {config.optimizer.optimizer.params.lr:g} at its peak",
        f"path: {describe_path(engine)}",
    ]


def describe_path(engine: Engine) -> str:
    """The fast paths in use. They are read from the engine's own settings, which are what passed the start-up check."""
    compute = engine.model.compute
    precision: str = compute.precision
    if compute.fp8:
        precision += " with FP8 products"
    if compute.tf32:
        precision += " with TF32 products"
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
        parts.append("plain products")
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


def _verify_together(stored: StoredModel, ranks: HostGroup, everything: bool) -> None:
    """Verify a checkpoint's checksums. Each file is checked by one rank, instead of by every rank that reads it."""
    stored = underneath(stored)
    if isinstance(stored, DeepyCheckpoint) and not stored.checks_pieces:
        files = sorted(name for name in stored.manifest.files if everything or name.startswith("weights"))
        stored.verify(files[ranks.rank :: ranks.size])
        ranks.any(False)  # a barrier
        stored.verified.update(files)
