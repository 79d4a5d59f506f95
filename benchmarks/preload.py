"""The process behind a `harness.Job`: it does the slow imports, waits for a line on stdin, and then runs a module.

    python -m benchmarks.preload MODULE [ARGUMENT ...]

Importing takes longer than many of the measurements. Doing it ahead of time keeps the GPU from standing idle.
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
            # This imports torch, so it must follow the driver.
            from benchmarks.rehearsal.patches import patch_for_null_driver

            stack.enter_context(patch_for_null_driver(ranks=1))
        # Nothing is preloaded on a CPU, where `deepy train` configures torch's allocator before importing torch.
        if has_gpu_driver() or REHEARSAL in os.environ:
            for name in (*SLOW_IMPORTS, module):
                importlib.import_module(name)
        if sys.stdin.readline():
            warnings.filterwarnings("ignore", module="runpy")  # it warns that the module is already imported
            runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
