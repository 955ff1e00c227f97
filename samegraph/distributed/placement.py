"""Decides from the options how many replicas run, and on which hosts and devices."""

from dataclasses import dataclass

from samegraph.config.flag_values import listed
from samegraph.config.option_groups import Options
from samegraph.config.options import BackendOptions, ReplicaOptions
from samegraph.config.replication import PARAMETER_SERVER, Replication
from samegraph.config.training import TrainOptions
from samegraph.distributed.resources import ClusterResources
from samegraph.errors import UsageError
from samegraph.system.devices import Device, find_device


@dataclass(frozen=True)
class Placement:
    """Where the replicas of one cell run."""

    device: Device
    gpus: tuple[Device, ...] = ()
    """The GPUs of the replicas on each host."""
    replication: Replication | None = None
    """The number of replicas and how they share gradients. None for a single replica."""

    @property
    def per_host(self) -> int:
        """The number of replicas on each host."""
        return self.replication.per_host if self.replication else 1


def placements_of(options: Options, cluster: ClusterResources | None) -> list[Placement]:
    """One placement for each number of replicas that was asked for."""
    asked = options[ReplicaOptions]
    if asked.replicas and asked.num_gpus:
        raise UsageError("give --replicas or --num-gpus, not both")
    devices = _devices(options[BackendOptions].device, asked, cluster)
    # Both options are tuples of counts. Without either, run one replica on each device.
    counts = asked.replicas + asked.num_gpus or (len(devices),)
    if (asked.hosts or 1) > max(counts):
        raise UsageError(f"--hosts {asked.hosts} takes as many --replicas, or more")
    # `distributed_replicated` is another name for `replicated`.
    update = asked.variable_update.removeprefix("distributed_")
    server_device = asked.local_parameter_device if devices[0].kind == "cuda" else "cpu"
    placements = []
    for count in counts:
        if count == 1:
            placements.append(Placement(devices[0]))
            continue
        hosts = _hosts(count, options, devices, cluster)
        server = server_device if hosts == 1 and update == PARAMETER_SERVER else None
        replication = Replication(count, hosts, update, asked.bucket_mb, server)
        gpus = _gpus(count // hosts, devices, cluster)
        placements.append(Placement(devices[0], gpus, replication))
    return placements


def _devices(
    typed: str | None, asked: ReplicaOptions, cluster: ClusterResources | None
) -> list[Device]:
    default = "cuda" if asked.num_gpus else "cpu" if asked.replicas else None
    names = [default] if typed is None else listed([typed]) or [""]
    devices = [find_device(name, cluster.devices if cluster else None) for name in names]
    if len(devices) > 1 and {device.kind for device in devices} != {"cuda"}:
        raise UsageError("a list of devices takes only GPUs; for the CPU, give --replicas N")
    if len(set(devices)) < len(devices):
        raise UsageError(f"--device {typed} names a GPU twice")
    return devices


def _hosts(
    count: int, options: Options, devices: list[Device], cluster: ClusterResources | None
) -> int:
    """The number of hosts. By default, the fewest possible for GPUs, and the most for CPUs."""
    asked = options[ReplicaOptions].hosts
    hosts = min(asked or 1, count)
    is_training = TrainOptions in options
    if asked is None and cluster and not is_training:
        # Every host must get the same number of replicas.
        divisors = [x for x in range(1, cluster.nodes + 1) if count % x == 0]
        gpus = devices if len(devices) > 1 else [x for x in cluster.devices if x.kind == "cuda"]
        enough = [x for x in divisors if count // x <= len(gpus)]
        return enough[0] if enough and devices[0].kind != "cpu" else divisors[-1]
    if hosts > 1 and is_training:
        raise UsageError("`train` keeps its replicas on one host; `run` times them across hosts")
    if hosts > 1 and not cluster:
        raise UsageError(f"--hosts {hosts}, but there is no --cluster")
    if cluster and hosts > cluster.nodes:
        raise UsageError(f"--hosts {hosts}, but the cluster has only {cluster.nodes} of one kind")
    if count % hosts:
        raise UsageError(f"{count} replicas do not divide among {hosts} hosts")
    return hosts


def _gpus(
    count: int, devices: list[Device], cluster: ClusterResources | None
) -> tuple[Device, ...]:
    """The GPUs of one host. If `--device` names one GPU, take consecutive GPUs from there on."""
    first = devices[0]
    if first.kind == "mps":
        raise UsageError("a Mac has one GPU; for replicas, use --device cpu")
    if first.index is None:  # the CPU
        return ()
    if 1 < len(devices) < count:
        raise UsageError(f"{count} replicas on a host take more GPUs than --device names")
    if len(devices) > 1:
        return tuple(devices[:count])
    known = cluster.devices if cluster else None
    return tuple(find_device(f"cuda:{first.index + x}", known) for x in range(count))
