"""PyTorch's backends: deployed modules, tuned code, precisions, the compiler and the importer."""

import os
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from samegraph.config.model_spec import ModelSpec
from samegraph.config.optimizers import OPTIMIZERS, Optimizer
from samegraph.errors import Unavailable, Unsupported
from samegraph.graph.model import TensorType
from samegraph.graph.store import save_graph
from samegraph.ipc.model_ref import ModelRef
from samegraph.onnx_io.file import open_onnx
from samegraph.onnx_io.from_onnx import read_onnx
from samegraph.onnx_io.inputs import ShapeRequest, declared_inputs, resolve
from samegraph.runners.pytorch.backends import PYTORCH
from samegraph.system.devices import all_devices
from tests.support.lab import Specimen
from tests.support.models.networks import Network

SUPPORT = Path(__file__).parent.parent / "support" / "models"
MODES = ["infer", "train"]
SHAPES = {"foldable": [2, 3, 8, 8], "unfoldable": [2, 3, 8, 8], "sequences": [2, 6, 16]}


@pytest.fixture(scope="module")
def module(lab, tmp_path_factory):
    @cache
    def specimen_of(factory):
        spec = ModelSpec("python", factory, str(SUPPORT / "torch_modules.py"), factory)
        file = tmp_path_factory.mktemp(factory) / "module.onnx"
        inputs = {"x": TensorType(tuple(SHAPES[factory]))}
        settings = {"spec": spec, "inputs": inputs, "path": str(file)}
        trained = lab.reference().rpc().export_module(**settings)
        specimen = Specimen(lab.reference(), file, file.parent, batches=(None, None))
        exported = open_onnx(file)
        shapes = resolve(declared_inputs(exported.model.graph), ShapeRequest(None))
        for path in (specimen.small, specimen.graph):
            save_graph(read_onnx(exported, shapes, trained), path)
        specimen.ref = ModelRef(spec, str(file))
        return specimen

    return specimen_of


def calls(lab, specimen, backend, mode, **settings):
    """How often a step runs each of ATen's operators, outside of backward."""
    kernels = lab.loaded(specimen, backend, mode, **settings).rpc().operator_times().kernels
    return Counter(k.name.removeprefix("aten::") for k in kernels if k.part == "forward")


@pytest.mark.parametrize(("factory", "norms_left"), [("foldable", 1), ("unfoldable", 3)])
def test_a_modules_norms_are_folded_where_that_changes_nothing(lab, module, factory, norms_left):
    lab.assert_passes(module(factory), "pytorch", "infer")
    assert calls(lab, module(factory), "pytorch", "infer")["batch_norm"] == norms_left


def test_a_modules_rounded_constants_do_not_fail_it_in_float64(lab, module):
    for mode in MODES:
        lab.assert_passes(module("sequences"), "pytorch", mode, precision="fp64")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("factory", ["foldable", "sequences"])
def test_a_module_in_half_precision(lab, module, factory, precision):
    """Training comes second, and so gets the module that inference has folded and rounded."""
    for mode in MODES:
        lab.assert_passes(module(factory), "pytorch", mode, precision=precision)


@pytest.mark.parametrize("data_format", ["nchw", "nhwc"])
def test_either_layout_is_the_one_that_runs(lab, module, data_format):
    worker = lab.loaded(module("foldable"), "pytorch", "infer", data_format=data_format)
    assert worker.rpc().build().data_format == data_format
    lab.assert_passes(module("foldable"), "pytorch", "infer", data_format=data_format)


def test_there_is_no_tf32_on_the_cpu(lab, specimen):
    with pytest.raises(Unsupported, match="only on CUDA"):
        lab.loaded(specimen, "pytorch", "infer", precision="tf32")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("factory", ["foldable", "sequences"])
def test_generated_code_in_each_precision(lab, module, factory, precision):
    for mode in MODES:
        lab.assert_passes(module(factory), "pytorch+graph", mode, precision=precision)


@pytest.mark.parametrize("mode", MODES)
def test_generated_code_makes_the_modules_calls(lab, module, mode):
    made = calls(lab, module("sequences"), "pytorch+graph", mode)
    assert made["scaled_dot_product_attention"] == 2
    assert (made["lstm"], made["gru"], made["linear"]) == (2, 1, 5)
    assert made["softmax"] == made["matmul"] == made["cat"] == 0
    assert made["split_with_sizes"] == (mode == "train")


@pytest.mark.parametrize("mode", MODES)
def test_only_what_nothing_needs_again_is_overwritten(lab, mode):
    network = Network(3, 6, 6).add("Relu")
    read_twice = network.conv(4, 3, 1, 1).last
    network.add("Relu").add("Add", read_twice).conv(4, 4, 1, 1).expose().add("Relu")
    network.add("Tanh").add("Relu").conv(4, 4, 1, 1).add("Relu")
    network.conv(4, 4, 1, 1).add("Add", read_twice).add("Relu").conv(4, 4, 1, 1)
    network.add("Clip", network.constant(np.float32(0)), network.constant(np.float32(1)))
    specimen = lab.specimen(network.classify())
    lab.assert_passes(specimen, "pytorch+graph", mode)
    made = calls(lab, specimen, "pytorch+graph", mode)
    assert (made["relu"], made["relu_"], made["add_"]) == (4, 2, 1)
    assert made["hardtanh" if mode == "train" else "clamp_"] == 1


@pytest.mark.parametrize("mode", MODES)
def test_onnx2torch(lab, specimen, module, mode):
    lab.assert_passes(specimen, "pytorch+onnx2torch", mode, optimizer=Optimizer("adam", 0.01))
    lab.assert_passes(module("foldable"), "pytorch+onnx2torch", mode, precision="bf16")
    with pytest.raises(Unsupported, match=r"cannot import it.*LSTM"):
        lab.check_parity(module("sequences"), "pytorch+onnx2torch", mode)


def test_onnx2torch_trains_weights_that_it_would_copy_or_turn(lab):
    network = Network(6)
    shared = network.weight(6, 6)
    network.add("Gemm", shared, transB=1).add("Tanh").add("MatMul", shared)
    specimen = lab.specimen(network.add("Gemm", network.weight(6, 4), network.weight(4)))
    lab.assert_passes(specimen, "pytorch+onnx2torch", "train")
    kernels = lab.loaded(specimen, "pytorch+onnx2torch", "train").rpc().operator_times().kernels
    assert {"Gemm", "Tanh", "MatMul"} <= {kernel.op for kernel in kernels}


def test_onnx2torch_sums_forwards(lab):
    network = Network(6)
    specimen = lab.specimen(network.add("CumSum", network.stored(1)))
    lab.assert_passes(specimen, "pytorch+onnx2torch", "infer")


def test_a_compiled_module_is_checked_and_its_compilation_timed(lab, module):
    worker = lab.loaded(module("foldable"), "pytorch+compile", "infer")
    built = worker.rpc().build()
    assert "compilation" in built.seconds
    assert "eager" not in (built.caveat or "")
    parity = worker.rpc().check(
        reference_data=str(module("foldable").reference_data_folder("infer"))
    )
    assert parity.verdict == "pass", parity.detail


def test_without_a_compiler_there_is_no_compiled_backend(lab, monkeypatch):
    lab.worker("pytorch", "infer")
    monkeypatch.setitem(PYTORCH.variables, "CXX", "absent++")
    with pytest.raises(Unavailable, match=r"C\+\+ compiler and finds no absent"):
        lab.worker("pytorch+compile", "infer")
    monkeypatch.setitem(PYTORCH.variables, "CXX", os.environ.get("CXX", "c++"))
    lab.worker("pytorch+compile", "infer")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("device", "backend"),
    [
        *(("cuda", f"pytorch+{name}") for name in ("graph", "compile", "cudagraphs", "onnx2torch")),
        *(("mps", f"pytorch+{name}") for name in ("graph", "compile", "onnx2torch")),
    ],
)
def test_on_a_gpu(lab, specimen, device, backend):
    if device not in {found.kind for found in all_devices()}:
        pytest.skip(f"this machine has no {device} device")
    for mode, precision in product(MODES, ["fp32", "fp16"]):
        lab.assert_passes(specimen, backend, mode, device=device, precision=precision)
    for name in OPTIMIZERS:
        lab.assert_passes(
            specimen, backend, "train", device=device, optimizer=Optimizer(name, 0.01)
        )
