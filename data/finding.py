"""Opens whatever `--dataset` and `--data-dir` name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from samegraph.errors import UsageError
from samegraph.progress import Progress

from .cifar import read_cifar
from .downloads import downloaded
from .folders import read_folders
from .mnist import read_mnist
from .npz import read_npz
from .sets import Dataset, entries
from .texts import find_texts, read_texts
from .tfrecords import read_shards

_HELD_OUT = 10


def _read_images(path: Path) -> Dataset | None:
    if not path.is_dir():
        return None
    as_on_kaggle = [x for x in (path / "ILSVRC/Data/CLS-LOC", path / "Data/CLS-LOC") if x.is_dir()]
    return read_shards(path) or read_folders([*as_on_kaggle, path][0])


def _read_archive(path: Path) -> Dataset | None:
    archives = [x for name, x in entries(path).items() if name.endswith(".npz")]
    if len(archives) > 1:
        raise UsageError(f"{path} holds several npz files; name one")
    if not (archives or path.is_file()):
        return None
    file = [*archives, path][0]
    return read_texts(file) or read_npz(file)


def _read_any(path: Path) -> Dataset | None:
    found = read_cifar(path, 10) or read_cifar(path, 100)
    if path.is_dir():
        found = found or read_mnist(path, None) or _read_images(path)
    return found or _read_archive(path)


_Reader = tuple[Callable[[Path], Dataset | None], str]
_IDX = "train-images-idx3-ubyte and the other IDX files, or an npz of that name"
READERS: dict[str, _Reader] = {
    "mnist": (partial(read_mnist, name="mnist"), _IDX),
    "fashion-mnist": (partial(read_mnist, name="fashion-mnist"), _IDX),
    "cifar10": (partial(read_cifar, classes=10), "the data_batch files, or their archive"),
    "cifar100": (partial(read_cifar, classes=100), "the files train and test, or their archive"),
    "imdb": (partial(find_texts, name="imdb"), "Keras's imdb.npz"),
    "reuters": (partial(find_texts, name="reuters"), "Keras's reuters.npz"),
    "imagenet": (_read_images, "a folder of images for each class, or TFRecord shards"),
    "folder": (_read_images, "a folder of images for each class"),
    "npz": (_read_archive, "an npz file"),
}
_ANY: _Reader = _read_any, "MNIST, CIFAR, class folders, TFRecord shards or an npz file"


def open_dataset(name: str | None, path: Path | None, progress: Progress) -> Dataset:
    """Read a data set. With no `name` its format is detected; with no `path` it is downloaded."""
    path = path or downloaded(str(name), progress)
    read, wanted = READERS[name] if name else _ANY
    progress.step(f"Reading {name or path}")
    if (found := read(path)) is None:
        raise UsageError(f"found no {name or 'data set'} in {path}: it should hold {wanted}")
    if found.classes < 2:
        raise UsageError(f"{path} has only one class")
    is_imagenet = name == "imagenet" or (
        not name and found.kind in ("files", "records") and found.classes == 1000
    )
    return replace(found, name=found.name or ("imagenet" if is_imagenet else path.name))


def with_test_split(dataset: Dataset) -> Dataset:
    """Hold out a tenth for testing, if there is no test split.

    It is the same tenth whatever the seed, so that no run is tested on what another trained on.
    """
    if "test" in dataset.splits:
        return dataset
    ((split, arrays),) = dataset.splits.items()
    count = dataset.count(split)
    is_held = np.random.default_rng(0).permutation(count) % _HELD_OUT == 0
    splits = {
        name: {key: array[chosen] for key, array in arrays.items()}
        for name, chosen in (("train", ~is_held), ("test", is_held))
    }
    warning = f"{dataset.name} has no test samples, so a tenth of it is held out."
    return replace(dataset, splits=splits, warnings=[*dataset.warnings, warning])
