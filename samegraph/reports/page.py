"""Results as one HTML page that needs nothing else, and their main plots as one picture."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from samegraph.errors import UsageError
from samegraph.files.streams import write_output
from samegraph.reports.charts import CHART_WIDTH
from samegraph.reports.markup import add
from samegraph.reports.merging import NOT_ACROSS, environment_table, merged, part_title
from samegraph.reports.plots import Plots
from samegraph.reports.sections import Section, notes, sections
from samegraph.results.records import RunResults
from samegraph.results.sharing import shareable
from samegraph.tables.grouping import grouped, groups_of
from samegraph.tables.table import Table

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_FEW_CELLS, _FEW_LINES = 4, 60
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: white;
  max-width: 1080px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { border-bottom: 2px solid #1c2430; margin-top: 1.8em }
h3 { font-size: 1.25em; margin: 1.6em 0 .2em }
summary { cursor: pointer; font-weight: 600; margin: .9em 0 .3em }
nav a { margin-right: 1em }
p, ul { margin: .3em 0 }
.quiet { color: #5b6675; font-size: .92em }
.problem { border-left: 4px solid #c00000; background: #fdf3f2; padding: .4em .8em; margin: .6em 0 }
.charts { display: flex; flex-wrap: wrap; gap: 8px 24px; align-items: start }
svg { max-width: 100%; height: auto }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 2px 9px; text-align: left; border-bottom: 1px solid #e3e7ed }
th[colspan] { background: #f2f4f7 }
.number { text-align: right }
"""


def write_page(runs: Sequence[RunResults], path: Path) -> None:
    page, parts = Element("html", lang="en"), merged([*map(shareable, runs)])
    head, body = add(page, "head"), add(page, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", http_equiv="Content-Security-Policy", content=_POLICY)
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", "samegraph results")
    add(head, "style").text = _STYLE
    add(body, "h1", "samegraph results")
    if len(parts) > 1:
        add(body, "p", NOT_ACROSS)
    plots = Plots(row for part in parts for row in part.rows)
    for number, part in enumerate(parts):
        _part(add(body, "section"), part, plots, f"part{number}")
    write_output(path, f"<!DOCTYPE html>\n{tostring(page, 'unicode', method='html')}\n")


def _part(parent: Element, results: RunResults, plots: Plots, anchor: str) -> None:
    add(parent, "h2", part_title(results))
    listed, models = add(parent, "ul", class_="quiet"), sections(results)
    for note in notes(results):
        add(listed, "li", note)
    links = add(parent, "nav")
    for number, section in enumerate(models):
        if len(models) > 1:
            add(links, "a", section.model, href=f"#{anchor}-{number}").tail = " "
        add(parent, "h3", section.model, id=f"{anchor}-{number}")
        _section(parent, section, plots)
    _table(parent, environment_table(results.environment))


def _section(parent: Element, section: Section, plots: Plots) -> None:
    add(parent, "p", "; ".join(filter(None, section.facts)), class_="quiet")
    for problem in section.problems:
        box = add(parent, "div", problem.text, class_="problem")
        for fact in problem.facts:
            add(box, "p", ": ".join(fact), class_="quiet")
    groups, is_few = section.groups, len(section.groups) <= _FEW_CELLS
    rows = [row for group in groups for row in group.rows]
    _charts(parent, "Learning", (chart for group in groups for chart in plots.curves(group)))
    _charts(parent, "Scaling", plots.scalings(rows))
    _charts(parent, "Throughput against latency", plots.throughputs(rows))
    _charts(parent, "Memory", plots.memories(rows))
    _charts(parent, "Ranking", (x for group in groups for x in plots.rankings(group)), is_few)
    distributions = (chart for group in groups for chart in plots.distributions(group))
    _charts(parent, "Latency distributions", distributions, is_few)
    for table in section.tables:
        _table(parent, table)
    _charts(parent, "Parity by node", plots.parities(rows))


def _fold(parent: Element, title: str, is_open: bool) -> Element:
    fold = add(parent, "details", **({"open": ""} if is_open else {}))
    add(fold, "summary", title)
    return fold


def _charts(parent: Element, title: str, charts: Iterable[Element], is_open: bool = True) -> None:
    if drawn := list(charts):
        add(_fold(parent, title, is_open), "div", class_="charts").extend(drawn)


def _table(parent: Element, table: Table) -> None:
    fold = _fold(parent, table.title, len(table.lines) <= _FEW_LINES)
    grid = add(add(fold, "div", class_="wide"), "table")
    header = ["" if name == table.title else name for name in table.header]
    for index, line in enumerate([header, *table.lines]):
        row = add(grid, "tr")
        if isinstance(line, str):
            add(row, "th", line, colspan=len(header))
            continue
        for cell, side in zip(line, table.alignments, strict=True):
            add(
                row,
                "td" if index else "th",
                cell.strip(),
                **({"class_": "number"} if side == ">" else {}),
            )
    if table.legend:
        add(fold, "p", table.legend, class_="quiet")


def write_picture(runs: Sequence[RunResults], path: Path) -> None:
    write_output(path, picture(runs))


def picture(runs: Sequence[RunResults]) -> str:
    """The main plots as SVG. Raises `UsageError` if there are none."""
    parts = merged([*map(shareable, runs)])
    plots, top = Plots(row for part in parts for row in part.rows), 0.0
    svg, across = Element("svg", xmlns="http://www.w3.org/2000/svg"), 0
    add(svg, "rect", width="100%", height="100%", fill="white")
    for part in parts:
        models = grouped(part.rows, lambda row: row.model).values()
        charts = [x for rows in models for group in groups_of(rows) for x in plots.curves(group)]
        charts += [chart for rows in models for chart in plots.scalings(rows)]
        if charts := charts + [chart for rows in models for chart in plots.throughputs(rows)]:
            add(
                svg,
                "text",
                part_title(part),
                x=8,
                y=top + 16,
                font_family="sans-serif",
                font_size=12,
            )
            top, across = top + 22, max(across, min(2, len(charts)))
        for start in range(0, len(charts), 2):
            for column, chart in enumerate(pair := charts[start : start + 2]):
                chart.attrib |= {"x": str(CHART_WIDTH * column), "y": str(top)}
                svg.append(chart)
            top += max(float(chart.attrib["height"]) for chart in pair)
    if not across:
        raise UsageError(
            "--svg plots training, scaling, or a model over its batch sizes, and none here has two"
        )
    svg.attrib |= {
        "viewBox": f"0 0 {CHART_WIDTH * across} {top}",
        "width": str(CHART_WIDTH * across),
    }
    return tostring(svg, "unicode") + "\n"
