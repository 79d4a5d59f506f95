"""Runs `deepy train` on a GPU that does nothing, counts what one step launches, and estimates its time.

python -m benchmarks.rehearsal
python -m benchmarks.rehearsal --detail "pythia/1-4B gradient_accumulation_steps=4"
python -m benchmarks.rehearsal --ranks 8 "pythia/160M model_parallel_size=2 gradient_accumulation_steps=1"

A CUDA build of torch must be first on PYTHONPATH. `make rehearse ARGS=... CASES=...` installs one and puts it there.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import RunFailed
from benchmarks.rehearsal import report
from benchmarks.rehearsal.case import rehearse
from benchmarks.rehearsal.null_driver import GPUS, built_library
from benchmarks.rehearsal.spills import find_unavoidable_spills
from megatron.messages import UserError

STANDARD_CASES = [
    "pythia/160M gradient_accumulation_steps=1",
    "pythia/1-4B gradient_accumulation_steps=4",
    "qwen2/1-5B gradient_accumulation_steps=8",
    "pythia/1-4B gradient_accumulation_steps=4 fp8=true",
    "pythia/160M gradient_accumulation_steps=4",
    "pythia/160M gradient_accumulation_steps=4 precision=fp16",
    "pythia/160M gradient_accumulation_steps=4 zero_optimization.stage=2",
]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.rehearsal", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help="a preset and KEY=VALUE words. With none, a table of standard cases"
    )
    parser.add_argument("--gpu", default="h100", choices=GPUS)
    parser.add_argument("--ranks", type=int, default=1, metavar="N", help="rehearse rank 0 of this many")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--detail", action="store_true", help="list the largest kernels of each kind")
    parser.add_argument("--no-estimate", dest="estimate", action="store_false", help="do not count FLOPs and bytes")
    parser.add_argument(
        "--cache", type=Path, metavar="FOLDER", help="keep compiled kernels here. Spills then cover all that it holds"
    )
    args = parser.parse_intermixed_args()
    if args.ranks < 1:
        parser.error("--ranks must be at least 1")
    args.cases = group_cases(" ".join(args.cases).split())
    if args.cases and "=" in args.cases[0].split()[0]:
        parser.error("a case starts with a preset, such as pythia/160M")
    return args


def group_cases(words: Sequence[str]) -> list[str]:
    """Join each KEY=VALUE word to the preset before it, so that a case needs no quotes when passed through make."""
    cases: list[str] = []
    for word in words:
        if "=" in word and cases:
            cases[-1] += f" {word}"
        else:
            cases.append(word)
    return cases


def run(args: argparse.Namespace, kernel_cache: Path) -> int:
    """Rehearse and report each case, and return the exit status."""
    rehearsals = []
    failures = {}
    for case in args.cases or STANDARD_CASES:
        print(f"rehearsing {case}", file=sys.stderr, flush=True)
        try:
            rehearsal = rehearse(case, args.gpu, args.ranks, estimate=args.estimate, kernel_cache=kernel_cache)
        except RunFailed as error:
            failures[case] = str(error)
            print(error, file=sys.stderr, flush=True)
            continue
        rehearsals.append(rehearsal)
        if (args.cases or args.detail) and not args.json:
            print(*report.describe(rehearsal, args.detail), "", sep="\n", flush=True)

    spills = find_unavoidable_spills(kernel_cache)
    if args.json:
        results = {
            "caveat": report.CAVEAT,
            "cases": [report.as_json(rehearsal) for rehearsal in rehearsals],
            "failed": failures,
            "spills": [asdict(spill) for spill in spills],
        }
        print(json.dumps(results, indent=2))
    else:
        lines: list[str] = []
        if not args.cases:
            lines.extend(report.format_table(rehearsals))
        lines.extend(f"FAILED: {case}" for case in failures)
        if rehearsals:
            if args.estimate:
                lines.append(report.CAVEAT)
            lines.extend(report.describe_spills(spills))
        print(*lines, sep="\n")
    return 1 if failures else 0


def main() -> int:
    args = parse_args()
    try:
        built_library()  # built up front, so that a missing tool is reported once and not for each case
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        return run(args, args.cache or Path(folder))


if __name__ == "__main__":
    raise SystemExit(main())
