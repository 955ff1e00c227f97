"""Starts and checks as many backends at once as fit in the host's memory.

A session is one backend's worker and row, in one mode.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from samegraph.execution.session import BackendSession
from samegraph.system.limits import available_memory, usable_cores

# A parity check needs about this many times the memory of the program alone.
_CHECK_MEMORY = 2.5


def start_those_that_fit(waiting: list[BackendSession]) -> list[BackendSession]:
    """Pop sessions from the front of `waiting` and start them while memory allows, at least one."""
    started: list[BackendSession] = []
    needed = _CHECK_MEMORY * sum(session.estimated_bytes for session in waiting)
    if all(x.config.starts_side_by_side for x in waiting) and needed < available_memory():
        started += waiting
        waiting.clear()
        _start_side_by_side(started)
    while waiting:
        running = [session for session in started if session.is_running]
        if running and available_memory() < _bytes_for_a_check(running):
            break
        started.append(waiting.pop(0))
        started[-1].start()
    return started


def _start_side_by_side(sessions: list[BackendSession]) -> None:
    """Build several programs at once, and then those that choose something by timing."""
    alone = []

    def builds() -> Iterator[Callable[[], None]]:
        for session in sessions:
            session.load()  # in this thread, since it may install a framework
            if session.builds_alone:
                alone.append(session)
            else:
                yield session.build
        # Evaluate the reference while those programs are built.
        if unchecked := [session for session in sessions if session.lacks_verdict]:
            unchecked[0].context.reference_data(unchecked[0].row.mode)

    _run_at_once(builds(), usable_cores(), sessions)
    for session in alone:
        session.build()


def check_parity_of(sessions: list[BackendSession]) -> None:
    """Run the sessions' pending parity checks.

    Two run at a time if memory allows, since tracing a graph uses only one core.
    """
    checks = [check for session in sessions if (check := session.pending_check())]
    at_once = 1 if available_memory() < 2 * _bytes_for_a_check(sessions) else 2
    _run_at_once(checks, at_once, sessions)


def _run_at_once(
    tasks: Iterable[Callable[[], None]], at_once: int, sessions: list[BackendSession]
) -> None:
    """Run tasks in threads. After an error or Ctrl-C, end the workers that they wait for."""
    with ThreadPoolExecutor(at_once) as pool:
        try:
            for running in [pool.submit(task) for task in tasks]:
                running.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for session in sessions:
                session.cancel()
            raise


def _bytes_for_a_check(sessions: list[BackendSession]) -> float:
    return _CHECK_MEMORY * max(session.peak_bytes for session in sessions)
