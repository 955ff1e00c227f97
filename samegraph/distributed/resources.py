"""The machines that a study is planned for: this one, or the like nodes of a cluster."""

from dataclasses import dataclass
from typing import Any

from samegraph.system.devices import Device, all_devices
from samegraph.system.limits import usable_cores
from samegraph.system.machine import describe_machine


@dataclass(frozen=True)
class ClusterResources:
    """What one of the nodes has."""

    devices: list[Device]
    cores: int
    descriptions: dict[Device, dict[str, Any]]
    nodes: int = 1


def survey() -> ClusterResources:
    devices = all_devices()
    return ClusterResources(devices, usable_cores(), {x: describe_machine(x, 0) for x in devices})
