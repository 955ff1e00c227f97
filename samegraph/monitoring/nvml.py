"""What NVML says of one GPU. Whatever it will not say is None."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from samegraph.system.devices import Device

# nvmlClocksEventReason bits. The others (idle, application and display clocks) are settings.
_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "heat",
    0x40: "heat",
    0x80: "power brake",
}


class NvmlGpu:
    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle

    def _ask(self, what: str, *arguments: Any) -> Any:
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{what}")(self._handle, *arguments)
        except Exception:  # which error an older driver gives depends on the bindings' release
            return None

    def readings(self) -> dict[str, float | None]:
        nvml, milliwatts, use = self._nvml, self._ask("PowerUsage"), self._ask("UtilizationRates")
        return {
            "watts": milliwatts / 1000 if milliwatts else None,
            "utilisation": None if use is None else use.gpu / 100,
            "clock_mhz": self._ask("ClockInfo", nvml.NVML_CLOCK_SM),
            "memory_clock_mhz": self._ask("ClockInfo", nvml.NVML_CLOCK_MEM),
            "celsius": self._ask("Temperature", nvml.NVML_TEMPERATURE_GPU),
            "throttle_bits": self._ask("CurrentClocksThrottleReasons"),
        }

    def free_bytes(self) -> int | None:
        memory = self._ask("MemoryInfo")
        return None if memory is None else int(memory.free)

    def throttle_reasons(self) -> list[str]:
        return throttles(self._ask("CurrentClocksThrottleReasons") or 0)

    def joules(self) -> float | None:
        millijoules = self._ask("TotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1000

    def processes(self) -> dict[int, int | None]:
        """The bytes that each holds, by its id on the host, which a container does not see."""
        return {x.pid: x.usedGpuMemory for x in self._ask("ComputeRunningProcesses") or ()}


def throttles(bits: int) -> list[str]:
    return list(dict.fromkeys(reason for bit, reason in _THROTTLES.items() if bits & bit))


@contextmanager
def open_gpu(device: Device) -> Iterator[NvmlGpu | None]:
    """Found by its UUID, since NVML numbers cards its own way and ignores CUDA_VISIBLE_DEVICES."""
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
    """Those of the devices that NVML finds."""
    with ExitStack() as opened:
        gpus = [opened.enter_context(open_gpu(device)) for device in devices]
        yield [gpu for gpu in gpus if gpu]
