"""Verifies correct backends on other people's models, and counts what does not pass."""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import samegraph
from samegraph.backends.catalogue import BACKENDS, REFERENCE
from samegraph.backends.definition import Backend, RunnerSpec
from samegraph.backends.registry import known_frameworks
from samegraph.enums import Mode
from samegraph.files.cache import new_log_folder
from samegraph.ipc.launcher import Launcher
from samegraph.ipc.protocol import ServiceModule
from samegraph.plugins import load_plugin
from samegraph.progress import Progress
from samegraph.system.devices import find_device

Run = tuple[str, dict[str, Any]]
"""A model, and the options of `verify`."""

_BATCHES = (32, 64, 128, 256, 512)
# Its activations take 0.1 GB for each sample in training.
_COMPACT_BATCHES = {"densenet100_k12": (128, 256, 512)}
_COMPACT = "pytorch+compact"
# By a word in the file's name. They leave their height and width free.
_OCR_SHAPES = {"det": "2x3x320x320", "rec": "2x3x48x320", "cls": "2x3x48x192"}


def _classifiers(options: argparse.Namespace) -> Iterator[Run]:
    packages: dict[str, tuple[str, ...]] = {"reference": ("torchvision", "timm")}
    launcher = Launcher({}, True, 1, new_log_folder(), Progress(), packages)
    service = ServiceModule[Any](str(Path(__file__).with_name("classifier_worker.py")))
    started = launcher.start(REFERENCE, find_device("cpu"), service, lambda _: {}, "list", 600)
    with closing(started.worker) as worker:
        models = worker.rpc().draw(seed=options.seed, count=options.count)
    for model in models:
        yield model, {"backends": options.backends or "pytorch,onnxruntime"}


def _batch_norm(options: argparse.Namespace) -> Iterator[Run]:
    runner = RunnerSpec(
        known_frameworks()["pytorch"], str(Path(__file__).with_name("compact_pytorch.py"))
    )
    BACKENDS[_COMPACT] = Backend("converters.pytorch", {Mode.TRAIN: runner})
    settings = {"threads": [1, 2], "seed": options.seed, "backends": options.backends or "pytorch"}
    for name, network in load_plugin("zoo.catalogue").NETWORKS.items():
        if not network.factory.startswith("cifar:"):
            continue
        compact = _COMPACT_BATCHES.get(name, ())
        yield name, settings | {"batch_size": [x for x in _BATCHES if x not in compact]}
        if compact:
            large = settings | {"batch_size": list(compact)}
            yield name, large | {"mode": "infer"}
            yield name, large | {"mode": "train", "backends": _COMPACT}


def _files(options: argparse.Namespace) -> Iterator[Run]:
    for path in sorted(options.folder.rglob("*.onnx")):
        shapes = [{"shape": shape} for word, shape in _OCR_SHAPES.items() if word in path.stem]
        yield str(path), {"backends": options.backends or "all", **next(iter(shapes), {})}


def main() -> int:
    sets = {"classifiers": _classifiers, "batch-norm": _batch_norm, "files": _files}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=sets)
    parser.add_argument("--backends")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=20, help="of classifiers")
    parser.add_argument("--folder", type=Path, default=Path(), help="of ONNX files")
    options = parser.parse_args()
    print("| Model | Verdicts | Passed | Largest share of a bound used | Seconds |")
    is_sound = True
    for model, settings in sets[options.set](options):
        began = time.monotonic()
        rows = samegraph.verify(model, timeout=3600, **settings).rows
        problems = [row for row in rows if row.problem]
        shares = [x["error"] / x["allowed"] for row in rows for x in row.parity.margins.values()]
        counts = f"{len(rows)} | {len(rows) - len(problems)} | {max(shares, default=0):.2f}"
        print(f"| `{Path(model).name}` | {counts} | {time.monotonic() - began:.0f} |", flush=True)
        for row in problems:
            where = f"{model}, batch {row.batch_size}, threads {row.threads}"
            print(f"{where}, {row.label} ({row.mode}): {row.problem}", file=sys.stderr, flush=True)
        is_sound &= not any(row.status in ("mismatch", "inconclusive") for row in problems)
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
