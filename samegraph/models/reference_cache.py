"""Generates a model's reference data on first use, and keeps the latest for the next batch size.

Reference data are the inputs and float64 results that the parity gate checks a backend against.
"""

import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

from samegraph.enums import Mode
from samegraph.files.cache import fingerprint
from samegraph.graph.model import Graph
from samegraph.graph.store import files_referred_to, graph_digest, load_graph
from samegraph.models.prepared_model import PreparedModel
from samegraph.models.reference_client import ReferenceClient

_ONE_SAMPLE = (
    "A batch of {} is verified on copies of one sample, which cannot show samples being mixed up."
    " An even batch size can."
)


@dataclass
class ReferenceDataCache:
    """Generates and stores one model's reference data.

    `root` outlives one run, and holds the data of one model only.
    """

    prepared: PreparedModel
    reference: ReferenceClient
    modes: list[Mode]
    """The modes that will be asked for, in order. One start of the reference serves them all."""
    replicas: int
    """The number of data-parallel replicas in the run."""
    root: Path
    warn: Callable[[str], None]
    _folder: Path | None = None
    _lock: Lock = field(default_factory=Lock)

    def folder(self, mode: Mode) -> Path:
        """The folder with this mode's reference data."""
        with self._lock:  # backends that start side by side may ask at the same time
            if self._folder is None or not (self._folder / mode).exists():
                with closing(self.reference):
                    self._folder = self._generate(self.modes[self.modes.index(mode) :])
            return self._folder / mode

    def _generate(self, modes: list[Mode]) -> Path:
        prepared = self.prepared
        target = self.reference.target
        path, _ = prepared.for_mode(modes[0]).for_reference
        graph = load_graph(path)
        # The reference may use a smaller batch, whose copies then fill the backend's.
        if not _has_one_sample(prepared.graph) and _has_one_sample(graph):
            self.warn(_ONE_SAMPLE.format(prepared.batch_size))
        settings = [modes, target.seed, target.precision, self.replicas]
        # The data point to the weights in these files. An earlier run's export is gone by now.
        files = files_referred_to(graph)
        folder = self.root / fingerprint(graph_digest(path), prepared.identity, settings, files)
        # `identity` is what the data depend on beside the graph. It is None for a user's own code,
        # whose data are therefore never reused.
        if prepared.identity is None or not (folder / "complete").exists():
            shutil.rmtree(self.root, ignore_errors=True)
            folder.mkdir(parents=True)
            prepared.generate_reference_data(self.reference, modes, folder, self.replicas)
            (folder / "complete").touch()
        return folder


def _has_one_sample(graph: Graph) -> bool:
    return all(graph.types[name].shape[:1] == (1,) for name in graph.model_inputs)
