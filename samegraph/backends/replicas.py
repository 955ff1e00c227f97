"""The interface to a framework's data parallelism, such as DDP, and a fallback without it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from samegraph.backends.contracts import Program, Runner, RunnerModule, Source
from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.config.replication import ProcessRank
from samegraph.config.settings import Target
from samegraph.graph.model import Arrays, Graph


class DataParallelRunner(Runner):
    """The replicas in one process. All processes make the same calls in the same order.

    Only `inference` and `iteration` are timed. `outputs` and `state` read the first replica.
    """

    engine = "separate processes"
    """The name of the data-parallel engine, for the results."""
    bucket_mb: float | None = None
    """The all-reduce bucket size, if one was asked for and the engine has such a setting."""
    count = 1
    """The number of replicas in this process."""

    @abstractmethod
    def feed_each(self, batches: Sequence[Arrays]) -> None:
        """Put one batch on each replica's device."""

    @abstractmethod
    def outputs_each(self) -> list[Arrays]:
        """Copies of each replica's outputs."""

    @abstractmethod
    def state_of(self, replica: int) -> Arrays:
        """Copies of one replica's parameters and buffers."""

    @abstractmethod
    def allocator_peaks(self) -> list[int | None]:
        """The `allocator_peak` of each replica."""

    def feed(self, inputs: Arrays) -> None:
        self.feed_each([inputs] * self.count)

    def outputs(self) -> Arrays:
        return self.outputs_each()[0]

    def state(self) -> Arrays:
        return self.state_of(0)


class IndependentReplicas(DataParallelRunner):
    """An ordinary runner for each replica, with no all-reduce unless a subclass adds one."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        first = runners[0]
        super().__init__(first.program, first.target)
        self._replicas, self.count = runners, len(runners)
        self.biased_running_variance = first.biased_running_variance
        self.missing_iteration = first.missing_iteration  # why it cannot train, if it cannot
        self.clips_gradients, self.warm_up_ms = first.clips_gradients, first.warm_up_ms

    @property
    def clock(self) -> Callable[[], int]:
        return self._replicas[0].clock

    def feed_each(self, batches: Sequence[Arrays]) -> None:
        for runner, batch in zip(self._replicas, batches, strict=True):
            runner.feed(batch)

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        for runner in self._replicas:
            runner.loss_scale = self.loss_scale
            runner.restart(weights, learning_rate)

    def inference(self) -> None:
        for runner in self._replicas:
            runner.inference()

    def iteration(self) -> None:
        for runner in self._replicas:
            runner.iteration()

    def synchronize(self) -> None:
        for runner in self._replicas:
            runner.synchronize()

    def outputs_each(self) -> list[Arrays]:
        return [runner.outputs() for runner in self._replicas]

    def state_of(self, replica: int) -> Arrays:
        return self._replicas[replica].state()

    def allocator_peaks(self) -> list[int | None]:
        return [runner.allocator_peak() for runner in self._replicas]

    def reset_allocator_peak(self) -> None:
        for runner in self._replicas:
            runner.reset_allocator_peak()

    def set_learning_rate(self, rate: float) -> None:
        for runner in self._replicas:
            runner.set_learning_rate(rate)

    def moments(self) -> list[Arrays]:
        return self._replicas[0].moments()

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        for runner in self._replicas:
            runner.set_moments(moments, steps)


class DistributedStrategy:
    """Makes a process's replicas.

    This default makes one replica of any backend, without all-reduce.

    Each framework's `distributed` module has a subclass of the same name.
    """

    def __init__(self, plain: RunnerModule, target: Target, rank: ProcessRank) -> None:
        """`plain` is the backend's ordinary runner plug-in, which runs a single replica."""
        self.plain, self.process_rank = plain, rank
        # Offset the seed by the rank, so that no two replicas draw the same dropout masks.
        self.target = replace(target, seed=(target.seed + rank.ranks[0]) % (2**31 - 1))

    def configure(self) -> dict[str, Any]:
        """Set the framework up and describe it. The other processes may not exist yet."""
        return self.plain.configure(self.target)

    def join(self) -> None:
        """Connect to the other processes. It is called on all of them at once."""

    def create(self, convert: Callable[[], Program]) -> DataParallelRunner:
        """Make this process's replicas. Each call of `convert` gives a new program."""
        return IndependentReplicas([self.plain.create(convert(), self.target)])


class ReplicatedExecutable(Executable):
    """An `Executable` for all the replicas in one process."""

    runner: DataParallelRunner

    def feed_each(self, batches: Sequence[Arrays]) -> None:
        names = self.graph.inputs
        self.runner.feed_each([self._stored({x: batch[x] for x in names}) for batch in batches])

    def outputs_each(self) -> list[Arrays]:
        return [self._layout.restore(outputs) for outputs in self.runner.outputs_each()]

    def state_of(self, replica: int) -> Arrays:
        """Copies of one replica's parameters and buffers."""
        return self._layout.restore(self.runner.state_of(replica))

    def _has_finite_gradients(self) -> bool:
        """Whether a step changes each replica's weights, which means that its gradients are finite.

        Loss scaling skips a step that overflows, and after an all-reduce it does so on all.
        This alters the weights and the learning rate, so the caller restarts afterwards.
        """
        before = self.runner.state()
        # Use a large rate, so that the update is not lost to rounding.
        self.runner.set_learning_rate(1)
        self.runner.iteration()
        states = map(self.runner.state_of, range(self.runner.count))
        names = self.runner.graph.parameters
        return all(any(not np.array_equal(x[k], before[k]) for k in names) for x in states)


@dataclass(frozen=True)
class ReplicatedBuilder(ProgramBuilder):
    """A `ProgramBuilder` whose programs are replicated."""

    replicator: DistributedStrategy

    def build(self, graph: Graph, source: Source | None = None) -> ReplicatedExecutable:
        replicas = self.replicator.create(lambda: self.convert(graph, source))
        return ReplicatedExecutable(graph, replicas)
