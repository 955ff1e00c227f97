"""What a cell is given, and what it must provide."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from samegraph.datasets.loader import Loader
from samegraph.distributed.host import Host
from samegraph.enums import Mode
from samegraph.execution.context import RunContext
from samegraph.results.records import Row


@dataclass(frozen=True)
class PreparedRun:
    """A run whose model and data are ready."""

    context: RunContext
    modes: list[Mode]
    """The requested modes that the model can run."""
    loader: Loader | None
    """The data loader, or None without a data set."""
    scratch: Path
    """A temporary folder that lasts as long as the run."""
    hosts: Sequence[Host] = ()
    """The hosts, if the replicas run on several. The first is this machine."""


class Cell(Protocol):
    """One model, batch size and mode, on all the chosen backends."""

    def run(self) -> None:
        """Do the work. A backend's failure goes into its row."""

    def rows(self) -> list[Row]:
        """The rows that have a result. After an interruption, some backends may have none."""
