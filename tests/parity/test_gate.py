"""The gate must fail what is wrong, and say where."""

import numpy as np
import pytest

from samegraph.backends.catalogue import ALL
from samegraph.config.optimizers import Optimizer
from samegraph.models.prepared_model import reference_batch_size
from samegraph.parity.distance import UNDERFLOW, relative_error
from tests.support.models.networks import Network, every_kind

pytestmark = pytest.mark.usefixtures("planted")


def place(parity):
    return parity.verdict, parity.part, parity.first_bad_node, parity.direction


@pytest.mark.parametrize("backend", ALL)
def test_a_weight_gradient_a_thousandth_too_large(lab, specimen, backend):
    parity = lab.check_parity(specimen, f"{backend}+weight-gradient", "train")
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
        ("first-samples-only", "infer", "program", None, "forward"),
        ("wiring", "infer", "program", None, "forward"),
        ("no-update", "train", "program", None, "update"),
    ],
)
def test_each_kind_of_fault(lab, specimen, fault, mode, part, node, direction):
    parity = lab.check_parity(specimen, f"pytorch+{fault}", mode)
    assert place(parity) == ("fail", part, node, direction)


def test_without_an_optimiser_an_iteration_must_still_run_backward(lab, specimen):
    parity = lab.check_parity(
        specimen, "tensorflow+no-backward", "train", optimizer=Optimizer("none")
    )
    assert place(parity) == ("fail", "program", None, "backward")


def test_a_fault_in_the_references_float32_does_not_widen_the_bounds(lab):
    faulty = lab.worker("pytorch+float32-gradient", "train")
    specimen = lab.specimen(every_kind(), reference=faulty)
    parity = lab.check_parity(specimen, "pytorch+float32-gradient", "train")
    assert place(parity) == ("fail", "nodes", "second", "backward")


@pytest.mark.parametrize(
    ("device", "kernel", "verdict"), [("cuda", 5, "pass"), ("cuda", 3, "fail"), ("cpu", 5, "fail")]
)
def test_only_cudnns_5x5_convolutions_may_lose_digits(lab, device, kernel, verdict):
    network = Network(3, 12, 12).conv(4, 3, 1, 1).conv(4, 4, kernel, kernel).add("Relu").classify()
    specimen = lab.specimen(network, bounds_for=device)
    assert lab.check_parity(specimen, "pytorch+weight-value", "train").verdict == verdict


def test_a_depthwise_5x5_convolution_keeps_the_usual_bounds_on_cuda(lab):
    network = Network(3, 12, 12).conv(4, 3, 1, 1).conv(4, 1, 5, 5, group=4).add("Relu").classify()
    specimen = lab.specimen(network, bounds_for="cuda")
    assert lab.check_parity(specimen, "pytorch+weight-value", "train").verdict == "fail"


def faint(network, width):
    """Two dense layers, whose output moves by a billionth with their input."""
    network.add("Gemm", network.weight(width, 4, deviation=1e-9), network.weight(4))
    return network.classify()


def test_inputs_that_hardly_move_the_outputs_are_rescaled(lab):
    network = Network(4)
    network.add("Relu").add("Gemm", network.weight(4, 4), network.weight(4)).add("Relu")
    specimen = lab.specimen(faint(network, 4))
    assert "rescaled" in lab.check_parity(specimen, "onnxruntime", "infer").margins
    assert place(lab.check_parity(specimen, "onnxruntime+wiring", "infer"))[:2] == (
        "fail",
        "rescaled",
    )


def test_a_network_that_no_scale_moves_is_checked_in_segments(lab):
    network = Network(4).add("Relu")
    network.add("Gemm", network.weight(4, 4), network.weight(4)).add("Sin")
    for _ in range(20):
        network.add("MatMul", network.weight(4, 4)).add("Sigmoid")
    specimen = lab.specimen(network)
    parity = lab.check_parity(specimen, "onnxruntime", "infer")
    assert (parity.verdict, "segments" in parity.margins) == ("pass", True)
    assert place(lab.check_parity(specimen, "onnxruntime+wiring", "infer"))[:2] == (
        "fail",
        "segments",
    )


def test_a_network_that_is_not_finite_is_inconclusive(lab):
    network = Network(4)
    network.add("Gemm", network.weight(4, 4, mean=np.inf)).classify()
    specimen = lab.specimen(network)
    parity = lab.check_parity(specimen, "onnxruntime", "infer")
    assert (parity.verdict, parity.part) == ("inconclusive", "power")
    assert "not finite" in parity.detail
    assert specimen.reference_data("infer").paths("nodes") == []


def test_a_graph_that_departs_from_its_source_fails_every_backend(lab):
    specimen = lab.zoo_specimen("mlp_small")
    for path in (specimen.small, specimen.graph):  # inference leaves a dropout out
        path.write_text(path.read_text().replace('"op": "Relu"', '"op": "Dropout"', 1))
    parity = lab.check_parity(specimen, "onnxruntime", "infer")
    assert (parity.verdict, parity.part) == ("fail", "source")


@pytest.mark.parametrize(
    ("actual", "expected", "floor", "error"),
    [
        ([3, 5], [3, 4], 0, 0.2),
        ([0, 0], [0, 0], 0, 0),
        ([1, 0], [0, 0], 0, 0.5**0.5 / UNDERFLOW),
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
    (nodes,) = specimen.reference_data("train").cases("nodes")
    assert nodes.graph.types["twin:0"].shape == (2, 8, 8, 8)
    parity = lab.check_parity(specimen, "onnxruntime+weight-gradient", "train")
    assert place(parity) == ("fail", "nodes", "twin", "backward")


@pytest.mark.parametrize("offset", [0, 2e-3])
def test_running_statistics_that_a_batch_hardly_moves_are_not_all_noise(lab, offset):
    network = Network(3, 8, 8)
    for _ in range(2):  # the second gets the mean and variance that it already has, or nearly
        values = (np.full(3, value, np.float32) for value in (1, 1, 1 + offset, 1))
        network.add("BatchNormalization", *map(network.constant, values))
    parity = lab.check_parity(lab.specimen(network.classify()), "pytorch", "train")
    assert parity.verdict == "pass", parity.detail


def test_a_relu_at_its_threshold_raises_no_alarm(lab):
    network = Network(4)
    network.add("Mul", network.constant(np.float32([0, 1, 1, 1])))
    network.add("Add", network.stored(np.float32([2.0**-19, 0.5, 0.5, 0.5])))
    parity = lab.check_parity(
        lab.specimen(network.add("Relu").classify()), "pytorch+late-relu", "train"
    )
    assert parity.verdict == "pass", parity.detail
    assert parity.margins["program"]["allowed"] < 1e-3


def plain_stack(depth, **norm):
    network = Network(3, 8, 8).conv(8, 3, 1, 1)
    for _ in range(depth):
        network.conv(8, 8, 3, 3, bias=False, pads=[1] * 4).batch_norm(8, **norm).add("Relu")
    return network.classify()


def test_a_hundred_layers_with_batch_norm_keep_a_tight_bound_on_gradients(lab):
    specimen = lab.specimen(plain_stack(100))
    assert max(specimen.reference_data("train").program().bounds["gradient"].values()) < 0.01
    lab.assert_passes(specimen, "onnxruntime", "train")
    parity = lab.check_parity(specimen, "onnxruntime+steep-edge", "train")
    assert place(parity) == ("fail", "program", None, "backward")


def test_a_chaotic_network_is_checked_in_segments(lab):
    network = Network(8)
    for _ in range(24):
        network.add("Gemm", network.weight(8, 8, deviation=2), network.weight(8)).add("Sin")
    specimen = lab.specimen(network.add("Relu").classify())
    for mode in ("infer", "train"):
        parity = lab.check_parity(specimen, "onnxruntime", mode)
        assert (parity.verdict, "segments" in parity.margins) == ("pass", True)
        assert lab.check_parity(specimen, "onnxruntime+wiring", mode).verdict == "fail"


def test_bounds_follow_the_length_of_a_sum(lab):
    network = Network(3, 32, 32).conv(8, 3, 1, 1).batch_norm(8).add("Relu")
    network.conv(8, 8, 3, 3).batch_norm(8).add("Relu").add("GlobalAveragePool").classify()
    for batches in ((2, 512), (512, 512)):
        parity = lab.check_parity(lab.specimen(network, batches=batches), "pytorch", "train")
        assert parity.verdict == "pass", parity.detail


def test_a_variance_of_many_equal_terms_raises_no_alarm(lab):
    network = Network(1, 150, 81)
    scales = np.linspace(1, 2, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    network.add("Conv", network.stored(scales), network.stored(np.full(8, -1, np.float32)))
    network.add("Relu").batch_norm(8, name="norm").add("GlobalMaxPool").classify()
    specimen = lab.specimen(network, batches=(2, 2))
    lab.assert_passes(specimen, "mxnet", "train")
    parity = lab.check_parity(specimen, "pytorch+norm-momentum", "train")
    assert place(parity) == ("fail", "nodes", "norm", "forward")


@pytest.mark.parametrize("op", ["Sigmoid", "Softplus", "Gelu", "Tanh"])
@pytest.mark.parametrize("mode", ["infer", "train"])
def test_rounding_in_an_activations_tail_raises_no_alarm(lab, op, mode):
    network = Network(3, 8, 8)
    network.add("Conv", network.weight(2, 3, 3, 3, deviation=0.2), network.weight(2, mean=-13))
    specimen = lab.specimen(network.add(op).add("Mul", network.constant(np.float32(1000))))
    lab.assert_passes(specimen, "onnxruntime", mode)


@pytest.mark.parametrize("large", [0, 1, 7])
def test_large_channels_do_not_hide_a_wrong_small_one(lab, large):
    network = Network(3, 8, 8).conv(4, 3, 1, 1)
    filters = np.random.default_rng(0).standard_normal((8, 4, 3, 3), np.float32)
    filters[:large] *= 1e8
    network.add("Conv", network.stored(filters), name="uneven")
    parity = lab.check_parity(lab.specimen(network), "onnxruntime+last-filter", "infer")
    assert place(parity) == ("fail", "nodes", "uneven", "forward")
    assert parity.absolute_error > 1e-3
    assert f"({parity.absolute_error:.1e} absolute)" in parity.detail


def test_a_strided_1x1_convolution_of_an_image_trains(lab):
    network = Network(3, 96, 96).conv(48, 3, 1, 1, strides=[2, 2]).add("GlobalAveragePool")
    lab.assert_passes(lab.specimen(network.classify()), "pytorch", "train")


def test_a_saturated_softmax_over_a_vocabulary_raises_no_alarm(lab):
    shifts = np.zeros(20_000, np.float32)
    shifts[0] = 17
    network = Network(16)
    network.add("Gemm", network.weight(16, 20_000, deviation=0.1), network.stored(shifts))
    lab.assert_passes(lab.specimen(network.add("Softmax")), "onnxruntime", "train")
