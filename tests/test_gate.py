"""The gate must fail what is wrong, and say where."""

import numpy as np
import pytest

from samegraph.harness.subject import reference_batch_size
from samegraph.optimizers import Optimizer
from samegraph.parity.distance import relative_error
from samegraph.workers.backends import ALL
from tests.support.networks import Network, every_kind

pytestmark = pytest.mark.usefixtures("planted")


def place(parity):
    return parity.verdict, parity.part, parity.first_bad_node, parity.direction


@pytest.mark.parametrize("backend", ALL)
def test_a_weight_gradient_a_thousandth_too_large(lab, specimen, backend):
    parity = lab.judge(specimen, f"{backend}+weight-gradient", "train")
    assert place(parity) == ("fail", "nodes", "second", "backward")
    assert "off by 1.0e-03" in parity.detail
    assert "more node" not in parity.detail


@pytest.mark.parametrize(
    ("fault", "mode", "part", "node", "direction"),
    [
        ("weight-value", "infer", "nodes", "second", "forward"),
        ("weight-value", "train", "nodes", "second", "forward"),
        ("norm-epsilon", "infer", "nodes", "norm", "forward"),
        ("norm-momentum", "train", "nodes", "norm", "forward"),
        ("other-variance", "train", "nodes", "norm", "forward"),
        ("not-finite", "infer", "nodes", "first", "forward"),
        ("dropout-ratio", "train", "dropout", "dropout", "forward"),
        ("double-rate", "train", "optimizer", None, "update"),
        ("first-samples-only", "infer", "program", "head", "forward"),
        ("wiring", "infer", "program", "head", "forward"),
        ("no-update", "train", "program", "head", "update"),
    ],
)
def test_each_kind_of_fault(lab, specimen, fault, mode, part, node, direction):
    parity = lab.judge(specimen, f"pytorch+{fault}", mode)
    assert place(parity) == ("fail", part, node, direction)


def test_without_an_optimiser_an_iteration_must_still_run_backward(lab, specimen):
    parity = lab.judge(specimen, "tensorflow+no-backward", "train", optimizer=Optimizer("none"))
    assert place(parity) == ("fail", "program", "head", "backward")


def test_a_fault_in_the_references_float32_does_not_widen_the_bounds(lab):
    faulty = lab.worker("pytorch+float32-gradient", "train")
    specimen = lab.specimen(every_kind(), reference=faulty)
    parity = lab.judge(specimen, "pytorch+float32-gradient", "train")
    assert place(parity) == ("fail", "nodes", "second", "backward")


@pytest.mark.parametrize(
    ("device", "kernel", "verdict"), [("cuda", 5, "pass"), ("cuda", 3, "fail"), ("cpu", 5, "fail")]
)
def test_only_cudnns_5x5_convolutions_may_lose_digits(lab, device, kernel, verdict):
    network = Network(3, 12, 12).conv(4, 3, 1, 1).conv(4, 4, kernel, kernel).add("Relu").classify()
    specimen = lab.specimen(network, bounds_for=device)
    assert lab.judge(specimen, "pytorch+weight-value", "train").verdict == verdict


def test_a_network_that_ignores_its_input_is_inconclusive(lab):
    network = Network(4)
    network.add("Gemm", network.weight(4, 4, deviation=1e-9), network.weight(4)).classify()
    parity = lab.judge(lab.specimen(network), "onnxruntime", "infer")
    assert (parity.verdict, parity.part) == ("inconclusive", "power")
    assert "hardly depends on the input" in parity.detail


def test_a_network_that_is_not_finite_is_inconclusive(lab):
    network = Network(4)
    network.add("Gemm", network.weight(4, 4, mean=np.inf)).classify()
    parity = lab.judge(lab.specimen(network), "onnxruntime", "infer")
    assert (parity.verdict, parity.part) == ("inconclusive", "power")
    assert "not finite" in parity.detail


def test_a_graph_that_departs_from_its_source_fails_every_backend(lab):
    specimen = lab.zoo_specimen("mlp_small")
    for path in (specimen.small, specimen.graph):  # inference leaves a dropout out
        path.write_text(path.read_text().replace('"op": "Relu"', '"op": "Dropout"', 1))
    parity = lab.judge(specimen, "onnxruntime", "infer")
    assert (parity.verdict, parity.part) == ("fail", "source")


@pytest.mark.parametrize(
    ("actual", "expected", "floor", "error"),
    [
        ([3, 5], [3, 4], 0, 0.2),
        ([0, 0], [0, 0], 0, 0),
        ([1, 0], [0, 0], 0, np.inf),
        ([1, 0], [0, 0], 100, 0.01),
        ([np.nan, 4], [3, 4], 0, np.inf),
        ([3], [3, 3], 0, np.inf),
        ([-np.inf, 3, 5], [-3e38, 3, 4], 0, 0.2),
        ([0, 3, 4], [-np.inf, 3, 4], 0, np.inf),
    ],
)
def test_relative_error(actual, expected, floor, error):
    assert relative_error(np.float32(actual), np.float32(expected), floor) == pytest.approx(error)


@pytest.mark.parametrize(("timed", "small"), [(1, 1), (2, 2), (9, 3), (11, 11), (17, 1), (128, 2)])
def test_the_reference_batch_divides_the_timed_one(timed, small):
    assert reference_batch_size(timed) == small


def test_a_fault_in_a_twin_of_an_earlier_node(lab):
    network = Network(8, 40, 40).conv(8, 8, 3, 3, pads=[1] * 4)
    specimen = lab.specimen(network.conv(8, 8, 3, 3, pads=[1] * 4, name="twin"))
    (nodes,) = specimen.evidence("train").nodes()
    assert nodes.graph.types["twin:0"].shape == (2, 8, 8, 8)
    parity = lab.judge(specimen, "onnxruntime+weight-gradient", "train")
    assert place(parity) == ("fail", "nodes", "twin", "backward")


@pytest.mark.parametrize("offset", [0, 2e-3])
def test_running_statistics_that_a_batch_hardly_moves_are_not_all_noise(lab, offset):
    network = Network(3, 8, 8)
    for _ in range(2):  # the second gets the mean and variance that it already has, or nearly
        values = (np.full(3, value, np.float32) for value in (1, 1, 1 + offset, 1))
        network.add("BatchNormalization", *map(network.constant, values))
    parity = lab.judge(lab.specimen(network.classify()), "pytorch", "train")
    assert parity.verdict == "pass", parity.detail


def test_a_flip_that_the_reference_missed_passes_only_if_a_nudge_undoes_it(lab):
    network = Network(4)
    network.add("Mul", network.constant(np.float32([0, 1, 1, 1])))
    for first in (
        1,
        2.0**-19 - 1,
    ):  # which leaves one input of the ReLU just out of a nudge's reach
        network.add("Add", network.stored(np.float32([first, 0.5, 0.5, 0.5])))
    specimen = lab.specimen(network.add("Relu").classify())
    plain, near, far = (
        lab.judge(specimen, f"pytorch{fault}", "train")
        for fault in ("", "+flip-within-a-nudge", "+flip-beyond-a-nudge")
    )
    assert (plain.verdict, "nudged" in plain.margins) == ("pass", False)
    assert (near.verdict, near.margins["nudged"]["allowed"] < 1e-3) == ("pass", True)
    assert (far.verdict, far.part, far.direction) == ("fail", "program", "backward")
