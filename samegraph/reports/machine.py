"""The machine and the code that a run's numbers came from."""

import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy
import psutil

import samegraph
from samegraph.devices import Device, cpu_name
from samegraph.limits import usable_cores


def describe_machine(device: Device, threads: int) -> dict[str, Any]:
    """`frameworks` is filled in as workers start: each has its own CUDA, cuDNN and BLAS."""
    gpu = {
        "name": device.name,
        "capability": device.capability,
        "memory_bytes": device.memory_bytes,
    }
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "os": platform.platform(),
        "cpu": cpu_name(),
        "cores": {
            "physical": psutil.cpu_count(logical=False),
            "logical": os.cpu_count(),
            "usable": usable_cores(),
        },
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": None if device.kind == "cpu" else gpu,
        "driver": _nvidia_driver() if device.kind == "cuda" else None,
        "threads": threads,
        "python": platform.python_version(),
        "samegraph": samegraph.__version__,
        "commit": _commit(),
        "yardstick": f"numpy {numpy.__version__}",
        "frameworks": {},
    }


def machine_differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """In the hardware, as far as results record it."""
    ours, theirs = _hardware(first), _hardware(second)
    return [
        f"{name} {ours[name]} and {theirs[name]}" for name in ours if ours[name] != theirs[name]
    ]


def _hardware(environment: dict[str, Any]) -> dict[str, Any]:
    return {
        "CPU": environment.get("cpu"),
        "cores": environment.get("cores", {}).get("usable"),
        "GiB of memory": round(environment.get("memory_bytes", 0) / 2**30),
        "GPU": (environment.get("gpu") or {}).get("name"),
    }


def _nvidia_driver() -> str | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        version = str(pynvml.nvmlSystemGetDriverVersion())
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    return version


def _commit() -> str | None:
    """From the checkout, or from pip's record of a git URL. A wheel has none."""
    root = Path(samegraph.__file__).resolve().parent.parent
    try:
        if (root / ".git").exists():
            query = [
                "git",
                "-C",
                str(root),
                "describe",
                "--always",
                "--dirty",
                "--abbrev=40",
                "--exclude=*",
            ]
            return subprocess.run(query, capture_output=True, text=True).stdout.strip() or None
        origin = json.loads(metadata.distribution("samegraph").read_text("direct_url.json") or "{}")
    except (OSError, metadata.PackageNotFoundError):
        return None
    return origin.get("vcs_info", {}).get("commit_id") or None
