"""The parent's handle on the loader's worker, which feeds one backend at a time.

The loader reads and preprocesses a data set. It sends the batches to the backend's worker through
named pipes, one for each replica.
"""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from samegraph.backends.catalogue import LOADER
from samegraph.datasets.compatibility import check_fit, count_classes
from samegraph.datasets.labelled_data import LabelledData
from samegraph.environments.addons import CRC32C
from samegraph.errors import BadSource, Failure, ModelFailure, UsageError
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.store import load_arrays, save_arrays
from samegraph.ipc.launcher import Launcher
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import LOADER_SERVICE, BatchRange, LoaderService, TrainingService
from samegraph.plugins import load_plugin
from samegraph.system.devices import find_device
from samegraph.system.limits import usable_cores
from samegraph.training.batch_spec import BatchSpec

_MAX_PROCESSES = 16
# Streaming has no timeout of its own: if the loader hangs, the waiting backend times out.
_FOREVER = 1e9
# After a backend fails, wait this long for a loader error that would explain the failure.
_SECONDS_TO_EXPLAIN = 0.5


class Loader:
    """Reads a data set's batches in a worker, which it starts on first use."""

    def __init__(self, data: LabelledData, graph: Graph, launcher: Launcher, scratch: Path) -> None:
        dataset, config = data.dataset, data.config
        kind = graph.types[graph.inputs[0]]
        classes = count_classes(graph, config.model.name)
        if dataset.kind == "texts":
            vocabulary = graph.ranges.get(graph.inputs[0])
            dataset = load_plugin("data.texts").encoded(
                dataset, kind, vocabulary, config.model.name
            )
        check_fit(dataset, graph, config.model.name, config.settings.augment)
        self.data, self.dataset, self._graph, self._config = data, dataset, graph, config
        self._folder = scratch / "data"
        self._launcher = launcher
        self._worker: Worker[LoaderService] | None = None
        self._splits = {name: save_arrays(x, self._folder) for name, x in dataset.splits.items()}
        # Preprocess as the trained weights expect, if that is known.
        known = data.known
        trained = tuple(known.mean), tuple(known.deviation)
        self.batch_spec = BatchSpec(
            batch_size=kind.shape[0],
            shape=kind.shape[1:],
            dtype=kind.dtype,
            classes=classes,
            statistics=trained if known.mean else dataset.statistics(),
            seed=config.target.seed,
            augment=config.settings.augment,
            crop=known.crop,
        )
        # By default, use extra processes only if images must be decoded or enlarged.
        size = math.prod(self.batch_spec.shape)
        is_light = dataset.samples is not None and dataset.samples[0].size >= size
        usual = 0 if is_light else min(usable_cores(), _MAX_PROCESSES)
        asked = config.settings.loader_processes
        self._processes = usual if asked is None else asked

    def steps_per_epoch(self, split: str = "train") -> int:
        """The number of full batches in a split. Raises `UsageError` if there is none."""
        name, count = self.dataset.name, self.dataset.count(split)
        size = self._config.settings.replicas * self.batch_spec.batch_size
        if count < size:
            raise UsageError(f"{name} has {count} samples, too few for a batch of {size}")
        return int(count // size)

    def first_batch(self) -> Arrays:
        """The first batch of the first split, keyed by the names of the graph's inputs."""
        split = next(iter(self.dataset.splits))
        self.steps_per_epoch(split)  # raises if the split is smaller than one batch
        batch = self._stored(BatchRange(split, self.batch_spec, True, range(1), processes=0))
        graph = self._graph
        labels = {name: batch["labels"].reshape(graph.types[name].shape) for name in graph.targets}
        return {graph.inputs[0]: batch["samples"], **labels}

    def samples(self, split: str, count: int) -> Arrays:
        """Up to `count` random samples of a split, as for testing, keyed by the input's name."""
        spec = replace(self.batch_spec, batch_size=count)
        batch = self._stored(BatchRange(split, spec, False, range(1), processes=0, limit=count))
        return {self._graph.inputs[0]: batch["samples"]}

    def _stored(self, batches: BatchRange) -> Arrays:
        with _as_model_failure():
            index = self._started().rpc().store(batches, str(self._folder))
        return load_arrays(index, self._folder)

    @contextmanager
    def streaming(
        self, backend: TrainingService, split: str, numbers: range, limit: int | None = None
    ) -> Iterator[None]:
        """Send these batches to a backend during the `with` block. It must read them all.

        For evaluation, `limit` is the number of samples. For training it is None.

        `numbers` are the indices of the batches. A training batch is split among the replicas.
        """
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
                # Hold both ends open, so that no worker blocks in open() if the other has died.
                held.enter_context(pipe.open("r+b", buffering=0))
            backend.listen(pipes)
            sending = pool.submit(worker.rpc(_FOREVER).stream, batches, pipes)
            sending.add_done_callback(lambda _: held.close())
            try:
                yield
                wait([sending])
            except Failure:
                # If the loader has failed too, raise its error, which is the likely cause.
                if wait([sending], _SECONDS_TO_EXPLAIN).done:
                    with _as_model_failure():
                        sending.result()
                raise
            finally:
                if not sending.done():
                    worker.kill()
                    wait([sending])
                    self.close()

    def _started(self) -> Worker[LoaderService]:
        if self._worker is None:
            self._launcher.progress.step("Starting the loader")
            dataset = vars(self.dataset) | {"splits": self._splits}
            folder = str(self._folder)
            timeout = self._config.timeout
            cpu = find_device("cpu")
            self._worker = self._launcher.start(
                LOADER, cpu, LOADER_SERVICE, lambda x: x.start(dataset, folder), "loader", timeout
            ).worker
            # Make the package that checks TFRecord checksums importable, installing it if needed.
            if self.dataset.kind == "records":
                self._launcher.provide(CRC32C, self._worker)
        return self._worker

    def close(self) -> None:
        """Stop the worker. A later call starts another."""
        if self._worker is not None:
            self._worker.close()
            self._worker = None


@contextmanager
def _as_model_failure() -> Iterator[None]:
    """Raise the loader's failures as errors that end the run, since no backend is at fault."""
    try:
        yield
    except BadSource as error:
        # The user's data is at fault, so drop the pointer to the worker's log.
        raise UsageError(str(error).rpartition("; see ")[0]) from error
    except Failure as error:
        raise ModelFailure(f"the loader failed: {error}") from error
