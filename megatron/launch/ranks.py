"""Reads this process's rank from the environment variables of whichever launcher started it.

torchrun, Deepy's own launcher, Open MPI, MVAPICH and PMI each set four plain variables. Slurm's take more work: a batch
script's shell has them too, and task counts and node lists are compressed. They are parsed here, with no Slurm command,
so that this also works inside containers.
"""

import itertools
import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from megatron.config.schema.parallel import LaunchConfig
from megatron.messages import UserError

DEFAULT_PORT = 29500
# Slurm numbers its batch, extern and interactive steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_MAX_HOSTS = 100_000


class _VariableNames(NamedTuple):
    rank: str
    world_size: str
    local_rank: str
    local_world_size: str


# The first launcher whose variables are set wins, so torchrun under srun is torchrun.
_LAUNCHER_VARIABLES = (
    _VariableNames("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    _VariableNames(
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    _VariableNames(
        "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"
    ),
    _VariableNames("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class RankInfo:
    """A process's rank in the job and on its node."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int

    def variables(self) -> dict[str, str]:
        """Return the environment variables from which torch and DeepSpeed read these numbers."""
        return {
            "RANK": str(self.rank),
            "LOCAL_RANK": str(self.local_rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
            "LOCAL_SIZE": str(self.local_world_size),  # DeepSpeed's spelling
        }


def current_rank(config: LaunchConfig | None = None) -> RankInfo | None:
    """Return this process's rank, or None if it is not one, and set the variables that torch.distributed reads.

    The config's `master_addr` and `master_port` apply where the launcher names none, as srun and mpirun do not.
    """
    info = detect_rank()
    if info is None:
        return None
    address = None
    port = DEFAULT_PORT
    if _rank_from_launcher_variables() is None:
        address = slurm_first_host()
        port = slurm_port()
    if config:
        address = config.master_addr or address
        port = config.master_port or port
    address = os.environ.get("MASTER_ADDR") or address
    if not address and info.local_world_size < info.world_size:
        raise UserError(
            f"this process is rank {info.rank} of {info.world_size}, but nothing says where rank 0 runs.\n"
            "Export MASTER_ADDR with the first node's name to every rank, as in `mpirun -x MASTER_ADDR=node1`."
        )
    os.environ.update(info.variables(), MASTER_ADDR=address or "127.0.0.1")
    os.environ["MASTER_PORT"] = str(_int_variable("MASTER_PORT", port))
    return info


def detect_rank() -> RankInfo | None:
    """Return this process's rank, or None, and set nothing. This is enough for ranks that never communicate."""
    info = _rank_from_launcher_variables()
    if info is None and is_slurm_task():
        info = RankInfo(
            rank=_int_variable("SLURM_PROCID"),
            local_rank=_int_variable("SLURM_LOCALID"),
            world_size=slurm_task_count(),
            local_world_size=slurm_local_task_count(),
        )
    if info and not 0 <= info.rank < info.world_size:
        raise UserError(f"the environment makes this process rank {info.rank} of {info.world_size}, which cannot be.")
    return info


def _rank_from_launcher_variables() -> RankInfo | None:
    for names in _LAUNCHER_VARIABLES:
        # srun's PMI plugins set PMI_RANK too, but only Slurm's own variables give the local rank.
        if names.rank == "PMI_RANK" and names.local_rank not in os.environ:
            continue
        if os.environ.get(names.rank) and os.environ.get(names.world_size):
            local_rank = _int_variable(names.local_rank)
            return RankInfo(
                rank=_int_variable(names.rank),
                local_rank=local_rank,
                world_size=_int_variable(names.world_size),
                local_world_size=_int_variable(names.local_world_size, _int_variable("LOCAL_SIZE", local_rank + 1)),
            )
    return None


def _int_variable(name: str, default: int = 0) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not re.fullmatch(r"-?[0-9]{1,10}", text):
        raise UserError(f"the environment variable {name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text)


# Slurm.


def is_slurm_task() -> bool:
    """Return whether srun started this process as one of several. A batch script's shell also has SLURM_PROCID."""
    if "SLURM_PROCID" not in os.environ or slurm_task_count() < 2 or _is_in_interactive_shell():
        return False
    step = _slurm_variable("SLURM_STEP_ID", "SLURM_STEPID")
    if not step:
        return os.environ.get("ENVIRONMENT") != "BATCH"
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def slurm_task_count() -> int:
    return _slurm_count("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")


def slurm_local_task_count() -> int:
    """Return the number of tasks on this node, from a list such as `8(x3),4`: three nodes with 8, and one with 4."""
    tasks_per_node = _slurm_variable("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    node = _slurm_count("SLURM_NODEID")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks_per_node):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    num_nodes = _slurm_count("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or len(_slurm_step_hosts()) or 1
    return -(-slurm_task_count() // num_nodes)  # rounded up


def slurm_first_host() -> str | None:
    return next(iter(_slurm_step_hosts()), None)


def slurm_allocated_hosts() -> list[str]:
    """Return the hosts of the Slurm allocation, or an empty list outside one."""
    return expand_slurm_hosts(_slurm_variable("SLURM_JOB_NODELIST", "SLURM_NODELIST"))


def slurm_port() -> int:
    """Return a rendezvous port that is the same on all ranks, and differs between jobs and steps that share a node.

    It lies below the kernel's ephemeral ports.
    """
    job = _slurm_count("SLURM_JOB_ID", "SLURM_JOBID")
    step = _slurm_count("SLURM_STEP_ID", "SLURM_STEPID")
    return 20000 + (job + 997 * step) % 10000


def expand_slurm_hosts(node_list: str) -> list[str]:
    """Expand a node list. For example, `gpu[08-10,12],login` names five hosts."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", node_list):
        choices = []
        # The pieces alternate between plain text and the contents of brackets.
        for index, piece in enumerate(re.split(r"\[([^\]]*)\]", pattern)):
            if index % 2:
                choices.append(_expand_ranges(piece, node_list))
            else:
                choices.append([piece])
        hosts += map("".join, itertools.islice(itertools.product(*choices), _MAX_HOSTS))
    return hosts


def _expand_ranges(ranges: str, node_list: str) -> list[str]:
    """Expand `08-10,12`, and keep the zero padding."""
    numbers: list[str] = []
    for item in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", item)
        if not match:
            raise UserError(
                f"Slurm's node list {node_list!r} cannot be read. Export MASTER_ADDR and use torchrun instead."
            )
        first = match[1]
        last = match[2] or first
        for number in range(int(first), int(last) + 1)[:_MAX_HOSTS]:
            numbers.append(str(number).zfill(len(first)))
    return numbers


def _is_in_interactive_shell() -> bool:
    """Return whether this command was typed under `srun --pty bash`, which gives no other task any work."""
    if "SLURM_PTY_PORT" not in os.environ or _slurm_count("SLURM_PROCID") != 0:
        return False
    # A shell starts a new process group for each command.
    return os.getpgrp() != _slurm_count("SLURM_TASK_PID")


def _slurm_step_hosts() -> list[str]:
    return expand_slurm_hosts(_slurm_variable("SLURM_STEP_NODELIST")) or slurm_allocated_hosts()


def _slurm_variable(*names: str) -> str:
    """Return the first of these variables that is set, or an empty string."""
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _slurm_count(*names: str) -> int:
    text = _slurm_variable(*names)
    return int(text) if text.isdecimal() else 0
