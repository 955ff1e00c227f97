"""Models whose weights the reference reads one node at a time, and those that cannot fit."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import samegraph
from samegraph.graph.model import LARGE_WEIGHTS
from samegraph.graph.store import files_referred_to, load_arrays, load_graph, save_arrays
from samegraph.models import reference_cache, size_check
from samegraph.onnx_io.from_onnx import read_at_batch
from tests.support.models.networks import Network

WIDTH, LAYERS = 2048, 12


def save_layers(path, dtype):
    network = Network(WIDTH, dtype=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    random = np.random.default_rng(0)
    for index in range(LAYERS):
        weight = (random.random((WIDTH, WIDTH), np.float32) - 0.5) * (12 / WIDTH) ** 0.5
        network.add("MatMul", network.stored(weight.astype(dtype)), name=f"layer{index}")
    network.add("Cast", to=onnx.TensorProto.FLOAT).save(path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{path.name}.data")
    return path


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    assert LAYERS * WIDTH**2 >= LARGE_WEIGHTS
    return save_layers(tmp_path_factory.mktemp("large") / "large.onnx", "float32")


def verified(path, backends="onnxruntime", mode="infer"):
    return samegraph.verify(path, backends=backends, mode=mode, device="cpu", batch_size=1).rows


@pytest.mark.usefixtures("warm_reference")
def test_a_large_model_is_verified_without_a_copy_of_its_weights(large, monkeypatch):
    seen = []
    generate = reference_cache.ReferenceDataCache._generate

    def watched(self, modes):
        folder = generate(self, modes)
        graph = load_graph(folder / "infer/program-000000.json")
        seen.append((files_referred_to(graph), sum(x.stat().st_size for x in folder.rglob("*"))))
        return folder

    monkeypatch.setattr(reference_cache.ReferenceDataCache, "_generate", watched)
    (row,) = verified(large)
    assert row.parity.verdict == "pass"
    assert row.parity.margins["program"]["allowed"] < 1e-4
    ((files, stored_bytes),) = seen
    assert files == [f"{large}.data"]
    assert stored_bytes < 4 * WIDTH**2


def test_saving_keeps_the_changes_to_a_copy_on_write_map(tmp_path):
    np.zeros(2**16, np.float32).tofile(tmp_path / "data")
    changed = np.memmap(tmp_path / "data", np.float32, "c")
    changed += 1
    index = save_arrays({"x": changed}, tmp_path)
    assert changed.all()
    assert load_arrays(index, tmp_path)["x"].all()


def test_half_precision_weights_are_expanded_on_disk(tmp_path):
    path = save_layers(tmp_path / "half.onnx", "float16")
    graph = read_at_batch(path, 1)
    for tensor in onnx.load(path).graph.initializer:
        expanded = graph.weights[tensor.name]
        assert (expanded.dtype, expanded.flags.writeable) == ("float32", False)
        assert np.array_equal(expanded, onnx.numpy_helper.to_array(tensor))


def test_a_model_that_cannot_fit_in_memory_is_refused(large, monkeypatch):
    monkeypatch.setattr(size_check, "available_memory", lambda: 2 * 10**9)
    with pytest.raises(ValueError, match=r"checking the gradients .* 2\.0 GB is free; add --mode"):
        verified(large, mode=None)
    assert [row.parity.verdict for row in verified(large, "openvino", mode=None)] == ["pass"]
    monkeypatch.setattr(size_check, "available_memory", lambda: 10**9)
    with pytest.raises(ValueError, match=r"needs about 1\.4 GB of memory for its 0\.2 GB of"):
        verified(large)


def test_an_export_that_cannot_fit_on_disk_is_refused_before_its_download(project, monkeypatch):
    (project / "bert").mkdir()
    (project / "bert/config.json").write_text('{"model_type": "bert"}')  # and no weights
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    with pytest.raises(ValueError, match=r"needs about 0\.4 GB in .* set SAMEGRAPH_CACHE"):
        verified("hf:bert")


def test_half_precision_weights_that_cannot_be_expanded_on_disk_are_refused(tmp_path, monkeypatch):
    path = save_layers(tmp_path / "half.onnx", "float16")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * 10**8))
    with pytest.raises(ValueError, match=r"needs about 0\.6 GB in .* for its weights in float32"):
        verified(path)
