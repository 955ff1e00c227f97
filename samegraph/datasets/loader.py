"""The parent's handle on the loader's worker, which feeds one backend at a time."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from samegraph.backends.catalogue import LOADER
from samegraph.datasets.compatibility import check_fit, classes_told_apart
from samegraph.datasets.labelled_data import LabelledData
from samegraph.environments.addons import CRC32C
from samegraph.errors import BadSource, Failure, ModelFailure, UsageError
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.store import load_arrays, save_arrays
from samegraph.ipc.launcher import Launcher
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import (
    LOADER_SERVICE,
    BatchRange,
    Details,
    LoaderService,
    TrainingService,
)
from samegraph.progress import Progress
from samegraph.run_config import RunConfig
from samegraph.system.devices import find_device
from samegraph.system.limits import usable_cores
from samegraph.training.batch_spec import BatchSpec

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
        self.data, dataset = data, data.dataset
        check_fit(dataset, graph, config.model.name, config.settings.augment)
        self.dataset, self._graph, self._config, self._folder = (
            dataset,
            graph,
            config,
            scratch / "data",
        )
        self._launcher, self._progress = launcher, progress
        self._worker: Worker[LoaderService] | None = None
        self._splits = {name: save_arrays(x, self._folder) for name, x in dataset.splits.items()}
        known = data.known
        kind = graph.types[graph.inputs[0]]
        self.batch_spec = BatchSpec(
            batch_size=kind.shape[0],
            shape=kind.shape[1:],
            dtype=kind.dtype,
            classes=classes_told_apart(graph, config.model.name),
            statistics=(tuple(known.mean), tuple(known.deviation))
            if known.mean
            else dataset.statistics(),
            seed=config.target.seed,
            augment=config.settings.augment,
            crop=known.crop,
        )
        is_light = dataset.samples is not None and dataset.samples[0].size >= math.prod(
            kind.shape[1:]
        )
        usual = 0 if is_light else min(usable_cores(), _MOST_PROCESSES)
        asked = config.settings.loader_processes
        self._processes = usual if asked is None else asked

    def steps_per_epoch(self, split: str = "train") -> int:
        count, size = (
            self.dataset.count(split),
            self._config.settings.replicas * self.batch_spec.batch_size,
        )
        if count < size:
            raise UsageError(
                f"{self.dataset.name} has {count} samples, too few for a batch of {size}"
            )
        return int(count // size)

    def first_batch(self) -> Arrays:
        split = next(iter(self.dataset.splits))
        self.steps_per_epoch(split)
        batches = BatchRange(split, self.batch_spec, True, range(1), processes=0)
        with _as_model_failure():
            index = self._started().rpc().store(batches, str(self._folder))
        (given, wanted), batch = self._graph.inputs, load_arrays(index, self._folder)
        return {
            given: batch["samples"],
            wanted: batch["labels"].reshape(self._graph.types[wanted].shape),
        }

    @contextmanager
    def streaming(
        self, backend: TrainingService, split: str, numbers: range, limit: int | None = None
    ) -> Iterator[None]:
        """Send these batches to a backend, which must take them all. A test has a `limit`."""
        with _as_model_failure():
            worker = self._started()
        replicas = self._config.settings.replicas if limit is None else 1
        spec = replace(self.batch_spec, batch_size=replicas * self.batch_spec.batch_size)
        batches = BatchRange(split, spec, limit is None, numbers, self._processes, limit)
        pipes = [str(self._folder / f"pipe-{rank}") for rank in range(replicas)]
        with ExitStack() as held, ThreadPoolExecutor(1) as pool:
            for pipe in map(Path, pipes):
                pipe.unlink(missing_ok=True)
                os.mkfifo(pipe)
                # While we hold both ends neither side blocks in opening it, even if one has died.
                held.enter_context(pipe.open("r+b", buffering=0))
            backend.listen(pipes)
            sending = pool.submit(worker.rpc(_FOREVER).stream, batches, pipes)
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

    def _started(self) -> Worker[LoaderService]:
        if self._worker is None:
            self._progress.step("Starting the loader")
            dataset = vars(self.dataset) | {"splits": self._splits}

            def start(service: LoaderService) -> Details:
                return service.start(dataset, str(self._folder))

            self._worker = self._launcher.start(
                LOADER, find_device("cpu"), LOADER_SERVICE, start, "loader", self._config.timeout
            ).worker
            if self.dataset.kind == "records":
                self._launcher.provide(CRC32C, self._worker)
        return self._worker

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None


def _raise_if_failed(sending: Future[Any]) -> None:
    with _as_model_failure():
        sending.result()


@contextmanager
def _as_model_failure() -> Iterator[None]:
    """The loader's failure is no backend's, and ends the run."""
    try:
        yield
    except BadSource as error:
        raise UsageError(str(error).rpartition("; see ")[0]) from error
    except Failure as error:
        raise ModelFailure(f"the loader failed: {error}") from error
