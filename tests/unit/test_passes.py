"""The passes that every backend's graph goes through: folding and precision."""

from dataclasses import replace

import numpy as np
import pytest

from samegraph.graph.passes.folding import with_norms_folded
from samegraph.graph.passes.modes import for_inference
from samegraph.graph.passes.precision import mixed, widened
from samegraph.onnx_io.from_onnx import read_at_batch
from tests.support.models.networks import Network, every_kind


@pytest.fixture
def read(tmp_path):
    return lambda network: read_at_batch(network.save(tmp_path / "network.onnx"), 2)


@pytest.mark.parametrize("bias", [False, True])
def test_a_folded_convolution_gives_what_the_norm_gave(read, bias):
    graph = for_inference(read(Network(3, 1, 1).conv(4, 3, 1, 1, bias=bias).batch_norm(4)))
    (conv, norm), x = graph.nodes, np.array([0.5, -2, 3])
    filters, *added = (graph.weights[name].squeeze() for name in conv.inputs[1:])
    scale, shift, mean, variance = (graph.weights[name] for name in norm.inputs[1:])
    expected = (filters @ x + sum(added) - mean) / np.sqrt(variance + 1e-5) * scale + shift
    folded = with_norms_folded(graph)
    (node,) = folded.nodes
    filters, added = (folded.weights[name].squeeze() for name in node.inputs[1:])
    assert (node.name, node.outputs) == (conv.name, graph.outputs)
    assert filters @ x + added == pytest.approx(expected, rel=1e-5)


def test_a_norm_stays_in_training_and_where_its_input_is_read_again(read):
    training = read(every_kind())
    shared = for_inference(read(Network(3, 4, 4).conv(4, 3, 1, 1).expose().batch_norm(4)))
    assert with_norms_folded(training) is training
    assert with_norms_folded(shared) is shared


@pytest.mark.parametrize(("precision", "half"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_mixed_precision_keeps_weights_ends_and_loss_in_float32(read, precision, half):
    graph = mixed(read(every_kind()), precision)

    def types_read_by(op):
        return {tuple(graph.types[x].dtype for x in node.inputs) for node in graph.nodes_of(op)}

    assert types_read_by("Conv") == types_read_by("Gemm") == {(half,) * 3}
    assert types_read_by("BatchNormalization") == {(half, *["float32"] * 4)}
    assert types_read_by("MaxPool") == {(half,)}
    assert types_read_by("SoftmaxCrossEntropyLoss") == {("float32", "int64")}
    ends = (*graph.state, *graph.model_inputs, *graph.outputs)
    assert {graph.types[name].dtype for name in ends} == {"float32"}


def test_a_mask_that_would_overflow_half_precision_is_added_in_float32(read):
    network = Network(4)
    network.add("Gemm", network.weight(4, 4))
    network.add("Add", network.constant(np.float32([0, 0, 0, -1e9])))
    graph = mixed(for_inference(read(network)), "fp16")
    (add,) = graph.nodes_of("Add")
    assert {graph.types[name].dtype for name in add.inputs} == {"float32"}


def test_widening_leaves_no_float32_and_no_integer_changed(read):
    graph = read(every_kind())
    wide = widened(graph)
    assert {kind.dtype for kind in wide.types.values()} == {"float64", "int64"}
    assert {array.dtype.name for array in wide.weights.values()} == {"float64"}
    assert replace(wide, types={}, weights={}) == replace(graph, types={}, weights={})
