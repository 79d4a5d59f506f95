"""One rank's way through the doctor's checks."""

import math
from contextlib import ExitStack
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron.config.compute import ComputeConfig, Precision
from megatron.config.loading import Settings
from megatron.config.root import RunConfig
from megatron.kernels.capabilities import faster_precision, has_bfloat16
from megatron.launch import RankInfo
from megatron.launch.meeting import meet
from megatron.launch.watchdog import Watchdog
from megatron.messages import UserError, notice
from megatron.parallel.host_group import HostGroup
from megatron.parallel.mesh import Mesh
from megatron.run.doctor.collectives import examine_collectives
from megatron.run.doctor.machine import examine_machines
from megatron.run.doctor.patient import patient_config, short_plan
from megatron.run.doctor.short_run import examine_short_run
from megatron.run.doctor.verdict import Verdict
from megatron.train.allocator import keeping_freed_memory
from megatron.train.device import claim_device, fit_to_device, join_process_group
from megatron.train.fast_paths import verify_fast_paths
from megatron.train.out_of_memory import explaining_out_of_memory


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
    config, notices = patient_config(settings, half if device.type == "cuda" else None)
    for text in notices:
        notice(text)
    config = fit_to_device(config, settings, device)
    # fp32 is a fair choice on a CPU, and the notice is enough there.
    usual = device.type == "cpu" and config.compute.precision == "fp32"
    if (faster := faster_precision(config.compute.precision, device)) and not (usual or config.compute.tf32):
        verdict.warnings.append(f"`precision: {faster.name}` would be faster: {faster.reason}")
    plan, patience = short_plan(config, rank.world_size), timedelta(minutes=config.parallel.hang_timeout_minutes)
    store = meet(rank, 2 * patience)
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
    verdict.show("fast paths, against their plain twins", lines or ["none is turned on"])
    return compute
