"""A table that is independent of its output format: text, Markdown or HTML."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samegraph.results.records import Row
from samegraph.tables.grouping import Group

WIDTH = 80
"""The most characters in a line of a text table."""
Line = str | Sequence[str]
"""One line of a table: its cells, or a heading."""


@dataclass(frozen=True)
class Table:
    """A table's contents. `alignments` has `<` or `>` for each column."""

    title: str
    header: Sequence[str]
    alignments: str
    lines: list[Line]
    legend: str = ""
    dispensable: Sequence[str] = ()
    """The columns that text may leave out to fit its width, the least needed first."""
    is_limited_by_top: bool = False
    """Whether only its first `--top` lines are shown, after its heading."""


def table_by_row(
    title: str,
    header: Sequence[str],
    groups: list[Group],
    cells_of: Callable[[Row], Sequence[str] | None],
    legend: str = "",
) -> Table:
    """Build a table with one line for each row. Empty lines and columns are left out."""
    has_modes = len({group.mode for group in groups}) > 1
    lines: list[Line] = []
    for group in groups:
        found = [(row.label, cells_of(row)) for row in group.rows]
        if shown := [[f"  {label}", *cells] for label, cells in found if cells and any(cells)]:
            heading = group.heading(group.mode if has_modes else "")
            lines += [heading, *shown] if heading else shown
    cells = [line for line in lines if not isinstance(line, str)]
    kept = [index for index in range(1 + len(header)) if any(line[index] for line in cells)]
    return Table(
        title,
        [[title, *header][index] for index in kept],
        "".join(">" if index and header[index - 1] else "<" for index in kept),
        [line if isinstance(line, str) else [line[index] for index in kept] for line in lines],
        legend,
    )
