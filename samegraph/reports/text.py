"""Formats results as plain text that fits 80 columns, in a terminal or a pipe."""

import textwrap
from collections.abc import Sequence

from samegraph.names import printable
from samegraph.reports.sections import Problem, notes, sections
from samegraph.results.records import RunResults
from samegraph.tables.table import WIDTH, Line, Table


def render(results: RunResults, top: int = 15, details: bool = False) -> str:
    """The whole report as text.

    `top` is how many nodes a profile shows, and `details` adds the secondary tables.
    """
    paragraphs = [] if results.rows else [["Nothing was finished."]]
    for section in sections(results, top):
        facts = [f"{section.model}: {section.facts[0]}", *section.facts[1:]]
        paragraphs.append([line for fact in facts for line in wrapped(fact)])
        paragraphs += map(table_lines, section.tables)
        if details:
            paragraphs += map(table_lines, section.detail_tables)
        paragraphs.append([line for finding in section.findings for line in wrapped(finding)])
        paragraphs += map(_problem, section.problems)
    paragraphs.append([line for note in notes(results, details) for line in wrapped(note)])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines)


def table_lines(table: Table) -> list[str]:
    """A table as lines of text. Optional columns are dropped until it fits the width."""
    lines = [table.header, *table.lines]
    for count in range(len(table.dispensable) + 1):
        kept = [n for n, name in enumerate(table.header) if name not in table.dispensable[:count]]
        shown = columns(
            [line if isinstance(line, str) else [line[n] for n in kept] for line in lines],
            "".join(table.alignments[n] for n in kept),
        )
        # `columns` returns a heading as the same object, so this measures only the table's rows.
        cells = (text for text, line in zip(shown, lines, strict=True) if text is not line)
        if max(map(len, cells)) <= WIDTH:
            break
    return shown + wrapped(table.legend)


def columns(lines: Sequence[Line], alignments: str) -> list[str]:
    """Align lines in columns, by a `<` or `>` for each. A string is a heading, and stays as is."""
    shown = [line if isinstance(line, str) else [*map(printable, line)] for line in lines]
    cells = [line for line in shown if not isinstance(line, str)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else " "

    def aligned(line: Sequence[str]) -> str:
        return gap.join(map("{:{}{}}".format, line, alignments, widths)).rstrip()

    return [line if isinstance(line, str) else aligned(line) for line in shown]


def wrapped(text: str, indent: str = "  ", width: int = WIDTH) -> list[str]:
    """Wrap text into lines, and indent all but the first."""
    # Never break inside a word, so that paths and node names can be copied.
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _problem(problem: Problem) -> list[str]:
    return wrapped(problem.text) + [
        f"  {'' if index else label:<12}{line}"
        for label, fact in problem.facts
        for index, line in enumerate(wrapped(fact, "", WIDTH - 14))
    ]
