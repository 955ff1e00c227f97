"""Samples a GPU's and the CPU's power while something runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from operator import or_
from pathlib import Path
from statistics import fmean
from threading import Event, Thread
from typing import Protocol

from samegraph.monitoring.nvml import throttles
from samegraph.results.measures import Power

_POWERCAP = Path("/sys/class/powercap")


class Meter(Protocol):
    """A device whose energy use can be read."""

    def readings(self) -> dict[str, float | None]:
        """The instantaneous readings, by the names that `Trace.power` uses, such as "watts"."""

    def joules(self) -> float | None:
        """The energy used so far: a counter that only grows."""


class Rapl:
    """The CPU packages' RAPL energy counters. They overflow within minutes, so read them often."""

    def __init__(self, zones: list[Path]) -> None:
        self._ranges = {zone: int((zone / "max_energy_range_uj").read_text()) for zone in zones}
        self._last = self._counters()
        self._microjoules = 0

    def _counters(self) -> dict[Path, int]:
        return {zone: int((zone / "energy_uj").read_text()) for zone in self._ranges}

    def readings(self) -> dict[str, float | None]:
        return {}

    def joules(self) -> float | None:
        try:
            now = self._counters()
        except (OSError, ValueError):
            return None
        # Take each difference modulo the counter's range, in case the counter has wrapped around.
        self._microjoules += sum((now[x] - self._last[x]) % self._ranges[x] for x in now)
        self._last = now
        return self._microjoules / 1e6


def find_rapl() -> Rapl | None:
    """The CPU's meter, if it is readable. Most systems let only root read it.

    Only RAPL's package zones are used, since the other zones overlap with them.
    """
    with suppress(OSError, ValueError):
        zones = sorted(_POWERCAP.glob("intel-rapl:*"))
        if packages := [x for x in zones if (x / "name").read_text().startswith("package")]:
            return Rapl(packages)
    return None


class Trace:
    """A time series of one meter's readings."""

    def __init__(self, meter: Meter, now: Callable[[], float]) -> None:
        self._meter, self._now, self._began = meter, now, now()
        self._records: list[dict[str, float | None]] = []

    def sample(self) -> None:
        """Read the meter now."""
        record = {"seconds": self._now() - self._began, "joules": self._meter.joules()}
        self._records.append(record | self._meter.readings())

    def power(self, samples_per_second: float) -> Power:
        """Summarise the readings so far. `samples_per_second` is the model's throughput."""
        columns = {name: [record[name] for record in self._records] for name in self._records[0]}
        known = {name: [x for x in column if x is not None] for name, column in columns.items()}
        means = {name: fmean(values) for name, values in known.items() if values}
        watts = self._counted_watts() or means.get("watts")
        bits = [int(x) for x in known.get("throttle_bits", ())]
        return Power(
            watts=watts,
            joules_per_sample=watts and watts / samples_per_second,
            utilisation=means.get("utilisation"),
            clock_mhz=means.get("clock_mhz"),
            memory_clock_mhz=means.get("memory_clock_mhz"),
            celsius=max(known.get("celsius", ()), default=None),
            throttled_by=throttles(reduce(or_, bits)) if bits else None,
            trace={name: column for name, column in columns.items() if known[name]},
        )

    def _counted_watts(self) -> float | None:
        """The mean power according to the energy counter.

        None if the counter did not advance, as happens with NVML in a short run.
        """
        points = [
            (x["seconds"] or 0, x["joules"]) for x in self._records if x["joules"] is not None
        ]
        if len(points) < 2 or points[-1][1] <= points[0][1]:
            return None
        (start, before), (end, after) = points[0], points[-1]
        return (after - before) / (end - start)


@contextmanager
def sampling(sample: Callable[[], None], period: float) -> Iterator[None]:
    """Call `sample` before and after a `with` block, and in a thread every `period` seconds."""
    is_over = Event()

    def repeat() -> None:
        while not is_over.wait(period):
            sample()

    sample()
    sampler = Thread(target=repeat, daemon=True)
    sampler.start()
    try:
        yield
    finally:
        is_over.set()
        sampler.join()
    sample()
