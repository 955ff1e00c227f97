"""The cache under two runs at once, and under a kill at the worst moment."""

import sys
import threading
from types import SimpleNamespace

import onnx
import pytest

from samegraph.cli.main import main
from samegraph.config.model_spec import parse_model
from samegraph.config.settings import Target
from samegraph.environments import conda
from samegraph.environments.cached import Environment, find_uv
from samegraph.environments.recipes import Recipe
from samegraph.errors import Unavailable
from samegraph.files.cache import replacing, scratch_folder, write_atomically
from samegraph.files.ownership import MARK
from samegraph.ipc.launcher import Launcher
from samegraph.models import reference_client
from samegraph.models.zoo_cache import ZooCache
from samegraph.progress import Progress
from tests.support.commands import BENCH, bench, running, wait_until

SMALL = Recipe("small", ("numpy",), newest_python=99)
INSTALL = f"""
import pathlib, sys
from samegraph.progress import Progress
from samegraph.environments.cached import Environment
from samegraph.environments.recipes import Recipe
Environment({SMALL!r}).install(Progress(), pathlib.Path(sys.argv[1]))
"""


class Steps(Progress):
    def __init__(self):
        self.steps = []

    def step(self, text):
        self.steps.append(text)


def imports_numpy(environment):
    return bench("-c", "import numpy", command=[environment.python]).returncode == 0


def test_two_installs_at_once_make_one_environment(empty_cache, tmp_path):
    environment, progress = Environment(SMALL), Steps()
    find_uv()  # its first call sets up `sysconfig`, which two threads must not do at once
    installs = [
        threading.Thread(target=environment.install, args=(progress, tmp_path / "log"))
        for _ in range(2)
    ]
    for install in installs:
        install.start()
    for install in installs:
        install.join()
    assert sorted(step.split()[0] for step in progress.steps) == ["Installing", "Waiting"]
    assert imports_numpy(environment)


def test_a_killed_install_is_made_again(empty_cache, tmp_path):
    environment = Environment(SMALL)
    with running(sys.executable, "-c", INSTALL, tmp_path / "log") as install:
        wait_until(environment.python.exists)
        install.kill()
    assert not environment.is_ready()
    environment.install(Progress(), tmp_path / "log")
    assert environment.is_ready()
    assert imports_numpy(environment)


def test_a_failed_install_names_its_cause_and_leaves_nothing(empty_cache, tmp_path):
    environment = Environment(Recipe("broken", ("numpy==0.0.0",), newest_python=99))
    with pytest.raises(Unavailable, match=r"could not install broken: .*numpy==0\.0\.0"):
        environment.install(Progress(), tmp_path / "log")
    assert not environment.folder.exists()


@pytest.mark.parametrize(
    ("script", "cause"),
    [("exit 3", "exited with code 3"), ("echo Resolving; kill -s SEGV $$", "died of signal 11")],
)
def test_an_installer_that_gives_no_reason(empty_cache, tmp_path, monkeypatch, script, cause):
    installer = tmp_path / "uv"
    installer.write_text(f"#!/bin/sh\n{script}\n")
    installer.chmod(0o755)
    monkeypatch.setattr("uv.find_uv_bin", lambda: str(installer))
    with pytest.raises(Unavailable, match=f"could not install small: the installer {cause}"):
        Environment(SMALL).install(Progress(), tmp_path / "log")


def test_a_crash_at_shutdown_does_not_undo_an_install_from_conda_forge(tmp_path):
    crashing = "import atexit, os, runpy; atexit.register(os.abort); "
    crashing += f"runpy.run_path({conda.__file__!r}, run_name='__main__')"
    done = bench("-c", crashing, tmp_path / "prefix", "tzdata", command=[sys.executable])
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "prefix/share/zoneinfo/UTC").exists()


def test_exports_survive_a_kill_and_each_other(cache, tmp_path):
    export = [*BENCH, "export", "--model", "lenet", "--seed", 77, "--output"]
    with running(*export, tmp_path / "killed") as killed:
        assert any("Exporting" in line for line in killed.stderr)
    newest = max((cache / "models").iterdir(), key=lambda folder: folder.stat().st_mtime)
    (newest / ".half-written.partial").write_bytes(b"\x08")
    with running(*export, tmp_path / "a") as first, running(*export, tmp_path / "b") as second:
        said = first.communicate()[1] + second.communicate()[1]
    assert said.count("Exporting") == 1
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    onnx.checker.check_model(tmp_path / "a")
    assert sorted(file.name for file in newest.iterdir()) == [
        "lock",
        "model.onnx",
        "model.onnx.sha256",
    ]


def test_damaged_files_are_made_again(empty_cache, lab, monkeypatch):
    borrowed = SimpleNamespace(worker=lab.reference())
    monkeypatch.setattr(reference_client, "start_reference", lambda *_: borrowed)
    launcher = Launcher({}, True, 1, empty_cache, Progress())
    worker = reference_client.ReferenceClient(Target(), launcher, Progress())
    files = ZooCache(parse_model("mlp_small"), worker)
    graph = files.graph(2)
    whole = {path: path.read_bytes() for path in graph.parent.rglob("*.*")}
    tensor = max(graph.parent.glob("tensors/*"), key=lambda path: path.stat().st_size)
    zeroed = whole[tensor][:-4000] + bytes(4000)
    for damage in ({tensor: zeroed}, {tensor: zeroed[:900]}, {graph: b"", files.onnx(): b"\x08"}):
        for path, content in damage.items():
            path.write_bytes(content)
        files.graph(2)
        assert [path.name for path in whole if path.read_bytes() != whole[path]] == []


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    def write_half(path):
        with replacing(path) as draft:
            draft.write_text("ne")
            raise OSError("the disk is full")

    write_atomically(tmp_path / "file", "old")
    with pytest.raises(OSError, match="full"):
        write_half(tmp_path / "file")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_scratch_of_a_killed_run_is_swept_but_not_that_of_a_live_one(empty_cache):
    abandoned = empty_cache / "scratch" / "abandoned"
    abandoned.mkdir(parents=True)
    (abandoned / MARK).touch()
    with scratch_folder() as first, scratch_folder():
        assert first.exists()
        assert not abandoned.exists()
    assert not first.exists()


def test_a_cache_that_cannot_be_made(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SAMEGRAPH_CACHE", str(tmp_path / "file"))
    assert main(["--model", "lenet"]) == 2
    assert "set SAMEGRAPH_CACHE" in capsys.readouterr().err
