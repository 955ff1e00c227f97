"""Reads samples and labels from an npz file, such as Keras's MNIST."""

import zipfile
from pathlib import Path

import numpy as np

from samegraph.graph.model import Array, Arrays

from .sets import Dataset, labelled, reading

_PAIRS = (("x", "y"), ("images", "labels"), ("data", "labels"), ("inputs", "labels"))
_SPLITS = {"train": ("train",), "test": ("test", "val"), "all": ("",)}


def read_npz(path: Path) -> Dataset:
    with reading(path):
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a complete npz archive")
        with np.load(path, allow_pickle=False) as archive:
            found = split_keys(archive.files)
            splits = {split: _split(archive[x], archive[y]) for split, (x, y) in found.items()}
        kinds = {(x["samples"].shape[1:], x["samples"].dtype.kind == "f") for x in splits.values()}
        if len(kinds) > 1:
            raise ValueError("its training and test samples differ in shape or type")
    return Dataset("arrays", splits, 1 + max(int(x["labels"].max()) for x in splits.values()))


def split_keys(names: list[str]) -> dict[str, tuple[str, str]]:
    """Find the names of each split's samples and labels among those of an archive's arrays."""
    keys = {name.lower(): name for name in names}
    found = {split: pair for split in _SPLITS if (pair := _pair(split, keys))}
    if not found:
        wanted = "x_train, y_train, x_test and y_test, or x and y"
        raise ValueError(f"it should hold {wanted}, not {', '.join(names)}")
    if len(found) > 1:
        found.pop("all", None)
    return found


def _pair(split: str, keys: dict[str, str]) -> tuple[str, str] | None:
    for word in _SPLITS[split]:
        for pair in _PAIRS:
            for pattern in ("{0}_{1}", "{1}_{0}"):
                x, y = (pattern.format(part, word).strip("_") for part in pair)
                if x in keys and y in keys:
                    return keys[x], keys[y]
    return None


def _split(samples: Array, labels: Array) -> Arrays:
    if samples.ndim < 2 or not samples.size or samples.dtype.kind not in "buif":
        raise ValueError(f"its samples are {samples.dtype} of shape {samples.shape}")
    if samples.dtype.kind == "f" and not np.isfinite(samples).all():
        raise ValueError("some of its samples are not finite")
    if samples.ndim == 4 and samples.shape[3] in (1, 3) and samples.shape[1] not in (1, 3):
        samples = samples.transpose(0, 3, 1, 2)
    return labelled(
        samples.astype(samples.dtype.newbyteorder("="), copy=False), class_numbers(labels)
    )


def class_numbers(labels: Array) -> Array:
    """Labels as one number for each sample, whether they are stored so or one-hot."""
    if labels.dtype.kind in "buif" and labels.ndim == 2:
        if labels.shape[1] == 1:
            labels = labels[:, 0]
        elif np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
            labels = labels.argmax(axis=1)
    if labels.dtype.kind not in "buif" or labels.ndim != 1 or (labels != labels // 1).any():
        raise ValueError("its labels must be one class number for each sample, or one-hot")
    return labels
