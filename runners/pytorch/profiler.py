"""`torch.profiler`. A kernel is an outermost ATen operator, or one function of autograd.

Labels would slow a step down, so one step that is not counted has them. It shows where each
operator belongs, and the others are matched to it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import fx, nn
from torch.profiler import ProfilerActivity, profile, record_function

from samegraph.backends.contracts import Event, Profiler, Program
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.loss import loss_nodes
from samegraph.graph.model import Graph

from ..common.timeline import DEVICE_TIMES, LAUNCH_TIMES, by_step
from .attribution import Call, attribute_calls
from .runner import PyTorchRunner

_STEP = "samegraph step"
_LABEL = "samegraph label "
_GRADIENT = "autograd::engine::evaluate_function: "
_UPDATE = "Optimizer.step#"
_WHOLE_LAYERS = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")


def create(graph: Graph, program: Program, target: Target) -> Profiler:
    return PyTorchProfiler(graph, program, target)


class PyTorchProfiler(Profiler):
    def __init__(self, graph: Graph, program: Program, target: Target) -> None:
        super().__init__(graph, program, target)
        self.runner = PyTorchRunner(program, target)
        self._is_generated = not hasattr(program.native, "network")

    def record(self, step: Callable[[], None], count: int) -> list[list[Event]]:
        labelling = _labelling_calls if self._is_generated else _labelling_modules
        with (
            labelling(self.program.native),
            profile(activities=[ProfilerActivity.CPU], record_shapes=True) as labelled,
        ):
            step()
        attributed = self._attributed(_operators(labelled.events()))
        on_cuda = self.target.device == "cuda"
        activities = [ProfilerActivity.CPU]
        if on_cuda:
            activities.append(ProfilerActivity.CUDA)
        with profile(activities=activities) as plain:
            for _ in range(count):
                with record_function(_STEP):
                    step()
        operators = _operators(plain.events())
        on_gpu = on_cuda and any(operator.device_time_total for operator in operators)
        if on_gpu:
            self.note = DEVICE_TIMES
        elif self.target.device != "cpu":
            self.note = LAUNCH_TIMES
        starts = [x.time_range.start / 1e3 for x in _on_host(plain.events()) if x.name == _STEP]
        steps = by_step((_event(operator, on_gpu) for operator in operators), starts)
        return [self._matched(events, attributed) for events in steps]

    def _attributed(self, operators: list[Any]) -> list[Event]:
        """The events of the labelled step, each with its nodes."""
        events = [_event(operator, on_gpu=False) for operator in operators]
        forward = [x for x, event in zip(operators, events, strict=True) if event.part == "forward"]
        nodes = dict(zip(map(id, forward), self._forward_nodes(forward), strict=True))
        # Operators record the next number, so the last one with a number made that function.
        by_number = {
            inner.sequence_nr: nodes[id(operator)]
            for operator in forward
            for inner in _with_descendants(operator)
            if inner.sequence_nr >= 0
        }
        return [
            replace(event, nodes=by_number.get(operator.sequence_nr, ()))
            if event.part == "backward"
            else replace(event, nodes=nodes.get(id(operator), ()))
            for operator, event in zip(operators, events, strict=True)
        ]

    def _forward_nodes(self, operators: list[Any]) -> list[tuple[str, ...]]:
        labels = [_enclosing(operator, _LABEL) for operator in operators]
        if self._is_generated:
            covered = _covered_nodes(self.graph, self.program.graph)
            return [covered.get(label or "", ()) for label in labels]
        calls = [
            Call(operator.name, label, operator.input_shapes)
            for operator, label in zip(operators, labels, strict=True)
        ]
        nodes = attribute_calls(calls, self.graph, _first_paths(self.program.native.network))
        # The loss follows the network, and then backward makes its first gradient.
        loss = tuple(node.name for node in loss_nodes(self.graph))
        for index in reversed(range(len(calls))):
            if calls[index].module is not None:
                break
            nodes[index] = () if calls[index].name == "aten::ones_like" else loss
        return nodes

    def _matched(self, events: list[Event], attributed: list[Event]) -> list[Event]:
        if [event.name for event in events] != [known.name for known in attributed]:
            self.note = "The module's operators changed between steps, so few could be attributed."
            return events
        return [replace(x, nodes=known.nodes) for x, known in zip(events, attributed, strict=True)]


def _covered_nodes(canonical: Graph, converted: Graph) -> dict[str, tuple[str, ...]]:
    """By a converted node's output: its own name, and those of the nodes that it has absorbed."""
    producers = {name: node for node in canonical.nodes for name in node.outputs}
    covered = {}
    for node in converted.nodes:
        names, waiting = [node.name], list(node.outputs)
        while waiting:
            if producer := producers.get(waiting.pop()):
                names.append(producer.name)
                waiting += [name for name in producer.inputs if name not in converted.types]
        covered[node.output] = tuple(dict.fromkeys(names))
    return covered


def _on_host(records: list[Any]) -> list[Any]:
    return [record for record in records if record.device_type.name == "CPU"]


def _operators(records: list[Any]) -> list[Any]:
    def outermost(record: Any) -> Iterator[Any]:
        if not hasattr(record, "is_user_annotation"):
            raise Unsupported("this release's profiler does not tell labels from operators")
        if record.name in _WHOLE_LAYERS or record.is_user_annotation:
            for child in record.cpu_children:
                yield from outermost(child)
        elif "::" in record.name or record.sequence_nr >= 0:  # unlike the calls of CUDA's runtime
            yield record

    found = (x for root in _on_host(records) if root.cpu_parent is None for x in outermost(root))
    return sorted(found, key=lambda record: record.time_range.start)


def _with_descendants(record: Any) -> Iterator[Any]:
    yield record
    for child in record.cpu_children:
        yield from _with_descendants(child)


def _enclosing(record: Any, prefix: str) -> str | None:
    """The rest of the name of the nearest record around this one that begins so."""
    while (record := record.cpu_parent) is not None:
        if record.name.startswith(prefix):
            return str(record.name.removeprefix(prefix))
    return None


def _event(operator: Any, on_gpu: bool) -> Event:
    part = "backward" if operator.name.startswith(_GRADIENT) else "forward"
    microseconds = operator.device_time_total if on_gpu else operator.time_range.elapsed_us()
    return Event(
        operator.name.removeprefix(_GRADIENT),
        operator.time_range.start / 1e3,
        microseconds / 1e3,
        "update" if _enclosing(operator, _UPDATE) else part,
    )


class _LabellingInterpreter(fx.Interpreter):
    def run_node(self, call: fx.Node) -> Any:
        if "makes" not in call.meta:
            return super().run_node(call)
        with record_function(_LABEL + call.meta["makes"]):
            return super().run_node(call)


@contextmanager
def _labelling_calls(whole: nn.Module) -> Iterator[None]:
    modules = [module for module in whole.modules() if isinstance(module, fx.GraphModule)]
    for module in modules:
        module.forward = _LabellingInterpreter(module).run
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def _first_paths(network: nn.Module) -> dict[str, str]:
    """Map each module path to the first one of the same module, which may have several."""
    firsts = {id(module): path for path, module in network.named_modules()}
    return {path: firsts[id(x)] for path, x in network.named_modules(remove_duplicate=False)}


@contextmanager
def _labelling_modules(source: nn.Module) -> Iterator[None]:
    """Label each module's calls, with global hooks.

    A transformer layer that has hooks of its own leaves its fast path.
    """
    paths = {id(module): path for path, module in source.network.named_modules()}
    labels: list[ExitStack] = []

    def enter(module: nn.Module, _: Any) -> None:
        labels.append(ExitStack())
        if id(module) in paths:
            labels[-1].enter_context(record_function(_LABEL + paths[id(module)]))

    hooks = nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(enter),
        hooks.register_module_forward_hook(lambda *_: labels.pop().close(), always_call=True),
    ):
        yield
