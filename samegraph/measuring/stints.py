"""Power over work that is done in stints, without what lies between them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from samegraph.devices import Device
from samegraph.measures import Energy
from samegraph.measuring.cards import opened_card
from samegraph.measuring.power import Meter, Trace, find_rapl, sampling

_PERIOD_SECONDS = 2.0
_MOST_READINGS = 500


class _Paused:
    """A meter and a clock that count only from each `resume` to the last reading after it."""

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


class Stints:
    def __init__(
        self, meters: dict[str, Meter], now: Callable[[], float] = time.perf_counter
    ) -> None:
        self._meters = [_Paused(meter, now) for meter in meters.values()]
        self._traces = {k: Trace(x, x.seconds) for k, x in zip(meters, self._meters, strict=True)}
        self._now, self._seconds = now, 0.0

    @contextmanager
    def counting(self) -> Iterator[None]:
        for meter in self._meters:
            meter.resume()
        began = self._now()
        with sampling(self._sample, _PERIOD_SECONDS) if self._meters else nullcontext():
            yield
        self._seconds += self._now() - began

    def _sample(self) -> None:
        for trace in self._traces.values():
            trace.sample()

    def energy(self, phase: str, samples: int) -> Energy | None:
        if not (self._traces and samples):
            return None
        powers = {name: x.power(samples / self._seconds) for name, x in self._traces.items()}
        for power in powers.values():
            power.trace = {k: x[:: 1 + len(x) // _MOST_READINGS] for k, x in power.trace.items()}
        return Energy(phase=phase, seconds=self._seconds, samples=samples, **powers)


@contextmanager
def metered(device: Device) -> Iterator[Stints]:
    with opened_card(device) as card:
        meters: dict[str, Meter | None] = {"gpu": card, "cpu": find_rapl()}
        yield Stints({name: meter for name, meter in meters.items() if meter})
