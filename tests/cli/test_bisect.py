"""`bisect`, on the releases of another package's backend and of real engines."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import samegraph
from samegraph.bisection import run
from samegraph.cli.main import main
from samegraph.files.cache import environments_root
from tests.support.models.networks import normal, parsed
from tests.support.released_engine import write_backend, write_release

pytestmark = pytest.mark.usefixtures("warm_reference")
SMALL = {"device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backend")
    write_backend(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield
    del sys.modules["tiny_backend"]


@pytest.fixture
def wheels(offered, tmp_path, monkeypatch):
    (folder := tmp_path / "wheels").mkdir()
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


@pytest.fixture
def dense(tmp_path):
    text = "g (float[2, 8] x) => (float[2, 8] y) { h = Relu(x)  y = Gemm(h, w) }"
    return parsed(tmp_path / "dense.onnx", text, w=normal(8, 8))


def changes(found):
    return found.last_good, found.first_bad, found.fixed_in


def test_a_fault_that_comes_and_goes_is_found_after_an_interruption(
    wheels, dense, tmp_path, monkeypatch, capsys
):
    for version in ("0.9", "1.0", "1.3.1", "2.0"):
        write_release(wheels, version)
    write_release(wheels, "1.1", imports=False)
    write_release(wheels, "1.2", scale=1.01)
    tried, verified = [], run.verified
    monkeypatch.delenv("UV_CACHE_DIR", raising=False)

    def interrupting(prepared, backend):
        tried.append(backend.label)
        assert not Path(os.environ["UV_CACHE_DIR"]).exists(), "the last release's downloads remain"
        if len(tried) == 3:
            raise KeyboardInterrupt
        return verified(prepared, backend)

    monkeypatch.setattr(run, "verified", interrupting)
    command = ["bisect", "--model", str(dense), "--backends", "tiny@1.0..1.3", "--device", "cpu"]
    command += ["--json", str(tmp_path / "r.json"), "--output", str(tmp_path / "report")]
    assert main(command) == 130
    assert main([*command, "--resume"]) == 0
    assert (tried.count("tiny@1.0"), tried.count("tiny@1.3.1")) == (1, 1)
    results = samegraph.load_results(tmp_path / "r.json")
    found = results.bisect
    assert found.releases == ["1.0", "1.1", "1.2", "1.3.1"]
    assert (*changes(found), found.nodes) == ("1.0", "1.2", "1.3.1", ["y_node"])
    assert sorted(row.cell for row in results.rows) == found.releases
    assert (tmp_path / "report" / "model.onnx").exists()
    assert "It may have begun in 1.1" in " ".join(capsys.readouterr().out.split())
    assert not [x for x in environments_root().glob("samegraph_test_engine*") if x.is_dir()]
    assert main(["report", str(tmp_path / "r.json")]) == 0
    assert "It is fixed in 1.3.1." in capsys.readouterr().out


def test_a_slowdown_is_found(wheels, dense, tmp_path):
    write_release(wheels, "1.0")
    write_release(wheels, "1.1")
    write_release(wheels, "1.2", slowdown=1000)
    variables = dict(os.environ)
    options = {"backends": "tiny@1.0..1.2", "threshold": "400%", "json": tmp_path / "r.json"}
    results = samegraph.bisect(dense, **options, **SMALL)
    results.assert_ok()
    assert changes(results.bisect) == ("1.1", "1.2", None)
    assert results.bisect.nodes == ["y_node"]
    readme = (Path(results.bisect.reproducer) / "README.txt").read_text()
    assert "samegraph run --model model.onnx" in readme
    assert "--backends tiny@1.0,tiny@1.2" in readme
    assert "more than 400% slower than 1.0" in " ".join(str(results).split())
    assert os.environ == variables
    assert main(["report", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]) == 0
    assert "tiny@1.2" in (tmp_path / "r.html").read_text()


def test_a_crash_is_a_fault_only_after_a_release_that_runs_the_model(wheels, dense):
    for version, crashes in {"3.0": True, "3.1": False, "3.2": True, "3.3": False}.items():
        write_release(wheels, version, crashes=crashes)
    results = samegraph.bisect(dense, backends="tiny@3.0..3.3", **SMALL)
    found = results.bisect
    assert list(found.outcomes.values()) == ["skipped", "good", "broken", "good"]
    assert (*changes(found), found.nodes) == ("3.1", "3.2", "3.3", ["y_node"])
    assert "3.2 is the first release that no longer runs the model" in str(results)
    assert (Path(found.reproducer) / "model.onnx").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": "onnxruntime"}, "one backend and its releases"),
        ({"backends": "onnxruntime@1.18..1.20,jax"}, "one backend and its releases"),
        ({"backends": "onnxruntime@1.20..1.18"}, "the older release first"),
        ({"backends": "onnxruntime@1.2..1.20"}, "too old"),
        ({"backends": "onnxruntime@1.18..new"}, "two or three numbers"),
        ({"backends": "mxnet@1.8..1.9"}, "only at its pinned release"),
        ({"backends": "onnxruntime@1.18..1.20", "mode": "train"}, "only infers"),
        ({"backends": "onnxruntime@1.18..1.20", "time_limit": 5}, "takes a --threshold"),
        ({"backends": "onnxruntime@1.18..1.20", "batch_size": [1, 2]}, "takes one --model"),
        ({"backends": "onnxruntime@1.19.2..1.19"}, "has only 1.19.2"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        samegraph.bisect("lenet", **SMALL | options)


@pytest.mark.versions
def test_onnx_runtimes_fusion_of_pad_and_pool(tmp_path):
    text = """g (float[2, 3, 8, 8] x) => (float[2, 3, 8, 8] y) { t = Tanh(x)  padded = Pad(t, pads)
        pooled = AveragePool<kernel_shape=[3, 3]>(padded)  y = Neg(pooled) }"""
    model = parsed(tmp_path / "net.onnx", text, pads=np.int64([0, 0, 1, 1] * 2))
    options = {"backends": "onnxruntime@1.20.1..1.21.0", "output": tmp_path / "report"}
    found = samegraph.bisect(model, **options, **SMALL).bisect
    assert changes(found) == (None, "1.20.1", "1.21.0")
    assert (found.passes, found.nodes) == (["Pad_Fusion"], ["padded_node", "pooled_node"])
    assert found.script_shows_fault
    assert "import samegraph" not in (tmp_path / "report" / "reproduce.py").read_text()
