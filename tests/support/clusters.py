"""A real Ray cluster of two nodes on this machine.

Each has a network namespace of its own, with no route beyond the other. Where those cannot be made,
both are on loopback.
"""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from samegraph.files.cache import cache_folder
from samegraph.study.cluster.head import QUIET_HEAD, RAY_START, quiet_variables
from samegraph.system.process_guard import guarded_process
from tests.support.commands import wait_until


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@dataclass
class Node:
    address: str
    namespace: str | None
    cache: Path | None = None
    process: psutil.Process | None = None

    @property
    def prefix(self):
        return ["ip", "netns", "exec", self.namespace] if self.namespace else []

    def _processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def workers(self):
        found = []
        for process in self._processes():
            with suppress(psutil.Error):
                found += [x for x in process.cmdline() if x.endswith("_service")]
        return found

    def kill(self):
        with suppress(psutil.Error):
            for process in self._processes():
                with suppress(psutil.Error):
                    process.kill()

    def cut_off(self):
        if self.namespace:
            _ip("-n", self.namespace, "link", "set", "wire", "down")
        else:
            for process in self._processes():
                process.suspend()


def _linked(resources):
    names = [f"samegraph-{os.urandom(4).hex()}" for _ in range(2)]
    try:
        for name in names:
            _ip("netns", "add", name)
            resources.callback(_ip, "netns", "delete", name)
        _ip(
            "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1]
        )
    except (OSError, subprocess.CalledProcessError):
        return [Node("127.0.0.2", None), Node("127.0.0.3", None)]
    nodes = [Node(f"10.99.0.{number}", name) for number, name in enumerate(names, 1)]
    for node in nodes:
        _ip("-n", node.namespace, "address", "add", f"{node.address}/24", "dev", "wire")
        for link in ("lo", "wire"):
            _ip("-n", node.namespace, "link", "set", link, "up")
    return nodes


@contextmanager
def two_nodes():
    """Yields the address, the head and the other node. Each has a cache of its own."""
    with ExitStack() as resources:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        head, other = _linked(resources)
        patch = resources.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(32).hex())
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        address = f"{head.address}:{port}"
        roles = [*QUIET_HEAD, f"--port={port}", f"--temp-dir={folder}"], [f"--address={address}"]
        for node, role in zip((head, other), roles, strict=True):
            resources.enter_context(_started(node, role, folder))
        yield address, head, other


@contextmanager
def _started(node, role, folder):
    node.cache, log = folder / node.address, folder / f"{node.address}.log"
    node.cache.mkdir()
    (node.cache / "environments").symlink_to(cache_folder("environments"))
    variables = os.environ | quiet_variables(folder)
    variables |= {"SAMEGRAPH_CACHE": str(node.cache), "PYTHONUNBUFFERED": "1"}
    if "--head" in role:  # or it would ask for the route to a public address
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    flags = f"--node-ip-address={node.address}", "--num-cpus=2", f"--object-store-memory={2**27}"
    with (
        log.open("wb") as output,
        guarded_process(
            [*node.prefix, *RAY_START, *role, *flags], env=variables, stdout=output, stderr=output
        ) as process,
    ):
        node.process = psutil.Process(process.pid)
        try:
            wait_until(lambda: "runtime started" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield
        finally:
            node.kill()
