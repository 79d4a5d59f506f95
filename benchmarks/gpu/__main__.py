"""Checks that Deepy computes rightly on this GPU, times it beside its peers, and holds its estimates to the result.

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
SPEED = ["160m", "1.4b", "1.4b-fp8", "qwen2-1.5b", "llama-1b"]
WITH_EXPERTS = ["olmoe"]


def check(results: Results, seconds: float) -> bool:
    passed = True
    for name, outcome in run_checks(seconds):
        results.add("checks", name, asdict(outcome))
        print(f"{'ok    ' if outcome.passed else 'FAILED'} {name}: {outcome.summary}", flush=True)
        passed &= outcome.passed
    return passed


def time_cases(names: list[str], results: Results, seconds: float) -> bool:
    passed = True
    for name, comparison in compare({name: CASES[name] for name in names}, runs=1, gpu=True, seconds=seconds):
        results.add("speed", name, asdict(comparison))
        print(*describe(name, CASES[name], comparison), sep="\n", flush=True)
        passed &= not comparison.failures
    return passed


PARTS: dict[str, Callable[[Results, float], bool]] = {
    "checks": check,
    "speed": partial(time_cases, SPEED),
    "experts": partial(time_cases, WITH_EXPERTS),
    "long": partial(time_cases, ["qwen2-1.5b-128k"]),
    "offload": partial(time_cases, ["qwen2-7b-32k"]),
    "estimates": partial(estimates.compare_with_measured, SPEED + WITH_EXPERTS),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--results", type=Path, default=Path("gpu-results.json"), metavar="FILE")
    parser.add_argument("--rehearse", action="store_true", help="on a GPU that does nothing: no figure means anything")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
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
        print(f"== {part}", flush=True)
        start = time.monotonic()
        try:
            passed = PARTS[part](results, PART_SECONDS)
        except Exception:
            results.add("errors", part, traceback.format_exc())
            traceback.print_exc(file=sys.stdout)
            passed = False
        results.add("parts", part, {"passed": passed, "seconds": round(time.monotonic() - start)})
        failed += [part] * (not passed)
    print(f"wrote {args.results}" + f". Something failed in: {', '.join(failed)}" * bool(failed))
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
