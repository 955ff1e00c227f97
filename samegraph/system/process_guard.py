"""Child processes that cannot outlive this one. Standard library only."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

# Its input closes when we end, by whatever means, and it then kills its process group. That
# reaches a child that is suspended or hung, and the child's own children.
_GUARD = ["/bin/sh", "-c", "trap '' HUP; read _; kill -s KILL 0"]


@contextmanager
def guarded_process(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a process that is killed, with its children, when the block or this process ends."""
    quiet = subprocess.DEVNULL
    with (
        subprocess.Popen(
            _GUARD, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
        ) as guard,
        subprocess.Popen(command, stdin=quiet, process_group=guard.pid, **options) as child,
    ):
        try:
            yield child
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(guard.pid, signal.SIGKILL)


def how_it_ended(code: int) -> str:
    """A process's return code in words, such as "exited with code 1" or "died of signal 9"."""
    if code >= 0:
        return f"exited with code {code}"
    return f"died of signal {-code} ({signal.strsignal(-code)})"
