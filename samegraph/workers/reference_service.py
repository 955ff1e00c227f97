"""What the reference's worker does: export a network, normalise it, and evaluate it exactly."""

from pathlib import Path
from typing import Any

from samegraph.cache import replacing
from samegraph.graph.modes import for_mode, without_dropout
from samegraph.graph.store import load_graph, save_graph
from samegraph.parity.evidence import save_evidence
from samegraph.parity.reference import gather_evidence
from samegraph.plugins import load_plugin
from samegraph.workers.backend_service import load_builder, seldom_collecting, zoo_source


class Service:
    def start(self, target: dict[str, Any]) -> dict[str, Any]:
        with seldom_collecting():
            self._builder, details = load_builder("converters.pytorch", "runners.pytorch", target)
        return details

    def export(self, model: str, path: str) -> None:
        with replacing(Path(path)) as draft:
            load_plugin("zoo.export").export(model, self._builder.target.seed, draft)

    def normalise(self, onnx_path: str, batch_size: int, path: str) -> None:
        from samegraph.graph.from_onnx import read_onnx  # takes a second, and is seldom needed

        save_graph(read_onnx(Path(onnx_path), batch_size), Path(path))

    def evaluate(self, graph: str, mode: str, model: str | None, device: str, folder: str) -> None:
        checked = without_dropout(for_mode(load_graph(Path(graph)), mode))
        batch, seed = load_plugin("data.synthetic").batch, self._builder.target.seed
        batches = batch(checked, seed), batch(checked, seed + 1)
        with seldom_collecting():
            evidence = gather_evidence(self._builder, checked, zoo_source(model), batches, device)
        save_evidence(evidence, Path(folder))
