"""A 64-bit hash of each sample's contents, which tells whether it has been trained on."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from samegraph.files.cache import cache_folder, is_sealed, seal, write_atomically
from samegraph.graph.model import Array
from samegraph.progress import Progress

from .sets import Dataset, reading
from .tfrecords import record_key

_READING_THREADS = 8
_FILES_AT_ONCE = 1000


def sample_hashes(dataset: Dataset, split: str, progress: Progress) -> Array:
    arrays = dataset.splits[split]
    if dataset.kind == "arrays":
        return _joined(_hash(sample.tobytes()) for sample in arrays["samples"])
    if dataset.words is not None:
        return _joined(_hash(dataset.words[start:end].tobytes()) for start, end in arrays["spans"])
    if dataset.kind == "records":
        return _joined(map(_hash, _record_keys(dataset, split)))
    return _file_hashes(dataset.root, arrays["names"], progress)


def _hash(raw: bytes) -> bytes:
    return hashlib.sha256(raw).digest()[:8]


def _joined(hashes: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(hashes), "<u8")


def _record_keys(dataset: Dataset, split: str) -> Iterator[bytes]:
    shards, offsets = dataset.splits[split]["shards"], dataset.splits[split]["offsets"]
    for number in np.unique(shards):
        with reading(path := Path(dataset.files[number])), path.open("rb", buffering=0) as file:
            yield from (record_key(file, int(offset)) for offset in offsets[shards == number])


def _file_hashes(root: str, names: Array, progress: Progress) -> Array:
    """Hash the files. The result is cached until one of them changes."""
    state = hashlib.sha256(os.fsencode(root) + names.tobytes())
    for name in names:
        with reading(path := Path(root, os.fsdecode(name))):
            status = path.stat()
        state.update(b"%d %d %d " % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    cached = cache_folder("hashes") / state.hexdigest()
    if is_sealed(cached):
        return _joined([cached.read_bytes()])

    def file_hash(name: bytes) -> bytes:
        with reading(path := Path(root, os.fsdecode(name))):
            return _hash(path.read_bytes())

    progress.step(f"Hashing {len(names):,} images (once)")
    parts = []
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        for start in range(0, len(names), _FILES_AT_ONCE):
            parts.append(b"".join(pool.map(file_hash, names[start : start + _FILES_AT_ONCE])))
            progress.detail(f"{start:,} done")
    write_atomically(cached, b"".join(parts))
    seal(cached)
    return _joined(parts)
