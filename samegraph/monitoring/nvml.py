"""Reads a GPU's state through NVML. A reading that is unavailable is None."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from samegraph.system.devices import Device

# The nvmlClocksEventReason bits that mean throttling. The bits for idle, application and display
# clocks are left out, since they only reflect settings.
_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "heat",
    0x40: "heat",
    0x80: "power brake",
}


class NvmlGpu:
    """One GPU's NVML handle."""

    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle

    def _query(self, what: str, *arguments: Any) -> Any:
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{what}")(self._handle, *arguments)
        except Exception:
            # Catch any error: which one an older driver gives depends on pynvml's release.
            return None

    def readings(self) -> dict[str, float | None]:
        """The current power, utilisation, clocks, temperature and throttle bits."""
        milliwatts = self._query("PowerUsage")
        use = self._query("UtilizationRates")
        return {
            "watts": milliwatts / 1000 if milliwatts else None,
            "utilisation": None if use is None else use.gpu / 100,
            "clock_mhz": self._query("ClockInfo", self._nvml.NVML_CLOCK_SM),
            "memory_clock_mhz": self._query("ClockInfo", self._nvml.NVML_CLOCK_MEM),
            "celsius": self._query("Temperature", self._nvml.NVML_TEMPERATURE_GPU),
            "throttle_bits": self._query("CurrentClocksThrottleReasons"),
        }

    def free_bytes(self) -> int | None:
        """The GPU's free memory."""
        memory = self._query("MemoryInfo")
        return None if memory is None else int(memory.free)

    def throttle_reasons(self) -> list[str]:
        """Why the GPU is throttled now, if it is."""
        return throttles(self._query("CurrentClocksThrottleReasons") or 0)

    def joules(self) -> float | None:
        """The energy used since the driver was loaded."""
        millijoules = self._query("TotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1000

    def processes(self) -> dict[int, int | None]:
        """Each process's GPU memory in bytes, by its PID on the host (not in a container)."""
        return {x.pid: x.usedGpuMemory for x in self._query("ComputeRunningProcesses") or ()}


def throttles(bits: int) -> list[str]:
    """The names of the reasons in NVML's throttle bit mask."""
    return list(dict.fromkeys(reason for bit, reason in _THROTTLES.items() if bits & bit))


@contextmanager
def open_gpu(device: Device) -> Iterator[NvmlGpu | None]:
    """Open the device in NVML, or yield None if NVML does not find it.

    It is found by UUID, since NVML numbers GPUs its own way and ignores CUDA_VISIBLE_DEVICES.
    """
    gpu = None
    if device.uuid:
        with suppress(ImportError):
            import pynvml

            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                gpu = NvmlGpu(pynvml, pynvml.nvmlDeviceGetHandleByUUID(device.uuid))
    try:
        yield gpu
    finally:
        if gpu:
            pynvml.nvmlShutdown()


@contextmanager
def open_gpus(devices: Sequence[Device]) -> Iterator[list[NvmlGpu]]:
    """Open those of the devices that NVML finds."""
    with ExitStack() as opened:
        gpus = [opened.enter_context(open_gpu(device)) for device in devices]
        yield [gpu for gpu in gpus if gpu]
