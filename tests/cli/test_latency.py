"""Percentiles, the `latency` command, and MLPerf's scenarios on the real LoadGen."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import samegraph
from samegraph.cli.main import main
from samegraph.stats.percentiles import percentiles
from samegraph.stats.searches import highest_rate
from samegraph.worker.timing.transfers import RoundTrip

TRUE = {"p50": 0, "p90": 1.28155, "p95": 1.64485, "p99": 2.32635}
QUICK = ["--model", "mlp_small", "--device", "cpu", "--threads", "1"]


def test_percentiles_of_known_samples():
    found = percentiles([list(range(start, 1001, 10)) for start in range(1, 11)])
    assert {name: each.ms for name, each in found.items()} == {
        "p50": 500,
        "p90": 900,
        "p95": 950,
        "p99": 990,
    }
    assert found["p50"].ci_ms == [469, 532]  # the sign test's, from its tables


@pytest.mark.parametrize(("name", "least"), [("p50", 6), ("p90", 36), ("p95", 72), ("p99", 368)])
def test_a_percentile_is_withheld_without_enough_samples(name, least):
    assert percentiles([[float(x)] for x in range(least)])[name].ci_ms[1] == least - 1
    assert percentiles([[float(x)] for x in range(least - 1)])[name] is None


@pytest.mark.parametrize(("drift", "calls"), [(0, 40), (0.3, 200), (0.6, 40), (0.93, 17)])
def test_intervals_cover_even_if_rounds_drift(drift, calls):
    random, covered = np.random.default_rng(0), dict.fromkeys(TRUE, 0)
    for _ in range(200):
        within = random.normal(0, (1 - drift**2) ** 0.5, (24, calls))
        found = percentiles((random.normal(0, drift, (24, 1)) + within).tolist())
        for name, each in found.items():
            covered[name] += each.ci_ms[0] <= TRUE[name] <= (each.ci_ms[1] or np.inf)
        assert found["p50"].ci_ms[1] is not None
        assert drift or found["p95"].ci_ms[1] is not None
    assert min(covered.values()) >= 182


@pytest.mark.parametrize("limit", [7, 30, 77, 98])
def test_the_search_finds_the_highest_rate(limit):
    assert limit / 1.05 <= highest_rate(lambda rate, _: rate <= limit, 100) <= limit


def test_the_search_counts_the_trials_that_are_left():
    left = []
    highest_rate(lambda rate, trials: left.append(trials) or rate < 30, 100)
    assert left == [5, 5, 4, 3, 2, 1]


def test_the_search_gives_up():
    assert highest_rate(lambda rate, _: False, 100) is None


def test_a_round_trip_copies_both_ways_and_waits_between():
    calls = []

    def recording(*names):
        return {name: lambda *_, name=name: calls.append(name) for name in names}

    program = SimpleNamespace(graph=None)
    runner = SimpleNamespace(program=program, target=None, **recording("inference", "synchronize"))
    RoundTrip(SimpleNamespace(runner=runner, **recording("feed", "outputs")), {}).inference()
    assert calls == ["feed", "inference", "synchronize", "outputs"]


def test_the_command(tmp_path, capsys):
    flags = ["--backends", "onnxruntime,openvino", "--rounds", "6", "--samples", "600"]
    files = ["--json", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]
    assert main(["latency", *QUICK, *flags, "--transfers", "--cold-start", *files]) == 0
    for row in samegraph.load_results(tmp_path / "r.json").rows:
        assert (row.mode, row.batch_size, row.transfers) == ("infer", 1, True)
        assert (row.parity.verdict, len(row.parity.node_shares)) == ("pass", 7)
        assert len(row.yardstick_ms) == 6
        phase = row.phases["inference"]
        assert min(map(len, phase.samples_ms)) >= 100
        times = [each.ms for each in phase.percentiles.values()]
        assert times == sorted(times)
        assert phase.flops_per_second == pytest.approx(2 * 671_744 * phase.samples_per_second)
    out = capsys.readouterr().out
    assert all(word in out for word in ("p99", "Cold start", "with host transfers"))
    assert max(map(len, out.splitlines())) <= 80
    assert "Cold start" in (tmp_path / "r.html").read_text()


def scenario(tmp_path, *flags, code=0, backend="onnxruntime"):
    shared = ["--backends", backend, "--rounds", "1", "--no-verify", "--duration", "0.1"]
    path = tmp_path / "r.json"
    assert main(["latency", *QUICK, *shared, "--json", str(path), "--scenario", *flags]) == code
    return samegraph.load_results(path)


@pytest.mark.parametrize(
    ("flags", "batch", "words"),
    [
        (["single-stream"], 1, "Scenario : SingleStream"),
        (["multi-stream"], 8, "samples_per_query : 8"),
        (["offline", "--batch-size", "16"], 16, "Scenario : Offline"),
        (["server", "--latency-bound", "2000"], 1, "target_latency (ns): 2000000000"),
    ],
)
def test_loadgen_runs_the_scenario(tmp_path, flags, batch, words):
    (row,) = scenario(tmp_path, *flags).rows
    assert (row.batch_size, row.scenario.name) == (batch, flags[0])
    assert row.scenario.value > 0
    assert words in (Path(row.scenario.logs) / "1/mlperf_log_summary.txt").read_text()


def test_a_bound_that_no_call_meets(tmp_path):
    (row,) = scenario(tmp_path, "server", "--latency-bound", "0.0001").rows
    assert (row.scenario.value, row.scenario.valid) == (None, False)


def test_a_fault_in_a_scenario_ends_it_and_keeps_the_times(planted, tmp_path):
    flags = "server", "--latency-bound", "2000"
    results = scenario(tmp_path, *flags, code=1, backend="onnxruntime+exception-in-loadgen")
    assert results.rows[0].phases["inference"].median_ms > 0
    assert "the scenario failed: KeyError" in results.errors[0]
    assert not results.finished_cells
