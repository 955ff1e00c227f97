"""The tables of one model."""

import re
from dataclasses import replace

from samegraph.results.measures import BatchSearch, Memory, Percentile
from samegraph.results.records import Phase, Row
from samegraph.stats.percentiles import SHARES, least_samples
from samegraph.tables.formatting import figure, percent, reach
from samegraph.tables.grouping import STEP_PHASES, Group
from samegraph.tables.table import Line, Table, table_by_row
from samegraph.workloads.scaling_tables import scaling_tables
from samegraph.workloads.training_tables import learning_tables

WIDTH = 80
PHASES = {"infer": ("inference",), "train": ("forward", "backward", "iteration")}
_VERDICTS = {"pass": "pass", "fail": "FAIL", "inconclusive": "unsure", "skipped": "none"}
_MARGINS = (
    "Each pair is the relative error nearest to its bound, and that bound. Absolute is the largest"
    " difference in that tensor of the whole program."
)


def tables_of(groups: list[Group]) -> list[Table]:
    if all(row.phases is None for group in groups for row in group.rows):
        return [_verdicts(groups)]
    producers = (_programs, _percentiles, _cold_starts, _scenarios, _resources, _energies)
    tables = [*learning_tables(groups), _times(groups), *scaling_tables(groups)]
    return [table for table in tables + [make(groups) for make in producers] if table.lines]


def timed(group: Group, name: str, is_ranked: bool = True) -> list[tuple[Row, Phase]]:
    pairs = [
        (row, row.phases[name])
        for row in group.rows
        if row.phases and name in row.phases and row.is_ranked == is_ranked
    ]
    return sorted(pairs, key=lambda x: (x[1].rank or 0, x[1].median_ms)) if is_ranked else pairs


def _times(groups: list[Group]) -> Table:
    lines: list[Line] = []
    for is_ranked in (True, False):
        for group in groups:
            marks = [
                ["", row.label, _short(row.version), "", "OOM", *[""] * 5]
                for row in group.rows
                if is_ranked and row.status == "out_of_memory"
            ]
            for name in PHASES[group.mode]:
                by_heading = {group.heading(name): list(marks)}
                for row, phase in reversed(timed(group, name, is_ranked)):
                    heading = group.heading(name) + _why_not_ranked(row)
                    by_heading.setdefault(heading, []).insert(0, _time_cells(row, phase))
                for heading, cells in by_heading.items():
                    lines += [heading, *cells] if cells else []
    header = ("", "Backend", "Version", "Parity", "ms", "", "Ratio", "", "Samples/s", "Batches/s")
    has_marks = any(row.status == "out_of_memory" for group in groups for row in group.rows)
    legend = "OOM: out of memory." * has_marks
    return Table("Times", header, "><<<><><>>", lines, legend, ("Batches/s", "Version"))


def _why_not_ranked(row: Row) -> str:
    if row.is_ranked:
        return ""
    return f", NOT RANKED: {'partly on the CPU' if row.status == 'ok' else 'parity did not pass'}"


def _time_cells(row: Row, phase: Phase) -> list[str]:
    is_baseline = row.label == phase.baseline
    return [
        f"{phase.rank or '':>2}{'=' if phase.tied else ' '}",
        row.label,
        _short(row.version),
        _VERDICTS[row.parity.verdict],
        figure(phase.median_ms),
        reach(phase.median_ms, phase.ci_ms),
        "" if phase.ratio is None else f"{phase.ratio:.2f}",
        "" if phase.ratio is None or is_baseline else reach(phase.ratio, phase.ratio_ci),
        figure(phase.samples_per_second),
        figure(1000 / phase.median_ms),
    ]


def _short(version: str | None) -> str:
    """Without a build's number, but with a milestone's name."""
    return re.split(r"\+|-\d", version or "")[0]


def _programs(groups: list[Group]) -> Table:
    def cells_of(row: Row) -> list[str] | None:
        tried, compiling = dict(row.data_format_ms), row.startup_seconds.get("compilation")
        if row.status != "ok" or not (tried or compiling):
            return None
        kept = tried.pop(row.data_format or "", None)
        others = ", ".join(f"{name} took {ms / kept:.2f}x" for name, ms in tried.items() if kept)
        return [(row.data_format or "") * bool(kept), others, figure(compiling)]

    return table_by_row("Program", ("Layout", "In a brief trial", "Compiling, s"), groups, cells_of)


def _latency(row: Row) -> Phase | None:
    phase = (row.phases or {}).get("inference")
    return phase if phase and phase.percentiles is not None and row.status == "ok" else None


def _percentiles(groups: list[Group]) -> Table:
    withheld: set[str] = set()

    def cells_of(row: Row) -> list[str] | None:
        if not (phase := _latency(row)):
            return None
        cells = [f"{sum(map(len, phase.samples_ms)):,}"]
        for name in SHARES:
            each = (phase.percentiles or {}).get(name)
            cells += [figure(each.ms), _spread(each)] if each else ["-", ""]
            withheld.update([] if each else [name])
        return cells

    header = ["Calls", *(word for name in SHARES for word in (name, ""))]
    table = table_by_row("Latency, ms", header, groups, cells_of)
    needs = ", ".join(f"{x} takes {least_samples(SHARES[x])}" for x in SHARES if x in withheld)
    legend = f"-: too few calls ({needs}, in six rounds or more); raise --samples." * bool(needs)
    if any("open" in line for line in table.lines if not isinstance(line, str)):
        legend += " open: the rounds disagree too much for an upper end; raise --rounds."
    return replace(table, legend=legend.strip())


def _spread(each: Percentile) -> str:
    """A tail's interval can be too lopsided for ±, and is then shown by its upper end."""
    low, high = each.ci_ms
    if low is None or high is None:
        return "open"
    return f"<{figure(high)}" if high > 1.99 * each.ms else reach(each.ms, (low, high))


def _cold_starts(groups: list[Group]) -> Table:
    def cells_of(row: Row) -> list[str] | None:
        parts = [row.startup_seconds.get(name) for name in ("import", "conversion", "first_call")]
        total = sum(part or 0 for part in parts)
        return [figure(seconds, 1e-3) for seconds in (*parts, total)] if _latency(row) else None

    return table_by_row(
        "Cold start, ms", ("Import", "Load", "First call", "Total"), groups, cells_of
    )


def _scenarios(groups: list[Group]) -> Table:
    ran = [row.scenario for group in groups for row in group.rows if row.scenario]

    def cells_of(row: Row) -> list[str] | None:
        if not (each := row.scenario):
            return None
        bound = f" under {each.latency_bound_ms:g} ms" if each.latency_bound_ms else ""
        value = f"{figure(each.value)} {each.unit}" if each.value else "none"
        return [each.name, each.metric + bound, value, "valid" if each.valid else "INVALID"]

    legend = "LoadGen ran one backend at a time, with host transfers: these are not ranked."
    header = ("Scenario", "Metric", "Result", "LoadGen")
    return table_by_row("MLPerf", header, groups, cells_of, legend * bool(ran))


def _resources(groups: list[Group]) -> Table:
    def cells_of(row: Row) -> list[str]:
        phases, memory = (row.phases or {}) if row.is_ranked else {}, row.memory or Memory()
        rate = next((phases[name].flops_per_second for name in STEP_PHASES if name in phases), None)
        peak = row.matmul_flops_per_second
        sizes = (memory.host_bytes, memory.host_loading_bytes)
        return [
            figure(rate, 1e9),
            percent(rate / row.replicas / peak if rate and peak else None),
            *(figure(size, 1e6) for size in (*sizes, memory.allocator_bytes, memory.card_bytes)),
            _largest(row.max_batch),
        ]

    header = ("GFLOP/s", "Of matmul", "Host MB", "Loading", "Tensors", "Card", "Max batch")
    return table_by_row("Resources", header, groups, cells_of)


def _largest(search: BatchSearch | None) -> str:
    if search is None:
        return ""
    return f"{'≥' * (search.too_large is None)}{search.largest:,}" if search.largest else "none"


def _energies(groups: list[Group]) -> Table:
    def cells_of(row: Row) -> list[str] | None:
        if not row.energy:
            return None
        gpu, cpu = row.energy.gpu, row.energy.cpu
        joules = sum(each.joules_per_sample or 0 for each in (gpu, cpu) if each)
        card = [percent(gpu.utilisation), figure(gpu.clock_mhz), figure(gpu.celsius)] if gpu else []
        watts = [figure(each.watts if each else None) for each in (gpu, cpu)]
        return [*watts, figure(joules or None), *(card or [""] * 3)]

    return table_by_row(
        "Power", ("GPU W", "CPU W", "J/sample", "Busy", "MHz", "°C"), groups, cells_of
    )


def _verdicts(groups: list[Group]) -> Table:
    lines: list[Line] = []
    label = ""
    for group in groups:
        if group.label != label:
            label = group.label
            lines.append(label or "with the usual settings")
        for row in group.rows:
            own = row.parity.margins
            # Format 1 has the whole program under "nudged" where it took more than one run.
            whole = ("replicas", "replicas nudged") if row.replicas > 1 else ("program", "nudged")
            margins = [own.get("nodes"), own.get(whole[0]) or own.get(whole[1])]
            is_told = row.parity.verdict != "skipped" or row.status == "ok"
            verdict = row.parity.verdict if is_told else row.status
            errors = [f"{m['error']:.1e} < {m['allowed']:.1e}" if m else "" for m in margins]
            absolute = (margins[1] or {}).get("absolute")
            errors.append("" if absolute is None else f"{absolute:.1e}")
            lines.append((row.label, _short(row.version), row.mode, verdict, *errors))
    has_margins = any(row.parity.margins for group in groups for row in group.rows)
    header = ("Backend", "Version", "Mode", "Parity", "Nodes", "Whole program", "Absolute")
    return Table("Parity", header, "<<<<<<<", lines, _MARGINS if has_margins else "", ("Version",))
