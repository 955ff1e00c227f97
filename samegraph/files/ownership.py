"""Marks the folders that samegraph makes, which are the only ones that it may delete."""

from pathlib import Path

MARK = ".made-by-samegraph"


def make_own(folder: Path) -> None:
    """Make the folder and mark it as samegraph's. A folder that is not empty is not marked."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / MARK).touch()


def is_own(folder: Path) -> bool:
    """Whether samegraph made this folder, and so may delete it."""
    return (folder / MARK).is_file()
