"""How the harness says what it is doing. This one stays silent; the command line draws."""

from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    def cell(self, number: int, total: int, name: str, seconds_left: float | None) -> None:
        """A sweep has come to its next cell."""

    def step(self, text: str) -> None:
        """A new piece of work has begun."""

    def note(self, text: str) -> None:
        """Something that the user should know now, which is shown once and stays."""

    def detail(self, text: str) -> None:
        """How the current piece is going."""

    @contextmanager
    def measuring(self, text: str, rounds: int) -> Iterator[None]:
        """While this lasts, the display may use the processor only within `round_done`."""
        yield

    def round_done(self) -> None:
        pass
