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

_KEEPS_MOMENTS = "MXNet's parameter server keeps the optimiser's state to itself"


class DistributedStrategy(replicas.DistributedStrategy):
    def join(self) -> None:
        self._keys = count()  # a key can be given its first value only once
        if not (place := self.place).has_peers:
            return
        scheduler, port = place.endpoint(0)
        os.environ |= {
            "DMLC_PS_ROOT_URI": scheduler,
            "DMLC_PS_ROOT_PORT": str(port),
            "DMLC_NODE_HOST": place.endpoint(place.process)[0],
            "DMLC_NUM_SERVER": str(place.processes),
            "DMLC_NUM_WORKER": str(place.processes),
        }
        for role in ["server"] if place.process else ["server", "scheduler"]:
            start_helper("runners.mxnet.parameter_server", role)
        os.environ["DMLC_ROLE"] = "worker"
        self._across_hosts = mx.kv.create("dist_sync" + "_device" * (self._kind() == "device"))

    def _kind(self) -> str:
        """Whether sums are taken on the cards or on the host."""
        on_host = self.target.device == "cpu" or self.place.replication.parameter_device == "cpu"
        return "local" if on_host else "device"

    def _store(self) -> mx.kv.KVStore:
        return self._across_hosts if self.place.has_peers else mx.kv.create(self._kind())

    def create(self, convert: Callable[[], Program]) -> replicas.DataParallelRunner:
        program, replication = convert(), self.place.replication
        members = [MXNetRunner(program, self.target, x) for x in range(len(self.place.ranks))]
        if not replication.exchanges:
            apart = replicas.IndependentReplicas(members)
            apart.engine = "an executor for each device"
            return apart
        kind = _Served if replication.update == PARAMETER_SERVER else _Summed
        return kind(members, self._store, self._keys, replication.count)


class _Exchanging(replicas.IndependentReplicas):
    def __init__(
        self,
        members: list[MXNetRunner],
        store: Callable[[], mx.kv.KVStore],
        keys: Iterator[int],
        total: int,
    ) -> None:
        super().__init__(members)
        self._runners, self._new_store, self._free_keys, self._total = members, store, keys, total
        self._gradients = [*zip(*(x.parameter_gradients for x in members), strict=True)]
        self._store: Any = None

    def _open(self, values: list[mx.nd.NDArray], optimizer: ServerOptimizer | None = None) -> None:
        self._store = self._new_store()
        self._keys = [*islice(self._free_keys, len(values))]
        self.engine = f"kvstore {self._store.type}"
        if optimizer:
            self._store.set_optimizer(optimizer)
        self._store.init(self._keys, values)

    def _differentiate(self) -> None:
        """These return at once, so that the devices work side by side."""
        for runner in self._runners:
            runner.forward()
        for runner in self._runners:
            runner.backward()


class _Summed(_Exchanging):
    """The store sums the gradients, and each device updates its own weights."""

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        super().restart(weights, learning_rate)
        if self._store is None:
            self._open(self._runners[0].parameter_gradients)

    def iteration(self) -> None:
        self._differentiate()
        for place, (key, gradients) in enumerate(zip(self._keys, self._gradients, strict=True)):
            self._store.pushpull(key, list(gradients), priority=-place)
        for runner in self._runners:
            runner.update(self._total)


class _Served(_Exchanging):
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
        for place, key in enumerate(self._keys):
            self._store.push(key, list(self._gradients[place]), priority=-place)
            self._store.pull(key, list(self._weights[place]), priority=-place)

    def set_learning_rate(self, rate: float) -> None:
        self._optimizer.set_learning_rate(rate)

    def moments(self) -> list[Arrays]:
        raise Unsupported(_KEEPS_MOMENTS)

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        raise Unsupported(_KEEPS_MOMENTS)
