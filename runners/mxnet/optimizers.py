"""What changes MXNet's weights after a backward pass."""

import math
from typing import Any

import mxnet as mx
import numpy as np

from samegraph.config.optimizers import (
    ADADELTA_DECAY,
    ADAM_BETAS,
    EPSILON,
    MOMENTUM,
    RMSPROP_DECAY,
    Optimizer,
)

_TENSORS_PER_CALL = 60  # MXNet's limit


def suits_multi_tensor_kernels(parameters: list[mx.nd.NDArray]) -> bool:
    """Whether to update many tensors in one kernel.

    Such kernels save launches on a GPU, are slower on the CPU, and keep their settings in float32.
    """
    return all(x.context.device_type == "gpu" and x.dtype == np.float32 for x in parameters)


class Update:
    """The optimisers on MXNet's fused kernels."""

    def __init__(
        self,
        chosen: Optimizer,
        parameters: list[mx.nd.NDArray],
        gradients: list[mx.nd.NDArray],
        learning_rate: float,
    ) -> None:
        self._name, self._decay, self._rate = chosen.name, chosen.weight_decay, learning_rate
        self._chosen, self.steps = chosen, 0
        self._is_grouped = suits_multi_tensor_kernels(parameters)
        self._operands = [
            (weight, gradient, *(mx.nd.zeros_like(weight) for _ in range(chosen.slots)))
            for weight, gradient in zip(parameters, gradients, strict=True)
        ]

    def turn_to(self, parameters: list[mx.nd.NDArray], gradients: list[mx.nd.NDArray]) -> None:
        """Switch to other arrays for the same weights, and keep the optimiser's state."""
        given = zip(parameters, gradients, self._operands, strict=True)
        self._operands = [(weight, gradient, *old[2:]) for weight, gradient, old in given]

    def moments(self) -> list[tuple[mx.nd.NDArray, ...]]:
        """The moments, in multiples of `unit`. RMSprop leaves the first of Adam's slots idle."""
        return list(zip(*self._operands, strict=True))[-len(self._chosen.moments) :]

    @property
    def unit(self) -> float:
        """The moments' unit. MXNet's velocity is the step itself, with the rate in it."""
        return -self._rate if self._chosen.moments == ("velocity",) else 1.0

    def set_rate(self, rate: float) -> None:
        before, self._rate = self.unit, rate
        if self.unit != before:
            for *_, velocity in self._operands:
                velocity *= self.unit / before

    def apply(self, loss_scale: float = 1) -> None:
        self.steps += 1
        self._divisor = loss_scale
        if limit := self._chosen.clip_norm:  # it waits for the length, as Gluon's clipping does
            lengths = mx.nd.concat(*(x[1].norm() for x in self._operands), dim=0)
            self._divisor = max(loss_scale, float(lengths.norm().asscalar()) / limit)
        match self._name:
            case "sgd" if self._is_grouped:
                self._in_groups(mx.nd.multi_sgd_update)
            case "momentum" if self._is_grouped:
                self._in_groups(mx.nd.multi_sgd_mom_update, momentum=MOMENTUM)
            case "sgd":
                self._each(mx.nd.sgd_update, lr=self._rate, wd=self._decay)
            case "momentum":
                self._each(mx.nd.sgd_mom_update, lr=self._rate, momentum=MOMENTUM, wd=self._decay)
            case "nesterov":
                self._nesterov()
            case "rmsprop":
                # MXNet's RMSprop has epsilon under the root; its Adam without momentum has not.
                settings = {"beta1": 0, "beta2": RMSPROP_DECAY, "epsilon": EPSILON}
                self._each(mx.nd.adam_update, lr=self._rate, wd=self._decay, **settings)
            case "adam":
                self._adam()
            case "adadelta":
                self._adadelta()

    def _nesterov(self) -> None:
        # The kernel's own decay reads the weight after it has changed it.
        if self._decay:
            for weight, gradient, _ in self._operands:
                gradient += self._decay * self._divisor * weight
        self._each(mx.nd.nag_mom_update, lr=self._rate, momentum=MOMENTUM)

    def _adam(self) -> None:
        if self._decay:
            for weight, *_ in self._operands:
                weight *= 1 - self._rate * self._decay
        # The kernel leaves bias correction to its caller.
        first, second = ADAM_BETAS
        root = math.sqrt(1 - second**self.steps)
        rate = self._rate * root / (1 - first**self.steps)
        self._each(mx.nd.adam_update, lr=rate, beta1=first, beta2=second, epsilon=EPSILON * root)

    def _adadelta(self) -> None:
        """MXNet has no kernel for it, and its own optimiser has no learning rate."""
        for weight, given, square, update_square in self._operands:
            gradient = given if self._divisor == 1 else given / self._divisor
            if self._decay:
                gradient = gradient + self._decay * weight
            square *= ADADELTA_DECAY
            square += (1 - ADADELTA_DECAY) * gradient.square()
            update = gradient * ((update_square + EPSILON) / (square + EPSILON)).sqrt()
            update_square *= ADADELTA_DECAY
            update_square += (1 - ADADELTA_DECAY) * update.square()
            weight -= self._rate * update

    def _each(self, kernel: Any, **settings: float) -> None:
        if self._divisor != 1:
            settings["rescale_grad"] = 1 / self._divisor
        for operands in self._operands:
            kernel(*operands, out=operands[0], **settings)

    def _in_groups(self, kernel: Any, **settings: float) -> None:
        for start in range(0, len(self._operands), _TENSORS_PER_CALL):
            group = self._operands[start : start + _TENSORS_PER_CALL]
            kernel(
                *(array for operands in group for array in operands),
                out=[operands[0] for operands in group],
                num_weights=len(group),
                lrs=(self._rate,) * len(group),
                wds=(self._decay,) * len(group),
                rescale_grad=1 / self._divisor,
                **settings,
            )
