"""This checkout beside another, such as the last release, in alternating runs of one command.

It compares the whole time, the time outside the timed calls, and the width of the intervals.
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

from samegraph.environments.checkout import ROOT, users_python
from samegraph.files.cache import cache_folder
from samegraph.stats.intervals import paired_ratio

_MAIN = "--model googlenet --backends pytorch,tensorflow,mxnet,onnxruntime"


@dataclass
class _Run:
    seconds: float
    untimed_seconds: float
    width: float
    """The geometric mean of the log widths of all the ratios' intervals."""


def _run(checkout: Path, flags: str, cache: Path, keeps_verdicts: bool) -> _Run:
    if not keeps_verdicts:
        for file in (*cache.glob("verdicts/*"), *cache.glob("layouts/*")):
            file.unlink()
    out = cache / "results.json"
    command = [users_python(), str(checkout / "bench.py"), *flags.split(), "--json", str(out)]
    began = time.perf_counter()
    variables = os.environ | {"SAMEGRAPH_CACHE": str(cache)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # so that both checkouts have bytecode
    subprocess.run(command, env=variables, capture_output=True, check=True)
    seconds = time.perf_counter() - began
    rows = json.loads(out.read_text())["results"]
    out.unlink()
    # Forward and backward may be timed within an iteration, so this counts whole steps only.
    steps = [x for row in rows for name, x in row["phases"].items() if name.startswith("i")]
    timed_ms = sum(sum(samples) for phase in steps for samples in phase["samples_ms"])
    ends = [x["ratio_ci"] for row in rows[1:] for x in row["phases"].values() if x["ratio"] != 1]
    width = geometric_mean(math.log(high / low) for low, high in ends)
    return _Run(seconds, seconds - timed_ms / 1000, width)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout's folder")
    parser.add_argument("--flags", default=_MAIN)
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--uncached", action="store_true", help="forget verdicts and layouts")
    options = parser.parse_args()
    runs: dict[Path, list[_Run]] = {options.other.resolve(): [], ROOT: []}
    with tempfile.TemporaryDirectory() as folder:
        caches = {checkout: Path(folder, str(index)) for index, checkout in enumerate(runs)}
        for checkout, cache in caches.items():
            cache.mkdir()
            (cache / "environments").symlink_to(cache_folder("environments"))
            _run(checkout, f"{options.flags} --rounds 6", cache, keeps_verdicts=True)
        for _ in range(options.pairs):
            for checkout, done in runs.items():
                done.append(_run(checkout, options.flags, caches[checkout], not options.uncached))
                print(checkout, done[-1], flush=True)
    print("| Figure | Other | This | Ratio | 95% interval |")
    for name in ("seconds", "untimed_seconds", "width"):
        other, own = ([getattr(run, name) for run in done] for done in runs.values())
        ratio = paired_ratio([[x] for x in own], [[x] for x in other])
        interval = " to ".join(f"{end:.2f}" for end in ratio.interval or ())
        print(
            f"| {name} | {median(other):.3g} | {median(own):.3g} | {ratio.value:.2f} | {interval} |"
        )


if __name__ == "__main__":
    main()
