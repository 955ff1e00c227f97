"""Holds OpenVINO to the precision asked for, which it would silently change.

It drops a model's casts. Half precision is a setting, by which it places its own.
"""

from typing import Any

import numpy as np
import openvino as ov

from samegraph.errors import Unsupported
from samegraph.graph.model import Array, Arrays

_HINT = "INFERENCE_PRECISION_HINT"
_HINTS = {"fp16": ov.Type.f16, "bf16": ov.Type.bf16}
_PRODUCTS = (
    *("Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNCell", "RNNSeq"),
    "ScaledDotProductAttention",
)
_AS_INT32 = "OpenVINO computes int64 as int32"
_NUMPY_TYPES = {"boolean", "f16", "f32", "f64"} | {
    f"{sign}{bits}" for sign in "iu" for bits in (8, 16, 32, 64)
}
_HALF_TYPES = {"bf16", "f16"}
_ONLY_STORE = ("Const", "Constant", "Convert", "Input", "Output", "Reorder")
_PASS_VALUES_ON = ("Concat", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_TAKE_BOUNDS = ("Slice", "StridedSlice")


def settings(precision: str) -> dict[str, Any]:
    kind = _HINTS.get(precision, ov.Type.f32)
    return {_HINT: kind, "KV_CACHE_PRECISION": kind, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def check_model(model: ov.Model) -> None:
    for port in (*model.inputs, *model.outputs):
        if (kind := port.element_type.get_type_name()) not in _NUMPY_TYPES:
            raise Unsupported(f"{port.any_name} is of type {kind}, not an array of plain numbers")
    for node in model.get_ordered_ops():
        kinds = [port.get_element_type() for port in node.outputs()]
        if ov.Type.f64 in kinds and node.get_type_name() not in _ONLY_STORE:
            raise Unsupported(f"OpenVINO computes float64 as float32, as in {node.friendly_name}")
        is_long_constant = node.get_type_name() == "Constant" and kinds == [ov.Type.i64]
        if is_long_constant and _exceeds_int32(node.data) and (consumer := _exact_consumer(node)):
            raise Unsupported(f"{_AS_INT32}, and {consumer} reads a constant that does not fit")


def check_compiled(compiled: ov.CompiledModel, model: ov.Model, precision: str) -> None:
    """The settings are only hints, so ask what became of them, and of each kernel."""
    half = _HINTS.get(precision)
    if half is not None and compiled.get_property(_HINT) != half:
        raise Unsupported(f"OpenVINO has no {precision} for this processor")
    for setting, wanted in settings(precision).items():
        if (found := compiled.get_property(setting)) != wanted:
            raise Unsupported(f"OpenVINO would lower the precision: its {setting} is {found}")
    computed = (node for node in model.get_ops() if node.get_type_name() != "Constant")
    own = {port.element_type.get_type_name() for node in computed for port in node.outputs()}
    for node in compiled.get_runtime_model().get_ordered_ops():
        layer, kind = (node.rt_info[key].astype(str) for key in ("layerType", "runtimePrecision"))
        if half is None:
            is_wrong = kind in _HALF_TYPES - own and layer not in _ONLY_STORE
        else:
            is_wrong = layer in _PRODUCTS and kind != half.get_type_name()
        if is_wrong:
            raise Unsupported(f"OpenVINO would compute {node.friendly_name} in {kind}")


def weight_types(compiled: ov.CompiledModel) -> list[str]:
    """The `Runner.weight_types` of a compiled model."""
    types = []
    for node in compiled.get_runtime_model().get_ordered_ops():
        layer, kind = (node.rt_info[key].astype(str) for key in ("layerType", "runtimePrecision"))
        if layer in _PRODUCTS and kind.startswith(("i", "u")):
            types.append("integer")
        elif layer in _PRODUCTS:
            types.append("half" if kind in _HALF_TYPES else "float32")
    return types


def check_inputs(inputs: Arrays) -> None:
    for name, array in inputs.items():
        if array.dtype.kind in "iu" and _exceeds_int32(array):
            raise Unsupported(f"{_AS_INT32}, and the input {name} does not fit")


def _exceeds_int32(array: Array) -> bool:
    return not np.array_equal(array, array.astype(np.int32))


def _exact_consumer(node: ov.Node) -> str | None:
    """A node that needs these very values. A slice's bounds can be clamped, and often are huge."""
    for use in node.output(0).get_target_inputs():
        consumer = use.get_node()
        if consumer.get_type_name() in _PASS_VALUES_ON:
            if found := _exact_consumer(consumer):
                return found
        elif consumer.get_type_name() not in _TAKE_BOUNDS or use.get_index() == 0:
            return str(consumer.friendly_name)
    return None
