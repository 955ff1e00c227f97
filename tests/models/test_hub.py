"""Models from a Hub on loopback, and the preprocessing that trained weights bring."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from samegraph.config.model_spec import ModelSpec
from samegraph.data.finding import open_dataset
from samegraph.environments.cached import Environment
from samegraph.graph.store import load_arrays
from samegraph.ipc.protocol import BatchRange
from samegraph.progress import Progress
from samegraph.runners.pytorch.backends import PYTORCH
from samegraph.training.batch_spec import BatchSpec
from tests.support.commands import ROOT, bench
from tests.support.projects import (
    TIMED,
    UNVERIFIED,
    assert_refused,
    save_with_external_data,
    stored,
    succeeds,
    two_layers,
)
from tests.support.servers import serving

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(scope="module")
def python(lab):
    lab.reference()
    return Environment(PYTORCH.recipes["cpu"]).python


@pytest.fixture(scope="module")
def made(tmp_path_factory, python):
    folder = tmp_path_factory.mktemp("libraries")
    done = bench(ROOT / "tests/support/models/library_images.py", folder, command=[python, "-P"])
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def hub(project, tmp_path, monkeypatch):
    """Its `publish` makes a commit. A request to any other host comes to it too, as a proxy."""
    files, commits = {}, {}

    def headers(path):
        revision = path.partition("/resolve/")[2].partition("/")[0]
        missing = {} if path in files else {"X-Error-Code": "EntryNotFound"}
        return {"X-Repo-Commit": commits.get(revision, revision)} | missing

    def publish(repository, commit, contents, *names):
        commits.update(dict.fromkeys(("main", *names), commit))
        for revision in ("main", commit, *names):
            files.update({f"/{repository}/resolve/{revision}/{k}": x for k, x in contents.items()})

    with serving(files, headers=headers) as server:
        variables = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "hf", "no_proxy": "127.0.0.1"}
        for name, value in (variables | {"https_proxy": server.url}).items():
            monkeypatch.setenv(name, str(value))
        server.publish = publish
        yield server


def repository_files(made):
    return {file.name: file.read_bytes() for file in (made / "repository").iterdir()}


def test_a_repositorys_preprocessing_and_class_names_are_used(made, hub):
    hub.publish("org/net", OLD, repository_files(made))
    succeeds(f"evaluate --model hf:org/net --dataset {made}/photos {UNVERIFIED} --json r.json")
    (row,) = stored()["results"]
    assert (row["shapes"], row["revision"]) == ({"pixel_values": [2, 3, 24, 24]}, OLD)
    assert row["test"]["loss"] == pytest.approx(np.load(made / "expected.npz")["loss"], rel=0.01)


def test_a_transformers_model_passes_at_its_commit(made, hub):
    hub.publish("org/net", OLD, repository_files(made))
    succeeds("verify --model hf:org/net --backends pytorch,onnxruntime --mode infer --json r.json")
    rows = stored()["results"]
    assert [(row["parity"]["verdict"], row["revision"]) for row in rows] == [("pass", OLD)] * 2


def test_a_processor_that_does_more_is_refused(made, hub):
    processor = {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True}
    flipping = {"preprocessor_config.json": json.dumps(processor).encode()}
    hub.publish("org/net", OLD, repository_files(made) | flipping)
    line = f"evaluate --model hf:org/net --dataset {made}/photos {UNVERIFIED}"
    assert_refused(line, "does more than resize, crop and standardise")


@pytest.mark.parametrize("model", ["torchvision:efficientnet_b3", "timm:resnet18.a1_in1k"])
def test_images_are_cut_as_the_library_cuts_them(made, lab, tmp_path, model):
    library, _, name = model.partition(":")
    spec = ModelSpec(library, model, name, pretrained=True)
    known = lab.reference().rpc().classifier(spec=spec)
    expected = np.load(made / "expected.npz")[library]
    statistics = known.mean, known.deviation
    batch_spec = BatchSpec(1, expected.shape, "float32", 1000, statistics, 0, False, known.crop)
    loader = lab.loader(open_dataset(None, made / "photos", Progress()))
    index = loader.rpc().store(BatchRange("test", batch_spec, False, range(1), 0), str(tmp_path))
    assert np.abs(load_arrays(index, tmp_path)["samples"][0] - expected).max() < 1e-5
    assert (known.classes, known.class_ids[0]) == (1000, "n01440764")


def test_nobody_is_asked_to_convert_a_repositorys_pickles(made, hub):
    contents = {"config.json": repository_files(made)["config.json"], "pytorch_model.bin": b"x"}
    hub.publish("org/private", OLD, contents)
    assert_refused(f"--model hf:org/private {TIMED}", "model.safetensors")
    assert [path for path in hub.requests if not path.startswith("/org/private/resolve/")] == []


def test_an_old_transformers_is_not_used(made, hub, python, monkeypatch):
    hub.publish("org/net", OLD, repository_files(made))
    Path("transformers.py").write_text('__version__ = "4.57.1"')
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    line = f"--model hf:org/net {TIMED} --python reference={python}"
    assert_refused(line, "transformers 4.57.1 may run a repository's code")


def test_a_revision_is_named_recorded_and_resumed(hub):
    for commit, activation, tags in ((OLD, "Relu", ["v1"]), (NEW, "Tanh", [])):
        data = save_with_external_data(two_layers(activation), "net.onnx")
        contents = {f"onnx/{file}": Path(file).read_bytes() for file in ("net.onnx", data)}
        hub.publish("org/net", commit, contents, *tags)
        if commit == OLD:
            succeeds(line := f"--model hf:org/net/onnx/net.onnx {TIMED} --json r.json --resume")
    assert_refused(line, f"the Hub's revision {OLD}, not {NEW}")
    done = succeeds(f"--model hf:org/net@v1/onnx/net.onnx {TIMED} --json v1.json")
    assert f"revision {OLD[:12]}" in done.said
    assert stored("v1.json")["results"][0]["graph"] == stored()["results"][0]["graph"]


def test_timms_weights_come_from_the_repository_that_it_names(hub):
    assert_refused(f"--model timm:rdnet_tiny.nv_in1k {TIMED}", "404")
    assert hub.requests[0].startswith("/naver-ai/rdnet_tiny.nv_in1k/")


def test_a_model_in_the_hub_clients_own_cache(project):
    data = save_with_external_data(two_layers(), "net.onnx")
    snapshot = Path(f"hub/models--org--net/snapshots/{OLD}")
    for name, store in (("net.onnx", "hub/models--org--net/blobs"), (data.name, "hub/blobs/0f")):
        for folder in (snapshot, Path(store)):
            folder.mkdir(parents=True, exist_ok=True)
        shutil.move(name, blob := Path(store, "0f12"))
        (snapshot / name).symlink_to(os.path.relpath(blob, snapshot))
    succeeds(f"--model {snapshot}/net.onnx {TIMED}")
