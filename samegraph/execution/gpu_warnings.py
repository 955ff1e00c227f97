"""Warns of a GPU whose state distorts the results."""

from collections.abc import Iterable

from samegraph.monitoring.nvml import open_gpus
from samegraph.results.records import RunResults
from samegraph.system.devices import Device


def warn_of_throttling(results: RunResults, label: str, reasons: Iterable[str]) -> None:
    """Add a warning if there is any reason why the GPU lowered its clocks under this backend."""
    if listed := ", ".join(dict.fromkeys(reasons)):
        results.warn(f"The GPU was throttled under {label}: {listed}.")


def warn_of_other_gpu_processes(results: RunResults, devices: list[Device]) -> None:
    """Add a warning for each GPU that some process is using.

    Call it before any worker starts: in a container, process ids do not tell ours apart.
    """
    with open_gpus(devices) as gpus:
        for gpu in gpus:
            if pids := ", ".join(map(str, sorted(gpu.processes()))):
                results.warn(f"Other processes are using the GPU ({pids}), which distorts results.")
