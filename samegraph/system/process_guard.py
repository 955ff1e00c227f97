"""Child processes that cannot outlive this one. Standard library only."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import Any

# The guard is a shell that waits for its stdin to close, which happens however this process ends.
# It then kills its process group: the child, even if suspended or hung, and the child's children.
_GUARD = ["/bin/sh", "-c", "trap '' HUP; read _; kill -s KILL 0"]


@contextmanager
def guarded_process(command: Sequence[str], **options: Any) -> Iterator[Popen[bytes]]:
    """Start a process that is killed, with its children, on exit or when this process ends."""
    with (
        Popen(_GUARD, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0) as guard,
        Popen(command, stdin=DEVNULL, process_group=guard.pid, **options) as child,
    ):
        try:
            yield child
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(guard.pid, signal.SIGKILL)


def run_guarded(command: Sequence[str], **options: Any) -> tuple[int, str]:
    """Run a `guarded_process` to its end. Returns its exit code, and its stdout with its stderr."""
    with guarded_process(command, stdout=PIPE, stderr=STDOUT, **options) as process:
        output = process.communicate()[0].decode(errors="replace")
    return process.returncode, output


def how_it_ended(code: int) -> str:
    """A process's return code in words, such as "exited with code 1" or "died of signal 9"."""
    if code >= 0:
        return f"exited with code {code}"
    return f"died of signal {-code} ({signal.strsignal(-code)})"
