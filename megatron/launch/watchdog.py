"""The watchdog's connections, from every rank to rank 0.

A store cannot serve: its calls block while its host is frozen, and it cannot tell a dead rank from a busy one. The
kernel closes a dead process's connection, and keep-alive probes find a dead machine.

Says which ranks hold up a job that has stopped making progress.

Ends a job that has stopped making progress, or has lost a rank, and names the rank.
"""

import contextlib
import gc
import itertools
import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from megatron.launch.failures import fail
from megatron.launch.ranks import RankInfo
from megatron.messages import notice
from megatron.transfers import is_transferring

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


@dataclass(frozen=True)
class Status:
    beats: int = 0
    what: str = "start-up"
    """What the rank began at its last beat."""
    place: str = ""
    """The line that its main thread is at."""
    waiting: bool = False
    """Whether that line is inside torch.distributed."""
    idle_seconds: float = 0.0
    transferring: bool = False
    """Whether it waits for a bucket or the hub. Rank 0 says so of the whole job."""


def describe_stall(statuses: Mapping[int, Status], silent: Iterable[int], timeout_seconds: float) -> str:
    silent = set(silent)
    groups: dict[str, list[int]] = {}
    for rank, status in sorted(statuses.items()):
        state = f"last heard at {status.what}" if rank in silent else f"at {status.what}, in {status.place}"
        groups.setdefault(state, []).append(rank)
    if silent:
        finding = f"{format_ranks(silent)} went silent: frozen, or cut off from the network"
    elif len(statuses) > 1 and len(late := _stragglers(statuses)) < len(statuses):
        finding = f"{format_ranks(late)} fell behind"
    else:
        finding = f"{format_ranks(statuses)} stalled"
    duration = f"{timeout_seconds / 60:g} minutes" if timeout_seconds >= 120 else f"{timeout_seconds:g} seconds"
    details = [f"  {format_ranks(ranks)}: {state}" for state, ranks in sorted(groups.items(), key=lambda g: len(g[1]))]
    remedy = "Run the same command again to resume. If the work is only slow, raise `hang_timeout_minutes`."
    return "\n".join([f"no progress for {duration}: {finding}.", *details[:8], remedy])


def format_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def _stragglers(statuses: Mapping[int, Status]) -> list[int]:
    """Ranks that wait in a collective are victims. Of the rest, those with the fewest beats, at the rarest line."""
    suspects = {rank: status for rank, status in statuses.items() if not status.waiting} or statuses
    fewest = min(status.beats for status in suspects.values())
    places: dict[str, list[int]] = {}
    for rank, status in suspects.items():
        if status.beats == fewest:
            places.setdefault(status.place, []).append(rank)
    rarest = min(map(len, places.values()))
    return [rank for ranks in places.values() if len(ranks) == rarest for rank in ranks]


# A peer gets no more messages after this many unanswered ones. Its full buffer would look like a dead machine.
_MOST_UNANSWERED = 20


@dataclass
class _Peer:
    link: Link
    status: Status = field(default_factory=Status)
    silent_seconds: float = 0.0
    unanswered: int = 0


class Watchdog:
    """All ranks enter it together. Rank 0 judges every rank, and the others judge rank 0.

    Without a store, each rank watches only itself.
    """

    def __init__(self, info: RankInfo, timeout_seconds: float, store: "Store | None") -> None:
        self._info = info
        self._timeout = timeout_seconds
        self._store = store
        self._tick = min(0.5, timeout_seconds / 10)
        self._latest = (0, "start-up")
        self._peers: dict[int, _Peer] = {}
        self._watched_thread = threading.get_ident()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def beat(self, what: str) -> None:
        """Note that this rank begins `what`, such as "step 7". Every rank should beat at the same places."""
        self._latest = (self._latest[0] + 1, what)

    def __enter__(self) -> "Watchdog":
        self._thread.start()  # first, since a rank can hang on its way here too
        if self._store is not None and self._info.world_size > 1:
            links = connect(self._info, self._store)
            self._peers = {rank: _Peer(link) for rank, link in links.items()}
            if (missing := self._info.world_size - 1 - len(links)) and self._info.rank == 0:
                notice(f"{missing} ranks cannot reach rank 0's watchdog, so each of them watches only itself.")
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and self._peers:
            return  # the links close with the process, after it has shown its error, and that stops the others
        self._finished.set()
        self._thread.join()
        for peer in self._peers.values():
            peer.link.send(finished=True)
            peer.link.close()

    def _watch(self) -> None:
        status, last = Status(), time.monotonic()
        while not self._finished.wait(self._tick):
            # Time during which this process did not run is left out, so a suspended job can go on.
            now = time.monotonic()
            elapsed, last = min(now - last, 2 * self._tick), now
            beats, what = self._latest
            # The other ranks wait for one that downloads, so no rank's time counts meanwhile.
            own_transfer = is_transferring()
            any_transfer = own_transfer or self._has_transferring_peer()
            idle = status.idle_seconds + elapsed if beats == status.beats and not any_transfer else 0.0
            told = any_transfer if self._info.rank == 0 else own_transfer
            status = Status(beats, what, *self._whereabouts(), idle, told)
            for rank, peer in list(self._peers.items()):
                self._exchange(rank, peer, status, elapsed)
            self._judge(status)

    def _has_transferring_peer(self) -> bool:
        peers = list(self._peers.values())
        return any(peer.status.transferring and peer.silent_seconds < self._timeout / 2 for peer in peers)

    def _exchange(self, rank: int, peer: _Peer, own: Status, elapsed: float) -> None:
        peer.silent_seconds += elapsed
        for message in peer.link.receive():
            peer.silent_seconds, peer.unanswered = 0.0, 0
            if "verdict" in message:
                fail(self._info, message["verdict"], consequence=message["consequence"])
            if "finished" in message:
                self._peers.pop(rank).link.close()
                return
            peer.status = Status(**message)
        if peer.link.broken:
            verdict = (
                f"rank {rank} ended unexpectedly, or its node is cut off. It was last heard at {peer.status.what}."
            )
            self._end(verdict, consequence=True)
        if peer.unanswered < _MOST_UNANSWERED:
            peer.unanswered += 1
            peer.link.send(**asdict(own))

    def _judge(self, own: Status) -> None:
        peers = self._peers
        idle = [peer.status.idle_seconds + peer.silent_seconds for peer in peers.values()]
        silent = [rank for rank, peer in peers.items() if peer.silent_seconds > min(self._timeout / 2, 30)]
        if self._info.rank > 0 and peers and not silent:
            return  # rank 0 sees more
        if max([own.idle_seconds, *idle]) > self._timeout:
            statuses = {self._info.rank: own, **{rank: peer.status for rank, peer in peers.items()}}
            self._end(describe_stall(statuses, silent, self._timeout), consequence=False)

    def _end(self, message: str, consequence: bool) -> NoReturn:
        for peer in self._peers.values():
            peer.link.send(verdict=message, consequence=consequence)
        fail(self._info, message, consequence=consequence)

    def _whereabouts(self) -> tuple[str, bool]:
        frame = frame_of(self._watched_thread)
        if frame is None:
            return "a finished thread", False
        file = Path(frame.f_code.co_filename)
        place = f"{frame.f_code.co_name} ({'/'.join(file.parts[-2:])}:{frame.f_lineno})"
        return place, "torch/distributed" in file.as_posix()


def frame_of(thread: int) -> FrameType | None:
    """The frame that a thread is running."""
    # Before Python 3.11.9, a garbage collection inside this call can deadlock the whole interpreter: freeing a
    # threading.local waits for a lock that the call holds.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if was_enabled:
            gc.enable()
