"""The devices of this machine, found without a framework or any other dependency."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

from samegraph.errors import UsageError
from samegraph.names import choose

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute in cuda.h


@dataclass(frozen=True)
class Device:
    kind: str
    name: str
    index: int | None = None
    capability: tuple[int, int] | None = None
    memory_bytes: int | None = None
    uuid: str | None = None

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    def cuda_visible_devices(self) -> str:
        """What hides every other card from a worker, which then calls this one number 0."""
        if self.index is None:
            return ""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible.split(",")[self.index].strip() if visible else str(self.index)


def all_devices() -> list[Device]:
    return [_cpu(), *cuda_devices(), *_apple_gpus()]


def find_device(typed: str | None, elsewhere: list[Device] | None = None) -> Device:
    """Among this machine's, or those of a cluster's node."""

    def of_kind(kind: str) -> list[Device]:
        if elsewhere:
            return [device for device in elsewhere if device.kind == kind]
        return {"cpu": lambda: [_cpu()], "cuda": cuda_devices, "mps": _apple_gpus}[kind]()

    if typed is None:
        return (of_kind("cuda") or of_kind("cpu"))[0]
    name, colon, number = typed.strip().partition(":")
    kind = "cuda" if name.lower() == "gpu" else choose("device", name, ["cpu", "cuda", "mps"])
    if colon and (kind != "cuda" or not re.fullmatch("[0-9]{1,4}", number)):
        raise UsageError(f"bad device {typed!r}; write cpu, mps or cuda:N")
    found, index = of_kind(kind), int(number or 0)
    if index < len(found):
        return found[index]
    if found:
        machine = "a node" if elsewhere else "this machine"
        raise UsageError(f"no device {typed}: {machine} has {', '.join(map(str, found))}")
    lacking = "this is not an Apple-silicon Mac" if kind == "mps" else "no NVIDIA GPU was found"
    raise UsageError(f"no device {typed}: {lacking}; use --device cpu")


def cuda_devices() -> list[Device]:
    """Ask the driver itself: unlike NVML, it numbers cards as the frameworks will."""
    driver = _cuda_driver()
    count = ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):
        return []
    return [_cuda_device(driver, index) for index in range(count.value)]


def card_memory() -> tuple[int, int] | None:
    """Free and total bytes of the first visible card, for a process that already uses it."""
    driver, context = _cuda_driver(), ctypes.c_void_p()
    if driver is None or driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), 0):
        return None
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuCtxPushCurrent_v2(context)
    has_failed = driver.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total))
    driver.cuCtxPopCurrent_v2(ctypes.pointer(context))
    return None if has_failed else (free.value, total.value)


def _cuda_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _cuda_device(driver: ctypes.CDLL, index: int) -> Device:
    handle, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.pointer(handle), index)
    driver.cuDeviceGetName(name, len(name), handle)
    driver.cuDeviceGetAttribute(ctypes.pointer(major), _CAPABILITY_MAJOR, handle)
    driver.cuDeviceGetAttribute(ctypes.pointer(minor), _CAPABILITY_MINOR, handle)
    driver.cuDeviceTotalMem_v2(ctypes.pointer(memory), handle)
    identity = ctypes.create_string_buffer(16)
    has_uuid = not driver.cuDeviceGetUuid(identity, handle)
    uuid = f"GPU-{UUID(bytes=identity.raw)}" if has_uuid else None
    capability = major.value, minor.value
    return Device("cuda", name.value.decode(), index, capability, memory.value, uuid)


def _apple_gpus() -> list[Device]:
    is_apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    return [Device("mps", f"{cpu_name()} GPU")] if is_apple_silicon else []


def _cpu() -> Device:
    return Device("cpu", cpu_name())


def cpu_name() -> str:
    if platform.system() == "Darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(query, capture_output=True, text=True).stdout.strip()
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*:\s*(.+)$", info.read_text(), re.M) if info.exists() else None
    return named[1] if named else platform.machine()
