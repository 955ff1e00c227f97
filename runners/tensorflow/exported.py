"""Loads a model that was exported as a SavedModel."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from samegraph.exporting.contracts import LoadedModel, Signature
from samegraph.graph.model import Array, Arrays


def load(folder: Path, signature: Signature) -> LoadedModel:
    return _Loaded(folder, signature)


class _Loaded(LoadedModel):
    biased_running_variance = False

    def __init__(self, folder: Path, signature: Signature) -> None:
        self._model = tf.saved_model.load(str(folder))
        self._signature = signature

    def weights(self) -> Arrays:
        return {name: np.array(variable.numpy()) for name, variable in self._model.weights.items()}

    def assign(self, weights: Arrays) -> None:
        for name, array in weights.items():
            self._model.weights[name].assign(array)

    def infer(self, inputs: list[Array]) -> list[Array]:
        """Call the serving signature, which in turn calls the model."""
        names = (each.name for each in self._signature.inputs)
        named = dict(zip(names, map(tf.constant, inputs), strict=True))
        made = self._model.signatures["serving_default"](**named)
        return [np.array(made[each.name].numpy()) for each in self._signature.outputs]

    def switch_dropout_off(self) -> list[float]:
        rates: list[float] = self._model.dropout_rates.numpy().tolist()
        self._model.dropout_rates.assign(tf.zeros(len(rates)))
        return rates

    def forward(self, inputs: list[Array]) -> list[Array]:
        with tf.GradientTape() as self._tape:
            self._outputs = tf.nest.flatten(self._model(*map(tf.constant, inputs), training=True))
        return [np.array(output.numpy()) for output in self._outputs]

    def backward(self, output_gradients: dict[int, Array]) -> Arrays:
        trained = {name: x for name, x in self._model.weights.items() if x.trainable}
        gradients = self._tape.gradient(
            [self._outputs[index] for index in output_gradients],
            trained,
            [tf.constant(array) for array in output_gradients.values()],
            unconnected_gradients="zero",
        )
        return {name: np.array(gradient.numpy()) for name, gradient in gradients.items()}
