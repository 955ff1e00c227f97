"""A runner whose program lives in the worker's legacy subprocess."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.graph.model import Array, Arrays
from samegraph.ipc.legacy_process import RUNNING


class LegacyRunner(Runner):
    """Calls the `Program` of a `legacy.py`, which has a method for each phase.

    That program returns lists of arrays in any shape, and `named` gives them the graph's.
    """

    def __init__(self, program: Program, target: Target, **arguments: Any) -> None:
        super().__init__(program, target)
        self._process = RUNNING[0]
        self.call = self._process.create(self, **arguments)

    @property
    def clock(self) -> Callable[[], int]:
        return self._process.busy_ns

    def feed(self, inputs: Arrays) -> None:
        self.call("feed", arrays={k: x.astype(np.float32, copy=False) for k, x in inputs.items()})

    def synchronize(self) -> None:
        pass  # on the CPU, a call has finished when it returns

    def inference(self) -> None:
        self.call("inference")

    def forward(self) -> None:
        self.call("forward")

    def backward(self) -> None:
        self.call("backward")

    def iteration(self) -> None:
        self.call("forward_and_backward" if self.target.optimizer.name == "none" else "iteration")

    def outputs(self) -> Arrays:
        return self.named(self.graph.outputs, self.call("outputs"))

    def gradients(self) -> Arrays:
        return self.named(
            self.graph.parameters, self.call("gradients", names=self.graph.parameters)
        )

    def state(self) -> Arrays:
        return self.named(self.graph.state, self.call("state", names=self.graph.state))

    def named(self, names: Iterable[str], arrays: Iterable[Array]) -> Arrays:
        pairs = zip(names, arrays, strict=True)
        return {name: array.reshape(self.graph.types[name].shape) for name, array in pairs}
