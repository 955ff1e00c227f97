"""Asks NVIDIA's driver about the GPUs. Standard library only.

Each of the driver's functions returns an error code, which is 0 on success.
"""

import ctypes
from typing import Any
from uuid import UUID

GPU_IS_BUSY = "another process holds the GPU, which is in exclusive mode"
# CUdevice_attribute, CUcomputemode and CUresult in cuda.h
_COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 20, 75, 76
_COMPUTE_MODES = {0: "default", 2: "prohibited", 3: "exclusive"}
_STUB_LIBRARY, _BUSY, _NO_DEVICE = 34, 46, 100


def gpus() -> list[dict[str, Any]]:
    """Describe each visible GPU, as keyword arguments for `Device`.

    They are in CUDA's order, which the frameworks use but NVML does not.
    """
    driver = _driver()
    count = ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):
        return []
    return [_gpu(driver, index) for index in range(count.value)]


def driver_failure() -> str | None:
    """Why an installed driver does not start. None if it starts, or there is no driver or GPU."""
    driver = _driver()
    if driver is None or (code := driver.cuInit(0)) in (0, _STUB_LIBRARY, _NO_DEVICE):
        return None
    text = ctypes.c_char_p()
    driver.cuGetErrorString(code, ctypes.pointer(text))
    reason = text.value.decode() if text.value else "unknown error"
    return f"NVIDIA's driver does not start (CUDA error {code}: {reason})"


def is_busy() -> bool:
    """Whether another process holds the first visible GPU in exclusive mode."""
    driver = _driver()
    context = ctypes.c_void_p()
    if driver is None or driver.cuInit(0):
        return False
    return bool(driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), 0) == _BUSY)


def free_share() -> float | None:
    """The share of the first visible GPU's memory that is free.

    Call it only in a process that already uses the GPU, since it retains a CUDA context.
    """
    driver = _driver()
    context = ctypes.c_void_p()
    if driver is None or driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), 0):
        return None
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuCtxPushCurrent_v2(context)
    has_failed = driver.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total))
    driver.cuCtxPopCurrent_v2(ctypes.pointer(context))
    return None if has_failed else free.value / total.value


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _gpu(driver: ctypes.CDLL, index: int) -> dict[str, Any]:
    handle = ctypes.c_int()
    driver.cuDeviceGet(ctypes.pointer(handle), index)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.pointer(value), number, handle)
        return value.value

    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    memory, version = ctypes.c_size_t(), ctypes.c_int()
    driver.cuDeviceGetName(name, len(name), handle)
    driver.cuDeviceTotalMem_v2(ctypes.pointer(memory), handle)
    driver.cuDriverGetVersion(ctypes.pointer(version))
    has_uuid = not driver.cuDeviceGetUuid(identity, handle)
    return {
        "name": name.value.decode(),
        "capability": (attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)),
        "memory_bytes": memory.value,
        "uuid": f"GPU-{UUID(bytes=identity.raw)}" if has_uuid else None,
        "cuda_version": (version.value // 1000, version.value % 1000 // 10),
        "compute_mode": _COMPUTE_MODES.get(attribute(_COMPUTE_MODE), "exclusive"),
    }
