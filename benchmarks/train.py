"""Times the real `deepy train` loop beside tuned peers, on one GPU or on the CPU.

    python -m benchmarks.train [CASE ...] [--peers VARIANT ...] [--runs N] [--set key=value ...]

Each run has a process of its own, and the sides take turns. A run's rate is the median over windows of steps, after
the first window, which holds the compilation. A side's figure is the median of its runs.
"""

import argparse
from dataclasses import replace

import torch
import yaml

from benchmarks.cases import CASES
from benchmarks.comparison import compare, describe
from megatron.kernels.device import has_bfloat16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default 160m, or cpu")
    parser.add_argument("--peers", nargs="*", metavar="VARIANT", help="time only these variants of the peers")
    parser.add_argument("--runs", type=int, metavar="N", help="of each side; by default 3 on a CPU, and 1 on a GPU")
    parser.add_argument("--length", type=int, help="another sequence length")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a key for Deepy's side")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    gpu = torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}, torch {torch.__version__}")
    keys = {key: yaml.safe_load(value) for key, _, value in (item.partition("=") for item in arguments.set)}
    cases = {}
    for name in arguments.cases or ["160m" if gpu else "cpu"]:
        case = CASES[name]
        peers = case.peers if arguments.peers is None else tuple(arguments.peers)
        case = replace(case, peers=peers, length=arguments.length or case.length, keys={**case.keys, **keys})
        if case.keys.get("precision") == "bfloat16" and not (gpu or has_bfloat16(torch.device("cpu"))):
            print(f"{name}: not measured: this CPU has no instructions for bfloat16")
        else:
            cases[name] = case
    for name, comparison in compare(cases, arguments.runs or (1 if gpu else 3), gpu):
        print(*describe(name, cases[name], comparison), sep="\n", flush=True)


if __name__ == "__main__":
    main()
