"""Times Deepy and its peers on some cases, one side at a time."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.harness import REHEARSAL, RunFailed, gist
from benchmarks.kernel_times import by_kind
from benchmarks.sides import Side, Timing, deepy_side, peer_job, peer_side

DEEPY = "deepy"


@dataclass
class Comparison:
    timings: dict[str, list[Timing]] = field(default_factory=dict)
    """By side, one for each run."""
    failures: dict[str, str] = field(default_factory=dict)

    def rate(self, side: str) -> float:
        return statistics.median(timing.rate for timing in self.timings[side])

    def peak_gib(self, side: str) -> float:
        return statistics.median(timing.peak_gib for timing in self.timings[side])

    def ratios(self) -> tuple[float, float] | None:
        """Deepy's speed over the fastest peer's, and its memory over the smallest peer's."""
        peers = self.timings.keys() - {DEEPY}
        if DEEPY not in self.timings or not peers:
            return None
        return self.rate(DEEPY) / max(map(self.rate, peers)), self.peak_gib(DEEPY) / min(map(self.peak_gib, peers))


def compare(
    cases: Mapping[str, Case], runs: int, gpu: bool, seconds: float | None = None
) -> Iterator[tuple[str, Comparison]]:
    """A side that fails, or is still to end after `seconds`, is recorded as failed. Equal peers run once."""
    end = None if seconds is None else time.monotonic() + seconds

    def left() -> float | None:
        return None if end is None else max(end - time.monotonic(), 0)

    with tempfile.TemporaryDirectory() as scratch:
        sides = {_identity(case, side): (case, side) for case in cases.values() for side in (DEEPY, *case.peers)}
        ready: dict[str, Side] = {}
        if gpu:
            ready = {identity: _side(*sides[identity], Path(scratch), gpu) for identity in sides}
            _compile_together(list(sides.values()), Path(scratch), left())
        timings: dict[str, list[Timing]] = {identity: [] for identity in sides}
        failures: dict[str, str] = {}
        for name, case in cases.items():
            own = {side: _identity(case, side) for side in (DEEPY, *case.peers)}
            for identity in list(own.values()) * runs:
                if identity not in failures and len(timings[identity]) < runs:
                    side = ready.pop(identity, None) or _side(*sides[identity], Path(scratch), gpu)
                    try:
                        timings[identity].append(side(left()))
                    except RunFailed as error:
                        failures[identity] = str(error)
            passed = {side: timings[identity] for side, identity in own.items() if identity not in failures}
            yield name, Comparison(passed, {side: failures[own[side]] for side in own.keys() - passed.keys()})


def describe(name: str, case: Case, comparison: Comparison) -> Iterator[str]:
    yield f"{name}: {case.preset}, {case.length} tokens x micro-batch {case.micro_batch} x {case.accumulation}"
    for side, timings in comparison.timings.items():
        each = ", ".join(f"{timing.rate:,.0f}" for timing in timings)
        rate, memory = comparison.rate(side), comparison.peak_gib(side)
        yield f"  {side:<28}{rate:>10,.0f} tokens/s {memory:>7.2f} GiB" + f"   ({each})" * (len(timings) > 1)
        yield from (f"    {remark}" for remark in timings[0].remarks)
        if timings[0].kernels:
            kinds = ", ".join(f"{kind} {time:.1f}" for kind, time in by_kind(timings[0].kernels).items())
            yield f"    of a step's {1e3 * case.step_tokens / rate:.1f} ms: {kinds}"
    for side, error in comparison.failures.items():
        yield f"  {side}: not measured: {gist(error)}"
    if ratios := comparison.ratios():
        target = f" (target {case.target}x)" if case.target else ""
        yield f"  {ratios[0]:.2f}x the fastest peer's speed{target}, in {ratios[1]:.2f}x the smallest one's memory"


def _identity(case: Case, side: str) -> str:
    return json.dumps([case.preset, case.deepy_keys] if side == DEEPY else peer_job(case, side))


def _side(case: Case, side: str, scratch: Path, profile: bool) -> Side:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    variables = {
        # A cache for each variant: Inductor's would hand one the graph built for another's attention kernel.
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / side),
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(scratch / "triton")),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # each worker would import torch again
    }
    if side == DEEPY:
        return deepy_side(case, folder, variables, profile and REHEARSAL not in os.environ)
    return peer_side(case, side, folder, variables)


def _compile_together(sides: list[tuple[Case, str]], scratch: Path, seconds: float | None) -> None:
    """Compiling is the host's work, so all sides fill their caches at once, each with one step of one block."""

    def compile_side(case: Case, side: str) -> None:
        small = replace(case, accumulation=1, windows=1, window_steps=1, keys=case.keys | {"num_layers": 1})
        with suppress(RunFailed):  # the side then compiles in its turn, or reports the error there
            _side(small, side, scratch, profile=False)(seconds)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_side, *zip(*sides, strict=True)))
    # These choices among a kernel's variants were timed on a shared GPU.
    for choice in scratch.rglob("*.best_config"):
        choice.unlink()
