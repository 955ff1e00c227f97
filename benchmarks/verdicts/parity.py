"""A fault planted in each converter, which must keep it out of the ranking."""

import subprocess
import sys
import tempfile
from pathlib import Path

import samegraph
from samegraph.backends.catalogue import ALL
from samegraph.enums import Status


def _planted(model: str) -> bool:
    backends = ",".join(f"{name}+weight-gradient" for name in ALL)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results.json"
        command = [sys.executable, "-m", "tests.support.planted", "--model", model]
        flags = ["--backends", backends, "--mode", "train", "--rounds", "1", "--json", str(path)]
        code = subprocess.run([*command, *flags], capture_output=True).returncode
        rows = samegraph.load_results(path).rows
    ranked = sum(phase.rank is not None for row in rows for phase in (row.phases or {}).values())
    print(f"One weight gradient of {model} times 1.001: exit code {code}, {ranked} times ranked")
    for row in rows:
        print(f"{row.label}: {row.status}: {row.reason}")
    return code == 1 and not ranked and all(row.status == Status.MISMATCH for row in rows)


if __name__ == "__main__":
    sys.exit(0 if _planted("googlenet") else 1)
