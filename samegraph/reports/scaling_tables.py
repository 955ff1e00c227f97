"""The tables of programs that ran as several replicas."""

from samegraph.enums import Status
from samegraph.results.measures import Power, Scaling
from samegraph.results.records import Row
from samegraph.tables.formatting import figure, percent
from samegraph.tables.grouping import Group
from samegraph.tables.table import Line, Table, table_by_row

_EFFICIENCY = "Efficiency is against one replica with the same batch and threads."
_EXCHANGE = " All-reduce is what that adds to an iteration. Intervals are 95%."


def scaling_tables(groups: list[Group]) -> list[Table]:
    """The scaling efficiency, and each replica's GPU memory and power."""
    return [_scaling(groups), _gpus(groups)]


def _sound(row: Row) -> Scaling | None:
    return row.scaling if row.status == Status.OK else None


def _scaling(groups: list[Group]) -> Table:
    def cells_of(row: Row) -> list[str] | None:
        if not ((each := _sound(row)) and (rate := each.samples_per_second_per_replica)):
            return None
        efficiencies = " to ".join(f"{100 * end:.0f}" for end in each.efficiency_ci or ())
        exchanges = " to ".join(map(_brief, each.communication_ci_ms or ()))
        return [
            *(figure(rate), figure(rate * row.replicas)),
            *(percent(each.efficiency), efficiencies),
            *(_brief(each.communication_ms), exchanges),
        ]

    found = [each for group in groups for row in group.rows if (each := _sound(row))]
    legend = "Each and All are samples per second, of one replica and of all together. "
    legend += _EFFICIENCY * any(each.efficiency for each in found)
    legend += _EXCHANGE * any(each.communication_ms is not None for each in found)
    header = ("Each", "All", "Efficiency", "", "All-reduce, ms", "")
    return table_by_row("Scaling", header, groups, cells_of, legend.strip())


def _brief(ms: float | None) -> str:
    return "" if ms is None else f"{ms:.{2 if abs(ms) < 1 else 1 if abs(ms) < 100 else 0}f}"


def _gpus(groups: list[Group]) -> Table:
    lines: list[Line] = []
    for group in groups:
        shown = [
            (
                f"  {row.label}",
                " ".join(filter(None, (seat.host, seat.device))),
                *(figure(size, 1e6) for size in (seat.allocator_bytes, seat.card_bytes)),
                figure((seat.power or Power()).watts),
                percent((seat.power or Power()).utilisation),
            )
            for row in group.rows
            for seat in (row.scaling.seats if row.scaling else ())
            if seat.allocator_bytes or seat.card_bytes or seat.power
        ]
        lines += [group.heading(group.mode), *shown] if shown else []
    return Table("GPUs", ("GPUs", "", "Tensors, MB", "Process, MB", "W", "Busy"), "<<>>>>", lines)
