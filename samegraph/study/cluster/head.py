"""A Ray cluster of this machine alone, which talks to nothing beyond loopback.

The head is the node that coordinates a Ray cluster, and the driver is the process that submits
work.
"""

import os
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from samegraph.distributed.host import LOOPBACK
from samegraph.errors import ModelFailure
from samegraph.system.process_guard import guarded_process

RAY_START = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
QUIET_HEAD = ["--head", "--disable-usage-stats", "--include-dashboard=false"]
_SECONDS_TO_START = 120


@cache
def local_variables() -> dict[str, str]:
    """The environment variables of a local cluster's head and driver.

    They include a token, without which any user of this machine could run code through Ray.
    """
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps it on loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def quiet_variables(home: Path) -> dict[str, str]:
    """The environment variables that keep a Ray head from contacting the outside.

    The report URL is emptied, since a head sends a report even to say that usage statistics are
    off. A bootstrap config is written into `home`, since without one a head asks three clouds'
    metadata services where it is running.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        # Keep the user's packages importable, though HOME has changed.
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        # Stop Ray from lowering the priority of the timed processes.
        "RAY_worker_niceness": "0",
    }


@contextmanager
def local_head(log: Path) -> Iterator[str]:
    """Run a Ray head on loopback until the `with` ends, and yield its address."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    # Use /tmp for Ray's folder, since it holds Unix sockets, whose paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        variables = os.environ | quiet_variables(Path(folder)) | local_variables()
        flags = [f"--node-ip-address={LOOPBACK}", f"--port={port}", f"--temp-dir={folder}"]
        flags.append(f"--object-store-memory={2**28}")
        command = [*RAY_START, *QUIET_HEAD, *flags]
        variables["PYTHONUNBUFFERED"] = "1"
        with (
            log.open("wb") as out,
            guarded_process(command, env=variables, stdout=out, stderr=subprocess.STDOUT) as head,
        ):
            deadline = time.monotonic() + _SECONDS_TO_START
            while b"Ray runtime started" not in log.read_bytes():
                if head.poll() is not None or time.monotonic() > deadline:
                    raise ModelFailure(f"Ray did not start; see {log}")
                time.sleep(0.1)
            yield f"{LOOPBACK}:{port}"
