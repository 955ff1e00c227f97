"""The interface through which a run reports its progress."""

from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    """Receives progress events and ignores them. The command line has a subclass that draws.

    By default `note` and `measuring` pass their text to `step`, so overriding that is enough.
    """

    def cell(self, number: int, total: int, name: str, seconds_left: float | None) -> None:
        """Report that a sweep has reached its next cell."""

    def step(self, text: str) -> None:
        """Report that a new piece of work has begun."""

    def note(self, text: str) -> None:
        """Show a message immediately, and leave it on the screen. Displays drop repeats."""
        self.step(text)

    def detail(self, text: str) -> None:
        """Report how the current piece of work is going."""

    @contextmanager
    def measuring(self, text: str, rounds: int) -> Iterator[None]:
        """Wrap the timing rounds. During them, a display may use the CPU only in `round_done`."""
        self.step(text)
        yield

    def round_done(self) -> None:
        """Report that one round of timing has finished."""
