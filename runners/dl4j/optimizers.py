"""What changes Deeplearning4j's weights after a backward pass.

As in `fit`, an updater turns the one array of all gradients into the step, which is subtracted.
"""

import math
from typing import Any

from jpype import JClass

from samegraph.config.optimizers import (
    ADADELTA_DECAY,
    ADAM_BETAS,
    EPSILON,
    MOMENTUM,
    RMSPROP_DECAY,
    Optimizer,
)


class Update:
    def __init__(
        self,
        chosen: Optimizer,
        rate: float,
        weights: Any,
        gradients: Any,
        decayed: list[list[Any]],
        frozen: list[Any],
    ) -> None:
        """`decayed` has each parameter with its gradient; `frozen`, the gradients of constants."""
        self._chosen, self.rate, self.steps = chosen, rate, 0
        self._weights, self._gradients = weights, gradients
        self._decayed, self._frozen = decayed, frozen
        self._nd4j = JClass("org.nd4j.linalg.factory.Nd4j")
        self.slots = [self._nd4j.zerosLike(gradients) for _ in chosen.moments]

    def apply(self) -> None:
        chosen, step = self._chosen, self._gradients
        if chosen.name == "none":
            return
        for gradient in self._frozen:
            gradient.assign(0.0)
        if chosen.clip_norm and (length := float(step.norm2Number())) > chosen.clip_norm:
            step.muli(chosen.clip_norm / length)
        is_decoupled = chosen.name == "adam"
        self._add_weights(0 if is_decoupled else chosen.weight_decay)
        self._make_step(step)
        self._add_weights(self.rate * chosen.weight_decay if is_decoupled else 0)
        self._weights.subi(step)
        self.steps += 1

    def _add_weights(self, share: float) -> None:
        if not share:
            return
        for weight, gradient in self._decayed:
            self._nd4j.getBlasWrapper().level1().axpy(weight.length(), share, weight, gradient)

    def _make_step(self, step: Any) -> None:
        name, slots = self._chosen.name, self.slots
        if name == "rmsprop":
            self._run("RmsPropUpdater", step, *slots, self.rate, RMSPROP_DECAY, EPSILON)
        elif name == "adadelta":
            self._run("AdaDeltaUpdater", step, *slots, ADADELTA_DECAY, EPSILON)
            step.muli(self.rate)  # it has no learning rate
        elif name == "adam":
            # It adds epsilon before the bias correction.
            epsilon = EPSILON * math.sqrt(1 - ADAM_BETAS[1] ** (self.steps + 1))
            self._run(
                "AdamUpdater", step, *slots[::-1], self.rate, *ADAM_BETAS, epsilon, self.steps
            )
        else:
            if slots:  # it has no plain momentum, and its Nesterov's velocity holds the rate
                slots[0].muli(MOMENTUM).addi(step)
                if name == "nesterov":
                    step.addi(slots[0].mul(MOMENTUM))
                else:
                    step.assign(slots[0])
            step.muli(self.rate)

    def _run(self, updater: str, *arguments: Any) -> None:
        self._nd4j.exec_(JClass(f"org.nd4j.linalg.api.ops.impl.updaters.{updater}")(*arguments))
