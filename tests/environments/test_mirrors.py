"""Installs through a company's mirror or proxy, as the user's own settings name them."""

import hashlib
import io
import json
import os
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from samegraph.environments import cached
from samegraph.environments.cached import Environment
from samegraph.environments.recipes import Recipe
from samegraph.errors import Unavailable
from samegraph.progress import Progress
from samegraph.runners.dl4j.backends import DL4J
from tests.support.servers import PASSWORD, serving

WHEEL = "only_here-1.0-py3-none-any.whl"
BEHIND_THE_PROXY = "http://127.0.0.1:9"
FROM_CONDA = Recipe("from-conda", (), 99, conda=("python==0.1",))


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home folder with no settings, and caches of its own."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "CONDA", "XDG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SAMEGRAPH_ENVIRONMENTS", str(tmp_path / "environments"))
    return tmp_path


def install(recipe, home):
    Environment(recipe).install(Progress(), home / "log")
    return Environment(recipe).folder


def package_index():
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        about = "only_here-1.0.dist-info"
        archive.writestr("only_here.py", "")
        archive.writestr(
            f"{about}/METADATA", "Metadata-Version: 2.1\nName: only-here\nVersion: 1.0"
        )
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{about}/RECORD", "")
    page = f'<a href="/files/{WHEEL}">{WHEEL}</a>'.encode()
    return {"/simple/only-here/": page, f"/files/{WHEEL}": wheel.getvalue()}


@pytest.mark.parametrize("way", ["file", "variable", "proxy", "folder"])
def test_wheels_come_by_pips_settings(home, monkeypatch, way):
    needs = "Proxy-Authorization" if way == "proxy" else "Authorization"
    with serving(package_index(), needs) as server:
        lines = {
            "file": f"index-url = {server.private_url}/simple",
            "variable": f"index-url = {BEHIND_THE_PROXY}/overridden",
            "proxy": f"index_url = {BEHIND_THE_PROXY}/simple\nproxy = {server.private_url}",
            "folder": f"no-index = true\nfind-links =\n  {home}/missing\n  {home}",
        }
        (home / WHEEL).write_bytes(package_index()[f"/files/{WHEEL}"])
        (home / ".config/pip").mkdir(parents=True)
        (home / ".config/pip/pip.conf").write_text(f"[global]\n{lines[way]}\n", newline="\r\n")
        if way == "variable":
            monkeypatch.setenv("PIP_INDEX_URL", f"{server.private_url}/simple")
        folder = install(Recipe("from-pip", ("only-here==1.0",), 99), home)
    assert any(folder.glob("venv/lib/*/site-packages/only_here.py"))


def conda_channel():
    about = {"name": "python", "version": "0.1", "build": "0", "build_number": 0, "depends": []}
    about |= {"subdir": "noarch", "noarch": "generic"}
    contents = {"info/index.json": json.dumps(about), "info/files": "mirrored", "mirrored": "yes"}
    package = io.BytesIO()
    with tarfile.open(fileobj=package, mode="w:bz2") as archive:
        for name, text in contents.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    raw, name = package.getvalue(), "python-0.1-0.tar.bz2"
    record = about | {"sha256": hashlib.sha256(raw).hexdigest(), "size": len(raw)}
    return {
        "/m/conda-forge/noarch/repodata.json": json.dumps({"packages": {name: record}}).encode(),
        f"/m/conda-forge/noarch/{name}": raw,
    }


@pytest.mark.parametrize(
    "settings",
    [
        "channel_alias: {url}/m",
        "custom_channels:\n  conda-forge: {url}/m/",
        "channels:\n  - defaults\n  - {url}/m/conda-forge",
        f"channel_alias: {BEHIND_THE_PROXY}/m\nproxy_servers:\n  http: {{url}}",
    ],
)
def test_conda_packages_come_by_condas_settings(home, settings):
    needs = "Proxy-Authorization" if "proxy" in settings else "Authorization"
    with serving(conda_channel(), needs) as server:
        (home / ".condarc").write_text(settings.format(url=server.private_url))
        folder = install(FROM_CONDA, home)
    assert (folder / "conda/mirrored").read_text() == "yes"


def test_a_failed_install_does_not_show_the_password(home, monkeypatch):
    with serving({}) as server:
        (home / ".condarc").write_text(f"channel_alias: {server.private_url}/t/{PASSWORD}")
        with pytest.raises(Unavailable) as raised:
            install(FROM_CONDA, home)
    assert server.requests
    assert PASSWORD not in f"{raised.value}{(home / 'log').read_text()}"


@pytest.fixture
def maven():
    environment = Environment(DL4J.recipes["cpu"])
    environment.install(Progress(), Path(os.devnull))
    return environment.folder / "conda"


@pytest.mark.versions
def test_maven_asks_its_mirror_through_the_proxy(maven, home, monkeypatch):
    def borrowed(installation, *_):
        (prefix := Environment(recipe).folder / "conda").symlink_to(maven)
        return prefix

    recipe = replace(DL4J.recipes["cpu"], name="from-maven")
    monkeypatch.setattr(cached._Installation, "_from_conda_forge", borrowed)
    monkeypatch.setenv("MAVEN_OPTS", f"-Duser.home={home}")
    (home / ".m2").mkdir()
    mirror = f"<id>ours</id><mirrorOf>*</mirrorOf><url>{BEHIND_THE_PROXY}/maven</url>"
    (home / ".m2/settings.xml").write_text(
        f"<settings><mirrors><mirror>{mirror}</mirror></mirrors></settings>"
    )
    with serving({}, "Proxy-Authorization") as server:
        monkeypatch.setenv("http_proxy", server.private_url)
        with pytest.raises(Unavailable):
            install(recipe, home)
    assert server.requests[0].startswith(f"{BEHIND_THE_PROXY}/maven/org/apache/maven/plugins")
    assert "Could not find artifact" in (home / "log").read_text()  # a 404: the proxy let it in
