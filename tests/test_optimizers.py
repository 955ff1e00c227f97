import numpy as np
import pytest

from samegraph.optimizers import OPTIMIZERS, Optimizer
from samegraph.parity.updates import total_change
from samegraph.workers.backends import ALL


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
    parity = lab.judge(specimen, backend, "train", optimizer=Optimizer(name, decay))
    assert parity.verdict == "pass", parity.detail
    is_lacking = backend == "onnxruntime" and name in ("momentum", "nesterov", "rmsprop")
    assert ("optimizer" in parity.margins) != is_lacking
