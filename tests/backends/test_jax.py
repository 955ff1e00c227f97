"""The JAX backend under the gate."""

import pytest

from samegraph.config.optimizers import OPTIMIZERS, Optimizer
from tests.support.lab import assert_passes
from tests.support.models.networks import Network
from tests.support.models.random_nodes import Sheet, sheet


@pytest.fixture(scope="module")
def dense(lab):
    return lab.specimen(Network(6).classify())


@pytest.mark.parametrize("data_format", ["nhwc", "nchw"])
@pytest.mark.parametrize("mode", ["infer", "train"])
def test_parity_in_each_layout(lab, specimen, mode, data_format):
    assert_passes(lab.check_parity(specimen, "jax", mode, data_format=data_format))


def test_random_nodes(lab):
    """Their gradients take minutes to compile, and are left to `make measure-random_nodes`."""
    assert_passes(lab.check_parity(lab.specimen(sheet(0), batches=(None, None)), "jax", "infer"))


def test_a_long_chain_of_cheap_operators_is_stored_along_the_way(lab):
    network = Network(6)
    for _ in range(20):
        shortcut = network.last
        network.add("Tanh").add("Add", shortcut)
    specimen = lab.specimen(network.classify())
    assert_passes(lab.check_parity(specimen, "jax", "train"))
    folder = str(specimen.reference_data_folder("train"))
    operators = lab.worker("jax", "train").rpc().converted_operators(folder=folder)
    assert operators.count("Stored") == 1


@pytest.mark.parametrize(("mode", "batch"), [("infer", 2), ("infer", 8), ("train", 8)])
def test_an_lstm_with_its_inputs_product_before_or_in_the_loop(lab, mode, batch):
    made = Sheet(0)
    weights = made.weight(2, 12, 2), made.weight(2, 12, 3), made.weight(2, 24)
    made.add("LSTM", made.input(4, batch, 2), *weights, hidden_size=3, direction="bidirectional")
    assert_passes(lab.check_parity(lab.specimen(made, batches=(None, None)), "jax", mode))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimisers(lab, dense, name):
    assert_passes(lab.check_parity(dense, "jax", "train", optimizer=Optimizer(name, 0.01)))


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp64"])
def test_training_in_other_precisions(lab, dense, precision):
    settings = {"precision": precision, "optimizer": Optimizer("adam", 0.01)}
    assert_passes(lab.check_parity(dense, "jax", "train", **settings))


def test_it_runs_alone_and_reports_compiling(lab, dense):
    worker = lab.loaded(dense, "jax", "train")
    assert "compilation" in worker.rpc().build().seconds
    assert {"jax", "torch", "tensorflow"} & set(worker.rpc().imported()) == {"jax"}
