"""The gate and the clock on a real GPU: `make test-gpu-all`."""

import numpy as np
import pytest

import samegraph
from samegraph.backends.catalogue import ALL, BACKENDS
from samegraph.config.optimizers import OPTIMIZERS, Optimizer
from samegraph.config.replication import VARIABLE_UPDATES
from samegraph.errors import NotInstalled, Unsupported
from samegraph.system.devices import all_devices
from tests.support.datasets import random_images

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
        parity = lab.check_parity(specimen, backend, mode, optimizer=optimizer, device=device)
        assert parity.verdict == "pass", parity.detail


def test_training_follows_the_cpu_and_resumes(on_gpu, tmp_path):
    device, backend = on_gpu
    images, labels = random_images(640, (28, 28), 10)
    np.savez(tmp_path / "noise.npz", x=images, y=labels)
    options = {"dataset": tmp_path / "noise.npz", "optimizer": "adam", "lr_schedule": "constant"}
    (on_cpu,) = samegraph.train("lenet", backends="pytorch", device="cpu", steps=20, **options).rows
    options |= {"backends": backend, "device": device, "checkpoint_dir": tmp_path / "saved"}
    (first,), (row,) = (samegraph.train("lenet", steps=n, **options).rows for n in (10, 20))
    assert (first.status, row.status, row.training.resumed_at) == ("ok", "ok", [10]), row.reason
    assert row.training.losses == pytest.approx(on_cpu.training.losses, abs=1e-2)


def test_googlenet_is_verified_and_timed(on_gpu):
    device, backend = on_gpu
    results = samegraph.benchmark("googlenet", backends=backend, device=device, rounds=6)
    assert results.ok, [row.reason for row in results.rows]
    assert [len(row.phases) for row in results.rows] == [1, 3]
    assert results.environment["gpu"]["name"]
    if device == "cuda":
        assert all(used["cudnn"] for used in results.environment["frameworks"].values())


@pytest.mark.parametrize("update", VARIABLE_UPDATES)
def test_two_gpus(on_gpu, update):
    device, backend = on_gpu
    if sum(found.kind == device for found in all_devices()) < 2:
        pytest.skip(f"this machine has no second {device} device")
    if update not in BACKENDS[backend].runners["train"].distributed.on_one_host:
        pytest.skip(f"{backend} has no {update} updates")
    options = {"num_gpus": 2, "variable_update": update, "rounds": 6, "memory": True}
    results = samegraph.benchmark("resnet20", backends=backend, **options)
    results.assert_ok()
    for row in results.rows:
        assert [seat.device for seat in row.scaling.seats] == ["cuda:0", "cuda:1"]
        assert row.scaling.efficiency
