"""Holds a CNTK function and its learner. It runs in the legacy subprocess, in Python 3.6."""

from typing import Any, Dict, List, Optional, Tuple

import cntk
import numpy as np
from cntk import cntk_py

Arrays = Dict[str, Any]
Call = Tuple[str, List[Any], Dict[str, Any]]


def configure(seed: int, threads: int) -> Dict[str, str]:
    cntk.try_set_default_device(cntk.cpu())
    cntk_py.set_max_num_cputhreads(threads)
    cntk_py.reset_random_seed(seed)
    return {"version": cntk.__version__, "blas": "MKL"}


def _evaluate(calls: List[Call]) -> List[Any]:
    """Make the converter's calls of CNTK in order. An argument may name an earlier result."""
    made: List[Any] = []

    def resolve(argument: Any) -> Any:
        if isinstance(argument, dict):
            return made[argument["call"]]
        return tuple(map(resolve, argument)) if isinstance(argument, list) else argument

    for function, arguments, keywords in calls:
        named = {name: resolve(value) for name, value in keywords.items()}
        made.append(getattr(cntk, function)(*map(resolve, arguments), **named))
    return made


def _value(array: Any) -> Any:
    return cntk_py.Value(cntk.NDArrayView.from_dense(array, cntk.cpu()))


def _array(value: Any) -> Any:
    return cntk_py.Value.data(value).to_ndarray()


class Program:
    """A CNTK function. Steps bypass the Python layer, which converts every tensor at each call."""

    def __init__(
        self, calls: List[Call], outputs: List[int], loss: Optional[int], leaves: Dict[str, int]
    ) -> None:
        made = _evaluate(calls)
        self._function = cntk.combine([made[index] for index in outputs])
        self._outputs, self._device = self._function.outputs, cntk.cpu()
        self._leaves = {name: made[index] for name, index in leaves.items()}
        self._parameters = self._function.parameters
        self._seeds = {} if loss is None else {self._outputs[loss]: _value(np.ones((), "float32"))}
        self._fed: Dict[Any, Any] = {}

    def assign(self, arrays: Arrays) -> None:
        for name in arrays.keys() & self._leaves.keys():
            self._leaves[name].value = arrays[name].astype(np.float32, copy=False)

    def feed(self, arrays: Arrays) -> None:
        self._fed = {x: _value(arrays[name]) for name, x in self._leaves.items() if name in arrays}

    def restart(self, weights: Arrays, rate: float, optimizer: Dict[str, Any]) -> None:
        self.assign(weights)
        self._learner = _Learner(self._parameters, rate, **optimizer)

    def set_rate(self, rate: float) -> None:
        self._learner.rate = rate

    def moments(self, names: List[str]) -> List[List[Any]]:
        return [[slot[self._leaves[name]].value for name in names] for slot in self._learner.slots]

    def set_moments(self, moments: List[Arrays], steps: int) -> None:
        self._learner.steps = steps
        for slot, moment in zip(self._learner.slots, moments):
            for name, array in moment.items():
                slot[self._leaves[name]].value = array

    def forward(self) -> None:
        self._results = dict.fromkeys(self._outputs)
        self._kept = self._function._forward(
            self._fed, self._results, self._device, set(self._seeds)
        )

    inference = forward

    def backward(self) -> None:
        self._gradients = dict.fromkeys(self._parameters)
        self._function._backward(self._kept, self._seeds, self._gradients)

    def forward_and_backward(self) -> None:
        self.forward()
        self.backward()

    def iteration(self) -> None:
        self.forward_and_backward()
        self._learner.update({x: cntk_py.Value.data(y) for x, y in self._gradients.items()})

    def outputs(self) -> List[Any]:
        return [_array(self._results[output]) for output in self._outputs]

    def gradients(self, names: List[str]) -> List[Any]:
        return [_array(self._gradients[self._leaves[name]]) for name in names]

    def state(self, names: List[str]) -> List[Any]:
        return [self._leaves[name].value for name in names]


class _Learner:
    """Only CNTK's plain SGD has the usual formula. The others are written in its operators."""

    def __init__(
        self, parameters: Any, rate: float, name: str, decay: float, slots: int, **constants: Any
    ) -> None:
        self._name, self._decay, self._constants = name, decay, constants
        self.rate, self.steps = rate, 0
        self.slots = [{x: cntk.constant(0.0, x.shape) for x in parameters} for _ in range(slots)]
        if slots:
            self._rate, *self._corrections = (cntk.constant(0.0) for _ in range(3))
            self._learner = cntk.universal(lambda ws, gs: self._assignments(ws, gs), parameters)
        else:
            self._learner = cntk.sgd(parameters, _per_step(rate), l2_regularization_weight=decay)
            self._sgd_rate = rate

    def update(self, gradients: Dict[Any, Any]) -> None:
        self.steps += 1
        if self.slots:
            self._rate.value = np.array(self.rate, np.float32)
            for correction, beta in zip(self._corrections, self._constants["betas"]):
                correction.value = np.array(1 / (1 - beta**self.steps), np.float32)
        elif self.rate != self._sgd_rate:
            self._sgd_rate = self.rate
            self._learner.reset_learning_rate(_per_step(self.rate))
        self._learner._update(gradients, 1, False)

    def _assignments(self, weights: Any, gradients: Any) -> Any:
        assignments = []
        for weight, gradient in zip(weights, gradients):
            held = [slot[weight] for slot in self.slots]
            direction, moments = self._step(weight, gradient, *held)
            assignments += [cntk.assign(x, value) for x, value in zip(held, moments)]
            assignments.append(cntk.assign(weight, weight - self._rate * direction))
        return cntk.combine(assignments)

    def _step(self, weight: Any, gradient: Any, *held: Any) -> Tuple[Any, List[Any]]:
        momentum, epsilon = self._constants["momentum"], self._constants["epsilon"]
        if self._name == "adam":
            betas, news = self._constants["betas"], (gradient, cntk.square(gradient))
            moments = [b * old + (1 - b) * new for b, old, new in zip(betas, held, news)]
            mean, square = (x * correction for x, correction in zip(moments, self._corrections))
            direction = mean / (cntk.sqrt(square) + epsilon)
            return direction + self._decay * weight if self._decay else direction, moments
        gradient = gradient + self._decay * weight if self._decay else gradient
        if self._name == "rmsprop":
            kept = self._constants["rmsprop_decay"]
            square = kept * held[0] + (1 - kept) * cntk.square(gradient)
            return gradient / (cntk.sqrt(square) + epsilon), [square]
        if self._name == "adadelta":
            kept = self._constants["adadelta_decay"]
            square = kept * held[0] + (1 - kept) * cntk.square(gradient)
            update = gradient * cntk.sqrt(held[1] + epsilon) / cntk.sqrt(square + epsilon)
            return update, [square, kept * held[1] + (1 - kept) * cntk.square(update)]
        velocity = momentum * held[0] + gradient
        return gradient + momentum * velocity if self._name == "nesterov" else velocity, [velocity]


def _per_step(rate: float) -> Any:
    return cntk.learning_parameter_schedule(rate, minibatch_size=cntk.learners.IGNORE)
