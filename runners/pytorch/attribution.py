"""Attributes the operators that a source module ran to the nodes that it was exported as.

A node is named after its module and its ONNX operator. Within a module, calls and nodes of one
kind are paired in order, if there are as many of each and their operands agree in size.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from samegraph.graph.loss import loss_nodes
from samegraph.graph.model import Graph, Node

from ..common.fusions import FusionFinder

_PRODUCT = ("MatMul",)
_SIGNATURES = {
    "linear|addmm|mm|bmm|baddbmm|matmul|addmm_activation": _PRODUCT,
    "scaled_dot_product_attention": (*_PRODUCT, "Softmax", *_PRODUCT),
    r"conv\dd|convolution": ("Conv",),
    r"conv_transpose\dd": ("ConvTranspose",),
    r"max_pool\dd(_with_indices)?": ("MaxPool",),
    r"avg_pool\dd": ("AveragePool",),
    r"mean|adaptive_avg_pool\dd": ("ReduceMean",),
    r"upsample_\w+": ("Resize",),
    "batch_norm": ("BatchNormalization",),
    "layer_norm": ("LayerNormalization",),
    "(masked_)?softmax": ("Softmax",),
    "transform_bias_rescale_qkv": ("Add",),
    "silu": ("Sigmoid", "Mul"),
    "sum": ("ReduceSum",),
    "cat|concat": ("Concat",),
    "embedding": ("Gather",),
    "clamp|hardtanh|relu6": ("Clip",),
    "where|masked_fill": ("Where",),
    "r?sub": ("Sub",),
}
"""ATen's operators, and the ONNX ones that each is sure to be exported with."""
_ALIKE = {"gemm": "matmul", "globalaveragepool": "reducemean"}
_NO_ARITHMETIC = re.compile(
    "view|view_as|reshape|flatten|unflatten|t|transpose|permute|squeeze|unsqueeze|expand|expand_as"
    "|select|slice|narrow|split|split_with_sizes|chunk|unbind|detach|alias|contiguous|clone|to"
    "|empty|zeros|ones|arange"
)


@dataclass(frozen=True)
class Call:
    name: str
    module: str | None
    """The path of the innermost module that was running."""
    shapes: list[Any]

    @property
    def operator(self) -> str:
        return self.name.removeprefix("aten::").strip("_")

    @property
    def kinds(self) -> list[str]:
        found = (ops for names, ops in _SIGNATURES.items() if re.fullmatch(names, self.operator))
        return [op.lower() for op in next(found, [self.operator.replace("_", "")])]

    def may_read(self, node: Node, graph: Graph) -> bool:
        """Whether the operands fit the node's in size. The export adds and removes axes."""
        known = [x for x in self.shapes if x and all(isinstance(size, int) for size in x)]
        sizes = {graph.types[name].size for name in node.inputs}
        return not known or any(math.prod(shape) in sizes for shape in known)


def attribute_calls(
    calls: list[Call], graph: Graph, paths: dict[str, str]
) -> list[tuple[str, ...]]:
    """The names of each call's nodes.

    `paths` maps each path in the network to the one that calls know that module by.
    """
    by_module: dict[str | None, list[int]] = defaultdict(list)
    for index, call in enumerate(calls):
        by_module[call.module].append(index)
    exported: dict[str, list[Node]] = defaultdict(list)
    loss = {node.output for node in loss_nodes(graph)}
    for node in graph.nodes:
        path = node.name.rpartition("/")[0]
        # A module that did not run had its work done by one around it.
        while path and paths.get(path) not in by_module:
            path = path.rpartition(".")[0]
        if node.output not in loss:
            exported[paths[path]].append(node)
    finder = FusionFinder(graph)
    parents = {path.rpartition(".")[0] for path in paths}
    attributed: list[tuple[str, ...]] = [() for _ in calls]
    for path, nodes in exported.items():
        indices = by_module[path]
        working = [at for at in indices if not _NO_ARITHMETIC.fullmatch(calls[at].operator)]
        if path not in parents and len(working or indices) == 1:  # whatever it was exported as
            found = [[node for node in nodes if node.output in finder.from_inputs] or nodes]
            working = working or indices
        else:
            found = _paired([calls[at] for at in working], nodes, graph, finder)
        for index, each in zip(working, found, strict=True):
            attributed[index] = tuple(node.name for node in each)
    return attributed


def _kind(node: Node) -> str:
    kind = re.sub(r"_\d+$", "", node.name.rpartition("/")[2]).lower()
    return _ALIKE.get(kind, kind)


def _paired(
    calls: list[Call], nodes: list[Node], graph: Graph, finder: FusionFinder
) -> list[list[Node]]:
    """Each call's nodes. Products go first, so that their nodes are not taken for other calls'."""
    attributed: list[list[Node]] = [[] for _ in calls]
    wanted: dict[str, list[int]] = defaultdict(list)
    for index, call in enumerate(calls):
        for kind in call.kinds:
            wanted[kind].append(index)
    pieces: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        pieces[node.name].append(node)
    for kind in sorted(wanted, key=lambda kind: kind != "matmul"):
        taken = {node.name for each in attributed for node in each}
        offered = [x for name, x in pieces.items() if _kind(x[0]) == kind and name not in taken]
        if len(offered) != len(wanted[kind]):
            continue
        pairs = list(zip(wanted[kind], offered, strict=True))
        if all(any(calls[at].may_read(node, graph) for node in x) for at, x in pairs):
            for index, found in pairs:
                attributed[index] += found
                attributed[index] += _epilogue(calls[index], found[-1], finder)
    return attributed


def _epilogue(call: Call, node: Node, finder: FusionFinder) -> list[Node]:
    """A product's bias, which is a node of its own on more than two axes, and its activation."""
    bias_at = {"linear": 2, "addmm": 0, "addmm_activation": 0}.get(call.operator)
    nodes = [node]
    if node.op == "MatMul" and bias_at is not None and any(call.shapes[bias_at : bias_at + 1]):
        nodes += finder.following(node, "Add")
    if call.operator == "addmm_activation":
        nodes += finder.following(nodes[-1], "Relu", "Gelu")
    return nodes[1:]
