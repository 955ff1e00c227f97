"""Keras gets a `keras.Model` that makes the calls to `keras.ops` that its own layers make."""

from dataclasses import replace

import keras

from samegraph.backends.contracts import Program, Source
from samegraph.config.precisions import check_device_has
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unsupported
from samegraph.graph.model import Graph
from samegraph.graph.passes.layout import channels_last
from samegraph.graph.passes.modes import pruned
from samegraph.graph.passes.precision import mixed

from . import (  # noqa: F401 (they register their operators)
    broadcasting,
    convolutions,
    dense,
    elementwise,
    norms,
    pools,
    recurrent,
    tensors,
)
from .network import Network
from .passes import channels_first, with_weights_prepared
from .table import ON_TENSORFLOW, OPERATORS


def data_formats(graph: Graph, target: Target) -> tuple[str, ...]:
    # Without channels-first kernels for TensorFlow's CPU, Keras transposes at every layer there.
    return ("nhwc",) if ON_TENSORFLOW and target.device == "cpu" else ("nhwc", "nchw")


def _check_precision(target: Target) -> None:
    device, precision = target.device, target.precision
    if ON_TENSORFLOW:
        from ..tensorflow.hardware import check_precision

        check_precision(target)
    if (keras.config.backend(), device, precision) == ("torch", "cpu", Precision.FP16):
        raise Unsupported("on PyTorch's CPU, Keras computes float16 matrix products in float32")
    check_device_has(precision, device)


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    _check_precision(target)
    if not graph.training:
        graph = replace(graph, parameters=(), buffers=())  # constants, which lowering folds
    arranged = channels_last if target.data_format == "nhwc" else channels_first
    graph, layout = arranged(OPERATORS.lower(graph))
    graph = with_weights_prepared(mixed(graph, target.precision))
    if ON_TENSORFLOW:
        graph = broadcasting.with_sums_guarded(graph)
    if not graph.training:
        graph = pruned(graph)
    network = Network(graph)
    return Program(graph, network, network.handles(), layout, target.data_format)
