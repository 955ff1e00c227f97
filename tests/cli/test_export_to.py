"""`export --to`, from the command line to the folder."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samegraph.config.export_formats import EXPORT_FORMATS
from samegraph.errors import WriteFailure
from samegraph.exporting.graphs import infer_alike
from samegraph.files.new_folder import new_folder
from samegraph.graph.store import load_graph, save_graph
from samegraph.onnx_io.from_onnx import read_at_batch
from samegraph.study import export_run
from tests.support.models.networks import every_kind, parsed
from tests.support.planted import _weight_gradient as with_wrong_weight_gradient
from tests.support.projects import assert_refused, command, succeeds, two_layers

pytestmark = pytest.mark.usefixtures("project", "warm_reference")


def names_here():
    return sorted(path.name for path in Path().iterdir())


def test_a_checkpoint_is_exported_into_an_empty_folder():
    graph = read_at_batch(two_layers().save(Path("net.onnx").absolute()), 3)
    trained = {name: 2 * graph.weights[name] for name in graph.state}
    save_file(trained, "trained.safetensors")
    Path("out").mkdir()
    flags = "--checkpoint trained.safetensors --batch-size 3 --to PyTorch --output out"
    done = succeeds(f"export --model {Path('net.onnx').absolute()} {flags}")
    assert "Outputs and gradients in training, after loading it back: relative error" in done.out
    stored = load_file("out/model.safetensors")
    assert all(np.array_equal(stored[name], array) for name, array in trained.items())
    (given,) = json.loads(Path("out/signature.json").read_text())["inputs"]
    assert given == {"name": "input", "original_name": "input", "shape": [3, 6], "dtype": "float32"}
    readme = Path("out/README.md").read_text()
    assert '"net.onnx, with the weights of trained.safetensors"' in readme
    assert names_here() == ["net.onnx", "out", "trained.safetensors"]


@pytest.mark.usefixtures("planted")
def test_nothing_is_written_if_the_gate_fails(monkeypatch):
    faulty = replace(EXPORT_FORMATS["mxnet"], backend="mxnet+weight-gradient")
    monkeypatch.setitem(EXPORT_FORMATS, "mxnet", faulty)
    every_kind().save("net.onnx")
    done = command("export --model net.onnx --to mxnet --output out")
    assert done.code == 1
    assert "did not pass the parity gate in training: backward is wrong at node second" in done.said
    assert names_here() == ["net.onnx"]
    succeeds("export --model net.onnx --to mxnet --output out --inference-only")
    assert "Training was not checked" in Path("out/README.md").read_text()


def test_nothing_is_left_if_the_written_model_is_wrong(monkeypatch, tmp_path):
    def planted(_, path, name):
        save_graph(with_wrong_weight_gradient(load_graph(path)), tmp_path / "faulty.json")
        return tmp_path / "faulty.json"

    monkeypatch.setattr(export_run._Export, "_with_checkpoint", planted)
    every_kind().save("net.onnx")
    done = command("export --model net.onnx --to mxnet --output out")
    assert done.code == 1
    assert "the model failed its check in training: backward is wrong" in done.said
    assert names_here() == ["net.onnx"]


def test_graphs_infer_alike_only_if_they_differ_in_no_more_than_dropout():
    def graph(body, w=1.0):
        text = f"g (float[2] x) => (float[2] y) {{ {body} }}"
        return read_at_batch(parsed(Path("net.onnx"), text, w=np.full(2, w, "f")), None)

    plain = graph("h = Mul(x, w) y = Relu(h)")
    assert infer_alike(plain, graph("a = Mul(x, w) b = Dropout(a) y = Relu(b)"))
    assert not infer_alike(plain, graph("h = Mul(x, w) y = Abs(h)"))
    assert not infer_alike(plain, graph("h = Mul(x, w) y = Relu(h)", w=2.0))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g (float[2] x) => (int64[1, N] y) { y = NonZero(x) }", "NonZero"),
        ("g (float16[2] x) => (float16[2] y) { y = Relu(x) }", "quantised or in half precision"),
    ],
)
def test_a_model_without_a_float32_graph_is_refused(text, cause):
    parsed(Path("net.onnx"), text)
    assert_refused("export --model net.onnx --to mxnet --output out", "cannot be converted", cause)
    assert names_here() == ["net.onnx"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--to pytorch --output full", "full is not empty"),
        ("--to pytorch --output link", "full is not empty"),
        ("--to pytorch --output full/notes.txt", "is not a folder"),
        ("--to pytorch --output missing/out", "missing is not a writable folder"),
        ("--to pytorh --output out", "did you mean 'pytorch'?"),
        ("--to jax --output out --shape 2x1x28x28,4x1x28x28", "one shape for each input"),
        ("--output out.onnx --inference-only", "--inference-only needs --to"),
    ],
)
def test_bad_flags(flags, message):
    Path("full").mkdir()
    Path("full/notes.txt").write_text("mine")
    Path("link").symlink_to("full")
    assert_refused(f"export --model lenet {flags}", message)


def test_the_working_folder_is_not_replaced():
    assert_refused("export --model lenet --to jax --output .", "name a new folder inside it")


def test_a_file_that_appears_during_the_export_is_kept(project):
    def write_both():
        with new_folder(project / "out") as draft:
            (draft / "notes.txt").write_text("exported")
            Path("out").mkdir()
            Path("out/notes.txt").write_text("mine")

    with pytest.raises(WriteFailure, match="not empty"):
        write_both()
    assert Path("out/notes.txt").read_text() == "mine"
    assert names_here() == ["out"]
