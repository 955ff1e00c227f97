"""Writes several output files, so that one that fails does not stop the others."""

from collections.abc import Callable, Iterable

from samegraph.errors import UsageError, WriteFailure


def write_each(writers: Iterable[Callable[[], None]]) -> None:
    """Call them all, and then raise `WriteFailure` with what went wrong."""
    failures = []
    for write in writers:
        try:
            write()
        except (WriteFailure, UsageError) as error:
            failures.append(str(error))
    if failures:
        raise WriteFailure("; ".join(failures))
