"""Sets `deepy check`'s memory estimate and the rehearsal's time estimate beside what was measured. It needs no GPU."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.cases import CASES, Case
from benchmarks.comparison import DEEPY
from benchmarks.gpu.results import Results
from benchmarks.harness import RunFailed
from benchmarks.rehearsal.case import rehearse
from benchmarks.sides import Timing
from megatron.config.layout import plan_batch
from megatron.plan.memory import GIB, estimate_memory
from megatron.plan.summary import build_workload

MEMORY_TOLERANCE = 0.1


def compare_with_measured(rehearsed: list[str], results: Results, seconds: float) -> bool:
    """Only the cases in `rehearsed` get a time: the rehearsal counts no transfer to the host."""
    measured = {
        name: Timing(**entry["timings"][DEEPY][0])
        for name, entry in results.section("speed").items()
        if DEEPY in entry["timings"]
    }
    if not measured:
        print("nothing has been measured yet")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        times = {name: pool.submit(_estimated_time, CASES[name], seconds) for name in measured if name in rehearsed}
    passed = bool(measured)
    for name, timing in measured.items():
        memory, step = _estimated_gib(CASES[name]), 1e3 * CASES[name].step_tokens / timing.rate
        entry = {"estimated_gib": memory, "peak_gib": timing.peak_gib, "step_ms": step}
        entry |= times[name].result() if name in times else {}
        results.add("estimates", name, entry)
        line = f"{name}: {memory:.1f} GiB estimated and {timing.peak_gib:.1f} measured ({memory / timing.peak_gib:.2f})"
        if estimate := entry.get("estimated_ms"):
            line += f"; {estimate:.1f} ms estimated and {step:.1f} measured ({estimate / step:.2f})"
        print(line + "; the rehearsal failed" * ("error" in entry), flush=True)
        passed &= abs(memory / timing.peak_gib - 1) <= MEMORY_TOLERANCE and "error" not in entry
    return passed


def _estimated_gib(case: Case) -> float:
    config = case.config
    plan = plan_batch(config.training, config.parallel, 1)
    return estimate_memory(build_workload(config, config.model, plan, case.length)).device / GIB


def _estimated_time(case: Case, seconds: float) -> dict[str, Any]:
    keys = {key: value for key, value in case.deepy_keys.items() if key != "train_iters"}
    words = [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in keys.items()]
    try:
        estimate = rehearse(" ".join([case.preset, *words]), seconds=seconds).estimate
    except RunFailed as error:
        return {"error": str(error)}
    assert estimate is not None
    return {"estimated_ms": estimate.total_milliseconds, "estimated_ms_by_kind": estimate.milliseconds}
