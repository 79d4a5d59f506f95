"""Ends a job that has stopped making progress, or has lost a rank, and names the rank.

The training thread calls `Watchdog.beat` as it begins each piece of work. A background thread counts the time since the
last beat, and exchanges this rank's `Status` with rank 0 twice a second. Rank 0 thus sees which rank holds the rest up.

The statuses travel over plain TCP connections. A `torch.distributed` store cannot serve: its calls block while its host
is frozen, and it cannot tell a dead rank from a busy one. The kernel closes a dead process's connection, and keep-alive
probes find a dead machine.
"""

import contextlib
import gc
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

_STORE_PREFIX = "deepy/watchdog"
_CONNECT_TIMEOUT_SECONDS = 20.0
# A machine that answers nothing for 40 seconds is gone.
_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 40_000}
_MAX_MESSAGE_BYTES = 1 << 16
# A peer gets no more messages after this many unanswered ones. Its full buffer would look like a dead machine.
_MAX_UNANSWERED = 20
# A peer is reported as silent after this time without a message, or after half the timeout if that is shorter.
_MAX_SILENT_SECONDS = 30
_MAX_GROUPS_SHOWN = 8


@dataclass(frozen=True)
class Status:
    """What a rank's watchdog thread reports about it."""

    beats: int = 0
    activity: str = "start-up"
    """What the rank began at its last beat."""
    location: str = ""
    """The line of code that its main thread is at."""
    in_collective: bool = False
    """Whether that line is inside torch.distributed."""
    idle_seconds: float = 0.0
    """The time since its last beat."""
    transferring: bool = False
    """Whether it waits for a bucket or the hub. Rank 0 reports this for the whole job."""


@dataclass
class _Peer:
    """What this rank knows of another."""

    connection: "_Connection"
    status: Status = field(default_factory=Status)
    silent_seconds: float = 0.0
    """The time since its last message."""
    unanswered: int = 0
    """The messages sent to it since then."""


class Watchdog:
    """A context manager that all ranks enter together. Rank 0 watches every rank, and the others watch rank 0.

    Without a store, each rank watches only itself.
    """

    def __init__(self, info: RankInfo, timeout_seconds: float, store: "Store | None") -> None:
        self._info = info
        self._timeout = timeout_seconds
        self._store = store
        self._interval = min(0.5, timeout_seconds / 10)
        self._last_beat = (0, "start-up")  # one tuple, so that the other thread reads both values together
        self._peers: dict[int, _Peer] = {}
        self._watched_thread = threading.get_ident()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def beat(self, activity: str) -> None:
        """Note that this rank begins `activity`, such as "step 7". Every rank should beat at the same places."""
        self._last_beat = (self._last_beat[0] + 1, activity)

    def __enter__(self) -> "Watchdog":
        self._thread.start()  # first, since a rank can hang on its way here too
        if self._store is not None and self._info.world_size > 1:
            connections = _connect_ranks(self._info, self._store)
            self._peers = {rank: _Peer(connection) for rank, connection in connections.items()}
            num_missing = self._info.world_size - 1 - len(connections)
            if num_missing and self._info.rank == 0:
                notice(f"{num_missing} ranks cannot reach rank 0's watchdog, so each of them watches only itself.")
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is not None and self._peers:
            return  # the connections close with the process, after it has shown its error, and that stops the others
        self._finished.set()
        self._thread.join()
        for peer in self._peers.values():
            peer.connection.send(finished=True)
            peer.connection.close()

    def _watch(self) -> None:
        status = Status()
        last_time = time.monotonic()
        while not self._finished.wait(self._interval):
            # Time during which this process did not run is left out, so a suspended job can go on.
            now = time.monotonic()
            elapsed = min(now - last_time, 2 * self._interval)
            last_time = now
            status = self._next_status(status, elapsed)
            for rank, peer in list(self._peers.items()):
                self._exchange_status(rank, peer, status, elapsed)
            self._check_for_stall(status)

    def _next_status(self, previous: Status, elapsed: float) -> Status:
        beats, activity = self._last_beat
        # The other ranks wait for one that downloads, so no rank's time counts meanwhile.
        own_transfer = is_transferring()
        any_transfer = own_transfer or self._has_transferring_peer()
        idle_seconds = 0.0
        if beats == previous.beats and not any_transfer:
            idle_seconds = previous.idle_seconds + elapsed
        transferring = any_transfer if self._info.rank == 0 else own_transfer
        location, in_collective = self._locate_watched_thread()
        return Status(beats, activity, location, in_collective, idle_seconds, transferring)

    def _has_transferring_peer(self) -> bool:
        peers = list(self._peers.values())
        return any(peer.status.transferring and peer.silent_seconds < self._timeout / 2 for peer in peers)

    def _locate_watched_thread(self) -> tuple[str, bool]:
        """Return the line that the watched thread is at, and whether that is inside torch.distributed."""
        frame = current_frame(self._watched_thread)
        if frame is None:
            return "a finished thread", False
        file = Path(frame.f_code.co_filename)
        location = f"{frame.f_code.co_name} ({'/'.join(file.parts[-2:])}:{frame.f_lineno})"
        return location, "torch/distributed" in file.as_posix()

    def _exchange_status(self, rank: int, peer: _Peer, own_status: Status, elapsed: float) -> None:
        """Handle the peer's messages, and send it this rank's status. Abort if it says so, or is gone."""
        peer.silent_seconds += elapsed
        for message in peer.connection.receive():
            peer.silent_seconds = 0.0
            peer.unanswered = 0
            if "abort" in message:
                fail(self._info, message["abort"], is_secondary=message["is_secondary"])
            if "finished" in message:
                self._peers.pop(rank).connection.close()
                return
            peer.status = Status(**message)
        if peer.connection.is_broken:
            last_heard = f"It was last heard at {peer.status.activity}."
            self._abort(f"rank {rank} ended unexpectedly, or its node is cut off. {last_heard}", is_secondary=True)
        if peer.unanswered < _MAX_UNANSWERED:
            peer.unanswered += 1
            peer.connection.send(**asdict(own_status))

    def _check_for_stall(self, own_status: Status) -> None:
        """Abort the job if this rank, or any that it watches, has had no beat within the timeout."""
        peers = self._peers
        idle_seconds = [peer.status.idle_seconds + peer.silent_seconds for peer in peers.values()]
        silence_limit = min(self._timeout / 2, _MAX_SILENT_SECONDS)
        silent = [rank for rank, peer in peers.items() if peer.silent_seconds > silence_limit]
        if self._info.rank > 0 and peers and not silent:
            return  # rank 0 is responsive, and sees more
        if max([own_status.idle_seconds, *idle_seconds]) > self._timeout:
            statuses = {self._info.rank: own_status, **{rank: peer.status for rank, peer in peers.items()}}
            self._abort(describe_stall(statuses, silent, self._timeout), is_secondary=False)

    def _abort(self, message: str, is_secondary: bool) -> NoReturn:
        for peer in self._peers.values():
            peer.connection.send(abort=message, is_secondary=is_secondary)
        fail(self._info, message, is_secondary=is_secondary)


def current_frame(thread_id: int) -> FrameType | None:
    """Return the frame that a thread is running, or None if it has finished."""
    # Before Python 3.11.9, a garbage collection inside this call can deadlock the whole interpreter: freeing a
    # threading.local waits for a lock that the call holds.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread_id)
    finally:
        if was_enabled:
            gc.enable()


# Describing a stall.


def describe_stall(statuses: Mapping[int, Status], silent: Iterable[int], timeout_seconds: float) -> str:
    """Return the error for a stalled job: which ranks hold it up, and where each group of ranks is."""
    silent = set(silent)
    if silent:
        finding = f"{format_ranks(silent)} went silent: frozen, or cut off from the network"
    else:
        stragglers = _find_stragglers(statuses)
        if len(stragglers) < len(statuses):
            finding = f"{format_ranks(stragglers)} fell behind"
        else:
            finding = f"{format_ranks(statuses)} stalled"

    ranks_by_state: dict[str, list[int]] = {}
    for rank, status in sorted(statuses.items()):
        if rank in silent:
            state = f"last heard at {status.activity}"
        else:
            state = f"at {status.activity}, in {status.location}"
        ranks_by_state.setdefault(state, []).append(rank)
    smallest_first = sorted(ranks_by_state.items(), key=lambda item: len(item[1]))
    details = [f"  {format_ranks(ranks)}: {state}" for state, ranks in smallest_first[:_MAX_GROUPS_SHOWN]]

    duration = f"{timeout_seconds:g} seconds"
    if timeout_seconds >= 120:
        duration = f"{timeout_seconds / 60:g} minutes"
    advice = "Run the same command again to resume. If the work is only slow, raise `hang_timeout_minutes`."
    return "\n".join([f"no progress for {duration}: {finding}.", *details, advice])


def format_ranks(ranks: Iterable[int]) -> str:
    """Return text such as `rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []  # of consecutive ranks
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def _find_stragglers(statuses: Mapping[int, Status]) -> list[int]:
    """Return the ranks that most likely hold up the others.

    A rank inside a collective is only waiting, so it is not suspected unless all are. Of the suspects with the fewest
    beats, the stragglers are those at the least common line of code.
    """
    suspects = {rank: status for rank, status in statuses.items() if not status.in_collective} or statuses
    min_beats = min(status.beats for status in suspects.values())
    ranks_by_location: dict[str, list[int]] = {}
    for rank, status in suspects.items():
        if status.beats == min_beats:
            ranks_by_location.setdefault(status.location, []).append(rank)
    rarest = min(map(len, ranks_by_location.values()))
    return [rank for ranks in ranks_by_location.values() if len(ranks) == rarest for rank in ranks]


# The connections, from every rank to rank 0.


class _Connection:
    """Sends and receives JSON lines over a socket, without ever blocking."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE_OPTIONS.items():
            if hasattr(socket, name):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.is_broken = False
        self._socket = connected
        self._partial_line = b""

    def send(self, **fields: object) -> None:
        with contextlib.suppress(OSError):  # `receive` detects a broken connection
            self._socket.sendall(json.dumps(fields).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        """Return the messages that have arrived, and update `is_broken`. Lines that are no JSON object are dropped."""
        try:
            chunk = self._socket.recv(_MAX_MESSAGE_BYTES)
        except BlockingIOError:
            return []
        except OSError:
            chunk = b""
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        self.is_broken = not chunk or len(self._partial_line) > _MAX_MESSAGE_BYTES
        messages = []
        for line in lines:
            with contextlib.suppress(ValueError, RecursionError):
                messages.append(json.loads(line))
        return [message for message in messages if isinstance(message, dict)]

    def close(self) -> None:
        self.receive()  # closing with unread data would reset the connection, and drop the last message sent
        self._socket.close()


def _connect_ranks(info: RankInfo, store: "Store") -> dict[int, _Connection]:
    """Connect every rank that can reach rank 0 to it, and return this rank's connections. All ranks call this.

    Rank 0 puts its port and a random token in the store. It accepts only connections that send that token.
    """
    host = os.environ.get("MASTER_ADDR", "127.0.0.1")
    generation = store.add(f"{_STORE_PREFIX}/uses/{info.rank}", 1)  # a process may run one watchdog after another
    key = f"{_STORE_PREFIX}/{generation}"
    if info.rank == 0:
        return _accept_ranks(host, info.world_size, store, key)
    port, token = store.get(key).decode().split()
    try:
        connection = _Connection(socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_SECONDS))
        connection.send(token=token, rank=info.rank)
        return {0: connection}
    except OSError:
        store.add(f"{key}/unreachable", 1)
        return {}


def _accept_ranks(host: str, world_size: int, store: "Store", key: str) -> dict[int, _Connection]:
    """On rank 0, wait until every other rank has connected or has reported that it cannot."""
    token = secrets.token_hex(16)
    connections: dict[int, _Connection] = {}
    unidentified: list[_Connection] = []
    with _listen(host, world_size) as listener:
        listener.settimeout(0.02)
        store.set(key, f"{listener.getsockname()[1]} {token}")
        while len(connections) + store.add(f"{key}/unreachable", 0) < world_size - 1:
            with contextlib.suppress(TimeoutError):
                while True:
                    unidentified.append(_Connection(listener.accept()[0]))
            for connection in unidentified:
                for message in connection.receive():
                    if message.get("token") == token:
                        connections[message["rank"]] = connection
            identified = set(connections.values())
            unidentified = [other for other in unidentified if not other.is_broken and other not in identified]
    return connections


def _listen(host: str, backlog: int) -> socket.socket:
    """Listen on a free port: on the loopback interface if that is the master's address, and otherwise on all."""
    if host in ("localhost", "127.0.0.1"):
        return socket.create_server(("127.0.0.1", 0), backlog=backlog)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=backlog)
    return socket.create_server(("", 0), backlog=backlog)
