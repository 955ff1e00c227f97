"""Tables of data-parallel runs."""

from samegraph.enums import Status
from samegraph.results.measures import Power, Scaling
from samegraph.results.records import Row
from samegraph.tables.formatting import figure, percent
from samegraph.tables.grouping import Group
from samegraph.tables.table import Line, Table, table_by_row

_EFFICIENCY = " Efficiency is relative to one replica with the same batch size and threads."
_ALL_REDUCE = " All-reduce is the time that it adds to an iteration. Intervals are 95%."


def _valid_scaling(row: Row) -> Scaling | None:
    return row.scaling if row.status == Status.OK else None


def scaling_table(groups: list[Group]) -> Table:
    """The throughput, scaling efficiency and all-reduce time of each data-parallel run."""

    def cells_of(row: Row) -> list[str] | None:
        if not ((each := _valid_scaling(row)) and (rate := each.samples_per_second_per_replica)):
            return None
        efficiency_ci = " to ".join(f"{100 * end:.0f}" for end in each.efficiency_ci or ())
        all_reduce_ci = " to ".join(map(_format_ms, each.communication_ci_ms or ()))
        cells = [figure(rate), figure(rate * row.replicas), percent(each.efficiency), efficiency_ci]
        return [*cells, _format_ms(each.communication_ms), all_reduce_ci]

    found = [each for group in groups for row in group.rows if (each := _valid_scaling(row))]
    legend = "Per replica and Total are samples per second."
    if any(each.efficiency for each in found):
        legend += _EFFICIENCY
    if any(each.communication_ms is not None for each in found):
        legend += _ALL_REDUCE
    header = ("Per replica", "Total", "Efficiency", "", "All-reduce, ms", "")
    return table_by_row("Scaling", header, groups, cells_of, legend)


def _format_ms(ms: float | None) -> str:
    return "" if ms is None else f"{ms:.{2 if abs(ms) < 1 else 1 if abs(ms) < 100 else 0}f}"


def gpu_table(groups: list[Group]) -> Table:
    """The GPU memory, power and utilisation of each replica.

    A row's `seats` has one entry for each replica. `allocator_bytes` is the framework's count of
    its tensors, and `card_bytes` the whole process's use of the GPU.
    """
    lines: list[Line] = []
    for group in groups:
        shown = [
            (
                f"  {row.label}",
                " ".join(filter(None, (replica.host, replica.device))),
                *(figure(size, 1e6) for size in (replica.allocator_bytes, replica.card_bytes)),
                figure((replica.power or Power()).watts),
                percent((replica.power or Power()).utilisation),
            )
            for row in group.rows
            for replica in (row.scaling.seats if row.scaling else ())
            if replica.allocator_bytes or replica.card_bytes or replica.power
        ]
        if shown:
            lines += [group.heading(group.mode), *shown]
    header = ("GPUs", "", "Tensors, MB", "Process, MB", "Watts", "GPU util")
    return Table("GPUs", header, "<<>>>>", lines)
