"""The interface through which a run reports its progress."""

from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    """Receives progress events and ignores them. The command line has a subclass that draws."""

    def cell(self, number: int, total: int, name: str, seconds_left: float | None) -> None:
        """Report that a sweep has reached its next cell."""

    def step(self, text: str) -> None:
        """Report that a new piece of work has begun."""

    def note(self, text: str) -> None:
        """Show a message once, at once, and leave it on the screen."""

    def detail(self, text: str) -> None:
        """Report how the current piece of work is going."""

    @contextmanager
    def measuring(self, text: str, rounds: int) -> Iterator[None]:
        """Mark a block that is timed. In it, the display may use the CPU only in `round_done`."""
        yield

    def round_done(self) -> None:
        """Report that one round of timing has finished."""
