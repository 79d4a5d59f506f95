"""The process that `case.rehearse` starts: the real `deepy train` on the null driver, with its steps watched.

torch, and all that imports it, is imported late, because the driver must be loaded first.
"""

import argparse
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import random_data
from benchmarks.rehearsal.case import REHEARSAL_JSON, Rehearsal
from benchmarks.rehearsal.estimate import Estimate
from benchmarks.rehearsal.null_driver import GPUS, NullDriver
from megatron.run import cli

# Step 1 compiles. The tally has a step of its own, so that it cannot disturb the counts.
TALLIED_STEP, COUNTED_STEP = 2, 3
GPUS_PER_NODE = 8
SHORT_RUN = {
    "train_iters": COUNTED_STEP,
    "train_batch_size": "null",
    "save": "null",
    "checkpoint_factor": "null",
    "num_workers": 0,
}


class StepWatcher:
    def __init__(self, driver: NullDriver, tally: bool) -> None:
        self._driver, self._tally = driver, tally
        self.steps = 0
        self.estimate: Estimate | None = None
        self.calls: dict[str, Counter[str]] = {}
        self.syncs: Counter[str] = Counter()
        self.peak_bytes = 0

    @contextmanager
    def step(self) -> Iterator[None]:
        from benchmarks.rehearsal.roofline import tallying

        self.steps += 1
        if self.steps == TALLIED_STEP and self._tally:
            with tallying() as tally:
                yield
            self.estimate = tally.estimate()
        elif self.steps == COUNTED_STEP:
            with self._counting():
                yield
        else:
            yield

    @contextmanager
    def _counting(self) -> Iterator[None]:
        import torch

        torch.cuda.reset_peak_memory_stats()
        with self._driver.recording() as self.calls, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            yield
            torch.cuda.set_sync_debug_mode("default")
        self.peak_bytes = torch.cuda.max_memory_allocated()
        self.syncs = Counter(_place(warning) for warning in caught if "synchronizing CUDA" in str(warning.message))
        # torch does not warn of every wait, but the driver sees them all.
        if (unplaced := self.calls["sync"].total() - self.syncs.total()) > 0:
            self.syncs["place unknown"] = unplaced


def train(case: str, ranks: int, watcher: StepWatcher, folder: Path) -> int:
    import torch._inductor.config

    from benchmarks.rehearsal.stand_ins import standing_in
    from megatron.engine.engine import Engine

    torch._inductor.config.benchmark_kernel = True  # also without a tally, so that both share compiled kernels
    real_step = Engine.train_step

    def watched_step(*args: Any, **kwargs: Any) -> Any:
        with watcher.step():
            return real_step(*args, **kwargs)

    preset, *own_keys = case.split()
    defaults = {**random_data(folder, 4096, 64), **SHORT_RUN, "log_dir": folder}
    keys = [f"{key}={value}" for key, value in defaults.items()] + [key.replace("@", str(folder)) for key in own_keys]
    with standing_in(ranks), mock.patch.object(Engine, "train_step", watched_step):
        status = cli.main(["train", preset, *(f"--set={key}" for key in keys)])
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()  # it would end a rank that outlives its job
    return status


def summarize(case: str, gpu: str, ranks: int, watcher: StepWatcher) -> Rehearsal:
    from torch._dynamo.utils import counters

    graph_breaks: Counter[str] = Counter()
    for reason, count in [*counters["graph_break"].items(), *counters["unimplemented"].items()]:
        graph_breaks[" ".join(reason.split())[:160]] += count
    return Rehearsal(
        case=case,
        gpu=gpu,
        ranks=ranks,
        estimate=watcher.estimate,
        triton_launches=watcher.calls["triton"].total(),
        torch_kernels=watcher.calls["torch"].total(),
        syncs=dict(watcher.syncs),
        collectives=dict(watcher.calls["collective"]),
        peak_gib=watcher.peak_bytes / 2**30,
        graphs=counters["stats"]["unique_graphs"],
        graph_breaks=dict(graph_breaks),
    )


def _place(warning: warnings.WarningMessage) -> str:
    file = Path(warning.filename)
    within_packages = [file.relative_to(folder) for folder in sys.path if file.is_relative_to(folder)]
    return f"{min(within_packages, key=lambda path: len(path.parts), default=file)}:{warning.lineno}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case")
    parser.add_argument("gpu", choices=GPUS)
    parser.add_argument("ranks", type=int)
    parser.add_argument("result", type=Path, help="the file to write. The run's own files go beside it")
    parser.add_argument("--estimate", action="store_true")
    args = parser.parse_args()
    watcher = StepWatcher(NullDriver(GPUS[args.gpu], min(args.ranks, GPUS_PER_NODE)), args.estimate)
    if status := train(args.case, args.ranks, watcher, args.result.parent):
        return status
    if watcher.steps < COUNTED_STEP:
        print(f"error: a rehearsal needs {COUNTED_STEP} steps, and this run took {watcher.steps}.", file=sys.stderr)
        return 1
    args.result.write_bytes(REHEARSAL_JSON.dump_json(summarize(args.case, args.gpu, args.ranks, watcher)))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
