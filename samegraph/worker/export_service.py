"""The worker that writes a model in its framework's own format, loads it back and checks it."""

from pathlib import Path

from samegraph.enums import Mode
from samegraph.exporting.contracts import LoaderModule, Signature, WriterModule, signature_of
from samegraph.exporting.graphs import without_loss
from samegraph.graph.store import load_graph
from samegraph.ipc.protocol import ExportService
from samegraph.parity.reference_data import ReferenceData
from samegraph.plugins import load_plugin
from samegraph.results.records import Parity
from samegraph.worker import backend_service
from samegraph.worker.export_check import ExportCheck


class Service(backend_service.Service, ExportService):
    """Implements `ExportService`, whose docstrings describe each call."""

    def write(self, framework: str, graph: str, folder: str) -> tuple[Signature, str]:
        self._graph = load_graph(Path(graph))
        writer: WriterModule = load_plugin(f"converters.{framework}.exporting")
        with backend_service.seldom_collecting():
            self._written = writer.write(without_loss(self._graph), Path(folder))
        return signature_of(self._graph, self._written), self._written.instructions

    def check_written(
        self, framework: str, folder: str, reference_data: dict[Mode, str]
    ) -> dict[Mode, Parity]:
        loader: LoaderModule = load_plugin(f"runners.{framework}.exported")
        with backend_service.seldom_collecting():
            model = loader.load(Path(folder), signature_of(self._graph, self._written))
            check = ExportCheck(model, self._written, self._graph, self._builder)
            return check.run({mode: ReferenceData(Path(x)) for mode, x in reference_data.items()})
