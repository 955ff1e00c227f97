"""The optimisers in plain NumPy, and the checks that hold a backend's updates to them."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.config.optimizers import ADAM_BETAS, EPSILON, MOMENTUM, RMSPROP_DECAY, Optimizer
from samegraph.config.settings import Target
from samegraph.graph.model import Array, Arrays, Graph, Node, TensorType
from samegraph.parity.distance import (
    LEAST_BOUND,
    ROUNDOFF,
    distance,
    norm,
    relative_error,
)
from samegraph.parity.findings import Finding, with_norms
from samegraph.parity.isolation import cotangent_name, with_cotangents
from samegraph.parity.observation import GRADIENT
from samegraph.parity.reference_data import Case

STEP_LEARNING_RATE = 1.0
"""At the rate used for timing, a step would vanish in the rounding of the weights."""
_TRIAL_RATE, _TRIAL_SHAPE = 0.1, (4, 64)
_SCALES = (1.0, 1e-4, EPSILON)  # the last one shows where epsilon is added


def total_change(
    optimizer: Optimizer, rate: float, weight: Array, gradients: Iterable[Array]
) -> Array:
    """What a run of steps adds to one weight."""
    name, decay = optimizer.name, optimizer.weight_decay
    change = first = second = np.zeros((), weight.dtype)
    for step, given in enumerate(gradients if name != "none" else (), start=1):
        penalty = decay * (weight + change) if decay else 0
        gradient = given if name == "adam" else given + penalty
        if name == "adam":
            first = ADAM_BETAS[0] * first + (1 - ADAM_BETAS[0]) * gradient
            second = ADAM_BETAS[1] * second + (1 - ADAM_BETAS[1]) * gradient**2
            deviation = np.sqrt(second / (1 - ADAM_BETAS[1] ** step))
            direction = first / (1 - ADAM_BETAS[0] ** step) / (deviation + EPSILON) + penalty
        elif name == "rmsprop":
            second = RMSPROP_DECAY * second + (1 - RMSPROP_DECAY) * gradient**2
            direction = gradient / (np.sqrt(second) + EPSILON)
        elif name == "sgd":
            direction = gradient
        else:
            first = MOMENTUM * first + gradient
            direction = gradient + MOMENTUM * first if name == "nesterov" else first
        change = change - rate * direction
    return np.broadcast_to(change, weight.shape)


def clipped_share(optimizer: Optimizer, gradients: Arrays) -> float:
    """What clipping leaves of each gradient."""
    if not (limit := optimizer.clip_norm):
        return 1.0
    return limit / max(limit, math.hypot(*map(norm, gradients.values())))


class OptimizerTrial:
    """Three steps on a graph whose gradients are its inputs."""

    def __init__(self, target: Target) -> None:
        self._optimizer, self._random = target.optimizer, np.random.default_rng(target.seed)
        weights = self._weights = self._draw()
        self._copies = {name: f"copy of {name}" for name in weights}
        graph = Graph(
            nodes=tuple(
                Node(copy, "Reshape", (name,), copy, {"shape": _TRIAL_SHAPE})
                for name, copy in self._copies.items()
            ),
            types=dict.fromkeys([*weights, *self._copies.values()], TensorType(_TRIAL_SHAPE)),
            inputs=(),
            outputs=tuple(self._copies.values()),
            weights=weights,
            parameters=tuple(weights),
        )
        self.graph = with_cotangents(graph)

    def _draw(self) -> Arrays:
        drawn = {scale: scale * self._random.standard_normal(_TRIAL_SHAPE) for scale in _SCALES}
        return {f"weights of size {scale:g}": x.astype(np.float32) for scale, x in drawn.items()}

    def gradients(self) -> list[Arrays]:
        """For each step, and others at each call."""
        return [self._draw() for _ in range(3)]

    def run(self, executable: Executable, each_replica: list[list[Arrays]]) -> None:
        inputs = {name: cotangent_name(copy) for name, copy in self._copies.items()}
        executable.restart(learning_rate=_TRIAL_RATE)
        for step in zip(*each_replica, strict=True):
            executable.feed_each([{inputs[k]: x for k, x in own.items()} for own in step])
            executable.runner.iteration()

    def findings(self, state: Arrays, steps: list[Arrays]) -> list[Finding]:
        optimizer, findings = self._optimizer, []
        for name, weight in self._weights.items():
            start = weight.astype(np.float64)
            clipped = (clipped_share(optimizer, step) * step[name].astype(float) for step in steps)
            expected = total_change(optimizer, _TRIAL_RATE, start, clipped)
            error = relative_error(state[name] - start, expected)
            what = f"{optimizer.name}'s change to {name}"
            findings.append(Finding(None, "update", what, error, LEAST_BOUND))
        return findings


def check_optimizer(builder: ProgramBuilder) -> list[Finding]:
    trial = OptimizerTrial(builder.target)
    executable, steps = builder.build(trial.graph), trial.gradients()
    trial.run(executable, [steps])
    return trial.findings(executable.state(), steps)


def check_step(executable: Executable, case: Case, state: Arrays) -> list[Finding]:
    """Compare the parameters after one iteration with the reference's gradients, applied."""
    graph, optimizer = executable.graph, executable.runner.target.optimizer
    gradients = case.expected[GRADIENT]
    floors, share, findings = case.floors, clipped_share(optimizer, gradients), []
    for name in reversed(graph.parameters):
        weight, gradient, floor = graph.weights[name], gradients[name], floors.get(name, 0)
        after = state[name]
        if share < 1:
            gradient, floor = share * gradient, share * floor
        if optimizer.name in ("adam", "rmsprop"):
            # Their first step is the gradient's sign, which is noise where it is small.
            pull = gradient + optimizer.weight_decay * weight * (optimizer.name == "rmsprop")
            clear = np.abs(pull) > max(norm(gradient), floor) / math.sqrt(gradient.size)
            weight, gradient, after, floor = weight[clear], gradient[clear], after[clear], 0
        expected = total_change(optimizer, STEP_LEARNING_RATE, weight, [gradient])
        scale = max(norm(expected), floor)
        rounding = 4 * ROUNDOFF * norm(weight) / scale if scale else 0
        change, bound = np.asarray(after - weight), case.bounds[GRADIENT][name]
        error, absolute = distance(change, expected, floor)
        finding = Finding(None, "update", f"the change to {name}", error, bound, absolute=absolute)
        finding = with_norms(finding, change, expected)
        findings.append(replace(finding, allowed=bound + rounding))
    return findings
