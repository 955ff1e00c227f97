"""Engine options: their syntax, their way to every worker, and their effect on the frameworks."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import samegraph
from samegraph import extending
from samegraph.backends.catalogue import BACKENDS
from samegraph.cli.main import main
from samegraph.errors import Unsupported
from samegraph.reports.appending import append_lines
from samegraph.reports.spreadsheet import csv_lines
from samegraph.study.backend_selection import choose_backends
from samegraph.system.devices import Device
from samegraph.training.checkpoint_manager import CheckpointManager, earlier_checkpoints
from samegraph.training.checkpoints import CheckpointMetadata
from samegraph.worker.timing.clock import time_block
from tests.support.commands import ROOT
from tests.support.models.networks import Network

# ONNX Runtime, with an option that spoils its outputs. Each worker logs the options that it got.
RECORDING_WORKER = """
import json
from pathlib import Path

from samegraph.plugins import load_plugin

runner = load_plugin("runners.onnxruntime.runner")
convert = load_plugin("converters.onnxruntime").convert


def configure(target):
    with Path(__file__).with_name("options.jsonl").open("a") as log:
        print(json.dumps(target.engine_options), file=log)
    return runner.configure(target)


class create(runner.InferenceRunner):
    def outputs(self):
        offset = self.target.engine_options["outputs"] == "wrong"
        return {name: array + offset for name, array in super().outputs().items()}
"""


def dense():
    network = Network(8)
    return network.add("Gemm", network.weight(8, 8), network.weight(8)).add("Relu")


@pytest.fixture(scope="module")
def small(lab):
    return lab.specimen(dense())


@pytest.fixture
def model(project):
    return dense().save(project / "net.onnx")


def test_labels_have_the_given_options_in_one_spelling_and_order():
    typed = (
        "ONNXRuntime:Spinning=OFF:optimisation=basic,onnxruntime:optimization=basic:spinning=off",
        "pytorch@2.9+compile:mode=max_autotune,all",
    )
    assert [backend.label for backend in choose_backends(typed)] == [
        "onnxruntime:optimization=basic:spinning=off",
        "onnxruntime:optimization=basic:spinning=off#2",
        "pytorch@2.9+compile:mode=max-autotune",
        *("pytorch", "tensorflow", "mxnet", "onnxruntime"),
    ]


@pytest.mark.parametrize(
    ("device", "provider"), [("cpu", "cpu"), ("cuda", "cuda"), ("mps", "coreml")]
)
def test_defaults_follow_the_device(device, provider):
    (backend,) = choose_backends(("onnxruntime:spinning=off",))
    expected = {"optimization": "all", "spinning": "off", "provider": provider}
    expected["x64quantprecision"] = "off"
    assert backend.engine_options("infer", Device(device, "")) == expected


def test_an_option_for_inference_leaves_training_out():
    both, one = choose_backends(("onnxruntime:spinning=off,onnxruntime:provider=cpu",))
    assert list(both.definition.runners) == ["infer", "train"]
    assert list(one.definition.runners) == ["infer"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run onnxruntime:spining=off", "'spinning'? Choose from optimization, spinning, provider"),
        ("run onnxruntime:optimization=3", "choose from all, extended, basic, off"),
        ("run onnxruntime:spinning", "write spinning=VALUE, with one of on, off"),
        ("run onnxruntime:", "'' is no option of onnxruntime"),
        ("run onnxruntime:optimization=off:optimisation=off", "optimization is given twice"),
        ("run onnxruntime:optimization=off,spinning=off", "put a colon before each option"),
        ("run pytorch:mode=default", "pytorch has no options"),
        ("run all:spinning=off", "`all` takes no options"),
        ("run onnxruntime:provider=cuda", "needs --device cuda; on cpu, choose from cpu, openvino"),
        ("run pytorch+compile:mode=reduce-overhead", "needs --device cuda"),
        ("latency openvino:hint=throughput", "cannot be used with the latency command"),
        ("run openvino:hint=throughput --replicas 2", "cannot be used with replicas"),
    ],
)
def test_a_bad_option_is_a_usage_error(capsys, arguments, message):
    command, *rest = arguments.split()
    shared = ["--model", "lenet", "--device", "cpu", "--dry-run"]
    assert main([command, *shared, "--backends", *rest]) == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_the_options_are_listed(capsys):
    assert main(["list", "backends"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^openvino\n  hint +latency, throughput$", out, re.M)
    assert re.search(r"^  provider \(infer\) +on cpu: cpu, .*\n +on cuda: cuda$", out, re.M)


@pytest.mark.parametrize(
    ("mode", "options", "level", "spinning"),
    [
        ("infer", {}, "ORT_ENABLE_ALL", "1"),
        ("infer", {"optimization": "extended", "spinning": "off"}, "ORT_ENABLE_EXTENDED", "0"),
        ("infer", {"optimization": "basic"}, "ORT_ENABLE_BASIC", "1"),
        ("train", {"optimization": "off", "spinning": "off"}, "ORT_DISABLE_ALL", "0"),
    ],
)
def test_onnxruntimes_session_has_the_options(lab, small, mode, options, level, spinning):
    worker = lab.loaded(small, "onnxruntime", mode, engine_options=options)
    assert worker.rpc().onnxruntime_session() == (level, spinning, ["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("level", "kernels"), [("basic", {"Gemm", "Relu"}), ("extended", {"FusedGemm"})]
)
def test_the_profile_is_of_the_chosen_optimisation_level(lab, small, level, kernels):
    worker = lab.loaded(small, "onnxruntime", "infer", engine_options={"optimization": level})
    assert {kernel.name for kernel in worker.rpc().operator_times().kernels} == kernels


def test_a_provider_that_the_build_lacks_is_unsupported(lab):
    lab.worker("onnxruntime", "infer")
    with pytest.raises(Unsupported, match="has no DnnlExecutionProvider"):
        lab.worker("onnxruntime", "infer", engine_options={"provider": "dnnl"})


def test_operators_that_a_provider_declines_are_named(lab, small):
    # The pinned build has this provider, and it takes none of ONNX's own operators.
    name = "AzureExecutionProvider"
    built = lab.loaded(small, "onnxruntime", "infer").rpc().build_with_provider(name=name)
    assert built.caveat == f"{name} left FusedGemm to the default CPU provider"
    assert built.cpu_operators == []


def test_the_throughput_hint_runs_the_batch_in_every_stream(lab, small):
    options = {"engine_options": {"hint": "throughput"}}
    worker = lab.loaded(small, "openvino", "infer", **options)
    hint, streams, batches, outputs = worker.rpc().openvino_requests()
    assert hint == "THROUGHPUT"
    assert streams == batches == len(outputs)
    assert np.any(outputs[0])
    assert outputs == [outputs[0]] * streams
    lab.assert_passes(small, "openvino", "infer", **options)


def test_the_time_of_concurrent_batches_is_per_batch():
    ticks = iter(range(0, 10**9, 12 * 10**6))
    runner = SimpleNamespace(batches_per_call=4, inference=list, synchronize=list)
    assert time_block(runner, ["inference"], 0, now_ns=ticks.__next__) == {"inference": [3.0]}


@pytest.mark.parametrize(("mode", "autotunes"), [("max-autotune", True), ("default", False)])
def test_inductor_compiles_in_the_chosen_mode(lab, small, mode, autotunes):
    worker = lab.loaded(small, "pytorch+compile", "infer", engine_options={"mode": mode})
    settings = worker.rpc().inductor_settings(names=["max_autotune", "freezing"])
    assert settings == {"max_autotune": autotunes, "freezing": True}


@pytest.fixture
def recording(monkeypatch, tmp_path):
    """Adds the backend `recording`, and gives a function that lists its workers' options."""
    (tmp_path / "worker.py").write_text(RECORDING_WORKER)
    options = {"outputs": ["right", "wrong"], "unused": ["a", "b"]}
    pins = {"cpu": ["onnxruntime"]}
    backend = extending.backend(
        tmp_path / "worker.py", framework="onnxruntime", packages=pins, options=options
    )
    framework = BACKENDS["onnxruntime"].runners["infer"].framework
    backend.runners["infer"] = replace(backend.runners["infer"], framework=framework)
    monkeypatch.setitem(BACKENDS, "recording", backend)
    return lambda: [*map(json.loads, (tmp_path / "options.jsonl").read_text().splitlines())]


@pytest.mark.usefixtures("warm_reference", "recording")
def test_each_entry_is_verified_recorded_and_resumed_apart(model, cache, capsys):
    command = ["--model", str(model), "--device", "cpu", "--rounds", "1", "--json", "r.json"]
    assert main([*command, "--backends", "recording"]) == 0
    command += ["--csv", "r.csv", "--reproducers", "bad"]
    assert main([*command, "--backends", "recording,recording:outputs=wrong"]) == 1
    right, wrong = samegraph.load_results("r.json").rows
    assert (right.parity.verdict, right.parity.cached) == ("pass", True)
    assert (wrong.label, wrong.backend) == ("recording:outputs=wrong", "recording")
    assert (wrong.status, wrong.engine_options) == ("mismatch", {"outputs": "wrong", "unused": "a"})
    lines = list(csv.DictReader(Path("r.csv").read_text().splitlines()))
    assert [x["engine_options"] for x in lines] == [
        "outputs=right unused=a",
        "outputs=wrong unused=a",
    ]
    (readme,) = Path("bad").glob("recording_outputs_wrong-*/README.txt")
    assert "--backends recording:outputs=wrong " in readme.read_text()
    assert list(cache.rglob("recording_outputs=wrong.log"))
    assert main([*command, "--resume", "--backends", "recording,recording:unused=b"]) == 2
    assert "recording:outputs=wrong, not recording,recording:unused=b" in capsys.readouterr().err


@pytest.mark.usefixtures("warm_reference")
def test_memory_probes_and_replicas_get_the_options(model, recording):
    settings = {"device": "cpu", "rounds": 1, "replicas": 2, "memory": True, "no_verify": True}
    samegraph.benchmark(model, backends="recording:unused=b", **settings).assert_ok()
    workers = recording()
    assert len(workers) >= 4  # two replicas, one replica alone, and a memory probe
    assert workers == [{"outputs": "right", "unused": "b"}] * len(workers)


def test_a_checkpoint_is_named_after_the_options(tmp_path):
    label = "onnxruntime:spinning=off"
    metadata = CheckpointMetadata(model="lenet", mean=[0], deviation=[1], settings={})
    manager = CheckpointManager(tmp_path, label, metadata, np.zeros(0, np.uint64))
    assert manager.path == tmp_path / "onnxruntime_spinning=off.safetensors"
    shutil.copy(next((ROOT / "tests" / "samples").glob("*.safetensors")), manager.path)
    config = SimpleNamespace(checkpoint_dir=tmp_path, backends=choose_backends((label,)))
    assert [checkpoint.path for checkpoint in earlier_checkpoints(config)] == [manager.path]


def test_a_history_without_the_new_columns_gets_them_on_the_right(tmp_path):
    results = samegraph.load_results(ROOT / "tests" / "samples" / "results-format-1.json")
    row = results.rows[0]
    row.engine_options, row.started_alone = {"hint": "latency"}, False
    row.phases["inference"].worst_rank = 3
    line = csv_lines([results], is_appended=True)[0]
    history = tmp_path / "history.csv"
    first_new = list(line).index("engine_options")
    append_lines([dict(list(line.items())[:first_new])], history)
    append_lines([line], history)
    lines = csv.reader(history.read_text().splitlines())
    assert [cells[first_new : first_new + 3] for cells in lines] == [
        ["engine_options", "worst_rank", "started_alone"],
        ["", "", ""],
        ["hint=latency", "3", "False"],
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"a": "on"}, "list of values"), ({"a": []}, "no values"), ({"a": ["x,y"]}, "not 'x,y'")],
)
def test_a_package_cannot_declare_an_option_that_cannot_be_typed(options, cause):
    with pytest.raises(ValueError, match=cause):
        extending.backend(__file__, framework="numpy", packages={"cpu": ["x"]}, options=options)
