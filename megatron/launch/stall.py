"""Says which ranks hold up a job that has stopped making progress."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass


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
        finding = f"{name_ranks(silent)} went silent: frozen, or cut off from the network"
    elif len(statuses) > 1 and len(late := _stragglers(statuses)) < len(statuses):
        finding = f"{name_ranks(late)} fell behind"
    else:
        finding = f"{name_ranks(statuses)} stalled"
    duration = f"{timeout_seconds / 60:g} minutes" if timeout_seconds >= 120 else f"{timeout_seconds:g} seconds"
    details = [f"  {name_ranks(ranks)}: {state}" for state, ranks in sorted(groups.items(), key=lambda g: len(g[1]))]
    remedy = "Run the same command again to resume. If the work is only slow, raise `hang_timeout_minutes`."
    return "\n".join([f"no progress for {duration}: {finding}.", *details[:8], remedy])


def name_ranks(ranks: Iterable[int]) -> str:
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
