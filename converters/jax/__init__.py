"""JAX gets a pure function to compile, from weights, inputs and a key to outputs and buffers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
from jax import Array

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Graph, Node
from samegraph.graph.passes.layout import Layout, channels_last
from samegraph.graph.passes.precision import mixed
from samegraph.graph.tags import tag

from . import (  # noqa: F401 (they register their operators)
    attention,
    convolutions,
    dense,
    elementwise,
    norms,
    pools,
    recurrent,
    tensors,
)
from .chains import with_chains_ended
from .table import OPERATORS
from .windows import Images

TAKES_ANY_DTYPE = True
_ON_IMAGES = (
    *("Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool", "MaxPool", "Resize"),
    *("BatchNormalization", "GroupNormalization"),
)
_MAX_FROZEN_BYTES = 2**30  # a program is copied as it is compiled, and cannot exceed 2 GiB


def data_formats(graph: Graph, target: Target) -> tuple[str, ...]:
    return ("nhwc", "nchw")


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    """Build the function.

    The program's handles are its weight arguments; the rest are constants.
    """
    graph = OPERATORS.lower(graph)
    images = Images(is_last=target.data_format == "nhwc", on_cpu=target.device == "cpu")
    graph, layout = channels_last(graph) if images.is_last else (graph, Layout())
    graph = mixed(graph, target.precision)
    graph = with_chains_ended(graph) if images.on_cpu else graph
    is_large = sum(array.nbytes for array in graph.weights.values()) > _MAX_FROZEN_BYTES
    taken = graph.state if graph.training or is_large else ()
    buffers = graph.buffers if graph.training else ()
    with_buffers = replace(graph, outputs=graph.outputs + buffers)

    def network(
        weights: dict[str, Array], inputs: list[Array], key: Array | None
    ) -> tuple[list[Array], dict[str, Array]]:
        leaves = graph.weights | weights | dict(zip(graph.inputs, inputs, strict=True))
        nodes = _with_settings(graph, images, key)
        made = OPERATORS.evaluate(with_buffers, leaves, nodes, lambda x, _: jax.named_scope(tag(x)))
        count = len(graph.outputs)
        return made[:count], dict(zip(buffers, made[count:], strict=True))

    handles = {name: graph.weights[name] for name in taken}
    return Program(graph, network, handles, layout, target.data_format)


def _with_settings(graph: Graph, images: Images, key: Array | None) -> Iterator[Node]:
    """Add the layout and the random key to the nodes' attributes.

    Batch norm's new statistics become outputs, under the old ones' names.
    """
    for index, node in enumerate(graph.nodes):
        added: dict[str, Any] = {"images": images} if node.op in _ON_IMAGES else {}
        if node.op in ("LSTM", "RNN"):
            added["infers_on_cpu"] = images.on_cpu and not graph.training
        if node.op == "Dropout":
            added["key"] = jax.random.fold_in(key, index)
        extra_outputs = node.inputs[3:] if node.attributes.get("training") else node.extra_outputs
        yield replace(node, attributes=node.attributes | added, extra_outputs=extra_outputs)
