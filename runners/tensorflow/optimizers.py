"""What changes TensorFlow's variables after a backward pass: optimisers, and loss scaling."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samegraph.backends.contracts import Program
from samegraph.config.optimizers import (
    ADADELTA_DECAY,
    ADAM_BETAS,
    EPSILON,
    MOMENTUM,
    RMSPROP_DECAY,
    STEPS_BEFORE_DOUBLING,
    Optimizer,
)
from samegraph.config.settings import Target
from samegraph.enums import Precision


class Update:
    """The optimisers on TensorFlow's fused kernels, one call per parameter."""

    def __init__(self, chosen: Optimizer, parameters: list[tf.Variable], dtype: tf.DType) -> None:
        self._chosen = chosen
        self._parameters = parameters
        self._rate = tf.Variable(0.0, trainable=False, dtype=dtype)
        self._steps = tf.Variable(0.0, trainable=False, dtype=dtype)
        self._slots = [
            [tf.Variable(tf.zeros_like(parameter), trainable=False) for _ in range(chosen.slots)]
            for parameter in parameters
        ]

    def restart(self, learning_rate: float) -> None:
        self._rate.assign(learning_rate)
        self._steps.assign(0)
        for slots in self._slots:
            for slot in slots:
                slot.assign(tf.zeros_like(slot))

    def set_rate(self, rate: float) -> None:
        self._rate.assign(rate)

    def moments(self) -> list[tuple[tf.Variable, ...]]:
        """The variables of each moment. RMSprop leaves the first of Adam's slots idle."""
        return list(zip(*self._slots, strict=True))[-len(self._chosen.moments) :]

    def set_steps(self, steps: int) -> None:
        self._steps.assign(steps)

    def apply(self, gradients: list[tf.Tensor]) -> None:
        if self._chosen.clip_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, self._chosen.clip_norm)
        name, decay, rate = self._chosen.name, self._chosen.weight_decay, self._rate.value()
        adaptive = self._adaptive_settings(rate) if name in ("adam", "rmsprop") else {}
        for weight, gradient, slots in zip(self._parameters, gradients, self._slots, strict=True):
            if decay and name == "adam":
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=weight.handle, alpha=rate * decay, delta=weight.value()
                )
            elif decay:
                gradient = gradient + decay * weight
            if adaptive:
                tf.raw_ops.ResourceApplyAdam(
                    var=weight.handle,
                    m=slots[0].handle,
                    v=slots[1].handle,
                    grad=gradient,
                    **adaptive,
                )
            elif name == "adadelta":
                tf.raw_ops.ResourceApplyAdadelta(
                    var=weight.handle,
                    accum=slots[0].handle,
                    accum_update=slots[1].handle,
                    lr=rate,
                    rho=ADADELTA_DECAY,
                    epsilon=EPSILON,
                    grad=gradient,
                )
            elif slots:
                tf.raw_ops.ResourceApplyMomentum(
                    var=weight.handle,
                    accum=slots[0].handle,
                    lr=rate,
                    grad=gradient,
                    momentum=MOMENTUM,
                    use_nesterov=name == "nesterov",
                )
            else:
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=weight.handle, alpha=rate, delta=gradient
                )

    def _adaptive_settings(self, rate: tf.Tensor) -> dict[str, Any]:
        """TensorFlow's RMSprop has epsilon under the root; its Adam without momentum has not."""
        if self._chosen.name == "rmsprop":
            first, second, powers, epsilon = 0.0, RMSPROP_DECAY, (0.0, 0.0), EPSILON
        else:
            steps = self._steps.assign_add(1)
            first, second = ADAM_BETAS
            powers = (first**steps, second**steps)
            epsilon = EPSILON * tf.sqrt(1 - powers[1])  # the kernel adds it before the correction
        return {
            "lr": rate,
            "beta1": first,
            "beta2": second,
            "beta1_power": powers[0],
            "beta2_power": powers[1],
            "epsilon": epsilon,
        }


class LossScale:
    """As Keras has it: halved by a step that overflows, and doubled after many that do not."""

    def __init__(self) -> None:
        self.factor = tf.Variable(1.0, trainable=False)
        self._good_steps = tf.Variable(0.0, trainable=False)

    def restart(self, factor: float) -> None:
        self.factor.assign(factor)
        self._good_steps.assign(0)

    def unscaled(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        inverse = 1 / self.factor
        return [gradient * inverse for gradient in gradients]

    def unless_overflowed(self, gradients: list[tf.Tensor], update: Callable[[], None]) -> None:
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in gradients])
        tf.cond(is_finite, update, lambda: None)
        good_steps = tf.where(is_finite, self._good_steps + 1, 0.0)
        grows = good_steps >= STEPS_BEFORE_DOUBLING
        self.factor.assign(self.factor * tf.where(grows, 2.0, tf.where(is_finite, 1.0, 0.5)))
        self._good_steps.assign(tf.where(grows, 0.0, good_steps))


class Learning:
    """The optimiser and the loss scale, with their variables on the current device."""

    def __init__(self, program: Program, target: Target) -> None:
        parameters = [program.handles[name] for name in program.graph.parameters]
        dtype = tf.float64 if target.precision == Precision.FP64 else tf.float32
        self.update = Update(target.optimizer, parameters, dtype)
        self.scale = LossScale() if target.precision == Precision.FP16 else None
        self._has_update = target.optimizer.name != "none"

    def apply(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        """Update the weights, and return the gradients without the loss scale."""

        def update() -> None:
            if self._has_update:
                self.update.apply(gradients)

        with tf.name_scope("update"):
            if self.scale:
                gradients = self.scale.unscaled(gradients)
                self.scale.unless_overflowed(gradients, update)
            else:
                update()
        return gradients
