"""Checks an exported model that has been loaded back from its files."""

from collections.abc import Iterator

import numpy as np

from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.enums import Mode, Precision
from samegraph.errors import Failure
from samegraph.exporting.contracts import LoadedModel, Written
from samegraph.exporting.runner import ExportedRunner
from samegraph.graph.model import Graph
from samegraph.graph.passes.modes import for_mode, without_dropout
from samegraph.parity.checks.gate import at_weights_of, enlarged, judge
from samegraph.parity.findings import Finding, compare
from samegraph.parity.observation import observe
from samegraph.parity.reference_data import ReferenceData
from samegraph.results.records import Parity


class ExportCheck:
    """Compares a loaded model with `graph`, the training graph that it was written from."""

    def __init__(
        self, model: LoadedModel, written: Written, graph: Graph, builder: ProgramBuilder
    ) -> None:
        self._model, self._written, self._graph, self._builder = model, written, graph, builder

    def run(self, reference_data: dict[Mode, ReferenceData]) -> dict[Mode, Parity]:
        """The verdict in each mode. Raises `Failure` if a weight or a dropout rate is wrong."""
        self._check_weights()
        # Inference comes first, since the check of training changes the weights and the dropout.
        verdicts = {Mode.INFER: self._verdict(Mode.INFER, reference_data[Mode.INFER])}
        if Mode.TRAIN in reference_data:
            self._switch_dropout_off()
            verdicts[Mode.TRAIN] = self._verdict(Mode.TRAIN, reference_data[Mode.TRAIN])
        return verdicts

    def _check_weights(self) -> None:
        graph = self._graph
        loaded = ExportedRunner(self._model, self._written, graph, self._builder).state()
        expected = self._written.layout.store({name: graph.weights[name] for name in graph.state})
        for name, array in expected.items():
            if not np.array_equal(loaded[name], array, equal_nan=True):
                raise Failure(f"the weight {name} has other values than in the source")

    def _switch_dropout_off(self) -> None:
        rates = sorted(self._model.switch_dropout_off())
        expected = sorted(node.attributes["ratio"] for node in self._graph.nodes_of("Dropout"))
        if len(rates) != len(expected) or not np.allclose(rates, expected):
            raise Failure(f"its dropout rates are {rates}, and the source's are {expected}")

    def _verdict(self, mode: Mode, data: ReferenceData) -> Parity:
        graph = without_dropout(for_mode(self._graph, mode))
        runner = ExportedRunner(self._model, self._written, graph, self._builder)

        def checks() -> Iterator[tuple[str, list[Finding]]]:
            for part in ("program", "rescaled"):
                for case in data.cases(part):
                    executable = at_weights_of(case, Executable(graph, runner))
                    case = enlarged(case, executable.graph, Precision.FP32)
                    yield part, compare(case, observe(executable, case.inputs))

        return data.reference_error or judge(checks(), graph, Precision.FP32)
