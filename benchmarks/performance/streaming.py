"""The memory that training takes over a small folder of images and over a large one.

Both get the steps of one epoch of the large one, since a longer run has more chances of a peak.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

_COUNTS, _CLASSES, _SIDE = (5_000, 50_000), 10, 96
_FLAGS = "--model simplecnn --input-size 64 --batch-size 64 --backends onnxruntime --no-verify"
_ROLES = {"worker.loader_service": "Loader", "worker.training_service": "Backend"}
_COLUMNS = ("Command", *_ROLES.values(), "All")


def _fill(folder: Path, numbers: range) -> None:
    for number in numbers:
        pixels = np.random.default_rng(number).integers(256, size=(_SIDE, _SIDE, 3), dtype=np.uint8)
        path = folder / f"n{number % _CLASSES:08}" / f"image_{number:08}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def _held(command: psutil.Process) -> Counter[str]:
    """Proportional set sizes, which count the pages that the loader's processes share once."""
    held: Counter[str] = Counter()
    with suppress(psutil.Error):
        for process in (command, *command.children(recursive=True)):
            role = next((_ROLES[x] for x in process.cmdline() if x in _ROLES), "Command")
            held.update(dict.fromkeys((role, "All"), process.memory_full_info().pss))
    return held


def _peaks(folder: Path, length: str) -> Counter[str]:
    flags = f"{_FLAGS} {length} --device cpu --eval-samples 0 --augment".split()
    words = [sys.executable, "bench.py", "train", "--data-dir", str(folder), *flags]
    peaks: Counter[str] = Counter()
    with psutil.Popen(words, stdout=sys.stderr) as command:
        while command.poll() is None:
            peaks |= _held(command)
            time.sleep(0.1)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, words)
    return peaks


def main() -> None:
    print(f"| Images | {' | '.join(_COLUMNS)} |")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        _fill(root / "val", range(_CLASSES))
        for before, count in zip((0, *_COUNTS), _COUNTS, strict=False):
            _fill(root / "train", range(before, count))
            if not before:
                _peaks(root, "--steps 1")  # which exports the model
            peaks = _peaks(root, f"--steps {max(_COUNTS) // 64} --eval-every 100")
            print(f"| {count:,} | {' | '.join(f'{peaks[x] / 1e6:.1f}' for x in _COLUMNS)} |")


if __name__ == "__main__":
    main()
