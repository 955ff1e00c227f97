"""The ready-made importer onnx-tf, given the graph as ONNX in the last opset that it follows.

A user's own file is not passed on, since the importer refuses what exporters write today.
"""

from typing import Any

import onnx
import tensorflow as tf
from onnx_tf.backend import prepare
from onnx_tf.handlers.backend.rnn_mixin import RNNMixin
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unsupported, summary
from samegraph.graph.model import Graph
from samegraph.graph.shapes import GATES

from .onnxruntime.old_opsets import table_for
from .onnxruntime.writer import serialised

_OPSET = 14
_OPERATORS = table_for("onnx-tf", _OPSET)


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    if target.precision != Precision.FP32:
        raise Unsupported("onnx-tf multiplies matrices in float32 alone")
    graph = _OPERATORS.lower(graph)
    for op in GATES:
        if len(graph.nodes_of(op)) > 1:
            raise Unsupported(f"onnx-tf would give every {op} the weights of the first")
    names = {name: f"t{index}" for index, name in enumerate(graph.types)}  # used as keywords
    model = onnx.load_from_string(serialised(graph, _OPERATORS, _OPSET, names))
    for index, node in enumerate(model.graph.node):  # their names are used as scopes
        node.name = f"n{index}"
    try:
        frozen = _imported(model)
    except MemoryError:
        raise
    except Exception as error:  # it refuses with errors of every type
        raise Unsupported(f"onnx-tf cannot import it ({_cause(error)})") from error
    return Program(graph, frozen, {})


def _imported(model: onnx.ModelProto) -> Any:
    """Import, trace and freeze the model.

    Unfrozen, it would transpose each filter on every call.
    """
    for handler in RNNMixin.__subclasses__():  # each keeps the cell of the model before
        handler.rnn_cell = None
    imported = prepare(model, logging_level="WARNING")

    def network(*inputs: tf.Tensor) -> list[tf.Tensor]:
        outputs = imported.tf_module(**dict(zip(imported.inputs, inputs, strict=True)))
        return [outputs[name] for name in imported.outputs]

    signature = (imported.signatures[name] for name in imported.inputs)
    traced = tf.function(network, autograph=False).get_concrete_function(*signature)
    return convert_variables_to_constants_v2(traced, lower_control_flow=False)


def _cause(error: Exception) -> str:
    """Return the error's message without the stack that AutoGraph puts before it."""
    converted = getattr(error, "ag_error_metadata", None)
    return " ".join(converted.cause_message.split())[:240] if converted else summary(error)
