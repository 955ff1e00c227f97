import shutil
from dataclasses import replace

import numpy as np
import pytest

from samegraph.errors import Unsupported
from samegraph.graph.model import Node
from samegraph.graph.operators import OperatorTable
from samegraph.graph.passes.layout import channels_last
from samegraph.graph.passes.modes import for_inference
from samegraph.graph.store import graph_digest, load_arrays, load_graph, save_arrays, save_graph
from samegraph.onnx_io.from_onnx import read_at_batch
from tests.support.models.networks import Network, every_kind


@pytest.fixture
def read(tmp_path):
    return lambda network: read_at_batch(network.save(tmp_path / "network.onnx"), 3)


@pytest.fixture
def graph(read):
    return read(every_kind())


def test_a_ceil_mode_window_may_not_start_in_the_padding(read):
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    graph = read(Network(1, 5, 5).add("MaxPool", **window).classify())
    assert graph.types[graph.nodes[0].output].shape == (3, 1, 3, 3)


@pytest.mark.parametrize(
    ("rule", "pads"),
    [("SAME_UPPER", (0, 0, 1, 1)), ("SAME_LOWER", (1, 1, 0, 0)), ("VALID", (0, 0, 0, 0))],
)
def test_auto_pad_with_a_stride(read, rule, pads):
    graph = read(Network(1, 4, 4).conv(1, 1, 3, 3, strides=[2, 2], auto_pad=rule).classify())
    assert graph.nodes[0].attributes["pads"] == pads


def test_missing_operators_are_listed_together(read):
    network = Network(4).add("Unique").add("Bernoulli")
    assert "support Bernoulli, Unique" in read(network).unsupported_reason


def test_a_refusal_names_its_node(read):
    reason = read(Network(4).add("NonZero", name="found")).unsupported_reason
    assert reason == "node found (NonZero): the shape of its output depends on the data"


def test_training_keeps_batch_norm_and_dropout_and_has_the_loss(graph):
    (norm,), (dropout,) = graph.nodes_of("BatchNormalization"), graph.nodes_of("Dropout")
    assert norm.attributes == {"epsilon": 1e-5, "momentum": 0.9, "training": True}
    assert graph.buffers == norm.inputs[3:]
    assert dropout.attributes == {"ratio": 0.25}
    assert graph.nodes[-1].op == "SoftmaxCrossEntropyLoss"
    assert graph.parameter_count == 224 + 584 + 16 + 2064 + 85


def test_inference_has_none_of_them(graph):
    graph = for_inference(graph)
    assert not graph.nodes_of("BatchNormalization")[0].attributes["training"]
    assert not graph.nodes_of("Dropout")
    assert (graph.inputs, graph.outputs, graph.loss) == (("input",), ("head:0",), None)


def test_channels_last_transposes_only_before_the_flatten(graph):
    moved, layout = channels_last(graph)
    (transpose,) = moved.nodes_of("Transpose")
    assert transpose.inputs == (graph.nodes_of("MaxPool")[0].output,)
    assert moved.types["input"].shape == (3, 8, 8, 3)
    np.testing.assert_equal(layout.restore(moved.weights), graph.weights)


def test_a_stored_graph_comes_back_whole(graph, tmp_path):
    save_graph(graph, tmp_path / "graph.json")
    loaded = load_graph(tmp_path / "graph.json")
    assert replace(loaded, weights={}) == replace(graph, weights={})
    np.testing.assert_equal(loaded.weights, graph.weights)


def test_a_mapped_array_is_stored_again_without_a_copy(tmp_path):
    values = np.arange(2**21, dtype=np.float32)
    first, second = tmp_path / "first", tmp_path / "second"
    index = save_arrays({"whole": values}, first)
    whole = load_arrays(index, first)["whole"]
    again = save_arrays({"whole": whole, "reversed": whole[::-1], "half": whole[: 2**20]}, second)
    assert again["whole"] == index["whole"]
    name = f"tensors/{index['whole']}.npy"
    assert (second / name).samefile(first / name)
    shutil.rmtree(first)
    expected = {"whole": values, "reversed": values[::-1], "half": values[: 2**20]}
    np.testing.assert_equal(load_arrays(again, second), expected)


def test_the_digest_follows_structure_and_weights(graph, tmp_path):
    def digest(graph):
        save_graph(graph, tmp_path / "graph.json")
        return graph_digest(tmp_path / "graph.json")

    nudged = graph.weights | {"w0": np.nextafter(graph.weights["w0"], np.float32(9))}
    others = [replace(graph, weights=nudged), for_inference(graph)]
    assert len({digest(each) for each in [graph, graph, *others]}) == 3


def test_an_operator_table_fails_loudly(graph):
    table = OperatorTable("toy")
    table.register("Relu")(abs)
    assert table.apply(Node("n", "Relu", ("x",), "y"), [-2], {}) == 2
    with pytest.raises(ValueError, match="Relu is registered twice"):
        table.register("Relu")(abs)
    with pytest.raises(Unsupported, match="toy converter has no Add, BatchNormalization, Conv"):
        table.lower(graph)
