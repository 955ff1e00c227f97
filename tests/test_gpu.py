"""The gate and the clock on a real GPU: `make test-gpu`."""

import pytest

import samegraph
from samegraph.devices import all_devices
from samegraph.errors import NotInstalled, Unsupported
from samegraph.optimizers import OPTIMIZERS, Optimizer
from samegraph.workers.backends import ALL

pytestmark = pytest.mark.gpu
BACKENDS_ON = [*(("cuda", backend) for backend in (*ALL, "jax")), ("mps", "pytorch")]


@pytest.fixture(params=BACKENDS_ON, ids="-".join)
def on_gpu(request, lab):
    device, backend = request.param
    if device not in {found.kind for found in all_devices()}:
        pytest.skip(f"this machine has no {device} device")
    try:
        for mode in ("infer", "train"):
            lab.worker(backend, mode, device=device)
    except (NotInstalled, Unsupported) as error:
        if backend == "pytorch":
            raise
        pytest.skip(str(error))
    return device, backend


def test_every_operator_and_optimiser(on_gpu, lab, specimen):
    device, backend = on_gpu
    settings = [("infer", None), *(("train", Optimizer(name, 0.01)) for name in OPTIMIZERS)]
    for mode, optimizer in settings:
        parity = lab.judge(specimen, backend, mode, optimizer=optimizer, device=device)
        assert parity.verdict == "pass", parity.detail


def test_googlenet_is_verified_and_timed(on_gpu):
    device, backend = on_gpu
    results = samegraph.benchmark("googlenet", backends=backend, device=device, rounds=6)
    assert results.ok, [row.reason for row in results.rows]
    assert [len(row.phases) for row in results.rows] == [1, 3]
    assert results.environment["gpu"]["name"]
    if device == "cuda":
        assert all(used["cudnn"] for used in results.environment["frameworks"].values())
