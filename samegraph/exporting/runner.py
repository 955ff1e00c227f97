"""Runs an exported model as a `Runner`, so that the parity gate's comparisons apply to it."""

from dataclasses import replace

from samegraph.backends.contracts import Program, Runner
from samegraph.backends.executable import ProgramBuilder
from samegraph.errors import Failure
from samegraph.exporting.contracts import LoadedModel, Written
from samegraph.graph.loss import loss_nodes
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.passes.modes import pruned


class ExportedRunner(Runner):
    """An exported model has no loss, so `builder` builds the graph's loss as a separate program."""

    def __init__(
        self, model: LoadedModel, written: Written, graph: Graph, builder: ProgramBuilder
    ) -> None:
        super().__init__(Program(graph, model, written.weights, written.layout), builder.target)
        self._model, self._written, self._builder = model, written, builder
        self.biased_running_variance = model.biased_running_variance
        stored = written.layout.store({name: graph.weights[name] for name in graph.state})
        self._shapes = {name: array.shape for name, array in stored.items()}

    def feed(self, inputs: Arrays) -> None:
        self._batch = inputs
        self._inputs = [inputs[name] for name in self._written.inputs]

    def synchronize(self) -> None:
        return

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        held, names = self._model.weights(), self._written.weights
        self._model.assign({names[k]: x.reshape(held[names[k]].shape) for k, x in weights.items()})

    def inference(self) -> None:
        made = self._model.infer(self._inputs)
        self._outputs = dict(zip(self._written.outputs, made, strict=True))

    def forward(self) -> None:
        made = self._model.forward(self._inputs)
        self._outputs = dict(zip(self._written.outputs, made, strict=True))
        self._loss = self._builder.build(_loss_graph(self.graph, self._outputs))
        self._loss.prepare(self._batch)
        self._loss.runner.forward()
        self._outputs |= self._loss.outputs()

    def backward(self) -> None:
        self._loss.runner.backward()
        order = list(self._written.outputs)
        given = {order.index(name): array for name, array in self._loss.gradients().items()}
        self._gradients = self._model.backward(given)

    def outputs(self) -> Arrays:
        return self._outputs

    def gradients(self) -> Arrays:
        parameters = [name for name in self._shapes if name not in self.graph.buffers]
        if wrong := self._gradients.keys() ^ {self._written.weights[x] for x in parameters}:
            raise Failure(f"it does not train the same weights as the source, such as {min(wrong)}")
        return self._by_graph_name(self._gradients, parameters)

    def state(self) -> Arrays:
        return self._by_graph_name(self._model.weights(), list(self._shapes))

    def _by_graph_name(self, arrays: Arrays, names: list[str]) -> Arrays:
        return {x: arrays[self._written.weights[x]].reshape(self._shapes[x]) for x in names}


def _loss_graph(graph: Graph, outputs: Arrays) -> Graph:
    """The loss alone, with the model's outputs as parameters, so that they get gradients."""
    assert graph.loss is not None
    return pruned(
        replace(
            graph,
            nodes=tuple(loss_nodes(graph)),
            inputs=graph.targets,
            outputs=(graph.loss,),
            weights=graph.weights | outputs,
            parameters=tuple(outputs),
            buffers=(),
        )
    )
