"""The parent's handle on the loader's worker, which feeds one backend at a time."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from samegraph.config.run_config import RunConfig
from samegraph.datasets.compatibility import check_fit, classes_told_apart
from samegraph.datasets.labelled_data import LabelledData
from samegraph.environments.addons import CRC32C, provide
from samegraph.environments.recipes import LOADER
from samegraph.errors import BadSource, Failure, ModelFailure, UsageError
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.store import load_arrays, save_arrays
from samegraph.ipc.launcher import Launcher
from samegraph.ipc.process import Worker
from samegraph.progress import Progress
from samegraph.system.devices import find_device
from samegraph.system.limits import usable_cores
from samegraph.training.feeding import BatchSpec

_MOST_PROCESSES = 16
_FOREVER = 1e9  # a loader that hangs shows as its backend's timeout
_SECONDS_TO_EXPLAIN = 0.5


class Loader:
    def __init__(
        self,
        data: LabelledData,
        graph: Graph,
        config: RunConfig,
        launcher: Launcher,
        progress: Progress,
        scratch: Path,
    ) -> None:
        assert config.data is not None
        self.data, dataset = data, data.dataset
        check_fit(dataset, graph, config.model.name, config.data.augment)
        self.dataset, self._graph, self._config, self._folder = (
            dataset,
            graph,
            config,
            scratch / "data",
        )
        self._launcher, self._progress = launcher, progress
        self._worker: Worker | None = None
        self._splits = {name: save_arrays(x, self._folder) for name, x in dataset.splits.items()}
        known = data.known
        kind = graph.types[graph.inputs[0]]
        self.feeding = BatchSpec(
            batch_size=kind.shape[0],
            shape=kind.shape[1:],
            dtype=kind.dtype,
            classes=classes_told_apart(graph, config.model.name),
            statistics=(tuple(known.mean), tuple(known.deviation))
            if known.mean
            else dataset.statistics(),
            seed=config.target.seed,
            augment=config.data.augment,
            crop=known.crop,
        )
        is_light = dataset.samples is not None and dataset.samples[0].size >= math.prod(
            kind.shape[1:]
        )
        usual = 0 if is_light else min(usable_cores(), _MOST_PROCESSES)
        self._processes = usual if config.data.processes is None else config.data.processes

    def steps_per_epoch(self, split: str = "train") -> int:
        count, size = self.dataset.count(split), self._config.replicas * self.feeding.batch_size
        if count < size:
            raise UsageError(
                f"{self.dataset.name} has {count} samples, too few for a batch of {size}"
            )
        return int(count // size)

    def first_batch(self) -> Arrays:
        split = next(iter(self.dataset.splits))
        self.steps_per_epoch(split)
        which = self._which(split, range(1), True) | {"processes": 0}
        with _blaming():
            index = self._started().call("store", folder=str(self._folder), **which)
        (given, wanted), batch = self._graph.inputs, load_arrays(index, self._folder)
        return {
            given: batch["samples"],
            wanted: batch["labels"].reshape(self._graph.types[wanted].shape),
        }

    @contextmanager
    def streaming(
        self, backend: Callable[..., Any], split: str, numbers: range, limit: int | None = None
    ) -> Iterator[None]:
        """To the `backend` that this calls, which must take them all. A test has a `limit`."""
        with _blaming():
            worker = self._started()
        replicas = self._config.replicas if limit is None else 1
        which = self._which(split, numbers, limit is None, replicas)
        pipes = [str(self._folder / f"pipe-{rank}") for rank in range(replicas)]
        with ExitStack() as held, ThreadPoolExecutor(1) as pool:
            for pipe in map(Path, pipes):
                pipe.unlink(missing_ok=True)
                os.mkfifo(pipe)
                # While we hold both ends neither side blocks in opening it, even if one has died.
                held.enter_context(pipe.open("r+b", buffering=0))
            backend("listen", pipes=pipes)
            sending = pool.submit(
                worker.call, "stream", _FOREVER, pipes=pipes, limit=limit, **which
            )
            sending.add_done_callback(lambda _: held.close())
            try:
                yield
                wait([sending])
            except Failure:
                if wait([sending], _SECONDS_TO_EXPLAIN).done:
                    _raise_if_failed(sending)
                raise
            finally:
                if not sending.done():
                    worker.kill()
                    wait([sending])
                    self.close()

    def _which(
        self, split: str, numbers: range, is_training: bool, replicas: int = 1
    ) -> dict[str, Any]:
        return {
            "split": split,
            "feeding": asdict(self.feeding) | {"batch_size": replicas * self.feeding.batch_size},
            "is_training": is_training,
            "numbers": [numbers.start, numbers.stop],
            "processes": self._processes,
        }

    def _started(self) -> Worker:
        if self._worker is None:
            dataset, config = vars(self.dataset) | {"splits": self._splits}, self._config
            self._progress.step("Starting the loader")
            settings = LOADER, find_device("cpu"), "worker.loader_service", "loader", config.timeout
            started = self._launcher.start(*settings, dataset=dataset, folder=str(self._folder))
            self._worker, python = started.worker, started.worker.python
            if self.dataset.kind == "records":
                provide(CRC32C, self._worker.call, python, config.may_install, self._progress)
        return self._worker

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None


def _raise_if_failed(sending: Future[Any]) -> None:
    with _blaming():
        sending.result()


@contextmanager
def _blaming() -> Iterator[None]:
    """The loader's failure is no backend's, and ends the run."""
    try:
        yield
    except BadSource as error:
        raise UsageError(str(error).rpartition("; see ")[0]) from error
    except Failure as error:
        raise ModelFailure(f"the loader failed: {error}") from error
