"""TensorFlow in each precision, under XLA, and behind onnx-tf."""

import pytest

from samegraph.config.optimizers import Optimizer
from samegraph.errors import NotInstalled, Unsupported
from samegraph.system.devices import all_devices
from tests.support.models.networks import Network


def sequences():
    """A dense layer over steps, slices that share out an axis, and an LSTM."""
    network = Network(5, 6)
    network.add("MatMul", network.weight(6, 8)).add("Add", network.weight(8)).add("Tanh")
    whole, axis = network.last, network.stored([2])
    left = network.add("Slice", network.stored([4]), network.stored([8]), axis).last
    network.add("Slice", network.stored([0]), network.stored([4]), axis, on=whole)
    network.add("Mul", left).add("Transpose", perm=[1, 0, 2])
    weights = network.weight(1, 12, 4), network.weight(1, 12, 3), network.weight(1, 24)
    network.add("LSTM", *weights, hidden_size=3)
    return network.add("Transpose", perm=[2, 0, 1, 3]).classify()


@pytest.fixture(scope="module")
def recurrent(lab):
    return lab.specimen(sequences())


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp64"])
def test_precisions(lab, specimen, precision, mode):
    try:
        lab.assert_passes(specimen, "tensorflow", mode, precision=precision)
    except Unsupported as error:
        if f"oneDNN has no {precision} on this processor" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("backend", "settings", "reason"),
    [
        ("tensorflow", {"data_format": "nchw"}, "no nchw"),
        ("tensorflow+xla", {"precision": "bf16"}, "widens bf16 to float32"),
        ("tensorflow+onnx-tf", {"precision": "fp64"}, "float32 alone"),
    ],
)
def test_refusals(lab, specimen, backend, settings, reason):
    with pytest.raises(Unsupported, match=reason):
        lab.loaded(specimen, backend, "infer", **settings)


def test_xla_trains_channels_first(lab, specimen):
    settings = {"optimizer": Optimizer("adam", 0.01), "data_format": "nchw"}
    lab.assert_passes(specimen, "tensorflow+xla", "train", **settings)


def test_xla_differentiates_a_loop(lab, recurrent):
    lab.assert_passes(recurrent, "tensorflow+xla", "train")


def test_xla_reports_its_compilation(lab, specimen):
    lab.assert_passes(specimen, "tensorflow+xla", "infer")
    assert "compilation" in lab.loaded(specimen, "tensorflow+xla", "infer").rpc().build().seconds


def test_a_dense_layer_over_steps_is_one_kernel(lab, recurrent):
    worker = lab.loaded(recurrent, "tensorflow", "infer")
    operators = worker.rpc().tensorflow_operators(phase="inference")
    assert operators["_MklNativeFusedMatMul"] == 2
    assert {"AddV2", "BiasAdd", "Tanh", "_MklTanh", "Slice"}.isdisjoint(operators)


def test_a_weight_too_large_for_a_constant(lab):
    network = Network(2100)
    network.add("Gemm", network.weight(2100, 2100, deviation=0.02), network.weight(2100), transB=1)
    lab.assert_passes(lab.specimen(network.add("Relu")), "tensorflow", "infer")


def test_onnx_tf(lab, specimen):
    lab.assert_passes(specimen, "tensorflow+onnx-tf", "infer")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "device", "settings"),
    [
        *(
            (backend, "cuda", settings)
            for backend in ("tensorflow", "tensorflow+xla")
            for settings in (
                {"data_format": "nchw"},
                *({"precision": name} for name in ("fp32", "tf32", "fp16", "bf16", "fp64")),
            )
        ),
        ("tensorflow", "mps", {}),
        ("tensorflow", "mps", {"precision": "fp16"}),
    ],
    ids=str,
)
def test_on_a_gpu(lab, request, backend, device, settings):
    if device not in {found.kind for found in all_devices()}:
        pytest.skip(f"this machine has no {device} device")
    try:
        for specimen in map(request.getfixturevalue, ("specimen", "recurrent")):
            for mode in ("infer", "train"):
                lab.assert_passes(specimen, backend, mode, device=device, **settings)
    except (NotInstalled, Unsupported) as error:
        pytest.skip(str(error))
