"""Reads inputs and outputs that a user saved as npz, npy or ONNX test_data_set folders."""

import math
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import onnx

from samegraph.errors import UsageError
from samegraph.graph.model import Array, Arrays
from samegraph.graph.shapes import check_size
from samegraph.onnx_io.stored import array_of, check_tensor
from samegraph.system.limits import available_memory


class Recorded(NamedTuple):
    """One recorded array, with the name that its file gives it."""

    array: Array
    name: str = ""
    is_chosen: bool = False
    """Whether the user chose the name (as an npz key). The model must then have that name."""


Recording = list[Recorded]
"""All the arrays that were read from one file or folder."""


def read_recording(flag: str, path: Path, kind: str) -> Recording:
    """Read the arrays of a file or folder. `kind`, input or output, picks a folder's files.

    `flag` is the option that gave the path, for error messages.
    """
    try:
        if path.is_dir():
            return [_protobuf(file) for file in _numbered(path, kind)]
        if path.exists() and not path.is_file():
            raise ValueError("it is not a regular file")
        with path.open("rb") as file:
            head = file.read(6)
            if head == b"\x93NUMPY":
                return [Recorded(_npy(file, path.stat().st_size))]
            if head.startswith(b"PK"):
                return _npz(file)
        if path.suffix.lower() == ".pb":
            return [_protobuf(path)]
        raise ValueError("it is not an npz, npy or pb file" if head else "it is empty")
    except OSError as error:
        raise UsageError(f"{flag}: cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # zipfile, NumPy and protobuf each have many ways to refuse
        raise UsageError(f"{flag}: cannot read {path}: {error}") from error


def has_outputs(path: Path) -> bool:
    """Whether the path is a test data folder that holds expected outputs."""
    return path.is_dir() and any([*path.glob("output_*.pb"), *path.glob("test_data_*/output_*.pb")])


def _numbered(folder: Path, kind: str) -> list[Path]:
    if sets := sorted(each for each in folder.glob("test_data_set_*") if each.is_dir()):
        if len(sets) > 1:
            raise ValueError(f"it holds {len(sets)} data sets; name one, such as {sets[0]}")
        folder = sets[0]
    files: list[Path] = []
    while (file := folder / f"{kind}_{len(files)}.pb").is_file():
        files.append(file)
    if not files:
        raise ValueError(f"it has no {kind}_0.pb")
    return files


def _protobuf(path: Path) -> Recorded:
    tensor = onnx.TensorProto.FromString(path.read_bytes())
    check_tensor(tensor, path)
    return Recorded(array_of(tensor, path), tensor.name)


def _npz(file: IO[bytes]) -> Recording:
    recording: Recording = []
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            name = entry.filename.removesuffix(".npy")
            if name == entry.filename:
                raise ValueError(f"its member {name} is not an array; no pickle is loaded")
            with archive.open(entry) as member:
                array = _npy(member, entry.file_size)
            # NumPy names the arrays that were saved without a key arr_0, arr_1 and so on.
            recording.append(Recorded(array, name, not re.fullmatch(r"arr_\d+", name)))
    if not recording:
        raise ValueError("it holds no arrays")
    return recording


def _npy(file: IO[bytes], length: int) -> Array:
    """Read an npy file of `length` bytes, checking its header before allocating any memory."""
    file.seek(0)
    layout = np.lib.format
    is_first_version = layout.read_magic(file) == (1, 0)
    header = layout.read_array_header_1_0 if is_first_version else layout.read_array_header_2_0
    shape, _, dtype = header(file)
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype.name} values, not numbers; no pickle is loaded")
    check_size("an array", shape)
    needed = math.prod(shape) * dtype.itemsize
    if needed > min(length, available_memory()):
        raise ValueError("it is truncated" if needed > length else "it does not fit in memory")
    file.seek(0)
    return layout.read_array(file, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)


def by_name(flag: str, recording: Recording, names: Collection[str], kind: str) -> Arrays:
    """Match recorded arrays to the model's names.

    Arrays whose names the model lacks are matched by position. An unknown npz key is an error.
    """
    named = {each.name: each.array for each in recording if each.name in names}
    if len(named) == len(recording):
        return named
    known = f"its {kind}s are {', '.join(names)}"
    for each in recording:
        if each.is_chosen and each.name not in names:
            raise UsageError(f"{flag}: the model has no {kind} {each.name!r}; {known}")
    # Unnamed arrays must cover all the inputs, but may cover only some of the outputs.
    if len(recording) > len(names) or (kind == "input" and len(recording) < len(names)):
        count = f"{len(recording)} unnamed {'arrays' if len(recording) > 1 else 'array'}"
        raise UsageError(f"{flag} holds {count}, which does not suit the model: {known}")
    rest = (each.array for each in recording if each.name not in named)
    return named | dict(zip((name for name in names if name not in named), rest, strict=False))


def as_type(name: str, array: Array, dtype: str, count: int | None) -> Array:
    """Cast a recorded input to the model's dtype. `count` is the length of the table it indexes."""
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if cast.dtype.kind != "f" and not np.array_equal(cast, array):
        raise UsageError(f"--inputs: {name} takes {dtype}, which cannot hold the values given")
    if count and cast.size and not -count <= cast.min() <= cast.max() < count:
        span = f"{cast.min()} to {cast.max()}"
        raise UsageError(f"--inputs: {name} runs from {span}, but indexes a table of {count} rows")
    return cast
