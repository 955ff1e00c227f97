"""Runs the command in a process of its own, as a user does."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent.parent
BENCH = [sys.executable, str(ROOT / "bench.py")]
WITH_FAULTS = [sys.executable, "-m", "tests.support.planted"]


def bench(*arguments, command=BENCH, cwd=ROOT, **variables):
    return subprocess.run(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        encoding="utf-8",
        timeout=1800,
    )


@contextmanager
def running(*command):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    # A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*map(str, command)], cwd=ROOT, preexec_fn=heed, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def listening(process):
    """The addresses that it and its children listen on now."""
    found = set()
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                sockets = each.net_connections("tcp")
                found |= {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN}
    return {address.removeprefix("::ffff:") for address in found}


def watched(*command):
    """Its exit code, its output, and every address that it was seen to listen on."""
    addresses = set()
    with running(*command) as process, ThreadPoolExecutor(1) as pool:
        talk, ref = pool.submit(process.communicate, timeout=1800), psutil.Process(process.pid)
        while not wait([talk], 1).done:
            addresses |= listening(ref)
    return process.returncode, "".join(talk.result()), addresses


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
