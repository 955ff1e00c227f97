"""Real engines for replicas, with one fault planted in each. In a worker it wraps the real one."""

import os
import signal
import time
from dataclasses import replace
from itertools import count

from samegraph.backends.catalogue import BACKENDS
from samegraph.plugins import load_plugin

ENGINES = ("pytorch", "tensorflow", "mxnet", "jax")


def _skips_exchange(replicas, place):
    """The second replica alone, and only in the network itself. The first then waits for it."""
    if place.process == 1 and replicas.graph.nodes_of("Gemm"):
        replicas._replicas[0]._module.require_backward_grad_sync = False


def _keeps_own_gradients(replicas, place):
    """The second replica takes part in the exchange, and throws the result away."""
    import torch

    def exchange(_, bucket):
        own = bucket.buffer().clone()
        summing = torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future()
        return summing.then(lambda done: own if place.process else done.value()[0] / 2)

    if replicas.graph.nodes_of("Gemm"):
        replicas._replicas[0]._module.register_comm_hook(None, exchange)


def _same_samples(replicas, place):
    feed_each = replicas.feed_each
    if replicas.graph.nodes_of("Gemm"):
        replicas.feed_each = lambda batches: feed_each([batches[0]] * len(batches))


def _later(fault):
    def plant(replicas, place):
        iteration, calls = replicas.iteration, count()
        if place.process == 1:
            replicas.iteration = lambda: fault() if next(calls) == 4 else iteration()

    return plant


def _tells_losses(replicas, place):
    iteration = replicas.iteration

    def telling():
        iteration()
        losses = (outputs[replicas.graph.loss].item() for outputs in replicas.outputs_each())
        print("first losses:", *losses, flush=True)
        replicas.iteration = iteration

    replicas.iteration = telling


_FAULTS = {
    "skips-exchange": _skips_exchange,
    "keeps-own-gradients": _keeps_own_gradients,
    "same-samples": _same_samples,
    "replica-dies": _later(lambda: os.kill(os.getpid(), signal.SIGSEGV)),
    "replica-hangs": _later(lambda: time.sleep(3600)),
    "tells-losses": _tells_losses,
    "no-exchange": lambda *_: None,
}


class DistributedStrategy:
    def __init__(self, plain, target, place):
        self.process_rank, self._fault = place, os.environ["PLANTED_FAULT"]
        if self._fault == "no-exchange":
            place = replace(place, replication=replace(place.replication, update="independent"))
        self._real = load_plugin(os.environ["PLANTED_ENGINE"]).DistributedStrategy(
            plain, target, place
        )
        self.configure, self.join = self._real.configure, self._real.join

    def create(self, convert):
        replicas = self._real.create(convert)
        if self.process_rank.replication.all_reduces:
            _FAULTS[self._fault](replicas, self.process_rank)
        return replicas


def _planted(backend, fault):
    engine = backend.runners["train"]
    variables = {"PLANTED_FAULT": fault, "PLANTED_ENGINE": engine.distributed.plugin}
    framework = replace(engine.framework, variables=engine.framework.variables | variables)
    replicating = replace(engine.distributed, plugin=__file__)
    engine = replace(engine, framework=framework, distributed=replicating)
    return replace(backend, runners=dict.fromkeys(backend.runners, engine))


def backends():
    return {f"{x}+{fault}": _planted(BACKENDS[x], fault) for x in ENGINES for fault in _FAULTS}
