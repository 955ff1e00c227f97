"""Which Python a framework runs in, and what `doctor` says of it."""

import sys

import pytest

import samegraph
from samegraph.cli.main import main
from samegraph.environments.checkout import USERS_PYTHON

QUICK = {"mode": "infer", "rounds": 1, "no_verify": True, "device": "cpu"}


@pytest.fixture(scope="module")
def mxnet_python():
    results = samegraph.benchmark("mlp_small", backends="mxnet", **QUICK)
    return results.environment["frameworks"]["mxnet"]["interpreter"]


def spec(**options):
    results = samegraph.benchmark("mlp_small", backends="mxnet", **QUICK, **options)
    assert results.ok
    return results.environment["frameworks"]["mxnet"]["origin"]


def test_a_given_python_comes_first_and_the_current_one_second(mxnet_python, monkeypatch):
    monkeypatch.setenv(USERS_PYTHON, mxnet_python)
    assert spec(python={"mxnet": mxnet_python}) == "--python"
    assert spec() == "current"


def test_a_cached_environment_ignores_pythonpath(tmp_path, monkeypatch, mxnet_python):
    (tmp_path / "numpy.py").write_text("raise ImportError('this NumPy leaked in')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert spec() == "cached"


def test_a_given_python_without_the_framework_is_unavailable():
    results = samegraph.benchmark(
        "mlp_small", backends="mxnet", python={"mxnet": sys.executable}, **QUICK
    )
    assert not results.ok
    assert results.rows[0].status == "unavailable"
    assert "No module named 'mxnet'" in results.rows[0].reason


def test_no_install(empty_cache, capsys):
    assert main(["--model", "lenet", "--no-install"]) == 1
    assert "pytorch is not installed; run without --no-install" in capsys.readouterr().err
    assert not (empty_cache / "environments").exists()


def test_doctor_says_what_would_be_installed_and_installs_nothing(empty_cache, capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "mxnet (infer, train): not installed\n  A run installs mxnet==1.9.1" in out
    assert not (empty_cache / "environments").exists()


def test_doctor_finds_what_is_ready_and_what_is_broken(mxnet_python, capsys):
    broken = f"tensorflow={mxnet_python}"
    assert main(["doctor", "--backends", "mxnet,tensorflow", "--python", broken]) == 1
    out = " ".join(capsys.readouterr().out.split())
    assert "mxnet (infer, train): ready, version 1.9.1" in out
    assert "tensorflow (infer, train): BROKEN" in out
    assert "To fix it, repair that Python" in out
