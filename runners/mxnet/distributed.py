"""MXNet's kvstore, between one executor for each device."""

import os
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from samegraph.backends import replicas
from samegraph.backends.contracts import Program
from samegraph.config.replication import PARAMETER_SERVER
from samegraph.enums import Precision
from samegraph.errors import Unsupported
from samegraph.graph.model import Arrays
from samegraph.worker.entry import start_helper

from .parameter_server import ServerOptimizer
from .runner import MXNetRunner, mx

_NO_MOMENTS = "MXNet's parameter server keeps the optimiser's state to itself"


class DistributedStrategy(replicas.DistributedStrategy):
    def join(self) -> None:
        self._keys = count()  # a key can be given its first value only once
        rank = self.process_rank
        if not rank.has_peers:
            return
        scheduler, port = rank.endpoint(0)
        os.environ |= {
            "DMLC_PS_ROOT_URI": scheduler,
            "DMLC_PS_ROOT_PORT": str(port),
            "DMLC_NODE_HOST": rank.endpoint(rank.process)[0],
            "DMLC_NUM_SERVER": str(rank.processes),
            "DMLC_NUM_WORKER": str(rank.processes),
        }
        start_helper("runners.mxnet.parameter_server", "server")
        if rank.process == 0:
            start_helper("runners.mxnet.parameter_server", "scheduler")
        os.environ["DMLC_ROLE"] = "worker"
        kind = "dist_sync_device" if self._kind() == "device" else "dist_sync"
        self._across_hosts = mx.kv.create(kind)

    def _kind(self) -> str:
        """The kvstore's type, which says whether it sums on the GPUs or on the host."""
        on_host = (
            self.target.device == "cpu" or self.process_rank.replication.parameter_device == "cpu"
        )
        return "local" if on_host else "device"

    def _store(self) -> mx.kv.KVStore:
        return self._across_hosts if self.process_rank.has_peers else mx.kv.create(self._kind())

    def create(self, convert: Callable[[], Program]) -> replicas.DataParallelRunner:
        program = convert()
        replication = self.process_rank.replication
        runners = [
            MXNetRunner(program, self.target, x) for x in range(len(self.process_rank.ranks))
        ]
        if not replication.all_reduces:
            independent = replicas.IndependentReplicas(runners)
            independent.engine = "an executor for each device"
            return independent
        kind = _Served if replication.update == PARAMETER_SERVER else _Summed
        return kind(runners, self._store, self._keys, replication.count)


class _WithStore(replicas.IndependentReplicas):
    def __init__(
        self,
        runners: list[MXNetRunner],
        store: Callable[[], mx.kv.KVStore],
        keys: Iterator[int],
        total: int,
    ) -> None:
        super().__init__(runners)
        self._runners, self._new_store, self._free_keys, self._total = runners, store, keys, total
        self._gradients = [*zip(*(x.parameter_gradients for x in runners), strict=True)]
        self._store: Any = None

    def _open(self, values: list[mx.nd.NDArray], optimizer: ServerOptimizer | None = None) -> None:
        self._store = self._new_store()
        self._keys = [*islice(self._free_keys, len(values))]
        self.engine = f"kvstore {self._store.type}"
        if optimizer:
            self._store.set_optimizer(optimizer)
        self._store.init(self._keys, values)

    def _differentiate(self) -> None:
        """Start forward and backward on all devices. The calls return at once, so they overlap."""
        for runner in self._runners:
            runner.forward()
        for runner in self._runners:
            runner.backward()


class _Summed(_WithStore):
    """The store sums the gradients, and each device updates its own weights."""

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        super().restart(weights, learning_rate)
        if self._store is None:
            self._open(self._runners[0].parameter_gradients)

    def iteration(self) -> None:
        self._differentiate()
        for index, (key, gradients) in enumerate(zip(self._keys, self._gradients, strict=True)):
            self._store.pushpull(key, list(gradients), priority=-index)
        for runner in self._runners:
            runner.update(self._total)


class _Served(_WithStore):
    """The store updates the weights, and each device fetches them."""

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        # The store sees one gradient at a time.
        if self.target.optimizer.clip_norm or self.target.precision == Precision.FP16:
            raise Unsupported("MXNet's parameter server neither clips nor scales the loss")
        super().restart(weights, learning_rate)
        self._weights = [*zip(*(x.parameters for x in self._runners), strict=True)]
        self._optimizer = ServerOptimizer(self.target.optimizer, learning_rate, self._total)
        self._open(self._runners[0].parameters, self._optimizer)

    def iteration(self) -> None:
        self._differentiate()
        for index, key in enumerate(self._keys):
            self._store.push(key, list(self._gradients[index]), priority=-index)
            self._store.pull(key, list(self._weights[index]), priority=-index)

    def set_learning_rate(self, rate: float) -> None:
        self._optimizer.set_learning_rate(rate)

    def moments(self) -> list[Arrays]:
        raise Unsupported(_NO_MOMENTS)

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        raise Unsupported(_NO_MOMENTS)
