"""The main command on all four real frameworks, and what it prints and writes."""

import csv
import json
from statistics import median
from types import SimpleNamespace

import pytest

import samegraph
from samegraph.backends.catalogue import ALL
from samegraph.cli.main import main
from samegraph.execution import host_memory, worker_pool
from tests.support.commands import bench

PHASES = {"infer": ["inference"], "train": ["forward", "backward", "iteration"]}
QUICK = {"backends": "onnxruntime", "mode": "infer", "rounds": 1, "device": "cpu"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    files = ("--json", folder / "r.json", "--csv", folder / "r.csv")
    done = bench("--model", "lenet", "--backends", *ALL, "--device", "cpu", "--rounds", 6, *files)
    assert done.returncode == 0, done.stdout + done.stderr
    with (folder / "r.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    stored = json.loads((folder / "r.json").read_text())
    return SimpleNamespace(out=done.stdout, err=done.stderr, json=stored, csv=lines)


def test_every_backend_passes_and_has_every_phase(run):
    found = [
        (row["backend"], row["mode"], row["status"], row["parity"]["verdict"], list(row["phases"]))
        for row in run.json["results"]
    ]
    assert found == [(name, mode, "ok", "pass", PHASES[mode]) for mode in PHASES for name in ALL]
    assert len({row["graph"] for row in run.json["results"]}) == 1


def test_the_figures_follow_from_the_samples(run):
    adjustments, baselines = {}, {}
    for row in run.json["results"]:
        for name, phase in row["phases"].items():
            rounds = [median(samples) for samples in phase["samples_ms"]]
            ms = phase["median_ms"]
            assert len(rounds) == 6
            adjustments[name] = adjustments.get(name, 1) * ms / median(rounds)
            assert phase["ratio"] == pytest.approx(ms / baselines.setdefault(name, ms))
            assert phase["ci_ms"] == [min(*rounds, ms), max(*rounds, ms)]
            assert phase["samples_per_second"] == pytest.approx(64_000 / phase["median_ms"])
            assert (phase["ratio"] == 1) == (row["backend"] == row["baseline"] == "pytorch")
    assert list(adjustments.values()) == pytest.approx([1] * 4)


def test_the_table_suits_a_pipe(run):
    lines = run.out.splitlines()
    assert max(map(len, lines)) <= 80
    assert "\x1b" not in run.out + run.err
    assert [sum(f" {name} " in line and "pass" in line for line in lines) for name in ALL] == [
        4
    ] * 4


def test_progress_goes_to_stderr_and_framework_chatter_does_not(run):
    ours = (*ALL, "Installing", "Exporting", "Normalising", "Evaluating", "Timing")
    assert "Timing 6 rounds (train)" in run.err
    assert [line for line in run.err.splitlines() if not line.startswith(ours)] == []


def test_the_environment_is_recorded(run):
    environment = run.json["environment"]
    assert all(environment[key] for key in ("os", "cpu", "cores", "threads", "samegraph"))
    assert environment["gpu"] is environment["driver"] is None
    for row in run.json["results"]:
        framework = environment["frameworks"][row["framework"]]
        assert framework["version"] == row["version"]
        assert framework["blas"]
        assert set(row["startup_seconds"]) == {"import", "conversion", "first_call"}
    inference, training = (r["version"] for r in run.json["results"] if r["backend"] == ALL[-1])
    assert inference != training


def test_the_csv_says_what_the_json_says(run):
    assert [(line["backend"], line["phase"], float(line["median_ms"])) for line in run.csv] == [
        (row["backend"], name, phase["median_ms"])
        for row in run.json["results"]
        for name, phase in row["phases"].items()
    ]


def test_a_pass_is_cached_for_the_same_settings_only(run):
    def is_cached(**options):
        return samegraph.benchmark("lenet", **QUICK, **options).rows[0].parity.cached

    assert is_cached()
    assert not is_cached(reverify=True)
    assert not is_cached(seed=1)


def test_a_wrong_gradient_is_unranked_and_fails_the_run(planted, tmp_path, capsys):
    backends = "mxnet+weight-gradient,onnxruntime"
    flags = [
        "--backends",
        backends,
        "--mode",
        "train",
        "--rounds",
        "1",
        "--json",
        str(tmp_path / "r"),
    ]
    assert main(["--model", "lenet", *flags]) == 1
    wrong, right = samegraph.load_results(tmp_path / "r").rows
    assert (wrong.status, wrong.parity.first_bad_node) == ("mismatch", "conv2/Conv")
    assert {(phase.rank, phase.ratio) for phase in wrong.phases.values()} == {(None, None)}
    assert (right.status, right.baseline) == ("ok", "onnxruntime")
    printed = " ".join(capsys.readouterr().out.split())
    assert "NOT RANKED" in printed
    assert "backward is wrong at node conv2/Conv" in printed


def test_verify_writes_rows_without_phases(tmp_path, capsys):
    flags = ["--backends", "MXNet", "--mode", "infer", "--json", str(tmp_path / "r")]
    assert main(["verify", "--model", "mlp_small", *flags]) == 0
    (row,) = json.loads((tmp_path / "r").read_text())["results"]
    assert row["parity"]["verdict"] == "pass"
    assert "phases" not in row
    assert "infer  pass" in capsys.readouterr().out


def test_a_missing_optimiser_costs_only_the_iteration(capsys):
    flags = ["--backends", "onnxruntime", "--mode", "train", "--rounds", "1", "--no-verify"]
    assert main(["--model", "mlp_small", "--optimizer", "nesterov", *flags]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"forward", "backward", "iteration"} & set(lines) == {"forward", "backward"}
    assert "onnxruntime (iteration) not timed: ONNX Runtime has no nesterov optimiser" in lines
    assert "UNVERIFIED: the parity gate was skipped." in lines


def test_a_backend_given_twice_and_repeated():
    options = QUICK | {"backends": ["onnxruntime"] * 2, "rounds": 3, "repeats": 2}
    rows = samegraph.benchmark("mlp_small", no_verify=True, **options).rows
    assert [row.label for row in rows] == ["onnxruntime", "onnxruntime#2"]
    assert [len(row.phases["inference"].samples_ms) for row in rows] == [6, 6]


def test_workers_that_do_not_fit_together_run_in_turn(monkeypatch):
    monkeypatch.setattr(host_memory, "available_memory", lambda: 0)
    options = QUICK | {"backends": ["onnxruntime"] * 2}
    results = samegraph.benchmark("mlp_small", no_verify=True, **options)
    assert results.ok
    assert any("ran in turn" in warning for warning in results.warnings)


@pytest.mark.parametrize(("free", "imports"), [(2**40, 1), (0, 2)])
def test_a_worker_serves_both_modes_where_memory_allows(monkeypatch, free, imports):
    monkeypatch.setattr(worker_pool, "available_memory", lambda: free)
    results = samegraph.benchmark("mlp_small", backends="mxnet", rounds=1, no_verify=True)
    assert [list(row.phases) for row in results.rows] == list(PHASES.values())
    assert len({row.startup_seconds["import"] for row in results.rows}) == imports
