"""The process that `case.rehearse` starts: the real `deepy train` on the null driver, with its steps watched.

torch and every module that imports it are imported inside functions, because the driver must be loaded first.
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

from benchmarks.harness import write_random_data
from benchmarks.rehearsal.case import REHEARSAL_JSON, Rehearsal
from benchmarks.rehearsal.estimate import Estimate
from benchmarks.rehearsal.null_driver import GPUS, NullDriver
from megatron.run import cli

# Step 1 compiles. FLOPs and bytes are counted in a step of their own, so that this cannot disturb the other counts.
ROOFLINE_STEP = 2
COUNTED_STEP = 3
GPUS_PER_NODE = 8
SHORT_RUN = {
    "train_iters": COUNTED_STEP,
    "train_batch_size": "null",
    "save": "null",
    "checkpoint_factor": "null",
    "num_workers": 0,
}


class StepWatcher:
    """Wraps each training step, to count FLOPs and bytes in one, and launches, syncs and memory in the next."""

    def __init__(self, driver: NullDriver, count_work: bool) -> None:
        self._driver = driver
        self._count_work = count_work
        self.steps = 0
        self.estimate: Estimate | None = None
        self.calls: dict[str, Counter[str]] = {}
        self.syncs: Counter[str] = Counter()
        self.peak_bytes = 0

    @contextmanager
    def step(self) -> Iterator[None]:
        from benchmarks.rehearsal.roofline import counting_work

        self.steps += 1
        if self.steps == ROOFLINE_STEP and self._count_work:
            with counting_work() as counter:
                yield
            self.estimate = counter.estimate()
        elif self.steps == COUNTED_STEP:
            with self._counting_calls():
                yield
        else:
            yield

    @contextmanager
    def _counting_calls(self) -> Iterator[None]:
        import torch

        torch.cuda.reset_peak_memory_stats()
        with self._driver.recording() as self.calls, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            yield
            torch.cuda.set_sync_debug_mode("default")
        self.peak_bytes = torch.cuda.max_memory_allocated()
        self.syncs = Counter(
            _source_location(warning) for warning in caught if "synchronizing CUDA" in str(warning.message)
        )
        # torch does not warn of every wait, but the driver sees them all.
        unlocated = self.calls["sync"].total() - self.syncs.total()
        if unlocated > 0:
            self.syncs["place unknown"] = unlocated


def train(case: str, ranks: int, watcher: StepWatcher, folder: Path) -> int:
    """Run `deepy train` in this process with `watcher` around each step, and return its exit status."""
    import torch._inductor.config

    from benchmarks.rehearsal.patches import patch_for_null_driver
    from megatron.engine.engine import Engine

    # Set with --no-estimate too, so that both modes share compiled kernels.
    torch._inductor.config.benchmark_kernel = True
    real_step = Engine.train_step

    def watched_step(*args: Any, **kwargs: Any) -> Any:
        with watcher.step():
            return real_step(*args, **kwargs)

    preset, *case_keys = case.split()
    defaults = {**write_random_data(folder, 4096, 64), **SHORT_RUN, "log_dir": folder}
    keys = [f"{key}={value}" for key, value in defaults.items()]
    keys += [key.replace("@", str(folder)) for key in case_keys]
    with patch_for_null_driver(ranks), mock.patch.object(Engine, "train_step", watched_step):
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


def _source_location(warning: warnings.WarningMessage) -> str:
    """Return a warning's file:line, with the file relative to the closest folder on `sys.path`."""
    file = Path(warning.filename)
    relative_paths = [file.relative_to(folder) for folder in sys.path if file.is_relative_to(folder)]
    shortest = min(relative_paths, key=lambda path: len(path.parts), default=file)
    return f"{shortest}:{warning.lineno}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case")
    parser.add_argument("gpu", choices=GPUS)
    parser.add_argument("ranks", type=int)
    parser.add_argument("result", type=Path, help="the file to write. The run's own files go beside it")
    parser.add_argument("--estimate", action="store_true")
    args = parser.parse_args()
    watcher = StepWatcher(NullDriver(GPUS[args.gpu], min(args.ranks, GPUS_PER_NODE)), args.estimate)
    status = train(args.case, args.ranks, watcher, args.result.parent)
    if status:
        return status
    if watcher.steps < COUNTED_STEP:
        print(f"error: a rehearsal needs {COUNTED_STEP} steps, and this run took {watcher.steps}.", file=sys.stderr)
        return 1
    args.result.write_bytes(REHEARSAL_JSON.dump_json(summarize(args.case, args.gpu, args.ranks, watcher)))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
