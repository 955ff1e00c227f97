"""Keeps glibc from handing freed memory back to the system between one step and the next.

By default, whether glibc returns memory depends on the chance layout of a process's heap. A step
that must page its tensors in again can take nearly twice as long.
"""

import ctypes
import os
import platform

from samegraph.ipc.legacy_process import RUNNING

# mallopt's parameter numbers, from malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4
_MIB = 2**20
# Never trim the heap, and never use mmap. The pad is 64 MiB, the size of a thread's heap, since
# glibc would otherwise unmap that heap once it is empty.
_KEEPING = {_TRIM_THRESHOLD: -1, _TOP_PAD: 64 * _MIB, _MMAP_MAX: 0}
# The values that glibc's own dynamic thresholds reach in a process with large tensors.
_RELEASING = {_TRIM_THRESHOLD: 64 * _MIB, _TOP_PAD: _MIB // 8, _MMAP_MAX: 65536}


def is_adjustable() -> bool:
    """Whether the allocator is glibc's, and the user has neither tuned nor replaced it."""
    tunables = (os.environ.get(name, "") for name in ("GLIBC_TUNABLES", "LD_PRELOAD"))
    is_tuned = any(x.startswith("MALLOC_") for x in os.environ) or "malloc" in " ".join(tunables)
    return platform.libc_ver()[0] == "glibc" and not is_tuned


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for later allocations."""
    _adjust(_KEEPING, trims=False)


def release_freed_memory() -> None:
    """Return freed memory to the system, now and from now on."""
    _adjust(_RELEASING, trims=True)


def _adjust(settings: dict[int, int], trims: bool) -> None:
    if is_adjustable():
        libc = ctypes.CDLL(None)
        pairs = [*settings.items(), (_MMAP_THRESHOLD, 32 * _MIB)]
        for setting, value in pairs:
            libc.mallopt(setting, value)
        if trims:
            libc.malloc_trim(0)
        # Do the same in the subprocess, if any, that runs a framework on an old Python.
        for legacy_process in RUNNING:
            legacy_process.call("adjust_heap", settings=pairs, trims=trims)
