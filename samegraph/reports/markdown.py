"""Writes results as Markdown."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from samegraph.files.streams import write_output
from samegraph.names import printable
from samegraph.reports.merging import SEPARATE_PARTS_NOTE, environment_table, merged, part_title
from samegraph.reports.sections import notes, sections
from samegraph.results.records import RunResults
from samegraph.results.sharing import shareable
from samegraph.tables.table import Table

# What to escape. The last two alternatives keep a web address from turning into a link.
_MARKUP = re.compile(r"[\\`*_\[\]<>|#&~$@]|:(?=//)|(?<=www)\.", re.I)


def write_markdown(runs: Sequence[RunResults], path: Path) -> None:
    """Write the runs' findings, tables and notes as one Markdown file."""
    parts = merged([*map(shareable, runs)])
    blocks = ["# samegraph results"]
    if len(parts) > 1:
        blocks.append(SEPARATE_PARTS_NOTE)
    blocks += [block for part in parts for block in _blocks(part)]
    write_output(path, "\n\n".join(blocks) + "\n")


def _blocks(results: RunResults) -> Iterator[str]:
    yield f"## {escaped(part_title(results))}"
    for section in sections(results):
        yield f"### {escaped(section.model)}"
        yield from map(escaped, section.findings)
        yield _listed(section.facts)
        for each in section.tables + section.detail_tables:
            yield table(each)
            if each.legend:
                yield escaped(each.legend)
        for problem in section.problems:
            yield escaped(problem.text)
            if problem.facts:
                yield _listed([": ".join(fact) for fact in problem.facts])
    yield "### Notes and environment"
    yield _listed(notes(results))
    yield table(environment_table(results.environment))


def _listed(items: list[str]) -> str:
    return "\n".join(f"- {escaped(item)}" for item in items if item)


def table(contents: Table) -> str:
    """A table in Markdown, without its legend. A heading becomes a line in bold."""
    rule = ["---:" if side == ">" else "---" for side in contents.alignments]
    heading_column = contents.alignments.index("<")
    lines = [[*map(escaped, contents.header)], rule]
    for line in contents.lines:
        if isinstance(line, str):
            heading = f"**{escaped(line)}**"
            lines.append([heading if x == heading_column else "" for x in range(len(rule))])
        else:
            lines.append([*map(escaped, line)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def escaped(text: str) -> str:
    """Escape text so that Markdown shows it as it is."""
    return _MARKUP.sub(r"\\\g<0>", printable(text.strip()))
