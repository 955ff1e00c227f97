"""Each framework's own profiler, and the nodes that its kernels are placed at."""

import onnx
import pytest

from samegraph.backends.catalogue import ALL
from samegraph.backends.contracts import Event
from samegraph.backends.executable import ProgramBuilder
from samegraph.config.model_spec import ModelSpec
from samegraph.config.optimizers import Optimizer
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.model import TensorType
from samegraph.graph.store import load_graph, save_graph
from samegraph.ipc.model_ref import ModelRef
from samegraph.onnx_io.from_onnx import read_at_batch
from samegraph.worker.timing.profiling import kernels_of, take_profile
from tests.support.models.networks import Network

FAMILIES = {"Conv": ("conv",), "Gemm": ("gemm", "matmul", "linear", "addmm", "fully")}

MODULE = """
import torch
from torch import nn

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(16, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

    def forward(self, x):
        return self.layer(self.shared(self.shared(x).tanh())).mean(1)

def build():
    return Tagger(), torch.randn(2, 5, 16)
"""


def unequal_branches():
    """Two convolutions that end in one sum. The image is large enough to time the pool in µs."""
    network = Network(3, 48, 48).conv(32, 3, 1, 1, name="stem").add("Relu", name="rectifier")
    fork = network.last
    network.conv(32, 32, 1, 1, name="narrow").batch_norm(32)
    narrow = network.last
    network.add("Sigmoid", on=fork)
    network.conv(32, 32, 5, 5, pads=[2] * 4, name="wide").batch_norm(32, name="norm")
    network.add("Add", narrow).add("Relu")
    return network.add("MaxPool", kernel_shape=[2, 2], strides=[2, 2], name="pool").classify()


@pytest.fixture(scope="module")
def branches(lab):
    return lab.specimen(unequal_branches(), batches=(1, 1))


def profile_of(worker):
    return worker.rpc().operator_times()


def led_by(profile, node, part="forward"):
    return [k for k in profile.kernels if k.nodes[:1] == [node] and k.part == part]


def check_placing(profile, parts):
    for part in parts:
        starts = {}
        for node, op in {"stem": "Conv", "narrow": "Conv", "wide": "Conv", "head": "Gemm"}.items():
            kernels = led_by(profile, node, part)
            assert {kernel.op for kernel in kernels} == {op}, (node, part)
            assert any(word in k.name.lower() for k in kernels for word in FAMILIES[op])
            starts[node] = max(kernel.start_ms for kernel in kernels)
        # Not by their times: oneDNN may give the least work to a kernel a hundred times as slow.
        if part == "forward":
            assert (min(starts, key=starts.get), max(starts, key=starts.get)) == ("stem", "head")
        assert any("pool" in kernel.name.lower() for kernel in led_by(profile, "pool", part))
    convolutions = [k for k in profile.kernels if "conv" in k.name.lower()]
    assert {kernel.op for kernel in convolutions} == {"Conv"}
    # Once each, and so not again as an event inside another.
    assert sum(kernel.part == "forward" for kernel in convolutions) == 3
    assert not any(kernel.nodes for kernel in profile.kernels if "Reorder" in kernel.name)


@pytest.mark.parametrize("backend", [*ALL, "openvino"])
def test_inference_is_placed_with_its_fusions(lab, branches, backend):
    profile = profile_of(lab.loaded(branches, backend, "infer", from_graph=True))
    check_placing(profile, ["forward"])
    assert (profile.phase, {k.part for k in profile.kernels}) == ("inference", {"forward"})
    fused = [kernel.nodes for kernel in led_by(profile, "stem")]
    assert (["stem", "rectifier"] in fused) == (backend != "pytorch")


@pytest.mark.parametrize("backend", ALL)
def test_gradients_are_placed_at_their_nodes_and_updates_at_none(lab, branches, backend):
    profile = profile_of(lab.loaded(branches, backend, "train", optimizer=Optimizer("sgd")))
    check_placing(profile, ["forward", "backward"])
    assert profile.phase == "iteration"
    assert led_by(profile, "norm", "backward")
    assert led_by(profile, "loss")
    assert {tuple(k.nodes) for k in profile.kernels if k.part == "update"} == {()}


def test_xlas_fused_kernels_are_placed(lab, branches):
    profile = profile_of(lab.loaded(branches, "jax", "train", optimizer=Optimizer("sgd")))
    for node in ("stem", "narrow", "wide"):
        assert {"convolution", "dot"} & {kernel.name for kernel in led_by(profile, node)}
    assert led_by(profile, "wide", "backward")
    assert {tuple(k.nodes) for k in profile.kernels if k.part == "update"} == {()}


def test_without_its_optimiser_a_framework_shows_the_two_passes(lab, branches):
    worker = lab.loaded(branches, "onnxruntime", "train", optimizer=Optimizer("rmsprop"))
    profile = profile_of(worker)
    assert profile.phase == "forward and backward"
    assert {kernel.part for kernel in profile.kernels} == {"forward", "backward"}


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_users_file_is_placed_with_or_without_names(lab, branches, backend, tmp_path):
    check_placing(profile_of(lab.loaded(branches, backend, "infer")), ["forward"])
    model, file = onnx.load(branches.onnx), tmp_path / "nameless.onnx"
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, file, save_as_external_data=True)
    save_graph(read_at_batch(file, 1), tmp_path / "graph.json")
    worker, ref = lab.worker(backend, "infer"), ModelRef(file=str(file))
    worker.rpc().load(graph=str(tmp_path / "graph.json"), mode="infer", ref=ref)
    mains = {kernel.nodes[0] for kernel in profile_of(worker).kernels if kernel.nodes}
    assert mains >= {"Conv(stem:0)", "Conv(narrow:0)", "Conv(wide:0)", "Gemm(head:0)"}


def test_a_source_module_is_placed_and_keeps_its_fast_path(lab, tmp_path):
    (tmp_path / "tagger.py").write_text(MODULE)
    spec = ModelSpec("python", "tagger", str(tmp_path / "tagger.py"), "build")
    file, stored = tmp_path / "tagger.onnx", tmp_path / "graph.json"
    inputs = {"x": TensorType((2, 5, 16))}
    lab.reference().rpc().export_module(spec=spec, inputs=inputs, path=str(file))
    graph = read_at_batch(file, None)
    save_graph(graph, stored)
    products = [node.name for node in graph.nodes if node.op in ("Gemm", "MatMul")]
    profiles = {}
    for mode in ("infer", "train"):
        worker = lab.worker("pytorch", mode)
        worker.rpc().load(graph=str(stored), mode=mode, ref=ModelRef(spec, str(file)))
        profiles[mode] = profile_of(worker)
    for mode, part in [("infer", "forward"), ("train", "forward"), ("train", "backward")]:
        placed = [name for k in profiles[mode].kernels if k.part == part for name in k.nodes]
        assert set(placed) >= {*products, "Tanh"}
    first, second, *_ = (k.nodes for k in profiles["train"].kernels if k.name == "aten::linear")
    assert (first, second) == (["shared/MatMul", "shared/Add"], ["shared/MatMul_2", "shared/Add_2"])
    (fast,) = led_by(profiles["infer"], "layer.linear1/MatMul")
    assert fast.name == "aten::_addmm_activation"


def test_kernels_are_medians_in_order_with_the_heaviest_node_first(branches):
    def step(began, ms, *more):
        fused = Event("fused", began + 1, ms, nodes=("rectifier", "unknown", "stem"))
        return [fused, Event("copy", began, 2), Event("copy", began + 60, 3), *more]

    steps = [step(0, 4, Event("once", 70, 9)), step(100, 50), step(200, 5)]
    kernels = kernels_of(steps, load_graph(branches.graph))
    assert [(k.name, k.nodes, k.op, k.start_ms, k.ms) for k in kernels] == [
        ("copy", [], None, 0, 2),
        ("fused", ["stem", "rectifier"], "Conv", 2, 5),
        ("copy", [], None, 60, 3),
    ]


def test_a_runner_without_a_profiler_is_unsupported(branches):
    with pytest.raises(Unsupported, match="no profiler"):
        take_profile(
            ProgramBuilder(object(), object(), Target()), load_graph(branches.graph), None, {}
        )
