"""The `Dataset` record, and the helpers that the format readers share."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from samegraph.errors import UsageError
from samegraph.graph.model import Array, Arrays

Statistics = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the deviation of each channel, for pixels from 0 to 1."""

IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SAMPLES_FOR_STATISTICS = 5000
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, tarfile.TarError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Dataset:
    """A data set's splits: the samples themselves, or where each is on disk."""

    kind: str
    """arrays (`samples`), files (`names`), records (`shards`, `offsets`) or texts (`spans`)."""
    splits: dict[str, Arrays]
    """train and test, or else all. Each array has one entry for each sample."""
    classes: int
    name: str = ""
    root: str = ""
    files: list[str] = field(default_factory=list)
    """The paths of the TFRecord shards."""
    first_label: int = 0
    class_names: list[str] = field(default_factory=list)
    """By label, if the classes have names."""
    warnings: list[str] = field(default_factory=list)
    words: Array | None = None
    """The words of all the texts, one after another. A span is a text's start and end here."""

    def count(self, split: str) -> int:
        return len(next(iter(self.splits[split].values())))

    @property
    def samples(self) -> Array | None:
        """The first split's samples, if they are in memory."""
        return next(iter(self.splits.values())).get("samples")

    def statistics(self) -> Statistics:
        if self.samples is None:
            return IMAGENET_STATISTICS
        if self.samples.dtype.kind == "f":  # they are taken as they are
            return (0.0,), (1.0,)
        some = self.samples[:: 1 + len(self.samples) // _SAMPLES_FOR_STATISTICS]
        channels = np.moveaxis(some, 1, 0) if some.ndim == 4 else [some]
        means = tuple(round(float(each.mean()) / 255, 6) for each in channels)
        return means, tuple(round(float(each.std()) / 255, 6) or 1.0 for each in channels)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn any error in reading into a `UsageError` that names the file."""
    try:
        yield
    except UsageError:
        raise
    except (*_DAMAGE, MemoryError) as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UsageError(f"cannot read {name}: {cause}") from error


def labelled(samples: Array, labels: Array, classes: int | None = None) -> Arrays:
    if not len(labels) or len(samples) != len(labels):
        raise ValueError(f"there are {len(labels):,} labels for {len(samples):,} samples")
    if labels.min() < 0 or labels.max() >= (classes or 2**24):
        raise ValueError(f"its labels run from {labels.min()} to {labels.max()}")
    return {"samples": samples, "labels": labels.astype(np.int64)}


def entries(folder: Path) -> dict[str, Path]:
    """A folder's visible entries by lower-case name. Empty if it is not a folder."""
    if not folder.is_dir():
        return {}
    with reading(folder):
        names = sorted(name for name in os.listdir(folder) if not is_hidden(name))  # noqa: PTH208
    return {name.lower(): folder / name for name in names}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "lost+found")
