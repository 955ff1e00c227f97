"""MNIST and Fashion-MNIST, as IDX files or as Keras's archive."""

import gzip
import math
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np

from samegraph.errors import UsageError
from samegraph.graph.model import Array, Arrays

from .npz import read_npz
from .sets import Dataset, entries, labelled, reading

_SPELLINGS = {
    "mnist": ("mnist",),
    "fashion-mnist": ("fashionmnist", "fashion-mnist", "fashion_mnist", "fashion"),
}
# The two sets' files have the same names and sizes.
_FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "mnist",
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "fashion-mnist",
}
_PREFIXES = {"train": "train", "test": "t10k"}
_BYTES = b"\0\0\x08"


def read_mnist(path: Path, name: str | None) -> Dataset | None:
    """Read the set called `name`, or with no name, whichever of the two is there."""
    for wanted in [name] if name else _SPELLINGS:
        if found := _search(path, _SPELLINGS[wanted]):
            labels = next(iter(found.splits.values()))["labels"]
            actual = _FIRST_LABELS.get(tuple(labels[:10].tolist()), wanted)
            if name and actual != name:
                raise UsageError(f"{path} holds {actual}, not {name}")
            return replace(found, name=actual, classes=max(10, found.classes))
    return None


def _search(path: Path, spellings: tuple[str, ...]) -> Dataset | None:
    if path.is_file():
        return read_npz(path)
    inside = entries(path)
    for folder in (*(inside[x] for x in spellings if x in inside), path):
        files = entries(folder)
        if found := _read_folder(files) or _read_folder(entries(files.get("raw", folder))):
            return found
        for archive in (f"{spelling}.npz" for spelling in spellings):
            if archive in files:
                return read_npz(files[archive])
    return None


def _read_folder(files: dict[str, Path]) -> Dataset | None:
    splits = {split: _read_split(files, prefix) for split, prefix in _PREFIXES.items()}
    found = {split: arrays for split, arrays in splits.items() if arrays}
    return Dataset("arrays", found, 10) if found else None


def _read_split(files: dict[str, Path], prefix: str) -> Arrays | None:
    images, labels = _file(files, f"{prefix}-images", 3), _file(files, f"{prefix}-labels", 1)
    if not (images and labels):
        if lone := images or labels:
            raise UsageError(f"{lone} lacks its {'labels' if images else 'images'}")
        return None
    with reading(labels):
        return labelled(_read_idx(images, 3)[:, None], _read_idx(labels, 1), 10)


def _file(files: dict[str, Path], stem: str, axes: int) -> Path | None:
    names = (f"{stem}{joint}idx{axes}-ubyte{end}" for end in ("", ".gz") for joint in "-.")
    return next((files[name] for name in names if name in files and files[name].is_file()), None)


def _read_idx(path: Path, axes: int) -> Array:
    with reading(path):
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):  # browsers unpack a file and leave its name
            raw = gzip.decompress(raw)
        start = 4 + 4 * axes
        if raw[:4] != _BYTES + bytes([axes]) or len(raw) < start:
            raise ValueError(f"it is not an IDX file of bytes with {axes} axes")
        shape = struct.unpack(f">{axes}I", raw[4:start])
        if len(raw) - start != math.prod(shape):
            raise ValueError(f"it has {len(raw) - start:,} values of {math.prod(shape):,}")
        return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)
