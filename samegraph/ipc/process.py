"""The parent's handle on a worker, which runs only while it is answering a call."""

import json
import signal
import subprocess
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from samegraph.errors import FAILURES, Died, Failure, OutOfMemory, Timeout, Unavailable, Unsupported
from samegraph.system.limits import out_of_memory_kills
from samegraph.system.process_guard import guarded_process, how_it_ended

_ENTRY = Path(__file__).parent.parent / "worker" / "entry.py"
_LONGEST_WAIT = 2e6  # seconds: the system call takes milliseconds in 32 bits


class Worker:
    def __init__(
        self, python: str, service: str, variables: dict[str, str], log: Path, timeout: float
    ) -> None:
        self.python, self._log, self._timeout = python, log, timeout
        self._guests: list[psutil.Process] = []
        self._kills_before = out_of_memory_kills()
        self._resources = ExitStack()
        self._channel, far_end = Pipe()
        self._resources.callback(self._channel.close)
        command = [python, "-P", "-u", str(_ENTRY), service, str(far_end.fileno())]
        with far_end, log.open("ab") as output:
            started = guarded_process(
                command, env=variables, stdout=output, stderr=output, pass_fds=[far_end.fileno()]
            )
            try:
                self._process = self._resources.enter_context(started)
            except OSError as error:
                self.close()
                raise Unavailable(f"cannot run {python}: {error.strerror}") from error

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def pids(self) -> list[int]:
        return [self.pid, *(guest.pid for guest in self._guests)]

    def adopt_legacy_process(self) -> None:
        """From now on, the child that holds its framework is suspended and ended with it."""
        self._guests = psutil.Process(self.pid).children()
        self.suspend()

    def _signal(self, number: signal.Signals) -> None:
        for guest in self._guests:
            with suppress(psutil.Error):
                guest.send_signal(number)
        self._process.send_signal(number)

    def call(self, method: str, expected_seconds: float = 0, /, **arguments: Any) -> Any:
        """Block until the worker answers. Raises a `Failure` that names the cause.

        The timeout starts once a call that is meant to be long has had its `expected_seconds`.
        """
        try:
            return self.ask(method, expected_seconds, **arguments)
        finally:
            self.suspend()

    def suspend(self) -> None:
        """Idle thread pools spin, and would slow down whichever worker is timed next."""
        self._signal(signal.SIGSTOP)

    def ask(self, method: str, expected_seconds: float = 0, /, **arguments: Any) -> Any:
        """A call that leaves it running."""
        self._signal(signal.SIGCONT)
        try:
            self._channel.send_bytes(
                json.dumps({"method": method, "arguments": arguments}).encode()
            )
            if not self._channel.poll(min(self._timeout + expected_seconds, _LONGEST_WAIT)):
                raise Timeout(f"no answer within {self._timeout:g} s; see {self._log}")
            reply = json.loads(self._channel.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._cause_of_death() from None
        if "value" in reply:
            return reply["value"]
        kind = FAILURES[reply["status"]]
        raise kind(reply["reason"] + ("" if kind is Unsupported else f"; see {self._log}"))

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        self._resources.close()

    def _cause_of_death(self) -> Failure:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        code, where = self._process.returncode, f"; see {self._log}"
        if code is None:
            return Died(f"the worker stopped answering{where}")
        if code >= 0:
            return Died(f"the worker {how_it_ended(code)}{where}")
        if code == -signal.SIGKILL:
            kills = out_of_memory_kills()
            if kills is None or kills != self._kills_before:
                return OutOfMemory("the system killed the worker for memory; try a smaller batch")
        # C++ aborts on an allocation that fails.
        if b"std::bad_alloc" in self._log.read_bytes()[-20_000:]:
            return OutOfMemory(f"the worker could not allocate memory{where}")
        return Died(f"the worker {how_it_ended(code)}{where}")
