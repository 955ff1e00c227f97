"""The optimisers in plain NumPy, and the checks of a backend's updates against them."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.config.optimizers import (
    ADADELTA_DECAY,
    ADAM_BETAS,
    EPSILON,
    MOMENTUM,
    RMSPROP_DECAY,
    Optimizer,
)
from samegraph.config.settings import Target
from samegraph.graph.model import Array, Arrays, Graph, Node, TensorType
from samegraph.parity.distance import MIN_BOUND, ROUNDOFF, distance, norm, relative_error
from samegraph.parity.findings import Finding, with_norms
from samegraph.parity.isolation import cotangent_name, with_cotangents
from samegraph.parity.observation import GRADIENT
from samegraph.parity.reference_data import Case

STEP_LEARNING_RATE = 1.0
"""The learning rate for checking an update.

At the rate used for timing, the update would be lost in the rounding of the weights.
"""
# The learning rate of `OptimizerTrial`, and the shape of each of its weights.
_TRIAL_RATE, _TRIAL_SHAPE = 0.1, (4, 64)
# Adadelta's first steps are below 1e-3 times its rate. At the usual rate, they would be lost in the
# rounding of a weight of size 1.
_ADADELTA_TRIAL_RATE = 100.0
# The sizes of the trial's weights and gradients. Gradients as small as epsilon reveal where in the
# formula the optimiser adds epsilon.
_SCALES = (1.0, 1e-4, EPSILON)


def total_change(
    optimizer: Optimizer, rate: float, weight: Array, gradients: Iterable[Array]
) -> Array:
    """The total change that the optimiser makes to one weight, in one step for each gradient."""
    name, decay = optimizer.name, optimizer.weight_decay
    # `first` and `second` are running moments of the gradient, and `updates` is Adadelta's running
    # mean of its squared updates.
    change = first = second = updates = np.zeros((), weight.dtype)
    if name == "none":
        return np.broadcast_to(change, weight.shape)
    for step, given in enumerate(gradients, start=1):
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
        elif name == "adadelta":
            second = ADADELTA_DECAY * second + (1 - ADADELTA_DECAY) * gradient**2
            direction = gradient * np.sqrt(updates + EPSILON) / np.sqrt(second + EPSILON)
            updates = ADADELTA_DECAY * updates + (1 - ADADELTA_DECAY) * direction**2
        elif name == "sgd":
            direction = gradient
        else:
            first = MOMENTUM * first + gradient
            direction = gradient + MOMENTUM * first if name == "nesterov" else first
        change = change - rate * direction
    return np.broadcast_to(change, weight.shape)


def clipped_share(optimizer: Optimizer, gradients: Arrays) -> float:
    """The factor by which clipping to the global norm scales every gradient."""
    if not (limit := optimizer.clip_norm):
        return 1.0
    return limit / max(limit, math.hypot(*map(norm, gradients.values())))


class OptimizerTrial:
    """Tests an optimiser by three steps on a graph whose gradients are given as inputs."""

    def __init__(self, target: Target) -> None:
        self._optimizer = target.optimizer
        self._rate = _ADADELTA_TRIAL_RATE if target.optimizer.name == "adadelta" else _TRIAL_RATE
        self._random = np.random.default_rng(target.seed)
        weights = self._weights = self._draw()
        # Each output is a copy of a weight. `with_cotangents` adds an input that supplies the
        # output's gradient, which is therefore the weight's gradient too.
        self._copies = {name: f"copy of {name}" for name in weights}
        nodes = tuple(
            Node(copy, "Reshape", (name,), copy, {"shape": _TRIAL_SHAPE})
            for name, copy in self._copies.items()
        )
        outputs = tuple(self._copies.values())
        types = dict.fromkeys([*weights, *outputs], TensorType(_TRIAL_SHAPE))
        graph = Graph(nodes, types, (), outputs, weights, parameters=tuple(weights))
        self.graph = with_cotangents(graph)

    def _draw(self) -> Arrays:
        drawn = {scale: scale * self._random.standard_normal(_TRIAL_SHAPE) for scale in _SCALES}
        return {f"weights of size {scale:g}": x.astype(np.float32) for scale, x in drawn.items()}

    def gradients(self) -> list[Arrays]:
        """Draw the gradients of each step. Every call draws new ones."""
        return [self._draw() for _ in range(3)]

    def run(self, executable: Executable, each_replica: list[list[Arrays]]) -> None:
        """Restart the program and take the steps, feeding each replica its own gradients."""
        inputs = {name: cotangent_name(copy) for name, copy in self._copies.items()}
        executable.restart(learning_rate=self._rate)
        for step in zip(*each_replica, strict=True):
            executable.feed_each([{inputs[k]: x for k, x in own.items()} for own in step])
            executable.runner.iteration()

    def findings(self, state: Arrays, steps: list[Arrays]) -> list[Finding]:
        """Compare the weights in `state` with those that these gradients should lead to."""
        optimizer = self._optimizer
        findings = []
        for name, weight in self._weights.items():
            start = weight.astype(np.float64)
            clipped = (clipped_share(optimizer, step) * step[name].astype(float) for step in steps)
            expected = total_change(optimizer, self._rate, start, clipped)
            error = relative_error(state[name] - start, expected)
            what = f"{optimizer.name}'s change to {name}"
            findings.append(Finding(None, "update", what, error, MIN_BOUND))
        return findings


def check_optimizer(builder: ProgramBuilder) -> list[Finding]:
    """Check the backend's optimiser on supplied gradients."""
    trial = OptimizerTrial(builder.target)
    executable = builder.build(trial.graph)
    steps = trial.gradients()
    trial.run(executable, [steps])
    return trial.findings(executable.state(), steps)


def check_step(executable: Executable, case: Case, state: Arrays) -> list[Finding]:
    """Compare one iteration's update with that which the reference's gradients would give.

    `state` holds the weights after an iteration at `STEP_LEARNING_RATE`.
    """
    optimizer = executable.runner.target.optimizer
    gradients = case.expected[GRADIENT]
    share = clipped_share(optimizer, gradients)
    findings = []
    for name in reversed(executable.graph.parameters):
        # `floor` is the minimum divisor of the relative error, for a gradient that is near zero.
        weight, after = executable.graph.weights[name], state[name]
        gradient, floor = gradients[name], case.floors.get(name, 0)
        if share < 1:
            gradient, floor = share * gradient, share * floor
        if optimizer.name in ("adam", "rmsprop", "adadelta"):
            # Adam applies weight decay separately, whereas the others add it to the gradient.
            decay = 0 if optimizer.name == "adam" else optimizer.weight_decay
            decayed = gradient + decay * weight
            # Compare only the elements with a large gradient. The first update of these optimisers
            # follows the gradient's sign, and the sign of a small gradient is noise.
            clear = np.abs(decayed) > max(norm(gradient), floor) / math.sqrt(gradient.size)
            weight, gradient, after, floor = weight[clear], gradient[clear], after[clear], 0
        expected = total_change(optimizer, STEP_LEARNING_RATE, weight, [gradient])
        scale = max(norm(expected), floor)
        # Also allow for the rounding of the updated weight itself.
        rounding = 4 * ROUNDOFF * norm(weight) / scale if scale else 0
        change = np.asarray(after - weight)
        bound = case.bounds[GRADIENT][name]
        error, absolute = distance(change, expected, floor)
        finding = Finding(None, "update", f"the change to {name}", error, bound, absolute=absolute)
        findings.append(replace(with_norms(finding, change, expected), allowed=bound + rounding))
    return findings
