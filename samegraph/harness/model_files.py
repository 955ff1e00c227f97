"""A model's cached ONNX file and graphs, and the reference's evidence for this run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from samegraph.cache import cache_folder, fingerprint, is_sealed, locked, seal
from samegraph.contracts import Target
from samegraph.devices import find_device
from samegraph.errors import Failure, ModelFailure
from samegraph.graph.store import has_sound_weights
from samegraph.optimizers import Optimizer
from samegraph.plugins import code_digest
from samegraph.progress import Progress
from samegraph.workers.frameworks import REFERENCE
from samegraph.workers.interpreters import Launcher, Started

_TIMEOUT = 3600.0  # not the user's: that is set with a backend's step in mind


def reference_batch_size(batch_size: int) -> int:
    """A small batch that can be repeated up to the timed one."""
    return next((size for size in (2, 3, 5, 7, 11, 13) if batch_size % size == 0), 1)


def start_reference(launcher: Launcher, target: Target) -> Started:
    service = "workers.reference_service"
    on_cpu = asdict(replace(target, device="cpu", optimizer=Optimizer("none")))
    return launcher.start(
        REFERENCE, find_device("cpu"), service, "reference", _TIMEOUT, target=on_cpu
    )


class ModelFiles:
    """Makes what is missing in the reference's worker, which it starts only then."""

    def __init__(self, model: str, target: Target, launcher: Launcher, progress: Progress) -> None:
        self.model = model
        self._target, self._launcher, self._progress = target, launcher, progress
        key = fingerprint(target.seed, code_digest("zoo", "graph"))
        self._folder = cache_folder("models") / f"{model}-{key}"
        self._started: Started | None = None

    def onnx(self) -> Path:
        with self._locked():
            return self._onnx()

    def _onnx(self) -> Path:
        path = self._folder / "model.onnx"
        if not is_sealed(path):
            self._call(f"Exporting {self.model}", "export", model=self.model, path=str(path))
            seal(path)
        return path

    def graph(self, batch_size: int) -> Path:
        path = self._folder / f"batch-{batch_size}.json"
        with self._locked():
            if not (is_sealed(path) and has_sound_weights(path)):
                files = {"onnx_path": str(self._onnx()), "path": str(path)}
                doing = f"Normalising {self.model} at batch {batch_size}"
                self._call(doing, "normalise", batch_size=batch_size, **files)
                seal(path)
        return path

    def evidence(self, batch_size: int, modes: Sequence[str], folder: Path) -> None:
        """Leave each mode's evidence in a subfolder of that name."""
        graph = str(self.graph(reference_batch_size(batch_size)))
        for mode in modes:
            self._call(
                f"Evaluating the float64 reference ({mode})",
                "evaluate",
                graph=graph,
                mode=mode,
                model=self.model,
                device=self._target.device,
                folder=str(folder / mode),
            )

    def release_worker(self) -> None:
        if self._started is not None:
            self._started.worker.close()
            self._started = None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(exist_ok=True)
        waiting = f"Waiting for another run to export {self.model}"
        with locked(self._folder / "lock", lambda: self._progress.step(waiting)):
            for left_by_a_kill in self._folder.rglob("*.partial"):
                left_by_a_kill.unlink()
            yield

    def _call(self, doing: str, method: str, **arguments: Any) -> None:
        try:
            self._started = self._started or start_reference(self._launcher, self._target)
            self._progress.step(doing)
            self._started.worker.call(method, **arguments)
        except Failure as error:
            raise ModelFailure(f"{doing[0].lower()}{doing[1:]} failed: {error}") from error
