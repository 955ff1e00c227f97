"""Whether the intervals and ranks are honest: one backend against copies of itself.

Each trial is a whole run, with fresh workers, the default rounds and the same network.
"""

import argparse
import multiprocessing
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import samegraph
from samegraph.backends.catalogue import ALL

# The mean lengths, in seconds, of the neighbour's busy and idle periods.
_BUSY_SECONDS, _IDLE_SECONDS = 0.3, 0.6


def _phases(model: str, backend: str, copies: int) -> list[samegraph.Phase]:
    results = samegraph.benchmark(model, backends=[backend] * copies, mode="infer", no_verify=True)
    if not results.ok:
        raise RuntimeError([row.reason for row in results.rows])
    return [(row.phases or {})["inference"] for row in results.rows]


def _take_a_core_in_bursts() -> None:
    draw = random.Random(0)
    while True:
        end = time.monotonic() + draw.expovariate(1 / _BUSY_SECONDS)
        while time.monotonic() < end:
            pass
        time.sleep(draw.expovariate(1 / _IDLE_SECONDS))


@contextmanager
def _bursty_neighbour() -> Iterator[None]:
    neighbour = multiprocessing.Process(target=_take_a_core_in_bursts, daemon=True)
    neighbour.start()
    try:
        yield
    finally:
        neighbour.kill()


def _report_pairs(name: str, options: argparse.Namespace) -> None:
    phases = [_phases(options.model, options.backend, 2)[1] for _ in range(options.trials)]
    intervals = [phase.ratio_ci for phase in phases if phase.ratio_ci]
    covering = sum(low <= 1 <= high for low, high in intervals)
    width = median(high - low for low, high in intervals)
    print(f"| {name} | {len(intervals)} | {covering} | {width:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="lenet")
    parser.add_argument("--backend", default="onnxruntime", choices=ALL)
    parser.add_argument("--trials", type=int, default=40, help="of two copies")
    parser.add_argument("--tables", type=int, default=20, help="of eight copies")
    options = parser.parse_args()
    if options.trials:
        print("| Machine | Trials | Interval covers 1 | Median width |")
        _report_pairs("Otherwise idle", options)
        with _bursty_neighbour():
            _report_pairs("With a bursty neighbour", options)
    tables = [_phases(options.model, options.backend, 8) for _ in range(options.tables)]
    ordered = sum(any(phase.rank != 1 for phase in table) for table in tables)
    print(f"Eight copies got an order in {ordered} of {len(tables)} tables.")


if __name__ == "__main__":
    main()
