"""How long the commands take, from the start of Python, with environments and export cached."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from samegraph.environments.checkout import users_python

_BENCH = Path(__file__).resolve().parents[2] / "bench.py"
_MAIN = "--model googlenet"


def _run(flags: str, expected_code: int = 0) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run([users_python(), _BENCH, *flags.split()], capture_output=True, text=True)
    if done.returncode != expected_code:
        sys.exit(f"bench.py {flags} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - began, done.stdout


def _report(flags: str, times: int, expected_code: int = 0) -> str:
    seconds, outputs = zip(*(_run(flags, expected_code) for _ in range(times)), strict=True)
    print(f"| `{flags}` | {times} | {median(seconds):.2f} s | {max(seconds):.2f} s |", flush=True)
    return str(outputs[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of the main command")
    runs = parser.parse_args().runs
    _run(f"{_MAIN} --rounds 1")  # fills the caches
    print("| Flags | Runs | Median | Slowest |")
    _report("--help", 20)
    _report("list models", 20)
    _report(f"{_MAIN} --device cuda:99", 20, expected_code=2)
    table = _report(f"{_MAIN} --reverify", runs)
    _report(_MAIN, 1)
    print(f"\n{table}")


if __name__ == "__main__":
    main()
