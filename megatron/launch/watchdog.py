"""Ends a job that has stopped making progress, or has lost a rank, and names the rank."""

import gc
import sys
import threading
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from megatron.launch.failures import fail
from megatron.launch.links import Link, connect
from megatron.launch.ranks import RankInfo
from megatron.launch.stall import Status, describe_stall
from megatron.messages import notice
from megatron.transfers import is_transferring

if TYPE_CHECKING:
    from torch.distributed import Store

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
