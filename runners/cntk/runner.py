"""Runs a list of calls in CNTK. Handles number the calls that make the inputs and weights."""

from pathlib import Path
from typing import Any

from samegraph.backends.contracts import Program, Runner
from samegraph.config.optimizers import ADADELTA_DECAY, ADAM_BETAS, EPSILON, MOMENTUM, RMSPROP_DECAY
from samegraph.config.settings import Target
from samegraph.graph.model import Arrays
from samegraph.ipc.legacy_process import configure_legacy_process

from ..common.legacy_runner import LegacyRunner


def configure(target: Target) -> dict[str, Any]:
    return configure_legacy_process(
        Path(__file__).with_name("legacy.py"), seed=target.seed, threads=target.threads
    )


def create(program: Program, target: Target) -> Runner:
    return CNTKRunner(program, target)


class CNTKRunner(LegacyRunner):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target, leaves=program.handles, **program.native)
        self.call("assign", arrays=self.graph.weights)

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        chosen = self.target.optimizer
        optimizer = {
            "name": chosen.name,
            "decay": chosen.weight_decay,
            "slots": len(chosen.moments),
            "betas": ADAM_BETAS,
            "epsilon": EPSILON,
            "momentum": MOMENTUM,
            "rmsprop_decay": RMSPROP_DECAY,
            "adadelta_decay": ADADELTA_DECAY,
        }
        self.call("restart", weights=weights, rate=learning_rate, optimizer=optimizer)

    def set_learning_rate(self, rate: float) -> None:
        self.call("set_rate", rate=rate)

    def moments(self) -> list[Arrays]:
        names = self.graph.parameters
        return [self.named(names, moment) for moment in self.call("moments", names=names)]

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        self.call("set_moments", moments=moments, steps=steps)
