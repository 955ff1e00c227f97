"""What the converters write for CUDA, verified on the CPU: other operators, pads and layouts."""

import pytest

from samegraph.backends.catalogue import BACKENDS
from samegraph.config.optimizers import Optimizer
from tests.support import as_if_on_gpu, winograd
from tests.support.lab import assert_passes
from tests.support.models.fusions import fusions
from tests.support.models.networks import Network, every_kind, windows
from tests.support.models.random_nodes import sheet

PROGRAMS = [
    ("onnxruntime", "infer", "nchw"),
    ("onnxruntime", "infer", "nhwc"),
    ("onnxruntime", "train", "nchw"),
    ("mxnet", "infer", "nhwc"),
    ("mxnet", "train", "nchw"),
    ("mxnet", "train", "nhwc"),
]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    for name in ("mxnet", "onnxruntime", "tensorflow"):
        monkeypatch.setitem(BACKENDS, f"{name}+gpu", as_if_on_gpu.backend(name))


@pytest.fixture(scope="module")
def specimens(lab):
    return {
        "random": lab.specimen(sheet(1), batches=(None, None)),
        "fusions": lab.specimen(fusions(), batches=(None, None)),
        "windows": lab.specimen(windows()),
        "residual": lab.specimen(every_kind()),
    }


@pytest.mark.parametrize("network", ["random", "fusions", "windows", "residual"])
@pytest.mark.parametrize(("backend", "mode", "layout"), PROGRAMS)
def test_parity(lab, specimens, backend, mode, layout, network):
    settings = {"data_format": layout, "from_graph": True}
    assert_passes(lab.check_parity(specimens[network], f"{backend}+gpu", mode, **settings))


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_tensorflows_explicit_pads(lab, specimens, mode):
    """The other networks need cuDNN's recurrent layers, or its gradients of grouped filters."""
    assert_passes(lab.check_parity(specimens["windows"], "tensorflow+gpu", mode))


def operators(lab, specimen, backend, mode, **settings):
    folder = str(specimen.reference_data_folder(mode))
    return lab.worker(backend, mode, **settings).rpc().converted_operators(folder=folder)


def test_onnxruntime_trains_without_the_gradients_that_it_has_only_on_the_cpu(lab, specimens):
    def gradient_operators(backend):
        return lab.loaded(specimens["windows"], backend, "train").rpc().onnxruntime_operators()

    only_on_the_cpu = {"MaxPoolGrad", "AveragePoolGrad", "ArgMax"}
    assert only_on_the_cpu <= set(gradient_operators("onnxruntime"))
    assert not only_on_the_cpu & set(gradient_operators("onnxruntime+gpu"))


def test_onnxruntime_pools_exactly_in_tf32(lab, specimens):
    counts = {
        precision: operators(
            lab, specimens["windows"], "onnxruntime+gpu", "train", precision=precision
        ).count("Conv")
        for precision in ("fp32", "tf32")
    }
    assert counts == {"fp32": 4, "tf32": 3}


def test_mxnet_transposes_nhwc_only_where_it_flattens(lab, specimens):
    converted = operators(lab, specimens["residual"], "mxnet+gpu", "train", data_format="nhwc")
    assert converted.count("Transpose") == 1


def test_mxnet_keeps_a_batch_norm_that_is_too_large_for_cudnn_in_nchw(lab):
    def transposes(side):
        network = Network(2, side, side).conv(2, 2, 1, 1).add("Relu").batch_norm(2).conv(2, 2, 1, 1)
        converted = operators(lab, lab.specimen(network), "mxnet+gpu", "infer", data_format="nhwc")
        return converted.count("Transpose")

    assert [transposes(181), transposes(182)] == [0, 2]  # at batch 2, around 65,535 rows


def test_tensorflow_gives_even_pads_to_cudnn_without_a_copy(lab):
    network = Network(3, 16, 16).conv(4, 3, 7, 7, pads=[3] * 4, strides=[2, 2])
    network.add("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    worker = lab.loaded(lab.specimen(network.classify()), "tensorflow+gpu", "train")
    assert worker.rpc().tensorflow_pads() == {
        "Conv2D": [0, 0, 3, 3, 3, 3, 0, 0],
        "MaxPool": [0, 0, 1, 1, 1, 1, 0, 0],
    }


@pytest.mark.parametrize("name", ["sgd", "momentum"])
def test_mxnets_multi_tensor_updates_are_right(lab, name):
    network = Network(4)
    for _ in range(31):  # more parameters than one call takes
        network.add("Gemm", network.weight(4, 4, deviation=0.5), network.weight(4)).add("Tanh")
    specimen = lab.specimen(network)
    worker = lab.loaded(specimen, "mxnet+gpu", "train", optimizer=Optimizer(name, 0.01))
    parity, calls = worker.rpc().check_grouped(
        reference_data=str(specimen.reference_data_folder("train"))
    )
    assert parity.verdict == "pass", parity.detail
    assert calls


@pytest.mark.parametrize(
    ("side", "device", "verdict"), [(3, "cuda", "pass"), (5, "cuda", "pass"), (5, "cpu", "fail")]
)
def test_winograds_rounding_passes_under_the_bounds_for_cuda(
    lab, monkeypatch, side, device, verdict
):
    monkeypatch.setitem(BACKENDS, "winograd", winograd.BACKEND)
    network = Network(16, 14, 14).conv(16, 16, 1, 1).conv(8, 16, side, side, pads=[side // 2] * 4)
    specimen = lab.specimen(network.add("Tanh").classify(), bounds_for=device)
    assert lab.check_parity(specimen, "winograd", "train").verdict == verdict
