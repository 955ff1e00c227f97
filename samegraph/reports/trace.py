"""Writes profiles as a trace in the format that Perfetto opens."""

import json
from pathlib import Path
from typing import Any

from samegraph.files.streams import write_output
from samegraph.results.records import RunResults
from samegraph.results.sharing import shareable


def write_trace(results: RunResults, path: Path) -> None:
    """Write one typical step of each backend, on tracks that all start at zero."""
    events: list[dict[str, Any]] = []
    profiled = [(row, row.profile) for row in shareable(results).rows if row.profile]
    for number, (row, profile) in enumerate(profiled, start=1):
        track = {"pid": number, "tid": number}
        title = f"{row.label}: {row.model}, batch {row.batch_size}, {profile.phase}"
        events.append(track | {"ph": "M", "name": "process_name", "args": {"name": title}})
        end = 0
        for kernel in profile.kernels:
            # Round to nanoseconds and leave a gap: Perfetto drops a slice that overlaps another.
            start, length = max(end, round(1e6 * kernel.start_ms)), round(1e6 * kernel.ms)
            end = start + length + 2
            # `ph: X` is a slice, timed in microseconds. `part` is forward, backward or update.
            events.append(
                track
                | {"ph": "X", "ts": start / 1000, "dur": length / 1000, "cat": kernel.part}
                | {"name": kernel.nodes[0] if kernel.nodes else kernel.name}
                | {"args": {"kernel": kernel.name, "operator": kernel.op, "nodes": kernel.nodes}}
            )
    write_output(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
