"""What a measurement must provide.

The modules of this package are imported for `--help`, so they import NumPy only inside functions.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from samegraph.config.option_groups import OptionGroups, Options
from samegraph.results.records import Row
from samegraph.run_config import RunConfig
from samegraph.tables.grouping import Group
from samegraph.tables.table import Table

if TYPE_CHECKING:
    from samegraph.execution.session import BackendSession


class Stage(Enum):
    """When in a cell a measurement runs. A failure fails the row, except after the rounds."""

    BEFORE_START = auto()
    """The backend's worker has not been started."""
    AFTER_BUILD = auto()
    """The program has been built, so its layout is known."""
    AFTER_ROUNDS = auto()
    """The worker is still running, with the timed program."""


class Measurement(ABC):
    """Something that is measured beside the times, with its options, its tables and its columns."""

    name: str
    """Its name in error messages, and its key in `Row.missing_phases` if it is unsupported."""
    stage = Stage.AFTER_ROUNDS
    commands: tuple[str, ...] = ("run", "latency", "profile")
    """The commands that offer it."""
    option_groups: OptionGroups = ()

    @abstractmethod
    def is_requested(self, options: Options) -> bool:
        """Whether the options ask for it."""

    @abstractmethod
    def collect(self, session: BackendSession) -> None:
        """Measure one backend, and store the result in `session.row`."""

    def check(self, config: RunConfig) -> None:
        """Raise `UsageError` if its options contradict the others."""
        return

    def tables(self, groups: list[Group]) -> list[Table]:
        """This measurement's tables for one model's rows. The caller drops empty tables."""
        return []

    def columns(self, row: Row) -> dict[str, Any]:
        """Its CSV columns, with the same names for every row."""
        return {}
