"""What is made of a sound file: its inputs, its weights and its loss."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from samegraph.data.synthetic import batch
from samegraph.errors import UsageError
from samegraph.graph.loss import CROSS_ENTROPY, SQUARED_ERROR, describe_loss
from samegraph.graph.model import TensorType
from samegraph.onnx_io.from_onnx import read_at_batch
from samegraph.onnx_io.inputs import Declared, ShapeRequest, resolve
from samegraph.onnx_io.recorded import as_type, by_name, read_recording
from tests.support.models.networks import Network, every_kind
from tests.support.models.random_nodes import Sheet

TOKENS = Declared(("batch_size", "sequence_length"), "int64")


@pytest.mark.parametrize(
    ("declared", "request_", "shapes", "batch_size"),
    [
        ([TOKENS, TOKENS], ShapeRequest(), [(2, 128)] * 2, 2),
        ([TOKENS, TOKENS], ShapeRequest(None, {"a": (3, 7)}), [(3, 7)] * 2, 3),
        ([TOKENS, TOKENS], ShapeRequest(5, {"sequence_length": (9,)}), [(5, 9)] * 2, 5),
        ([Declared(("seq", "batch", 4), "float32")], ShapeRequest(3), [(128, 3, 4)], 3),
        (
            [Declared(("a[0]", 3, "height", "width"), "float32")],
            ShapeRequest(),
            [(2, 3, 224, 224)],
            2,
        ),
        ([Declared((1, 4), "float32"), Declared((), "bool")], ShapeRequest(), [(1, 4), ()], 1),
        ([Declared(None, "float32")], ShapeRequest(None, {"": (4, 6)}), [(4, 6)], 4),
    ],
)
def test_shapes(declared, request_, shapes, batch_size):
    inputs = resolve(dict(zip("ab", declared, strict=False)), request_)
    assert [kind.shape for kind in inputs.types.values()] == shapes
    assert inputs.batch_size == batch_size


def test_a_fixed_batch_is_not_changed():
    with pytest.raises(UsageError, match="fixed at 1"):
        resolve({"a": Declared((1, 4), "float32")}, ShapeRequest(8))


def test_tokens_fit_their_table_and_masks_exercise_something(tmp_path):
    sheet = Sheet(0)
    tokens = sheet.inner("Cast", sheet.input(4, 64, kind=TensorProto.INT32), to=TensorProto.INT64)
    sheet.add("Gather", sheet.weight(11, 3), sheet.inner("Reshape", tokens, sheet.stored([-1])))
    model = onnx.load(sheet.save(tmp_path / "m"))
    model.graph.input.append(helper.make_tensor_value_info("attention_mask", 7, (4, 64)))
    onnx.save(model, tmp_path / "m")
    drawn = batch(read_at_batch(tmp_path / "m", None), 0)
    assert set(drawn["x0"].flat) == set(range(11))
    assert drawn["attention_mask"].sum(axis=1).tolist() == [48, 64, 48, 64]
    with pytest.raises(UsageError, match="indexes a table of 11 rows"):
        as_type("x0", np.array([3, 11]), "int32", 11)


def test_initializers_as_inputs_and_nodes_unnamed_and_out_of_order(tmp_path):
    plain = read_at_batch(every_kind().save(tmp_path / "m"), 2)
    model = onnx.load(tmp_path / "m")
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    for node in model.graph.node:
        node.name = ""
    model.graph.node.reverse()
    onnx.save(model, tmp_path / "m")
    graph = read_at_batch(tmp_path / "m", 2)
    assert (graph.inputs, graph.parameters) == (plain.inputs, plain.parameters)
    assert graph.nodes[0].name == "Conv(first:0)"


def test_external_data_is_found_from_another_directory(tmp_path, monkeypatch):
    plain = read_at_batch(every_kind().save(tmp_path / "m"), 2)
    onnx.save(
        onnx.load(tmp_path / "m"), tmp_path / "m", save_as_external_data=True, size_threshold=0
    )
    monkeypatch.chdir("/")
    np.testing.assert_equal(read_at_batch(tmp_path / "m", 2).weights, plain.weights)


def test_equal_statistics_that_were_stored_once_are_kept_apart(tmp_path):
    network = Network(4, 3, 3)
    ones = network.stored(np.ones(4, np.float32))
    for _ in range(2):
        network.add("BatchNormalization", ones, network.weight(4), ones, ones)
    graph = read_at_batch(network.save(tmp_path / "m"), 2)
    assert len(set(graph.buffers)) == 4
    assert ones in graph.parameters


def test_what_trains(tmp_path):
    network = Network(4)
    network.add("Mul", network.stored(np.float32([2]))).add("Add", network.weight(4))
    network.add("Add", network.stored(np.float32([0, 0, 0, -np.inf]))).add("Softmax").expose()
    network.add("Add", network.weight(4), on="input").add("Floor")
    assert read_at_batch(network.save(tmp_path / "m"), 2).parameters == ("w1",)


@pytest.mark.parametrize(
    ("network", "loss"),
    [
        (Network(4).classify(), CROSS_ENTROPY),
        (Network(4).classify().add("Softmax").add("Identity"), SQUARED_ERROR),
        (Network(2, 4, 4).conv(2, 2, 1, 1), SQUARED_ERROR),
        (Network(4).add("Floor"), None),
    ],
)
def test_the_default_loss(tmp_path, network, loss):
    assert describe_loss(read_at_batch(network.save(tmp_path / "m"), 2)) == loss


def test_functions_are_inlined(tmp_path):
    text = """
        <ir_version: 10, opset_import: ["": 20, "own": 1]>
        net (float[N, 3] x) => (float[N, 3] y) { y = own.Twice(x) }
        <domain: "own", opset_import: ["": 20]>
        Twice (a) => (b) { b = Add(a, a) }
    """
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m")
    graph = read_at_batch(tmp_path / "m", 5)
    assert (graph.nodes[0].op, graph.types["y"]) == ("Add", TensorType((5, 3)))


@pytest.mark.parametrize("form", ["named.npz", "unnamed.npz", "folder", "parent"])
def test_recordings(tmp_path, form):
    arrays = {"a": np.float32([1, 2]), "b": np.array([[3]], ">i8")}
    np.savez_compressed(tmp_path / "named.npz", b=arrays["b"], a=arrays["a"])
    np.savez(tmp_path / "unnamed.npz", *arrays.values())
    folder = tmp_path / "parent" / "test_data_set_0"
    folder.mkdir(parents=True)
    for index, array in enumerate([arrays["a"], np.int64([[3]])]):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"input_{index}.pb")
    recording = read_recording("--inputs", folder if form == "folder" else tmp_path / form, "input")
    np.testing.assert_equal(by_name("--inputs", recording, ["a", "b"], "input"), arrays)


def test_named_and_unnamed_arrays_in_one_npz(tmp_path):
    np.savez(tmp_path / "x.npz", [1], b=[2])
    found = by_name(
        "--inputs", read_recording("--inputs", tmp_path / "x.npz", "input"), "ab", "input"
    )
    assert (found["a"], found["b"]) == (1, 2)


def parsed(tmp_path, text, opset=20):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    onnx.save(onnx.parser.parse_model(header + text), tmp_path / "m")
    return read_at_batch(tmp_path / "m", None)


NORM = "<float[2] s = {1, 1}, float[2] m = {0, 0}>"


@pytest.mark.parametrize(
    ("text", "opset", "reason"),
    [
        (
            f"g (float[2, 2] x) => (float[2, 2] y) {NORM}"
            "{ y, a, b, c, d = BatchNormalization(x, s, m, m, s) }",
            13,
            "from before opset 14",
        ),
        (
            f"g (double[2, 2] x) => (double[2, 2] y) {NORM}"
            "{ y = BatchNormalization(x, s, m, m, s) }",
            15,
            "mixed precision",
        ),
        (
            "g (int32[2] x) => (int32[4] y) <float[1] s = {2}>"
            '{ y = Resize <mode = "linear"> (x, , s) }',
            13,
            "interpolating int32",
        ),
        (
            "g (float[2] x) => (float[2] y) { y = own.Leaky(x) }"
            '<domain: "own", opset_import: ["": 20]> Leaky <slope: float = 0.5> (a) => (b)'
            "{ b = LeakyRelu <alpha: float = @slope> (a) }",
            20,
            "default attributes",
        ),
        (
            "g (float[4] x, int64[1] a0) => (float[4] y) {"
            + " ".join(f"a{n + 1} = Add(a{n}, a{n})" for n in range(1200))
            + " y = Reshape(x, a1200) }",
            20,
            "known only at run time",
        ),
    ],
    ids=["old training form", "double", "integers", "function", "long chain"],
)
def test_what_would_be_misread_has_no_canonical_graph(tmp_path, text, opset, reason):
    assert reason in parsed(tmp_path, text, opset).unsupported_reason


def test_equal_weights_that_were_stored_once_train_apart(tmp_path):
    body = "{ t = Identity(s) h = Mul(x, s) y = Mul(h, t) }"
    graph = parsed(tmp_path, f"g (float[2, 2] x) => (float[2, 2] y) {NORM} {body}")
    assert graph.parameter_count == 4
