"""A folder of class folders, as ImageNet is usually kept. Only the names are read here."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from samegraph.errors import UsageError
from samegraph.graph.model import Arrays

from .sets import Dataset, entries, is_hidden, reading

_IMAGE = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|webp|tiff?|p[pg]m)\Z", re.I)
_SPLITS = {
    "train": ("train", "training"),
    "test": ("val", "validation", "valid", "test", "testing"),
}


def split_folders(root: Path) -> dict[str, Path]:
    inside = {name: path for name, path in entries(root).items() if path.is_dir()}
    roots = {split: [inside[x] for x in names if x in inside] for split, names in _SPLITS.items()}
    return {split: found[0] for split, found in roots.items() if found}


def read_folders(root: Path) -> Dataset | None:
    """List the images. Classes are numbered by name order, until they are mapped to a model's."""
    roots = split_folders(root) or {"all": root}
    classes = {split: _class_folders(parent) for split, parent in roots.items()}
    warnings = [
        f"{roots[split]} has no class folders with images, so it is not used."
        for split in roots
        if not classes[split]
    ]
    if not (classes := {split: names for split, names in classes.items() if names}):
        return None
    numbers = {name: number for number, name in enumerate(next(iter(classes.values())))}
    if unknown := [name for name in classes.get("test", ()) if name not in numbers]:
        raise UsageError(f"{roots['test'] / unknown[0]} is a class that {roots['train']} lacks")
    splits = {
        split: _listed(root, {roots[split] / name: numbers[name] for name in names})
        for split, names in classes.items()
    }
    return Dataset(
        "files", splits, len(numbers), root=str(root), class_names=[*numbers], warnings=warnings
    )


def _class_folders(parent: Path) -> list[str]:
    with reading(parent):
        folders = [x for x in parent.iterdir() if x.is_dir() and not is_hidden(x.name)]
    return sorted(folder.name for folder in folders if any(_images(folder)))


def _images(folder: Path) -> Iterator[bytes]:
    def fail(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        for name in sorted(names):
            if _IMAGE.search(name) and not is_hidden(name):
                yield os.fsencode(f"{parent}/{name}")


def _listed(root: Path, labels: dict[Path, int]) -> Arrays:
    """The file names and labels as arrays, since lists would be copied into each loader process."""
    start = len(os.fsencode(root))
    names = [np.array([name[start:].lstrip(b"/") for name in _images(x)]) for x in labels]
    counts = [len(each) for each in names]
    return {"names": np.concatenate(names), "labels": np.repeat([*labels.values()], counts)}
