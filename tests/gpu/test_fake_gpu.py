"""The command on GPUs that a stand-in driver describes: builds, first kernels, memory and turns."""

import json
import os
import platform
import sys
from dataclasses import replace

import numpy as np
import pytest

from samegraph.backends.registry import find_backend
from samegraph.environments.builds import recipes_for
from samegraph.errors import Unsupported
from samegraph.execution.gpu_memory import Footprint, groups_that_fit
from samegraph.stats.ranking import faster_layout
from samegraph.system.devices import Device
from samegraph.worker import out_of_memory
from tests.support import fake_gpu
from tests.support.commands import BENCH, bench
from tests.support.datasets import random_images
from tests.support.fake_gpu import Gpu

WITH_FAKES = [sys.executable, "-m", "tests.support.fake_gpu.backend"]
QUICK = [
    "--model",
    "mlp_small",
    "--mode",
    "infer",
    "--batch-size",
    2,
    "--rounds",
    2,
    "--threads",
    1,
]
SMALL_GPU = Gpu("RTX 3070", gib=8)
EXCLUSIVE = Gpu("A100", 80, 40, mode="exclusive")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return fake_gpu.build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def on(driver):
    def command(gpu, *arguments, command=BENCH, variables=None, **further):
        settings = fake_gpu.variables(driver, gpu, **further) | (variables or {})
        return bench(*arguments, command=command, **settings)

    return command


@pytest.fixture
def results_on(on, driver, tmp_path):
    def results(gpu, *arguments, code=0, **further):
        (path := tmp_path / "results.json").unlink(missing_ok=True)
        done = on(gpu, *arguments, "--json", path, command=WITH_FAKES, **further)
        assert done.returncode == code, done.stdout + done.stderr
        assert not (driver / "processes" / "tuned without its workspace").exists()
        found = json.loads(path.read_text())
        return {row["label"]: row for row in found["results"]}, " ".join(found["warnings"]), done

    return results


@pytest.fixture
def nothing_installed(tmp_path):
    return {"SAMEGRAPH_ENVIRONMENTS": tmp_path / "environments"}


def chosen(backend, mode, capability, cuda):
    device = Device("cuda", "", 0, capability, cuda_version=cuda)
    try:
        return recipes_for(find_backend(backend).runners[mode].framework, device)[0].name
    except Unsupported as error:
        return str(error).partition("; give a build")[0]


@pytest.mark.parametrize(
    ("backend", "mode", "capability", "cuda", "expected"),
    [
        ("pytorch", "train", (8, 6), (13, 0), "pytorch"),
        ("pytorch", "train", (8, 6), (12, 2), "pytorch-cuda12"),
        ("pytorch", "train", (7, 0), (13, 0), "pytorch-cuda12"),
        ("keras+jax", "train", (7, 0), (13, 0), "jax-cuda12"),
        ("tensorflow", "train", (8, 9), (12, 4), "tensorflow-cuda12"),
        ("onnxruntime", "infer", (12, 0), (13, 0), "onnxruntime-cuda"),
        ("onnxruntime", "infer", (10, 0), (13, 0), "onnxruntime-cuda12"),
        ("onnxruntime", "train", (9, 0), (12, 2), "onnxruntime-training-cuda"),
        ("onnxruntime+tensorrt", "infer", (7, 5), (12, 2), "onnxruntime-tensorrt12"),
        ("pytorch@2.10", "train", (7, 0), (12, 2), "pytorch@2.10"),
        (
            *("pytorch@2.11", "train", (8, 0), (12, 8)),
            "torch==2.11.* needs a driver for CUDA 13, and this one ends at CUDA 12.8",
        ),
        (
            *("tensorflow", "train", (8, 0), (11, 4)),
            "tensorflow[and-cuda]==2.22.0 needs a driver for CUDA 12,"
            " and this one ends at CUDA 11.4",
        ),
        (
            *("mxnet", "train", (9, 0), (13, 0)),
            "mxnet-cu117==1.9.1 has no kernels for compute capability 9.0",
        ),
        (
            *("onnxruntime", "train", (12, 0), (13, 0)),
            "onnxruntime-training==1.19.2 has no kernels for compute capability 12.0",
        ),
    ],
)
def test_the_build_follows_the_driver_and_the_gpu(backend, mode, capability, cuda, expected):
    assert chosen(backend, mode, capability, cuda) == expected


@pytest.mark.parametrize(
    ("system", "machine", "kind", "unsupported"),
    [
        ("darwin", "arm64", "cpu", ["mxnet (infer)", "mxnet (train)"]),
        ("linux", "aarch64", "cpu", ["mxnet (infer)", "mxnet (train)", "onnxruntime (train)"]),
        (
            *("linux", "aarch64", "cuda"),
            [f"{x} ({mode})" for x in ("tensorflow", "mxnet") for mode in ("infer", "train")]
            + ["onnxruntime (train)"],
        ),
    ],
)
def test_what_has_no_wheel_for_arm_is_unsupported(monkeypatch, system, machine, kind, unsupported):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    refused = {}
    for name in ("pytorch", "tensorflow", "mxnet", "onnxruntime"):
        for mode, engine in find_backend(name).runners.items():
            try:
                recipes_for(engine.framework, Device(kind, ""))
            except Unsupported as error:
                refused[f"{name} ({mode})"] = str(error)
    assert list(refused) == unsupported
    assert all(f"build for {system} {machine}" in reason for reason in refused.values())


def test_gpus_are_found_and_numbered(on, nothing_installed):
    two = replace(EXCLUSIVE, cuda=12040, count=2)
    out = on(two, "doctor", "--device", "cuda:1", variables=nothing_installed).stdout
    assert "cuda:1 (A100)" in out
    assert "compute capability 8.0, 40 GiB, driver for CUDA 12.4, exclusive mode" in out
    assert "A run installs torch==2.10.0" in out
    assert "this machine has cuda:0, cuda:1" in on(two, *QUICK, "--device", "cuda:2").stderr
    refusal = on(Gpu(mode="prohibited"), *QUICK, "--device", "cuda:0")
    assert (refusal.returncode, "prohibited" in refusal.stderr) == (2, True)


def test_a_driver_that_does_not_start_is_named(on, results_on):
    reason = "CUDA error 803: system has unsupported display driver"
    refusal = on(Gpu(), *QUICK, "--device", "cuda:0", init_error=803)
    assert (refusal.returncode, reason in refusal.stderr) == (2, True)
    arguments = *QUICK, "--backends", "onnxruntime", "--no-verify"
    rows, warnings, _ = results_on(Gpu(), *arguments, init_error=803)
    assert (rows["onnxruntime"]["device"], reason in warnings) == ("cpu", True)
    assert "driver" not in results_on(Gpu(), *arguments, init_error=100)[1]


def test_what_cannot_run_is_refused_before_any_download(on, nothing_installed, tmp_path):
    arguments = "--model", "lenet", "--backends", "mxnet,tensorflow"
    done = on(Gpu("RTX 5090", 120, 32), *arguments, variables=nothing_installed)
    assert done.returncode == 1
    assert done.stderr.count("has no kernels for compute capability 12.0") == 2
    assert not (tmp_path / "environments").exists()


def test_an_unsupported_backend_is_announced_first(results_on):
    arguments = *QUICK, "--backends", "small,mxnet"
    rows, _, done = results_on(Gpu("H100", 90, 80), *arguments, code=1)
    assert done.stderr.startswith("mxnet is unsupported: mxnet-cu117==1.9.1 has no kernels")
    assert [row["status"] for row in rows.values()] == ["ok", "unsupported"]


def test_install_takes_the_target_from_its_flags():
    def install(*flags):
        return bench("install", "--device", "cuda", *flags)

    done = install("--backends", "mxnet", "--compute-capability", "9.0")
    assert (done.returncode, "no kernels for compute capability 9.0" in done.stdout) == (1, True)
    done = install("--backends", "jax", "--cuda-version", "11.8")
    assert (done.returncode, "needs a driver for CUDA 12" in done.stdout) == (1, True)
    assert install("--cuda-version", "580.65").returncode == 2


def test_doctor_runs_a_first_kernel(on):
    done = on(Gpu(), "doctor", "--backends", "small,no-kernels,wrong", command=WITH_FAKES)
    out = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert "small (infer): ready" in out
    assert "a first kernel fails on cuda (RuntimeError: no kernel image" in out
    assert "a first kernel gives wrong values on cuda" in out


def test_a_gpu_that_another_job_holds_is_not_a_broken_build(on, driver):
    (other_job := driver / "processes" / str(os.getpid())).write_text("0")
    try:
        done = on(EXCLUSIVE, *QUICK, "--backends", "small", "--no-verify", command=WITH_FAKES)
    finally:
        other_job.unlink()
    assert done.returncode == 1
    assert "another process holds the GPU" in " ".join(done.stdout.split())


def test_the_order_of_backends_changes_neither_tuning_nor_turns(results_on):
    """Beside `medium`, the workspace of `large` does not fit, though both programs do."""
    turns = []
    for order in ("medium,large,small", "large,small,medium"):
        rows, warnings, done = results_on(SMALL_GPU, *QUICK, "--backends", order)
        assert {row["parity"]["verdict"] for row in rows.values()} == {"pass"}
        assert "did not fit in memory together" in warnings
        steps = [x for x in done.stderr.splitlines() if "starting" in x or "Timing" in x]
        turns.append([step.split()[0] for step in steps[3:]])
    assert turns == [["large", "small", "Timing", "medium", "Timing"]] * 2


def test_workers_that_fit_share_their_rounds(results_on):
    _, warnings, done = results_on(Gpu(), *QUICK, "--backends", "medium,large,small")
    assert done.stderr.count("Timing") == 1
    assert "in turn" not in warnings


@pytest.mark.parametrize(
    ("gpu", "further", "reason"),
    [(EXCLUSIVE, {}, "exclusive mode"), (Gpu(), {"no_nvml": 1}, "NVML did not report")],
)
def test_workers_take_turns_where_sharing_is_not_known_to_work(results_on, gpu, further, reason):
    rows, warnings, _ = results_on(gpu, *QUICK, "--backends", "small,medium", **further)
    assert all(row["phases"]["inference"]["rank"] for row in rows.values())
    assert reason in warnings


@pytest.mark.parametrize("gpu", [EXCLUSIVE, SMALL_GPU], ids=["exclusive", "small"])
def test_the_fp32_check_of_a_narrow_precision_has_the_gpu_to_itself(results_on, gpu):
    arguments = *QUICK, "--backends", "pytorch-gpu", "--precision", "bf16", "--reverify"
    rows, _, _ = results_on(gpu, *arguments)
    assert rows["pytorch-gpu"]["parity"]["verdict"] == "pass"


def test_a_worker_that_fails_in_company_runs_again_alone(results_on):
    rows, _, _ = results_on(SMALL_GPU, *QUICK, "--backends", "unsharing,small,huge", code=1)
    assert [row["status"] for row in rows.values()] == ["ok", "ok", "out_of_memory"]


def test_a_row_that_ran_partly_on_the_cpu_is_not_ranked(results_on):
    rows, warnings, done = results_on(Gpu(), *QUICK, "--backends", "offloading,small")
    apart, ranked = (rows[name]["phases"]["inference"] for name in ("offloading", "small"))
    assert (apart["rank"], apart["ratio"], ranked["baseline"]) == (None, None, "small")
    assert rows["offloading"]["cpu_operators"] == ["MaxPoolGrad"]
    assert "ran MaxPoolGrad on the CPU" in warnings
    assert "NOT RANKED: partly on the CPU" in done.stdout


def test_throttling_during_the_rounds_is_reported(results_on):
    rows, warnings, _ = results_on(Gpu(), *QUICK, "--backends", "small", throttle_bits=0x25)
    assert rows["small"]["throttled_by"] == ["power cap", "heat"]
    assert "throttled under small: power cap, heat" in warnings


def test_training_and_its_tests_take_turns_where_they_cannot_share(results_on, tmp_path):
    images, labels = random_images(320, (28, 28), 10)
    np.savez(tmp_path / "noise.npz", x=images, y=labels)
    arguments = ["train", "--model", "lenet", "--dataset", tmp_path / "noise.npz", "--threads", 1]
    arguments += ["--backends", "medium", "--optimizer", "adam", "--batch-size", 16]
    arguments += ["--steps", 6, "--eval-every", 3, "--checkpoint-dir"]
    runs = [results_on(gpu, *arguments, tmp_path / gpu.name) for gpu in (Gpu(), EXCLUSIVE)]
    # These backends take as much memory for each small program of the gate as for the whole.
    runs.append(results_on(Gpu(gib=5), *arguments, tmp_path / "small", "--no-verify"))
    shared, *apart = (rows["medium"] for rows, _, _ in runs)
    assert ["took turns" in warnings for _, warnings, _ in runs] == [False, True, True]
    for row in apart:
        assert row["training"]["losses"] == shared["training"]["losses"]
        assert row["test"]["loss"] == shared["test"]["loss"]


def test_one_workspace_is_budgeted_beside_what_all_hold():
    footprints = {"a": Footprint(3, 6, 10), "b": Footprint(3, 6, 10), "c": Footprint(1, 1, 10)}
    assert groups_that_fit([], footprints | {"d": None}) == [["a", "b"], ["c"], ["d"]]


def test_on_a_gpu_a_near_tie_goes_to_the_usual_layout():
    formats = ["nchw", "nhwc"]
    assert faster_layout(formats, {"nchw": 10.2, "nhwc": 10}, on_cpu=False) == "nchw"
    assert faster_layout(formats, {"nchw": 10.4, "nhwc": 10}, on_cpu=False) == "nhwc"
    assert faster_layout(formats, {"nchw": 10.2, "nhwc": 10}, on_cpu=True) == "nhwc"


@pytest.mark.parametrize(
    ("message", "with_room", "when_full"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes", True, True),
        ("failed to create cublas handle: CUDA_ERROR_OUT_OF_MEMORY", True, True),
        ("Available memory of 0 is smaller than requested bytes of 256", True, True),
        ("FIND was unable to find an engine to execute this computation", False, True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", False, True),
        ("CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", False, True),
        ("No algorithm worked!", False, True),
        ("DNN library initialization failed. Look at the errors above", False, True),
        ("an illegal memory access was encountered", False, False),
    ],
)
def test_errors_of_a_full_gpu(monkeypatch, message, with_room, when_full):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for share, expected in ((0.5, with_room), (0.01, when_full)):
        monkeypatch.setattr(out_of_memory, "free_share", lambda share=share: share)
        assert out_of_memory.is_out_of_memory(RuntimeError(message)) == expected
