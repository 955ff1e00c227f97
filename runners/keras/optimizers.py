"""Keras's own optimisers, adjusted to the formulas that every backend follows."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from samegraph.config.optimizers import (
    ADADELTA_DECAY,
    ADAM_BETAS,
    EPSILON,
    MOMENTUM,
    RMSPROP_DECAY,
    Optimizer,
)
from samegraph.config.settings import Target
from samegraph.enums import Precision


def _optimizer(chosen: Optimizer) -> keras.optimizers.Optimizer:
    # On TensorFlow, Keras takes a plain float to float64 by way of float32.
    exact = np.float64 if keras.config.floatx() == "float64" else float
    if chosen.name == "adam":
        decay = exact(chosen.weight_decay) or None
        return keras.optimizers.Adam(0.0, *map(exact, ADAM_BETAS), weight_decay=decay)
    if chosen.name == "rmsprop":
        # Keras's RMSprop has epsilon under the root, and its Adam without momentum has not.
        return keras.optimizers.Adam(0.0, 0.0, exact(RMSPROP_DECAY), EPSILON)
    if chosen.name == "adadelta":
        return keras.optimizers.Adadelta(0.0, exact(ADADELTA_DECAY), exact(EPSILON))
    momentum = exact(MOMENTUM) if chosen.slots else 0.0
    return keras.optimizers.SGD(0.0, momentum, nesterov=chosen.name == "nesterov")


class Update:
    def __init__(self, target: Target, parameters: list[keras.Variable]) -> None:
        self._chosen, self._parameters = target.optimizer, parameters
        self._is_scaled = target.precision == Precision.FP16
        self._rate = keras.Variable(0.0, dtype=keras.config.floatx(), trainable=False)
        self.optimizer = self._inner = _optimizer(self._chosen)
        if self._is_scaled:
            self.optimizer = keras.optimizers.LossScaleOptimizer(self._inner)
        self.optimizer.build(parameters)
        self.variables = [self._rate, *self.optimizer.variables]
        self.is_needed = self._chosen.name != "none"

    def restart(self, learning_rate: float, loss_scale: float) -> None:
        for variable in self.variables:
            variable.assign(np.zeros(variable.shape, variable.dtype))
        self._rate.assign(learning_rate)
        self._inner.learning_rate = learning_rate
        if self._is_scaled:
            self.optimizer.dynamic_scale.assign(loss_scale)

    def set_rate(self, rate: Any) -> None:
        rate = ops.convert_to_tensor(rate, self._rate.dtype)
        if self._chosen.moments == ("velocity",):
            for velocity in self._inner.momentums:
                velocity.assign(velocity * (rate / self._rate))
        self._rate.assign(rate)
        self._inner.learning_rate = rate

    def moments(self) -> tuple[list[list[keras.Variable]], float]:
        """The moments, and their unit: Keras's velocity is the step, with the rate in it."""
        if self._chosen.moments == ("velocity",):
            return [self._inner.momentums], -float(self._rate.numpy())
        if self._chosen.name == "adadelta":
            return [self._inner._accumulated_grads, self._inner._accumulated_delta_vars], 1
        return [self._inner._momentums, self._inner._velocities][-len(self._chosen.moments) :], 1

    def set_steps(self, steps: int) -> None:
        self._inner.iterations.assign(steps)

    def scaled(self, loss: Any) -> Any:
        return self.optimizer.scale_loss(loss)

    def loss_scale(self) -> float:
        return float(ops.convert_to_numpy(self.scaled(1.0))) if self._is_scaled else 1.0

    def apply(self, gradients: list[Any], step: Callable[[list[Any]], Any] | None = None) -> None:
        """`step` stands in for the optimiser's `apply`."""
        name, decay = self._chosen.name, self._chosen.weight_decay
        if self._chosen.clip_norm:  # Keras's own clipping would come after the decay
            limit = self.scaled(self._chosen.clip_norm)
            length = ops.sqrt(sum(ops.sum(ops.square(gradient)) for gradient in gradients))
            share = limit / ops.maximum(length, limit)
            gradients = [share * gradient for gradient in gradients]
        if decay and name != "adam":  # Keras's own decay bypasses the momentum
            factor = self.scaled(decay)
            pairs = zip(gradients, self._parameters, strict=True)
            gradients = [gradient + factor * weight.value for gradient, weight in pairs]
        if name in ("adam", "rmsprop"):
            # Keras's Adam multiplies the rate by this, where the formulas divide the root by it.
            steps = ops.cast(self._inner.iterations + 1, self._rate.dtype)
            correction = ops.sqrt(1 - ops.power(self._inner.beta_2, steps))
            if name == "adam":
                self._inner.epsilon = EPSILON * correction
            else:
                self._inner.learning_rate = self._rate.value / correction
        (step or self.optimizer.apply)(gradients)
