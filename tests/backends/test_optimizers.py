import numpy as np
import pytest

from samegraph.backends.catalogue import ALL
from samegraph.config.optimizers import OPTIMIZERS, Optimizer
from samegraph.parity.checks.updates import total_change
from tests.support.lab import RETIRED, assert_passes

TRAINERS = (*ALL, "jax", "keras+tensorflow", "keras+jax", "keras+torch")


# A weight of 1, a rate of 0.1, and gradients of 2 and then -1.
@pytest.mark.parametrize(
    ("name", "decay", "change"),
    [
        ("none", 0.5, 0),
        ("sgd", 0, -0.1),
        ("sgd", 0.5, -0.25 + 0.0625),
        ("momentum", 0, -0.2 - 0.08),
        ("nesterov", 0, -0.38 + 0.028),
        ("rmsprop", 0, -1 + 0.1 / 0.0496**0.5),
        ("adadelta", 0, -0.2 * (1e-8 / 0.2) ** 0.5 + 0.1 * (2e-8 / 0.24) ** 0.5),
        ("adam", 0, -0.1 - 0.1 * (0.08 / 0.19) / (0.004996 / 0.001999) ** 0.5),
        ("adam", 0.5, -0.15 - 0.0425 - 0.1 * (0.08 / 0.19) / (0.004996 / 0.001999) ** 0.5),
    ],
)
def test_the_formulas(name, decay, change):
    gradients = [np.array([2.0]), np.array([-1.0])]
    assert total_change(Optimizer(name, decay), 0.1, np.ones(1), gradients) == pytest.approx(change)


@pytest.mark.parametrize("decay", [0, 0.01])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("backend", ALL)
def test_every_framework_follows_them(lab, specimen, backend, name, decay):
    parity = lab.check_parity(specimen, backend, "train", optimizer=Optimizer(name, decay))
    assert parity.verdict == "pass", parity.detail
    is_lacking = backend == "onnxruntime" and name in (
        "momentum",
        "nesterov",
        "rmsprop",
        "adadelta",
    )
    assert ("optimizer" in parity.margins) != is_lacking


@pytest.mark.parametrize("backend", TRAINERS)
def test_every_framework_clips_alike(lab, specimen, backend):
    assert_passes(
        lab.check_parity(specimen, backend, "train", optimizer=Optimizer("sgd", 0.01, 0.5))
    )


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        pytest.param(backend, name, marks=[pytest.mark.versions] * (backend in RETIRED))
        for backend in (*TRAINERS, *RETIRED)
        for name in ("sgd", "momentum", "nesterov", "rmsprop", "adam", "adadelta")
        if backend != "onnxruntime" or name in ("sgd", "adam")
        if (backend, name) != ("caffe", "adam")
    ],
)
def test_a_changing_rate_and_a_resumed_state_give_the_same_losses(lab, specimen, backend, name):
    def losses(backend):
        worker = lab.loaded(specimen, backend, "train", optimizer=Optimizer(name, 0.01))
        rate = 2 if name == "adadelta" else 1e-3
        return worker.rpc().losses_at_rates(rates=[rate * x for x in (1, 4, 0.5, 2, 1, 1)], stop=3)

    whole, resumed = losses(backend)
    assert whole[4] != pytest.approx(whole[0], rel=3e-3)  # the same batch
    assert resumed == pytest.approx(whole[3:], rel=1e-5)
    assert whole == pytest.approx(losses("pytorch")[0], rel=1e-3)
