"""Saves graphs and arrays in files that any NumPy version can read and memory-map.

Each array's file is named by its hash, so the graphs in one folder share their weights. Instead of
an array, a folder may hold a pointer to a part of another file, such as a model's external data.
"""

import hashlib
import io
import json
import os
import resource
import tempfile
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from mmap import ACCESS_READ, MADV_DONTNEED, mmap
from pathlib import Path
from typing import Any

import numpy as np

from samegraph.files.cache import cache_folder, file_digest, replacing, write_atomically
from samegraph.graph.model import Array, Arrays, Graph, Node, TensorType

# The file keeps the old names of two fields, and the old wording of one message. Saving and loading
# translate them, because results identify a graph by the hash of its file.
_STORED_NAMES = {"unsupported_reason": "opaque", "extra_outputs": "further"}
_STORED_REASON, _SHOWN_REASON = "samegraph's graph has no", "samegraph does not support"
_FIELD_NAMES = {stored: name for name, stored in _STORED_NAMES.items()}
# From this limit on open files upwards, `_loaded` memory-maps smaller arrays too.
_MANY_FILES = 10_000
_HASHING_THREADS = 4
_POINTER = ".json"
_SMALLEST_MOVED = 2**18
# The file of each memory-mapped array, by the array's id. These arrays are read-only, so saving one
# again needs neither a new hash nor a copy.
_MAPPED_FILES: dict[int, Path] = {}


def index_of(arrays: Arrays) -> dict[str, str]:
    """Map each array's name to a hash of its dtype, shape and values."""
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return dict(zip(arrays, pool.map(_stored_or_computed_digest, arrays.values()), strict=True))


def save_arrays(arrays: Arrays, folder: Path) -> dict[str, str]:
    """Store the arrays, and return the index that `load_arrays` takes."""
    (folder / "tensors").mkdir(parents=True, exist_ok=True)
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    index = index_of(arrays)
    for name, array in arrays.items():
        path = _tensor_path(folder, index[name])
        stored = _file_of(array)
        if stored and stored.suffix == _POINTER:
            path = path.with_suffix(_POINTER)
            if not path.exists():
                write_atomically(path, stored.read_bytes())
        elif stored:
            with suppress(OSError):  # as on another file system
                path.hardlink_to(stored)
        if not path.exists():
            with replacing(path) as draft, draft.open("wb") as file:
                # Write the .npy header and data directly. If the write fails, as on a full disk,
                # this raises the operating system's reason, which `np.save` would hide.
                header = np.lib.format.header_data_from_array_1_0(array)
                np.lib.format.write_array_header_1_0(file, header)
                file.write(array.reshape(-1).data)
            release_pages([array])
    return index


def moved_to_disk(array: Array) -> Array:
    """Replace a large array by a memory-mapped copy in a temporary file."""
    if array.size < _SMALLEST_MOVED or _map_of(array) is not None:
        return array
    with tempfile.TemporaryFile(dir=cache_folder("scratch")) as file:
        file.write(np.ascontiguousarray(array).reshape(-1).data)
        file.flush()
        content = mmap(file.fileno(), 0, access=ACCESS_READ)
    return np.frombuffer(content, array.dtype).reshape(array.shape)


def refer_to_mapped(arrays: Arrays, folder: Path) -> Arrays:
    """Store a pointer for each array that is the whole of an `np.memmap`, and return all arrays.

    Saving those that are returned copies no such array. Its file must stay as it is.
    """
    (folder / "tensors").mkdir(parents=True, exist_ok=True)
    referring = dict(arrays)
    for name, array in arrays.items():
        whole = array.base
        if isinstance(whole, np.memmap) and whole.__array_interface__ == array.__array_interface__:
            file, shape = str(whole.filename), list(array.shape)
            region = json.dumps([file, whole.offset, array.dtype.name, shape])
            digest = _region_digest(region, Path(file).stat().st_ctime_ns)
            path = _tensor_path(folder, digest).with_suffix(_POINTER)
            path.write_text(region, encoding="utf-8")
            referring[name] = _pointed_to(path)
    return referring


def files_referred_to(graph: Graph) -> list[str]:
    """The files that a loaded graph's pointers lead to."""
    maps = (array.base for array in graph.weights.values())
    return sorted({str(each.filename) for each in maps if isinstance(each, np.memmap)})


@cache
def _region_digest(region: str, changed_at: int) -> str:
    """Hash the array that a pointer describes. `changed_at` only keys the cache."""
    return _array_digest(_mapped_region(region))


def _mapped_region(region: str) -> Array:
    file, offset, dtype, shape = json.loads(region)
    return np.asarray(np.memmap(file, dtype, "r", offset, tuple(shape)))


def _pointed_to(path: Path) -> Array:
    return _registered(_mapped_region(path.read_text(encoding="utf-8")), path)


def _registered(array: Array, path: Path) -> Array:
    _MAPPED_FILES[id(array)] = path
    weakref.finalize(array, _MAPPED_FILES.pop, id(array))
    return array


def release_pages(arrays: Iterable[Array | None]) -> None:
    """Take those of the arrays that are memory-mapped out of this process's memory.

    Writable maps are left alone, since a copy-on-write map would lose its changes.
    """
    for array in arrays:
        memory_map = _map_of(array)
        if memory_map is not None and memoryview(memory_map).readonly:
            memory_map.madvise(MADV_DONTNEED)


def _map_of(array: Array | None) -> mmap | None:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview):
        owner = owner.obj
    return owner if isinstance(owner, mmap) else None


def _file_of(array: Array) -> Path | None:
    """The file that `load_arrays` has memory-mapped as this very array, if it has."""
    return _MAPPED_FILES.get(id(array))


def _stored_or_computed_digest(array: Array) -> str:
    stored = _file_of(array)
    return stored.stem if stored else _array_digest(array)


def _array_digest(array: Array) -> str:
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).data)
    release_pages([array])
    return digest.hexdigest()


def load_arrays(index: dict[str, str], folder: Path) -> Arrays:
    """Load the arrays that an index names. Large ones are memory-mapped."""
    return {name: _loaded(_tensor_path(folder, digest)) for name, digest in index.items()}


def _loaded(path: Path) -> Array:
    """Read a .npy file of `save_arrays`. `np.load` takes several times as long for each file."""
    if not path.exists() and path.with_suffix(_POINTER).exists():
        return _pointed_to(path.with_suffix(_POINTER))
    # Memory-map only large files, and fewer of them if the limit on open files is low. Each map
    # holds a file open, and a deep network has more tensors than the usual limit.
    may_open_many = resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= _MANY_FILES
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = _parsed_header(file.readline())
        if os.fstat(file.fileno()).st_size <= (1 << 16 if may_open_many else 1 << 22):
            return np.frombuffer(bytearray(file.read()), dtype).reshape(shape)
        content = mmap(file.fileno(), 0, access=ACCESS_READ)
        array = np.frombuffer(content, dtype, offset=file.tell()).reshape(shape)
    return _registered(array, path)


@cache
def _parsed_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def _tensor_path(folder: Path, digest: str) -> Path:
    return folder / f"tensors/{digest}.npy"


def save_graph(graph: Graph, path: Path) -> None:
    """Write the graph as JSON, and its weights into the same folder."""
    plain = {
        **_renamed(vars(graph), _STORED_NAMES),
        "nodes": [_renamed(asdict(node), _STORED_NAMES) for node in graph.nodes],
        "types": {name: asdict(kind) for name, kind in graph.types.items()},
        "weights": save_arrays(graph.weights, path.parent),
    }
    plain["opaque"] = plain["opaque"] and plain["opaque"].replace(_SHOWN_REASON, _STORED_REASON)
    for name in ("stored_dtypes", "assumed_values"):
        if not plain[name]:  # so that other graphs keep their hashes
            del plain[name]
    write_atomically(path, json.dumps(plain, sort_keys=True))


def load_graph(path: Path) -> Graph:
    """Read a graph that `save_graph` wrote."""
    plain = json.loads(path.read_text(encoding="utf-8"), object_hook=_lists_to_tuples)
    plain["opaque"] = plain["opaque"] and plain["opaque"].replace(_STORED_REASON, _SHOWN_REASON)
    plain["nodes"] = tuple(Node(**_renamed(node, _FIELD_NAMES)) for node in plain["nodes"])
    plain["types"] = {name: TensorType(**kind) for name, kind in plain["types"].items()}
    plain["weights"] = load_arrays(plain["weights"], path.parent)
    return Graph(**_renamed(plain, _FIELD_NAMES))


def _renamed(fields: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in fields.items()}


def has_valid_weights(path: Path) -> bool:
    """Whether every weight of a stored graph matches its hash.

    Damaged weight files are deleted, so that saving the graph again rewrites them.
    """
    is_valid = True
    for digest in json.loads(path.read_text(encoding="utf-8"))["weights"].values():
        file = _tensor_path(path.parent, digest)
        with suppress(OSError, ValueError, EOFError):
            if _array_digest(_loaded(file)) == digest:
                continue
        file.unlink(missing_ok=True)
        is_valid = False
    return is_valid


def _lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}


def graph_digest(path: Path) -> str:
    """Hash a stored graph. This covers the weights too, since the file names each by its hash."""
    return f"sha256:{file_digest(path)}"
