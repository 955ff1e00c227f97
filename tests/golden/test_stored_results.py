"""What each command stores as JSON, CSV and checkpoints, and that `--resume` takes it up again."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors import safe_open

from samegraph.cli.main import main
from tests.golden.expected_files import EXPECTED, expected_json, expected_text

SAMPLES = Path(__file__).parent.parent / "samples"
SHARED = "--model net.onnx --backends onnxruntime --device cpu --threads 1"
RUNS = {
    "run": "run --batch-size 2,4 --rounds 1 --optimizer adam --weight-decay 0.01 --clip-norm 2",
    "memory": "run --mode infer --rounds 6 --no-verify --memory-limit 4GB --num-batches 12",
    "replicas": "run --mode infer --rounds 1 --replicas 2 --memory --no-verify --seed 3",
    "verify": "verify --mode infer --shape x=3x6",
    "latency": "latency --rounds 6 --transfers --scenario offline --duration 0.1 --no-verify",
    "profile": "profile --mode infer --rounds 1 --repeats 2 --no-verify",
    "train": "train --dataset points.npz --batch-size 10 --steps 6 --eval-every 3"
    " --optimizer adam --checkpoint-dir saved --no-verify",
    "evaluate": "evaluate --dataset points.npz --batch-size 10 --eval-samples 8 --no-verify",
}
# These vary with the machine, the clock or a framework's release, so only their type is compared.
MEASURED = {
    *("version", "samples_ms", "trials", "kernels", "node_shares", "warnings", "logs"),
    *("throttled_periods", "cached", "valid", "steps"),
    *("idle_bytes", "host_bytes", "host_loading_bytes"),
}
OF_THE_MACHINE = ("CPU", "cores", "GiB of memory", "instruction sets", "onnxruntime release")


def masked(value, key=None):
    """A copy in which each measured value is replaced by the name of its type."""
    if key == "cells":
        return value
    if key in ("p50", "p90", "p95", "p99", "energy"):  # null on some machines
        return "optional"
    if key in MEASURED or isinstance(value, float):
        return type(value).__name__
    if isinstance(value, dict):
        return {name: masked(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return value


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working folder with a model and a data set whose bytes never change."""
    monkeypatch.chdir(tmp_path)
    weights = {"w": (np.arange(30, dtype=np.float32).reshape(5, 6) % 7 - 3) / 8}
    weights["b"] = np.arange(5, dtype=np.float32) / 4
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "w", "b"], ["y"], name="dense", transB=1)],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 6])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 5])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "net.onnx")
    points = (np.arange(600, dtype=np.float32).reshape(100, 6) * 37 % 101) / 64
    np.savez(
        "points.npz",
        x_train=points[:80],
        y_train=np.arange(80) % 5,
        x_test=points[80:],
        y_test=np.arange(20) % 5,
    )
    return tmp_path


def read_json(path, folder):
    text = Path(path).read_text().replace(f"{folder}/", "")
    return json.loads(text)


@pytest.mark.parametrize("name", RUNS)
def test_a_command_stores_what_it_did_and_resumes_from_that(folder, name):
    command = f"{RUNS[name]} {SHARED} --json out.json".split()
    assert main(command) == 0
    actual = read_json("out.json", folder)
    environment = actual.pop("environment")
    cell_keys = {key: f"cell {number}" for number, key in enumerate(actual["cells"])}
    if "--dataset" in command:  # the key covers the data's absolute path
        for key, number in cell_keys.items():
            actual = json.loads(json.dumps(actual).replace(key, number))
    for row in actual["results"]:
        for phase in row["phases"].values() if "phases" in row else ():
            phase["samples_ms"] = [samples[:1] for samples in phase["samples_ms"]]
        if row["scenario"]:
            row["scenario"]["logs"] = "logs"
    actual["warnings"] = []
    expected = expected_json(f"{name}.json", actual)
    assert masked(actual) == masked(expected)
    machine = sorted(environment)
    assert machine == expected_json("environment.json", machine)

    if name == "train":
        check_checkpoint("saved/onnxruntime.safetensors")
        shutil.rmtree("saved")
    for stored, fresh in zip(expected["results"], actual["results"], strict=True):
        stored["version"] = fresh["version"]
    Path("out.json").write_text(json.dumps(expected | {"environment": environment}))
    assert main([*command, "--resume"]) == 0
    resumed = read_json("out.json", folder)
    assert resumed["runs"] == 1
    for row in (*resumed["results"], *expected["results"]):
        del row["cell"]
    assert resumed["results"] == expected["results"]
    assert main([*command, "--resume", "--seed", "1"]) == 2


def check_checkpoint(path):
    with safe_open(path, "numpy") as file:
        metadata = json.loads(file.metadata()["samegraph"])
        actual = {"tensors": sorted(file.keys()), "keys": sorted(file.metadata())}
    settings = metadata.pop("settings")
    actual["settings"] = settings | {name: name in settings for name in OF_THE_MACHINE}
    actual["settings"]["variables"] = "variables" in settings
    actual["metadata"] = masked(metadata)
    assert actual == expected_json("checkpoint.json", actual)


@pytest.mark.parametrize("name", RUNS)
def test_stored_results_give_the_same_csv(tmp_path, name):
    stored = json.loads((EXPECTED / f"{name}.json").read_text())
    (tmp_path / "in.json").write_text(json.dumps(stored | {"environment": {"cpu": "A CPU"}}))
    assert_same_csv(tmp_path / "in.json", tmp_path, f"{name}.csv")


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("results-*.json")), ids=lambda x: x.stem)
def test_released_results_give_the_same_csv(tmp_path, sample):
    assert_same_csv(sample, tmp_path, f"{sample.stem}.csv")


def assert_same_csv(results, folder, name):
    assert main(["report", str(results), "--csv", str(folder / "out.csv")]) == 0
    actual = (folder / "out.csv").read_bytes().decode()
    expected = expected_text(name, actual)
    assert list(csv.reader(actual.splitlines())) == list(csv.reader(expected.splitlines()))
