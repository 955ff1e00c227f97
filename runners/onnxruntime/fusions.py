"""Finds the nodes behind each kernel of a model that ONNX Runtime has optimised.

A kernel keeps a node's name, or extends it, or makes a tensor that the graph knows.
"""

import re
from collections.abc import Sequence

import onnx

from samegraph.backends.contracts import Event, Program
from samegraph.graph.model import Node
from samegraph.graph.shapes import PRODUCTS

from ..common.fusions import FusionFinder
from ..common.onnx_names import nodes_by_onnx_name

_BLOCKED = re.compile(r"(.*?)(_bn|_mul)?_nchwc(_token_\d+)?")
_MOVES = re.compile("Reorder(In|Out)put|Memcpy.*|Reshape|Transpose|Squeeze|Unsqueeze|Cast|Identity")
_MULTIPLIES = re.compile("Conv|Gemm|MatMul|Attention|LSTM|GRU|RNN")
_GRADIENT = "_Grad/"


def attribute_kernels(kernels: Sequence[onnx.NodeProto], program: Program) -> dict[str, Event]:
    """For each kernel's name, an event with its nodes, which lacks only its times."""
    origins = _Origins(program)
    backward = _backward_kernels(kernels)
    forward = [kernel for kernel in kernels if kernel.name not in backward]
    anchors = {kernel.name: origins.anchors(kernel) for kernel in forward}
    made = {origins.tensor(name) for kernel in forward for name in kernel.output}
    made |= {name for nodes in anchors.values() for node in nodes for name in node.outputs}
    nodes = {kernel.name: origins.fused(kernel, anchors[kernel.name], made) for kernel in forward}
    nodes |= {x.name: origins.differentiated(x, anchors) for x in kernels if x.name in backward}
    return {
        kernel.name: Event(
            kernel.op_type,
            start_ms=0,
            ms=0,
            part="backward" if kernel.name in backward else "forward",
            nodes=tuple(node.name for node in nodes[kernel.name]),
        )
        for kernel in kernels
    }


def _backward_kernels(kernels: Sequence[onnx.NodeProto]) -> set[str]:
    """The kernels that are not needed for the outputs that a training model yields."""
    pauses = [kernel for kernel in kernels if kernel.op_type == "YieldOp"]
    if not pauses:
        return set()
    needed, later = set(pauses[0].input), set()
    for kernel in reversed(kernels):
        if needed.intersection(kernel.output):
            needed.update(filter(None, kernel.input))
        else:
            later.add(kernel.name)
    return later


class _Origins:
    def __init__(self, program: Program) -> None:
        self._finder = FusionFinder(program.graph)
        self._tensors = {handle: name for name, handle in program.handles.items()}
        self._named = nodes_by_onnx_name(program)
        self._claimed: set[str] = set()

    def tensor(self, handle: str) -> str:
        return self._tensors.get(handle, handle)

    def _producers(self, handles: Sequence[str]) -> list[Node]:
        producers = self._finder.producers
        return [producers[name] for name in map(self.tensor, handles) if name in producers]

    def _by_name(self, name: str) -> list[Node]:
        """Fusions add their own name to that of a node, and a change of layout adds a number."""
        if name not in self._named:
            name = re.sub(r"_token_\d+$", "", name)
        while name not in self._named and "/" in name and re.search("Fusion|Transformer", name):
            name = name.rpartition("/")[0]
        return self._named.get(name) or self._named.get(name.removeprefix("fused "), [])

    def anchors(self, kernel: onnx.NodeProto) -> list[Node]:
        """The nodes that the kernel itself points to. Kernels must come in order."""
        named = self._by_name(kernel.name)
        if _MOVES.fullmatch(kernel.op_type):  # these take over the tensors of others
            return named
        if not named and (blocked := _BLOCKED.fullmatch(kernel.name)):
            named = self._with_epilogue(kernel, self._producers([blocked[1]]))
        elif named and kernel.op_type == "Gemm" and "MatMulAddFusion" in kernel.name:
            named = named + self._finder.following(named[-1], "Add")
        found = [x for x in named + self._producers(kernel.output) if x.output not in self._claimed]
        self._claimed.update(node.output for node in found)
        return found

    def _with_epilogue(self, kernel: onnx.NodeProto, nodes: list[Node]) -> list[Node]:
        """A convolution in the blocked layout takes in a sum and an activation once it is named."""
        if nodes and kernel.op_type == "Conv":
            if len(kernel.input) == 4 and nodes[-1].op != "Add":
                nodes += self._finder.following(nodes[-1], "Add")
            for attribute in kernel.attribute:
                if attribute.name == "activation" and nodes[-1].op != attribute.s.decode():
                    nodes += self._finder.following(nodes[-1], attribute.s.decode())
        return nodes

    def fused(self, kernel: onnx.NodeProto, anchors: list[Node], made: set[str]) -> list[Node]:
        whole = {node.output for node in self._named.get(kernel.name, ())}
        ends = () if "Attention" in kernel.op_type else PRODUCTS
        nodes = [
            node
            for anchor in anchors
            for node in (
                [anchor] if anchor.output in whole else self._finder.fused_into(anchor, made, ends)
            )
        ]
        if _MULTIPLIES.search(kernel.op_type):
            return nodes
        return [node for node in nodes if node.op not in PRODUCTS or node.output in whole]

    def differentiated(self, kernel: onnx.NodeProto, anchors: dict[str, list[Node]]) -> list[Node]:
        """The gradient builder names its nodes and their inner tensors after the forward node."""
        for name in (kernel.name, *kernel.output):
            if _GRADIENT in name:
                forward = name.partition(_GRADIENT)[0]
                return self._by_name(forward) or anchors.get(forward, [])
        return []
