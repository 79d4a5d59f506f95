"""What Slurm's variables say about a job. No Slurm command is needed, so this works inside containers too."""

import itertools
import os
import re

from megatron.messages import UserError

# Slurm numbers its batch, extern and interactive steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_MOST_HOSTS = 100_000


def is_task() -> bool:
    """Whether srun started this process as one of several. A batch script's shell also has SLURM_PROCID."""
    if "SLURM_PROCID" not in os.environ or task_count() < 2 or _typed_at_a_prompt():
        return False
    step = _first("SLURM_STEP_ID", "SLURM_STEPID")
    if not step:
        return os.environ.get("ENVIRONMENT") != "BATCH"
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def _typed_at_a_prompt() -> bool:
    """`srun --pty bash` gives task 0 a shell and no other task any work. A shell starts a process group per command."""
    return "SLURM_PTY_PORT" in os.environ and _count("SLURM_PROCID") == 0 and os.getpgrp() != _count("SLURM_TASK_PID")


def task_count() -> int:
    return _count("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")


def tasks_on_this_node() -> int:
    """Reads counts such as `8(x3),4`."""
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", _first("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"))
    node = _count("SLURM_NODEID")
    for tasks, repeats in counts:
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    nodes = _count("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or len(_step_hosts()) or 1
    return -(-task_count() // nodes)


def first_host() -> str | None:
    return next(iter(_step_hosts()), None)


def allocated_hosts() -> list[str]:
    return expand_hosts(_first("SLURM_JOB_NODELIST", "SLURM_NODELIST"))


def port() -> int:
    """The same on all ranks, apart for jobs and steps that share a node, and below the kernel's ephemeral ports."""
    return 20000 + (_count("SLURM_JOB_ID", "SLURM_JOBID") + 997 * _count("SLURM_STEP_ID", "SLURM_STEPID")) % 10000


def expand_hosts(text: str) -> list[str]:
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
    return expand_hosts(_first("SLURM_STEP_NODELIST")) or allocated_hosts()


def _first(*names: str) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _count(*names: str) -> int:
    text = _first(*names)
    return int(text) if text.isdecimal() else 0
