"""Cases that converters have got wrong in public, each with its right value, on every backend."""

from dataclasses import replace

import numpy as np
import pytest

from samegraph.backends.catalogue import ALL
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.graph.passes.modes import for_inference
from samegraph.onnx_io.file import open_onnx
from samegraph.onnx_io.from_onnx import read_onnx
from samegraph.onnx_io.inputs import Inputs
from samegraph.parity.isolation import cotangent_name, with_cotangents
from samegraph.parity.observation import GRADIENT, OUTPUT, STATISTIC
from samegraph.parity.reference_data import Case, ReferenceData
from tests.support.lab import assert_passes
from tests.support.models.networks import Network
from tests.support.models.random_nodes import Sheet


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1).reshape(shape)


HALVING = {"strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
ONES = np.ones((1, 1, 3, 3))
STEP = np.ones((1, 1, 1))
# One unit and one step. The gates' biases are 1, 2, 3 and 0.5, and the cell starts at 1.
CELL = sigmoid(3) * 1 + sigmoid(1) * np.tanh(0.5)
LSTM = [np.zeros((1, 4, 1)), np.zeros((1, 4, 1)), [[1, 2, 3, 0.5, 0, 0, 0, 0]], "", STEP, STEP]
# Both gates are at one half, and only the candidate's recurrent bias is not zero.
GRU = [np.zeros((1, 3, 1)), np.zeros((1, 3, 1)), [[0, 0, 0, 0, 0, 1]]]

# Name: operator, input, stored operands, attributes, opset, the right output.
CASES = {
    "a ceil_mode window that would start in the padding": (
        *("MaxPool", counting(1, 1, 5, 5), [], {"kernel_shape": [2, 2], **HALVING}, 19),
        [[[[1, 3, 5], [11, 13, 15], [21, 23, 25]]]],
    ),
    "the average's divisor under ceil_mode": (
        *("AveragePool", counting(1, 1, 4, 4), []),
        *({"kernel_shape": [3, 3], "count_include_pad": 1, **HALVING}, 19),
        [[[[14 / 9, 30 / 9, 2], [57 / 9, 11, 6], [4.5, 7.5, 4.0]]]],
    ),
    "SAME_UPPER with a stride": (
        *("Conv", np.ones((1, 1, 4, 4)), [ONES], {"strides": [2, 2], "auto_pad": "SAME_UPPER"}, 11),
        [[[[9, 6], [6, 4]]]],
    ),
    "SAME_LOWER with a stride": (
        *("Conv", np.ones((1, 1, 4, 4)), [ONES], {"strides": [2, 2], "auto_pad": "SAME_LOWER"}, 11),
        [[[[4, 6], [6, 9]]]],
    ),
    "LRN's alpha and window": (
        *("LRN", np.full((1, 8, 1, 1), 10), [], {"size": 5, "alpha": 1.0}, 13),
        np.reshape([0.4581, 0.3704, *[0.3139] * 4, 0.3704, 0.4581], (1, 8, 1, 1)),
    ),
    "LRN's even window reaches further up than down": (
        *("LRN", counting(1, 3, 1, 1), [], {"size": 2, "alpha": 2.0, "beta": 1.0}, 13),
        np.reshape([1 / 6, 2 / 14, 3 / 10], (1, 3, 1, 1)),
    ),
    "LSTM's gate order": (
        *("LSTM", STEP, LSTM, {"hidden_size": 1}, 14),
        [[[[sigmoid(2) * np.tanh(CELL)]]]],
    ),
    "GRU's reset after the product": (
        *("GRU", STEP, GRU, {"hidden_size": 1, "linear_before_reset": 1}, 14),
        [[[[np.tanh(0.5) / 2]]]],
    ),
    "GRU's reset before the product": (
        *("GRU", STEP, GRU, {"hidden_size": 1}, 14),
        [[[[np.tanh(1) / 2]]]],
    ),
    "Softmax at opset 11": ("Softmax", np.ones((2, 3, 4)), [], {}, 11, np.full((2, 3, 4), 1 / 12)),
    "Softmax at opset 13": ("Softmax", np.ones((2, 3, 4)), [], {}, 13, np.full((2, 3, 4), 1 / 4)),
    "the exact GELU": ("Gelu", [-2.5], [], {}, 20, [-0.015524]),
    "the tanh GELU": ("Gelu", [-2.5], [], {"approximate": "tanh"}, 20, [-0.015084]),
    "Slice at opset 7": ("Slice", [1, 2, 3], [], {"starts": [1], "ends": [9]}, 7, [2, 3]),
    "Pad at opset 7": ("Pad", [1, 2], [], {"pads": [1, 0], "value": 5.0}, 7, [5, 1, 2]),
    "Clip at opset 7": ("Clip", [-2, 0.5, 3], [], {"max": 1.0}, 7, [-2, 0.5, 1]),
    "Unsqueeze at opset 7": ("Unsqueeze", [1, 2], [], {"axes": [1]}, 7, [[1], [2]]),
    "ReduceSum at opset 7": ("ReduceSum", [[1, 2], [3, 4]], [], {"axes": [0]}, 7, [[4, 6]]),
    "nearest at a third": (
        *("Resize", counting(9), ["", [1 / 3]]),
        *({"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, 13, [1, 4, 7]),
    ),
    "a size by a scale that float32 rounds down": (
        *("Resize", np.ones(30), ["", [0.7]], {}, 13, np.ones(21)),
    ),
    "nearest at an exact tie": (
        *("Resize", counting(20), ["", [0.3]], {"nearest_mode": "round_prefer_ceil"}),
        *(13, [2, 6, 9, 12, 16, 19]),
    ),
    "nearest at opset 10": ("Resize", counting(4), [[0.75]], {}, 10, [1, 3, 4]),
    "Resize at opset 10": ("Resize", [[1, 3]], [[1, 2]], {"mode": "linear"}, 10, [[1, 2, 3, 3]]),
}


def one_node(folder, op, x, stored, attributes, opset):
    sheet = Sheet(0, opset)
    operands = [
        each if isinstance(each, str) else sheet.stored(each, np.float32) for each in stored
    ]
    sheet.add(op, sheet.input(*np.shape(x)), *operands, **attributes)
    inputs = Inputs({"x0": TensorType(np.shape(x))}, 1, has_free_batch=False)
    return read_onnx(open_onnx(sheet.save(folder / "node.onnx")), inputs)


def outcome(lab, backend, folder, graph, inputs, expected):
    ReferenceData(folder).add("program", Case(graph, inputs, expected, {}))
    worker = lab.worker(backend, "train" if graph.training else "infer")
    return worker.rpc().conform(folder=str(folder))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", ALL)
def test_the_right_value(lab, tmp_path, backend, case):
    op, x, *rest, right = CASES[case]
    graph = for_inference(one_node(tmp_path, op, x, *rest))
    expected = {OUTPUT: {graph.outputs[0]: np.float32(right)}}
    assert outcome(lab, backend, tmp_path, graph, {"x0": np.float32(x)}, expected) == "pass"


@pytest.mark.parametrize("backend", ALL)
def test_the_running_variance_is_onnxs_biased_one(lab, tmp_path, backend):
    x = np.float32([[1], [3], [3]])
    graph = one_node(tmp_path, "BatchNormalization", x, [[1], [0], [0], [0]], {"momentum": 0.0}, 15)
    inputs = {"x0": x, graph.targets[0]: x}
    expected = {STATISTIC: {"w2": np.float32([7 / 3]), "w3": np.float32([0.8889])}}
    assert outcome(lab, backend, tmp_path, graph, inputs, expected) == "pass"


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("backend", ALL)
def test_the_gradients_at_a_tie_sum_to_one(lab, tmp_path, backend, op):
    graph = for_inference(one_node(tmp_path, op, np.ones(4), [], {}, 18))
    # Each of the four is the one weight, which so gets the sum of their gradients.
    (node,) = graph.nodes
    spread = replace(node, op="Expand", inputs=("w",), output="x0", attributes={"shape": (4,)})
    weights, types = {"w": np.float32([2])}, graph.types | {"w": TensorType((1,))}
    graph = replace(graph, nodes=(spread, node), types=types, inputs=(), weights=weights)
    graph = with_cotangents(replace(graph, parameters=("w",)))
    inputs, expected = {cotangent_name(node.output): np.float32([1])}, {"w": np.float32([1])}
    assert outcome(lab, backend, tmp_path, graph, inputs, {GRADIENT: expected}) == "pass"


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("backend", ALL)
def test_a_depthwise_convolution_is_one_operator(lab, tmp_path, backend, mode):
    x, filters = np.ones((2, 16, 5, 5)), np.ones((16, 1, 3, 3))
    graph = one_node(tmp_path, "Conv", x, [filters], {"group": 16}, 20)
    ReferenceData(tmp_path).add(
        "program", Case(graph if mode == "train" else for_inference(graph), {}, {}, {})
    )
    operators = lab.worker(backend, mode).rpc().converted_operators(folder=str(tmp_path))
    assert sum("Conv" in op for op in operators) == 1


def test_onnx_runtime_trains_a_grouped_volume_one_group_at_a_time(lab, tmp_path):
    """Whole, its gradient writes past a buffer, and the worker dies only now and then."""
    x, filters = np.ones((2, 4, 5, 5, 5)), np.ones((4, 2, 3, 3, 3))
    graph = one_node(tmp_path, "Conv", x, [filters], {"group": 2}, 20)
    ReferenceData(tmp_path).add("program", Case(graph, {}, {}, {}))
    operators = lab.worker("onnxruntime", "train").rpc().converted_operators(folder=str(tmp_path))
    assert operators.count("Conv") == 2


def test_mxnet_trains_a_convolution_over_transposed_features(lab):
    """As in a text classifier, whose embeddings have their features last."""
    network = Network(20, 32)
    network.add("Mul", network.weight(32)).add("Transpose", perm=[0, 2, 1]).conv(16, 32, 5)
    assert_passes(lab.check_parity(lab.specimen(network.classify()), "mxnet", "train"))


def test_mxnet_trains_through_channels_that_are_joined_within_a_block(lab):
    """As in a DenseNet that grows by 12."""
    network = Network(3, 8, 8).conv(20, 3, 1, 1)
    before = network.last
    network.conv(12, 20, 1, 1).add("Concat", before, axis=1).conv(16, 32, 3, 3)
    assert_passes(lab.check_parity(lab.specimen(network.classify()), "mxnet", "train"))


@pytest.mark.parametrize("backend", ALL)
def test_training_through_a_pool_of_constants(lab, tmp_path, backend):
    """As timm counts a padded window's pixels. Checked alone, it is an output that never varies."""
    kinds = {"ones": (1, 1, 3, 3), "share": (1, 1, 1, 1), "w": (1, 1, 1, 1), "y": (1, 1, 1, 1)}
    window = {"kernel": (3, 3), "strides": (1, 1), "pads": (0,) * 4, "count_pads": True}
    nodes = Node("p", "AveragePool", ("ones",), "share", window), Node("r", "Relu", ("w",), "y")
    weights = {"ones": np.float32(counting(1, 1, 3, 3)), "w": np.ones(kinds["w"], np.float32)}
    types = {name: TensorType(shape) for name, shape in kinds.items()}
    graph = with_cotangents(Graph(nodes, types, (), ("share", "y"), weights, ("w",)))
    expected = {OUTPUT: {"share": 5 * weights["w"]}, GRADIENT: {"w": 3 * weights["w"]}}
    inputs = {cotangent_name("y"): 3 * weights["w"]}
    assert outcome(lab, backend, tmp_path, graph, inputs, expected) == "pass"
