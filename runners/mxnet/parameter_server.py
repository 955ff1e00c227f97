"""The side of MXNet's kvstore that holds the weights, and its processes across hosts."""

import os

from samegraph.config.optimizers import Optimizer

from .optimizers import Update
from .runner import mx


class ServerOptimizer(mx.optimizer.Optimizer):
    """Our formulas, in the form that a store takes. Across hosts it arrives pickled."""

    def __init__(self, chosen: Optimizer, learning_rate: float, replicas: int) -> None:
        super().__init__(learning_rate=learning_rate)
        self._chosen, self._replicas = chosen, replicas

    def create_state(self, index: int, weight: mx.nd.NDArray) -> Update:
        return Update(self._chosen, [weight], [weight], self.learning_rate)

    def update(
        self, index: int, weight: mx.nd.NDArray, gradient: mx.nd.NDArray, state: Update
    ) -> None:
        state.turn_to([weight], [gradient])
        state.set_rate(self.learning_rate)
        state.apply(self._replicas)


def main(role: str) -> None:
    """Run a server or the scheduler.

    With the role set any earlier, MXNet would serve in the middle of its own import.
    """
    os.environ["DMLC_ROLE"] = role
    mx.kv.kvstore_server.KVStoreServer(mx.kv.create("dist")).run()
