"""What Slurm's variables say about a job. No Slurm command is needed, so this works inside containers too.

Reads this process's place in a job from the variables of whichever launcher started it.
"""

import itertools
import os
import re
from dataclasses import dataclass

from megatron.config.schema.parallel import LaunchConfig
from megatron.messages import UserError

# Slurm numbers its batch, extern and interactive steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_MOST_HOSTS = 100_000


def is_slurm_task() -> bool:
    """Whether srun started this process as one of several. A batch script's shell also has SLURM_PROCID."""
    if "SLURM_PROCID" not in os.environ or slurm_task_count() < 2 or _typed_at_a_prompt():
        return False
    step = _first("SLURM_STEP_ID", "SLURM_STEPID")
    if not step:
        return os.environ.get("ENVIRONMENT") != "BATCH"
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def _typed_at_a_prompt() -> bool:
    """`srun --pty bash` gives task 0 a shell and no other task any work. A shell starts a process group per command."""
    return "SLURM_PTY_PORT" in os.environ and _count("SLURM_PROCID") == 0 and os.getpgrp() != _count("SLURM_TASK_PID")


def slurm_task_count() -> int:
    return _count("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")


def slurm_local_task_count() -> int:
    """Reads counts such as `8(x3),4`."""
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", _first("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"))
    node = _count("SLURM_NODEID")
    for tasks, repeats in counts:
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    nodes = _count("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or len(_step_hosts()) or 1
    return -(-slurm_task_count() // nodes)


def slurm_first_host() -> str | None:
    return next(iter(_step_hosts()), None)


def slurm_allocated_hosts() -> list[str]:
    return expand_slurm_hosts(_first("SLURM_JOB_NODELIST", "SLURM_NODELIST"))


def slurm_port() -> int:
    """The same on all ranks, apart for jobs and steps that share a node, and below the kernel's ephemeral ports."""
    return 20000 + (_count("SLURM_JOB_ID", "SLURM_JOBID") + 997 * _count("SLURM_STEP_ID", "SLURM_STEPID")) % 10000


def expand_slurm_hosts(text: str) -> list[str]:
    """`gpu[08-10,12],login` names five hosts."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", text):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_expand_ranges(piece, text) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        hosts += map("".join, itertools.islice(itertools.product(*choices), _MOST_HOSTS))
    return hosts


def _expand_ranges(ranges: str, whole: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", item)):
            raise UserError(f"Slurm's node list {whole!r} cannot be read. Export MASTER_ADDR and use torchrun instead.")
        first, last = match[1], match[2] or match[1]
        numbers += (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)[:_MOST_HOSTS])
    return numbers


def _step_hosts() -> list[str]:
    return expand_slurm_hosts(_first("SLURM_STEP_NODELIST")) or slurm_allocated_hosts()


def _first(*names: str) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _count(*names: str) -> int:
    text = _first(*names)
    return int(text) if text.isdecimal() else 0


DEFAULT_PORT = 29500

# Rank, world size, local rank, local world size. The first complete set wins, so torchrun under srun is torchrun.
_NAMES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class RankInfo:
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int

    def variables(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "LOCAL_RANK": str(self.local_rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
            "LOCAL_SIZE": str(self.local_world_size),  # DeepSpeed's spelling
        }


def current_rank(config: LaunchConfig | None = None) -> RankInfo | None:
    """This process's place, or None if it is not a rank. Also sets the variables that torch.distributed reads.

    The config's `master_addr` and `master_port` count where the launcher names none, as srun and mpirun do not.
    """
    if (info := detect_rank()) is None:
        return None
    address, port = (None, DEFAULT_PORT) if _from_variables() else (slurm_first_host(), slurm_port())
    address = os.environ.get("MASTER_ADDR") or (config and config.master_addr) or address
    if not address and info.local_world_size < info.world_size:
        raise UserError(
            f"this process is rank {info.rank} of {info.world_size}, but nothing says where rank 0 runs.\n"
            "Export MASTER_ADDR with the first node's name to every rank, as in `mpirun -x MASTER_ADDR=node1`."
        )
    os.environ.update(info.variables(), MASTER_ADDR=address or "127.0.0.1")
    os.environ["MASTER_PORT"] = str(_number("MASTER_PORT", (config and config.master_port) or port))
    return info


def detect_rank() -> RankInfo | None:
    """For work in which ranks never talk to each other."""
    info = _from_variables()
    if info is None and is_slurm_task():
        info = RankInfo(
            _number("SLURM_PROCID"), _number("SLURM_LOCALID", 0), slurm_task_count(), slurm_local_task_count()
        )
    if info and not 0 <= info.rank < info.world_size:
        raise UserError(f"the environment makes this process rank {info.rank} of {info.world_size}, which cannot be.")
    return info


def _from_variables() -> RankInfo | None:
    for rank, world, local_rank, local_world in _NAMES:
        # srun's PMI plugins set PMI_RANK too, but only Slurm's own variables give the local rank.
        if rank == "PMI_RANK" and local_rank not in os.environ:
            continue
        if os.environ.get(rank) and os.environ.get(world):
            local = _number(local_rank, 0)
            return RankInfo(
                _number(rank), local, _number(world), _number(local_world, _number("LOCAL_SIZE", local + 1))
            )
    return None


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, "").strip()
    if text and not re.fullmatch(r"-?[0-9]{1,10}", text):
        raise UserError(f"the environment variable {name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text) if text else default
