"""The machine and the code that a run's numbers came from."""

import json
import os
import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy
import psutil

from samegraph.system.devices import Device, cpu_name
from samegraph.system.limits import cpu_quota, usable_cores
from samegraph.system.tuning import instruction_sets, tuning_variables
from samegraph.version import VERSION

_GPU_FIELDS = ("name", "capability", "memory_bytes", "cuda_version", "compute_mode")


def describe_machine(device: Device, threads: int) -> dict[str, Any]:
    """Describe the hardware and software, for the `environment` of the results.

    `frameworks` is filled in as workers start: each has its own CUDA, cuDNN and BLAS.
    """
    gpu = {name: getattr(device, name) for name in _GPU_FIELDS}
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "os": platform.platform(),
        "cpu": cpu_name(),
        "instruction_sets": instruction_sets(),
        "cpu_quota": cpu_quota(),
        "cores": {
            "physical": psutil.cpu_count(logical=False),
            "logical": os.cpu_count(),
            "usable": usable_cores(),
        },
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": None if device.kind == "cpu" else gpu,
        "driver": _nvidia_driver() if device.kind == "cuda" else None,
        "threads": threads,
        "variables": tuning_variables(),  # environment variables such as OMP_NUM_THREADS
        "python": platform.python_version(),
        "samegraph": VERSION,
        "commit": _commit(),
        # What runs the drift probe: a fixed matrix product that is timed in each round, to detect
        # changes in the machine's speed.
        "yardstick": f"numpy {numpy.__version__}",
        "frameworks": {},
    }


def _nvidia_driver() -> str | None:
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            version = str(pynvml.nvmlSystemGetDriverVersion())
            pynvml.nvmlShutdown()
            return version
    return None


def _commit() -> str | None:
    """samegraph's commit, from the checkout or from pip's record of a git URL. A wheel has none."""
    root = Path(__file__).resolve().parents[2]
    try:
        if (root / ".git").exists():
            # Exclude all tags, so that git prints the full hash, and "-dirty" after any edit.
            query = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            answer = subprocess.run(query, cwd=root, capture_output=True, text=True)
            return answer.stdout.strip() or None
        origin = json.loads(metadata.distribution("samegraph").read_text("direct_url.json") or "{}")
    except (OSError, metadata.PackageNotFoundError):
        return None
    return origin.get("vcs_info", {}).get("commit_id") or None
