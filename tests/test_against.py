"""Two files compared: a change that keeps the network passes, and one that does not is named."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import samegraph
from samegraph.graph.store import save_graph
from samegraph.reading.from_onnx import read_at_batch
from tests.support.networks import every_kind


def optimised(path, lab):
    """Batch norm folded and nodes fused, by ONNX Runtime itself, and then every name changed."""
    other = path.with_name("other.onnx")
    lab.worker("onnxruntime", "infer").call("optimise", original=str(path), result=str(other))
    model = onnx.compose.add_prefix(onnx.load(other), "new_")
    assert "BatchNormalization" not in [node.op_type for node in model.graph.node]
    return model


def compared(lab, path, model):
    other, graph = path.with_name("other.onnx"), path.with_name("graph.json")
    onnx.save(model, other)
    save_graph(read_at_batch(path, 2), graph)
    renamed = {"input": model.graph.input[0].name}
    files = [str(path), str(other)]
    handle = {"origin": None}
    return lab.reference().call(
        "compare", graph=str(graph), handle=handle, files=files, renamed=renamed
    )


@pytest.fixture
def path(tmp_path):
    return every_kind().save(tmp_path / "net.onnx")


def scale_weight(model, node, factor):
    (weight,) = (each for each in model.graph.initializer if each.name == node.input[1])
    weight.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(factor), weight.name)
    )


def test_an_optimised_file_passes(lab, path):
    assert compared(lab, path, optimised(path, lab))["verdict"] == "pass"


@pytest.mark.parametrize("factor", [1.001, -1])
@pytest.mark.parametrize("index", range(4))
def test_the_node_that_departs_is_named_though_no_name_matches(lab, path, index, factor):
    model = optimised(path, lab)
    node = [each for each in model.graph.node if each.op_type.endswith(("Conv", "Gemm"))][index]
    scale_weight(model, node, factor)
    parity = compared(lab, path, model)
    assert (parity["verdict"], parity["first_bad_node"]) == ("fail", node.name)


def test_the_command(path, tmp_path):
    model = onnx.load(path)
    scale_weight(model, model.graph.node[2], 1.01)
    onnx.save(model, tmp_path / "again.onnx")
    results = samegraph.verify(path, against=tmp_path / "again.onnx", device="cpu")
    assert not results.ok
    assert "the other file departs at node second" in " ".join(str(results).split())


def test_a_lost_output_fails(lab, tmp_path):
    path = every_kind().expose().add("Tanh").save(tmp_path / "net.onnx")
    model = onnx.load(path)
    model.graph.output.pop()
    assert "the other file gives head:0, and" in compared(lab, path, model)["detail"]
