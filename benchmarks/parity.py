"""Every network through the gate on every backend, and a planted fault that must fail it."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import samegraph
from samegraph.plugins import load_plugin
from samegraph.workers.backends import ALL


def _matrix(models: list[str]) -> bool:
    print("| Network | Mode | Passed | Nodes: nearest to its bound | Whole program: the same |")
    is_sound = True
    for model in models:
        results = samegraph.verify(model)
        is_sound &= all(row.status == "ok" for row in results.rows)
        for mode in ("infer", "train"):
            rows = [row for row in results.rows if row.mode == mode]
            passed = [row for row in rows if row.status == "ok"]
            nearest = " | ".join(_nearest(passed, part) for part in ("nodes", "program"))
            print(f"| `{model}` | {mode} | {len(passed)} of {len(rows)} | {nearest} |", flush=True)
        for row in results.rows:
            if row.status != "ok":
                print(f"{model}, {row.label} ({row.mode}): {row.reason}", file=sys.stderr)
    return is_sound


def _nearest(rows: list[samegraph.Row], part: str) -> str:
    margins = [row.parity.margins[part] for row in rows]
    margin = max(margins, key=lambda each: each["error"] / each["allowed"], default=None)
    return "{error:.1e} of {allowed:.1e}".format(**margin) if margin else ""


def _planted(model: str) -> bool:
    backends = ",".join(f"{name}+weight-gradient" for name in ALL)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results.json"
        command = [sys.executable, "-m", "tests.support.planted", "--model", model]
        flags = ["--backends", backends, "--mode", "train", "--rounds", "1", "--json", str(path)]
        code = subprocess.run([*command, *flags], capture_output=True).returncode
        rows = samegraph.load_results(path).rows
    ranked = sum(phase.rank is not None for row in rows for phase in (row.phases or {}).values())
    print(f"\nOne weight gradient of {model} times 1.001: exit code {code}, {ranked} times ranked")
    for row in rows:
        print(f"{row.label}: {row.status}: {row.reason}")
    return code == 1 and not ranked and all(row.status == "mismatch" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(load_plugin("zoo.catalogue").NETWORKS))
    outcomes = [_matrix(parser.parse_args().models), _planted("googlenet")]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
