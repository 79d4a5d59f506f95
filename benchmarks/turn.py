"""The process behind a `harness.Job`: it imports what a GPU run needs, waits for its turn, and then runs a module.

Imports take longer than many a measurement. This way the GPU does not stand idle through them.
"""

import importlib
import os
import runpy
import sys
import warnings
from contextlib import ExitStack

from benchmarks.harness import REHEARSAL
from benchmarks.rehearsal.null_driver import GPUS, NullDriver
from megatron.launch.hosts import has_gpu_driver

SLOW_IMPORTS = ("megatron.engine.engine", "torch._inductor.compile_fx")


def main() -> None:
    sys.argv = sys.argv[1:]
    module = sys.argv[0]
    with ExitStack() as stack:
        if REHEARSAL in os.environ:
            NullDriver(GPUS["h100"], 1)
            stack.enter_context(importlib.import_module("benchmarks.rehearsal.stand_ins").standing_in(1))
        # On a CPU, `deepy train` sets torch's allocator up before the import.
        if has_gpu_driver() or REHEARSAL in os.environ:
            for name in (*SLOW_IMPORTS, module):
                importlib.import_module(name)
        if sys.stdin.readline():
            warnings.filterwarnings("ignore", module="runpy")  # that the module has been imported already
            runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
