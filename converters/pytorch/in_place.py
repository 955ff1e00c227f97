"""Lets activations and sums overwrite an operand that nothing needs again, as modules do."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

from samegraph.graph.model import Graph, Node

from .edges import Links, rewritten
from .table import OPERATORS

_IN_PLACE = {
    "Add": lambda a, b: a.add_(b),
    "Clip": lambda x, low, high: x.clamp_(low, high),
    "Gelu": torch.ops.aten.gelu_.default,
    "HardSwish": partial(functional.hardswish, inplace=True),
    "LeakyRelu": lambda x, alpha: functional.leaky_relu(x, alpha, inplace=True),
    "Relu": torch.relu_,
    "Silu": partial(functional.silu, inplace=True),
}
for _op, _function in _IN_PLACE.items():
    OPERATORS.register(f"{_op}InPlace")(_function)
OPERATORS.register("HardTanh")(lambda x, low, high: functional.hardtanh(x, low, high))

_LAYERS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm")
# Their results are no views, and their gradients do not read them.
_SPARE_IN_TRAINING = (*_LAYERS, "Add")
_SPARE_IN_INFERENCE = (*_SPARE_IN_TRAINING, "GroupNormalization", "Linear", "MatMul", "Mul")


def in_place(graph: Graph, is_mixed: bool) -> Graph:
    """Make nodes work in place where that is safe.

    Under autocast (`is_mixed`) sums do not, since one may be wider than its operand.
    """
    # For the others, autograd would first copy what they overwrite.
    ops = {"Add", "Relu"} if graph.training else set(_IN_PLACE)
    ops -= {"Add"} if is_mixed else set()
    spare = _SPARE_IN_TRAINING if graph.training else _SPARE_IN_INFERENCE

    def rule(node: Node, links: Links) -> Node | None:
        if node.op == "Clip" and graph.training:
            return _hard_tanh(node, links)
        if node.op not in ops:
            return None
        for inputs in (node.inputs, node.inputs[::-1]):
            if (
                links.producer(inputs[0], *spare)
                and graph.types[inputs[0]] == graph.types[node.output]
            ):
                return replace(node, op=f"{node.op}InPlace", inputs=inputs)
        return None

    return rewritten(graph, rule)


def _hard_tanh(clip: Node, links: Links) -> Node | None:
    """Replace a Clip after a layer with HardTanh, whose gradient is one kernel.

    The two differ only exactly at the bounds, which a layer's results miss.
    """
    is_ordered = clip.attributes["low"] < clip.attributes["high"]
    follows_layer = links.producer(clip.inputs[0], *_LAYERS)
    return replace(clip, op="HardTanh") if is_ordered and follows_layer else None
