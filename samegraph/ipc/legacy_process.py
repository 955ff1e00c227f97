"""Lets a backend's worker process run a framework that needs an old Python, in a subprocess.

A *program* here is a converted model that lives in that subprocess.
"""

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

SETTINGS = "SAMEGRAPH_LEGACY_PYTHON"
"""An environment variable that holds JSON: [the old Python's path, its environment variables]."""
RUNNING: list["LegacyProcess"] = []
"""Empty, or the one running subprocess. Memory measurements add its usage to the worker's."""


class LegacyProcess:
    """The subprocess. It shares the worker's log and process group, and so ends with the worker."""

    def __init__(self, file: Path) -> None:
        """Start the old Python on `file`, the script that builds the framework's programs."""
        # Import it late, since it needs NumPy, and `--help` imports this module without NumPy.
        from samegraph.ipc import legacy_channel

        self._wire = legacy_channel
        self._numbers = count(1)
        self._forgotten: list[int] = []  # programs to delete with the next request
        self._busy_ns = 0
        python, variables = json.loads(os.environ[SETTINGS])
        self._channel, far_end = socket.socketpair()
        descriptor = far_end.fileno()
        command = [python, "-u", legacy_channel.__file__, str(file), str(descriptor)]
        with far_end:
            try:
                self._process = subprocess.Popen(command, env=variables, pass_fds=[descriptor])
            except OSError as error:
                raise Unavailable(f"cannot run {python}: {error.strerror}") from error
        self.pid = self._process.pid

    def busy_ns(self) -> int:
        """The subprocess's total time in calls, in nanoseconds, excluding message transfer."""
        return self._busy_ns

    def create(self, owner: object, **arguments: Any) -> Callable[..., Any]:
        """Make a program that lives as long as `owner`. Returns a function to call its methods."""
        number = next(self._numbers)
        weakref.finalize(owner, self._forgotten.append, number)
        self.call("create", number=number, **arguments)
        return lambda method, **given: self.call(method, number, **given)

    def call(self, method: str, program_id: int = 0, /, **arguments: Any) -> Any:
        """Call a method of one program in the subprocess. The id 0 means the subprocess itself."""
        # Tell the subprocess which programs have lost their owner, so that it frees them.
        forgotten = [self._forgotten.pop() for _ in range(len(self._forgotten))]
        request = {
            "object": program_id,
            "method": method,
            "arguments": arguments,
            "forgotten": forgotten,
        }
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
    """Start this worker's legacy subprocess if need be, and configure its framework.

    Returns the framework's description, such as its version.
    """
    if not RUNNING:
        RUNNING.append(LegacyProcess(file))
    try:
        return dict(RUNNING[0].call("configure", **settings))
    except RuntimeError as error:
        raise Unavailable(f"the framework does not import ({error})") from error
