"""Headings and messages say what was really run, and what is really wrong."""

from pathlib import Path

import numpy as np
import pytest

from samegraph.execution import round_timer
from samegraph.results.files import write_json
from samegraph.results.records import Parity
from samegraph.system import limits
from tests.support.models.networks import normal, parsed
from tests.support.projects import TIMED, assert_refused, command, stored, succeeds, two_layers
from tests.support.rows import cell, results, row

pytestmark = pytest.mark.usefixtures("project")


def test_rows_that_differ_in_seed_or_inputs_are_labelled():
    two_layers().save("net.onnx")
    np.save("mine.npy", normal(2, 6))
    Path("s.toml").write_text("[[sweep]]\n[[sweep]]\nseed = 1\n[[sweep]]\ninputs = 'mine.npy'")
    lines = succeeds(f"--model net.onnx {TIMED} --study s.toml").out.splitlines()
    assert [line for line in lines if line.startswith("inference")] == [
        "inference, seed 0",
        "inference, seed 1",
        "inference, inputs mine.npy, seed 0",
    ]


def test_a_row_stands_under_its_own_batch_size():
    rows = [row("b", batch_size=size, cell=str(n)) for n, size in enumerate((1, 2, 1))]
    assert [x for x in str(results(rows)).splitlines() if x.startswith("batch")] == [
        "batch 1",
        "batch 2",
        "batch 1 #2",
    ]


def test_one_unverified_model_does_not_mark_the_whole_page():
    rows = cell({"b": 1}, model="sound") + cell({"b": 1}, model="opaque")
    rows[1].parity = Parity(detail="there is no reference")
    write_json(results(rows), Path("r.json"))
    succeeds("report r.json --html r.html")
    page = Path("r.html").read_text()
    assert page.index("UNVERIFIED") > page.index(">opaque</h3>")


@pytest.mark.parametrize(
    ("body", "weights", "precision"),
    [
        (
            "v = DequantizeLinear(w, s) y = MatMul(x, v)",
            {"w": np.ones((4, 4), np.int8), "s": np.float32(0.1)},
            "int8",
        ),
        (
            "h = Cast <to = 10> (x) z = MatMul(h, w) y = Cast <to = 1> (z)",
            {"w": np.ones((4, 4), np.float16)},
            "fp16",
        ),
    ],
)
def test_a_file_is_headed_by_its_own_precision(body, weights, precision):
    parsed("net.onnx", f"g (float[2, 4] x) => (float[2, 4] y) {{ {body} }}", **weights)
    assert succeeds(f"--model net.onnx {TIMED}").out.splitlines()[0].endswith(precision)


def test_hyper_threads_are_not_cores(monkeypatch, project):
    for number in range(8):
        (folder := project / f"cpu{number}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}")
    monkeypatch.setattr(limits, "_CPUS", project, raising=False)
    monkeypatch.setattr(limits, "_MEMBERSHIP", project / "none")
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    assert limits.usable_cores() == 4


def test_throttling_by_a_quota_is_recorded(monkeypatch, project):
    Path("membership").write_text("0::/")
    Path("cpu.max").write_text("150000 100000")
    Path("cpu.stat").write_text("nr_throttled 5\n")
    monkeypatch.setattr(limits, "_CGROUPS", project)
    monkeypatch.setattr(limits, "_MEMBERSHIP", project / "membership")
    run_round = round_timer.run_round

    def throttled(*arguments):
        Path("cpu.stat").write_text("nr_throttled 12\n")
        run_round(*arguments)

    monkeypatch.setattr(round_timer, "run_round", throttled)
    two_layers().save("net.onnx")
    assert "The CPU quota paused" in succeeds(f"--model net.onnx {TIMED} --json r.json").said
    assert stored()["environment"]["cpu_quota"] == 1.5
    assert stored()["results"][0]["throttled_periods"] == 7


def test_compare_pairs_models_whose_names_differ():
    for name in ("old", "new"):
        write_json(results(cell({"b": 1}, model=f"{name}.onnx")), Path(f"{name}.json"))
    done = command("compare old.json new.json")
    assert (done.code, "+0.0%" in done.out) == (0, True)


@pytest.mark.parametrize("how", ["input", "reshape", "unsqueeze", "recording"])
def test_too_many_axes_names_the_limit(how):
    bodies = {"reshape": "Reshape(x, s)", "unsqueeze": "Unsqueeze(x, a)"}
    shape = ",".join("1" * (17 if how == "input" else 1))
    weights = {"s": np.ones(17, np.int64), "a": np.arange(16)}
    text = f"g (float[{shape}] x) => (float[] y) {{ y = {bodies.get(how, 'Relu(x)')} }}"
    parsed("net.onnx", text, **weights)
    np.save("x.npy", np.ones((1,) * (17 if how == "recording" else 1)))
    flags = "--inputs x.npy" if how == "recording" else ""
    assert_refused(f"--model net.onnx {TIMED} {flags}", "17 axes, and the limit is 16")


def test_tolerance_is_not_taken_for_pretrained():
    assert_refused("verify --model lenet --tolerance 1e-3", "there is no tolerance to set")
    assert_refused("verify --model lenet --warnings", "see --help")
