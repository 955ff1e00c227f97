"""Stands in for NVIDIA's management library."""

from types import SimpleNamespace

from samegraph.system.devices import Device

GPU = Device("cuda", "H100", 0, uuid="GPU-b")


class NvmlError(Exception):
    pass


def fake_nvml():
    """Two GPUs, of which only GPU-b draws 300 W. It cannot tell its temperature."""

    def unsupported(*_):
        raise NvmlError

    return SimpleNamespace(
        NVMLError=NvmlError,
        NVML_CLOCK_SM=1,
        NVML_CLOCK_MEM=2,
        NVML_TEMPERATURE_GPU=0,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetHandleByUUID=["GPU-a", "GPU-b"].index,
        nvmlDeviceGetPowerUsage=[50_000, 300_000].__getitem__,
        nvmlDeviceGetTotalEnergyConsumption=lambda _: 0,
        nvmlDeviceGetUtilizationRates=lambda _: SimpleNamespace(gpu=90),
        nvmlDeviceGetClockInfo=lambda _, kind: 1000 * kind,
        nvmlDeviceGetTemperature=unsupported,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda _: 0x5,
        nvmlDeviceGetComputeRunningProcesses=lambda _: [SimpleNamespace(pid=7, usedGpuMemory=99)],
    )
