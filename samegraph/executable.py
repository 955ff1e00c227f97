"""A converter and a runner wired together, and seen in the canonical graph's terms."""

from dataclasses import dataclass

from samegraph.contracts import ConverterModule, Runner, RunnerModule, Source, Target
from samegraph.graph.model import Arrays, Graph
from samegraph.optimizers import TIMING_LEARNING_RATE


class Executable:
    """Hides the program's layout from callers. Timing goes straight to `runner`.

    A training program needs `restart` before its first step.
    """

    def __init__(self, graph: Graph, runner: Runner) -> None:
        self.graph = graph
        self.runner = runner
        self._layout = runner.program.layout

    def feed(self, inputs: Arrays) -> None:
        self.runner.feed(self._layout.store({name: inputs[name] for name in self.graph.inputs}))

    def restart(
        self, weights: Arrays | None = None, learning_rate: float = TIMING_LEARNING_RATE
    ) -> None:
        """Undo all training. An inference program's weights are frozen and need nothing."""
        if self.graph.training:
            chosen = self.graph.weights if weights is None else weights
            state = {name: chosen[name] for name in self.graph.state}
            self.runner.restart(self._layout.store(state), learning_rate)

    def outputs(self) -> Arrays:
        return self._layout.restore(self.runner.outputs())

    def gradients(self) -> Arrays:
        return self._layout.restore(self.runner.gradients())

    def state(self) -> Arrays:
        return self._layout.restore(self.runner.state())


@dataclass(frozen=True)
class Builder:
    converter: ConverterModule
    runner: RunnerModule
    target: Target

    def build(self, graph: Graph, source: Source | None = None) -> Executable:
        program = self.converter.convert(graph, self.target, source)
        return Executable(graph, self.runner.create(program, self.target))
