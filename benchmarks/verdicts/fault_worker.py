"""A backend's worker whose converter gets one node, or one group of nodes, wrong."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.builder import Tensor
from samegraph.graph.model import Graph, Node
from samegraph.graph.operators import with_nodes_replaced
from samegraph.parity.checks.gate import at_weights_of
from samegraph.parity.observation import OUTPUT, observe
from samegraph.parity.reference_data import ReferenceData
from samegraph.plugins import load_plugin
from samegraph.worker import backend_service

_KINDS = load_plugin(str(Path(__file__).with_name("fault_kinds.py"))).KINDS


class _Faulty:
    """`chain` has the outputs of the nodes that must all be in a graph, each reading the last."""

    def __init__(self, converter: Any, kind: str, chain: list[str]) -> None:
        self._converter, self._fault, self._chain = converter, _KINDS[kind], chain

    def convert(self, graph: Graph, target: Target, source: Source | None) -> Program:
        producers, chain = {node.output: node for node in graph.nodes}, self._chain
        is_whole = producers.keys() >= set(chain)
        if is_whole and all(first in producers[second].inputs for first, second in pairwise(chain)):
            graph = self._changed(graph, producers[chain[len(self._fault.after)]])
        program: Program = self._converter.convert(graph, target, None)
        return program

    def _changed(self, graph: Graph, node: Node) -> Graph:
        place = node.inputs.index(self._chain[0]) if self._fault.on_edge else 0

        def rule(*operands: Tensor, **attributes: Any) -> Tensor:
            changed: Tensor = self._fault.change(node.op, *operands, **attributes)
            return changed

        def on_edge(*operands: Tensor, **attributes: Any) -> Tensor:
            given = [*operands]
            given[place] = self._fault.change(given[place])
            return given[0].apply(node.op, *given[1:], **attributes)

        chosen = on_edge if self._fault.on_edge else rule
        return with_nodes_replaced(graph, lambda each: chosen if each is node else None)


class Service(backend_service.Service):
    def plant(self, kind: str, chain: list[str], reference_data: str) -> bool:
        """Plant a fault in place of the last. Tells whether the final outputs alone show it."""
        faulty = _Faulty(self._asked.converter, kind, chain)
        self._builder = replace(self._builder, converter=faulty)
        case = ReferenceData(Path(reference_data)).program()
        assert case is not None
        observed = observe(at_weights_of(case, self._checked()), case.inputs)[OUTPUT]
        pairs = [(observed[x], case.expected[OUTPUT][x]) for x in case.graph.model_outputs]
        return not all(np.allclose(*pair, rtol=1e-3, atol=1e-4) for pair in pairs)
