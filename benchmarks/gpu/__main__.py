"""Checks Deepy's results on this GPU, times it against its baselines, and compares its estimates with the measurements.

    python -m benchmarks.gpu [PART ...] [--results FILE] [--rehearse]

With no part named, all run in order. Each ends within ten minutes, and a failure stops nothing else. Results are added
to the file as they come, so parts can be run one at a time. Nothing is uploaded.
"""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.comparison import compare, describe
from benchmarks.gpu import estimates
from benchmarks.gpu.checks import run_checks
from benchmarks.gpu.results import Results, describe_machine
from benchmarks.harness import REHEARSAL
from megatron.launch.hosts import gpu_count
from megatron.messages import UserError

PART_SECONDS = 570
DENSE_CASES = ["160m", "1.4b", "1.4b-fp8", "qwen2-1.5b", "llama-1b"]
MOE_CASES = ["olmoe"]


def check_correctness(results: Results, timeout: float) -> bool:
    passed = True
    for name, outcome in run_checks(timeout):
        results.add("checks", name, asdict(outcome))
        status = "ok" if outcome.passed else "FAILED"
        print(f"{status:<6} {name}: {outcome.summary}", flush=True)
        passed &= outcome.passed
    return passed


def time_cases(names: list[str], results: Results, timeout: float) -> bool:
    passed = True
    cases = {name: CASES[name] for name in names}
    for name, comparison in compare(cases, runs=1, gpu=True, timeout=timeout):
        results.add("speed", name, asdict(comparison))
        print(*describe(name, CASES[name], comparison), sep="\n", flush=True)
        passed &= not comparison.failures
    return passed


# Each part takes the results file and a timeout in seconds, and returns whether it passed.
PARTS: dict[str, Callable[[Results, float], bool]] = {
    "checks": check_correctness,
    "speed": partial(time_cases, DENSE_CASES),
    "experts": partial(time_cases, MOE_CASES),
    "long": partial(time_cases, ["qwen2-1.5b-128k"]),
    "offload": partial(time_cases, ["qwen2-7b-32k"]),
    "estimates": partial(estimates.compare_with_measured, DENSE_CASES + MOE_CASES),
}


def run_part(part: str, results: Results) -> bool:
    """Run one part, and record whether it passed. An exception is recorded too, and counts as a failure."""
    print(f"== {part}", flush=True)
    start = time.monotonic()
    try:
        passed = PARTS[part](results, PART_SECONDS)
    except Exception:
        results.add("errors", part, traceback.format_exc())
        traceback.print_exc(file=sys.stdout)
        passed = False
    results.add("parts", part, {"passed": passed, "seconds": round(time.monotonic() - start)})
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--results", type=Path, default=Path("gpu-results.json"), metavar="FILE")
    parser.add_argument("--rehearse", action="store_true", help="run on the null driver: all figures are meaningless")
    args = parser.parse_args()
    unknown = set(args.parts) - set(PARTS)
    if unknown:
        parser.error(f"no such part: {', '.join(unknown)}")
    if args.rehearse:
        os.environ[REHEARSAL] = "1"
    needs_gpu = args.parts != ["estimates"]
    if needs_gpu and not (args.rehearse or gpu_count()):
        parser.error("torch sees no GPU. --rehearse goes through the parts without one")
    try:
        results = Results(args.results, describe_machine(args.rehearse) if needs_gpu else None)
    except (UserError, OSError) as error:
        parser.error(str(error))

    failed = []
    for part in args.parts or PARTS:
        if not run_part(part, results):
            failed.append(part)
    if failed:
        print(f"wrote {args.results}. Something failed in: {', '.join(failed)}")
        return 1
    print(f"wrote {args.results}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
