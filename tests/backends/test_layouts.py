"""`--data-format`, and the heap that timed workers keep."""

import json
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest

import samegraph
from samegraph.config.settings import Target
from samegraph.worker import programs
from samegraph.worker.timing import layouts
from samegraph.worker.timing.heap import is_adjustable
from tests.support.commands import ROOT

QUICK = {"mode": "infer", "rounds": 1, "device": "cpu"}


@pytest.fixture
def make(monkeypatch):
    """Builds programs whose steps take `step_ms` on a fake clock."""
    monkeypatch.setattr(layouts, "time_block", lambda runner, *_, **__: {"inference": [runner.ms]})
    monkeypatch.setattr(layouts, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(layouts, "release_freed_memory", lambda: None)

    def build(name):
        build.made.append(name)
        graph, program = SimpleNamespace(training=False), SimpleNamespace(data_format=name)
        runner = SimpleNamespace(graph=graph, program=program, ms=build.step_ms[name], caveat=None)
        runner.release_cached_memory = partial(build.events.append, "released")
        build.events.append(name)
        builder = SimpleNamespace(target=Target(build.device, data_format=name))
        seconds = {"first_call": len(build.made)}
        return programs.BuiltProgram(builder, SimpleNamespace(runner=runner), runner, seconds)

    build.made, build.events, build.device = [], [], "cpu"
    return build


@pytest.mark.parametrize(
    ("step_ms", "free_bytes", "winner", "made"),
    [
        ({"nhwc": 1, "nchw": 2}, 2**50, "nhwc", ["nhwc", "nchw"]),
        ({"nhwc": 2, "nchw": 1}, 2**50, "nchw", ["nhwc", "nchw"]),
        ({"nhwc": 1, "nchw": 2}, 0, "nhwc", ["nhwc", "nchw", "nhwc"]),
    ],
)
def test_the_faster_layout_is_kept(make, step_ms, free_bytes, winner, made):
    make.step_ms = step_ms
    ready, times = programs.fastest(["nhwc", "nchw"], make, free_bytes)
    assert (ready.builder.target.data_format, times, make.made) == (winner, step_ms, made)


def test_a_slow_spell_does_not_unseat_the_usual_layout(make, monkeypatch):
    make.step_ms = {"nhwc": iter([9] * 5 + [1] * 9), "nchw": iter([2] * 14)}
    monkeypatch.setattr(layouts, "time_block", lambda x, *_, **__: {"inference": [next(x.ms)]})
    assert programs.fastest(["nhwc", "nchw"], make, 2**50)[1] == {"nhwc": 1, "nchw": 2}


@pytest.mark.parametrize("free_bytes", [0, 2**50])
def test_a_second_layout_that_fails_does_not_cost_the_first(make, free_bytes):
    make.step_ms = {"nhwc": 1}
    ready, _ = programs.fastest(["nhwc", "nchw"], make, free_bytes)
    assert ready.builder.target.data_format == "nhwc"


def test_on_a_gpu_each_layout_is_built_alone_and_the_first_builds_time_is_kept(make):
    make.step_ms, make.device = {"nchw": 1, "nhwc": 2}, "cuda"
    ready, _ = programs.fastest(["nchw", "nhwc"], make, 2**50)
    assert make.events == ["nchw", "released", "nhwc", "released", "nchw"]
    assert ready.seconds == {"first_call": 1}


def test_auto_races_once_and_then_times_and_verifies_the_winner(cache):
    (raced,) = samegraph.benchmark("lenet", backends="pytorch", batch_size=6, **QUICK).rows
    assert raced.data_format == min(raced.data_format_ms, key=raced.data_format_ms.get)
    (trial,) = (
        file
        for file in (cache / "layouts").iterdir()
        if json.loads(file.read_text()) == raced.data_format_ms
    )
    (loser,) = {"nchw", "nhwc"} - {raced.data_format}
    trial.write_text(json.dumps({loser: 1, raced.data_format: 3}))
    results = samegraph.benchmark("lenet", backends="pytorch", batch_size=6, **QUICK)
    (row,) = results.rows
    assert (row.data_format, row.parity.verdict, row.parity.cached) == (loser, "pass", False)
    assert f"{raced.data_format} took 3.00x" in results.text(details=True)


def test_a_layout_that_a_backend_lacks_is_refused_only_for_images():
    options = QUICK | {"backends": "mxnet", "data_format": "NHWC", "no_verify": True}
    images, vectors = samegraph.benchmark(["lenet", "mlp_small"], **options).rows
    assert (images.status, images.reason) == ("unsupported", "on cpu it has no nhwc, only nchw")
    assert vectors.status == "ok"


FAULTS_OF_A_STEP = """
import resource
from samegraph.worker.timing import heap
for setting in (heap.keep_freed_memory, heap.release_freed_memory):
    setting()
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * 100_000_000
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(not is_adjustable(), reason="the allocator is not glibc's as it comes")
def test_a_timed_step_does_not_fault_its_memory_in_again():
    printed = subprocess.check_output([sys.executable, "-c", FAULTS_OF_A_STEP], cwd=ROOT)
    keeping, releasing = map(int, printed.split())
    assert keeping < 10 < releasing
