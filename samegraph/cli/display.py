"""Progress on standard error: one live line in a terminal, a line per step elsewhere."""

import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rich import progress as widgets
from rich.console import Console
from rich.table import Column

from samegraph.names import printable
from samegraph.progress import Progress
from samegraph.tables.formatting import duration

_FRAME_SECONDS = 0.2


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """Show progress on standard error while the block runs."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _LineProgress()
        return
    with closing(_LiveProgress(console)) as live:
        yield live


def _position(number: int, total: int, seconds_left: float | None) -> str:
    if seconds_left is None:
        return f"{number}/{total}"
    return f"{number}/{total}, about {duration(seconds_left)} left"


class _LineProgress(Progress):
    def __init__(self) -> None:
        self._shown_notes: set[str] = set()

    def cell(self, number: int, total: int, name: str, seconds_left: float | None) -> None:
        self.step(f"Cell {_position(number, total, seconds_left)}: {name}")

    def step(self, text: str) -> None:
        # Write the text and its newline at once, so that threads do not mix their lines.
        print(f"{printable(text)}\n", end="", file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        if text not in self._shown_notes:
            self._shown_notes.add(text)
            self.step(text)


class _LiveProgress(Progress):
    def __init__(self, console: Console) -> None:
        text = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        self._bar = widgets.Progress(
            widgets.SpinnerColumn(),
            widgets.TextColumn("{task.description}", markup=False, table_column=text),
            widgets.BarColumn(bar_width=16),
            widgets.TaskProgressColumn(),
            widgets.TimeElapsedColumn(),
            console=console,
            auto_refresh=False,
            transient=True,
            expand=True,
        )
        self._text = "Starting"
        self._shown_notes: set[str] = set()
        self._sweep = self._bar.add_task("", visible=False)
        self._task = self._bar.add_task(self._text, total=None)
        # `_replacing` stops two threads from replacing the current step's line at once.
        self._may_animate, self._replacing = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._bar.start()
        self._animator = threading.Thread(target=self._animate, daemon=True)
        self._animator.start()

    def _animate(self) -> None:
        while not self._closed.wait(_FRAME_SECONDS):
            with self._may_animate:
                self._bar.refresh()

    def _show(self, text: str, total: int | None) -> None:
        with self._replacing:
            self._text = printable(text)
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task(self._text, total=total)

    def cell(self, number: int, total: int, name: str, seconds_left: float | None) -> None:
        text = printable(f"{_position(number, total, seconds_left)}: {name}")
        self._bar.update(
            self._sweep, description=text, total=total, completed=number - 1, visible=True
        )

    def step(self, text: str) -> None:
        self._show(text, None)

    def note(self, text: str) -> None:
        if text not in self._shown_notes:
            self._shown_notes.add(text)
            self._bar.console.out(printable(text), highlight=False)

    def detail(self, text: str) -> None:
        self._bar.update(self._task, description=f"{self._text}: {text}")

    @contextmanager
    def measuring(self, text: str, rounds: int) -> Iterator[None]:
        # Hold the lock to pause the animation, which would take CPU time from the workers.
        with self._may_animate:
            self._show(text, rounds)
            yield

    def round_done(self) -> None:
        self._bar.update(self._task, advance=1, refresh=True)

    def close(self) -> None:
        self._closed.set()
        self._animator.join()
        self._bar.stop()
