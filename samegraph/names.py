"""Names that users type: case is ignored, and a misspelling gets a suggestion."""

import difflib
from collections.abc import Iterable
from typing import TypeVar

from samegraph.errors import UsageError

_Name = TypeVar("_Name", bound=str)


def choose(what: str, typed: str, known: Iterable[_Name]) -> _Name:
    """The known name that the user typed. `what` is the kind of name, for the error."""
    names = {str(name): name for name in known}
    name = typed.strip().lower()
    if name in names:
        return names[name]
    close = difflib.get_close_matches(name, names, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
    raise UsageError(f"unknown {what} {typed!r}; {hint}")


def file_stem(label: str) -> str:
    """A backend's label for use in a file name. Some file systems and CI services refuse colons."""
    return label.replace(":", "_")


def printable(text: str) -> str:
    """Escape control characters, so that a name from a user's file cannot affect the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
