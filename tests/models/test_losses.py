"""The losses that are built from canonical operators, against independent implementations."""

import numpy as np
import pytest

from samegraph.errors import BadModel
from samegraph.graph.loss import describe_loss
from samegraph.graph.store import load_graph
from samegraph.onnx_io.from_onnx import read_at_batch
from tests.support.models.networks import Network


@pytest.fixture
def assert_agrees(lab):
    def check(kind, outputs, **targets):
        as_lists = [{name: x.tolist() for name, x in each.items()} for each in (outputs, targets)]
        ours, theirs = lab.losses().loss_and_gradients(kind, *as_lists)
        assert theirs[0] > 0
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11)

    return check


@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize(("steps", "classes"), [(4, 3), (9, 2), (13, 4), (40, 29)])
def test_ctc(assert_agrees, steps, classes, scale):
    random = np.random.default_rng(steps)
    logits = random.normal(0, scale, (5, steps, classes))
    transcript = random.integers(classes - 1, size=(5, steps // 2))
    transcript[0] = 0  # every label repeats, so each needs a blank after it
    assert_agrees("ctc", {"logits": logits}, transcript=transcript)


def test_ctc_needs_enough_steps(tmp_path):
    path = Network(3, 5).add("Relu").save(tmp_path / "net.onnx")
    with pytest.raises(BadModel, match="at least 4 time steps, and the network gives 3"):
        read_at_batch(path, 2, "ctc")


def test_multibox(assert_agrees):
    random = np.random.default_rng(0)
    # One image has no object, and in the last there are fewer negatives than could be mined.
    positives = np.array([0, 1, 7, 30])
    is_background = random.permuted(np.arange(50) >= positives[:, None], axis=1) * 5
    logits = random.normal(0, 2, (4, 50, 6))
    boxes, offsets = random.normal(0, 1, (2, 4, 50, 4))
    targets = {"is_background": is_background, "objects": random.integers(5, size=(4, 50))}
    assert_agrees("multibox", {"logits": logits, "boxes": boxes}, **targets, offsets=offsets)


def test_a_forecast_has_no_loss_on_its_states(assert_agrees):
    prediction, state, next_value = np.random.default_rng(0).normal(size=(3, 4, 1))
    assert_agrees("forecast", {"prediction": prediction, "state": state}, next_value=next_value)


@pytest.mark.parametrize(("loss", "name"), [("ctc", "CTC"), ("multibox", "multibox")])
def test_the_frameworks_pass_the_gate_with_it(lab, loss, name):
    network = Network(8 if loss == "ctc" else 300, 3)
    network.add("MatMul", network.weight(3, 5, deviation=1))
    if loss == "multibox":
        network.expose().add("MatMul", network.weight(3, 4, deviation=1), on="input")
    specimen = lab.specimen(network, loss=loss)
    assert name in describe_loss(load_graph(specimen.graph))
    for backend in ("pytorch", "tensorflow", "jax"):
        lab.assert_passes(specimen, backend, "train")
