"""The store in which the ranks of one attempt meet, and the network on which gloo then joins them."""

import ipaddress
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from megatron.launch.ranks import RankInfo
from megatron.messages import UserError, notice

REMINDER_SECONDS = 30.0
_POLL_SECONDS = 0.02


def rendezvous(info: RankInfo, timeout: timedelta) -> dist.Store:
    """Returns once all ranks have started. A process that runs several jobs in turn keeps its first store."""
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    if info.world_size == 1:
        return dist.HashStore()  # a lone rank needs no port
    place = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    advice = "Each must run the same command, and reach that address."
    waiting = f"rank {info.rank} is waiting for all {info.world_size} ranks to meet at {place}. {advice}"
    reminder = threading.Timer(REMINDER_SECONDS, notice, [waiting], {"from_any_rank": info.local_rank == 0})
    reminder.daemon = True
    reminder.start()
    try:
        shared, _, _ = next(dist.rendezvous("env://", info.rank, info.world_size, timeout=timeout))
        store = dist.PrefixStore(_name_attempt(shared, info, timeout), shared)
    except (dist.DistError, TimeoutError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"the {info.world_size} ranks did not meet at {place}: {cause}\n{advice}") from None
    finally:
        reminder.cancel()
    if info.local_world_size < info.world_size:
        _choose_interface(store, info)
    return store


def broadcast_text(store: dist.Store, info: RankInfo, text: str) -> str:
    """Rank 0's `text` on every rank, before there is a process group."""
    key = f"deepy/told/{store.add(f'deepy/tellings/{info.rank}', 1)}"
    if info.rank == 0:
        store.set(key, text)
    text = store.get(key).decode()
    if store.add(f"{key}/readers", 1) == info.world_size:
        store.set(f"{key}/read", "")
    if info.rank == 0:
        store.wait([f"{key}/read"])  # the store may end with this process
    return text


def _name_attempt(store: dist.Store, info: RankInfo, timeout: timedelta) -> str:
    """A prefix that no earlier attempt has used.

    torchrun's store outlives the ranks, with their dead addresses in it, and its agents disagree on the number of
    restarts. So each rank asks under a name of its own, which no old answer can bear.
    """
    own = secrets.token_hex(8)
    if info.rank > 0:
        store.set(f"deepy/asks/{info.rank}", own)
        name = store.get(f"deepy/answer/{own}").decode()
        store.set(f"{name}/here/{info.rank}", "")
        return name
    missing, deadline = list(range(1, info.world_size)), time.monotonic() + timeout.total_seconds()
    while missing := [rank for rank in missing if not store.check([f"{own}/here/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} never came.")
        for key in (f"deepy/asks/{rank}" for rank in missing):
            if store.check([key]):
                store.set(f"deepy/answer/{store.get(key).decode()}", own)
        time.sleep(_POLL_SECONDS)
    return own


def _choose_interface(store: dist.Store, info: RankInfo) -> None:
    """gloo listens where the host's name points, and on many systems that is 127.0.1.1. GPU jobs use gloo too."""
    address = _own_address_towards(os.environ["MASTER_ADDR"])
    store.set(f"deepy/address/{info.rank}", address)
    if os.environ.get("GLOO_SOCKET_IFNAME") or not _is_local(_own_address_towards(socket.gethostname())):
        return
    if _is_local(address):
        # This is the first node, whose name leads back to itself. So it looks towards another.
        others = (store.get(f"deepy/address/{rank}").decode() for rank in reversed(range(info.world_size)))
        address = next((_own_address_towards(other) for other in others if not _is_local(other)), address)
    for interface, entries in psutil.net_if_addrs().items():
        if not _is_local(address) and any(entry.address == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def _own_address_towards(host: str) -> str:
    """Connecting a datagram socket asks the routing table, and sends nothing."""
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return "127.0.0.1"


def _is_local(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
