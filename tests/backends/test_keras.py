"""Keras on each of its three frameworks, under the gate."""

import pytest
from onnx import TensorProto

import samegraph
from samegraph.config.optimizers import OPTIMIZERS, Optimizer
from samegraph.errors import Unsupported
from samegraph.system.devices import all_devices
from tests.support.lab import assert_passes
from tests.support.models.networks import Network
from tests.support.models.random_nodes import Sheet, sheet

FRAMEWORKS = ["tensorflow", "jax", "torch"]
on_each = pytest.mark.parametrize("backend", [f"keras+{name}" for name in FRAMEWORKS])


@pytest.fixture(scope="module")
def dense(lab):
    return lab.specimen(Network(6).classify())


@pytest.fixture(scope="module")
def recurrent(lab):
    """Every gate has weights of its own, so another order than Keras's would show."""
    made = Sheet(0)
    for op, gates, own in [("LSTM", 4, {"count": 3}), ("GRU", 3, {"linear_before_reset": 1})]:
        weights = [made.weight(1, gates * 3, size) for size in (2, 3)]
        bias = made.weight(1, 2 * gates * 3)
        made.add(op, made.input(4, 5, 2), *weights, bias, hidden_size=3, **own)
    return lab.specimen(made, batches=(None, None))


@on_each
@pytest.mark.parametrize("mode", ["infer", "train"])
def test_parity(lab, specimen, backend, mode):
    assert_passes(lab.check_parity(specimen, backend, mode))


@pytest.mark.parametrize(("backend", "mode"), [("keras+jax", "infer"), ("keras+torch", "train")])
def test_channels_first(lab, specimen, backend, mode):
    assert_passes(lab.check_parity(specimen, backend, mode, data_format="nchw"))


def test_tensorflows_cpu_has_no_channels_first(lab, specimen):
    with pytest.raises(Unsupported, match="no nchw, only nhwc"):
        lab.loaded(specimen, "keras+tensorflow", "infer", data_format="nchw")


def test_random_nodes(lab):
    """On the framework that compiles nothing. `make measure-random_nodes` takes the others."""
    assert_passes(
        lab.check_parity(lab.specimen(sheet(1), batches=(None, None)), "keras+torch", "infer")
    )


@on_each
def test_recurrent_layers(lab, recurrent, backend):
    assert_passes(lab.check_parity(recurrent, backend, "infer"))


def test_recurrent_gradients_reach_the_graphs_weights(lab, recurrent):
    assert_passes(lab.check_parity(recurrent, "keras+torch", "train"))


@on_each
@pytest.mark.parametrize("name", ["none", "nesterov", "rmsprop", "adam", "adadelta"])
def test_optimisers(lab, dense, backend, name):
    parity = lab.check_parity(dense, backend, "train", optimizer=Optimizer(name, 0.01))
    assert_passes(parity)
    assert "optimizer" in parity.margins


@pytest.mark.parametrize(
    ("backend", "precision"),
    [("keras+jax", "fp16"), ("keras+torch", "bf16"), ("keras+tensorflow", "fp64")],
)
def test_training_in_other_precisions(lab, dense, backend, precision):
    settings = {"precision": precision, "optimizer": Optimizer("adam", 0.01)}
    assert_passes(lab.check_parity(dense, backend, "train", **settings))


def test_float16_that_would_be_float32_is_refused(lab, dense):
    with pytest.raises(Unsupported, match="float16 matrix products in float32"):
        lab.loaded(dense, "keras+torch", "infer", precision="fp16")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_one_framework_runs_and_only_jax_reports_compiling(lab, dense, framework):
    worker = lab.loaded(dense, f"keras+{framework}", "infer")
    assert ("compilation" in worker.rpc().build().seconds) == (framework == "jax")
    assert set(FRAMEWORKS) & set(worker.rpc().imported()) == {framework}


@on_each
def test_large_integers_keep_their_bits(lab, backend):
    made = Sheet(0)
    made.add("Add", made.input(2, kind=TensorProto.INT64), made.stored([2**40, 1]))
    worker = lab.loaded(lab.specimen(made, batches=(None, None)), backend, "infer")
    (outputs,) = worker.rpc().outputs_for(batches=[{"x0": [1, 2**50]}])
    assert list(outputs.values()) == [["int64", [2**40 + 1, 2**50 + 1]]]


@pytest.fixture
def cuda():
    if "cuda" not in {found.kind for found in all_devices()}:
        pytest.skip("this machine has no cuda device")
    return "cuda"


@pytest.mark.gpu
@on_each
def test_the_gate_on_cuda(cuda, lab, specimen, recurrent, backend):
    settings = [{"optimizer": Optimizer(name, 0.01)} for name in OPTIMIZERS]
    for each in [*settings, {"data_format": "nchw"}, {"precision": "fp16"}]:
        assert_passes(lab.check_parity(specimen, backend, "train", device=cuda, **each))
    for mode in ("infer", "train"):
        assert_passes(lab.check_parity(recurrent, backend, mode, device=cuda))


@pytest.mark.gpu
@on_each
def test_googlenet_is_verified_and_timed_on_cuda(cuda, backend):
    results = samegraph.benchmark("googlenet", backends=backend, device=cuda, rounds=6)
    assert results.ok, [row.reason for row in results.rows]
    assert [len(row.phases) for row in results.rows] == [1, 3]
