"""How often `compare` raises an alarm between runs that are alike, and after a 30% slowdown."""

import argparse
from statistics import median

import samegraph
from samegraph.backends.catalogue import BACKENDS
from samegraph.reports.changes import changes_between
from tests.support.planted import planted_backends

_THRESHOLD = 0.1


def _run(model: str, backend: str) -> samegraph.RunResults:
    results = samegraph.benchmark(model, backends=backend, mode="infer", device="cpu")
    results.rows[0].label = "onnxruntime"
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="lenet")
    parser.add_argument("--pairs", type=int, default=20)
    options = parser.parse_args()
    BACKENDS.update(planted_backends())
    # All old runs come first, so that the machine has minutes in which to drift.
    old = [_run(options.model, "onnxruntime") for _ in range(options.pairs)]
    print("| New run | Pairs | Alarms | Measured ratios | Median width of the interval |")
    for name, backend in (("Unchanged", "onnxruntime"), ("30% slower", "onnxruntime+slower")):
        changes = [changes_between(run, _run(options.model, backend)).found[0] for run in old]
        alarms = sum(change.exceeds(_THRESHOLD) for change in changes)
        ratios = [change.ratio.value for change in changes]
        width = median(x[1] - x[0] for change in changes if (x := change.ratio.interval))
        span = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {len(changes)} | {alarms} | {span} | {width:.2f} |", flush=True)


if __name__ == "__main__":
    main()
