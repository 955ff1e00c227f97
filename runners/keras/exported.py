"""Loads a model that was exported as a `.keras` file, with TensorFlow as the backend."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from samegraph.exporting.contracts import LoadedModel, Signature
from samegraph.graph.model import Array, Arrays


def load(folder: Path, signature: Signature) -> LoadedModel:
    return _Loaded(keras.saving.load_model(folder / "model.keras"))


class _Loaded(LoadedModel):
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._variables = {
            f"{layer.name}/{variable.name}": variable
            for layer in model.layers
            for variable in layer.weights
        }

    def weights(self) -> Arrays:
        return {name: np.array(variable.numpy()) for name, variable in self._variables.items()}

    def assign(self, weights: Arrays) -> None:
        for name, array in weights.items():
            self._variables[name].assign(array)

    def infer(self, inputs: list[Array]) -> list[Array]:
        return self._run(inputs, training=False)

    def switch_dropout_off(self) -> list[float]:
        layers = [x for x in self._model.layers if isinstance(x, keras.layers.Dropout)]
        rates = [layer.rate for layer in layers]
        for layer in layers:
            layer.rate = 0.0
        return rates

    def forward(self, inputs: list[Array]) -> list[Array]:
        with tf.GradientTape() as self._tape:
            return self._run(inputs, training=True)

    def _run(self, inputs: list[Array], training: bool) -> list[Array]:
        """Run the model in a `tf.function`, as `predict` and `fit` do."""
        traced = tf.function(lambda x: self._model(x, training=training), autograph=False)
        tensors = list(map(tf.constant, inputs))
        self._outputs = tf.nest.flatten(traced(tensors if len(tensors) > 1 else tensors[0]))
        return [np.array(output.numpy()) for output in self._outputs]

    def backward(self, output_gradients: dict[int, Array]) -> Arrays:
        trained = {name: x.value for name, x in self._variables.items() if x.trainable}
        gradients = self._tape.gradient(
            [self._outputs[index] for index in output_gradients],
            trained,
            [tf.constant(array) for array in output_gradients.values()],
            unconnected_gradients="zero",
        )
        # An embedding's gradient comes as rows, which `convert_to_tensor` adds up.
        return {name: np.array(tf.convert_to_tensor(x).numpy()) for name, x in gradients.items()}
