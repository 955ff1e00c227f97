"""The peak RSS of this process and its legacy subprocess. Workers have no psutil to read it.

A worker has a legacy subprocess only if its framework needs an older Python than the worker does.
"""

import ctypes
import gc
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

from samegraph.ipc.legacy_process import RUNNING

_PEAK = re.compile(r"^VmHWM:\s*(\d+) kB$", re.M)


def _processes() -> list[Path]:
    return [Path("/proc/self"), *(Path(f"/proc/{child.pid}") for child in RUNNING)]


def peak_rss_bytes() -> int:
    """The peak RSS since the process started, or since `reset_peak`."""
    # Read /proc if it exists: on Linux, `getrusage` includes the parent's peak before the exec.
    with suppress(OSError):
        if marks := _PEAK.findall("".join((x / "status").read_text() for x in _processes())):
            return 1024 * sum(map(int, marks))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def reset_peak() -> bool:
    """Free unused memory and reset the peak to the current RSS. False if the system cannot."""
    gc.collect()
    with suppress(AttributeError):  # only glibc has malloc_trim
        ctypes.CDLL(None).malloc_trim(0)
        for child in RUNNING:
            child.call("adjust_heap", settings=[], trims=True)
    try:
        for process in _processes():
            (process / "clear_refs").write_text("5")  # 5 tells Linux to reset the peak RSS
    except OSError:
        return False
    return True
