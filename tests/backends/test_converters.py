"""The operators on every real framework: ONNX's own cases, and random nodes through the gate."""

import re

import pytest
from onnx import TensorProto

from samegraph.backends.catalogue import ALL, BACKENDS
from tests.support.models.fusions import fusions
from tests.support.models.networks import Network
from tests.support.models.node_cases import outcomes
from tests.support.models.random_nodes import sheet
from tests.support.models.rare_nodes import rare_sheet

INFERRING = [*ALL, "openvino"]
# What each backend may refuse among ONNX's own cases.
REFUSALS = {
    "tensorflow": "no Scatter",
    "mxnet": r"not support \w+ tensors|no (BitwiseAnd|Mod|Scatter|TopK)",
    "onnxruntime": "Could not find an implementation",
    "openvino": r"float64 as float32|int64 as int32|output shape \[.*0",
}


def wired():
    """Branches, a weight used twice, an output that is read again, and awkward names."""
    network = Network(4, 9, 8)
    left = network.conv(3, 4, 1, 1, name="a/b: c").add("Relu").last
    network.add("MaxPool", on="input", kernel_shape=[3, 3], pads=[1] * 4)
    network.add("Concat", left, axis=-3).add("Concat", network.last, axis=2)
    network.add("Mul", network.weight(7, 1, 1)).conv(6, 7, 3, 3, strides=[2, 2]).batch_norm(6)
    network.add("ReduceMean", network.stored([2, 3]), keepdims=0).expose()
    shared = network.weight(6, 6)
    network.add("Gemm", shared, name="größe 0").add("Relu").expose()
    return network.add("Gemm", shared, network.weight(6), transB=1).classify()


@pytest.fixture(scope="module")
def specimens(lab):
    return {
        "random": lab.specimen(sheet(0), batches=(None, None)),
        "fusions": lab.specimen(fusions(), batches=(None, None)),
        "rare": lab.specimen(rare_sheet(0), batches=(None, None)),
        "wired": lab.specimen(wired()),
    }


@pytest.mark.parametrize("network", ["random", "fusions", "wired"])
@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("backend", ALL)
def test_parity(lab, specimens, backend, mode, network):
    parity = lab.check_parity(specimens[network], backend, mode)
    assert parity.verdict == "pass", parity.detail


@pytest.mark.parametrize(
    ("backend", "mode"),
    [("pytorch", "train"), ("tensorflow", "train"), ("jax", "train"), ("onnxruntime", "infer")],
)
def test_parity_of_rare_operators(lab, specimens, backend, mode):
    lab.assert_passes(specimens["rare"], backend, mode)


@pytest.mark.parametrize("from_graph", [False, True])
@pytest.mark.parametrize("network", ["fusions", "wired"])
def test_openvino_parity(lab, specimens, network, from_graph):
    parity = lab.check_parity(specimens[network], "openvino", "infer", from_graph=from_graph)
    assert parity.verdict == "pass", parity.detail


def test_openvino_parity_on_random_nodes(lab):
    """From the graph, since its own reading of some of these pools and resizes is wrong."""
    specimen = lab.specimen(sheet(0, integer_bits=32), batches=(None, None))
    parity = lab.check_parity(specimen, "openvino", "infer", from_graph=True)
    assert parity.verdict == "pass", parity.detail


@pytest.mark.parametrize("backend", INFERRING)
def test_onnxs_own_cases(lab, node_cases, backend):
    readable = [case for case in node_cases if case.folder]
    assert len(readable) > 150
    found = outcomes(lab, backend, readable)
    others = {name: outcome for name, outcome in found.items() if outcome != "pass"}
    refusal = f"refused: .*({REFUSALS.get(backend, 'no such reason')})"
    assert {name: x for name, x in others.items() if not re.match(refusal, x)} == {}


@pytest.mark.parametrize(
    ("backend", "mode"),
    [(name, mode) for name in INFERRING[1:] for mode in BACKENDS[name].runners],
)
def test_no_backend_borrows_another_framework(lab, specimen, backend, mode):
    worker = lab.loaded(specimen, backend, mode)
    worker.rpc().build()
    assert {"torch", "jax", *INFERRING} & set(worker.rpc().imported()) == {backend}


def test_onnx_runtime_trains_through_float64(lab):
    network = Network(4)
    network.add("Mul", network.weight(4)).add("Cast", to=TensorProto.DOUBLE)
    lab.assert_passes(
        lab.specimen(network.add("Cast", to=TensorProto.FLOAT)), "onnxruntime", "train"
    )


def count(operators, word):
    return sum(number for name, number in operators.items() if word in name)


def test_tensorflow_transposes_only_where_it_flattens(lab, specimen):
    worker = lab.loaded(specimen, "tensorflow", "infer")
    operators = worker.rpc().tensorflow_operators(phase="inference")
    assert count(operators, "Transpose") == 1
    assert count(operators, "FusedConv2D") == 2
    assert count(operators, "BiasAdd") == 0


@pytest.mark.parametrize("phase", ["backward", "iteration"])
def test_tensorflow_differentiates_by_the_weights_alone(lab, specimen, phase):
    worker = lab.loaded(specimen, "tensorflow", "train")
    operators = worker.rpc().tensorflow_operators(phase=phase)
    assert count(operators, "Conv2DBackpropFilter") == 2
    assert count(operators, "Conv2DBackpropInput") == 1
    assert operators["_MklNativeMaxPool"] == operators["_MklNativeMaxPoolGrad"] == 1
