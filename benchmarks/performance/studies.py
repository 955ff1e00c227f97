"""How long `report` takes on a thousand cells."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from samegraph.results.files import write_json
from tests.support.rows import cell, results

_BENCH = Path(__file__).resolve().parents[2] / "bench.py"
_RUNS = 3


def _seconds(flags: str, folder: Path) -> float:
    began, command = time.perf_counter(), [sys.executable, str(_BENCH), *flags.split()]
    subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
    return time.perf_counter() - began


def _report(flags: str, folder: Path) -> None:
    seconds = [_seconds(flags, folder) for _ in range(_RUNS)]
    print(f"| `{flags}` | {_RUNS} | {median(seconds):.1f} s | {max(seconds):.1f} s |", flush=True)


def _thousand_cells(path: Path) -> None:
    """Made up: four backends in each, with 24 rounds of 20 calls and 175 nodes."""
    rows = [
        row
        for model in range(20)
        for threads in (1, 2, 4, 8, 16)
        for batch in (2**power for power in range(10))
        for row in cell(
            {f"backend{n}": (1 + n / 4) * (3 + batch / threads) for n in range(4)},
            **{"rounds": 24, "calls": 20, "nodes": 175},
            **{"model": f"model{model}", "batch_size": batch, "threads": threads},
        )
    ]
    write_json(results(rows, is_sweep=True), path)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _thousand_cells(folder / "cells.json")
        print("| Flags | Runs | Median | Slowest |")
        _report("report cells.json --html r.html --markdown r.md --csv r.csv", folder)


if __name__ == "__main__":
    main()
