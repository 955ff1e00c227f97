"""Holds a file's half-precision and quantised tensors as float32, and tracks their real dtypes.

float32 represents each of their values exactly, so the usual readers and the float64 reference
work on them unchanged. `Tensor.stored_dtype` says what the file has instead.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor
from samegraph.graph.model import Array
from samegraph.onnx_io.stored import array_of, narrow_array_of

HALF_DTYPES = ("float16", "bfloat16")
INTEGER_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (2, 4, 8, 16)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (2, 4, 8, 16)},
}
"""The integer types that values are quantised to, each with its smallest and largest value."""
# These only select among their operand's values. Arithmetic on 8-bit integers would wrap around.
_SELECTING = {
    *("Clip", "Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Expand", "Flatten"),
    *("Gather", "GatherElements", "GatherND", "Identity", "Max", "MaxPool", "Min", "Pad"),
    *("ReduceMax", "ReduceMin", "Relu", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze"),
    *("Tile", "Transpose", "Trilu", "Unsqueeze", "Where"),
}


def dtype_name(element_type: int) -> str:
    """The name of an ONNX element type, as NumPy or ml_dtypes has it, or "" if it has none."""
    try:
        return str(helper.tensor_dtype_to_np_dtype(element_type).name)
    except KeyError:
        return ""


def element_type(dtype: str) -> int:
    """The ONNX element type of a dtype, which may be one that NumPy lacks."""
    return next(int(x) for x in helper.get_all_tensor_dtypes() if dtype_name(x) == dtype)


def stored_as(tensor: Tensor, dtype: str | None) -> Tensor:
    """Mark a reader's new result with the dtype that it has in the file."""
    tensor.stored_dtype = dtype
    return tensor


class StoredTypes:
    """The importer's handling of the dtypes that the graph holds as float32."""

    def __init__(self, path: Path, held: set[str]) -> None:
        """`held` are the dtypes to hold as float32."""
        self._path, self.held = path, held

    def of_file(self, tensors: dict[str, Any]) -> dict[str, str]:
        """The real dtypes of those tensors that are held as float32.

        It is empty if all of them are half-precision constants, which leaves a float32 model.
        """
        held = {
            name: tensor
            for name, tensor in tensors.items()
            if isinstance(tensor, Tensor) and tensor.stored_dtype in self.held
        }
        if all(x.is_constant and x.stored_dtype in HALF_DTYPES for x in held.values()):
            return {}
        return {name: str(tensor.stored_dtype) for name, tensor in held.items()}

    def array(self, tensor: onnx.TensorProto) -> Array:
        """Read a stored tensor."""
        if dtype_name(tensor.data_type) not in self.held:
            return array_of(tensor, self._path)
        return narrow_array_of(tensor, self._path).astype(np.float32)

    def input(self, leaf: Tensor) -> Tensor:
        """The tensor that the nodes read in place of this input of the model."""
        return stored_as(leaf.cast("float32") if leaf.dtype in self.held else leaf, leaf.dtype)

    def cast(self, node: onnx.NodeProto, operands: Sequence[Any]) -> Tensor | None:
        """Read a Cast or CastLike that is to or from a held dtype. None for any other node."""
        if node.op_type == "Cast":
            dtype = dtype_name(helper.get_node_attr_value(node, "to"))
        elif node.op_type == "CastLike":
            dtype = operands[1].stored_dtype
        else:
            return None
        x: Tensor = operands[0]
        if dtype not in self.held and not (dtype == "float32" and x.stored_dtype in self.held):
            return None
        if dtype in INTEGER_RANGES and x.stored_dtype not in (*INTEGER_RANGES, "bool"):
            x = x.cast("int32")  # this drops the fraction
        x = x.cast("float32")
        # Round only what is stored. An engine may keep more digits of a computed tensor.
        if x.value is not None and dtype in HALF_DTYPES:
            with np.errstate(over="ignore"):
                rounded = x.value.astype(dtype).astype(np.float32)
            x = x.builder.weight(x.builder.fresh_name(), rounded, x.is_constant)
        elif x.value is not None:
            x = x.builder.weight(x.builder.fresh_name(), x.value, x.is_constant)
        elif x is operands[0]:
            x = x.builder.named(x, x.builder.fresh_name())
        return stored_as(x, dtype)

    def infer(self, node: onnx.NodeProto, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Give each unmarked float result the dtype of the node's first float operand or value."""
        sources = [dtype_name(each.t.data_type) for each in node.attribute if each.HasField("t")]
        for operand in operands:
            for each in operand if isinstance(operand, list | tuple) else [operand]:
                if isinstance(each, Tensor) and each.dtype == "float32":
                    sources.append(each.stored_dtype or each.dtype)
        inherited = sources[0] if sources else "float32"
        for result in results:
            if isinstance(result, Tensor) and result.stored_dtype is None:
                result.stored_dtype = inherited if result.dtype == "float32" else result.dtype
                is_integer = result.dtype == "float32" and inherited in INTEGER_RANGES
                if is_integer and not _selects(node):
                    raise Unsupported(f"it is not supported in {inherited}")


def _selects(node: onnx.NodeProto) -> bool:
    modes = [each.s for each in node.attribute if each.name == "mode"]
    return node.op_type in _SELECTING or (node.op_type == "Resize" and modes in ([], [b"nearest"]))
