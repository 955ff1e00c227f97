"""Divides a quantised or half-precision file into groups of nodes with no rounding inside.

A *conversion* is a QuantizeLinear or a DequantizeLinear. The other nodes that compute on the
inputs are the *operators*. A node's *depth* counts the roundings to integers on the way to it.
"""

from collections.abc import Iterator

import onnx

from samegraph.onnx_io.file import node_name
from samegraph.parity.low_precision.tensors import DEQUANTIZE, QUANTIZE, FileNodes, FileTensors
from samegraph.parity.onnx_files.tracing import REARRANGING

Nodes = list[onnx.NodeProto]

DYNAMIC_QUANTISERS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")
"""The operators that quantise their first input to the range that it has."""
_INDEX_DTYPES = ("int64", "int32", "bool")
# A longer group is cut into runs of this many nodes, which overlap by more than a fusion's length.
_LONGEST_GROUP, _OVERLAP = 64, 16


def may_quantise_input(node: onnx.NodeProto, tensors: FileNodes) -> bool:
    """Whether an engine may round the node's float input to 8 bits, in a way of its own."""
    if node.op_type == "MatMulNBits":
        return any(each.name == "accuracy_level" and each.i > 1 for each in node.attribute)
    if node.op_type in ("MatMul", "Gemm"):
        # ONNX Runtime makes a MatMulNBits of a product whose weights alone are quantised.
        first, second = (tensors.producers.get(name, node) for name in node.input[:2])
        has_weights = second.op_type == DEQUANTIZE and node.input[1] not in tensors.computed
        return has_weights and first.op_type != DEQUANTIZE
    return bool(node.op_type == "DynamicQuantizeLSTM")


def quantises_output(node: onnx.NodeProto) -> bool:
    """Whether the node's first output may be the result of rounding to integers."""
    return bool(node.op_type in (QUANTIZE, "QGemm") or node.op_type.startswith("QLinear"))


class RoundingGroups:
    """Chooses the groups of one file."""

    def __init__(self, tensors: FileTensors) -> None:
        self._tensors = tensors
        self.conversions = [x for x in tensors.nodes if x.op_type in (QUANTIZE, DEQUANTIZE)]
        self.operators = [
            node
            for node in tensors.nodes
            if node.op_type not in (QUANTIZE, DEQUANTIZE) and any(map(self.is_fed, node.output))
        ]
        self._depths = self._find_depths()

    def is_fed(self, name: str) -> bool:
        """Whether a group takes this tensor as an input. Weights and shapes are stored in it."""
        tensors = self._tensors
        if name in tensors.varying:
            return True
        is_known = name in tensors.computed and name in tensors.values
        return is_known and tensors.dtype(name) not in _INDEX_DTYPES

    def _find_depths(self) -> dict[str, int]:
        tensors = self._tensors
        rounded = set()
        for node in tensors.nodes:
            if quantises_output(node) or node.op_type == DEQUANTIZE:
                rounded.add(node.output[0])
            if node.op_type in DYNAMIC_QUANTISERS or may_quantise_input(node, tensors):
                rounded.add(node.input[0])
        of_tensors = dict.fromkeys(tensors.inputs, 0)
        of_nodes = {}
        for node in tensors.nodes:
            fed = (name for name in node.input if name in of_tensors and self.is_fed(name))
            depth = max((of_tensors[name] + (name in rounded) for name in fed), default=0)
            of_nodes[node_name(node)] = depth
            of_tensors |= dict.fromkeys(node.output, depth)
        return of_nodes

    def has_no_rounding(self, nodes: Nodes) -> bool:
        """Whether no result of one of these nodes is rounded on its way to another."""
        return len({self._depths[node_name(node)] for node in nodes}) == 1

    def lone_operators(self) -> Nodes:
        """The operators to check alone. Those that only move data are checked in their groups."""
        return [node for node in self.operators if not _only_moves(node, self._tensors)]

    def fusible(self) -> Iterator[Nodes]:
        """Yield the connected groups of operators that have one depth, unless checked alone."""
        # Label each operator with a representative of its group, merging groups along the edges.
        parents = {node_name(node): node_name(node) for node in self.operators}

        def root(name: str) -> str:
            while parents[name] != name:
                name = parents[name] = parents[parents[name]]
            return name

        for node in self.operators:
            for source in filter(None, map(self._tensors.producers.get, node.input)):
                if node_name(source) in parents and self.has_no_rounding([source, node]):
                    parents[root(node_name(node))] = root(node_name(source))
        groups: dict[str, Nodes] = {}
        for node in self.operators:
            groups.setdefault(root(node_name(node)), []).append(node)
        for group in groups.values():
            if len(group) > 1 or _only_moves(group[0], self._tensors):
                starts = range(0, max(len(group) - _OVERLAP, 1), _LONGEST_GROUP - _OVERLAP)
                yield from (group[start : start + _LONGEST_GROUP] for start in starts)

    def with_conversions(self, operators: Nodes) -> Nodes:
        """Add the conversions around these operators, without which no engine would fuse them.

        Engines look for whole pairs, so each side gets its QuantizeLinear and its DequantizeLinear.
        """
        tensors = self._tensors
        inside = {node_name(node) for node in operators}
        added = []
        for node in operators:
            for name in filter(self.is_fed, node.input):
                if node.op_type not in DYNAMIC_QUANTISERS and not may_quantise_input(node, tensors):
                    added += self._pair_before(name)
            # An approximate kernel can be many steps off, so its float results are compared.
            if not any(may_quantise_input(each, tensors) for each in operators):
                added += [each for name in node.output for each in self._pair_after(name)]
        inside.update(map(node_name, added))
        return [node for node in tensors.nodes if node_name(node) in inside]

    def _pair_before(self, name: str) -> Nodes:
        producers = self._tensors.producers
        if (dequantize := producers.get(name)) is None or dequantize.op_type != DEQUANTIZE:
            return []
        quantize = producers.get(dequantize.input[0])
        return [quantize, dequantize] if quantize and quantize.op_type == QUANTIZE else [dequantize]

    def _pair_after(self, name: str) -> Nodes:
        tensors = self._tensors
        readers = tensors.consumers.get(name, [])
        is_only_quantised = all(x.op_type == QUANTIZE and x.input[0] == name for x in readers)
        if not readers or not is_only_quantised or name in tensors.outputs:
            return []
        for later in tensors.consumers.get(readers[0].output[0], []):
            if later.op_type == DEQUANTIZE and tensors.parameter(later.input[1]).size == 1:
                return [readers[0], later]
        return readers[:1]


def _only_moves(node: onnx.NodeProto, tensors: FileTensors) -> bool:
    """Whether the node only moves data, or has a sequence, which cannot be an input or output."""
    used = (name for name in (*node.input, *node.output) if name in tensors.consumers)
    has_sequence = any(name in tensors.computed and name not in tensors.values for name in used)
    return has_sequence or node.op_type in REARRANGING
