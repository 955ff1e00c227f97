"""TensorFlow's profiler, which sees the operators that are left after Grappler.

The converter puts each node in a name scope, which gradients inherit. A fused operator has the
name of the last one in it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from samegraph.backends.contracts import Event, Profiler, Program
from samegraph.config.settings import Target
from samegraph.graph.model import Graph, Node
from samegraph.graph.shapes import PRODUCTS
from samegraph.graph.tags import tagged

from ..common.fusions import FusionFinder
from ..common.timeline import DEVICE_TIMES, LAUNCH_TIMES, by_step
from .runner import TensorFlowRunner

_STEP = "samegraph step"
_CHEAP_OPERATORS_TOO = 3
_OPERATOR = re.compile(r"[\w./>-]+:\w+")
_PRODUCT = re.compile("Conv[23]|MatMul")
_FUSED = re.compile("Conv[23]|MatMul|Fused(?!BatchNormV3)|_Mkl(LayerNorm|Swish)")
_NO_ARITHMETIC = ("Const", "Identity", "ReadVariableOp", "Reshape")
_GRADIENT = re.compile(r"gradient|(^|AddOpsRewrite_)(AddN|ones|zeros)")


def create(graph: Graph, program: Program, target: Target) -> Profiler:
    return TensorFlowProfiler(graph, program, target)


class TensorFlowProfiler(Profiler):
    def __init__(self, graph: Graph, program: Program, target: Target) -> None:
        super().__init__(graph, program, target)
        self.runner = TensorFlowRunner(program, target)

    def record(self, step: Callable[[], None], count: int) -> list[list[Event]]:
        planes = _traced(step, count).planes
        host = [x for plane in planes if plane.name.startswith("/host:") for x in _events(plane)]
        starts = [event.start_ms for event in host if event.name == _STEP]
        steps = by_step((event for event in host if _OPERATOR.fullmatch(event.name)), starts)
        gpus = [plane for plane in planes if plane.name.startswith("/device:GPU")]
        if on_gpu := [event for plane in gpus for event in _events(plane, named_by="tf_op")]:
            steps = [_summed(events) for events in by_step(on_gpu, starts)]
            self.note = DEVICE_TIMES
        elif self.target.device == "cuda":
            self.note = LAUNCH_TIMES
        nodes = _attributed(
            {event.name for events in steps for event in events}, self.program.graph
        )
        return [
            [
                replace(x, name=_type_of(x.name), part=_part_of(x.name), nodes=nodes[x.name])
                for x in events
            ]
            for events in steps
        ]


def _traced(step: Callable[[], None], count: int) -> Any:
    profiler = tf.profiler.experimental
    with TemporaryDirectory() as folder:
        options = profiler.ProfilerOptions(host_tracer_level=_CHEAP_OPERATORS_TOO)
        with profiler.Profile(folder, options):
            for _ in range(count):
                with profiler.Trace(_STEP):
                    step()
        (file,) = Path(folder).rglob("*.xplane.pb")
        return xplane_pb2.XSpace.FromString(file.read_bytes())


def _events(plane: Any, named_by: str | None = None) -> Iterator[Event]:
    """`named_by` is a statistic that names the events which have it."""
    names = {key: metadata.name for key, metadata in plane.event_metadata.items()}
    texts = {key: metadata.name for key, metadata in plane.stat_metadata.items()}
    for line in plane.lines:
        if named_by and not line.name.startswith("Stream"):  # other lines repeat the streams'
            continue
        for event in line.events:
            name = names[event.metadata_id]
            if named_by:
                for stat in event.stats:
                    if texts[stat.metadata_id] == named_by:
                        name = stat.str_value or texts.get(stat.ref_value, name)
            start_ms = line.timestamp_ns / 1e6 + event.offset_ps / 1e9
            yield Event(name, start_ms, event.duration_ps / 1e9)


def _summed(events: list[Event]) -> list[Event]:
    """Add up the kernels of each operator, since one may launch several."""
    launched = defaultdict(list)
    for event in events:
        launched[event.name].append(event)
    return [replace(group[0], ms=sum(x.ms for x in group)) for group in launched.values()]


def _type_of(operator: str) -> str:
    return operator.rpartition(":")[2] if _OPERATOR.fullmatch(operator) else operator


def _part_of(operator: str) -> str:
    if operator.startswith("update/"):
        return "update"
    return "backward" if _GRADIENT.search(operator.rpartition(":")[0]) else "forward"


def _attributed(operators: set[str], graph: Graph) -> dict[str, tuple[str, ...]]:
    nodes = {operator: tagged(graph, operator)[-1:] for operator in operators}
    forward = [(x, node) for x in operators if _part_of(x) == "forward" for node in nodes[x]]
    made = {name for x, node in forward if _computes(_type_of(x), node) for name in node.outputs}
    finder = FusionFinder(graph)
    for operator, node in forward:
        if _FUSED.search(_type_of(operator)) and node.op not in PRODUCTS:
            nodes[operator] = finder.fused_into(node, made)
    return {operator: tuple(node.name for node in found) for operator, found in nodes.items()}


def _computes(kind: str, node: Node) -> bool:
    """Whether this kind of operator computes the node, rather than preparing its operands."""
    if node.op in ("Conv", "Gemm", "MatMul"):
        return bool(_PRODUCT.search(kind))
    return kind not in _NO_ARITHMETIC or kind == node.op
