"""The data loader's worker. It makes batches in PyTorch's Python, for any backend."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samegraph.errors import BadSource, UsageError
from samegraph.graph.model import Array
from samegraph.graph.store import load_arrays, save_arrays
from samegraph.ipc.protocol import ArrayIndex, BatchRange, Details, LoaderService
from samegraph.plugins import load_plugin
from samegraph.training.stream import send
from samegraph.worker.addon_service import AddonService


class Service(AddonService, LoaderService):
    """Implements `LoaderService`."""

    def start(self, dataset: dict[str, Any], folder: str) -> Details:
        self._plugin = load_plugin("data.batches")
        splits = {name: load_arrays(x, Path(folder)) for name, x in dataset["splits"].items()}
        self._dataset = load_plugin("data.sets").Dataset(**dataset | {"splits": splits})
        return {}

    def stream(self, batches: BatchRange, pipes: list[str]) -> None:
        send(self._load(batches), [*map(Path, pipes)])

    def store(self, batches: BatchRange, folder: str) -> ArrayIndex:
        ((samples, labels),) = self._load(batches)
        return save_arrays({"samples": samples, "labels": labels}, Path(folder))

    def _load(self, wanted: BatchRange) -> Iterator[tuple[Array, Array]]:
        try:
            batches = self._plugin.Batches(
                self._dataset, wanted.split, wanted.batch_spec, wanted.is_training, wanted.limit
            )
            yield from self._plugin.loaded(batches, wanted.numbers, wanted.processes)
        except UsageError as error:
            raise BadSource(str(error)) from error
