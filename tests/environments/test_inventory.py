"""`install`, and the cached environments as `doctor` lists and removes them."""

import sys

import pytest

from samegraph.backends.catalogue import SERIES
from samegraph.backends.releases import framework_at
from samegraph.cli.main import main
from samegraph.environments.cached import MARKER, Environment, claimed
from samegraph.files.ownership import make_own
from samegraph.runners.mxnet.backends import MXNET
from tests.support.commands import running

DOCTOR = ["doctor", "--device", "cpu", "--backends", "caffe"]
IDLE = ["-c", "import time; time.sleep(600)"]
KEY = "0123456789abcdef"


@pytest.fixture
def folder(empty_cache, tmp_path, monkeypatch):
    """Three environments of 1, 2 and 3 MB, among a user's own things."""
    folder = tmp_path / "my environments"
    monkeypatch.setenv("SAMEGRAPH_ENVIRONMENTS", str(folder))
    frameworks = MXNET, framework_at(SERIES["pytorch"], "2.9")
    mxnet, pytorch = (Environment(x.recipes["cpu"]).folder.name for x in frameworks)
    for size, name in enumerate([mxnet, f"jax-{KEY}", pytorch, "notes"], 1):
        (folder / name).mkdir(parents=True)
        if name == f"jax-{KEY}":  # the other two have the hash of today's pins
            make_own(folder / name)
        (folder / name / "library").write_bytes(bytes(size * 10**6))
        (folder / name / MARKER).touch()
    make_own(folder / f"cntk-{KEY}")
    return folder


def left(folder):
    return sorted(path.name.partition("-")[0] for path in folder.iterdir() if path.is_dir())


def test_doctor_lists_them_with_their_sizes(folder, capsys):
    assert main(DOCTOR) == 0
    listed = "cntk 0 unfinished jax 2 outdated mxnet 1 ready pytorch@2.9 3 ready Total 6"
    assert listed in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        ("PyTorch@2.9", ["cntk", "jax", "mxnet", "notes"]),
        ("mxnet,jax", ["cntk", "notes", "pytorch@2.9"]),
        ("outdated", ["mxnet", "notes", "pytorch@2.9"]),
        ("all", ["notes"]),
    ],
)
def test_removal(folder, words, kept):
    assert main(["doctor", "--remove", words]) == 0
    assert left(folder) == kept


@pytest.mark.parametrize("words", ["mxnet,notes", "mxnet,..", "mxnet,mxnot"])
def test_a_wrong_name_removes_nothing(folder, capsys, words):
    assert main(["doctor", "--remove", words]) == 2
    assert "unknown environment" in capsys.readouterr().err
    assert len(left(folder)) == 5


def test_one_that_is_being_made_or_used_is_kept(folder, capsys):
    python = folder / f"jax-{KEY}" / "python"
    python.symlink_to(sys.executable)
    with claimed(folder / f"cntk-{KEY}"), running(python, *IDLE) as user:
        assert main(["doctor", "--remove", "outdated"]) == 1
    out = capsys.readouterr().out
    assert "another run is installing cntk" in out
    assert f"jax is in use, by process {user.pid}" in out
    assert len(left(folder)) == 5


def test_the_use_of_another_caches_is_no_obstacle(folder, tmp_path):
    python = tmp_path / f"jax-{KEY}" / "python"
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    with running(python, *IDLE):
        assert main(["doctor", "--remove", "jax"]) == 0


def test_what_install_has_made_is_all_that_a_run_needs(capsys):
    assert main(["install", "--backends", "onnxruntime"]) == 0
    assert "onnxruntime-training: ready" in capsys.readouterr().out
    flags = "--model mlp_small --backends onnxruntime --no-verify --no-install --duration 0.2"
    assert main(["latency", *flags.split(), "--samples=20", "--scenario=single-stream"]) == 0
