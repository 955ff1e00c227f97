"""The devices of this machine, found without a framework or any other dependency."""

import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from samegraph.errors import UsageError
from samegraph.names import choose
from samegraph.system.cuda_driver import driver_failure, gpus


@dataclass(frozen=True)
class Device:
    """A CPU or a GPU that programs can run on. Its `kind` is cpu, cuda or mps."""

    kind: str
    name: str
    index: int | None = None
    """The N of cuda:N, among the visible GPUs. None for other kinds."""
    capability: tuple[int, int] | None = None
    """An NVIDIA GPU's compute capability, as (major, minor)."""
    memory_bytes: int | None = None
    uuid: str | None = None
    cuda_version: tuple[int, int] | None = None
    """The newest CUDA version that its driver supports."""
    compute_mode: str = "default"
    """default; exclusive, if only one process may use it at a time; prohibited, if none may."""

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    def cuda_visible_devices(self) -> str:
        """The `CUDA_VISIBLE_DEVICES` under which a worker sees only this GPU, as number 0."""
        if self.index is None:
            return ""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible.split(",")[self.index].strip() if visible else str(self.index)


def all_devices() -> list[Device]:
    """This machine's CPU, followed by its GPUs."""
    return [_cpu(), *cuda_devices(), *_apple_gpus()]


def find_device(typed: str | None, elsewhere: list[Device] | None = None) -> Device:
    """The device that `--device` names, or by default the first usable NVIDIA GPU or the CPU.

    It is one of this machine's, unless `elsewhere` lists those of a cluster's node.
    """

    def of_kind(kind: str) -> list[Device]:
        if elsewhere:
            return [device for device in elsewhere if device.kind == kind]
        return {"cpu": lambda: [_cpu()], "cuda": cuda_devices, "mps": _apple_gpus}[kind]()

    if typed is None:
        usable = [gpu for gpu in of_kind("cuda") if gpu.compute_mode != "prohibited"]
        return (usable or of_kind("cpu"))[0]
    name, colon, number = typed.strip().partition(":")
    kind = "cuda" if name.lower() == "gpu" else choose("device", name, ["cpu", "cuda", "mps"])
    if colon and (kind != "cuda" or not re.fullmatch("[0-9]{1,4}", number)):
        raise UsageError(f"bad device {typed!r}; write cpu, mps or cuda:N")
    found = of_kind(kind)
    index = int(number or 0)
    if index < len(found):
        if found[index].compute_mode == "prohibited":
            raise UsageError(f"{found[index]} takes no processes: its compute mode is prohibited")
        return found[index]
    if found:
        machine = "a node" if elsewhere else "this machine"
        raise UsageError(f"no device {typed}: {machine} has {', '.join(map(str, found))}")
    if kind == "mps":
        lacking = "this is not an Apple-silicon Mac"
    else:
        lacking = (None if elsewhere else driver_failure()) or "no NVIDIA GPU was found"
    raise UsageError(f"no device {typed}: {lacking}; use --device cpu")


def cuda_devices() -> list[Device]:
    """This machine's visible NVIDIA GPUs."""
    return [Device("cuda", index=index, **gpu) for index, gpu in enumerate(gpus())]


def describe_gpu(device: Device) -> str:
    """Describe an NVIDIA GPU: its compute capability, memory, driver and compute mode."""
    capability = ".".join(map(str, device.capability or ()))
    cuda = ".".join(map(str, device.cuda_version or ()))
    facts = f"compute capability {capability}, {(device.memory_bytes or 0) / 2**30:.0f} GiB"
    mode = "" if device.compute_mode == "default" else f", {device.compute_mode} mode"
    return f"{facts}, driver for CUDA {cuda}{mode}"


def _apple_gpus() -> list[Device]:
    is_apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    return [Device("mps", f"{cpu_name()} GPU")] if is_apple_silicon else []


def _cpu() -> Device:
    return Device("cpu", cpu_name())


def cpu_name() -> str:
    """The processor's model name, or else its architecture."""
    if platform.system() == "Darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(query, capture_output=True, text=True).stdout.strip()
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*:\s*(.+)$", info.read_text(), re.M) if info.exists() else None
    return named[1] if named else platform.machine()
