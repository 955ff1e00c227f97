"""Measures power over several intervals of work, without the pauses between them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from time import perf_counter

from samegraph.monitoring.nvml import open_gpu
from samegraph.monitoring.power import Meter, Trace, find_rapl, sampling
from samegraph.results.measures import Energy, Power, ReplicaInfo
from samegraph.system.devices import Device

# The seconds between two readings: 2 normally, and 0.1 for the short run of `--energy`.
_PERIOD_SECONDS, _BRIEF_PERIOD_SECONDS = 2.0, 0.1
# The most readings of one meter that the results keep.
_MAX_READINGS = 500


class _PausableMeter:
    """Running totals of time and energy. `resume` discards what passed since the last reading."""

    def __init__(self, meter: Meter, now: Callable[[], float]) -> None:
        self._meter, self._now, self.readings = meter, now, meter.readings
        self._seconds = self._joules = 0.0
        self.resume()

    def resume(self) -> None:
        self._last_time, self._last_count = self._now(), self._meter.joules()

    def seconds(self) -> float:
        before, self._last_time = self._last_time, self._now()
        self._seconds += self._last_time - before
        return self._seconds

    def joules(self) -> float | None:
        before, self._last_count = self._last_count, self._meter.joules()
        if before is None or self._last_count is None:
            return None
        self._joules += self._last_count - before
        return self._joules


class EnergyMeter:
    """Accumulates time and each device's energy while `counting` is active."""

    def __init__(self, meters: dict[str, Meter], now: Callable[[], float] = perf_counter) -> None:
        self._meters = [_PausableMeter(meter, now) for meter in meters.values()]
        self._traces = {k: Trace(x, x.seconds) for k, x in zip(meters, self._meters, strict=True)}
        self._now = now
        self.seconds = 0.0
        self.has_meters = bool(meters)

    @contextmanager
    def counting(self, is_brief: bool = False) -> Iterator[None]:
        """Measure inside the `with` block. With `is_brief`, the meters are read more often."""
        for meter in self._meters:
            meter.resume()
        began = self._now()
        period = _BRIEF_PERIOD_SECONDS if is_brief else _PERIOD_SECONDS
        with sampling(self._sample, period) if self._meters else nullcontext():
            yield
        self.seconds += self._now() - began

    def _sample(self) -> None:
        for trace in self._traces.values():
            trace.sample()

    def powers(self, samples: int) -> dict[str, Power]:
        """Each meter's average power, given how many input samples were processed."""
        powers = {name: x.power(samples / self.seconds) for name, x in self._traces.items()}
        # Thin out a long trace, to keep the results file small.
        for power in powers.values():
            power.trace = {k: x[:: 1 + len(x) // _MAX_READINGS] for k, x in power.trace.items()}
        return powers

    def energy(self, phase: str, samples: int) -> Energy | None:
        """The `Energy` record of a row. None if there is no meter or no input was processed."""
        if not (self._traces and samples):
            return None
        return Energy(phase=phase, seconds=self.seconds, samples=samples, **self.powers(samples))


@contextmanager
def metered(*devices: Device) -> Iterator[EnergyMeter]:
    """Open a meter for the CPU and these GPUs, named gpu0, gpu1 and so on, or gpu if only one."""
    with ExitStack() as opened:
        gpus: list[Meter | None] = [opened.enter_context(open_gpu(device)) for device in devices]
        meters = {_gpu_key(index, len(gpus)): gpu for index, gpu in enumerate(gpus)}
        yield EnergyMeter({name: x for name, x in (meters | {"cpu": find_rapl()}).items() if x})


def _gpu_key(index: int, gpus: int) -> str:
    return f"gpu{index}" if gpus > 1 else "gpu"


def energy_of_replicas(
    replicas: list[ReplicaInfo],
    hosts: list[dict[str, Power]],
    phase: str,
    seconds: float,
    samples: int,
) -> Energy | None:
    """Record each replica's GPU power, and return the total. `samples` is per replica.

    `replicas` is in order of rank. `hosts` has each machine's powers, named as in `metered`.
    """
    per_host = len(replicas) // len(hosts)
    for rank, replica in enumerate(replicas):
        replica.power = hosts[rank // per_host].get(_gpu_key(rank % per_host, per_host))
    if not (any(hosts) and samples):
        return None
    samples *= len(replicas)
    gpu = _total([replica.power for replica in replicas], samples / seconds)
    cpu = _total([powers.get("cpu") for powers in hosts], samples / seconds)
    return Energy(phase=phase, seconds=seconds, samples=samples, gpu=gpu, cpu=cpu)


def _total(powers: list[Power | None], samples_per_second: float) -> Power | None:
    """The sum of the powers, or None if any is unknown."""
    known = [power.watts for power in powers if power and power.watts]
    if len(known) < len(powers):
        return None
    return Power(watts=sum(known), joules_per_sample=sum(known) / samples_per_second)
