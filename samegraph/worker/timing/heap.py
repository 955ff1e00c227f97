"""Keeps glibc from handing freed memory back to the system between one step and the next.

Left alone it does so or not by the accidents of a process's heap, and a step that must fault its
tensors in again can take most of twice as long.
"""

import ctypes
import os
import platform

from samegraph.ipc.legacy_process import RUNNING

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4
_MIB = 2**20
# A thread's heap is 64 MiB, and is unmapped once it is empty unless the pad is as large.
_KEEPING = {_TRIM_THRESHOLD: -1, _TOP_PAD: 64 * _MIB, _MMAP_MAX: 0}
# Where glibc's own thresholds end up in a process with large tensors.
_RELEASING = {_TRIM_THRESHOLD: 64 * _MIB, _TOP_PAD: _MIB // 8, _MMAP_MAX: 65536}


def is_adjustable() -> bool:
    """Not if the user has tuned or replaced the allocator."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ) or any(
        "malloc" in os.environ.get(name, "") for name in ("GLIBC_TUNABLES", "LD_PRELOAD")
    )
    return platform.libc_ver()[0] == "glibc" and not is_tuned


def keep_freed_memory() -> None:
    _adjust(_KEEPING)


def release_freed_memory() -> None:
    _adjust(_RELEASING)


def _adjust(settings: dict[int, int]) -> None:
    if is_adjustable():
        libc, pairs = ctypes.CDLL(None), [*settings.items(), (_MMAP_THRESHOLD, 32 * _MIB)]
        for setting, value in pairs:
            libc.mallopt(setting, value)
        if settings is _RELEASING:
            libc.malloc_trim(0)
        for guest in RUNNING:
            guest.call("adjust_heap", settings=pairs, trims=settings is _RELEASING)
