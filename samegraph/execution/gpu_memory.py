"""Measures the GPU memory that each worker takes alone, and groups the workers that fit together.

cuDNN's autotuner skips the algorithms whose workspace does not fit, without a message. So
workers share a GPU only if each can be tuned as it was alone, whatever their order.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import psutil

from samegraph.monitoring.nvml import open_gpus
from samegraph.monitoring.power import sampling
from samegraph.system.devices import Device

_Session = TypeVar("_Session")
_SAMPLING_SECONDS = 0.01
# Plan for only this share of the free memory: allocators fragment, and a brief peak may fall
# between two readings.
_USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Footprint:
    """The GPU bytes that a worker takes. With several GPUs, each figure is the worst of them."""

    held: int
    """The bytes that stay allocated between steps."""
    peak: int
    """The most bytes allocated while the program was built and tuned."""
    free_before: int
    """The bytes that were free before the worker started."""


def measure_footprint(devices: Sequence[Device], start: Callable[[], object]) -> Footprint | None:
    """Measure the GPU memory that `start` takes, which must leave its worker running.

    Returns None if no GPU's memory can be read.
    """
    if devices[0].kind == "cpu":
        start()
        return None
    with open_gpus(devices) as gpus:
        readings: list[list[int]] = []

        def read() -> None:
            if devices[0].kind == "mps":  # Apple's GPU shares the host's memory
                free: list[int | None] = [psutil.virtual_memory().available]
            else:
                free = [gpu.free_bytes() for gpu in gpus]
            if len(free) == len(devices) and None not in free:
                readings.append([x or 0 for x in free])

        with sampling(read, _SAMPLING_SECONDS):
            start()
    # It takes a reading from before the start and one from after it.
    if len(readings) < 2:
        return None
    by_device = list(zip(*readings, strict=True))
    return Footprint(
        held=max(0, *(free[0] - free[-1] for free in by_device)),
        peak=max(free[0] - min(free) for free in by_device),
        # Cap it at the device's size, since NVML reports the whole GPU even for a MIG slice.
        free_before=min(readings[0] + [x.memory_bytes for x in devices if x.memory_bytes]),
    )


def groups_that_fit(
    devices: Sequence[Device], footprints: Mapping[_Session, Footprint | None]
) -> list[list[_Session]]:
    """Split the sessions into groups that can share the GPUs: first fit, in the order given."""
    groups: list[list[_Session]] = []
    for session in footprints:
        for group in groups:
            if can_share(devices, [footprints[each] for each in (*group, session)]):
                group.append(session)
                break
        else:
            groups.append([session])
    return groups


def is_exclusive(devices: Sequence[Device]) -> bool:
    """Whether any of the GPUs admits only one process at a time."""
    return any(device.compute_mode == "exclusive" for device in devices)


def can_share(devices: Sequence[Device], footprints: list[Footprint | None]) -> bool:
    """Whether these workers are known to run on the GPUs together."""
    known = [each for each in footprints if each]
    if is_exclusive(devices) or len(known) < len(footprints):
        return False
    # Add up what all workers hold, plus the largest extra peak: they are built one at a time.
    needed = sum(x.held for x in known) + max(x.peak - x.held for x in known)
    return needed <= _USABLE_SHARE * min(x.free_before for x in known)
