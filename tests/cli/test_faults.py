"""Workers that die or hang, and parents that are interrupted or killed."""

import itertools
import signal

import psutil
import pytest

import samegraph
from samegraph.execution import round_timer
from samegraph.ipc import process
from tests.support.commands import ROOT, WITH_FAULTS, is_alive, running, wait_until

pytestmark = pytest.mark.usefixtures("planted")
QUICK = {"mode": "infer", "rounds": 2, "no_verify": True, "device": "cpu"}


def run_beside_a_working_backend(*faults, **options):
    backends = [*(f"onnxruntime+{fault}" for fault in faults), "onnxruntime"]
    results = samegraph.benchmark("mlp_small", backends=backends, **QUICK, **options)
    *failed, working = results.rows
    assert not results.ok
    assert (working.status, working.baseline) == ("ok", "onnxruntime")
    assert len(working.phases["inference"].samples_ms) == 2
    assert not any(row.phases for row in failed)
    return failed


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("segfault", "crashed", "Segmentation fault"),
        ("segfault-in-rounds", "crashed", "Segmentation fault"),
        ("exit", "crashed", "exited with code 3"),
        ("exception", "crashed", "KeyError: 'planted'"),
        ("allocation", "out_of_memory", "Unable to allocate"),
        ("not-finite", "inconclusive", "stopped being finite"),
    ],
)
def test_a_fault_is_a_row_with_its_cause(fault, status, cause):
    (row,) = run_beside_a_working_backend(fault)
    assert row.status == status
    assert cause in row.reason


def test_a_backend_that_runs_out_of_memory_beside_others_is_timed_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_MARKER", str(tmp_path / "has failed"))
    backends = ["onnxruntime+allocation-once", "onnxruntime"]
    results = samegraph.benchmark("mlp_small", backends=backends, **QUICK)
    assert (tmp_path / "has failed").exists()
    assert [len(row.phases["inference"].samples_ms) for row in results.rows] == [2, 2]
    assert results.ok
    assert "did not fit in memory together, so they ran in turn" in " ".join(results.warnings)


def test_a_sweep_goes_on_after_a_batch_that_does_not_fit():
    backend = "onnxruntime+allocation-above-batch-2"
    results = samegraph.benchmark("mlp_small", backends=backend, batch_size=[4, 2], **QUICK)
    assert [(x.batch_size, x.status) for x in results.rows] == [(4, "out_of_memory"), (2, "ok")]
    assert results.ok
    assert "OOM" in str(results)


def test_a_later_fault_does_not_hide_a_mismatch():
    settings = {"mode": "infer", "rounds": 1, "device": "cpu"}
    (row,) = samegraph.benchmark("mlp_small", backends="onnxruntime+not-finite", **settings).rows
    assert row.status == "mismatch"
    assert "at node fc1/Gemm" in row.reason


def test_an_interruption_before_any_result_spares_the_old_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(round_timer, "run_round", interrupt)
    old = (ROOT / "tests/samples/results-format-1.json").read_text()
    (tmp_path / "r.json").write_text(old)
    backends = ["onnxruntime+exit", "onnxruntime"]
    with pytest.raises(KeyboardInterrupt):
        samegraph.benchmark(
            "mlp_small", backends=backends, no_verify=True, json=tmp_path / "r.json"
        )
    assert (tmp_path / "r.json").read_text() == old


def test_ctrl_c_ends_checks_that_run_side_by_side():
    backends = ",".join(["onnxruntime+hang-in-the-gate"] * 3)
    flags = ["--model", "mlp_small", "--backends", backends, "--mode", "infer", "--device", "cpu"]
    with running(*WITH_FAULTS, *flags) as parent:
        assert any("checking parity" in line for line in parent.stderr)
        parent.send_signal(signal.SIGINT)
        assert parent.wait(60) == 130
        assert parent.stdout.read() == ""  # no backend is blamed


def test_a_hang_ends_at_the_timeout():
    (row,) = run_beside_a_working_backend("hang", timeout=8)
    assert row.status == "timeout"
    assert "within 8 s" in row.reason


@pytest.mark.parametrize(("kills_counted", "status"), [(1, "out_of_memory"), (0, "crashed")])
def test_a_kill_is_for_memory_if_the_kernel_counted_one(monkeypatch, kills_counted, status):
    monkeypatch.setattr(process, "out_of_memory_kills", itertools.count(0, kills_counted).__next__)
    (row,) = run_beside_a_working_backend("killed")
    assert row.status == status


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_finished_work_is_kept_and_no_worker_is_left(ending, cache, tmp_path):
    def hangs():
        return sum("hanging" in log.read_text() for log in cache.glob("logs/*/*.log"))

    hangs_before = hangs()
    backends = "onnxruntime,onnxruntime+hang-in-training"
    flags = ["--backends", backends, "--no-verify", "--rounds", 1, "--json", tmp_path / "r.json"]
    with running(*WITH_FAULTS, "--model", "mlp_small", "--device", "cpu", *flags) as parent:
        wait_until(lambda: hangs() > hangs_before)
        children = psutil.Process(parent.pid).children(recursive=True)
        assert psutil.STATUS_STOPPED in [child.status() for child in children]
        parent.send_signal(ending)
        out, err = parent.communicate(timeout=60)
    wait_until(lambda: not any(map(is_alive, children)), seconds=10)
    kept = samegraph.load_results(tmp_path / "r.json")
    assert [(row.mode, row.status) for row in kept.rows] == [("infer", "ok")] * 2
    assert "Traceback" not in err
    if ending == signal.SIGINT:
        assert parent.returncode == 130
        assert kept.interrupted
        assert "inference" in out
