"""Compares `deepy check`'s memory estimate and the rehearsal's time estimate with measured results. Needs no GPU."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.cases import CASES, Case
from benchmarks.comparison import DEEPY, Timing
from benchmarks.gpu.results import Results
from benchmarks.harness import RunFailed
from benchmarks.rehearsal.case import rehearse
from megatron.config.layout import plan_batch
from megatron.plan.memory import GIB, estimate_memory
from megatron.plan.summary import build_workload

MEMORY_TOLERANCE = 0.1


def compare_with_measured(rehearsed_cases: list[str], results: Results, timeout: float) -> bool:
    """Add estimates for each measured case to `results`, and return whether all memory estimates are within tolerance.

    Only `rehearsed_cases` get a time estimate, because a rehearsal does not count transfers to the host. A failed
    rehearsal fails the comparison.
    """
    measured = {}
    for name, comparison in results.section("speed").items():
        if DEEPY in comparison["timings"]:
            measured[name] = Timing(**comparison["timings"][DEEPY][0])
    if not measured:
        print("nothing has been measured yet")
        return False

    rehearsals = {}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for name in measured:
            if name in rehearsed_cases:
                rehearsals[name] = pool.submit(_estimate_time, CASES[name], timeout)

    passed = True
    for name, timing in measured.items():
        estimated_gib = _estimate_gib(CASES[name])
        step_ms = 1e3 * CASES[name].step_tokens / timing.rate
        entry = {"estimated_gib": estimated_gib, "peak_gib": timing.peak_gib, "step_ms": step_ms}
        if name in rehearsals:
            entry |= rehearsals[name].result()
        results.add("estimates", name, entry)

        memory_ratio = estimated_gib / timing.peak_gib
        passed &= abs(memory_ratio - 1) <= MEMORY_TOLERANCE
        line = f"{name}: {estimated_gib:.1f} GiB estimated and {timing.peak_gib:.1f} measured ({memory_ratio:.2f})"
        estimated_ms = entry.get("estimated_ms")
        if estimated_ms:
            line += f"; {estimated_ms:.1f} ms estimated and {step_ms:.1f} measured ({estimated_ms / step_ms:.2f})"
        if "error" in entry:
            line += "; the rehearsal failed"
            passed = False
        print(line, flush=True)
    return passed


def _estimate_gib(case: Case) -> float:
    config = case.config
    plan = plan_batch(config.training, config.parallel, 1)
    return estimate_memory(build_workload(config, config.model, plan, case.length)).device / GIB


def _estimate_time(case: Case, timeout: float) -> dict[str, Any]:
    """Rehearse a case, and return the fields to add to its entry."""
    words = [case.preset]
    for key, value in case.deepy_keys.items():
        if key != "train_iters":  # the rehearsal sets its own
            # Compact JSON, because a case is split at spaces.
            words.append(f"{key}={json.dumps(value, separators=(',', ':'))}")
    try:
        estimate = rehearse(" ".join(words), timeout=timeout).estimate
    except RunFailed as error:
        return {"error": str(error)}
    assert estimate is not None
    return {"estimated_ms": estimate.total_milliseconds, "estimated_ms_by_kind": estimate.milliseconds}
