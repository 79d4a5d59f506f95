"""Decides which slots of which hosts a job uses. A slot is one GPU or, on a machine without GPUs, one process.

The hosts come from a hostfile or a Slurm allocation, and by default there is only this machine. The keys `include`,
`exclude`, `num_nodes` and `num_gpus` then select among them, as in DeepSpeed.
"""

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from megatron.config.schema.parallel import LaunchConfig
from megatron.files import decode_text
from megatron.launch.ranks import slurm_allocated_hosts
from megatron.messages import UserError

# DeepSpeed, and so GPT-NeoX, uses this file when it exists and no other is named.
DEFAULT_HOSTFILE = Path("/job/hostfile")
_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_MAX_SLOTS = 1024
_MAX_IMPLICIT_PROCESSES = 128
_MAX_HOSTFILE_BYTES = 1 << 22
# Names end up in ssh and pdsh commands, so they hold nothing that a shell or an option parser would act on.
_HOST_LINE = re.compile(
    r"(\w[\w.@-]*)\s+slots\s*=\s*([0-9]{1,9})(?:\s+max[_-]slots\s*=\s*[0-9]+)?", re.ASCII | re.IGNORECASE
)

Slots = dict[str, list[int]]
"""The slot numbers of each host, in rank order."""


@dataclass(frozen=True)
class HostPlan:
    """The slots that a job runs on."""

    slots: Slots
    remote: bool
    """Whether the ranks are started through DeepSpeed's multi-node runner."""

    @property
    def world_size(self) -> int:
        return sum(map(len, self.slots.values()))

    @property
    def first_host(self) -> str:
        return next(iter(self.slots))

    @property
    def skips_slots(self) -> bool:
        """Whether some host uses other slots than its first few."""
        return any(slots != list(range(len(slots))) for slots in self.slots.values())


def plan_hosts(config: LaunchConfig, min_ranks: int = 1) -> HostPlan:
    """Choose the job's slots. Without a GPU or a setting that decides their number, there are `min_ranks`."""
    if config.include and config.exclude:
        raise UserError("`include` and `exclude` are both set. Keep one of them.")
    listed = _listed_hosts(config)
    slots = _select_slots(listed or _local_slots(config, min_ranks), config, are_listed=bool(listed))
    first_host = next(iter(slots))
    remote = bool(listed) and (config.force_multi or len(slots) > 1 or not _is_this_host(first_host))
    if not remote:
        _validate_local_slots(slots[first_host])
    return HostPlan(slots, remote)


def planned_world_size(config: LaunchConfig, min_ranks: int = 1) -> int:
    """Return the number of ranks that `launch` would start. See `plan_hosts`."""
    return plan_hosts(config, min_ranks).world_size


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, _GPU_DRIVER_FILES))


def gpu_count() -> int:
    """Return the number of GPUs that this process can use."""
    if not has_gpu_driver():
        return 0  # without the seconds that importing torch takes
    import torch

    return torch.cuda.device_count()


def read_hostfile(path: Path) -> Slots:
    """Read a file of `host slots=N` lines."""
    hosts: Slots = {}
    for number, line in enumerate(_read_hostfile_text(path).splitlines(), 1):
        entry = " ".join(line.partition("#")[0].split())
        if not entry:
            continue
        match = _HOST_LINE.fullmatch(entry)
        if not match or not 1 <= int(match[2]) <= _MAX_SLOTS:
            raise UserError(
                f"{path}:{number}: {entry[:80]!r} is not a hostfile line.\n"
                f"Write a host's name and its number of GPUs (1 to {_MAX_SLOTS}), as in `node1 slots=8`."
            )
        if match[1] in hosts:
            raise UserError(f"{path}:{number}: {match[1]} is listed twice. Give each host one line.")
        hosts[match[1]] = list(range(int(match[2])))
    if not hosts:
        raise UserError(f"the hostfile {path} lists no host. Write one line per host, as in `node1 slots=8`.")
    return hosts


def format_slots(hosts: Slots) -> list[str]:
    """Return each host's slots in the syntax of `include`, such as `node2:0,2`."""
    return [f"{host}:{','.join(map(str, slots))}" for host, slots in hosts.items()]


def _read_hostfile_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_HOSTFILE_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"the hostfile {path} cannot be read: {error.strerror}. Correct or remove `hostfile`."
        ) from None
    if len(content) > _MAX_HOSTFILE_BYTES:
        raise UserError(f"{path} is over 4 MiB, too large for a hostfile. Check that `hostfile` names the right file.")
    return decode_text(content, errors="replace")


def _listed_hosts(config: LaunchConfig) -> Slots | None:
    """Return the slots of a hostfile or a Slurm allocation, or None if there is neither."""
    if config.hostfile:
        return read_hostfile(Path(config.hostfile))
    if config.launcher == "slurm":
        allocated = slurm_allocated_hosts()
        if allocated:
            return {host: list(range(config.num_gpus or gpu_count() or 1)) for host in allocated}
    if DEFAULT_HOSTFILE.is_file():
        return read_hostfile(DEFAULT_HOSTFILE)
    return None


def _local_slots(config: LaunchConfig, min_ranks: int) -> Slots:
    if config.num_nodes > 1 or config.force_multi:
        key = "force_multi" if config.force_multi else "num_nodes"
        raise UserError(f"`{key}` needs a `hostfile`. Name one, or start `deepy train` under srun.")
    # Without GPUs a slot is only a process, so there are as many as the settings ask for.
    included = [slot for slots in _parse_filter("include", config.include).values() for slot in slots]
    if min_ranks > _MAX_IMPLICIT_PROCESSES and not (gpu_count() or included or config.num_gpus):
        raise UserError(
            f"the batch and the layout need {min_ranks:,} ranks, and each would be a process on this CPU.\n"
            "Unset `gradient_accumulation_steps` or lower the parallel sizes, or set `num_gpus` if you mean it."
        )
    num_processes = config.num_gpus or min_ranks
    if included:
        num_processes = max(included) + 1
    return {"localhost": list(range(gpu_count() or num_processes))}


def _select_slots(available: Slots, config: LaunchConfig, are_listed: bool) -> Slots:
    """Apply `include` or `exclude`, then `num_nodes`, then `num_gpus`."""
    chosen = _filter_slots(available, config)
    if config.num_nodes > len(chosen):
        raise UserError(f"`num_nodes` is {config.num_nodes}, but there are only these hosts: {_describe(chosen)}.")
    if config.num_nodes > 0:
        chosen = dict(list(chosen.items())[: config.num_nodes])
    if config.num_gpus is None:
        return chosen
    for host, slots in chosen.items():
        if len(slots) < config.num_gpus:
            kind = "slots" if are_listed or config.include or config.exclude else "GPUs"
            raise UserError(
                f"`num_gpus` is {config.num_gpus}, but the number of {kind} on {host} is {len(slots)}.\n"
                "Each rank needs its own. Lower `num_gpus`, or remove it to use them all."
            )
    return {host: slots[: config.num_gpus] for host, slots in chosen.items()}


def _filter_slots(available: Slots, config: LaunchConfig) -> Slots:
    """Apply `include` or `exclude`, and drop the hosts that have no slot left."""
    key = "include" if config.include else "exclude"
    text = config.include or config.exclude
    named: dict[str, set[int]] = {}
    for host, slots in _parse_filter(key, text).items():
        if host not in available and _is_this_host(host):
            host = "localhost"
        if host not in available or not set(slots) <= set(available[host]):
            raise UserError(
                f"`{key}: {text}` names a host or slot that is not there. There are: {_describe(available)}."
            )
        named.setdefault(host, set()).update(slots or available[host])

    chosen: Slots = {}
    for host, slots in available.items():
        if key == "include":
            kept = [slot for slot in slots if slot in named.get(host, ())]
        else:
            kept = [slot for slot in slots if slot not in named.get(host, ())]
        if kept:
            chosen[host] = kept
    if not chosen:
        raise UserError(f"`{key}: {text}` leaves no slot to run on. There are: {_describe(available)}.")
    return chosen


def _parse_filter(key: str, text: str | None) -> Slots:
    """Parse text such as `node1@node2:0,2`. A host with an empty list stands for all of its slots."""
    named: Slots = {}
    if not text:
        return named
    for item in "".join(text.split()).split("@"):
        match = re.fullmatch(r"([\w.-]+)(?::([0-9]{1,3}(?:,[0-9]{1,3})*))?", item)
        if not match:
            raise UserError(f"`{key}: {text}` cannot be read. Write hosts and slots as in `node1@node2:0,2`.")
        slots = named.setdefault(match[1], [])
        if match[2]:
            slots.extend(map(int, match[2].split(",")))
    return named


def _validate_local_slots(slots: list[int]) -> None:
    num_gpus = gpu_count()
    if 0 < num_gpus <= max(slots):
        raise UserError(
            f"the hostfile gives this machine {max(slots) + 1} slots, but the number of its GPUs is {num_gpus}.\n"
            "Each rank needs its own. Lower `slots` there, or set `num_gpus`."
        )


def _is_this_host(name: str) -> bool:
    hostname = socket.gethostname()
    return name in ("localhost", "127.0.0.1", hostname, hostname.partition(".")[0])


def _describe(hosts: Slots) -> str:
    text = " ".join(format_slots(hosts)[:8])
    if len(hosts) > 8:
        text += " ..."
    return text
