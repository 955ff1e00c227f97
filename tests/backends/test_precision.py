"""`--precision`: the gate keeps its power in each, and no backend computes in another."""

from types import SimpleNamespace

import numpy as np
import pytest

import samegraph
from samegraph.backends.executable import Executable
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.passes.layout import Layout
from samegraph.parity.findings import Finding, merge_into_norm_checks
from tests.support.models.networks import Network, every_kind

pytestmark = pytest.mark.usefixtures("planted")


def test_a_fault_that_bf16_would_hide_is_caught_in_fp32(lab, specimen, tmp_path):
    faulty = "pytorch+weight-gradient"
    assert lab.check_parity(specimen, faulty, "train", precision="bf16").verdict == "pass"
    file = str(every_kind().save(tmp_path / "network.onnx"))
    (row,) = samegraph.verify(file, backends=faulty, mode="train", precision="bf16").rows
    assert (row.status, row.parity.first_bad_node) == ("mismatch", "second")
    assert row.reason.startswith("in fp32, backward is wrong")


def test_bf16s_own_bounds_catch_wrong_wiring(lab, specimen):
    parity = lab.check_parity(specimen, "pytorch+wiring", "infer", precision="bf16")
    assert (parity.verdict, parity.part, parity.first_bad_node) == ("fail", "program", None)


def test_fp64_fails_an_error_of_one_float32_rounding(lab, specimen):
    parity = lab.check_parity(specimen, "pytorch+one-rounding", "infer", precision="fp64")
    assert (parity.verdict, parity.first_bad_node) == ("fail", "second")
    assert parity.error == pytest.approx(2.0**-24, rel=0.1)


@pytest.mark.parametrize(("precision", "bits"), [("fp16", 11), ("bf16", 8)])
def test_a_backend_that_ignores_the_precision_is_unsupported(lab, specimen, precision, bits):
    with pytest.raises(Unsupported, match=rf"has {bits} significand bits, .* to about 2\d"):
        lab.loaded(specimen, "pytorch+always-fp32", "infer", precision=precision)


@pytest.fixture(scope="module")
def broadcasting(lab):
    """Each small weight's gradient is a sum of many thousand terms."""
    network = Network(1, 128, 128).conv(4, 1, 3, 3).conv(4, 1, 1, 1, group=4)
    for op in ("Mul", "Add", "Sub"):
        network.add(op, network.weight(4, 1, 1, mean=1))
    network.add("Reshape", network.stored([0, -1, 4])).add("MatMul", network.weight(4, 3))
    network.add("Add", network.weight(3)).add("ReduceMean", network.stored([1]))
    return lab.specimen(network.classify())


@pytest.mark.parametrize("backend", ["jax", "keras+jax", "tensorflow", "keras+tensorflow"])
def test_a_broadcasts_gradient_is_summed_in_float32(lab, broadcasting, backend):
    try:
        parity = lab.check_parity(broadcasting, backend, "train", precision="bf16")
    except Unsupported as error:
        if "on this processor" not in str(error):
            raise
        pytest.skip(str(error))
    assert parity.verdict == "pass", parity.detail


@pytest.mark.parametrize(("size", "passes"), [(0, False), (0.4, False), (1.5, True), (3, False)])
def test_tensors_that_rounding_drowns_are_held_to_their_size(size, passes):
    drowned = Finding(None, "backward", "a gradient", 1.0, 4.0, norms=(size, 1.0))
    (finding,), blind = merge_into_norm_checks([drowned])
    assert (finding.passed, blind) == (passes, ["backward"])


def test_the_loss_scale_starts_below_where_gradients_overflow():
    def gradients():
        return {"w": np.array(1.0 if runner.loss_scale < 1000 else np.inf)}

    runner = SimpleNamespace(
        program=SimpleNamespace(layout=Layout()),
        target=Target(precision="fp16"),
        gradients=gradients,
        **dict.fromkeys(["feed", "restart", "forward", "backward"], lambda *_: None),
    )
    graph = SimpleNamespace(training=True, inputs=(), state=(), weights={})
    Executable(graph, runner).prepare({})
    assert runner.loss_scale == 256 / 4
