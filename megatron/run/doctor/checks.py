"""The checks of `deepy doctor`, which every rank runs in this order:

1. Machines: each rank's software, device and matmul speed, compared across ranks.
2. Collectives: each one that training uses is run on known values, verified and timed.
3. Fast paths: each is compared with its reference implementation.
4. A short run: the real engine takes a few steps on one batch of random tokens, and the loss must fall.

Each check prints as soon as it ends, so a hang shows where it happened.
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

from megatron.config.layout import BatchPlan
from megatron.config.loading import Settings
from megatron.config.objective_checks import holds_reference
from megatron.config.schema.compute import ComputeConfig, Precision
from megatron.config.schema.run import RunConfig
from megatron.data.batch import Batch
from megatron.engine.engine import Engine
from megatron.kernels.device import c_compiler, can_build_gpu_kernels, faster_precision, has_bfloat16
from megatron.kernels.matmul import matmul
from megatron.launch.hosts import has_gpu_driver
from megatron.launch.local import threads_per_rank
from megatron.launch.ranks import RankInfo
from megatron.launch.rendezvous import claim_device, join_process_group, rendezvous
from megatron.launch.watchdog import Watchdog, format_ranks
from megatron.messages import UserError, notice, say
from megatron.model import LanguageModel
from megatron.objectives.base import Reference
from megatron.parallel.collectives import all_gather, reduce_scatter
from megatron.parallel.mesh import Axis, HostGroup, Mesh
from megatron.parallel.randomness import seed_step
from megatron.run.cli import installed_version
from megatron.run.doctor.config import doctor_config, short_plan
from megatron.train.custom_checks import check_custom_layers
from megatron.train.device import explain_out_of_memory, fit_to_device, keep_freed_memory
from megatron.train.fast_paths import verify_fast_paths
from megatron.train.metrics import build_meter
from megatron.train.startup import describe_run, synthetic_batch

# Ranks that differ in these may compute differently, or fail to communicate.
_MATCHING_VERSIONS = ("Deepy", "torch", "DeepSpeed", "NCCL")
_STRAGGLER_FRACTION = 0.6  # of the median rank's matmul speed
_TIMING_SECONDS = 0.5
# If more of a GPU's memory is in use than both of these, another process is taken to hold it.
_MAX_USED_MEMORY_FRACTION = 0.1
_MAX_USED_MEMORY_BYTES = 3 * 2**30

MESSAGE_BYTES = {"cuda": 2**28, "cpu": 2**23}
_COLLECTIVE_REPEATS = 3
# A sender adds its rank modulo this to its message, so that sums stay exact in fp32 up to 90,000 ranks.
_RANK_MODULUS = 61
# In bytes per second. GPUs that are slower than this are most likely connected by plain TCP.
_MIN_GPU_BANDWIDTH = 2e9

_TIMED_STEPS = 5
_MAX_SKIPPED_STEPS = 40  # fp16 skips steps until its loss scale has come down
_NUM_TOKEN_IDS = 64  # few, so that the batch is easy to learn
# The meter has no figures if even the count of tokens comes back from the device as zero.
_DEAD_DEVICE_METRICS = {"train/loss": math.nan, "train/tokens_per_second": 0.0, "train/peak_memory_gib": 0.0}


@dataclass
class Verdict:
    """The findings so far. Every rank collects the same ones, and only rank 0 prints. Each names a cause and a fix."""

    prints: bool
    faults: list[str] = field(default_factory=list)
    """Training would be wrong or impossible."""
    warnings: list[str] = field(default_factory=list)
    """Training would be right, but slower than it could be."""

    def say(self, text: str) -> None:
        if self.prints:
            say(text)

    def show(self, heading: str, lines: Iterable[str]) -> None:
        self.say("\n  ".join([heading, *lines]))

    def conclude(self) -> None:
        """Print the verdict, or raise it if there is a fault."""
        if self.faults:
            lines = [*self.faults, *(f"Also: {warning}" for warning in self.warnings)]
            raise UserError("\n  ".join(["verdict: do not train here yet.", *lines]))
        if self.warnings:
            self.show("verdict: training works here, but could be faster.", self.warnings)
        else:
            self.say("verdict: training works here.")


def run_doctor(settings: Settings, rank: RankInfo) -> None:
    """Run all checks as one rank. Raise `UserError` if training would be wrong or impossible."""
    verdict = Verdict(prints=rank.rank == 0)
    try:
        _run_checks(settings, rank, verdict)
    except UserError as error:
        verdict.faults.append(str(error).replace("\n", "\n  "))
    except dist.DistError as error:
        verdict.faults.append(
            f"The ranks cannot talk to each other: {str(error).strip().splitlines()[0]}\n  Check MASTER_ADDR and "
            "MASTER_PORT, name the network with NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and try NCCL_DEBUG=INFO."
        )
    verdict.conclude()


def _run_checks(settings: Settings, rank: RankInfo, verdict: Verdict) -> None:
    device = claim_device(rank)
    config = _config_for_device(settings, device, verdict)
    plan = short_plan(config, rank.world_size)
    timeout = timedelta(minutes=config.parallel.hang_timeout_minutes)
    # torch's own timeouts are twice as long, so that the watchdog ends a hang first, and names the rank.
    store = rendezvous(rank, 2 * timeout)
    join_process_group(rank, store, config.parallel.distributed_backend, 2 * timeout)
    mesh = Mesh.create(config.parallel, 2 * timeout)
    ranks = HostGroup(2 * timeout)
    with ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(rank, timeout.total_seconds(), store))
        stack.enter_context(explain_out_of_memory(settings, config, plan))
        check_machines(rank, device, ranks, verdict)
        watchdog.beat("the collectives")
        check_collectives(mesh, device, ranks, verdict)
        if not verdict.faults:  # the rest would fail for the same cause, and blame another
            watchdog.beat("the check of the fast paths")
            compute = _check_fast_paths(config, plan.micro_batch, mesh, ranks, device, verdict)
            watchdog.beat("the short run")
            if device.type == "cpu":
                stack.enter_context(keep_freed_memory())
            _check_short_run(config, compute, plan, mesh, ranks, device, verdict)
        ranks.any(False)  # a barrier: rank 0 holds the store, so it must not leave first


def _config_for_device(settings: Settings, device: torch.device, verdict: Verdict) -> RunConfig:
    gpu_precision: Precision | None = None
    if device.type == "cuda":
        gpu_precision = "bfloat16" if has_bfloat16(device) else "fp16"
    config, notices = doctor_config(settings, gpu_precision)
    for text in notices:
        notice(text)
    config = fit_to_device(config, settings, device)

    # fp32 is a fair choice on a CPU, and the notice is enough there.
    is_fp32_on_cpu = device.type == "cpu" and config.compute.precision == "fp32"
    faster = faster_precision(config.compute.precision, device)
    if faster and not is_fp32_on_cpu and not config.compute.tf32:
        verdict.warnings.append(f"`precision: {faster.name}` would be faster: {faster.reason}")
    return config


# 1. Machines.


@dataclass(frozen=True)
class _Machine:
    """What one rank reports about itself."""

    host: str
    versions: dict[str, str]
    device: str
    matmul_flops: float
    warnings: list[str]


def check_machines(rank: RankInfo, device: torch.device, ranks: HostGroup, verdict: Verdict) -> None:
    """Show each rank's software and device, and report mismatched versions and stragglers."""
    versions = _versions()
    description = _describe_device(device)
    warnings = list(_machine_warnings(rank, device))
    ranks.any(False)  # a barrier, so that all ranks are timed at once, as they will work
    own = _Machine(socket.gethostname(), versions, description, _measure_matmul_flops(device), warnings)
    machines = [_Machine(**fields) for fields in ranks.gather(asdict(own))]

    _compare_versions(machines, verdict)
    _compare_devices(machines, verdict)
    ranks_by_warning = defaultdict(list)
    for number, machine in enumerate(machines):
        for text in machine.warnings:
            ranks_by_warning[text].append(number)
    for text, group in ranks_by_warning.items():
        verdict.warnings.append(f"On {format_ranks(group)}, {text}")


def _compare_versions(machines: list[_Machine], verdict: Verdict) -> None:
    texts = []
    for machine in machines:
        texts.append(", ".join(f"{name} {version}" for name, version in machine.versions.items()))
    groups = _group_ranks(texts)
    if len(groups) == 1:
        verdict.show("versions", groups)
    else:
        verdict.show("versions", [f"{format_ranks(group)}: {text}" for text, group in groups.items()])
    for name in _MATCHING_VERSIONS:
        if len({machine.versions.get(name) for machine in machines}) > 1:
            verdict.faults.append(f"The ranks have different versions of {name}. Install the same on every node.")


def _compare_devices(machines: list[_Machine], verdict: Verdict) -> None:
    flops = [machine.matmul_flops for machine in machines]
    lines = []
    for text, group in _group_ranks(f"on {machine.host}: {machine.device}" for machine in machines).items():
        slowest = min(flops[number] for number in group)
        lines.append(f"{format_ranks(group)} {text}, {slowest / 1e9:,.0f} GFLOP/s in a matmul")
    verdict.show("devices", lines)

    threshold = _STRAGGLER_FRACTION * statistics.median_high(flops)
    stragglers = [number for number, speed in enumerate(flops) if speed < threshold]
    if stragglers:
        verdict.warnings.append(
            f"On {format_ranks(stragglers)}, a matmul runs at under {_STRAGGLER_FRACTION:.0%} of the usual speed, and "
            "every step waits for the slowest rank. Look for another job or for throttling there, or leave it out "
            "with `exclude`."
        )


def _group_ranks(texts: Iterable[str]) -> dict[str, list[int]]:
    """Given one text for each rank, return the ranks that share each text."""
    groups = defaultdict(list)
    for rank, text in enumerate(texts):
        groups[text].append(rank)
    return groups


def _versions() -> dict[str, str]:
    versions = {
        "Deepy": installed_version("deepy-lm"),
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "DeepSpeed": installed_version("deepspeed"),
        "Triton": installed_version("triton"),
    }
    if torch.cuda.is_available():
        versions["CUDA"] = str(torch.version.cuda)
        versions["cuDNN"] = str(torch.backends.cudnn.version())
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    versions["C compiler"] = c_compiler() or "not found"
    return versions


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    bfloat16 = "with bfloat16" if has_bfloat16(device) else "no bfloat16"
    num_threads = torch.get_num_threads()
    threads = "1 thread" if num_threads == 1 else f"{num_threads} threads"
    return f"CPU ({name}, {bfloat16}), {threads}"


def _machine_warnings(rank: RankInfo, device: torch.device) -> Iterable[str]:
    if device.type == "cuda":
        if not can_build_gpu_kernels():
            yield "no kernel can be compiled. Install Triton (`pip install triton`) and a C compiler such as gcc."
        free, total = torch.cuda.mem_get_info(device)
        if total - free > max(_MAX_USED_MEMORY_FRACTION * total, _MAX_USED_MEMORY_BYTES):
            yield "another process holds part of the GPU's memory. `nvidia-smi` names it."
        return
    if has_gpu_driver() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        cause = "cannot reach it: see `nvidia-smi`" if torch.version.cuda else "is built without CUDA: install another"
        yield f"there is a GPU's driver, but training would use the CPU. This torch {cause}."
    max_threads = threads_per_rank(rank.local_world_size)
    if rank.local_world_size > 1 and torch.get_num_threads() > max_threads:
        yield f"the ranks start more threads than there are cores. Set OMP_NUM_THREADS={max_threads}."


def _measure_matmul_flops(device: torch.device) -> float:
    """Return the best FLOP/s of a square matmul, in fp16 on a GPU and in fp32 on a CPU."""
    if device.type == "cuda":
        matrix = torch.rand(8192, 8192, device=device, dtype=torch.float16)
    else:
        matrix = torch.rand(512, 512, device=device, dtype=torch.float32)
    times: list[float] = []
    while len(times) < 3 or sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        matmul(matrix, matrix.T)[0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(times)


# 2. Collectives.


@dataclass(frozen=True)
class _Collective:
    """One collective, with the result that it must give."""

    name: str
    run: Callable[[Tensor], Tensor]
    """Takes this rank's message, [ranks, width], which it may overwrite, and returns what arrived."""
    expected: Callable[[], Tensor]
    traffic: float
    """The fraction of a message that crosses each link. It turns a speed into `nccl-tests`' bus bandwidth."""


def check_collectives(mesh: Mesh, device: torch.device, ranks: HostGroup, verdict: Verdict) -> None:
    """Verify and time each collective, among all ranks and then within each smaller process group."""
    if mesh.world.size == 1:
        verdict.show("collectives", ["one rank has nothing to exchange"])
        return
    _check_group(f"all {mesh.world.size} ranks", mesh.world, device, ranks, verdict)
    for label, axis in {"tensor": mesh.tensor, "context": mesh.context, "data": mesh.replicas}.items():
        if 1 < axis.size < mesh.world.size:
            _check_group(f"each {axis.size} {label} ranks", axis, device, ranks, verdict)


def _check_group(label: str, axis: Axis, device: torch.device, ranks: HostGroup, verdict: Verdict) -> None:
    width = MESSAGE_BYTES[device.type] // 4 // axis.size  # in fp32 values
    # [ranks, width]: small whole numbers, whose sums are exact, and which differ by row and by column.
    pattern = torch.arange(width, device=device) % 13 + 16.0 * (torch.arange(axis.size, device=device)[:, None] % 7)
    lines = []
    bandwidths = []
    for collective in _collectives(axis, pattern):
        is_correct = torch.equal(collective.run(pattern + axis.rank % _RANK_MODULUS), collective.expected())
        outcomes = ranks.gather([is_correct, _time_collective(collective, pattern)])
        bandwidth = collective.traffic * pattern.nbytes / max(seconds for _, seconds in outcomes)
        bandwidths.append(bandwidth)
        wrong_ranks = [rank for rank, (correct, _) in enumerate(outcomes) if not correct]
        status = "WRONG" if wrong_ranks else "ok"
        lines.append(f"{collective.name:<18}{status:<7}{bandwidth / 1e9:8.2f} GB/s")
        if wrong_ranks:
            verdict.faults.append(
                f"{collective.name} among {label} delivered wrong values to {format_ranks(wrong_ranks)}. Try again "
                "with NCCL_P2P_DISABLE=1, and without those ranks' nodes, to tell the links from the devices."
            )
    verdict.show(f"collectives among {label}, {MESSAGE_BYTES[device.type] // 2**20} MiB each", lines)
    if device.type == "cuda" and bandwidths[0] < _MIN_GPU_BANDWIDTH:
        verdict.warnings.append(
            f"The links among {label} are slow for GPUs. NCCL_DEBUG=INFO shows whether NCCL found NVLink or "
            "InfiniBand. More `gradient_accumulation_steps` make the links matter less."
        )


def _collectives(axis: Axis, pattern: Tensor) -> list[_Collective]:
    """Return the collectives, all-reduce first, for messages that are `pattern` plus each sender's own offset."""
    size = axis.size
    rank = axis.rank
    group = axis.group
    offsets = torch.arange(size, device=pattern.device)[:, None] % _RANK_MODULUS  # [ranks, 1]
    remote_fraction = (size - 1) / size

    def run_reduce_scatter(message: Tensor) -> Tensor:
        result = torch.empty_like(message[0])
        reduce_scatter(result, message.flatten(), group=group)
        return result

    def run_all_gather(message: Tensor) -> Tensor:
        result = torch.empty_like(message)
        all_gather(result.view(-1), message[0], group=group)
        return result

    def run_all_to_all(message: Tensor) -> Tensor:
        result = torch.empty_like(message)
        dist.all_to_all_single(result, message, group=group)
        return result

    def run_broadcast(message: Tensor) -> Tensor:
        dist.broadcast(message, group=group, group_src=size - 1)
        return message

    def run_ring_send(message: Tensor) -> Tensor:
        send = dist.P2POp(dist.isend, message, group=group, group_peer=(rank + 1) % size)
        receive = dist.P2POp(dist.irecv, torch.empty_like(message), group=group, group_peer=(rank - 1) % size)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        return receive.tensor

    return [
        _Collective("all-reduce", axis.all_reduce_, lambda: pattern * size + offsets.sum(), 2 * remote_fraction),
        _Collective(
            "reduce-scatter", run_reduce_scatter, lambda: pattern[rank] * size + offsets.sum(), remote_fraction
        ),
        _Collective("all-gather", run_all_gather, lambda: pattern[0] + offsets, remote_fraction),
        _Collective("all-to-all", run_all_to_all, lambda: pattern[rank] + offsets, remote_fraction),
        _Collective("broadcast", run_broadcast, lambda: pattern + offsets[-1], 1.0),
        _Collective("send and receive", run_ring_send, lambda: pattern + offsets[rank - 1], 1.0),
    ]


def _time_collective(collective: _Collective, pattern: Tensor) -> float:
    message = torch.zeros_like(pattern)
    times = []
    for _ in range(_COLLECTIVE_REPEATS):
        start = time.perf_counter()
        collective.run(message).flatten()[0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


# 3. Fast paths.


def _check_fast_paths(
    config: RunConfig, micro_batch: int, mesh: Mesh, ranks: HostGroup, device: torch.device, verdict: Verdict
) -> ComputeConfig:
    """Run the start-up check even if the config turns it off, and return the fast paths that passed."""
    verifying = config.compute.model_copy(update={"verify_fast_paths": True})
    checked = config.model_copy(update={"compute": verifying})
    compute, findings = verify_fast_paths(checked, micro_batch, mesh, ranks, device)
    lines = []
    for finding in findings:
        status = "FAILED" if finding.problem else "ok"
        line = f"{finding.path:<22}{status:<8}"
        if math.isfinite(finding.difference):
            line += f"differs by {finding.difference:.1e}"
        lines.append(line.rstrip())
        if finding.problem and config.compute.verify_fast_paths:
            verdict.warnings.append(
                f"Training will do without {finding.path}, which {finding.problem}. {finding.advice}"
            )
        elif finding.problem:
            verdict.faults.append(f"`verify_fast_paths` is off, but {finding.path} {finding.problem}. Turn it on.")
    verdict.show("fast paths, against their reference implementations", lines or ["none is turned on"])
    return compute


# 4. A short run.


def _check_short_run(
    config: RunConfig,
    compute: ComputeConfig,
    plan: BatchPlan,
    mesh: Mesh,
    ranks: HostGroup,
    device: torch.device,
    verdict: Verdict,
) -> None:
    """Overfit one batch for a few steps with the fast paths in `compute`, and report the speed and the loss."""
    check_custom_layers(config, device)
    model = LanguageModel(config.model, compute, mesh)
    weights = model.initial_weights(config.training.seed)
    reference = Reference(weights) if holds_reference(config) else None
    engine = Engine(model, weights, config.optimizer, config.parallel, plan, device, reference)
    verdict.show("short run", describe_run(config, engine, plan))
    meter = build_meter(config, mesh, ranks, device)
    batch = _random_batch(config, plan.micro_batch, mesh.data.rank)
    optimizer = config.optimizer.optimizer
    # There is no warm-up, and an adaptive optimizer's first steps are as large as its learning rate.
    lr = optimizer.params.lr if optimizer.type == "sgd" else 0.1 / config.model.hidden_size

    def step() -> dict[str, float]:
        seed_step(config.training.seed, 0, mesh)
        result = engine.train_step([batch] * plan.accumulation, lr)
        meter.add(result, {"tokens": batch.tokens.numel() * plan.accumulation})
        return meter.take() or _DEAD_DEVICE_METRICS

    is_fp16 = compute.precision == "fp16"
    first_loss = step()["train/loss"]
    num_skipped = 0
    while is_fp16 and math.isnan(first_loss) and num_skipped < _MAX_SKIPPED_STEPS:
        first_loss = step()["train/loss"]
        num_skipped += 1
    records = [step() for _ in range(_TIMED_STEPS)]
    _report_speed(records, verdict)
    _check_loss_falls(first_loss, [record["train/loss"] for record in records], is_fp16, verdict)


def _check_loss_falls(first_loss: float, losses: list[float], is_fp16: bool, verdict: Verdict) -> None:
    if is_fp16:  # a step that overflows is skipped, and that is no fault
        losses = list(filter(math.isfinite, losses))
    last_loss = math.nan
    if losses and all(map(math.isfinite, losses)):
        last_loss = losses[-1]
    verdict.say(f"  loss: from {first_loss:.3f} to {last_loss:.3f}")
    if not last_loss < first_loss:  # true of NaN as well
        symptom = "did not fall" if math.isfinite(first_loss + last_loss) else "or its gradient was not finite"
        verdict.faults.append(
            f"The loss {symptom} on a batch that is easy to learn. Try `precision: fp32`, then one rank alone, then "
            "another release of torch."
        )


def _report_speed(records: list[dict[str, float]], verdict: Verdict) -> None:
    median = sorted(records, key=lambda record: record["train/tokens_per_second"])[len(records) // 2]
    speed = f"{median['train/tokens_per_second']:,.0f} tokens/s"
    if "train/mfu" in median:
        speed += f", MFU {median['train/mfu']:.1%}"
    verdict.say(f"  speed: {speed}, peak memory {records[-1]['train/peak_memory_gib']:.1f} GiB")


def _random_batch(config: RunConfig, num_samples: int, seed: int) -> Batch:
    shape = (num_samples, (config.data.seq_length or 0) + 1)
    num_ids = min(_NUM_TOKEN_IDS, config.model.vocab_rows)
    return synthetic_batch(config, torch.randint(num_ids, shape, generator=torch.Generator().manual_seed(seed)))
