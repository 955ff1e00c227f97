"""What the loader's worker does: make batches, in PyTorch's Python, for whichever backend."""

from pathlib import Path
from typing import Any

from samegraph.environments.addons import AddonService
from samegraph.errors import BadSource, UsageError
from samegraph.graph.store import load_arrays, save_arrays
from samegraph.plugins import load_plugin
from samegraph.training.feeding import BatchSpec
from samegraph.training.stream import send


class Service(AddonService):
    def start(self, dataset: dict[str, Any], folder: str) -> dict[str, Any]:
        self._batches = load_plugin("data.batches")
        splits = {
            name: load_arrays(index, Path(folder)) for name, index in dataset["splits"].items()
        }
        self._dataset = load_plugin("data.sets").Dataset(**dataset | {"splits": splits})
        return {}

    def stream(self, pipes: list[str], **which: Any) -> None:
        try:
            send(self._loaded(**which), [*map(Path, pipes)])
        except UsageError as error:
            raise BadSource(str(error)) from error

    def store(self, folder: str, **which: Any) -> dict[str, str]:
        try:
            ((samples, labels),) = self._loaded(**which)
        except UsageError as error:
            raise BadSource(str(error)) from error
        return save_arrays({"samples": samples, "labels": labels}, Path(folder))

    def _loaded(
        self, feeding: dict[str, Any], numbers: list[int], processes: int, **which: Any
    ) -> Any:
        batches = self._batches.Batches(
            self._dataset, feeding=BatchSpec.from_plain(feeding), **which
        )
        return self._batches.loaded(batches, range(*numbers), processes)
