"""CIFAR-10 and CIFAR-100: the binary or the Python version, in a folder or still packed."""

import tarfile
from pathlib import Path, PurePosixPath

import numpy as np

from samegraph.errors import UsageError
from samegraph.graph.model import Arrays

from .pickles import read_pickled
from .sets import Dataset, entries, labelled, reading

_FILES = {
    10: {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
    100: {"train": ["train"], "test": ["test"]},
}
_IMAGE, _PIXELS = (3, 32, 32), 3 * 32 * 32
_ARCHIVES = (".tar.gz", ".tgz", ".tar")

_Contents = dict[str, tuple[str, bytes]]
"""By stem: what to call the file, and its bytes."""


def read_cifar(path: Path, classes: int) -> Dataset | None:
    stems = [stem for files in _FILES[classes].values() for stem in files]
    for candidate in _candidates(path, classes):
        read = _from_folder if candidate.is_dir() else _from_archive
        if found := read(candidate, stems):
            if missing := [stem for stem in stems if stem not in found]:
                raise UsageError(f"{candidate} lacks {', '.join(missing)}")
            splits = {
                split: _joined([_batch(*found[stem], classes) for stem in files])
                for split, files in _FILES[classes].items()
            }
            return Dataset("arrays", splits, classes, f"cifar{classes}")
    return None


def _candidates(path: Path, classes: int, depth: int = 2) -> list[Path]:
    """The folders, then the archives, that may hold the data. Keras nests its folder in another."""
    candidates = [path] if path.is_dir() or path.name.lower().endswith(_ARCHIVES) else []
    if not depth:
        return candidates
    for name, entry in entries(path).items():
        rest = name.replace("-", "").replace("_", "").partition(f"cifar{classes}")
        if rest[1] and not rest[2][:1].isdigit():
            candidates += _candidates(entry, classes, depth - 1)
    return sorted(candidates, key=Path.is_file)


def _from_folder(folder: Path, stems: list[str]) -> _Contents:
    found = {}
    for name, path in entries(folder).items():
        if (stem := name.removesuffix(".bin")) in stems and path.is_file():
            with reading(path):
                found[stem] = str(path), path.read_bytes()
    return found


def _from_archive(path: Path, stems: list[str]) -> _Contents:
    """Read the files into memory. Nothing is unpacked to disk, so members' names can do no harm."""
    found = {}
    with reading(path), tarfile.open(path) as archive:
        for member in archive:
            stem = PurePosixPath(member.name).name.removesuffix(".bin")
            if stem in stems and member.isfile() and (file := archive.extractfile(member)):
                found[stem] = f"{path}/{member.name}", file.read()
        while archive.fileobj and archive.fileobj.read(2**20):
            pass  # gzip's checksum comes last
    return found


def _batch(name: str, raw: bytes, classes: int) -> Arrays:
    with reading(name):
        if name.lower().endswith(".bin"):
            width = _PIXELS + (2 if classes == 100 else 1)  # the coarse label comes first
            if len(raw) % width:
                raise ValueError(f"it is not made of records of {width} bytes")
            records = np.frombuffer(raw, np.uint8).reshape(-1, width)
            pixels, labels = records[:, -_PIXELS:], records[:, -_PIXELS - 1]
        else:
            fields = read_pickled(raw)
            pixels = np.asarray(fields.get("data"))
            labels = np.asarray(fields.get("fine_labels" if classes == 100 else "labels"))
            if pixels.dtype != np.uint8 or labels.dtype.kind not in "ui" or labels.ndim != 1:
                raise ValueError(f"it lacks the pixels or the labels of CIFAR-{classes}")
        return labelled(pixels.reshape(-1, *_IMAGE), labels, classes)


def _joined(batches: list[Arrays]) -> Arrays:
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
