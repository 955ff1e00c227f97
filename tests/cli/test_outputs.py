"""No command replaces or deletes a file that is not its own."""

import codecs
import csv
import errno
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import samegraph
from samegraph.execution import round_timer
from samegraph.reports.appending import append_lines
from tests.support.commands import BENCH, ROOT, bench, running, wait_until
from tests.support.models.networks import Network
from tests.support.projects import (
    SAMPLES,
    TIMED,
    UNVERIFIED,
    assert_refused,
    command,
    files_here,
    save_points,
    save_with_external_data,
    stored,
    succeeds,
    two_layers,
)

RUN = f"--model net.onnx {TIMED}"


@pytest.fixture(autouse=True)
def models(project):
    save_with_external_data(two_layers(), "net.onnx")
    Network(4).classify().save("other.onnx")
    for name in ("a.json", "b.json"):
        shutil.copyfile(SAMPLES / "results-format-1-sweep.json", name)


@pytest.mark.parametrize(
    "line",
    [
        f"{RUN} --json net.onnx.data",
        f"{RUN} --html net.onnx",
        "export --model net.onnx --output net.onnx.data",
        "verify --model other.onnx --against net.onnx --csv net.onnx.data",
        "report a.json --markdown a.json",
    ],
)
def test_nothing_that_the_run_reads_is_replaced(line):
    assert_refused(line, "is one of the files to read")


def test_the_checkpoint_that_is_resumed_is_not_replaced():
    save_points()
    train = f"train --model net.onnx --dataset points.npz {UNVERIFIED} --checkpoint-dir ."
    shutil.copyfile(SAMPLES / "checkpoint-format-1-held-out.safetensors", "onnxruntime.safetensors")
    assert_refused(f"{train} --json onnxruntime.safetensors", "exists, and is not results")


@pytest.mark.parametrize(
    "line",
    [
        "report --markdown a.json b.json",
        "report --html a.json b.json",
        f"{RUN} --json other.onnx",
        f"{RUN} --csv a.json",
        "export --model net.onnx --output a.json",
    ],
)
def test_a_file_of_another_kind_is_not_replaced(line):
    assert_refused(line, "exists, and is not")


def test_a_read_only_file_is_not_replaced():
    Path("a.json").chmod(0o444)
    assert_refused(f"{RUN} --json a.json", "is read-only")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("export --model net.onnx --output net.tflite", "it writes ONNX, not .tflite"),
        ("report a.json --svg plot.png", "it writes SVG, not .png"),
    ],
)
def test_a_name_that_promises_another_format(line, words):
    assert_refused(line, words)


def test_unfinished_and_accumulated_results_are_not_replaced(monkeypatch):
    sweep, run_round = f"{RUN} --batch-size 1,2 --json r.json", round_timer.run_round

    def interrupted_at_two(group, *rest):
        if group[0].row.batch_size == 2:
            raise KeyboardInterrupt
        run_round(group, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(round_timer, "run_round", interrupted_at_two)
        assert command(sweep).code == 130
    assert_refused(sweep, "holds an unfinished run; add --resume")
    succeeds(f"{sweep} --resume")
    assert_refused(sweep, "holds the cells of 2 runs")


def test_a_sweep_with_a_failed_model_is_unfinished_too():
    Path("empty.onnx").touch()
    assert command(f"{RUN} --model empty.onnx --json r.json").code == 2
    assert_refused(f"{RUN} --json r.json", "holds an unfinished run")


def test_csv_does_not_replace_a_history():
    succeeds(f"{RUN} --csv-file history.csv")
    assert_refused(f"{RUN} --csv history.csv", "add to it with --csv-file")
    Path("old.csv").write_text("model,backend,date\nm,b,2026-01-01\nm,b,2026-01-02\n")
    assert_refused("report a.json --csv old.csv", "holds the lines of earlier runs")
    Path("noted.csv").write_text("model,backend,my note\nm,b,slow\n")
    assert_refused("report a.json --csv noted.csv", "a column of its own, 'my note'")


OUTPUT_FLAGS = {
    f"{RUN}": ["json", "csv", "csv-file", "html"],
    "profile --model net.onnx --backends onnxruntime --mode infer --rounds 1 --no-verify": [
        "trace"
    ],
    "report a.json": ["html", "markdown", "csv", "svg"],
    "export --model net.onnx": ["output"],
    "export --model other.onnx": ["output"],
}


def test_whatever_the_command_a_file_changes_only_under_its_own_flag():
    """Seeded commands, flags and files, without suffixes that would give their kinds away."""
    succeeds(f"{RUN} --json json --csv csv --csv-file csv-file --html html")
    succeeds(f"{[*OUTPUT_FLAGS][1]} --trace trace")
    succeeds("report a.json --markdown markdown --svg svg")
    succeeds("export --model other.onnx --output output")
    kinds = {name: {name} for flags in OUTPUT_FLAGS.values() for name in flags}
    kinds["csv"].add("csv-file")
    Path("unfinished").write_text(json.dumps(stored("a.json") | {"interrupted": True}))
    strangers = {
        "notes": b"# My notes\n",
        "page": b"<!DOCTYPE html><title>Mine</title>",
        "table": b"name,age\nx,1\n",
        "config": b'{"format": 1}',
        "drawing": b'<svg xmlns="http://www.w3.org/2000/svg"></svg>',
        "timeline": b'{"traceEvents": []}',
        "noise": random.Random(0).randbytes(300),
    }
    for name, content in strangers.items():
        Path(name).write_bytes(content)
    save_file({"w": np.zeros(3)}, "weights")
    Path("link").symlink_to("net.onnx.data")
    os.link("notes", "hard-link")
    before, draw, replaced = files_here(), random.Random(0), set()
    kinds |= {"a.json": {"json"}, "b.json": {"json"}, "other.onnx": {"output"}}
    kinds["net.onnx"] = {"output"}
    for _ in range(200):
        line = draw.choice(list(OUTPUT_FLAGS))
        flags = draw.sample(
            OUTPUT_FLAGS[line], draw.choice([1, 1, min(2, len(OUTPUT_FLAGS[line]))])
        )
        given = {draw.choice([flag, *draw.sample(sorted(before), 3)]): flag for flag in flags}
        typed = " ".join(f"--{flag} {name}" for name, flag in given.items())
        done, after = command(f"{line} {typed}"), files_here()
        for name in (name for name in before if after.get(name) != before[name]):
            assert given.get(name) in kinds.get(name, ()), f"{line} {typed} changed {name}"
            assert name not in line.split()
            assert done.code == 0
            replaced.add(given[name])
            Path(name).write_bytes(before[name])
    assert replaced >= {"json", "csv", "csv-file", "html", "output"}


def test_old_logs_are_deleted_only_if_they_are_ours(project, monkeypatch):
    monkeypatch.setenv("SAMEGRAPH_CACHE", ".")
    command("doctor --backends caffe --device cpu")
    (ours,) = Path("logs").iterdir()
    for folder in ("logs/experiment", "scratch/work"):
        Path(folder).mkdir(parents=True)
        Path(folder, "claim").touch()
    for folder in (ours, "logs/experiment"):
        os.utime(folder, (0, 0))
    command("export --model other.onnx --output copy.onnx")
    assert Path("logs/experiment/claim").exists()
    assert Path("scratch/work/claim").exists()
    assert not ours.exists()


def test_doctor_removes_only_its_own_environments(monkeypatch):
    monkeypatch.setenv("SAMEGRAPH_ENVIRONMENTS", ".")
    Path("mine-0123456789abcdef").mkdir()
    for words in ("outdated", "all"):
        succeeds(f"doctor --remove {words}")
    assert Path("mine-0123456789abcdef").exists()


def test_a_users_venv_outlives_failed_set_ups(tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "samegraph", clone / "samegraph")
    for name in ("bench.py", "pyproject.toml"):
        shutil.copy(ROOT / name, clone)
    bench("-m", "venv", "--without-pip", clone / ".venv", command=[sys.executable])
    (clone / ".venv/requirements.txt").write_text("mine")
    before = sorted((clone / ".venv").rglob("*"))
    for _ in range(2):
        done = bench(
            "list",
            command=[clone / ".venv/bin/python", "-B", "bench.py"],
            cwd=clone,
            PIP_NO_INDEX=1,
        )
        assert (done.returncode, "could not set up" in done.stderr) == (2, True)
    assert sorted((clone / ".venv").rglob("*")) == before
    assert (clone / ".venv/requirements.txt").read_text() == "mine"


def test_a_full_disk_costs_only_that_file_and_names_it(monkeypatch):
    Path("full").mkdir()
    fsync = os.fsync

    def fail_in_that_folder(descriptor):
        if "/full/" in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_in_that_folder)
    done = command(f"{RUN} --batch-size 1,2 --json full/r.json --csv r.csv --html r.html")
    assert done.code == 1
    assert f"cannot write {Path('full/r.json').resolve()}: No space left on device" in done.said
    assert len(Path("r.csv").read_text().splitlines()) == 3
    assert Path("r.html").exists()


def test_a_full_cache_is_named():
    network = Network(300)
    network.add("MatMul", network.weight(300, 300)).save("wide.onnx")
    limited = ["sh", "-c", 'ulimit -f 200; exec "$@"', "sh", *BENCH]
    done = bench("--model", "wide.onnx", *TIMED.split(), command=limited, cwd=Path.cwd())
    assert done.returncode == 1
    assert "cannot write" in done.stderr
    assert ".npy: File too large" in done.stderr


def test_a_truncated_cached_tensor_is_made_again(cache, warm_reference):
    line = f"--model mlp_small {TIMED} --seed 41"
    succeeds(f"{line} --batch-size 1")
    newest = max((cache / "models").iterdir(), key=lambda folder: folder.stat().st_mtime)
    os.truncate(max(newest.glob("tensors/*"), key=lambda file: file.stat().st_size), 500)
    succeeds(f"{line} --batch-size 3")


def test_sigterm_prints_and_saves_what_is_finished(project):
    flags = f"--model {project}/net.onnx {TIMED} --batch-size {','.join(map(str, range(1, 99)))}"
    files = "--json", project / "r.json", "--html", project / "r.html"
    with running(*BENCH, *flags.split(), *files) as process:
        wait_until(Path("r.json").exists)
        process.send_signal(signal.SIGTERM)
        out, _ = process.communicate(timeout=120)
    assert (process.returncode, "Interrupted" in out) == (130, True)
    assert f"batch {samegraph.load_results('r.json').rows[-1].batch_size}" in out
    assert "Interrupted" in Path("r.html").read_text()


def test_json_goes_to_standard_output_alone(project):
    done = bench(*RUN.split(), "--batch-size=1,2", "--json=/dev/stdout", cwd=project)
    assert done.returncode == 0, done.stderr
    assert [row["batch_size"] for row in json.loads(done.stdout)["results"]] == [1, 2]
    assert "inference, batch 2" in done.stderr


@pytest.mark.parametrize("top", ["", "sep=;\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding", "note"),
    [
        (b"", "cp1252", "café \N{EN DASH} 5 €"),
        (b"", "mac-roman", "café"),
        (b"", "cp1251", "быстро"),
        (b"", "shift-jis", "速い、表"),
        (b"", "utf-8", "café"),
        (codecs.BOM_UTF8, "utf-8", "café"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "café"),
    ],
)
def test_a_table_from_excel_is_added_to_as_it_was_saved(top, mark, encoding, note):
    text = f'{top}model;backend;note\r\na;b;"{note}\r\n2"\r\n'
    Path("all.csv").write_bytes(mark + text.encode(encoding))
    append_lines([{"model": "c", "backend": "d"}], Path("all.csv"))
    assert Path("all.csv").read_bytes() == mark + f"{text}c;d;\r\n".encode(encoding)


def test_an_accent_in_a_new_line_of_an_excel_table():
    Path("net.onnx").rename("réseau.onnx")
    Path("all.csv").write_text("model,backend\ncafé,b\n", "cp1252")
    succeeds(f"--model réseau.onnx {TIMED} --csv-file all.csv")
    with Path("all.csv").open(encoding="cp1252", newline="") as file:
        assert [line["model"] for line in csv.DictReader(file)] == ["café", "réseau.onnx"]
