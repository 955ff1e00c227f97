"""A model with nodes that have no float64 reference is checked in parts."""

import numpy as np
import onnx
import pytest
from onnx import helper

import samegraph
from samegraph.backends.catalogue import BACKENDS
from samegraph.cli.main import main
from samegraph.parity.left_out import Handling
from tests.support.models.networks import normal, parsed
from tests.support.planted_files import with_fault

pytestmark = pytest.mark.usefixtures("warm_reference")

DETECTOR = """g (float[1, 40, 8] x) => (float[N, 4] y) {
    hidden = PRelu(x, slope)  corners = MatMul(hidden, to_corners)
    logits = MatMul(hidden, to_scores)  column = Sigmoid(logits)
    scores = Transpose<perm=[0, 2, 1]>(column)
    kept = NonMaxSuppression(corners, scores, most, overlap)
    rows = Gather<axis=1>(kept, two)  flat = Squeeze(corners, first)
    boxes = Gather(flat, rows)  y = Tanh(boxes) }"""
WEIGHTS = {
    "slope": normal(8),
    "to_corners": normal(8, 4),
    "to_scores": normal(8, 1) / 4,
    "most": np.int64([5]),
    "overlap": np.float32([0.5]),
    "two": np.int64(2),
    "first": np.int64([0]),
}
# Like a speech model, it draws noise that decides how long its output is.
SPEAKER = """g (float[1, 6] x) => (float[N] y, float[1, 6] steady) {
    steady = Tanh(x)  noise = RandomUniformLike(steady)  total = ReduceSum<keepdims=0>(noise)
    frames = Mul(total, ten)  times = Range(zero, frames, one)  y = Sin(times) }"""
NUMBERS = {"ten": np.float32(10), "zero": np.float32(0), "one": np.float32(1)}


@pytest.fixture
def detector(tmp_path):
    return parsed(tmp_path / "detector.onnx", DETECTOR, **WEIGHTS)


def verified(model, backends="onnxruntime", **options):
    results = samegraph.verify(model, backends=backends, mode="infer", device="cpu", **options)
    return [row.parity for row in results.rows]


def test_the_nodes_on_both_sides_of_a_data_dependent_shape_are_checked(detector):
    engine, converter = verified(detector, "onnxruntime,pytorch")
    assert (engine.verdict, engine.left_out) == ("pass", {"kept_node": Handling.COMPARED})
    assert {"hidden_node", "boxes_node", "y_node"} <= engine.node_shares.keys()
    assert ({"nodes", "program", "whole"}, []) == (set(engine.margins), engine.uncompared_outputs)
    assert (converter.verdict, converter.left_out) == ("pass", {"kept_node": Handling.UNSUPPORTED})


def test_only_a_backend_that_runs_every_node_is_timed(detector, capsys):
    flags = ["--backends", "onnxruntime,pytorch", "--mode", "infer", "--device", "cpu"]
    saved = detector.with_suffix(".json")
    main(["--model", str(detector), *flags, "--rounds", "1", "--json", str(saved)])
    engine, converter = samegraph.load_results(saved).rows
    assert (engine.parity.verdict, list(engine.phases)) == ("pass", ["inference"])
    assert converter.status == "unsupported"
    printed = " ".join(capsys.readouterr().out.split())
    assert "1 node has no float64 reference (NonMaxSuppression: samegraph does not" in printed
    assert "reference evaluator: kept_node." in printed


def test_a_fault_in_a_node_that_is_left_out_is_caught(detector, monkeypatch):
    monkeypatch.setitem(BACKENDS, "faulty", with_fault("zero-point", "kept_node"))
    (parity,) = verified(detector, "faulty")
    assert (parity.verdict, parity.part, parity.bad_nodes) == ("fail", "left-out", ["kept_node"])
    assert parity.node["op"] == "NonMaxSuppression"


def test_a_fault_after_a_random_node_is_caught_and_placed(tmp_path):
    """OpenVINO rounds a tie in Resize wrongly."""
    text = """g (float[2, 2, 1, 20] x) => (float[2, 2, 1, 6] y) {
        noise = RandomNormalLike(x)  noisy = Add(x, noise)
        small = Resize<nearest_mode="round_prefer_ceil">(noisy, , , sizes)  y = Tanh(small) }"""
    path = parsed(tmp_path / "net.onnx", text, sizes=np.int64([2, 2, 1, 6]))
    right, wrong = verified(path, "onnxruntime,openvino")
    assert (right.verdict, wrong.verdict, wrong.bad_nodes) == ("pass", "fail", ["small_node"])


def test_random_nodes_are_named_and_their_outputs_are_not_compared(tmp_path):
    (parity,) = verified(parsed(tmp_path / "speaker.onnx", SPEAKER, **NUMBERS))
    assert parity.verdict == "pass"
    assert parity.left_out == {"noise_node": Handling.RANDOM, "times_node": Handling.COMPARED}
    assert {"steady_node", "total_node", "y_node"} <= parity.node_shares.keys()
    assert parity.uncompared_outputs == ["y"]


def test_an_operator_that_one_engine_has_is_named(tmp_path):
    text = """g (float[3, 3] x) => (float[3, 3] y) {
        square = MatMul(x, w)  inverse = com.microsoft.Inverse(square)  y = Tanh(inverse) }"""
    path = parsed(tmp_path / "net.onnx", text, w=normal(3, 3))
    model = onnx.load(path)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    (parity,) = verified(path)
    assert (parity.verdict, parity.left_out) == ("pass", {"inverse_node": Handling.ONE_ENGINE})


def test_both_ends_of_a_sequence_are_left_out(tmp_path):
    text = """g (float[4, 3] x) => (float[3] y) { t = Tanh(x)  rows = SplitToSequence<keepdims=0>(t)
        sums = ReduceSum<keepdims=0>(t, one)  best = ArgMax<keepdims=0>(sums)
        row = SequenceAt(rows, best)  y = Exp(row) }"""
    (parity,) = verified(parsed(tmp_path / "net.onnx", text, one=np.int64([1])))
    assert parity.left_out == {"row_node": Handling.COMPARED, "rows_node": Handling.NO_TENSOR}
    assert parity.left_out_reasons["rows_node"].endswith("is not a numeric tensor")
    assert {"t_node", "best_node", "y_node"} <= parity.node_shares.keys()


def test_a_file_of_which_nothing_can_be_checked_does_not_pass(tmp_path):
    text = "g (float[4] x) => (float[4] y) { y = RandomNormalLike(x) }"
    (parity,) = verified(parsed(tmp_path / "net.onnx", text))
    assert parity.verdict == "skipped"
    assert "RandomNormalLike" in parity.detail


def test_a_given_value_decides_a_branch_on_every_backend(tmp_path):
    text = """g (float[2, 4] x, int64 sr) => (float[2, 4] y) { is_wide = Equal(sr, wide)
        y = If(is_wide)<then_branch = a () => (float[2, 4] t) { t = MatMul(x, w) },
                        else_branch = b () => (float[2, 4] e) { e = Tanh(x) }> }"""
    path = parsed(tmp_path / "net.onnx", text, wide=np.int64(16000), w=normal(4, 4))
    for rate, parameters in ((16000, 16), (8000, 0)):
        options = {"backends": "pytorch", "mode": "infer", "device": "cpu", "input": {"sr": rate}}
        (row,) = samegraph.verify(path, **options).rows
        assert (row.parity.verdict, row.parity.left_out, row.parameters) == ("pass", {}, parameters)
    folder = tmp_path / "converted"
    flags = ["--model", str(path), "--inference-only", "--to", "pytorch", "--output", str(folder)]
    assert main(["export", *flags]) == 0
    assert 'right only for the inputs "sr" = [16000]' in (folder / "README.md").read_text()


def test_a_node_that_magnifies_rounding_is_left_out(tmp_path):
    """The sine of a large phase has no right digit in float32, though each node alone is right."""
    text = """g (float[1, 64] x) => (float[1, 64] y) { noise = RandomNormalLike(x)
        pitch = Add(x, noise)  phase = Mul(pitch, large)  wave = Sin(phase)  y = Tanh(wave) }"""
    (parity,) = verified(parsed(tmp_path / "net.onnx", text, large=np.float32(1e6)))
    assert (parity.verdict, set(parity.left_out)) == ("pass", {"noise_node", "wave_node"})
    assert parity.margins["program"]["allowed"] < 1e-3
    assert parity.left_out_reasons["wave_node"] == "Sin: it magnifies rounding errors"


def test_an_expected_output_that_cannot_be_compared_is_no_pass(tmp_path):
    np.savez(tmp_path / "x.npz", x=normal(1, 6))
    np.savez(tmp_path / "y.npz", y=normal(30))
    path = parsed(tmp_path / "speaker.onnx", SPEAKER, **NUMBERS)
    (parity,) = verified(path, inputs=tmp_path / "x.npz", expect=tmp_path / "y.npz")
    assert parity.verdict == "inconclusive"


def test_an_input_that_varies_does_not_decide_a_shape(tmp_path):
    text = """g (int64[2, 16] mask, float[2] x) => (int64[2, N] y, float[2] z) {
        y = NonZero(mask)  z = Tanh(x) }"""
    (parity,) = verified(parsed(tmp_path / "net.onnx", text), "pytorch")
    assert parity.left_out == {"y_node": Handling.UNSUPPORTED}
