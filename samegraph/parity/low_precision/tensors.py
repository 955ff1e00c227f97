"""Evaluates every tensor of an ONNX file by its exact meaning, on one batch."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx

from samegraph.errors import Unsupported
from samegraph.graph.model import Array, Arrays, Graph, TensorType
from samegraph.onnx_io.file import OnnxFile, needed_nodes, open_onnx
from samegraph.onnx_io.from_onnx import read_for_batch
from samegraph.onnx_io.stored import narrow_array_of
from samegraph.parity.observation import outputs_of
from samegraph.parity.reference.evaluation import Reference

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_MAKE_SEQUENCES = ("SequenceConstruct", "SplitToSequence")


def read_at(file: OnnxFile, inputs: Arrays, is_quantised: bool = False) -> Graph:
    """Import a file for inference on these inputs. Raises `Unsupported` if it has no graph."""
    graph = read_for_batch(file, inputs, is_quantised)
    if graph.unsupported_reason:
        raise Unsupported(graph.unsupported_reason)
    return graph


def widened_inputs(inputs: Arrays) -> Arrays:
    """The inputs with float16 as float32, which the reference can perturb."""
    return {k: x.astype(np.float32) if x.dtype == np.float16 else x for k, x in inputs.items()}


class FileNodes:
    """A file's nodes, and how they are connected."""

    def __init__(self, path: Path, inputs: Iterable[str]) -> None:
        self.file = open_onnx(path)
        proto = self.file.model.graph
        self.inputs = list(inputs)
        self.outputs = [value.name for value in proto.output]
        self.nodes = needed_nodes(proto)
        """The nodes that the outputs depend on, in an order in which they can run."""
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.consumers: dict[str, list[onnx.NodeProto]] = {}
        for node in self.nodes:
            for name in filter(None, node.input):
                self.consumers.setdefault(name, []).append(node)
        self.initializers = {tensor.name: tensor for tensor in proto.initializer}
        self.computed = self._reached_from_inputs(())
        """The tensors that depend on the inputs' values or shapes. The rest come from weights."""
        self.varying = self._reached_from_inputs(("Shape", "Size"))
        """The tensors that depend on the inputs' values."""

    def _reached_from_inputs(self, stops: tuple[str, ...]) -> set[str]:
        reached = set(self.inputs)
        for node in self.nodes:
            if node.op_type not in stops and reached.intersection(node.input):
                reached.update(filter(None, node.output))
        return reached


class FileTensors(FileNodes):
    """A file's nodes, and the values of their tensors."""

    def __init__(self, reference: Reference, path: Path, inputs: Arrays) -> None:
        super().__init__(path, inputs)
        self._reference = reference
        inner = self._inner_tensors()
        self.file.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        self.graph = read_at(self.file, inputs)
        """The canonical graph, with the file's inner tensors as further outputs."""
        self.values: Arrays = {}
        """The computed tensors and the scales. Quantised and half-precision ones are in float32."""
        self.evaluate(inputs)

    def evaluate(self, inputs: Arrays) -> None:
        """Replace the values with those of another batch."""
        inputs = widened_inputs(inputs)
        self.values = inputs | outputs_of(self._reference.float32_builder.build(self.graph), inputs)

    def dtype(self, name: str) -> str:
        """A tensor's dtype in the file."""
        return self.graph.stored_dtypes.get(name) or self.values[name].dtype.name

    def types(self) -> dict[str, TensorType]:
        """The shapes of the tensors in `values`, with their dtypes in the file."""
        return {name: TensorType(x.shape, self.dtype(name)) for name, x in self.values.items()}

    def parameter(self, name: str) -> Array:
        """The values of a scale or a zero point, in float32."""
        if name in self.initializers:
            return narrow_array_of(self.initializers[name], self.file.path).astype(np.float32)
        return self.values[name].astype(np.float32)

    def smallest(self, name: str) -> float:
        """A tensor's smallest value, or that of the stored tensors that it is made from."""
        if name in self.values or name in self.initializers:
            return float(self.parameter(name).min(initial=0))
        node = self.producers[name]
        candidates = [self.smallest(each) for each in node.input if each]
        for attribute in node.attribute:
            if attribute.HasField("t"):
                candidates.append(
                    float(narrow_array_of(attribute.t, self.file.path).min(initial=0))
                )
            elif attribute.name == "value_float":
                candidates.append(attribute.f)
        return min(candidates, default=0)

    def _inner_tensors(self) -> list[str]:
        """The computed tensors that nodes read, and the scales that are not initializers."""
        wanted = set(self.computed)
        for node in self.nodes:
            if node.op_type.startswith((QUANTIZE, DEQUANTIZE, "QGemm", "QLinear")):
                wanted.update(node.input[1:])
        return [
            name
            for name, node in self.producers.items()
            if name in wanted and name in self.consumers and name not in self.outputs
            if node.op_type not in _MAKE_SEQUENCES
        ]
