"""A fresh clone and a wheel, each starting from a Python that has nothing."""

import shutil
import subprocess
import sys

import pytest

from samegraph.environments.cached import find_uv
from samegraph.files.ownership import make_own
from tests.support.commands import ROOT, bench

QUICK = ["--model", "mlp_small", "--backends", "onnxruntime", "--mode", "infer", "--rounds", 1]


@pytest.fixture
def clone(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "a clone", ignore=ignored)


@pytest.fixture
def bare_python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    return tmp_path / "bare" / "bin" / "python"


@pytest.mark.parametrize("flags", [["--device", "cuda:99"], ["--no-install"]])
def test_a_clone_refuses_before_it_installs(clone, bare_python, flags):
    done = bench(*QUICK, *flags, command=[bare_python, "bench.py"], cwd=clone)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert not (clone / ".venv").exists()


def test_a_clone_sets_itself_up_once_even_after_a_killed_attempt(clone, bare_python):
    make_own(clone / ".venv")
    (clone / ".venv" / "bin").mkdir()
    (clone / ".venv" / "bin" / "python").touch()
    (clone / ".venv" / "unfinished").touch()
    first, second = (
        bench(*arguments, command=[bare_python, "bench.py"], cwd=clone)
        for arguments in ([*QUICK, "--no-verify"], ["list", "models"])
    )
    assert (first.returncode, second.returncode) == (0, 0), first.stderr
    assert "setting up" in first.stderr
    assert "inference" in first.stdout
    assert second.stderr == ""


def test_a_wheel_works_outside_the_checkout(clone, bare_python, tmp_path):
    subprocess.run([find_uv(), "build", "--wheel", "--out-dir", tmp_path, clone], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([find_uv(), "pip", "install", "--python", bare_python, wheel], check=True)
    (packages,) = (tmp_path / "bare").glob("lib/*/site-packages")
    plugins = {"converters", "data", "runners", "zoo"}
    assert not plugins & {path.name for path in packages.iterdir()}
    for folder in plugins | {"samegraph"}:
        for file in (clone / folder).rglob("*.py"):
            inside = file.relative_to(clone / "samegraph" if folder == "samegraph" else clone)
            assert (packages / "samegraph" / inside).exists()
    shutil.rmtree(clone)
    done = bench(*QUICK, command=[bare_python.with_name("samegraph")], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert " pass " in done.stdout
