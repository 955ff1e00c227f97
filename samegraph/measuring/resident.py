"""The memory that this process holds. Standard library only, since workers import it."""

import ctypes
import gc
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path


def peak_resident_bytes() -> int:
    # On Linux `getrusage` would count the parent's too, from before the exec.
    with suppress(OSError):
        if mark := re.search(r"^VmHWM:\s*(\d+) kB$", Path("/proc/self/status").read_text(), re.M):
            return 1024 * int(mark[1])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def reset_peak() -> bool:
    """Give back what is no longer used, and say whether the peak now starts from what is left."""
    gc.collect()
    with suppress(AttributeError):  # it is glibc's
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True
