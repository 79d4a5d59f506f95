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
from megatron.kernels import x86_products
from megatron.kernels.grouped import grouped_kernel
from megatron.kernels.products import describe_products
from megatron.messages import notice
from megatron.model import LanguageModel
from megatron.model.init import drawn_ahead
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
    check_custom_layers(config, device)
    # A half-done run goes on as it began.
    check_custom_objective(config, device, needs_plain_sum=plan.micro_batch < plan.global_batch and not run.resuming)
    compute, findings = verify_fast_paths(config, plan.micro_batch, mesh, ranks, device)
    for finding in findings:
        if finding.problem:
            notice(f"this run does without {finding.path}, which {finding.problem}. {finding.remedy}")
    model = LanguageModel(config.model, compute, mesh)
    start = model.initial_weights(config.training.seed) if run.stored is None else partial(read_shard, run.stored)
    reference = Reference(start, run.stored if run.progress else None) if holds_reference(config) else None
    if run.stored is None:
        weights = drawn_ahead(start, model.shard_specs())
        return Engine(model, weights, config.optimizer, config.parallel, plan, device, reference)
    # A restart of a run that has dropped its optimizer's state must not drop it again.
    was_dropped = run.resuming and run.stored.settings.get("no_load_optim")
    with_optimizer = run.progress is not None and bool(was_dropped or not config.checkpoint.no_load_optim)
    _verify_together(run.stored, ranks, everything=with_optimizer)
    engine = Engine(model, start, config.optimizer, config.parallel, plan, device, reference)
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
    """Try a step in which every sample is one document of full length, so that no later batch needs more memory."""
    length = config.data.seq_length or 0
    if length < DRY_RUN_LENGTH and not config.data.document_masking:
        return False
    batch = made_up_batch(config, torch.zeros(plan.micro_batch, length + 1, dtype=torch.int64))
    engine.dry_run_step([batch] * plan.accumulation)
    engine.eval_step([batch], lambda *_: None)
    return True


def made_up_batch(config: RunConfig, ids: torch.Tensor) -> Batch:
    """Each row of `ids` is one document. Under a preference objective, its second row is the same reversed."""
    samples, length, objective = len(ids), ids.shape[1] - 1, config.optimizer.train_impl
    ids = torch.cat([ids, ids.flip(1)]) if objective in PREFERENCES else ids
    tokens, labels, numbers = ids[:, :-1].contiguous(), ids[:, 1:].contiguous(), torch.zeros(samples, dtype=torch.int64)
    batch = Batch(tokens, labels, torch.ones(tokens.shape), None, None, numbers, numbers)
    if objective in PREFERENCES:
        return replace(batch, lengths=torch.full((len(ids),), length), rewards=torch.ones(samples))
    if config.data.document_masking:
        return replace(batch, positions=torch.arange(length).repeat(samples, 1), segment_ids=0 * tokens.int())
    return batch


def describe_run(config: RunConfig, engine: Engine, plan: BatchPlan) -> list[str]:
    mesh, device = engine.mesh, engine.device
    specs = LanguageModel(config.model).shard_specs().values()
    size, trained = (sum(spec.local_size for spec in specs if spec.trainable or every) for every in (True, False))
    part = f", of which {trained:,} are trained" * config.model.trains_in_part
    axes = {"data": mesh.data, "tensor": mesh.tensor, "pipeline": mesh.pipe, "context": mesh.context}
    axes["experts"] = mesh.expert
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
    """From the engine's own settings, which are what passed the start-up check."""
    compute = engine.model.compute
    parts = [
        compute.precision + " with FP8 products" * compute.fp8 + " with TF32 products" * compute.tf32,
        "compiled blocks" if compute.compile else "eager blocks",
        f"{compute.attention_backend} attention",
        f"{'fused' if compute.fused_loss else 'plain'} head and loss",
        "Triton kernels" if compute.fused_kernels else "",
        describe_products(engine.device, DTYPES[compute.precision]) if compute.fast_products else "plain products",
        _describe_experts(engine) if engine.balancer else "",
        describe_optimizer(engine.optimizer),
    ]
    return ", ".join(filter(None, parts))


def _describe_experts(engine: Engine) -> str:
    model, compute = engine.model, engine.model.compute
    sizes = [size for spec in model.shard_specs().values() if spec.is_stack for size in spec.local_shape[1:]]
    dtype, on_cpu = DTYPES[compute.precision], engine.device.type == "cpu"
    kernel = grouped_kernel(engine.device, dtype, sizes, bool(compute.fused_kernels))
    if not compute.grouped_products or not (kernel or on_cpu):
        return "experts one by one"
    in_one_call = on_cpu and dtype == torch.float32 and x86_products.is_available()
    return "grouped experts" + " with the x86 kernel" * in_one_call


def _verify_together(stored: StoredModel, ranks: HostGroup, everything: bool) -> None:
    """Each file is checked by one rank, instead of by every rank that reads it."""
    if isinstance(stored := underneath(stored), DeepyCheckpoint) and not stored.checks_pieces:
        files = sorted(name for name in stored.manifest.files if everything or name.startswith("weights"))
        stored.verify(files[ranks.rank :: ranks.size])
        ranks.any(False)
        stored.verified.update(files)
