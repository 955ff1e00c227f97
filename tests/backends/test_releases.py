"""NAME@VERSION, on the oldest release of each framework."""

import pytest

import samegraph
from samegraph.backends.catalogue import SERIES
from samegraph.backends.registry import find_backend
from samegraph.backends.releases import framework_at
from samegraph.cli.main import main
from samegraph.config.optimizers import Optimizer
from tests.support.commands import bench
from tests.support.lab import assert_passes
from tests.support.models.networks import Network
from tests.support.models.random_nodes import sheet

pytestmark = pytest.mark.versions
OLDEST = [f"{name}@{series.oldest}" for name, series in SERIES.items()]
RUNS = [(backend, mode) for backend in OLDEST for mode in find_backend(backend).runners]


@pytest.mark.parametrize(("backend", "mode"), RUNS)
def test_parity(lab, specimen, backend, mode):
    assert_passes(lab.check_parity(specimen, backend, mode, optimizer=Optimizer("adam", 0.01, 0.5)))


@pytest.mark.parametrize("backend", ["pytorch@2.4+compile", "tensorflow@2.13+xla"])
def test_their_compilers(lab, backend):
    lab.assert_passes(lab.specimen(Network(6).classify()), backend, "train")


@pytest.mark.parametrize("backend", OLDEST)
def test_random_nodes(lab, backend):
    bits = 32 if backend.startswith("openvino") else 64  # it computes int64 as int32
    specimen = lab.specimen(sheet(0, integer_bits=bits), batches=(None, None))
    assert_passes(lab.check_parity(specimen, backend, "infer", from_graph=True))


def test_two_releases_each_are_compared_in_one_run(tmp_path):
    backends = ["pytorch@2.4", "pytorch", "onnxruntime@1.18", "onnxruntime"]
    options = {"mode": "infer", "rounds": 2, "device": "cpu", "json": tmp_path / "r.json"}
    samegraph.benchmark("lenet", backends=backends, **options).assert_ok()
    rows = samegraph.load_results(tmp_path / "r.json").rows
    assert [row.label for row in rows] == backends
    assert [row.backend for row in rows] == ["pytorch"] * 2 + ["onnxruntime"] * 2
    assert [row.version.rsplit(".", 1)[0] for row in rows] == ["2.4", "2.16", "1.18", "1.32"]
    assert {(row.parity.verdict, row.baseline) for row in rows} == {("pass", "pytorch@2.4")}


@pytest.mark.parametrize(
    ("name", "version", "python", "has_numpy_1"),
    [
        ("tensorflow", "2.15.1", 11, True),
        ("tensorflow", "2.16", 12, True),
        ("tensorflow", "2.18", 12, False),
        ("onnxruntime", "1.18", 12, True),
        ("onnxruntime", "1.19", 12, False),
        ("jax", "0.4", 12, False),
    ],
)
def test_a_release_gets_the_python_and_numpy_of_its_time(name, version, python, has_numpy_1):
    recipe = framework_at(SERIES[name], version).recipes["cpu"]
    assert (recipe.newest_python, "numpy<2" in recipe.packages) == (python, has_numpy_1)


def test_replicas_run_or_are_refused():
    options = {"replicas": 2, "mode": "train", "device": "cpu"}
    results = samegraph.verify("mlp_small", backends=OLDEST[:3], **options)
    assert [row.status for row in results.rows] == ["ok", "ok", "unsupported"]


def test_a_profiler_that_is_too_old_costs_only_the_profile():
    flags = "--model mlp_small --mode infer --device cpu --rounds 1 --no-verify"
    done = bench("profile", *flags.split(), "--backends", *OLDEST)
    assert done.returncode == 0, done.stdout
    assert "pytorch@2.4 (profile) not timed" in done.stdout
    assert "Operators, ms" in done.stdout


def test_a_given_python_must_hold_the_release_that_is_named(lab):
    python = lab.worker("onnxruntime", "infer").rpc().interpreter()
    options = {"python": {"onnxruntime@1.18": python}, "mode": "infer", "device": "cpu"}
    (row,) = samegraph.verify("mlp_small", backends="onnxruntime@1.18", **options).rows
    assert row.status == "unavailable"
    assert "the version is 1.32.0, not 1.18" in row.reason


@pytest.mark.parametrize("backend", ["pytorch@99.1", "onnxruntime@1.19.77"])
def test_a_version_that_was_never_published(empty_cache, capsys, backend):
    assert main(["--model", "lenet", "--backends", f"mxnet,{backend}"]) == 2
    assert capsys.readouterr().err.startswith(f"error: unknown version {backend}: ")
    assert not (empty_cache / "environments").exists()
