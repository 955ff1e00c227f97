"""The tensors that an ONNX file stores, in itself or in files beside it."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.model import Array
from samegraph.graph.shapes import check_size, format_shape


def plain_dtype(element_type: int) -> np.dtype | None:
    """Return an ONNX type's dtype, or None for strings and the narrow types that NumPy lacks."""
    try:
        dtype: np.dtype = helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        return None
    return dtype if dtype.kind in "biuf" and dtype.isbuiltin == 1 else None


def check_tensor(tensor: onnx.TensorProto, model: Path) -> str | None:
    """Raise `BadModel` unless a tensor's data is all there. Return its external file, if any."""
    what = f"the tensor {tensor.name}".strip()
    dtype = plain_dtype(tensor.data_type)
    check_size(what, tensor.dims)
    count = math.prod(tensor.dims)
    needed = count * dtype.itemsize if dtype else 0
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        location, offset, length = _external_location(tensor)
        file = _beside(model, location)
        if (length or needed) < needed or file.stat().st_size < offset + (length or needed):
            raise BadModel(f"its external data {location} is truncated: {what} is not all there")
        return location
    if dtype:
        values = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
        is_raw = tensor.HasField("raw_data")
        is_complete = len(tensor.raw_data) == needed if is_raw else len(values) == count
        if not is_complete or tensor.HasField("segment"):
            shape = format_shape(tensor.dims)
            raise BadModel(f"the data of {what} does not match its shape, {shape}")
    return None


def _external_location(tensor: onnx.TensorProto) -> tuple[str, int, int]:
    """The file name, byte offset and byte length of a tensor's data. A missing number is 0."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    numbers = [entries.get(key, "0") for key in ("offset", "length")]
    texts = [entries.get("location"), *numbers]
    are_texts = all(text and isinstance(text, str) and "\0" not in text for text in texts)
    # Accept only plain numbers of up to 19 digits, which fit in 64 bits.
    if not (are_texts and all(number.isdecimal() and len(number) < 20 for number in numbers)):
        raise BadModel(f"it does not say properly where the data of {tensor.name} lies")
    return entries["location"], int(numbers[0]), int(numbers[1])


def is_inside(location: str) -> bool:
    """Whether an external data path stays inside the model's folder, symlinks aside."""
    return not Path(location).is_absolute() and ".." not in Path(location).parts


def _beside(model: Path, location: str) -> Path:
    """Return the path of an external data file. Raises `BadModel` if it is missing or elsewhere."""
    file = model.parent / location
    # Allow data in the model's folder, or in the folder that the model's symlink leads to: a
    # download cache links both the model and its data to one folder elsewhere.
    homes = [model.parent.resolve(), model.resolve().parent]
    # Also allow the Hugging Face cache's `blobs` folders, to which it links each file.
    for folder in model.absolute().parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            homes += [(each / "blobs").resolve() for each in folder.parents[:2]]
    if not (
        is_inside(location) and any(Path(os.path.realpath(file)).is_relative_to(h) for h in homes)
    ):
        raise BadModel(f"its external data {location} lies outside the model's folder")
    if not os.path.isfile(file):  # noqa: PTH113 (it does not raise for an overlong name)
        raise BadModel(f"its external data {location} is missing from {model.parent.absolute()}")
    return file


def array_of(tensor: onnx.TensorProto, model: Path) -> Array:
    """Read a stored tensor as an array. Large external data is memory-mapped, not loaded."""
    dtype, shape = plain_dtype(tensor.data_type), tuple(tensor.dims)
    if dtype is None:
        raise Unsupported(f"the type of the tensor {tensor.name} is not supported")
    if not math.prod(shape):
        return np.empty(shape, dtype)
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return np.asarray(numpy_helper.to_array(tensor))
    location, offset, _ = _external_location(tensor)
    count = math.prod(shape)
    file = _beside(model, location)
    # Read small tensors into memory, since each memory map holds a file open.
    if count < 2**20:
        return np.fromfile(file, dtype, count, offset=offset).reshape(shape)
    return np.asarray(np.memmap(file, dtype, "r", offset, shape))


def narrow_array_of(tensor: onnx.TensorProto, model: Path) -> Array:
    """Read a stored tensor whose type NumPy may lack, such as bfloat16 or int4."""
    if plain_dtype(tensor.data_type) is not None:
        return array_of(tensor, model)
    try:
        return np.asarray(numpy_helper.to_array(embedded(tensor, model)))
    except ValueError as error:
        raise BadModel(f"the data of the tensor {tensor.name} does not match its shape") from error


def embedded(tensor: onnx.TensorProto, model: Path) -> onnx.TensorProto:
    """Return the tensor with its data inline, for use in another file."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return tensor
    if plain_dtype(tensor.data_type) is not None:
        return numpy_helper.from_array(array_of(tensor, model), tensor.name)
    location, offset, length = _external_location(tensor)
    data = np.fromfile(_beside(model, location), np.uint8, length or -1, offset=offset).tobytes()
    return onnx.TensorProto(
        name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data
    )
