"""MLPerf's inference scenarios: one trial, or for a server a search for the highest rate.

LoadGen is MLPerf's load generator, which sends the queries and judges the result. A trial is one
run of it.
"""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samegraph.config.flag_values import one_of
from samegraph.config.mlperf import MIN_QUERIES, MULTI_STREAM_SAMPLES, LoadGenTrial
from samegraph.config.option_groups import OptionGroup, Options, option
from samegraph.config.options import LatencyOptions, TimingOptions
from samegraph.environments.addons import LOADGEN
from samegraph.errors import Unsupported, UsageError
from samegraph.measurements.measurement import Measurement
from samegraph.results.measures import Scenario, Trial
from samegraph.results.records import Row
from samegraph.run_config import RunConfig
from samegraph.stats.searches import highest_rate
from samegraph.tables.formatting import duration, figure
from samegraph.tables.grouping import Group
from samegraph.tables.table import Table, table_by_row

if TYPE_CHECKING:
    from samegraph.execution.session import BackendSession

# Scenario: its metric, that metric's key in LoadGen's log, the factor to its unit, and the unit.
_METRICS = {
    "single-stream": ("p90 latency", "early_stopping_latency_ss", 1e-6, "ms"),
    "multi-stream": ("p99 latency", "early_stopping_latency_ms", 1e-6, "ms"),
    "server": ("highest rate", "result_completed_samples_per_sec", 1.0, "queries/s"),
    "offline": ("throughput", "result_samples_per_second", 1.0, "samples/s"),
}
# The offline scenario sends one query, sized from the expected rate. Overstate that rate by this
# factor, so that the query lasts the whole duration.
_SPARE_SAMPLES = 1.3
_MAX_SAMPLES = 2_000_000  # LoadGen holds them all in memory
_FAST = 20_000  # samples per second, from which answering each in Python takes 5% of the time


class ScenarioOptions(OptionGroup):
    """The options of an MLPerf scenario. A trial lasts at least for `--duration`."""

    title = "other measurements"
    scenario: str | None = option(
        f"run an MLPerf scenario: {', '.join(_METRICS)}",
        "NAME",
        check=one_of("scenario", _METRICS),
        in_resume_key=True,
    )


class MlperfScenario(Measurement):
    """One scenario on one backend after another, as MLPerf's LoadGen judges it."""

    name = "scenario"
    commands = ("latency",)
    option_groups = (ScenarioOptions,)

    def is_requested(self, options: Options) -> bool:
        return options[ScenarioOptions].scenario is not None

    def check(self, config: RunConfig) -> None:
        options = config.options[ScenarioOptions]
        has_bound = config.options[LatencyOptions].latency_bound is not None
        if options.scenario == "server" and not has_bound:
            raise UsageError("--scenario server needs --latency-bound MS")
        if options.scenario not in (None, "server") and has_bound:
            raise UsageError(f"--scenario {options.scenario} has no --latency-bound")
        if options.scenario == "single-stream" and config.settings.batch_size not in (None, 1):
            raise UsageError(
                "--scenario single-stream sends one sample at a time: drop --batch-size"
            )

    def collect(self, session: "BackendSession") -> None:
        row = session.row
        trials = _Trials(session)
        name, bound_ms = trials.scenario, trials.bound_ms
        if name == "single-stream" and row.batch_size != 1:
            raise Unsupported(f"single-stream takes batch 1, not {row.batch_size}")
        session.provide(LOADGEN)
        metric, key, factor, unit = _METRICS[name]
        step_ms = session.rpc().round_trip_ms()
        # The samples per second of calls that run back to back.
        capacity = 1000 * row.batch_size / step_ms
        if capacity > _FAST:
            warning = f"Above {_FAST:,} samples/s, answering LoadGen from Python slows a scenario."
            session.context.results.warn(warning)
        # Only the server scenario has a latency bound.
        if bound_ms is None:
            log = trials.run(capacity * (_SPARE_SAMPLES if name == "offline" else 1))
            # If an offline trial ended too soon to be valid, repeat it at the rate that it reached.
            if name == "offline" and not trials.last_valid and key in log:
                log = trials.run(log[key] * _SPARE_SAMPLES)
        else:
            # If one call alone exceeds the bound, no rate can meet it.
            if step_ms < bound_ms:
                # The search's result is not needed: `trials.last_valid` keeps the best trial's log.
                highest_rate(trials.passes, capacity)
            log = trials.last_valid
        row.scenario = Scenario(
            name=name,
            metric=metric,
            value=log[key] * factor if key in log else None,
            unit=unit,
            valid=bool(trials.last_valid),
            latency_bound_ms=bound_ms,
            trials=trials.done,
            logs=str(trials.folder) if trials.done else None,
        )

    def tables(self, groups: list[Group]) -> list[Table]:
        def cells_of(row: Row) -> list[str] | None:
            if not (each := row.scenario):
                return None
            bound = f" under {each.latency_bound_ms:g} ms" if each.latency_bound_ms else ""
            value = f"{figure(each.value)} {each.unit}" if each.value else "none"
            return [each.name, each.metric + bound, value, "valid" if each.valid else "INVALID"]

        legend = "LoadGen ran one backend at a time, with host transfers: these are not ranked."
        header = ("Scenario", "Metric", "Result", "LoadGen")
        return [table_by_row("MLPerf", header, groups, cells_of, legend)]

    def columns(self, row: Row) -> dict[str, Any]:
        names = ("value", "unit", "valid")
        columns = {f"scenario_{name}": getattr(row.scenario, name, None) for name in names}
        return columns | {"scenario": row.scenario and row.scenario.name}


class _Trials:
    """Runs LoadGen's trials on one backend, and keeps their outcomes."""

    def __init__(self, session: "BackendSession") -> None:
        self._session = session
        self.scenario = str(session.config.options[ScenarioOptions].scenario)
        self.bound_ms = session.config.options[LatencyOptions].latency_bound
        self.folder = Path(tempfile.mkdtemp(prefix="loadgen-", dir=session.context.launcher.logs))
        self.done: list[Trial] = []
        self.last_valid: dict[str, Any] = {}
        """The log of the latest trial that LoadGen judged valid, or {} if there is none."""

    def run(self, rate: float, length: int = 1) -> dict[str, Any]:
        """Run one trial at this rate, `length` times as long as usual, and return LoadGen's log."""
        session, name = self._session, self.scenario
        if name != "server":
            session.show_progress(name)
        seconds = min(length * session.config.options[TimingOptions].duration, _MAX_SAMPLES / rate)
        trial = LoadGenTrial(name, seconds, length * MIN_QUERIES[name], rate, self.bound_ms)
        # Extend the timeout by the duration, plus the time of the minimum number of queries at
        # their largest size.
        service = session.rpc(seconds + trial.queries * MULTI_STREAM_SAMPLES / rate)
        folder = self.folder / str(len(self.done) + 1)
        log = service.loadgen_trial(str(folder), session.row.batch_size, trial)
        is_valid = log.get("result_validity") == "VALID"
        p99_ms = log.get("result_99.00_percentile_latency_ns", 0) / 1e6
        self.done.append(Trial(rate=rate, valid=is_valid, p99_ms=p99_ms or None))
        if is_valid:
            self.last_valid = log
        return log

    def passes(self, rate: float, trials_left: int) -> bool:
        """Whether the server scenario meets its latency bound at this rate.

        `trials_left` is about how many the search still needs, this one included.
        """
        session = self._session
        each = max(session.config.options[TimingOptions].duration, MIN_QUERIES["server"] / rate)
        trial = f"server trial {len(self.done) + 1} at {rate:,.1f} queries/s"
        session.show_progress(f"{trial}, about {duration(trials_left * each)} left")
        # If the bound was met but LoadGen needs more queries to confirm it, run 4 times as long.
        if self.run(rate).get("result_perf_constraints_met") and not self.done[-1].valid:
            session.show_progress(f"{trial} was close, so it runs again for {duration(4 * each)}")
            self.run(rate, length=4)
        last = self.done[-1]
        outcome = f"p99 {figure(last.p99_ms)} ms, {'valid' if last.valid else 'not valid'}"
        session.context.progress.note(f"{session.title}: {trial}: {outcome}")
        return last.valid
