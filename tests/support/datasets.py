"""Writes small data sets, in each of the forms that users have them in."""

import gzip
import io
import pickle
import struct
from pathlib import Path

import numpy as np
from PIL import Image

FASHION = Path("/usr/share/datasets/fashion-mnist")


def random_images(count, shape, classes, seed=0):
    random = np.random.default_rng(seed)
    return random.integers(0, 256, (count, *shape), np.uint8), np.arange(count) % classes


def write_idx(path, array, is_packed=False):
    raw = b"\0\0\x08" + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape)
    raw += array.astype(np.uint8).tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(raw) if is_packed else raw)


def write_mnist(folder, splits, joint="-", ending="", is_packed=False):
    for prefix, (images, labels) in zip(("train", "t10k"), splits, strict=True):
        write_idx(folder / f"{prefix}-images{joint}idx3-ubyte{ending}", images, is_packed)
        write_idx(folder / f"{prefix}-labels{joint}idx1-ubyte{ending}", labels, is_packed)


def write_cifar(folder, classes, protocol):
    """Pickles of that protocol, or with None the binary version. Returns the two splits."""
    trains = [f"data_batch_{n}" for n in range(1, 6)] if classes == 10 else ["train"]
    stems = [*trains, "test_batch" if classes == 10 else "test"]
    parts = [random_images(12, (3, 32, 32), classes, seed) for seed in range(len(stems))]
    folder.mkdir(parents=True)
    for stem, (images, labels) in zip(stems, parts, strict=True):
        pixels = images.reshape(len(images), -1)
        if protocol is None:
            leading = [labels] if classes == 10 else [labels // 5, labels]
            np.column_stack([*leading, pixels]).astype(np.uint8).tofile(folder / f"{stem}.bin")
        else:
            held = {
                b"data": pixels,
                b"labels" if classes == 10 else b"fine_labels": labels.tolist(),
            }
            (folder / stem).write_bytes(pickle.dumps(held, protocol))
    return tuple(map(np.concatenate, zip(*parts[:-1], strict=True))), parts[-1]


def encoded(colour, mode="RGB", kind="PNG", size=(20, 14)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).convert(mode).save(file, kind)
    return file.getvalue()


def write_files(root, contents):
    for name, raw in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(raw)
    return root


def object_array(items):
    """One Python object for each item, as Keras stores its texts."""
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array
