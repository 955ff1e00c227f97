"""Counts how often `bisect` finds a slowdown that is planted in a random release."""

import argparse
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import samegraph
from tests.support.released_engine import write_backend, write_release

_RELEASES = [f"1.{minor}" for minor in range(6)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--slowdown", type=float, default=1.25)
    options = parser.parse_args()
    found = 0
    with tempfile.TemporaryDirectory() as folder:
        write_backend(Path(folder))
        sys.path.append(folder)
        os.environ["PIP_FIND_LINKS"] = folder
        print("| Planted in | Found | Ratio | Time |")
        for trial in range(options.trials):
            first_slow = random.Random(trial).randrange(1, len(_RELEASES))
            for index, release in enumerate(_RELEASES):
                slowdown = options.slowdown if index >= first_slow else 1
                write_release(Path(folder), release, slowdown=slowdown)
            began = time.monotonic()
            backends = f"tiny@{_RELEASES[0]}..{_RELEASES[-1]}"
            results = samegraph.bisect("mlp_small", backends=backends, threshold="10%", threads=1)
            answer = results.bisect
            assert answer is not None
            found += (
                results.ok and answer.first_bad == _RELEASES[first_slow] and not answer.fixed_in
            )
            ratio = next((x.ratio for x in answer.trials if x.release == answer.first_bad), None)
            cells = [_RELEASES[first_slow], answer.first_bad, ratio and f"{ratio:.2f}"]
            print("", *cells, f"{time.monotonic() - began:.0f} s |", sep=" | ", flush=True)
    print(f"Found in {found} of {options.trials} trials")


if __name__ == "__main__":
    main()
