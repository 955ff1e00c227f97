"""Whether the intervals are honest: a backend against itself, and against itself made 10% slower.

Each trial is a whole run, with fresh workers, the default rounds and the same network.
"""

import argparse
from statistics import median

import samegraph
from samegraph.backends.catalogue import ALL, BACKENDS
from tests.support.planted import planted_backends


def _trial(model: str, backend: str) -> list[samegraph.Phase]:
    backends = [backend, backend, f"{backend}+slow"]
    results = samegraph.benchmark(model, backends=backends, mode="infer", no_verify=True)
    if not results.ok:
        raise RuntimeError([row.reason for row in results.rows])
    return [(row.phases or {})["inference"] for row in results.rows[1:]]


def _report(name: str, phases: tuple[samegraph.Phase, ...]) -> None:
    intervals = [phase.ratio_ci for phase in phases if phase.ratio_ci]
    covering = sum(low <= 1 <= high for low, high in intervals)
    above = sum(low > 1 for low, _ in intervals)
    ratio = median(phase.ratio for phase in phases if phase.ratio)
    width = median(high - low for low, high in intervals)
    print(f"| {name} | {len(intervals)} | {covering} | {above} | {ratio:.3f} | {width:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="lenet")
    parser.add_argument("--backend", default="onnxruntime", choices=ALL)
    parser.add_argument("--trials", type=int, default=40)
    options = parser.parse_args()
    BACKENDS.update(planted_backends())
    trials = [_trial(options.model, options.backend) for _ in range(options.trials)]
    same, slowed = zip(*trials, strict=True)
    print("| Against | Trials | Covers 1 | Lies above 1 | Median ratio | Median width |")
    _report("itself", same)
    _report("itself, 10% slower", slowed)


if __name__ == "__main__":
    main()
