"""How a CPU run gets its tensors' memory. This module does not import torch."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from megatron.launch.hosts import has_gpu_driver

# mallopt's parameters from glibc's malloc.h, with the values that it would come to by itself.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_MAX: 65536}
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}  # never trim the heap, and never use mmap


def align_tensors_to_pages() -> None:
    """Packed end to end, equal tensors collide in the cache, and a step between them can take five times as long.

    torch reads this variable once, when it first allocates. It asks for huge pages too, and warns if there are none.
    """
    if "torch" not in sys.modules and not has_gpu_driver() and os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc reuse freed memory. It would mmap each large tensor, and the page faults can take 1/6 of a step."""
    tuned_by_user = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if tuned_by_user or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # a step reuses little of what start-up has freed
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
