"""Runs a prototxt in Caffe. Handles are the places of each input and weight in the net."""

from pathlib import Path
from typing import Any

from samegraph.backends.contracts import Program, Runner
from samegraph.config.optimizers import ADADELTA_DECAY, EPSILON, MOMENTUM, RMSPROP_DECAY, Optimizer
from samegraph.config.settings import Target
from samegraph.graph.model import Arrays
from samegraph.ipc.legacy_process import configure_legacy_process

from ..common.legacy_runner import LegacyRunner

_SOLVERS = {
    "momentum": f"momentum: {MOMENTUM}",
    "nesterov": f'type: "Nesterov" momentum: {MOMENTUM}',
    "rmsprop": f'type: "RMSProp" rms_decay: {RMSPROP_DECAY} delta: {EPSILON}',
    "adadelta": f'type: "AdaDelta" momentum: {ADADELTA_DECAY} delta: {EPSILON}',
}


def configure(target: Target) -> dict[str, Any]:
    return configure_legacy_process(Path(__file__).with_name("legacy.py"), seed=target.seed)


def create(program: Program, target: Target) -> Runner:
    return CaffeRunner(program, target)


def _solver(optimizer: Optimizer) -> str:
    return (
        f'{_SOLVERS.get(optimizer.name, "")} lr_policy: "fixed" solver_mode: CPU'
        f" weight_decay: {optimizer.weight_decay} clip_gradients: {optimizer.clip_norm or -1}"
        " snapshot_after_train: false"
    )


class CaffeRunner(LegacyRunner):
    clips_gradients = True

    def __init__(self, program: Program, target: Target) -> None:
        solver = _solver(target.optimizer) if program.graph.training else None
        super().__init__(program, target, places=program.handles, solver=solver, **program.native)
        if target.optimizer.name == "adam":
            self.missing_iteration = "Caffe's Adam adds epsilon before its bias correction"
        if self.graph.training:
            state = set(self.graph.state)
            self._constants = {k: x for k, x in self.graph.weights.items() if k not in state}
        else:
            self.call("assign", arrays=self.graph.weights)

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        has_state = bool(self.target.optimizer.slots)
        self.call(
            "restart", weights=self._constants | weights, rate=learning_rate, clears_state=has_state
        )
        # Caffe's velocity is the step itself, with the solver's rate in it.
        self._unit = learning_rate if self.target.optimizer.moments == ("velocity",) else 1.0

    def set_learning_rate(self, rate: float) -> None:
        self.call("set_rate", rate=rate, parameters=self.graph.parameters)

    def moments(self) -> list[Arrays]:
        names = self.graph.parameters
        slots = range(len(self.target.optimizer.moments))
        held = (self.call("history", names=names, slot=slot) for slot in slots)
        return [self.named(names, (x / self._unit for x in arrays)) for arrays in held]

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        names = self.graph.parameters
        for slot, moment in enumerate(moments):
            given = [self._unit * moment[name] for name in names]
            self.call("history", names=names, slot=slot, given=given)
