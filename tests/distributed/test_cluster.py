"""Cells and replicas on a real Ray cluster."""

import re
import socket

import pytest

import samegraph
from tests.support.clusters import two_nodes
from tests.support.commands import BENCH, bench, running, wait_until, watched
from tests.support.models.networks import Network
from tests.support.planted_replicas import ENGINES

pytestmark = pytest.mark.scaling
QUICK = "--backends=onnxruntime,onnxruntime", "--mode=infer", "--rounds=6", "--no-verify"


@pytest.fixture(scope="module")
def net(lab, tmp_path_factory):
    for backend in (*ENGINES, "onnxruntime"):  # a node in a namespace cannot install them
        lab.worker(backend, "infer")
    lab.close()
    path = tmp_path_factory.mktemp("net") / "net.onnx"
    return Network(3, 8, 8).conv(8, 3, 3, 3).batch_norm(8).add("Relu").classify().save(path)


@pytest.fixture
def cluster(net, tmp_path):
    """The command for it, which writes r.json, and its nodes."""
    with two_nodes() as (address, head, other):
        flags = "--cluster", address, "--model", net, "--json", tmp_path / "r.json"
        yield [*head.prefix, *BENCH, *map(str, flags)], head, other


def rows_in(folder):
    return samegraph.load_results(folder / "r.json").rows


def test_a_training_step_on_two_hosts(cluster, tmp_path):
    command, head, other = cluster
    flags = "--replicas=2", "--mode=train", "--rounds=1", "--optimizer=momentum"
    done = bench("--backends", *ENGINES, *flags, command=command)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = rows_in(tmp_path)
    assert [(row.parity.verdict, row.scaling.engine) for row in rows] == [
        ("pass", "DistributedDataParallel on gloo"),
        ("pass", "MultiWorkerMirroredStrategy"),
        ("pass", "kvstore dist_sync"),
        ("pass", "shard_map"),
    ]
    for row in rows:
        assert sorted(seat.host for seat in row.scaling.seats) == ["host-1", "host-2"]
        assert row.scaling.efficiency
    assert head.address in done.stdout
    assert not {head.address, other.address} & set(
        re.findall(r"[\d.]+\d", (tmp_path / "r.json").read_text())
    )
    assert "are one machine, and slow each other" in " ".join(done.stdout.split())

    served = "--variable-update=parameter_server", "--backends=mxnet,tensorflow"
    bench(*served, *flags, command=command)
    mxnet, tensorflow = rows_in(tmp_path)
    assert (mxnet.status, mxnet.parity.verdict) == ("ok", "pass"), mxnet.reason
    assert "no parameter_server updates across hosts" in tensorflow.reason


def both_have_finished_a_cell(folder):
    return (folder / "r.json").exists() and len({x.hosts[0] for x in rows_in(folder)}) == 2


@pytest.mark.parametrize("mishap", ["kill", "cut_off"])
def test_a_sweep_survives_a_node(cluster, tmp_path, mishap):
    (command, _, other), sizes = cluster, [1, 2, 3, 4, 5, 6]
    flags = "--batch-size", ",".join(map(str, sizes)), "--timeout=20", "--csv-file", tmp_path / "t"
    with running(*command, *QUICK, *flags) as process:
        wait_until(lambda: both_have_finished_a_cell(tmp_path), 300)
        wait_until(lambda: not other.workers())
        wait_until(other.workers)
        getattr(other, mishap)()
        out, err = process.communicate(timeout=300)
    assert process.returncode == 0, out + err
    results = samegraph.load_results(tmp_path / "r.json")
    assert [row.batch_size for row in results.rows] == sorted(sizes * 2)
    assert len((tmp_path / "t").read_text().splitlines()) == 1 + 2 * len(sizes)
    assert len(set(results.finished_cells)) == len(results.finished_cells) == len(sizes)
    assert len({(row.cell, *row.hosts) for row in results.rows}) == len(sizes)
    assert {host for row in results.rows for host in row.hosts} == {"host-1", "host-2"}
    (again,) = (text for text in results.warnings if "was run again" in text)
    assert "the node host-" in again
    assert f"the node {other.address}" in " ".join(out.split())


def test_a_cell_that_needs_a_lost_node_ends_with_the_cause(cluster, tmp_path):
    command, _, other = cluster
    flags = "--backends=mxnet", "--mode=train", "--no-verify", "--rounds=1", "--timeout=20"
    with running(*command, *flags, "--replicas=1,2", "--hosts=2") as process:
        wait_until(lambda: "worker.replica_service" in other.workers(), 300)
        other.cut_off()
        out, err = process.communicate(timeout=200)
    assert process.returncode == 1
    assert f"2 replicas: the node {other.address}" in " ".join(out.split()), out + err
    assert [row.replicas for row in rows_in(tmp_path)] == [1]


def test_a_local_cluster_keeps_to_loopback_and_asks_nobody(net, tmp_path, monkeypatch):
    """Ray's report, and its requests for cloud metadata, would go to this proxy."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        flags = "--cluster=local", "--model", net, "--replicas=1,2", "--json", tmp_path / "r.json"
        code, out, addresses = watched(*BENCH, *QUICK, *flags)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert code == 0, out
    assert addresses == {"127.0.0.1"}
    assert [(row.replicas, len(row.hosts)) for row in rows_in(tmp_path)] == [(1, 1)] * 2 + [
        (2, 1)
    ] * 2


def test_an_address_where_nothing_answers(net):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = bench("--model", net, "--cluster", f"127.0.0.1:{unused.getsockname()[1]}")
    assert done.returncode == 2
    assert "--cluster: nothing answers at 127.0.0.1" in done.stderr
