"""How long the commands that run no model take, from the start of Python."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from samegraph.environments.checkout import users_python

_BENCH = Path(__file__).resolve().parents[2] / "bench.py"
_RUNS = 20


def _seconds(flags: str, expected_code: int) -> float:
    began = time.perf_counter()
    done = subprocess.run([users_python(), _BENCH, *flags.split()], capture_output=True, text=True)
    if done.returncode != expected_code:
        sys.exit(f"bench.py {flags} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - began


def _report(flags: str, expected_code: int = 0) -> None:
    _seconds(flags, expected_code)  # creates .venv if it is missing
    seconds = [_seconds(flags, expected_code) for _ in range(_RUNS)]
    print(f"| `{flags}` | {_RUNS} | {median(seconds):.2f} s | {max(seconds):.2f} s |", flush=True)


def main() -> None:
    print("| Flags | Runs | Median | Slowest |")
    _report("--help")
    _report("list models")
    _report("--model googlenet --device cuda:99", expected_code=2)


if __name__ == "__main__":
    main()
