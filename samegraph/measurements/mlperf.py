"""An MLPerf scenario on one backend: a trial, or for a server a search through trials."""

import tempfile
from pathlib import Path
from typing import Any

from samegraph.config.run_config import Latency
from samegraph.environments.addons import LOADGEN, provide
from samegraph.errors import Unsupported
from samegraph.execution.context import RunContext
from samegraph.execution.session import BackendSession
from samegraph.results.measures import Scenario, Trial
from samegraph.stats.searches import highest_rate
from samegraph.worker.timing.loadgen import LEAST_QUERIES, MULTI_STREAM_SAMPLES

# Scenario: its metric, that metric's key in LoadGen's log, the factor to its unit, and the unit.
_METRICS = {
    "single-stream": ("p90 latency", "early_stopping_latency_ss", 1e-6, "ms"),
    "multi-stream": ("p99 latency", "early_stopping_latency_ms", 1e-6, "ms"),
    "server": ("highest rate", "result_completed_samples_per_sec", 1, "queries/s"),
    "offline": ("throughput", "result_samples_per_second", 1, "samples/s"),
}
_SPARE_SAMPLES = 1.3  # offline's one query must last the whole duration
_MOST_SAMPLES = 2_000_000  # LoadGen holds them all in memory
_FAST = 20_000  # samples per second, from which answering each in Python takes 5% of the time


class _Trials:
    def __init__(
        self, context: RunContext, session: BackendSession, latency: Latency, seconds: float
    ):
        self._session, self._latency, self._seconds = session, latency, seconds
        self.folder = Path(tempfile.mkdtemp(prefix="loadgen-", dir=context.launcher.logs))
        self.told: list[Trial] = []
        self.last_valid: dict[str, Any] = {}

    def run(self, rate: float, length: int = 1) -> dict[str, Any]:
        scenario, bound_ms = str(self._latency.scenario), self._latency.bound_ms
        self._session.say(scenario + f" at {rate:,.1f} queries/s" * (scenario == "server"))
        seconds = min(length * self._seconds, _MOST_SAMPLES / rate)
        queries = length * LEAST_QUERIES[scenario]
        log: dict[str, Any] = self._session.call(
            "scenario_trial",
            seconds + queries * MULTI_STREAM_SAMPLES / rate,
            folder=str(self.folder / str(len(self.told) + 1)),
            batch_size=self._session.row.batch_size,
            scenario=scenario,
            seconds=seconds,
            queries=queries,
            rate=rate,
            bound_ms=bound_ms,
        )
        is_valid, p99 = log.get("result_validity") == "VALID", "result_99.00_percentile_latency_ns"
        self.told.append(Trial(rate=rate, valid=is_valid, p99_ms=log.get(p99, 0) / 1e6 or None))
        self.last_valid = log if is_valid else self.last_valid
        return log

    def passes(self, rate: float) -> bool:
        # With a few late queries, LoadGen wants more in all before it vouches for the bound.
        if self.run(rate).get("result_perf_constraints_met") and not self.told[-1].valid:
            self.run(rate, length=4)
        return self.told[-1].valid


def run_scenario(
    context: RunContext, session: BackendSession, latency: Latency, seconds: float
) -> None:
    if latency.scenario == "single-stream" and session.row.batch_size != 1:
        raise Unsupported(f"single-stream takes batch 1, not {session.row.batch_size}")
    provide(
        LOADGEN, session.call, session.interpreter, context.config.may_install, context.progress
    )
    name, trials = str(latency.scenario), _Trials(context, session, latency, seconds)
    metric, key, factor, unit = _METRICS[name]
    step_ms = session.call("round_trip_ms")
    capacity = 1000 * session.row.batch_size / step_ms
    if capacity > _FAST:
        context.warn(f"Above {_FAST:,} samples/s, answering LoadGen from Python slows a scenario.")
    if latency.bound_ms is None:
        log = trials.run(capacity * (_SPARE_SAMPLES if name == "offline" else 1))
        if name == "offline" and not trials.last_valid and key in log:  # it was over too soon
            log = trials.run(log[key] * _SPARE_SAMPLES)
    else:
        if step_ms < latency.bound_ms:
            highest_rate(trials.passes, capacity)
        log = trials.last_valid
    session.row.scenario = Scenario(
        name=name,
        metric=metric,
        value=log[key] * factor if key in log else None,
        unit=unit,
        valid=bool(trials.last_valid),
        latency_bound_ms=latency.bound_ms,
        trials=trials.told,
        logs=str(trials.folder) if trials.told else None,
    )
