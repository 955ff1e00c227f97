"""The backend of docs/guide/extending.md, installed as a package of its own."""

import json
import re
import subprocess
import sys

import pytest

import samegraph
from samegraph import extending
from samegraph.backends.catalogue import BACKENDS
from samegraph.cli.main import main
from samegraph.environments.cached import find_uv
from samegraph.onnx_io.from_onnx import read_at_batch
from tests.support.commands import ROOT, bench
from tests.support.models.networks import every_kind

PAGE = (ROOT / "docs" / "guide" / "extending.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"^`(\S+)`\n\n```\w+\n(.*?)^```", PAGE, re.M | re.S))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name, text in FILES.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    install = [find_uv(), "pip", "install", "--python", sys.executable, "--target", site, source]
    subprocess.run(install, check=True)
    return site


@pytest.fixture
def offer(tmp_path, monkeypatch):
    def add(*entry_points):
        folder = tmp_path / "offered-1.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text("Name: offered\nVersion: 1\n")
        (folder / "entry_points.txt").write_text("\n".join(["[samegraph.backends]", *entry_points]))
        monkeypatch.syspath_prepend(tmp_path)

    return add


def test_the_example_is_short():
    assert len(FILES) == 3
    assert sum(text.count("\n") for text in FILES.values()) < 100


def test_the_example_is_verified_and_timed_and_held_to_the_precision(installed, tmp_path):
    flags = ["--backends", "NumPy", "--precision", "fp32,bf16", "--json", tmp_path / "r.json"]
    done = bench("--model", "mlp_small", "--rounds", 1, *flags, PYTHONPATH=installed)
    plain, narrow = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (plain["backend"], plain["parity"]["verdict"]) == ("numpy", "pass"), done.stdout
    assert plain["phases"]["inference"]["median_ms"] > 0
    assert narrow["status"] == "unsupported"
    assert "bf16 has 8 significand bits" in narrow["reason"]
    assert re.search(r"^numpy +infer +cpu", bench("list", PYTHONPATH=installed).stdout, re.M)


def test_an_engine_that_reads_onnx_needs_only_to_onnx(monkeypatch, tmp_path):
    worker = ROOT / "tests" / "support" / "onnx_engine.py"
    engine = extending.backend(worker, framework="onnx", packages={"cpu": ["onnx"]})
    monkeypatch.setitem(BACKENDS, "evaluator", engine)
    model = every_kind().save(tmp_path / "net.onnx")
    samegraph.verify(model, backends="evaluator", device="cpu").assert_ok()


def test_to_onnx_refuses_a_training_graph(tmp_path):
    with pytest.raises(extending.Unsupported, match="only an inference graph"):
        extending.to_onnx(read_at_batch(every_kind().save(tmp_path / "net.onnx"), 2))


@pytest.mark.parametrize(
    ("entry_point", "cause"),
    [("odd = no_such_module:BACKEND", "no_such_module"), ("odd = os:sep", "was not made by")],
)
def test_a_broken_package_stops_only_the_runs_that_name_it(offer, capsys, entry_point, cause):
    offer(entry_point)
    assert main(["--model", "lenet", "--dry-run", "--python", f"mxnet={sys.executable}"]) == 0
    assert main(["--model", "lenet", "--dry-run", "--backends", "odd"]) == 2
    assert cause in capsys.readouterr().err
    assert main(["list", "backends"]) == 0
    assert cause in " ".join(capsys.readouterr().out.split())


def test_a_package_cannot_take_over_a_name(offer, capsys):
    offer("PyTorch = no_such_module:BACKEND")
    assert main(["--model", "lenet", "--dry-run", "--backends", "pytorch"]) == 0
    assert main(["list", "backends"]) == 0
    assert "'PyTorch' is taken" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"worker": "absent.py"}, "not a Python file"),
        ({"framework": "my-engine"}, "name of a module"),
        ({"packages": {"gpu": ["x"]}}, "cpu, cuda or mps"),
        ({"packages": {"cpu": "x==1"}}, "list of pins"),
    ],
)
def test_a_bad_description_names_its_fault(changes, cause):
    good = {"worker": __file__, "framework": "numpy", "packages": {"cpu": ["numpy"]}}
    with pytest.raises(ValueError, match=cause):
        extending.backend(**good | changes)
