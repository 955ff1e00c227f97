"""Checks dropout by its statistics, since its results are random."""

import math
from dataclasses import replace

import numpy as np

from samegraph.backends.executable import ProgramBuilder
from samegraph.graph.flow import reached_from
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.parity.distance import MIN_BOUND, relative_error
from samegraph.parity.findings import Finding
from samegraph.parity.isolation import cotangent_name, with_cotangents
from samegraph.parity.observation import GRADIENT, OUTPUT, observe

_SHAPE = (64, 4096)
# The bound in standard deviations. A correct backend exceeds it once in 500 million checks.
_DEVIATIONS = 6


def check_dropout(builder: ProgramBuilder, graph: Graph) -> list[Finding]:
    """Check each distinct dropout ratio in the graph, on a large tensor of ones."""
    varying = reached_from(graph, (*graph.inputs, *graph.parameters))
    nodes = graph.nodes_of("Dropout")
    by_ratio = {x.attributes["ratio"]: x for x in reversed(nodes) if x.inputs[0] in varying}
    findings = [finding for node in by_ratio.values() for finding in _check(builder, node)]
    # Also check dropout of a constant, as stochastic depth uses. A framework might fold it, and
    # then reuse one mask for every call.
    masks = [node for node in nodes if node.inputs[0] not in varying]
    return findings + (_check(builder, masks[-1], of_constant=True) if masks else [])


def _check(builder: ProgramBuilder, node: Node, of_constant: bool = False) -> list[Finding]:
    """Run one dropout twice on ones, and check its masks, its scale and its gradient.

    With `of_constant`, it drops from a constant, and the result multiplies a parameter.
    """
    ones = np.ones(_SHAPE, np.float32)
    keep = 1 - node.attributes["ratio"]
    nodes = [replace(node, inputs=("ones",), output="dropped")]
    weights = {"ones": ones}
    if of_constant:
        nodes = [replace(node, inputs=("constant",), output="mask")]
        nodes.append(Node(node.name, "Mul", ("ones", "mask"), "dropped"))
        weights["constant"] = ones
    types = dict.fromkeys([*weights, *(each.output for each in nodes)], TensorType(_SHAPE))
    alone = Graph(tuple(nodes), types, (), ("dropped",), weights, parameters=("ones",))
    executable = builder.build(with_cotangents(alone))
    first, second = (observe(executable, {cotangent_name("dropped"): ones}) for _ in range(2))
    output = first[OUTPUT]["dropped"]
    kept, kept_again = output != 0, second[OUTPUT]["dropped"] != 0

    def share(what: str, events: np.ndarray, chance: float) -> Finding:
        """Compare the fraction of true `events` with the probability that each should have."""
        allowed = _DEVIATIONS * math.sqrt(chance * (1 - chance) / events.size)
        return Finding(node, "forward", what, abs(float(events.mean()) - chance), allowed)

    scale_error = relative_error(output, kept / keep)
    mask_error = relative_error(first[GRADIENT]["ones"], output)
    return [
        share("the share kept", kept, keep),
        share("the share kept in two successive calls", kept & kept_again, keep**2),
        Finding(node, "forward", "the scale of what is kept", scale_error, MIN_BOUND),
        Finding(node, "backward", "the gradient's mask", mask_error, MIN_BOUND),
    ]
