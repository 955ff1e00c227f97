"""Writes results as a self-contained HTML page, or their main plots as one SVG file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import jinja2
from markupsafe import Markup

from samegraph.enums import PHASES, Mode
from samegraph.errors import UsageError
from samegraph.files.streams import write_output
from samegraph.names import printable
from samegraph.reports import comparison, comparison_tables
from samegraph.reports.merging import SEPARATE_PARTS_NOTE, environment_table, merged, part_title
from samegraph.reports.plots.candidates import speed_against_error
from samegraph.reports.plots.charts import CHART_WIDTH
from samegraph.reports.plots.curves import Plots
from samegraph.reports.plots.markup import add
from samegraph.reports.plots.times import TimesPlot, times_plot
from samegraph.reports.sections import Section, cautions, legend, sections
from samegraph.results.records import RunResults
from samegraph.results.sharing import shareable
from samegraph.tables.grouping import grouped, groups_of

_CHARTS_PER_LINE = 2
_PARTS_OF_STEPS = dict.fromkeys(Mode, ()) | {Mode.TRAIN: ("forward", "backward")}
_STEPS = {k: [x for x in names if x not in _PARTS_OF_STEPS[k]] for k, names in PHASES.items()}


@dataclass(frozen=True)
class _Charts:
    """One model's charts. Each dictionary has them by title."""

    sweeps: dict[str, list[Element]]
    """The curves that the page opens with, if there are any. Otherwise it opens with `steps`."""
    steps: TimesPlot | None
    forward_and_backward: TimesPlot | None
    folded: dict[str, list[Element]]


def write_page(runs: Sequence[RunResults], path: Path) -> None:
    """Write the HTML report. Its markup and CSS are in `page.html.jinja`."""
    runs = [*map(shareable, runs)]
    parts = merged(runs)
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
        parts=[(part, sections(part)) for part in parts],
        compared=[run for run in runs if run.comparison],
        comparison_text=comparison,
        comparison_tables=comparison_tables.tables,
        speed_against_error=speed_against_error,
        separate_parts_note=SEPARATE_PARTS_NOTE,
        part_title=part_title,
        legend=legend,
        cautions=cautions,
        charts_of=partial(_charts, Plots(row for part in parts for row in part.rows)),
        environment_table=environment_table,
    )
    write_output(path, page)


def _printable_unless_markup(value: object) -> str:
    return value if isinstance(value, Markup) else printable(str(value))


def _charts(plots: Plots, section: Section) -> _Charts:
    groups = section.groups
    rows = [row for group in groups for row in group.rows]
    sweeps = {
        "Training curves": list(plots.training(groups)),
        "Scaling": list(plots.scaling(rows)),
        "Throughput against latency": list(plots.throughput(rows)),
    }
    folded = {
        "Latency distributions": list(plots.latency(groups)),
        "Memory": list(plots.memory(rows)),
        "Parity by node": list(plots.parity(rows)),
    }
    return _Charts(
        {title: charts for title, charts in sweeps.items() if charts},
        times_plot(groups, _STEPS, plots.colours),
        times_plot(groups, _PARTS_OF_STEPS, plots.colours),
        {title: charts for title, charts in folded.items() if charts},
    )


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
        charts = [chart for rows in models for chart in plots.training(groups_of(rows))]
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
