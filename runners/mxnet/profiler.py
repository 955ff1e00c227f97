"""MXNet's profiler, which gives an operator's type and time, but not its name.

The executor's monitor gives the name. It waits for each operator, and then sets a marker.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from samegraph.backends.contracts import Event, Profiler, Program
from samegraph.config.settings import Target
from samegraph.graph.model import Graph
from samegraph.graph.tags import tagged

from ..common.timeline import by_step
from .runner import MXNetRunner, mx  # it prepares the import

_DOMAIN = "samegraph"
_STEP = "samegraph_step"
_BOOKKEEPING = ("DeleteVariable", "DeleteOperator", "WaitForVar")


def create(graph: Graph, program: Program, target: Target) -> Profiler:
    return MXNetProfiler(graph, program, target)


class MXNetProfiler(Profiler):
    runner: MXNetRunner

    def __init__(self, graph: Graph, program: Program, target: Target) -> None:
        super().__init__(graph, program, target)
        self.runner = MXNetRunner(program, target)
        self.note = (
            "MXNet names its operators only if it runs them one by one, not in bulk as when timed,"
            " so the step is slower."
        )
        if target.device == "cuda":
            self.note += " Each time includes the launch and the wait for the GPU."
        self._domain = mx.profiler.Domain(_DOMAIN)
        self._producers = {node.output: node.name for node in graph.nodes}

    def record(self, step: Callable[[], None], count: int) -> list[list[Event]]:
        records = self._traced(step, count)
        markers = (record for record in records if record.get("cat", "").startswith(_DOMAIN))
        marks = sorted((marker["ts"] / 1e3, marker["name"]) for marker in markers)
        times = [time for time, _ in marks]
        fused = _fused_names(self.runner.executor)
        steps = by_step(_operators(records), [time for time, name in marks if name == _STEP])
        for events in steps:
            part = "forward"
            for index, event in enumerate(events):
                following = bisect_right(times, event.start_ms)
                name = marks[following][1] if following < len(marks) else _STEP
                if name == _STEP:  # the optimiser runs outside the executor
                    part = "update"
                elif "_backward" in name:
                    part = "backward"
                nodes = self._nodes(fused.get(name.rpartition("_output")[0], name))
                # It reorders weights, which an operator leaves to the engine.
                is_reorder = event.name == "Reorder"
                events[index] = replace(event, part=part, nodes=() if is_reorder else nodes)
        return steps

    def _traced(self, step: Callable[[], None], count: int) -> list[dict[str, Any]]:
        self.runner.executor.set_monitor_callback(self._after_operator)
        with TemporaryDirectory() as folder:
            file = Path(folder, "profile.json")
            settings = {"profile_memory": False, "profile_api": False, "continuous_dump": False}
            mx.profiler.set_config(
                filename=str(file), profile_symbolic=True, profile_imperative=True, **settings
            )
            mx.profiler.set_state("run")
            try:
                for _ in range(count):
                    self._mark(_STEP)
                    step()
            finally:
                mx.profiler.set_state("stop")
                mx.profiler.dump()
            # After a process's first dump, the list begins with a comma.
            return list(json.loads(re.sub(r"\[\s*,", "[", file.read_text()))["traceEvents"])

    def _after_operator(self, output: bytes, handle: int) -> None:
        mx.nd.waitall()
        self._mark(output.decode())
        mx.base._LIB.MXNDArrayFree(mx.base.NDArrayHandle(handle))  # the callback owns it

    def _mark(self, name: str) -> None:
        mx.profiler.Marker(self._domain, name).mark()

    def _nodes(self, name: str) -> tuple[str, ...]:
        # A dense layer that took over its bias makes the tensor of that addition.
        nodes = tagged(self.program.graph, name)
        return tuple(
            x for node in nodes for x in (node.name, self._producers.get(node.output)) if x
        )


def _operators(records: list[dict[str, Any]]) -> Iterator[Event]:
    begun = {}
    for record in records:
        if record.get("cat") == "operator" and record["name"] not in _BOOKKEEPING:
            key = record["pid"], record["tid"], record["name"]
            if record["ph"] == "B":  # each is there again as a task, in lower case
                begun[key] = record["ts"]
            elif record["ph"] == "E" and (start := begun.pop(key, None)) is not None:
                yield Event(record["name"], start / 1e3, (record["ts"] - start) / 1e3)


def _fused_names(executor: Any) -> dict[str, str]:
    """For each fused operator, the names of those in it."""
    return {
        node["name"]: " ".join(
            inner["name"]
            for subgraph in node["subgraphs"]
            for inner in subgraph["nodes"]
            if inner["op"] != "null"
        )
        for node in json.loads(executor.get_optimized_symbol().tojson())["nodes"]
        if "subgraphs" in node
    }
