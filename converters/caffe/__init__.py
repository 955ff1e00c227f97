"""Caffe gets a prototxt, which is written here, outside its old Python."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Graph

from ..retired import lowered, noting_spent_inputs
from . import arithmetic, spatial, tensors  # noqa: F401
from .net import Blob, Net
from .table import OPERATORS


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    graph = lowered(graph, target, OPERATORS, "Caffe")
    net = Net(graph)
    leaves = {x: Blob(net, graph.types[x].shape, leaf=x) for x in (*graph.inputs, *graph.weights)}
    made = OPERATORS.evaluate(graph, leaves, scope=noting_spent_inputs(graph, net))
    outputs = dict(zip(graph.outputs, made, strict=True))
    if graph.loss:
        outputs[graph.loss].layer("Power", loss_weight=1)
    blobs = [net.name_of(blob) for blob in outputs.values()]
    net.check_gradients_add_up()
    native = {"prototxt": net.prototxt(), "outputs": blobs, "divisors": _divisors(net)}
    return Program(graph, native, net.locations)


def _divisors(net: Net) -> dict[str, float]:
    """Return each batch norm's count at which the decayed sums that Caffe keeps are averages."""
    norms = {x["name"]: x["batch_norm_param"] for x in net.layers if x["type"] == "BatchNorm"}
    return {
        name: 1 if norm["use_global_stats"] else 1 / (1 - norm["moving_average_fraction"])
        for name, norm in norms.items()
    }
