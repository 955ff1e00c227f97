"""No backend is blamed for a scatter whose indices repeat."""

import numpy as np
import pytest

import samegraph
from samegraph.parity.scatters import inconclusive_if_undefined
from samegraph.results.records import Parity
from tests.support.models.networks import normal, parsed

pytestmark = pytest.mark.usefixtures("warm_reference")


def test_the_indices_that_are_made_for_a_scatter_do_not_repeat(tmp_path):
    text = """g (float[512, 256] x, int64[400, 1] i, float[400, 256] u) => (float[512, 256] y) {
        y = ScatterND(x, i, u) }"""
    path = parsed(tmp_path / "net.onnx", text)
    (row,) = samegraph.verify(path, backends="pytorch", mode="infer", device="cpu").rows
    assert row.parity.verdict == "pass"


def test_a_failure_at_repeated_indices_is_inconclusive(tmp_path):
    """The recorded output keeps the first update, and the reference keeps the last."""
    text = """g (float[3, 2] x, int64[2, 1] i, float[2, 2] u) => (float[3, 2] y) {
        y = ScatterND(x, i, u) }"""
    path = parsed(tmp_path / "net.onnx", text)
    x, updates = normal(3, 2), np.float32([[1, 2], [3, 4]])
    np.savez(tmp_path / "y.npz", y=np.concatenate([updates[:1], x[1:]]))
    verdicts = []
    for indices in ([[0], [0]], [[0], [1]]):
        np.savez(tmp_path / "x.npz", x=x, i=np.int64(indices), u=updates)
        files = {"inputs": tmp_path / "x.npz", "expect": tmp_path / "y.npz"}
        results = samegraph.verify(path, backends="pytorch", mode="infer", device="cpu", **files)
        verdicts.append(results.rows[0].parity)
    assert [parity.verdict for parity in verdicts] == ["inconclusive", "fail"]
    assert "y_node writes different values to one position" in verdicts[0].detail


def test_another_node_that_fails_alone_is_still_blamed():
    failure = Parity(verdict="fail", part="nodes", first_bad_node="conv")
    assert inconclusive_if_undefined(failure, ["scatter"]) == failure
