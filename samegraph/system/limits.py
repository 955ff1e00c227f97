"""How much of this machine a run may use, which in a container is less than it can see."""

import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The number of physical cores, limited by this process's affinity and CPU quota."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        # Count the distinct lists of siblings, since the hyper-threads of one core share a list.
        cpus = os.sched_getaffinity(0)
        files = {cpu: _CPUS / f"cpu{cpu}/topology/thread_siblings_list" for cpu in cpus}
        counts.append(len({_text(file) or cpu for cpu, file in files.items()}))
    if quota := cpu_quota():
        counts.append(max(1, math.floor(quota)))
    return min(counts)


def cpu_quota() -> float | None:
    """How many CPUs' worth of time a container allows, if it sets a limit."""
    quotas = []
    for group in _control_groups("cpu"):
        # Read [quota, period] from cgroups v2, or else v1. No limit is "max" in v2, and -1 in v1.
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            quotas.append(quota[0] / quota[1])
    return min(quotas, default=None)


def throttled_periods() -> int:
    """How often the kernel has paused this process's groups for using up their CPU quota."""
    statistics = "".join(_text(group / "cpu.stat") for group in _control_groups("cpu"))
    return sum(map(int, re.findall(r"^nr_throttled (\d+)$", statistics, re.M)))


def available_memory() -> int:
    """The bytes of host memory that are still available, within any container's limit."""
    amounts = [int(psutil.virtual_memory().available)]
    for group in _control_groups("memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        # Count only anonymous memory as used, since the kernel frees page cache on demand.
        used = re.search(r"^(?:anon|total_rss) (\d+)$", _text(group / "memory.stat"), re.M)
        if limit and used:
            amounts.append(limit[0] - int(used[1]))
    return min(amounts)


def allow_many_open_files() -> None:
    """Raise this process's limit on open files, since each memory-mapped tensor holds one."""
    with suppress(OSError, ValueError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def out_of_memory_kills() -> int | None:
    """How many processes the kernel has killed for memory. None if the kernel does not say."""
    count = re.search(r"^oom_kill (\d+)$", _text(Path("/proc/vmstat")), re.M)
    return int(count[1]) if count else None


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in cgroups v1 and v2."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        # A line of cgroups v2 names no controllers.
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / level for level in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"-?\d+", _text(path))]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
