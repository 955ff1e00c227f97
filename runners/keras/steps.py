"""What Keras's runners share, whichever framework is underneath."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import ops

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.graph.model import Arrays

from .optimizers import Update


class KerasRunner(Runner):
    """The phases are Keras's `predict_step` and `train_step`, without metrics."""

    biased_running_variance = clips_gradients = True

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self.model = program.native
        self.parameters = [program.handles[name] for name in self.graph.parameters]
        self.batch: list[Any] = []
        self.results: list[Any] = []
        self.scaled_gradients: list[Any] = []
        if self.graph.loss is not None:
            self.loss_index = self.graph.outputs.index(self.graph.loss)
            self.update = Update(target, self.parameters)

    def feed(self, inputs: Arrays) -> None:
        arrays = (np.array(inputs[name], order="C") for name in self.graph.inputs)
        self.batch = [ops.convert_to_tensor(array, array.dtype.name) for array in arrays]

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        for name, array in weights.items():
            self.program.handles[name].assign(np.array(array, order="C"))
        self.update.restart(learning_rate, self.loss_scale)

    def outputs(self) -> Arrays:
        return _copies(self.graph.outputs, self.results)

    def gradients(self) -> Arrays:
        scaled = _copies(self.graph.parameters, self.scaled_gradients)
        scale = self.update.loss_scale()
        return {name: np.asarray(gradient / scale) for name, gradient in scaled.items()}

    def state(self) -> Arrays:
        return _copies(self.graph.state, (self.program.handles[x].value for x in self.graph.state))

    def set_learning_rate(self, rate: float) -> None:
        self.update.set_rate(np.float64(rate))

    def moments(self) -> list[Arrays]:
        held, unit = self.update.moments()
        return [_copies(self.graph.parameters, (x.value / unit for x in slots)) for slots in held]

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        held, unit = self.update.moments()
        self.update.set_steps(steps)
        for slots, moment in zip(held, moments, strict=True):
            for name, slot in zip(self.graph.parameters, slots, strict=True):
                slot.assign(np.array(unit * moment[name], order="C"))


def _copies(names: Iterable[str], tensors: Iterable[Any]) -> Arrays:
    arrays = (np.array(ops.convert_to_numpy(tensor)) for tensor in tensors)
    return dict(zip(names, arrays, strict=True))
