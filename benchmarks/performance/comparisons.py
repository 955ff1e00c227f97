"""How often `compare` catches a slowdown, and how often it raises a false alarm.

`models` compares two ONNX files at a 5% threshold: 10 identical blocks against 11, and against 10.
`files` compares the result files of separate runs, with and without a planted 30% slowdown.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

import samegraph
from samegraph.backends.catalogue import BACKENDS
from samegraph.enums import SpeedVerdict
from samegraph.files.cache import cache_folder
from samegraph.results.comparison import SpeedChange
from samegraph.results.files import write_json
from tests.support.commands import BENCH
from tests.support.models.stacks import save_stack
from tests.support.planted import planted_backends

_COLUMNS = f"Trials | {' | '.join(SpeedVerdict)} | Median ratio | Ratios | Median width"


def _only_change(results: samegraph.Results) -> SpeedChange:
    assert results.comparison, results
    assert not results.comparison.failures, results
    (change,) = results.comparison.speed
    return change


def _summary(changes: list[SpeedChange]) -> str:
    counts = Counter(change.verdict for change in changes)
    ratios = [change.ratio for change in changes]
    width = median(x[1] - x[0] for change in changes if (x := change.ratio_ci))
    cells = [len(changes), *(counts[verdict] for verdict in SpeedVerdict), f"{median(ratios):.3f}"]
    cells += [f"{min(ratios):.3f} to {max(ratios):.3f}", f"{width:.3f}"]
    return " | ".join(map(str, cells))


def _trial(old: Path, new: Path, seed: int) -> tuple[SpeedChange, float]:
    """Run the command with no cached verdicts. Returns its finding, and its wall time."""
    with tempfile.TemporaryDirectory() as name:
        cache, output = Path(name), Path(name, "comparison.json")
        (cache / "environments").symlink_to(cache_folder("environments"))
        flags = ["--threshold", "5%", "--device", "cpu", "--seed", str(seed), "--json", str(output)]
        command = [*BENCH, "compare", str(old), str(new), *flags]
        began = time.perf_counter()
        done = subprocess.run(
            command, env=os.environ | {"SAMEGRAPH_CACHE": name}, capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
        assert output.exists(), done.stderr
        change = _only_change(samegraph.load_results(output))
    print(f"{new.stem}: {change.verdict}, {change.ratio:.3f}, {seconds:.0f} s", file=sys.stderr)
    return change, seconds


def _measure_models(folder: Path, trials: int) -> None:
    old = save_stack(folder / "old.onnx", 10)
    print(f"| New model | {_COLUMNS} | Median time | Longest time |")
    for name, blocks, count in (("10% slower", 11, trials), ("Unchanged", 10, 2 * trials)):
        new = save_stack(folder / f"{blocks}-blocks.onnx", blocks)
        changes, seconds = zip(*(_trial(old, new, seed) for seed in range(count)), strict=True)
        times = f"{median(seconds):.0f} s | {max(seconds):.0f} s"
        print(f"| {name} | {_summary([*changes])} | {times} |", flush=True)


def _stored_run(model: str, backend: str, path: Path) -> Path:
    results = samegraph.benchmark(model, backends=backend, mode="infer", device="cpu")
    results.rows[0].label = "onnxruntime"
    write_json(results, path)
    return path


def _measure_files(folder: Path, trials: int, model: str) -> None:
    BACKENDS.update(planted_backends())
    # All old runs come first, so that the machine has minutes in which to drift.
    olds = [_stored_run(model, "onnxruntime", folder / f"{n}.json") for n in range(trials)]
    print(f"| New run | {_COLUMNS} | Exit 3 |")
    for name, backend in (("Unchanged", "onnxruntime"), ("30% slower", "onnxruntime+slower")):
        new = folder / "new.json"
        found = [samegraph.compare(old, _stored_run(model, backend, new)) for old in olds]
        undecided = sum(results.exit_code == 3 for results in found)
        print(f"| {name} | {_summary([*map(_only_change, found)])} | {undecided} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("models", "files"), default="models")
    parser.add_argument(
        "--trials", type=int, default=20, help="twice as many for two unchanged models"
    )
    parser.add_argument("--model", default="lenet", help="the model that `files` runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.what == "models":
            _measure_models(Path(name), options.trials)
        else:
            _measure_files(Path(name), options.trials, options.model)


if __name__ == "__main__":
    main()
