"""A worker's handle on its guest."""

import json
import os
import signal
import socket
import subprocess
import weakref
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from samegraph.errors import Failure, OutOfMemory, Unavailable
from samegraph.system.process_guard import how_it_ended

SETTINGS = "SAMEGRAPH_GUEST"
"""The variable in which a worker finds its guest's Python, and that one's variables."""
RUNNING: list["LegacyProcess"] = []
"""This process's guest, if it has one, whose memory counts as its own."""


class LegacyProcess:
    """It shares the worker's log and process group, and so ends with it."""

    def __init__(self, file: Path) -> None:
        from samegraph.ipc import legacy_channel  # it needs NumPy

        self._wire, self._numbers, self._forgotten = legacy_channel, count(1), list[int]()
        self._busy_ns = 0
        python, variables = json.loads(os.environ[SETTINGS])
        self._channel, far_end = socket.socketpair()
        command = [python, "-u", legacy_channel.__file__, str(file), str(far_end.fileno())]
        with far_end:
            try:
                self._process = subprocess.Popen(
                    command, env=variables, pass_fds=[far_end.fileno()]
                )
            except OSError as error:
                raise Unavailable(f"cannot run {python}: {error.strerror}") from error
        self.pid = self._process.pid

    def busy_ns(self) -> int:
        """A clock that runs only while the guest is inside a call, and so leaves messages out."""
        return self._busy_ns

    def create(self, owner: object, **arguments: Any) -> Callable[..., Any]:
        """Make a program, which lasts as long as its owner, and give what calls its methods."""
        number = next(self._numbers)
        weakref.finalize(owner, self._forgotten.append, number)
        self.call("create", number=number, **arguments)
        return lambda method, **given: self.call(method, number, **given)

    def call(self, method: str, of: int = 0, /, **arguments: Any) -> Any:
        forgotten = [self._forgotten.pop() for _ in range(len(self._forgotten))]
        request = {"object": of, "method": method, "arguments": arguments, "forgotten": forgotten}
        try:
            self._wire.send(self._channel, request)
            reply = self._wire.receive(self._channel)
        except (EOFError, ConnectionError):
            raise self._cause_of_death() from None
        if "error" in reply:
            raise RuntimeError(reply["error"])
        self._busy_ns += round(1e9 * reply["seconds"])
        return reply["value"]

    def _cause_of_death(self) -> Failure:
        if self in RUNNING:
            RUNNING.remove(self)
        if (code := self._process.wait()) == -signal.SIGKILL:
            return OutOfMemory("the system killed the framework for memory; try a smaller batch")
        return Failure(f"the framework {how_it_ended(code)}")


def configure_legacy_process(file: Path, **settings: Any) -> dict[str, Any]:
    """Start this worker's guest, if need be, and tell what it says of its framework."""
    if not RUNNING:
        RUNNING.append(LegacyProcess(file))
    try:
        return dict(RUNNING[0].call("configure", **settings))
    except RuntimeError as error:
        raise Unavailable(f"the framework does not import ({error})") from error
