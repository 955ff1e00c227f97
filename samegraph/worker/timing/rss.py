"""The memory that this process and its guest hold. Workers import it, and have no psutil."""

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
    return [Path("/proc/self"), *(Path(f"/proc/{guest.pid}") for guest in RUNNING)]


def peak_rss_bytes() -> int:
    # On Linux `getrusage` would count the parent's too, from before the exec.
    with suppress(OSError):
        if marks := _PEAK.findall("".join((x / "status").read_text() for x in _processes())):
            return 1024 * sum(map(int, marks))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def reset_peak() -> bool:
    """Give back what is no longer used, and say whether the peak now starts from what is left."""
    gc.collect()
    with suppress(AttributeError):  # it is glibc's
        ctypes.CDLL(None).malloc_trim(0)
        for guest in RUNNING:
            guest.call("adjust_heap", settings=[], trims=True)
    try:
        for process in _processes():
            (process / "clear_refs").write_text("5")
    except OSError:
        return False
    return True
