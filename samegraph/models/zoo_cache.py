"""The cached ONNX file and graphs of one of the zoo's networks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samegraph.config.identity import key_of
from samegraph.config.model_spec import ModelSpec
from samegraph.files.cache import cache_folder, is_sealed, locked, seal
from samegraph.graph.store import has_valid_weights, save_graph
from samegraph.models.reference_client import ReferenceClient
from samegraph.plugins import code_digest

# The packages whose versions may change an export, and so are part of the cache key.
_EXPORTING = ("torch", "torchvision", "timm", "onnx", "onnx-ir", "onnxscript")


class ZooCache:
    """Exports one of the zoo's networks on first use, and keeps its files in the cache folder."""

    def __init__(self, spec: ModelSpec, reference: ReferenceClient) -> None:
        self._spec, self._model, self._reference = spec, spec.name, reference
        export = {
            "--seed": reference.target.seed,
            "adjustments": spec.changes,
            "samegraph": code_digest("zoo", "graph", "onnx_io"),
            "libraries": reference.releases(_EXPORTING),
        }
        self._folder = cache_folder("models") / f"{spec.name}-{key_of(export)}"

    def onnx(self) -> Path:
        """The path of the ONNX file, which is exported if it is missing or damaged."""
        with self._locked():
            return self._onnx()

    def _onnx(self) -> Path:
        path = self._folder / "model.onnx"
        # `seal` records a finished file's hash, and `is_sealed` checks that it still matches.
        if not is_sealed(path):
            self._reference.rpc(f"Exporting {self._model}").export_zoo_model(self._spec, str(path))
            seal(path)
        return path

    def graph(self, batch_size: int) -> Path:
        """The path of the canonical graph at this batch size, which is built if need be."""
        path = self._folder / f"batch-{batch_size}.json"
        with self._locked():
            if not (is_sealed(path) and has_valid_weights(path)):
                from samegraph.onnx_io.from_onnx import read_at_batch  # slow, and seldom needed

                exported = self._onnx()
                self._reference.progress.step(f"Normalising {self._model} at batch {batch_size}")
                graph = read_at_batch(exported, batch_size, self._spec.loss)
                save_graph(graph, path)
                # Save once more if a weight file that other batch sizes share was found damaged.
                if not has_valid_weights(path):
                    save_graph(graph, path)
                seal(path)
        return path

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(exist_ok=True)
        waiting = f"Waiting for another run to export {self._model}"
        with locked(self._folder / "lock", lambda: self._reference.progress.step(waiting)):
            # With the lock held, a temporary file can only be left over from a killed run.
            for unfinished in self._folder.rglob("*.partial"):
                unfinished.unlink()
            yield
