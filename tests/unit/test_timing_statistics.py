"""The clock and the statistics, on a fake clock and made-up samples."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest

from samegraph.monitoring import cpu_steal
from samegraph.stats.intervals import median_with_interval, paired_ratio, time_of
from samegraph.stats.ranking import TimingRecord, fill_phases
from samegraph.stats.rounds import default_rounds, run_round
from samegraph.stats.student import critical_value
from samegraph.worker.timing.clock import time_all_phases, time_block
from samegraph.workloads.cells.latency import default_calls
from tests.support.rows import row


class AsynchronousRunner:
    """Its phases only queue work, as a GPU's do."""

    batches_per_call = 1

    def __init__(self, queued_ms=0, first_call_ms=0):
        self.now, self._queued, self._cold = 0, queued_ms, first_call_ms

    def forward(self):
        self._queued += 10 + self._cold
        self._cold = 0

    def backward(self):
        self._queued += 30

    def synchronize(self):
        self.now += self._queued * 10**6
        self._queued = 0

    def timed(self, **settings):
        return time_block(self, ["forward", "backward"], now_ns=lambda: self.now, **settings)


def test_the_clock_stops_when_the_device_has_finished():
    assert AsynchronousRunner(queued_ms=500).timed() == {"forward": [10] * 3, "backward": [30] * 3}


def test_a_cold_first_call_can_be_dropped():
    assert AsynchronousRunner(first_call_ms=7).timed()["forward"] == [17, 10, 10]
    assert AsynchronousRunner(first_call_ms=7).timed(drop_first=True)["forward"] == [10] * 3


@pytest.mark.parametrize(
    ("count", "ranks"), [(5, None), (6, [1, 6]), (9, [2, 8]), (24, [7, 18]), (100, [40, 61])]
)
def test_the_sign_test_interval(count, ranks):
    assert median_with_interval(range(count, 0, -1)).interval == ranks


def test_a_round_counts_once_however_many_samples_it_has():
    assert time_of([[1] * 50, [2], [3]]).value == 2


def test_pairing_cancels_a_drifting_machine():
    baseline = [[1 + drift] for drift in range(12)]
    ratio = paired_ratio([[1.1 * time] for (time,) in baseline], baseline)
    assert [ratio.value, *ratio.interval] == pytest.approx([1.1] * 3)


def test_the_interval_covers_the_truth_under_heavy_tails():
    noise = random.Random(0)

    def rounds():
        return [[noise.paretovariate(1.5)] for _ in range(24)]

    intervals = [paired_ratio(rounds(), rounds()).interval for _ in range(1000)]
    assert 935 <= sum(low <= 1 <= high for low, high in intervals) < 1000


def test_the_interval_covers_the_truth_when_rounds_are_correlated():
    noise = random.Random(0)

    def rounds():
        levels = itertools.accumulate(range(240), lambda x, _: 0.7 * x + noise.gauss(0, 0.05))
        return [[math.exp(level)] for level in levels]

    intervals = [paired_ratio(rounds(), rounds()).interval for _ in range(300)]
    assert 270 <= sum(low <= 1 <= high for low, high in intervals) < 300


@pytest.mark.parametrize(
    ("error", "degrees", "tabulated"),
    [(0.05, 1, 12.706), (0.05, 2, 4.303), (0.05, 9, 2.262), (0.01, 10, 3.169), (0.001, 5, 6.869)],
)
def test_students_t_is_as_tabulated(error, degrees, tabulated):
    assert critical_value(error, degrees) == pytest.approx(tabulated, abs=1e-3)


def test_one_disturbed_round_does_not_move_the_ratio():
    ratio = paired_ratio([[2]] * 8 + [[20]], [[1]] * 9)
    assert [ratio.value, *ratio.interval] == pytest.approx([2] * 3)


def test_one_iteration_gives_all_three_phases():
    runner = AsynchronousRunner()
    runner.clock = lambda: runner.now
    runner.iteration_parts = lambda: [runner.forward, runner.backward, runner.forward]
    samples = time_all_phases(runner, ("iteration",), 100, False, 1)
    assert samples == {"forward": [10] * 2, "backward": [30] * 2, "iteration": [50] * 2}


def ranked(*timings, turns=None):
    records = [
        TimingRecord(row(label, status=status), {"inference": [[time] for time in times]}, turn)
        for (label, status, times), turn in zip(timings, turns or [0] * len(timings), strict=True)
    ]
    fill_phases(records)
    return [record.row for record in records]


def test_ranks_ties_and_the_baseline():
    rows = ranked(
        ("wrong", "mismatch", [1] * 8),
        ("a", "ok", [10, 11] * 4),
        ("b", "ok", [11, 10] * 4),
        ("c", "ok", [20, 22] * 4),
    )
    phases = [each.phases["inference"] for each in rows]
    assert [(p.rank, p.tied) for p in phases] == [(None, False), (1, True), (1, True), (3, False)]
    assert [p.ratio for p in phases] == [None, 1, pytest.approx(1), pytest.approx(2)]
    assert {each.baseline for each in rows} == {"a"}
    assert (phases[0].samples_per_second, phases[0].batches_per_second) == (4000, 1000)


def test_the_ratios_are_the_quotients_of_the_times():
    # By their plain medians b is the slower, though it is the faster in seven of nine rounds.
    a = [10, 10, 10, 10, 10, 20, 20, 20, 20]
    b = [9, 9, 9, 12, 12, 18, 18, 18, 18]
    first, second = (x.phases["inference"] for x in ranked(("a", "ok", a), ("b", "ok", b)))
    assert second.ratio < 1
    assert second.median_ms / first.median_ms == pytest.approx(second.ratio)
    assert second.median_ms * first.median_ms == pytest.approx(10 * 12)


def test_overlapping_ties_give_ranges_of_ranks():
    rows = ranked(*((str(ms), "ok", [ms] * 8) for ms in (100, 101, 102, 150)))
    ranges = [(x.phases["inference"].rank, x.phases["inference"].worst_rank) for x in rows]
    assert ranges == [(1, 2), (1, 3), (2, 3), (4, 4)]


def test_eight_identical_backends_seldom_get_an_order():
    noise = random.Random(0)

    def has_an_order():
        timings = [(x, "ok", [noise.lognormvariate(0, 0.1) for _ in range(9)]) for x in "abcdefgh"]
        return any(each.phases["inference"].rank > 1 for each in ranked(*timings))

    assert sum(has_an_order() for _ in range(100)) <= 8


def test_a_difference_that_two_processes_could_show_is_a_tie():
    rows = ranked(("a", "ok", [100] * 8), ("b", "ok", [100.5] * 8), ("c", "ok", [102] * 8))
    assert [each.phases["inference"].rank for each in rows] == [1, 1, 3]


def test_a_phase_that_the_baseline_lacks_has_the_next_backend_for_one():
    records = [
        TimingRecord(row("a"), {"forward": [[1]]}),
        TimingRecord(row("b"), {"iteration": [[2]]}),
    ]
    records.append(TimingRecord(row("c"), {"iteration": [[3]]}))
    fill_phases(records)
    phase = records[2].row.phases["iteration"]
    assert (phase.baseline, phase.ratio) == ("b", pytest.approx(1.5))


def test_backends_timed_in_turn_are_not_paired():
    timings = ("a", "ok", range(10, 18)), ("b", "ok", range(11, 19))
    assert not ranked(*timings)[1].phases["inference"].tied
    assert ranked(*timings, turns=[1, 2])[1].phases["inference"].tied


def member(name, step_ms, block=None, block_ms=100):
    steps = {("inference",): step_ms}
    return SimpleNamespace(
        record=TimingRecord(row(name)), step_ms=steps, block=block, block_ms=block_ms
    )


@pytest.mark.parametrize(
    ("step_ms", "rounds"), [(0.1, 24), (200, 17), (300, 15), (400, 13), (500, 10), (5000, 9)]
)
def test_default_rounds(step_ms, rounds):
    assert default_rounds([member(name, step_ms) for name in "abcd"]) == rounds


def test_fast_backends_alternate_within_a_round():
    order = []

    def timed(name, step_ms):
        return member(name, step_ms, lambda _: order.append(name) or {"inference": [1]}, 25)

    group = [timed("a", 1), timed("b", 50), timed("c", 400)]
    run_round(group, random.Random(0))
    assert [sorted(order[:3]), sorted(order[3:5]), order[5:]] == [[*"abc"], [*"ab"], [*"aa"]]
    assert [x.record.rounds["inference"] for x in group] == [[[1] * 4], [[1] * 2], [[1]]]


def test_rounds_are_shuffled_and_give_each_backend_one_block():
    order, shuffler = [], random.Random(0)
    group = [member(name, 1, lambda _, name=name: order.append(name) or {}) for name in "abc"]
    for _ in range(60):
        run_round(group, shuffler)
    rounds = {"".join(order[start : start + 3]) for start in range(0, 180, 3)}
    assert rounds == {"abc", "acb", "bac", "bca", "cab", "cba"}


def test_an_interrupted_round_is_not_recorded():
    blocks = iter([{"inference": [1]}])

    def block(_):
        for samples in blocks:
            return samples
        raise KeyboardInterrupt

    group = [member(name, 1, block) for name in "ab"]
    with pytest.raises(KeyboardInterrupt):
        run_round(group, random.Random(0))
    assert [each.record.rounds for each in group] == [{}, {}]


@pytest.mark.parametrize(
    ("stolen", "used", "warns"), [(3, 7, True), (0.5, 9.5, False), (0.1, 0.1, False)]
)
def test_time_that_the_host_withholds_is_told(monkeypatch, stolen, used, warns):
    times = SimpleNamespace(steal=900.0, user=100.0, nice=0.0, system=0.0)
    monkeypatch.setattr(cpu_steal.psutil, "cpu_times", lambda: times)
    watch = cpu_steal.CpuStealMonitor()
    times.steal, times.user = times.steal + stolen, times.user + used
    assert bool(watch.warning()) == warns


@pytest.mark.parametrize(
    ("step_ms", "fastest_ms", "calls"),
    [(99, 99, 400), (130, 99, 400), (300, 60, 10), (150, 125, 20)],
)
def test_a_backend_near_the_fastest_gets_its_p99_too(step_ms, fastest_ms, calls):
    assert default_calls(step_ms, fastest_ms) == calls


def test_a_fifth_of_the_rounds_may_be_slow_without_widening_a_ratio():
    ratio = paired_ratio([[2.0]] * 12 + [[3.0]] * 3, [[1.0]] * 15)
    assert [ratio.value, *ratio.interval] == pytest.approx([2, 2, 2])
