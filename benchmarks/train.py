"""Times the real `deepy train` loop against tuned baselines (peers), on one GPU or on the CPU.

    python -m benchmarks.train [CASE ...] [--peers VARIANT ...] [--runs N] [--set key=value ...]

Each run has a process of its own, and Deepy and the baselines alternate. A run's rate is the median over windows of
steps, without the first window, which includes compilation. The reported figure is the median over runs.
"""

import argparse
from dataclasses import replace

import torch

from benchmarks.cases import CASES
from benchmarks.comparison import compare, describe
from benchmarks.harness import parse_overrides
from megatron.kernels.device import has_bfloat16


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default 160m, or cpu")
    parser.add_argument("--peers", nargs="*", metavar="VARIANT", help="time only these variants of the peers")
    parser.add_argument("--runs", type=int, metavar="N", help="of each trainer; by default 3 on a CPU, and 1 on a GPU")
    parser.add_argument("--length", type=int, help="another sequence length")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a config key for Deepy")
    args = parser.parse_args()
    unknown = set(args.cases) - set(CASES)
    if unknown:
        parser.error(f"no such case: {', '.join(unknown)}")
    return args


def main() -> None:
    args = parse_args()
    gpu = torch.cuda.is_available()
    if gpu:
        hardware = torch.cuda.get_device_name()
        default_case = "160m"
        default_runs = 1
    else:
        hardware = f"CPU, {torch.get_num_threads()} threads"
        default_case = "cpu"
        default_runs = 3
    print(f"{hardware}, torch {torch.__version__}")

    overrides = parse_overrides(args.set)
    cases = {}
    for name in args.cases or [default_case]:
        case = CASES[name]
        case = replace(case, length=args.length or case.length, keys={**case.keys, **overrides})
        if args.peers is not None:
            case = replace(case, baselines=tuple(args.peers))
        if case.keys.get("precision") == "bfloat16" and not (gpu or has_bfloat16(torch.device("cpu"))):
            print(f"{name}: not measured: this CPU has no instructions for bfloat16")
        else:
            cases[name] = case
    for name, comparison in compare(cases, args.runs or default_runs, gpu):
        print(*describe(name, cases[name], comparison), sep="\n", flush=True)


if __name__ == "__main__":
    main()
