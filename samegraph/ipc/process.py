"""The parent's side of a worker process: starting it, calling it, and explaining its death."""

import pickle
import signal
import subprocess
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Generic, cast

import psutil

from samegraph.errors import Failure, OutOfMemory, Timeout, Unavailable, Unsupported, WorkerDied
from samegraph.ipc.messages import Proxy, Request, encode
from samegraph.ipc.protocol import S, ServiceModule
from samegraph.system.interrupts import raise_if_interrupted
from samegraph.system.limits import out_of_memory_kills
from samegraph.system.process_guard import guarded_process, how_it_ended

_ENTRY = Path(__file__).parent.parent / "worker" / "entry.py"
# In seconds. Waits are capped, since the system call takes milliseconds in 32 bits.
_LONGEST_WAIT = 2e6


class Worker(Generic[S]):
    """A process that serves the protocol `S`.

    It is suspended (SIGSTOP) between calls, so that its idle threads cannot slow another worker.
    """

    def __init__(
        self, python: str, service: ServiceModule[S], env: dict[str, str], log: Path, timeout: float
    ) -> None:
        self.python, self._log, self._timeout = python, log, timeout
        self._legacy_processes: list[psutil.Process] = []
        self._kills_before = out_of_memory_kills()
        self._resources = ExitStack()
        self._channel, far_end = Pipe()
        self._resources.callback(self._channel.close)
        fd = far_end.fileno()
        command = [python, "-P", "-u", str(_ENTRY), service.name, str(fd)]
        with far_end, log.open("ab") as output:
            started = guarded_process(command, env=env, stdout=output, stderr=output, pass_fds=[fd])
            try:
                self._process = self._resources.enter_context(started)
            except OSError as error:
                self.close()
                raise Unavailable(f"cannot run {python}: {error.strerror}") from error

    @property
    def pids(self) -> list[int]:
        """The ids of the worker and then of its legacy subprocess, if it has one.

        That subprocess runs a framework whose Python is too old for the worker itself.
        """
        return [self._process.pid, *(child.pid for child in self._legacy_processes)]

    def adopt_legacy_process(self) -> None:
        """Find the worker's legacy subprocess, to suspend and kill it along with the worker."""
        self._legacy_processes = psutil.Process(self._process.pid).children()
        self.suspend()

    def _signal(self, number: signal.Signals) -> None:
        for child in self._legacy_processes:
            with suppress(psutil.Error):
                child.send_signal(number)
        self._process.send_signal(number)

    def rpc(self, expected_seconds: float = 0) -> S:
        """The service. A call blocks until it is answered, or raises a `Failure` with the cause.

        `expected_seconds` is how long a call is meant to take, and is added to the timeout.
        """
        return cast(S, Proxy(self.call, expected_seconds))

    def call(self, request: Request) -> Any:
        """Send a request, wait for the reply, and suspend the worker again."""
        try:
            return self.call_and_keep_running(request)
        finally:
            self.suspend()

    def suspend(self) -> None:
        """Stop the process. Its idle threads would spin, and slow the worker that is timed next."""
        self._signal(signal.SIGSTOP)

    def call_and_keep_running(self, request: Request) -> Any:
        """Send a request and wait for the reply."""
        raise_if_interrupted()
        self._signal(signal.SIGCONT)
        try:
            self._channel.send_bytes(encode(request))
            if not self._channel.poll(min(self._timeout + request.expected_seconds, _LONGEST_WAIT)):
                raise Timeout(f"no answer within {self._timeout:g} s; see {self._log}")
            reply = pickle.loads(self._channel.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._cause_of_death() from None
        if isinstance(reply, Unsupported):
            raise reply
        if isinstance(reply, Failure):
            raise type(reply)(f"{reply}; see {self._log}")
        return reply

    def kill(self) -> None:
        """End the process now, also while another thread is waiting for its reply."""
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        """End the process, and release its socket."""
        self._resources.close()

    def _cause_of_death(self) -> Failure:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        code = self._process.returncode
        if code is None:
            return WorkerDied(f"the worker stopped answering; see {self._log}")
        if code == -signal.SIGKILL:
            # Blame memory, unless the kernel's count shows that it has killed nothing for that.
            kills = out_of_memory_kills()
            if kills is None or kills != self._kills_before:
                return OutOfMemory("the system killed the worker for memory; try a smaller batch")
        # C++ aborts when an allocation fails, so look for its message at the end of the log.
        if code < 0 and b"std::bad_alloc" in self._log.read_bytes()[-20_000:]:
            return OutOfMemory(f"the worker could not allocate memory; see {self._log}")
        return WorkerDied(f"the worker {how_it_ended(code)}; see {self._log}")
