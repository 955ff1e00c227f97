"""The machines that a study is planned for: this one, or a cluster's nodes of one kind."""

from dataclasses import dataclass
from typing import Any

from samegraph.system.devices import Device, all_devices
from samegraph.system.limits import usable_cores
from samegraph.system.machine import describe_machine


@dataclass(frozen=True)
class ClusterResources:
    """The devices and cores of each node, and the number of nodes."""

    devices: list[Device]
    cores: int
    descriptions: dict[Device, dict[str, Any]]
    """For each device, the description of the machine that results store as `environment`."""
    nodes: int = 1


def survey() -> ClusterResources:
    """Find the resources of this machine."""
    devices = all_devices()
    return ClusterResources(devices, usable_cores(), {x: describe_machine(x, 0) for x in devices})
