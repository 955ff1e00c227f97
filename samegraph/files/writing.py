"""Writes several output files, so that one that fails does not stop the others."""

from collections.abc import Callable, Iterable

from samegraph.errors import UsageError, WriteFailure


def write_each(writers: Iterable[Callable[[], None]]) -> None:
    """Call every writer, and then raise one `WriteFailure` for all that failed."""
    failures = []
    for write in writers:
        try:
            write()
        except (WriteFailure, UsageError) as error:
            failures.append(str(error))
    if failures:
        raise WriteFailure("; ".join(failures))
