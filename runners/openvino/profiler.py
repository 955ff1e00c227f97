"""OpenVINO's performance counters, and its runtime model, which says what each layer came from."""

from collections.abc import Callable

from samegraph.backends.contracts import Event, Profiler, Program
from samegraph.config.settings import Target
from samegraph.graph.model import Graph

from .fusions import Layer, attribute_layers
from .runner import InferenceRunner


def create(graph: Graph, program: Program, target: Target) -> Profiler:
    return OpenVinoProfiler(graph, program, target)


class _CountingRunner(InferenceRunner):
    counts_time = True
    _calls = 0

    def inference(self) -> None:
        super().inference()
        self._calls += 1

    def totals_ms(self) -> dict[str, float]:
        """Each layer's total time. A counter gives the mean of all calls, in whole microseconds."""
        return {
            counter.node_name: counter.real_time.total_seconds() * 1e3 * self._calls
            for counter in self._request.profiling_info
        }

    def layers(self) -> list[Layer]:
        """The layers, in the order in which they run."""
        operators = self.compiled.get_runtime_model().get_ordered_ops()
        return [
            Layer(
                operator.friendly_name,
                operator.rt_info["layerType"].astype(str),
                operator.rt_info["originalLayersNames"].astype(str).split(","),
                [value.get_node().friendly_name for value in operator.input_values()],
            )
            for operator in sorted(operators, key=lambda x: int(x.rt_info["execOrder"].astype(str)))
        ]


class OpenVinoProfiler(Profiler):
    runner: _CountingRunner
    note = "OpenVINO's counters give means, not medians."

    def __init__(self, graph: Graph, program: Program, target: Target) -> None:
        super().__init__(graph, program, target)
        self.runner = _CountingRunner(program, target)

    def record(self, step: Callable[[], None], count: int) -> list[list[Event]]:
        before = self.runner.totals_ms()
        for _ in range(count):
            step()
        after = self.runner.totals_ms()
        layers = self.runner.layers()
        nodes = attribute_layers(layers, self.program)
        events, start_ms = [], 0.0
        for layer in layers:
            if total_ms := after.get(layer.name):
                # The counters are rounded down, so a short layer's total can seem to shrink.
                ms = max(total_ms - before[layer.name], 0) / count
                events.append(Event(layer.kind, start_ms, ms, nodes=nodes[layer.name]))
                start_ms += ms
        return [events] * count
