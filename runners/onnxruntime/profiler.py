"""ONNX Runtime's profiler. A session also saves its optimised model, which explains the names."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnxruntime as ort

from samegraph.backends.contracts import Event, Profiler, Program, Runner
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.model import Graph
from samegraph.onnx_io.file import node_name

from ..common.timeline import LAUNCH_TIMES
from .fusions import attribute_kernels
from .kernels import save_optimised
from .runner import InferenceRunner
from .sessions import open_session, uses_optional_provider

_SUFFIX = "_kernel_time"


def create(graph: Graph, program: Program, target: Target) -> Profiler:
    if target.device == "mps":
        raise Unsupported("Core ML runs the whole model as one of ONNX Runtime's nodes")
    if uses_optional_provider(target):
        raise Unsupported("only the device's default execution provider can be profiled")
    return SessionProfiler(graph, program, target, InferenceRunner)


class WatchedSession:
    def __init__(self, model: bytes | str, target: Target, options: ort.SessionOptions) -> None:
        self._folder = TemporaryDirectory()
        folder = Path(self._folder.name)
        options.enable_profiling = True
        options.profile_file_prefix = str(folder / "profile")
        optimised = save_optimised(options, folder)
        self.session = open_session(_with_names(model, options), target, options)
        self.kernels = onnx.load(optimised, load_external_data=False).graph.node

    def last_runs(self, count: int) -> list[list[Event]]:
        """Ends the profiling. The events have the names of the optimised model's nodes."""
        with self._folder:
            records = json.loads(Path(self.session.end_profiling()).read_text())
        began_ms = self.session.get_profiling_start_time_ns() / 1e6
        events: list[Event] = []
        free_at = 0
        timed = (x for x in records if x["cat"] == "Node" and x["name"].endswith(_SUFFIX))
        outer = {kernel.name for kernel in self.kernels}
        for record in sorted(timed, key=lambda x: (x["ts"], -x["dur"])):
            name = record["name"].removesuffix(_SUFFIX)
            if name in outer and record["ts"] >= free_at:  # unlike those in the body of a loop
                events.append(Event(name, began_ms + record["ts"] / 1e3, record["dur"] / 1e3))
                free_at = record["ts"] + record["dur"] - 1
        return _runs(events)[-count:]


def _with_names(given: bytes | str, options: ort.SessionOptions) -> bytes | str:
    """The model with a name on every node. The profiler would make up ones that no model has."""
    if isinstance(given, str):
        model = onnx.load(given, format="protobuf", load_external_data=False)
    else:
        model = onnx.ModelProto.FromString(given)
    if all(node.name for node in model.graph.node):
        return given
    for node in model.graph.node:
        node.name = node_name(node)
    if isinstance(given, str):
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(Path(given).parent))
    return bytes(model.SerializeToString())


def _runs(events: list[Event]) -> list[list[Event]]:
    """Split the events into runs, each of which begins with the same kernel."""
    runs: list[list[Event]] = []
    for event in events:
        if event.name == events[0].name:
            runs.append([])
        runs[-1].append(event)
    return runs


class SessionProfiler(Profiler):
    """The runner's first session is the network, and any other is the optimiser."""

    def __init__(
        self, graph: Graph, program: Program, target: Target, runner: Callable[..., Runner]
    ) -> None:
        super().__init__(graph, program, target)
        self._watched: list[WatchedSession] = []
        self.runner = runner(program, target, self._open)
        self.note = LAUNCH_TIMES if target.device == "cuda" else None

    def _open(self, model: bytes | str, target: Target, options: ort.SessionOptions) -> Any:
        self._watched.append(WatchedSession(model, target, options))
        return self._watched[-1].session

    def record(self, step: Callable[[], None], count: int) -> list[list[Event]]:
        for _ in range(count):
            step()
        network, *updates = self._watched
        attributed = attribute_kernels(network.kernels, self.program)
        steps = [
            [replace(attributed[x.name], start_ms=x.start_ms, ms=x.ms) for x in run]
            for run in network.last_runs(count)
        ]
        for update in updates:
            kinds = {kernel.name: kernel.op_type for kernel in update.kernels}
            for events, run in zip(steps, update.last_runs(count), strict=True):
                events += [replace(x, name=kinds[x.name], part="update") for x in run]
        return steps
