"""How many rounds each backend gets: by default, under `--resolution`, and under `--time-limit`."""

import json
import random
from types import SimpleNamespace

import pytest

from samegraph.cli.main import main
from samegraph.execution import host_memory, round_timer
from samegraph.execution.session import BackendSession
from samegraph.progress import Progress
from samegraph.stats.ranking import TimingRecord, ratio_between
from samegraph.stats.rounds import Goal
from samegraph.stats.stopping import planned_looks
from tests.support.models.networks import Network
from tests.support.rows import row


@pytest.fixture
def clock(monkeypatch):
    """The rounds' clock, which only the test advances."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(round_timer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def run(tmp_path, monkeypatch, clock):
    """Runs real workers whose blocks report made-up times, given as (ms, noise) for each."""
    model, out = Network(4).classify().save(tmp_path / "net.onnx"), tmp_path / "out.json"

    def run(flags, *backends):
        noise = random.Random(0)

        def block(session, _):
            ms, deviation = backends[int(session.row.label.partition("#")[2] or 1) - 1]
            clock.now += session.block_ms / 1000
            return {"inference": [ms * noise.lognormvariate(0, deviation)]}

        def warm_up(session):
            session.step_ms = {("inference",): 0.1}

        monkeypatch.setattr(BackendSession, "block", block)
        monkeypatch.setattr(BackendSession, "warm_up", warm_up)
        monkeypatch.setattr(round_timer.DriftProbe, "measure", lambda _: [1.0])
        names = ",".join(["onnxruntime"] * len(backends))
        command = f"--model {model} --backends {names} --mode infer --device cpu --no-verify"
        code = main([*command.split(), "--json", str(out), *flags.split()])
        stored = json.loads(out.read_text())
        return code, [each["phases"]["inference"] for each in stored["results"]], stored

    return run


def counts(phases):
    return [len(phase["samples_ms"]) for phase in phases]


def test_a_backend_whose_rank_is_certain_leaves_the_rounds(run):
    code, phases, stored = run("", (1, 0.02), (1.01, 0.02), (5, 0.02))
    assert (code, counts(phases)) == (0, [24, 24, 9])
    assert [len(each["yardstick_ms"]) for each in stored["results"]] == [24, 24, 9]
    assert (phases[2]["rank"], phases[2]["ratio"]) == (3, pytest.approx(5, rel=0.03))


def test_a_given_number_of_rounds_holds_for_all(run):
    assert counts(run("--rounds 12", (1, 0.02), (1.01, 0.02), (5, 0.02))[1]) == [12] * 3


def test_rounds_go_on_until_the_resolution_is_reached(run):
    code, phases, _ = run("--resolution 2%", (1, 0.001), (1.5, 0.15), (2, 0.001))
    assert code == 0
    assert counts(phases)[0] == counts(phases)[1] > counts(phases)[2] == 24
    assert all(each["ratio_ci"][1] <= 1.02 * each["ratio"] for each in phases)


@pytest.mark.parametrize(("resolution", "advice"), [("2%", "--time-limit"), ("0.5%", "--repeats")])
def test_the_time_limit_ends_the_rounds_undecided(run, clock, resolution, advice):
    code, _, stored = run(f"--resolution {resolution} --time-limit 20", (1, 0.5), (1, 0.5))
    assert code == 3
    assert 19 < clock.now <= 20.001
    assert [each["undecided"] for each in stored["results"]] == [False, True]
    assert any(f"--resolution {resolution}. Raise {advice}" in x for x in stored["warnings"])


def test_backends_that_take_turns_reach_the_resolution(run, monkeypatch):
    monkeypatch.setattr(host_memory, "available_memory", lambda: 0)
    code, phases, stored = run("--resolution 3%", (1, 0.03), (2, 0.03))
    assert any("ran in turn" in warning for warning in stored["warnings"])
    assert (code, phases[1]["ratio_ci"][1] <= 1.03 * phases[1]["ratio"]) == (0, True)


def test_a_sweep_shares_the_time_limit(run):
    code, phases, _ = run("--time-limit 2.1 --batch-size 1,2", (1, 0.01))
    assert (code, counts(phases)) == (0, [10, 10])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--resolution 0", "above 0%"),
        ("--resolution 0.02", "write 2% or 0.02%"),
        ("--resolution tight", "takes a percentage"),
        ("--resolution 0.5%", "raise --repeats"),
        ("--resolution 2% --rounds 9", "drop --rounds"),
    ],
)
def test_a_bad_resolution_is_refused(capsys, flags, message):
    assert main(["--model", "lenet", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_each_look_comes_twice_as_late():
    assert planned_looks(5, 40) == pytest.approx([5, 10, 20, 40])
    assert planned_looks(5, 3) == [3]


def test_stopping_at_the_first_difference_keeps_the_error_rate(clock):
    noise = random.Random(0)

    def block(_):
        clock.now += 0.1
        return {"inference": [noise.lognormvariate(0, 0.3)]}

    def session():
        record = TimingRecord(row("a"))
        settings = {"step_ms": {("inference",): 100}, "block_ms": 100, "has_failed": False}
        return SimpleNamespace(record=record, row=record.row, block=block, **settings)

    def finds_a_difference():
        group = [session(), session()]

        def differs():
            low, high = ratio_between(group[0].record, group[1].record, "inference").interval
            return not low <= 1 <= high

        context, probe = SimpleNamespace(progress=Progress()), SimpleNamespace(measure=list)
        timer = round_timer.RoundTimer(context, noise, probe, [], seconds=30)
        timer.run_until(Goal(30, differs), group, 9)
        return differs()

    assert sum(finds_a_difference() for _ in range(300)) <= 15
