"""Each operator's awkward cases, through the whole gate on every real framework."""

from functools import cache

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from samegraph.parity.observation import OUTPUT
from samegraph.workers.frameworks import ALL
from tests.support.networks import Network, every_kind


def images():
    return Network(4, 9, 8)


def max_pool(kernel, stride, **attributes):
    return images().add("MaxPool", kernel_shape=[kernel] * 2, strides=[stride] * 2, **attributes)


def branches():
    network = images()
    left = network.conv(3, 4, 1, 1).add("Relu").last
    network.add("MaxPool", on="input", kernel_shape=[3, 3], pads=[1] * 4)
    return network.add("Concat", left, axis=-3).add("Concat", network.last, axis=2)


def dense():
    network = Network(6)
    shared = network.weight(6, 6)
    network.add("Gemm", shared).add("Relu").add("Gemm", shared, network.weight(6), transB=1)
    return network.add("Mul", "input")


CASES = {
    "conv, strided": images().conv(6, 4, 3, 3, strides=[2, 2], pads=[1] * 4),
    "conv, uneven": images().conv(6, 4, 3, 2, strides=[1, 2], pads=[2, 0, 1, 1], bias=False),
    "conv, same lower": images().conv(6, 4, 3, 3, strides=[2, 2], auto_pad="SAME_LOWER"),
    "conv, dilated": images().conv(6, 4, 3, 3, dilations=[2, 2], pads=[2] * 4),
    "conv, grouped": images().conv(6, 2, 3, 3, group=2),
    "conv, depthwise": images().conv(4, 1, 3, 3, group=4, pads=[1] * 4),
    "max pool, padded": max_pool(3, 2, pads=[1] * 4),
    "max pool, ceil": max_pool(2, 2, ceil_mode=1),
    "max pool, ceil into the padding": max_pool(2, 2, pads=[1] * 4, ceil_mode=1),
    "average pool": images().add("AveragePool", kernel_shape=[3, 2], strides=[2, 2]),
    "global average pool": images().add("GlobalAveragePool"),
    "batch norm": images().conv(6, 4, 1, 1).batch_norm(6, epsilon=1e-2, momentum=0.7),
    "branches": branches(),
    "dense, one weight used twice": dense(),
}
NETWORKS = {name: network.classify() for name, network in CASES.items()} | {"all": every_kind()}


@pytest.fixture(scope="module")
def specimen_of(lab):
    return cache(lambda case: lab.specimen(NETWORKS[case]))


@pytest.mark.parametrize("case", NETWORKS)
def test_the_reference_means_what_onnx_means(specimen_of, case):
    specimen = specimen_of(case)
    program = specimen.evidence("infer").cases["program"]
    (expected,) = ReferenceEvaluator(str(specimen.onnx)).run(None, program.inputs)
    np.testing.assert_allclose(program.expected[OUTPUT]["head:0"], expected, atol=2e-5)


@pytest.mark.parametrize("case", NETWORKS)
@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("backend", ALL)
def test_parity(lab, specimen_of, backend, mode, case):
    parity = lab.judge(specimen_of(case), backend, mode)
    assert parity.verdict == "pass", parity.detail


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("backend", ["tensorflow", "mxnet", "onnxruntime"])
def test_no_backend_borrows_another_framework(lab, specimen, backend, mode):
    worker = lab.loaded(specimen, backend, mode)
    worker.call("build")
    assert {"torch", "jax", *ALL} & set(worker.call("imported")) == {backend}


def count(operators, word):
    return sum(number for name, number in operators.items() if word in name)


def test_tensorflow_transposes_only_where_it_flattens(lab, specimen):
    worker = lab.loaded(specimen, "tensorflow", "infer")
    operators = worker.call("tensorflow_operators", phase="inference")
    assert count(operators, "Transpose") == 1
    assert count(operators, "FusedConv2D") == 2
    assert count(operators, "BiasAdd") == 0


@pytest.mark.parametrize("phase", ["backward", "iteration"])
def test_tensorflow_differentiates_by_the_weights_alone(lab, specimen, phase):
    worker = lab.loaded(specimen, "tensorflow", "train")
    operators = worker.call("tensorflow_operators", phase=phase)
    assert count(operators, "Conv2DBackpropFilter") == 2
    assert count(operators, "Conv2DBackpropInput") == 1
    assert operators["_MklNativeMaxPool"] == operators["_MklNativeMaxPoolGrad"] == 1
