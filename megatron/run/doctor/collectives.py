"""Runs each collective that training uses, checks what arrives, and times it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.launch.stall import name_ranks
from megatron.parallel.collectives import all_gather, reduce_scatter
from megatron.parallel.host_group import HostGroup
from megatron.parallel.mesh import Axis, Mesh
from megatron.run.doctor.verdict import Verdict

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
                f"{trial.name} among {label} delivered wrong values to {name_ranks(wrong)}. Try again with "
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
