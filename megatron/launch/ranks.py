"""Reads this process's place in a job from the variables of whichever launcher started it."""

import os
import re
from dataclasses import dataclass

from megatron.config.schema.parallel import LaunchConfig
from megatron.launch import slurm
from megatron.messages import UserError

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
    if (info := place_in_job()) is None:
        return None
    address, port = (None, DEFAULT_PORT) if _from_variables() else (slurm.first_host(), slurm.port())
    address = os.environ.get("MASTER_ADDR") or (config and config.master_addr) or address
    if not address and info.local_world_size < info.world_size:
        raise UserError(
            f"this process is rank {info.rank} of {info.world_size}, but nothing says where rank 0 runs.\n"
            "Export MASTER_ADDR with the first node's name to every rank, as in `mpirun -x MASTER_ADDR=node1`."
        )
    os.environ.update(info.variables(), MASTER_ADDR=address or "127.0.0.1")
    os.environ["MASTER_PORT"] = str(_number("MASTER_PORT", (config and config.master_port) or port))
    return info


def place_in_job() -> RankInfo | None:
    """For work in which ranks never talk to each other."""
    info = _from_variables()
    if info is None and slurm.is_task():
        info = RankInfo(
            _number("SLURM_PROCID"), _number("SLURM_LOCALID", 0), slurm.task_count(), slurm.tasks_on_this_node()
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
