"""What a command that runs backends must provide.

Workloads are imported for `--help`, so each imports its cell, and with it NumPy, only on use.
A workload is one such command. A measurement is an optional extra, such as memory or energy.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from samegraph.config import options as opts
from samegraph.config.option_groups import OptionGroups, Options
from samegraph.enums import Mode
from samegraph.errors import UsageError
from samegraph.measurements.registry import measurements_of
from samegraph.results.records import RunResults
from samegraph.run_config import RunConfig
from samegraph.stats.ranking import process_margin
from samegraph.tables.grouping import Group
from samegraph.tables.table import Table

if TYPE_CHECKING:
    from samegraph.workloads.cells.cell import Cell, PreparedRun


_FIRST_GROUPS = (opts.SweepOptions, opts.ModelOptions, opts.BackendOptions, opts.InterpreterOptions)
_LAST_GROUPS = (opts.InputOptions, opts.StudyOptions, opts.OutputOptions)


class Workload(ABC):
    """One command: its options, its modes, how it runs a cell, and its tables."""

    name: str
    summary: str
    examples: tuple[str, ...]
    """Command lines for `--help`, without the program's name."""
    option_groups: OptionGroups
    """Its own options, beside those of every workload and those of its measurements."""
    modes: tuple[Mode, ...] = (Mode.INFER, Mode.TRAIN)
    """The modes that it runs. `PHASES` has the phases of each."""
    is_timed = True
    """Whether it builds and runs the programs, rather than only verifying them."""
    takes_replicas = True
    """Whether it can run data-parallel replicas, as `--replicas` and `--num-gpus` ask."""

    @property
    def all_groups(self) -> OptionGroups:
        """All its options, in the order of `--help`."""
        measured = (x for each in measurements_of(self.name) for x in each.option_groups)
        return (*_FIRST_GROUPS, *self.option_groups, *measured, *_LAST_GROUPS)

    @abstractmethod
    def new_cell(self, run: "PreparedRun", mode: Mode) -> "Cell":
        """The cell that runs this mode on all backends."""

    def default_batch_size(self, options: Options) -> int | None:
        """The batch size for when none is given. None leaves it to the model."""
        return None

    def check(self, config: RunConfig) -> None:
        """Raise `UsageError` for options that do not go together."""
        for measurement in measurements_of(self.name):
            measurement.check(config)
        timing = config.options[opts.TimingOptions]
        least = process_margin(timing.repeats)
        is_out_of_reach = len(config.backends) > 1 and (timing.resolution_share or 1) <= least
        if is_out_of_reach and timing.time_limit is None:
            raise UsageError(
                f"--resolution {timing.resolution} is out of reach, since ratios allow {least:.2%}"
                " for differences between processes: raise --repeats to lower that"
            )

    def conclude(self, results: RunResults) -> None:
        """Add to the results what follows from all their rows together."""
        return

    def tables(self, groups: list[Group]) -> list[Table]:
        """This command's tables for one model. The rows may come from any command.

        Each group holds rows that were measured together. The caller drops empty tables.
        """
        return []


def is_verify_only(groups: list[Group]) -> bool:
    """Whether all rows come from `verify`, and so have verdicts and no times."""
    return all(row.phases is None for group in groups for row in group.rows)
