"""What the doctor says: each part's lines as they come, so that a hang shows its place, and a verdict at the end.

Each rank's software and device, and how they compare.

Runs each collective that training uses, checks what arrives, and times it.

A few steps of the real engine on one batch of random tokens, which the model must begin to learn.

One rank's way through the doctor's checks.
"""

import math
import os
import platform
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.config.build import RunConfig
from megatron.config.layout import BatchPlan
from megatron.config.loading import Settings
from megatron.config.objective_checks import holds_reference
from megatron.config.schema.compute import ComputeConfig, Precision
from megatron.data.batch import Batch
from megatron.engine.engine import Engine
from megatron.kernels.device import c_compiler, can_build_gpu_kernels, faster_precision, has_bfloat16
from megatron.kernels.matmul import matmul
from megatron.launch import RankInfo
from megatron.launch.hosts import has_gpu_driver
from megatron.launch.local import threads_per_rank
from megatron.launch.rendezvous import rendezvous
from megatron.launch.watchdog import Watchdog, format_ranks
from megatron.messages import UserError, notice, say
from megatron.model import LanguageModel
from megatron.objectives.reference import Reference
from megatron.parallel.collectives import all_gather, reduce_scatter
from megatron.parallel.mesh import Axis, HostGroup, Mesh
from megatron.parallel.randomness import seed_step
from megatron.run.cli import installed_version
from megatron.run.doctor.config import doctor_config, short_plan
from megatron.train.custom_checks import check_custom_layers
from megatron.train.device import claim_device, explaining_out_of_memory, fit_to_device, join_process_group
from megatron.train.fast_paths import verify_fast_paths
from megatron.train.job import keeping_freed_memory
from megatron.train.metrics import build_meter
from megatron.train.startup import describe_run, synthetic_batch


@dataclass
class Verdict:
    """Every rank keeps the same one, and only the first speaks. Each entry names a cause and a remedy."""

    speaks: bool
    faults: list[str] = field(default_factory=list)
    """Training would be wrong or impossible."""
    warnings: list[str] = field(default_factory=list)
    """Training would be right, but slower than it could be."""

    def say(self, text: str) -> None:
        if self.speaks:
            say(text)

    def show(self, heading: str, lines: Iterable[str]) -> None:
        self.say("\n  ".join([heading, *lines]))

    def pronounce(self) -> None:
        if self.faults:
            lines = [*self.faults, *(f"Also: {warning}" for warning in self.warnings)]
            raise UserError("\n  ".join(["verdict: do not train here yet.", *lines]))
        but = ", but could be faster" * bool(self.warnings)
        self.show(f"verdict: training works here{but}.", self.warnings)


# Ranks that differ in these may compute differently, or not understand each other.
_MUST_AGREE = ("Deepy", "torch", "DeepSpeed", "NCCL")
_SLOW_SHARE = 0.6
_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class _Machine:
    host: str
    versions: dict[str, str]
    device: str
    product_flops: float
    warnings: list[str]


def examine_machines(rank: RankInfo, device: torch.device, ranks: HostGroup, verdict: Verdict) -> None:
    versions, description, warnings = _versions(), _describe(device), list(_warnings(rank, device))
    ranks.any(False)  # all are timed at once, as they will work
    own = _Machine(socket.gethostname(), versions, description, _product_flops(device), warnings)
    machines = [_Machine(**fields) for fields in ranks.gather(asdict(own))]

    software = _ranks_by(", ".join(" ".join(pair) for pair in machine.versions.items()) for machine in machines)
    verdict.show(
        "versions", (f"{format_ranks(group)}: " * (len(software) > 1) + text for text, group in software.items())
    )
    for name in _MUST_AGREE:
        if len({machine.versions.get(name) for machine in machines}) > 1:
            verdict.faults.append(f"The ranks have different versions of {name}. Install the same on every node.")

    lines = []
    for text, group in _ranks_by(f"on {machine.host}: {machine.device}" for machine in machines).items():
        slowest = min(machines[number].product_flops for number in group)
        lines.append(f"{format_ranks(group)} {text}, {slowest / 1e9:,.0f} GFLOP/s in a matrix product")
    verdict.show("devices", lines)
    usual = statistics.median_high(machine.product_flops for machine in machines)
    if slow := [number for number, machine in enumerate(machines) if machine.product_flops < _SLOW_SHARE * usual]:
        verdict.warnings.append(
            f"On {format_ranks(slow)}, a product runs at under {_SLOW_SHARE:.0%} of the usual speed, and every step "
            "waits for the slowest rank. Look for another job or for throttling there, or leave it out with `exclude`."
        )
    for text in dict.fromkeys(text for machine in machines for text in machine.warnings):
        group = [number for number, machine in enumerate(machines) if text in machine.warnings]
        verdict.warnings.append(f"On {format_ranks(group)}, {text}")


def _ranks_by(texts: Iterable[str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for rank, text in enumerate(texts):
        groups[text].append(rank)
    return groups


def _versions() -> dict[str, str]:
    found = {
        "Deepy": installed_version("deepy-lm"),
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    found |= {"DeepSpeed": installed_version("deepspeed"), "Triton": installed_version("triton")}
    if torch.cuda.is_available():
        found |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found | {"C compiler": c_compiler() or "not found"}


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"
    name, threads = torch.cpu.get_capabilities().get("cpu_name") or platform.machine(), torch.get_num_threads()
    return f"CPU ({name}, {'with' if has_bfloat16(device) else 'no'} bfloat16), {threads} thread{'s' * (threads > 1)}"


def _warnings(rank: RankInfo, device: torch.device) -> Iterable[str]:
    if device.type == "cuda":
        if not can_build_gpu_kernels():
            yield "no kernel can be compiled. Install Triton (`pip install triton`) and a C compiler such as gcc."
        free, total = torch.cuda.mem_get_info(device)
        if total - free > max(0.1 * total, 3 * 2**30):
            yield "another process holds part of the GPU's memory. `nvidia-smi` names it."
        return
    if has_gpu_driver() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        cause = "cannot reach it: see `nvidia-smi`" if torch.version.cuda else "is built without CUDA: install another"
        yield f"there is a GPU's driver, but training would use the CPU. This torch {cause}."
    if torch.get_num_threads() > (fitting := threads_per_rank(rank.local_world_size)) and rank.local_world_size > 1:
        yield f"the ranks start more threads than there are cores. Set OMP_NUM_THREADS={fitting}."


def _product_flops(device: torch.device) -> float:
    """In 16 bits on a GPU, and in fp32 on a CPU."""
    size, dtype = (8192, torch.float16) if device.type == "cuda" else (512, torch.float32)
    matrix = torch.rand(size, size, device=device, dtype=dtype)
    times: list[float] = []
    while len(times) < 3 or sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        matmul(matrix, matrix.T)[0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


MESSAGE_BYTES = {"cuda": 2**28, "cpu": 2**23}
REPEATS = 3
_MARKS = 61  # senders take turns with these, so that sums stay exact in fp32 up to 90,000 ranks
# In bytes a second. Ranks that are slower than this are most likely talking over plain TCP.
SLOW_BETWEEN_GPUS = 2e9


@dataclass(frozen=True)
class _Trial:
    """`run` may overwrite its argument, this rank's [ranks, width] message, and returns what arrived."""

    name: str
    run: Callable[[Tensor], Tensor]
    expected: Callable[[], Tensor]
    traffic: float
    """The share of a message that crosses each link. It makes the figures comparable, as `nccl-tests` does."""


def examine_collectives(mesh: Mesh, device: torch.device, ranks: HostGroup, verdict: Verdict) -> None:
    if mesh.world.size == 1:
        verdict.show("collectives", ["one rank has nothing to exchange"])
        return
    _examine_group(f"all {mesh.world.size} ranks", mesh.world, device, ranks, verdict)
    for label, axis in {"tensor": mesh.tensor, "context": mesh.context, "data": mesh.replicas}.items():
        if 1 < axis.size < mesh.world.size:
            _examine_group(f"each {axis.size} {label} ranks", axis, device, ranks, verdict)


def _examine_group(label: str, axis: Axis, device: torch.device, ranks: HostGroup, verdict: Verdict) -> None:
    width = MESSAGE_BYTES[device.type] // 4 // axis.size
    # Small whole numbers, whose sums are exact, and which differ by sender, by part and by place.
    pattern = torch.arange(width, device=device) % 13 + 16.0 * (torch.arange(axis.size, device=device)[:, None] % 7)
    lines, rates = [], []
    for trial in _trials(axis, pattern):
        right = torch.equal(trial.run(pattern + axis.rank % _MARKS), trial.expected())
        outcomes = ranks.gather([right, _seconds(trial, pattern)])
        rates.append(trial.traffic * pattern.nbytes / max(seconds for _, seconds in outcomes))
        wrong = [rank for rank, (right, _) in enumerate(outcomes) if not right]
        lines.append(f"{trial.name:<18}{'WRONG' if wrong else 'ok':<7}{rates[-1] / 1e9:8.2f} GB/s")
        if wrong:
            verdict.faults.append(
                f"{trial.name} among {label} delivered wrong values to {format_ranks(wrong)}. Try again with "
                "NCCL_P2P_DISABLE=1, and without those ranks' nodes, to tell the links from the devices."
            )
    verdict.show(f"collectives among {label}, {MESSAGE_BYTES[device.type] // 2**20} MiB each", lines)
    if device.type == "cuda" and rates[0] < SLOW_BETWEEN_GPUS:
        verdict.warnings.append(
            f"The links among {label} are slow for GPUs. NCCL_DEBUG=INFO shows whether NCCL found NVLink or "
            "InfiniBand. More `gradient_accumulation_steps` make the links matter less."
        )


def _trials(axis: Axis, pattern: Tensor) -> list[_Trial]:
    size, rank, group = axis.size, axis.rank, axis.group
    senders, others = torch.arange(size, device=pattern.device)[:, None] % _MARKS, (size - 1) / size

    def scattered(message: Tensor) -> Tensor:
        reduce_scatter(mine := torch.empty_like(message[0]), message.flatten(), group=group)
        return mine

    def gathered(message: Tensor) -> Tensor:
        all_gather((parts := torch.empty_like(message)).view(-1), message[0], group=group)
        return parts

    def exchanged(message: Tensor) -> Tensor:
        dist.all_to_all_single(parts := torch.empty_like(message), message, group=group)
        return parts

    def broadcast(message: Tensor) -> Tensor:
        dist.broadcast(message, group=group, group_src=size - 1)
        return message

    def passed_on(message: Tensor) -> Tensor:
        send = dist.P2POp(dist.isend, message, group=group, group_peer=(rank + 1) % size)
        receive = dist.P2POp(dist.irecv, torch.empty_like(message), group=group, group_peer=(rank - 1) % size)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        return receive.tensor

    return [
        _Trial("all-reduce", axis.all_reduce_, lambda: pattern * size + senders.sum(), 2 * others),
        _Trial("reduce-scatter", scattered, lambda: pattern[rank] * size + senders.sum(), others),
        _Trial("all-gather", gathered, lambda: pattern[0] + senders, others),
        _Trial("all-to-all", exchanged, lambda: pattern[rank] + senders, others),
        _Trial("broadcast", broadcast, lambda: pattern + senders[-1], 1.0),
        _Trial("send and receive", passed_on, lambda: pattern + senders[rank - 1], 1.0),
    ]


def _seconds(trial: _Trial, pattern: Tensor) -> float:
    message, times = torch.zeros_like(pattern), []
    for _ in range(REPEATS):
        start = time.perf_counter()
        trial.run(message).flatten()[0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


TIMED_STEPS = 5
# fp16 skips steps until its loss scale has come down.
MOST_SKIPPED_STEPS = 40
_FEW_IDS = 64
# The meter has no figures if even the count of tokens comes back from the device as zero.
_FROM_A_DEAD_DEVICE = {"train/loss": math.nan, "train/tokens_per_second": 0.0, "train/peak_memory_gib": 0.0}


def examine_short_run(
    config: RunConfig,
    compute: ComputeConfig,
    plan: BatchPlan,
    mesh: Mesh,
    ranks: HostGroup,
    device: torch.device,
    verdict: Verdict,
) -> None:
    """`compute` is what passed the check of the fast paths."""
    check_custom_layers(config, device)
    model = LanguageModel(config.model, compute, mesh)
    weights = model.initial_weights(config.training.seed)
    reference = Reference(weights) if holds_reference(config) else None
    engine = Engine(model, weights, config.optimizer, config.parallel, plan, device, reference)
    verdict.show("short run", describe_run(config, engine, plan))
    meter, batch = build_meter(config, mesh, ranks, device), _random_batch(config, plan.micro_batch, mesh.data.rank)
    choice = config.optimizer.optimizer
    # There is no warm-up, and an adaptive optimizer's first steps are as large as its rate.
    rate = choice.params.lr if choice.type == "sgd" else 0.1 / config.model.hidden_size

    def step() -> dict[str, float]:
        seed_step(config.training.seed, 0, mesh)
        meter.add(
            engine.train_step([batch] * plan.accumulation, rate), {"tokens": batch.tokens.numel() * plan.accumulation}
        )
        return meter.take() or _FROM_A_DEAD_DEVICE

    first, attempts = step(), MOST_SKIPPED_STEPS * (compute.precision == "fp16")
    while attempts and math.isnan(first["train/loss"]):
        first, attempts = step(), attempts - 1
    records = [step() for _ in range(TIMED_STEPS)]
    usual = sorted(records, key=lambda record: record["train/tokens_per_second"])[TIMED_STEPS // 2]
    start, losses = first["train/loss"], [record["train/loss"] for record in records]
    # In fp16, a step that overflows is skipped, and that is no fault.
    finite = [loss for loss in losses if math.isfinite(loss) or compute.precision != "fp16"]
    end = finite[-1] if finite and all(map(math.isfinite, finite)) else math.nan
    mfu = f", MFU {usual['train/mfu']:.1%}" if "train/mfu" in usual else ""
    memory = records[-1]["train/peak_memory_gib"]
    verdict.say(f"  speed: {usual['train/tokens_per_second']:,.0f} tokens/s{mfu}, peak memory {memory:.1f} GiB")
    verdict.say(f"  loss: from {start:.3f} to {end:.3f}")
    if not end < start:
        verdict.faults.append(
            f"The loss {'did not fall' if math.isfinite(start + end) else 'or its gradient was not finite'} on a "
            "batch that is easy to learn. Try `precision: fp32`, then one rank alone, then another release of torch."
        )


def _random_batch(config: RunConfig, samples: int, seed: int) -> Batch:
    shape = samples, (config.data.seq_length or 0) + 1
    ids = torch.randint(min(_FEW_IDS, config.model.vocab_rows), shape, generator=torch.Generator().manual_seed(seed))
    return synthetic_batch(config, ids)


def examine(settings: Settings, rank: RankInfo) -> None:
    """Raises the verdict if training would be wrong or impossible."""
    verdict = Verdict(speaks=rank.rank == 0)
    try:
        _run_checks(settings, rank, verdict)
    except UserError as error:
        verdict.faults.append(str(error).replace("\n", "\n  "))
    except dist.DistError as error:
        verdict.faults.append(
            f"The ranks cannot talk to each other: {str(error).strip().splitlines()[0]}\n  Check MASTER_ADDR and "
            "MASTER_PORT, name the network with NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and try NCCL_DEBUG=INFO."
        )
    verdict.pronounce()


def _run_checks(settings: Settings, rank: RankInfo, verdict: Verdict) -> None:
    device = claim_device(rank)
    half: Precision = "bfloat16" if has_bfloat16(device) else "fp16"
    config, notices = doctor_config(settings, half if device.type == "cuda" else None)
    for text in notices:
        notice(text)
    config = fit_to_device(config, settings, device)
    # fp32 is a fair choice on a CPU, and the notice is enough there.
    usual = device.type == "cpu" and config.compute.precision == "fp32"
    if (faster := faster_precision(config.compute.precision, device)) and not (usual or config.compute.tf32):
        verdict.warnings.append(f"`precision: {faster.name}` would be faster: {faster.reason}")
    plan, patience = short_plan(config, rank.world_size), timedelta(minutes=config.parallel.hang_timeout_minutes)
    store = rendezvous(rank, 2 * patience)
    join_process_group(rank, store, config.parallel.distributed_backend, 2 * patience)
    mesh, ranks = Mesh.create(config.parallel, 2 * patience), HostGroup(2 * patience)
    with ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(rank, patience.total_seconds(), store))
        stack.enter_context(explaining_out_of_memory(settings, config, plan))
        examine_machines(rank, device, ranks, verdict)
        watchdog.beat("the collectives")
        examine_collectives(mesh, device, ranks, verdict)
        if not verdict.faults:  # the rest would fail for the same cause, and blame another
            watchdog.beat("the check of the fast paths")
            compute = _examine_fast_paths(config, plan.micro_batch, mesh, ranks, device, verdict)
            watchdog.beat("the short run")
            if device.type == "cpu":
                stack.enter_context(keeping_freed_memory())
            examine_short_run(config, compute, plan, mesh, ranks, device, verdict)
        ranks.any(False)  # rank 0 holds the store, so it must not leave first


def _examine_fast_paths(
    config: RunConfig, micro_batch: int, mesh: Mesh, ranks: HostGroup, device: torch.device, verdict: Verdict
) -> ComputeConfig:
    checked = config.model_copy(update={"compute": config.compute.model_copy(update={"verify_fast_paths": True})})
    compute, findings = verify_fast_paths(checked, micro_batch, mesh, ranks, device)
    lines = []
    for finding in findings:
        difference = f"differs by {finding.difference:.1e}" if math.isfinite(finding.difference) else ""
        lines.append(f"{finding.path:<22}{'FAILED' if finding.problem else 'ok':<8}{difference}".rstrip())
        if finding.problem and config.compute.verify_fast_paths:
            verdict.warnings.append(
                f"Training will do without {finding.path}, which {finding.problem}. {finding.remedy}"
            )
        elif finding.problem:
            verdict.faults.append(f"`verify_fast_paths` is off, but {finding.path} {finding.problem}. Turn it on.")
    verdict.show("fast paths, against their reference implementations", lines or ["none is turned on"])
    return compute
