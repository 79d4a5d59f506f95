"""Builds the call of DeepSpeed's runner for a job on several hosts.

The runner pastes the working directory and the arguments into a remote shell command unquoted. So it runs in the root
folder, and both travel in one encoded argument.
"""

import base64
import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron.config.schema.parallel import LaunchConfig
from megatron.launch import slurm
from megatron.launch.entry import PACKED_VARIABLE
from megatron.launch.hosts import HostPlan
from megatron.launch.ranks import DEFAULT_PORT
from megatron.launch.variables import require_login, ssh
from megatron.messages import UserError

_ENTRY = str(Path(__file__).resolve().with_name("entry.py"))
_PROGRAMS = {
    "pdsh": ("pdsh", "ssh"),
    "openmpi": ("mpirun", "ompi_info"),
    "mvapich": ("mpirun", "mpiname"),
    "slurm": ("srun", "sinfo"),
}


def runner_command(module: str, argv: Sequence[str], config: LaunchConfig, plan: HostPlan, scratch: Path) -> list[str]:
    _check(config, plan)
    hostfile = scratch / "hostfile"
    hostfile.write_text("".join(f"{host} slots={max(slots) + 1}\n" for host, slots in plan.slots.items()))
    address, port = _master_address(config, next(iter(plan.slots))), config.master_port or DEFAULT_PORT
    variables = {}
    # Slurm orders the nodes itself, so its tasks work out the address and a port from its variables.
    if config.launcher != "slurm" or config.master_addr:
        variables["MASTER_ADDR"] = address
    if config.launcher != "slurm" or config.master_port:
        variables["MASTER_PORT"] = str(port)
    job = {"folder": os.getcwd(), "module": module, "argv": argv, "variables": variables, "world_size": plan.world_size}
    options = [f"--hostfile={hostfile}", f"--launcher={config.launcher}", f"--master_addr={address}"]
    options += [f"--master_port={port}", "--force_multi", "--no_ssh_check", "--no_local_rank", "--quiet"]
    encoded = base64.urlsafe_b64encode(json.dumps(job).encode()).decode()
    options += _placement(config, plan)
    return [sys.executable, "-m", "deepspeed.launcher.runner", *options, _ENTRY, encoded]


def _check(config: LaunchConfig, plan: HostPlan) -> None:
    for program in _PROGRAMS[config.launcher]:
        if not shutil.which(program):
            raise UserError(
                f"`launcher: {config.launcher}` needs the program {program}, which is not on PATH.\n"
                "Install it, choose another `launcher`, or start `deepy train` under srun or `torchrun --no-python`."
            )
    if config.launcher == "pdsh":
        for path in (sys.executable, _ENTRY):
            if shlex.quote(path) != path or "%" in path:
                raise UserError(f"pdsh cannot start {path!r}. Install Deepy under a path of plain letters and digits.")
        return
    if any(slots != list(range(len(slots))) for slots in plan.slots.values()):
        raise UserError(f"`launcher: {config.launcher}` cannot pick single GPUs. Name whole hosts, or use pdsh.")
    if config.launcher != "openmpi" and len({len(slots) for slots in plan.slots.values()}) > 1:
        raise UserError(f"`launcher: {config.launcher}` needs as many slots on each host. Set `num_gpus`, or use pdsh.")


def _master_address(config: LaunchConfig, first_host: str) -> str:
    own_name = first_host.rpartition("@")[2]
    if config.launcher == "slurm" or config.no_ssh_check:
        address = config.master_addr or own_name
    else:
        # A hostfile may name ssh aliases, which the other hosts cannot resolve.
        answer = ssh(first_host, "hostname", "-I")
        require_login(first_host, answer)
        last_line = answer.stdout.strip().rpartition("\n")[2] if answer.returncode == 0 else ""
        address = config.master_addr or next(iter(last_line.split()), own_name)
    if shlex.quote(address) != address:
        raise UserError(f"{address!r} is not a host's name or address. Set `master_addr` to that of the first host.")
    return address


def _placement(config: LaunchConfig, plan: HostPlan) -> list[str]:
    gaps = any(slots != list(range(len(slots))) for slots in plan.slots.values())
    include = "--include=" + "@".join(f"{host}:{','.join(map(str, slots))}" for host, slots in plan.slots.items())
    if config.launcher == "openmpi":
        # mpirun would otherwise keep a rank, with its threads and loader processes, on one core or socket.
        return [f"--launcher_args=--bind-to none -x {PACKED_VARIABLE}"]
    if config.launcher != "slurm":
        return [include] if gaps else []
    per_node = plan.world_size // len(plan.slots)
    words = [f"--ntasks-per-node={per_node}", "--kill-on-bad-exit=1"]
    if not slurm.allocated_hosts():  # srun then makes the allocation, which has no GPUs unless it asks
        words.append(f"--gpus-per-node={per_node}")
    words += [f"--{key}={value}" for key, value in (("comment", config.comment), ("account", config.account)) if value]
    return [include, f"--launcher_args={shlex.join(words)}"]
