"""Brings the ranks of a job together: each claims its device, they meet in a store, and they form the process group.

Beyond torch's `env://` rendezvous, this gives every attempt of a job its own part of the store, says what a rank is
waiting for, and keeps gloo off the loopback interface.
"""

import atexit
import ipaddress
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from megatron.launch.ranks import RankInfo
from megatron.messages import UserError, notice

REMINDER_SECONDS = 30.0
_POLL_SECONDS = 0.02


def claim_device(info: RankInfo) -> torch.device:
    """Make this rank's GPU the current device and return it, or return the CPU if there is no GPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    if info.local_rank >= visible > 1:
        raise UserError(f"this node runs {info.local_world_size} ranks but has {visible} GPUs. Start one rank per GPU.")
    # Slurm can give each task a GPU of its own, which is then number 0. DeepSpeed reads the variables.
    device = torch.device("cuda", info.local_rank % visible)
    os.environ["LOCAL_RANK"] = str(device.index)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = str(device.index)
    torch.cuda.set_device(device)
    return device


def rendezvous(info: RankInfo, timeout: timedelta) -> dist.Store:
    """Wait for all ranks, and return their store. A process that runs several jobs in turn keeps its first store."""
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    if info.world_size == 1:
        return dist.HashStore()  # a lone rank needs no port
    address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    advice = "Each must run the same command, and reach that address."
    waiting = f"rank {info.rank} is waiting for all {info.world_size} ranks to meet at {address}. {advice}"
    reminder = threading.Timer(REMINDER_SECONDS, notice, [waiting], {"from_any_rank": info.local_rank == 0})
    reminder.daemon = True
    reminder.start()
    try:
        shared, _, _ = next(dist.rendezvous("env://", info.rank, info.world_size, timeout=timeout))
        store = dist.PrefixStore(_agree_on_prefix(shared, info, timeout), shared)
    except (dist.DistError, TimeoutError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"the {info.world_size} ranks did not meet at {address}: {cause}\n{advice}") from None
    finally:
        reminder.cancel()
    if info.local_world_size < info.world_size:
        _select_gloo_interface(store, info)
    return store


def join_process_group(info: RankInfo, store: dist.Store, backend: str, timeout: timedelta) -> None:
    """Initialise torch.distributed. An existing group is reused, so that a process can run several jobs in turn."""
    if dist.is_initialized():
        return
    # Ranks that each see one GPU may have been given one each, or all the same one.
    may_share = backend == "nccl" and info.local_world_size > torch.cuda.device_count()
    device = None
    if backend == "nccl" and not may_share:
        device = torch.device("cuda", torch.cuda.current_device())
    dist.init_process_group(
        backend, store=store, rank=info.rank, world_size=info.world_size, timeout=timeout, device_id=device
    )
    if backend == "nccl":
        # DeepSpeed's pipeline makes process groups of its own, which would time out after 10 minutes.
        dist.distributed_c10d.default_pg_nccl_timeout = timeout
        if info.world_size > 1:
            atexit.register(dist.destroy_process_group)
    if may_share:
        refuse_shared_gpu(info, store)


def broadcast_text(store: dist.Store, info: RankInfo, text: str) -> str:
    """Return rank 0's `text` on every rank, before there is a process group."""
    call_number = store.add(f"deepy/broadcasts/{info.rank}", 1)  # each broadcast gets a key of its own
    key = f"deepy/broadcast/{call_number}"
    if info.rank == 0:
        store.set(key, text)
    text = store.get(key).decode()
    if store.add(f"{key}/readers", 1) == info.world_size:
        store.set(f"{key}/read", "")
    if info.rank == 0:
        store.wait([f"{key}/read"])  # the store may end with this process
    return text


def refuse_shared_gpu(info: RankInfo, store: dist.Store) -> None:
    """Raise if another rank has this rank's GPU. The first to write a GPU's UUID to the store owns it."""
    owner = int(store.compare_set(f"deepy/gpu/{torch.cuda.get_device_properties().uuid}", "", str(info.rank)))
    if owner != info.rank:
        raise UserError(f"ranks {owner} and {info.rank} were given the same GPU. Start one rank per GPU.")


def _agree_on_prefix(store: dist.Store, info: RankInfo, timeout: timedelta) -> str:
    """Return a key prefix that all ranks of this attempt share, and that no earlier attempt has used.

    torchrun's store outlives the ranks, with their dead addresses in it, and its agents disagree on the number of
    restarts. So each rank asks with a random nonce, which no old answer can match. Rank 0 answers with its own nonce,
    which becomes the prefix, until every rank has confirmed it.
    """
    nonce = secrets.token_hex(8)
    if info.rank > 0:
        store.set(f"deepy/asks/{info.rank}", nonce)
        prefix = store.get(f"deepy/answer/{nonce}").decode()
        store.set(f"{prefix}/here/{info.rank}", "")
        return prefix

    missing = list(range(1, info.world_size))
    deadline = time.monotonic() + timeout.total_seconds()
    while True:
        missing = [rank for rank in missing if not store.check([f"{nonce}/here/{rank}"])]
        if not missing:
            return nonce
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} never came.")
        for rank in missing:
            key = f"deepy/asks/{rank}"
            if store.check([key]):
                store.set(f"deepy/answer/{store.get(key).decode()}", nonce)
        time.sleep(_POLL_SECONDS)


def _select_gloo_interface(store: dist.Store, info: RankInfo) -> None:
    """Set GLOO_SOCKET_IFNAME, if gloo would otherwise listen where other nodes cannot reach it.

    gloo listens where the host's name points, and on many systems that is 127.0.1.1. GPU jobs use gloo too.
    """
    address = _local_address_for(os.environ["MASTER_ADDR"])
    store.set(f"deepy/address/{info.rank}", address)
    if os.environ.get("GLOO_SOCKET_IFNAME") or not _is_loopback(_local_address_for(socket.gethostname())):
        return
    if _is_loopback(address):
        # This is the first node, whose name leads back to itself. So it takes the route to another node.
        for rank in reversed(range(info.world_size)):
            other = store.get(f"deepy/address/{rank}").decode()
            if not _is_loopback(other):
                address = _local_address_for(other)
                break
    for interface, entries in psutil.net_if_addrs().items():
        if not _is_loopback(address) and any(entry.address == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def _local_address_for(host: str) -> str:
    """Return this machine's address on the route to `host`."""
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # on a datagram socket, this only asks the routing table
            return str(probe.getsockname()[0])
    return "127.0.0.1"


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
