import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from samegraph.backends.catalogue import BACKENDS
from samegraph.files.cache import cache_folder
from samegraph.models import reference_client
from samegraph.training import checkpoint_manager
from tests.support.commands import ROOT
from tests.support.datasets import FASHION
from tests.support.fake_nvml import fake_nvml
from tests.support.lab import Lab
from tests.support.models.networks import every_kind
from tests.support.models.node_cases import onnx_cases, prepared
from tests.support.models.quantised import save_copies
from tests.support.planted import planted_backends


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """An empty cache, but for the frameworks' environments, which take minutes to install."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "environments").symlink_to(cache_folder("environments"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAMEGRAPH_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def weights_outside_the_checkout(tmp_path_factory):
    home, usual = tmp_path_factory.mktemp("weights"), checkpoint_manager.weights_home
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            checkpoint_manager, "weights_home", lambda: home if Path.cwd() == ROOT else usual()
        )
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEGRAPH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def planted(monkeypatch):
    for name, backend in planted_backends().items():
        monkeypatch.setitem(BACKENDS, name, backend)


@pytest.fixture(scope="session")
def lab(cache, tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp)
    yield lab
    lab.close()


@pytest.fixture
def warm_reference(lab, monkeypatch):
    """Runs use the lab's reference, which saves importing PyTorch and its exporter each time."""
    reference, lock = lab.reference(), threading.Lock()

    def call(*arguments, **keywords):
        with lock:  # two backends' failures are diagnosed at once, each with a reference of its own
            return reference.call(*arguments, **keywords)

    worker = SimpleNamespace(call=call, close=lambda: None)
    monkeypatch.setattr(
        reference_client, "start_reference", lambda *_: SimpleNamespace(worker=worker)
    )


@pytest.fixture(scope="session")
def specimen(lab):
    return lab.specimen(every_kind())


@pytest.fixture(scope="module")
def node_cases(tmp_path_factory):
    """Every fifth of ONNX's own, and each operator's first. `make measure-operators` runs all."""
    folder = tmp_path_factory.mktemp("cases")
    return [prepared(case, folder) for cases in onnx_cases().values() for case in cases[::5]]


@pytest.fixture
def nvml(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", fake := fake_nvml())
    return fake


@pytest.fixture(scope="session")
def fashion():
    if not (FASHION.is_dir() or os.environ.get("CI")):
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    return FASHION


@pytest.fixture(scope="session")
def copies(lab, tmp_path_factory):
    """The paths of two float models, and of their quantised and half-precision copies."""
    return save_copies(lab, tmp_path_factory.mktemp("copies"))
