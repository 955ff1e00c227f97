"""`latency --latency-bound`, on real workers whose calls report made-up times."""

import itertools
import json

import pytest

import samegraph
from samegraph.cli.main import main
from samegraph.execution import round_timer
from samegraph.execution.session import BackendSession
from samegraph.workloads.recommendation import recommendation, recommendation_sentences
from tests.support.models.networks import Network
from tests.support.rows import cell


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Runs the search. `times` has the ms of successive calls, by backend number and batch size."""
    model, out = Network(4).classify().save(tmp_path / "net.onnx"), tmp_path / "out.json"

    def search(times, flags="", code=0):
        calls = {key: itertools.cycle(each) for key, each in times.items()}

        def block(session, _):
            own = calls[int(session.row.label.partition("#")[2] or 1), session.row.batch_size]
            return {"inference": list(itertools.islice(own, max(2, session.min_calls)))}

        monkeypatch.setattr(BackendSession, "block", block)
        monkeypatch.setattr(round_timer.DriftProbe, "measure", lambda _: [1.0])
        backends = ",".join(["onnxruntime"] * max(number for number, _ in times))
        sizes = ",".join(map(str, sorted({size for _, size in times} | {1})))
        command = f"latency --model {model} --backends {backends} --batch-size {sizes} --threads 1"
        command += f" --device cpu --latency-bound 50 --json {out} {flags}"
        assert main(command.split()) == code
        return samegraph.load_results(out), json.loads(out.read_text())["recommendation"]

    return search


def calls_of(results):
    counts = {(x.label, x.batch_size): x.phases["inference"].samples_ms for x in results.rows}
    return {key: sum(map(len, rounds)) for key, rounds in counts.items()}


def test_the_highest_throughput_within_the_bound_is_recommended(search, capsys):
    times = {(1, 1): [10], (2, 1): [20], (1, 4): [30], (2, 4): [80], (1, 8): [55], (2, 8): [1]}
    results, stored = search(times)
    assert {name: stored[name] for name in ("backend", "batch_size", "threads", "tied_with")} == {
        "backend": "onnxruntime",
        "batch_size": 4,
        "threads": 1,
        "tied_with": [],
    }
    assert (stored["p99_ms"], stored["samples_per_second"]) == pytest.approx((30, 4000 / 30))
    calls = calls_of(results)
    assert [key for key, count in calls.items() if count >= 400] == [
        ("onnxruntime", 1),
        ("onnxruntime", 4),
    ]
    assert ("onnxruntime#2", 8) not in calls  # it was too slow at batch 4
    assert calls["onnxruntime", 8] == 18
    out, err = capsys.readouterr()
    assert "use onnxruntime at batch 4 on 1 thread: 133 samples/s" in " ".join(out.split())
    assert "p99 30.0 ms meets the bound" in err
    assert "dropped, since too many calls exceed the bound" in err


def test_a_slower_backend_is_tried_when_the_fastest_has_a_long_tail(search):
    results, stored = search({(1, 1): [10] * 29 + [70], (2, 1): [20]})
    assert (stored["backend"], stored["p99_ms"]) == ("onnxruntime#2", 20)
    assert min(calls_of(results).values()) >= 400


def test_nothing_meets_the_bound(search, capsys):
    assert search({(1, 1): [60]})[1] is None
    assert "has a median of 60.0 ms" in " ".join(capsys.readouterr().out.split())


def test_a_search_that_runs_out_of_time_is_undecided(search):
    results, stored = search({(1, 1): [10]}, "--time-limit 1e-9", code=3)
    assert stored is None
    assert any("enough calls for a p99" in warning for warning in results.warnings)


def candidates(times_ms, batch_size, **fields):
    settings = {"batch_size": batch_size, "cell": str(batch_size), "latency_bound_ms": 50}
    return cell(times_ms, calls=40, **settings | fields)


def test_ties_are_named_within_a_cell_and_across_cells():
    rows = candidates({"a": 10, "b": 10.02, "c": 12}, 1) + candidates({"a": 20.3, "b": 30}, 2)
    best = recommendation(rows)
    named = {(each.backend, each.batch_size) for each in (best, *best.tied_with)}
    assert named == {("a", 1), ("b", 1), ("a", 2)}


def test_a_chain_of_ties_does_not_tie_its_ends():
    best = recommendation(candidates({"a": 10, "b": 10.1, "c": 10.2}, 1, noise=0))
    assert (best.backend, [each.backend for each in best.tied_with]) == ("a", ["b"])


def test_batch_sizes_compete_whatever_axis_holds_the_batch():
    rows = candidates({"a": 10}, 1, shapes={"state": [2, 1, 8], "scale": [1]})
    rows += candidates({"a": 20}, 8, shapes={"state": [2, 8, 8], "scale": [1]})
    (sentence,) = recommendation_sentences(rows)
    assert "use a at batch 8" in sentence


def test_only_verified_rows_are_recommended():
    rows = candidates({"wrong": 1, "unchecked": 2, "right": 10}, 1)
    rows[0].status, rows[1].parity.verdict = "mismatch", "skipped"
    assert recommendation(rows).backend == "right"
