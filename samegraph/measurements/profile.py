"""Profiles side by side, and as a trace in the format that Perfetto opens."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samegraph.files.streams import write_output
from samegraph.results.measures import Kernel, Profile
from samegraph.results.records import Results
from samegraph.results.sharing import shareable
from samegraph.tables.formatting import figure
from samegraph.tables.grouping import Group
from samegraph.tables.table import Line, Table
from samegraph.workloads.timing_tables import WIDTH

_NO_NODE = "(no node)"


def profile_tables(group: Group, top: int) -> list[Table]:
    profiles = {row.label: row.profile for row in group.rows if row.profile}
    if not profiles:
        return []
    what = group.heading("inference" if group.mode == "infer" else "training")
    everyone, kernels = profiles.values(), [x for p in profiles.values() for x in p.kernels]
    totals: list[Line] = [
        ["All operators", *(figure(sum(x.ms for x in each.kernels)) for each in everyone)],
        ["Step, profiled", *(figure(each.step_ms) for each in everyone)],
    ]
    legend = " ".join(f"{label}: {each.note}" for label, each in profiles.items() if each.note)
    by_operator = _lines(profiles, _operator, len(kernels))
    nodes = _lines(profiles, lambda x: _with_part(x.nodes[0], x) if x.nodes else None, top)
    alignments = "<" + ">" * len(profiles)
    fusing = "A fused kernel counts for its main node, and shows as + under its others."
    return [
        Table(title, [title, *profiles], alignments, [what, *lines], note)
        for title, lines, note in (
            ("Operators, ms", by_operator + totals, legend),
            ("Slowest nodes, ms", nodes, fusing),
        )
        if lines
    ]


def _operator(kernel: Kernel) -> str:
    if kernel.part == "update":
        return "(update)"
    return _with_part(kernel.op, kernel) if kernel.op else f"({kernel.name})"


def _with_part(name: str, kernel: Kernel) -> str:
    return f"{name}, back" if kernel.part == "backward" else name


def _lines(
    profiles: dict[str, Profile], name_of: Callable[[Kernel], str | None], top: int
) -> list[Line]:
    times: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    fused = set()
    for label, profile in profiles.items():
        total = sum(kernel.ms for kernel in profile.kernels)
        unplaced: dict[str, float] = defaultdict(float)
        for kernel in profile.kernels:
            unplaced[kernel.name] += 0 if kernel.nodes else kernel.ms
        for kernel in profile.kernels:
            if name := name_of(kernel):
                # The framework's own work gets a line only where it matters.
                is_minor = name == f"({kernel.name})" and unplaced[kernel.name] < 0.02 * total
                times[_NO_NODE if is_minor else name][label] += kernel.ms
            fused |= {(_with_part(node, kernel), label) for node in kernel.nodes[1:]}
    slowest = sorted(times, key=lambda name: -max(times[name].values()))[:top]
    room = max(24, WIDTH - sum(max(len(label), 7) + 1 for label in profiles))
    return [
        [
            name if len(name) <= room else f"…{name[1 - room :]}",
            *(figure(times[name].get(x)) or "+" * ((name, x) in fused) for x in profiles),
        ]
        for name in slowest
    ]


def write_trace(results: Results, path: Path) -> None:
    """One typical step of each backend, on tracks that all start at zero."""
    events: list[dict[str, Any]] = []
    profiled = [(row, row.profile) for row in shareable(results).rows if row.profile]
    for number, (row, profile) in enumerate(profiled, start=1):
        track = {"pid": number, "tid": number}
        title = f"{row.label}: {row.model}, batch {row.batch_size}, {profile.phase}"
        events.append(track | {"ph": "M", "name": "process_name", "args": {"name": title}})
        end = 0
        for kernel in profile.kernels:
            # In whole nanoseconds: Perfetto drops a slice that overlaps another by any amount.
            start, length = max(end, round(1e6 * kernel.start_ms)), round(1e6 * kernel.ms)
            end = start + length + 2
            events.append(
                track
                | {"ph": "X", "ts": start / 1000, "dur": length / 1000, "cat": kernel.part}
                | {"name": kernel.nodes[0] if kernel.nodes else kernel.name}
                | {"args": {"kernel": kernel.name, "operator": kernel.op, "nodes": kernel.nodes}}
            )
    write_output(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
