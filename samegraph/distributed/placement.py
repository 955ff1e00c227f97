"""Checks the options that say on which devices a program runs, and as how many replicas."""

from dataclasses import dataclass

from samegraph.config import flag_values
from samegraph.config.options import GateOptions, ProfileOptions, ReplicaOptions, TrainOptions
from samegraph.config.replication import (
    INDEPENDENT,
    PARAMETER_SERVER,
    REPLICATED,
    VARIABLE_UPDATES,
    Replication,
)
from samegraph.distributed.resources import ClusterResources
from samegraph.errors import UsageError
from samegraph.names import choose
from samegraph.system.devices import Device, find_device

_MOST_REPLICAS = 1024
_SPELLINGS = {"distributed_replicated": REPLICATED}
_FOR_ONE_REPLICA = ("against", "max_batch", "memory_limit")


@dataclass(frozen=True)
class Placement:
    device: Device
    gpus: tuple[Device, ...] = ()
    replication: Replication | None = None

    @property
    def per_host(self) -> int:
        return self.replication.per_host if self.replication else 1


def placements_of(options: GateOptions, cluster: ClusterResources | None) -> list[Placement]:
    """One for each number of replicas."""
    asked = options if isinstance(options, ReplicaOptions) else ReplicaOptions()
    counts, devices = _counts(asked), _devices(options, asked, cluster)
    counts = counts or (len(devices),)
    update, parameter_device = _update(asked, devices[0])
    if max(counts) > 1:
        _check_command(options, update)
    flag_values.check_whole("--hosts", asked.hosts, 1, _MOST_REPLICAS)
    if (asked.hosts or 1) > max(counts):
        raise UsageError(f"--hosts {asked.hosts} takes as many --replicas, or more")
    spreads = []
    for count in counts:
        if count == 1:
            spreads.append(Placement(devices[0]))
            continue
        hosts = _hosts(count, options, asked, devices, cluster)
        gpus = _gpus(count // hosts, devices, cluster)
        home = parameter_device if hosts == 1 and update == PARAMETER_SERVER else None
        replication = Replication(count, hosts, update, asked.bucket_mb, home)
        spreads.append(Placement(devices[0], gpus, replication))
    return spreads


def _devices(
    options: GateOptions, asked: ReplicaOptions, cluster: ClusterResources | None
) -> list[Device]:
    usual = "cuda" if asked.num_gpus else "cpu" if asked.replicas else None
    typed = [usual] if options.device is None else flag_values.listed([options.device]) or [""]
    devices = [find_device(word, cluster.devices if cluster else None) for word in typed]
    if len(devices) > 1 and {device.kind for device in devices} != {"cuda"}:
        raise UsageError("a list of devices is of cards; for the CPU, give --replicas N")
    if len(set(devices)) < len(devices):
        raise UsageError(f"--device {options.device} names a card twice")
    return devices


def _counts(asked: ReplicaOptions) -> tuple[int, ...]:
    if asked.replicas and asked.num_gpus:
        raise UsageError("give --replicas or --num-gpus, not both")
    for count in asked.replicas + asked.num_gpus:
        flag_values.check_whole(
            "--replicas" if asked.replicas else "--num-gpus", count, 1, _MOST_REPLICAS
        )
    return asked.replicas + asked.num_gpus


def _update(asked: ReplicaOptions, device: Device) -> tuple[str, str]:
    flag_values.check_positive("--bucket-mb", asked.bucket_mb, 1e6)
    typed = asked.variable_update.replace("-", "_")
    update = choose("variable update", typed, [*VARIABLE_UPDATES, *_SPELLINGS])
    home = choose("parameter device", asked.local_parameter_device, ("cpu", "gpu"))
    return _SPELLINGS.get(update, update), home if device.kind == "cuda" else "cpu"


def _check_command(options: GateOptions, update: str) -> None:
    if not isinstance(options, ReplicaOptions) or isinstance(options, ProfileOptions):
        raise UsageError("this command takes one device; replicas are for run, verify and train")
    for name in (name for name in _FOR_ONE_REPLICA if getattr(options, name, None)):
        raise UsageError(f"--{name.replace('_', '-')} is for one replica")
    if getattr(options, "optimizer", "").lower() == "none":
        raise UsageError(
            "replicas need an --optimizer: without a step, no exchange can be verified"
        )
    if isinstance(options, TrainOptions) and update == INDEPENDENT:
        raise UsageError("independent replicas would each learn another network; `run` times them")


def _hosts(
    count: int,
    options: GateOptions,
    asked: ReplicaOptions,
    devices: list[Device],
    cluster: ClusterResources | None,
) -> int:
    """By default cards fill as few hosts as they can, and replicas on the CPU take as many."""
    hosts, nodes = min(asked.hosts or 1, count), cluster.nodes if cluster else 1
    is_training = isinstance(options, TrainOptions)
    if asked.hosts is None and cluster and not is_training:
        even = [x for x in range(1, nodes + 1) if count % x == 0]
        room = len(devices) if len(devices) > 1 else sum(x.kind == "cuda" for x in cluster.devices)
        roomy = (x for x in even if count // x <= room)
        return even[-1] if devices[0].kind == "cpu" else next(roomy, even[-1])
    if hosts > 1 and is_training:
        raise UsageError("`train` keeps its replicas on one host; `run` times them across hosts")
    if hosts > nodes:
        lack = (
            f"the cluster has {nodes} like node{'s' * (nodes > 1)}" if cluster else "no --cluster"
        )
        raise UsageError(f"--hosts {hosts}, but {'there is ' * (not cluster)}{lack}")
    if count % hosts:
        raise UsageError(f"{count} replicas do not divide among {hosts} hosts")
    return hosts


def _gpus(
    count: int, devices: list[Device], cluster: ClusterResources | None
) -> tuple[Device, ...]:
    """One card that is named is the first of a run of them."""
    first = devices[0]
    if first.kind == "mps":
        raise UsageError("a Mac has one GPU; for replicas, use --device cpu")
    if first.index is None:
        return ()
    if 1 < len(devices) < count:
        raise UsageError(f"{count} replicas on a host take more cards than --device names")
    if len(devices) > 1:
        return tuple(devices[:count])
    return tuple(
        find_device(f"cuda:{first.index + x}", cluster.devices if cluster else None)
        for x in range(count)
    )
