"""Makes batches. Each depends only on the seed and its number, whichever process makes it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from samegraph.errors import UsageError
from samegraph.graph.model import Array
from samegraph.training.batch_spec import BatchSpec

from .sets import Dataset, reading

_IMAGENET_CROP = 0.875
_LUMA = (0.299, 0.587, 0.114)
_FLIPPABLE = ("fashion-mnist", "cifar10", "cifar100")

Batch = tuple[Array, Array]


@dataclass
class Batches:
    """A split's batches by number. Training drops an epoch's partial batch; testing keeps it."""

    dataset: Dataset
    split: str
    batch_spec: BatchSpec
    is_training: bool
    limit: int | None = None
    """How many of the samples to test on."""
    _orders: dict[int, Array] = field(default_factory=dict)

    def __getitem__(self, number: int) -> Batch | str:
        """The batch, or else an error message, as an exception would come back as a traceback."""
        chosen = self._indices(number)
        is_augmented = self.is_training and self.batch_spec.augment
        random = np.random.default_rng([self.batch_spec.seed, 3, number]) if is_augmented else None
        if self.dataset.kind == "arrays":
            arrays = self.dataset.splits[self.split]
            return self._preprocessed(arrays["samples"][chosen], random), arrays["labels"][chosen]
        try:
            images, labels = zip(*(self._image(index, random) for index in chosen), strict=True)
        except UsageError as error:
            return str(error)
        return self._preprocessed(np.stack(images), None), np.array(labels, np.int64)

    def _indices(self, number: int) -> Array:
        count, size = self.dataset.count(self.split), self.batch_spec.batch_size
        epoch, position = divmod(number, count // size) if self.is_training else (0, number)
        if epoch not in self._orders:
            # The test is shuffled too, or a part of it would hold only the first classes.
            key = [self.batch_spec.seed, 2, epoch] if self.is_training else [0]
            self._orders = {epoch: np.random.default_rng(key).permutation(count)[: self.limit]}
        return self._orders[epoch][position * size : (position + 1) * size]

    def _image(self, index: int, random: np.random.Generator | None) -> tuple[Array, int]:
        dataset, arrays = self.dataset, self.dataset.splits[self.split]
        if dataset.kind == "files":
            with reading(path := Path(dataset.root, os.fsdecode(arrays["names"][index]))):
                return self._decoded(path.read_bytes(), random), arrays["labels"][index]
        shard, offset = dataset.files[arrays["shards"][index]], int(arrays["offsets"][index])
        with reading(f"{shard} at byte {offset:,}"):
            raw, label = self._record(Path(shard), offset)
            return self._decoded(raw, random), label

    def _decoded(self, raw: bytes, random: np.random.Generator | None) -> Array:
        from .photos import decoded, decoded_as_trained  # the other sets need no Pillow

        if self.batch_spec.crop and not random:
            return decoded_as_trained(raw, self.batch_spec.shape, self.batch_spec.crop)
        share = _IMAGENET_CROP if self.dataset.name == "imagenet" else 1
        return decoded(raw, self.batch_spec.shape, share, random)

    def _record(self, shard: Path, offset: int) -> tuple[bytes, int]:
        import google_crc32c

        from .tfrecords import parsed, record_at

        with shard.open("rb") as file:
            record, checksum = record_at(file, offset)
        if google_crc32c.value(record) != checksum:
            raise ValueError("the record does not have its checksum")
        raw, label = parsed(record)
        first, classes = self.dataset.first_label, self.batch_spec.classes
        if not first <= label < first + classes:
            raise ValueError(f"its label {label} is not one of {classes} that count from {first}")
        return raw, label - first

    def _preprocessed(self, samples: Array, random: np.random.Generator | None) -> Array:
        batch_spec, shape = self.batch_spec, self.batch_spec.shape
        if not batch_spec.dtype.startswith("float"):
            return samples.astype(batch_spec.dtype).reshape(-1, *shape)
        images = samples[:, None] if samples.ndim == 3 else samples
        is_resized = images.ndim == 4 and len(shape) == 3 and images.shape[2:] != shape[1:]
        if is_resized and batch_spec.crop and samples.dtype == np.uint8 and not random:
            from .photos import arrays_as_trained

            images = arrays_as_trained(images, shape[1:], batch_spec.crop)
        images = images.astype(np.float32)
        if random:
            images = _shifted(images, random, self.dataset.name in _FLIPPABLE)
        if images.ndim == 4 and len(shape) == 3:
            images = _with_channels(images, shape[0])
        if samples.dtype.kind != "f":
            mean, deviation = (255 * _by_channel(x, images) for x in batch_spec.statistics)
            images = (images - mean) / deviation
        if images.ndim == 4 and len(shape) == 3 and images.shape[2:] != shape[1:]:
            given = torch.from_numpy(images)
            images = functional.interpolate(
                given, shape[1:], mode="bilinear", antialias=True
            ).numpy()
        return images.reshape(-1, *shape)


def _by_channel(values: tuple[float, ...], images: Array) -> Array:
    given = np.array(values, np.float32)
    return given[:, None, None] if images.shape[1:-2] == given.shape else given.mean(keepdims=True)


def _with_channels(images: Array, channels: int) -> Array:
    if images.shape[1] == channels:
        return images
    if channels == 1:
        return np.asarray((images * _by_channel(_LUMA, images)).sum(axis=1, keepdims=True))
    return images.repeat(channels, axis=1)


def _shifted(images: Array, random: np.random.Generator, may_flip: bool) -> Array:
    """Shift randomly by up to an eighth each way (CIFAR's usual four pixels), and maybe flip."""
    height, width = images.shape[2:]
    down, across = height // 8, width // 8
    padded = np.pad(images, ((0, 0), (0, 0), (down, down), (across, across)))
    for image, source in zip(images, padded, strict=True):
        top, left, flips = random.integers((2 * down + 1, 2 * across + 1, 2 if may_flip else 1))
        image[:] = source[:, top : top + height, left : left + width][..., :: -1 if flips else 1]
    return images


def _no_collation(batch: Batch | str) -> Batch | str:
    """Keep NumPy arrays: tensors would use shared memory, of which containers have little."""
    return batch


def loaded(batches: Batches, numbers: range, processes: int) -> Iterator[Batch]:
    """Yield these batches from loader processes, each of which prefetches two."""
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=numbers,
        num_workers=processes,
        collate_fn=_no_collation,
        multiprocessing_context="fork" if processes else None,
    )
    for batch in loader:
        if isinstance(batch, str):
            raise UsageError(batch)
        yield batch
