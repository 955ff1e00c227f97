"""A backend's worker whose converter gets one node wrong, in one of many ways."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from samegraph.contracts import Program, Source, Target
from samegraph.executable import Builder
from samegraph.graph.model import Graph, Node
from samegraph.graph.operators import expand
from samegraph.graph.sketch import Sketch, Tensor, concat
from samegraph.parity.evidence import Evidence
from samegraph.parity.observation import OUTPUT, observe
from samegraph.workers import backend_service

Fault = Callable[..., Tensor]
"""Takes the operator, the node's inputs and its attributes."""


def _with(**changed: Any) -> Fault:
    return lambda op, x, *rest, **attributes: x.apply(op, *rest, **attributes | changed)


def _operand(position: int, change: Callable[[Tensor], Tensor]) -> Fault:
    def fault(op: str, *operands: Tensor, **attributes: Any) -> Tensor:
        x, *rest = (change(x) if place == position else x for place, x in enumerate(operands))
        return x.apply(op, *rest, **attributes)

    return fault


def _shifted_padding(op: str, x: Tensor, *rest: Tensor, pads: Any, **attributes: Any) -> Tensor:
    top, left, bottom, right = pads
    return x.apply(op, *rest, pads=(top - 1, left, bottom + 1, right), **attributes)


def _steeper(x: Tensor) -> Tensor:
    """The same values, with a gradient 1.001 times as large: Floor has none."""
    fixed = (x * 2.0**30).apply("Floor") * 2.0**-30
    return x + (x - fixed) * 0.001


def _swapped_gates(w: Tensor) -> Tensor:
    first, second, third, fourth = w.split(4, 1)
    return concat([first, third, second, fourth], 1)


def _average(op: str, x: Tensor, **window: Any) -> Tensor:
    return x.apply("AveragePool", **window, count_pads=False)


def _unbiased(op: str, x: Tensor, scale: Tensor, shift: Tensor, **attributes: Any) -> Tensor:
    return x.apply(op, scale * (1 - 1 / x.shape[-1]) ** 0.5, shift, **attributes)


def _is_padded(node: Node) -> bool:
    return bool(node.attributes["pads"][0])


def _has_bias(node: Node) -> bool:
    return len(node.inputs) > 2


_WEIGHTED = ("Conv", "Gemm", "MatMul", "LSTM")
# Kind: the operators, which nodes of them, the fault, and the mode that shows it.
FAULTS: dict[str, tuple[tuple[str, ...], Callable[[Node], object], Fault, str]] = {
    "shifted padding": (("Conv",), _is_padded, _shifted_padding, "infer"),
    "mirrored filter": (("Conv",), _is_padded, _operand(1, lambda w: w.flip(3)), "infer"),
    "average for maximum": (("MaxPool",), bool, _average, "infer"),
    "leaky ReLU": (("Relu",), bool, lambda op, x: x.apply("LeakyRelu", alpha=0.001), "infer"),
    "dropped bias": (("Conv", "Gemm"), _has_bias, _operand(2, lambda b: b * 0), "infer"),
    "dropped recurrent bias": (("LSTM",), bool, _operand(3, lambda b: b * 0), "infer"),
    "another epsilon": (
        ("BatchNormalization", "LayerNormalization"),
        bool,
        _with(epsilon=1e-3),
        "infer",
    ),
    "another momentum": (("BatchNormalization",), bool, _with(momentum=0.99), "train"),
    "unbiased variance": (("LayerNormalization",), bool, _unbiased, "infer"),
    "swapped gates": (("LSTM",), bool, _operand(1, _swapped_gates), "infer"),
    "reversed sequence": (("LSTM",), bool, _operand(0, lambda x: x.flip(0)), "infer"),
    "the other GELU": (("Gelu",), bool, _with(approximate="tanh"), "infer"),
    "softmax over another axis": (("Softmax",), bool, _with(axis=2), "infer"),
    "weight times 1.001": (_WEIGHTED, bool, _operand(1, lambda w: w * 1.001), "infer"),
    "weight gradient times 1.001": (_WEIGHTED, bool, _operand(1, _steeper), "train"),
    "input gradient times 1.001": (_WEIGHTED, bool, _operand(0, _steeper), "train"),
}


class _Faulty:
    def __init__(self, converter: Any, kind: str, output: str) -> None:
        self._converter, self._fault, self._output = converter, FAULTS[kind][2], output

    def convert(self, graph: Graph, target: Target, source: Source | None) -> Program:
        graph = replace(graph, types=dict(graph.types), weights=dict(graph.weights))
        nodes: list[Node] = []
        for node in graph.nodes:
            if node.output == self._output:

                def rule(*operands: Tensor, op: str = node.op, **attributes: Any) -> Tensor:
                    return self._fault(op, *operands, **attributes)

                nodes += expand(node, rule, graph, set(graph.state), Sketch(graph.types))
            else:
                nodes.append(node)
        program: Program = self._converter.convert(replace(graph, nodes=(*nodes,)), target, None)
        return program


class Service(backend_service.Service):
    def check_planted(self, kind: str, output: str, evidence: str) -> dict[str, Any]:
        """The verdict, and whether the final outputs alone would have shown the fault."""
        sound = self._builder
        self._builder = Builder(_Faulty(sound.converter, kind, output), sound.runner, sound.target)
        try:
            case = Evidence(Path(evidence)).program()
            assert case is not None
            observed = observe(self._checked(), case.inputs)[OUTPUT]
            pairs = [(observed[x], case.expected[OUTPUT][x]) for x in case.graph.model_outputs]
            return {
                "parity": self.check(evidence),
                "allclose": not all(np.allclose(*pair, rtol=1e-3, atol=1e-4) for pair in pairs),
            }
        finally:
            self._builder = sound
