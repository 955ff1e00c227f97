"""What `bisect` needs of each framework: a script that runs a reproducer, and pass switches."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from samegraph.backends.catalogue import SERIES
from samegraph.bisection.bug_report import ScriptWriter, script_passes
from samegraph.config.settings import Target
from samegraph.files.cache import new_log_folder
from samegraph.graph.passes.modes import for_inference
from samegraph.graph.store import load_graph
from samegraph.ipc.model_ref import ModelRef
from samegraph.onnx_io.from_onnx import read_at_batch
from samegraph.parity.observation import OUTPUT
from samegraph.parity.reference_data import Case, ReferenceData, load_case
from samegraph.parity.reproducer import node_case, save_reproducer, with_inputs
from samegraph.progress import Progress
from samegraph.results.records import RunResults
from samegraph.study.planning import single_config
from samegraph.study.run import Run
from tests.support.models.networks import normal, parsed
from tests.support.rows import row

pytestmark = pytest.mark.usefixtures("warm_reference")
OLDEST = [
    pytest.param(f"{name}@{SERIES[name].oldest}", marks=pytest.mark.versions)
    for name in ("pytorch", "tensorflow", "jax")
]


@pytest.mark.parametrize("name", SERIES)
def test_the_script_fails_only_on_wrong_outputs(tmp_path, name):
    text = """g (float[2, 4] x, float[2, 4] a) => (float[2, 3] y, float[2, 4] b) {
        b = Sub(x, a)  y = MatMul(b, w) }"""
    x, a, w = normal(2, 4), normal(2, 4, seed=1), normal(4, 3)
    model = parsed(tmp_path / "model.onnx", text, w=w)
    (data := tmp_path / "test_data_set_0").mkdir()
    arrays = {"input_0": ("x", x), "input_1": ("a", a)}
    arrays |= {"output_0": ("y", (x - a) @ w), "output_1": ("b", x - a)}
    for file, (tensor, array) in arrays.items():
        (data / f"{file}.pb").write_bytes(
            numpy_helper.from_array(array, tensor).SerializeToString()
        )
    with script_writer(model, name, tmp_path) as writer:
        assert writer.for_outputs(is_timed=True)
        assert script_passes(writer.context, writer.backend, tmp_path)
        (log,) = writer.context.launcher.logs.glob("*reproduce.py.log")
        assert "A call takes" in log.read_text()
        np.savez(tmp_path / "expected.npz", (x - a) @ w, (x - a) * 1.001)
        assert not script_passes(writer.context, writer.backend, tmp_path)


@contextmanager
def script_writer(model, name, folder):
    values = {"model": (str(model),), "backends": (name,), "device": "cpu", "mode": "infer"}
    config = single_config("bisect", values, "--model")
    results = RunResults(environment={})
    started = Run(replace(config, backends=[]), results, Progress(), new_log_folder())
    with started.prepared([*config.modes], folder / "reference") as run:
        yield ScriptWriter(
            run.context, config.backends[0], SERIES[name.partition("@")[0]], folder, 1e-5
        )


@pytest.mark.parametrize("name", ["pytorch", "tensorflow", "jax", *OLDEST])
def test_the_script_of_a_wrong_gradient_fails_only_on_wrong_gradients(
    lab, specimen, tmp_path, name
):
    data = specimen.reference_data("train")
    graph = load_graph(specimen.small)
    conv = graph.nodes_of("Conv")[1]
    if name.startswith("pytorch"):  # a group, whose inputs have other names than a node's
        reference, whole = lab.reference().rpc(), str(data.paths("program")[0])
        reference.open_groups(whole, False, str(tmp_path / "groups"), Target())
        case = with_inputs(load_case(Path(reference.evaluate_group([conv.name])), "fp32"), graph)
    else:
        case = node_case(conv.output, graph, data)
    folder = save_reproducer(row(name, mode="train"), case, tmp_path)
    with script_writer(folder / "model.onnx", name, folder) as writer:
        assert writer.for_gradients()
        assert script_passes(writer.context, writer.backend, folder)
        of_input, of_filters, *others = np.load(folder / "expected.npz").values()
        np.savez(folder / "expected.npz", of_input, of_filters * 1.001, *others)
        assert not script_passes(writer.context, writer.backend, folder)


@pytest.mark.parametrize(
    ("backend", "body", "value", "name"),
    [
        # Grappler makes it log1p, which keeps what float32 loses in the sum.
        (
            "tensorflow",
            "s = Add(x, one)  l = Log(s)  y = Sign(l)",
            1e-10,
            "arithmetic_optimization",
        ),
        # XLA cancels the two, and so skips the overflow.
        ("jax", "e = Exp(x)  l = Log(e)  y = Div(one, l)", 100, "algsimp"),
    ],
)
def test_the_pass_that_changes_a_result_is_named(lab, tmp_path, backend, body, value, name):
    text = f"g (float[2, 4] x) => (float[2, 4] y) {{ {body} }}"
    graph = for_inference(read_at_batch(parsed(tmp_path / "m.onnx", text, one=np.float32(1)), 2))
    inputs, expected = (np.full((2, 4), x, np.float32) for x in (value, 0))
    case = Case(graph, {"x": inputs}, {OUTPUT: {"y": expected}}, {OUTPUT: {"y": 1e-5}})
    path = str(ReferenceData(tmp_path).add("program", case))
    worker = lab.worker(backend, "infer")
    worker.rpc().load(graph=path.replace(".case", ".json"), mode="infer", ref=ModelRef())
    assert worker.rpc().passes_at_fault(path) == [name]
    assert worker.rpc().check_case(path).verdict == "fail"  # the pass is on again
