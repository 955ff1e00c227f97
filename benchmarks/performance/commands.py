"""How long the commands that run no model take, from the start of Python."""

import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from statistics import median

from samegraph.environments.checkout import users_python
from samegraph.results.files import write_json
from tests.support.rows import cell, results

_BENCH = Path(__file__).resolve().parents[2] / "bench.py"


def _seconds(flags: str, expected_code: int) -> float:
    began = time.perf_counter()
    done = subprocess.run([users_python(), _BENCH, *flags.split()], capture_output=True, text=True)
    if done.returncode != expected_code:
        sys.exit(f"bench.py {flags} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - began


def _report(flags: str, runs: int = 20, expected_code: int = 0) -> None:
    _seconds(flags, expected_code)  # creates .venv if it is missing
    seconds = [_seconds(flags, expected_code) for _ in range(runs)]
    print(f"| `{flags}` | {runs} | {median(seconds):.2f} s | {max(seconds):.2f} s |", flush=True)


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
    print("| Flags | Runs | Median | Slowest |")
    _report("--help")
    _report("list models")
    _report("--model googlenet --device cuda:99", expected_code=2)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        _thousand_cells(Path("cells.json"))
        _report("report cells.json --html r.html --markdown r.md --csv r.csv", runs=3)


if __name__ == "__main__":
    main()
