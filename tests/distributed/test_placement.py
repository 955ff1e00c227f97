"""From the flags to replicas on devices, and from their times and meters to figures."""

from dataclasses import replace

import pytest

from samegraph.cli.main import main
from samegraph.config.identity import key_of
from samegraph.config.replication import ProcessRank, Replication
from samegraph.distributed.resources import ClusterResources
from samegraph.errors import UsageError
from samegraph.monitoring.energy_meter import energy_of_replicas, metered
from samegraph.results.measures import Power, ReplicaInfo, Scaling
from samegraph.stats.ranking import TimingRecord, fill_phases
from samegraph.stats.scaling import fill_scaling
from samegraph.study.study import cell_identity
from samegraph.system.devices import Device
from tests.support.configs import configs_of
from tests.support.fake_nvml import GPU
from tests.support.rows import results, row

GPUS = [Device("cuda", "H100", index) for index in range(4)]
CLUSTER = ClusterResources([Device("cpu", "A CPU"), *GPUS], cores=16, descriptions={}, nodes=4)


def configs(command="run", **options):
    return configs_of(command, CLUSTER, model="lenet", **options)


@pytest.mark.parametrize(
    ("options", "replicas", "hosts", "gpus", "threads"),
    [
        ({"device": "cuda:3,cuda:1"}, 2, 1, [3, 1], 8),
        ({"num_gpus": (2,), "device": "cuda:2"}, 2, 1, [2, 3], 8),
        ({"num_gpus": (4,)}, 4, 1, [0, 1, 2, 3], 4),
        ({"num_gpus": (6,)}, 6, 2, [0, 1, 2], 5),
        ({"num_gpus": (4,), "hosts": 4}, 4, 4, [0], 16),
        ({"num_gpus": (4,), "device": "cuda:1,cuda:2"}, 4, 2, [1, 2], 8),
        ({"replicas": (6,)}, 6, 3, [], 8),
        ({"num_gpus": (2,), "device": "cpu", "hosts": 1}, 2, 1, [], 8),
    ],
)
def test_where_replicas_go(options, replicas, hosts, gpus, threads):
    (config,) = configs(**options)
    assert (config.settings.replicas, config.replication.hosts) == (replicas, hosts)
    assert ([gpu.index for gpu in config.gpus], config.target.threads) == (gpus, threads)


def test_a_list_is_a_sweep_with_the_same_threads_and_one_replica_is_an_ordinary_cell():
    one, two, four = configs(num_gpus=(1, 2, 4), variable_update="distributed_replicated")
    assert {config.target.threads for config in (one, two, four)} == {4}
    assert cell_identity(one, "train") == cell_identity(configs(threads=(4,))[0], "train")
    served = replace(two, replication=replace(two.replication, update="parameter_server"))
    assert len({key_of(cell_identity(config, "train")) for config in (one, two, four, served)}) == 4


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ("run", {"device": "cuda:0,cuda:0"}, "names a GPU twice"),
        ("run", {"device": "cpu,cpu"}, "give --replicas N"),
        ("run", {"num_gpus": (32,)}, "no device cuda:4: a node has"),
        ("run", {"replicas": (3,), "hosts": 2}, "do not divide"),
        ("run", {"replicas": (8,), "hosts": 8}, "the cluster has only 4 of one kind"),
        ("run", {"replicas": (2,), "optimizer": "none"}, "need an --optimizer"),
        (
            "run",
            {"replicas": (2,), "max_batch": True},
            "--max-batch cannot be used with several replicas",
        ),
        ("latency", {"device": "cuda:0,cuda:1"}, "takes one device"),
        ("train", {"data_dir": ".", "replicas": (2,), "hosts": 2}, "on one host"),
        (
            "train",
            {"data_dir": ".", "replicas": (2,), "variable_update": "independent"},
            "another network",
        ),
    ],
)
def test_what_cannot_be_is_refused(command, options, cause):
    with pytest.raises(UsageError, match=cause):
        configs(command, **options)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--replicas=0", "--replicas must be"),
        ("--replicas=2 --num_gpus=2", "not both"),
        ("--replicas=2 --hosts=2", "there is no --cluster"),
        ("--replicas=2 --variable_update=replicatd", "did you mean 'replicated'"),
        ("--replicas=2 --local_parameter_device=tpu", "parameter device 'tpu'"),
        ("--replicas=2 --bucket-mb=0", "--bucket-mb must be above 0"),
    ],
)
def test_bad_flags(flags, cause, capsys):
    assert main(["--model=lenet", *flags.split()]) == 2
    assert cause in capsys.readouterr().err


def test_a_process_knows_its_replicas():
    place = ProcessRank(Replication(6, hosts=2), 1, ["a:1", "b:2"], "lo")
    assert (list(place.ranks), place.endpoint(1), place.has_peers) == ([3, 4, 5], ("b", 2), True)


def test_efficiency_and_exchange_are_paired_so_that_drift_cancels():
    speeds, scaling = [1, 3, 1, 2, 5, 1, 4], Scaling(global_batch_size=16)
    team = row("a", mode="train", replicas=4, scaling=scaling, flops={"iteration": 100})
    record = TimingRecord(team, {"iteration": [[10 * x] for x in speeds]})
    solo = TimingRecord(row("a"), {"iteration": [[8 * x] for x in speeds]})
    apart = TimingRecord(row("a"), {"iteration": [[10 * x - 1.5] for x in speeds]})
    fill_phases([record])
    fill_scaling(record, solo, apart)
    phase = team.phases["iteration"]
    assert (phase.samples_per_second, phase.flops_per_second) == (800, 20_000)
    assert scaling.samples_per_second_per_replica == 200
    assert scaling.efficiency == pytest.approx(0.8)
    assert scaling.efficiency_ci == pytest.approx([0.8 / 1.0098, 0.8 * 1.0098])
    assert (scaling.communication_ms, scaling.communication_ci_ms) == (1.5, [1.5, 1.5])
    assert "a 200 800 80% 79 to 81 1.5 1.5 to 1.5" in " ".join(str(results([team])).split())


@pytest.mark.usefixtures("nvml")
def test_power_is_told_for_each_gpu_and_in_all():
    seats = [ReplicaInfo(host=host, device=f"cuda:{gpu}") for host in "ab" for gpu in (0, 1)]
    with metered(replace(GPU, uuid="GPU-a"), GPU) as energy, energy.counting():
        pass
    other_host = {"gpu0": Power(watts=100), "gpu1": Power(watts=150)}
    energy = energy_of_replicas(seats, [energy.powers(10), other_host], "iteration", 2, 10)
    assert [seat.power.watts for seat in seats] == [50, 300, 100, 150]
    assert (energy.samples, energy.gpu.watts, energy.gpu.joules_per_sample) == (40, 600, 30)
    shown = str(results([row("a", phases={}, scaling=Scaling(global_batch_size=16, seats=seats))]))
    assert "a cuda:1" in next(line for line in shown.splitlines() if " 300 " in line)
