"""Writes results as a self-contained HTML page, or their main plots as one SVG file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import jinja2
from markupsafe import Markup

from samegraph.errors import UsageError
from samegraph.files.streams import write_output
from samegraph.names import printable
from samegraph.reports.charts import CHART_WIDTH
from samegraph.reports.markup import add
from samegraph.reports.merging import SEPARATE_PARTS_NOTE, environment_table, merged, part_title
from samegraph.reports.plots import Plots
from samegraph.reports.sections import Section, notes, sections
from samegraph.results.records import RunResults
from samegraph.results.sharing import shareable
from samegraph.tables.grouping import grouped, groups_of

_CHARTS_PER_LINE = 2


def write_page(runs: Sequence[RunResults], path: Path) -> None:
    """Write the HTML report. Its markup and CSS are in `page.html.jinja`."""
    parts = merged([*map(shareable, runs)])
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_printable_unless_markup,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["svg"] = lambda chart: Markup(tostring(chart, "unicode", method="html"))
    page = templates.get_template("page.html.jinja").render(
        parts=parts,
        separate_parts_note=SEPARATE_PARTS_NOTE,
        part_title=part_title,
        notes=notes,
        sections=sections,
        charts_of=partial(_charts, Plots(row for part in parts for row in part.rows)),
        environment_table=environment_table,
    )
    write_output(path, page)


def _printable_unless_markup(value: object) -> str:
    return value if isinstance(value, Markup) else printable(str(value))


def _charts(plots: Plots, section: Section) -> dict[str, list[Element]]:
    rows = [row for group in section.groups for row in group.rows]
    return {
        "training": [chart for group in section.groups for chart in plots.training(group)],
        "scaling": list(plots.scaling(rows)),
        "throughput": list(plots.throughput(rows)),
        "memory": list(plots.memory(rows)),
        "ranking": [chart for group in section.groups for chart in plots.ranking(group)],
        "latency": [chart for group in section.groups for chart in plots.latency(group)],
        "parity": list(plots.parity(rows)),
    }


def write_picture(runs: Sequence[RunResults], path: Path) -> None:
    """Write the main plots as one SVG file."""
    write_output(path, picture(runs))


def picture(runs: Sequence[RunResults]) -> str:
    """The training, scaling and throughput plots as SVG. Raises `UsageError` if there are none."""
    parts = merged([*map(shareable, runs)])
    plots = Plots(row for part in parts for row in part.rows)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg")
    add(svg, "rect", width="100%", height="100%", fill="white")
    width, top = 0, 0.0
    for part in parts:
        models = grouped(part.rows, lambda row: row.model).values()
        charts = [x for rows in models for group in groups_of(rows) for x in plots.training(group)]
        charts += [chart for rows in models for chart in plots.scaling(rows)]
        charts += [chart for rows in models for chart in plots.throughput(rows)]
        if not charts:
            continue
        add(svg, "text", part_title(part), x=8, y=top + 16, font_family="sans-serif", font_size=12)
        top += 22
        width = max(width, CHART_WIDTH * min(_CHARTS_PER_LINE, len(charts)))
        for start in range(0, len(charts), _CHARTS_PER_LINE):
            line = charts[start : start + _CHARTS_PER_LINE]
            for column, chart in enumerate(line):
                chart.attrib |= {"x": str(CHART_WIDTH * column), "y": str(top)}
            svg.extend(line)
            top += max(float(chart.attrib["height"]) for chart in line)
    if not width:
        raise UsageError("--svg needs a training run, or several batch sizes or replica counts")
    svg.attrib |= {"viewBox": f"0 0 {width} {top}", "width": str(width)}
    return tostring(svg, "unicode") + "\n"
