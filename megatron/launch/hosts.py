"""Decides which slots of which hosts a job uses."""

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from megatron.config.schema.parallel import LaunchConfig
from megatron.files import decode_text
from megatron.launch import ranks
from megatron.messages import UserError

# DeepSpeed, and so GPT-NeoX, uses this file when it exists and no other is named.
DEFAULT_HOSTFILE = Path("/job/hostfile")
_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_MOST_SLOTS = 1024
_MOST_UNASKED_PROCESSES = 128
_MOST_HOSTFILE_BYTES = 1 << 22
# Names end up in ssh and pdsh commands, so they hold nothing that a shell or an option parser would act on.
_HOST_LINE = re.compile(
    r"(\w[\w.@-]*)\s+slots\s*=\s*([0-9]{1,9})(?:\s+max[_-]slots\s*=\s*[0-9]+)?", re.ASCII | re.IGNORECASE
)

Slots = dict[str, list[int]]


@dataclass(frozen=True)
class HostPlan:
    slots: Slots
    remote: bool

    @property
    def world_size(self) -> int:
        return sum(map(len, self.slots.values()))


def plan_hosts(config: LaunchConfig, fewest: int = 1) -> HostPlan:
    if config.include and config.exclude:
        raise UserError("`include` and `exclude` are both set. Keep one of them.")
    listed = _listed_hosts(config)
    slots = _select(listed or _this_host(config, fewest), config, limited=bool(listed))
    remote = bool(listed) and (config.force_multi or len(slots) > 1 or not _is_this_host(next(iter(slots))))
    if not remote:
        _check_gpus(next(iter(slots.values())))
    return HostPlan(slots, remote)


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, _GPU_DRIVER_FILES))


def gpu_count() -> int:
    if not has_gpu_driver():
        return 0  # without the seconds that importing torch takes
    import torch

    return torch.cuda.device_count()


def read_hostfile(path: Path) -> Slots:
    hosts: Slots = {}
    for number, line in enumerate(_read_text(path).splitlines(), 1):
        entry = " ".join(line.partition("#")[0].split())
        if not entry:
            continue
        match = _HOST_LINE.fullmatch(entry)
        if not match or not 1 <= int(match[2]) <= _MOST_SLOTS:
            raise UserError(
                f"{path}:{number}: {entry[:80]!r} is not a hostfile line.\n"
                f"Write a host's name and its number of GPUs (1 to {_MOST_SLOTS}), as in `node1 slots=8`."
            )
        if match[1] in hosts:
            raise UserError(f"{path}:{number}: {match[1]} is listed twice. Give each host one line.")
        hosts[match[1]] = list(range(int(match[2])))
    if not hosts:
        raise UserError(f"the hostfile {path} lists no host. Write one line per host, as in `node1 slots=8`.")
    return hosts


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_HOSTFILE_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"the hostfile {path} cannot be read: {error.strerror}. Correct or remove `hostfile`."
        ) from None
    if len(content) > _MOST_HOSTFILE_BYTES:
        raise UserError(f"{path} is over 4 MiB, too large for a hostfile. Check that `hostfile` names the right file.")
    return decode_text(content, errors="replace")


def _listed_hosts(config: LaunchConfig) -> Slots | None:
    if config.hostfile:
        return read_hostfile(Path(config.hostfile))
    if config.launcher == "slurm" and (allocated := ranks.slurm_allocated_hosts()):
        return {host: list(range(config.num_gpus or gpu_count() or 1)) for host in allocated}
    return read_hostfile(DEFAULT_HOSTFILE) if DEFAULT_HOSTFILE.is_file() else None


def _this_host(config: LaunchConfig, fewest: int) -> Slots:
    if config.num_nodes > 1 or config.force_multi:
        key = "force_multi" if config.force_multi else "num_nodes"
        raise UserError(f"`{key}` needs a `hostfile`. Name one, or start `deepy train` under srun.")
    # Without GPUs a slot is only a process, so there are as many as the settings speak of.
    included = [slot + 1 for slots in _parse_filter("include", config.include).values() for slot in slots]
    if fewest > _MOST_UNASKED_PROCESSES and not (gpu_count() or included or config.num_gpus):
        raise UserError(
            f"the batch and the layout need {fewest:,} ranks, and each would be a process on this CPU.\n"
            "Unset `gradient_accumulation_steps` or lower the parallel sizes, or set `num_gpus` if you mean it."
        )
    return {"localhost": list(range(gpu_count() or max(included, default=config.num_gpus or fewest)))}


def _select(available: Slots, config: LaunchConfig, limited: bool) -> Slots:
    """Applies `include` or `exclude`, then `num_nodes`, then `num_gpus`."""
    chosen = _filter(available, config)
    if config.num_nodes > len(chosen):
        raise UserError(f"`num_nodes` is {config.num_nodes}, but there are only these hosts: {_describe(chosen)}.")
    if config.num_nodes > 0:
        chosen = dict(list(chosen.items())[: config.num_nodes])
    if config.num_gpus is None:
        return chosen
    for host, slots in chosen.items():
        if len(slots) < config.num_gpus:
            kind = "slots" if limited or config.include or config.exclude else "GPUs"
            raise UserError(
                f"`num_gpus` is {config.num_gpus}, but the number of {kind} on {host} is {len(slots)}.\n"
                "Each rank needs its own. Lower `num_gpus`, or remove it to use them all."
            )
    return {host: slots[: config.num_gpus] for host, slots in chosen.items()}


def _filter(available: Slots, config: LaunchConfig) -> Slots:
    key, text = ("include", config.include) if config.include else ("exclude", config.exclude)
    named: dict[str, set[int]] = {}
    for name, slots in _parse_filter(key, text).items():
        host = "localhost" if name not in available and _is_this_host(name) else name
        if host not in available or not set(slots) <= set(available[host]):
            raise UserError(
                f"`{key}: {text}` names a host or slot that is not there. There are: {_describe(available)}."
            )
        named.setdefault(host, set()).update(slots or available[host])
    keep = key == "include"
    chosen = {host: [s for s in slots if (s in named.get(host, ())) == keep] for host, slots in available.items()}
    if not any(chosen.values()):
        raise UserError(f"`{key}: {text}` leaves no slot to run on. There are: {_describe(available)}.")
    return {host: slots for host, slots in chosen.items() if slots}


def _parse_filter(key: str, text: str | None) -> Slots:
    """A host without slots stands for all of its slots."""
    named: Slots = {}
    for item in "".join(text.split()).split("@") if text else ():
        if not (match := re.fullmatch(r"([\w.-]+)(?::([0-9]{1,3}(?:,[0-9]{1,3})*))?", item)):
            raise UserError(f"`{key}: {text}` cannot be read. Write hosts and slots as in `node1@node2:0,2`.")
        named.setdefault(match[1], []).extend(map(int, match[2].split(",")) if match[2] else ())
    return named


def _check_gpus(slots: list[int]) -> None:
    if 0 < (count := gpu_count()) <= max(slots):
        raise UserError(
            f"the hostfile gives this machine {max(slots) + 1} slots, but the number of its GPUs is {count}.\n"
            "Each rank needs its own. Lower `slots` there, or set `num_gpus`."
        )


def _is_this_host(name: str) -> bool:
    own = socket.gethostname()
    return name in ("localhost", "127.0.0.1", own, own.partition(".")[0])


def _describe(hosts: Slots) -> str:
    shown = [f"{host}:{','.join(map(str, slots))}" for host, slots in list(hosts.items())[:8]]
    return " ".join(shown) + (" ..." if len(hosts) > 8 else "")
