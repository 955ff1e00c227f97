"""The time and memory that `verify` takes with nothing cached but the environments."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from samegraph.backends.catalogue import ALL
from samegraph.files.cache import cache_folder
from tests.support.models.networks import Network

_BENCH = Path(__file__).resolve().parents[2] / "bench.py"


def _peak_bytes(process: psutil.Process) -> int:
    """The kernel's own high-water mark, which no sampling can miss."""
    with suppress(OSError, StopIteration):
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])
    return 0


def _measure(label: str, model: str, folder: Path) -> None:
    cache = Path(tempfile.mkdtemp(dir=folder))
    (cache / "environments").symlink_to(cache_folder("environments"))
    command = [sys.executable, str(_BENCH), "verify", "--model", model, "--device", "cpu"]
    command += ["--backends", *ALL]
    variables, began, peak = os.environ | {"SAMEGRAPH_CACHE": str(cache)}, time.perf_counter(), 0
    with subprocess.Popen(command, env=variables, stdout=sys.stderr) as running:
        parent = psutil.Process(running.pid)
        while running.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, *map(_peak_bytes, [parent, *parent.children(recursive=True)]))
            time.sleep(0.25)
    seconds = time.perf_counter() - began
    print(f"| {label} | {running.returncode} | {seconds:.0f} s | {peak / 1e9:.1f} GB |", flush=True)


def _chain(nodes: int, path: Path) -> Path:
    """Residual blocks of five nodes."""
    network = Network(64)
    for _ in range(nodes // 5):
        shortcut = network.last
        network.add("LayerNormalization", network.weight(64, mean=1), network.weight(64))
        network.add("Gemm", network.weight(64, 64, deviation=0.1), network.weight(64)).add("Tanh")
        network.add("Mul", network.weight(64, deviation=0.01)).add("Add", shortcut)
    network.save(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=["resnet50", "500", "1500", "5000"],
        help="or a number of nodes",
    )
    print("| Model | Exit code | Time | Largest process |")
    with tempfile.TemporaryDirectory() as folder:
        for model in parser.parse_args().models:
            if model.isdigit():
                path = _chain(int(model), Path(folder) / f"{model}.onnx")
                _measure(f"A chain of {int(model):,} nodes", str(path), Path(folder))
            else:
                _measure(f"`{model}`", model, Path(folder))


if __name__ == "__main__":
    main()
