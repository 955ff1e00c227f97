"""Keras's steps on JAX: pure functions of the variables' values, each compiled."""

from collections.abc import Sequence
from typing import Any

import jax
import keras

from samegraph.backends.contracts import Program
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.graph.model import Arrays

from ..jax.pullback import CarriedPullback
from ..jax.runner import planned_bytes
from .steps import KerasRunner

Values = list[Any]


def configure(target: Target) -> None:
    # Keras expects 64 bits only where it asks for them, and would compute its loss in float64.
    jax.config.update("jax_enable_x64", target.precision == Precision.FP64)


def _values(variables: Sequence[keras.Variable]) -> Values:
    return [variable.value for variable in variables]


def _assign(variables: Sequence[keras.Variable], values: Values) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class Steps(KerasRunner):
    """As in Keras's `fit`, values go from step to step, and back to the variables on demand."""

    compiles = True

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        own = self.update.variables if self.graph.training else []
        self._groups = self.parameters, self.model.non_trainable_variables, own
        self._read_variables()
        self._kept: Values = []
        self._carried = CarriedPullback()
        self._predict = jax.jit(lambda *operands: self._call(*operands)[0])
        self._record, self._pull = jax.jit(self._forward_step), jax.jit(self._backward_step)
        self._train = jax.jit(self._train_step, donate_argnums=(0, 1, 2))
        self._set_rate = jax.jit(self._rate_step, donate_argnums=0)

    def _read_variables(self) -> None:
        self._trained, self._others, self._memory = map(_values, self._groups)

    def _write_variables(self) -> None:
        held = self._trained, self._others, self._memory
        for variables, values in zip(self._groups, held, strict=True):
            _assign(variables, values)

    def _call(self, trained: Values, others: Values, batch: Values) -> tuple[Values, Values]:
        parameters, rest, _ = self._groups
        with keras.StatelessScope(list(zip(parameters + rest, trained + others, strict=True))):
            return self.model(batch), _values(rest)

    def _differentiable(self, trained: Values, others: Values, batch: Values) -> Any:
        def loss_of(weights: Values) -> Any:
            results, updated = self._call(weights, others, batch)
            return results[self.loss_index], (results, updated)

        _, pullback, (results, others) = jax.vjp(loss_of, trained, has_aux=True)
        return results, others, pullback

    def _forward_step(self, trained: Values, others: Values, batch: Values) -> Any:
        results, others, pullback = self._differentiable(trained, others, batch)
        return results, others, self._carried.take_apart(pullback, trained + batch)

    def _backward_step(self, given: Values, kept: Values, memory: Values) -> Any:
        return self._pulled_back(self._carried.put_together(kept, given), memory)

    def _pulled_back(self, pullback: Any, memory: Values) -> Any:
        with keras.StatelessScope(list(zip(self.update.variables, memory, strict=True))):
            return pullback(self.update.scaled(keras.ops.ones(())))[0]

    def _train_step(self, trained: Values, others: Values, memory: Values, batch: Values) -> Any:
        results, others, pullback = self._differentiable(trained, others, batch)
        gradients = self._pulled_back(pullback, memory)
        if not self.update.is_needed:
            return trained, others, memory, results, gradients
        parameters, _, own = self._groups
        with keras.StatelessScope(list(zip(parameters + own, trained + memory, strict=True))):
            self.update.apply(gradients, self._apply)
            return _values(parameters), others, _values(own), results, []

    def _rate_step(self, memory: Values, rate: Any) -> Values:
        with keras.StatelessScope(list(zip(self.update.variables, memory, strict=True))):
            self.update.set_rate(rate)
            return _values(self.update.variables)

    def _apply(self, gradients: Values) -> None:
        """Only the stateless form can skip a step whose gradients overflowed."""
        optimizer = self.update.optimizer
        trained, memory = optimizer.stateless_apply(
            _values(optimizer.variables), gradients, _values(self.parameters)
        )
        _assign(self.parameters + optimizer.variables, trained + memory)

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        self._write_variables()
        super().restart(weights, learning_rate)
        self._read_variables()

    def inference(self) -> None:
        self.results = self._predict(self._trained, self._others, self.batch)

    def forward(self) -> None:
        self._kept = []  # or two passes' worth would be held at once
        made = self._record(self._trained, self._others, self.batch)
        self.results, self._others, self._kept = made

    def backward(self) -> None:
        self.scaled_gradients = []
        self.scaled_gradients = self._pull(self._trained + self.batch, self._kept, self._memory)
        self._kept = []

    def iteration(self) -> None:
        self.scaled_gradients = []
        made = self._train(self._trained, self._others, self._memory, self.batch)
        self._trained, self._others, self._memory, self.results, self.scaled_gradients = made

    def synchronize(self) -> None:
        made = self.results, self.scaled_gradients, self._kept, self._trained
        jax.block_until_ready((made, self.batch))

    def gradients(self) -> Arrays:
        self._write_variables()
        return super().gradients()

    def state(self) -> Arrays:
        self._write_variables()
        return super().state()

    def set_learning_rate(self, rate: float) -> None:
        self._memory = self._set_rate(self._memory, rate)

    def moments(self) -> list[Arrays]:
        self._write_variables()
        return super().moments()

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        self._write_variables()
        super().set_moments(moments, steps)
        self._read_variables()

    def allocator_peak(self) -> int | None:
        if self.target.device != "cuda":
            return None
        if self.graph.training:
            step = self._train.lower(self._trained, self._others, self._memory, self.batch)
        else:
            step = self._predict.lower(self._trained, self._others, self.batch)
        return planned_bytes(step.compile())
