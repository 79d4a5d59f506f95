"""The watchdog's connections, from every rank to rank 0.

A store cannot serve: its calls block while its host is frozen, and it cannot tell a dead rank from a busy one. The
kernel closes a dead process's connection, and keep-alive probes find a dead machine.
"""

import contextlib
import json
import os
import secrets
import socket
from typing import TYPE_CHECKING, Any

from megatron.launch.ranks import RankInfo

if TYPE_CHECKING:
    from torch.distributed import Store

_KEY = "deepy/watchdog"
_CONNECT_SECONDS = 20.0
# A machine that answers nothing for 40 seconds is gone.
_LIVENESS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 40_000}
_LONGEST_MESSAGE = 1 << 16


class Link:
    """JSON lines over a socket, without ever blocking."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _LIVENESS.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.broken = False
        self._connection = connection
        self._unfinished = b""

    def send(self, **fields: object) -> None:
        with contextlib.suppress(OSError):  # receive() finds out
            self._connection.sendall(json.dumps(fields).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        try:
            chunk = self._connection.recv(_LONGEST_MESSAGE)
        except BlockingIOError:
            return []
        except OSError:
            chunk = b""
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        self.broken = not chunk or len(self._unfinished) > _LONGEST_MESSAGE
        messages = []
        for line in lines:
            with contextlib.suppress(ValueError, RecursionError):
                messages.append(json.loads(line))
        return [message for message in messages if isinstance(message, dict)]

    def close(self) -> None:
        self.receive()  # closing with unread data would reset the connection, and drop the last message sent
        self._connection.close()


def connect(info: RankInfo, store: "Store") -> dict[int, Link]:
    """All ranks call this together. Rank 0 gets a link to each rank that can reach it, and those get one to rank 0."""
    host = os.environ.get("MASTER_ADDR", "127.0.0.1")
    use = store.add(f"{_KEY}/uses/{info.rank}", 1)  # a process may run one watchdog after another
    key = f"{_KEY}/{use}"
    if info.rank == 0:
        return _gather(host, info.world_size, store, key)
    port, token = store.get(key).decode().split()
    try:
        link = Link(socket.create_connection((host, int(port)), _CONNECT_SECONDS))
        link.send(token=token, rank=info.rank)
        return {0: link}
    except OSError:
        store.add(f"{key}/unreachable", 1)
        return {}


def _gather(host: str, world_size: int, store: "Store", key: str) -> dict[int, Link]:
    token = secrets.token_hex(16)
    links: dict[int, Link] = {}
    strangers: list[Link] = []
    with _listen(host, world_size) as listener:
        listener.settimeout(0.02)
        store.set(key, f"{listener.getsockname()[1]} {token}")
        while len(links) + store.add(f"{key}/unreachable", 0) < world_size - 1:
            with contextlib.suppress(TimeoutError):
                while True:
                    strangers.append(Link(listener.accept()[0]))
            for link in strangers:
                links.update({hello["rank"]: link for hello in link.receive() if hello.get("token") == token})
            known = set(links.values())
            strangers = [link for link in strangers if not link.broken and link not in known]
    return links


def _listen(host: str, backlog: int) -> socket.socket:
    if host in ("localhost", "127.0.0.1"):
        return socket.create_server(("127.0.0.1", 0), backlog=backlog)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=backlog)
    return socket.create_server(("", 0), backlog=backlog)
