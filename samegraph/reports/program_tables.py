"""Tables of the timed programs' memory layouts, compile times and FLOP/s."""

from samegraph.enums import PHASES, Status
from samegraph.results.records import Row
from samegraph.tables.formatting import figure, percent
from samegraph.tables.grouping import Group
from samegraph.tables.table import Table, table_by_row


def layout_table(groups: list[Group]) -> Table:
    """The layout that each backend ran fastest in, and the time spent compiling.

    A compile time is left out if other workers were starting at the same time.
    """

    def cells_of(row: Row) -> list[str] | None:
        tried = dict(row.data_format_ms)
        compiling = row.startup_seconds.get("compilation") if row.started_alone else None
        if row.status != Status.OK or not (tried or compiling):
            return None
        kept = tried.pop(row.data_format or "", None)
        others = ", ".join(f"{name} took {ms / kept:.2f}x" for name, ms in tried.items() if kept)
        return [str(row.data_format) if kept else "", others, figure(compiling)]

    return table_by_row("Program", ("Layout", "Other layout", "Compiling, s"), groups, cells_of)


def compile_time_notes(rows: list[Row]) -> list[str]:
    """Says how to get the compile times, if `layout_table` leaves any out."""
    if any(row.startup_seconds.get("compilation") and not row.started_alone for row in rows):
        return ["Compile times are measured only with --cold-start."]
    return []


def compute_table(groups: list[Group]) -> Table:
    """The FLOP/s of a whole step, and their share of what a large matrix product reaches."""

    def cells_of(row: Row) -> list[str] | None:
        step = (row.phases or {}).get(PHASES[row.mode][-1])
        if not (step and step.flops_per_second and row.is_ranked):
            return None
        rate, peak = step.flops_per_second, row.matmul_flops_per_second
        return [figure(rate, 1e9), percent(rate / row.replicas / peak if peak else None)]

    return table_by_row("Compute", ("GFLOP/s", "% of peak"), groups, cells_of)
