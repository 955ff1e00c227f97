"""MXNet, ONNX Runtime and OpenVINO in each precision, and their variants."""

from dataclasses import replace

import numpy as np
import pytest

from samegraph.backends.catalogue import BACKENDS
from samegraph.config.optimizers import Optimizer
from samegraph.errors import NotInstalled, Unavailable, Unsupported
from samegraph.system.devices import all_devices
from samegraph.system.tuning import instruction_sets
from tests.support import as_if_on_gpu
from tests.support.lab import assert_passes
from tests.support.models.networks import Network


@pytest.fixture(scope="module")
def recurrent(lab):
    """Its batch is the layer's axis of time."""
    network = Network(3, 4)
    weights = network.weight(2, 20, 4), network.weight(2, 20, 5), network.weight(2, 40)
    network.add("LSTM", *weights, hidden_size=5, direction="bidirectional")
    network.add("Clip", network.constant(np.float32(-0.1)), network.constant(np.float32(0.3)))
    return lab.specimen(network.add("HardSwish").classify(), batches=(2, 2))


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_mxnet_in_float64(lab, specimen, recurrent, mode):
    for each in (specimen, recurrent):
        assert_passes(lab.check_parity(each, "mxnet", mode, precision="fp64"))


def test_onnxruntime_in_float64(lab, recurrent):
    assert_passes(lab.check_parity(recurrent, "onnxruntime", "infer", precision="fp64"))


@pytest.mark.parametrize(
    ("backend", "precision", "instructions"),
    [
        ("mxnet", "bf16", "avx512bw"),
        ("openvino", "bf16", "avx512_bf16"),
        ("openvino", "fp16", "avx512_fp16"),
    ],
)
def test_half_precision_passes(lab, specimen, backend, precision, instructions):
    try:
        assert_passes(lab.check_parity(specimen, backend, "infer", precision=precision))
    except Unsupported as error:
        if instructions in instruction_sets().split() or "processor" not in str(error):
            raise
        pytest.skip(f"this processor lacks {instructions}")


@pytest.mark.parametrize(
    ("backend", "mode", "precision", "reason"),
    [
        ("mxnet", "infer", "fp16", "no float16 convolution"),
        ("mxnet", "train", "bf16", "gradients in float32"),
        ("onnxruntime", "infer", "fp16", "float16 products in float32"),
        ("onnxruntime", "infer", "bf16", "no bfloat16 products"),
        ("onnxruntime", "infer", "fp64", "no float64 convolution"),
        ("onnxruntime", "train", "fp16", "float16 products in float32"),
        ("onnxruntime", "train", "fp64", "no float64 kernels for its loss"),
        ("openvino", "infer", "fp64", "float64 as float32"),
    ],
)
def test_a_precision_that_it_lacks_is_refused(lab, specimen, backend, mode, precision, reason):
    with pytest.raises(Unsupported, match=reason):
        lab.loaded(specimen, backend, mode, precision=precision)


def attention(is_packed, tokens=5, width=8, heads=2):
    """With one projection for the queries, keys and values, or with three."""
    network = Network(tokens, width)

    def dense(x, units):
        network.add("MatMul", network.weight(width, units), on=x)
        return network.add("Add", network.weight(units)).last

    def by_head(x, place, perm):
        if is_packed:
            bounds = [place * width], [(place + 1) * width], [2]
            network.add("Slice", *map(network.stored, bounds), on=x)
        else:
            dense(x, width)
        network.add("Reshape", network.stored([0, tokens, heads, -1]))
        return network.add("Transpose", perm=perm).last

    for _ in range(2):
        x = network.last
        source = dense(x, 3 * width) if is_packed else x
        perms = enumerate([[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]])
        queries, keys, values = (by_head(source, *each) for each in perms)
        network.add("MatMul", keys, on=queries).add("Mul", network.constant(np.float32(0.3)))
        network.add("Softmax").add("MatMul", values).add("Transpose", perm=[0, 2, 1, 3])
        dense(network.add("Reshape", network.stored([0, tokens, width])).last, width)
        network.add("Add", x)
        network.add("LayerNormalization", network.weight(width, mean=1), network.weight(width))
    return network.classify()


@pytest.mark.parametrize("is_packed", [False, True])
def test_mxnet_gives_attention_to_its_own_kernels(lab, is_packed):
    specimen = lab.specimen(attention(is_packed))
    for mode in ("infer", "train"):
        assert_passes(lab.check_parity(specimen, "mxnet", mode))
        folder = str(specimen.reference_data_folder(mode))
        operators = lab.worker("mxnet", mode).rpc().converted_operators(folder=folder)
        counts = [operators.count(op) for op in ("AttentionScores", "MatMul", "Transpose")]
        assert counts == [2, 0, 2]


@pytest.fixture
def stand_ins(monkeypatch):
    for name in ("mxnet", "onnxruntime"):
        monkeypatch.setitem(BACKENDS, f"{name}+gpu", as_if_on_gpu.backend(name))
    compiling = as_if_on_gpu.backend("onnxruntime", as_if_on_gpu.__file__)
    monkeypatch.setitem(BACKENDS, "onnxruntime+compiling", compiling)


def in_float16(lab, specimen, backend, mode, **settings):
    """The CPU only pretends, which the probe would find out."""
    worker = lab.worker(backend, mode, precision="fp16", **settings)
    worker.rpc().load_without_probe(graph=str(specimen.graph), mode=mode, ref=specimen.ref)
    return worker


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("mode", ["infer", "train"])
def test_onnxruntimes_float16_model_is_right(lab, specimen, mode):
    worker = in_float16(lab, specimen, "onnxruntime+gpu", mode, optimizer=Optimizer("adam", 0.01))
    parity = worker.rpc().check(reference_data=str(specimen.reference_data_folder(mode, "fp16")))
    assert parity.verdict == "pass", parity.detail


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("backend", ["mxnet+gpu", "onnxruntime+gpu"])
def test_a_step_that_overflows_is_skipped_and_the_next_is_unscaled(lab, backend):
    network = Network(5)
    specimen = lab.specimen(network.add("Mul", network.weight(5)))
    worker = in_float16(lab, specimen, backend, "train")
    skipped, taken = worker.rpc().steps_around_an_overflow(rate=0.5)
    assert skipped == 0
    assert taken < 1e-6


def test_onnxruntime_replays_from_arrays_that_stay_in_place(lab):
    worker = lab.loaded(lab.specimen(Network(1).add("Neg")), "onnxruntime+cudagraphs", "infer")
    batches = [{"input": [[value]] * 6} for value in (1, 2)]
    assert worker.rpc().outputs_for(batches=batches) == [
        {"Neg0:0": ["float32", [[value]] * 6]} for value in (-1, -2)
    ]


@pytest.mark.usefixtures("stand_ins")
def test_a_provider_that_compiles_has_that_time_reported(lab, specimen):
    assert_passes(lab.check_parity(specimen, "onnxruntime+compiling", "infer"))
    built = lab.loaded(specimen, "onnxruntime+compiling", "infer").rpc().build()
    assert "compilation" in built.seconds


def test_tensorrt_is_never_replaced_by_another_provider(lab, monkeypatch):
    plain, variant = BACKENDS["onnxruntime"], BACKENDS["onnxruntime+tensorrt"]
    engine = replace(plain.runners["infer"], plugin=variant.runners["infer"].plugin)
    monkeypatch.setitem(BACKENDS, "without", replace(variant, runners={"infer": engine}))
    with pytest.raises(Unavailable, match=r"Tensorrt"):
        lab.worker("without", "infer")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("device", "backend", "mode", "precisions"),
    [
        ("cuda", "mxnet", "infer", ["fp16", "fp64"]),
        ("cuda", "mxnet", "train", ["fp16", "fp64"]),
        ("cuda", "mxnet+cudagraphs", "infer", ["fp32", "fp16"]),
        ("cuda", "onnxruntime", "infer", ["tf32", "fp16", "bf16"]),
        ("cuda", "onnxruntime", "train", ["tf32", "fp16"]),
        ("cuda", "onnxruntime+cudagraphs", "infer", ["fp32", "fp16"]),
        ("cuda", "onnxruntime+tensorrt", "infer", ["fp32", "fp16"]),
        ("mps", "onnxruntime", "infer", ["fp32"]),
    ],
)
def test_on_a_gpu(lab, specimen, device, backend, mode, precisions):
    if device not in {found.kind for found in all_devices()}:
        pytest.skip(f"this machine has no {device} device")
    try:
        lab.worker(backend, mode, device=device)
    except (NotInstalled, Unsupported) as error:
        pytest.skip(str(error))
    for precision in precisions:
        assert_passes(lab.check_parity(specimen, backend, mode, device=device, precision=precision))
