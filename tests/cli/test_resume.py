"""Resuming and the caches give an earlier answer only for the same run."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

import samegraph
from samegraph.backends.catalogue import BACKENDS, REFERENCE
from samegraph.backends.definition import RunnerSpec
from samegraph.environments.cached import Environment
from samegraph.environments.recipes import Framework, Recipe
from samegraph.execution import round_timer
from samegraph.graph.store import load_arrays
from samegraph.models.reference_client import ReferenceClient
from samegraph.runners.pytorch.backends import PYTORCH
from samegraph.system import machine
from tests.support.commands import ROOT, bench
from tests.support.models.networks import Network
from tests.support.projects import (
    ON_ONNXRUNTIME,
    SAMPLES,
    TIMED,
    UNVERIFIED,
    as_if_made_here,
    assert_refused,
    command,
    save_points,
    save_with_external_data,
    stored,
    succeeds,
    two_layers,
)

RESUME = "--json r.json --resume"
TRAIN = f"train --model net.onnx --dataset points.npz {UNVERIFIED} --batch-size 8 --warmup-steps 0"
OLD_SWEEP = f"--model net.onnx,mlp_small {TIMED} --rounds 2 {RESUME}"


@pytest.fixture(autouse=True)
def files(project):
    two_layers().save("net.onnx")
    save_points()


@pytest.fixture
def timed_batches(monkeypatch):
    batches, run_round = [], round_timer.run_round

    def counted(group, *rest):
        batches.append(group[0].row.batch_size)
        run_round(group, *rest)

    monkeypatch.setattr(round_timer, "run_round", counted)
    return batches


def test_a_checkpoint_is_not_resumed_by_another_run(monkeypatch):
    line = f"{TRAIN} --steps 10 --checkpoint-dir saved"
    succeeds(line)
    assert "had already finished" in succeeds(line).said
    assert_refused(f"{line} --threads 2", "--threads 1, not 2")
    assert_refused(f"{line} --steps 5", "10 steps, not 5")
    with monkeypatch.context() as patch:
        patch.setattr(machine, "cpu_name", lambda: "Another")
        assert_refused(line, "not Another")
    file = Path("saved/onnxruntime.safetensors")
    saved = file.read_bytes()
    file.write_bytes(saved.replace(b'release\\": \\"1.', b'release\\": \\"0.'))
    assert_refused(line, "onnxruntime release 0.")
    file.write_bytes(saved)
    two_layers("Tanh").save("net.onnx")
    assert_refused(line, "other contents of the model's file")


def test_a_pass_is_not_kept_once_a_file_that_it_read_has_changed(warm_reference):
    data = save_with_external_data(two_layers(), "copy.onnx")
    against = f"verify --model net.onnx --against copy.onnx {RESUME}"
    succeeds(against)
    os.utime(data, (0, 0))
    succeeds(against)
    data.write_bytes(bytes(4) + data.read_bytes()[4:])
    assert_refused(against, "other contents of --against")

    Path("r.json").unlink()
    Path("test_data_set_0").mkdir()
    recorded = f"verify --model net.onnx --inputs test_data_set_0 {ON_ONNXRUNTIME} --mode infer"
    for value, code in ((1, 0), (2, 2)):
        tensor = numpy_helper.from_array(np.full((2, 6), value, np.float32), "input")
        Path("test_data_set_0/input_0.pb").write_bytes(tensor.SerializeToString())
        assert (done := command(f"{recorded} {RESUME}")).code == code
    assert "other contents of --inputs" in done.said


def test_a_cell_is_not_kept_once_a_file_that_the_module_imports_has_changed():
    Path("net.py").write_text(
        "import torch, layers\ndef build(): return layers.make(), torch.randn(2, 4)"
    )
    Path("layers.py").write_text("import torch\ndef make(): return torch.nn.Linear(4, 3)")
    line = f"--model net.py:build {TIMED} {RESUME}"
    succeeds(line)
    first = stored()["results"]
    succeeds(line)
    assert stored()["results"] == first
    Path("layers.py").write_text("import torch\ndef make(): return torch.nn.Linear(4, 3, False)")
    assert_refused(line, "other contents of the model's code")


WITH_A_MODULE = """
import sys, torch, samegraph

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * %s

torch.manual_seed(0)
options = dict(backends="onnxruntime", mode="infer", rounds=1, no_verify=True, device="cpu")
print(samegraph.benchmark(Net(4, 3), torch.randn(2, 4), json="r.json", resume=True, **options))
"""


def test_a_cell_is_not_kept_for_another_module_of_the_same_class(project):
    python = Environment(PYTORCH.recipes["cpu"]).python
    ours = os.pathsep.join([str(ROOT), *(x for x in sys.path if x.endswith("site-packages"))])
    script = f"import sys; sys.path += {ours!r}.split(':')\n{WITH_A_MODULE}"
    first, same, other = (
        bench("-c", script % factor, command=[python], cwd=project) for factor in (2, 2, 3)
    )
    assert (first.returncode, first.stdout) == (0, same.stdout), first.stderr + same.stderr
    assert "other contents of the model's code" in other.stderr


def test_a_refusal_names_the_option_and_the_stored_names_are_fixed():
    line = f"--model net.onnx {TIMED} --batch-size 2 {RESUME}"
    succeeds(line)
    assert_refused(f"{line} --rounds 2 --seed 3", "--seed 0, not 3; --rounds 1, not 2")
    text = Path("r.json").read_text()
    Path("r.json").write_text(text.replace('"version": "1.', '"version": "0.'))
    assert_refused(line, "with onnxruntime 0.")
    (identity,) = stored()["cells"].values()
    hashes = {name: identity[name] for name in ("the model's file", "the network")}
    added = {"--cold-start": False, "--resolution": None, "--time-limit": None}
    assert identity == json.loads((SAMPLES / "cell-format-1.json").read_text()) | hashes | added


def test_results_without_cells_resume_by_their_rows(timed_batches, warm_reference):
    old = as_if_made_here("results-format-1-sweep.json")
    assert_refused(f"{OLD_SWEEP} --batch-size 1,2 --threads 2", "--threads 1, not 2")
    assert_refused(f"{OLD_SWEEP} --batch-size 1,2 --rounds 3", "--rounds 2, not 3")
    assert_refused(f"{OLD_SWEEP} --batch-size 1,2 --time-limit 9", "--time-limit unset, not 9")
    assert_refused(OLD_SWEEP, "net.onnx at batch 1")
    two_layers("Tanh").save("net.onnx")
    assert_refused(f"{OLD_SWEEP} --batch-size 1,2", "other contents of the network")
    two_layers().save("net.onnx")
    for _ in range(2):
        succeeds(f"{OLD_SWEEP} --batch-size 1,2,3")
        assert timed_batches == [3] * 4
        kept = [row["phases"] for row in stored()["results"] if row["batch_size"] < 3]
        assert kept == [row["phases"] for row in old["results"]]


def test_zoo_rows_without_cells_are_dropped_only_if_the_network_has_changed(warm_reference):
    old = as_if_made_here("results-format-1-sweep.json")
    old["results"] = [row for row in old["results"] if row["model"] == "mlp_small"]
    old["results"][0]["graph"] = "sha256:0"
    Path("r.json").write_text(json.dumps(old))
    line = f"--model mlp_small {TIMED} --rounds 2 {RESUME}"
    assert_refused(line, "--batch-size 1, not")
    assert_refused(f"{line} --batch-size 1,2 --num-classes 3", "--num-classes unset, not 3")
    assert "at batch 1 (infer) was run again" in succeeds(f"{line} --batch-size 1,2").said
    assert stored()["results"][1]["phases"] == old["results"][1]["phases"]


def test_a_training_result_without_cells_resumes():
    old = as_if_made_here("results-format-1-trained.json")
    save_points("other.npz", seed=1)
    assert_refused(f"{TRAIN} --steps 40 {RESUME} --dataset other.npz", "points.npz, not other.npz")
    assert "30.00" in succeeds(f"{TRAIN} --steps 40 {RESUME}").out
    assert stored()["results"][0]["training"] == old["results"][0]["training"]


def test_a_checkpoint_without_layers_resumes_on_its_own_network_only():
    shutil.copyfile(SAMPLES / "checkpoint-format-1-held-out.safetensors", "onnxruntime.safetensors")
    line = f"{TRAIN} --checkpoint-dir ."
    two_layers("Tanh").save("net.onnx")
    assert_refused(f"{line} --steps 40", "another network")
    two_layers().save("net.onnx")
    succeeds(f"{line} --steps 40 --json r.json")
    old = stored(SAMPLES / "results-format-1-trained.json")["results"][0]
    assert stored()["results"][0]["test"] == old["test"]
    assert "resumed at step 40" in succeeds(f"{line} --steps 44").said


@pytest.mark.parametrize("name", ["XLA_FLAGS", "ONEDNN_MAX_CPU_ISA", "MXNET_X", "OMP_PROC_BIND"])
def test_a_verdict_holds_for_one_tuning(monkeypatch, warm_reference, name):
    def run():
        options = {"backends": "onnxruntime", "mode": "infer", "rounds": 1, "device": "cpu"}
        return samegraph.benchmark("net.onnx", **options)

    run()
    assert run().rows[0].parity.cached
    monkeypatch.setenv(name, "false")
    results = run()
    assert not results.rows[0].parity.cached
    assert results.environment["variables"][name] == "false"


def test_a_layout_is_raced_again_with_transfers_and_on_request(warm_reference):
    Network(3, 8, 8).conv(4, 3, 3, 3).classify().save("conv.onnx")

    def times(flags):
        line = "latency --model conv.onnx --backends pytorch --device cpu --rounds 1 --json r.json"
        succeeds(f"{line} {flags}")
        return tuple(stored()["results"][0]["data_format_ms"].values())

    assert len({times("--no-verify"), times("--no-verify --transfers"), times("--reverify")}) == 3


def test_an_export_holds_for_one_release_of_the_libraries(monkeypatch, warm_reference):
    line = "export --model mlp_small --seed 43 --output zoo.onnx"
    assert "Exporting" in succeeds(line).said
    assert "Exporting" not in succeeds(line).said
    recipe = PYTORCH.recipes["cpu"]
    others = tuple(pin.replace("timm==1", "timm==2") for pin in recipe.packages)
    monkeypatch.setitem(REFERENCE.recipes, "cpu", replace(recipe, packages=others))
    assert "Exporting" in succeeds(line).said


def test_run_verifies_the_data_sets_own_batch(warm_reference, monkeypatch):
    line = f"--model mlp_small --input-size 6 {ON_ONNXRUNTIME} --mode infer --rounds 1"
    seen = []
    call = ReferenceClient._call

    def noting(self, doing, request):
        if request.method == "evaluate":
            ref = request.args[1]
            seen.append(load_arrays(ref.inputs, Path(ref.folder)).get("input"))
        return call(self, doing, request)

    monkeypatch.setattr(ReferenceClient, "_call", noting)
    for seed in (0, 1):
        save_points(seed=seed)
        succeeds(f"{line} --dataset points.npz --batch-size 8")
        points = np.load("points.npz")["x"].astype(np.float32).tolist()
        assert [sample in points for sample in seen[seed].tolist()] == [True] * 8


@pytest.fixture
def absent(monkeypatch):
    """Makes three of the four backends need a package that does not exist."""

    def patch(**settings):
        recipe = Recipe("absent", ("numpy==0.0.0",), 99, **settings)
        engine = RunnerSpec(Framework("absent", ("absent",), {"cpu": recipe}), "runners.absent")
        for name in ("pytorch", "tensorflow", "mxnet"):
            monkeypatch.setitem(BACKENDS, name, replace(BACKENDS[name], runners={"infer": engine}))

    return patch


ALL = f"--model net.onnx --mode infer --rounds 1 --no-verify --device cpu {RESUME}"


def test_a_failed_install_fails_all_and_is_tried_again(absent, monkeypatch):
    absent()
    assert "could not install absent" in (done := command(ALL)).said
    assert (done.code, samegraph.load_results("r.json").ok) == (1, False)
    for name in ("pytorch", "tensorflow", "mxnet"):
        monkeypatch.setitem(BACKENDS, name, BACKENDS["onnxruntime"])
    succeeds(ALL)
    assert [row["status"] for row in stored()["results"]] == ["ok"] * 4


def test_a_run_in_which_nothing_installs_still_writes_its_file(absent):
    absent()
    assert command(f"{ALL} --backends mxnet").code == 1
    assert [row["status"] for row in stored()["results"]] == ["unavailable"]


def test_a_model_that_is_replaced_during_its_run_is_not_taken_for_the_one_timed(monkeypatch):
    run_round = round_timer.run_round

    def replacing(group, *rest):
        two_layers("Tanh").save("net.onnx")
        run_round(group, *rest)

    monkeypatch.setattr(round_timer, "run_round", replacing)
    succeeds(line := f"--model net.onnx {TIMED} {RESUME}")
    assert_refused(line, "other contents of the model's file")


def test_a_backend_with_no_build_for_this_platform_is_excused(absent):
    absent(platforms=("plan9 mips",))
    assert "numpy==0.0.0 has no build for" in succeeds(ALL).said


def test_all_is_always_four_and_installed_is_what_is_there(absent):
    succeeds("install --backends openvino")
    config = "--model net.onnx --mode infer --device cpu --dry-run --backends"
    assert succeeds(f"{config} all").out.splitlines()[0].endswith("mxnet, onnxruntime")
    absent()
    installed = succeeds(f"{config} installed").out
    assert ("openvino" in installed, "mxnet" in installed) == (True, False)
