"""Data-parallel replicas on one machine, on each framework's real engine."""

import csv
import re
from types import SimpleNamespace

import numpy as np
import pytest

import samegraph
from samegraph.monitoring import energy_meter
from samegraph.tables.formatting import figure
from tests.support.commands import BENCH, watched
from tests.support.datasets import random_images
from tests.support.models.networks import Network
from tests.support.planted_replicas import ENGINES

pytestmark = [pytest.mark.scaling, pytest.mark.usefixtures("planted")]
TRAINING = {"mode": "train", "replicas": 2}


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """With batch norm, whose statistics are each replica's own."""
    path = tmp_path_factory.mktemp("net") / "net.onnx"
    return Network(3, 8, 8).conv(8, 3, 3, 3).batch_norm(8).add("Relu").classify().save(path)


@pytest.fixture(scope="module")
def run(net, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    files = [x for kind in ("json", "csv", "html") for x in (f"--{kind}", folder / f"r.{kind}")]
    flags = "--replicas=2", "--batch-size=4", "--rounds=6", "--memory", "--bucket-mb=1"
    code, out, addresses = watched(*BENCH, "--model", net, "--backends", *ENGINES, *flags, *files)
    assert code == 0, out
    rows = samegraph.load_results(folder / "r.json").rows
    return SimpleNamespace(out=out, rows=rows, addresses=addresses, folder=folder)


def test_two_replicas_pass_on_each_frameworks_own_engine(run):
    assert [(x.backend, x.parity.verdict) for x in run.rows] == [(x, "pass") for x in ENGINES] * 2
    trained = [row for row in run.rows if row.mode == "train"]
    assert [(row.scaling.engine, row.scaling.bucket_mb) for row in trained] == [
        ("DistributedDataParallel on gloo", 1),
        ("MirroredStrategy", 1),
        ("kvstore local", None),
        ("shard_map", None),
    ]
    assert all({"nodes", "exchange", "replicas"} <= set(row.parity.margins) for row in trained)
    assert "mxnet has no buckets here" in run.out


def test_a_row_tells_one_replica_from_all(run):
    for row in run.rows:
        (phase,), scaling = row.phases.values(), row.scaling
        assert (row.replicas, row.batch_size, scaling.global_batch_size) == (2, 4, 8)
        assert phase.samples_per_second == pytest.approx(8000 / phase.median_ms)
        assert scaling.samples_per_second_per_replica == pytest.approx(4000 / phase.median_ms)
        assert scaling.efficiency_ci[0] <= scaling.efficiency <= scaling.efficiency_ci[1]
        assert (scaling.communication_ms is None) == (row.mode == "infer")
        assert row.memory.host_loading_bytes > 0


def test_the_reports_show_scaling(run):
    assert all(re.search(rf"^  {name} .*% +\d+ to \d+", run.out, re.M) for name in ENGINES)
    assert (run.folder / "r.html").read_text().count(": scaling</title>") == 4
    with (run.folder / "r.csv").open(newline="") as file:
        efficiencies = [float(line["efficiency"]) for line in csv.DictReader(file)]
    assert efficiencies == [row.scaling.efficiency for row in run.rows]


def test_one_machine_listens_on_loopback_only(run):
    assert run.addresses == {"127.0.0.1"}


def test_parameter_servers_where_a_framework_has_one(net):
    options = {"variable_update": "parameter_server", "optimizer": "adam", "weight_decay": 0.01}
    rows = samegraph.verify(net, backends=ENGINES, **TRAINING | {"replicas": 3}, **options).rows
    assert [row.status for row in rows] == ["unsupported", "ok", "ok", "unsupported"]
    assert rows[0].reason == "it has no parameter_server updates, only replicated and independent"


def test_a_backend_without_an_engine_has_independent_replicas_whose_power_is_read(net, monkeypatch):
    meter = SimpleNamespace(readings=lambda: {"watts": 40.0}, joules=lambda: None)
    monkeypatch.setattr(energy_meter, "find_rapl", lambda: meter)
    options = {"variable_update": "independent", "rounds": 1, "energy": True, "duration": 0.2}
    results = samegraph.benchmark(net, backends="onnxruntime", batch_size=3, **TRAINING, **options)
    results.assert_ok()
    (row,) = results.rows
    assert (row.scaling.communication_ms, row.energy.samples % 6, row.energy.cpu.watts) == (
        None,
        0,
        40,
    )


@pytest.mark.parametrize(("backend", "precision"), [("jax", "fp16"), ("mxnet", "fp64")])
def test_other_precisions(net, backend, precision):
    samegraph.verify(net, backends=backend, precision=precision, **TRAINING).assert_ok()


@pytest.mark.parametrize("engine", ENGINES)
def test_replicas_that_exchange_nothing_are_caught(net, engine):
    (row,) = samegraph.verify(net, backends=f"{engine}+no-exchange", **TRAINING).rows
    assert (row.status, row.parity.part, row.parity.direction) == ("mismatch", "exchange", "update")
    assert "replicas 0 and 1 hold different values" in row.reason


@pytest.mark.parametrize(
    ("backend", "direction"),
    [
        ("pytorch+skips-exchange", "update"),
        ("pytorch+keeps-own-gradients", "update"),
        ("jax+same-samples", "forward"),
    ],
)
def test_one_faulty_replica_is_named_and_never_ranked(net, backend, direction):
    results = samegraph.benchmark(net, backends=backend, rounds=1, **TRAINING)
    (row,) = results.rows
    assert (row.status, row.parity.part, row.parity.direction) == (
        "mismatch",
        "replicas",
        direction,
    )
    assert "in replica 1" in row.reason
    assert (results.ok, row.baseline, row.scaling.efficiency) == (False, None, None)


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("replica-dies", "crashed", "replica 1: the worker died of signal 11"),
        ("replica-hangs", "timeout", "no answer within 30 s"),
    ],
)
def test_a_replica_that_fails_costs_only_its_own_row(net, fault, status, reason):
    options = {"rounds": 1, "no_verify": True, "timeout": 30, **TRAINING}
    failed, sound = samegraph.benchmark(net, backends=f"pytorch+{fault},mxnet", **options).rows
    assert (failed.status, sound.status) == (status, "ok")
    assert reason in failed.reason
    assert sound.scaling.efficiency


def test_each_replica_draws_its_own_dropout_masks(cache):
    backends = [f"{engine}+tells-losses" for engine in ENGINES]
    results = samegraph.benchmark(
        "mnist_mlp", backends=backends, rounds=1, no_verify=True, **TRAINING
    )
    results.assert_ok()
    for backend in backends:
        logs = "".join(x.read_text() for x in cache.glob(f"logs/*/{backend}.replicated.*"))
        assert len(set(" ".join(re.findall("first losses: (.*)", logs)).split())) == 2, backend


def test_two_replicas_learn_as_one_with_their_whole_batch_and_resume(tmp_path):
    images, labels = random_images(640, (28, 28), 10)
    np.savez(tmp_path / "noise.npz", x=images, y=labels)
    options = {"dataset": tmp_path / "noise.npz", "optimizer": "momentum", "clip_norm": 5}
    options |= {"lr_schedule": "constant", "warmup_steps": 4, "no_verify": True, "eval_samples": 0}
    (one,) = samegraph.train("lenet", backends="pytorch", batch_size=32, steps=8, **options).rows
    options |= {"backends": ENGINES, "batch_size": 16, "checkpoint_dir": tmp_path / "saved"}
    samegraph.train("lenet", replicas=2, steps=4, **options)
    results = samegraph.train("lenet", replicas=2, steps=8, **options)
    assert not results.errors
    for row in results.rows:
        assert (row.status, row.training.resumed_at) == ("ok", [4]), row.reason
        assert row.training.losses == pytest.approx(one.training.losses, abs=1e-4), row.label
        assert row.training.milestones[-1].train.samples % 32 == 0
        assert str(results).count(f" {figure(row.training.samples_per_second)}\n") >= 2
    with pytest.raises(ValueError, match="--batch-size 16 on 2 replicas, not 16"):
        samegraph.train("lenet", steps=12, **options)
