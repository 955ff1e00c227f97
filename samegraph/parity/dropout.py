"""Dropout is random, so it is checked by its statistics."""

import math
from dataclasses import replace

import numpy as np

from samegraph.executable import Builder
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.parity.cut import cotangent_name, with_cotangents
from samegraph.parity.distance import LEAST_BOUND, relative_error
from samegraph.parity.findings import Finding
from samegraph.parity.observation import GRADIENT, OUTPUT, observe

_SHAPE = (64, 4096)
_DEVIATIONS = 6  # a correct backend strays further once in 500 million checks


def check_dropout(builder: Builder, graph: Graph) -> list[Finding]:
    distinct = {node.attributes["ratio"]: node for node in reversed(graph.nodes_of("Dropout"))}
    return [finding for node in distinct.values() for finding in _check(builder, node)]


def _check(builder: Builder, node: Node) -> list[Finding]:
    ones, keep = np.ones(_SHAPE, np.float32), 1 - node.attributes["ratio"]
    alone = Graph(
        nodes=(replace(node, inputs=("ones",), output="dropped"),),
        types=dict.fromkeys(("ones", "dropped"), TensorType(_SHAPE)),
        inputs=(),
        outputs=("dropped",),
        weights={"ones": ones},
        parameters=("ones",),
    )
    executable = builder.build(with_cotangents(alone))
    first, second = (observe(executable, {cotangent_name("dropped"): ones}) for _ in range(2))
    output = first[OUTPUT]["dropped"]
    kept, kept_again = output != 0, second[OUTPUT]["dropped"] != 0

    def share(what: str, events: np.ndarray, chance: float) -> Finding:
        allowed = _DEVIATIONS * math.sqrt(chance * (1 - chance) / events.size)
        return Finding(node, "forward", what, abs(float(events.mean()) - chance), allowed)

    scale_error = relative_error(output, kept / keep)
    mask_error = relative_error(first[GRADIENT]["ones"], output)
    return [
        share("the share kept", kept, keep),
        share("the share kept in two calls running", kept & kept_again, keep**2),
        Finding(node, "forward", "the scale of what is kept", scale_error, LEAST_BOUND),
        Finding(node, "backward", "the gradient's mask", mask_error, LEAST_BOUND),
    ]
